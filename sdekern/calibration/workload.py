"""Divides a calibration's passes among its phases. A pass is one network call for one sample."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..kernels.noise import SEED_LIMIT, draw_seed, validate_integer

ODE_PASSES = 3000
LOOP_PASSES = 1000
# A model with fewer elements is assumed to be cheap, and gets more passes.
SMALL_SAMPLE_SIZE = 1024
MAX_DEFAULT_PASSES = 10**6
# The built-in solvers have converged by then.
MAX_NFE = 50
# Elements of the teacher's states and predictions: 64 GiB, and 8 GiB unless `paths` is given.
MAX_STORED_ELEMENTS = 1 << 34
DEFAULT_STORED_ELEMENTS = 1 << 31
# Held-out trajectories solve the ODE with this multiple of the teacher's steps.
HELD_OUT_STEP_FACTOR = 1.5
# A pipeline's scheduler is tried with up to this multiple of a plan's calls.
MAX_BASELINE_FACTOR = 6
MIN_HELD_OUT = 2
DEFAULT_HELD_OUT = 8
MIN_TRAJECTORIES = 4
MAX_TRAJECTORIES = 2048
# The most that the held-out trajectories of a loop get of the passes.
LOOP_VALIDATION_FRACTION = 0.45
# What trajectories get of the passes that validation leaves. Refinement gets the rest.
TRAJECTORY_FRACTION = 0.3
# Trajectories get all passes up to these counts, since refinement would overfit fewer.
LOOP_TRAJECTORIES = 32
MODEL_TRAJECTORIES = 28
# On fewer trajectories of a loop, tensors overfit, and would only cost passes.
MIN_LOOP_TRAJECTORIES_FOR_TENSORS = 16
# Runs of the network that compare a model's grids, or first calls for a pipeline's ODE.
MAX_MODEL_TRIALS = 40
MAX_PIPELINE_TRIALS = 4
# The most that refinement gets of the passes that the trajectories leave.
REFINEMENT_FRACTION = 0.85
MAX_ROUNDS = 8
# An upper bound on the passes that probe the network or the pipeline, apart from one trial run.
PROBE_PASSES = 24
OPTION_RANGES = {
    "passes": (1, 1 << 40),
    "paths": (MIN_TRAJECTORIES, 100_000),
    "teacher_steps": (8, 10_000),
    "rounds": (0, 1000),
    "batch_size": (1, 1 << 31),
}


@dataclass
class Request:
    """The options that both `calibrate` functions document, validated before any other work."""

    nfe: int | Iterable[int]
    seed: int | None = None
    passes: int | None = None
    paths: int | None = None
    teacher_steps: int | None = None
    rounds: int | None = None
    batch_size: int | None = None
    tensors: bool = True
    check: bool = True
    progress: bool = True

    def __post_init__(self) -> None:
        self.returns_list = isinstance(self.nfe, Iterable) and not isinstance(self.nfe, str)
        values = self.nfe if isinstance(self.nfe, Iterable) and self.returns_list else [self.nfe]
        self.nfe_values = [validate_range("nfe", value, 1, MAX_NFE) for value in values]
        if not self.nfe_values:
            raise ValueError(f"nfe must give one or more budgets, got {self.nfe!r}.")
        for name, (minimum, maximum) in OPTION_RANGES.items():
            minimum = max(minimum, 2 * max(self.nfe_values)) if name == "teacher_steps" else minimum
            if getattr(self, name) is not None:
                setattr(self, name, validate_range(name, getattr(self, name), minimum, maximum))
        seed = draw_seed() if self.seed is None else self.seed
        self.resolved_seed = validate_integer("seed", seed, SEED_LIMIT)


class SearchLimits(NamedTuple):
    """The runs of the search and the steps of refinement, and the passes that one of each costs."""

    trials: int
    rounds: int
    trial_passes: int
    round_passes: int

    @property
    def passes(self) -> int:
        return self.trials * self.trial_passes + self.rounds * self.round_passes


@dataclass(frozen=True)
class Workload:
    """Trajectories are numbered: first those that are fitted, then those that are held out.

    Attributes:
        fixed_rounds: The user's `rounds`, which overrides what `passes` allows.
        follows_loop: The teacher is a pipeline's own loop, of `teacher_steps` steps.
        tensors: False if only scalars are fitted.
    """

    fitted_count: int
    held_out_count: int
    teacher_steps: int
    passes: float = math.inf
    fixed_rounds: int | None = None
    is_pipeline: bool = False
    follows_loop: bool = False
    tensors: bool = True

    @classmethod
    def from_request(
        cls, request: Request, sample_size: int, is_pipeline: bool, loop_steps: int = 0
    ) -> "Workload":
        """`loop_steps` is the length of the pipeline's own loop, if that is the teacher."""
        nfe = max(request.nfe_values)
        passes = LOOP_PASSES if loop_steps else ODE_PASSES
        if not is_pipeline:
            scaled = passes * SMALL_SAMPLE_SIZE**2 // sample_size**2
            passes = min(max(passes, scaled), MAX_DEFAULT_PASSES)
        passes = request.passes or passes
        steps = max(2 * nfe, round(max(32, 20 + 2 * nfe) * (passes / ODE_PASSES) ** 0.25))
        steps = loop_steps or request.teacher_steps or steps
        smallest = cls(
            MIN_TRAJECTORIES - 1,
            MIN_HELD_OUT,
            steps,
            passes,
            request.rounds,
            is_pipeline,
            follows_loop=bool(loop_steps),
            tensors=request.tensors,
        )
        trajectory_elements = 2 * steps * sample_size
        if request.paths:
            held_out_count = max(request.paths // 3, MIN_HELD_OUT)
            workload = replace(smallest, fitted_count=request.paths, held_out_count=held_out_count)
        elif (minimum := smallest.count_fixed_passes(nfe)) <= passes:
            workload = smallest._fill_passes(nfe, DEFAULT_STORED_ELEMENTS // trajectory_elements)
        elif request.passes is None and minimum <= ODE_PASSES:
            workload = smallest  # a long loop exceeds its default, but is not refused
        else:
            raise ValueError(
                f"A plan of {nfe} calls needs {minimum} passes, got {passes}. "
                f"Pass passes={minimum} or more."
            )
        if (stored := workload.fitted_count * trajectory_elements) > MAX_STORED_ELEMENTS:
            raise ValueError(
                f"{workload.fitted_count} paths of {steps} steps would store "
                f"{stored / 2**28:.0f} GiB, and the limit is {MAX_STORED_ELEMENTS >> 28}. "
                "Lower passes, paths or teacher_steps."
            )
        return workload

    @property
    def fitted_ids(self) -> range:
        return range(self.fitted_count)

    @property
    def scalar_ids(self) -> range:
        """Scalars need fewer trajectories than the weights of the strongest frequencies do."""
        return self.fitted_ids[: max(2 * MIN_TRAJECTORIES, self.fitted_count // 3)]

    @property
    def allows_tensors(self) -> bool:
        overfits = self.follows_loop and self.fitted_count < MIN_LOOP_TRAJECTORIES_FOR_TENSORS
        return self.tensors and not overfits

    @property
    def held_out_ids(self) -> range:
        return range(self.fitted_count, self.fitted_count + self.held_out_count)

    @property
    def screening_ids(self) -> range:
        """Most built-in solvers are far worse than the best, which a few trajectories show."""
        return self.held_out_ids[: max(1, self.held_out_count // 8)]

    @property
    def repeated_ids(self) -> range:
        """They are solved twice, to measure the teacher's error."""
        return self.held_out_ids[: 0 if self.follows_loop else max(1, self.held_out_count // 3)]

    @property
    def baseline_ids(self) -> range:
        """The pipeline's scheduler runs on these, to find the steps that a plan is worth."""
        count = self.held_out_count // (4 if self.follows_loop else 2)
        return self.held_out_ids[: max(MIN_HELD_OUT, count)]

    @property
    def solver_count(self) -> int:
        """The number of built-in solvers that a plan is compared with."""
        return 1 if self.follows_loop else min(3 + self.held_out_count // 16, 14)

    @property
    def held_out_steps(self) -> int:
        return round(self.teacher_steps * (1 if self.follows_loop else HELD_OUT_STEP_FACTOR))

    @property
    def teacher_passes(self) -> int:
        solved_count = self.fitted_count + len(self.repeated_ids)
        return self.teacher_steps * solved_count + self.held_out_steps * self.held_out_count

    def get_batch(self, index: int) -> range:
        """A quarter of the fitted trajectories, or at least four. Rounds take them in turn."""
        size = max(min(MIN_TRAJECTORIES, self.fitted_count), self.fitted_count // 4)
        first = min(index % 4 * size, self.fitted_count - size)
        return range(first, first + size)

    def get_baseline_limits(self, nfe: int) -> tuple[float, int]:
        """The calls of the first run of the pipeline's scheduler, and the maximum of the second."""
        maximum = MAX_BASELINE_FACTOR * nfe
        maximum = min(maximum, self.teacher_steps - 1) if self.follows_loop else maximum
        return min(2 * nfe, (nfe + maximum) / 2), maximum

    def count_fixed_passes(self, nfe: int) -> int:
        """An upper bound on the passes of one plan, without trials and refinement."""
        run_count = self.fitted_count + 2 * self.held_out_count
        run_count += (self.solver_count - 1) * len(self.screening_ids)
        if self.allows_tensors:
            run_count += len(self.scalar_ids) + self.held_out_count
        baseline_calls = math.ceil(sum(self.get_baseline_limits(nfe))) if self.is_pipeline else 0
        baseline_passes = baseline_calls * len(self.baseline_ids)
        return self.teacher_passes + nfe * (run_count + 1) + baseline_passes + PROBE_PASSES

    def get_search_limits(self, nfe: int, round_calls: int) -> SearchLimits:
        """What the remaining passes allow, if a round has `round_calls` for each trajectory."""
        batch_size = len(self.get_batch(0))
        calls = max(0, self.passes - self.count_fixed_passes(nfe)) / batch_size
        rounds = int(min(REFINEMENT_FRACTION * calls / round_calls, MAX_ROUNDS))
        max_trials = MAX_PIPELINE_TRIALS if self.is_pipeline else MAX_MODEL_TRIALS
        trials = int(min((calls - rounds * round_calls) / nfe, max_trials))
        trials = 0 if self.follows_loop else trials
        rounds = rounds if self.fixed_rounds is None else self.fixed_rounds
        return SearchLimits(trials, rounds, nfe * batch_size, round_calls * batch_size)

    def _fill_passes(self, nfe: int, max_trajectories: int) -> "Workload":
        """Adds trajectories to the smallest workload, while `passes` allows them."""
        if self.follows_loop:
            affordable_count = (
                LOOP_VALIDATION_FRACTION * self.passes / (self.teacher_steps + 2 * nfe)
            )
        else:
            affordable_count = self.passes / 250
        workload = replace(self, fitted_count=MIN_TRAJECTORIES)
        if workload.count_fixed_passes(nfe) > self.passes:
            return self
        while workload.held_out_count < min(int(affordable_count), DEFAULT_HELD_OUT):
            larger = replace(workload, held_out_count=workload.held_out_count + 1)
            if larger.count_fixed_passes(nfe) > self.passes:
                break
            workload = larger
        minimum = workload.count_fixed_passes(nfe)
        shared_limit = minimum + TRAJECTORY_FRACTION * (self.passes - minimum)
        priority_count = 0 if self.is_pipeline else MODEL_TRAJECTORIES
        priority_count = LOOP_TRAJECTORIES if self.follows_loop else priority_count
        while (count := workload.fitted_count) < min(max_trajectories, MAX_TRAJECTORIES):
            held_out_count = max(workload.held_out_count, count // 3)
            larger = replace(workload, fitted_count=count + 1, held_out_count=held_out_count)
            limit = self.passes if count < priority_count else shared_limit
            if larger.count_fixed_passes(nfe) > limit:
                break
            workload = larger
        return workload


def validate_range(name: str, value: object, minimum: int, maximum: int) -> int:
    integer = value if type(value) is int else validate_integer(name, value, 1 << 62)
    if not minimum <= integer <= maximum:
        limit = f"at least {minimum}" if integer < minimum else f"at most {maximum}"
        raise ValueError(f"{name} must be {limit}, got {integer}.")
    return integer
