"""The phases of every calibration: the teacher, the search, the fit and the validation."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from tqdm.auto import tqdm

from ..plan import Plan
from .distilled import is_distilled
from .grid_search import search_grid
from .refinement import count_round_calls, refine_parameters
from .runner import Runner
from .search import select_loop_steps, select_ode_grid
from .student import Features, Student, select_features
from .teacher import LoopTeacher, OdeTeacher
from .validation import Validator
from .workload import PROBE_PASSES, Request, SearchLimits, Workload

# Tensors cost time and generalize less well, so they must lower the error by this factor.
MIN_TENSOR_GAIN = 1.05
# On fewer trajectories, tensors would overfit during the search.
MIN_TRAJECTORIES_FOR_TENSOR_SEARCH = 64
# On fewer, a long search would overfit a fitted first input.
MIN_TRAJECTORIES_FOR_FIRST_INPUT = 32
SHORT_SEARCH_TRIALS = 4
TIMED_CALLS = 6


# Tensors made under inference_mode could not be saved for a backward pass through the plan.
@torch.inference_mode(False)
@torch.no_grad()
def fit_plans(runner: Runner, request: Request, workload: Workload) -> Plan | list[Plan]:
    nfe_values = list(dict.fromkeys(request.nfe_values))
    follows_ode = not workload.follows_loop
    if follows_ode and runner.integer_timesteps and max(nfe_values) > runner.start.time + 1:
        raise ValueError(
            f"nfe is {max(nfe_values)}, but a run passes only {runner.start.time + 1:g} of the "
            "indices that the network was trained on. Lower nfe."
        )
    if not any(select_features(runner, workload.fitted_count)):
        workload = replace(workload, tensors=False)
    total = _estimate_passes(workload, nfe_values)
    with tqdm(total=total, desc="teacher", unit="pass", disable=not request.progress) as bar:
        if request.progress:
            runner.add_passes = _create_pass_counter(bar, total)
        runner.examples.hold_out(workload.held_out_ids)
        teacher = OdeTeacher(runner, workload) if follows_ode else LoopTeacher(runner, workload)
        checks_network = request.check and follows_ode
        if checks_network and is_distilled(runner, teacher, workload.held_out_ids.stop):
            raise ValueError(
                "This network predicts a finished sample from pure noise, so it is distilled and "
                "follows no ODE: a plan would give worse samples than its own few steps. If it is "
                "an ordinary diffusion model, pass check=False."
            )
        # Only the teacher's runs show whether a pipeline overwrites part of its latents.
        features = select_features(runner, workload.fitted_count)
        student = Student(runner, teacher, features if workload.allows_tensors else Features())
        validator = Validator(runner, teacher, workload)
        plans = {}
        for nfe in nfe_values:
            bar.set_description(f"fitting {nfe} calls")
            plans[nfe] = _fit_plan(student, validator, workload, nfe)
        bar.total = bar.n  # the total was an estimate
    results = [plans[nfe] for nfe in request.nfe_values]
    return results if request.returns_list else results[0]


def _fit_plan(student: Student, validator: Validator, workload: Workload, nfe: int) -> Plan:
    """The student's tensors are kept if they lower the error on held-out trajectories."""
    scalar_student = replace(student, features=Features())
    limits = _get_limits(workload, nfe)
    if student.features.first_input:
        # A fitted first input changes the best grid, so the scalars get a separate search.
        if workload.fitted_count < MIN_TRAJECTORIES_FOR_FIRST_INPUT:
            trials, rounds = min(limits.trials, SHORT_SEARCH_TRIALS), workload.fixed_rounds or 0
            limits = limits._replace(trials=trials, rounds=rounds)
        parameters = _find_parameters(student, workload, nfe, limits)
        remainder = replace(workload, passes=workload.passes - limits.passes)
        scalar_limits = _get_limits(remainder, nfe)
        scalar_parameters = _find_parameters(scalar_student, workload, nfe, scalar_limits)
    else:
        uses_tensors = workload.fitted_count >= MIN_TRAJECTORIES_FOR_TENSOR_SEARCH
        searched = student if uses_tensors else scalar_student
        parameters = scalar_parameters = _find_parameters(searched, workload, nfe, limits)
    scalar_ids = workload.scalar_ids if any(student.features) else workload.fitted_ids
    trial = scalar_student.fit(scalar_parameters, scalar_ids)
    scalars = validator.compare_with_built_in(scalar_student.build_plan(trial), trial.errors)
    if any(student.features):
        trial = student.fit(parameters, workload.fitted_ids)
        plan = student.build_plan(trial)
        if MIN_TENSOR_GAIN * validator.measure_distance(plan) < validator.measure_distance(scalars):
            plan = validator.compare_with_built_in(plan, trial.errors, has_tensors=True)
            return replace(validator.add_worth(plan), scalars=scalars if plan.stages else None)
    return validator.add_worth(scalars)


def _find_parameters(
    student: Student, workload: Workload, nfe: int, limits: SearchLimits
) -> np.ndarray:
    teacher, trajectory_ids = student.teacher, workload.get_batch(-1)
    if isinstance(teacher, OdeTeacher):
        search = select_ode_grid if workload.is_pipeline else search_grid
        parameters = search(student, teacher, nfe, trajectory_ids, limits.trials)
    else:
        parameters = select_loop_steps(student, nfe)
    return refine_parameters(student, parameters, map(workload.get_batch, range(limits.rounds)))


def _get_limits(workload: Workload, nfe: int) -> SearchLimits:
    return workload.get_search_limits(nfe, count_round_calls(nfe, workload.follows_loop))


def _estimate_passes(workload: Workload, nfe_values: list[int]) -> int:
    shared = workload.teacher_passes + PROBE_PASSES
    return shared + sum(
        workload.count_fixed_passes(nfe) - shared + _get_limits(workload, nfe).passes
        for nfe in nfe_values
    )


def _create_pass_counter(bar: tqdm, total: int) -> Callable[[int], None]:
    """It advances `bar`, and prints the expected duration after the first few calls."""
    times: list[float] = []

    def add_passes(passes: int) -> None:
        bar.total = max(total, bar.n + passes)
        bar.update(passes)
        times.append(time.perf_counter())
        if len(times) == TIMED_CALLS:  # the first call may have compiled or loaded something
            seconds = (times[-1] - times[1]) / (TIMED_CALLS - 2) / passes * total
            cost = f"{total:,} network passes, and {tqdm.format_interval(seconds)}"
            bar.write(f"Calibration takes about {cost}.", sys.stderr)

    return add_passes
