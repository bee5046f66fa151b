"""The drill's requests, and the verdict on each answer."""

import random
from dataclasses import dataclass, field

from disagg_core.record import Json

TIE = 0.001
_LONGEST_PROMPT = 400
_LONGEST_OUTPUT = 64
_LEAVING = 0.1


@dataclass
class Case:
    prompt: list[int]
    max_tokens: int
    stream: bool
    leave_after: float | None
    """Seconds until the client disconnects, if it does."""
    expected: list[int] = field(default_factory=list)
    ties: set[int] = field(default_factory=set)
    """Where the undisturbed run's best two tokens were so close that rounding decides."""

    def body(self) -> Json:
        fixed = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return {"prompt": self.prompt, "max_tokens": self.max_tokens, "stream": self.stream, **fixed}

    def learn(self, choice: Json, *, forgive_ties: bool) -> None:
        """Takes an undisturbed answer, which has two logprobs for each token."""
        self.expected = choice["token_ids"]
        gaps = (max(top.values()) - min(top.values()) for top in choice["logprobs"]["top_logprobs"])
        self.ties = {place for place, gap in enumerate(gaps) if forgive_ties and gap <= TIE}

    def agrees(self, tokens: list[int], *, whole: bool) -> bool:
        if len(tokens) > len(self.expected) or (whole and len(tokens) < len(self.expected)):
            return False
        first = next((place for place, token in enumerate(tokens) if token != self.expected[place]), None)
        return first is None or first in self.ties


def make_cases(count: int, chance: random.Random, vocab_size: int, room: int) -> list[Case]:
    """Short and long, streamed and not, and a third of them share a prefix with others."""

    def tokens(length: int) -> list[int]:
        return chance.choices(range(vocab_size), k=length)

    longest_output = max(1, min(_LONGEST_OUTPUT, room // 2))
    longest = max(1, min(_LONGEST_PROMPT, room - longest_output))
    prefixes, cases = [tokens(longest) for _ in range(4)], []
    for _ in range(count):
        length = round(longest ** chance.random() ** 0.5)
        shared = chance.choice(prefixes)[: chance.randint(0, length)] if chance.random() < 1 / 3 else []
        leave_after = chance.expovariate(20) if chance.random() < _LEAVING else None
        prompt = shared + tokens(length - len(shared))
        cases.append(Case(prompt, chance.randint(1, longest_output), chance.random() < 0.5, leave_after))
    return cases
