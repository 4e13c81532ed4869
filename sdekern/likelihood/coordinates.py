"""The variables in which the likelihood ODE is integrated. docs/mathematics.md derives them."""

import math
from typing import NamedTuple

import numpy as np

from ..processes import VE, Level, Process, get_conversion

# Data has little structure at noise ratios above this multiple of its scale.
KNEE = 20.0


class Point(NamedTuple):
    """The ODE at one u for each sample: dy/du = on_state·y + on_output·(network output).

    csrc/bindings/likelihood.h reads these fields by name.
    """

    time: np.ndarray
    norm: np.ndarray  # n
    on_state: np.ndarray
    on_output: np.ndarray
    noise_fraction: np.ndarray  # σ/n
    eps_on_state: np.ndarray  # ε = eps_on_state·y + eps_on_output·(network output)
    eps_on_output: np.ndarray


class Coordinates:
    """Variables that are of order one for every process, whatever the units of the data.

    With the data scale s, n = √(α²s² + σ²) and tan φ = λ/s, the state y = x/n obeys
    dy/dφ = (α·s·ε - σ·x0/s)/n, and its log density decreases at the rate tr ∂(dy/dφ)/∂y. The
    integration variable is u = -log(1/λ + 1/knee). It is log λ where the data has structure, and
    is finite at λ = ∞. With `toward_data`, u is negated, so it increases in both directions.
    """

    def __init__(self, process: Process, prediction: str, toward_data: bool = False) -> None:
        self._process = process
        self._prediction = prediction
        self._sign = -1 if toward_data else 1
        self._data_scale = _estimate_data_scale(process)
        ratios = process.lowest.noise_ratio, process.highest.noise_ratio
        self._knee = ratios[1] / 4 if process.exploding else KNEE * self._data_scale
        bottom, self._top = (-np.log(1 / ratio + 1 / self._knee) for ratio in ratios)
        self.start, self.end = sorted((self._sign * bottom, self._sign * self._top))
        # The end is evaluated too, so an invalid prediction type raises before any network call.
        self.initial_norm = float(self.compute_point(np.array([self.start, self.end])).norm[0])

    def compute_point(self, u: np.ndarray) -> Point:
        process = self._process
        min_time, max_time = process.time_range
        u = self._sign * u
        with np.errstate(divide="ignore"):
            time = process.time_at(1 / np.maximum(np.exp(-u) - 1 / self._knee, 0))
        time = np.where(u < self._top, np.clip(time, min_time, max_time), max_time)
        alpha, sigma = process.scales(time)
        scale = self._data_scale
        norm = np.hypot(alpha * scale, sigma)
        cos = alpha * scale / norm
        sin = sigma / norm
        angle_rate = self._sign * sin * (cos + sin * scale / self._knee)  # dφ/du
        x0, eps = get_conversion(self._prediction, process, time, alpha, sigma)
        on_x, on_output = (angle_rate * (cos * eps[i] - sin * x0[i] / scale) for i in range(2))
        return Point(time, norm, on_x * norm, on_output, sin, eps[0] * norm, eps[1])


def compute_norm(process: Process, noise_level: Level) -> float:
    """Return n, the divisor of the state at `noise_level`."""
    return math.hypot(noise_level.alpha * _estimate_data_scale(process), noise_level.sigma)


def _estimate_data_scale(process: Process) -> float:
    """Return a scale that is proportional to the process's σ, and 1 for the default processes."""
    if not process.exploding:
        return process.prior_std(process.highest)
    low, high = np.divide(process.grid_range, (VE.sigma_min, VE.sigma_max)).tolist()
    # The larger estimate, because a scale below the data's makes long steps unstable.
    return max(high, math.sqrt(low * high))
