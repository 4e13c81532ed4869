"""Applies a user's edits of `Run.x` to the state of a sampling loop."""

import torch
from torch import Tensor

from .._util import flatten_samples, is_eager
from ..kernels import checks
from ..model import flatten_batch
from .loop import SamplingLoop

_COMPARED_ELEMENTS = 128
_COMPARED_SAMPLES = 16
_FALSE_POSITIVE_RATE = 1e-8
_REORDERED_MESSAGE = (
    "The samples in x were reordered, but the run's history of each sample was not. "
    "Use run.select(index), which moves the history too."
)


def apply_edits(loop: SamplingLoop) -> Tensor:
    """Returns the state, after copying the exposed state into it.

    The copy is unconditional, because writes through `.data` or numpy cannot be detected.
    """
    if loop.exposed_state is not None and not loop.done:
        replace_state(loop, loop.exposed_state)
    return loop.stepper.state


def get_edited_state(loop: SamplingLoop) -> Tensor:
    """Returns the flat state with any edits. For a finished run, that is the samples."""
    if not loop.done:
        return apply_edits(loop)
    if loop.is_reordered:
        raise ValueError(_REORDERED_MESSAGE)
    if loop.exposed_state is None:
        return loop.compute_samples()
    return flatten_batch(loop.options.layout, loop.exposed_state, "x")


def replace_state(loop: SamplingLoop, value: object) -> None:
    x, state = flatten_batch(loop.options.layout, value, "x"), loop.stepper.state
    if isinstance(x, Tensor) and x.ndim and len(x) != len(state):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but the run has {len(state)} samples. "
            "Use run.select(index) to change the batch size."
        )
    checks.check_like("x", x, "the state", state)
    if loop.has_sample_history and len(state) > 1 and is_eager():
        is_reordered = _is_reordered(x, state)
        if not is_reordered.is_cpu:
            loop.is_reordered = is_reordered | loop.is_reordered
        elif is_reordered:
            raise ValueError(_REORDERED_MESSAGE)
    loop.stepper.replace_state(loop.unguided_network.project(x))


def _is_reordered(x: Tensor, state: Tensor) -> Tensor:
    """Whether most of the samples of `x` that changed most are copies of other samples of `state`.

    A copy is nearer to its source than chance allows, so a small perturbation does not hide it.
    """
    stride = state[0].numel() // _COMPARED_ELEMENTS | 1
    new, old = (
        flatten_samples(tensor.detach().to(state.dtype))[:, ::stride] for tensor in (x, state)
    )
    changes, index = (new - old).norm(dim=1).topk(min(len(new), _COMPARED_SAMPLES))
    distances = torch.cdist(new[index], old, compute_mode="donot_use_mm_for_euclid_dist")
    nearest = distances.amin(1, keepdim=True)
    second_nearest = distances.where(distances > nearest, torch.inf).amin(1).minimum(changes)
    max_ratio = min(_FALSE_POSITIVE_RATE ** (1 / max(new.shape[1], 1)), 0.1)
    is_copy = nearest[:, 0] < max_ratio * second_nearest
    return 2 * is_copy.sum() > changes.count_nonzero()
