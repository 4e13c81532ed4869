"""Chooses the positions of a pipeline's calls in a `Simulation`, which needs no network call."""

import numpy as np

from .simulation import Simulation
from .student import (
    FEEDBACK,
    INPUT_PERTURBATION,
    OUTPUT_PERTURBATION,
    PARAMETER_COUNT,
    POSITION,
    ROUNDING_ERROR,
    TIME_SHIFT,
    Student,
)
from .teacher import OdeTeacher

MAX_LOOP_CANDIDATES = 100
MIN_ODE_CANDIDATES = 60
# Good grids are near the quantiles of a logistic distribution in log λ, around `Teacher.middle`.
GRID_SCALE = 1.2
CANDIDATE_SCALE = 1.6
# Added to the first position of such a grid.
START_OFFSETS = (0.0, 1.2, -1.0, -2.0)

# Near the result of refinement on most models. Short plans need less feedback.
FEEDBACK_PER_CALL = 0.055
MAX_FEEDBACK = 0.35
DEFAULT_INPUT_PERTURBATION = 0.2
# On conditional models it replaces half of the feedback.
DEFAULT_OUTPUT_PERTURBATION = 0.4
LAST_TIME_SHIFT = -0.08


def select_loop_steps(student: Student, nfe: int) -> np.ndarray:
    """The parameters of `nfe` calls at steps of the teacher's loop."""
    step_count, required = len(student.runner.loop_levels), student.runner.required_steps
    steps = np.linspace(0, step_count - 1, min(step_count, MAX_LOOP_CANDIDATES)).round()
    candidates = np.union1d(steps, required)
    return _select_parameters(student, nfe, candidates, candidates.searchsorted(required).tolist())


def select_ode_grid(
    student: Student, teacher: OdeTeacher, nfe: int, trajectory_ids: range, trial_count: int
) -> np.ndarray:
    """The parameters of `nfe` calls along the ODE.

    A simulation takes the first input as exact, so at most `trial_count` runs of the network
    compare positions of the first call.
    """
    lowest, highest = teacher.position_range
    starts = teacher.middle + GRID_SCALE * max(np.log(2 * nfe - 1), 1) + np.array(START_OFFSETS)
    options = []
    for start in [*dict.fromkeys(starts.clip(teacher.middle, highest))][: max(trial_count, 1)]:
        top, bottom = np.tanh((np.array([start, lowest]) - teacher.middle) / (2 * CANDIDATE_SCALE))
        quantiles = np.linspace(top, bottom, max(MIN_ODE_CANDIDATES, 3 * nfe))
        candidates = teacher.middle + 2 * CANDIDATE_SCALE * np.arctanh(quantiles)
        options.append(_select_parameters(student, nfe, candidates.clip(lowest, start), []))
    if len(options) == 1:
        return options[0]
    return min(options, key=lambda one: student.fit(one, trajectory_ids).mean_distance)


def _select_parameters(
    student: Student, nfe: int, candidates: np.ndarray, required_indices: list[int]
) -> np.ndarray:
    """Selects `nfe` of the `candidates`, which are positions in the order of sampling."""
    gram = student.teacher.compute_gram(candidates.tolist())
    # Without noise in the outputs, a simulation would extrapolate from nearly equal calls.
    np.einsum("ii->i", gram)[len(candidates) + 1 :] *= 1 + (ROUNDING_ERROR / 10) ** 2
    levels = list(map(student.teacher.get_level, candidates))
    simulation = Simulation(gram, levels, nfe, student.teacher.noise[0].numel())
    return create_parameters(student, candidates[list(simulation.select_steps(required_indices))])


def create_parameters(
    student: Student, positions: np.ndarray, is_perturbed: bool = True
) -> np.ndarray:
    """The parameters that refinement starts from."""
    nfe = len(positions)
    parameters = np.zeros((nfe, PARAMETER_COUNT))
    parameters[:, POSITION] = positions
    parameters[1:, FEEDBACK] = min(FEEDBACK_PER_CALL * nfe, MAX_FEEDBACK)
    if not is_perturbed:
        return parameters
    parameters[1:, INPUT_PERTURBATION] = DEFAULT_INPUT_PERTURBATION
    if student.runner.is_conditioned:
        parameters[1:, FEEDBACK] /= 2
        parameters[1:, OUTPUT_PERTURBATION] = DEFAULT_OUTPUT_PERTURBATION
    if student.runner.loop_levels:
        parameters[positions == np.arange(nfe), FEEDBACK:] = 0  # these steps are reproduced exactly
    else:
        parameters[-1, TIME_SHIFT] = LAST_TIME_SHIFT
    return parameters
