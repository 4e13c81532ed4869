"""Fits a plan to a few teacher trajectories, with no network call.

The student is simulated in the span of the teacher's tensors, so only their Gram matrix is needed.
Its network returns the teacher's x0, plus a model of how a denoiser responds to an input error.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from ..kernels import MAX_HISTORY
from ..plan import Linear, Plan, PlanBuilder, weighted_sum
from ..processes import Level

# A denoiser amplifies errors as a Wiener filter would for data of a multiple of the mean power.
# Part of that response is parallel to the error, and networks differ in how much. The fit therefore
# minimizes the mean error over these (power multiple, parallel fraction) pairs.
DENOISER_MODELS = ((5.0, 0.2), (15.0, 0.5), (100.0, 1.0))
# The multiples are for samples of this size. Larger samples have stronger leading components.
REFERENCE_ELEMENT_COUNT = 256
# The response orthogonal to the error, relative to the Wiener gain. It fades with the noise.
ORTHOGONAL_FRACTION = 0.5
ORTHOGONAL_EXPONENT = 0.1
# The error of what clipping removes, relative to the response of x0.
CLIPPING_FRACTION = 0.5
MIN_EXCESS = 1e-4
# The relative variance of a 16-bit network's rounding. It keeps the weights small.
RIDGE = 1e-6
MIN_EIGENVALUE = 1e-13
# Bounds the time of the search for long runs with many calls.
MAX_SIMULATED_CALLS = 4000

Term = TypeVar("Term")
Steps = tuple[int, ...]


class _Sensitivity(NamedTuple):
    """The change of x0 at each step, for an input error of unit norm."""

    parallel: np.ndarray
    orthogonal: np.ndarray


class _Call(NamedTuple):
    """A simulated network call. Vectors are coordinates in an orthonormal basis."""

    x: np.ndarray
    outputs: tuple[list[np.ndarray], ...]  # of all calls up to this one
    weights: tuple[np.ndarray, ...]  # that gave each input after the first


class Simulation:
    """Students of at most `nfe` calls, on some of the teacher's `levels`.

    Args:
        gram: Mean products of the teacher's tensors, in this order: the state at each level, the
            final sample, x0 at each level and, if x0 is clipped, the unclipped ε at each level.
        levels: The noise level of each of the teacher's steps.
        nfe: The number of calls.
        element_count: The size of one sample.
    """

    def __init__(
        self,
        gram: np.ndarray,
        levels: Sequence[Level],
        nfe: int,
        element_count: int,
    ) -> None:
        self._levels = levels
        self._nfe = nfe
        step_count = len(levels)
        size_factor = np.sqrt(element_count / REFERENCE_ELEMENT_COUNT)
        models = _estimate_sensitivities(levels, size_factor * gram[step_count, step_count])
        self._parallel = np.stack([model.parallel for model in models], axis=1)[..., None]
        self._orthogonal = np.stack([model.orthogonal for model in models], axis=1)
        # Each call gets two more coordinates, for its orthogonal response and for clipping.
        coordinates = np.pad(_factorize(gram), ((0, 0), (0, 2 * nfe))) / np.sqrt(len(models))
        vectors = np.repeat(coordinates[:, None], len(models), axis=1)
        self._states = vectors[: step_count + 1]
        self._x0 = vectors[step_count + 1 : 2 * step_count + 1]
        self._raw_eps = vectors[2 * step_count + 1 :]
        self._calls: dict[Steps, _Call] = {}
        self._errors: dict[Steps, float] = {}

    def fit_weights(self, steps: Steps) -> tuple[np.ndarray, ...]:
        """The weights on `select_terms` after each call, for calls at `steps`."""
        call = self._simulate_call(steps)
        return (*call.weights, self._fit_state(call, len(self._levels))[0])

    def estimate_error(self, steps: Steps) -> float:
        """The RMS error of the final sample. It ranks choices of steps, and is no measurement."""
        if steps not in self._errors:
            final = self._fit_state(self._simulate_call(steps), len(self._levels))[1]
            self._errors[steps] = float(np.linalg.norm(final - self._states[-1]))
        return self._errors[steps]

    def select_steps(self, required: Collection[int] = ()) -> Steps:
        """A local search for the `nfe` steps, which include step 0 and those in `required`."""
        step_count = len(self._levels)
        fixed = {0, *required}
        best = min(_spread_steps(step_count, self._nfe, fixed), key=self.estimate_error)
        previous = None
        while best != previous:
            previous = best
            for first, alone, shift in product(range(1, self._nfe), (False, True), (1, -1)):
                while len(self._calls) < MAX_SIMULATED_CALLS:
                    moved = _move_steps(
                        best, first, first + 1 if alone else self._nfe, shift, fixed
                    )
                    is_valid = len(set(moved)) == self._nfe and moved[-1] < step_count
                    if not (is_valid and self.estimate_error(moved) < self.estimate_error(best)):
                        break
                    best = moved
        return best

    def _simulate_call(self, steps: Steps) -> _Call:
        """The call at `steps[-1]`. Candidates share their common prefix."""
        if steps in self._calls:
            return self._calls[steps]
        step = steps[-1]
        call = _Call(self._states[0], (), ())
        if len(steps) > 1:
            call = self._simulate_call(steps[:-1])
            weights, x = self._fit_state(call, step)
            call = _Call(x, call.outputs, (*call.weights, weights))
        error = call.x - self._states[step]
        change = self._parallel[step] * error
        change[:, -2 * len(steps)] = self._orthogonal[step] * np.linalg.norm(error, axis=1)
        outputs = [self._x0[step] + change]
        if len(self._raw_eps):
            outputs.append(self._simulate_excess(step, change, 1 - 2 * len(steps)))
        self._calls[steps] = call._replace(outputs=(*call.outputs, outputs))
        return self._calls[steps]

    def _simulate_excess(self, step: int, x0_change: np.ndarray, coordinate: int) -> np.ndarray:
        """The unclipped ε less that of the clipped x0. The ridge would hide it in the former."""
        _, alpha, sigma = self._levels[step]
        raw_eps = self._raw_eps[step]
        excess = raw_eps - (self._states[step] - alpha * self._x0[step]) / sigma
        response = CLIPPING_FRACTION * alpha / sigma * np.linalg.norm(x0_change, axis=1)
        # The minimum bounds the weight where the teacher was never clipped.
        excess[:, coordinate] = response + MIN_EXCESS * np.linalg.norm(raw_eps, axis=1)
        return excess

    def _fit_state(self, call: _Call, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The least-squares weights for the teacher's state at `step`, and their result."""
        terms = np.array(select_terms(call.x, call.outputs))
        terms = terms.reshape(len(terms), -1)
        normal = terms @ terms.T
        diagonal = np.einsum("ii->i", normal)
        diagonal += RIDGE * diagonal + np.finfo(float).tiny
        weights = np.linalg.solve(normal, terms @ self._states[step].ravel())
        return weights, (weights @ terms).reshape(call.x.shape)


def _estimate_sensitivities(levels: Sequence[Level], power: float) -> list[_Sensitivity]:
    """`DENOISER_MODELS` for samples whose mean square is `power`."""
    alphas = np.array([level.alpha for level in levels])
    sigmas = np.array([level.sigma for level in levels])
    models = []
    for multiple, parallel_fraction in DENOISER_MODELS:
        variance = alphas**2 * multiple * power + sigmas**2
        gain = alphas * multiple * power / variance
        orthogonal_fraction = ORTHOGONAL_FRACTION * (sigmas**2 / variance) ** ORTHOGONAL_EXPONENT
        models.append(_Sensitivity(parallel_fraction * gain, orthogonal_fraction * gain))
    return models


def select_terms(x: Term, outputs: Sequence[Sequence[Term]]) -> list[Term]:
    """What a step reads: the last input, then as many outputs as the kernel takes.

    The newest come first. The input represents the initial noise and all older outputs.
    """
    calls = outputs[: -MAX_HISTORY - 1 : -1]
    # An older x0 matters more than a call's further outputs. The newest call's need no slot.
    spare_count = MAX_HISTORY - len(calls)
    complete_count = 1 + spare_count // max(len(calls[0]) - 1, 1) if calls else 0
    complete = (value for call in calls[:complete_count] for value in call)
    return [x, *complete, *(call[0] for call in calls[complete_count:])]


def build_plan(
    builder: PlanBuilder, levels: Sequence[Level], weights: Sequence[np.ndarray], clipped: bool
) -> Plan:
    """Compiles the result of `Simulation.fit_weights`, for calls at `levels`."""
    x = builder.process.prior_std(levels[0]) * builder.noise_input
    outputs: list[list[Linear]] = []
    for level, step_weights in zip(levels, weights, strict=True):
        prediction = builder.predict(x, level)
        outputs.append([prediction.x0])
        if clipped:
            outputs[-1].append(builder.keep(prediction.raw_eps - prediction.eps))
        x = weighted_sum(step_weights, select_terms(prediction.x, outputs))
    return builder.finish(x)


def _factorize(gram: np.ndarray) -> np.ndarray:
    """One row of coordinates for each tensor, whose dot products are `gram`."""
    norms = np.sqrt(gram.diagonal()) + np.finfo(float).tiny
    eigenvalues, eigenvectors = np.linalg.eigh(gram / norms / norms[:, None])
    retained = eigenvalues > MIN_EIGENVALUE * eigenvalues[-1]
    return norms[:, None] * eigenvectors[:, retained] * np.sqrt(eigenvalues[retained])


def _spread_steps(step_count: int, nfe: int, fixed: set[int]) -> Iterator[Steps]:
    """Starting points of the search: even, denser at the start, and denser at the end."""
    for exponent in (1.0, 1.4, 0.7):
        free = set(range(step_count)) - fixed
        targets = list(step_count * (np.arange(nfe) / nfe) ** exponent)
        for step in fixed:
            targets.pop(int(np.abs(np.array(targets) - step).argmin()))
        for target in targets:
            free.remove(min(free, key=lambda step: abs(step - target)))
        yield tuple(sorted(set(range(step_count)) - free))


def _move_steps(steps: Steps, first: int, stop: int, shift: int, fixed: set[int]) -> Steps:
    moves = (
        shift * (first <= index < stop and step not in fixed) for index, step in enumerate(steps)
    )
    return tuple(sorted(step + move for step, move in zip(steps, moves, strict=True)))
