"""Removes known sources of variance from the Jacobian before random probes measure its trace.

Both estimators first differentiate along directions that are independent of the probes, so the
trace stays unbiased.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import kernels
from .._util import broadcast_per_sample, flatten_samples
from ..kernels import Distribution, Stream
from .probes import ProductConsumer

DEFLATION_RANK = 6


class _Deflation(ProductConsumer):
    """Measures the products of `basis`, then corrects the products that `consumer` receives."""

    def __init__(self, consumer: ProductConsumer, basis: Tensor) -> None:
        self._consumer = consumer
        self._basis = basis

    def iterate_chunks(self) -> Iterator[tuple[Tensor, bool]]:
        self._is_basis_chunk = True
        yield self._basis, False
        self._is_basis_chunk = False
        yield from self._consumer.iterate_chunks()

    def accumulate_products(self, probes: Tensor, products: Tensor) -> None:
        if self._is_basis_chunk:
            self._measure_basis(products)
        else:
            self._consumer.accumulate_products(probes, products - self._deflate_probes(probes))

    @abstractmethod
    def _measure_basis(self, products: Tensor) -> None:
        """Receive the Jacobian products of the basis."""

    @abstractmethod
    def _deflate_probes(self, probes: Tensor) -> Tensor:
        """Return the products of `probes` with the removed part of the Jacobian."""


class StiffDeflation(_Deflation):
    """Computes the trace exactly on a small basis. Add `total` to the consumer's trace.

    Between two modes, the Jacobian has a few eigenvalues in the hundreds, and a probe measures each
    with an error of its own size. The basis follows their directions by one power iteration for
    each call. Subtracting `shift` times the identity gives the ODE's Jacobian, up to a factor, and
    most of its eigenvalues are near zero.
    """

    def __init__(self, consumer: ProductConsumer, basis: Tensor, shift: Tensor) -> None:
        super().__init__(consumer, basis)
        self._shift = broadcast_per_sample(shift.to(basis.dtype), basis[0])

    def _measure_basis(self, products: Tensor) -> None:
        shifted = products - self._shift * self._basis
        self._basis_products = _view_as_matrices(shifted)
        self.total = _view_as_matrices(self._basis * shifted).sum((1, 2), dtype=torch.float64)
        self.next_basis = _orthonormalize(shifted.detach())

    def _deflate_probes(self, probes: Tensor) -> Tensor:
        coordinates = _view_as_matrices(probes) @ _view_as_matrices(self._basis).mT
        return (coordinates @ self._basis_products).transpose(0, 1).reshape(probes.shape)


class SubspaceDeflation(_Deflation):
    """Removes the variance that a projection P adds, with a control variate of zero trace.

    The Jacobian on a subspace is close to c·P, whose off-diagonal entries add variance even for a
    Gaussian. This subtracts c·(P - fraction·I), where `fraction` is tr P over the element count.
    The mean eigenvalue c is measured along `direction`, a unit vector in the subspace.
    """

    def __init__(
        self,
        consumer: ProductConsumer,
        direction: Tensor,
        project: Callable[[Tensor], Tensor],
        dimensions: Tensor,
    ) -> None:
        super().__init__(consumer, direction[None])
        self._project = project
        self._fraction = broadcast_per_sample(
            dimensions.to(direction) / direction[0].numel(), direction
        )

    def _measure_basis(self, products: Tensor) -> None:
        self._eigenvalue = broadcast_per_sample(
            flatten_samples((self._basis * products)[0]).sum(1), products[0]
        )

    def _deflate_probes(self, probes: Tensor) -> Tensor:
        projected = torch.stack([self._project(probe) for probe in probes])
        return self._eigenvalue * (projected - self._fraction * probes)


def make_initial_basis(y: Tensor) -> Tensor:
    """Return orthonormal vectors of shape (rank, B, ...), equal for all samples and seeds."""
    vectors = _draw_directions(min(DEFLATION_RANK, y[0].numel()), y, Stream.FIRST_PROBE)
    return _orthonormalize(vectors[:, None]).expand(-1, *y.shape)


@torch.no_grad()
def find_subspace_direction(project: Callable[[Tensor], Tensor], y: Tensor) -> Tensor | None:
    """Return a unit vector in each sample's subspace, or None if `project` is a mask.

    A mask is diagonal, so it adds no variance.
    """
    noise = _draw_directions(1, y, Stream.FORWARD).expand_as(y).contiguous()
    projected = project(noise)
    if y.is_meta or torch.equal(projected, noise * project(torch.ones_like(y))):
        return None
    return torch.nn.functional.normalize(flatten_samples(projected)).view(y.shape)


def _draw_directions(count: int, y: Tensor, stream: int) -> Tensor:
    shape = (count, *y.shape[1:])
    return kernels.fill(Distribution.NORMAL, shape, (0, 0, stream), dtype=y.dtype, device=y.device)


def _view_as_matrices(vectors: Tensor) -> Tensor:
    """Reshape (K, B, ...) to (B, K, elements)."""
    return vectors.reshape(*vectors.shape[:2], -1).transpose(0, 1)


def _orthonormalize(vectors: Tensor) -> Tensor:
    return torch.linalg.qr(_view_as_matrices(vectors).mT).Q.permute(2, 0, 1).reshape(vectors.shape)
