"""The job loop: lock the output, compare or write its record, and compute the missing results."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from ... import distributed
from ..._util import SampleError
from ...model import Model
from . import Tally, format_count
from .record import (
    SEED_KEY,
    JobRecord,
    Settings,
    describe_differences,
    read_settings,
    restore_prior,
)

Batch = TypeVar("Batch")
Result = TypeVar("Result")


class JobOutput(ABC, Generic[Batch, Result]):
    """Stores one result for each sample id. Only rank 0 accesses it, so no shared disk is needed.

    `all_paths` names, for error messages, what to delete in order to start again.
    """

    def __init__(self, path: Path, count: int, record_path: Path, all_paths: str) -> None:
        self.path = path
        self.count = count
        self.record_path = record_path
        self._all_paths = all_paths

    def _read_recorded_settings(self) -> Settings:
        """Return the settings of the job to resume, or {} if there is none."""
        # A job with no result constrains nothing, so a failed first run can be corrected.
        is_resumable = self.record_path.exists() and self._has_any_result()
        return read_settings(self.record_path) if is_resumable else {}

    def restore_settings(self, model: Model, seed: int | None) -> tuple[Model, int, Settings]:
        """Return the model and seed to use, and the recorded settings. Call on every rank."""
        recorded = distributed.broadcast_call(self._read_recorded_settings)
        seed = recorded.get(SEED_KEY, 0) if seed is None else seed
        return restore_prior(model, recorded), seed, recorded

    def compute_missing(
        self,
        record: JobRecord,
        compute: Callable[[list[int]], Batch],
        batch_size: int,
        report: Callable[[], None],
    ) -> None:
        """Run the job. Call on every rank. `report` runs on rank 0, even if some samples failed."""
        _check_ranks_agree(record.settings | {"the number of samples": self.count})
        with ExitStack() as stack:
            distributed.broadcast_call(lambda: stack.enter_context(self._acquire(record)))
            missing_ids = (id for id in range(self.count) if not self.has_result(id))
            compute_batch = partial(self._compute_batch, compute)
            batches = distributed.map_batches(compute_batch, missing_ids, batch_size)
            if distributed.rank() > 0:
                for _ in batches:
                    pass
                return
            failures, reason = self._save_batches(batches, record.settings[SEED_KEY])
            report()
        if failures.count:
            raise ValueError(
                f"{format_count(failures.count, 'sample')} failed: {failures.format_items()}. The "
                f"others are saved, and the same command retries these. The first failure: {reason}"
            )

    @contextmanager
    def _acquire(self, record: JobRecord) -> Iterator[None]:
        if not self.record_path.exists():
            self._check_empty()
        self.record_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # The operating system releases this lock when its owner dies, so it is never stale.
            lock = FileLock(self.record_path.with_suffix(".lock")).acquire(timeout=0)
        except Timeout:
            raise BlockingIOError(
                f"Another job is writing to {self.path}. Wait for it, or choose another output "
                "with -o. To split one job over several processes, use torchrun."
            ) from None
        with lock:
            recorded = self._read_recorded_settings()
            if not recorded:
                record.write(self.record_path)
                self._initialize()
            elif changes := [*record.describe_changes(recorded), *self._describe_input_changes()]:
                raise ValueError(
                    f"{self.path} contains results of other settings: {'; '.join(changes)}. "
                    "Nothing was changed. Use the recorded settings to resume it, choose another "
                    f"output with -o, or delete {self._all_paths} to start again."
                )
            with self._open():
                yield

    def _compute_batch(
        self, compute: Callable[[list[int]], Batch], ids: list[int]
    ) -> tuple[dict[int, Result], str]:
        """Return the results of the samples that succeeded, and the reason why others failed."""
        failed_ids: set[int] = set()
        reason = ""
        try:
            batch = compute(ids)
        except SampleError as error:
            batch = error.result
            failed_ids = set(error.ids)
            reason = error.reason
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"A batch of {len(ids)} does not fit in the device's memory. "
                "Run the same command with a smaller --batch-size."
            ) from error
        results = zip(ids, self._split_batch(batch), strict=True)
        return {id: result for id, result in results if id not in failed_ids}, reason

    def _save_batches(
        self, batches: Iterable[tuple[list[int], tuple[dict[int, Result], str]]], seed: int
    ) -> tuple[Tally, str]:
        """Return the failed samples and the reason for the first failure."""
        done = self.count_results()
        print(f"{self.path}: {done} of {self.count} already done, seed {seed}", file=sys.stderr)
        failures = Tally()
        first_reason = ""
        interval = 0.1 if sys.stderr.isatty() else 10  # keeps a log file short
        with tqdm(total=self.count, initial=done, unit="sample", mininterval=interval) as progress:
            for ids, (results, reason) in batches:
                try:
                    self.save_results(results)
                except OSError as error:
                    raise OSError(
                        f"A result could not be saved: {error}. Earlier results are kept. "
                        "Fix the cause, and run the same command to resume."
                    ) from error
                for id in sorted(set(ids) - results.keys()):
                    failures.add(self.get_name(id))
                    progress.set_postfix(failed=failures.count, refresh=False)
                first_reason = first_reason or reason
                progress.update(len(ids))
        return failures, first_reason

    def _initialize(self) -> None:
        """Create the files of a new job, after its record has been written."""

    def _describe_input_changes(self) -> list[str]:
        return []

    @abstractmethod
    def _check_empty(self) -> None:
        """Raise if the output contains files although it has no job record."""

    @abstractmethod
    def _has_any_result(self) -> bool: ...

    @abstractmethod
    def _open(self) -> AbstractContextManager[None]:
        """Return a context in which results can be looked up and saved."""

    @abstractmethod
    def get_name(self, id: int) -> str:
        """Return the name of a sample in messages."""

    @abstractmethod
    def has_result(self, id: int) -> bool: ...

    @abstractmethod
    def save_results(self, results: dict[int, Result]) -> None: ...

    @abstractmethod
    def count_results(self) -> int:
        """Count the ids below `count` that have a result."""

    @abstractmethod
    def _split_batch(self, batch: Batch) -> Iterable[Result]: ...


def _check_ranks_agree(settings: Settings) -> None:
    first, *others = distributed.exchange(settings)
    for rank, other in enumerate(others, 1):
        if differences := describe_differences(first, other, "on rank 0", f"on rank {rank}"):
            raise ValueError(
                f"The ranks were given different jobs: {'; '.join(differences)}. "
                "If the model is created with random weights, seed them."
            )
