"""The CUDA path on the stand-in driver, by `make null-cuda`. It shows counts, and no values."""

import pytest
import torch
from null_cuda import counting

from disagg_core.wire import Sampling
from disagg_worker.kernels.triton.backend import TritonBackend
from disagg_worker.model.graphs import CudaGraphs
from tests.support.client import at_once, greedy
from tests.support.engine import Stepper, load
from tests.support.manifests import manifest
from tests.support.models import prompt_of
from tests.support.up import Up

PROMPTS = [prompt_of(length) for length in (1, 9, 16, 33, 70)]
SAMPLINGS = {
    "greedy": Sampling(),
    "processed": Sampling(temperature=1, top_p=0.9, logprobs=2, logit_bias={7: 1.0}, frequency_penalty=0.1),
}


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny, TritonBackend(132), torch.bfloat16, "cuda")


@pytest.mark.parametrize("name", SAMPLINGS)
def test_a_steady_decode_is_one_graph_and_one_wait_on_an_event(model, name):
    stepper = Stepper(model, capture=CudaGraphs(), chunk=256)
    stepper.generate(PROMPTS, 3, sampling=SAMPLINGS[name])
    with counting() as counts:
        stepper.generate(PROMPTS, 40, sampling=SAMPLINGS[name])
    assert (counts.graph_launches, counts.event_syncs) == (39, 40)  # the first step has the prompts
    assert (counts.syncs, counts.pageable_copies, counts.modules) == (0, 0, 0)


def test_steps_with_drafts_replay_graphs_too(model):
    stepper = Stepper(model, capture=CudaGraphs(), drafts=3)
    with counting() as counts:
        assert len(stepper.generate(PROMPTS[:1], 40)[0]) == 40
    assert stepper.scheduler.counters.draft_tokens > 0
    assert counts.graph_launches == stepper.scheduler.counters.steps
    stepper.assert_nothing_held()


def test_a_ctx_and_a_gen_start_on_the_gpu_and_move_kv(tiny):
    role = {"maxBatchSize": 8, "kvCache": {"maxTokens": 8192}}
    with Up(manifest(tiny, device="cuda", model={"dtype": "auto"}, ctx=role, gen=role)) as up:
        answers = at_once(lambda prompt: up.ask(greedy(prompt)), PROMPTS)
        assert [len(answer.tokens) for answer in answers] == [12] * len(PROMPTS)
        assert up.ask(greedy(PROMPTS[-1], 2, echo=True, logprobs=1)).finish == "length"
        assert {(w["backend"], w["model"]["device"]) for w in up.workers()} == {("triton", "cuda:0")}
        assert up.worker("gen")["kvBytesRead"] > 0
        up.wait_idle()
