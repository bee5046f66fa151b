"""This module finds which requests and limits ask for a GPU, and which the API server would refuse."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

GPU = "nvidia.com/gpu"
# This matches a MIG slice, a shared GPU or another device plugin's GPU, but not gpumem or gpudirect.
_OTHER_GPU = re.compile(r"nvidia\.com/mig-.+|(?!nvidia\.com/gpu$)[^/]+/([^/]*[-.])?v?gpu([-.].*)?")
_STANDARD = re.compile(r"cpu|memory|ephemeral-storage|hugepages-.+")
# This matches every quantity that Kubernetes accepts, and a little more.
_QUANTITY = re.compile(r"\s*([+-]?[\d.]*)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?\s*")
_FACTORS = {unit: Fraction(1000) ** power for power, unit in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)}
_FACTORS |= {f"{unit}i": Fraction(1024) ** power for power, unit in enumerate("KMGTPE", 1)}
_PLAIN_NUMBER = re.compile(r"[+-]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][+-]?\d{1,2})?")
_UNDER_A_MEGABYTE = re.compile(r"[1-9]\d{0,8}m")
_UNITS = "Write memory as 512Mi or 2G, and CPU as 2 or 500m."


def asks_for_own_gpu(resources: Any) -> bool:
    """This says whether the resources get a GPU by a claim, or by a resource other than nvidia.com/gpu."""
    given = dict(_entries(resources))
    names = [
        name
        for kind in ("requests", "limits")
        for name, amount in _entries(given.get(kind))
        if _amount(amount)
    ]
    return bool(given.get("claims")) or any(map(_OTHER_GPU.fullmatch, names))


def misspellings(resources: Any, path: str) -> Iterator[str]:
    for key, amounts in _entries(resources):
        if key not in ("requests", "limits", "claims"):
            yield f"{path}.{key}: unknown field. Amounts go under requests or limits."
        for name, amount in _entries(amounts):
            if "/" not in name and not _STANDARD.fullmatch(name):
                valid = f"cpu, memory, ephemeral-storage, hugepages-SIZE, or one with a domain, such as {GPU}"
                yield f"{path}.{key}.{name}: no such resource. A container takes {valid}."
            elif not _QUANTITY.fullmatch(str(amount)):
                yield f"{path}.{key}.{name}: {amount!s:.80} is no quantity. {_UNITS}"
            elif (key, name) == ("limits", "memory") and _UNDER_A_MEGABYTE.fullmatch(str(amount)):
                yield f"{path}.{key}.{name}: {amount} is in thousandths of a byte. {_UNITS}"


def contradictions(resources: Any, path: str) -> Iterator[str]:
    """`resources` must be as the pod would have them, with the operator's defaults merged in."""
    given = dict(_entries(resources))
    limits = dict(_entries(given.get("limits")))
    for name, request in _entries(given.get("requests")):
        is_device = "/" in name and "kubernetes.io/" not in name
        asked = _amount(request)
        limit = _amount(limits.get(name))
        if is_device and name not in limits:
            yield f"{path}.requests.{name}: a device needs a limit. Give it under limits."
        elif asked is not None and limit is not None and (asked > limit or (is_device and asked != limit)):
            rule = "must equal" if is_device else "may not exceed"
            origin = " Unless it is given, that is tensorParallel." if name == GPU else ""
            yield f"{path}.requests.{name}: {request} {rule} its limit, which is {limits[name]}.{origin}"


def _amount(quantity: Any) -> Fraction | None:
    """This returns None for a quantity that is left to the API server to judge."""
    if not (parts := _QUANTITY.fullmatch(str(quantity))):
        return None
    number = parts[1]
    unit = parts[2] or ""
    if unit not in _FACTORS:
        number += unit
        unit = ""
    return Fraction(number) * _FACTORS[unit] if _PLAIN_NUMBER.fullmatch(number) else None


def _entries(mapping: Any) -> list[tuple[str, Any]]:
    """Nulls and `$patch` are left out, since they only direct the merge."""
    items = mapping.items() if isinstance(mapping, dict) else ()
    return [(key, value) for key, value in items if value is not None and key != "$patch"]
