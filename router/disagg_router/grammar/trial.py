"""The process that tries grammars: a line of JSON in, and one out.

Some grammars overflow llguidance's stack, and some keep it busy for minutes. Neither can be caught or
interrupted, so they end this process and not the router or a GEN.
"""

import contextlib
import json
import os
import resource
import signal
import sys

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from disagg_core import process

CPU_SECONDS = 1
_MEMORY_BYTES = 2**30


def compiled(syntax: str, text: str, vocab_size: int) -> str:
    if syntax == "gbnf":
        if is_lark_syntax(text):  # whose options can cut a rule short
            raise ValueError("this is Lark, and the grammar must be GBNF, with a rule `root ::= ...`.")
        syntax, text = "lark", gbnf_to_lark(text)
    grammar = grammar_from(syntax, text)  # type: ignore[arg-type]
    tokenizer = LLTokenizer("byte", n_vocab=max(vocab_size, 512), slices=[])
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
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
