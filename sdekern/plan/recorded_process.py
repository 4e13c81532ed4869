"""The process of a loaded plan, which can only be compared with a real one."""

import math
from typing import Any, NoReturn

from ..processes import Process

# Betas that were computed in float32 and in float64 are the same schedule.
RELATIVE_TOLERANCE = 1e-4


class RecordedProcess(Process):
    """Equals any process whose `describe()` agrees with `description`."""

    def __init__(self, description: dict[str, Any]) -> None:
        self._description = dict(description)
        self._name = str(self._description["name"])

    def describe(self) -> dict[str, Any]:
        return dict(self._description)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Process) and _are_close(self._description, other.describe())

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        options = (f"{key}={value}" for key, value in self._description.items() if key != "name")
        return f"{self._name}({', '.join(options)})"

    def _reject_use(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(f"A plan file only describes its process, {self}; use the model's own.")

    scales = rates = time_at = _reject_use
    time_range = property(_reject_use)


def _are_close(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        same_keys = first.keys() == second.keys()
        return same_keys and all(_are_close(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_close, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=RELATIVE_TOLERANCE)
    return first == second
