"""`sk.check`: each way of wrapping a network is a denoiser, and the right one errs least."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util import flatten_samples
from ..kernels import check_tensor, get_arithmetic_dtype
from ..processes import VE, DiscreteVP, Process
from ..processes.grids import get_scaled_range
from ..processes.predictions import PREDICTIONS, get_conversion
from .conditions import Condition
from .layout import Batch
from .model import Model, check_model
from .network import BoundNetwork

TimeTransform = Callable[[np.ndarray], np.ndarray]

# The trial levels, as σ/α over the data's standard deviation.
_NOISE_RATIOS = 0.2 * 2.2 ** np.arange(8)
_MIDDLE_LEVELS = slice(4)
_UPPER_LEVELS = slice(3, 6)
# The top levels amplify any error in ε, so they only compare data ranges.
_TOP_LEVELS = slice(5, 8)
_MIN_ELEMENTS = 8192  # in a call, to average the noise out
_MAX_CALLS = 9
# The error ratio that one fix must achieve to be significant. Each further fix needs its square.
_MIN_GAIN = 1.04
# Errors relative to a Gaussian fit's: of a briefly trained network, and of any trained one.
_ACCEPTABLE_ERROR = 1.15
_MAX_ERROR = 1.5
_SCHEDULE_STEP = 1.5  # the factor on σ/α in each step of the search for another schedule
# The relative gain that it must achieve, for an exact network and for an imperfect one.
_MIN_SCHEDULE_GAIN = 0.01
_MAX_SCHEDULE_GAIN = 0.12
_MAX_EXACT_EXCESS = 0.015
# The limits of σ/α at the ends of the process, over the scale of the data.
_MIN_HIGHEST_RATIO = 5.0
_MAX_LOWEST_RATIO = 0.5


class Report(NamedTuple):
    """The result of `sk.check`.

    Attributes:
        ok: Whether no misconfiguration was found.
        error: The denoising error over that of a Gaussian with the data's mean and variance.
        finding: A description of the likely misconfiguration.
    """

    ok: bool
    error: float
    finding: str

    def __str__(self) -> str:
        return f"{self.finding} The denoising error is {self.error:.3g} times a Gaussian fit's."


class _Errors(NamedTuple):
    """Denoising errors at each level, over a Gaussian fit's."""

    by_level: np.ndarray
    limit: float  # a trained network's `middle` is below this

    @property
    def middle(self) -> float:
        return _compute_geometric_mean(self.by_level[_MIDDLE_LEVELS])

    @property
    def top(self) -> float:
        return _compute_geometric_mean(self.by_level[_TOP_LEVELS])


# The errors of one network call, for each prediction type and sign of the output.
_Measurement = dict[tuple[str, int], _Errors]


class _Trial:
    """`repeats` copies of a batch, noised to the trial levels."""

    def __init__(self, network: BoundNetwork, data: Tensor, repeats: int, seed: int) -> None:
        self._network = network
        process = network.model.process
        self._x0 = network.project(torch.cat([data] * repeats))
        values = _to_numpy(self._x0[: len(data)])
        self._mean = values.mean(0 if len(data) >= 32 else None)
        self.std = float((values - self._mean).std())
        self.rms = float(np.sqrt(np.square(values).mean()))
        self._level_indices = np.arange(len(self._x0)) * len(_NOISE_RATIOS) // len(self._x0)
        self.times = _find_times(process, self.std * _NOISE_RATIOS)
        noisy = process.add_noise(self._x0, self.times[self._level_indices], seed=seed)
        self._noisy = network.project(noisy)

    def measure(self, network_times: np.ndarray) -> _Measurement:
        """Calls the network once, with `network_times[i]` as its time at level i."""
        model = self._network.model
        dtype = model.get_placement(self._x0.dtype)[1]
        time = self._x0.new_tensor(
            network_times[self._level_indices], dtype=get_arithmetic_dtype(dtype)
        )
        output = _to_numpy(self._network(self._noisy.to(dtype, copy=True), time)[0])
        x0, x = _to_numpy(self._x0), _to_numpy(self._noisy)
        times = self.times[self._level_indices, None]
        alpha, sigma = model.process.scales(times)

        def sum_errors(estimate: np.ndarray) -> np.ndarray:
            return np.bincount(self._level_indices, np.square(estimate - x0).sum(1))

        gain = alpha * self.std**2 / ((alpha * self.std) ** 2 + sigma**2)
        baseline = sum_errors(self._mean + gain * (x - alpha * self._mean))
        measurement = {}
        for prediction, sign in product(PREDICTIONS, (1, -1)):
            on_x, on_output = get_conversion(prediction, model.process, times, alpha, sigma).x0
            errors = sum_errors(on_x * x + on_output * sign * output) / baseline
            zero_output_error = _compute_geometric_mean(
                (sum_errors(on_x * x) / baseline)[_MIDDLE_LEVELS]
            )
            measurement[prediction, sign] = _Errors(
                errors, min(_MAX_ERROR, zero_output_error / 1.02)
            )
        return measurement


def check(model: Model, data: Batch, *, cond: Condition = None, seed: int = 0) -> Report:
    """Checks that a model is wrapped as its network was trained.

    It denoises a batch under this wrapping and under other prediction types, time scales, noise
    schedules and data ranges. It also checks that the process's noise levels span the data's scale.

    Args:
        model: The model to check.
        data: One batch of the training data, as a tensor or a dict of tensors.
        cond: The conditioning of `data`.
        seed: The seed of the noise.

    Returns:
        A report with `ok`, `error` and `finding`.

    Raises:
        TypeError: If `data` is not a floating-point tensor or a dict of them.
        ValueError: If `data` is empty, constant or not finite, or its rows are not independent.

    Example:
        ```python
        report = sk.check(model, data, cond=labels)
        assert report.ok, report
        ```
    """
    check_model(model)
    model, data = model.flatten(data, "data")
    check_tensor("data", data)
    data = data.detach().to(get_arithmetic_dtype(data.dtype))
    if not (data.numel() > 1 and 0 < data.std() < math.inf):
        raise ValueError(
            "data must be a batch of finite samples that are not all equal, "
            f"got shape {tuple(data.shape)} with {data.unique().numel()} distinct values."
        )
    repeats = math.ceil(max(len(_NOISE_RATIOS) / len(data), _MIN_ELEMENTS / data.numel()))
    network = model.bind(len(data), cond)
    network.check_projection(data)
    network.check_independence(data, "sk.check")
    network = network.repeat(repeats)
    with torch.no_grad(), network.enter_evaluation_mode(), np.errstate(all="ignore"):
        trial = _Trial(network, data, repeats, seed)
        measurements = {"": trial.measure(trial.times)}
        for change, transform in _list_time_transforms(model).items():
            with suppress(Exception):  # a network may reject times outside its training range
                measurements[change] = trial.measure(transform(trial.times))
        ranges = _list_data_ranges(data)
        for change, rescaled in ranges.items():
            with suppress(Exception):
                other = _Trial(network, rescaled, repeats, seed)
                measurements[change] = other.measure(other.times)
        errors = measurements[""][model.prediction, 1]
        candidates = list(_list_candidates(model, measurements, set(ranges)))
        if not isinstance(model.process, VE):  # whose time is the noise level
            candidates += _search_schedule(model, trial, errors, _MAX_CALLS - len(measurements))

    is_trained = errors.middle < errors.limit
    # A poor network can improve by chance, so it passes unless a fix makes it acceptable.
    threshold = min(errors.middle, _ACCEPTABLE_ERROR) if is_trained else errors.middle
    cost, fix = min(candidates, default=(math.inf, ""))
    fixes = [fix] if cost < threshold else []
    if not (fixes and any(change in fix for change in ranges)):
        fixes += _check_noise_range(model.process, trial)
    findings = [f"Likely slip: {'; also, '.join(fixes)}."] if fixes else []
    if not (is_trained or cost < threshold):
        fault = (
            "does not denoise this data" if errors.middle < math.inf else "returns NaN or infinity"
        )
        findings.append(f"The network {fault}: it is untrained, or of another process.")
    return Report(not findings, errors.middle, " ".join(findings) or "No slip found.")


def _list_time_transforms(model: Model) -> dict[str, TimeTransform]:
    """Returns the other common conventions for the network's time, by their description."""
    low, high = model.process.time_range
    transforms: dict[str, TimeTransform] = {
        f"runs the other way, as {high:g} - t": lambda t: high - t
    }
    factors = [1.0]
    for factor in () if model.integer_time else (1 / high, 1000 / high, 1e-3):
        if not np.isclose(factor, factors, rtol=0.01).any():
            factors.append(factor)
            transforms[f"has another scale, {factor:.4g} * t"] = partial(np.multiply, factor)
    if isinstance(model.process, VE) or (model.process.exploding and low and high > 10):
        description = f"has another scale, log(t / {low:g}) / log({high:g} / {low:g})"
        transforms[description] = lambda t: np.log(t / low) / np.log(high / low)
    return {f"the network's time {text}": transform for text, transform in transforms.items()}


def _list_data_ranges(data: Tensor) -> dict[str, Tensor]:
    """Returns `data` in the other common ranges, by their description."""
    mean, std = data.mean(), data.std()
    if data.max() > 100:
        ranges = {"data / 127.5 - 1": data / 127.5 - 1, "data / 255": data / 255}
    elif data.min() < -0.25:
        ranges = {"(data + 1) / 2": (data + 1) / 2}
    else:
        ranges = {"2 * data - 1": 2 * data - 1}
    if abs(mean) + abs(std.log()) > 0.4:
        ranges["(data - data.mean()) / data.std()"] = (data - mean) / std
    return {f"it expects data in the range of {text}": x for text, x in ranges.items()}


def _list_candidates(
    model: Model, measurements: dict[str, _Measurement], range_changes: set[str]
) -> Iterator[tuple[float, str]]:
    """Yields each combination of fixes that denoises, with its error times a penalty."""
    original = measurements[""][model.prediction, 1]
    for change, prediction, sign in product(measurements, PREDICTIONS, (1, -1)):
        errors = measurements[change][prediction, sign]
        fixes = [change] if change else []
        if prediction != model.prediction:
            fixes.append(f'its prediction type is "{prediction}"')
        if sign < 0:
            fixes.append("negate its output")
        cost = errors.middle * _MIN_GAIN ** (2 * len(fixes) - 1)
        changes_range_only = change in range_changes and len(fixes) == 1
        if changes_range_only and errors.middle < min(1.02 * original.middle, errors.limit):
            cost *= min(1, errors.top / original.top) ** 0.5
        if fixes and cost < errors.limit:
            yield cost, ", and ".join(fixes)


def _search_schedule(
    model: Model, trial: _Trial, original: _Errors, max_calls: int
) -> list[tuple[float, str]]:
    """Searches, at each level, for the time at which the network denoises that level best.

    Returns one candidate, as `_list_candidates` does, if those times beat the process's own.
    """
    process = model.process
    alpha, sigma = process.scales(trial.times)
    best_errors = original.by_level.copy()
    best_exponents = np.zeros(len(best_errors))
    for call in range(max(2, max_calls)):
        exponents = best_exponents + np.sign(best_exponents) if call > 1 else 1 - 2 * call
        if not np.any(exponents):
            break
        times = _find_times(process, sigma / alpha * _SCHEDULE_STEP**exponents)
        with suppress(Exception):
            errors = trial.measure(times)[model.prediction, 1].by_level
            best_exponents = np.where(errors < best_errors, exponents, best_exponents)
            best_errors = np.fmin(errors, best_errors)
    gains = original.by_level / best_errors
    # An imperfect network gains by chance. Its relative error then also varies at the upper levels.
    upper_errors = best_errors[_UPPER_LEVELS]
    excess = _compute_geometric_mean(upper_errors) / min(1, upper_errors.min()) - 1
    levels = _MIDDLE_LEVELS if excess > _MAX_EXACT_EXCESS else slice(_UPPER_LEVELS.stop)
    min_gain = min(_MIN_SCHEDULE_GAIN + 0.4 * excess, _MAX_SCHEDULE_GAIN)
    error = _compute_geometric_mean(best_errors[_MIDDLE_LEVELS])
    if not (_compute_geometric_mean(gains[levels]) > 1 + min_gain and error < original.limit):
        return []
    # A network that fails at the top level can gain much at one level, so it must gain at two.
    fails_at_top = best_errors[-1] > 2 * _MAX_ERROR
    if fails_at_top and np.sort(gains[_MIDDLE_LEVELS])[-2] < 1 + _MAX_SCHEDULE_GAIN:
        return []
    level = np.argmax(gains[levels])
    ratio = sigma[level] / alpha[level]
    time = _find_times(process, ratio * _SCHEDULE_STEP ** best_exponents[level])
    description = (
        "it was trained with another noise schedule (betas, or α and σ): it denoises "
        f"σ/α = {ratio:.3g} best at about t = {time:.3g}, but this process has that level at "
        f"t = {trial.times[level]:.3g}"
    )
    return [(min(error * _MIN_GAIN, 0.999 * original.middle), description)]


def _check_noise_range(process: Process, trial: _Trial) -> Iterator[str]:
    highest, lowest = process.highest.noise_ratio, process.lowest.noise_ratio
    if highest < _MIN_HIGHEST_RATIO * trial.rms:
        yield (
            f"the highest noise level, σ/α = {highest:.3g}, does not hide data of RMS "
            f"{trial.rms:.3g}, so the prior is wrong. Extend the process to a top σ/α of at least "
            f"{20 * trial.rms:.3g} (sigma_max, beta_max or time_range), or scale the data down"
        )
    if lowest > _MAX_LOWEST_RATIO * trial.std:
        yield (
            f"the lowest noise level, σ/α = {lowest:.3g}, blurs data of standard deviation "
            f"{trial.std:.3g}. Lower sigma_min or t_min, or scale the data up"
        )


def _find_times(process: Process, noise_ratios: np.ndarray) -> np.ndarray:
    times = process.time_at(np.clip(noise_ratios, *get_scaled_range(process)))
    return np.floor(times) if isinstance(process, DiscreteVP) else times


def _compute_geometric_mean(errors: np.ndarray) -> float:
    """NaN counts as infinity."""
    with np.errstate(all="ignore"):
        return float(np.fmin(np.exp(np.log(errors).mean()), math.inf))


def _to_numpy(x: Tensor) -> np.ndarray:
    return flatten_samples(x).cpu().double().numpy()
