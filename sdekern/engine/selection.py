"""Indices that select samples of a batch, and the seeds of samples that are repeated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels import NoiseKey, convert_key_to_tensors

# Both are odd, and are part of the seed layout in docs/seeds.md.
_OFFSET_MULTIPLIER = 0x5851F42D4C957F2D
_GENERATION_MULTIPLIER = 0x14057B7EF767814F

SampleIndex = int | Sequence[int] | slice | np.ndarray | Tensor


def as_sample_index(index: SampleIndex, batch_size: int, device: torch.device) -> Tensor:
    """Returns a new int64 tensor on `device`. Integers on an accelerator are not read."""
    message = "index must be a sequence of integers, a boolean mask or a slice, got"
    try:
        if isinstance(index, slice):
            index = range(batch_size)[index]
        if isinstance(index, np.ndarray):
            index = index.copy()  # torch takes no negative strides
        values = torch.as_tensor(index, device=getattr(index, "device", "cpu"))
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{message} {index!r}.") from None
    if values.ndim > 1 or (values.is_floating_point() and values.numel()):
        raise TypeError(f"{message} {values.dtype} of shape {tuple(values.shape)}.")
    values = values.reshape(-1) if values.dtype == torch.bool else values.long().reshape(-1)
    try:
        positions = torch.arange(batch_size, device=values.device)[values]
    except IndexError as error:
        raise IndexError(f"index does not fit a batch of {batch_size} rows: {error}") from None
    return positions.to(device, non_blocking=values.is_cpu)


class SeedOffsets(NamedTuple):
    """A sample's seed is the run's plus its offset, which is 0 until it is repeated or rewound."""

    offsets: Tensor | None = None
    generation: int = 0

    def apply_to_key(self, key: NoiseKey, x: Tensor) -> NoiseKey:
        if self.offsets is None:
            return key
        return convert_key_to_tensors(key, len(x), x.device)[0] + self.offsets, key[1], key[2]

    def select_samples(self, index: Tensor) -> "SeedOffsets":
        """The first copy of a sample keeps its offset; later copies derive one from their rank."""
        values, order = index.sort(stable=True)
        ranks = torch.arange(len(index), device=index.device) - torch.searchsorted(values, values)
        ranks = torch.empty_like(ranks).scatter_(0, order, ranks)
        offsets = torch.zeros_like(index) if self.offsets is None else self.offsets[index]
        offsets = offsets.where(ranks == 0, self._derive_offsets(offsets, ranks))
        return SeedOffsets(offsets, self.generation + 1)

    def replace_all(self, x: Tensor) -> "SeedOffsets":
        """Derives a new offset for every sample of `x`."""
        offsets = x.new_zeros(len(x), dtype=torch.int64) if self.offsets is None else self.offsets
        return SeedOffsets(self._derive_offsets(offsets, 0), self.generation + 1)

    def _derive_offsets(self, offsets: Tensor, ranks: Tensor | int) -> Tensor:
        counter = torch.full_like(offsets, self.generation + 1 << 32) + ranks
        mixed = offsets * _OFFSET_MULTIPLIER + counter * _GENERATION_MULTIPLIER
        return mixed ^ mixed >> 32 & 0xFFFFFFFF
