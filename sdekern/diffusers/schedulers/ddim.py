"""DDIM, its inverse, its CogVideoX variants, and PNDM."""

from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from diffusers.schedulers.scheduling_ddim import DDIMSchedulerOutput
from diffusers.schedulers.scheduling_ddim_cogvideox import (
    DDIMSchedulerOutput as CogVideoXDDIMSchedulerOutput,
)
from diffusers.schedulers.scheduling_ddim_inverse import (
    DDIMSchedulerOutput as DDIMInverseSchedulerOutput,
)
from diffusers.schedulers.scheduling_dpm_cogvideox import (
    DDIMSchedulerOutput as CogVideoXDPMSchedulerOutput,
)
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from ..._util import allocate_like
from ...plan import ZERO, Linear, Prediction, StepCompiler, weighted_sum
from ...solvers.base import step_first_order
from ...solvers.exponential import step_dpmpp
from ...solvers.first_order import step_ddim
from ...solvers.slopes import ADAMS_BASHFORTH
from .base import AlphaCumprods, FusedScheduler, check_timesteps_set
from .formulas import (
    NOISE,
    OUT,
    get_output_conversion,
    get_x0_clipping,
    history_symbol,
    make_vp_level,
    predict,
)
from .launch import (
    Noise,
    allocate_sample_and_history,
    allocate_sample_and_x0,
    launch,
    pack_output,
    promote_dtypes,
)
from .tables import Table, Timestep, find_index, on_host

_RUNGE_KUTTA_WEIGHTS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)
_WARM_UP_STEPS = 3


class DDIMScheduler(FusedScheduler, diffusers.DDIMScheduler):
    """`diffusers.DDIMScheduler` with each step in one kernel launch."""

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool = False,
        generator: torch.Generator | None = None,
        variance_noise: Tensor | None = None,
        return_dict: bool = True,
    ) -> DDIMSchedulerOutput | tuple[Tensor, Tensor]:
        """Take one DDIM step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            eta: The noise scale: 0 is deterministic, and 1 is DDPM's posterior.
            use_clipped_model_output: Recompute ε from the clipped x0.
            generator: The source of the noise.
            variance_noise: Standard normal noise to use instead of a draw.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample and the predicted x0.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
        """
        config = self._internal_dict
        alpha_cumprods = self._get_alpha_cumprods(*_get_step_times(self, timestep))
        noise: Noise = None
        if eta > 0:
            if variance_noise is None:
                noise = self._draw_noise(model_output, model_output.dtype, generator)
            elif generator is None:
                noise = variance_noise
            else:
                raise ValueError("Got both generator and variance_noise. Pass only one of them.")
        arguments = (alpha_cumprods, config.prediction_type, float(eta), use_clipped_model_output)
        supplied_noise = variance_noise if eta > 0 else None
        outputs = allocate_sample_and_x0(
            sample, model_output, config.prediction_type == "sample", supplied_noise
        )
        next_x, x0 = launch(
            _ddim_formula, arguments, sample, model_output, outputs, noise, get_x0_clipping(config)
        )
        return pack_output(DDIMSchedulerOutput, next_x, x0) if return_dict else (next_x, x0)


class DDIMInverseScheduler(FusedScheduler, diffusers.DDIMInverseScheduler):
    """`diffusers.DDIMInverseScheduler` with each step in one kernel launch."""

    _final_alpha_attribute = "initial_alpha_cumprod"

    def step(
        self, model_output: Tensor, timestep: Timestep, sample: Tensor, return_dict: bool = True
    ) -> DDIMInverseSchedulerOutput | tuple[Tensor, Tensor]:
        """Take one inverse DDIM step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample and the predicted x0.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
        """
        config = self._internal_dict
        alpha_cumprods = self._get_alpha_cumprods(*_get_step_times(self, timestep, -1))
        arguments = (alpha_cumprods, config.prediction_type)
        clipping = get_x0_clipping(config, thresholds=False)
        outputs = allocate_sample_and_x0(sample, model_output, config.prediction_type == "sample")
        next_x, x0 = launch(
            _inverse_formula, arguments, sample, model_output, outputs, None, clipping
        )
        return pack_output(DDIMInverseSchedulerOutput, next_x, x0) if return_dict else (next_x, x0)


def _ddim_formula(
    step: StepCompiler,
    alpha_cumprods: AlphaCumprods,
    prediction_type: str,
    eta: float = 0.0,
    eps_from_clipped: bool = False,
) -> tuple[Linear, ...]:
    level, next_level = map(make_vp_level, alpha_cumprods)
    prediction = predict(step, level, prediction_type)
    if not eps_from_clipped:
        prediction = prediction._replace(eps=prediction.raw_eps)
    return step_ddim(prediction, next_level, abs(eta), (eta > 0) * NOISE), prediction.x0


def _inverse_formula(
    step: StepCompiler, alpha_cumprods: AlphaCumprods, prediction_type: str
) -> tuple[Linear, ...]:
    end, start = alpha_cumprods
    # ε is undefined at zero noise, so it is computed at the timestep that the network received.
    start = end if start == 1 and prediction_type == "sample" else start
    return _ddim_formula(step, (start, end), prediction_type)


class CogVideoXDDIMScheduler(FusedScheduler, diffusers.CogVideoXDDIMScheduler):
    """`diffusers.CogVideoXDDIMScheduler` with each step in one kernel launch."""

    def step(
        self,
        model_output: Tensor,
        timestep: Timestep,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool = False,
        generator: torch.Generator | None = None,
        variance_noise: Tensor | None = None,
        return_dict: bool = True,
    ) -> CogVideoXDDIMSchedulerOutput | tuple[Tensor, Tensor]:
        """Take one DDIM step.

        Args:
            model_output: The network's output for `sample`.
            timestep: The current entry of `timesteps`.
            sample: The current sample.
            eta: Ignored, as in diffusers.
            use_clipped_model_output: Ignored, as in diffusers.
            generator: Ignored, as in diffusers.
            variance_noise: Ignored, as in diffusers.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample and the predicted x0.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
        """
        prediction_type = self._internal_dict.prediction_type
        alpha_cumprods = self._get_alpha_cumprods(
            *_get_step_times(self, timestep, use_upstream_stride=True)
        )
        outputs = allocate_sample_and_x0(sample, model_output, prediction_type == "sample")
        next_x, x0 = launch(
            _ddim_formula, (alpha_cumprods, prediction_type), sample, model_output, outputs
        )
        return (
            pack_output(CogVideoXDDIMSchedulerOutput, next_x, x0) if return_dict else (next_x, x0)
        )


class CogVideoXDPMScheduler(FusedScheduler, diffusers.CogVideoXDPMScheduler):
    """`diffusers.CogVideoXDPMScheduler` with each step in one kernel launch."""

    def step(
        self,
        model_output: Tensor,
        old_pred_original_sample: Tensor | None,
        timestep: Timestep,
        timestep_back: Timestep | None,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool = False,
        generator: torch.Generator | None = None,
        variance_noise: Tensor | None = None,
        return_dict: bool = False,
    ) -> CogVideoXDPMSchedulerOutput | tuple[Tensor, Tensor]:
        """Take one SDE DPM-Solver++ step.

        Args:
            model_output: The network's output for `sample`.
            old_pred_original_sample: The x0 of the previous step, or None at the first.
            timestep: The current entry of `timesteps`.
            timestep_back: The timestep of the previous step, or None at the first.
            sample: The current sample.
            eta: Ignored, as in diffusers.
            use_clipped_model_output: Ignored, as in diffusers.
            generator: The source of the noise.
            variance_noise: Ignored, as in diffusers.
            return_dict: Return an output object instead of a tuple.

        Returns:
            The next sample and the predicted x0.

        Raises:
            ValueError: If `timestep` is invalid in this run, or the tensors' shapes differ.
        """
        config = self._internal_dict
        time, next_time = _get_step_times(self, timestep, use_upstream_stride=True)
        noise = self._draw_noise(sample, sample.dtype, generator)
        buffers = []
        previous_alpha_cumprod = None
        is_last = time < config.num_train_timesteps // self.num_inference_steps
        if old_pred_original_sample is not None and timestep_back is not None and not is_last:
            buffers = [old_pred_original_sample]
            time_back = self._host_tables.get_table("timesteps", self.timesteps).find(
                timestep_back
            )[0]
            previous_alpha_cumprod = self._get_alpha_cumprods(time_back, 0)[0]
            if not self.kernel_noise:  # diffusers discards its first draw
                noise = self._draw_noise(sample, sample.dtype, generator)
        arguments = (
            self._get_alpha_cumprods(time, next_time),
            previous_alpha_cumprod,
            config.prediction_type,
        )
        outputs = allocate_sample_and_x0(
            sample, model_output, config.prediction_type == "sample", *buffers
        )
        next_x, x0 = launch(
            _dpm_solver_formula, arguments, sample, model_output, outputs, noise, (), buffers
        )
        # In diffusers, a first-order step ignores return_dict.
        return (
            pack_output(CogVideoXDPMSchedulerOutput, next_x, x0)
            if return_dict and buffers
            else (next_x, x0)
        )


def _dpm_solver_formula(
    step: StepCompiler,
    alpha_cumprods: AlphaCumprods,
    previous_alpha_cumprod: float | None,
    prediction_type: str,
) -> tuple[Linear, ...]:
    level, next_level = map(make_vp_level, alpha_cumprods)
    history = [predict(step, level, prediction_type)]
    if previous_alpha_cumprod is not None:
        history.append(
            Prediction(make_vp_level(previous_alpha_cumprod), ZERO, history_symbol(0), ZERO, ZERO)
        )
    return step_dpmpp(history, next_level, 1.0, NOISE), history[0].x0


def _get_step_times(
    scheduler: FusedScheduler,
    timestep: Timestep,
    direction: int = 1,
    use_upstream_stride: bool = False,
    sign: int = -1,
) -> tuple[float, float]:
    """Return `timestep` as a number, and its neighbour at the index offset `direction`.

    `sign` is the sign of their difference. diffusers subtracts a fixed stride, which gives the
    neighbour only with `leading` spacing and an unedited table. `use_upstream_stride` reproduces
    that on the grids that `set_timesteps` creates.
    """
    config = scheduler._internal_dict
    steps = scheduler.num_inference_steps
    check_timesteps_set(steps)
    grid = scheduler._host_tables.get_table("timesteps", scheduler.timesteps)
    time, index = grid.find(timestep)
    spacing = (config.timestep_spacing, config.num_train_timesteps, steps, use_upstream_stride)
    return time, on_host(_find_neighbour)(grid.values, time, index, direction, sign, spacing)


def _find_neighbour(
    grid: Table,
    time: float,
    index: int | None,
    direction: int,
    sign: int,
    spacing: tuple[str, int, int, bool],
) -> float:
    name, total, steps, use_upstream_stride = spacing
    strided = time + sign * (total // steps)
    if index is None and (index := find_index(grid, time)) is None:
        return strided
    neighbour_index = index + direction
    while 0 <= neighbour_index < len(grid) and grid[neighbour_index] == time:
        neighbour_index += direction
    if 0 <= neighbour_index < len(grid):
        other = grid[neighbour_index]
        if other == strided or (other - time) * sign < 0:
            return strided
        if use_upstream_stride and _is_regular_gap(other - time, name, total, steps):
            return strided
        return other
    # A regular grid that stops early was truncated on purpose. Any other grid ends at clean data.
    is_edited = len(grid) > 1 and not _is_regular_gap(
        grid[index - direction] - time, name, total, steps
    )
    ends_clean = is_edited or (strided == 0 and name != "leading" and not use_upstream_stride)
    return -1 if ends_clean and sign < 0 else strided


def _is_regular_gap(gap: float, spacing: str, total: int, steps: int) -> bool:
    """Whether `set_timesteps` leaves such a gap between two entries."""
    widths = {"trailing": total / steps, "linspace": (total - 1) / max(steps - 1, 1)}
    return not gap or abs(abs(gap) - widths.get(spacing, total // steps)) <= 1


class PNDMScheduler(FusedScheduler, diffusers.PNDMScheduler):
    """`diffusers.PNDMScheduler` with each step in one kernel launch."""

    cur_model_output: Tensor | int
    cur_sample: Any  # None between steps
    ets: list[Tensor]

    def _prepare_tables(self) -> None:
        super()._prepare_tables()
        steps = self.num_inference_steps
        total = self.config.num_train_timesteps
        if steps > total:  # the stride would be 0, and the result noise
            raise ValueError(
                f"num_inference_steps is {steps}, more than the {total} training timesteps. "
                "Use fewer steps."
            )

    def _count_calls(self, steps: int) -> int:
        return steps + (1 if self.config.skip_prk_steps else 3 * _WARM_UP_STEPS)

    def step(
        self, model_output: Tensor, timestep: Timestep, sample: Tensor, return_dict: bool = True
    ) -> SchedulerOutput | tuple[Tensor]:
        """Take one PNDM step.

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
        uses_plms = self._internal_dict.skip_prk_steps or self.counter >= len(self.prk_timesteps)
        step = self.step_plms if uses_plms else self.step_prk
        return step(model_output, timestep, sample, return_dict)

    def step_prk(
        self, model_output: Tensor, timestep: Timestep, sample: Tensor, return_dict: bool = True
    ) -> SchedulerOutput | tuple[Tensor]:
        """Take one Runge-Kutta warm-up step.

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
        config = self._internal_dict
        stage = self.counter % 4
        half_step = 0 if stage % 2 else config.num_train_timesteps // self.num_inference_steps // 2
        end = self._host_tables.get_table("timesteps", self.timesteps).find(timestep)[0] - half_step
        alpha_cumprods = self._get_alpha_cumprods(self.prk_timesteps[self.counter - stage], end)
        if stage == 0:
            self.ets.append(model_output)
            self.cur_sample = sample
        x = sample if self.cur_sample is None else self.cur_sample
        outputs = allocate_sample_and_history(x, promote_dtypes(x.dtype, model_output.dtype))
        total = [self.cur_model_output] if isinstance(self.cur_model_output, Tensor) else []
        arguments = (alpha_cumprods, config.prediction_type, stage, len(total))
        next_x, summed = launch(
            _runge_kutta_formula, arguments, x, model_output, outputs, buffers=total
        )
        self.cur_model_output = summed if stage < 3 else 0
        self.counter += 1
        return pack_output(SchedulerOutput, next_x) if return_dict else (next_x,)

    def step_plms(
        self, model_output: Tensor, timestep: Timestep, sample: Tensor, return_dict: bool = True
    ) -> SchedulerOutput | tuple[Tensor]:
        """Take one linear multistep step.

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
        config = self._internal_dict
        earlier = self.ets[:-4:-1]
        if not config.skip_prk_steps and len(earlier) < _WARM_UP_STEPS:
            raise ValueError(
                f"With skip_prk_steps=False, step_plms needs 12 earlier calls of step_prk, got "
                f"{self.counter}. Call step, which selects the method."
            )
        weights: tuple[float, ...]
        if self.counter == 1 and len(earlier) == 1:
            # The second call repeats the first step, along the mean of both outputs.
            end, start = _get_step_times(self, timestep, -1, use_upstream_stride=True, sign=1)
            weights = (0.5, 0.5)
            sample = self.cur_sample
            self.cur_sample = None
        else:
            start, end = _get_step_times(self, timestep, use_upstream_stride=True)
            weights = ADAMS_BASHFORTH[len(earlier)]
            self.ets = [*self.ets[-3:], model_output]
            if self.counter == 0:
                self.cur_sample = sample
        arguments = (self._get_alpha_cumprods(start, end), config.prediction_type, weights)
        outputs = (allocate_like(sample, promote_dtypes(sample.dtype, model_output.dtype)),)
        (next_x,) = launch(
            _adams_formula, arguments, sample, model_output, outputs, None, (), earlier
        )
        self.counter += 1
        return pack_output(SchedulerOutput, next_x) if return_dict else (next_x,)


def _runge_kutta_formula(
    step: StepCompiler,
    alpha_cumprods: AlphaCumprods,
    prediction_type: str,
    stage: int,
    buffer_count: int,
) -> tuple[Linear, ...]:
    total = _RUNGE_KUTTA_WEIGHTS[stage] * OUT + (history_symbol(0) if buffer_count else ZERO)
    return _apply_ddim_step(
        step.x, total if stage == 3 else OUT, alpha_cumprods, prediction_type
    ), total


def _adams_formula(
    step: StepCompiler,
    alpha_cumprods: AlphaCumprods,
    prediction_type: str,
    weights: Sequence[float],
) -> tuple[Linear]:
    mean = weighted_sum(weights, [OUT, *map(history_symbol, range(len(weights) - 1))])
    return (_apply_ddim_step(step.x, mean, alpha_cumprods, prediction_type),)


def _apply_ddim_step(
    x: Linear, out: Linear, alpha_cumprods: AlphaCumprods, prediction_type: str
) -> Linear:
    level, next_level = map(make_vp_level, alpha_cumprods)
    x0, eps = (
        weighted_sum(weights, (x, out)) for weights in get_output_conversion(prediction_type, level)
    )
    return step_first_order(Prediction(level, x, x0, eps, eps), next_level)
