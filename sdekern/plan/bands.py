"""Sums whose weights vary with frequency, as stages of a calibrated plan."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._util import tree_map_only
from ..processes.on_device import DeviceCache


class _ComparedByValue:
    """A dataclass's own comparison cannot handle tensors."""

    def __eq__(self, other: object) -> bool:
        return self is other or (
            type(other) is type(self) and _get_values(self) == _get_values(other)
        )

    def __hash__(self) -> int:
        return hash(type(self))


def _get_values(record: object) -> object:
    compared = {name: value for name, value in vars(record).items() if name != "_copies"}
    return tree_map_only(Tensor, Tensor.tolist, compared)


@dataclass(frozen=True, eq=False)
class Basis(_ComparedByValue):
    """An orthonormal transform of one sample, whose coefficients fall into bands."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]  # the shape, with long axes split in two
    matrices: tuple[Tensor | None, ...]  # one for each axis, or None where it is not transformed
    bands: Tensor  # of each coefficient, as int32
    mean: Tensor | None = None  # the coefficients of a tensor that is the same in every sample
    _copies: DeviceCache = field(default_factory=DeviceCache, init=False, repr=False)

    def coefficients(self, x: Tensor) -> Tensor:
        """One row for each sample."""
        return transform(x, self.axes, self._get_matrices(x))

    def samples(self, coefficients: Tensor) -> Tensor:
        inverses = [None if one is None else one.T for one in self._get_matrices(coefficients)]
        return transform(coefficients, self.axes, inverses).view(-1, *self.shape)

    def convert_like(self, x: Tensor, constant: Tensor) -> Tensor:
        """A cached copy of `constant` with the device and dtype of `x`."""
        return constant.to(x) if is_compiling() else self._copies.get_like(x, constant)

    def _get_matrices(self, x: Tensor) -> list[Tensor | None]:
        return [
            None if matrix is None else self.convert_like(x, matrix) for matrix in self.matrices
        ]


def transform(x: Tensor, axes: Sequence[int], matrices: Sequence[Tensor | None]) -> Tensor:
    """Multiplies along each of `axes`, which span the end of `x`, and flattens them."""
    size = after = math.prod(axes)
    for length, matrix in zip(axes, matrices, strict=True):
        after //= length
        if matrix is not None and after == 1:
            x = x.reshape(-1, length) @ matrix.T
        elif matrix is not None:
            # `@` would transpose x and fold it into one product, which takes two copies.
            x = x.reshape(-1, length, after)
            x = torch.bmm(matrix.expand(len(x), -1, -1), x)
    return x.reshape(-1, size)


@dataclass(frozen=True, eq=False)
class BandedSum(_ComparedByValue):
    """`weights` has a row for each term, the basis's mean last, and a column for each band.

    One more column holds scalar weights, for samples of another shape than the basis has.
    """

    basis: Basis
    weights: Tensor

    def __call__(self, *terms: Tensor, extra: Tensor | None = None) -> Tensor:
        basis, stacked = self.basis, torch.stack(terms)
        weights, device = basis.convert_like(stacked, self.weights), stacked.device.type
        if stacked.shape[2:] != basis.shape:
            return (stacked.movedim(0, -1) * weights[: len(terms), -1]).sum(-1)
        casts = device != "meta" and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if casts else nullcontext():
            bands = basis.convert_like(stacked.new_empty(0, dtype=torch.int32), basis.bands)
            weights = weights.index_select(1, bands)
            coefficients = basis.coefficients(stacked).view(*stacked.shape[:2], len(bands))
            total = (coefficients * weights[: len(terms), None]).sum(0)
            if basis.mean is not None:
                total = total.addcmul(weights[-1], basis.convert_like(stacked, basis.mean))
            return basis.samples(total)


@dataclass(frozen=True)
class GuidanceDifference:
    """The conditional output minus the unconditional one, which a run passes as `extra`."""

    def __call__(self, extra: Tensor | None = None) -> Tensor:
        if extra is None:
            raise ValueError(
                "This plan needs the conditional and unconditional outputs separately, but got "
                "only the guided one. Pass uncond= and use run.predict(), or use plan.scalars."
            )
        return extra
