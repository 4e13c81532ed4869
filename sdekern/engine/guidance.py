"""Classifier-free guidance: its settings, and the combination of the two network outputs."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from .._util import broadcast_per_sample, flatten_samples, is_base_tensor, is_host_readable
from ..kernels import pack_coefficients, stack_coefficients
from ..model import Condition, validate_guidance_weight
from .prepared import Interval
from .stepper import GUIDED_OUTPUT, DeviceCoefficients, Stepper


class Guidance(NamedTuple):
    uncond: Condition
    weight: float | Tensor
    rescale: float
    interval: Interval | None

    def select_samples(self, select: Callable[[Condition], Condition]) -> "Guidance":
        return self._replace(uncond=select(self.uncond), weight=select(self.weight))


def validate_guidance(
    uncond: object,
    weight: float | Tensor,
    rescale: float,
    interval: Sequence[float] | None,
    x: Tensor,
) -> Guidance | None:
    """Returns None if the unconditional branch is never evaluated."""
    weight = validate_guidance_weight(uncond, weight, x)
    if not (is_number(rescale) and 0 <= rescale <= 1):
        raise ValueError(f"guidance_rescale must be a number in [0, 1], got {rescale!r}.")
    if interval is not None:
        if uncond is None:
            raise ValueError(f"guidance_interval={interval!r} needs uncond=, got uncond=None.")
        is_pair = hasattr(interval, "__len__") and len(interval) == 2
        if not (is_pair and all(map(is_number, interval)) and interval[0] <= interval[1]):
            raise ValueError(f"guidance_interval must be (low, high) times, got {interval!r}.")
        interval = (float(interval[0]), float(interval[1]))
    if isinstance(weight, Tensor):
        is_one = is_host_readable(weight) and is_base_tensor(weight) and bool((weight == 1).all())
    else:
        is_one = weight == 1
    return None if uncond is None or is_one else Guidance(uncond, weight, float(rescale), interval)


def is_number(value: object) -> bool:
    return isinstance(value, float | int | Real) or getattr(value, "ndim", None) == 0


def combine_outputs(
    stepper: Stepper,
    out: Tensor,
    uncond: Tensor,
    weight: float | Tensor | DeviceCoefficients,
    rescale: float,
) -> Tensor:
    """Returns bitwise the guided output of a fused step. Rescaling follows Lin et al. (2024)."""
    if isinstance(weight, DeviceCoefficients):
        guided = stepper.launch(weight.guided_output, out, uncond)
    else:
        values = pack_coefficients([GUIDED_OUTPUT], guidance=weight, step=0.0)
        coefficients = stack_coefficients(values) if isinstance(weight, Tensor) else values
        guided = stepper.launch(coefficients, out, uncond)
    if not rescale:
        return guided
    conditional_std = flatten_samples(out.to(guided.dtype)).std(dim=1, correction=0)
    guided_std = flatten_samples(guided).std(dim=1, correction=0)
    ratio = torch.where(guided_std > 0, conditional_std / guided_std, 1.0)
    return guided * broadcast_per_sample(rescale * ratio + 1 - rescale, guided)
