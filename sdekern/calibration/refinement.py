"""Gauss-Newton steps on the final error, with secants in place of gradients.

Fitting each step to the teacher is greedy: the input that is best for the final sample is a little
off the teacher's trajectory. An error has thousands of elements, so a few trajectories suffice.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from .student import (
    INPUT_PERTURBATION,
    OUTPUT_PERTURBATION,
    PARAMETER_COUNT,
    POSITION,
    TIME_SHIFT,
    Student,
    Trial,
)
from .teacher import OdeTeacher

# Each changes the result by about a quarter of its error, far above a 16-bit network's noise.
PROBE_SIZES = {POSITION: 0.12, TIME_SHIFT: 0.06, INPUT_PERTURBATION: 0.3, OUTPUT_PERTURBATION: 0.3}
MAX_GROUPS = 5
DAMPING = 0.004
CURVATURE_DECAY = 0.6
# In probes. The linear model is not valid further.
MAX_UPDATE = 4.0
STEP_FRACTIONS = (1.0, 0.4)


def refine_parameters(
    student: Student, parameters: np.ndarray, batches: Iterable[range]
) -> np.ndarray:
    """Takes one step for each batch of trajectory ids."""
    teacher = student.teacher
    probes = _create_probes(len(parameters), bool(student.runner.loop_levels))
    curvature = np.zeros((len(probes), len(probes)))
    for index, trajectory_ids in enumerate(batches if probes else ()):
        base = student.fit(parameters, trajectory_ids)
        if not base.errors.any():
            break
        weights = _weigh_errors(base.errors)
        # Alternating the sign cancels the bias of one-sided differences.
        slopes = _compute_secants(student, base, probes, weights, sign=(-1) ** index)
        # Earlier curvature shortens later updates, so that the result averages over the batches.
        curvature = CURVATURE_DECAY * curvature + (slopes @ slopes.T).numpy()
        gradient = (slopes @ (weights * base.errors).flatten()).numpy()
        update = -np.linalg.solve(curvature + DAMPING * np.eye(len(probes)), gradient)
        update /= max(1.0, np.abs(update).max() / MAX_UPDATE)
        for fraction in STEP_FRACTIONS:
            updated = parameters + fraction * np.tensordot(update, probes, 1)
            if isinstance(teacher, OdeTeacher):
                updated[:, POSITION] = updated[:, POSITION].clip(*teacher.position_range)
            if (weights * student.fit(updated, trajectory_ids).errors).norm() < 1:
                parameters = updated
                break
    return parameters


def count_round_calls(nfe: int, has_fixed_levels: bool) -> int:
    """The calls of one step for each trajectory, if it accepts its first update."""
    probes = _create_probes(nfe, has_fixed_levels)
    probe_calls = sum(nfe - int(probe.any(1).argmax()) for probe in probes)
    return 2 * nfe + probe_calls


def _create_probes(nfe: int, has_fixed_levels: bool) -> list[np.ndarray]:
    """Adjacent calls of a long plan move together, which bounds the cost of a step."""
    probes = []
    for calls in np.array_split(np.arange(nfe), min(nfe, MAX_GROUPS)):
        # The first input reads no earlier call, so only its position is free.
        for column in PROBE_SIZES if calls[-1] else (POSITION,):
            if not (has_fixed_levels and column in (POSITION, TIME_SHIFT)):
                probes.append(np.zeros((nfe, PARAMETER_COUNT)))
                probes[-1][calls, column] = PROBE_SIZES[column]
    return probes


def _weigh_errors(errors: Tensor) -> Tensor:
    """A weight for each row, with which none counts much more than the median and the norm is 1."""
    squares = errors.square().sum(1, keepdim=True)
    weights = (squares + squares.median() + 1e-6 * squares.mean()).rsqrt()
    return weights / (weights * errors).norm()


def _compute_secants(
    student: Student, base: Trial, probes: list[np.ndarray], weights: Tensor, sign: int
) -> Tensor:
    """The change of the weighted errors for each probe, once the later steps are refitted."""
    rows = []
    for probe in probes:
        trial = student.fit(base.parameters + sign * probe, base.trajectory_ids, base)
        rows.append((sign * weights * (trial.errors - base.errors)).flatten())
    return torch.stack(rows)
