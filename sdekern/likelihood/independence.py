"""Detects a network whose output for one sample depends on other samples of the batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._util import broadcast_per_sample, flatten_samples
from .vector_field import VectorField

# Scaling by these is exact in every floating-point format.
_SAMPLE_WEIGHTS = (1.0, 0.0, -1.0, 0.5, -0.25, -0.5, 0.25)
# Nondeterministic kernels change a result by less than this fraction.
MIN_RELATIVE_TOLERANCE = 1e-3


class DependentSamples(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "The rows of x are not independent: the output of the network or of project for one "
            "row depends on other rows, so a row has no density of its own. If rows are the nodes "
            "of graphs, pad each graph into one row of shape (nodes, features), and mask the "
            "padding with sk.Model(..., project=). If the network normalises over the batch, give "
            "it fixed statistics."
        )


def make_sample_weights(x: Tensor) -> Tensor:
    """Return one weight for each sample. Jacobian products commute with them only if the samples
    are independent.

    A weight is chosen by the digit sum of the sample's index, so the weights have no period.
    """
    base = len(_SAMPLE_WEIGHTS)
    index = torch.arange(len(x), device=x.device)
    digit_sum = sum(index // base**digit for digit in range(len(x).bit_length()))
    return broadcast_per_sample(x.new_tensor(_SAMPLE_WEIGHTS)[digit_sum % base], x)


def find_changed_samples(
    actual: Tensor, expected: Tensor, rounding: float, floor: Tensor | float = 0.0
) -> Tensor:
    """Mark the samples whose difference exceeds their rounding errors by more than `floor`."""
    tolerance = max(MIN_RELATIVE_TOLERANCE, 8 * rounding) * flatten_samples(expected).norm(dim=1)
    return flatten_samples(actual - expected).norm(dim=1) > tolerance + floor


def detect_coupling(evaluate: Callable[[Tensor], Tensor], x: Tensor, rounding: float) -> bool:
    """Return whether perturbing some samples changes the outputs of the others.

    `evaluate(is_perturbed)` returns the outputs with the marked samples perturbed.
    """
    is_selected = make_sample_weights(x).flatten() > 0
    unperturbed = torch.zeros_like(is_selected)
    expected = evaluate(unperturbed).to(x.dtype, copy=True)

    def changes_others(is_perturbed: Tensor) -> bool:
        changed = find_changed_samples(evaluate(is_perturbed), expected, rounding)
        return bool((changed & ~is_perturbed).any())

    # The last call excludes a network whose output is random.
    is_suspect = changes_others(is_selected) or changes_others(~is_selected)
    return is_suspect and not changes_others(unperturbed)


def detect_shared_time(field: VectorField, x: Tensor, low_time: float, high_time: float) -> bool:
    """Return whether the network applies one time to several samples, as `t[0]` does.

    Raises:
        ValueError: If it does, and cannot be called for one sample either.
    """
    rounding = field.properties.rounding
    low, high = (x.new_full((len(x),), time) for time in (low_time, high_time))
    # Perturbing in both directions detects t.min() as well as t.max().
    time = low.where(torch.arange(len(x), device=x.device) % 2 > 0, high)
    mixed = field(time, x).to(x.dtype, copy=True)
    for shared in (low, high):
        out = field(shared, x).to(x.dtype, copy=True)
        if (find_changed_samples(mixed, out, rounding) & (time == shared)).any():
            break
    else:
        return False
    is_random = find_changed_samples(field(shared, x), out, rounding).any()
    if is_random:
        return False
    last_index = torch.full((1,), len(x) - 1, device=x.device)
    if field.select_if_equal(last_index, shared, x, out) is None:
        raise ValueError(
            "The network applies one sample's time t to other samples, and fails on a single "
            "sample, so samples cannot choose their own steps. Pass steps=, or make the network "
            "use t[i] for sample i."
        )
    return True
