import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from disagg_core.wire import Sampling
from disagg_worker.model.sampler import sample
from disagg_worker.model.steering import Steering

LOGITS = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 1.5
DRAWS = 20_000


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
def test_draws_follow_the_distribution_that_transformers_would_use(options, warpers, vary):
    scores = LOGITS[None]
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores[0].softmax(-1)
    rows = [Sampling(seed=i if vary == "seed" else -7, **options) for i in range(DRAWS)]
    tokens = sample(
        LOGITS.expand(DRAWS, -1), rows, range(DRAWS) if vary == "position" else [3] * DRAWS
    ).tokens
    seen = torch.tensor(tokens).bincount(minlength=len(LOGITS)) / DRAWS
    assert ((seen - expected).abs() <= 5 * (expected / DRAWS).sqrt()).all()


def test_a_draw_does_not_depend_on_the_batch():
    logits = torch.randn(8, 500, generator=torch.Generator().manual_seed(1))
    rows = [Sampling(temperature=i % 3, top_k=10 * (i % 2), seed=i, choice=i) for i in range(8)]
    alone = [sample(logits[i : i + 1], rows[i : i + 1], [i]).tokens[0] for i in range(8)]
    assert sample(logits, rows, range(8)).tokens == alone


def test_choices_of_one_seed_differ():
    rows = [Sampling(temperature=1, seed=1, choice=choice) for choice in range(8)]
    assert len(set(sample(torch.zeros(8, 5000), rows, [0] * 8).tokens)) == 8


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-9}, {"temperature": 1e-4}, {"temperature": 1, "top_p": 0}]
)
def test_extreme_options_give_the_best_token(options):
    assert sample(LOGITS[None], [Sampling(**options)], [0]).tokens == [LOGITS.argmax()]


def test_a_bias_moves_the_choice_and_leaves_the_logprobs_the_models_own():
    result = sample(LOGITS[None], [Sampling(logprobs=2)], [0], Steering(biases=[(0, 3, 100)]))
    expected = LOGITS.log_softmax(-1)
    assert result.tokens == [3]
    assert result.logprobs == pytest.approx([expected[3].item()])
    assert [token for token, _ in result.top[0]] == expected.topk(2).indices.tolist()


def test_a_row_that_is_not_finite_fails_alone():
    logits = torch.stack([LOGITS, LOGITS * torch.nan])
    rows = [Sampling(), Sampling(temperature=1, top_p=0.5, logprobs=1)]
    assert sample(logits, rows, [0, 0]).tokens == [LOGITS.argmax(), -1]
