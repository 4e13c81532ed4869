"""First-order solvers: DDIM's family, Euler's method on the ODE or an SDE, and Langevin moves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._util import broadcast_per_sample, flatten_samples
from ..plan import ZERO, Linear, PlanBuilder, Prediction
from ..processes import Level, Process
from ..processes.grids import check_steps
from ..processes.validation import to_array, validate_range
from .base import FINE_GRID_STEPS, Solver, StochasticSolver, get_noise_decay

VARIANCES = ("small", "large", "learned")


def require_signal(solver: Solver, levels: Sequence[Level]) -> None:
    if not all(level.alpha for level in levels):
        raise ValueError(
            f"solver={type(solver).__name__} steps in a variable that is infinite at zero SNR "
            "(α = 0). Use a grid that starts below that level, or a solver such as 'ddpm'."
        )


def get_new_noise_fraction(level: Level, next_level: Level, eta: float) -> float:
    """Returns the fraction of σ' that a step draws as new noise."""
    return (
        min(1.0, eta * math.sqrt(max(0.0, 1 - get_noise_decay(level, next_level) ** 2)))
        if eta
        else 0.0
    )


def step_ddim(
    prediction: Prediction, next_level: Level, eta: float = 0.0, z: Linear = ZERO
) -> Linear:
    fraction = get_new_noise_fraction(prediction.level, next_level, eta)
    return next_level.alpha * prediction.x0 + next_level.sigma * (
        math.sqrt(1 - fraction**2) * prediction.eps + fraction * z
    )


@dataclass(frozen=True, kw_only=True)
class DDIM(StochasticSolver):
    """DDIM (Song et al. 2021), a first-order solver.

    Args:
        eta: The amount of noise that each step adds. 0 solves the ODE, and 1 is DDPM.
        eps_from_clipped: Whether to recompute ε from the clipped x0.
    """

    eps_from_clipped: bool = False

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        for level, next_level in builder.steps(levels):
            prediction = builder.predict(x, level)
            if not self.eps_from_clipped:
                prediction = prediction._replace(eps=prediction.raw_eps)
            x = step_ddim(
                prediction, next_level, self.eta, builder.noise() if next_level.sigma else ZERO
            )
        return x


@dataclass(frozen=True, kw_only=True)
class EulerAncestral(DDIM):
    """An Euler step to below the next level, then noise up to that level.

    Args:
        eta: The amount of noise that each step adds.
        eps_from_clipped: Whether to recompute ε from the clipped x0.
    """

    eta: float = 1.0
    eps_from_clipped: bool = True


def compute_ddpm_mean(prediction: Prediction, next_level: Level) -> Linear:
    return step_ddim(prediction, next_level, eta=1.0)


def compute_ddpm_stds(level: Level, next_level: Level) -> tuple[float, float]:
    """Returns the small and the large standard deviation of a step."""
    fraction = get_new_noise_fraction(level, next_level, 1.0)
    return next_level.sigma * fraction, level.sigma * fraction


@dataclass(frozen=True)
class LearnedNoise:
    """Scales z element by element, between two standard deviations (Nichol and Dhariwal 2021)."""

    small: float
    large: float

    def __call__(self, z: Tensor, extra: Tensor | None = None) -> Tensor:
        if extra is None:
            raise ValueError("variance='learned' needs a model with learned_variance=True.")
        fraction = (extra.to(z.dtype) + 1) / 2  # from the variance channels
        return z * self.small * (self.large / self.small) ** fraction


@dataclass(frozen=True, kw_only=True)
class DDPM(Solver):
    """Ancestral sampling (Ho et al. 2020).

    Args:
        variance: "small" (the posterior's), "large" (the forward step's) or "learned".
    """

    variance: str = "small"
    stochastic = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.variance not in VARIANCES:
            raise ValueError(f"variance must be one of {VARIANCES}, got {self.variance!r}.")

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        for level, next_level in builder.steps(levels):
            x = compute_ddpm_mean(builder.predict(x, level), next_level)
            small, large = compute_ddpm_stds(level, next_level)
            if small and self.variance == "learned":
                x += builder.stage(LearnedNoise(small, large), builder.noise())
            elif small:
                x += (small if self.variance == "small" else large) * builder.noise()
        return x


@dataclass(frozen=True, kw_only=True)
class VEEuler(Solver):
    """Euler's method on the ODE, in the variable λ²."""

    default_steps = FINE_GRID_STEPS

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        require_signal(self, levels)
        for level, next_level in builder.steps(levels):
            prediction = builder.predict(x, level)
            ratio = level.noise_ratio
            step = (ratio**2 - next_level.noise_ratio**2) / (2 * ratio)
            x = next_level.alpha * (prediction.x / level.alpha - step * prediction.eps)
        return x


@dataclass(frozen=True, kw_only=True)
class VPSDE(Solver):
    """The Euler-Maruyama method on the reverse SDE.

    On a VP process, x' = (1 + β/2)·x + β·score + √β·z with β = β(t)·Δt.
    Other processes use their own drift and diffusion. The last step returns the predicted x0.
    """

    default_steps = FINE_GRID_STEPS
    stochastic = True

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        require_signal(self, levels)
        for level, next_level in builder.steps(levels[:-1]):
            prediction = builder.predict(x, level)
            step_size = level.time - next_level.time
            alpha_rate, sigma_rate = builder.process.rates(level.time)
            drift = alpha_rate / level.alpha
            variance = 2 * level.sigma * (sigma_rate - drift * level.sigma) * step_size
            x = (1 - drift * step_size) * prediction.x - variance / level.sigma * prediction.eps
            x += math.sqrt(variance) * builder.noise()
        return builder.predict(x, levels[-2]).x0


@dataclass(frozen=True, kw_only=True)
class FlowSDE(Solver):
    """A flow's SDE with the squared diffusion noise_level²·t/(1 - t). Every step adds noise.

    Any other process is treated as a flow in x/(α + σ), with t = σ/(α + σ).

    Args:
        noise_level: One value for all steps, or one for each. With `strength`, a run uses the last
            values.
    """

    noise_level: float | Sequence[float] = 0.7

    def __post_init__(self) -> None:
        super().__post_init__()
        values = to_array("noise_level", () if self.noise_level is None else self.noise_level)
        if values.ndim > 1 or not values.size:
            raise ValueError(
                f"noise_level must be a number, or one for each step, got {self.noise_level}."
            )
        for value in values.flat:
            validate_range("noise_level", value)
        hashable = tuple(values.tolist()) if values.ndim else float(values)
        object.__setattr__(self, "noise_level", hashable)

    @property
    def default_steps(self) -> int:  # type: ignore[override]
        levels = self.noise_level
        return len(levels) if isinstance(levels, tuple) else Solver.default_steps

    def check_steps(self, steps: int) -> None:
        if isinstance(self.noise_level, tuple) and steps != len(self.noise_level):
            raise ValueError(
                f"noise_level lists {len(self.noise_level)} steps, but the grid has {steps}. "
                "Give one level for each step, or leave out steps."
            )

    def default_grid(self, process: Process, steps: int) -> str | list[float]:
        self.check_steps(steps)
        grid = super().default_grid(process, steps)
        return "log_snr" if isinstance(grid, str) and 0 < process.highest.alpha < 1 else grid

    @property
    def stochastic(self) -> bool:
        return bool(np.any(self.noise_level))

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        steps = len(levels) - 1
        noise_levels = np.broadcast_to(self.noise_level, max(steps, self.default_steps))[-steps:]
        for (level, next_level), noise_level in zip(
            builder.steps(levels), noise_levels, strict=False
        ):
            prediction = builder.predict(x, level)
            norm = level.alpha + level.sigma
            next_norm = next_level.alpha + next_level.sigma
            t = level.sigma / norm
            dt = next_level.sigma / next_norm - t
            # The diffusion is infinite at t = 1, so the next time's 1 - t is used there.
            squared_diffusion = (
                noise_level**2 * t / (level.alpha / norm or next_level.alpha / next_norm or 1)
            )
            # In the mean, x + (1 - t)·v is ε.
            drift = prediction.eps - prediction.x0 + squared_diffusion / (2 * t) * prediction.eps
            noise = math.sqrt(max(0.0, -squared_diffusion * dt)) * builder.noise()
            x = next_norm * (prediction.x / norm + dt * drift + noise)
        return x


def step_langevin(prediction: Prediction, step_size: float, z: Linear = ZERO) -> Linear:
    """Returns x̄ + η·score/2 + √η·z with η = step_size·λ², at the same level."""
    return prediction.x + prediction.level.sigma * (
        math.sqrt(step_size) * z - step_size / 2 * prediction.eps
    )


@dataclass(frozen=True, kw_only=True)
class Langevin(Solver):
    """Annealed Langevin dynamics (Song and Ermon 2019). The last step returns the predicted x0.

    Only the Langevin moves remove noise, so on a coarse grid the samples are too wide.

    Args:
        iterations: The number of moves at each level.
        step_size: A move has the size η = step_size·λ². It must be in (0, 4).
        deterministic: Makes one move for each level, with η = λ² - λ'² and no noise. That equals
            `VEEuler`.
    """

    iterations: int = 10
    step_size: float = 0.2
    deterministic: bool = False
    default_steps = FINE_GRID_STEPS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_integer("iterations", 1)
        self._validate_number("step_size")
        if not 0 < self.step_size < 4:
            raise ValueError(f"step_size must be in (0, 4), got {self.step_size}.")

    @property
    def stochastic(self) -> bool:
        return not self.deterministic

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        require_signal(self, levels)
        if self.deterministic:
            return VEEuler().solve(builder, x, levels)
        check_steps((len(levels) - 1) * self.iterations or 1)
        for level, next_level in builder.steps(levels):
            for _ in range(self.iterations):
                prediction = builder.predict(x, level)
                x = step_langevin(prediction, self.step_size, builder.noise())
            if not next_level.sigma:
                return prediction.x0
            x *= next_level.alpha / level.alpha
        return x


@dataclass(frozen=True)
class LangevinFromNorms:
    """The Langevin move in units of σ whose drift is `snr` times as long as its noise."""

    snr: float

    def __call__(self, eps: Tensor, z: Tensor, extra: Tensor | None = None) -> Tensor:
        tiny = torch.finfo(eps.dtype).tiny
        lengths = flatten_samples(z).norm(dim=1) / flatten_samples(eps).norm(dim=1).clamp(min=tiny)
        root_step = broadcast_per_sample(2 * self.snr * lengths, eps)
        return root_step * (z - root_step * eps / 2)


@dataclass(frozen=True, kw_only=True)
class PredictorCorrector(Solver):
    """Langevin moves and then an ancestral step at each level (Song et al. 2021).

    Args:
        corrections: The number of Langevin moves at each level.
        snr: A move has the size η = (2·snr·λ)².
        from_norms: Also scales η by each sample's (|z|/|ε|)², as in the paper. That suits images,
            and is biased in few dimensions.
    """

    corrections: int = 1
    snr: float = 0.16
    from_norms: bool = False
    stochastic = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_integer("corrections", 0)
        self._validate_number("snr")

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        check_steps((len(levels) - 1) * (1 + self.corrections))
        for level, next_level in builder.steps(levels):
            for _ in range(self.corrections):
                prediction = builder.predict(x, level)
                z = builder.noise()
                if self.from_norms:
                    move = builder.stage(LangevinFromNorms(self.snr), prediction.eps, z)
                    x = prediction.x + level.sigma * move
                else:
                    x = step_langevin(prediction, (2 * self.snr) ** 2, z)
            mean = compute_ddpm_mean(builder.predict(x, level), next_level)
            x = mean + compute_ddpm_stds(level, next_level)[0] * builder.noise()
        return x
