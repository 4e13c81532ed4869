"""Wrappers that correct the methods a fused scheduler inherits, where diffusers' result is wrong.

Correct results are unchanged. Each wrapper keeps the upstream signature, which pipelines inspect.
"""

import inspect
from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any

import numpy as np
import torch
from diffusers import SchedulerMixin
from diffusers.configuration_utils import FrozenDict
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .tables import Timestep

Method = Callable[..., Any]

# The methods that upstream steps call, and whose work the kernel does instead.
FUSED_HELPERS = (
    "_get_prev_sample",
    "_get_variance",
    "_sigma_to_alpha_sigma_t",
    "_threshold_sample",
    "convert_model_output",
    "dpm_solver_first_order_update",
    "get_mult",
    "get_variables",
    "multistep_dpm_solver_second_order_update",
    "multistep_dpm_solver_third_order_update",
    "multistep_uni_c_bh_update",
    "multistep_uni_p_bh_update",
    "precondition_outputs",
    "previous_timestep",
)
_BFLOAT16_ROUNDING = 2**-8


def apply_patches(fused_class: type, base_class: type) -> None:
    for name, patch in _PATCHES.items():
        if hasattr(base_class, name) and name not in vars(fused_class):
            upstream = getattr(base_class, name)
            setattr(fused_class, name, wraps(upstream)(patch(upstream)))
    if helper_names := [name for name in FUSED_HELPERS if hasattr(base_class, name)]:
        for name in vars(fused_class).keys() & {"step", "step_prk", "step_plms"}:
            step = _add_fallback(getattr(fused_class, name), base_class, helper_names)
            setattr(fused_class, name, step)


def _add_fallback(fused_step: Method, base_class: type, helper_names: list[str]) -> Method:
    """Run the upstream step if a helper is overridden, since the kernel would ignore that."""
    upstream_step = getattr(base_class, fused_step.__name__)
    helpers = [(name, getattr(base_class, name)) for name in helper_names]

    @wraps(fused_step)
    def step(self: SchedulerMixin, *args: object, **kwargs: object) -> object:
        cls = type(self)
        attributes = self.__dict__
        for name, helper in helpers:
            if name in attributes or getattr(cls, name) is not helper:
                return upstream_step(self, *args, **kwargs)
        return fused_step(self, *args, **kwargs)

    return step


def _patch_set_timesteps(upstream: Method) -> Method:
    # A config may contain `timestep_spacing` although its class ignores it.
    uses_spacing = "timestep_spacing" in inspect.unwrap(upstream).__code__.co_names

    def set_timesteps(self: SchedulerMixin, *args: Any, **kwargs: Any) -> None:
        step_count = args[0] if args else kwargs.get("num_inference_steps")
        if step_count is not None and step_count < 1:
            raise ValueError(f"num_inference_steps must be at least 1, got {step_count}.")
        custom_tables = [name for name in ("timesteps", "sigmas") if kwargs.get(name) is not None]
        for name in custom_tables:
            if not len(kwargs[name]):
                raise ValueError(f"{name} must list at least 1 step, got none.")
        # Tensors created outside inference mode have version counters, which reveal edits.
        with torch.inference_mode(False):
            upstream(self, *args, **kwargs)
            if uses_spacing and step_count is not None and not custom_tables:
                if self.config.timestep_spacing == "leading":
                    _fix_leading(self, step_count, lambda other: upstream(other, *args, **kwargs))
                elif self.config.timestep_spacing == "trailing":
                    _fix_trailing(self, step_count)
            if not is_dynamo_compiling():
                self._prepare_tables()

    return set_timesteps


def _fix_leading(
    scheduler: SchedulerMixin, step_count: int, set_timesteps: Callable[[SchedulerMixin], None]
) -> None:
    """Rebuild a grid whose stride was rounded to 0, or whose offset leads past the table."""
    config = scheduler.config
    if config.num_train_timesteps // (step_count + 1) > config.steps_offset:
        return
    times = scheduler.timesteps.tolist()
    excess = min(int(max(times)) - (config.num_train_timesteps - 1), config.steps_offset)
    if len(times) > 1 and min(times) == max(times):
        override = {"timestep_spacing": "linspace"}
    elif excess > 0:
        override = {"steps_offset": config.steps_offset - excess}
    else:
        return
    # On a copy, because other threads and shallow copies may be reading this config.
    temporary = copy(scheduler)
    temporary._internal_dict = FrozenDict({key: getattr(config, key) for key in config} | override)
    set_timesteps(temporary)
    vars(scheduler).update(vars(temporary), _internal_dict=config)


def _fix_trailing(scheduler: SchedulerMixin, step_count: int) -> None:
    """Remove the timestep -1, which a range with a fractional stride can add by rounding."""
    config = scheduler.config
    is_continuous = (
        getattr(config, "timestep_type", "") == "continuous"
        and config.prediction_type == "v_prediction"
    )
    # With log_linear, the sigmas are not derived from the timesteps.
    is_log_linear = getattr(config, "interpolation_type", "") == "log_linear"
    times = scheduler.timesteps
    call_count = scheduler._count_calls(step_count)
    if len(times) > call_count and not (is_continuous and is_log_linear):
        scheduler.timesteps = times[-call_count:] if times[0] < times[-1] else times[:call_count]
        scheduler.num_inference_steps = step_count
        if "sigmas" in vars(scheduler) and not is_log_linear:
            scheduler.sigmas = torch.cat([scheduler.sigmas[:call_count], scheduler.sigmas[-1:]])
    if not is_continuous:
        scheduler.timesteps = scheduler.timesteps.clamp(min=0)


def _patch_stretch_shift(upstream: Method) -> Method:
    """Leave a one-step flow grid unchanged. It ends at pure noise, so upstream divides by 0."""
    return lambda self, t: t if len(t) == 1 and abs(t[0] - 1) < 1e-6 else upstream(self, t)


def _patch_index_for_timestep(_: Method) -> Method:
    """Accept a rounded timestep, and a repeated first one.

    Upstream picks the second of equal timesteps, so it overruns the table if the first repeats.
    Its multistep solvers treat any timestep that they do not find as the last.
    """

    def index_for_timestep(
        self: SchedulerMixin, timestep: Timestep, schedule_timesteps: Tensor | None = None
    ) -> int:
        index = None
        if schedule_timesteps is None:
            index = self._host_tables.get_table("timesteps", self.timesteps).position(timestep)
        return _find_nearest(self, timestep, schedule_timesteps) if index is None else index

    return index_for_timestep


@torch.compiler.disable
def _find_nearest(scheduler: SchedulerMixin, timestep: Timestep, schedule: Tensor | None) -> int:
    table = scheduler.timesteps if schedule is None else schedule
    times = scheduler._host_tables.get_table("timesteps", table).values
    time = float(timestep)
    distances = np.abs(np.asarray(times) - time)
    index = int(distances.argmin())
    could_be_truncated = distances[index] < 1 and not time % 1
    if distances[index] <= abs(time) * _BFLOAT16_ROUNDING or could_be_truncated:
        return index + (0 < index < len(times) - 1 and times[index + 1] == times[index])
    if schedule is None and "model_outputs" in vars(scheduler) and 0 <= time < min(times):
        return len(times) - 1  # a multistep solver's step from below the grid is its last
    raise ValueError(
        f"timestep {time:g} is not in scheduler.timesteps, whose nearest entry is {times[index]:g}."
    )


def _patch_half_precision(upstream: Method) -> Method:
    """Compute in float32. Upstream casts its tables: 0.999 is 1 in bfloat16, 256² inf in half."""
    names = list(inspect.signature(upstream).parameters)[1:]

    def mix_noise(self: SchedulerMixin, *args: Tensor, **kwargs: Tensor) -> Tensor:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        sample = arguments[names[0]]
        table = getattr(self, "alphas_cumprod", None)
        is_half = sample.dtype in (torch.float16, torch.bfloat16)
        result = upstream(self, **{**arguments, names[0]: sample.float() if is_half else sample})
        if getattr(self, "alphas_cumprod", None) is not table:
            # Upstream moved it to the device. Without a version counter each step would read it.
            with torch.inference_mode(False):
                self.alphas_cumprod = self.alphas_cumprod.clone()
        if is_half:
            return result.to(torch.promote_types(sample.dtype, arguments["noise"].dtype))
        return result

    return mix_noise


_PATCHES = {
    "set_timesteps": _patch_set_timesteps,
    "stretch_shift_to_terminal": _patch_stretch_shift,
    "index_for_timestep": _patch_index_for_timestep,
    "add_noise": _patch_half_precision,
    "get_velocity": _patch_half_precision,
    "scale_noise": _patch_half_precision,
}
