"""The .npz archive of a sample job, in the layout of ADM's evaluator.

It is streamed sample by sample, because NumPy's writer needs the full array in memory. An existing
archive is replaced only if the new one contains all of its samples and labels.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from ..._util.files import open_atomically, remove_temporary_files
from . import check_replaceable, has_content
from .record import Settings, hash_settings
from .sample_directory import SampleDirectory

# The zip comment starts with this marker. After 0.3.0, the hash of the job's settings follows it.
_MARKER = b"sdekern samples"


class _Member(NamedTuple):
    dtype: str
    row_shape: tuple[int, ...]
    get_row: Callable[[int], np.ndarray | int]


class SampleArchive:
    def __init__(
        self, path: Path, directory: SampleDirectory, classes: int | None, settings: Settings
    ) -> None:
        self.path = path
        self._directory = directory
        self._comment = _MARKER + b" " + hash_settings(settings).encode()
        self._members = {"arr_0.npy": _Member("|u1", (*directory.shape[1:], 3), directory.read_rgb)}
        if classes:
            self._members["arr_1.npy"] = _Member("<i8", (), lambda id: id % classes)

    def check_path(self) -> None:
        """Raise if writing the archive would fail or lose data, as far as the samples exist."""
        is_output = self._directory.path.resolve().is_relative_to(self.path.resolve())
        if self.path.suffix.lower() != ".npz" or is_output:
            raise ValueError(f"--npz {self.path} must end in .npz, and must differ from -o.")
        check_replaceable(self.path, "an archive of samples", _has_marker)
        try:
            loss = has_content(self.path) and self._describe_loss()
        except BadZipFile as error:
            loss = f"is damaged ({error})"
        if loss:
            raise FileExistsError(
                f"--npz {self.path} {loss}, so it is not replaced. "
                "Choose another name, or delete the file."
            )

    def write(self) -> None:
        self.check_path()
        count = self._directory.count
        self.path.parent.mkdir(parents=True, exist_ok=True)
        remove_temporary_files(self.path.resolve().parent, re.escape(self.path.resolve().name))
        with open_atomically(self.path) as file, ZipFile(file, "w") as archive:
            archive.comment = self._comment
            for name, (dtype, row_shape, get_row) in self._members.items():
                header = {"descr": dtype, "fortran_order": False, "shape": (count, *row_shape)}
                with archive.open(name, "w", force_zip64=True) as stream:
                    npy.write_array_header_1_0(stream, header)
                    for id in range(count):
                        stream.write(np.asarray(get_row(id), dtype).tobytes())

    def _describe_loss(self) -> str | None:
        """Describe what the existing archive contains and the new one would not."""
        directory = self._directory
        with ZipFile(self.path) as archive:
            is_same_job = archive.comment == self._comment
            for name in archive.namelist():
                if name not in self._members:
                    return f"contains {name}, which this job does not write"
                with archive.open(name) as stream:
                    npy.read_magic(stream)
                    (count, *row_shape), _, dtype = npy.read_array_header_1_0(stream)
                    if count > directory.count:
                        return f"contains {count} samples, more than -n {directory.count}"
                    count_coefficients = math.prod(row_shape) * dtype.itemsize
                    for id in range(count):
                        row = np.frombuffer(stream.read(count_coefficients), dtype).reshape(
                            row_shape
                        )
                        if directory.has_result(id):
                            if not _is_same_row(row, self._members[name].get_row(id)):
                                return f"contains another sample {id} than {directory.path}"
                            is_same_job = True
        return None if is_same_job else "contains the samples of another job"


def _is_same_row(stored: np.ndarray, row: np.ndarray | int) -> bool:
    """Compare with broadcasting over channels: 0.3.0 stored grey images with one channel."""
    return stored.shape[:2] == np.shape(row)[:2] and bool((stored == row).all())


def _has_marker(path: Path) -> bool:
    with ZipFile(path) as archive:
        return archive.comment.startswith(_MARKER)
