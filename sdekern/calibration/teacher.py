"""The trajectories to imitate: solutions of the ODE, or runs of a pipeline's own loop."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..plan import Plan
from ..processes import Level
from .frequencies import find_frequencies
from .runner import CallRecorder, Runner, select_rows
from .workload import Workload

# The next three are values of λ, as multiples of `Teacher.unit`.
# A schedule with zero terminal SNR goes on into the thousands, where nothing happens.
MAX_GRID_NOISE_RATIO = 80.0
# Interpolation is in log λ below this, and stays finite at α = 0.
KNEE_NOISE_RATIO = 200.0
# Replaces the λ of a level whose α is 0 or nearly so.
MAX_NOISE_RATIO = 1e3
STENCIL_SIZE = 6
MIN_KARRAS_STEPS = 100
# In log λ above `Teacher.middle`. Down to there, a state is little more than noise and the mean.
MEAN_OFFSET = 1.8
MAX_GRAM_TRAJECTORIES = 256
GRAM_CHUNK_ELEMENTS = 1 << 15
MAX_SKETCH_BAND_WIDTH = 24
MIN_SKETCH_TRAJECTORIES = 64
MIN_SKETCH_ELEMENTS = 4096


class Teacher(ABC):
    """Stores every call of the fitted trajectories. Tensors contain coefficients, band after band.

    A position identifies a point along the trajectories. Each subclass defines it.

    Attributes:
        unit: The scale of data that the process is made for.
        noise: The initial noise of each trajectory, the held-out ones included.
        final: The final sample of each trajectory.
        error: The RMS error of the final samples, measured on held-out trajectories.
        peak_to_peak: The range of the final samples.
        band_sizes: The number of coefficients in each band.
        band_widths: The number of those that are stored, which is lower only in a sketch.
        power: The mean variance of a coefficient in each band.
        middle: The log λ at which predictions of x0 are halfway to the final sample.
        mean: The mean difference between a state and its noise, before the sample takes shape.
    """

    def __init__(self, runner: Runner, workload: Workload, levels: Sequence[Level]) -> None:
        self._runner = runner
        self._levels = levels
        self.unit = _get_unit(runner)
        self.error = 0.0
        fitted_ids = workload.fitted_ids
        noise = runner.get_noise(range(workload.held_out_ids.stop))
        tensor_count = 2 + runner.returns_raw_eps
        self._stored = noise.new_empty(tensor_count, len(levels), len(fitted_ids), noise[0].numel())

        def record_call(trajectory_ids: range, index: int, tensors: Sequence[Tensor]) -> None:
            for stored, x in zip(self._stored[:, index], tensors, strict=True):
                select_rows(stored, trajectory_ids).copy_(x.reshape(len(x), -1))

        final = self._solve(workload, record_call)
        self.peak_to_peak = float(final.max() - final.min())
        frequencies = find_frequencies(final[: len(fitted_ids)], noise[: len(fitted_ids)])
        self.basis, self._order, self.band_sizes, self.power = frequencies
        self.band_widths = self.band_sizes
        self._inverse_order = self._order.argsort()
        self.noise = self.to_coefficients(noise)
        self.final = self.to_coefficients(final)
        for x in self._stored.flatten(0, 1):
            x.copy_(self.to_coefficients(x))
        self._log_ratios = np.log(
            [min(level.noise_ratio, MAX_NOISE_RATIO * self.unit) for level in levels]
        )
        self.middle = self._find_middle(select_rows(self.final, fitted_ids))
        self.mean = self._estimate_mean(fitted_ids)
        self.basis = replace(self.basis, mean=self.mean[self._inverse_order].float())

    @abstractmethod
    def get_level(self, position: float) -> Level:
        """The noise level of a call at `position`."""

    @abstractmethod
    def _solve(self, workload: Workload, recorder: CallRecorder) -> Tensor:
        """The final samples of all trajectories. `recorder` gets the calls of the fitted ones."""

    @abstractmethod
    def _get_weights(self, position: float) -> tuple[slice, np.ndarray]:
        """Some stored calls, and a row of weights on them for the state, x0 and ε."""

    @abstractmethod
    def _find_position(self, log_ratio: float) -> float:
        """The position nearest to this log λ."""

    def to_coefficients(self, samples: Tensor) -> Tensor:
        return self.basis.coefficients(samples)[:, self._order]

    def to_samples(self, coefficients: Tensor) -> Tensor:
        return self.basis.samples(coefficients[:, self._inverse_order])

    def get_noise_ratio(self, level: Level) -> float:
        """λ, made finite at α = 0."""
        return min(level.noise_ratio, 1e6 * self.unit)

    def get_state(self, position: float, trajectory_ids: range) -> Tensor:
        return self._interpolate(0, position, trajectory_ids)

    def get_x0(self, position: float, trajectory_ids: range) -> Tensor:
        """The prediction, clipped as the plan will clip it."""
        return self._interpolate(1, position, trajectory_ids)

    def compute_distances(self, samples: Tensor, trajectory_ids: range) -> Tensor:
        """The RMS distance of each sample to the end of its trajectory."""
        errors = self.to_coefficients(samples) - select_rows(self.final, trajectory_ids)
        return errors.double().square().mean(1).sqrt()

    @cached_property
    def sketch(self) -> "Teacher":
        """A few trajectories and coefficients of any size, scaled to represent their bands."""
        sketch = copy.copy(self)
        sketch.band_widths = [min(size, MAX_SKETCH_BAND_WIDTH) for size in self.band_sizes]
        columns: list[int] = []
        scales: list[float] = []
        ends = accumulate(self.band_sizes)
        for end, size, width in zip(ends, self.band_sizes, sketch.band_widths, strict=True):
            columns += [end - size + index * size // width for index in range(width)]
            scales += [math.sqrt(size / width)] * width
        # Few trajectories are repeated, so that a surrogate's noise averages out.
        count = max(MIN_SKETCH_TRAJECTORIES, MIN_SKETCH_ELEMENTS // len(columns))
        rows = [index % self._stored.shape[2] for index in range(count)]
        scale = self.noise.new_tensor(scales)
        sketch.noise, sketch.final, sketch._stored = (
            x[..., columns][..., rows, :] * scale for x in (self.noise, self.final, self._stored)
        )
        sketch.mean = self.mean[columns] * scale
        return sketch

    def compute_gram(self, positions: Sequence[float]) -> np.ndarray:
        """The matrix that `Simulation` takes, for candidate calls at `positions`."""
        stored = self._stored[:, :, :MAX_GRAM_TRAJECTORIES]
        final = self.final[: stored.shape[2]].flatten()
        weights = torch.zeros(len(stored), len(positions), stored.shape[1], device="cpu").double()
        for index, position in enumerate(positions):
            calls, rows = self._get_weights(position)
            weights[:, index, calls] = torch.from_numpy(rows[: len(stored)])
        chunk_size = max(GRAM_CHUNK_ELEMENTS * len(positions) // stored.shape[1], 1)
        size = len(stored) * len(positions) + 1
        gram = weights.new_zeros(size, size)
        for chunk, final_chunk in zip(
            stored.flatten(2).split(chunk_size, 2), final.split(chunk_size), strict=True
        ):
            states, *outputs = weights @ chunk.double()
            vectors = torch.cat([states, final_chunk[None], *outputs])
            gram += vectors @ vectors.T
        return gram.numpy() / len(final)

    def _interpolate(self, tensor_index: int, position: float, trajectory_ids: range) -> Tensor:
        calls, rows = self._get_weights(position)
        values = self._stored[tensor_index, calls, trajectory_ids.start : trajectory_ids.stop]
        return torch.tensordot(values.new_tensor(rows[tensor_index]), values, 1)

    def _find_middle(self, final: Tensor) -> float:
        distances = np.array([float((x0 - final).square().mean()) for x0 in self._stored[1]])
        # The last such call, since at high noise a network's error can dominate its x0.
        far = np.flatnonzero(distances >= float((final - final.mean(0)).square().mean()) / 4)
        return self._log_ratios[far[-1] if len(far) else 0]

    def _estimate_mean(self, trajectory_ids: range) -> Tensor:
        position = self._find_position(min(self.middle + MEAN_OFFSET, self._log_ratios[0] - 1))
        process, start = self._runner.process, self._runner.start
        noise_scale = self.get_level(position).sigma / start.sigma * process.prior_std(start)
        noise = select_rows(self.noise, trajectory_ids)
        return (self.get_state(position, trajectory_ids) - noise_scale * noise).mean(0)


class LoopTeacher(Teacher):
    """A pipeline's own run. A position is the index of one of its steps."""

    def __init__(self, runner: Runner, workload: Workload) -> None:
        super().__init__(runner, workload, runner.loop_levels)

    def get_level(self, position: float) -> Level:
        return self._levels[int(position)]

    def _solve(self, workload: Workload, recorder: CallRecorder) -> Tensor:
        step_count = len(self._levels)
        fitted = self._runner.run_baseline(step_count, workload.fitted_ids, recorder)[1]
        return torch.cat([fitted, self._runner.run_baseline(step_count, workload.held_out_ids)[1]])

    def _get_weights(self, position: float) -> tuple[slice, np.ndarray]:
        return slice(int(position), int(position) + 1), np.ones((3, 1))

    def _find_position(self, log_ratio: float) -> float:
        return int(np.abs(self._log_ratios - log_ratio).argmin())


class OdeTeacher(Teacher):
    """An accurate solution of the ODE. A position is any log λ within `position_range`."""

    def __init__(self, runner: Runner, workload: Workload) -> None:
        self._plan = _build_ode_plan(runner, workload.teacher_steps)
        levels = self._plan.levels
        self.unit = _get_unit(runner)
        self._knots = np.array(list(map(self._get_knot, levels)))
        self._scales = np.array(list(map(self._get_scale, levels)))
        super().__init__(runner, workload, levels)

    @property
    def position_range(self) -> tuple[float, float]:
        return self._log_ratios[-1], self._log_ratios[0]

    def get_level(self, position: float) -> Level:
        lowest, highest = self.position_range
        if position >= highest - 1e-5:
            return self._levels[0]
        return self._runner.get_level(self._runner.process.time_at(math.exp(max(position, lowest))))

    def _solve(self, workload: Workload, recorder: CallRecorder) -> Tensor:
        runner, repeated_ids = self._runner, workload.repeated_ids
        fitted = runner.run_plan(self._plan, workload.fitted_ids, recorder)
        finer_plan = _build_ode_plan(runner, workload.held_out_steps)
        final = torch.cat([fitted, runner.run_plan(finer_plan, workload.held_out_ids)])
        errors = runner.run_plan(self._plan, repeated_ids) - select_rows(final, repeated_ids)
        self.error = float(errors.double().reshape(len(errors), -1).square().mean(1).sqrt().mean())
        return final

    def _get_weights(self, position: float) -> tuple[slice, np.ndarray]:
        """A polynomial through the nearest stored calls."""
        level = self.get_level(position)
        offsets = self._knots - self._get_knot(level)
        first = max(min((offsets > 0).sum() - STENCIL_SIZE // 2, len(offsets) - STENCIL_SIZE), 0)
        calls = slice(first, first + STENCIL_SIZE)
        weights = np.linalg.inv(np.vander(offsets[calls], increasing=True))[0]
        return calls, np.stack([weights * self._get_scale(level) / self._scales[calls], weights])

    def _find_position(self, log_ratio: float) -> float:
        return log_ratio

    def _get_knot(self, level: Level) -> float:
        """The variable in which trajectories are interpolated."""
        return math.log(level.sigma / (level.alpha * self.unit + level.sigma / KNEE_NOISE_RATIO))

    def _get_scale(self, level: Level) -> float:
        """The state divided by this has a nearly constant norm, which polynomials follow well."""
        return math.hypot(level.alpha * self.unit, level.sigma)


def _get_unit(runner: Runner) -> float:
    """It is about 1 for the usual processes, and is rescaled with the process."""
    sigma = runner.process.highest.sigma
    return sigma / MAX_GRID_NOISE_RATIO if runner.process.exploding else sigma


def _build_ode_plan(runner: Runner, steps: int) -> Plan:
    process = runner.process
    # On integer timesteps the grid is uneven, which makes iPNDM's fixed weights inaccurate.
    solver = "unipc" if runner.baseline_name or runner.integer_timesteps else "ipndm"
    max_noise_ratio = MAX_GRID_NOISE_RATIO * _get_unit(runner)
    if not process.exploding and process.grid_range[1] > max_noise_ratio:
        # Nothing happens above it, unless x0 is computed from ε, whose errors grow with λ.
        if runner.prediction not in ("eps", "score"):
            return runner.build_grid_plan(solver, "karras", steps, max_noise_ratio)
        # Karras's grid would spend a quarter of the calls there.
        if steps < MIN_KARRAS_STEPS:
            return runner.build_grid_plan("unipc", "quadratic", steps)
    return runner.build_grid_plan(solver, "karras", steps)
