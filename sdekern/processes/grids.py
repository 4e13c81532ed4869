"""Grids: the network times of a run, noisiest first. A final step leads to clean data."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from ..kernels import validate_integer
from .base import MIN_NOISE_RATIO, Level, Process
from .forward import DiscreteVP
from .validation import to_array, validate_range

__all__ = ["NAMED", "karras", "linspace", "log_snr", "logistic", "quadratic", "shifted", "uniform"]

MAX_STEPS = 100_000

Grid = str | Sequence[float] | np.ndarray | Tensor

# Of `truncated_log_snr`: its highest λ over the prior's standard deviation, and the length of its
# range in log λ. A longer range makes the steps too long at every scale of data.
_TRUNCATED_MAX_RATIO = 1000.0
_TRUNCATED_MIN_LENGTH = 8.0
_TRUNCATED_LENGTH_PER_STEP = 0.35


def uniform(process: Process, steps: int) -> np.ndarray:
    """Returns equal steps in time, including the final step to clean data.

    Args:
        process: The forward process. On a `DiscreteVP` the times are integers.
        steps: The number of times.

    Returns:
        The times, noisiest first.
    """
    low, high = process.time_range
    times = np.linspace(high, process.clean_time, check_steps(steps) + 1)[:-1]
    return _round_to_indices(process, times) if times[-1] >= low else np.linspace(high, low, steps)


def quadratic(process: Process, steps: int) -> np.ndarray:
    """Returns equal steps in the square root of time, including the final step.

    Args:
        process: The forward process.
        steps: The number of times.

    Returns:
        The times, noisiest first.
    """
    low, high = process.time_range
    return low + (high - low) * np.linspace(1, 0, check_steps(steps) + 1)[:-1] ** 2


def linspace(process: Process, steps: int) -> np.ndarray:
    """Returns equal steps in time from the highest noise level to the lowest.

    Args:
        process: The forward process. On a `DiscreteVP` the times are integers.
        steps: The number of times.

    Returns:
        The times, noisiest first.
    """
    return _round_to_indices(process, np.linspace(*process.time_range[::-1], check_steps(steps)))


def karras(process: Process, steps: int, rho: float = 7.0) -> np.ndarray:
    """Returns equal steps in λ^(1/rho) (Karras et al. 2022).

    Args:
        process: The forward process.
        steps: The number of times.
        rho: A larger value puts more steps at low noise.

    Returns:
        The times, noisiest first.

    Raises:
        ValueError: If `rho` is not positive.
    """
    validate_range("rho", rho, positive=True)
    low, high = process.grid_range
    roots = np.linspace(high ** (1 / rho), low ** (1 / rho), check_steps(steps))
    return _convert_to_times(process, roots**rho)


def log_snr(process: Process, steps: int) -> np.ndarray:
    """Returns equal steps in log λ.

    Args:
        process: The forward process.
        steps: The number of times.

    Returns:
        The times, noisiest first.
    """
    return _convert_to_times(process, np.geomspace(*process.grid_range[::-1], check_steps(steps)))


def shifted(process: Process, steps: int, shift: float = 3.0) -> np.ndarray:
    """Returns the uniform grid of a flow with each λ multiplied by `shift`, as in SD3 and Flux.

    Args:
        process: The forward process.
        steps: The number of times.
        shift: A larger value puts more steps at high noise.

    Returns:
        The times, noisiest first.

    Raises:
        ValueError: If `shift` is not positive.
    """
    validate_range("shift", shift, positive=True)
    inverse_ratios = np.arange(check_steps(steps)) / (shift * np.arange(steps, 0, -1))
    with np.errstate(divide="ignore"):
        return _convert_to_times(process, 1 / (inverse_ratios + 1 / process.highest.noise_ratio))


def logistic(process: Process, steps: int) -> np.ndarray:
    """Returns steps in log λ that are shortest near half the prior's scale, and longer elsewhere.

    On a flow, λ = u^1.75 / (2·(1 - u)^1.5) for equal steps in u from 1 to 0.

    Args:
        process: The forward process.
        steps: The number of times.

    Returns:
        The times, noisiest first.
    """
    low, high = process.lowest.noise_ratio, process.highest.noise_ratio
    scale = high / 80 if process.exploding else process.prior_std(process.highest)
    u = np.linspace(1, 0, check_steps(steps) + 1)[:-1]
    inverse_ratios = 2 * (1 - u) ** 1.5 / (scale * u**1.75)
    with np.errstate(divide="ignore"):
        return _convert_to_times(process, low + 1 / (inverse_ratios + 1 / (high - low)))


NAMED: dict[str, Callable[[Process, int], np.ndarray]] = {
    "uniform": uniform,
    "quadratic": quadratic,
    "linspace": linspace,
    "karras": karras,
    "log_snr": log_snr,
    "exponential": log_snr,
    "shifted": shifted,
    "logistic": logistic,
}


def get_scaled_range(process: Process) -> tuple[float, float]:
    """Returns `grid_range`, in units of the prior's scale where it replaces an infinite λ."""
    low, high = process.grid_range
    if process.highest.alpha:
        return low, high
    scale = process.prior_std(process.highest)
    return max(process.lowest.noise_ratio, min(low, MIN_NOISE_RATIO) * scale), high * scale


def scaled_log_snr(process: Process, steps: int) -> list[float]:
    """Returns `log_snr` over `get_scaled_range`."""
    return _convert_to_times(
        process, np.geomspace(*get_scaled_range(process)[::-1], steps)
    ).tolist()


def truncated_log_snr(process: Process, steps: int) -> list[float]:
    """Returns `log_snr` without the noise levels far above and far below the prior's scale.

    It may start below the highest time: the state no longer depends on the data there, and one long
    step from that time would amplify the network's error by the ratio of the two values of λ.
    """
    low, high = process.grid_range
    high = min(high, _TRUNCATED_MAX_RATIO * process.prior_std(process.highest))
    length = _TRUNCATED_MIN_LENGTH + _TRUNCATED_LENGTH_PER_STEP * steps
    ratios = np.geomspace(high, max(low, high * math.exp(-length)), steps)
    return np.clip(process.time_at(ratios), *process.time_range).tolist()


def check_steps(steps: int) -> int:
    if isinstance(steps, int) and not 1 <= steps <= MAX_STEPS:
        raise ValueError(f"steps must lie between 1 and {MAX_STEPS}, got {steps}.")
    return steps if type(steps) is int else check_steps(validate_integer("steps", steps, 1 << 62))


def convert_to_times(grid: Grid) -> tuple[float, ...]:
    times = to_array("grid", grid)
    if times.ndim != 1 or not 1 <= len(times) <= MAX_STEPS:
        raise ValueError(
            f"grid must be a name or a list of 1 to {MAX_STEPS} times, got shape {times.shape}."
        )
    return tuple(times.tolist())


def levels_of(process: Process, grid: Grid, steps: int, whole: bool = False) -> list[Level]:
    """Returns the noise levels of a run, ending with clean data. Repeated times are dropped.

    `steps` is the length of a named grid. With `whole`, a named grid on a `DiscreteVP` is rounded
    to distinct indices.
    """
    if isinstance(grid, str):
        if grid not in NAMED:
            raise ValueError(f"Unknown grid {grid!r}; choose from {', '.join(NAMED)}.")
        grid = NAMED[grid](process, check_steps(steps))
        if whole and isinstance(process, DiscreteVP):
            grid = round_to_distinct_indices(grid, len(process.betas))
    times = process.check_times(convert_to_times(grid), "grid")
    for index in np.flatnonzero(np.diff(times) > 0):
        raise ValueError(
            f"A grid's noise levels must be decreasing, but its time rises from {times[index]:g} "
            f"to {times[index + 1]:g}. To go from data to noise, call sk.invert with a "
            "deterministic solver."
        )
    times = times[np.diff(times, prepend=np.inf) < 0]
    rows = np.stack([times, *process.scales(times)], axis=1).tolist()
    levels = [Level(*row) for row in rows if row[2] > 0]
    if not levels:
        raise ValueError(f"grid needs at least one time with noise, got only t = {times[0]:g}.")
    return [*levels, process.clean]


def round_to_distinct_indices(times: np.ndarray, count: int) -> np.ndarray:
    """Rounds decreasing `times` to the nearest distinct integers below `count`."""
    if len(times) >= count:
        return np.arange(count - 1.0, -1, -1)
    ranks = np.arange(len(times))
    offsets = np.maximum.accumulate(np.floor(times[::-1] + 0.5) - ranks)
    return (np.minimum(offsets, count - len(times)) + ranks)[::-1]


def _round_to_indices(process: Process, times: np.ndarray) -> np.ndarray:
    has_enough_indices = isinstance(process, DiscreteVP) and len(times) <= len(process.betas)
    return np.floor(times + 0.5) if has_enough_indices else times


def _convert_to_times(process: Process, noise_ratios: np.ndarray) -> np.ndarray:
    times = np.clip(process.time_at(noise_ratios), *process.time_range)
    times[0] = process.time_range[1]
    return times
