"""Solvers on the ODE's slope: Runge-Kutta methods, with optional noise, and Adams methods.

They step in y = x/n and s = σ/n, with n = α + sigma_weight·σ, where dy/ds = ε - sigma_weight·x0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np

from ..kernels import MAX_HISTORY
from ..plan import Linear, PlanBuilder, Prediction, weighted_sum
from ..processes import VE, DiscreteVP, Level, Process, get_renoising_weights, get_sigma_weight
from ..processes.validation import to_array
from .base import MIN_LOG_SNR_STEPS, Solver, StochasticSolver, interpolate_level, step_first_order
from .first_order import get_new_noise_fraction

ADAMS_BASHFORTH = (
    (1.0,),
    (3 / 2, -1 / 2),
    (23 / 12, -16 / 12, 5 / 12),
    (55 / 24, -59 / 24, 37 / 24, -9 / 24),
)

_get_gauss_rule = cache(np.polynomial.legendre.leggauss)


def store_slope(builder: PlanBuilder, prediction: Prediction, sigma_weight: float) -> Linear:
    return builder.keep(prediction.eps - sigma_weight * prediction.x0)


def get_node(level: Level, sigma_weight: float) -> float:
    """Returns the integration variable s at `level`."""
    return level.sigma / (level.alpha + sigma_weight * level.sigma)


def follow_slope(
    x: Linear, level: Level, next_level: Level, mean_slope: Linear, sigma_weight: float
) -> Linear:
    """Returns x moved from `level` to `next_level` along `mean_slope`."""
    growth = (next_level.alpha + sigma_weight * next_level.sigma) / (
        level.alpha + sigma_weight * level.sigma
    )
    return growth * x + (next_level.sigma - growth * level.sigma) * mean_slope


def get_churn_factor(churn: float, steps: int) -> float:
    """Returns the factor by which churn increases λ before a step."""
    return 1 + min(churn / steps, math.sqrt(2) - 1)


def apply_churn(x: Linear, level: Level, churned_level: Level, z: Linear) -> Linear:
    """Returns x noised by the forward process from `level` to `churned_level`."""
    return weighted_sum(get_renoising_weights(level, churned_level), (x, z))


@dataclass(frozen=True, kw_only=True)
class Euler(Solver):
    """Euler's method on the ODE, which is DDIM's step, with optional churn (Karras et al. 2022).

    Args:
        churn: Before each step, new noise increases λ by the fraction churn/steps, at most √2 - 1.
        churn_range: The range of λ in which churn applies.
        churn_noise: A factor on the standard deviation of that noise.
    """

    churn: float = 0.0
    churn_range: tuple[float, float] = (0.0, math.inf)
    churn_noise: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_number("churn")
        self._validate_number("churn_noise")
        bounds = to_array("churn_range", self.churn_range)
        if bounds.shape != (2,):
            raise ValueError(f"churn_range must be (low, high), got {self.churn_range}.")
        object.__setattr__(self, "churn_range", tuple(bounds.tolist()))

    @property
    def stochastic(self) -> bool:
        return self.churn > 0

    def step(self, builder: PlanBuilder, prediction: Prediction, next_level: Level) -> Linear:
        return step_first_order(prediction, next_level)

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        for level, next_level in builder.steps(levels):
            if self.churn and level.alpha:
                churned_level = self._get_churned_level(builder, level, len(levels) - 1)
                x = apply_churn(x, level, churned_level, self.churn_noise * builder.noise())
                level = churned_level
            x = self.step(builder, builder.predict(x, level), next_level)
        return x

    def _get_churned_level(self, builder: PlanBuilder, level: Level, steps: int) -> Level:
        process = builder.process
        ratio = level.noise_ratio
        low, high = self.churn_range
        if not low <= ratio <= high:
            return level
        ratio *= get_churn_factor(self.churn, steps)
        # A VE network takes any σ; the other processes end at their highest level.
        is_defined = isinstance(process, VE) or ratio < process.highest.noise_ratio
        return builder.level_at(ratio) if is_defined else process.highest


@dataclass(frozen=True, kw_only=True)
class Heun(Euler):
    """Heun's method, with the options of `Euler`. Each step but the last takes two calls."""

    preferred_grid = "karras"
    ode_order = 2

    def step(self, builder: PlanBuilder, prediction: Prediction, next_level: Level) -> Linear:
        sigma_weight = get_sigma_weight([builder.process.highest])
        first = store_slope(builder, prediction, sigma_weight)
        x = follow_slope(prediction.x, prediction.level, next_level, first, sigma_weight)
        if not next_level.sigma:
            return x
        second = store_slope(builder, builder.predict(x, next_level), sigma_weight)
        return follow_slope(
            prediction.x, prediction.level, next_level, (first + second) / 2, sigma_weight
        )


def take_midpoint_step(builder: PlanBuilder, prediction: Prediction, next_level: Level) -> Linear:
    middle = interpolate_level(builder, prediction.level, next_level, 0.5)
    if middle is None:
        return step_first_order(prediction, next_level)
    sigma_weight = get_sigma_weight([builder.process.highest])
    midpoint_prediction = builder.predict(step_first_order(prediction, middle), middle)
    return follow_slope(
        prediction.x,
        prediction.level,
        next_level,
        store_slope(builder, midpoint_prediction, sigma_weight),
        sigma_weight,
    )


@dataclass(frozen=True, kw_only=True)
class DPM2(Heun):
    """The midpoint method in log λ, with the options of `Euler`."""

    step = staticmethod(take_midpoint_step)


def split_ancestral_step(level: Level, next_level: Level, eta: float) -> tuple[Level, float]:
    """Returns the target of the ODE step, and the noise's std from there to `next_level`."""
    fraction = get_new_noise_fraction(level, next_level, eta)
    return next_level._replace(
        sigma=next_level.sigma * math.sqrt(1 - fraction**2)
    ), next_level.sigma * fraction


@dataclass(frozen=True, kw_only=True)
class DPM2Ancestral(StochasticSolver):
    """A midpoint step to below the next level, then noise up to that level.

    Args:
        eta: The amount of noise that each step adds. 0 solves the ODE.
    """

    eta: float = 1.0
    preferred_grid = "karras"
    ode_order = 2
    # Whether noise is added after an ODE step that ends at clean data.
    adds_noise_at_clean: ClassVar[bool] = True
    step = staticmethod(take_midpoint_step)

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        for level, next_level in builder.steps(levels):
            ode_level, noise_std = split_ancestral_step(level, next_level, self.eta)
            x = self.step(builder, builder.predict(x, level), ode_level)
            if (next_level if self.adds_noise_at_clean else ode_level).sigma:
                x += noise_std * builder.noise()
        return x


@dataclass(frozen=True, kw_only=True)
class IPNDM(Solver):
    """The Adams-Bashforth method with the weights of equal steps. It needs a smooth grid.

    Args:
        terms: The number of slopes that a step combines, from 1 to 4.
    """

    terms: int = 4
    preferred_grid = "karras"
    max_terms: ClassVar[int] = len(ADAMS_BASHFORTH)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_integer("terms", 1, self.max_terms)

    @property
    def order(self) -> int:
        # The first step has no history, which limits the run to second order.
        return min(self.terms, 2)

    def get_weights(self, nodes: Sequence[float], end: float) -> Sequence[float]:
        """Returns the weights of the slopes at `nodes`, newest first, for the step to `end`."""
        return ADAMS_BASHFORTH[len(nodes) - 1]

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        sigma_weight = get_sigma_weight([builder.process.highest])
        history: list[tuple[float, Linear]] = []
        for level, next_level in builder.steps(levels):
            prediction = builder.predict(x, level)
            node, end = get_node(level, sigma_weight), get_node(next_level, sigma_weight)
            # A polynomial cannot pass through one level twice.
            earlier = [pair for pair in history if pair[0] != node]
            history = [(node, store_slope(builder, prediction, sigma_weight)), *earlier][
                : self.terms
            ]
            nodes, slopes = zip(*history, strict=True)
            mean = weighted_sum(self.get_weights(nodes, end), slopes)
            x = follow_slope(prediction.x, level, next_level, mean, sigma_weight)
        return x


@dataclass(frozen=True, kw_only=True)
class LMS(IPNDM):
    """The Adams-Bashforth method with weights for the actual steps, which suits any grid.

    Args:
        terms: The number of slopes that a step combines, from 1 to 13.
    """

    max_terms = MAX_HISTORY + 1

    def get_weights(self, nodes: Sequence[float], end: float) -> Sequence[float]:
        return average_lagrange_basis(nodes, nodes[0], end)


@dataclass(frozen=True, kw_only=True)
class Adams(Solver):
    """An Adams predictor-corrector method: each network call also corrects the previous step.

    On a flow it integrates the velocity in the flow's own time, and is the default solver.

    Args:
        terms: The number of slopes in the predictor, from 1 to 4. The corrector uses one more.
    """

    terms: int = 3
    preferred_grid = "karras"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_integer("terms", 1, 4)

    @property
    def order(self) -> int:
        # The first step has no history, which limits the run to third order.
        return min(self.terms + 1, 3)

    def default_grid(self, process: Process, steps: int) -> str | list[float]:
        if is_flow(process) and steps >= MIN_LOG_SNR_STEPS:
            return "logistic"
        return super().default_grid(process, steps)

    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        sigma_weight = get_sigma_weight([builder.process.highest])
        history: dict[float, Linear] = {}  # the slope at each node, oldest first

        def integrate(state: Linear, first: Level, last: Level, count: int) -> Linear:
            nodes = list(history)[-count:]
            weights = average_lagrange_basis(
                nodes, get_node(first, sigma_weight), get_node(last, sigma_weight)
            )
            mean = weighted_sum(weights, [history[node] for node in nodes])
            return follow_slope(state, first, last, mean, sigma_weight)

        corrected = x
        for index, (level, next_level) in enumerate(builder.steps(levels)):
            prediction = builder.predict(x, level)
            history = dict(list(history.items())[-self.terms :])
            history[get_node(level, sigma_weight)] = store_slope(builder, prediction, sigma_weight)
            if index:
                corrected = builder.keep(
                    integrate(corrected, levels[index - 1], level, self.terms + 1)
                )
            else:
                corrected = prediction.x
            x = integrate(corrected, level, next_level, self.terms)
        return x


def is_flow(process: Process) -> bool:
    """Returns whether `process` is continuous in time and ends at pure noise."""
    return not (isinstance(process, DiscreteVP) or process.highest.alpha)


def average_lagrange_basis(nodes: Sequence[float], start: float, end: float) -> list[float]:
    """Returns the mean of each Lagrange polynomial on `nodes` from `start` to `end`."""
    roots, weights = _get_gauss_rule((len(nodes) + 1) // 2)
    points = start + (roots + 1) / 2 * (end - start)
    bases = (
        math.prod((points - other) / (node - other) for other in nodes if other != node)
        for node in nodes
    )
    return [float(np.sum(weights * basis)) / 2 for basis in bases]
