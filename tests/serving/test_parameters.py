"""The API's parameters, against transformers where it has them."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch

from tests.support.client import HELLO, greedy
from tests.support.manifests import manifest
from tests.support.models import EOS, TIE, prompt_of
from tests.support.up import Up


def logprobs_of(answer, field):
    return [value for choice in answer.choices for value in choice["logprobs"][field]]


@pytest.mark.parametrize(("length", "count"), [(1, 2), (33, 0), (450, 3)])
def test_echo_has_a_logprob_for_every_token_even_of_a_cached_prompt(served, reference, stream, length, count):
    prompt = prompt_of(length)
    served.ask(greedy(prompt, 1))
    answer = served.ask(greedy(prompt, count, echo=True, logprobs=2, stream=stream))
    following = prompt[1:] + answer.tokens
    expected = reference.logits(prompt[:1], following).log_softmax(-1)
    first, *rest = logprobs_of(answer, "token_logprobs")
    assert (first, len(answer.tokens), answer.finish) == (None, count, "length")
    assert rest == pytest.approx(expected[range(len(following)), following].tolist(), abs=1e-3)
    best = [max(top.values()) for top in logprobs_of(answer, "top_logprobs")[1:]]
    assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)
    served.assert_clean(reference)


def test_echo_gives_the_prompt_back_with_offsets_into_it(served):
    text = "every request ends"
    answer = served.ask(greedy(text, 4, echo=True, logprobs=0))
    assert answer.text == text + served.ask(greedy(text, 4)).text
    tokens, offsets = (logprobs_of(answer, field)[:-4] for field in ("tokens", "text_offset"))
    assert [text[offset:][: len(token)] for token, offset in zip(tokens, offsets, strict=True)] == tokens
    assert [choice["text"] for choice in served.ask(greedy(["a", "b"], 0, echo=True)).choices] == ["a", "b"]


@pytest.mark.parametrize("is_chat", [False, True], ids=["completion", "chat"])
def test_prompt_logprobs_are_transformers(served, reference, is_chat):
    given = {"messages": HELLO} if is_chat else {"prompt": "every request ends"}
    prompt = served.ask(given, path="/tokenize").body["tokens"]
    body = served.ask(given | {"max_tokens": 1, "prompt_logprobs": 1}).body
    first, *places = (body if is_chat else body["choices"][0])["prompt_logprobs"]
    expected = reference.logits(prompt[:1], prompt[1:]).log_softmax(-1)
    assert (first, body["choices"][0]["logprobs"]) == (None, None)
    for place, token, logprobs in zip(places, prompt[1:], expected, strict=True):
        assert place[str(token)]["logprob"] == pytest.approx(logprobs[token].item(), abs=1e-3)
        assert place[str(logprobs.argmax().item())]["rank"] == 1


def test_the_repetition_penalty_is_transformers(served, reference):
    prompt, options = prompt_of(100), {"max_new_tokens": 60, "do_sample": False, "eos_token_id": None}
    expected = reference.model.generate(
        torch.tensor([prompt]), repetition_penalty=1.7, pad_token_id=0, **options
    )
    tokens = served.ask(greedy(prompt, 60, repetition_penalty=1.7)).tokens
    assert tokens == expected[0, 100:].tolist() != reference.greedy(prompt, 60)


def test_presence_and_frequency_count_the_output_alone(served, reference):
    prompt = prompt_of(100)
    tokens = served.ask(greedy(prompt, 150, presence_penalty=1.5, frequency_penalty=-0.6)).tokens
    for place, scores in enumerate(reference.logits(prompt, tokens).clone()):
        for token, count in Counter(tokens[:place]).items():
            scores[token] -= 1.5 - 0.6 * count
        assert scores.max() - scores[tokens[place]] <= TIE
    assert not reference.is_exact(prompt, tokens)


def test_min_tokens_holds_back_stop_tokens_and_stop_strings(served, reference):
    body = greedy(prompt_of(20), 20, min_tokens=5, ignore_eos=False)
    answer = served.ask(body | {"logit_bias": {str(EOS): 100}})
    assert (answer.tokens.index(EOS), answer.finish) == (5, "stop")
    [seven] = reference.tokenizer.encode("7")
    answer = served.ask(body | {"logit_bias": {str(seven): 100}, "stop": "7"})
    assert (answer.text, answer.finish) == ("77777", "stop")


def test_tokenize_and_detokenize_are_the_tokenizers(served, reference):
    text, chat = "décodé <|end|> 🙂", [{"role": "user", "content": "hello"}]
    tokens = served.ask({"prompt": text}, path="/tokenize").body
    assert (tokens["tokens"], tokens["max_model_len"]) == (reference.tokenizer.encode(text), 2048)
    assert served.ask({"tokens": tokens["tokens"]}, path="/detokenize").body == {"prompt": text}
    expected = reference.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert served.ask({"messages": chat}, path="/tokenize").body["tokens"] == expected
    assert served.ask({"tokens": [10**6]}, path="/detokenize").error["param"] == "tokens"


def test_schemathesis_finds_no_500_and_nothing_that_the_description_denies(
    tiny, reference, tmp_path, repeats
):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = [
        f"--checks={checks}",
        f"--max-examples={repeats(25, 500)}",
        "--seed=1",
        "--request-timeout=120",
    ]
    options += ["--suppress-health-check=all", f"--phases={repeats('fuzzing', 'coverage,fuzzing')}"]
    with Up(manifest(tiny, model={"maxLength": 96}, ctx={"replicas": 0})) as up:  # so that answers are short
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{up.url}/openapi.json", *options]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout[-6000:] + run.stderr
        assert "14/14" in run.stdout
        assert "min_tokens" in json.dumps(up.get("/openapi.json").body)
        up.assert_clean(reference)
