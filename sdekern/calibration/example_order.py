"""Assigns the user's conditioning examples to trajectories."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .._util import tree_leaves

Column = Tensor | np.ndarray | Iterable[object]


class ExampleOrder:
    """The distinct rows of `columns`, shuffled by their content and the seed.

    Attributes:
        count: The number of distinct examples.
    """

    def __init__(self, columns: Sequence[Column], seed: int) -> None:
        index_by_digest: dict[bytes, int] = {}
        for index, entries in enumerate(zip(*map(_serialize_column, columns), strict=True)):
            digest = hashlib.blake2b(b"\0".join(entries), salt=seed.to_bytes(8)).digest()
            index_by_digest.setdefault(digest, index)
        indices = [index_by_digest[digest] for digest in sorted(index_by_digest)] or [0]
        self.count = len(indices)
        self._fitted = indices
        self._held_out = indices
        self._held_out_ids = range(0)

    def hold_out(self, trajectory_ids: range) -> None:
        """Reserves a quarter of the examples for `trajectory_ids`, if there are two or more."""
        self._held_out_ids = trajectory_ids
        if self.count > 1:
            split = self.count - max(1, self.count // 4)
            self._fitted, self._held_out = self._fitted[:split], self._fitted[split:]

    def get_indices(self, trajectory_ids: range) -> list[int]:
        """The example of each trajectory. Those after the held-out ones get the first example."""
        return list(map(self._get_index, trajectory_ids))

    def _get_index(self, trajectory_id: int) -> int:
        first_held_out = self._held_out_ids.start
        if trajectory_id in self._held_out_ids:
            return self._held_out[(trajectory_id - first_held_out) % len(self._held_out)]
        is_fitted = trajectory_id < first_held_out
        return self._fitted[trajectory_id % len(self._fitted) if is_fitted else 0]


def _serialize_column(column: Column) -> Iterator[bytes]:
    if isinstance(column, Tensor) and column.ndim:
        data = column.detach().cpu().resolve_neg().flatten().contiguous().view(torch.uint8)
        column = data.numpy().reshape(len(column), -1)
    if isinstance(column, np.ndarray) and column.dtype != object:
        return map(np.ndarray.tobytes, column.reshape(len(column), -1))
    return (b"\0".join(map(_serialize_leaf, tree_leaves(entry))) for entry in column)


def _serialize_leaf(value: object) -> bytes:
    if isinstance(value, Tensor):
        return next(_serialize_column(value[None]))
    return value.tobytes() if hasattr(value, "tobytes") else repr(value).encode()
