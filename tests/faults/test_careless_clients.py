"""A costly request is refused before its cost is paid, or pays it alone."""

import json
import socket

import pytest
from transformers import AutoTokenizer

from tests.support import costly
from tests.support.client import HELLO, Call, at_once, greedy
from tests.support.costly import MEBIBYTE, MemoryWatch
from tests.support.manifests import AGGREGATED
from tests.support.processes import frozen
from tests.support.rig import Rig


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return costly.write_long_model(tmp_path_factory.mktemp("long"))


@pytest.fixture(scope="module")
def _server(folder):
    with Rig(folder, ("gen",), model={"randomWeights": True}, **AGGREGATED) as rig:
        yield rig


@pytest.fixture
def server(_server):
    incarnation = _server.gen.status()["incarnation"]
    yield _server
    _server.wait_idle()
    assert _server.gen.status()["incarnation"] == incarnation
    assert _server.metric("disagg_retries_total") == 0


def constrained(**outputs):
    return {"prompt": "a", "max_tokens": 8, "structured_outputs": outputs}


def test_an_ambiguous_grammar_spends_its_own_budget_while_other_grammars_go_on(server, folder):
    body = constrained(grammar=costly.AMBIGUOUS_GRAMMAR) | {"n": 128, "max_tokens": 2000}
    ambiguous = server.start(body | {"logit_bias": costly.long_tokens(folder)})
    server.wait(lambda: server.gen.status()["requests"] == 128)
    bystander = server.ask(constrained(regex="[0-9]{40}") | {"max_tokens": 40})
    assert (bystander.finish, len(bystander.text)) == ("stop", 40)
    assert server.gen.status()["requests"] >= 128
    answer = ambiguous.finish()
    assert answer.code == "grammar_failed"
    assert "CPU time" in answer.error["message"]


JUNK = dict.fromkeys(map(str, range(-140_000, 0)), "x")


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/detokenize", {"tokens": [-100] * 400_000}, 400, "tokens.0"),
        ("/detokenize", {"tokens": [5] * 400_000}, 400, "the limit is 262144"),
        ("/detokenize", {"tokens": [5] * 1_600_000}, 413, "1500000 values"),
        (None, greedy("a", logit_bias=JUNK), 400, "the limit is 1024"),
        (None, greedy("a", stop_token_ids=[-1] * 400_000), 400, "stop_token_ids"),
        (None, greedy("a", response_format=JUNK), 400, "response_format"),
        (None, constrained(choice=[1] * 400_000), 400, "choice.0"),
        (None, {"messages": [{"role": "assistant", "tool_calls": [1] * 400_000}]}, 400, "tool_calls.0"),
        (None, greedy("a", metadata=[{}] * 2_000_000), 413, "values"),
        (None, greedy("a", metadata=[[[[]]]] * 200_000), 413, "objects, arrays and keys"),
        (None, constrained(json=json.dumps({"anyOf": [{}] * 1_000_000})), 400, "objects, arrays and keys"),
        (None, constrained(json={"anyOf": [True] * 1_000_000}), 400, "65536 subschemas"),
        (None, costly.chat_of(8_000_000), 400, "maximum context length is 131072"),
        (None, costly.chat_of(1_500_000), 400, "maximum context length is 131072"),
        (None, greedy([[5] * 10_000] * 128, 0, echo=True, logprobs=20), 400, "at most 600000 logprobs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_costly_request_is_refused_in_little_memory(server, path, body, status, words):
    memory = MemoryWatch(server.router.process.pid)
    answer = server.ask(body, path=path)
    assert answer.status == status
    assert words in answer.error["message"]
    assert memory.growth < 120


def test_marks_inside_strings_are_no_items(server):
    assert server.ask(greedy("a", 1, user='{"a": [1, 2]}, \\' * 300_000)).status == 200


def test_a_long_prompt_that_fits_has_the_tokens_of_the_whole_text(server, folder):
    text = "internationalization " * 40_000
    expected = AutoTokenizer.from_pretrained(folder).encode(text)
    assert server.ask({"prompt": text}, path="/tokenize").body["tokens"] == expected


def test_a_whole_response_ends_at_its_limit_of_logprobs(server):
    answer = server.ask(greedy("a", 400, n=128, logprobs=20))
    assert answer.status == 400
    assert "Ask for a stream" in answer.error["message"]


def test_bodies_past_the_budget_get_a_429_and_small_requests_are_still_served(server):
    """The large ones lack their last byte, so they all stay in flight."""
    size = 7_800_000
    memory = MemoryWatch(server.router.process.pid)
    headers = {"Content-Length": size + 1}
    calls = [Call(server.url, "POST", "/v1/completions", b" " * size, headers) for _ in range(100)]
    held = 128 * MEBIBYTE // size
    server.wait(lambda: server.status()["inFlight"] <= held)
    refused = calls[-1].finish()
    assert (refused.status, refused.code, refused.headers["Retry-After"]) == (429, "overloaded", "1")
    assert server.ask(greedy("word " * 1000, 1)).status == 200
    assert memory.growth < 250
    for call in calls:
        call.close()
    server.wait_idle()
    assert {answer.status for answer in at_once(server.ask, [costly.chat_of(size)] * 4)} == {400}


def test_a_small_grammar_passes_the_large_ones_that_visibly_wait(server):
    large = [server.start(constrained(json=costly.wide_schema(seed))) for seed in range(12)]
    server.wait(lambda: server.status()["preparing"] > 6)
    assert server.ask(constrained(choice=["yes", "no"])).text in ("yes", "no")
    assert server.status()["queued"] > 0
    assert server.metric("disagg_requests_preparing") > 0
    for call in large:
        call.close()


def test_a_short_grammar_that_is_slow_joins_the_large_ones(server):
    slow = [server.start(constrained(regex="a?" * 15_000 + str(seed))) for seed in range(8)]
    server.wait(lambda: server.status()["preparing"] > 5)
    longer_but_quick = [f"{index:30}" for index in range(950)]
    assert server.ask(constrained(choice=longer_but_quick)).status == 200
    assert server.status()["preparing"] > 0
    for call in slow:
        call.close()


def test_many_requests_with_one_new_large_schema_are_all_served(server):
    body = constrained(json=costly.wide_schema("shared", 1200)) | {"max_tokens": 2}
    assert {answer.status for answer in at_once(server.ask, [body] * 80)} == {200}


def test_a_choice_may_have_thousands_of_options(server):
    options = [f"option {index}" for index in range(2000)]
    assert server.ask(constrained(choice=options) | {"max_tokens": 20}).text in options


@pytest.mark.parametrize("size", [70_000, 32 * MEBIBYTE])
def test_a_header_past_the_limit_gets_a_431(server, size):
    memory = MemoryWatch(server.router.process.pid)
    answer = Call(server.url, "POST", "/v1/completions", greedy("a"), {"X-Large": "a" * size}).finish()
    assert (answer.status, answer.code) == (431, "request_too_large")
    assert memory.growth < 10


def test_a_header_below_the_limit_and_a_large_body_may_arrive_together(server):
    with frozen(server.router.process.pid):
        call = Call(
            server.url, "POST", "/v1/completions", greedy("a", 1, user="a" * 70_000), {"X": "a" * 60_000}
        )
    assert call.finish().status == 200


@pytest.mark.long
def test_the_real_router_closes_a_connection_that_sends_half_a_header(server):
    with socket.create_connection(("127.0.0.1", server.router.port), timeout=90) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a")
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    "body",
    [greedy([5] * 131_072), greedy([5], 131_072), costly.chat_of(2_000_000)],
    ids=["ids", "output", "text"],
)
def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_litellm_looks_for(server, body):
    assert "This model's maximum context length is" in server.ask(body).error["message"]


def test_a_lone_surrogate_is_named(server):
    message = server.ask({"messages": [{"role": "user", "content": "\\ud800 🙂 cut \ud83d"}]}).error[
        "message"
    ]
    assert "lone surrogate \\ud83d" in message


def test_a_chat_reply_has_every_field_that_openais_schema_requires(server):
    [choice] = server.ask({"messages": HELLO, "max_tokens": 1}).choices
    assert choice["message"].keys() >= {"role", "content", "refusal"}
