"""On the native back end an answer has the same bits in any company, in bfloat16 too."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from disagg_core.wire import Sampling, Scores
from tests.support.engine import Stepper, load, native
from tests.support.models import Reference, prompt_of, smol_folder, write_tiny_model

PROMPTS = [prompt_of(length) for length in (1, 17, 63, 64, 65, 200)]
FEW = dict.fromkeys((7, 8, 9), 30.0)  # so that n-grams recur, and drafts are both right and wrong
OPTIONS = {"temperature": 1.2, "top_p": 0.95, "seed": 3, "logit_bias": FEW, "repetition_penalty": 1.05}
COUNT = 70


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("odd"), "qwen3", head_dim=24, intermediate_size=99)


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float32], ids=str)
def model(request, folder):
    return load(folder, dtype=request.param)


@pytest.fixture(scope="module")
def alone(model):
    return [Stepper(model, chunk=512).answers([prompt], COUNT, **OPTIONS)[0] for prompt in PROMPTS]


@pytest.mark.parametrize(
    "setup",
    [{"chunk": 512}, {"chunk": 7}, {"block_size": 5}],
    ids=["batched", "chunked", "other blocks"],
)
def test_logprobs_are_identical_however_the_steps_are_cut(model, alone, setup):
    assert Stepper(model, blocks=256, **setup).answers(PROMPTS, COUNT, **OPTIONS) == alone


def test_logprobs_are_identical_from_the_cache(model, alone):
    stepper = Stepper(model)
    stepper.generate(PROMPTS, 1)
    assert stepper.answers(PROMPTS, COUNT, **OPTIONS) == alone
    assert stepper.scheduler.counters.cached_tokens > 300


def test_logprobs_are_identical_when_a_prefill_recomputes_what_was_decoded(model, alone):
    stepper = Stepper(model, blocks=24, prefix_caching=False)
    assert stepper.answers(PROMPTS, COUNT, **OPTIONS) == alone
    assert stepper.scheduler.counters.preemptions > 0


def test_logprobs_are_identical_with_drafts(model, alone):
    stepper = Stepper(model, drafts=5)
    assert stepper.answers(PROMPTS, COUNT, **OPTIONS) == alone
    assert 0 < stepper.scheduler.counters.accepted_draft_tokens < stepper.scheduler.counters.draft_tokens


@pytest.mark.parametrize("threads", [2, 5])
def test_logprobs_are_identical_on_any_number_of_threads(folder, model, alone, threads):
    assert Stepper(load(folder, native(threads), model.dtype)).answers(PROMPTS, COUNT, **OPTIONS) == alone


def test_smollm2s_logprobs_in_bfloat16_are_no_further_from_float32_than_transformers_own():
    reference = Reference(smol_folder())
    text = (
        "The lighthouse keeper wrote down every ship that passed, with its flag, its heading and the hour. "
        "In winter, when the fog lay on the water for days, he listened for their horns and guessed the rest."
    )
    tokens = reference.tokenizer.encode(text)

    def logprobs(logits):
        return logits.float().log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]

    exact = logprobs(reference.logits(tokens[:1], tokens[1:]))
    reference.model = AutoModelForCausalLM.from_pretrained(smol_folder(), dtype=torch.bfloat16)
    their_error = (logprobs(reference.logits(tokens[:1], tokens[1:])) - exact).abs()
    stepper = Stepper(load(smol_folder(), dtype=torch.bfloat16), blocks=8)
    stepper.generate([tokens], 1, sampling=Sampling(logprobs=0), unscored=len(tokens) - 1)
    scores = [token for event in stepper.events["0"] if isinstance(event, Scores) for token in event.tokens]
    our_error = (torch.tensor([token.logprob for token in scores]) - exact).abs()
    assert 0 < our_error.mean() <= their_error.mean()
    assert our_error.max() < 0.15
