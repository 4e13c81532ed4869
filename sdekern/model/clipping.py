"""Clipping of the predicted x0: a fixed bound or dynamic thresholding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._util import broadcast_per_sample, flatten_samples
from ..processes.validation import convert_fields, validate_range


@dataclass(frozen=True)
class DynamicThreshold:
    """Clamps x0 to ±s and divides it by s, where s is a quantile of each sample's |x0|.

    Args:
        quantile: The quantile of |x0| that gives s, in [0, 1].
        largest: The upper limit of s. Its lower limit is 1.

    Raises:
        ValueError: If `quantile` or `largest` is out of range.
    """

    quantile: float = 0.995
    largest: float = math.inf

    def __post_init__(self) -> None:
        convert_fields(self, "quantile", "largest")
        if not 0 <= self.quantile <= 1:
            raise ValueError(f"quantile must be in [0, 1], got {self.quantile}.")
        if not self.largest >= 1:
            raise ValueError(f"largest must be >= 1, got {self.largest}.")

    def __call__(self, x0: Tensor, extra: Tensor | None = None) -> Tensor:
        # topk, because torch.quantile sorts every element and rejects large inputs.
        magnitudes = flatten_samples(x0).abs()
        rank = (1 - self.quantile) * (magnitudes.shape[1] - 1)  # 0 is the largest magnitude
        top = magnitudes.topk(min(int(rank) + 2, magnitudes.shape[1])).values
        bound = torch.lerp(top[:, int(rank)], top[:, -1], rank - int(rank))
        bound = broadcast_per_sample(bound.clamp(1, self.largest), x0)
        return x0.clamp(-bound, bound) / bound


def clip_x0(x0: Tensor, clip: float | None, threshold: DynamicThreshold | None) -> Tensor:
    """Applies to a tensor the clipping that `StepCompiler.predict` compiles into a step."""
    if threshold:
        return threshold(x0)
    return x0.clamp(-clip, clip) if clip else x0


@dataclass(frozen=True, kw_only=True, eq=False)
class ClippingOptions:
    """The `clip` and `threshold` fields of models and solvers."""

    clip: float | None = None
    threshold: DynamicThreshold | None = None

    def __post_init__(self) -> None:
        if self.clip is not None:
            convert_fields(self, "clip")
            validate_range("clip", self.clip, positive=True)
        if self.threshold is not None and not isinstance(self.threshold, DynamicThreshold):
            raise TypeError(f"threshold must be a DynamicThreshold, got {self.threshold!r}.")
        if self.clip and self.threshold:
            raise ValueError(
                f"Pass either clip or threshold, got clip={self.clip} and {self.threshold}."
            )
