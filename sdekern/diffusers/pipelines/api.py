"""`accelerate`, `restore` and `get_status`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from ...calibration.workload import MAX_NFE, validate_range
from ...plan import Plan
from ...plan.calibration import create_mismatch_error
from .accelerator import Accelerator
from .call import OVERRIDE_HINT, Pipeline, PipelineCall
from .fusing import find_scheduler_attributes, fuse_schedulers, unfuse_schedulers
from .hooks import get_accelerator, set_accelerator, use_accelerator
from .plan_scheduler import PlanScheduler, get_original_scheduler, validate_plans
from .plan_steps import PlanSteps
from .status import Status, get_last_call, get_main_denoisers, set_last_call

MAX_RECORDED_SAMPLES = 100_000

PipelineT = TypeVar("PipelineT")


def accelerate(
    pipe: PipelineT,
    *,
    nfe: int | None = None,
    recorded_samples: int = 4,
    plan: Plan | Sequence[Plan] | None = None,
    check: bool = True,
    kernel_noise: bool = False,
) -> PipelineT:
    """Make a diffusers pipeline faster, in place.

    With `nfe` or `plan`, calls evaluate the denoiser at fewer steps. These replace any earlier
    plans of the pipeline. With neither, the pipeline gets fused schedulers, which give the same
    images.

    Args:
        pipe: A `DiffusionPipeline` or a `ModularPipeline`.
        nfe: The number of steps at which to evaluate the denoiser, from 1 to 50. A plan is
            learned for each setting (timesteps, size, guidance) that no `plan` covers.
        recorded_samples: The number of samples of each setting that run in full, and from which
            its plan is learned.
        plan: One plan or several. Each call gets the first that covers it.
        check: False lets `plan` run on other guidance, sizes or weights than it was fitted for.
        kernel_noise: Fused schedulers draw their noise inside the kernel. That is faster, and a
            seed then gives another image.

    Returns:
        `pipe`.

    Raises:
        TypeError: `pipe` holds no scheduler, or `plan` is not a plan.
        ValueError: An argument is out of range, `plan` is for other weights or another noise
            schedule, or there is neither `nfe`, `plan` nor a fused form of the scheduler.

    Example:
        ```py
        accelerate(pipe, nfe=10)
        image = pipe("a prompt", num_inference_steps=28).images[0]
        ```
    """
    if nfe is None and plan is None:
        fuse_schedulers(pipe, kernel_noise)
        return pipe
    learning = (0, 0)
    if nfe is not None:
        recorded_samples = validate_range(
            "recorded_samples", recorded_samples, 1, MAX_RECORDED_SAMPLES
        )
        learning = validate_range("nfe", nfe, 1, MAX_NFE), recorded_samples
    plans = [] if plan is None else _validate_plans(pipe, plan, check)
    skipping_plans = [one for one in plans if one.skips]
    accelerator = None
    if skipping_plans or nfe:
        _validate_denoiser(pipe)
        accelerator = Accelerator(skipping_plans, *learning, check)
    _set_scheduler_plans(pipe, [one for one in plans if not one.skips], check)
    set_accelerator(pipe, accelerator)
    _set_saved_plans(pipe, plans)
    set_last_call(pipe, None)
    return pipe


def restore(pipe: PipelineT) -> PipelineT:
    """Undo `accelerate`, and discard the plans that were learned.

    Pipelines that share the denoiser, as `from_pipe` makes them, stop skipping steps too.

    Args:
        pipe: The pipeline.

    Returns:
        `pipe`.

    Raises:
        TypeError: `pipe` holds no scheduler.
    """
    for attribute in find_scheduler_attributes(pipe):
        if isinstance(scheduler := attribute.get_scheduler(), PlanScheduler):
            attribute.set_scheduler(scheduler.replaced)
    unfuse_schedulers(pipe)
    set_accelerator(pipe, None)
    _set_saved_plans(pipe, [])
    set_last_call(pipe, None)
    return pipe


def get_status(pipe: Pipeline) -> Status:
    """Report a pipeline's plans, and what this thread's last call did.

    Args:
        pipe: The pipeline, or one that shares its denoiser.

    Returns:
        `last_call`, with `nfe`, `plan` and `fallback_reason`, and `plans`.

    Raises:
        TypeError: `pipe` holds no scheduler.

    Example:
        ```py
        print(get_status(pipe).last_call.fallback_reason)
        for index, plan in enumerate(get_status(pipe).plans):
            plan.save(f"plan-{index}.json")
        ```
    """
    get_original_scheduler(pipe)
    accelerator = get_accelerator(pipe)
    plans = [
        *getattr(pipe.scheduler, "plans", ()),
        *(accelerator.get_plans() if accelerator else ()),
    ]
    return Status(get_last_call(pipe), plans)


@contextmanager
def use_plan(pipe: Pipeline, plan: Plan | None, check: bool = True) -> Iterator[Pipeline]:
    """Yields a shallow copy of `pipe` that runs only `plan`, or no plan, and records nothing."""
    plans = [] if plan is None else _validate_plans(pipe, plan, check)
    copy = _copy_pipeline(pipe)
    accelerator = None
    if plan and plan.skips:
        accelerator = Accelerator(plans, check=check)
    elif plan:
        copy.__dict__["scheduler"] = PlanScheduler(plan, get_original_scheduler(pipe), check=check)
    with use_accelerator(copy, accelerator):
        yield copy


def _validate_plans(pipe: Pipeline, plan: Plan | Sequence[Plan], check: bool) -> list[Plan]:
    plans = validate_plans(plan)
    scheduler = get_original_scheduler(pipe)
    call = PipelineCall(pipe, {})
    for one in plans:
        if one.skips:
            PlanSteps(one, scheduler)  # raises for another noise schedule or prediction type
        if check and one.calibration and (other := call.find_other_weights(one.calibration)):
            raise create_mismatch_error(other, OVERRIDE_HINT)
    return plans


def _validate_denoiser(pipe: Pipeline) -> None:
    get_original_scheduler(pipe)
    if not get_main_denoisers(pipe):
        raise ValueError(
            f"{type(pipe).__name__} has no module named unet, transformer, prior or decoder, "
            "so there is no denoiser to skip."
        )


def _set_scheduler_plans(pipe: Pipeline, plans: list[Plan], check: bool) -> None:
    """Installs a `PlanScheduler` for `plans`, or removes it if there are none."""
    current = pipe.scheduler
    original = get_original_scheduler(pipe)
    scheduler = PlanScheduler(plans, original, check=check) if plans else original
    for attribute in find_scheduler_attributes(pipe):
        if attribute.get_scheduler() is current and scheduler is not current:
            attribute.set_scheduler(scheduler)


def _set_saved_plans(pipe: Pipeline, plans: list[Plan]) -> None:
    """Makes `save_pretrained` write `plans`, which diffusers can load only as a scheduler."""
    pipe.__dict__.pop("save_pretrained", None)
    storable = [plan for plan in plans if not (plan.skips and plan.skips.loop.adds_noise)]
    if any(plan.skips for plan in storable):
        pipe.__dict__["save_pretrained"] = partial(_save_with_plans, pipe, storable)


def _save_with_plans(pipe: Pipeline, plans: list[Plan], *args: object, **kwargs: object) -> None:
    copy = _copy_pipeline(pipe)
    copy.scheduler = PlanScheduler(plans, get_original_scheduler(pipe))
    type(pipe).save_pretrained(copy, *args, **kwargs)


def _copy_pipeline(pipe: Pipeline) -> Pipeline:
    """A shallow copy, with the original scheduler."""
    copy = object.__new__(type(pipe))
    copy.__dict__.update(vars(pipe), scheduler=get_original_scheduler(pipe))
    return copy
