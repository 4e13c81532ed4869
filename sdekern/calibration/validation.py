"""Measures plans on held-out trajectories, against each other and the best built-in solver."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from .._util import SampleError
from ..plan import Plan
from ..plan.calibration import Calibration, Worth
from .runner import Runner
from .teacher import Teacher
from .workload import Workload

# The three that are best most often in benchmarks/calibration.py come first. The solvers that are
# left out are stochastic, or were never best.
SOLVERS_AND_GRIDS = (
    ("unipc", "quadratic"),
    ("unipc", "uniform"),
    ("ipndm", "karras"),
    *product(("ipndm", "unipc", "dpmpp_2m"), ("karras", "log_snr", "quadratic", "uniform")),
    ("dpmpp_3m", "log_snr"),
    ("ddim", "uniform"),
)
# `Calibration.worth` is lowered by this many standard errors.
Z_SCORE = 1.5
# Assumed orders of convergence of the pipeline's scheduler.
MIN_ORDER = 0.5
DEFAULT_ORDER = 1.3
HIGH_ORDER = 2.0


class Validator:
    """Runs plans as a user would, and no plan twice on one trajectory."""

    def __init__(self, runner: Runner, teacher: Teacher, workload: Workload) -> None:
        self._runner = runner
        self._teacher = teacher
        self._workload = workload
        self._distances: dict[Plan, Tensor] = {}
        self._solver_plans: dict[int, tuple[str, Plan]] = {}

    def measure_distance(self, plan: Plan, trajectory_ids: range | None = None) -> float:
        """The mean distance, not the RMS: one trajectory that changes mode must not decide."""
        return float(self._get_distances(plan, trajectory_ids).mean())

    def compare_with_built_in(
        self, fitted: Plan, fit_errors: Tensor, has_tensors: bool = False
    ) -> Plan:
        """The plan with the lower error, whose `calibration` records both errors.

        `fit_errors` has a row for each trajectory that the plan was fitted on.
        """
        if fitted.nfe not in self._solver_plans:
            self._solver_plans[fitted.nfe] = self._select_solver_plan(fitted.nfe)
        name, built_in = self._solver_plans[fitted.nfe]
        fitted_error, built_in_error = map(self._compute_rms_error, (fitted, built_in))
        # A fit underestimates its error. If that is still higher, the held-out examples were easy.
        squares = torch.cat([self._get_distances(fitted).square(), fit_errors.square().mean(1)])
        pooled_error = math.sqrt(squares.mean() + self._teacher.error**2)
        if fitted_error < pooled_error < built_in_error:
            fitted_error = pooled_error
        record = Calibration(
            held_out=self._workload.held_out_count,
            fitted_error=fitted_error,
            built_in=name,
            built_in_error=built_in_error,
            start_time=self._runner.start.time,
            teacher_error=self._teacher.error,
            peak_to_peak=self._teacher.peak_to_peak,
            **self._runner.describe_setting(has_tensors),
        )
        better = fitted if record.fit_won else built_in
        recorded = replace(better, calibration=record)
        self._distances[recorded] = self._distances[better]
        return recorded

    def add_worth(self, plan: Plan) -> Plan:
        """Records the steps at which the user's sampler has the same error, if there is one.

        Its error is modeled as a power of the excess of its step size over the teacher's. A plan
        can be lucky on few trajectories, so the result is lowered by its standard error.
        """
        runner, workload = self._runner, self._workload
        if not (plan.calibration and runner.baseline_name):
            return plan
        trajectory_ids = workload.baseline_ids
        squares = self._get_distances(plan).square() + self._teacher.error**2
        all_errors = squares.sqrt().clamp(min=1e-30)
        errors = all_errors[: len(trajectory_ids)]
        teacher_step_size = 1 / workload.teacher_steps if workload.follows_loop else 0
        first_steps, max_steps = workload.get_baseline_limits(plan.nfe)

        def compare_baseline(steps: float) -> tuple[float, float]:
            """The logarithms of that excess, and of the sampler's error over the plan's."""
            nfe, samples = runner.run_baseline(round(steps), trajectory_ids)
            baseline = self._teacher.compute_distances(samples, trajectory_ids)
            baseline = baseline.nan_to_num(1e30).clamp(1e-30, 1e30)
            differences = errors / errors.mean() - baseline / baseline.mean()
            standard_error = differences.std() / len(trajectory_ids) ** 0.5
            log_ratio = (baseline.mean() / errors.mean()).log() - Z_SCORE * standard_error
            return math.log(max(1 / nfe - teacher_step_size, 1e-6)), float(log_ratio)

        def extrapolate_steps(comparison: tuple[float, float], order: float) -> float:
            log_excess, log_ratio = comparison
            return 1 / (math.exp(min(log_excess - log_ratio / order, 0)) + teacher_step_size)

        first = compare_baseline(first_steps)
        second = compare_baseline(np.clip(extrapolate_steps(first, DEFAULT_ORDER), 1, max_steps))
        interval = second[0] - first[0]
        order = (second[1] - first[1]) / interval if abs(interval) > 0.1 else DEFAULT_ORDER
        # Beyond the measured steps, the order that gives the lowest result is assumed.
        order = max(order, HIGH_ORDER if min(first[1], second[1]) > 0 else MIN_ORDER)
        steps = extrapolate_steps(second, order)
        worth = Worth(
            round(min(max(steps, 1), max_steps)),
            "more than" if steps > max_steps else "fewer than" if steps < 1 else "about",
            runner.baseline_name,
        )
        return replace(plan, calibration=replace(plan.calibration, worth=worth))

    def _select_solver_plan(self, nfe: int) -> tuple[str, Plan]:
        runner, workload = self._runner, self._workload
        if workload.follows_loop:
            return _build_loop_solver_plan(runner, nfe)
        plans = {
            f"{solver} on the {grid} grid": runner.build_grid_plan(solver, grid, nfe)
            for solver, grid in [*dict.fromkeys(SOLVERS_AND_GRIDS)][: workload.solver_count]
        }
        name = min(plans, key=lambda key: self.measure_distance(plans[key], workload.screening_ids))
        return name, plans[name]

    def _compute_rms_error(self, plan: Plan) -> float:
        """Over the held-out trajectories, with the teacher's error."""
        return math.sqrt(self._get_distances(plan).square().mean() + self._teacher.error**2)

    def _get_distances(self, plan: Plan, trajectory_ids: range | None = None) -> Tensor:
        """The distance on each of `trajectory_ids`, which is a prefix of the held-out ones."""
        trajectory_ids = trajectory_ids or self._workload.held_out_ids
        cached = self._distances.get(plan, torch.empty(0, dtype=torch.float64, device="cpu"))
        if new_ids := trajectory_ids[len(cached) :]:
            try:
                samples = self._runner.run_plan(plan, new_ids)
                distances = self._teacher.compute_distances(samples, new_ids)
            except SampleError:
                distances = cached.new_full((len(new_ids),), math.inf)
            cached = self._distances[plan] = torch.cat([cached, distances])
        return cached[: len(trajectory_ids)]


def _build_loop_solver_plan(runner: Runner, nfe: int) -> tuple[str, Plan]:
    """A solver on evenly spaced steps of the teacher's loop, and its name."""
    step_count = len(runner.loop_levels)
    steps = {0, *runner.required_steps}
    targets = np.linspace(0, step_count, nfe, endpoint=False)
    while len(steps) < nfe:
        target = max(targets, key=lambda value: min(abs(value - step) for step in steps))
        steps.add(min(set(range(step_count)) - steps, key=lambda step: abs(step - target)))
    levels = [runner.loop_levels[step] for step in sorted(steps)]
    # A loop may visit a level twice, where a multistep solver would divide by zero.
    solver = "unipc" if len(set(levels)) == nfe else "ddim"
    plan = runner.build_solver_plan(solver, [*levels, runner.process.clean])
    return f"{solver} on evenly spaced steps", runner.add_skips(plan, sorted(steps))
