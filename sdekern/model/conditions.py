"""Conditioning: any nested containers and objects, with per-sample and shared leaves.

A per-sample leaf is a tensor or array whose first size is the batch size, or a list with one entry
for each sample. Every other leaf is shared by the batch.
"""

import copy
import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import partial
from numbers import Number
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._util.torch_private import tree_flatten, tree_unflatten

Condition: TypeAlias = Any  # whatever the network accepts, or a leaf of that
# Leaves by id. They stay shared if the batch size later becomes equal to their length.
SharedLeaves = dict[int, Condition]
LeafFunction = Callable[[Condition], Condition]
LeafPredicate = Callable[[Condition], bool]

_ARRAYS = (Tensor, np.ndarray)
_PRIMITIVES = (*_ARRAYS, Number, str)


def unpack_arguments(cond: Condition) -> tuple[tuple[Condition, ...], dict[str, Condition]]:
    """Returns the network's extra arguments: a tuple is positional, and a dict gives keywords."""
    if isinstance(cond, dict):
        return (), cond
    if cond is None:
        return (), {}
    return cond if type(cond) is tuple else (cond,), {}


def broadcast_condition(cond: Condition, batch_size: int) -> Condition:
    """Repeats each tensor whose first size is 1 to `batch_size`."""

    def broadcast_leaf(leaf: Condition) -> Condition:
        if isinstance(leaf, Tensor) and _get_length(leaf) == 1:
            return leaf.expand(batch_size, *leaf.shape[1:]).contiguous()
        return leaf

    if cond is None or batch_size == 1:
        return cond
    return _map_leaves(broadcast_leaf, cond, partial(_is_per_sample_list, batch_size=batch_size))


def join_conditions(
    conditions: Sequence[Condition],
    batch_sizes: Sequence[int],
    name: str,
    shared_leaves: Collection[Condition] = (),
) -> Condition:
    """Concatenates `conditions`, which have `batch_sizes`, along the batch dimension.

    Leaves in `shared_leaves` are passed unchanged. `name` is the subject of error messages.
    """

    def join_leaves(*leaves: Condition) -> Condition:
        first = leaves[0]
        if any(first is leaf for leaf in shared_leaves):
            return first
        if all(map(_is_per_sample_list, leaves, batch_sizes)):
            return type(first)(entry for leaf in leaves for entry in leaf)
        if isinstance(first, _ARRAYS):
            shapes = [(size, *first.shape[1:]) for size in batch_sizes]
            if [getattr(leaf, "shape", None) for leaf in leaves] == shapes:
                return torch.cat(leaves) if isinstance(first, Tensor) else np.concatenate(leaves)
        if all(leaf is first for leaf in leaves):
            return first
        if all(attributes := list(map(_get_attributes, leaves))):
            joined = join_conditions(attributes, batch_sizes, name, (*shared_leaves, first))
            return _replace_attributes(first, joined)
        for leaf in leaves:
            if leaf is not first and not _is_equal(leaf, first):
                raise ValueError(
                    f"{name} share one network call, so they may differ only in tensors, which "
                    "must start with the batch size or 1, and otherwise agree in shape; got "
                    f"{getattr(first, 'shape', first)!r} and {getattr(leaf, 'shape', leaf)!r}."
                )
        return first

    if all(isinstance(cond, Tensor) for cond in conditions) or all(c is None for c in conditions):
        return join_leaves(*conditions)
    if all(isinstance(cond, dict) and cond.keys() == conditions[0].keys() for cond in conditions):
        conditions = [{key: cond[key] for key in conditions[0]} for cond in conditions]
    predicates = [partial(_is_per_sample_list, batch_size=size) for size in batch_sizes]
    leaves, structures = zip(*map(_flatten_condition, conditions, predicates), strict=True)
    if any(other != structures[0] for other in structures) or any(c is None for c in conditions):
        types = ", ".join(type(cond).__name__ for cond in conditions)
        raise ValueError(
            f"{name} must contain the same arguments in the same structure, got {types}."
        )
    return tree_unflatten(list(map(join_leaves, *leaves)), structures[0])


def select_samples(
    cond: Condition, index: Tensor | slice, batch: int, shared: SharedLeaves | None = None
) -> Condition:
    """Returns the conditioning of the samples at `index`, out of `batch` samples."""

    def select_entries(leaf: Condition) -> Condition:
        if isinstance(index, slice):
            return leaf[index]
        if isinstance(leaf, _ARRAYS):
            return leaf[index.to(leaf.device) if isinstance(leaf, Tensor) else index.tolist()]
        entries = [leaf[position] for position in index.tolist()]
        return tuple(entries) if isinstance(leaf, tuple) else entries

    return map_per_sample_leaves(select_entries, cond, batch, shared)


def map_per_sample_leaves(
    function: LeafFunction, cond: Condition, batch_size: int, shared: SharedLeaves | None = None
) -> Condition:
    """Applies `function` to each per-sample leaf, and adds the other leaves to `shared`.

    Raises:
        ValueError: If a list or tuple could be either per-sample or shared.
    """
    shared_leaves = {} if shared is None else shared

    def is_leaf(node: Condition) -> bool:
        is_shared = shared_leaves.get(id(node)) is node
        if is_shared or type(node) not in (list, tuple, range):
            return is_shared
        if len(node) != batch_size:  # as a leaf, it keeps its id and is recognized later
            return all(isinstance(x, _PRIMITIVES) and _get_length(x) != batch_size for x in node)
        has_numbers = all(isinstance(entry, Number) for entry in node)
        is_ambiguous = _has_leading_size(node, {1, batch_size})
        if type(node) is tuple:
            has_arrays = all(isinstance(entry, _ARRAYS) for entry in node)
            is_ambiguous = (has_numbers or has_arrays) and not is_ambiguous
        if batch_size > 1 and is_ambiguous:
            raise ValueError(
                f"The conditioning holds a {type(node).__name__} of {batch_size} entries, which "
                f"may be one for each of the {batch_size} samples or shared by all. If they are "
                "per-sample, stack them, or pass a list if their lengths differ. If they are "
                "shared, put them in a dict."
            )
        return has_numbers or _is_per_sample_list(node, batch_size)

    def visit_leaf(leaf: Condition) -> Condition:
        length = _get_length(leaf)
        if length == batch_size and shared_leaves.get(id(leaf)) is not leaf:
            return function(leaf)
        # A tensor of length 1 is broadcast instead.
        if length is not None and not (length == 1 and isinstance(leaf, Tensor)):
            shared_leaves[id(leaf)] = leaf
        return leaf

    return _map_nested(visit_leaf, cond, is_leaf)


def count_examples(cond: Condition) -> int:
    """Returns the length of the per-sample leaves, when no batch size is given."""
    lengths: set[int] = set()
    number_list_lengths: set[int] = set()

    def record_length(leaf: Condition) -> Condition:
        if type(leaf) is not range and _get_length(leaf) is not None:
            lengths.add(len(leaf))
        return leaf

    def is_leaf(node: Condition) -> bool:
        if type(node) not in (list, tuple) or not node:
            return False
        if type(node) is list and all(isinstance(entry, Number) for entry in node):
            number_list_lengths.add(len(node))
        leading = {len(node[0])} if isinstance(node[0], _ARRAYS) and node[0].ndim else set()
        return _is_per_sample_list(node, len(node)) and not _has_leading_size(node, {1, *leading})

    _map_nested(record_length, cond, is_leaf)
    # If there are other per-sample leaves, a list of numbers may be a shared setting.
    lengths = lengths - {1} or number_list_lengths - {1}
    if len(lengths) > 1 or 0 in lengths:
        raise ValueError(
            "Tensors in cond and uncond must start with the number of examples, or with 1 to be "
            f"shared by all, got leading sizes {sorted(lengths)}."
        )
    return lengths.pop() if lengths else 1


def list_arrays(cond: Condition) -> list[Tensor | np.ndarray]:
    """Returns the tensors and arrays in `cond`, including those in attributes of objects."""
    if isinstance(cond, Tensor):
        return [cond]
    leaves: list[Condition] = []
    _map_nested(leaves.append, cond, lambda _: False)
    return [leaf for leaf in leaves if isinstance(leaf, _ARRAYS)]


def copy_leaves(value: Condition) -> Condition:
    """Returns a copy that is unaffected when the caller modifies a tensor, an array or a list.

    Tensors that require grad are being trained, and are not copied.
    """

    def copy_leaf(leaf: Condition) -> Condition:
        if isinstance(leaf, Tensor):
            return leaf if leaf.requires_grad else leaf.clone()
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return _map_nested(copy_leaf, value, lambda _: False)


def _get_length(node: Condition) -> int | None:
    is_sized = type(node) in (list, tuple, range) or (isinstance(node, _ARRAYS) and node.ndim)
    return len(node) if is_sized else None


def _is_per_sample_list(node: Condition, batch_size: int) -> bool:
    """True for a list of captions, for example. A list of batched tensors is only a container."""
    if type(node) not in (list, tuple) or len(node) != batch_size:
        return False
    if all(entry is None or isinstance(entry, str) for entry in node):
        return any(entry is not None for entry in node)
    has_numbers = all(isinstance(entry, Number) for entry in node)
    return type(node) is list and not has_numbers and not _has_leading_size(node, {1, batch_size})


def _has_leading_size(entries: Sequence[Condition], sizes: set[int]) -> bool:
    """Returns whether `entries` contain arrays, and the first size of each is in `sizes`."""
    arrays = [leaf for leaf in tree_flatten(entries)[0] if isinstance(leaf, _ARRAYS)]
    return bool(arrays) and all(array.ndim and len(array) in sizes for array in arrays)


def _flatten_condition(cond: Condition, is_leaf: LeafPredicate) -> tuple[list[Condition], Any]:
    """The outermost tuple contains the network's arguments, so it is never a leaf."""
    arguments = cond if type(cond) is tuple else None
    return tree_flatten(cond, is_leaf=lambda node: node is not arguments and is_leaf(node))


def _map_leaves(function: LeafFunction, cond: Condition, is_leaf: LeafPredicate) -> Condition:
    if cond is None or isinstance(cond, Tensor):
        return function(cond)
    leaves, structure = _flatten_condition(cond, is_leaf)
    return tree_unflatten(list(map(function, leaves)), structure)


def _map_nested(
    function: LeafFunction, cond: Condition, is_leaf: LeafPredicate, *ancestors: object
) -> Condition:
    """Also maps the attributes of objects, which are copied. `ancestors` breaks cycles."""

    def visit_leaf(leaf: Condition) -> Condition:
        if any(leaf is outer for outer in ancestors) or not (attributes := _get_attributes(leaf)):
            return function(leaf)
        mapped = _map_nested(function, attributes, is_leaf, *ancestors, leaf)
        return _replace_attributes(leaf, mapped)

    return _map_leaves(visit_leaf, cond, is_leaf)


def _get_attributes(node: Condition) -> dict[str, Condition]:
    """Returns the attributes of an object that may contain a per-sample leaf, or else {}."""
    if node is None or isinstance(node, _PRIMITIVES) or callable(node):
        return {}
    if isinstance(node, dict):
        return dict(node)
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    attributes = dict(getattr(node, "__dict__", {}))
    for leaf in tree_flatten(attributes, is_leaf=lambda value: type(value) is list)[0]:
        if isinstance(leaf, (*_ARRAYS, list, SimpleNamespace)) or dataclasses.is_dataclass(leaf):
            return attributes
    return {}


def _replace_attributes(node: Condition, attributes: dict[str, Condition]) -> Condition:
    result = copy.copy(node)
    for name, value in attributes.items():
        (dict.__setitem__ if isinstance(node, dict) else object.__setattr__)(result, name, value)
    return result


def _is_equal(first: Condition, second: Condition) -> bool:
    """Compares by value, because a run has separate copies of a leaf that cond and uncond share."""
    if type(first) is not type(second) or isinstance(first, list):
        return False
    if isinstance(first, _ARRAYS):
        return first.shape == second.shape and bool((first == second).all())
    return bool(first == second)
