"""Calibration for a pipeline's ODE, in which plans replace the scheduler."""

from collections.abc import Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

from torch import Tensor

from ...calibration.runner import CalibrationFields, CallRecorder
from ...calibration.workload import Request
from ...plan import Plan
from ...plan.calibration import Calibration
from ...processes import Level
from .call import PipelineCall, get_current_call
from .driver import Driver, StepArguments, StepCallback
from .plan_steps import PlanSteps
from .runner import PipelineRunner, outputs_differ
from .schedule import Scheduler, is_stochastic

# With this many, rounding the strength to a step no longer matters.
FINE_STEPS = 500
# The relative difference of the first output under two schedulers, which round timesteps.
SCHEDULER_TOLERANCE = 0.3


class OdeRunner(PipelineRunner):
    def __init__(self, driver: Driver, scheduler: Scheduler, request: Request) -> None:
        self._probe_nfe = max(min(request.nfe_values), 2)
        steps = min(FINE_STEPS, scheduler.config.num_train_timesteps // 2)
        super().__init__(driver, scheduler, request, max(steps, self._probe_nfe))
        if is_stochastic(scheduler):
            name = self.baseline_name
            self.baseline_name = f"DDIM or Euler ({name} adds noise, so it follows no ODE)"

    def run_plan(
        self, plan: Plan, trajectory_ids: range, recorder: CallRecorder | None = None
    ) -> Tensor:
        scheduler = self._create_scheduler(plan)
        return self._sample(
            lambda ids, on_step: self._call(scheduler, plan.nfe, ids, on_step, stop=plan.nfe),
            trajectory_ids,
            plan.levels,
            recorder,
        )

    def run_baseline(
        self, nfe: int, trajectory_ids: range, recorder: CallRecorder | None = None
    ) -> tuple[int, Tensor]:
        if is_stochastic(self._scheduler):
            plan = self.build_grid_plan("ddim", "uniform", nfe)
            return plan.nfe, self.run_plan(plan, trajectory_ids)
        return self._sample_baseline(nfe / self._strength / self._scheduler.order, trajectory_ids)

    def describe_setting(self, has_tensors: bool) -> CalibrationFields:
        numbers = {name: value for name, value in self._settings.items() if type(value) is float}
        return self._describe_networks() | {
            "guidance": numbers.get("guidance_scale", 1.0),
            "guidance_rescale": numbers.get("guidance_rescale", 0.0),
            "settings": self._settings,
        }

    def _probe_loop(self, first: StepArguments) -> None:
        level, trajectory_ids = self._read_level(first), range(1)
        self.start = level if self._strength < 1 else self.process.highest
        plan = self.build_grid_plan("ddim", "uniform", self._probe_nfe)
        self._probe_levels = plan.levels
        scheduler = self._create_scheduler(plan)
        steps: list[StepArguments] = []
        self._call(scheduler, plan.nfe, trajectory_ids, lambda _, step: steps.append(step))
        if len(steps) != plan.nfe:
            raise ValueError(f"it took {len(steps)} steps for {plan.nfe}, as with several latents")
        self._settings = scheduler.call_settings
        repeated = self._query(steps[-1]["state"], plan.levels, plan.nfe, trajectory_ids)
        self._validate_repeatable(steps[-1], repeated)
        same_start = self._query(first["state"], [level], plan.nfe, trajectory_ids)
        if outputs_differ(same_start, first, SCHEDULER_TOLERANCE):
            raise ValueError("what it asks of its network depends on the scheduler or the steps")

    def _run_stubbed(self, trajectory_ids: range, callback: StepCallback) -> None:
        nfe = len(self._probe_levels)
        scheduler = self._create_scheduler(self._build_identity_plan(self._probe_levels))
        self._call(scheduler, nfe, trajectory_ids, callback, stubbed_steps=nfe, stop=nfe)

    def _query(
        self, x: Tensor, levels: Sequence[Level], nfe: int, trajectory_ids: range
    ) -> StepArguments:
        plan = self._build_identity_plan([*levels, *[levels[-1]] * (nfe - len(levels))])
        scheduler = self._create_scheduler(plan)
        return self._query_step(scheduler, nfe, len(levels) - 1, x, trajectory_ids)

    def _create_scheduler(self, plan: Plan) -> "_SettingsReader":
        """The plan's record says only where a run starts."""
        record = Calibration(self.shape, 1.0, 0.0, 0, 0.0, "", 0.0, self._strength, self.start.time)
        return _SettingsReader(replace(plan, calibration=record), self._scheduler)

    def _build_identity_plan(self, levels: Sequence[Level]) -> Plan:
        """It calls the network at these levels, and leaves the sample unchanged."""
        builder = self.create_builder()
        x = self.process.prior_std(levels[0]) * builder.noise_input
        for level in levels:
            x = builder.predict(x, level).x
        return builder.finish(x)


class _SettingsReader(PlanSteps):
    """Reads the call's settings at the same point as `PlanScheduler` will."""

    @wraps(PlanSteps.set_timesteps)
    def set_timesteps(self, *args: Any, **kwargs: Any) -> None:
        super().set_timesteps(*args, **kwargs)
        self.call_settings = (get_current_call() or PipelineCall(None, {})).settings
