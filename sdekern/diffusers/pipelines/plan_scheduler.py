"""A scheduler that runs each call on the plan that covers it, or on the original scheduler."""

import copy
import inspect
import logging
import operator
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from itertools import count, takewhile
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary, ref

import diffusers
from torch import Tensor

from ...plan import Plan, load_plan
from .call import (
    OVERRIDE_HINT,
    Pipeline,
    PipelineCall,
    find_cache,
    find_pipeline_frame,
    get_current_call,
    get_scheduler_setting,
)
from .plan_steps import PlanSteps
from .schedule import Scheduler, copy_scheduler, get_clipping, read_config
from .status import ACCELERATOR, CallStatus, get_last_call, get_main_denoisers, set_last_call

# The members that belong to one run. All others are those of the original scheduler.
_RUN_MEMBERS = frozenset(
    (
        "_step_index",
        "add_noise",
        "init_noise_sigma",
        "num_inference_steps",
        "order",
        "plan",
        "scale_noise",
        "set_begin_index",
        "sigmas",
        "step_index",
        "timesteps",
    )
)
# These find their run when they are called, so a user can store or wrap them between calls.
_DISPATCHED_METHODS = ("set_timesteps", "scale_model_input", "step")
# Options that count steps, with the value at which they have no effect.
_STEP_OPTIONS = (
    (re.compile(r"(.*guidance.*_)?start(_step)?|zero_init_steps|guidance_schedule"), 0),
    (re.compile(r".*guidance.*_(stop|end)|stop|cfg_trunc_ratio"), 1),
)

_logger = logging.getLogger(__name__)
# By the id of a config, the scheduler that last returned it. `from_config` is a class method.
_config_owners: WeakValueDictionary[int, "PlanScheduler"] = WeakValueDictionary()


@dataclass
class _Run:
    """The state of one call. `scheduler` is a `PlanSteps` of its own, or the original scheduler."""

    scheduler: Scheduler
    # Set while the steps of a fallback are counted for `get_status`.
    pipe: Callable[[], Pipeline | None] | None = None
    status: CallStatus | None = None


class PlanScheduler(diffusers.SchedulerMixin):
    """Runs plans that have a grid of their own, in place of a pipeline's scheduler.

    `set_timesteps` selects the first plan that covers the call, and otherwise the original
    scheduler. Each thread and each copy has its own run of a plan. The config and methods such as
    `set_shift` are those of the original scheduler. `accelerate(pipe, plan=plan)` installs this
    class for an ODE plan, a solver's plan, or a plan for a run from a file of version 4.

    Args:
        plan: One plan, or a list of plans in order of preference.
        scheduler: The pipeline's original scheduler. Its config gives the noise schedule.
        check: False runs a plan also on other guidance, sizes or weights than it was calibrated
            for, with a cache or a callback, and in a loop outside a pipeline.

    Attributes:
        plans: The plans.
        replaced: The original scheduler.

    Raises:
        TypeError: `plan` is neither a plan nor a list of plans.
        ValueError: A plan is for another noise schedule or prediction type.

    Example:
        ```py
        pipe.scheduler = PlanScheduler(plan, pipe.scheduler)
        image = pipe("a prompt", num_inference_steps=plan.nfe).images[0]
        ```
    """

    def __init__(
        self, plan: Plan | Sequence[Plan], scheduler: Scheduler, *, check: bool = True
    ) -> None:
        plans = list(map(_select_runnable_form, validate_plans(plan)))
        original = scheduler.replaced if isinstance(scheduler, PlanScheduler) else scheduler
        state = {"plans": plans, "replaced": original, "_check": check}
        self.__setstate__(state | {"_initial_options": _read_options(original)})
        self._get_templates()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_local" not in vars(self):  # during copying or unpickling
            raise AttributeError(name)
        if name in _DISPATCHED_METHODS:
            # Pipelines inspect these signatures to decide which arguments to pass.
            steps = None if name == "set_timesteps" else self._get_running_steps()
            implementation = getattr(self, f"_{name}")
            signature = getattr(steps or self.replaced, name, implementation)
            return wraps(signature)(lambda *args, **kwargs: implementation(*args, **kwargs))
        if name == "config":
            _config_owners[id(self.replaced.config)] = self
        return getattr(self._get_owner(name), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _DISPATCHED_METHODS:
            self.__dict__[name] = value
        else:
            setattr(self._get_owner(name), name, value)

    def __len__(self) -> int:
        return self.replaced.config.num_train_timesteps

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Inside a pipeline's call, `isinstance` sees the original scheduler's class."""
        if find_pipeline_frame() is None:
            return type(self)
        # CogVideoX's pipelines select the arguments of `step` by the class.
        parameters = list(inspect.signature(self.replaced.step).parameters)
        has_other_arguments = self._get_running_steps() and parameters[2:3] != ["sample"]
        return type(self if has_other_arguments else self.replaced)

    def __reduce__(self) -> tuple[object, ...]:
        return object.__new__, (PlanScheduler,), self._get_state()

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update({"_templates": ([], {})} | state, _local=threading.local())
        self.__dict__["from_config"] = self._from_config
        if "_latest_run" not in state:
            self.__dict__["_latest_run"] = _Run(self.replaced)
            with suppress(ValueError):  # each call then reports the mismatch
                self._latest_run.scheduler = copy.copy(self._get_templates()[self.plans[0]])

    def __copy__(self) -> "PlanScheduler":
        original = copy.copy(self.replaced)
        return self.__deepcopy__({id(self.replaced): original})

    def __deepcopy__(self, memo: dict[int, object]) -> "PlanScheduler":
        """Plans are immutable, so copies share them."""
        memo.update({id(form): form for plan in self.plans for form in (plan, plan.scalars)})
        return _create_scheduler(
            copy.deepcopy(self._get_state(), memo) | {"_templates": self._templates}
        )

    @classmethod
    def from_config(cls, config: Mapping[str, object], **kwargs: object) -> Any:
        """Create a scheduler with the same plans, as a server does for each request.

        Args:
            config: The original scheduler's config. If this method is called on the class, it
                must be the very object `scheduler.config`, which identifies the plans.
            **kwargs: Passed to the original scheduler's `from_config`.

        Returns:
            A `PlanScheduler` around a new original scheduler. With `return_unused_kwargs=True`,
            a tuple of that and the unused keywords.

        Raises:
            TypeError: It is called on the class, with a config of no `PlanScheduler`.
        """
        owner = _config_owners.get(id(config))
        if owner is None or owner.replaced.config is not config:
            raise TypeError(
                "config holds no plan, since it is not the config object of a PlanScheduler. "
                "Call pipe.scheduler.from_config(config), or PlanScheduler(plan, scheduler)."
            )
        return owner.from_config(config, **kwargs)

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: object
    ) -> None:
        """Write the original scheduler's config, and `plan.json`, `plan-2.json` and so on.

        Args:
            save_directory: The output directory.
            push_to_hub: Must be False.
            **kwargs: Passed to the original scheduler's `save_pretrained`.

        Raises:
            ValueError: `push_to_hub` is True.
        """
        if push_to_hub:
            raise ValueError(
                "push_to_hub=True would omit the plans. Save to a directory, and upload that."
            )
        self.replaced.save_pretrained(save_directory, **kwargs)
        for index, plan in enumerate(self.plans):
            plan.save(_get_plan_path(save_directory, index))
        for stale_path in _find_plan_paths(save_directory)[len(self.plans) :]:
            stale_path.unlink()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        subfolder: str | None = None,
        **_: object,
    ) -> "PlanScheduler":
        """Load what `save_pretrained` wrote.

        Args:
            pretrained_model_name_or_path: A local directory.
            subfolder: The scheduler's subdirectory in it.

        Returns:
            The scheduler with its plans.

        Raises:
            OSError: The directory has no `plan.json` or no config.
            ValueError: A plan file is invalid, or the config names no diffusers scheduler.
        """
        directory = Path(pretrained_model_name_or_path) / (subfolder or "")
        plans = list(map(load_plan, _find_plan_paths(directory) or [_get_plan_path(directory, 0)]))
        config = diffusers.DDPMScheduler.load_config(directory)
        class_name = str(config.get("_class_name"))
        base_class: Scheduler = getattr(diffusers.schedulers, class_name, None)
        if diffusers.SchedulerMixin not in getattr(base_class, "__mro__", ()):
            raise ValueError(f"{directory} names no diffusers scheduler: _class_name={class_name}.")
        return cls(plans, base_class.from_config(config))

    def _from_config(self, *args: object, **kwargs: object) -> object:
        result = self.replaced.from_config(*args, **kwargs)
        original, *unused = result if isinstance(result, tuple) else [result]
        state = {name: vars(self)[name] for name in ("plans", "_check", "_initial_options")}
        scheduler = _create_scheduler(state | {"replaced": original})
        return (scheduler, *unused) if unused else scheduler

    def _get_state(self) -> dict[str, object]:
        """Includes this thread's run, and never one that another thread may be stepping."""
        excluded = ("_local", "_latest_run", "_templates", "from_config")
        state = {name: value for name, value in vars(self).items() if name not in excluded}
        if run := getattr(self._local, "run", None):
            state["_latest_run"] = _Run(run.scheduler)
        return state

    def _get_run(self) -> _Run:
        """A thread that has set no timesteps continues the latest run."""
        return getattr(self._local, "run", self._latest_run)

    def _get_owner(self, name: str) -> Scheduler:
        return self._get_run().scheduler if name in _RUN_MEMBERS else self.replaced

    def _get_running_steps(self) -> PlanSteps | None:
        steps = self._local.run.scheduler if hasattr(self._local, "run") else None
        return steps if isinstance(steps, PlanSteps) and steps.running else None

    def _get_templates(self) -> dict[Plan, PlanSteps]:
        """The steps that each call copies. They are rebuilt and validated after a config edit."""
        original = self.replaced
        key = [*read_config(original).values(), getattr(original, "alphas_cumprod", None)]
        cached_key, templates = self._templates
        if len(key) != len(cached_key) or not all(map(operator.is_, key, cached_key)):
            forms = [form for plan in self.plans for form in (plan, plan.scalars) if form]
            templates = {form: PlanSteps(form, original) for form in forms}
            self.__dict__["_templates"] = key, templates
        return templates

    def _set_timesteps(self, *args: object, **kwargs: object) -> None:
        original = self.replaced
        call = get_current_call() or PipelineCall(None, {})
        arguments = (
            inspect.signature(original.set_timesteps).bind_partial(*args, **kwargs).arguments
        )
        grids = (arguments.get(name) for name in ("sigmas", "timesteps"))
        lengths = (len(grid) for grid in grids if grid is not None)
        step_count = next(lengths, arguments.get("num_inference_steps"))
        plans = [plan for plan in self.plans if step_count in (None, _get_step_count(plan))]
        probe = original
        if step_count and any(map(_get_reference_steps, plans)):
            probe = copy_scheduler(original)  # another thread may be stepping the original
            probe.set_timesteps(*args, **kwargs)
        reasons = {plan: self._find_difference(plan, call, probe, strict=True) for plan in plans}
        if not self._check and all(reasons.values()):
            reasons = {one: self._find_difference(one, call, probe, strict=False) for one in plans}

        if plan := next((plan for plan in plans if not reasons[plan]), None):
            form = plan if call.keeps_tensors(plan) else plan.scalars or plan
            steps = copy.copy(self._get_templates()[form])
            steps.set_timesteps(device=arguments.get("device"), check=self._check)
            steps.detects_resampling = call.pipe is None or bool(_find_callback(call))
            self._begin_run(_Run(steps), call, CallStatus(plan.nfe, plan, None))
            return
        for plan in plans:
            if not _get_reference_steps(plan):
                # So few steps of the original scheduler would give a worse image.
                self._begin_run(_Run(original), call, CallStatus(0, None, reasons[plan]))
                raise ValueError(reasons[plan])
        step_counts = " or ".join(map(str, sorted(set(map(_get_step_count, self.plans)))))
        default = f"A plan needs num_inference_steps={step_counts}, got {step_count}."
        reason = next(iter(reasons.values()), default)
        # A plan in the denoiser may still serve the call, and logs its own reason otherwise.
        if not any(ACCELERATOR in vars(module) for module in get_main_denoisers(call.pipe)):
            name = type(original).__name__
            _logger.warning("This call of %s steps runs on %s. %s", step_count, name, reason)
        original.set_timesteps(*args, **kwargs)
        run = _Run(original, None if call.pipe is None else ref(call.pipe))
        self._begin_run(run, call, CallStatus(0, None, reason))

    def _begin_run(self, run: _Run, call: PipelineCall, status: CallStatus) -> None:
        run.status = status
        self._local.run = self.__dict__["_latest_run"] = run
        if call.pipe is not None:
            set_last_call(call.pipe, status)

    def _find_difference(
        self, plan: Plan, call: PipelineCall, scheduler: Scheduler, *, strict: bool
    ) -> str | None:
        try:
            self._get_templates()
        except ValueError as error:
            return str(error)
        difference = call.find_difference(plan, scheduler, strict=strict)
        if difference or not (strict and plan.calibration):
            return difference
        if name := find_cache(call.pipe):
            return (
                f"The {name} has a cache, whose error would add to the plan's. "
                f"Call pipe.{name}.disable_cache(), or {OVERRIDE_HINT}."
            )
        if _get_reference_steps(plan):
            name = _find_callback(call) or _find_step_option(call)
            return name and (
                f"{name} counts steps, and this plan shortens the loop to {plan.nfe}. "
                f"Calibrate again for a plan that keeps the loop, or {OVERRIDE_HINT}."
            )
        # The grid of the original scheduler matters only where it decides the first noise level.
        options = _read_options(self.replaced)
        for name in options if plan.calibration.strength != 1 else ["clipping"]:
            if options[name] != self._initial_options[name]:
                return (
                    f"The scheduler's {name} changed from {self._initial_options[name]} to "
                    f"{options[name]}, which this plan ignores. "
                    f"Calibrate again, or {OVERRIDE_HINT}."
                )
        return None

    def _scale_model_input(self, sample: Tensor, *args: object, **kwargs: object) -> Tensor:
        """A pipeline that tests `type(self.scheduler)` calls this also where there is none."""
        scale = getattr(self._get_run().scheduler, "scale_model_input", None)
        return scale(sample, *args, **kwargs) if scale else sample

    def _step(self, *args: object, **kwargs: object) -> object:
        run = self._get_run()
        if run.status is None and self._check and not getattr(run.scheduler, "running", True):
            _reject_unverified_guidance(run.scheduler.plan)
        result = run.scheduler.step(*args, **kwargs)
        pipe = run.pipe and run.pipe()
        if pipe is not None and run.status and get_last_call(pipe) is run.status:
            run.status = run.status._replace(nfe=(run.status.nfe or 0) + 1)
            set_last_call(pipe, run.status)
        return result


def get_original_scheduler(pipe: Pipeline) -> Scheduler:
    """Return the pipeline's scheduler, or the original one if that is a `PlanScheduler`."""
    scheduler = getattr(pipe, "scheduler", None)
    if not isinstance(scheduler, diffusers.SchedulerMixin):
        raise TypeError(f"Expected a pipeline that holds a scheduler, got {type(pipe).__name__}.")
    return scheduler.replaced if isinstance(scheduler, PlanScheduler) else scheduler


def validate_plans(plan: Plan | Sequence[Plan]) -> list[Plan]:
    """Return the argument `plan` as a non-empty list."""
    plans = list(plan) if isinstance(plan, Sequence) else [plan]
    if not (plans and all(isinstance(entry, Plan) for entry in plans)):
        raise TypeError(f"plan must be an sk.Plan or a list of them, got {plan!r:.80}.")
    return plans


def _create_scheduler(state: dict[str, object]) -> PlanScheduler:
    scheduler = object.__new__(PlanScheduler)
    scheduler.__setstate__(state)
    return scheduler


def _read_options(scheduler: Scheduler) -> dict[str, object]:
    return {
        "clipping": get_clipping(scheduler),
        "config": get_scheduler_setting(scheduler),
        "shift": vars(scheduler).get("_shift"),
    }


def _reject_unverified_guidance(plan: Plan) -> None:
    if plan.calibration and plan.calibration.guidance != 1:
        raise ValueError(
            f"This plan was calibrated with guidance={plan.calibration.guidance:g}, which "
            "set_timesteps verifies. Call set_timesteps before step, or pass check=False."
        )


def _find_callback(call: PipelineCall) -> str | None:
    callbacks = (name for name in call.arguments if "callback" in name)
    return next((name for name in callbacks if callable(call.arguments[name])), None)


def _find_step_option(call: PipelineCall) -> str | None:
    """Return the name of an option that applies guidance to a range of step indices."""
    settings = call.settings
    if settings.get("skip_guidance_layers"):
        return "skip_guidance_layers"
    options = {name: settings[name] for name in settings if not name.startswith("skip_layer")}
    if isinstance(guider := settings.get("guider"), dict):
        options |= {f"guider.{name}": value for name, value in guider.items()}
    for name, value in options.items():
        values = value if isinstance(value, list) else [value]
        for pattern, neutral in _STEP_OPTIONS:
            is_step_option = pattern.fullmatch(name.removeprefix("guider."))
            if is_step_option and any(entry not in (None, neutral) for entry in values):
                return name
    return None


def _get_reference_steps(plan: Plan) -> int | None:
    """The steps of the run that the plan approximates. None for an ODE plan or a solver's."""
    return plan.calibration.num_inference_steps if plan.calibration else None


def _get_step_count(plan: Plan) -> int:
    """The `num_inference_steps` that selects this plan."""
    return _get_reference_steps(plan) or plan.nfe


def _select_runnable_form(plan: Plan) -> Plan:
    if plan.skips and plan.skips.loop.adds_noise:
        raise ValueError(
            "This plan needs the noise that the pipeline's own scheduler adds at every step, so a "
            "PlanScheduler cannot run it. Use accelerate(pipe, plan=plan)."
        )
    if not (plan.scalars and (plan.opening.stages or plan.reads_difference)):
        return plan
    _logger.warning(
        "A scheduler sees neither the first network input nor the two outputs of guidance, so it "
        "runs plan.scalars. sdekern.diffusers.calibrate fits a plan with a lower error for it."
    )
    return plan.scalars


def _get_plan_path(directory: str | os.PathLike[str], index: int) -> Path:
    return Path(directory, f"plan-{index + 1}.json" if index else "plan.json")


def _find_plan_paths(directory: str | os.PathLike[str]) -> list[Path]:
    return list(takewhile(Path.exists, (_get_plan_path(directory, index) for index in count())))
