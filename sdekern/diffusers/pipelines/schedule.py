"""Reads a scheduler's noise schedule, prediction type and clipping from its config."""

import copy
import inspect
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...model import DynamicThreshold
from ...processes import VE, DiscreteVP, Flow, Level, Process
from ..schedulers.formulas import (
    PREDICTION_TYPES,
    get_output_conversion,
    get_x0_clipping,
    resolve_clipping,
)

# Substrings of class names. Distilled networks jump to clean data, so they follow no ODE.
_DISTILLED = ("LCM", "TCD", "SCM", "CMStochastic", "Consistency", "DMDScheduler", "FlowMap")
_UNSUPPORTED = ("Inverse", "RePaint", "Parallel", "UnCLIP", "Wuerstchen")
_STOCHASTIC = ("DDPM", "Ancestral", "SDE", "SASolver", "CogVideoXDPM", "CosineDPM", *_DISTILLED[:4])

# Any diffusers scheduler. Their base class declares none of the members that pipelines use.
Scheduler: TypeAlias = Any
Clipping = tuple[float | None, DynamicThreshold | None]


class Schedule:
    """A table of betas. The latents are α·x0 + σ·ε, and are the network's input unchanged."""

    process: Process
    prediction: str
    integer_times = False

    def __init__(self, scheduler: Scheduler) -> None:
        betas = scheduler.betas.double()
        signal = scheduler.alphas_cumprod.double()
        # CogVideoX shifts the products, and leaves the betas as they were.
        if not torch.allclose((1 - betas).cumprod(0), signal, rtol=1e-3, atol=1e-6):
            betas = 1 - signal / torch.cat([signal.new_ones(1), signal[:-1]])
        prediction_type = getattr(scheduler.config, "prediction_type", "epsilon")
        if prediction_type not in PREDICTION_TYPES:
            raise ValueError(
                f"A plan cannot run a network of prediction_type {prediction_type!r}. "
                f"It must be one of {list(PREDICTION_TYPES)}."
            )
        self.process = DiscreteVP(betas)
        self.prediction = PREDICTION_TYPES[prediction_type]

    def timestep(self, time: float) -> float:
        """Convert a time of `process` to the network's timestep."""
        return time

    def time(self, timestep: Any) -> Any:
        """Convert a timestep, or an array of them, to the time of `process`."""
        return timestep

    def sigma(self, level: Level) -> float:
        """Return the entry of `scheduler.sigmas` for `level`."""
        return level.noise_ratio

    def network_input(self, sample: Tensor, level: Level) -> Tensor:
        """Scale the latents as `scheduler.scale_model_input` does."""
        return sample

    def output(self, model_output: Tensor, sample: Tensor, level: Level) -> Tensor:
        """Convert the network's output to the type `prediction`."""
        return model_output


class FlowSchedule(Schedule):
    """The network's time is in training steps. With invert_sigmas, it counts from the noise."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.process = Flow()
        self.prediction = "velocity"
        self._train_steps = scheduler.config.num_train_timesteps
        self._inverted = getattr(scheduler.config, "invert_sigmas", False)

    def timestep(self, time: float) -> float:
        return self._train_steps * (1 - time if self._inverted else time)

    def time(self, timestep: Any) -> Any:
        return 1 - timestep / self._train_steps if self._inverted else timestep / self._train_steps

    def sigma(self, level: Level) -> float:
        return level.alpha if self._inverted else level.sigma

    def output(self, model_output: Tensor, sample: Tensor, level: Level) -> Tensor:
        return -model_output if self._inverted else model_output


class EDMSchedule(Schedule):
    """The latents are x0 + σ·ε, and the network is preconditioned as by Karras et al. (2022)."""

    def __init__(self, scheduler: Scheduler) -> None:
        config = scheduler.config
        # Euler's continuous timesteps may leave the range to the betas.
        low, high = config.sigma_min, config.sigma_max
        if low is None or high is None:
            table = Schedule(scheduler).process.grid_range
            low, high = low or table[0], high or table[1]
        self.process = VE(low, high)
        self.prediction = "x0"
        self._sigma_data = config.sigma_data if hasattr(scheduler, "precondition_noise") else 1.0
        self._prediction_type = config.prediction_type
        self._arctangent = _has_name(type(scheduler), ("CosineDPM",))

    def timestep(self, time: float) -> float:
        return math.atan(time) * 2 / math.pi if self._arctangent else math.log(time) / 4

    def time(self, timestep: Any) -> Any:
        return np.tan(timestep * math.pi / 2) if self._arctangent else np.exp(4 * timestep)

    def network_input(self, sample: Tensor, level: Level) -> Tensor:
        return sample / math.hypot(level.sigma, self._sigma_data)

    def output(self, model_output: Tensor, sample: Tensor, level: Level) -> Tensor:
        sample_weight, output_weight = get_output_conversion(
            self._prediction_type, level, self._sigma_data
        ).x0
        return (sample_weight * sample).add(model_output, alpha=output_weight)


def get_schedule(scheduler: Scheduler) -> Schedule:
    """Return the scheduler's noise schedule, or raise ValueError if no plan can follow it."""
    name = type(scheduler).__name__
    if _has_name(type(scheduler), _DISTILLED):
        raise ValueError(
            f"{name} samples a distilled network, which already needs few steps and follows no "
            "ODE that a plan could be fitted to."
        )
    options = _read_accepted_options(scheduler)
    if not _has_name(type(scheduler), _UNSUPPORTED):
        if _has_name(type(scheduler), ("FlowMatch",)) or options.get("use_flow_sigmas"):
            return FlowSchedule(scheduler)
        continuous = options.get("timestep_type") == "continuous"
        if "sigma_data" in options or (
            continuous and options.get("prediction_type") == "v_prediction"
        ):
            return EDMSchedule(scheduler)
        if {"betas", "alphas_cumprod"} <= vars(scheduler).keys():
            schedule = Schedule(scheduler)
            timesteps = scheduler.timesteps  # PNDM has none yet, and will have integers
            schedule.integer_times = timesteps is None or not timesteps.is_floating_point()
            return schedule
    raise ValueError(f"A plan needs a beta, EDM or flow scheduler, got {name}.")


def get_clipping(scheduler: Scheduler) -> Clipping:
    """Return the bound and the dynamic threshold that the scheduler applies to each x0."""
    return read_clipping(_read_accepted_options(scheduler), type(scheduler))


def read_clipping(options: Mapping[str, object], cls: type) -> Clipping:
    """Return the clipping of a scheduler of class `cls` with the config `options`."""
    # CogVideoX's schedulers accept clip_sample, and never read it.
    clips = "clip_sample" in options and not _has_name(cls, ("CogVideoX",))
    config = SimpleNamespace(**{"clip_sample_range": 1.0, **options})
    clip, threshold = resolve_clipping(*get_x0_clipping(config, clips, "thresholding" in options))
    if not isinstance(threshold, DynamicThreshold | None):
        raise ValueError(f"sample_max_value must be at least 1, got {config.sample_max_value}.")
    return None if clip is None else float(clip), threshold


def is_stochastic(scheduler: Scheduler) -> bool:
    """Whether the scheduler's steps add noise."""
    options = _read_accepted_options(scheduler)
    is_sde = options.get("algorithm_type", "").startswith("sde")
    return (
        is_sde
        or bool(options.get("stochastic_sampling"))
        or _has_name(type(scheduler), _STOCHASTIC)
    )


def read_config(scheduler: Scheduler) -> dict[str, object]:
    """Return the config as the scheduler reads it: `config.name = value` sets no dict item."""
    config = scheduler.config
    # With dynamic shifting, DPM-Solver's `set_timesteps` assigns this itself at each call.
    derived = "flow_shift" if config.get("use_dynamic_shifting") else None
    return {
        name: value if name == derived else getattr(config, name, value)
        for name, value in config.items()
    }


def copy_scheduler(scheduler: Scheduler) -> Scheduler:
    """Return a copy whose `set_timesteps` leaves `scheduler` as it is, where that is possible.

    A method that was wrapped on the instance would still call the original, so that is not copied.
    """
    return scheduler if any(map(callable, vars(scheduler).values())) else copy.copy(scheduler)


def _has_name(cls: type, substrings: tuple[str, ...]) -> bool:
    return any(text in base.__name__ for base in cls.__mro__ for text in substrings)


def _read_accepted_options(scheduler: Scheduler) -> Mapping[str, Any]:
    """`from_config` also keeps the keys of the scheduler that the config came from."""
    bases = type(scheduler).__mro__[:-1]
    constructors = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    accepted = {name for init in constructors for name in inspect.signature(init).parameters}
    return {key: value for key, value in read_config(scheduler).items() if key in accepted}
