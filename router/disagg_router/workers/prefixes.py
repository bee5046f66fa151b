"""The router's guess at which prompts a worker has cached. A wrong guess costs only time."""

from collections import OrderedDict
from collections.abc import Sequence

_MOST_BLOCKS = 2**15  # for each worker, about 4 MB


def block_marks(tokens: Sequence[int], block_size: int) -> list[int]:
    """One for each full block, of all the tokens up to its end."""
    marks, mark = [], 0
    for end in range(block_size, len(tokens) + 1, block_size):
        marks.append(mark := hash((mark, *tokens[end - block_size : end])))
    return marks


class Prefixes:
    """Forgets as a worker's pool does: the least recently used first, and a prompt from its end."""

    def __init__(self) -> None:
        self._marks: OrderedDict[int, None] = OrderedDict()

    def held(self, marks: Sequence[int]) -> int:
        return next((index for index, mark in enumerate(marks) if mark not in self._marks), len(marks))

    def add(self, marks: Sequence[int], pool_blocks: int) -> None:
        for mark in reversed(marks):
            self._marks[mark] = None
            self._marks.move_to_end(mark)
        for _ in range(len(self._marks) - min(pool_blocks, _MOST_BLOCKS)):
            self._marks.popitem(last=False)
