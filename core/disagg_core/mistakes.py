"""This module says which field of a manifest is wrong, with the valid values or the nearest name."""

import difflib
from collections.abc import Iterator
from typing import get_args

from pydantic_core import ErrorDetails

from disagg_core.spec import DisaggDeployment, Section


def _paths(section: type[Section]) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        path = (field.alias or name,)
        kind = (get_args(field.annotation) or (field.annotation,))[0]
        yield path
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from (path + rest for rest in _paths(kind))


_PATHS = list(_paths(DisaggDeployment))
NO_BREAK_SPACE_HINT = "It has a no-break space, as text from a web page may. Use plain spaces."


def explain(error: ErrorDetails) -> str:
    path = tuple(map(str, error["loc"]))
    given = error["input"]
    if error["type"] == "extra_forbidden":
        problem = f"unknown field. {_hint(path[:-1], path[-1])}"
    elif error["type"] == "missing":
        problem = "this field is required"
    elif error["type"] == "model_type":
        problem = f"expected a mapping with fields such as {_names_in(path)[0]}"
    else:
        problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if not isinstance(given, dict | list):
            problem += f" (got {given!r:.80})"
        if error["type"] == "string_type" and isinstance(given, int | float):
            problem += ". Put it in quotes."
        elif error["type"] in ("int_type", "float_type", "bool_type") and isinstance(given, str):
            problem += ". Write it with no quotes and no unit."
    return f"{'.'.join(path)}: {problem}"


def _hint(section: tuple[str, ...], name: str) -> str:
    names = {known.lower(): known for known in _names_in(section)}
    if "\N{NO-BREAK SPACE}" in name:
        return NO_BREAK_SPACE_HINT
    if places := [".".join(path) for path in _PATHS if path[-1] == name]:
        return f"Did you mean {' or '.join(places)}?"
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return f"Did you mean {names[nearest[0]]}?"
    return f"The fields here are {', '.join(names.values())}."


def _names_in(section: tuple[str, ...]) -> list[str]:
    fields = tuple(step for step in section if not step.isdigit())  # a list's items all have the same fields
    return [path[-1] for path in _PATHS if path[:-1] == fields]
