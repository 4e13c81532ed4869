"""One latent tensor of a pipeline call, seen at the steps of its scheduler."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...engine.prepared import prepared
from ...engine.stepper import Stepper
from ...kernels import get_arithmetic_dtype
from ...plan import Plan
from ...processes import DiscreteVP, Level, get_conversion
from ..schedulers.tables import HostTable
from .edits import EditDetector
from .injected_noise import InjectedNoise
from .plan_steps import read_output
from .schedule import Scheduler, get_clipping, get_schedule, is_stochastic

# The arguments of `scheduler.step` by name.
StepArguments = Mapping[str, Any]

_REQUIRED_ARGUMENTS = ("model_output", "timestep", "sample")
_NOISE_OPTIONS = ("eta", "s_churn")


class LatentStream:
    """Translates between a scheduler's tensors and a plan's state.

    The state is α·x0 + σ·ε, without the noise that the scheduler has added.

    Attributes:
        timesteps: Those of the steps that this call takes.
        step_options: The numeric arguments of `scheduler.step` that are not at their defaults.
        step_count: The steps taken so far.
        input_scale: The factor from the latents to the next network input.

    Raises:
        ValueError: No plan can follow this scheduler. The message says why.
    """

    def __init__(self, scheduler: Scheduler, arguments: StepArguments) -> None:
        self.scheduler = scheduler
        self.schedule = get_schedule(scheduler)
        self.clip, self.threshold = get_clipping(scheduler)
        name = type(scheduler).__name__
        if not all(argument in arguments for argument in _REQUIRED_ARGUMENTS):
            raise ValueError(f"{name}.step does not take {', '.join(_REQUIRED_ARGUMENTS)}.")
        sample = arguments["sample"]
        if sample.ndim < 2 or not sample.numel():
            raise ValueError(f"The latents are not a batch, got shape {tuple(sample.shape)}.")
        self.shape = sample.shape
        self._timestep_tensor = scheduler.timesteps  # another thread may replace the attribute
        self._table = HostTable("timesteps", self._timestep_tensor)
        self.all_timesteps = tuple(map(float, self._table.values))
        self._first_index = self._find_first_index(arguments["timestep"])
        self.timesteps = self.all_timesteps[self._first_index :]
        defaults = get_parameters(type(scheduler).step)
        self.step_options = {
            option: float(value)
            for option, value in arguments.items()
            if isinstance(value, Real)
            and option not in ("timestep", "return_dict")
            and (value or 0) != (getattr(defaults.get(option), "default", 0) or 0)
        }
        self._noise = None
        if is_stochastic(scheduler) or any(map(self.step_options.get, _NOISE_OPTIONS)):
            tensors = {key for key, value in arguments.items() if isinstance(value, Tensor)}
            if tensors - {*_REQUIRED_ARGUMENTS} or "old_pred_original_sample" in arguments:
                raise ValueError(f"{name} adds noise, and its step takes further tensors.")
            self._noise = InjectedNoise(scheduler, sample)
        self.edits = EditDetector()
        self.input_scale = self._read_input_scale(0)
        self.step_count = 0
        self._stepper: Stepper | None = None

    @property
    def adds_noise(self) -> bool:
        return self._noise is not None

    @property
    def is_clipped(self) -> bool:
        return bool(self.clip or self.threshold)

    def get_level(self, step: int) -> Level:
        process = self.schedule.process
        time = self.schedule.time(self.timesteps[step])
        return process.level(float(process.check_times(time)))

    def check_step(self, step: int, arguments: StepArguments) -> None:
        """Raises ValueError if the scheduler's next step does not continue its last."""
        timestep = self._table.find(arguments["timestep"])[0]
        if timestep != self.timesteps[step]:
            raise ValueError(
                f"Step {step} has the timestep {timestep:g} instead of {self.timesteps[step]:g}."
            )
        if self.edits.is_sample_edited(arguments["sample"]):
            raise ValueError(f"The latents were changed before step {step}.")

    def read_step(self, step: int, arguments: StepArguments) -> tuple[Tensor, Tensor]:
        """The state and the network output, before the scheduler's step."""
        sample = arguments["sample"]
        dtype = get_arithmetic_dtype(sample.dtype)
        output = read_model_output(arguments)[0]
        state = sample.to(dtype)
        if self._noise:
            state = state - self._noise.latents
            output = output - self._get_neutral_factor(step) * self._noise.latents.to(dtype)
        state = state * self._get_state_scale()
        return state, self.schedule.output(output, state, self.get_level(step))

    def predict(self, step: int, state: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """x0 as the scheduler clips it, and the unclipped ε."""
        x0, eps = self._convert_output(step, state, output.to(state.dtype))
        if self.threshold:
            return self.threshold(x0), eps
        return (x0.clamp(-self.clip, self.clip) if self.clip else x0), eps

    def advance_plan(self, plan: Plan, state: Tensor, output: Tensor) -> None:
        """Computes the state of the plan's next call."""
        if self._stepper is None:
            noise = state / self.schedule.process.prior_std(plan.levels[0])
            self._stepper = Stepper(prepared(plan), noise.contiguous()).open()
        else:
            self._stepper.replace_state(state)  # the network saw it rounded to the latents' dtype
        self._stepper.advance(output)

    def advance_noise(self, step: int, arguments: StepArguments) -> None:
        if self._noise:
            output = self._get_neutral_factor(step) * self._noise.latents
            self._noise.step(arguments, output, read_model_output(arguments)[1])

    def finish_step(self, result: Tensor, uses_plan: bool) -> Tensor:
        """The next latents: the plan's if `uses_plan`, and otherwise the scheduler's `result`."""
        self.step_count += 1
        self.input_scale = self._read_input_scale(self.step_count)
        if uses_plan and self._stepper:
            latents = self._stepper.state / self._get_state_scale()
            latents = (latents + self._noise.latents if self._noise else latents).to(result.dtype)
            mask = self.edits.overwritten
            latents = latents if mask is None else torch.where(mask, result, latents)
            # If the call leaves its plan, UniPC's corrector recomputes the latents from this.
            if getattr(self.scheduler, "last_sample", None) is not None:
                self.scheduler.last_sample = self.scheduler.last_sample + (latents - result)
            result = latents
        self.edits.set_result(result)
        return result

    def read_final_state(self, result: Tensor) -> Tensor:
        state = result.to(get_arithmetic_dtype(result.dtype))
        return state - self._noise.latents if self._noise else state

    def _convert_output(self, step: int, state: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        weights = get_conversion(
            self.schedule.prediction, self.schedule.process, *self.get_level(step)
        )
        x0, eps = (float(on_x) * state + float(on_out) * output for on_x, on_out in weights)
        return x0, eps

    def _get_neutral_factor(self, step: int) -> float:
        """The multiple of the latents that, as the scheduler's input, predicts x0 = 0."""
        state, output = torch.eye(2, dtype=torch.float64, device="cpu")
        state = state * self._get_state_scale()
        output = self.schedule.output(output, state, self.get_level(step))
        on_latents, on_output = self._convert_output(step, state, output)[0].tolist()
        return -on_latents / on_output

    def _get_state_scale(self) -> float:
        """On a table of betas, a scheduler that steps in σ keeps its latents at another scale."""
        return self.input_scale if isinstance(self.schedule.process, DiscreteVP) else 1.0

    def _read_input_scale(self, step: int) -> float:
        if step == len(self.timesteps) or not hasattr(self.scheduler, "scale_model_input"):
            return 1.0
        timestep = self._timestep_tensor[self._first_index + step]
        return float(self.scheduler.scale_model_input(torch.ones(1, 1, device="cpu"), timestep))

    def _find_first_index(self, timestep: float | Tensor) -> int:
        value, index = self._table.find(timestep)
        if index is not None:
            return index
        begin_index = getattr(self.scheduler, "begin_index", None) or 0
        if value not in self.all_timesteps[begin_index:]:
            raise ValueError(f"The timestep {value} is not one of scheduler.timesteps.")
        return self.all_timesteps.index(value, begin_index)


def read_model_output(arguments: StepArguments) -> tuple[Tensor, Tensor | None]:
    """The guided output and its variance channels."""
    per_token_timesteps = arguments.get("per_token_timesteps")
    return read_output(arguments["model_output"], arguments["sample"], per_token_timesteps)


@cache
def get_parameters(method: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """The parameters of an unbound method, without `self`."""
    return dict(list(inspect.signature(method).parameters.items())[1:])


def bind_arguments(
    method: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """Names the positional arguments. `Signature.bind` costs more than a skipped step."""
    names = list(get_parameters(method))
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    return {**dict(zip(names, args, strict=False)), **kwargs}
