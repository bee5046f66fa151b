"""The process that tries grammars: a line of JSON in, and one out.

Some grammars overflow llguidance's stack, and some keep it busy for minutes. Neither can be caught or
interrupted, so they end this process and not the router or a GEN.
"""

import contextlib
import functools
import json
import os
import resource
import signal
import sys

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from disagg_core import process

CPU_SECONDS = 1
_MEMORY_BYTES = 2**30


class _Bytes:
    """A token for each byte, and then enough for every id that a grammar may name."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self, size: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"\xff<end>"] + [b""] * size

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@functools.lru_cache(2)
def _tokenizer(size: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes(size)), slices=[])


def compiled(syntax: str, text: str, vocab_size: int) -> str:
    if syntax == "gbnf":
        if is_lark_syntax(text):  # whose options can cut a rule short
            raise ValueError("this is Lark, and the grammar must be GBNF, with a rule `root ::= ...`.")
        syntax, text = "lark", gbnf_to_lark(text)
    grammar = grammar_from(syntax, text)  # type: ignore[arg-type]
    matcher = LLMatcher(
        _tokenizer(vocab_size), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
    )
    if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        raise ValueError(problems[0])
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(f"no text can begin it ({matcher.get_error()}).")
    return grammar


def main() -> None:
    process.begin("grammars")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            answer = {"grammar": compiled(*json.loads(line))}
        except Exception as error:  # the GBNF reader raises the base class
            answer = {"error": str(error)[:600]}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
