"""Runs the engine's solvers with k-diffusion's callbacks, dtypes and noise samplers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._util.sigmas import (
    FLOAT16_SAFE_SIGMA,
    check_constant,
    check_decreasing,
    check_float16_overflow,
)
from ..engine.options import should_record_gradients
from ..engine.prepared import PreparedPlan
from ..engine.stepper import Stepper
from ..kernels import check_tensor, get_arithmetic_dtype
from ..plan import Linear, PlanBuilder, Stage
from ..processes import VE, Level, make_ve_level
from ..solvers import DPMPP2M, DPMPPSDE, DPMPP2SAncestral, Solver
from .noise import NoiseSampler

Denoiser = Callable[..., Tensor]
Callback = Callable[[dict[str, Any]], object]
ExtraArgs = dict[str, Any]


@dataclass(frozen=True)
class NoiseDraw:
    """A placeholder stage for one call of the noise sampler. `index` counts within a step."""

    step: int
    index: int

    def __call__(self, *_: object, **__: object) -> Tensor:
        raise RuntimeError("This plan takes its noise from a k-diffusion noise sampler.")


class CompiledSampler(NamedTuple):
    prepared: PreparedPlan
    steps_by_call: dict[int, int]  # for the first call of each step, where the callback runs
    ends_at_zero: bool


class _SigmaBuilder(PlanBuilder):
    def __init__(self, s_noise: float) -> None:
        super().__init__(VE(), "x0")
        self.steps_by_call: dict[int, int] = {}
        self._s_noise = s_noise

    def steps(self, levels: Sequence[Level]) -> Iterator[tuple[Level, Level]]:
        for self._step, (level, to) in enumerate(super().steps(levels)):
            if level.sigma:
                self.steps_by_call[len(self.levels)] = self._step
                yield level, to

    def noise(self) -> Linear:
        """Draw even if the weight is zero, so that a generator advances as in k-diffusion."""
        return self._s_noise * self.stage(NoiseDraw(self._step, 0))

    def extend_noise(self, first: Linear, share: float) -> Linear:
        return self._s_noise * self.stage(NoiseDraw(self._step, 1))


@lru_cache(maxsize=64)
def _compile_sampler(solver: Solver, sigmas: tuple[float, ...], s_noise: float) -> CompiledSampler:
    builder = _SigmaBuilder(s_noise)
    levels = list(map(make_ve_level, sigmas))
    plan = builder.finish(solver.solve(builder, builder.noise_input, levels))
    return CompiledSampler(PreparedPlan(plan), builder.steps_by_call, not sigmas[-1])


class Request(NamedTuple):
    """The arguments that all samplers share."""

    model: Denoiser
    x: Tensor
    sigmas: Tensor
    extra_args: ExtraArgs | None
    callback: Callback | None
    disable: bool | None


def _read_sigmas(sigmas: Tensor, stochastic: bool) -> tuple[float, ...]:
    """Validate `sigmas` and return their values. This is a run's only synchronization."""
    check_constant("sigmas", sigmas)
    if sigmas.ndim != 1 or not len(sigmas):
        raise ValueError(
            f"sigmas must be one-dimensional and not empty, got shape {tuple(sigmas.shape)}."
        )
    values = tuple(map(float, sigmas.tolist()))
    positive = values[: values.index(0)] if 0 in values else values
    if not all(0 < sigma < math.inf for sigma in positive) or any(values[len(positive) :]):
        raise ValueError(
            f"sigmas must be finite and positive, with 0 only at the end, got {values}."
        )
    if stochastic:
        check_decreasing(values)
    return values


def run_solver(
    request: Request,
    solver: Solver,
    s_noise: float = 1.0,
    noise_sampler: NoiseSampler | None = None,
    *,
    has_early_slope: bool = False,
) -> Tensor:
    """Run `solver`. `has_early_slope`: k-diffusion computes its slope before the callback."""
    check_tensor("x", request.x)
    request = request._replace(sigmas=torch.as_tensor(request.sigmas))
    sigmas = _read_sigmas(request.sigmas, solver.stochastic)
    sampler = _compile_sampler(solver, sigmas, float(s_noise))
    if not sampler.prepared.nfe:
        return request.x
    # Even a disabled progress bar costs as much as a step.
    bar = nullcontext() if request.disable else tqdm(total=len(sigmas) - 1, disable=request.disable)
    requires_grad = should_record_gradients(None, (request.x, request.extra_args))
    with bar as progress, torch.set_grad_enabled(requires_grad):
        return _run_steps(request, solver, sampler, noise_sampler, has_early_slope, progress)


class _NoiseSamplerStepper(Stepper):
    """Runs each `NoiseDraw` stage by calling a noise sampler."""

    def __init__(
        self,
        plan: PreparedPlan,
        x: Tensor,
        noise_sampler: Any,
        intervals: Sequence[Sequence[tuple[Tensor, Tensor]]],
    ) -> None:
        self._noise_sampler = noise_sampler
        self._intervals = intervals
        super().__init__(plan, x)

    def _run_stage(self, stage: Stage, *_: object) -> Tensor:
        draw: Any = stage.function
        noise = self._noise_sampler(*self._intervals[draw.index][draw.step])
        return noise if noise.shape == self.state.shape else noise.expand_as(self.state)


def _get_noise_intervals(solver: Solver, sigmas: Tensor) -> list[list[tuple[Tensor, Tensor]]]:
    """Return the noise sampler's arguments by draw index and step. No two share memory."""
    ends = [sigmas.roll(-1)]
    if isinstance(solver, DPMPPSDE):
        # Rounded through the logarithm as in k-diffusion: the last bit changes a Brownian tree.
        logs = sigmas.log()
        sigmas = logs.exp()
        ends = [(logs + (logs.roll(-1) - logs) * solver.r).exp(), sigmas.roll(-1)]
    return [list(zip(sigmas.clone().unbind(), end.unbind(), strict=True)) for end in ends]


def _run_steps(
    request: Request,
    solver: Solver,
    sampler: CompiledSampler,
    noise_sampler: NoiseSampler | None,
    has_early_slope: bool,
    progress: tqdm | None,
) -> Tensor:
    model, x, sigmas, extra_args, callback, _ = request
    extra_args = extra_args or {}
    plan = sampler.prepared
    batch_size = len(x)
    intervals = () if noise_sampler is None else _get_noise_intervals(solver, sigmas)
    if callback:
        step_sigmas = sigmas.clone().unbind()
        sigma_hats = sigmas.new_tensor(plan.plan.times).unbind()
    # The state is at least float32. `dtype` follows the type promotion of k-diffusion's sample.
    dtype = time_dtype = x.dtype
    first_slope_call = _get_first_slope_call(solver, sampler)
    stepper = _NoiseSamplerStepper(
        plan, x.to(get_arithmetic_dtype(dtype)), noise_sampler, intervals
    )
    stepper.open()
    for call, level in enumerate(plan.plan.levels):
        # As in k-diffusion, the network and the callback may keep the state or edit it.
        state = stepper.set_output_buffers(None)
        x = state if state.dtype is dtype else state.to(dtype)
        if dtype is torch.float16 and level.sigma > FLOAT16_SAFE_SIGMA:
            check_float16_overflow(level.sigma, x)
        out = model(x, stepper.make_time(batch_size, time_dtype), **extra_args)
        if (step := sampler.steps_by_call.get(call)) is not None:
            if callback:
                info = {
                    "x": x,
                    "i": step,
                    "sigma": step_sigmas[step],
                    "sigma_hat": sigma_hats[call],
                }
                if has_early_slope:
                    # The slope is proportional to x - out, which this preserves under any edit.
                    original_x = x.clone()
                    callback(info | {"denoised": out.clone()})
                    out = out + (x - original_x).to(out.dtype)
                else:
                    callback(info | {"denoised": out})
            if progress is not None:
                progress.update()
        if x is not state:
            stepper.state = state + (x - state.to(dtype))
        if out.dtype is not dtype or call == first_slope_call:
            dtype = torch.promote_types(dtype, out.dtype)
            if call >= first_slope_call:
                dtype = torch.promote_types(dtype, sigmas.dtype)
            stepper.state = stepper.state.to(get_arithmetic_dtype(dtype))
        stepper.advance(out)
    # k-diffusion's multistep SDE samplers return the last network output itself.
    returns_output = isinstance(solver, DPMPP2M) and noise_sampler and sampler.ends_at_zero
    return stepper.state.to(out.dtype if returns_output else dtype)


def _get_first_slope_call(solver: Solver, sampler: CompiledSampler) -> int:
    """Return the call from which k-diffusion's slope promotes the sample to the sigmas' dtype."""
    nfe = sampler.prepared.nfe
    if isinstance(solver, DPMPP2SAncestral | DPMPPSDE):
        return nfe - sampler.ends_at_zero
    return nfe if isinstance(solver, DPMPP2M) else 0
