"""The output of a likelihood job: FILE.csv, generated from the scores in FILE.csv.job/.

The CSV file is only a view, so editing it in a spreadsheet cannot lose a score.
"""

import json
import os
import re
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path

from ..._util.files import remove_temporary_files, write_atomically
from ...likelihood import BitsPerDim
from . import has_content
from .images import ImageSet
from .output import JobOutput
from .score_csv import CsvEditedError, NamedScore, Score, count_rows, encode_csv

# An entry of scores.bin is bits_per_dim, stderr and nfe, followed by their CRC-32.
_VALUES = struct.Struct("<ddq")
_ENTRY_SIZE = _VALUES.size + 4
# Each refresh rewrites the CSV file, so refreshes are limited to this fraction of the time.
_REFRESH_TIME_FRACTION = 0.02


class ScoreOutput(JobOutput[BitsPerDim, Score]):
    """scores.bin has one entry for each id. An entry with a wrong checksum counts as absent."""

    def __init__(self, path: Path, images: ImageSet) -> None:
        directory = Path(f"{path}.job")
        super().__init__(path, len(images), directory / "record.json", f"{path} and {directory}")
        self._directory = directory
        self._manifest_path = directory / "inputs.jsonl"
        self._scores_path = directory / "scores.bin"
        self._images = images
        self._next_refresh_time = 0.0

    def get_name(self, id: int) -> str:
        return self._images.get_name(id)

    def has_result(self, id: int) -> bool:
        with self._scores_path.open("rb", buffering=0) as file:
            file.seek(id * _ENTRY_SIZE)
            return _decode_entry(file.read(_ENTRY_SIZE)) is not None

    def read_scores(self) -> Iterator[NamedScore]:
        return ((self.get_name(id), score) for id, score in self._read_entries())

    def count_results(self) -> int:
        return sum(1 for _ in self._read_entries())

    def save_results(self, results: dict[int, Score]) -> None:
        with self._scores_path.open("r+b") as file:
            for id, score in results.items():
                file.seek(id * _ENTRY_SIZE)
                file.write(
                    _append_checksum(_VALUES.pack(score.bits_per_dim, score.stderr, score.nfe))
                )
            file.flush()
            os.fsync(file.fileno())
        if (start := time.monotonic()) >= self._next_refresh_time:
            # A locked or edited CSV file does not stop the job. The final refresh reports it.
            with suppress(CsvEditedError, PermissionError):
                self.refresh_csv()
            self._next_refresh_time = start + (time.monotonic() - start) / _REFRESH_TIME_FRACTION

    def refresh_csv(self) -> None:
        """Rewrite the CSV file if it lacks a score."""
        try:
            row_count = count_rows(self.path, self.read_scores()) if self.path.exists() else -1
        except CsvEditedError as error:
            raise CsvEditedError(
                f"{self.path} was changed after sdekern wrote it, perhaps by a spreadsheet: "
                f"{error}. It was not overwritten. Rename it and run the same command: the scores "
                f"are stored in {self._directory}, and none is computed twice."
            ) from error
        if row_count < self.count_results():
            is_ascii = all(self.get_name(id).isascii() for id in range(self.count))
            write_atomically(self.path, encode_csv(self.read_scores(), is_ascii))

    def _split_batch(self, batch: BitsPerDim) -> Iterator[Score]:
        columns = (batch.bits_per_dim, batch.stderr, batch.sample_nfe)
        return map(Score, *(column.tolist() for column in columns))

    def _check_empty(self) -> None:
        if self.path.exists() and not self.path.is_file():
            raise FileExistsError(f"-o {self.path} is not a file. Give the name of a CSV file.")
        for path in filter(has_content, (self.path, self._scores_path, self._manifest_path)):
            raise FileExistsError(
                f"{path} exists, but there is no job record ({self.record_path}) for it. "
                "Choose another output with -o."
            )

    def _has_any_result(self) -> bool:
        return self._scores_path.exists() and any(self._read_entries())

    def _initialize(self) -> None:
        write_atomically(self._manifest_path, self._images.encode_manifest())
        self._scores_path.touch()

    def _describe_input_changes(self) -> list[str]:
        with self._manifest_path.open("rb") as file:
            pairs = zip_longest(file, self._images.encode_manifest(), fillvalue=b'["absent", null]')
            for id, pair in enumerate(pairs):
                (old_name, old_digest), (name, digest) = map(json.loads, pair)
                if name != old_name:
                    return [f"image {id} is {old_name} there and {name} now"]
                if digest != old_digest:
                    return [f"the pixels of {name} have changed"]
        return []

    def _read_entries(self) -> Iterator[tuple[int, Score]]:
        with self._scores_path.open("rb") as file:
            for id, entry in enumerate(iter(lambda: file.read(_ENTRY_SIZE), b"")):
                if score := _decode_entry(entry):
                    yield id, score

    @contextmanager
    def _open(self) -> Iterator[None]:
        remove_temporary_files(self._directory, ".*")
        remove_temporary_files(self.path.parent, re.escape(self.path.name))
        self.refresh_csv()
        try:
            yield
        except BaseException:
            with suppress(CsvEditedError, OSError):  # so that the first error is reported
                self.refresh_csv()
            raise


def _append_checksum(values: bytes) -> bytes:
    return values + zlib.crc32(values).to_bytes(4, "little")


def _decode_entry(entry: bytes) -> Score | None:
    values = entry[: _VALUES.size]
    return Score(*_VALUES.unpack(values)) if entry == _append_checksum(values) else None
