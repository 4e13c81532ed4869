"""Noise keys, which select a stream of random numbers. docs/file-formats.md has the layout."""

import operator
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import SupportsIndex

import numpy as np
import torch
from torch import Tensor

from .._util import is_eager, is_host_readable

_CPU = torch.device("cpu")
_CONTAINER_TYPES = (Tensor, list, tuple, range)

# Exclusive upper bounds.
SEED_LIMIT = 1 << 64
DRAWN_SEED_LIMIT = (1 << 63) - 1
ID_LIMIT = 1 << 48
STEP_LIMIT = 1 << 32
STREAM_LIMIT = 1 << 16
MAX_SAMPLE_ELEMENTS = 1 << 34


class Distribution(IntEnum):
    NORMAL = 0
    UNIFORM = 1
    SIGNS = 2


class Stream:
    """Independent noise streams under one seed."""

    STEP = 0
    INITIAL = 1
    DEQUANTISE = 2
    FORWARD = 3
    IMAGE_INITIAL = 4
    IMAGE_STEP = 5
    RESAMPLE = 6
    FIRST_PROBE = 256  # probe k draws from FIRST_PROBE + k


MAX_PROBES = STREAM_LIMIT - Stream.FIRST_PROBE

Ids = Sequence[int] | np.ndarray | Tensor | None
Seed = int | Ids
# (seed or one seed per sample, first id or one id per sample, stream). Tensors are int64, so a
# seed of 2^63 or more is stored there as the negative number with the same bits.
NoiseKey = tuple[int | Tensor, int | Tensor, int]


def make_noise_key(
    seed: Seed,
    ids: Ids,
    stream: int,
    batch_size: int,
    device: torch.device,
    *,
    copy: bool = True,
) -> NoiseKey:
    """Validates a caller's `seed` and `ids`. `seed=None` draws one from torch's generator.

    The key does not alias the caller's tensors unless `copy` is False, which is for keys that are
    used before control returns to the caller.
    """
    if seed is None:
        seed = draw_seed()
    if isinstance(seed, _CONTAINER_TYPES) or (isinstance(seed, np.ndarray) and seed.ndim):
        seeds = _convert_to_tensor("seed", seed, SEED_LIMIT)
        seeds = seeds.reshape(1) if seeds.numel() == 1 else _check_count("seed", seeds, batch_size)
        key_seed: int | Tensor = seeds.to(device, torch.int64, copy=copy).contiguous()
    else:
        key_seed = validate_integer("seed", seed, SEED_LIMIT)
    if ids is None:
        return key_seed, 0, stream
    if isinstance(ids, range) and ids.step == 1 and len(ids) == batch_size:
        return key_seed, validate_integer("ids.start", ids.start, ID_LIMIT - batch_size + 1), stream
    ids = _check_count("ids", _convert_to_tensor("ids", ids, ID_LIMIT), batch_size)
    return key_seed, ids.to(device, torch.int64, copy=copy).contiguous(), stream


def draw_seed() -> int | Tensor:
    """Draws a seed from torch's generator: a tensor if the call is traced or captured."""
    # A graph would freeze a host value, whereas torch redraws device values at each replay.
    eager = is_eager()
    captured = eager and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    seed = torch.randint(DRAWN_SEED_LIMIT, (), device="cuda" if captured else _CPU)
    return int(seed) if eager and not captured else seed


def validate_integer(name: str, value: object, limit: int) -> int:
    """Returns `value` as an int in [0, limit), or raises an error that names `name`."""
    # torch 2.11 cannot compile hasattr on a symbolic int.
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    number = value if isinstance(value, int) else _convert_to_int(name, value)
    if not 0 <= number < limit:
        raise ValueError(f"{name} must lie between 0 and {limit - 1}, got {number}.")
    return number


def check_integers(name: str, values: Tensor, limit: int) -> None:
    """Checks the dtype, and on a CPU also the range. Reading other devices would synchronize."""
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got dtype {values.dtype}.")
    if is_host_readable(values) and values.numel():
        # torch has no reductions for the wider unsigned dtypes.
        for extreme in map(int, values.long().aminmax()):
            validate_integer(
                name, extreme if values.dtype.is_signed else extreme % SEED_LIMIT, limit
            )


def convert_to_signed(value: int) -> int:
    """The int64 with the same bits as the uint64 `value`."""
    return value - SEED_LIMIT if value >= SEED_LIMIT // 2 else value


def convert_key_to_tensors(
    key: NoiseKey, batch_size: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The seed and ids of a key as int64 tensors."""
    seed, ids, _ = key
    if not isinstance(seed, Tensor):
        seed = torch.full((1,), convert_to_signed(seed), dtype=torch.int64, device=device)
    if not isinstance(ids, Tensor):
        ids = torch.arange(ids, ids + batch_size, device=device)
    return seed, ids


def _convert_to_int(name: str, value: SupportsIndex) -> int:
    # Tensor.__index__ overflows from 2^63 on.
    if isinstance(value, Tensor) and value.dtype == torch.uint64 and value.numel() == 1:
        return int(value.item())
    try:
        return operator.index(value)
    except TypeError:  # a tensor or array of several values, or of floats
        raise TypeError(f"{name} must be a single integer, got {value!r}.") from None


def _convert_to_tensor(name: str, values: object, limit: int) -> Tensor:
    if isinstance(values, Tensor):
        check_integers(name, values, limit)
        return values
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"{name} must be a sequence with an integer per sample, got {values!r}.")
    numbers = [convert_to_signed(validate_integer(name, value, limit)) for value in values]
    return torch.tensor(numbers, dtype=torch.int64, device=_CPU)


def _check_count(name: str, values: Tensor, batch_size: int) -> Tensor:
    if values.shape != (batch_size,):
        raise ValueError(
            f"{name} must have one entry for each of the {batch_size} samples, "
            f"got shape {tuple(values.shape)}."
        )
    return values
