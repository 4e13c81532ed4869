"""The trace of one network call's Jacobian, from basis vectors or from Rademacher probes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import kernels
from ..kernels import Distribution, NoiseKey, TraceOperands

PATTERN_COUNT = 4
# The most probe elements that are differentiated at once, unless one probe is larger.
CHUNK_ELEMENTS = 1 << 18
# A network for images needs far more memory for each element than a network for vectors.
IMAGE_MEMORY_FACTOR = 4
# An accelerator needs more parallel work than a CPU to reach its throughput.
ACCELERATOR_FACTOR = 16


class ProductConsumer(ABC):
    """Supplies probes in chunks of shape (K, B, ...), and receives their Jacobian products.

    Only v·Jv is used, so a product may be either vᵀJ or Jv.
    """

    @abstractmethod
    def iterate_chunks(self) -> Iterator[tuple[Tensor, bool]]:
        """Reset the accumulated values, and yield each chunk with whether it is the last."""

    @abstractmethod
    def accumulate_products(self, probes: Tensor, products: Tensor) -> None:
        """Receive the products of the chunk that was yielded last."""


class TraceEstimator(ProductConsumer):
    """Computes the trace of network call number `call_index`.

    Attributes:
        total: The trace for each sample, as float64.
        terms: The sum of v ⊙ Jv over random probes, from which their variance is estimated.
    """

    call_index = 0
    total: Tensor
    terms: Tensor


class ExactTrace(TraceEstimator):
    """Uses one basis vector for each element of a sample of `y`."""

    def __init__(self, y: Tensor) -> None:
        self._y = y
        self._element_count = y[0].numel()
        self._chunks = split_into_chunks(self._element_count, y)
        self._first_basis = self._make_basis(self._chunks[0])

    def iterate_chunks(self) -> Iterator[tuple[Tensor, bool]]:
        for chunk in self._chunks:
            self._start = chunk.start
            basis = self._make_basis(chunk) if chunk.start else self._first_basis
            yield basis, chunk.stop == self._element_count

    def accumulate_products(self, probes: Tensor, products: Tensor) -> None:
        diagonal = products.reshape(*products.shape[:2], -1).diagonal(self._start, 0, 2)
        partial_trace = diagonal.sum(1, dtype=torch.float64)
        self.total = self.total + partial_trace if self._start else partial_trace

    def _make_basis(self, chunk: range) -> Tensor:
        basis = self._y.new_zeros(len(chunk), self._element_count)
        basis.diagonal(chunk.start).fill_(1)
        return basis.view(-1, 1, *self._y.shape[1:]).expand(-1, *self._y.shape)


class RandomTrace(TraceEstimator):
    """Uses `probe_count` Rademacher probes for each call.

    Probes are independent of the trajectory and of each other, except that one draw of signs is
    used for `period` calls: PATTERN_COUNT calls with one pattern each, or all calls.
    """

    def __init__(
        self, y: Tensor, probe_count: int, period: float, key: NoiseKey, backend: str | None
    ) -> None:
        self._y = y
        self._probe_count = probe_count
        self._period = period
        self._key = key
        self._backend = backend
        self._chunks = split_into_chunks(probe_count, y)
        self._sign_masks = _make_sign_masks(y).unbind() if period == PATTERN_COUNT else (None,)

    def iterate_chunks(self) -> Iterator[tuple[Tensor, bool]]:
        y = self._y
        seed, ids, stream = self._key
        step = int(self.call_index // self._period)
        sign_mask = self._sign_masks[self.call_index % len(self._sign_masks)]
        self.total = y.new_empty(len(y), dtype=torch.float64)
        self.terms = y.new_empty(y.shape)
        for chunk in self._chunks:
            key = (seed, ids, stream + chunk.start)
            self._draw = (key, step, sign_mask)
            self._accumulates = chunk.start > 0
            signs = kernels.fill(
                Distribution.SIGNS,
                y.shape,
                key,
                step,
                len(chunk),
                sign_mask,
                dtype=y.dtype,
                device=y.device,
                backend=self._backend,
            )
            yield signs, chunk.stop == self._probe_count

    def accumulate_products(self, probes: Tensor, products: Tensor) -> None:
        # Forward mode returns the network's dtype, which may be too coarse for a sum over probes.
        products = products.to(self._y.dtype)
        weight = len(products) / self._probe_count
        operands = TraceOperands(
            self.total, products, weight, *self._draw, self.terms, self._accumulates
        )
        self.total, self.terms = kernels.trace(operands, self._backend)


def split_into_chunks(probe_count: int, y: Tensor) -> list[range]:
    """Return the ranges of probe indices that are differentiated together for the batch `y`."""
    size = max(1, scale_capacity(CHUNK_ELEMENTS, y) // max(1, y.numel()))
    return [range(probe_count)[start : start + size] for start in range(0, probe_count, size)]


def scale_capacity(element_count: int, y: Tensor) -> int:
    """Convert a limit for vectors on a CPU to a limit for the shape and the device of `y`."""
    element_count *= 1 if y.is_cpu else ACCELERATOR_FACTOR
    return element_count // IMAGE_MEMORY_FACTOR if y.ndim > 2 else element_count


def get_probe_period(y: Tensor, hold_probes: bool, steps: int | None) -> float:
    """Return the number of calls that use one draw of signs."""
    if hold_probes:
        return math.inf
    # A vector has no neighbouring elements, and the error estimate needs three complete periods.
    uses_patterns = y.ndim > 2 and (steps is None or steps >= 3 * PATTERN_COUNT)
    return PATTERN_COUNT if uses_patterns else 1


def _make_sign_masks(y: Tensor) -> Tensor:
    """Return Hadamard rows over a four-colouring of the elements, as bit masks for the kernels.

    Nearest neighbours have different colours. One random sign vector times each row in turn
    cancels the Jacobian's entries between different colours, which are the largest in an image.
    """
    axes = [torch.arange(size, device=y.device) for size in y.shape[1:]]
    channel, *positions = torch.meshgrid(*axes, indexing="ij")
    colour = channel % PATTERN_COUNT
    for axis, position in enumerate(reversed(positions)):
        colour = colour ^ (position % 2 * (axis % 3 + 1))
    low_bit = colour.flatten() % 2
    high_bit = colour.flatten() // 2
    return kernels.pack_sign_mask(torch.stack([0 * low_bit, low_bit, high_bit, low_bit ^ high_bit]))
