"""The Gaussian log density of a solver's step."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

import torch
from torch import Tensor

from .. import kernels
from ..kernels.layout import FIRST_HISTORY, NOISE, Moments
from ..plan import Plan, Step
from ..solvers.first_order import LearnedNoise
from .prepared import PreparedPlan

_SOLVER_HINT = "Use a solver such as 'flow_sde', 'ddpm' or sk.solvers.DDIM(eta=1)."

NoiseStd = float | LearnedNoise  # the standard deviation of a step's noise


@lru_cache(maxsize=32)
def prepare_transitions(plan: Plan) -> tuple[list[NoiseStd], PreparedPlan]:
    """Returns each step's std, and the plan with each step's mean as its last written buffer."""
    stds = list(map(_get_noise_std, plan.steps))
    if not any(stds):
        raise ValueError(f"solver adds no noise, so its steps have no density. {_SOLVER_HINT}")
    mean_buffer = plan.slots
    steps = tuple(_add_mean_output(step, mean_buffer) for step in plan.steps)
    return stds, PreparedPlan(replace(plan, steps=steps))


def _get_noise_std(step: Step) -> NoiseStd:
    stage_results = {stage.write for stage in step.stages}
    stage_reads = (index for stage in step.stages for index in stage.reads)
    if not stage_results.issuperset((*step.reads, *stage_reads)):
        raise ValueError(
            "The steps of solver depend on earlier calls, so a state has no density given only "
            f"the previous state. {_SOLVER_HINT}"
        )
    functions = [stage.function for stage in step.stages if stage.noisy]
    if not functions:
        return abs(step.lines[0][NOISE])
    if step.noisy or len(functions) > 1 or not isinstance(functions[0], LearnedNoise):
        raise ValueError(
            f"The steps of solver are not Gaussian: they are nonlinear in the noise. {_SOLVER_HINT}"
        )
    return functions[0]


def _add_mean_output(step: Step, buffer_index: int) -> Step:
    noisy = [FIRST_HISTORY + step.reads.index(stage.write) for stage in step.stages if stage.noisy]
    weights = enumerate(step.lines[0])
    mean = tuple(0.0 if index in (NOISE, *noisy) else weight for index, weight in weights)
    return step._replace(lines=(*step.lines, mean), writes=(*step.writes, buffer_index))


@cache
def _get_difference_coefficients(device: torch.device) -> Tensor:
    """The two summed outputs are x - out, and zero."""
    values = kernels.pack_coefficients([(1.0, -1.0, 0.0, 0.0), (0.0,) * 4])
    return torch.tensor(values, dtype=torch.float64, device="cpu").to(device, non_blocking=True)


def _compute_moments(x: Tensor, mean: Tensor, backend: str | None) -> Tensor:
    """Returns each sample's moments of x - mean, in float64 and bitwise equal in any batch."""
    return kernels.moments(_get_difference_coefficients(x.device), x, mean, backend=backend)[0]


def sum_residuals(
    x: Tensor, mean: Tensor, std: NoiseStd, variance: Tensor | None, backend: str | None
) -> Tensor:
    """Returns Σ(x - mean)² for each sample, or Σ((x - mean)/std)² + 2·Σlog(std) if learned."""
    if isinstance(std, float):
        return _compute_moments(x, mean, backend)[Moments.AA]
    stds = std(torch.ones_like(x), variance)
    zeros = torch.zeros_like(x)
    log_stds = _compute_moments(stds.log(), zeros, backend)[Moments.A]
    return _compute_moments((x - mean) / stds, zeros, backend)[Moments.AA] + 2 * log_stds


def compute_log_probs(sums: Tensor, stds: Sequence[NoiseStd], dimensions: Tensor) -> Tensor:
    """Converts `sum_residuals` of shape (steps, B) to log densities of shape (B, steps)."""
    scalar_stds = [std if isinstance(std, float) else 1.0 for std in stds]
    pairs = [
        (-0.5 / std**2, -math.log(std * math.sqrt(math.tau))) if std else (0.0, 0.0)
        for std in scalar_stds
    ]
    scale, shift = torch.tensor(pairs, dtype=torch.float64).to(sums.device, non_blocking=True).T
    return (sums.T * scale + shift * dimensions[:, None]).contiguous()
