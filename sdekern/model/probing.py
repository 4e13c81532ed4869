"""The cache for the results of probing a network, with its staleness rule."""

import ctypes
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

from torch import Tensor, nn

from .._util.torch_private import get_local_parameters, get_version, list_modules
from .modules import ModuleSearch, Variables

Result = TypeVar("Result")

MAX_ENTRIES = 64


def get_weight_stamp(weight: Tensor) -> Hashable:
    """Returns a value that changes when `weight` is modified or replaced, with no device read.

    A write through `.data` does not increment the version, but on a CPU it changes the first value.
    """
    address = weight.data_ptr() if type(weight) is nn.Parameter else 0
    first_value = ctypes.string_at(address, weight.itemsize) if address and weight.is_cpu else None
    return id(weight), get_version(weight), address, first_value


class _Entry:
    """A result, with the variables and weights that `function` had when it was computed."""

    def __init__(self, function: object, compute: Callable[[], object]) -> None:
        self._search = ModuleSearch(function)
        self._variables = Variables(function)
        self.result = compute()
        self._variables.ignore_changed()
        self._stamps = self._get_stamps()

    def is_stale(self) -> bool:
        return self._variables.has_changed() or self._stamps != self._get_stamps()

    def _get_stamps(self) -> list[Hashable]:
        modules = list_modules(self._search.get_root_modules())
        return [
            get_weight_stamp(weight)
            for module in modules
            for weight in get_local_parameters(module)
        ]


class ProbeCache:
    """One model's probing results.

    Attributes:
        dimension_counts: The dimension of each subspace of `project`. The key is computed from the
            projection's output, so an entry cannot be stale.
        label_signatures: The conditioning structures whose integer tensors are not graph indices.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self.dimension_counts: dict[Hashable, float] = {}
        self.label_signatures: set[Hashable] = set()

    def get(self, key: Hashable, function: object, compute: Callable[[], Result]) -> Result:
        """Returns `compute()`, cached until a weight or a variable of `function` changes."""
        entry = self._entries.get(key)
        if entry is None or entry.is_stale():
            entry = _Entry(function, compute)
            if len(self._entries) >= MAX_ENTRIES:
                self._entries.clear()
            self._entries[key] = entry
        return cast(Result, entry.result)
