import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from disagg_worker.model import sampler
from disagg_worker.model.slots import Slots
from disagg_worker.plan import Biases, LogitsProcessors, SamplerSettings

LOGITS = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 1.5
DRAWS = 20_000


@pytest.fixture
def sample(backend):
    def sample(logits, rows, positions, processors=None):
        slots = Slots(len(rows), logits.device)
        for slot, settings in enumerate(rows):
            slots.join(slot, settings)
        draws = sampler.Draws.of(slots, np.arange(len(rows)), np.array(positions))
        samples = sampler.sample(backend, logits, draws, processors or LogitsProcessors())
        return samples._replace(tokens=samples.tokens.tolist())

    return sample


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 0.6}, [TemperatureLogitsWarper(0.6)]),
        ({"temperature": 1.0, "top_k": 5}, [TopKLogitsWarper(5)]),
        ({"temperature": 1.0, "top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"temperature": 1.0, "min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        (
            {"temperature": 2.0, "top_k": 20, "top_p": 0.8, "min_p": 0.1},
            [
                TemperatureLogitsWarper(2.0),
                TopKLogitsWarper(20),
                TopPLogitsWarper(0.8),
                MinPLogitsWarper(0.1),
            ],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_would_use(sample, options, warpers, vary):
    scores = LOGITS[None]
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores[0].softmax(-1)
    rows = [SamplerSettings(seed=i if vary == "seed" else -7, **options) for i in range(DRAWS)]
    tokens = sample(
        LOGITS.expand(DRAWS, -1), rows, range(DRAWS) if vary == "position" else [3] * DRAWS
    ).tokens
    seen = torch.tensor(tokens).bincount(minlength=len(LOGITS)) / DRAWS
    assert ((seen - expected).abs() <= 5 * (expected / DRAWS).sqrt()).all()


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"temperature": 1}, [2816, 4998, 2414, 3150, 3861, 3522, 3492, 939]),
        ({"temperature": 0.7, "top_p": 0.9}, [2816, 4998, 2414, 3150, 1072, 3522, 3492, 939]),
        ({"temperature": 1.5, "top_k": 40}, [1618, 2474, 4047, 3150, 4372, 162, 2812, 2294]),
        (
            {"temperature": 2, "top_k": 900, "top_p": 0.5, "min_p": 0.05},
            [2816, 4998, 3154, 3150, 1072, 1347, 3492, 2933],
        ),
    ],
)
def test_a_seed_draws_what_it_drew_in_the_first_release(sample, options, tokens):
    logits = (torch.arange(5003) * 7919 % 5003).float().mul(0.37).sin().mul(4).round(decimals=3)
    seeds = [0, 1, -1, 2**63 - 1, -(2**63), 42, 42, 42]
    rows = [SamplerSettings(seed=seed, choice=row % 3, **options) for row, seed in enumerate(seeds)]
    assert sample(logits.expand(8, -1), rows, [1, 2, 3, 100, 70000, 5, 5, 5]).tokens == tokens


def test_a_draw_does_not_depend_on_the_batch(sample):
    logits = torch.randn(8, 500, generator=torch.Generator().manual_seed(1))
    rows = [SamplerSettings(temperature=i % 3, top_k=10 * (i % 2), seed=i, choice=i) for i in range(8)]
    alone = [sample(logits[i : i + 1], rows[i : i + 1], [i]).tokens[0] for i in range(8)]
    assert sample(logits, rows, range(8)).tokens == alone


def test_choices_of_one_seed_differ(sample):
    rows = [SamplerSettings(temperature=1, seed=1, choice=choice) for choice in range(8)]
    assert len(set(sample(torch.zeros(8, 5000), rows, [0] * 8).tokens)) == 8


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-9}, {"temperature": 1e-4}, {"temperature": 1, "top_p": 0}]
)
def test_extreme_options_give_the_best_token(sample, options):
    assert sample(LOGITS[None], [SamplerSettings(**options)], [0]).tokens == [LOGITS.argmax()]


def test_a_bias_moves_the_choice_and_leaves_the_logprobs_the_models_own(sample):
    result = sample(
        LOGITS[None], [SamplerSettings(logprobs=2)], [0], LogitsProcessors(biases=[(0, Biases.of({3: 100}))])
    )
    expected = LOGITS.log_softmax(-1)
    assert result.tokens == [3]
    [ids], [values] = result.logprobs
    assert ids.tolist() == [3, *expected.topk(2).indices.tolist()]
    assert values.tolist() == pytest.approx(expected[ids].tolist())


def test_a_row_that_is_not_finite_fails_alone(sample):
    logits = torch.stack([LOGITS, LOGITS * torch.nan])
    rows = [SamplerSettings(), SamplerSettings(temperature=1, top_p=0.5, logprobs=1)]
    assert sample(logits, rows, [0, 0]).tokens == [LOGITS.argmax(), -1]
