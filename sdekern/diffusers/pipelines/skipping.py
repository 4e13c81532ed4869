"""One pipeline call under an accelerator, which records it or skips the denoiser in it.

The pipeline runs its own loop. At a skipped step each network returns a forecast, so that callbacks
see plausible latents and the call can leave its plan at any step. The guided output of each other
step goes to the plan, whose state replaces the latents before the next evaluation and at the end.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._util.torch_private import get_version
from ...plan import Plan
from ...plan.skips import LoopStructure
from .accelerator import Accelerator
from .branches import Branch, estimate_guidance, view_as_latents
from .call import PipelineCall
from .edits import get_rounding
from .latents import LatentStream, StepArguments, bind_arguments, read_model_output
from .recording import Recorder
from .schedule import Scheduler
from .status import CallStatus, get_main_denoisers, set_last_call, unwrap_compiled

MAX_BRANCHES = 32
# The factor by which guidance may exceed the recorded maximum, or change from step to step.
GUIDANCE_TOLERANCE = 1.25

_logger = logging.getLogger(__name__)


class SkippingCall:
    """The hooks pass it each network call and each scheduler step of one pipeline call.

    Attributes:
        is_busy: True inside such a call or step, where nested hooks must not act.
    """

    def __init__(self, accelerator: Accelerator, call: PipelineCall) -> None:
        self.is_busy = False
        self._accelerator = accelerator
        self._call = call
        self._main_denoisers = get_main_denoisers(call.pipe)
        # Without user code in the loop, a device is not synchronized to compare values.
        self._by_value = any(
            callable(value) for name, value in call.arguments.items() if name != "guider"
        )
        self._is_observing = True
        self._plan: Plan | None = None
        self._recorder: Recorder | None = None
        self._fallback_reason: str | None = None
        self._streams: dict[int, LatentStream] = {}
        self._branches: dict[tuple[int, int], Branch] = {}
        self._guidance: float | None = None
        self._step = -1
        self._nfe = 0
        self._has_skipped = False
        self._has_evaluated = False
        self._begin_step()
        reason = "The scheduler took no step that could be observed."
        set_last_call(call.pipe, CallStatus(None, None, reason))

    def call_network(
        self,
        module: nn.Module,
        evaluate: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if self._stepped:
            self._begin_step()
        module = unwrap_compiled(module)
        branch = None
        if self._is_observing:
            try:
                inputs = bind_arguments(type(module).forward, args, kwargs)
                branch = self._observe_inputs(module, inputs)
            except ValueError as error:
                self._fall_back(str(error))
        if branch and not self._is_evaluated(self._step):
            self._has_skipped = True
            output = branch.forecast_output(self._step)
        else:
            self._nfe += not self._has_evaluated
            self._has_evaluated = True
            output = evaluate(*args, **kwargs)
            if branch and not self._recorder:
                branch.add_output(self._step, output)
        if branch and module in self._main_denoisers:
            prediction = _get_first_item(output)
            self._outputs.append((prediction, _get_version(prediction)))
        return output

    def step_scheduler(
        self, scheduler: Scheduler, step: Callable[[], Any], arguments: StepArguments
    ) -> Any:
        stream = None
        if self._is_observing:
            try:
                stream = self._observe_step(scheduler, arguments)
            except ValueError as error:
                self._fall_back(str(error))
        self._stepped.add(id(scheduler))
        result = step()
        if stream:
            result = self._finish_step(stream, result)
        plan = self._plan if self._has_skipped or not self._fallback_reason else None
        set_last_call(self._call.pipe, CallStatus(self._nfe, plan, self._fallback_reason))
        return result

    @property
    def _loop(self) -> LoopStructure | None:
        return self._plan.skips.loop if self._plan and self._plan.skips else None

    def _is_evaluated(self, step: int) -> bool:
        return not (self._plan and self._plan.skips) or step in self._plan.skips.steps

    def _begin_step(self) -> None:
        self._step += 1
        self._stepped: set[int] = set()
        self._call_counts = Counter[int]()
        self._outputs: list[tuple[object, int | None]] = []
        self._has_evaluated = False
        self._has_changed = False

    def _observe_inputs(self, module: nn.Module, inputs: Mapping[str, object]) -> Branch:
        if any(stream.step_count != self._step for stream in self._streams.values()):
            raise ValueError("The pipeline does not step each scheduler once at each step.")
        key = (id(module), self._call_counts[id(module)])
        self._call_counts[id(module)] += 1
        is_new = key not in self._branches
        branch = self._branches.setdefault(key, Branch())
        if len(self._branches) > MAX_BRANCHES:
            raise ValueError(f"A step has more than {MAX_BRANCHES} network calls.")
        varying = self._loop.varying_inputs if self._loop else ()
        changed = branch.update_inputs(inputs, varying, self._by_value)
        if not self._step:
            return branch
        if is_new:
            self._add_change("The networks or the branches of guidance")
        else:
            for name in changed:
                branch.clear_outputs()
                self._add_change(f"The network's argument {name}", name)
        stream = next(iter(self._streams.values()))
        if self._loop and branch.latent_input and stream.edits.by_value:
            # The scheduler would notice an edit only after this step had been skipped.
            view = view_as_latents(inputs.get(branch.latent_input), stream.edits.latents)
            may_overwrite = self._loop.overwrites_latents
            if view is None or stream.edits.is_input_edited(
                view[0], stream.input_scale, may_overwrite
            ):
                raise ValueError(f"The latents were changed before step {self._step}.")
        return branch

    def _observe_step(self, scheduler: Scheduler, arguments: StepArguments) -> LatentStream:
        step, stream = self._step, self._streams.get(id(scheduler))
        if id(scheduler) in self._stepped or (step and stream is None):
            raise ValueError("The pipeline does not step each scheduler once at each step.")
        if stream is None:
            stream = self._add_stream(scheduler, arguments)
        else:
            stream.check_step(step, arguments)
        if (
            self._loop
            and stream.edits.overwritten is not None
            and not self._loop.overwrites_latents
        ):
            raise ValueError("The pipeline overwrites part of the latents, unlike the plan's.")
        if not self._stepped:
            self._observe_branches(arguments)
        if self._recorder:
            state, output = stream.read_step(step, arguments)
            self._recorder.add_tensors(stream, state, *stream.predict(step, state, output))
        elif self._plan and self._is_evaluated(step):
            stream.advance_plan(self._plan, *stream.read_step(step, arguments))
        stream.advance_noise(step, arguments)
        return stream

    def _add_stream(self, scheduler: Scheduler, arguments: StepArguments) -> LatentStream:
        """The first stream decides between a plan, a recording and a fallback."""
        stream = LatentStream(scheduler, arguments)
        sample = arguments["sample"]
        first = next(iter(self._streams.values()), None)
        if first is None:
            selected = self._accelerator.select_plan(self._call, stream)
            if isinstance(selected, Plan):
                self._plan = selected
            else:
                self._recorder = Recorder(selected, _count_samples(sample), len(stream.timesteps))
                self._fallback_reason = "This setting has no plan yet, so the call is recorded."
            self._by_value |= sample.is_cpu or self._recorder is not None
        elif (stream.timesteps, stream.is_clipped) != (first.timesteps, first.is_clipped):
            raise ValueError("The pipeline steps several latents on different schedules.")
        stream.edits.always_by_value = self._by_value
        if first is None and self._plan:
            for branch in self._branches.values():
                branch.find_latent_input(stream.input_scale * sample.float(), get_rounding(sample))
        self._streams[id(scheduler)] = stream
        return stream

    def _observe_branches(self, arguments: StepArguments) -> None:
        """Checks which branches this step had, and how the pipeline mixed them."""
        for module_id, index in list(self._branches):
            if index >= self._call_counts[module_id]:
                del self._branches[module_id, index]
                self._add_change("The networks or the branches of guidance")
        if self._step and not self._by_value:
            return
        previous, self._guidance = self._guidance, None
        if all(_get_version(output) == version for output, version in self._outputs):
            outputs = [output for output, _ in self._outputs]
            self._guidance = estimate_guidance(outputs, read_model_output(arguments)[0])
        weight, loop = self._guidance, self._loop
        if weight and previous and max(weight / previous, previous / weight) > GUIDANCE_TOLERANCE:
            self._add_change("The guidance")
        if weight and self._recorder:
            self._recorder.add_guidance(weight)
        if not (loop and self._accelerator.check):
            return
        if weight and loop.max_guidance and weight > GUIDANCE_TOLERANCE * loop.max_guidance:
            raise ValueError(
                f"The plan is for guidance up to {loop.max_guidance:.3g}, but step {self._step} "
                f"has {weight:.3g}."
            )
        if self._step in loop.restarts and not self._has_changed:
            raise ValueError(
                f"The plan expects the network's inputs to change at step {self._step}."
            )

    def _add_change(self, subject: str, input_name: str | None = None) -> None:
        self._has_changed = True
        if self._recorder:
            self._recorder.add_change(self._step, input_name)
        elif self._loop and self._step not in self._loop.restarts:
            raise ValueError(f"{subject} changed at step {self._step}.")

    def _finish_step(self, stream: LatentStream, result: Any) -> Any:
        is_last = self._step + 1 == len(stream.timesteps)
        uses_plan = self._plan is not None and (is_last or self._is_evaluated(self._step + 1))
        latents = stream.finish_step(result[0], uses_plan)
        if is_last and self._recorder:
            self._recorder.add_tensors(stream, stream.read_final_state(latents))
        if is_last and len(self._stepped) == len(self._streams):
            self._finish_call()
        if latents is result[0]:
            return result
        if isinstance(result, tuple):
            return (latents, *result[1:])
        result.prev_sample = latents
        return result

    def _finish_call(self) -> None:
        if self._recorder:
            first = next(iter(self._streams.values()))
            try:
                count = self._accelerator.add_recording(self._call, first, self._recorder.finish())
            except ValueError as error:
                self._fall_back(str(error))
            else:
                needed = self._accelerator.recorded_samples
                self._fallback_reason = (
                    f"Recorded {min(count, needed)} of the {needed} samples for a plan."
                )
        self._stop_observing()

    def _fall_back(self, reason: str) -> None:
        self._fallback_reason = reason
        extent = f"from step {self._step} on" if self._has_skipped else "at every step"
        _logger.warning("This call evaluates the denoiser %s. %s", extent, reason)
        self._stop_observing()

    def _stop_observing(self) -> None:
        self._is_observing = False
        self._recorder = None
        self._streams, self._branches, self._outputs = {}, {}, []


def _get_first_item(output: object) -> object:
    """The prediction in a network's tuple or output record."""
    items = list(output.values()) if isinstance(output, Mapping) else output
    return items[0] if isinstance(items, tuple | list) and items else output


def _get_version(output: object) -> int | None:
    return get_version(output) if isinstance(output, Tensor) else None


def _count_samples(latents: Tensor) -> int:
    """DiT's pipeline steps a copy of the latents for each branch of guidance."""
    is_doubled = len(latents) % 2 == 0 and torch.equal(*latents.chunk(2))
    return len(latents) // 2 if is_doubled else len(latents)
