"""Compiling a request's grammar on arrival, in processes that a bad one can take down alone."""

import asyncio
import contextlib
import json
import signal
from asyncio.subprocess import PIPE, Process

from disagg_core import process
from disagg_core.errors import Code, RequestError
from disagg_router.grammar import trial
from disagg_router.grammar.constraint import Constraint

MAX_GRAMMAR_LENGTH = 256 * 1024
_PROCESSES = 2
_KEPT_GRAMMARS = 64


class Compiler:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_PROCESSES)
        self._idle: list[Process] = []
        self._known: dict[tuple[str, str, int], dict[str, str]] = {}

    async def compile(self, constraint: Constraint, vocab_size: int) -> str:
        param, question = constraint.param, (constraint.syntax, constraint.text, vocab_size)
        if len(constraint.text) > MAX_GRAMMAR_LENGTH:
            answer = {
                "error": f"it has {len(constraint.text)} characters, and the limit is {MAX_GRAMMAR_LENGTH}."
            }
        elif not (answer := self._known.get(question, {})):
            async with self._turns:
                answer = self._known[question] = self._known.get(question) or await self._try(question)
            if len(self._known) > _KEPT_GRAMMARS:
                del self._known[next(iter(self._known))]
        if "error" in answer:
            raise RequestError(Code.INVALID_GRAMMAR, f"{param}: {answer['error']}", param)
        return answer["grammar"]

    async def _try(self, question: tuple[str, str, int]) -> dict[str, str]:
        self._idle = [child for child in self._idle if child.returncode is None]
        child = self._idle.pop() if self._idle else await _start()
        assert child.stdin and child.stdout
        try:
            child.stdin.write(json.dumps(question).encode() + b"\n")
            if line := await child.stdout.readline():
                self._idle.append(child)
                return dict(json.loads(line))
            code = await child.wait()
        except asyncio.CancelledError:  # or the next request would get this one's answer
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            raise
        if code == -signal.SIGPROF:
            return {"error": f"it is too complex to compile in {trial.CPU_SECONDS} s of CPU time."}
        if code in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
            return {"error": "it is too deep or too large: the compiler ran out of stack or memory."}
        raise RuntimeError(f"the grammar compiler {process.describe_exit(code)}")


async def _start() -> Process:
    return await asyncio.create_subprocess_exec(
        *process.module_command(trial.__name__),
        stdin=PIPE,
        stdout=PIPE,
        env=process.child_environment({}),
        limit=256 * MAX_GRAMMAR_LENGTH,
    )
