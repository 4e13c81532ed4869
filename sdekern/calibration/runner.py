"""The interface through which calibration evaluates an `sk.Model` or a whole pipeline."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..model import DynamicThreshold
from ..model.fingerprint import TOLERANCE, get_weight_fingerprint
from ..plan import Plan, PlanBuilder
from ..processes import Level, Process, grids
from ..solvers import NAMED
from .example_order import ExampleOrder

# Gets the trajectory ids, the index of the call, and the tensors (x, x0) or (x, x0, unclipped ε).
CallRecorder = Callable[[range, int, Sequence[Tensor]], object]
# Keyword arguments of `Calibration`.
CalibrationFields = dict[str, Any]

FINE_GRID_SIZE = 1000


class Runner(ABC):
    """Runs numbered trajectories, each with its own noise and conditioning.

    Tensors are passed and returned on the CPU, since not every device has float64.

    Attributes:
        start: The noise level of the state that a trajectory starts from.
        integer_timesteps: The network is called only at training indices.
        is_conditioned: The network gets the `examples`.
        baseline_name: The name of the user's sampler, if there is one.
        loop_levels: The noise level of each step of that sampler's loop, if it is the teacher.
        required_steps: The steps of that loop at which a plan must call the network.
        sets_every_element: Nothing but the plan writes to the state.
        sets_first_input: The first network input need not be the noise itself.
        returns_difference: `denoise` returns the difference of the two branches of guidance.
        guidance_scale_count: The number of guidance scales that the trajectories take in turn.
        add_passes: Is called with the batch size of each network call.
    """

    process: Process
    prediction: str
    clip: float | None
    threshold: DynamicThreshold | None
    start: Level
    integer_timesteps: bool
    batch_size: int
    examples: ExampleOrder
    is_conditioned: bool
    baseline_name = ""
    loop_levels: Sequence[Level] = ()
    required_steps: Sequence[int] = ()
    sets_every_element = True
    sets_first_input = False
    returns_difference = False
    guidance_scale_count = 1
    add_passes: Callable[[int], object] = staticmethod(lambda passes: None)

    @abstractmethod
    def get_noise(self, trajectory_ids: range) -> Tensor:
        """The initial states, divided by `process.prior_std(start)`."""

    @abstractmethod
    def run_plan(
        self, plan: Plan, trajectory_ids: range, recorder: CallRecorder | None = None
    ) -> Tensor:
        """The final samples. `recorder` sees each call of each batch, with x0 clipped."""

    @abstractmethod
    def denoise(
        self, x: Tensor, levels: Sequence[Level], nfe: int, trajectory_ids: range
    ) -> list[Tensor]:
        """The guided and clipped x0 for `x`, at the last of `levels`.

        `levels` are the first steps of the teacher's loop, or the first calls of a plan of `nfe`.
        With `returns_difference` that difference follows, and with `returns_raw_eps` that ε.
        """

    @abstractmethod
    def describe_setting(self, has_tensors: bool) -> CalibrationFields:
        """The fields of `Calibration` that say what was fitted."""

    def run_baseline(
        self, nfe: int, trajectory_ids: range, recorder: CallRecorder | None = None
    ) -> tuple[int, Tensor]:
        """Runs `baseline_name` with about `nfe` calls. Returns their number, and the samples."""
        raise NotImplementedError

    def add_skips(self, plan: Plan, steps: Sequence[int]) -> Plan:
        """Places the plan's calls at these steps of the teacher's loop."""
        raise NotImplementedError

    @property
    def returns_raw_eps(self) -> bool:
        """DDIM steps along the unclipped ε, so a plan needs it to reproduce such a step."""
        return bool(self.loop_levels and (self.clip or self.threshold))

    def map_batches(
        self, function: Callable[..., Sequence[Tensor]], trajectory_ids: range, *tensors: Tensor
    ) -> list[Tensor]:
        """Concatenates `function(ids, *rows of tensors)` over batches of one guidance scale."""
        size, stride = self.batch_size, self.guidance_scale_count
        groups = (range(first, len(trajectory_ids), stride) for first in range(stride))
        batches = [group[n : n + size] for group in groups for n in range(0, len(group), size)]
        results = [
            function(
                trajectory_ids[batch.start : batch.stop : stride],
                *(select_rows(x, batch) for x in tensors),
            )
            for batch in batches
        ]
        order = np.argsort([index for batch in batches for index in batch]).tolist()
        return [torch.cat(column)[order] for column in zip(*results, strict=True)]

    def create_builder(self) -> PlanBuilder:
        return PlanBuilder(self.process, self.prediction, self.clip, self.threshold)

    def get_level(self, time: float) -> Level:
        """The nearest noise level at which the network can be called."""
        time = np.clip(time, *self.process.time_range)
        return self.process.level(round(time) if self.integer_timesteps else time)

    def build_denoising_plan(self, level: Level) -> Plan:
        builder = self.create_builder()
        return builder.finish(builder.predict(builder.noise_input, level).x0)

    def build_solver_plan(self, solver: str, levels: Sequence[Level]) -> Plan:
        return NAMED[solver].plan(
            self.process, self.prediction, levels, clip=self.clip, threshold=self.threshold
        )

    def build_grid_plan(
        self, solver: str, grid: str, nfe: int, max_noise_ratio: float = math.inf
    ) -> Plan:
        """A solver's plan from `start`. It has fewer calls if there are fewer training indices.

        The grid is spaced as if the λ of `start` were at most `max_noise_ratio`.
        """
        times = grids.NAMED[grid](self.process, nfe)
        is_capped = max_noise_ratio < self.start.noise_ratio
        top = self.process.level_at(max_noise_ratio) if is_capped else self.start
        if top != self.process.highest:
            fine = grids.NAMED[grid](self.process, FINE_GRID_SIZE)
            below = np.array([top.time, *fine[fine < top.time]])
            ends_low = times[-1] <= fine[-1] * (1 + 1e-9)
            indices = np.linspace(0, len(below) - 1, nfe, endpoint=ends_low)
            times = np.interp(indices, np.arange(len(below)), below)
            times[0] = self.start.time
        if self.integer_timesteps:
            times = grids.round_to_distinct_indices(times, round(self.start.time) + 1)
        return self.build_solver_plan(solver, grids.levels_of(self.process, times, nfe))


def describe_weights(networks: Mapping[str, nn.Module], *, named: bool) -> CalibrationFields:
    """The fields of `Calibration` that identify these networks.

    A pipeline's are `named`, and identified without their LoRAs, since its plans cover others too.
    """
    results = {
        name: get_weight_fingerprint(module, with_loras=not named)
        for name, module in networks.items()
    }
    readable = {name: result for name, result in results.items() if result}
    return {
        "weights": tuple(result.values for result in readable.values()),
        "networks": tuple(readable) if named else (),
        "weight_tolerance": max((one.tolerance for one in readable.values()), default=TOLERANCE),
    }


def select_rows(x: Tensor, indices: range) -> Tensor:
    return x[indices.start : indices.stop : indices.step]
