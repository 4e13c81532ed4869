"""One network call that a pipeline repeats at each step, such as one branch of guidance."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ..._util.torch_private import get_version, tree_flatten, tree_leaves, tree_unflatten

# Limits the extrapolation after two close calls, as a multiple of their difference.
MAX_EXTRAPOLATION = 1.5
GUIDANCE_ELEMENT_COUNT = 2048
# Guidance counts as linear if a weighted sum leaves at most this fraction of it unexplained.
MAX_GUIDANCE_RESIDUAL = 0.05


class _Leaf(NamedTuple):
    """An input at an earlier step. `copy` is None if its values are not compared."""

    value: object
    version: int | None = None
    copy: Tensor | None = None


class Branch:
    """Notices changes of the call's inputs, and forecasts its output from the last two."""

    def __init__(self) -> None:
        self.latent_input: str | None = None  # the name of the argument that holds the latents
        self._inputs: dict[str, list[_Leaf]] = {}
        self._outputs: list[tuple[int, list[object]]] = []
        self._structure = tree_flatten(None)[1]

    def update_inputs(
        self, inputs: Mapping[str, object], varying: Container[str], by_value: bool
    ) -> list[str]:
        """Stores `inputs`, and returns the names of those that differ from the last step's.

        Args:
            inputs: The network's arguments by name.
            varying: The names for which only shapes are compared.
            by_value: Also compares tensors that look unmodified, since a write through `.data`
                or numpy leaves no trace.
        """
        changed = [name for name in self._inputs if name not in inputs]
        previous, self._inputs = self._inputs, {}
        for name, value in inputs.items():
            leaves = [value] if value is None or isinstance(value, Tensor) else tree_leaves(value)
            stored = previous.get(name, [])
            compares = name not in varying
            if len(stored) != len(leaves) or not all(
                _is_unchanged(old, new, by_value) if compares else _has_shape_of(old.value, new)
                for old, new in zip(stored, leaves, strict=True)
            ):
                changed.append(name)
                stored = [_copy_leaf(leaf) if compares else _Leaf(leaf) for leaf in leaves]
            self._inputs[name] = stored
        return changed

    def find_latent_input(self, latents: Tensor, tolerance: float) -> None:
        """Sets `latent_input`, if a stored input contains `latents` up to a relative error."""
        for name, leaves in self._inputs.items():
            copies = [leaf.copy for leaf in leaves]
            view = view_as_latents(copies[0] if len(copies) == 1 else copies, latents)
            if view is not None and (view[0] - latents).norm() <= tolerance * latents.norm():
                self.latent_input = name
                return

    def clear_outputs(self) -> None:
        self._outputs.clear()

    def add_output(self, step: int, output: object) -> None:
        leaves, self._structure = tree_flatten(output)
        # A pipeline may edit the output, and a CUDA graph writes the next one over it.
        copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._outputs = [*self._outputs[-1:], (step, copies)]

    def forecast_output(self, step: int) -> object:
        """Extends the line through the last two outputs, with one launch for each tensor."""
        (first_step, first), (last_step, last) = self._outputs[0], self._outputs[-1]
        slope = min((step - last_step) / max(last_step - first_step, 1), MAX_EXTRAPOLATION)
        leaves = [
            ops.multistep(new, old, (), (1.0 + slope, -slope))
            if isinstance(new, Tensor) and isinstance(old, Tensor) and _is_float_batch(new)
            else new
            for old, new in zip(first, last, strict=True)
        ]
        return tree_unflatten(leaves, self._structure)


def view_as_latents(value: object, latents: Tensor) -> Tensor | None:
    """Views a network's input or output with the shape (copies, *latents.shape), if possible.

    Further channels or tokens at the end are dropped. The caller must verify the correspondence.
    """
    if isinstance(value, list) and value and all(_has_shape_of(value[0], item) for item in value):
        value = torch.stack(value) if isinstance(value[0], Tensor) else None
    if not (isinstance(value, Tensor) and _is_float_batch(value)) or len(value) % len(latents):
        return None
    shape = latents.shape[1:]
    if value.shape[1:].numel() == shape.numel():
        value = value.reshape(-1, *shape)
    if value.ndim != latents.ndim or any(np.less(value.shape[1:], shape)):
        return None
    view = value[(slice(None), *map(slice, shape))].unflatten(0, (-1, len(latents)))
    return view if view.device == latents.device else None


def estimate_guidance(outputs: Sequence[object], guided: Tensor) -> float | None:
    """The guidance weight with which the first sample of `guided` was mixed from `outputs`.

    It is None if no weighted sum explains `guided`, or if the outputs have another layout.
    """
    views = [view for output in outputs if (view := view_as_latents(output, guided)) is not None]
    if len(views) < len(outputs) or not views:
        return None
    if sum(map(len, views)) == 1:
        return 1.0
    stride = guided[0].numel() // GUIDANCE_ELEMENT_COUNT | 1
    rows = [view[:, 0].flatten(1)[:, ::stride].float() for view in (*views, guided[None])]
    vectors = torch.cat(rows).cpu().double().numpy()
    branches, target = vectors[:-1], vectors[-1]
    distance = np.linalg.norm(branches[:, None] - branches, axis=-1).max()
    if not (distance > 0 and np.isfinite(vectors).all()):
        return None
    weights = np.linalg.lstsq(branches.T, target, rcond=None)[0]
    # The sum is -1 where a pipeline negates the output, and not 1 where it rescales it.
    scale = weights.sum()
    if not scale:
        return None
    # Single weights would be arbitrary where two of the branches are nearly equal.
    weight = 0.5 + np.linalg.norm(target / scale - branches.mean(0)) / distance
    residual = np.linalg.norm(weights @ branches - target) / abs(scale)
    return float(weight) if residual < MAX_GUIDANCE_RESIDUAL * weight * distance else None


def _copy_leaf(leaf: object) -> _Leaf:
    return _Leaf(leaf, get_version(leaf), leaf.clone()) if isinstance(leaf, Tensor) else _Leaf(leaf)


def _is_unchanged(old: _Leaf, new: object, by_value: bool) -> bool:
    if old.copy is None or not isinstance(new, Tensor):
        is_primitive = isinstance(new, int | float | str) and type(new) is type(old.value)
        return new is old.value or (is_primitive and new == old.value)
    if not by_value and new is old.value and get_version(new) == old.version:
        return True
    return new.device == old.copy.device and torch.equal(new, old.copy)


def _has_shape_of(first: object, second: object) -> bool:
    return getattr(first, "shape", None) == getattr(second, "shape", None)


def _is_float_batch(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.ndim > 1 and tensor.numel() > 0
