"""Finds a basis in which the elements of samples are nearly uncorrelated, and ranks it by power."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..plan.bands import Basis, transform

# A transform is a dense matrix.
MAX_AXIS_LENGTH = 512
MIN_SPLIT_LENGTH = 144
MIN_FACTOR = 4
# Enough elements to choose the transforms.
SELECTION_ELEMENTS = 1 << 21
# The few strongest coefficients determine the image, and get a band each.
BAND_GROWTH = 1.4
# Eigenvectors replace cosines only if they lower the mean log power by this much.
EIGENVECTOR_MARGIN = 0.03


def find_frequencies(samples: Tensor, noise: Tensor) -> tuple[Basis, Tensor, list[int], Tensor]:
    """The basis, the order of its coefficients by falling power, and each band's size and power."""
    shape, centered = tuple(samples.shape[1:]), (samples - samples.mean(0)).float()
    subset = centered[: max(2, SELECTION_ELEMENTS // math.prod(shape))]
    axes = tuple(
        length for n in range(1, subset.ndim) for length in _split_axis(_flatten_to_axis(subset, n))
    )
    chosen = [
        _select_transform(subset.reshape(len(subset), *axes), n) for n in range(1, len(axes) + 1)
    ]
    matrices = tuple(matrix for matrix, _ in chosen)
    power = _estimate_power(*(transform(x, axes, matrices) for x in (centered, noise.float())))
    power = _smooth_power(power.view(axes), [n for n, (_, cosines) in enumerate(chosen) if cosines])
    power, order = power.flatten().sort(descending=True, stable=True)
    edges = [0]
    while edges[-1] < len(order):
        edges.append(min(max(edges[-1] + 1, int(edges[-1] * BAND_GROWTH)), len(order)))
    sizes = [end - start for start, end in pairwise(edges)]
    ranked = torch.repeat_interleave(order.new_tensor(sizes)).int()
    basis = Basis(shape, axes, matrices, ranked[order.argsort()])
    return basis, order, sizes, torch.stack([band.mean() for band in power.split(sizes)])


def _split_axis(rows: Tensor) -> tuple[int, ...]:
    """A long axis may be a flattened image, as Flux's tokens are."""
    length = rows.shape[1]
    splits: list[tuple[int, ...]] = [(length,)] if length <= MAX_AXIS_LENGTH else []
    if length >= MIN_SPLIT_LENGTH:
        widths = range(max(MIN_FACTOR, -(-length // MAX_AXIS_LENGTH)), MAX_AXIS_LENGTH + 1)
        divisors = [width for width in widths if not length % width]
        splits += [(length // w, w) for w in divisors if length >= MIN_FACTOR * w]

    def compute_cost(split: tuple[int, ...]) -> float:
        return _compute_mean_log_power(transform(rows, split, [*map(_create_dct, split)]))

    return min(splits, key=compute_cost) if len(splits) > 1 else splits[0] if splits else (length,)


def _select_transform(x: Tensor, axis: int) -> tuple[Tensor | None, bool]:
    """The transform of an axis, and whether it is by cosines. None is known to be spatial."""
    if not 1 < x.shape[axis] <= MAX_AXIS_LENGTH:
        return None, False
    cosines, (seen, unseen) = (
        _create_dct(x.shape[axis]),
        (_flatten_to_axis(h, axis) for h in x.tensor_split(2)),
    )
    eigen_power, cosine_power = (
        _compute_mean_log_power(unseen @ m.T) for m in (_compute_eigenvectors(seen), cosines)
    )
    return (
        (_compute_eigenvectors(_flatten_to_axis(x, axis)), False)
        if eigen_power < cosine_power - EIGENVECTOR_MARGIN
        else (cosines, True)
    )


def _flatten_to_axis(x: Tensor, axis: int) -> Tensor:
    return x.movedim(axis, -1).reshape(-1, x.shape[axis])


def _create_dct(length: int) -> Tensor:
    """The orthonormal DCT-II."""
    waves = np.cos(np.outer(np.arange(length), np.arange(length) + 0.5) * np.pi / length)
    return torch.from_numpy(waves / np.linalg.norm(waves, axis=1, keepdims=True)).float()


def _compute_eigenvectors(rows: Tensor) -> Tensor:
    return torch.linalg.eigh((rows.T @ rows).double()).eigenvectors.T.float().contiguous()


def _compute_mean_log_power(rows: Tensor) -> float:
    """Of all rotations, the one that decorrelates the columns minimizes this."""
    power = rows.square().mean(0)
    return float((power + 1e-6 * power.mean() + 1e-30).log().mean())


def _estimate_power(samples: Tensor, noise: Tensor) -> Tensor:
    """Much of a sample is its scaled noise, whose true variance replaces that of the draw."""
    noise = noise - noise.mean(0)
    variance = noise.square().mean(0) + 1e-30
    gain = (samples * noise).mean(0) / variance
    return gain.square() * variance.mean() + (samples - gain * noise).square().mean(0) + 1e-30


def _smooth_power(power: Tensor, axes: list[int]) -> Tensor:
    """Neighboring frequencies have similar power, which a few samples show only roughly."""
    unsmoothed = logs = power.log()
    for axis in axes:
        length = logs.shape[axis]
        padded = torch.cat([logs.narrow(axis, 0, 1), logs, logs.narrow(axis, -1, 1)], axis)
        logs = sum(padded.narrow(axis, shift, length) for shift in range(3)) / 3  # type: ignore[assignment]
    return ((unsmoothed + logs) / 2).exp()
