"""One run of one `sk.Plan`, with the interface of a diffusers scheduler."""

import math

import diffusers
import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from ..._util.torch_private import get_version
from ...engine.prepared import prepared
from ...engine.stepper import Stepper
from ...kernels import get_arithmetic_dtype
from ...plan import Plan
from ...plan.recorded_process import RecordedProcess
from ...processes import Flow
from ..schedulers.base import make_finished_error
from ..schedulers.launch import Generators, draw_noise_key, pack_output, split_variance
from ..schedulers.tables import HostTables
from .call import OVERRIDE_HINT, is_same_area
from .schedule import Schedule, Scheduler, get_schedule

_TRAINING_TABLES = ("betas", "alphas", "alphas_cumprod", "final_alpha_cumprod")
# A sample comes from another batch index if it is this much nearer to that one than to its own.
_RESAMPLING_DISTANCE_RATIO = 0.5
# Bounds the memory of the distance matrix.
_RESAMPLING_CHUNK_SIZE = 1024


class PlanSteps(diffusers.SchedulerMixin, diffusers.ConfigMixin):
    """Takes a plan's steps in place of `scheduler`, whose config gives the noise schedule.

    Attributes:
        running: Whether `set_timesteps` has begun a run that has not ended.
        detects_resampling: Whether the solver's history follows samples that the caller moves to
            other batch indices between steps.
    """

    detects_resampling = False
    _step_index: int | None
    _stepper: Stepper | None

    def __init__(self, plan: Plan, scheduler: Scheduler) -> None:
        self.plan = plan
        self._schedule = _validate_schedule(plan, scheduler)
        self.register_to_config(**scheduler.config)
        for name in vars(scheduler).keys() & _TRAINING_TABLES:
            setattr(self, name, getattr(scheduler, name))
        self.init_noise_sigma = plan.opening.lines[0][0]
        self.set_timesteps()
        self.running = False

    @property
    def step_index(self) -> int | None:
        return self._step_index

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        sigmas: list[float] | None = None,
        timesteps: list[float] | None = None,
        check: bool = False,
        **_: object,
    ) -> None:
        """Begin a run on the plan's grid. With `check`, `step` rejects samples of another area."""
        schedule, levels = self._schedule, self.plan.levels
        values = [schedule.timestep(level.time) for level in levels]
        is_integer = schedule.integer_times and all(value == int(value) for value in values)
        dtype = torch.int64 if is_integer else torch.float32
        table = torch.tensor(values, dtype=torch.float64).to(dtype)
        self._first_timestep = table[0]
        with torch.inference_mode(False):  # an inference tensor has no version that shows edits
            self.timesteps = table.to(device, copy=True)
        self.sigmas = torch.tensor(list(map(schedule.sigma, (*levels, schedule.process.clean))))
        # Any device read happens here, before the first step.
        self._host_tables = HostTables()
        self._host_tables.get_table("timesteps", self.timesteps)
        self.num_inference_steps = self.plan.nfe
        self.running = True
        self._check = check
        self._step_index = self._stepper = None
        self._last_result: tuple[Tensor, int | None] | None = None
        # Below full strength a pipeline drops `skipped * order` timesteps, but the plan needs all.
        self.order = int(not self.plan.calibration or self.plan.calibration.strength == 1)

    def set_begin_index(self, begin_index: int = 0) -> None:
        if begin_index:
            raise ValueError(
                f"This plan runs from pure noise, so begin_index must be 0, got {begin_index}. "
                "Calibrate the pipeline at the strength that you use."
            )
        self.order = 1

    def scale_model_input(self, sample: Tensor, timestep: float | Tensor | None = None) -> Tensor:
        return self._schedule.network_input(sample, self.plan.levels[self._get_next_index()])

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        process, record = self._schedule.process, self.plan.calibration
        timesteps = torch.as_tensor(timesteps).cpu()
        times = torch.as_tensor(self._schedule.time(timesteps.double().numpy()))
        scale = 1.0
        # A calibrated plan's first call is not at the noise level of its initial state.
        is_initial = self._step_index is None and bool((timesteps == self._first_timestep).all())
        if is_initial and record and record.start_time is not None:
            times = torch.tensor(record.start_time, dtype=torch.float64)
            scale = self.init_noise_sigma / process.prior_std(process.level(record.start_time))
        clean = original_samples.expand_as(noise)
        noisy = process.add_noise(clean, times.squeeze(), noise=noise.to(clean))
        return noisy if scale == 1 else scale * noisy

    def scale_noise(self, sample: Tensor, timestep: Tensor, noise: Tensor) -> Tensor:
        """The name of `add_noise` in flow pipelines."""
        return self.add_noise(sample, noise, timestep)

    def step(
        self,
        model_output: Tensor,
        timestep: float | Tensor,
        sample: Tensor,
        eta: float = 0.0,
        use_clipped_model_output: bool | None = None,
        generator: Generators = None,
        return_dict: bool = True,
        per_token_timesteps: Tensor | None = None,
    ) -> SchedulerOutput | tuple[Tensor]:
        """Take the next step. DDIMPipeline always passes `eta` and `use_clipped_model_output`."""
        if eta or use_clipped_model_output:
            raise ValueError(
                "A plan fixes every step, so eta and use_clipped_model_output cannot be set, "
                f"got {eta} and {use_clipped_model_output}."
            )
        index = self._get_next_index()
        requested_index = self._host_tables.get_table("timesteps", self.timesteps).position(
            timestep
        )
        if requested_index not in (None, index):
            raise ValueError(
                f"A plan's steps are taken in order, so timestep must be timesteps[{index}], got "
                f"timesteps[{requested_index}]. To start again, call set_timesteps."
            )
        stepper = self._stepper
        if stepper is None:
            stepper = self._stepper = self._create_stepper(sample, generator)
        else:
            if self.detects_resampling and not self._is_last_result(sample):
                if stepper.key is not None and len(sample) != len(stepper.state):
                    stepper.key = draw_noise_key(generator, sample)
                stepper.select_samples(_find_source_indices(sample, stepper.state))
            stepper.replace_state(sample)  # the pipeline may have changed it since the last step
        output, variance = read_output(model_output, sample, per_token_timesteps)
        stepper.advance(self._schedule.output(output, stepper.state, stepper.level), extra=variance)
        result = stepper.state.to(sample.dtype, copy=True)
        self._step_index = index + 1
        self.order = 1
        self.running = self._step_index < self.plan.nfe
        if not self.running:
            self._stepper = self._last_result = None
        elif self.detects_resampling:
            self._last_result = result, get_version(result)
        return pack_output(SchedulerOutput, result) if return_dict else (result,)

    def __len__(self) -> int:
        return self.config.num_train_timesteps

    def _get_next_index(self) -> int:
        if self._step_index == self.plan.nfe:
            raise make_finished_error(self.plan.nfe)
        return self._step_index or 0

    def _create_stepper(self, sample: Tensor, generator: Generators) -> Stepper:
        record = self.plan.calibration
        if record and self._check and not is_same_area(sample[0].numel(), math.prod(record.shape)):
            record.check_shape(tuple(sample.shape[1:]), OVERRIDE_HINT)
        key = draw_noise_key(generator, sample) if self.plan.noisy else None
        noise = sample.to(get_arithmetic_dtype(sample.dtype)) / self.init_noise_sigma
        return Stepper(prepared(self.plan), noise.contiguous(), key=key).open()

    def _is_last_result(self, sample: Tensor) -> bool:
        result, version = self._last_result or (None, None)
        return sample is result and version is not None and version == get_version(sample)


def read_output(
    output: Tensor, sample: Tensor, per_token_timesteps: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Split off the variance channels. With a timestep for each token, the output is negated."""
    return split_variance(output if per_token_timesteps is None else -output, sample)


def _find_source_indices(samples: Tensor, previous: Tensor) -> Tensor:
    """For each of `samples`, find the index in `previous` that it was copied or edited from."""
    candidates = previous.detach().reshape(len(previous), -1)
    samples = samples.detach().reshape(len(samples), -1).to(candidates.dtype)
    chunks = samples.split(_RESAMPLING_CHUNK_SIZE)
    minima = [
        torch.cdist(chunk, candidates, compute_mode="donot_use_mm_for_euclid_dist").min(1)
        for chunk in chunks
    ]
    distances, indices = map(torch.cat, zip(*minima, strict=True))
    if len(samples) != len(candidates):
        return indices
    is_moved = distances < _RESAMPLING_DISTANCE_RATIO * (samples - candidates).norm(dim=1)
    return indices.where(is_moved, torch.arange(len(samples), device=samples.device))


def _validate_schedule(plan: Plan, scheduler: Scheduler) -> Schedule:
    """Return the scheduler's schedule, or raise if the plan was made for another one."""
    schedule = get_schedule(scheduler)
    name = type(scheduler).__name__
    description = plan.process.describe()
    are_flows = isinstance(schedule.process, Flow) and description["name"] == "Flow"
    if not are_flows and RecordedProcess(description) != schedule.process:
        raise ValueError(
            f"This plan was made for the noise schedule {plan.process}, "
            f"but {name} has {schedule.process}."
        )
    if plan.prediction != schedule.prediction:
        raise ValueError(
            f"This plan was made for the prediction type {plan.prediction!r}, but {name} says "
            f"that the network predicts {schedule.prediction!r}."
        )
    noise_weight, *find_other_weights = plan.opening.lines[0]
    if (
        plan.opening.stages
        or any(find_other_weights)
        or not math.isclose(noise_weight, schedule.process.prior_std(plan.levels[0]))
    ):
        raise ValueError(
            "This plan changes the starting noise before its first network call (by churn, or with "
            "an image), which a scheduler cannot do. Use a plan without churn or an image."
        )
    return schedule
