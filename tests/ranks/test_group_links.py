"""How a group's pods find each other, with no supervisor."""

import shutil

import pytest

from disagg_core.manifest import parse
from disagg_core.settings import worker_settings
from disagg_worker.front.group_wire import AGENT_ROUTE, LINK_HEADERS, LINK_ROUTE
from tests.support.client import Call
from tests.support.manifests import manifest
from tests.support.models import prompt_of, write_tiny_model
from tests.support.processes import check_log
from tests.support.rig import WITH_TOKEN, Member

WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


@pytest.fixture
def start(tmp_path):
    """Starts one pod of the group `g`. The first must come first."""
    pods = []

    def start_pod(node, folder):
        def settings(port):
            spec = parse(manifest(folder, gen={"nodes": 2, "tensorParallel": 2})).spec
            front = f"127.0.0.1:{pods[0].port if pods else port}"
            own = {"name": f"g-{node}", "port": port, "front_address": front, "transfers": False}
            return worker_settings(spec, "gen", local_ranks=2, **own)

        pods.append(Member("disagg_worker.group", settings, tmp_path / "log"))
        return pods[-1]

    yield start_pod
    for pod in pods:
        pod.close()
    check_log((tmp_path / "log").read_text())


def knock(first, headers, pod="g-1"):
    """Returns the statuses with which the link for plans, and that of an agent, are answered."""
    calls = [
        Call(first.url, "GET", f"{LINK_ROUTE}?pod={pod}&rank=1", None, headers | LINK_HEADERS),
        Call(first.url, "GET", f"{AGENT_ROUTE}?pod={pod}", None, headers | WEBSOCKET),
    ]
    statuses = [call.response.status for call in calls]
    for call in calls:
        call.close()
    return statuses


def wait_state(first, state):
    first.wait(lambda: first.status().get("state") == state)


def test_a_link_is_refused_without_the_token_and_a_group_forms_again_by_itself(start, tiny, reference):
    def assert_serves():
        wait_state(first, "Serving")
        reference.assert_exact(
            prompt_of(20), first.open_leg("/generate", prompt_of(20), max_tokens=8).tokens(), 8
        )

    first = start(0, tiny)
    wait_state(first, "Loading")
    waiting = first.status()
    assert waiting["progress"]["activity"] == "Waiting for g-1 to join"
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert knock(first, headers) == [401, 401]
    assert knock(first, WITH_TOKEN, pod="other-1") == [409, 409]
    assert first.status() == waiting

    second = start(1, tiny)
    assert_serves()
    assert knock(first, {}) == [401, 401]
    assert knock(first, WITH_TOKEN) == [409, 409]
    assert_serves()
    assert first.status()["incarnation"] == waiting["incarnation"]

    first.kill()
    first.launch()
    assert_serves()
    assert second.process.poll() is None


def test_pods_go_by_the_contents_of_their_own_copies_of_the_model(start, tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy", copy_function=shutil.copy)  # with other times
    first = start(0, tiny)
    start(1, copy)
    wait_state(first, "Serving")
    first.kill()
    shutil.copy(write_tiny_model(tmp_path / "other", seed=1) / "model.safetensors", copy)
    first.launch()
    wait_state(first, "Failed")
    assert "Each node must see the same model" in first.status()["fault"]["message"]
