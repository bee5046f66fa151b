"""This module makes the drill's requests, and checks each answer."""

import random
from dataclasses import dataclass, field

from disagg_core.record import Json

TIE = 0.001
_LONGEST_PROMPT = 400
_LONGEST_OUTPUT = 64
_DISCONNECT_SHARE = 0.1


@dataclass
class Case:
    prompt: list[int]
    max_tokens: int
    stream: bool
    leave_after: float | None
    """The client disconnects after this many seconds. With None, it stays to the end."""
    expected: list[int] = field(default_factory=list)
    ties: set[int] = field(default_factory=set)
    """At these positions, the undisturbed run's best two tokens were so close that rounding decides."""

    def body(self) -> Json:
        fixed = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return {"prompt": self.prompt, "max_tokens": self.max_tokens, "stream": self.stream, **fixed}

    def learn(self, choice: Json, *, forgive_ties: bool) -> None:
        """Records the expected tokens from an undisturbed answer, which has two logprobs for each token."""
        self.expected = choice["token_ids"]
        gaps = (max(top.values()) - min(top.values()) for top in choice["logprobs"]["top_logprobs"])
        self.ties = {position for position, gap in enumerate(gaps) if forgive_ties and gap <= TIE}

    def agrees(self, tokens: list[int], *, whole: bool) -> bool:
        if len(tokens) > len(self.expected) or (whole and len(tokens) < len(self.expected)):
            return False
        first = next(
            (position for position, token in enumerate(tokens) if token != self.expected[position]), None
        )
        return first is None or first in self.ties


def make_cases(count: int, rng: random.Random, vocab_size: int, max_length: int) -> list[Case]:
    """The cases are short and long, streamed and not, and a third of them share a prefix with others."""

    def tokens(length: int) -> list[int]:
        return rng.choices(range(vocab_size), k=length)

    longest_output = max(1, min(_LONGEST_OUTPUT, max_length // 2))
    longest = max(1, min(_LONGEST_PROMPT, max_length - longest_output))
    prefixes = [tokens(longest) for _ in range(4)]
    cases = []
    for _ in range(count):
        length = round(longest ** rng.random() ** 0.5)
        shared = rng.choice(prefixes)[: rng.randint(0, length)] if rng.random() < 1 / 3 else []
        leave_after = rng.expovariate(20) if rng.random() < _DISCONNECT_SHARE else None
        prompt = shared + tokens(length - len(shared))
        max_tokens = rng.randint(1, longest_output)
        stream = rng.random() < 0.5
        cases.append(Case(prompt, max_tokens, stream, leave_after))
    return cases
