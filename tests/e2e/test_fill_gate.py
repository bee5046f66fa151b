import yaml

from tests.scenarios import fill_gate
from tests.support.client import Call, greedy
from tests.support.cluster import NAMESPACE, Applied, kubectl, router_image
from tests.support.models import prompt_of
from tests.support.processes import ROOT, wait_until
from tests.support.up import disagg


class TestFillGate(fill_gate.TestFillGate):
    def after_the_budget_is_spent(self, gated):
        """The router stays to say why, and raising spec.retry revives it."""
        assert gated.row().items() >= {"RESTARTS": "1", "REASON": "RestartBudgetSpent"}.items()
        assert gated.ask(greedy([5, 6])).code == "fill_gate_stalled"
        waited = disagg("wait", gated.name, "-n", NAMESPACE)
        assert (waited.returncode, "spec.retry" in waited.stdout) == (3, True)
        gated.patch({"retry": 1, "fillGate": {"stallTimeoutSeconds": 60}})
        assert disagg("wait", gated.name, "-n", NAMESPACE).returncode == 0
        wait_until(lambda: len(gated.pods("router")) == 1, 60)
        gated.connect()
        gated.wait(lambda: gated.status()["phase"] == "Ready")
        calls = [gated.start(greedy(prompt_of(20, seed))) for seed in range(3)]
        wait_until(lambda: gated.row().items() >= {"PHASE": "Filling", "FILL": "3/4"}.items(), 30, gated.row)
        assert gated.condition()["type"] == "Ready"
        assert "Filling 3/4" in disagg("status", f"disagg/{gated.name}", "-n", NAMESPACE).stdout
        calls.append(gated.start(greedy(prompt_of(20))))
        assert [answer.finish for answer in map(Call.finish, calls)] == ["length"] * 4


def test_the_benchmark_example_succeeds_with_its_result_and_no_worker_left():
    deployment, job = yaml.safe_load_all((ROOT / "examples/benchmark.yaml").read_text())
    deployment["spec"]["model"] = {"name": "/models/smol", "claimName": "models"}  # pods may reach no hub
    job["spec"]["template"]["spec"]["containers"][0]["image"] = router_image()
    kubectl("apply", "-f-", stdin=job)
    with Applied(deployment, ready=False) as bench:
        assert disagg("wait", "bench", "-n", NAMESPACE).returncode == 0
        bench.wait_ended("Succeeded")
        result = bench.current()["fillGate"]["result"]
        assert (result["batchSize"], result["steps"]) == (16, 64)
        assert result["decodeTokensPerSecond"] > 0
        assert fill_gate.reasons(bench)[-2:] == ["FillGateOpened", "Succeeded"]
        kubectl("wait", "job/bench", "--for=condition=Complete", "--timeout=60s")
        assert "16 of 16 requests succeeded" in kubectl("logs", "job/bench")
