"""How fast a role's groups are replaced. These are the rules of a Deployment's rolling update."""

import math
from typing import NamedTuple


class Unit(NamedTuple):
    """A worker, as a rollout sees it."""

    name: str
    current: bool
    ready: bool = False
    available: bool = False
    """Whether it has been ready for so long that every router knows of it."""


class Step(NamedTuple):
    retired: list[str]
    added: int


def next_step(units: list[Unit], count: int, *, surges: bool) -> Step:
    """Of equally useful workers, those earlier in `units` go first."""
    most = count + (math.ceil(count / 4) if surges else 0)
    fewest = count if surges else count - 1
    units = sorted(units, key=lambda unit: (unit.available, unit.ready))
    new = [unit for unit in units if unit.current]
    retired = new[: max(0, len(new) - count)]
    new = new[len(retired) :]
    old = [unit for unit in units if not unit.current]
    available = sum(unit.available for unit in new + old)
    # An old worker that does not serve may yet come back, which a new one that does not may never do.
    spare = len(old) + sum(unit.available for unit in new) - fewest
    for unit in old:
        if spare > 0 and (not unit.ready or available - unit.available >= fewest):
            retired.append(unit)
            available -= unit.available
            spare -= 1
    added = min(count - len(new), most - len(units) + len(retired))
    return Step([unit.name for unit in retired], max(0, added))
