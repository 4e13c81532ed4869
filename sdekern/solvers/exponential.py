"""Exponential integrators, which extrapolate x0 in log λ and integrate the linear part exactly.

They are DPM-Solver++ (Lu et al. 2022) and UniPC (Zhao et al. 2023).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..plan import ZERO, Linear, PlanBuilder, Prediction, weighted_sum
from ..processes import Level
from .base import Solver, StochasticSolver, get_log_step, get_noise_decay, interpolate_level
from .slopes import DPM2Ancestral, split_ancestral_step


def select_usable_history(history: Sequence[Prediction], next_level: Level) -> Sequence[Prediction]:
    """Returns the predictions, newest first, from which x0 can be extrapolated to `next_level`.

    log λ is infinite where α or σ is 0, and a repeated level gives no finite difference.
    """
    if not 0 < abs(get_log_step(history[0].level, next_level)) < math.inf:
        return history[:1]
    for n in range(1, len(history)):
        gaps = (abs(get_log_step(history[n].level, newer.level)) for newer in history[:n])
        if not all(0 < gap < math.inf for gap in gaps):
            return history[:n]
    return history


def compute_moments(h: float, count: int) -> list[float]:
    """Returns ∫ exp(τ - h)·(τ/h)^k dτ over [0, h], for k < count."""
    if abs(h) < 0.1:
        # The recurrence below cancels for short steps.
        return [
            h * math.factorial(k) * sum((-h) ** j / math.factorial(k + j + 1) for j in range(10))
            for k in range(count)
        ]
    values = [-math.expm1(-h)]
    for k in range(1, count):
        values.append(1 - k * values[-1] / h)
    return values


def _step_first_order(
    x: Linear, prediction: Prediction, next_level: Level, eta: float, z: Linear
) -> Linear:
    """Returns the step from `x` with constant x0. `eta` is the rate of noise replacement."""
    retained = min(get_noise_decay(prediction.level, next_level), 1.0) ** eta
    noise = (x - prediction.level.alpha * prediction.x0) / prediction.level.sigma
    return next_level.alpha * prediction.x0 + next_level.sigma * (
        retained * noise + math.sqrt(1 - retained**2) * z
    )


def compute_dpmpp_differences(history: Sequence[Prediction], next_level: Level) -> list[Linear]:
    """Returns c1 and c2 of the fit x0(u) = x0 + c1·u + c2·u², with u from 0 to 1 over the step."""
    h = get_log_step(history[0].level, next_level)
    distances = [get_log_step(earlier.level, history[0].level) / h for earlier in history[1:]]
    first = (history[0].x0 - history[1].x0) / distances[0]
    if len(history) == 2:
        return [first]
    second = (first - (history[1].x0 - history[2].x0) / (distances[1] - distances[0])) / distances[
        1
    ]
    return [first + distances[0] * second, second]


def step_dpmpp(
    history: Sequence[Prediction],
    next_level: Level,
    eta: float = 0.0,
    z: Linear = ZERO,
    midpoint: bool = True,
    curvature: float = 1.0,
) -> Linear:
    """Returns one step from up to three predictions, newest first.

    At second order, `midpoint` takes x0 at the middle of the step, as the paper does; otherwise the
    polynomial is integrated exactly. `curvature` scales the third-order term; the paper halves it.
    """
    history = select_usable_history(history, next_level)
    prediction = history[0]
    x = _step_first_order(prediction.x, prediction, next_level, eta, z)
    if len(history) > 1:
        weights = compute_moments(
            (1 + eta) * get_log_step(prediction.level, next_level), len(history)
        )
        if midpoint and len(history) == 2:
            weights[1] = weights[0] / 2
        if len(history) == 3:
            weights[2] *= curvature
        for weight, difference in zip(
            weights[1:], compute_dpmpp_differences(history, next_level), strict=True
        ):
            x += next_level.alpha * weight * difference
    return x


@dataclass(frozen=True, kw_only=True)
class DPMPP2M(StochasticSolver):
    """DPM-Solver++(2M), a second-order multistep solver.

    Args:
        eta: The rate of noise replacement. 0 solves the ODE, and 1 the reverse SDE.
    """

    preferred_grid = "log_snr"
    ode_order = 2  # also the number of predictions that a step combines
    # These two are arguments of `step_dpmpp`.
    midpoint: ClassVar[bool] = True
    curvature: ClassVar[float] = 1.0
    # The longest step of quadratic extrapolation, over the interval on which it was fitted.
    max_extrapolation: ClassVar[float] = 1.5

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        history: list[Prediction] = []
        for level, next_level in builder.steps(levels):
            history = [builder.predict(x, level), *history[: self.ode_order - 1]]
            max_step = self.max_extrapolation * abs(get_log_step(history[-1].level, level))
            usable = history if abs(get_log_step(level, next_level)) < max_step else history[:2]
            z = builder.noise() if self.eta and next_level.sigma else ZERO
            x = step_dpmpp(usable, next_level, self.eta, z, self.midpoint, self.curvature)
        return x


@dataclass(frozen=True, kw_only=True)
class DPMPP3M(DPMPP2M):
    """DPM-Solver++(3M), a third-order multistep solver.

    Args:
        eta: The rate of noise replacement. 0 solves the ODE, and 1 the reverse SDE.
    """

    ode_order = 3
    midpoint = False


@dataclass(frozen=True, kw_only=True)
class DPMPP2MSDE(DPMPP2M):
    """DPM-Solver++(2M) for the reverse SDE.

    Args:
        eta: The rate of noise replacement.
    """

    eta: float = 1.0


def _step_with_x0(prediction: Prediction, x0: Linear, next_level: Level) -> Linear:
    """Returns the step from `prediction.x` for the constant prediction `x0`."""
    return _step_first_order(prediction.x, prediction._replace(x0=x0), next_level, 0.0, ZERO)


@dataclass(frozen=True, kw_only=True)
class DPMPP2SAncestral(DPM2Ancestral):
    """DPM-Solver++(2S) with ancestral noise. A step takes two network calls.

    Args:
        eta: The amount of noise that each step adds. 0 solves the ODE.
    """

    def step(self, builder: PlanBuilder, prediction: Prediction, next_level: Level) -> Linear:
        middle = interpolate_level(builder, prediction.level, next_level, 0.5)
        x0 = prediction.x0
        if middle is not None:
            x0 = builder.predict(_step_with_x0(prediction, x0, middle), middle).x0
        return _step_with_x0(prediction, x0, next_level)


@dataclass(frozen=True, kw_only=True)
class DPMPPSDE(StochasticSolver):
    """Single-step DPM-Solver++ for the reverse SDE. A step's two calls share one Brownian path.

    Args:
        eta: The amount of noise that each step adds.
        r: The position of the second network call, as a fraction of the step in log λ.
    """

    eta: float = 1.0
    r: float = 0.5
    preferred_grid = "karras"
    ode_order = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_number("r", positive=True)

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        for level, next_level in builder.steps(levels):
            x = self._step(builder, builder.predict(x, level), next_level)
        return x

    def _step(self, builder: PlanBuilder, prediction: Prediction, next_level: Level) -> Linear:
        ode_level, noise_std = split_ancestral_step(prediction.level, next_level, self.eta)
        inner = interpolate_level(builder, prediction.level, next_level, self.r)
        if inner is None:
            return _step_with_x0(prediction, prediction.x0, ode_level) + (
                noise_std * builder.noise() if noise_std else ZERO
            )
        inner_ode_level, inner_std = split_ancestral_step(prediction.level, inner, self.eta)
        first = builder.noise()
        midpoint_prediction = builder.predict(
            _step_with_x0(prediction, prediction.x0, inner_ode_level) + inner_std * first, inner
        )
        inner_length, full_length = (
            prediction.level.noise_ratio - end.noise_ratio for end in (inner, next_level)
        )
        z = builder.extend_noise(
            first, min(max(inner_length / full_length, 0.0), 1.0) if full_length else 0.0
        )
        return (
            _step_with_x0(
                prediction,
                prediction.x0 + (midpoint_prediction.x0 - prediction.x0) / (2 * self.r),
                ode_level,
            )
            + noise_std * z
        )


def step_unipc(
    x: Linear,
    history: Sequence[Prediction],
    next_level: Level,
    next_prediction: Prediction | None = None,
    variant: str = "bh2",
) -> Linear:
    """Returns the step from `x` at `history[0]`. With `next_prediction`, it is the corrector."""
    prediction, *others = select_usable_history(history, next_level)
    x = _step_first_order(x, prediction, next_level, 0.0, ZERO)
    h = get_log_step(prediction.level, next_level)
    if next_prediction and 0 < abs(h) < math.inf:
        others.append(next_prediction)
    if not others:
        return x
    nodes = np.array([get_log_step(prediction.level, other.level) / h for other in others])
    if len(others) == 1:
        # One difference leaves the weight free to first order; the variants differ only here.
        weights = np.array([(h if variant == "bh1" else -math.expm1(-h)) / 2]) / nodes
    else:
        powers = nodes ** np.arange(1, len(others) + 1)[:, None]
        weights = np.linalg.solve(powers, compute_moments(h, len(others) + 1)[1:])
    return x + next_level.alpha * weighted_sum(
        weights, [other.x0 - prediction.x0 for other in others]
    )


@dataclass(frozen=True, kw_only=True)
class UniPC(Solver):
    """UniPC: each network call also corrects the previous step, at no extra cost.

    Args:
        terms: The predictor's order, from 1 to 3. The corrector adds one.
        variant: "bh2" or "bh1", the paper's two choices of B(h).
    """

    terms: int = 2
    variant: str = "bh2"
    preferred_grid = "quadratic"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_integer("terms", 1, 3)
        if self.variant not in ("bh1", "bh2"):
            raise ValueError(f"variant must be 'bh1' or 'bh2', got {self.variant!r}.")

    @property
    def order(self) -> int:
        # The first step has no history, which limits the run to third order.
        return min(self.terms + 1, 3)

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        history: list[Prediction] = []
        corrected = ZERO
        for n, (level, next_level) in enumerate(builder.steps(levels)):
            prediction = builder.predict(x, level)
            if history:
                corrected = builder.keep(
                    step_unipc(corrected, history, level, prediction, self.variant)
                )
            else:
                corrected = prediction.x
            # As in the paper's code, the order decreases over the last steps.
            history = [prediction, *history][: min(self.terms, len(levels) - 1 - n)]
            x = step_unipc(corrected, history, next_level, None, self.variant)
        return x
