"""The built-in forward processes."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from .base import MAX_NOISE_RATIO, MIN_NOISE_RATIO, Description, Numbers, Process, TabulatedProcess
from .validation import convert_fields, to_array


@dataclass(frozen=True)
class VE(Process):
    """The variance-exploding process: α = 1, and the time is σ.

    Args:
        sigma_min: The lowest σ of a run.
        sigma_max: The highest σ of a run. `add_noise` and `Model.loss` accept larger ones.

    Raises:
        ValueError: Unless 0 < sigma_min < sigma_max < inf.
    """

    sigma_min: float = MIN_NOISE_RATIO
    sigma_max: float = MAX_NOISE_RATIO
    default_grid = "karras"
    exploding = True

    def __post_init__(self) -> None:
        convert_fields(self, "sigma_min", "sigma_max")
        if not 0 < self.sigma_min < self.sigma_max < math.inf:
            raise ValueError(f"VE needs 0 < sigma_min < sigma_max, both finite, got {self}.")

    @property
    def time_range(self) -> tuple[float, float]:
        return self.sigma_min, self.sigma_max

    @property
    def max_time(self) -> float:
        return math.inf

    def scales(self, time: Numbers) -> tuple[Numbers, Numbers]:
        return np.ones_like(time, dtype=np.float64), time

    def rates(self, time: Numbers) -> tuple[Numbers, Numbers]:
        return 0.0 * time, 0.0 * time + 1

    def time_at(self, noise_ratio: Numbers) -> Numbers:
        return noise_ratio


@dataclass(frozen=True)
class _LinearBeta(Process):
    """dα/dt = -β(t)·α/2, with β linear on [0, 1]."""

    beta_min: float = 0.1
    beta_max: float = 20.0
    t_min: float = 1e-5

    def __post_init__(self) -> None:
        convert_fields(self, "beta_min", "beta_max", "t_min")
        if not (0 <= self.beta_min <= self.beta_max and 0 < self.beta_max < math.inf):
            raise ValueError(
                f"beta_max must be finite and > 0, and beta_min in [0, beta_max], got {self}."
            )
        if not 0 < self.t_min < 1:
            raise ValueError(f"t_min must be in (0, 1), got {self.t_min}.")

    @property
    def time_range(self) -> tuple[float, float]:
        return self.t_min, 1.0

    def beta(self, time: Numbers) -> Numbers:
        """Returns β at `time`."""
        return self.beta_min + time * (self.beta_max - self.beta_min)

    def _integrate_beta(self, time: Numbers) -> Numbers:
        return time * (self.beta_min + self.beta(time)) / 2

    def _invert_integral(self, integral: Numbers) -> Numbers:
        beta = np.sqrt(self.beta_min**2 + 2 * (self.beta_max - self.beta_min) * integral)
        return 2 * integral / (beta + self.beta_min)


class VP(_LinearBeta):
    """The variance-preserving process: α = exp(-½∫β dt) with linear β, and σ² = 1 - α².

    Args:
        beta_min: β at t = 0.
        beta_max: β at t = 1.
        t_min: The lowest time of a run.

    Raises:
        ValueError: Unless 0 <= beta_min <= beta_max, 0 < beta_max and 0 < t_min < 1.
    """

    def scales(self, time: Numbers) -> tuple[Numbers, Numbers]:
        integral = self._integrate_beta(time)
        return np.exp(-integral / 2), np.sqrt(-np.expm1(-integral))

    def rates(self, time: Numbers) -> tuple[Numbers, Numbers]:
        return _compute_vp_rates(self.beta(time), *self.scales(time))

    def time_at(self, noise_ratio: Numbers) -> Numbers:
        return self._invert_integral(np.log1p(np.square(noise_ratio)))


class SubVP(_LinearBeta):
    """The sub-variance-preserving process: α is that of `VP`, and σ = 1 - α².

    Args:
        beta_min: β at t = 0.
        beta_max: β at t = 1.
        t_min: The lowest time of a run.

    Raises:
        ValueError: Unless 0 <= beta_min <= beta_max, 0 < beta_max and 0 < t_min < 1.
    """

    def scales(self, time: Numbers) -> tuple[Numbers, Numbers]:
        integral = self._integrate_beta(time)
        return np.exp(-integral / 2), -np.expm1(-integral)

    def rates(self, time: Numbers) -> tuple[Numbers, Numbers]:
        alpha, beta = self.scales(time)[0], self.beta(time)
        return -beta * alpha / 2, beta * alpha**2

    def time_at(self, noise_ratio: Numbers) -> Numbers:
        return self._invert_integral(2 * np.arcsinh(noise_ratio / 2))


class DiscreteVP(TabulatedProcess):
    """The variance-preserving process on a table of betas. The time is the training index.

    Between indices, log λ is linear. If the last beta is 1 (zero terminal SNR), λ ends at infinity,
    and 1/λ is linear in the last interval.

    Args:
        betas: At least two values in (0, 1). The last may be 1.

    Raises:
        ValueError: If `betas` is not one-dimensional, or a value is out of range.
    """

    clean_time = -1.0

    def __init__(self, betas: Sequence[float] | np.ndarray | Tensor) -> None:
        table = to_array("betas", betas).copy()
        if table.ndim != 1 or len(table) < 2:
            raise ValueError(f"betas must list at least two values, got shape {table.shape}.")
        is_invalid = ~((table > 0) & (table < 1))
        is_invalid[-1] &= table[-1] != 1
        if is_invalid.any():
            raise ValueError(
                "betas must be in (0, 1), except that the last may be 1, "
                f"got {table[is_invalid][0]} at index {is_invalid.argmax()}."
            )
        table.flags.writeable = False
        self.betas = table
        integral = -np.cumsum(np.log1p(-table[table < 1]))
        self._log_ratios = (integral + np.log(-np.expm1(-integral))) / 2
        self._indices = np.arange(len(integral), dtype=np.float64)
        self._beta_indices = np.arange(len(table), dtype=np.float64)
        self._digest = hashlib.sha256(table.tobytes()).digest()

    def __repr__(self) -> str:
        return f"DiscreteVP({len(self.betas)} betas from {self.betas[0]:g} to {self.betas[-1]:g})"

    def describe(self) -> Description:
        """Returns the length and nine betas, rounded because libraries differ in the last bits."""
        indices = np.linspace(0, len(self.betas) - 1, 9).round().astype(int)
        betas = [float(f"{beta:.7g}") for beta in self.betas[indices]]
        return {"name": "DiscreteVP", "length": len(self.betas), "betas": betas}

    @property
    def time_range(self) -> tuple[float, float]:
        return 0.0, len(self.betas) - 1.0

    @property
    def grid_range(self) -> tuple[float, float]:
        return math.exp(self._log_ratios[0]), math.exp(self._log_ratios[-1])

    def scales(self, time: Numbers) -> tuple[Numbers, Numbers]:
        signal = np.exp(-np.interp(time, self._indices, self._log_ratios))
        signal = signal * np.clip(len(self._indices) - time, 0, 1)
        norm = np.hypot(signal, 1)
        return signal / norm, 1 / norm

    def rates(self, time: Numbers) -> tuple[Numbers, Numbers]:
        beta = np.interp(np.ceil(time), self._beta_indices, self.betas)
        return _compute_vp_rates(beta, *self.scales(time))

    def time_at(self, noise_ratio: Numbers) -> Numbers:
        time = np.interp(np.log(noise_ratio), self._log_ratios, self._indices)
        if self.betas[-1] == 1:
            time = time + np.maximum(0, 1 - self.grid_range[1] / noise_ratio)
        return time


@dataclass(frozen=True)
class Flow(Process):
    """Rectified flow: x_t = (1 - t)·x_0 + t·ε.

    Args:
        t_min: The lowest time of a run.

    Raises:
        ValueError: Unless 0 < t_min < 0.5.
    """

    t_min: float = 1e-5

    def __post_init__(self) -> None:
        convert_fields(self, "t_min")
        if not 0 < self.t_min < 0.5:
            raise ValueError(f"t_min must be in (0, 0.5), got {self.t_min}.")

    @property
    def time_range(self) -> tuple[float, float]:
        return self.t_min, 1.0

    def scales(self, time: Numbers) -> tuple[Numbers, Numbers]:
        return 1.0 - time, time

    def rates(self, time: Numbers) -> tuple[Numbers, Numbers]:
        return 0.0 * time - 1, 0.0 * time + 1

    def time_at(self, noise_ratio: Numbers) -> Numbers:
        return 1 / (1 + 1 / noise_ratio)


def _compute_vp_rates(beta: Numbers, alpha: Numbers, sigma: Numbers) -> tuple[Numbers, Numbers]:
    return -beta * alpha / 2, beta * alpha**2 / (2 * sigma)
