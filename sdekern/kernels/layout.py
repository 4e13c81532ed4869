"""The operands of the kernels, and the coefficient layout that csrc/shared/launch.h reads.

A step computes each output y_j as

    out = uncond + guidance·(out - uncond)                  if `uncond` is not None
    d   = clamp(clamp_x·x + clamp_out·out, -bound, bound)   if bound > 0, else 0
    y_j = output_weights[j] · (x, out, d, z, *history)      z is the noise of step `step`

The coefficients of one launch are the five header values followed by the weights of each output.
They are passed by value as a tuple, or as a table: a float64 tensor on the operands' device, with
one coefficient vector for the batch or one for each sample.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .noise import NoiseKey

MAX_HISTORY = 12
MAX_OUTPUTS = 6
# `moments` reduces its last two outputs, a and b, to five sums instead of storing them.
REDUCED_OUTPUTS = 2
MOMENT_COUNT = 5

# Indices into the header.
GUIDANCE = 0
CLAMP_X = 1
CLAMP_OUT = 2
BOUND = 3
STEP = 4
HEADER_SIZE = 5

# Indices into the weights of one output.
X = 0
OUT = 1
CLAMPED = 2
NOISE = 3
FIRST_HISTORY = 4

Coefficients = tuple[float, ...] | Tensor


class Moments:
    """Indices of Σa, Σb, Σa², Σab and Σb² in the result of `moments`."""

    A = 0
    B = 1
    AA = 2
    AB = 3
    BB = 4


class StepOperands(NamedTuple):
    """The arguments of a back end's `step`, in order."""

    coefficients: Coefficients
    x: Tensor
    out: Tensor
    outputs: Sequence[Tensor]
    history: Sequence[Tensor] = ()
    uncond: Tensor | None = None
    key: NoiseKey | None = None

    @property
    def inputs(self) -> list[Tensor]:
        return [self.x, self.out, *self.history, *([] if self.uncond is None else [self.uncond])]


class TraceOperands(NamedTuple):
    """The arguments of a back end's `trace`, in order.

    Attributes:
        total: Float64 of shape (B,). Receives `weight` times each sample's sum of
            signs ⊙ products, averaged over the probes.
        products: Jacobian products of shape (probes, B, ...).
        weight: A number, or a tensor with one value or one for each sample.
        key: The key that the probes were drawn with.
        step: The step that the probes were drawn with.
        sign_mask: The mask that the probes were drawn with.
        terms: Receives signs ⊙ products summed over the probes, without a gradient.
        accumulate: Whether to add to `total` and `terms` instead of overwriting them.
    """

    total: Tensor
    products: Tensor
    weight: float | Tensor
    key: NoiseKey
    step: int = 0
    sign_mask: Tensor | None = None
    terms: Tensor | None = None
    accumulate: bool = True


def pack_coefficients(
    output_weights: Sequence[Sequence[float | Tensor]],
    *,
    guidance: float | Tensor = 1.0,
    clamp: Sequence[float | Tensor] = (0.0, 0.0, 0.0),
    step: float | Tensor = 0,
) -> tuple[Any, ...]:
    """Flattens the coefficients of one launch. `clamp` is (clamp_x, clamp_out, bound)."""
    return (guidance, *clamp, step, *[weight for weights in output_weights for weight in weights])


def stack_coefficients(values: Sequence[float | Tensor]) -> Tensor:
    """Stacks numbers and at least one tensor into a coefficient table."""
    like = next(value for value in values if isinstance(value, Tensor))
    columns = [v if isinstance(v, Tensor) else like.new_full((), v) for v in values]
    return torch.stack(torch.broadcast_tensors(*columns), dim=-1)


def count_coefficients(output_count: int, history_count: int) -> int:
    """The number of coefficients of one launch."""
    return HEADER_SIZE + output_count * (FIRST_HISTORY + history_count)
