"""`advance`: one network call for the next step of several runs."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from .._util.torch_private import set_grad_enabled
from ..model import BoundNetwork
from .loop import SamplingLoop
from .run import Run, get_loop

# What the models of the runs must share. Their clipping may differ.
_get_network_settings = attrgetter(
    "net", "process", "prediction", "learned_variance", "integer_time", "project", "layout"
)


def advance(runs: Iterable[Run[Any]]) -> None:
    """Takes one step in each run, with one call of their shared network.

    The runs may be at any positions of any plans, and may differ in batch size, seed, guidance and
    conditioning tensors. If validation or the network raises, no run has changed.

    Args:
        runs: Unfinished runs from `Sampler.start`.

    Raises:
        TypeError: If `runs` is not an iterable of runs.
        ValueError: If a run is done or listed twice, or the runs cannot share a network call.

    Example:
        ```python
        while unfinished := [run for run in runs if not run.done]:
            sk.advance(unfinished)
        ```
    """
    if not isinstance(runs, Iterable):
        raise TypeError(f"runs must be a list of runs, got {type(runs).__name__}.")
    loops = _validate_runs(list(runs))
    if not loops:
        return
    networks = [loop.network for loop in loops]
    # A guided run contributes its state twice.
    states = [x for loop in loops for x in [loop.stepper.state] * loop.network.branch_count]
    batch_sizes = [network.input_size for network in networks]
    recording_flags = [loop.should_record_gradients() for loop in loops]
    model = loops[0].model
    with torch.set_grad_enabled(any(recording_flags)):
        x = torch.cat(states).to(loops[0].options.network_dtype)
        time = torch.from_numpy(np.repeat([loop.stepper.level.time for loop in loops], batch_sizes))
        # A copy from pageable memory is staged immediately, so this does not synchronize.
        time = time.to(states[0].dtype).to(x.device, non_blocking=True)
        with model.enter_evaluation_mode():
            out, _, variance = BoundNetwork.concatenate(networks)(x, time)
        if any(loop.options.callback for loop in loops):
            # A callback may call the network, which may reuse the memory of its output.
            out, variance = out.clone(), None if variance is None else variance.clone()
        outputs = iter(out.split_with_sizes([len(state) for state in states]))
        variances = [None] * len(loops) if variance is None else variance.split(batch_sizes)
        for loop, is_recording, run_variance in zip(loops, recording_flags, variances, strict=True):
            set_grad_enabled(is_recording)
            loop.stepper.writes_input = False
            out = next(outputs)
            uncond = next(outputs) if loop.network.branch_count == 2 else None
            loop.apply_step(out, uncond, None if run_variance is None else run_variance[: len(out)])


def _validate_runs(runs: Sequence[object]) -> list[SamplingLoop]:
    loops: list[SamplingLoop] = []
    formats = []
    for index, run in enumerate(runs):
        if not isinstance(run, Run):
            raise TypeError(f"advance takes runs from sampler.start, got {type(run).__name__}.")
        if run.done:
            raise ValueError(f"Run {index} has ended. Omit it, and read its result from run.x.")
        loops.append(loop := get_loop(run))
        model, first_model = loop.model, loops[0].model
        if model is not first_model and (
            _get_network_settings(model) != _get_network_settings(first_model)
        ):
            raise ValueError(f"Runs 0 and {index} have different models. Advance them separately.")
        x = loop.stepper.state
        formats.append((tuple(x.shape)[1:], x.dtype, loop.options.network_dtype, x.device))
        if formats[index] != formats[0]:
            raise ValueError(
                "Runs in one call must agree in sample shape, dtypes and device, but run 0 has "
                f"{formats[0]} and run {index} has {formats[index]}."
            )
    if len(set(map(id, runs))) < len(runs):
        raise ValueError("A run is listed twice in runs, but can take only one step per call.")
    return loops
