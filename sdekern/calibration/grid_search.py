"""Chooses the grid of an `sk.Model`'s plan, on a surrogate and then with the network.

A `Simulation` has one weight for all frequencies and an exact first input. A model's plans of two
to five calls depend on tensors and on a low first call, and are several times worse with its grid.

Good grids are near the quantiles of a logistic distribution in log λ. The anchors of such a grid
are its first, middle and last position, and the fraction by which its spacing is made even.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ..processes import Level
from .search import GRID_SCALE, create_parameters
from .student import Student, Trial
from .teacher import OdeTeacher

# A network propagates more of a residual than a Wiener filter of the data would, by a random
# fraction. These gave the best grids on the models of benchmarks/fewstep.
POWER_MULTIPLE = 3.0
GAIN_STD = 0.5
# Guidance makes the teacher's middle too high, and single moves from there reach a local minimum.
ANCHOR_OFFSETS = np.array(
    [
        (first, shift, shift, evenness)
        for first, shift, evenness in product((0, -1.2), (0, -0.5, -1, -1.5), (0, 0.5))
    ]
)
# Those that the surrogate ranks least accurately come first.
MOVES = np.array([(0, 0.5, 1.2, 0), (-0.8, 0, 0, 0), (0, 0.5, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)])
STRIDES = (0.5, 0.25)
MAX_STRIDE_COUNT = 6
MAX_EVENNESS = 1.2
# On fewer trajectories a fitted first input overfits, which favors a low first call.
MIN_TRAJECTORIES_FOR_LOW_START = 16


def search_grid(
    student: Student, teacher: OdeTeacher, nfe: int, trajectory_ids: range, trial_count: int
) -> np.ndarray:
    """The parameters of `nfe` calls, from at most `trial_count` runs of the network."""
    sketch = teacher.sketch
    surrogate = _Surrogate(student.runner, sketch, student.features)
    free = _AnchorSearch(surrogate, teacher.position_range, nfe, range(len(sketch.noise)))
    anchors = np.append(teacher.middle + GRID_SCALE * free.half_width * np.array([1, 0, -1]), 0)
    offsets = ANCHOR_OFFSETS
    if student.features.first_input and len(trajectory_ids) < MIN_TRAJECTORIES_FOR_LOW_START:
        offsets = offsets[offsets[:, 0] == 0]
    best = free.minimize(anchors + offsets)
    real = _AnchorSearch(student, teacher.position_range, nfe, trajectory_ids, trial_count)
    return create_parameters(student, real.get_positions(real.minimize(best[None])))


@dataclass(frozen=True)
class _Surrogate(Student):
    """Its x0 is the teacher's, plus what a denoiser would propagate of the input's residual."""

    @cached_property
    def _gain_noise(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.empty_like(self.teacher.noise).normal_(0, GAIN_STD, generator=generator)

    @cached_property
    def _power(self) -> Tensor:
        widths = torch.tensor(self.teacher.band_widths, device="cpu")
        return POWER_MULTIPLE * self.teacher.power.repeat_interleave(widths)

    def _denoise(
        self,
        x: Tensor,
        residual: Tensor,
        position: float,
        levels: Sequence[Level],
        nfe: int,
        trajectory_ids: range,
    ) -> list[Tensor]:
        wiener = self._power / (self._power + self.teacher.get_noise_ratio(levels[-1]) ** 2)
        gain = wiener * ((1 + wiener) / 2 + (1 - wiener).sqrt() * self._gain_noise)
        return [self.teacher.get_x0(position, trajectory_ids) + gain * residual]


class _AnchorSearch:
    def __init__(
        self,
        student: Student,
        position_range: tuple[float, float],
        nfe: int,
        trajectory_ids: range,
        trial_count: float = math.inf,
    ) -> None:
        self._student = student
        self._bounds = np.array([*[position_range] * 3, (0, MAX_EVENNESS)]).T
        self._trajectory_ids = trajectory_ids
        self._trial_count = trial_count
        fractions = (np.arange(nfe) + 0.5) / nfe
        self._quantiles = np.log(fractions / (1 - fractions))
        self.half_width = max(self._quantiles[-1], 1.0)
        self._losses: dict[bytes, float] = {}
        self._best: Trial | None = None

    def get_positions(self, anchors: np.ndarray) -> np.ndarray:
        quantiles = self._quantiles
        even = np.linspace(-1, 1, len(quantiles)) * quantiles[-1]
        knots = [-self.half_width, 0, self.half_width]
        return np.interp(quantiles + anchors[3] * (even - quantiles), knots, anchors[:3]).round(6)

    def minimize(self, starts: np.ndarray) -> np.ndarray:
        """A coordinate descent from the best of `starts`."""
        best = min(np.clip(starts, *self._bounds), key=self._compute_loss)
        for stride, move, sign in product(STRIDES, MOVES, (1, -1)):
            for _ in range(MAX_STRIDE_COUNT):
                moved = np.clip(best + sign * stride * move, *self._bounds)
                if not self._compute_loss(moved) < self._compute_loss(best):
                    break
                best = moved
        return best

    def _compute_loss(self, anchors: np.ndarray) -> float:
        """It is infinite for new anchors once the trials are used up."""
        positions = self.get_positions(anchors)
        key = positions.tobytes()
        if key not in self._losses and len(self._losses) < self._trial_count:
            is_real = not isinstance(self._student, _Surrogate)
            parameters = create_parameters(self._student, positions, is_perturbed=is_real)
            trial = self._student.fit(parameters, self._trajectory_ids, self._best)
            if trial.mean_distance < min(self._losses.values(), default=math.inf):
                self._best = trial
            self._losses[key] = trial.mean_distance
        return self._losses.get(key, math.inf)
