"""`LinearSDE`: a user-defined process, tabulated from functions of time."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .base import Description, Level, Numbers, Process, TabulatedProcess
from .forward import VE
from .validation import to_array, to_number, validate_range

TimeFunction = Callable[[Any], Tensor | float]  # of a float64 tensor of times, or of one float

_KNOT_COUNT = 16384
_UNIT_VARIANCE_TOLERANCE = 1e-3


class LinearSDE(TabulatedProcess):
    """The process dx = drift(t)·x dt + diffusion(t) dw, which starts from the data at t = 0.

    The functions are called only to fill a table, with a float64 tensor of times. A function that
    fails on a tensor, such as one that uses `math`, is called with each time as a float instead.

    Args:
        drift: The drift coefficient as a function of time.
        diffusion: The diffusion coefficient as a function of time. It must be positive.
        time_range: The lowest and the highest time of a run.

    Raises:
        TypeError: If a function is not callable, or fails on both a tensor and a float.
        ValueError: If α or σ is not finite and positive, or σ/α does not increase.

    Example:
        ```python
        ornstein_uhlenbeck = sk.LinearSDE(lambda t: -1.0, lambda t: 2**0.5, (1e-4, 5.0))
        ```
    """

    time_range = (0.0, 0.0)  # set for each instance
    _data_std: float | None = None

    @np.errstate(all="ignore")
    def __init__(
        self, drift: TimeFunction, diffusion: TimeFunction, time_range: Sequence[float]
    ) -> None:
        times = self._create_knots(time_range)
        f = _evaluate_function("drift", drift, times)[0]
        g = _evaluate_function("diffusion", diffusion, times)[0]
        variance_rate = g * abs(g)  # the sign makes a negative diffusion fail validation
        alpha = np.exp(_integrate(f, times))
        sigma = alpha * np.sqrt(_integrate(variance_rate / alpha**2, times))
        self._tabulate(times, alpha, sigma, f * alpha, f * sigma + variance_rate / (2 * sigma))

    @classmethod
    def from_scales(
        cls, alpha: TimeFunction, sigma: TimeFunction, time_range: Sequence[float]
    ) -> Self:
        """Constructs the process x_t = alpha(t)·x_0 + sigma(t)·ε.

        Functions of tensors are differentiated by autograd, and others by finite differences.

        Args:
            alpha: The scale of the data as a function of time. It must be 1 at t = 0.
            sigma: The scale of the noise as a function of time.
            time_range: The lowest and the highest time of a run.

        Returns:
            The tabulated process.

        Raises:
            TypeError: If a function is not callable, or fails on both a tensor and a float.
            ValueError: If α or σ is not finite and positive, or σ/α does not increase.
        """
        process = cls.__new__(cls)
        times = process._create_knots(time_range)
        alphas, alpha_rates = _evaluate_function("alpha", alpha, times, with_rate=True)
        sigmas, sigma_rates = _evaluate_function("sigma", sigma, times, with_rate=True)
        process._tabulate(times, alphas, sigmas, alpha_rates, sigma_rates)
        return process

    def with_data_std(self, data_std: float) -> Self:
        """Returns a copy whose prior has the standard deviation √((α·data_std)² + σ²).

        By default the prior's standard deviation is σ, or 1 if α² + σ² is 1. It is always σ if α
        is constant.

        Args:
            data_std: The standard deviation of the data.

        Returns:
            The same process with that prior.

        Raises:
            ValueError: If `data_std` is negative or not finite.
        """
        process = copy.copy(self)
        process._data_std = float(to_number("data_std", data_std))
        validate_range("data_std", process._data_std)
        process._digest = self._digest + process._data_std.hex().encode()
        return process

    def __repr__(self) -> str:
        return f"LinearSDE(from {self.lowest} to {self.highest})"

    def describe(self) -> Description:
        levels = np.ravel([self.level(time) for time in np.linspace(*self.time_range, 9)])
        return {"name": "LinearSDE", "levels": [float(f"{value:.7g}") for value in levels]}

    def scales(self, time: Numbers) -> tuple[Numbers, Numbers]:
        return tuple(_interpolate(time, self._knots, self._table[:2], self._slopes[:2]))

    def rates(self, time: Numbers) -> tuple[Numbers, Numbers]:
        return tuple(_interpolate(time, self._knots, self._table[2:], self._slopes[2:]))

    def time_at(self, noise_ratio: Numbers) -> Numbers:
        time = _interpolate(np.log(noise_ratio), *self._inverse)
        return np.where(time < self._knots[-2], time, self.time_range[1])[()]

    def prior_std(self, level: Level) -> float:
        if self.exploding:
            return level.sigma
        has_unit_variance = abs(math.hypot(level.alpha, level.sigma) - 1) < _UNIT_VARIANCE_TOLERANCE
        if has_unit_variance and self._data_std in (None, 1):
            return 1.0  # as for VP and SubVP
        return math.hypot(level.alpha * (self._data_std or 0), level.sigma)

    def _create_knots(self, time_range: Sequence[float]) -> np.ndarray:
        """The knots are dense at both ends, because σ starts as √t and α may end at 0."""
        bounds = to_array("time_range", time_range)
        if bounds.shape != (2,) or not 0 <= bounds[0] < bounds[1] < math.inf:
            raise ValueError(f"time_range must be finite, with 0 <= low < high, got {time_range}.")
        self.time_range = float(bounds[0]), float(bounds[1])
        return self.time_range[1] / (1 + np.exp(np.linspace(32, -14, _KNOT_COUNT)))

    @np.errstate(all="ignore")
    def _tabulate(self, times: np.ndarray, *columns: np.ndarray) -> None:
        low, high = self.time_range
        alpha, sigma, alpha_rate, sigma_rate = columns
        log_ratio = np.log(sigma / alpha)
        log_ratio_rate = sigma_rate / sigma - alpha_rate / alpha
        is_valid = np.isfinite(log_ratio_rate) & (alpha > 0) & (sigma > 0) & (log_ratio_rate > 0)
        is_valid &= ~(np.diff(log_ratio, prepend=-np.inf) < -1e-9)  # rates do not show a jump
        # Runs stay above `low`, so a formula may fail below it, as √(1 - α²) does by rounding.
        for i in np.flatnonzero(~is_valid & (times >= low)):
            raise ValueError(
                "α and σ must be finite and positive and σ/α must rise, as a positive diffusion "
                f"makes it; that fails at t = {times[i]:.4g} (α = {alpha[i]:g}, σ = {sigma[i]:g}). "
                "Correct the functions, or exclude that time from time_range."
            )
        times, table = times[is_valid], np.array(columns)[:, is_valid]
        slopes = np.r_[table[2:], np.gradient(table[2:], times, axis=1, edge_order=2)]
        # Rates may be infinite at the endpoints, so the values there are extrapolated on secants.
        outer, inner = [0, -1], [511, -512]
        slopes[:, outer] = (table[:, outer] - table[:, inner]) / (times[outer] - times[inner])
        ends = table[:, outer] + slopes[:, outer] * ([0, high] - times[outer])
        ends[:2] *= ends[:2] > 0.75 * table[:2, outer]  # a steep decrease indicates a root
        self._knots = np.r_[0, times, high]
        self._table = np.c_[ends[:, 0], table, ends[:, 1]]
        self._slopes = np.c_[slopes[:, 0], slopes, slopes[:, -1]]
        if abs(ends[0, 0] - 1) > 0.05:
            raise ValueError(f"α must start at 1, got α = {ends[0, 0]:g} at t = 0.")
        if not self.lowest.sigma:
            raise ValueError(f"σ is 0 at t = {low:g}. Start time_range above that time.")
        log_ratios, index = np.unique(log_ratio[is_valid], return_index=True)
        self._inverse = log_ratios, times[index], 1 / log_ratio_rate[is_valid][index]
        self._digest = hashlib.sha256(np.r_[low, high, table.ravel()].tobytes()).digest()
        self.exploding = self.highest.alpha == 1
        self.default_grid = (VE if self.exploding else Process).default_grid


def _interpolate(x: Numbers, knots: np.ndarray, values: np.ndarray, slopes: np.ndarray) -> Numbers:
    """Cubic Hermite interpolation along the last axis, constant outside the knots."""
    i = knots[1:-1].searchsorted(x, "right")
    width = knots[i + 1] - knots[i]
    change = values[..., i + 1] - values[..., i]
    fraction = np.minimum(np.maximum((x - knots[i]) / width, 0), 1)
    left = width * slopes[..., i] - change
    right = width * slopes[..., i + 1] - change
    correction = (1 - fraction) * (left - fraction * (left + right))
    return values[..., i] + fraction * (change + correction)


def _integrate(y: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Integrates from 0 to each time by the trapezoid rule with the Euler-Maclaurin correction."""
    widths = np.diff(times)
    slope_changes = np.diff(np.gradient(y, times, edge_order=2))
    areas = widths * ((y[:-1] + y[1:]) / 2 - widths * slope_changes / 12)
    return np.r_[times[0] * y[0], areas].cumsum()


@torch.inference_mode(False)
def _evaluate_function(
    name: str, function: TimeFunction, times: np.ndarray, with_rate: bool = False
) -> list[np.ndarray]:
    """Returns the values of the argument `name` at `times`, then the derivatives if requested."""
    if not callable(function):
        raise TypeError(f"{name} is not callable: it must be a function of t, got {function!r}.")
    time = torch.tensor(times, device="cpu", requires_grad=with_rate)
    try:
        if with_rate:  # `math` fails here, without the warning that a gradient would cause
            function(time.detach().clone())
        value = torch.as_tensor(function(time.clone()), dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        try:
            return _evaluate_pointwise(function, times, with_rate)
        except (TypeError, RuntimeError, AttributeError) as float_error:
            raise TypeError(
                f"{name} must return a number for each time, but it failed on a float64 tensor "
                f"({error}) and on a float ({float_error})."
            ) from error
    if value.shape not in ((), (1,), time.shape):
        raise ValueError(f"{name} must return one value for each time, got shape {value.shape}.")
    if with_rate and not value.requires_grad and value.min() < value.max():
        raise ValueError(
            f"{name} must use torch's operations on t, without detaching it: autograd computes "
            "its derivative."
        )
    value = value + 0 * time  # gives a constant a shape and a derivative
    rates = torch.autograd.grad(value.sum(), time) if with_rate else ()
    return [column.detach().numpy() for column in (value, *rates)]


def _evaluate_pointwise(
    function: TimeFunction, times: np.ndarray, with_rate: bool
) -> list[np.ndarray]:
    @np.errstate(all="ignore")
    def evaluate(points: np.ndarray) -> np.ndarray:
        values = np.full(len(points), math.nan)  # outside its domain, as for torch's functions
        for index, time in enumerate(points.tolist()):
            with suppress(ArithmeticError, ValueError):
                values[index] = float(function(time))
        return values

    if not with_rate:
        return [evaluate(times)]
    # The step shrinks near the endpoints, where a root makes the derivative singular.
    end = times[-1] * (1 + 4e-7)
    step = np.maximum(1e-4 * np.minimum(times, end - times), 1e-9 * end)
    lower, upper = np.maximum(times - step, 0), times + step
    return [evaluate(times), (evaluate(upper) - evaluate(lower)) / (upper - lower)]
