"""Validates a model's projection, and caches the dimensions of its subspaces."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .. import ops
from .._util import flatten_samples, is_capturing, is_eager
from .dimensions import count_dimensions

Projection = Callable[[Tensor], Tensor]

_TOLERANCE = 1e-3  # relative
_MAX_CACHED_SUBSPACES = 1 << 16


@torch.no_grad()
def validate_projection(project: Projection, x: Tensor) -> None:
    """Raises unless `project` is an orthogonal projection of each sample of a batch like `x`."""
    z = ops.randn(x.shape, seed=0, dtype=x.dtype, device=x.device)
    with _disable_autocast(x):
        projected = project(z)
        removed = z - projected
        idempotence_error = project(removed).norm() / z.norm()
    overlaps = flatten_samples(projected * removed).sum(1) / flatten_samples(z * z).sum(1).norm()
    if torch.maximum(idempotence_error, overlaps.norm()) < _TOLERANCE:
        return
    hint = "It must be linear, idempotent and symmetric."
    if idempotence_error < _TOLERANCE and overlaps.sum().abs() < _TOLERANCE:
        hint = "It mixes samples, so the rows are not independent. Put each graph in one sample."
    raise ValueError(
        "project is not an orthogonal projection of each sample: on a random input, the error of "
        f"idempotence is {idempotence_error:.2g} and that of orthogonality {overlaps.norm():.2g}. "
        + hint
    )


@torch.no_grad()
def get_dimension_counts(project: Projection, x: Tensor, cache: dict[Hashable, float]) -> Tensor:
    """Returns the dimension of each sample's subspace as float64, validating any new subspace.

    Counting takes many calls of `project`. The projection of a fixed random vector identifies a
    subspace, however `project` obtains it, and gives the key in `cache`.
    """
    with _disable_autocast(x):
        if not (is_eager() and x.numel()) or x.is_meta or is_capturing(x.device):
            return count_dimensions(project, x)
        vectors = ops.randn((2, *x.shape[1:]), seed=0, dtype=x.dtype, device=x.device)
        projected = flatten_samples(project(vectors[:1].expand_as(x).contiguous()))
        products = (projected * flatten_samples(vectors)[:, None]).sum(2, dtype=torch.float64)
        keys = list(map(tuple, products.T.tolist()))
        counts = [cache.get(key) for key in keys]
        if None in counts:
            validate_projection(project, x)
            new_counts = count_dimensions(project, x)
            if len(cache) > _MAX_CACHED_SUBSPACES:
                cache.clear()
            cache.update(zip(keys, new_counts.tolist(), strict=True))
            return new_counts
    return products.new_tensor(counts)


def _disable_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Half-precision rounding would exceed the tolerances."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
