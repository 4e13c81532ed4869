"""`sk.calibrate`."""

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack, overload

import torch

from .. import ops
from ..model import Layout, Model, check_model
from ..model.network import validate_guidance_weight
from ..plan import Plan
from .fitting import fit_plans
from .model_runner import ModelRunner
from .workload import Request, Workload

SampleShape = Sequence[int] | Mapping[str, Sequence[int]]


class _Options(TypedDict, total=False):
    """The keywords of `calibrate`, for its overloads."""

    cond: object
    uncond: object
    guidance: float
    guidance_rescale: float
    seed: int | None
    passes: int | None
    paths: int | None
    teacher_steps: int | None
    rounds: int | None
    batch_size: int | None
    tensors: bool
    check: bool
    progress: bool


@overload
def calibrate(
    model: Model, shape: SampleShape | None = None, nfe: int = 10, **options: Unpack[_Options]
) -> Plan: ...
@overload
def calibrate(
    model: Model,
    shape: SampleShape | None = None,
    nfe: Sequence[int] = ...,
    **options: Unpack[_Options],
) -> list[Plan]: ...
def calibrate(
    model: Model,
    shape: SampleShape | None = None,
    nfe: int | Sequence[int] = 10,
    *,
    cond: object = None,
    uncond: object = None,
    guidance: float = 1.0,
    guidance_rescale: float = 0.0,
    seed: int | None = None,
    passes: int | None = None,
    paths: int | None = None,
    teacher_steps: int | None = None,
    rounds: int | None = None,
    batch_size: int | None = None,
    tensors: bool = True,
    check: bool = True,
    progress: bool = True,
) -> Plan | list[Plan]:
    """Fit a plan of few network calls to a model's ODE, without gradients.

    Args:
        model: The model to fit.
        shape: The shape of one sample without the batch, or a dict of such shapes. The default is
            `model.shape`.
        nfe: The network calls for each sample, at most 50. A list shares one teacher run.
        cond: Any number of conditioning examples in any order, in the form that `sample` takes.
            Duplicates are dropped, and a quarter are held out for the report.
        uncond: The unconditional input of guidance, as in `sample`.
        guidance: The guidance weight that the plan will run with.
        guidance_rescale: The rescaling that the plan will run with.
        seed: Determines the noise and the held-out examples. Random by default.
        passes: The maximum number of single-sample network calls for one plan. The default is
            3,000, and more for a sample of fewer than 1,024 elements.
        paths: The number of teacher trajectories to fit on. By default it follows from `passes`.
        teacher_steps: The calls along each trajectory. By default it follows from `passes`.
        rounds: The steps of refinement with the network. By default it follows from `passes`.
        batch_size: The maximum number of samples in one network call. The default is the number
            of held-out trajectories.
        tensors: False fits only scalar weights, whose steps are single kernel launches.
        check: Whether to reject a network that looks distilled.
        progress: Whether to print the expected duration and show a progress bar.

    Returns:
        A plan for `sample(..., solver=plan)`, or a list of plans if `nfe` is a list.
        `plan.calibration` has its error on held-out noise, and that of the best built-in solver.
        If that solver's error is lower, the plan is that solver's.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An option is out of range, `passes` is too low, or the network is distilled.
        SampleError: The network returned non-finite values.

    Example:
        ```py
        plan = sk.calibrate(model, (3, 32, 32), nfe=5)
        x = sk.sample(model, (64, 3, 32, 32), solver=plan)
        ```
    """
    check_model(model)
    request = Request(
        nfe, seed, passes, paths, teacher_steps, rounds, batch_size, tensors, check, progress
    )
    shape = model.shape if shape is None else shape
    if isinstance(shape, Mapping):
        layout, (_, size) = Layout.from_batch({name: (1, *entry) for name, entry in shape.items()})
        model, shape = model.with_layout(layout), (size,)
    shape = _validate_shape(shape)
    workload = Workload.from_request(request, math.prod(shape), is_pipeline=False)
    weight = float(validate_guidance_weight(uncond, guidance, torch.empty(1, device="cpu")))
    runner = ModelRunner(
        model,
        shape,
        request.resolved_seed,
        {"cond": cond, "uncond": uncond},
        {"guidance": weight, "guidance_rescale": float(guidance_rescale)},
        request.batch_size or workload.held_out_count,
    )
    return fit_plans(runner, request, workload)


def _validate_shape(shape: Sequence[int] | None) -> tuple[int, ...]:
    if shape is None:
        raise ValueError("model.shape is None, so pass the shape of one sample as shape=.")
    ops.validate_shape(shape)
    if not all(shape):
        raise ValueError(f"shape must have no empty dimension, got {tuple(shape)}.")
    return tuple(map(int, shape))
