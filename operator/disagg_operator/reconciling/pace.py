"""A role's groups are replaced at the pace of a Deployment's rolling update."""

import math
from typing import NamedTuple


class Unit(NamedTuple):
    """A unit is one worker in a rollout: a group, or one replica of a Deployment."""

    name: str
    current: bool
    ready: bool = False
    available: bool = False
    """A worker is available once it has been ready for so long that every router knows of it."""


class Step(NamedTuple):
    retired: list[str]
    added: int


def next_step(units: list[Unit], count: int, *, surges: bool) -> Step:
    """This says which workers to retire now, and how many to add.

    Among equally useful workers, those earlier in `units` are retired first.
    """
    max_total = count + (math.ceil(count / 4) if surges else 0)
    min_available = count if surges else count - 1
    units = sorted(units, key=lambda unit: (unit.available, unit.ready))
    new = [unit for unit in units if unit.current]
    retired = new[: max(0, len(new) - count)]
    new = new[len(retired) :]
    old = [unit for unit in units if not unit.current]
    available = sum(unit.available for unit in new + old)
    # Old workers count even while they do not serve, since they may recover. A new one may never serve.
    spare = len(old) + sum(unit.available for unit in new) - min_available
    for unit in old:
        if spare > 0 and (not unit.ready or available - unit.available >= min_available):
            retired.append(unit)
            available -= unit.available
            spare -= 1
    added = min(count - len(new), max_total - len(units) + len(retired))
    return Step([unit.name for unit in retired], max(0, added))
