"""DPM-Solver and UniPC, whose history is buffers in `model_outputs`.

Either can extrapolate ε instead of x0. Since x = α·x0 + σ·ε is symmetric, that is the same solver
with α and σ, and x0 and ε, exchanged.
"""

import math
from collections.abc import Sequence

import diffusers
import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from ..._util.sigmas import check_decreasing
from ...kernels import MAX_HISTORY
from ...plan import ZERO, Linear, Prediction, StepCompiler
from ...processes import Conversion, Level, make_ve_level, solve_output
from ...solvers.base import get_log_step
from ...solvers.exponential import (
    compute_dpmpp_differences,
    select_usable_history,
    step_dpmpp,
    step_unipc,
)
from .base import FusedScheduler, check_timesteps_set
from .formulas import (
    NOISE,
    X,
    get_output_conversion,
    get_x0_clipping,
    history_symbol,
    make_flow_level,
)
from .launch import (
    Generators,
    Noise,
    allocate_sample_and_history,
    launch,
    pack_output,
    promote_dtypes,
    split_variance,
)
from .tables import Timestep

# The prediction type, whether the sigmas are those of a flow, and EDM's sigma_data.
OutputSpec = tuple[str, bool, float | None]

_STOCHASTIC_ALGORITHMS = ("sde-dpmsolver", "sde-dpmsolver++")
_LOWER_ORDER_FINAL_STEPS = 15  # below this many, lower_order_final applies
_MAX_ORDER = MAX_HISTORY - 2  # leaves buffers for the last sample and a thresholded x0


class DPMSolverMultistepScheduler(FusedScheduler, diffusers.DPMSolverMultistepScheduler):
    """`diffusers.DPMSolverMultistepScheduler` with each step in one kernel launch."""

    def _prepare_tables(self) -> None:
        super()._prepare_tables()
        if self._internal_dict.algorithm_type in _STOCHASTIC_ALGORITHMS:
            # diffusers appends the last entry, which may slightly exceed a fine flow grid's end.
            check_decreasing(self._host_tables.get_table("sigmas", self.sigmas).values[:-1])

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        generator: torch.Generator | None = None,
        variance_noise: Tensor | None = None,
        return_dict: bool = True,
    ) -> SchedulerOutput | tuple[Tensor]:
        """Take one DPM-Solver step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            generator: The source of the noise.
            variance_noise: Standard normal noise to use instead of a draw.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
        """
        config = self._internal_dict
        dtype = model_output.dtype
        prediction_type = config.prediction_type
        if prediction_type == "epsilon" and config.variance_type in ("learned", "learned_range"):
            model_output = split_variance(model_output, sample)[0]
        noise: Noise = None
        if config.algorithm_type in _STOCHASTIC_ALGORITHMS:
            if variance_noise is None:
                noise = self._draw_noise(model_output, torch.float32, generator)
            else:
                noise = variance_noise.to(model_output.device)
        if sample.dtype is not dtype and not self._keeps_output():
            dtype = promote_dtypes(sample.dtype, dtype)
        output_spec = (prediction_type, config.use_flow_sigmas, None)
        next_x = _apply_step(self, model_output, timestep, sample, dtype, noise, output_spec)
        return pack_output(SchedulerOutput, next_x) if return_dict else (next_x,)

    def _keeps_output(self) -> bool:
        """Whether diffusers uses the model output unconverted, and so returns its dtype."""
        config = self._internal_dict
        if config.algorithm_type.endswith("++"):
            return config.prediction_type == "sample"
        return config.prediction_type == "epsilon" and not config.thresholding


class EDMDPMSolverMultistepScheduler(FusedScheduler, diffusers.EDMDPMSolverMultistepScheduler):
    """`diffusers.EDMDPMSolverMultistepScheduler` with each step in one kernel launch."""

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        generator: Generators = None,
        return_dict: bool = True,
    ) -> SchedulerOutput | tuple[Tensor]:
        """Take one DPM-Solver++ step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            generator: The source of the noise.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
        """
        config = self._internal_dict
        dtype = promote_dtypes(sample.dtype, model_output.dtype)
        noise = None
        if config.algorithm_type in _STOCHASTIC_ALGORITHMS:
            noise = self._draw_noise(model_output, dtype, generator)
        output_spec = (config.prediction_type, False, config.sigma_data)
        next_x = _apply_step(self, model_output, timestep, sample, dtype, noise, output_spec)
        return pack_output(SchedulerOutput, next_x) if return_dict else (next_x,)


def _apply_step(
    scheduler: FusedScheduler,
    out: Tensor,
    timestep: Timestep,
    x: Tensor,
    dtype: torch.dtype,
    noise: Noise,
    output_spec: OutputSpec,
) -> Tensor:
    check_timesteps_set(scheduler.num_inference_steps)
    sigmas, index = scheduler._locate_step(timestep)
    config = scheduler._internal_dict
    steps = scheduler.timesteps.numel()
    history_length = min(config.solver_order - 1, scheduler.lower_order_nums, index, 2)
    if config.lower_order_final and steps < _LOWER_ORDER_FINAL_STEPS:
        history_length = max(0, min(history_length, steps - index - 1))
    elif index == steps - 1 and (config.euler_at_final or config.final_sigmas_type == "zero"):
        history_length = 0
    levels = tuple(sigmas[index - history_length : index + 2])
    arguments = (levels, config.algorithm_type, config.solver_type, output_spec)
    outputs = allocate_sample_and_history(x, dtype)
    buffers = scheduler.model_outputs[-history_length:] if history_length else ()
    clipping = get_x0_clipping(config, clips=False)
    next_x, converted = launch(
        _dpm_solver_formula, arguments, x, out, outputs, noise, clipping, buffers
    )
    _append_history(scheduler, converted, index)
    return next_x


def _dpm_solver_formula(
    step: StepCompiler,
    sigmas: Sequence[float],
    algorithm: str,
    solver_type: str,
    output_spec: OutputSpec,
) -> tuple[Linear, ...]:
    history, next_level = _build_predictions(step, sigmas, algorithm.endswith("++"), *output_spec)
    prediction = history[0]
    eta = float(algorithm == "sde-dpmsolver++")
    if not sigmas[-2]:
        return X, prediction.x0
    next_x = step_dpmpp(history, next_level, eta, NOISE, solver_type == "midpoint", curvature=0.5)
    if eta and len(select_usable_history(history, next_level)) == 3:
        # In diffusers, this variant's weight on the second difference is lower by 1.
        next_x -= next_level.alpha * compute_dpmpp_differences(history, next_level)[1]
    elif algorithm == "sde-dpmsolver":
        # The reverse SDE has twice the ODE's drift along ε. α and σ are exchanged here.
        level = prediction.level
        variance = math.expm1(-2 * get_log_step(level, next_level)) if next_level.alpha else 0.0
        noise = next_level.alpha * math.sqrt(max(0.0, variance)) * NOISE
        next_x = 2 * next_x - next_level.sigma / level.sigma * X + noise
    return next_x, prediction.x0


class UniPCMultistepScheduler(FusedScheduler, diffusers.UniPCMultistepScheduler):
    """`diffusers.UniPCMultistepScheduler` with each step in one kernel launch."""

    last_sample: Tensor | None
    this_order: int
    timestep_list: list[Timestep | None]

    def step(
        self, model_output: Tensor, timestep: Timestep, sample: Tensor, return_dict: bool = True
    ) -> SchedulerOutput | tuple[Tensor]:
        """Take one UniPC step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
        """
        check_timesteps_set(self.num_inference_steps)
        sigmas, index = self._locate_step(timestep)
        config = self._internal_dict
        if self.solver_p is not None or config.solver_order > _MAX_ORDER:
            return super().step(model_output, timestep, sample, return_dict)
        correction = 0
        if self.last_sample is not None and index - 1 not in self.disable_corrector:
            correction = min(self.this_order, index)
        order = min(config.solver_order, self.lower_order_nums + 1, index + 1)
        if config.lower_order_final:
            order = max(1, min(order, self.timesteps.numel() - index))
        history_length = max(correction, order - 1)
        predicts_x0 = self.predict_x0
        output_spec = (config.prediction_type, config.use_flow_sigmas, None)
        levels = tuple(sigmas[index - history_length : index + 2])
        arguments = (levels, correction, order, config.solver_type, predicts_x0, output_spec)
        clipping = get_x0_clipping(config, clips=False) if predicts_x0 else ()

        buffers = self.model_outputs[-history_length:] if history_length else []
        if correction:
            buffers.append(self.last_sample)
        outputs = allocate_sample_and_history(sample, sample.dtype)
        outputs += (torch.empty_like(outputs[1]),)
        next_x, converted, self.last_sample = launch(
            _unipc_formula, arguments, sample, model_output, outputs, None, clipping, buffers
        )
        self.this_order = order
        self.timestep_list = [*self.timestep_list[1:], timestep]
        _append_history(self, converted, index)
        return pack_output(SchedulerOutput, next_x) if return_dict else (next_x,)


def _unipc_formula(
    step: StepCompiler,
    sigmas: Sequence[float],
    correction: int,
    order: int,
    variant: str,
    predicts_x0: bool,
    output_spec: OutputSpec,
) -> tuple[Linear, ...]:
    history, next_level = _build_predictions(step, sigmas, predicts_x0, *output_spec)
    prediction = history[0]
    x = X
    if correction and sigmas[-3]:
        last_sample = history_symbol(len(history) - 1)
        x = step_unipc(
            last_sample, history[1 : 1 + correction], prediction.level, prediction, variant
        )
    next_x = step_unipc(x, history[:order], next_level, None, variant) if sigmas[-2] else x
    return next_x, prediction.x0, x


def _append_history(scheduler: FusedScheduler, converted: Tensor, index: int) -> None:
    history = scheduler.model_outputs
    history.append(converted)
    del history[0]
    if scheduler.lower_order_nums < len(history):
        scheduler.lower_order_nums += 1
    scheduler._step_index = index + 1


def _build_predictions(
    step: StepCompiler,
    sigmas: Sequence[float],
    predicts_x0: bool,
    prediction_type: str,
    flow: bool,
    sigma_data: float | None,
) -> tuple[list[Prediction], Level]:
    """Return the predictions, newest first, and the next noise level.

    `sigmas` ends with the current and the next sigma. Earlier predictions are the first history
    buffers, oldest first. Without `predicts_x0`, α is exchanged with σ, and x0 with ε.
    """
    if sigma_data:
        *earlier, level, next_level = map(make_ve_level, sigmas)
        prediction = step.predict(level, get_output_conversion(prediction_type, level, sigma_data))
    else:
        *earlier, level, next_level = (_make_level(sigma, flow) for sigma in sigmas)
        prediction = step.predict(
            level, _get_multistep_conversion(prediction_type, level, flow, predicts_x0)
        )
    if not predicts_x0:
        *earlier, level, next_level = (Level(t, s, a) for t, a, s in (*earlier, level, next_level))
        prediction = Prediction(level, prediction.x, prediction.eps, prediction.x0, prediction.x0)
    history = [
        Prediction(earlier_level, ZERO, history_symbol(n), ZERO, ZERO)
        for n, earlier_level in enumerate(earlier)
    ]
    return [prediction, *reversed(history)], next_level


def _make_level(sigma: float, flow: bool) -> Level:
    if not flow:
        norm = math.hypot(1, sigma)
        return Level(sigma, 1 / norm, sigma / norm)
    if sigma > 1:
        raise ValueError(
            f"With use_flow_sigmas, sigmas must be at most 1, got {sigma:g}. "
            "Disable use_karras_sigmas, use_exponential_sigmas and use_beta_sigmas."
        )
    return make_flow_level(sigma)


def _get_multistep_conversion(
    prediction_type: str, level: Level, flow: bool, predicts_x0: bool
) -> Conversion:
    """Convert as diffusers does: by prediction type, even if the sigmas do not match it."""
    time, alpha, sigma = level
    if prediction_type == "flow_prediction" and time:
        # The output is (x - x0)/time.
        return solve_output(alpha, sigma, (alpha - 1) / time, sigma / time)
    if prediction_type == "v_prediction" and flow and 0 < time < 1:
        # It takes x0 = α·x - σ·output, or else ε = σ·x + α·output.
        if predicts_x0:
            return solve_output(alpha, sigma, (alpha**2 - 1) / sigma, alpha)
        return solve_output(alpha, sigma, -sigma, (1 - sigma**2) / alpha)
    return get_output_conversion(
        "epsilon" if prediction_type == "flow_prediction" else prediction_type, level
    )
