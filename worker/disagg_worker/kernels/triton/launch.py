"""A kernel with its grid and arguments."""

from typing import Any, NamedTuple


class Launch(NamedTuple):
    """A value, so that exactly what would run can be compiled on a machine without a GPU."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> None:
        self.kernel[self.grid](*self.args, **self.options)
