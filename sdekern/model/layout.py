"""Converts between a dict of tensors and one flat state."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor

from .. import ops
from ..kernels import check_tensor

Batch = Tensor | Mapping[str, Tensor]


@dataclass(frozen=True)
class Layout:
    """The name and the per-sample shape of each entry, sorted by name."""

    parts: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def from_batch(
        cls, batch: Mapping[str, Any], name: str = "a state"
    ) -> tuple[Self, tuple[int, int]]:
        """Returns the layout of a dict of tensors or shapes, and the shape of its flat state."""
        shapes = {key: getattr(entry, "shape", entry) for key, entry in batch.items()}
        for key, shape in shapes.items():
            if not isinstance(shape, tuple | list):
                raise TypeError(
                    f"Entry {key!r} of {name} must be a tensor or shape, got {shape!r}."
                )
        batch_sizes = {ops.validate_shape(shape) if shape else -1 for shape in shapes.values()}
        if len(batch_sizes) != 1 or -1 in batch_sizes:
            raise ValueError(f"The entries of {name} must start with one batch size, got {shapes}.")
        layout = cls(tuple((key, tuple(map(int, shapes[key][1:]))) for key in sorted(shapes)))
        return layout, (batch_sizes.pop(), sum(math.prod(shape) for _, shape in layout.parts))


def flatten_batch(layout: Layout | None, batch: object, name: str) -> Tensor:
    """Concatenates the entries of the argument `name`. Returns it unchanged if `layout` is None."""
    if layout is None:
        return cast(Tensor, batch)
    shapes = dict(layout.parts)
    if not isinstance(batch, Mapping) or batch.keys() != shapes.keys():
        received = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise ValueError(f"{name} must be a dict of {list(shapes)}, got {received}.")
    entries: list[Tensor] = []
    for key, shape in shapes.items():
        check_tensor(f"{name}[{key!r}]", entry := batch[key])
        expected = (*(entries[0] if entries else entry).shape[:1], *shape)
        if entry.shape != expected:
            raise ValueError(
                f"{name}[{key!r}] has shape {tuple(entry.shape)}, expected {expected}."
            )
        entries.append(entry.reshape(len(entry), math.prod(shape)))
    return torch.cat(entries, 1)


def unflatten_batch(layout: Layout | None, x: Tensor) -> Any:
    """Splits the last dimension into a dict of new tensors. Returns `x` if `layout` is None."""
    if layout is None:
        return x
    chunks = x.split([math.prod(shape) for _, shape in layout.parts], -1)
    return {
        name: chunk.reshape((*x.shape[:-1], *shape)).clone(memory_format=torch.contiguous_format)
        for (name, shape), chunk in zip(layout.parts, chunks, strict=True)
    }
