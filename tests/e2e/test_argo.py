import pytest

from disagg_operator.rendering.merge import merge
from tests.support import argo
from tests.support.client import greedy
from tests.support.cluster import Applied
from tests.support.manifests import LOOSE_TARGETS, manifest
from tests.support.models import prompt_of
from tests.support.processes import wait_until

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not argo.is_installed(), reason="it needs argocd and redis-server"),
]


def test_argo_cd_syncs_to_healthy_sees_no_drift_in_scaling_and_shows_a_failure(tmp_path, reference):
    def is_in_sync_and(condition):
        application.refresh()
        status = application.status()
        assert (status["sync"]["status"], status["health"]["status"]) == ("Synced", "Healthy")
        return condition

    spec = {"targets": LOOSE_TARGETS, "autoscale": {"minWorkers": 0, "maxWorkers": 2}}
    gen = {"nodes": 2, "tensorParallel": 2}
    document = manifest("/models/tiny", "synced", model={"claimName": "models"}, gen=gen, **spec)
    with argo.argo_cd(tmp_path) as application:
        application.push(document)
        assert application.wait_health("Healthy").startswith("Serving at")
        with Applied(document, applies=False) as served:
            wait_until(lambda: is_in_sync_and(not served.pods("ctx") + served.pods("gen")), 900, pause=5)
            call = served.start(greedy(prompt_of(40)))
            wait_until(lambda: is_in_sync_and(served.current()["gen"]["ready"] == 1), 120, pause=1)
            reference.assert_exact(prompt_of(40), call.finish().tokens, 12)
            assert len(application.status()["history"]) == 1
            assert served.resource()["metadata"]["generation"] == 1

            application.push(merge(document, {"spec": {"model": {"name": "/models/none"}}}))
            message = application.wait_health("Degraded")
            assert message.startswith("InvalidModel: ")
            assert "there is no directory /models/none" in message
