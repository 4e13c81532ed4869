"""Validates the noise levels that callers pass to the drop-in samplers."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

# Below this noise level, eight standard deviations fit in float16.
FLOAT16_SAFE_SIGMA = torch.finfo(torch.float16).max / 8


def check_decreasing(sigmas: Sequence[float]) -> None:
    """Raises if a sigma increases by more than float32 rounding, which is a zero step."""
    for sigma, next_sigma in pairwise(sigmas):
        if next_sigma > sigma * (1 + 1e-5):
            raise ValueError(
                f"Stochastic samplers need decreasing noise levels, but sigma increases from "
                f"{sigma:g} to {next_sigma:g}. Use a deterministic sampler for inversion."
            )


def check_float16_overflow(sigma: float, *states: Tensor) -> None:
    """Raises on a float16 overflow. This synchronizes, so it is skipped at small `sigma`."""
    if sigma > FLOAT16_SAFE_SIGMA and any(
        x.dtype == torch.float16 and x.isinf().any() for x in states
    ):
        raise OverflowError(
            f"A float16 sample cannot hold noise of sigma {sigma:g}: its maximum is 65504. "
            "Keep the sample and the model output in float32 or bfloat16, or lower the sigma."
        )


def check_constant(name: str, table: Tensor) -> None:
    if table.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but the fused steps treat noise levels as constants. "
            "Detach it, or use the upstream sampler to learn a schedule."
        )
