"""Sequential Monte Carlo sampling from p(x)·exp(reward(x))."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from .. import kernels
from ..kernels import Distribution, NoiseKey, Stream
from ..model import unflatten_batch
from ..processes import Level
from .guidance import is_number
from .keywords import State
from .loop import SamplingLoop, check_finite

_MIN_EFFECTIVE_FRACTION = 0.5  # of the population size; a population below it is resampled
# In nats. A prediction with a reward of -inf may still lead to a sample with a finite one.
_EXCLUSION_PENALTY = 2.0
_MAX_REGRESSION_SLOPE = 0.9  # near 1, the slope no longer determines the data's variance
_MAX_REGRESSION_ELEMENTS = 1 << 16
_MIN_REGRESSION_PARTICLES = 8

Tempering = Callable[[Level], float]


@dataclass(frozen=True)
class Particles(Generic[State]):
    """The weighted samples that `Sampler.steer` returns, for B populations.

    Attributes:
        x: The particles, of shape (B, particles, ...).
        log_weights: Float64 of shape (B, particles), normalized in each population.
        log_z: Float64 of shape (B,): the log of an estimate of the model's mean of exp(reward).
        ancestors: Int64 of shape (B,): how many initial particles have surviving descendants.
    """

    x: State
    log_weights: Tensor
    log_z: Tensor
    ancestors: Tensor


class _DefaultTempering:
    """The fraction snr/(snr + max(1, s)) of the reward, which does not depend on the data's units.

    s is the largest standard deviation that the reward has had in the population, and
    snr = v·α²/σ² for data of variance v. The slope of the predicted x0 on x/α is snr/(1 + snr), so
    a regression over the population measures snr. Once snr reaches 1, v is kept fixed: a narrowed
    population would understate it.
    """

    def __init__(self, population_count: int, device: torch.device) -> None:
        self._snr = torch.zeros((population_count, 1), dtype=torch.float64, device=device)
        self._reward_std = torch.ones_like(self._snr)
        self._noise_ratio = math.inf

    def update_snr(self, level: Level, x: Tensor, x0: Tensor) -> None:
        """`x` and `x0` have the shape (populations, particles, elements)."""
        is_measured = self._snr >= 1
        ratio = self._noise_ratio / level.noise_ratio if level.noise_ratio else math.inf
        self._snr = self._snr * ratio**2
        self._noise_ratio = level.noise_ratio
        if is_measured.is_cpu and is_measured.all():
            return
        _, count, size = x.shape
        stride = min(count // _MIN_REGRESSION_PARTICLES, count * size // _MAX_REGRESSION_ELEMENTS)
        x, x0 = x[:, :: max(1, stride)], x0[:, :: max(1, stride)]
        x, x0 = x - x.mean(1, keepdim=True), x0 - x0.mean(1, keepdim=True)
        slope = level.alpha * (x * x0).sum((1, 2)).double() / x.square().sum((1, 2))
        slope = slope.nan_to_num(0).clamp(0, _MAX_REGRESSION_SLOPE)[:, None]
        self._snr = self._snr.where(is_measured, slope / (1 - slope))

    def compute_fraction(self, rewards: Tensor) -> Tensor:
        self._reward_std = self._reward_std.maximum(rewards.std(1, correction=0, keepdim=True))
        return 1 / (1 + self._reward_std / self._snr)


class _RewardFunction:
    """Validates rewards, without synchronizing with an accelerator before the last step."""

    def __init__(self, reward: Callable[..., Tensor], loop: SamplingLoop) -> None:
        self._reward = reward
        self._loop = loop
        self._is_invalid: Tensor | bool = False

    def __call__(self, x: Tensor) -> Tensor:
        """The user's function may overwrite `x`."""
        count = len(x)
        rewards = self._reward(unflatten_batch(self._loop.options.layout, x))
        if not (isinstance(rewards, Tensor) and rewards.shape == (count,)):
            received = (
                tuple(rewards.shape) if isinstance(rewards, Tensor) else type(rewards).__name__
            )
            raise ValueError(
                f"reward must return a tensor with one number for each of {count} rows, "
                f"got {received}."
            )
        rewards = rewards.to(x.device, torch.float64)
        self._is_invalid = ~(rewards < math.inf).all() | self._is_invalid
        if (self._loop.done or rewards.is_cpu) and self._is_invalid:
            raise ValueError("reward returned NaN or +inf. To exclude a sample, return -inf.")
        return rewards


@torch.no_grad()
def steer_particles(
    loop: SamplingLoop,
    count: int,
    key: NoiseKey,
    reward: Callable[..., Tensor],
    tempering: Tempering | None,
) -> Particles[Any]:
    """`loop` has `count` consecutive particles per population, and `key` is the populations'."""
    stepper, device = loop.stepper, loop.stepper.state.device
    shape = (len(stepper.state) // count, count)
    flat_shape = (*shape, stepper.state.shape[1:].numel())
    shifts = kernels.fill(
        Distribution.UNIFORM,
        (shape[0], stepper.prepared.nfe),
        (*key[:2], Stream.RESAMPLE),
        device=device,
        backend=loop.options.backend,
    )
    identity = torch.arange(len(stepper.state), device=device).view(shape)
    strata = torch.arange(count, dtype=torch.float64, device=device)
    compute_rewards = _RewardFunction(reward, loop)
    default_tempering = _DefaultTempering(shape[0], device)
    ancestors = identity
    # A particle's log weight is its current potential minus this offset.
    offsets = torch.zeros(shape, dtype=torch.float64, device=device)

    while not loop.done:
        with loop.model.enter_evaluation_mode():
            out = loop.predict()
        x0 = loop.compute_x0(out)
        # The reward may call the network, which may reuse the memory of its output.
        out = out.clone()
        if tempering is None:
            x = stepper.state.reshape(flat_shape)
            default_tempering.update_snr(stepper.level, x, x0.reshape(flat_shape))
        rewards = compute_rewards(x0).view(shape)
        lowest = rewards.nan_to_num(neginf=math.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
        rewards = rewards.maximum(lowest - _EXCLUSION_PENALTY)
        if tempering is None:
            potentials = default_tempering.compute_fraction(rewards) * rewards
        else:
            potentials = _validate_fraction(tempering(stepper.level)) * rewards
        log_total = (potentials - offsets).logsumexp(1, keepdim=True)
        weights = (potentials - offsets - log_total).exp()
        resamples = weights.square().sum(1, keepdim=True) * (_MIN_EFFECTIVE_FRACTION * count) > 1
        if not resamples.is_cpu or resamples.any():
            points = (strata + shifts[:, stepper.position, None]) / count
            drawn = torch.searchsorted(weights.cumsum(1), points, right=True).clamp(max=count - 1)
            index = (identity[:, :1] + drawn).where(resamples, identity)
            new_offsets = potentials.flatten()[index] - log_total + math.log(count)
            offsets = new_offsets.where(resamples, offsets)
            ancestors = ancestors.flatten()[index]
            loop.select_states(index.flatten())
            out = out.index_select(0, index.flatten())
        loop.apply_step(out, None, loop.predicted_extra)

    x = loop.compute_samples()
    check_finite(x, loop.options, unflatten_batch(loop.options.layout, x))
    log_weights = compute_rewards(x.clone()).view(shape) - offsets
    samples = unflatten_batch(loop.options.layout, x.unflatten(0, shape))
    return _summarize_particles(samples, log_weights, ancestors)


def _validate_fraction(fraction: float) -> float:
    if not (is_number(fraction) and 0 <= fraction < math.inf):
        raise ValueError(f"tempering must return a finite number >= 0, got {fraction!r}.")
    return float(fraction)


def _summarize_particles(x: State, log_weights: Tensor, ancestors: Tensor) -> Particles[State]:
    count = log_weights.shape[1]
    log_total = log_weights.logsumexp(1)
    if extinct := log_total.isneginf().nonzero().flatten().tolist():
        raise ValueError(
            f"Population {extinct[0]} died out: reward returned -inf for all {count} particles. "
            "Use more particles, or a finite reward that increases towards the desired samples."
        )
    survives = log_weights.isfinite().flatten().long()
    descendant_counts = torch.zeros_like(survives).index_add_(0, ancestors.flatten(), survives)
    return Particles(
        x,
        log_weights - log_total[:, None],
        log_total - math.log(count),
        descendant_counts.view_as(ancestors).count_nonzero(1),
    )
