"""Splits a large job into batches, and collects their results."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._util import record_tensor_reads
from ..kernels import NoiseKey
from ..model import Model, Variables, select_samples
from .prior import Prior, evaluate_prior
from .probes import ACCELERATOR_FACTOR, IMAGE_MEMORY_FACTOR

# The limits of a default batch on a CPU.
MIN_BATCH_SIZE = 16
MAX_BATCH_SIZE = 20_000
MAX_BATCH_ELEMENTS = 1 << 20
TF32_TOLERANCE = 3e-3


def choose_batch_size(model: Model, x: Tensor, cond: object, prior: Prior | None) -> int | None:
    """Return the size of equal batches, or None if `x` need not or cannot be split."""
    element_count = x.shape[1:].numel() * (IMAGE_MEMORY_FACTOR if x.ndim > 2 else 1)
    max_size = max(MIN_BATCH_SIZE, min(MAX_BATCH_SIZE, MAX_BATCH_ELEMENTS // element_count))
    max_size *= 1 if x.is_cpu else ACCELERATOR_FACTOR
    if len(x) <= max_size or x.is_meta or not _can_split(model, x, cond, prior):
        return None
    return math.ceil(len(x) / math.ceil(len(x) / max_size))


def _can_split(model: Model, x: Tensor, cond: object, prior: Prior | None) -> bool:
    """Return False if the network or the prior has per-sample data, or depends on batch indices."""
    state_dtype, network_dtype, _ = model.get_placement(x.dtype, x.device)
    time = model.process.time_at(math.prod(model.process.grid_range) ** 0.5)

    def prepare_call(batch_slice: slice) -> Callable[[], Tensor]:
        batch = x[batch_slice].to(state_dtype, copy=True)
        network = model.bind(len(batch), select_samples(cond, batch_slice, len(x)))

        def call_network() -> Tensor:
            evaluate_prior(prior, model, batch)
            return network(batch.to(network_dtype), batch.new_full((len(batch),), time))[0].clone()

        return call_network

    try:
        out, operands = record_tensor_reads(prepare_call(slice(7)))
        difference = (prepare_call(slice(2, 7))() - out[2:]).float().norm() / out.float().norm()
    except Exception:  # the network may raise any type for a smaller batch
        return False
    return not (
        difference > max(TF32_TOLERANCE, 4 * torch.finfo(out.dtype).eps)
        or any(tensor.shape[:1] == x.shape[:1] for tensor in operands)
        or Variables(model.net).contains_length(len(x))
    )


def iterate_batches(
    sample_count: int, batch_size: int | None, progress: bool = False
) -> Iterator[slice]:
    """Yield at least one slice, which may be empty."""
    batch_size = batch_size or max(sample_count, 1)
    with tqdm(total=sample_count, unit="sample", leave=False, disable=not progress) as bar:
        for start in range(0, max(sample_count, 1), batch_size):
            stop = min(start + batch_size, sample_count)
            yield slice(start, stop)
            bar.update(stop - start)


def slice_key(key: NoiseKey, batch_slice: slice) -> NoiseKey:
    seed, ids, stream = key
    seed = seed[batch_slice] if isinstance(seed, Tensor) and seed.numel() > 1 else seed
    return seed, ids[batch_slice] if isinstance(ids, Tensor) else ids + batch_slice.start, stream


class ColumnCollector:
    """Concatenates the per-sample result tensors of consecutive batches."""

    def __init__(self, sample_count: int) -> None:
        self._sample_count = sample_count
        self._batches: list[Sequence[Tensor]] = []

    def add_batch(self, batch_slice: slice, columns: Sequence[Tensor]) -> None:
        # Under autograd, writing in place would copy the full gradient once for each batch.
        if torch.is_grad_enabled() or len(columns[0]) == self._sample_count:
            self._batches.append(columns)
            return
        if not self._batches:
            self._batches = [[c.new_empty((self._sample_count, *c.shape[1:])) for c in columns]]
        for buffer, column in zip(self._batches[0], columns, strict=True):
            buffer[batch_slice] = column

    def get_columns(self) -> Sequence[Tensor]:
        if len(self._batches) == 1:
            return self._batches[0]
        return [torch.cat(columns) for columns in zip(*self._batches, strict=True)]
