"""The plans of one denoiser: which of them covers a call, and which settings are being learned."""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ...calibration.runner import describe_weights
from ...model.fingerprint import refresh_fingerprints
from ...plan import Plan
from ...plan.calibration import Calibration
from .call import PipelineCall, find_cache, get_denoisers, get_scheduler_setting, is_same_area
from .latents import LatentStream
from .recording import Recording

MAX_SETTINGS = 64
# A plan's weights are for its own noise levels. As a fraction of the timesteps' range.
MAX_TIMESTEP_SHIFT = 0.012

Value = TypeVar("Value")

# Shared by all accelerators, so that each can be copied and pickled with its denoiser.
_lock = threading.Lock()


class Accelerator:
    """Threads share it. All state of a single call is in `SkippingCall`.

    Args:
        plans: Plans with `skips`. A call gets the first that covers it.
        nfe: If given, a plan of so many calls is learned for each other setting.
        recorded_samples: The samples to record before a plan is fitted. 0 records nothing, and
            `math.inf` records every call and fits no plan.
        check: False lets `plans` run on other guidance, sizes or weights.
    """

    def __init__(
        self,
        plans: Sequence[Plan] = (),
        nfe: int = 0,
        recorded_samples: float = 0,
        check: bool = True,
    ) -> None:
        self.nfe = nfe
        self.recorded_samples = recorded_samples
        self.check = check
        self._given_plans = list(plans)
        # By setting, least recently used first. A string says why there is no plan.
        self._learned: OrderedDict[str, Plan | str] = OrderedDict()
        self._recordings: OrderedDict[str, Recording] = OrderedDict()

    def get_plans(self) -> list[Plan]:
        with _lock:
            learned = [plan for plan in self._learned.values() if isinstance(plan, Plan)]
        return [*self._given_plans, *learned]

    def get_recordings(self) -> list[Recording]:
        """One for each setting that has been recorded and has no plan yet."""
        with _lock:
            return list(self._recordings.values())

    def select_plan(self, call: PipelineCall, stream: LatentStream) -> Plan | Calibration:
        """The plan for this call, or the description of its setting if it is to be recorded.

        Raises:
            ValueError: The call must run in full. The message says why.
        """
        if name := find_cache(call.pipe):
            raise ValueError(
                f"The {name} has a cache, whose error would add to a plan's. "
                f"Call pipe.{name}.disable_cache()."
            )
        # `step_options` has these two, and a plan with skips can follow them.
        ignored = {"eta": None, "use_clipped_model_output": None}
        call = replace(call, arguments={**call.arguments, **ignored})
        if reason := call.find_unsupported_argument():
            raise ValueError(reason)
        reasons = []
        for strict in (True,) if self.check else (True, False):
            for plan in self._given_plans:
                if not (reason := _find_difference(plan, call, stream, strict)):
                    return plan if call.keeps_tensors(plan) else plan.scalars or plan
                reasons.append((_has_other_length(plan, stream), reason))
        if not self.recorded_samples:
            raise ValueError(min(reasons, key=lambda reason: reason[0])[1])
        if len(stream.timesteps) <= self.nfe:
            raise ValueError(f"Its {len(stream.timesteps)} steps are within nfe={self.nfe}.")
        setting = _describe_setting(call, stream)
        with _lock:
            key = _format_key(call, stream, setting)
            if key not in self._learned:
                return setting
            self._learned.move_to_end(key)
            learned = self._learned[key]
        if isinstance(learned, str):
            raise ValueError(learned)
        return learned

    def add_recording(self, call: PipelineCall, stream: LatentStream, recording: Recording) -> int:
        """Fits a plan if the setting has enough samples, and returns how many it has."""
        key = _format_key(call, stream, recording.calibration)
        with _lock:
            if key in self._recordings:
                recording = self._recordings.pop(key).merge(recording)
            if key in self._learned:  # by another thread, during this call
                return recording.sample_count
            if recording.sample_count < self.recorded_samples:
                _insert_bounded(self._recordings, key, recording)
                return recording.sample_count
        learned: Plan | str
        try:
            learned = recording.fit_plan(self.nfe, stream)
        except ValueError as error:
            learned = str(error)
        with _lock:
            if key not in self._learned:
                _insert_bounded(self._learned, key, learned)
        return recording.sample_count


def _insert_bounded(entries: OrderedDict[str, Value], key: str, value: Value) -> None:
    entries[key] = value
    if len(entries) > MAX_SETTINGS:
        entries.popitem(last=False)


def _describe_setting(call: PipelineCall, stream: LatentStream) -> Calibration:
    settings = call.settings | {"scheduler": get_scheduler_setting(stream.scheduler)}
    numbers = {name: value for name, value in settings.items() if isinstance(value, float)}
    networks = get_denoisers(call.pipe)
    refresh_fingerprints(networks.values(), required=networks.values())
    step_count = getattr(stream.scheduler, "num_inference_steps", None)
    return Calibration(
        shape=tuple(stream.shape[1:]),
        guidance=numbers.get("guidance_scale", 1.0),
        guidance_rescale=numbers.get("guidance_rescale", 0.0),
        held_out=0,
        fitted_error=None,
        built_in="",
        built_in_error=None,
        strength=call.strength,
        start_time=stream.get_level(0).time,
        settings=settings,
        num_inference_steps=int(step_count or len(stream.all_timesteps)),
        timesteps=stream.all_timesteps,
        **describe_weights(networks, named=True),
    )


def _format_key(call: PipelineCall, stream: LatentStream, setting: Calibration) -> str:
    # Strengths that begin at the same step are one setting.
    described = replace(setting, strength=1.0, settings=dict(sorted(setting.settings.items())))
    schedule = stream.schedule.process.describe()
    return repr((type(call.pipe), described, len(stream.timesteps), stream.step_options, schedule))


def _has_other_length(plan: Plan, stream: LatentStream) -> bool:
    return plan.skips is None or plan.skips.loop.step_count != len(stream.timesteps)


def _find_difference(
    plan: Plan, call: PipelineCall, stream: LatentStream, strict: bool
) -> str | None:
    """Describes why `plan` does not cover the call, or returns None if it does."""
    assert plan.skips and plan.calibration
    loop, record = plan.skips.loop, plan.calibration
    if _has_other_length(plan, stream):
        return (
            f"The plan is for a loop of {loop.step_count} steps "
            f"(num_inference_steps={record.num_inference_steps}), got {len(stream.timesteps)}."
        )
    # The length shows whether the strength begins at the same step.
    call = replace(call, arguments={**call.arguments, "strength": record.strength})
    if difference := call.find_difference(plan, stream.scheduler, strict=strict):
        return difference
    if (loop.step_options, loop.adds_noise) != (stream.step_options, stream.adds_noise):
        return f"The plan is for the step options {loop.step_options}, got {stream.step_options}."
    if not strict:
        return None
    shift = np.abs(np.subtract(record.timesteps, stream.all_timesteps)).max()
    if shift > MAX_TIMESTEP_SHIFT * np.ptp(record.timesteps):
        return f"The timesteps differ from the plan's by up to {shift:g}."
    shape = tuple(stream.shape[1:])
    if not is_same_area(math.prod(shape), math.prod(record.shape)):
        return f"The plan is for latents of shape {record.shape}, got {shape}."
    return None
