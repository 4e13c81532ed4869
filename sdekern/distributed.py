"""Splits work by sample id over the ranks of torch.distributed. A single process is one rank.

Ranks work in rounds of one batch each. `exchange` is the only collective, so a rank that fails
can report its error to whichever exchange the other ranks have reached, and none of them blocks.
"""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from itertools import islice
from numbers import Integral
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ._util import tree_map

__all__ = ["RankError", "gather", "joined", "rank", "world_size"]

T = TypeVar("T")
# A rank waits for the slowest batch of its round, which can exceed torch's 30 minutes.
_TIMEOUT = timedelta(hours=6)


class RankError(ConnectionError):
    """Another rank raised an error, or the connection to it was lost."""


def rank() -> int:
    """Return the rank of this process.

    Returns:
        The rank in the default process group, or 0 if there is no group.
    """
    return dist.get_rank() if _is_initialized() else 0


def world_size() -> int:
    """Return the number of ranks.

    Returns:
        The size of the default process group, or 1 if there is no group.
    """
    return dist.get_world_size() if _is_initialized() else 1


@contextmanager
def joined(device: torch.device | str = "cpu") -> Iterator[None]:
    """Create a process group of the ranks that torchrun started, for the duration of a block.

    This does nothing in a single process or inside an existing group, and can be used any number
    of times. The back end is gloo: it uses no GPU memory and still works after a GPU error.

    Args:
        device: With "cuda", each rank makes the GPU of its local rank the current device.

    Returns:
        A context manager that destroys the group on exit.

    Raises:
        ValueError: If `device` is "cuda" and there is no CUDA device.
    """
    if _is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if torch.device(device) == torch.device("cuda"):
        if not torch.cuda.device_count():
            raise ValueError("device is 'cuda', but torch finds no CUDA device. Pass 'cpu'.")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    store, own_rank, rank_count = _connect_store(os.getenv("MASTER_ADDR"), os.getenv("MASTER_PORT"))
    # torchrun's store outlives a group, and even a process. Without a new key prefix for each
    # group, a rank would read the closed ports of the previous one.
    prefix = f"sdekern/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    group_index = store.add(f"{prefix}/group_count/{own_rank}", 1)
    dist.init_process_group(
        "gloo",
        store=dist.PrefixStore(f"{prefix}/{group_index}", store),
        rank=own_rank,
        world_size=rank_count,
        timeout=_TIMEOUT,
    )
    try:
        yield
    finally:
        dist.destroy_process_group()


@cache
def _connect_store(*cache_key: str | None) -> tuple["dist.Store", int, int]:
    """Return the store, rank and world size. Cached: rank 0 may be the server of the store."""
    return next(dist.rendezvous("env://", timeout=_TIMEOUT))


def gather(compute: Callable[[list[int]], T], count: int, batch_size: int = 64) -> T:
    """Split the sample ids 0 to `count - 1` over the ranks, and give all results to every rank.

    Args:
        compute: Maps a list of sample ids to a tensor with one row for each id, or to a tuple or
            dict of such tensors. Structure, dtypes and row shapes must be equal in all batches.
        count: The number of samples. It must be the same on every rank.
        batch_size: The maximum number of ids in one call of `compute`.

    Returns:
        The results of `compute`, concatenated in the order of the ids, on the CPU.

    Raises:
        ValueError: If `count` or `batch_size` is invalid, or the batches cannot be concatenated.
        RankError: If another rank raised an error or was lost.

    Examples:
        >>> gather(lambda ids: torch.tensor(ids) * 2, count=3, batch_size=2)
        tensor([0, 2, 4])
    """

    def compute_on_host(ids: list[int]) -> T:
        return tree_map(partial(_copy_to_host, len(ids)), compute(ids))

    result: Any = None
    with propagate_errors():
        _validate_positive("count", count)
        if len(set(counts := exchange(count))) > 1:
            raise ValueError(f"count must be the same on every rank, got {counts}.")
        for ids, batch in map_batches(compute_on_host, range(count), batch_size):
            if ids[0] == 0:
                result = tree_map(lambda leaf: leaf.new_empty(count, *leaf.shape[1:]), batch)
            try:
                tree_map(partial(_write_rows, ids[0]), result, batch)
            except ValueError as error:
                raise ValueError(
                    "compute must return the same structure, dtypes and row shapes for every "
                    f"batch, but ids {ids[0]} to {ids[-1]} differ from the first batch: {error}"
                ) from error
    return result


def _copy_to_host(batch_size: int, leaf: object) -> Tensor:
    if not isinstance(leaf, Tensor) or leaf.shape[:1] != (batch_size,):
        actual = tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__
        raise ValueError(f"compute must return tensors of {batch_size} rows, got {actual}.")
    return leaf.detach().to("cpu", copy=True)


def _write_rows(start: int, destination: Tensor, rows: object) -> None:
    """Copy `rows` to `destination[start:]`. `copy_` alone would broadcast and cast silently."""
    expected, actual = (
        f"{leaf.dtype} rows of shape {tuple(leaf.shape[1:])}"
        if isinstance(leaf, Tensor)
        else type(leaf).__name__
        for leaf in (destination, rows)
    )
    if actual != expected or not isinstance(rows, Tensor):
        raise ValueError(f"expected {expected}, got {actual}.")
    destination[start : start + len(rows)] = rows


def _validate_positive(name: str, value: int) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be at least 1 and an integer, got {value!r}.")


def map_batches(
    compute: Callable[[list[int]], T], ids: Iterable[int], batch_size: int
) -> Iterator[tuple[list[int], T]]:
    """Yield the batches of all ranks with their results, in order. Rank 0 reads `ids` lazily."""
    _validate_positive("batch_size", batch_size)
    remaining_ids = iter(ids)
    rank_count = world_size()
    while round_ids := broadcast_call(lambda: list(islice(remaining_ids, batch_size * rank_count))):
        size = -(-len(round_ids) // rank_count)
        batches = [round_ids[n * size : (n + 1) * size] for n in range(rank_count)]
        local_ids = list(batches[rank()])  # a copy, because `compute` may modify its argument
        results: list[Any] = exchange(compute(local_ids) if local_ids else None)
        yield from (pair for pair in zip(batches, results, strict=True) if pair[0])


def broadcast_call(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only, and return its result on every rank."""
    results: list[Any] = exchange(function() if rank() == 0 else None)
    return results[0]


def exchange(value: T, failure: str | None = None) -> list[T]:
    """Return every rank's `value`, or raise a reported `failure`. Use in `propagate_errors`."""
    if world_size() == 1:
        return [value]
    # Pickled here, so that an unpicklable value raises before the collective starts.
    message = (failure, pickle.dumps(value))
    messages = [message] * world_size()
    try:
        dist.all_gather_object(messages, message)
    except RuntimeError as error:
        raise RankError(f"Rank {rank()} lost contact with another rank: {error}") from error
    for reported_failure, _ in messages:
        if reported_failure:
            raise RankError(reported_failure)
    return [pickle.loads(content) for _, content in messages]


@contextmanager
def propagate_errors() -> Iterator[None]:
    """Raise `RankError` on the other ranks if this block raises on any rank."""
    try:
        yield
    except Exception as error:
        # Each error is reported once, however many nested blocks it passes through.
        is_reported = isinstance(error, RankError) or "_is_reported" in vars(error)
        if world_size() > 1 and not is_reported:
            vars(error)["_is_reported"] = True
            with suppress(RankError):
                exchange(None, f"Rank {rank()} failed with {type(error).__name__}: {error}")
        raise
    exchange(None)


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()
