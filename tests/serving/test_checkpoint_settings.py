"""A checkpoint whose files disagree about its end token, and which has settings for generation."""

import shutil

import pytest

from tests.support.client import HELLO, greedy
from tests.support.manifests import AGGREGATED, manifest
from tests.support.models import EOS, change_json, prompt_of
from tests.support.up import Up

CONFIGS_EOS = 0
PROMPT = prompt_of(20)
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(scope="module")
def suppressed(reference):
    return reference.greedy(PROMPT, 1)[0]


@pytest.fixture(scope="module")
def up(tiny, suppressed, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("settings") / "model")
    settings = {"suppress_tokens": [suppressed], "stop_strings": "7", "typical_p": 0.5}
    change_json(folder / "generation_config.json", eos_token_id=CONFIGS_EOS, **settings)
    with Up(manifest(folder, **AGGREGATED)) as up:
        (folder / "tokenizer.json").write_text("replaced")
        yield up


@pytest.mark.parametrize("end", [EOS, CONFIGS_EOS], ids=["the tokenizer's", "the config's"])
@pytest.mark.parametrize(
    ("body", "finish"),
    [
        ({"prompt": "a"}, "stop"),
        ({"messages": HELLO, "structured_outputs": {"regex": "[a-z]+"}}, "stop"),
        ({"messages": HELLO, "tools": TOOLS, "tool_choice": "required"}, "tool_calls"),
    ],
    ids=["plain", "regex", "call"],
)
def test_either_end_token_ends_any_answer(up, body, finish, end):
    answer = up.ask(body | {"max_tokens": 150, "seed": 0, "logit_bias": {end: 100}})
    assert answer.finish == finish
    assert len(answer.choices[0].get("message", {}).get("tool_calls", ())) <= 1


def test_a_suppressed_token_is_never_drawn(up, reference, suppressed):
    logits = reference.logits(PROMPT, [0])[0].clone()
    logits[suppressed] = -1e9
    assert up.ask(greedy(PROMPT, 1)).tokens == [logits.argmax()]


def test_the_models_stop_strings_apply_unless_the_request_has_its_own_or_a_grammar(up, reference):
    sevens = greedy(PROMPT, 3, logit_bias={reference.tokenizer.encode("7")[0]: 100})
    assert up.ask(sevens).text == ""
    assert up.ask(sevens | {"stop": []}).text == "777"
    assert up.ask(sevens | {"structured_outputs": {"regex": "77"}}).text == "77"


def test_a_setting_that_is_not_honoured_is_reported_by_name(up):
    up.wait_for("IgnoredSettings: .*typical_p")
