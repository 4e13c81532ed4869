"""`sdekern.diffusers.calibrate`, which fits a plan to a pipeline of any model."""

import math
from collections.abc import Sequence
from typing import Any, overload

import diffusers

from ...calibration.fitting import fit_plans
from ...calibration.workload import Request, Workload, validate_range
from ...plan import Plan
from .call import Pipeline, find_cache
from .driver import Driver
from .examples import Examples
from .loop_runner import LoopRunner
from .ode_runner import OdeRunner
from .plan_scheduler import get_original_scheduler
from .schedule import is_stochastic

MAX_INFERENCE_STEPS = 1000


@overload
def calibrate(pipe: Pipeline, nfe: int = 10, **options: Any) -> Plan: ...
@overload
def calibrate(pipe: Pipeline, nfe: Sequence[int], **options: Any) -> list[Plan]: ...
def calibrate(
    pipe: Pipeline,
    nfe: int | Sequence[int] = 10,
    *,
    num_inference_steps: int | None = None,
    seed: int | None = None,
    passes: int | None = None,
    paths: int | None = None,
    teacher_steps: int | None = None,
    rounds: int | None = None,
    batch_size: int | None = None,
    tensors: bool = True,
    check: bool = True,
    progress: bool = True,
    **pipeline_arguments: Any,
) -> Plan | list[Plan]:
    """Fit a plan of few network calls to a pipeline, and measure it on held-out examples.

    Args:
        pipe: A diffusers pipeline. It is left unchanged, but no other thread may use its modules
            during the calibration.
        nfe: The network calls for each sample, at most 50. A list shares one teacher run.
        num_inference_steps: The plan reproduces the pipeline's own run of this many steps, and
            serves calls that ask for them. Without it, the plan follows the ODE and serves calls
            that ask for `nfe` steps.
        seed: Determines the noise and the held-out examples. Random by default.
        passes: The maximum number of single-sample network calls for one plan. The default is
            1,000 with `num_inference_steps`, and 3,000 without.
        paths: The number of teacher trajectories to fit on. By default it follows from `passes`.
        teacher_steps: The calls along each trajectory of the ODE. By default from `passes`.
        rounds: The steps of refinement with the network. By default from `passes`.
        batch_size: The maximum number of samples in one pipeline call. The default is 1.
        tensors: False fits only scalar weights.
        check: Whether to reject the ODE of a network that looks distilled.
        progress: Whether to print the expected duration and show a progress bar.
        **pipeline_arguments: The pipeline's own arguments. A list or a batched tensor contains
            examples, and a list of guidance scales is a range for the plan to cover.

    Returns:
        A plan for `accelerate(pipe, plan=plan)`, or a list of plans if `nfe` is a list.
        `plan.calibration` has the measured errors.

    Raises:
        TypeError: The pipeline has no such argument, or an option is not an integer.
        ValueError: An option is out of range, `passes` is too low, or no plan can run in this
            pipeline. The message gives the reason.

    Example:
        ```py
        plan = calibrate(pipe, nfe=10, num_inference_steps=28, prompt=prompts)
        accelerate(pipe, plan=plan)
        ```
    """
    request = Request(
        nfe, seed, passes, paths, teacher_steps, rounds, batch_size, tensors, check, progress
    )
    scheduler = get_original_scheduler(pipe)
    _validate_pipeline(pipe)
    steps = num_inference_steps
    if steps is not None:
        steps = validate_range("num_inference_steps", steps, 2, MAX_INFERENCE_STEPS)
        if teacher_steps:
            raise ValueError(
                f"teacher_steps is for the ODE, got {teacher_steps} with "
                f"num_inference_steps={steps}. Pass only one of them."
            )
        if is_stochastic(scheduler):
            raise ValueError(
                f"{type(scheduler).__name__} adds noise at each step, which calibrate cannot "
                f"reproduce. Use accelerate(pipe, nfe={max(request.nfe_values)}), or give the "
                "pipeline a deterministic scheduler."
            )
    elif pipe.config.get("is_distilled"):
        raise ValueError(
            f"This {type(pipe).__name__} is distilled, so it follows no ODE. Pass "
            "num_inference_steps=, for a plan that reproduces its own run."
        )
    examples = Examples(pipe, pipeline_arguments, request.resolved_seed)
    driver = Driver(pipe, examples, request.resolved_seed)
    with driver.attach_hooks():
        if steps:
            runner: LoopRunner | OdeRunner = LoopRunner(driver, scheduler, request, steps)
        else:
            runner = OdeRunner(driver, scheduler, request)
        workload = Workload.from_request(
            request, math.prod(runner.shape), is_pipeline=True, loop_steps=len(runner.loop_levels)
        )
        return fit_plans(runner, request, workload)


def _validate_pipeline(pipe: Pipeline) -> None:
    """Rejects what can be detected without a call."""
    if any(isinstance(component, diffusers.DiffusionPipeline) for component in vars(pipe).values()):
        raise ValueError(
            f"{type(pipe).__name__} denoises several latents. Calibrate each pipeline inside it."
        )
    if name := find_cache(pipe):
        raise ValueError(
            f"The {name} has a cache, so its output depends on earlier steps. A plan replaces a "
            f"cache: call pipe.{name}.disable_cache()."
        )
