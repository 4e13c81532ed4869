"""What calibration needs of a pipeline, for either teacher."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..._util import make_sample_error
from ..._util.tensors import find_non_finite_samples
from ...calibration.runner import CalibrationFields, CallRecorder, Runner, describe_weights
from ...calibration.workload import Request
from ...engine.prepared import PreparedPlan
from ...engine.stepper import Stepper
from ...kernels import get_arithmetic_dtype
from ...model.fingerprint import refresh_fingerprints
from ...processes import DiscreteVP, Level, get_conversion
from .call import get_current_call
from .driver import Driver, StepArguments, StepCallback
from .plan_steps import read_output
from .schedule import Scheduler, get_clipping, get_schedule

# The relative difference of two outputs that should be equal, allowing for 16 bits.
REPEAT_TOLERANCE = 0.05


class PipelineRunner(Runner):
    """Elements that the pipeline overwrites, as inpainting does, are zero in all that it returns.

    The constructor makes a few short calls, of `probe_steps` requested steps.

    Attributes:
        shape: The shape of one sample's latents.

    Raises:
        ValueError: No plan can run in this pipeline. The message says why.
    """

    def __init__(
        self, driver: Driver, scheduler: Scheduler, request: Request, probe_steps: int
    ) -> None:
        self._driver = driver
        self._scheduler = deepcopy(scheduler)
        self._schedule = get_schedule(scheduler)
        self._probe_steps = probe_steps
        self._writable: dict[int, Tensor] = {}
        self._get_denoising_plan = cache(
            lambda level: PreparedPlan(self.build_denoising_plan(level))
        )
        self.process = self._schedule.process
        self.prediction = self._schedule.prediction
        self.clip, self.threshold = get_clipping(scheduler)
        self.integer_timesteps = self._schedule.integer_times
        self.is_conditioned = driver.examples.is_conditioned
        self.guidance_scale_count = driver.examples.scale_count
        self.baseline_name = type(scheduler).__name__
        for name, images in driver.examples.image_lists.items():
            if self._combines_images(name, images):
                driver.examples.nest_images(name)
        self.examples = driver.order = driver.examples.order()
        first = self._probe_first_step(range(1))
        # Until here, an error is in the user's arguments.
        try:
            sample = first.get("sample")
            if not isinstance(sample, Tensor) or len(sample) != 1 or first["call"] is None:
                raise ValueError("it does not step its scheduler with one latent for each sample")
            if reason := first["call"].find_unsupported_argument():
                raise ValueError(reason)
            self.shape = tuple(sample.shape[1:])
            self._strength = first["call"].strength
            self._probe_loop(first)
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            raise self._create_error(str(error)) from error
        requested = request.batch_size or 1
        self.batch_size = requested if requested > 1 and self._accepts_batches(first) else 1

    @abstractmethod
    def _probe_loop(self, first: StepArguments) -> None:
        """Sets `start`, given the first step. Raises ValueError if a plan cannot run the loop."""

    @abstractmethod
    def _run_stubbed(self, trajectory_ids: range, callback: StepCallback) -> None:
        """Takes the first few steps of a plan's loop, with no network call."""

    @abstractmethod
    def _query(
        self, x: Tensor, levels: Sequence[Level], nfe: int, trajectory_ids: range
    ) -> StepArguments:
        """The arguments of the step at `levels[-1]`, if its state is `x`."""

    def get_noise(self, trajectory_ids: range) -> Tensor:
        def read_states(batch_ids: range, value: float) -> list[Tensor]:
            """The state at each step, if every step returns `value`."""
            states = []

            def on_step(index: int, arguments: StepArguments) -> Tensor:
                states.append(arguments["state"].cpu())
                return torch.full_like(arguments["sample"], value)

            self._run_stubbed(batch_ids, on_step)
            return states

        def read_noise(batch_ids: range) -> list[Tensor]:
            zeros, ones = read_states(batch_ids, 0), read_states(batch_ids, 1)
            # An element that does not follow the scheduler's result is overwritten.
            self._writable.update(zip(batch_ids, zeros[-1] != ones[-1], strict=True))
            return [self._mask_result(zeros[0], batch_ids)]

        (states,) = self.map_batches(read_noise, trajectory_ids)
        if not any(mask.any() for mask in self._writable.values()):
            raise ValueError("The pipeline overwrites all of its latents: is the mask empty?")
        self.sets_every_element = all(mask.all() for mask in self._writable.values())
        return states / self.process.prior_std(self.start)

    def denoise(
        self, x: Tensor, levels: Sequence[Level], nfe: int, trajectory_ids: range
    ) -> list[Tensor]:
        def denoise_batch(batch_ids: range, batch: Tensor) -> list[Tensor]:
            arguments = self._query(batch, levels, nfe, batch_ids)
            self.add_passes(len(batch_ids))
            return self._read_step(arguments, levels[-1], batch_ids)[1:]

        return self.map_batches(denoise_batch, trajectory_ids, x)

    def _describe_networks(self) -> CalibrationFields:
        """The fields of `Calibration` that do not depend on the teacher."""
        networks, scales = self._driver.networks, self._driver.examples.scales
        refresh_fingerprints(networks.values(), required=networks.values())
        return {
            "shape": self.shape,
            "strength": self._strength,
            "ranges": {name: [min(values), max(values)] for name, values in scales.items()},
            **describe_weights(networks, named=True),
        }

    def _call(
        self,
        scheduler: Scheduler,
        steps: int,
        trajectory_ids: range,
        callback: StepCallback,
        **options: Any,
    ) -> Tensor:
        """`Driver.call_pipeline`, with α·x0 + σ·ε and its scale among the step's arguments."""
        # On a table of betas, a scheduler that steps in σ keeps its latents at another scale.
        is_scaled = isinstance(self.process, DiscreteVP) and hasattr(scheduler, "scale_model_input")

        def on_step(index: int, arguments: StepArguments) -> Tensor | None:
            scale = 1.0
            if is_scaled:
                one = torch.ones(1, 1, device="cpu")
                scale = float(scheduler.scale_model_input(one, arguments["timestep"]))
            sample = arguments["sample"]
            state = scale * sample.to(get_arithmetic_dtype(sample.dtype))
            return callback(index, arguments | {"state": state, "state_scale": scale})

        return self._driver.call_pipeline(scheduler, steps, trajectory_ids, on_step, **options)

    def _query_step(
        self, scheduler: Scheduler, steps: int, index: int, latents: Tensor, trajectory_ids: range
    ) -> StepArguments:
        """The arguments of step `index`, if the step before it returns `latents`."""
        result: StepArguments = {}

        def on_step(step: int, arguments: StepArguments) -> Tensor | None:
            result.update(arguments)
            return latents.to(arguments["sample"], copy=True) if step == index - 1 else None

        self._call(scheduler, steps, trajectory_ids, on_step, stubbed_steps=index, stop=index + 1)
        return result

    def _sample(
        self,
        call: Callable[[range, StepCallback], Tensor],
        trajectory_ids: range,
        levels: Sequence[Level] = (),
        recorder: CallRecorder | None = None,
    ) -> Tensor:
        """The final samples of `call` for each batch. `recorder` needs the steps' `levels`."""

        def sample_batch(batch_ids: range) -> list[Tensor]:
            def on_step(index: int, arguments: StepArguments) -> None:
                self.add_passes(len(batch_ids))
                if recorder:
                    recorder(batch_ids, index, self._read_step(arguments, levels[index], batch_ids))

            return [self._mask_result(call(batch_ids, on_step), batch_ids)]

        return self.map_batches(sample_batch, trajectory_ids)[0]

    def _sample_baseline(self, steps: float, trajectory_ids: range) -> tuple[int, Tensor]:
        """Runs the pipeline's scheduler with the valid number of steps nearest to `steps`."""
        count = min(max(round(steps), math.ceil(1 / self._strength)), len(self._scheduler) - 1)
        samples = self._sample(
            lambda ids, on_step: self._call(self._scheduler, count, ids, on_step), trajectory_ids
        )
        return self._driver.step_count, samples

    def _validate_repeatable(self, first: StepArguments, second: StepArguments) -> None:
        """`second` is the same step as `first`, but after stubbed steps."""
        if outputs_differ(second, first, REPEAT_TOLERANCE):
            raise ValueError(
                "its network's output depends on earlier steps or on random noise, as with a cache "
                "or with momentum in guidance"
            )

    def _create_error(self, reason: str) -> ValueError:
        name = type(self._driver.pipe).__name__
        return ValueError(f"A plan cannot drive this {name}: {reason.rstrip('.')}.")

    def _read_level(self, arguments: StepArguments) -> Level:
        time = self._schedule.time(float(arguments["timestep"]))
        return self.get_level(float(self.process.check_times(time)))

    def _read_step(
        self, arguments: StepArguments, level: Level, trajectory_ids: range
    ) -> list[Tensor]:
        """The state, the clipped x0 and, with `returns_raw_eps`, the unclipped ε."""
        x = arguments["state"].contiguous()
        output = read_output(arguments["model_output"], x, arguments.get("per_token_timesteps"))[0]
        output = self._schedule.output(output, x, level)
        stepper = Stepper(self._get_denoising_plan(level), x).open()
        stepper.advance(output)
        tensors = [x, stepper.state]
        if self.returns_raw_eps:
            on_x, on_output = map(float, get_conversion(self.prediction, self.process, *level).eps)
            tensors.append(on_x * x + on_output * output.to(x.dtype))
        return [self._mask_result(tensor, trajectory_ids) for tensor in tensors]

    def _mask_result(self, x: Tensor, trajectory_ids: range) -> Tensor:
        mask = torch.stack([self._writable[trajectory_id] for trajectory_id in trajectory_ids])
        x = x.to("cpu", get_arithmetic_dtype(x.dtype)) * mask
        if failed := find_non_finite_samples(x):
            hint = "The pipeline's network returned such values."
            raise make_sample_error("came out non-finite", failed, trajectory_ids.start, x, hint)
        return x

    def _combines_images(self, name: str, images: list[object]) -> bool:
        """Whether the pipeline makes one sample from several images, as from references."""

        def get_output(value: list[object]) -> Tensor | None:
            first = self._try_first_step(range(1), {name: value})
            return first["model_output"] if first and len(first["sample"]) == 1 else None

        single = get_output(images[:1])
        # A pipeline that takes one image for each of several ControlNets may need them all.
        combined = get_output(images if single is None else images[:2])
        return combined is not None and (single is None or not torch.equal(single, combined))

    def _accepts_batches(self, first: StepArguments) -> bool:
        """Some fail on one image for several samples, or share each sample's images among all."""
        batched = self._try_first_step(range(2), {})
        return bool(batched) and not outputs_differ(batched, first, REPEAT_TOLERANCE)

    def _try_first_step(self, trajectory_ids: range, overrides: dict[str, Any]) -> StepArguments:
        try:
            return self._probe_first_step(trajectory_ids, overrides)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the pipeline's own, of any type
            return {}

    def _probe_first_step(
        self, trajectory_ids: range, overrides: dict[str, Any] | None = None
    ) -> StepArguments:
        """The arguments of the original scheduler's first step, and the pipeline's `call`."""
        first: StepArguments = {}
        self._call(
            self._scheduler,
            self._probe_steps,
            trajectory_ids,
            lambda _, arguments: first.update(arguments, call=get_current_call()),
            stop=1,
            overrides=overrides,
        )
        return first


def outputs_differ(first: StepArguments, second: StepArguments, tolerance: float) -> bool:
    actual, expected = (arguments["model_output"][:1].float() for arguments in (first, second))
    # An output may vanish at zero SNR, where the state then gives the scale.
    scale = max(expected.norm(), second["state"][:1].norm().clamp(max=expected.numel() ** 0.5) / 10)
    return bool((actual - expected).norm() > tolerance * scale)
