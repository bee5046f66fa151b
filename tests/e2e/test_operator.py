import contextlib

import pytest

from tests.support.client import greedy
from tests.support.cluster import OPERATOR, kubectl, nodes, router_image
from tests.support.manifests import AGGREGATED, BAD_AUTOSCALING, manifest
from tests.support.models import prompt_of
from tests.support.pods import hub_in_pod
from tests.support.processes import wait_until


def worker(**container):
    return {"podTemplate": {"spec": {"containers": [{"name": "worker", **container}]}}}


def versions(deployment):
    things = [deployment.resource(), *deployment.children()]
    return {(each["kind"], each["metadata"]["name"]): each["metadata"]["resourceVersion"] for each in things}


def test_each_fault_is_reported_in_its_own_words_and_holds_up_no_other_deployment(deploy):
    """All at once. No router is needed to see them, and each would take a core's time to start."""
    once = {"recovery": {"maxRestarts": 0}}
    cases = [
        ({"model": {"name": "/models/none"}}, "Failed", "InvalidModel", "no directory /models/none"),
        ({"image": "localhost/none:0"}, "Pending", "ImagePullFailed", "localhost/none:0"),
        (
            {"gen": {"resources": {"limits": {"nvidia.com/gpu": 99}}}},
            "Pending",
            "Unschedulable",
            "nvidia.com/gpu",
        ),
        ({"gen": worker(imagePullPolcy="Never")}, "Failed", "InvalidSpec", "imagePullPolcy"),
        (
            {"gen": {"resources": {"limits": {"memory": "120Mi"}}}} | once,
            "Failed",
            "RestartBudgetSpent",
            "limits.memory",
        ),
        (
            {
                "gen": worker(command=["sh", "-c", "echo no such flag; exit 7"]),
                "recovery": {"maxRestarts": 1},
            },
            "Failed",
            "RestartBudgetSpent",
            "code 7. Its last line was: no such flag",
        ),
        (
            {"gen": {"resources": {"limits": {"memory": "2GB"}}}},
            "Failed",
            "InvalidSpec",
            "2GB is no quantity",
        ),
        (
            {"gen": {"podTemplate": {"spec": {"overhead": {"cpu": "1x"}}}}},
            "Failed",
            "InvalidSpec",
            "quantities",
        ),
        ({"image": router_image()}, "Failed", "InvalidSpec", "has no torch"),
    ]
    with contextlib.ExitStack() as stack:
        common = AGGREGATED | {"ready": False, "router": {"replicas": 0}}
        broken = [stack.enter_context(deploy(**common, **spec)) for spec, *_ in cases]
        for deployment, (_, phase, reason, words) in zip(broken, cases, strict=True):
            condition = deployment.wait_reason(reason)
            assert words in condition["message"]
            assert condition["type"] == ("Stalled" if phase == "Failed" else "Reconciling")
            assert deployment.current()["phase"] == phase
            wait_until(lambda d=deployment, w=words: any(w in message for _, message in d.events()), 10)
        assert [deployment.current()["restarts"] for deployment in broken] == [0, 0, 0, 0, 0, 1, 0, 0, 0]
        assert broken[4].current()["lastFault"]["reason"] == "OutOfMemory"


def test_gates_refusals_and_another_controllers_condition_mean_what_they_do_to_kubernetes(deploy):
    def gen(**pod):
        return {"ready": False, "router": {"replicas": 0}, "gen": {"podTemplate": {"spec": pod}}} | AGGREGATED

    # No node has this label, and a pod that names its node is turned away by the kubelet itself.
    node = nodes()[0]
    recovery = {"maxRestarts": 0, "releaseWorkers": True}  # or Kubernetes would go on making pods
    with deploy(recovery=recovery, **gen(nodeName=node, nodeSelector={"example.com/none": "1"})) as refused:
        assert "NodeAffinity" in refused.wait_reason("RestartBudgetSpent")["message"]
    with deploy(**gen(schedulingGates=[{"name": "example.com/queue"}])) as gated:
        gated.wait_reason("Unschedulable", "example.com/queue")
        theirs = {"type": "Scanned", "status": "Unknown"}
        own = {key: gated.document[key] for key in ("apiVersion", "kind", "metadata")}
        applied = own | {"status": {"conditions": [theirs]}}
        kubectl(
            "apply", "--server-side", "--subresource=status", "--field-manager=other", "-f-", stdin=applied
        )
        gated.patch({"gen": {"replicas": 0}})
        gated.wait_reason("ScaledToZero")
        assert gated.current()["conditions"][-1] == theirs


def test_the_status_follows_a_missing_secret_to_its_missing_key(deploy):
    model = {"tokenSecretRef": {"name": "hub", "key": "token"}}
    with deploy(ready=False, model=model, router={"replicas": 0}, **AGGREGATED) as gated:
        missing = gated.wait_reason("PodNotStarted", '"hub" not found')
        assert "kubectl create secret generic hub " in missing["message"]
        kubectl("create", "secret", "generic", "hub", "--from-literal=other=x")
        assert "Add that key" in gated.wait_reason("PodNotStarted", "find key token")["message"]


def test_a_pod_that_the_kubelet_cannot_set_up_is_reported_until_it_can(deploy):
    def gen(**pod):
        return {"ready": False, "router": {"replicas": 0}, "gen": {"podTemplate": {"spec": pod}}} | AGGREGATED

    own = [
        {
            "name": "worker",
            "command": ["sleep", "600"],
            "volumeMounts": [{"name": "late", "mountPath": "/late"}],
        }
    ]
    with (
        deploy(**gen(containers=own, volumes=[{"name": "late", "configMap": {"name": "late"}}])) as unmounted,
        deploy(
            **gen(securityContext={"sysctls": [{"name": "net.ipv4.tcp_syncookies", "value": "x"}]})
        ) as unmade,
    ):
        unmounted.wait_reason("PodNotStarted", 'configmap "late" not found')
        unmade.wait_reason("PodNotStarted", "FailedCreatePodSandBox")
        kubectl("create", "configmap", "late")
        unmounted.wait_reason("ScaledToZero")  # for want of a router, and nothing else
        assert unmounted.current()["restarts"] == 0


def test_a_stall_is_restarted_and_a_new_operator_keeps_the_history_and_writes_nothing(deploy, reference):
    with deploy(recovery={"stallTimeoutSeconds": 8}) as served:
        [gen], prompt = served.workers("gen"), prompt_of(40)
        stream = served.start(greedy(prompt, 4000, stream=True))
        served.signal(gen, "STOP", gen["enginePids"])
        reference.assert_exact(prompt, stream.finish().tokens, 4000)
        wait_until(lambda: served.current()["restarts"] == 1 and served.current()["phase"] == "Ready")
        assert (
            served.current()["lastFault"].items()
            >= {"reason": "WorkerStalled", "worker": gen["name"]}.items()
        )
        wait_until(lambda: [pod["metadata"]["name"] != gen["name"] for pod in served.pods("gen")] == [True])

        kubectl("annotate", "service", served.name, "example.com/theirs=kept")
        kubectl("delete", "service", f"{served.name}-workers")
        wait_until(lambda: len(served.children("services")) == 2, 20)

        # Kubernetes itself writes to a Deployment once more, when its pod has been ready for long enough.
        wait_until(lambda: all("availableReplicas" in d["status"] for d in served.children("deployments")))
        before = versions(served)
        kubectl("rollout", "restart", *OPERATOR)
        kubectl("rollout", "status", *OPERATOR)
        with deploy(ready=False, gen={"replicas": 0}, router={"replicas": 0}, **AGGREGATED) as marker:
            marker.wait_reason("ScaledToZero")  # so the new operator has been through its deployments
        assert versions(served) == before
        assert "kept" in kubectl("get", "service", served.name, "--output=yaml")


def test_a_download_that_outlasts_every_deadline_is_shown_and_restarts_nothing(deploy, reference):
    spec = {"model": {"name": "team/tiny", "claimName": None}, "recovery": {"stallTimeoutSeconds": 8}}
    with (
        hub_in_pod("team/tiny", "/models/tiny", download_seconds=25) as gen,
        deploy(ready=False, gen=gen, **spec, **AGGREGATED) as slow,
    ):
        wait_until(lambda: "downloading weights" in slow.condition().get("message", ""), 120, slow.current)
        slow.wait_phase("Ready")
        slow.connect()
        reference.assert_exact(prompt_of(20), slow.ask(greedy(prompt_of(20), 4)).tokens, 4)
        [pod] = slow.pods("gen")
        assert pod["status"]["containerStatuses"][0]["restartCount"] == slow.current()["restarts"] == 0


def test_a_frozen_front_is_killed_by_its_probe_and_counted_as_a_stall(deploy):
    with deploy(recovery={"stallTimeoutSeconds": 6}, **AGGREGATED) as served:
        served.freeze(*served.workers("gen"))
        wait_until(lambda: served.current()["restarts"] == 1, 90, served.current)
        assert "liveness probe" in served.current()["lastFault"]["message"]
        served.wait_phase("Ready")
        assert (served.current()["restarts"], served.current()["lastFault"]["reason"]) == (1, "WorkerStalled")


@pytest.mark.parametrize(
    ("name", "spec", "words"),
    [
        ("llama-3.1-8b", {}, "must start with a letter"),
        ("8b", {}, "must start with a letter"),
        ("a" * 60, {}, "at most 55"),
        ("uneven", {"gen": {"nodes": 2, "tensorParallel": 3}}, "a multiple of nodes"),
        ("typo", {"gen": {"replica": 2}}, "spec.gen.replica"),
        ("gate", {"fillGate": {"target": 4}, "ctx": {"replicas": 0}}, "needs a CTX worker"),
        ("gate", {"fillGate": {"target": 4}, "router": {"replicas": 2}}, "exactly one router"),
        *(("scaled", spec, words) for spec, words in BAD_AUTOSCALING),
        (
            "gate",
            {"fillGate": {"target": 4, "skipContext": True}, "ctx": {"replicas": 1}},
            "remove ctx.replicas",
        ),
        ("gate", {"fillGate": {"target": 4, "stallTimeoutSeconds": -1}}, "stallTimeoutSeconds"),
    ],
)
def test_the_api_server_refuses_a_bad_manifest_with_the_rule(name, spec, words):
    assert words in kubectl(
        "apply", "--dry-run=server", "-f-", stdin=manifest("m", name, **spec), check=False
    )
