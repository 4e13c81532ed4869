"""The denoising score matching loss."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import kernels
from .._util import allocate_like, flatten_samples
from ..kernels.checks import check_like, check_tensor, get_arithmetic_dtype, validate_coefficients
from ..kernels.noise import SEED_LIMIT, Ids, NoiseKey, Seed
from ..processes import DiscreteVP, Process
from ..processes.base import Times, build_noising_coefficients
from ..processes.predictions import get_target_weights
from ..processes.validation import to_array
from .conditions import Condition
from .network import BoundNetwork
from .spec import NetworkSpec

LossWeight = Times | Callable[[Tensor], Times]

_TIME_COUNT = 1 << 14  # default times
# Lehmer's generator maps consecutive seeds to distant offsets in the table of times.
_MODULUS = 2**31 - 1
_MULTIPLIER = 950_706_376
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class _TableKey(NamedTuple):
    process: Process
    prediction: str
    draws_noise: bool
    sample_size: int
    input_dtype: torch.dtype
    device: torch.device


def compute_loss(
    model: NetworkSpec,
    x0: Tensor,
    cond: Condition,
    time: Times | None,
    weight: LossWeight | None,
    noise: Tensor | None,
    seed: Seed,
    ids: Ids,
) -> Tensor:
    """Implements `Model.loss` for a flat `x0`."""
    prepare = _prepare_batch
    if is_dynamo_compiling():  # it would trace the numpy code, and recompile for each seed
        prepare = torch.compiler.disable(prepare)
    noisy, times, target, weights = prepare(model, x0, cond, time, weight, noise, seed, ids)
    residual = BoundNetwork(model, x0.shape[0], cond)(noisy, times)[0] - target
    # One pass over the residual, which autocast leaves in float32.
    norm = torch.linalg.vector_norm(flatten_samples(residual), dim=1)
    return norm * norm * weights


def _prepare_batch(
    model: NetworkSpec,
    x0: Tensor,
    cond: Condition,
    time: Times | None,
    weight: LossWeight | None,
    noise: Tensor | None,
    seed: Seed,
    ids: Ids,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the network's input, its times, its target, and the weight of each squared error."""
    check_tensor("x0", x0)
    if not (x0.ndim and (size := math.prod(x0.shape[1:]))):
        raise ValueError(f"x0 must be a batch of non-empty samples, got shape {tuple(x0.shape)}.")
    if noise is not None:
        check_like("noise", noise, "x0", x0)
    batch_size = x0.shape[0]
    state_dtype, input_dtype, _ = model.get_placement(x0.dtype)
    key = kernels.make_noise_key(seed, ids, kernels.Stream.FORWARD, batch_size, x0.device)
    table = _TableKey(model.process, model.prediction, noise is None, size, input_dtype, x0.device)
    if time is None:
        coefficients, times, weights = _get_default_tables(table)
        index = _draw_time_indices(key, batch_size, times)
        coefficients, times, weights = coefficients[index], times[index].clone(), weights[index]
    else:
        values = np.resize(model.process.validate_batch_times(x0, time), batch_size)
        if model.integer_time and (fractional := values[values % 1 > 0]).size:
            raise ValueError(f"integer_time=True needs integer times, got time={fractional[0]:g}.")
        coefficients, times, weights = _build_tables(values, table)
    if weight is not None:
        weights = torch.full_like(weights, 1 / size).mul_(_evaluate_weight(weight, times, x0))
    x0 = x0.double() if state_dtype is torch.float64 else x0
    outputs = allocate_like(x0, input_dtype), allocate_like(x0, state_dtype)
    operand, make_noise_key = (x0, key) if noise is None else (noise, None)
    noisy, target = kernels.step(coefficients, x0, operand, outputs, (), None, make_noise_key)
    if model.project:
        network = BoundNetwork(model, batch_size, cond)
        weights = weights * (size / network.dimensions(target).clamp(min=1)).to(weights)
        noisy, target = network.project(noisy), network.project(target)
    return noisy, times, target, weights


def _draw_time_indices(key: NoiseKey, batch_size: int, times: Tensor) -> slice | Tensor:
    seed, ids, _ = key
    residue = seed % _MODULUS
    if isinstance(seed, Tensor):  # it stores a seed of 2^63 or more as a negative int64
        residue = residue + (seed < 0) * (SEED_LIMIT % _MODULUS)
    offset = residue * _MULTIPLIER % _MODULUS
    first = (offset + ids) % times.shape[0]
    if isinstance(first, int) and first + batch_size <= _TIME_COUNT:
        return slice(first, first + batch_size)
    return (
        offset + kernels.convert_key_to_tensors(key, batch_size, times.device)[1]
    ) % times.shape[0]


def _evaluate_weight(weight: LossWeight, times: Tensor, x0: Tensor) -> float | Tensor:
    values = weight(times.clone()) if callable(weight) else weight
    if not isinstance(values, Tensor | float | int):
        values = torch.from_numpy(to_array("weight", values).copy())
    return validate_coefficients(x0, non_negative={"weight": values})[1][0]


@np.errstate(divide="ignore")
def _build_tables(times: np.ndarray, key: _TableKey) -> tuple[Tensor, Tensor, Tensor]:
    """Returns, for each time, the kernel's coefficients, the time and the default weight."""
    scales = key.process.scales(times)
    on_x0, on_eps = get_target_weights(key.prediction, key.process, times, *scales)
    if not np.isfinite(on_eps).all():
        raise ValueError(
            f"The {key.prediction} target is infinite at time {times.min():g}. Pass a larger time."
        )
    weights = 1 / (on_x0**2 + on_eps**2) / key.sample_size
    columns = torch.from_numpy(np.array(np.broadcast_arrays(times, weights)))
    columns = columns.to(get_arithmetic_dtype(key.input_dtype)).to(key.device, non_blocking=True)
    outputs = [scales, (on_x0, on_eps)]
    coefficients = build_noising_coefficients(outputs, key.draws_noise, key.device)
    return coefficients, columns[0].clone(), columns[1]


@lru_cache(8)
@torch.inference_mode(False)
def _get_default_tables(key: _TableKey) -> tuple[Tensor, Tensor, Tensor]:
    """The times are in golden-ratio order, so that any slice covers their range evenly."""
    process = key.process
    count = len(process.betas) if isinstance(process, DiscreteVP) else _TIME_COUNT
    times = np.linspace(*process.time_range, count)
    if process.exploding:
        times = process.time_at(np.geomspace(*process.grid_range, count))
    order = (np.arange(count) * _GOLDEN_RATIO % 1).argsort().argsort()
    return _build_tables(np.tile(times[order], math.ceil(_TIME_COUNT / count)), key)
