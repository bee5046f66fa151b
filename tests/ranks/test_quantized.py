"""Quantised weights and a cache in float8, through real workers."""

import torch

from tests.support.client import greedy
from tests.support.engine import Stepper, load
from tests.support.manifests import manifest
from tests.support.models import prompt_of
from tests.support.quantized import FORMATS, write_mixed_model, write_quantized
from tests.support.up import Up


def test_with_float8_kv_half_the_bytes_move_and_a_pair_agrees_with_one_worker(tmp_path):
    folder, _ = write_quantized(write_mixed_model(tmp_path / "source"), tmp_path, FORMATS["fp8 by block"])
    prompt = prompt_of(160)
    [expected] = Stepper(load(folder, dtype=torch.bfloat16, float8_kv=True)).answers([prompt], 12)
    disk = {"kvCache": {"connector": {"name": "disk", "options": {"path": str(tmp_path / "kv")}}}}
    with Up(manifest(folder, model={"dtype": "bfloat16", "kvDtype": "float8"}, ctx=disk)) as up:
        answer = up.ask(greedy(prompt, logprobs=0))
        assert answer.tokens == [token.id for token in expected]
        assert answer.choices[0]["logprobs"]["token_logprobs"] == [token.logprob for token in expected]
        block_bytes = 2 * 2 * 2 * 16 * 16  # layers, heads, K and V, tokens, and a byte for each number
        assert up.worker("gen")["kvBytesRead"] == 10 * block_bytes
        assert up.worker("gen")["model"]["identity"]["kvDtype"] == "float8"
        up.wait(lambda: up.worker("ctx")["connector"]["pending"] == 0)
    assert {entry.stat().st_size for entry in (tmp_path / "kv").glob("*.kv")} == {24 + block_bytes}
