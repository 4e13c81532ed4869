"""The schedulers that draw independent noise at each step: DDPM, LCM and the VE SDE."""

from functools import lru_cache
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.schedulers.scheduling_ddpm import DDPMSchedulerOutput
from diffusers.schedulers.scheduling_lcm import LCMSchedulerOutput
from diffusers.schedulers.scheduling_sde_ve import SdeVeOutput
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import kernels
from ..._util import allocate_like, flatten_samples
from ...kernels import Distribution, get_arithmetic_dtype
from ...plan import Linear, Prediction, StepCompiler
from ...processes import get_output_weights, make_ve_level, solve_output
from ...solvers.base import step_first_order
from ...solvers.first_order import LearnedNoise, compute_ddpm_mean, compute_ddpm_stds, step_langevin
from .base import AlphaCumprods, FusedScheduler, check_timesteps_set
from .formulas import NOISE, X, compile_coefficients, get_x0_clipping, make_vp_level, predict
from .launch import (
    allocate_sample_and_x0,
    draw_noise_key,
    launch,
    pack_output,
    promote_dtypes,
    split_variance,
)
from .tables import Table, Timestep, find_index, on_host

_LEARNED_VARIANCE_TYPES = ("learned", "learned_range")
_MIN_DEVIATION = 1e-10  # as in diffusers; it keeps the logarithm finite


class DDPMScheduler(FusedScheduler, diffusers.DDPMScheduler):
    """`diffusers.DDPMScheduler` with each step in one kernel launch."""

    _final_alpha_attribute = "one"

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> DDPMSchedulerOutput | tuple[Tensor, Tensor]:
        """Take one DDPM step.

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
        """
        config = self._internal_dict
        grid = self._host_tables.get_table("timesteps", self.timesteps)
        time, index = grid.find(timestep)
        next_time = time - 1
        if self.custom_timesteps or self.num_inference_steps:
            next_time = on_host(_get_next_time)(grid.values, time, index)
        alpha_cumprods = self._get_alpha_cumprods(time, next_time)
        variance_type = config.variance_type
        variance = noise = None
        if self.variance_type in _LEARNED_VARIANCE_TYPES:
            model_output, variance = split_variance(model_output, sample)
        if time > 0:
            noise = self._draw_noise(model_output, model_output.dtype, generator)
            if variance_type in _LEARNED_VARIANCE_TYPES:
                noise = _scale_learned_noise(noise, variance, variance_type, alpha_cumprods)
        arguments = (alpha_cumprods, config.prediction_type, variance_type, noise is not None)
        outputs = allocate_sample_and_x0(sample, model_output, config.prediction_type == "sample")
        next_x, x0 = launch(
            _ddpm_formula, arguments, sample, model_output, outputs, noise, get_x0_clipping(config)
        )
        return pack_output(DDPMSchedulerOutput, next_x, x0) if return_dict else (next_x, x0)


def _get_next_time(grid: Table, time: float, index: int | None) -> float:
    if index is None and (index := find_index(grid, time)) is None:
        raise ValueError(f"timestep {time} is not in scheduler.timesteps. Pass one of its entries.")
    return grid[index + 1] if index + 1 < len(grid) else -1


def _scale_learned_noise(
    noise: Any, variance: Tensor | None, variance_type: str, alpha_cumprods: AlphaCumprods
) -> Tensor:
    if variance is None:
        raise ValueError(
            f"variance_type={variance_type!r} needs a model_output with twice the sample's "
            "channels. Use a fixed variance_type for this network."
        )
    if not isinstance(noise, Tensor):
        noise = kernels.fill(Distribution.NORMAL, variance.shape, noise, device=variance.device)
    noise = noise.to(get_arithmetic_dtype(variance.dtype))
    if variance_type == "learned":
        return (noise * variance.sqrt()).to(variance.dtype)
    return LearnedNoise(*on_host(_compute_deviations, 2)(alpha_cumprods))(noise, variance).to(
        variance.dtype
    )


def _compute_deviations(alpha_cumprods: AlphaCumprods) -> list[float]:
    deviations = compute_ddpm_stds(*map(make_vp_level, alpha_cumprods))
    return [max(deviation, _MIN_DEVIATION) for deviation in deviations]


def _ddpm_formula(
    step: StepCompiler,
    alpha_cumprods: AlphaCumprods,
    prediction_type: str,
    variance_type: str,
    noisy: bool,
) -> tuple[Linear, ...]:
    level, next_level = map(make_vp_level, alpha_cumprods)
    prediction = predict(step, level, prediction_type)
    small, large = compute_ddpm_stds(level, next_level)
    deviation = large if variance_type in ("fixed_large", "fixed_large_log") else small
    if variance_type in _LEARNED_VARIANCE_TYPES:
        deviation = 1.0  # the noise is already scaled
    return compute_ddpm_mean(prediction, next_level) + noisy * deviation * NOISE, prediction.x0


class LCMScheduler(FusedScheduler, diffusers.LCMScheduler):
    """`diffusers.LCMScheduler` with each step in one kernel launch."""

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> LCMSchedulerOutput | tuple[Tensor, Tensor]:
        """Take one latent consistency step.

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
        """
        check_timesteps_set(self.num_inference_steps)
        config = self._internal_dict
        times, index = self._locate_step(timestep, "timesteps", 0)
        time = self._host_tables.get_table("timesteps", self.timesteps).find(timestep)[0]
        alpha_cumprods = self._get_alpha_cumprods(
            time, times[index + 1] if index + 1 < len(times) else time
        )
        outputs = allocate_sample_and_x0(sample, model_output, False)
        noise = None
        if index != self.num_inference_steps - 1:
            noise = self._draw_noise(model_output, outputs[0].dtype, generator)
        scalings = self.get_scalings_for_boundary_condition_discrete(time)
        arguments = (alpha_cumprods, config.prediction_type, *scalings, noise is not None)
        next_x, x0 = launch(
            _lcm_formula, arguments, sample, model_output, outputs, noise, get_x0_clipping(config)
        )
        self._step_index = index + 1
        return pack_output(LCMSchedulerOutput, next_x, x0) if return_dict else (next_x, x0)


def _lcm_formula(
    step: StepCompiler,
    alpha_cumprods: AlphaCumprods,
    prediction_type: str,
    x_weight: float,
    x0_weight: float,
    noisy: bool,
) -> tuple[Linear, ...]:
    level, next_level = map(make_vp_level, alpha_cumprods)
    prediction = predict(step, level, prediction_type)
    denoised = x_weight * X + x0_weight * prediction.x0
    return step_first_order(
        prediction._replace(x0=denoised, eps=NOISE), next_level
    ) if noisy else denoised, denoised


class ScoreSdeVeScheduler(FusedScheduler, diffusers.ScoreSdeVeScheduler):
    """`diffusers.ScoreSdeVeScheduler` with fused steps. torch.compile traces diffusers' steps."""

    add_noise = diffusers.ScoreSdeVeScheduler.add_noise  # it already computes in float32

    def step_pred(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> SdeVeOutput | tuple[Tensor, Tensor]:
        """Take one reverse-diffusion predictor step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            generator: The source of the noise.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample and its mean.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
        """
        check_timesteps_set(self.timesteps)
        if is_dynamo_compiling() or (isinstance(timestep, Tensor) and timestep.numel() > 1):
            return super().step_pred(model_output, timestep, sample, generator, return_dict)
        grid = self._host_tables.get_table("timesteps", self.timesteps)
        sigmas = self._host_tables.get_table("discrete_sigmas", self.discrete_sigmas).values
        # In float32, because the truncation must give the same index as in diffusers.
        index = int(np.float32(grid.find(timestep)[0]) * np.float32(len(grid.values) - 1))
        if not 0 <= index < len(sigmas):
            raise ValueError(
                f"timestep {timestep} selects entry {index} of {len(sigmas)} sigmas: "
                "call set_sigmas with the step count that set_timesteps was supplied_noise."
            )
        levels = (sigmas[index], sigmas[index - 1] if index else 0.0)
        noise = self._draw_noise(sample, sample.dtype, generator)
        dtype = _get_result_dtype(sample, model_output)
        outputs = (allocate_like(sample, dtype), allocate_like(sample, dtype))
        next_x, mean = launch(_predictor_formula, levels, sample, model_output, outputs, noise)
        return pack_output(SdeVeOutput, next_x, mean) if return_dict else (next_x, mean)

    def step_correct(
        self,
        model_output: Tensor,
        sample: Tensor,
        generator: torch.Generator | None = None,
        return_dict: bool = True,
    ) -> SchedulerOutput | tuple[Tensor]:
        """Take one Langevin corrector step.

        Args:
            model_output: The network's output for `sample`.
            sample: The current sample.
            generator: The source of the noise.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample.

        Raises:
            ValueError: If the tensors' shapes differ.
        """
        check_timesteps_set(self.timesteps)
        # Coefficients on the device are float64, which MPS lacks.
        if is_dynamo_compiling() or sample.is_mps:
            return super().step_correct(model_output, sample, generator, return_dict)
        if self.kernel_noise:
            key = draw_noise_key(generator, sample)
            z = kernels.fill(Distribution.NORMAL, sample.shape, key, device=sample.device)
        else:
            z = randn_tensor(sample.shape, generator=generator).to(sample.device)
        dtype = _get_result_dtype(sample, model_output)
        noise_norm = flatten_samples(z).norm(dim=1, dtype=dtype).mean()
        score_norm = flatten_samples(model_output).norm(dim=1, dtype=dtype).mean()
        root_step = 2 * self._internal_dict.snr * noise_norm / score_norm
        # The step size stays on the device, so the coefficients are computed there.
        unit_coefficients, powers = _get_corrector_coefficients(sample.device)
        coefficients = unit_coefficients * root_step**powers
        (next_x,) = kernels.step(
            coefficients, sample, model_output, (allocate_like(sample, dtype),), (z,)
        )
        return pack_output(SchedulerOutput, next_x) if return_dict else (next_x,)


def _get_result_dtype(sample: Tensor, model_output: Tensor) -> torch.dtype:
    return promote_dtypes(torch.float32, promote_dtypes(sample.dtype, model_output.dtype))


def _predict_from_score(step: StepCompiler, sigma: float) -> Prediction:
    weights = solve_output(1.0, sigma, *get_output_weights("score", 1.0, sigma))
    return step.predict(make_ve_level(sigma), weights)


def _predictor_formula(step: StepCompiler, sigma: float, next_sigma: float) -> tuple[Linear, ...]:
    prediction = _predict_from_score(step, sigma)
    next_level = make_ve_level(next_sigma)
    mean = compute_ddpm_mean(prediction, next_level)
    return mean + compute_ddpm_stds(prediction.level, next_level)[1] * NOISE, mean


def _corrector_formula(step: StepCompiler, size: float) -> tuple[Linear]:
    return (step_langevin(_predict_from_score(step, 1.0), size, NOISE),)


@lru_cache
def _get_corrector_coefficients(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the coefficients of a Langevin step of size η = 1, and the power of √η in each."""
    rows = [
        compile_coefficients(_corrector_formula, (size,), (), 0, True)[0] for size in (1.0, 4.0)
    ]
    with torch.inference_mode(False):
        unit, doubled = torch.tensor(rows, dtype=torch.float64)
        return unit.to(device), (doubled / unit).log2().nan_to_num(0.0).to(device)
