"""The output of a sample job: one file for each sample, such as 000000.png or 000000.npy."""

import io
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..._util.files import remove_temporary_files, write_atomically
from . import SAMPLE_NAME_PATTERN, SAMPLE_RECORD_NAME, import_pillow
from .output import JobOutput

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_SHEET_SAMPLES = 256
# Image models overshoot [-1, 1] slightly. Values beyond this bound are in other units.
_MAX_PIXEL_MAGNITUDE = 1.5


class SampleDirectory(JobOutput[Tensor, bytes]):
    """Files are written atomically, so a sample is finished exactly when its file exists."""

    def __init__(
        self, path: Path, count: int, shape: tuple[int, ...], force_npy: bool = False
    ) -> None:
        super().__init__(path, count, path / SAMPLE_RECORD_NAME, str(path))
        self.shape = shape
        self.stores_images = len(shape) == 3 and shape[0] in (1, 3) and not force_npy
        self._has_warned = False
        if self.stores_images:
            import_pillow()  # reports a missing extra before the first batch

    def get_name(self, id: int) -> str:
        return f"{id:06d}.{'png' if self.stores_images else 'npy'}"

    def get_path(self, id: int) -> str:
        # pathlib interns names, so Path objects would make memory grow with the job.
        return os.path.join(self.path, self.get_name(id))

    def has_result(self, id: int) -> bool:
        return os.path.isfile(self.get_path(id)) and os.path.getsize(self.get_path(id)) > 0

    def count_results(self) -> int:
        files = (
            (name, int(name.partition(".")[0])) for name in self._list_files(SAMPLE_NAME_PATTERN)
        )
        return sum(
            id < self.count and name == self.get_name(id) and self.has_result(id)
            for name, id in files
        )

    def save_results(self, results: dict[int, bytes]) -> None:
        # Threads overlap the fsync calls.
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(write_atomically, map(self.get_path, results), results.values()))

    def read_rgb(self, id: int) -> np.ndarray:
        """Return a saved sample as uint8 of shape (height, width, 3)."""
        try:
            with import_pillow().open(self.get_path(id), formats=["PNG"]) as image:
                pixels = np.atleast_3d(image)
            if pixels.dtype != np.uint8 or pixels.transpose(2, 0, 1).shape != self.shape:
                raise OSError("it has another size or colour mode")
        except (OSError, SyntaxError) as error:
            raise ValueError(
                f"{self.get_path(id)} was changed ({error}). Delete it, and run the same command."
            ) from error
        return np.broadcast_to(pixels, (*self.shape[1:], 3))

    def draw_sheet(self) -> "Image":
        """Tile the first samples in a square. The tile of a missing sample is black."""
        count = min(self.count, MAX_SHEET_SAMPLES)
        _, height, width = self.shape
        columns = math.ceil(count**0.5)
        sheet = import_pillow().new("RGB", (columns * width, math.ceil(count / columns) * height))
        for id in filter(self.has_result, range(count)):
            tile = import_pillow().fromarray(self.read_rgb(id))
            sheet.paste(tile, (id % columns * width, id // columns * height))
        return sheet

    def _split_batch(self, batch: Tensor) -> Iterator[bytes]:
        if not self.stores_images:
            return (_encode(np.save, sample) for sample in batch.cpu().numpy())
        if not self._has_warned and (batch.abs() > _MAX_PIXEL_MAGNITUDE).float().mean() > 0.1:
            self._has_warned = True
            print(
                "sdekern: warning: many sample values are far outside [-1, 1], to which PNG files "
                "are clamped. If the samples are not images, use --format npy.",
                file=sys.stderr,
            )
        quantized = ((batch / 2 + 0.5).clamp(0, 1) * 255).round()  # as in diffusers
        images = quantized.to(torch.uint8).permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
        return (_encode(import_pillow().fromarray(image).save, "PNG") for image in images)

    def _check_empty(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise FileExistsError(f"-o {self.path} is a file. Give a directory for the samples.")
        if self.path.exists() and (name := next(self._list_files(r"(?s)[^.].*"), None)):
            raise FileExistsError(
                f"{self.path} contains files, such as {name}, but no job record "
                f"({SAMPLE_RECORD_NAME}). Choose a new or empty directory with -o."
            )

    def _has_any_result(self) -> bool:
        return any(self._list_files(SAMPLE_NAME_PATTERN))

    def _list_files(self, pattern: str) -> Iterator[str]:
        with os.scandir(self.path) as entries:
            yield from (entry.name for entry in entries if re.fullmatch(pattern, entry.name))

    @contextmanager
    def _open(self) -> Iterator[None]:
        remove_temporary_files(self.path, f"{SAMPLE_NAME_PATTERN}|{re.escape(SAMPLE_RECORD_NAME)}")
        yield


def _encode(write: Callable[..., None], argument: object) -> bytes:
    buffer = io.BytesIO()
    write(buffer, argument)
    return buffer.getvalue()
