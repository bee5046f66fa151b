"""Reading reasoning and calls out of a reply, however it is cut into pieces."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg_router.text.reply import Reply, Style
from disagg_router.text.template import Template
from tests.support.models import tiny_tokenizer

NAMES = frozenset({"f", "g"})
QWEN, LLAMA = Style("may", "tagged", NAMES), Style("never", "bare", NAMES)
F, G = '{"name": "f", "arguments": {"a": ["}\\"</tool_call>"]}}', '{"name": "g", "parameters": {}}'
F_CALL, G_CALL = ("f", '{"a": ["}\\"</tool_call>"]}'), ("g", "{}")


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def read(style, pieces):
    reply, calls = Reply(style), {}
    sayings = [reply.add(piece) for piece in pieces] + [reply.add("", last=True)]
    for index, name, arguments in (part for said in sayings for part in said.calls):
        known = calls.get(index, (name, ""))
        calls[index] = known[0], known[1] + arguments
    return (
        "".join(said.reasoning for said in sayings),
        "".join(said.content for said in sayings),
        list(calls.values()),
    )


@pytest.mark.parametrize(
    ("style", "text", "expected"),
    [
        (QWEN, " a < b <tool ", ("", " a < b <tool ", [])),
        (QWEN, "<think>\nhm\n</think>\n\nyes", ("hm", "yes", [])),
        (QWEN, "<think>cut <tool_call> off", ("cut <tool_call> off", "", [])),
        (QWEN, "no <think>", ("", "no <think>", [])),
        (QWEN._replace(thinks="already"), "\nhm</think>yes", ("hm", "yes", [])),
        (QWEN, f"<think>hm</think>\nWait.\n{tagged(F)}\n{tagged(G)}\n", ("hm", "Wait.", [F_CALL, G_CALL])),
        (QWEN._replace(several=False), f"{tagged(F)}\n{tagged(G)}", ("", "", [F_CALL])),
        (QWEN, tagged('{"arguments": {"a": 1}, "name": "g"}'), ("", "", [("g", '{"a": 1}')])),
        (QWEN, tagged('{"name": "g"}'), ("", "", [G_CALL])),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"a', ("", "", [("f", '{"a')])),
        (QWEN, "so " + tagged(G.replace("g", "h")), ("", "so " + tagged(G.replace("g", "h")), [])),
        (QWEN, tagged("oops") + tagged(G), ("", tagged("oops"), [G_CALL])),
        (LLAMA, f" {G}; {F}", ("", "", [G_CALL, F_CALL])),
        (LLAMA, '{"type": "function", "name": "g", "parameters": {}}', ("", "", [G_CALL])),
        (LLAMA, '{"name": "Ada", "age": 36} ', ("", '{"name": "Ada", "age": 36} ', [])),
        (LLAMA, f"Say {G}", ("", f"Say {G}", [])),
    ],
)
def test_a_reply_reads_the_same_whole_and_a_character_at_a_time(style, text, expected):
    assert read(style, [text]) == read(style, text) == expected


FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<",
    " ",
    "\n",
    "a",
    "{",
    "}",
    '"',
    ";",
    F,
    G,
]


@given(st.sampled_from([QWEN, LLAMA]), st.lists(st.sampled_from(FRAGMENTS), max_size=12))
def test_no_way_of_cutting_changes_the_reading(style, pieces):
    assert read(style, ["".join(pieces)]) == read(style, pieces) == read(style, "".join(pieces))


@pytest.mark.parametrize(
    ("source", "calls"),
    [
        ("{{ tools }} <tool_call>", "tagged"),
        ("{{ tools }} {{ '\"parameters\": ' }}", "bare"),
        ("{{ messages }}", "tagged"),
        ("{{ tools }} [TOOL_CALLS]", None),
        ("{{ tools }} <tool_call><function=", None),
    ],
)
def test_the_template_tells_the_format_of_calls(source, calls):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = source
    assert Template(tokenizer).calls == calls
