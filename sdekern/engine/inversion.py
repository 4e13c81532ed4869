"""`invert`: from data to the noise from which sampling reproduces it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor

from .._util import broadcast_per_sample, flatten_samples, tree_map
from ..kernels import check_tensor, validate_integer
from ..model import Model, check_model, flatten_batch, unflatten_batch
from ..processes import Grid
from ..solvers import Solver
from .keywords import (
    INVERT_KEYWORDS,
    InvertOptions,
    State,
    expand_options,
    validate_keywords,
)
from .planning import make_plan
from .sampler import Sampler

DEFAULT_ROUNDS = 15
MAX_ROUNDS = 1000
_FIXED_POINT_ROUNDS = 3
# Round-trip errors, relative to the norm of the sample.
_FIXED_POINT_TOLERANCE = 0.001
_LINE_SEARCH_TOLERANCE = 0.01
# Changes of the noise, in standard deviations.
_INITIAL_STEP_SIZE = 0.03
_MAX_STEP_SIZE = 4.0
_FIRST_PASS_OPTIONS = ("callback", "progress", "checkpoint", "grad")


@overload
def invert(
    model: Model,
    x: State,
    *,
    steps: int | None = ...,
    solver: str | Solver | None = ...,
    grid: Grid | None = ...,
    rounds: int = ...,
    backend: str | None = ...,
    trajectory: Literal[False] = ...,
    **options: Unpack[InvertOptions[State]],
) -> State: ...
@overload
def invert(
    model: Model,
    x: State,
    *,
    steps: int | None = ...,
    solver: str | Solver | None = ...,
    grid: Grid | None = ...,
    rounds: int = ...,
    backend: str | None = ...,
    trajectory: Literal[True],
    **options: Unpack[InvertOptions[State]],
) -> tuple[State, State]: ...
@expand_options
def invert(
    model: Model,
    x: State,
    *,
    steps: int | None = None,
    solver: str | Solver | None = None,
    grid: Grid | None = None,
    rounds: int = DEFAULT_ROUNDS,
    backend: str | None = None,
    trajectory: bool = False,
    **options: Unpack[InvertOptions[State]],
) -> State | tuple[State, State]:
    """Finds the noise from which `sample`, with the same solver and grid, reproduces `x`.

    The solver has different errors on rising and falling noise levels, so further round trips
    correct the samples that are not reproduced. The callback and gradients follow the first pass.

    Args:
        model: The network with its process.
        x: A batch of clean data, as a tensor or a dict of tensors.
        steps: The number of grid steps. The default is the solver's.
        solver: A deterministic solver, as a name or an object from `sk.solvers`. The default is
            that of `sample`.
        grid: A name from `sk.grids`, or the network times, noisiest first.
        rounds: The maximum number of correcting round trips.
        backend: Forces a kernel back end.
        trajectory: Also return the states, of shape (nfe + 1, *x.shape).

    Returns:
        Standard normal noise with the shape of `x`, or with `trajectory` the noise and the states.

    Raises:
        ValueError: If the solver is stochastic, or an argument is invalid.
        SampleError: If a result is not finite.

    Example:
        ```python
        noise = sk.invert(model, x, steps=50)
        reconstruction = sk.sample(model, noise=noise, steps=50)
        ```
    """
    validate_keywords("invert", options, INVERT_KEYWORDS)
    check_model(model)
    flat_model, flat_x = model.flatten(x)
    check_tensor("x", flat_x)
    layout = flat_model.layout if isinstance(x, dict) else None
    rounds = validate_integer("rounds", rounds, MAX_ROUNDS + 1)
    # Without an image, a plan's initial step reads `noise` instead.
    inverse_plan = make_plan(model, solver, steps, grid, inverse=True)
    encoder = Sampler(model, solver=inverse_plan, backend=backend)
    first_pass_options: Any = {"noise": x, "trajectory": trajectory, **options}
    result = encoder(**first_pass_options)
    noise = flatten_batch(layout, result[0] if trajectory else result, "noise")
    if rounds and flat_x.numel():
        decoder = Sampler(model, steps, solver, grid, backend=backend)
        round_options: Any = {k: v for k, v in options.items() if k not in _FIRST_PASS_OPTIONS}

        def run_sampler(sampler: Sampler, start: Tensor) -> Tensor:
            run = sampler.start(noise=unflatten_batch(layout, start), **round_options)
            return flatten_batch(layout, run.finish(), "x")

        encode, decode = partial(run_sampler, encoder), partial(run_sampler, decoder)
        with torch.no_grad():
            correction = _correct_noise(encode, decode, flat_x, noise, rounds) - noise
        noise = noise + correction
    corrected = unflatten_batch(layout, noise)
    if not trajectory:
        return corrected
    states = tree_map(lambda old, last: torch.cat([old[:-1], last[None]]), result[1], corrected)
    return corrected, states


def _correct_noise(
    encode: Callable[[Tensor], Tensor],
    decode: Callable[[Tensor], Tensor],
    x: Tensor,
    initial_noise: Tensor,
    rounds: int,
) -> Tensor:
    """Each sample stops independently and keeps its best noise, so the batch does not matter.

    The first rounds solve encode(decode(noise)) = encode(x) by fixed-point iteration. That fails
    near a boundary between modes, where `encode` loses the side. There the residual points across
    the boundary, so the later rounds step along it until it changes sign, and then bisect.
    """
    tolerance = _FIXED_POINT_TOLERANCE * _compute_norms(x)
    noise = best_noise = initial_noise
    best_residual = direction = torch.zeros_like(initial_noise)
    best_error = torch.full_like(tolerance, torch.inf)
    step_size = torch.full_like(tolerance, _INITIAL_STEP_SIZE / 2)
    growth = torch.full_like(tolerance, 2.0)
    for round_index in range(rounds + 1):
        reconstruction = decode(noise)
        residual = x - reconstruction
        is_active = (best_error > tolerance) & (step_size < _MAX_STEP_SIZE)
        is_better = is_active & (_compute_norms(residual) < best_error)
        best_noise = noise.where(is_better, best_noise)
        best_residual = residual.where(is_better, best_residual)
        best_error = _compute_norms(residual).where(is_better, best_error)
        if round_index == _FIXED_POINT_ROUNDS:
            noise, residual = best_noise, best_residual
            tolerance = _LINE_SEARCH_TOLERANCE * _compute_norms(x)
        if round_index == rounds or not (is_active & (best_error > tolerance)).any():
            break
        if round_index < _FIXED_POINT_ROUNDS:
            noise = noise + initial_noise - encode(reconstruction)
            continue
        has_crossed = broadcast_per_sample(flatten_samples(residual * direction).sum(1), x) < 0
        direction = residual / _compute_norms(residual).clamp(min=1e-30)
        growth = growth.where(~has_crossed, 1.0)
        step_size = torch.where(has_crossed, step_size / 2, step_size * growth)
        noise = noise + (step_size * direction).to(noise.dtype)
    return best_noise


def _compute_norms(x: Tensor) -> Tensor:
    return broadcast_per_sample(flatten_samples(x).float().norm(dim=1), x)
