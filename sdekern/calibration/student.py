"""The few-call run. Each network input is a fitted sum of the last input and the predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels import MAX_HISTORY
from ..plan import Linear, Plan, weighted_sum
from ..plan.bands import BandedSum, Basis, GuidanceDifference
from ..processes import Level, get_conversion
from .regression import Fit, fit_weights
from .runner import Runner, select_rows
from .simulation import Term, select_terms
from .teacher import Teacher

# The columns of a parameter matrix, which has one row for each call.
POSITION = 0  # of the teacher's state that the input imitates
FEEDBACK = 1  # the fraction of the last input's residual that this input cancels
TIME_SHIFT = 2  # from the position to the time that the network is given
INPUT_PERTURBATION = 3  # of the weight on the last input; see `fit_weights`
OUTPUT_PERTURBATION = 4  # of the weight on the newest x0
PARAMETER_COUNT = 5

# With fewer examples, the weights of the strongest frequencies overfit them.
MIN_EXAMPLES = 4
# The relative error of a 16-bit network's output, between that of float16 and of bfloat16.
ROUNDING_ERROR = 1e-3
# For Gaussian data, the fraction power / (power + λ²) of a squared error reaches the final sample.
# A power of it that is a little below 1 measured best.
IMPORTANCE_EXPONENT = 0.75


class Features(NamedTuple):
    """With none of them, each step is one kernel launch."""

    bands: bool = False  # weights vary with frequency
    mean: bool = False  # a tensor that is the same in every sample
    first_input: bool = False  # the first network input is fitted too
    difference: bool = False  # the branches of guidance get separate weights


def select_features(runner: Runner, trajectory_count: int) -> Features:
    example_count = runner.examples.count if runner.is_conditioned else np.inf
    bands = runner.sets_every_element and example_count >= MIN_EXAMPLES
    # A mean would overfit the examples, unless each trajectory has its own.
    mean = bands and example_count > trajectory_count
    return Features(bands, mean, mean and runner.sets_first_input, runner.returns_difference)


class Call(NamedTuple):
    """One network call of a trial."""

    level: Level
    fit: Fit | None  # of the input; None for the unchanged noise
    x: Tensor
    residual: Tensor  # from the teacher's state to x, in units of x0
    outputs: list[Tensor]  # x0, and optionally the unclipped ε or the difference of guidance
    rounding: list[float]  # the variance that a 16-bit network would add to each output


class Trial(NamedTuple):
    """One parameter matrix, fitted and run on some trajectories."""

    parameters: np.ndarray
    trajectory_ids: range
    calls: list[Call]
    final_fit: Fit
    errors: Tensor  # one row for each trajectory

    @property
    def mean_distance(self) -> float:
        """Unlike the RMS, it is not dominated by one trajectory that changes its mode."""
        return float(self.errors.norm(dim=1).mean())


@dataclass(frozen=True)
class Student:
    runner: Runner
    teacher: Teacher
    features: Features

    def fit(
        self, parameters: np.ndarray, trajectory_ids: range, previous: Trial | None = None
    ) -> Trial:
        """Fits each step on the student's own history, so that it corrects the earlier steps.

        The first calls of a `previous` trial on the same trajectories are reused while they agree.
        """
        runner, teacher = self.runner, self.teacher
        calls: list[Call] = []
        if previous:
            calls = previous.calls[: (parameters == previous.parameters).all(1).cumprod().sum()]
        for row in parameters[len(calls) :]:
            target_level = teacher.get_level(row[POSITION])
            position = row[POSITION] + row[TIME_SHIFT]
            level = teacher.get_level(position)
            state = teacher.get_state(row[POSITION], trajectory_ids)
            fit = None
            if calls:
                # The network has propagated the last residual. Its opposite cancels part of that.
                target = state - float(row[FEEDBACK] * target_level.alpha) * calls[-1].residual
                perturbations = row[INPUT_PERTURBATION:].tolist()
                fit = self._fit_step(calls, trajectory_ids, target, target_level, perturbations)
            elif self.features.first_input:
                fit = self._fit_step(calls, trajectory_ids, state, target_level)
            noise = select_rows(teacher.noise, trajectory_ids)
            x = fit.result if fit else runner.process.prior_std(level) * noise
            residual = (x - state) / (target_level.alpha or 1)
            levels = [*(call.level for call in calls), level]
            outputs = self._denoise(x, residual, position, levels, len(parameters), trajectory_ids)
            rounding = self._estimate_rounding(level, x, outputs)
            calls.append(Call(level, fit, x, residual, outputs, rounding))
        final = select_rows(teacher.final, trajectory_ids)
        fit = self._fit_step(calls, trajectory_ids, final, runner.process.clean)
        return Trial(parameters, trajectory_ids, calls, fit, (fit.result - final).double())

    def build_plan(self, trial: Trial) -> Plan:
        runner, basis = self.runner, self.teacher.basis
        builder = runner.create_builder()
        outputs: list[list[Linear]] = []
        if not self.features.bands:
            basis = Basis(basis.shape, (len(basis.bands),), (None,), torch.zeros_like(basis.bands))
        elif not self.features.mean:
            basis = replace(basis, mean=None)

        def apply_fit(fit: Fit, x: Linear) -> Linear:
            terms = _select_recent_terms(x, outputs)
            if not any(self.features):
                return weighted_sum(fit.scalars, terms)
            weights = torch.from_numpy(np.column_stack([fit.weights, fit.scalars])).float()
            computed = 2 + runner.returns_raw_eps
            function = BandedSum(basis, weights)
            return builder.stage(function, *terms[:computed], stored=terms[computed:])

        x = builder.noise_input
        for call in trial.calls:
            x = apply_fit(call.fit, x) if call.fit else runner.process.prior_std(call.level) * x
            prediction = builder.predict(x, call.level)
            x = prediction.x
            outputs.append([prediction.x0])
            if runner.returns_raw_eps:
                outputs[-1].append(prediction.raw_eps)
            if self.features.difference:
                outputs[-1].append(builder.stage(GuidanceDifference()))
        plan = builder.finish(apply_fit(trial.final_fit, x))
        if runner.loop_levels:
            return runner.add_skips(plan, trial.parameters[:, POSITION].astype(int).tolist())
        return plan

    def _denoise(
        self,
        x: Tensor,
        residual: Tensor,
        position: float,
        levels: Sequence[Level],
        nfe: int,
        trajectory_ids: range,
    ) -> list[Tensor]:
        """The outputs for `x`, at the last of `levels`. Only a surrogate reads `residual`."""
        runner, teacher = self.runner, self.teacher
        levels = runner.loop_levels[: int(position) + 1] if runner.loop_levels else levels
        outputs = runner.denoise(teacher.to_samples(x), levels, nfe, trajectory_ids)
        output_count = 1 + self.features.difference + runner.returns_raw_eps
        return list(map(teacher.to_coefficients, outputs[:output_count]))

    def _fit_step(
        self,
        calls: list[Call],
        trajectory_ids: range,
        target: Tensor,
        level: Level,
        perturbations: Sequence[float] = (),
    ) -> Fit:
        teacher = self.teacher
        x = calls[-1].x if calls else select_rows(teacher.noise, trajectory_ids)
        terms = _select_recent_terms(x, [call.outputs for call in calls])
        rounding = _select_recent_terms(0.0, [call.rounding for call in calls])
        if self.features.mean:
            terms.append(teacher.mean.expand_as(x))
            rounding.append(0.0)
        power = teacher.power.double().numpy()
        importance = (power / (power + teacher.get_noise_ratio(level) ** 2)) ** IMPORTANCE_EXPONENT
        # A trajectory that has diverged would otherwise determine the weights.
        residuals = calls[-1].residual.norm(dim=1) if calls[1:] else x.new_ones(len(x))
        return fit_weights(
            terms,
            target,
            teacher.band_widths,
            teacher.band_sizes,
            rounding,
            is_banded=self.features.bands,
            band_weights=importance / importance.max(),
            trajectory_weights=(residuals + residuals.median() + 1e-30).rsqrt(),
            perturbations=perturbations,
            # The newest difference has nearly the same information as the newest x0.
            ignored_terms=[2] if calls and calls[-1].outputs[1:] else [],
        )

    def _estimate_rounding(self, level: Level, x: Tensor, outputs: list[Tensor]) -> list[float]:
        weights = get_conversion(self.runner.prediction, self.runner.process, *level)
        on_x, on_output = map(float, weights.x0)
        element_count = len(x) * sum(self.teacher.band_sizes)
        variance = ROUNDING_ERROR**2 * float((outputs[0] - on_x * x).square().sum()) / element_count
        return [variance, variance / on_output**2][: len(outputs)]


def _select_recent_terms(x: Term, outputs: Sequence[Sequence[Term]]) -> list[Term]:
    """The last input, and all outputs of as many calls as the kernel takes."""
    return select_terms(x, outputs[-(MAX_HISTORY // len(outputs[0])) :] if outputs else [])
