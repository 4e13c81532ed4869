"""Calibration for a pipeline's own run. Every call keeps the pipeline's scheduler and steps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from torch import Tensor

from ...calibration.runner import CalibrationFields, CallRecorder
from ...calibration.workload import Request
from ...plan import Plan
from ...plan.calibration import Calibration
from ...plan.skips import SkipSchedule
from ...processes import Level
from .accelerator import Accelerator
from .driver import Driver, StepArguments, StepCallback
from .recording import Recording
from .runner import PipelineRunner
from .schedule import Scheduler
from .status import get_last_call

PROBE_STEPS = 3


class LoopRunner(PipelineRunner):
    """`steps` is the pipeline's `num_inference_steps`."""

    def __init__(self, driver: Driver, scheduler: Scheduler, request: Request, steps: int) -> None:
        self._steps = steps
        self._nfe_values = request.nfe_values
        self._recording: Recording | None = None
        super().__init__(driver, scheduler, request, steps)
        if max(request.nfe_values) >= len(self.loop_levels):
            raise ValueError(
                f"That run makes {len(self.loop_levels)} network calls, so nfe must be lower, "
                f"got {max(request.nfe_values)}."
            )

    def run_plan(
        self, plan: Plan, trajectory_ids: range, recorder: CallRecorder | None = None
    ) -> Tensor:
        """Runs it through the denoiser's hook, as `accelerate` will."""
        assert plan.skips
        steps = plan.skips.steps
        fields = self.describe_setting(bool(plan.stages))
        record = Calibration(held_out=0, fitted_error=0, built_in="", built_in_error=0, **fields)
        accelerator = Accelerator([replace(plan, calibration=record)], check=False)

        def call(batch_ids: range, on_step: StepCallback) -> Tensor:
            final = self._run_loop(
                batch_ids,
                lambda index, arguments: on_step(index, arguments) if index in steps else None,
                accelerator,
            )
            if reason := self._get_fallback_reason():
                raise self._create_error(reason)
            return final

        return self._sample(call, trajectory_ids)

    def run_baseline(
        self, nfe: int, trajectory_ids: range, recorder: CallRecorder | None = None
    ) -> tuple[int, Tensor]:
        if nfe == len(self.loop_levels):
            return nfe, self._sample(self._record_loop, trajectory_ids, self.loop_levels, recorder)
        return self._sample_baseline(self._steps * nfe / len(self.loop_levels), trajectory_ids)

    def add_skips(self, plan: Plan, steps: Sequence[int]) -> Plan:
        assert self._recording
        return replace(plan, skips=SkipSchedule(tuple(steps), self._recording.loop))

    def describe_setting(self, has_tensors: bool) -> CalibrationFields:
        assert self._recording
        record = self._recording.calibration
        return self._describe_networks() | {
            "guidance": record.guidance,
            "guidance_rescale": record.guidance_rescale,
            "settings": record.settings,
            "num_inference_steps": self._steps,
            "timesteps": record.timesteps,
        }

    def _probe_loop(self, first: StepArguments) -> None:
        self.start = self._read_level(first)
        steps: list[StepArguments] = []
        self._call(
            self._scheduler,
            self._steps,
            range(1),
            lambda _, arguments: steps.append(arguments),
            stop=PROBE_STEPS,
        )
        levels: list[Level] = []
        self._state_scales: list[float] = []

        def on_step(index: int, arguments: StepArguments) -> None:
            if index == len(self._scheduler.timesteps):
                raise ValueError("it runs several loops, as with several latents")
            levels.append(self._read_level(arguments))
            self._state_scales.append(arguments["state_scale"])

        self._call(self._scheduler, self._steps, range(1), on_step, stubbed_steps=math.inf)
        self.loop_levels = levels
        repeated = self._query(steps[-1]["state"], levels[: len(steps)], 0, range(1))
        self._validate_repeatable(steps[-1], repeated)

    def _run_stubbed(self, trajectory_ids: range, callback: StepCallback) -> None:
        options = {"stubbed_steps": PROBE_STEPS, "stop": min(PROBE_STEPS, len(self.loop_levels))}
        self._call(self._scheduler, self._steps, trajectory_ids, callback, **options)

    def _query(
        self, x: Tensor, levels: Sequence[Level], nfe: int, trajectory_ids: range
    ) -> StepArguments:
        index = len(levels) - 1
        latents = x / self._state_scales[index]
        return self._query_step(self._scheduler, self._steps, index, latents, trajectory_ids)

    def _run_loop(
        self, trajectory_ids: range, callback: StepCallback, accelerator: Accelerator
    ) -> Tensor:
        options = {"stop": len(self.loop_levels), "accelerator": accelerator}
        return self._call(self._scheduler, self._steps, trajectory_ids, callback, **options)

    def _record_loop(self, trajectory_ids: range, callback: StepCallback) -> Tensor:
        """An ordinary run, from which the hook learns where the network's inputs change."""
        accelerator = Accelerator(recorded_samples=math.inf)
        final = self._run_loop(trajectory_ids, callback, accelerator)
        recordings = accelerator.get_recordings()
        if not recordings:
            raise self._create_error(self._get_fallback_reason() or "its denoiser has no hook")
        restarts = recordings[0].loop.restarts
        if self._recording and restarts != self._recording.loop.restarts:
            raise self._create_error(
                f"its network's inputs change at the steps {self._recording.loop.restarts} for "
                f"one example or guidance scale, and at {restarts} for another"
            )
        if len(restarts) >= min(self._nfe_values):
            raise ValueError(
                f"The conditioning or the guidance changes at the steps {restarts}, so nfe must "
                f"be at least {len(restarts) + 1}, got {min(self._nfe_values)}."
            )
        # The first run has the median guidance scale, and keeps its settings in the result.
        self._recording = reduce(Recording.merge, filter(None, [recordings[0], self._recording]))
        self.required_steps = restarts
        return final

    def _get_fallback_reason(self) -> str | None:
        status = get_last_call(self._driver.pipe)
        return status.fallback_reason if status else None
