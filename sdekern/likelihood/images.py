"""Bits per dimension of quantised data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from .._util import SampleError
from ..kernels.noise import (
    Distribution,
    Ids,
    Seed,
    Stream,
    draw_seed,
    make_noise_key,
    validate_integer,
)
from ..model import Model
from .batching import iterate_batches, slice_key
from .functions import LikelihoodSettings, make_likelihood
from .results import LikelihoodResult

# float32 must represent a level plus a fraction.
MAX_LEVELS = 1 << 16
# Converting an entire data set to 64 bits would take eight times its memory.
CHUNK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class BitsPerDim(LikelihoodResult):
    """Code lengths. `stderr` is in bits per dimension, and `log_prob` is for the dequantised data.

    Attributes:
        bits_per_dim: Each image's code length in bits over its `dimensions`, of shape (B,).
    """

    bits_per_dim: Tensor


def bits_per_dim(
    model: Model,
    images: Tensor | np.ndarray,
    *,
    levels: int = 256,
    data_range: tuple[float, float] = (-1.0, 1.0),
    seed: Seed = None,
    ids: Ids = None,
    cond: object = None,
    grad: bool | None = None,
    batch_size: int | None = None,
    checkpoint: bool = False,
    progress: bool = False,
    **settings: Unpack[LikelihoodSettings],
) -> BitsPerDim:
    """Compute an unbiased estimate of an upper bound on the code length of integer images.

    Level k is dequantised to a uniform draw from bin k of `levels` equal bins across `data_range`.

    Args:
        model: The network and its process.
        images: Integers from 0 to `levels` - 1, of shape (B, C, H, W).
        levels: The number of quantisation levels.
        data_range: The range (low, high) of the data that the model was trained on.
        seed: The seed of the dequantisation noise and the probes.
        ids: Each image's id.
        cond: The network's conditioning.
        grad: Whether to record gradients. By default, if `cond` requires them.
        batch_size: The number of images that are solved at once.
        checkpoint: Whether the backward pass calls the network again to save memory.
        progress: Whether to show a progress bar over the batches.
        **settings: The keywords of `Likelihood`.

    Returns:
        The bits per dimension, and their estimated errors.

    Raises:
        SampleError: If some images fail. Its `result` contains the others.
        TypeError: If `images` is not an integer array, or an argument is unknown.
        ValueError: If `images` has values outside `levels`, or another shape than the model.

    Examples:
        >>> model = sk.from_pretrained("google/ddpm-cifar10-32")
        >>> sk.bits_per_dim(model, images, seed=0).bits_per_dim.mean()
    """
    likelihood = make_likelihood("bits_per_dim", model, settings)
    low, high = _validate_data_range(data_range)
    if validate_integer("levels", levels, MAX_LEVELS + 1) < 2:
        raise ValueError(f"levels must be at least 2, got {levels}.")
    images = _validate_images(model, images, levels)
    _, network_dtype, device = model.get_placement(device=None if images.is_cpu else images.device)

    seed = draw_seed() if seed is None else seed
    key = make_noise_key(seed, ids, Stream.DEQUANTISE, len(images), device)
    bin_width = (high - low) / levels
    x = torch.empty(images.shape, dtype=kernels.get_arithmetic_dtype(network_dtype), device=device)
    for chunk in _iterate_chunks(images):
        offsets = kernels.fill(
            Distribution.UNIFORM,
            x[chunk].shape,
            slice_key(key, chunk),
            device=device,
            backend=settings.get("backend"),
        )
        x[chunk] = (images[chunk].to(device).double() + offsets) * bin_width + low

    try:
        result = likelihood(
            x,
            seed=seed,
            ids=ids,
            cond=cond,
            grad=grad,
            batch_size=batch_size,
            checkpoint=checkpoint,
            progress=progress,
        )
    except SampleError as error:
        error.result = _convert_to_bits(error.result, bin_width)
        raise
    return _convert_to_bits(result, bin_width)


def _convert_to_bits(result: LikelihoodResult, bin_width: float) -> BitsPerDim:
    scale = result.dimensions.double() * math.log(2)
    bits = -result.log_prob / scale - math.log2(bin_width)
    return BitsPerDim(**vars(replace(result, stderr=result.stderr / scale)), bits_per_dim=bits)


def _validate_data_range(data_range: tuple[float, float]) -> tuple[float, float]:
    try:
        low, high = map(float, data_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"data_range must be (low, high) with low < high, got {data_range!r}.")
    return low, high


def _validate_images(model: Model, images: Tensor | np.ndarray, levels: int) -> Tensor:
    if isinstance(images, np.ndarray) and images.dtype.kind in "biu":
        images = torch.from_numpy(images.astype(images.dtype.newbyteorder("="), order="C"))
    if not isinstance(images, Tensor) or images.is_floating_point() or images.is_complex():
        raise TypeError(
            f"images must be an integer tensor such as uint8, with levels 0 to {levels - 1}, "
            f"got {getattr(images, 'dtype', type(images).__name__)}. For continuous data, call "
            "log_likelihood."
        )
    if images.dtype == torch.bool and levels != 2:
        raise TypeError(f"Boolean images have 2 levels, got levels={levels}. Pass levels=2.")
    if images.ndim < 2 or images.shape[1:] != tuple(model.shape or images.shape[1:]):
        raise ValueError(
            f"images must have shape (B, {', '.join(map(str, model.shape or 'CHW'))}), batch and "
            f"channels first, got {tuple(images.shape)}."
        )
    for chunk in _iterate_chunks(images) if images.numel() else ():
        minimum, maximum = map(int, images[chunk].long().aminmax())
        if minimum < 0 or maximum >= levels:
            raise ValueError(
                f"images must contain levels 0 to {levels - 1}, got the range {minimum} to "
                f"{maximum}. Pass levels= if the data has another number of levels."
            )
    return images


def _iterate_chunks(images: Tensor) -> Iterator[slice]:
    return iterate_batches(len(images), 1 + CHUNK_ELEMENTS // max(1, images.shape[1:].numel()))
