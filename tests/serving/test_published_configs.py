"""Real configs, with their real keys and widths. Without DISAGG_MODEL_CONFIGS there are none."""

import pytest

from tests.support.client import greedy
from tests.support.manifests import manifest
from tests.support.models import prompt_of
from tests.support.published import PUBLISHED, is_quantized, write_cut_down
from tests.support.up import Up

CASES = [
    pytest.param(source, quantized, id=f"{source.name}, {'quantised' if quantized else 'plain'}")
    for source in PUBLISHED
    for quantized in {False, is_quantized(source)}
]


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("source", "quantized"), CASES)
def test_a_published_config_serves_with_random_weights(tmp_path, source, quantized):
    model = {"randomWeights": True, "dtype": "bfloat16", "maxLength": 2048}
    pool = {"kvCache": {"maxTokens": 2048}, "maxBatchSize": 4}
    with Up(
        manifest(write_cut_down(source, tmp_path, quantized=quantized), model=model, ctx=pool, gen=pool)
    ) as up:
        answer = up.ask(greedy(prompt_of(40), 4))
        assert (answer.error, len(answer.tokens)) == (None, 4)
        assert up.worker("gen")["kvBytesRead"] > 0
