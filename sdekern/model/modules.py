"""Finds the modules and variables that a callable refers to, and detects changes to them."""

import sys
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._util.torch_private import MODULE_TABLES, get_version

_LIBRARIES = frozenset((*sys.stdlib_module_names, "torch", "numpy", "diffusers", "transformers"))
_PRIMITIVES = (Tensor, str, bytes, int, float, type(None))
_SEQUENCES = (list, tuple, deque)
_CONTAINERS = (dict, MappingProxyType, *_SEQUENCES)
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
# These limits bound the cost for a network that closes over a whole data set.
_MAX_OBJECTS = 10_000
_OBJECTS_PER_MODULE = 16  # added to that limit for each module whose settings are tracked
_MAX_ITEMS = 256  # of a container that are searched; later items are compared but not searched
_MAX_CHECKSUM_ELEMENTS = 1 << 24  # a larger array is subsampled


class Reference(NamedTuple):
    """A variable, attribute or item, and its value when it was read."""

    container: object
    key: object
    value: object


class ModuleSearch:
    """Finds the modules that `net` refers to.

    `roots()` searches again only if a reference on the path to a module, or one that was None, has
    been rebound.
    """

    def __init__(self, net: object) -> None:
        self._net = net
        self._search()

    def get_root_modules(self) -> list[nn.Module]:
        for container, key, value in self._references:
            if _dereference(container, key) is not value:
                self._search()
                break
        return self.last_roots

    def _search(self) -> None:
        chains = _find_reference_chains(self._net)
        self.last_roots = [
            chain[-1].value for chain in chains if isinstance(chain[-1].value, nn.Module)
        ]
        tracked = (chain for chain in chains if isinstance(chain[-1].value, nn.Module | None))
        self._references = list(
            {id(reference): reference for chain in tracked for reference in chain[1:]}.values()
        )


class Variables:
    """A snapshot of the variables, attributes and buffers that `net` can read, except weights.

    Args:
        net: object callable.
        follows_tensors: Tracks what a CUDA graph freezes. An in-place edit of an accelerator's
            tensor is then no change, while a module's hooks and public attributes are tracked.
    """

    def __init__(self, net: object, *, follows_tensors: bool = False) -> None:
        self._follows_tensors = follows_tensors
        self._entries = [
            (container, key, weakref.ref(v) if isinstance(v, Tensor) else v, self._summarize(v))
            for *_, (container, key, v) in _find_reference_chains(net, True, follows_tensors)[1:]
        ]

    def has_changed(self) -> bool:
        return not all(self._is_unchanged(*entry) for entry in self._entries)

    def ignore_changed(self) -> None:
        """Stops tracking what has changed: after a network call, its counters, logs and caches."""
        volatile = {id(entry[2]) for entry in self._entries if not self._is_unchanged(*entry)}
        self._entries = [
            s for s in self._entries if self._is_unchanged(*s) and id(s[0]) not in volatile
        ]

    def contains_length(self, length: int) -> bool:
        """Returns whether a tracked tensor, array or sequence has this length."""
        values = (_dereference(container, key) for container, key, *_ in self._entries)
        return any(
            np.shape(value)[:1] == (length,)
            if isinstance(value, Tensor | np.ndarray)
            else isinstance(value, list | tuple) and len(value) == length
            for value in values
        )

    def _is_unchanged(self, container: object, key: object, old: Any, summary: object) -> bool:
        value = _dereference(container, key)
        if isinstance(value, Tensor):
            old = old() if type(old) is weakref.ref else None
        elif isinstance(value, _PRIMITIVES) and type(value) is type(old) and value == old:
            return True
        return value is old and self._summarize(value) == summary

    def _summarize(self, value: object) -> object:
        """Returns a summary that differs after an in-place edit of `value`."""
        if isinstance(value, Tensor):
            if not value.is_cpu:
                return None if self._follows_tensors else get_version(value)
            is_dense = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
            if not is_dense or value.is_nested or value.is_quantized:
                return get_version(value)
            is_subsampled = value.numel() > _MAX_CHECKSUM_ELEMENTS
            return _compute_checksum(value), is_subsampled and get_version(value)
        if isinstance(value, np.ndarray):
            return _compute_checksum(value)
        if isinstance(value, dict):
            return list(value), _summarize_later_items(value.values())
        if isinstance(value, list | deque):
            return len(value), _summarize_later_items(value)
        return value.copy() if isinstance(value, set | bytearray) else None


def _compute_checksum(array: Tensor | np.ndarray) -> tuple[tuple[int, ...], int]:
    """Returns the shape and a CRC of the elements, which also shows writes through numpy."""
    elements = array.reshape(-1)
    elements = elements[:: len(elements) // _MAX_CHECKSUM_ELEMENTS | 1]
    if isinstance(elements, Tensor):
        dense = elements.detach().clone(memory_format=torch.contiguous_format)
        elements = dense.view(torch.uint8).numpy()
    return tuple(array.shape), zlib.crc32(elements.tobytes())


def _summarize_later_items(items: Iterable[object]) -> list[object]:
    later = islice(items, _MAX_ITEMS, None)
    return [item if isinstance(item, str | int | float) else id(item) for item in later]


def _find_reference_chains(
    net: object, tracks_values: bool = False, module_settings: bool = False
) -> list[tuple[Reference, ...]]:
    """Returns the chain of references from `net` to each object.

    With `tracks_values`, they also lead to primitives, and into modules. With `module_settings`,
    they lead to each module's hooks and public attributes, which a library's code may read.
    """
    names = {"__call__", "forward", "__wrapped__"}
    if tracks_values:
        names.update(MODULE_TABLES, ["data"])  # a UserDict or UserList stores its items in `data`
    # Attributes are followed only if some code names them, and each round may find more code.
    name_count = 0
    while name_count < len(names):
        name_count = len(names)
        visited = {id(net)}
        leaf_chains: list[tuple[Reference, ...]] = []
        chains: list[tuple[Reference, ...]] = [(Reference(None, None, net),)]
        limit = _MAX_OBJECTS
        for index, chain in enumerate(chains):
            if index == limit:
                break
            value = chain[-1].value
            if module_settings and isinstance(value, nn.Module):
                public = (name for name in vars(value) if name[0] != "_" and name != "training")
                names.update(public, _HOOK_TABLES)
                limit += _OBJECTS_PER_MODULE
            for container, key in _list_references(value, names):
                target = _dereference(container, key)
                if id(target) not in visited and not isinstance(target, _PRIMITIVES):
                    visited.add(id(target))
                    chains.append((*chain, Reference(container, key, target)))
                elif tracks_values:
                    leaf_chains.append((Reference(container, key, target),))
                elif target is None and not isinstance(container, FunctionType):
                    # A module may be assigned to it later.
                    leaf_chains.append((*chain, Reference(container, key, target)))
    return chains[:limit] + leaf_chains


def _list_references(value: object, names: set[str]) -> Iterator[tuple[object, object]]:
    """Yields (container, key) for each reference from `value` to another object."""
    if isinstance(value, FunctionType):
        yield from ((cell, "cell_contents") for cell in value.__closure__ or ())
        yield from ((value, name) for name in ("__defaults__", "__kwdefaults__"))
        if not _is_in_library(value):
            # Other names are injected by tools, as pytest does for an assert statement.
            used = sorted(set(filter(str.isidentifier, _list_names(value.__code__))))
            names.update(used)
            yield from ((value.__globals__, name) for name in used if name in value.__globals__)
    elif isinstance(value, MethodType):
        yield from ((value, name) for name in ("__self__", "__func__"))
    elif isinstance(value, partial):
        yield from ((value, name) for name in ("func", "args", "keywords"))
    elif isinstance(value, property):
        yield value, "fget"
    elif isinstance(value, dict):
        yield from ((value, key) for key in islice(value, _MAX_ITEMS))
    elif isinstance(value, _SEQUENCES):
        yield from ((value, index) for index in range(min(len(value), _MAX_ITEMS)))
    else:
        for owner in (value, *(value if isinstance(value, type) else type(value)).__mro__):
            if not (isinstance(owner, type | ModuleType) and _is_in_library(owner)):
                attributes = getattr(owner, "__dict__", {})
                yield from ((attributes, name) for name in sorted(names.intersection(attributes)))
                slots = getattr(owner, "__slots__", ()) if owner is not value else ()
                yield from ((value, name) for name in slots if name in names)


def _dereference(container: Any, key: Any) -> object:
    try:
        if type(container) is CellType:
            return container.cell_contents
        return container[key] if isinstance(container, _CONTAINERS) else getattr(container, key)
    except (LookupError, AttributeError, TypeError, ValueError):  # deleted, or not yet assigned
        return None


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)
        elif isinstance(constant, str):  # as given to getattr
            yield constant


def _is_in_library(value: object) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(name).partition(".")[0] in _LIBRARIES
