"""The results of a likelihood solve."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._util import make_sample_error


@dataclass(frozen=True)
class LikelihoodResult:
    """The log densities of a batch of B samples.

    Attributes:
        log_prob: The log densities in nats, as float64 of shape (B,).
        stderr: The estimated error of `log_prob` from probes, steps and rounding.
        latent: The samples at the highest noise level, where the prior is evaluated. It is a
            tensor, or a dict of tensors if the input is one.
        nfe: The number of network calls, summed over batches.
        sample_nfe: The number of network calls that each sample needed, as int64 of shape (B,).
        autodiff: The mode that was used: "vjp" or "jvp".
        dimensions: The dimension of each sample's space, as int64 of shape (B,). It is the number
            of elements, unless the model has `project`.
    """

    log_prob: Tensor
    stderr: Tensor
    latent: Any
    nfe: int
    sample_nfe: Tensor
    autodiff: str
    dimensions: Tensor


@dataclass(frozen=True)
class SampleResult(LikelihoodResult):
    """Samples with their log densities.

    Attributes:
        x: The samples at the lowest noise level, with the structure of `latent`.
    """

    x: Any


def validate_result(result: LikelihoodResult, stalled: Tensor, ids: int | Tensor) -> None:
    """Raise a SampleError if `log_prob` contains NaN. A bounded prior may correctly give -inf."""
    failed = result.log_prob.isnan()
    if failed.is_meta or not failed.any():
        return
    problems = []
    hint = ""
    if (failed & ~stalled).any():
        problems.append("met a non-finite value (NaN or infinity) in x or the network's output")
    if stalled.any():
        call_count = int(result.sample_nfe[stalled].max())
        problems.append(f"did not meet the tolerance within {call_count} network calls")
        hint = (
            "Either the network's output is random, or the density is very low: between modes, "
            "each nat takes about half a call at any tolerance. Raise max_nfe."
        )
    positions = failed.nonzero().flatten().tolist()
    raise make_sample_error(" or ".join(problems), positions, ids, result, hint)
