"""The dimension of a subspace that is given only by its orthogonal projection P.

The dimension is tr P. Basis vectors give it in one call of P for each element, which is quadratic
in the sample size. A probe that covers every k-th element gives the diagonal in k calls, with an
error wherever P couples two of those elements. Four prime strides are therefore compared element
by element, and are increased until their differences are too small to change the rounded trace.
"""

from collections.abc import Callable
from itertools import count, islice

import torch
from torch import Tensor

from .. import kernels
from .._util import flatten_samples, is_capturing

STRIDE_COUNT = 4
MIN_STRIDE = 4
STRIDE_GROWTH = 4
# Together, these require an error of seven standard errors for a wrong count.
MAX_STANDARD_ERROR = 0.1
MAX_DISTANCE_TO_INTEGER = 0.3


@torch.no_grad()
def count_dimensions(project: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return the dimension for each sample of a batch like `x`, as float64 of shape (B,)."""
    element_count = x.shape[1:].numel()
    can_read_values = not (x.is_meta or is_capturing(x.device))
    min_stride = MIN_STRIDE
    while can_read_values and 2 * sum(strides := _find_primes(min_stride)) < element_count:
        diagonals = torch.stack([_estimate_diagonal(project, x, stride) for stride in strides])
        trace = diagonals.sum(2, dtype=torch.float64).mean(0)
        # A coupled pair adds its error to two diagonal entries, which doubles the variance.
        variance = 2 * (diagonals - diagonals.mean(0)).square().sum((0, 2)) / (STRIDE_COUNT - 1)
        is_precise = variance / STRIDE_COUNT < MAX_STANDARD_ERROR**2
        if (is_precise & ((trace - trace.round()).abs() < MAX_DISTANCE_TO_INTEGER)).all():
            return trace.round()
        min_stride *= STRIDE_GROWTH
    return _estimate_diagonal(project, x, element_count).sum(1, dtype=torch.float64).round()


def _estimate_diagonal(project: Callable[[Tensor], Tensor], x: Tensor, stride: int) -> Tensor:
    """Return diag P as (B, elements), exact if P couples no two elements `stride` apart."""
    shape = (len(x), x.shape[1:].numel())
    uniform = kernels.fill(
        kernels.Distribution.UNIFORM, (1, shape[1]), (stride, 0, 0), dtype=x.dtype, device=x.device
    )
    # Continuous weights in ±[1, 2]. With signs alone, two estimates could share an error.
    weights = 2 * uniform - 1
    weights = weights + torch.ones_like(weights).copysign(weights)
    diagonal = x.new_empty(shape)
    for offset in range(stride):
        covered = slice(offset, None, stride)
        probe = x.new_zeros(shape)
        probe[:, covered] = weights[:, covered]
        diagonal[:, covered] = flatten_samples(project(probe.view(x.shape)))[:, covered]
    return diagonal / weights


def _find_primes(start: int) -> list[int]:
    """Return the first primes from `start`. They rarely divide the stride of an axis."""
    primes = (n for n in count(start) if all(n % divisor for divisor in range(2, n)))
    return list(islice(primes, STRIDE_COUNT))
