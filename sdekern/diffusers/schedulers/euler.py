"""Euler's and Heun's methods in σ, where the sample is x0 + σ·ε, and Euler's on a flow."""

from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.schedulers.scheduling_edm_euler import EDMEulerSchedulerOutput
from diffusers.schedulers.scheduling_euler_ancestral_discrete import (
    EulerAncestralDiscreteSchedulerOutput,
)
from diffusers.schedulers.scheduling_euler_discrete import EulerDiscreteSchedulerOutput
from diffusers.schedulers.scheduling_flow_match_euler_discrete import (
    FlowMatchEulerDiscreteSchedulerOutput,
)
from diffusers.schedulers.scheduling_heun_discrete import HeunDiscreteSchedulerOutput
from diffusers.utils import logging
from torch import Tensor

from ..._util import allocate_like
from ..._util.sigmas import FLOAT16_SAFE_SIGMA, check_decreasing, check_float16_overflow
from ...plan import Linear, StepCompiler
from ...processes import make_ve_level, solve_output
from ...solvers.base import step_first_order
from ...solvers.first_order import step_ddim
from ...solvers.slopes import apply_churn, follow_slope, get_churn_factor
from .base import FusedScheduler, reject_loop_index
from .formulas import (
    NOISE,
    OUT,
    X,
    get_output_conversion,
    get_x0_clipping,
    history_symbol,
    make_flow_level,
    predict,
)
from .launch import Generators, Noise, allocate_sample_and_x0, launch, pack_output, promote_dtypes
from .tables import Timestep

_logger = logging.get_logger("diffusers.schedulers")


def scale_model_input(self: FusedScheduler, sample: Tensor, timestep: Timestep) -> Tensor:
    """Scale a sample to the input that the network expects.

    Args:
        sample: The current sample.
        timestep: The current entry of `timesteps`.

    Returns:
        `sample / sqrt(sigma² + 1)`.

    Raises:
        ValueError: If `timestep` is not in `timesteps`, or the run has ended.
    """
    sigmas, index = self._locate_step(timestep, lookahead=0)
    self.is_scale_input_called = True
    return sample / (sigmas[index] ** 2 + 1) ** 0.5


class EulerDiscreteScheduler(FusedScheduler, diffusers.EulerDiscreteScheduler):
    """`diffusers.EulerDiscreteScheduler` with each step in one kernel launch."""

    scale_model_input = scale_model_input

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        s_churn: float = 0.0,
        s_tmin: float = 0.0,
        s_tmax: float = float("inf"),
        s_noise: float = 1.0,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> EulerDiscreteSchedulerOutput | tuple[Tensor, Tensor]:
        """Take one Euler step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            s_churn: The total amount of churn. 0 adds no noise.
            s_tmin: The lowest sigma with churn.
            s_tmax: The highest sigma with churn.
            s_noise: The scale of the churn noise.
            generator: The source of the noise.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample and the predicted x0.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
            OverflowError: If a float16 sample overflows.
        """
        churn = (s_noise, s_churn, s_tmin, s_tmax) if s_churn else None
        next_x, x0 = _apply_step(self, model_output, timestep, sample, generator, churn)
        return (
            pack_output(EulerDiscreteSchedulerOutput, next_x, x0) if return_dict else (next_x, x0)
        )


class EulerAncestralDiscreteScheduler(FusedScheduler, diffusers.EulerAncestralDiscreteScheduler):
    """`diffusers.EulerAncestralDiscreteScheduler` with each step in one kernel launch."""

    scale_model_input = scale_model_input

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> EulerAncestralDiscreteSchedulerOutput | tuple[Tensor, Tensor]:
        """Take one ancestral Euler step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            generator: The source of the noise.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample and the predicted x0.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
            OverflowError: If a float16 sample overflows.
        """
        next_x, x0 = _apply_step(self, model_output, timestep, sample, generator, ancestral=True)
        return (
            pack_output(EulerAncestralDiscreteSchedulerOutput, next_x, x0)
            if return_dict
            else (next_x, x0)
        )


class EDMEulerScheduler(FusedScheduler, diffusers.EDMEulerScheduler):
    """`diffusers.EDMEulerScheduler` with each step in one kernel launch."""

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        s_churn: float = 0.0,
        s_tmin: float = 0.0,
        s_tmax: float = float("inf"),
        s_noise: float = 1.0,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
        pred_original_sample: Tensor | None = None,
    ) -> EDMEulerSchedulerOutput | tuple[Tensor, Tensor]:
        """Take one Euler step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            s_churn: The total amount of churn. 0 adds no noise.
            s_tmin: The lowest sigma with churn.
            s_tmax: The highest sigma with churn.
            s_noise: The scale of the churn noise.
            generator: The source of the noise.
            return_dict: Return an output object instead of a tuple.
            pred_original_sample: An x0 that replaces `model_output`. It selects diffusers' step.

        Returns:
            The next sample and the predicted x0.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
            OverflowError: If a float16 sample overflows.
        """
        if pred_original_sample is not None:
            rest = (s_churn, s_tmin, s_tmax, s_noise, generator, return_dict, pred_original_sample)
            return super().step(model_output, timestep, sample, *rest)
        churn = (s_noise, s_churn, s_tmin, s_tmax) if s_churn else None
        sigma_data = self._internal_dict.sigma_data
        next_x, x0 = _apply_step(self, model_output, timestep, sample, generator, churn, sigma_data)
        return pack_output(EDMEulerSchedulerOutput, next_x, x0) if return_dict else (next_x, x0)


def _apply_step(
    scheduler: FusedScheduler,
    out: Tensor,
    timestep: Timestep,
    x: Tensor,
    generator: Generators,
    churn: tuple[float, ...] | None = None,
    sigma_data: float | None = None,
    ancestral: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the next sample and x0. `churn` is (s_noise, s_churn, s_tmin, s_tmax)."""
    reject_loop_index(timestep)
    if not scheduler.is_scale_input_called:
        _logger.warning("step was called before scale_model_input, which the network needs.")
    sigmas, index = scheduler._locate_step(timestep)
    sigma = churned = sigmas[index]
    if churn:
        churned = _apply_churn(float(sigma), len(sigmas) - 1, *churn[1:])
    noise: Noise = None
    # The last ancestral step uses no noise, but diffusers advances the generator.
    if ancestral or (churn and churned > sigma):
        noise = scheduler._draw_noise(out, out.dtype, generator)
    dtype = out.dtype
    prediction_type = scheduler._internal_dict.prediction_type
    prediction_type = "sample" if prediction_type == "original_sample" else prediction_type
    x0 = allocate_like(
        x, dtype if prediction_type == "sample" else promote_dtypes(torch.float32, dtype)
    )
    # No caller has the noise tensor, and it is still in the CPU cache, so the result reuses it.
    next_x = noise if type(noise) is Tensor and x.is_contiguous() else allocate_like(x, dtype)
    s_noise = float(churn[0]) if churn else 0.0
    arguments = (
        (sigma, churned, sigmas[index + 1]),
        prediction_type,
        sigma_data,
        s_noise,
        ancestral,
    )
    next_x, x0 = launch(_euler_formula, arguments, x, out, (next_x, x0), noise)
    if type(churned) is float and churned > FLOAT16_SAFE_SIGMA:  # it is a tensor while traced
        check_float16_overflow(churned, x, next_x)
    scheduler._step_index = index + 1
    return next_x, x0


def _apply_churn(sigma: float, steps: int, churn: float, low: float, high: float) -> float:
    """Return sigma after churn. diffusers compares it with the range in float32."""
    with np.errstate(over="ignore"):
        inside = np.float32(low) <= np.float32(sigma) <= np.float32(high)
    return sigma * get_churn_factor(churn, steps) if inside and churn > 0 else sigma


def _euler_formula(
    step: StepCompiler,
    sigmas: tuple[float, float, float],
    prediction_type: str,
    sigma_data: float | None,
    s_noise: float,
    ancestral: bool,
) -> tuple[Linear, ...]:
    level, churned, next_level = map(make_ve_level, sigmas)
    if ancestral:
        check_decreasing(sigmas)
    # diffusers adds the churn after the network call, and converts v at the original sigma.
    x = apply_churn(X, level, churned, s_noise * NOISE)
    conversion_level = level if prediction_type == "v_prediction" and not sigma_data else churned
    prediction = step.predict(
        churned, get_output_conversion(prediction_type, conversion_level, sigma_data), x
    )
    if not churned.sigma:
        return x, prediction.x0
    prediction = prediction._replace(eps=(x - prediction.x0) / churned.sigma)
    return step_ddim(prediction, next_level, float(ancestral), NOISE), prediction.x0


class HeunDiscreteScheduler(FusedScheduler, diffusers.HeunDiscreteScheduler):
    """`diffusers.HeunDiscreteScheduler` with each step in one kernel launch."""

    scale_model_input = scale_model_input
    # The last two are None whenever `dt` is.
    dt: float | None
    sample: Any
    prev_derivative: Any

    def _init_step_index(self, timestep: Timestep) -> None:
        super()._init_step_index(timestep)
        # Each later timestep is listed twice, and a run can only start from the second.
        if self._begin_index is None:
            self._step_index += self._step_index % 2

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        return_dict: bool = True,
    ) -> HeunDiscreteSchedulerOutput | tuple[Tensor, Tensor]:
        """Take one Heun predictor or corrector step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample and the predicted x0.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
            OverflowError: If a float16 sample overflows.
        """
        sigmas, index = self._locate_step(timestep)
        config = self._internal_dict
        sigma = sigmas[index]
        prediction_type = config.prediction_type
        out = model_output
        clipping = get_x0_clipping(config, thresholds=False)
        outputs = allocate_sample_and_x0(sample, out, prediction_type == "sample")
        if self.dt is None:
            arguments = (sigma, sigmas[index + 1], False, prediction_type)
            outputs += (allocate_like(sample, promote_dtypes(torch.float32, outputs[0].dtype)),)
            next_x, x0, slope = launch(
                _heun_formula, arguments, sample, out, outputs, None, clipping
            )
            self.dt = sigmas[index + 1] - sigma
            self.sample = sample
            self.prev_derivative = slope
        else:
            arguments = (sigmas[index - 1], sigma, True, prediction_type)
            buffers = (self.sample, self.prev_derivative)
            next_x, x0 = launch(
                _heun_formula, arguments, sample, out, outputs, None, clipping, buffers
            )
            self.dt = self.sample = self.prev_derivative = None
        if type(sigma) is float:  # it is a tensor while traced
            check_float16_overflow(sigma, sample, next_x)
        self._step_index = index + 1
        return pack_output(HeunDiscreteSchedulerOutput, next_x, x0) if return_dict else (next_x, x0)


def _heun_formula(
    step: StepCompiler, sigma: float, next_sigma: float, is_corrector: bool, prediction_type: str
) -> tuple[Linear, ...]:
    level, next_level = map(make_ve_level, (sigma, next_sigma))
    prediction = predict(step, next_level if is_corrector else level, prediction_type)
    if is_corrector:
        return follow_slope(
            history_symbol(0), level, next_level, (history_symbol(1) + prediction.eps) / 2, 0.0
        ), prediction.x0
    return follow_slope(X, level, next_level, prediction.eps, 0.0), prediction.x0, prediction.eps


class FlowMatchEulerDiscreteScheduler(FusedScheduler, diffusers.FlowMatchEulerDiscreteScheduler):
    """`diffusers.FlowMatchEulerDiscreteScheduler` with each step in one kernel launch."""

    def scale_model_input(self, sample: Tensor, timestep: Timestep | None = None) -> Tensor:
        """Return `sample`. `BriaPipeline` calls this on every class but diffusers' own.

        Args:
            sample: The current sample.
            timestep: Ignored.

        Returns:
            `sample`, unchanged.
        """
        return sample

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        s_churn: float = 0.0,
        s_tmin: float = 0.0,
        s_tmax: float = float("inf"),
        s_noise: float = 1.0,
        generator: torch.Generator | None = None,
        per_token_timesteps: Tensor | None = None,
        return_dict: bool = True,
    ) -> FlowMatchEulerDiscreteSchedulerOutput | tuple[Tensor]:
        """Take one Euler step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            s_churn: Ignored, as in diffusers.
            s_tmin: Ignored, as in diffusers.
            s_tmax: Ignored, as in diffusers.
            s_noise: Ignored, as in diffusers.
            generator: The source of the noise.
            per_token_timesteps: A timestep for each token. It selects diffusers' step.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
        """
        if per_token_timesteps is not None:
            rest = (s_churn, s_tmin, s_tmax, s_noise, generator, per_token_timesteps, return_dict)
            return super().step(model_output, timestep, sample, *rest)
        reject_loop_index(timestep)
        sigmas, index = self._locate_step(timestep)
        stochastic = self._internal_dict.stochastic_sampling
        noise = None
        if stochastic:
            noise = self._draw_noise(sample, torch.float32, generator)
        arguments = (sigmas[index], sigmas[index + 1], stochastic)
        outputs = (allocate_like(sample, model_output.dtype),)
        (next_x,) = launch(_flow_euler_formula, arguments, sample, model_output, outputs, noise)
        self._step_index = index + 1
        return (
            pack_output(FlowMatchEulerDiscreteSchedulerOutput, next_x) if return_dict else (next_x,)
        )


def _flow_euler_formula(
    step: StepCompiler, sigma: float, next_sigma: float, stochastic: bool
) -> tuple[Linear]:
    level, next_level = map(make_flow_level, (sigma, next_sigma))
    if not stochastic:
        return (follow_slope(X, level, next_level, OUT, sigma_weight=1.0),)
    prediction = step.predict(level, solve_output(level.alpha, level.sigma, -1.0, 1.0))
    return (step_first_order(prediction._replace(eps=NOISE), next_level),)
