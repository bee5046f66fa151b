"""One deployment goes through every kind of change, under load and with DNS cached for 30 s."""

import json
import os

import pytest

from disagg_operator.rendering.merge import merge
from tests.support.cluster import Applied, items, kubectl, nodes
from tests.support.load import PODS, names, under_load, wait_settled
from tests.support.manifests import manifest
from tests.support.models import Reference
from tests.support.pods import script_in_pod

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def slow_dns():
    """A pod's spec for it. kind's DNS caches for 30 s by itself."""
    if os.environ.get("CLUSTER") != "ci":
        yield {}
        return
    with script_in_pod(PODS / "dns_cache.py"):
        kubectl("expose", "pod/dns-cache", "--port=53", "--target-port=5353", "--protocol=UDP")
        [service] = items("services", "--selector=script=dns-cache")
        domain = f"{service['metadata']['namespace']}.svc.cluster.local"
        yield {
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": [service["spec"]["clusterIP"]], "searches": [domain]},
        }


@pytest.fixture(scope="module")
def served(slow_dns):
    small = {"kvCache": {"maxTokens": 8192}}
    parts = {"ctx": small, "gen": small | {"replicas": 2}, "router": {"podTemplate": {"spec": slow_dns}}}
    with Applied(manifest("/models/tiny", "rolled", model={"claimName": "models"}, **parts)) as deployment:
        yield deployment


def test_scaling_gen_down_and_rolling_the_router_fail_no_request(served, reference):
    with under_load(served, [reference]):
        [router] = names(served.pods("router"))
        served.patch({"gen": {"replicas": 1}, "router": {"maxRetries": 3}})
        wait_settled(served, 3)
        assert router not in names(served.pods())


def test_a_change_of_dtype_that_is_reverted_halfway_fails_no_request_and_mixes_no_pair(served, reference):
    """KV of the other dtype would be noise, far past float16's rounding."""

    def dtypes():
        reached = [worker for worker in served.workers() if worker["reached"]]
        return {(w["role"], w["model"]["identity"]["dtype"]) for w in reached if w["steps"]}

    served.connect()
    with under_load(served, [reference], margin=0.1):
        before = names(served.pods())
        served.patch({"model": {"dtype": "float16"}})
        served.wait(lambda: len(dtypes()) == 4, 180)
        assert served.condition()["type"] == "Reconciling"
        served.patch({"model": {"dtype": "float32"}})
        wait_settled(served, 3)
        assert names(served.pods()) == before


def test_a_broken_revision_leaves_the_old_one_serving_and_says_so(served, reference):
    with under_load(served, [reference]):
        served.patch({"model": {"name": "/models/none"}})
        condition = served.wait_reason("InvalidModel")
        assert condition["type"] == "Stalled" and "previous revision is still serving" in condition["message"]
        served.patch({"model": {"name": "/models/tiny"}})
        wait_settled(served, 3)


def test_replacing_image_and_model_leaves_one_generation_and_is_reconciling_until_then(
    served, reference, other
):
    new, old = Reference(other), served.pods("ctx") + served.pods("gen")
    same_by_id = "sha256:" + old[0]["status"]["containerStatuses"][0]["imageID"].rpartition(":")[2]
    with under_load(served, [reference, new]) as wait_for_more:
        for image in ("localhost/none:1", "localhost/none:2", same_by_id):
            spec = {"image": image, "model": {"name": "/models/other"}, "gen": {"replicas": 1}}
            document = merge(served.document, {"spec": spec})
            kubectl("replace", "--save-config", "-f-", stdin=document)
            served.wait_reason("RollingOut" if image == same_by_id else "ImagePullFailed")
        kubectl("wait", f"disagg/{served.name}", "--for=condition=Ready", "--timeout=280s")
        assert [pod["status"] for pod in served.pods() if pod["metadata"]["name"] in names(old)] == []
        for answer in wait_for_more():
            new.assert_exact(answer["prompt"], answer["tokens"], answer["count"])
    workers = served.pods("ctx") + served.pods("gen")
    assert [pod["spec"]["containers"][0]["image"] for pod in workers] == [same_by_id] * 2
    assert kubectl("diff", "-f-", stdin=document) == ""


def test_two_broken_revisions_in_a_row_spare_a_worker_that_has_only_just_become_ready(deploy):
    with deploy(ctx={"replicas": 0}) as young:
        [worker] = names(young.pods("gen"))
        for image in ("localhost/none:1", "localhost/none:2"):
            young.patch({"image": image})
            assert f"Cannot pull {image}" in young.wait_reason("ImagePullFailed")["message"]
        assert young.current()["gen"]["ready"] == 1 and worker in names(young.pods("gen"))


def test_in_place_needs_no_spare_device(deploy):
    one = {"example.com/device": "1"}
    status = json.dumps({"status": {"capacity": one}})
    kubectl("patch", "node", nodes()[0], "--subresource=status", "--type=merge", "--patch", status)
    with deploy(ctx={"replicas": 0}, gen={"rollout": "InPlace", "resources": {"limits": one}}) as alone:
        alone.patch({"gen": {"maxBatchSize": 7}})
        alone.wait(lambda: [worker["maxBatchSize"] for worker in alone.workers()] == [7], 180)
        wait_settled(alone, 2)
