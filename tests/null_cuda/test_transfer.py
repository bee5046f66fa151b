"""Moving KV on the stand-in driver. It shows copies, handles and contexts, and no GPU's time."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from null_cuda import counting

from disagg_worker.kernels.kv_cache import KVCache, KVGroup
from disagg_worker.transfer.block_io import BlockIO
from tests.support.agents import Agent
from tests.support.client import greedy
from tests.support.manifests import manifest
from tests.support.models import prompt_of
from tests.support.processes import send, wait_until
from tests.support.up import Up

KV_BYTES = 256 * 2**20
READ_BYTES = 32 * 2**20  # as the engine cuts them
LAYER_BYTES = 64 * 2**10  # of a block

# UCX refuses CUDA IPC between pods. Llama 3.1 8B has 32 layers, and Qwen3-8B has 36.
LINKS = {
    "nvlink": ({"NULL_CUDA_NVLINK": "1"}, 32, 1),
    "no nvlink": ({"NULL_CUDA_NVLINK": "0"}, 32, 1),
    "tcp": ({"UCX_TLS": "tcp,cuda_copy"}, 32, 0),
    "tcp, 36 layers": ({"UCX_TLS": "tcp,cuda_copy"}, 36, 0),
}


@pytest.mark.parametrize("link", [*list(LINKS)[:3], pytest.param("tcp, 36 layers", marks=pytest.mark.long)])
def test_256_mib_of_scattered_blocks_take_few_copies_and_a_dead_peer_is_dropped(link, monkeypatch):
    variables, layers, opens = LINKS[link]
    for name, value in (variables | {"UCX_NET_DEVICES": "lo", "NULL_CUDA_GPUS": "2"}).items():
        monkeypatch.setenv(name, value)
    block_bytes = layers * LAYER_BYTES
    count = -(-KV_BYTES // block_bytes)
    remote = list(range(1, 2 * count, 2))  # no two are neighbours, so each is a piece of its own
    local = [block - 1 for block in reversed(remote)]
    with Agent("ctx", 0, layers, 2 * count) as ctx, Agent("gen", 1, layers, 2 * count) as gen:
        ctx.call("fill", remote)
        pool = ctx.call("pool")
        step = READ_BYTES // block_bytes
        for first in range(0, count, step):
            ended = gen.call("read", pool, remote[first : first + step], local[first : first + step])
            assert ended.error is None
        assert gen.call("contents", local) == remote
        sender = ctx.call("counters")
        receiver = gen.call("counters")
        print(f"CTX: {sender}\nGEN: {receiver}")
        assert receiver.driver_bytes >= KV_BYTES
        assert sender.driver_copies + receiver.driver_copies <= 300
        assert (receiver.ipc_opens, receiver.ipc_closes) == (opens, 0)
        assert (sender.driver_copies == 0) == ("UCX_TLS" not in variables)  # only TCP copies on both sides
        ctx.kill()
        wait_until(lambda: gen.call("counters").ipc_closes == opens, 10)


def test_a_connectors_copies_are_pinned_and_wait_for_no_stream():
    group = KVGroup(layers=(0, 1), heads=range(2), head_size=16, dtype=torch.bfloat16)
    cache = KVCache.allocate(group, 4, 16, torch.device("cuda", 0))
    blocks = BlockIO(cache)
    data = bytes(range(256)) * (cache.data[0].nbytes // 256)
    with counting() as counts, ThreadPoolExecutor(1) as thread:
        thread.submit(blocks.write, 2, data).result()
        assert thread.submit(blocks.read, 2).result() == data
    assert (counts.h2d_copies, counts.d2h_copies, counts.event_syncs) == (1, 1, 2)
    assert (counts.pageable_copies, counts.syncs) == (0, 0)


@pytest.fixture(scope="module")
def driver_log(tmp_path_factory):
    return tmp_path_factory.mktemp("driver") / "log"


@pytest.fixture(scope="module")
def up(tiny, driver_log, tmp_path_factory):
    """CTX and GEN have a GPU each. With no prefix cache, a prompt that comes again is loaded from disk."""
    connector = {"name": "disk", "options": {"path": str(tmp_path_factory.mktemp("kv"))}}
    role = {"maxBatchSize": 2, "kvCache": {"maxTokens": 8192, "prefixCaching": False, "connector": connector}}
    document = manifest(tiny, device="cuda", model={"dtype": "auto"}, ctx=role, gen=role)
    with Up(document, NULL_CUDA_GPUS="2", NULL_CUDA_LOG=str(driver_log)) as up:
        yield up


def logged(driver_log, worker, pattern):
    [pid] = worker["enginePids"]
    return re.findall(rf"^\[{pid}\] {pattern}", driver_log.read_text(), re.MULTILINE)


def ask_with_transfer(up, prompt):
    before = up.worker("gen")["kvTokensRead"]
    assert len(up.ask(greedy(prompt)).tokens) == 12
    up.wait(lambda: up.worker("gen")["kvTokensRead"] > before)


def test_an_engine_has_one_context_with_a_connector_and_a_transfer_at_work(up, driver_log):
    prompt = prompt_of(161)
    ask_with_transfer(up, prompt)
    up.wait(lambda: not any(up.worker(role)["connector"]["pending"] for role in ("ctx", "gen")))
    ask_with_transfer(up, prompt + prompt_of(64))
    workers = [up.worker("ctx"), up.worker("gen")]
    assert [worker["connector"]["loadedTokens"] for worker in workers] == [160, 160]
    assert {worker["model"]["device"] for worker in workers} == {"cuda:0", "cuda:1"}
    for worker in workers:
        assert logged(driver_log, worker, r"context on GPU (\d+)") == [worker["model"]["device"][-1]]


def test_an_idle_gen_closes_the_pool_of_each_ctx_that_dies_and_reads_from_the_next(up, driver_log):
    gen = up.worker("gen")

    def opens():
        return len(logged(driver_log, gen, "IPC open"))

    def closes():
        return len(logged(driver_log, gen, "IPC close"))

    def is_replaced(ctx):
        serving = [
            worker for worker in up.workers("ctx") if worker["state"] == "Serving" and worker["reached"]
        ]
        return any(worker["incarnation"] != ctx["incarnation"] for worker in serving)

    ask_with_transfer(up, prompt_of(100))
    assert (opens(), closes()) == (1, 0)
    for deaths in (1, 2):
        ctx = up.worker("ctx")
        send(signal.SIGKILL, *ctx["enginePids"])
        wait_until(lambda: closes() == opens(), 10, driver_log.read_text)
        earlier_opens = opens()
        up.wait(lambda ctx=ctx: is_replaced(ctx), 180)
        ask_with_transfer(up, prompt_of(100, deaths))
        assert opens() > earlier_opens
    assert up.worker("gen")["incarnation"] == gen["incarnation"]
    up.wait_idle()
