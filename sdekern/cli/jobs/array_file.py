"""Reads uint8 images one at a time from a .npy or .npz file."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

LAYOUTS = ("NHWC", "NCHW")
# zipfile raises RuntimeError for an encrypted member or an unknown compression method.
_READ_ERRORS = (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)
_DTYPE_HINTS = {
    "f": "Their range would have to be guessed, and it changes the likelihood. Save the original "
    "8-bit images, or for values in [0, 1], (x * 255).round().astype('uint8').",
    "O": "Pickled objects are never loaded. Save np.stack(images).astype('uint8').",
}
_DEFAULT_DTYPE_HINT = "If they are in [0, 255], save x.astype('uint8'). Otherwise quantize them."


class ArrayFile:
    """`model_shape` determines the layout unless `layout` is given. `stack` closes the file."""

    def __init__(
        self,
        path: Path,
        model_shape: tuple[int, ...],
        key: str | None,
        layout: str | None,
        stack: ExitStack,
    ) -> None:
        self._path = path
        is_archive = path.suffix.lower() == ".npz"
        if key and not is_archive:
            raise ValueError(f"--key selects an array of a .npz file, but {path} is a .npy file.")
        stream = self._open_member(key, stack) if is_archive else path.open("rb")
        self._stream = stack.enter_context(stream)
        # The header is checked first, because NumPy reports an object array as a damaged file.
        self._shape, fortran_order, dtype = self._read_header(self._stream)
        if dtype != np.uint8:
            hint = _DTYPE_HINTS.get(dtype.kind, _DEFAULT_DTYPE_HINT)
            raise ValueError(f"{path} contains {dtype} values, not uint8. {hint}")
        self._channels_first = self._infer_layout(model_shape, layout) == "NCHW"
        self._data_offset = self._stream.tell()
        self._array = None
        with self._translate_errors():
            if not is_archive:
                self._array = np.load(path, mmap_mode="r")
            elif fortran_order:  # each image is strided over the entire member
                self._stream.seek(0)
                self._array = npy.read_array(self._stream)

    def __len__(self) -> int:
        return self._shape[0]

    def get_name(self, id: int) -> str:
        return f"{self._path.name}[{id}]"

    def read_pixels(self, id: int) -> np.ndarray:
        """Return shape (height, width, channels). In a compressed file, read ascending ids."""
        image = self._read_from_member(id) if self._array is None else self._array[id]
        return image.transpose(1, 2, 0) if self._channels_first else np.atleast_3d(image)

    def _read_from_member(self, id: int) -> np.ndarray:
        """NumPy cannot memory-map a member of an archive, and would load all of it."""
        length = math.prod(self._shape[1:])
        with self._translate_errors():
            self._stream.seek(self._data_offset + id * length)
            return np.frombuffer(self._stream.read(length), np.uint8).reshape(self._shape[1:])

    def _open_member(self, key: str | None, stack: ExitStack) -> IO[bytes]:
        with self._translate_errors():
            archive = stack.enter_context(zipfile.ZipFile(self._path))
            names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
            shapes = {name: self._read_header(archive.open(f"{name}.npy"))[0] for name in names}
        matches = [name for name in shapes if (name == key if key else len(shapes[name]) > 2)]
        if len(matches or shapes) != 1 or (key and not matches):
            listing = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "no arrays"
            raise ValueError(f"{self._path} contains {listing}. Select the images with --key.")
        return archive.open(f"{(matches or names)[0]}.npy")

    def _read_header(self, stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
        with self._translate_errors():
            if npy.read_magic(stream) == (1, 0):
                return npy.read_array_header_1_0(stream)
            return npy.read_array_header_2_0(stream)

    def _infer_layout(self, model_shape: tuple[int, ...], requested: str | None) -> str:
        shape = self._shape
        size = model_shape[1:]
        if shape == model_shape and shape[0] > 1:
            raise ValueError(
                f"{self._path} has shape {shape}, which could be one colour image or {shape[0]} "
                "grey ones. Save x[None] for the first, or x[:, None] for the second."
            )
        if shape[1:] == size:
            return "NHW"
        splits = {"NHWC": (shape[1:3], shape[3:]), "NCHW": (shape[2:], shape[1:2])}
        matches = [
            layout
            for layout, (sides, channels) in splits.items()
            if sides == size and channels in [(1,), (2,), (3,), (4,)]
            if requested in (None, layout)
        ]
        if len(matches) == 2:
            raise ValueError(
                f"{self._path} has shape {shape}, which could be NHWC or NCHW. "
                "Select one with --layout."
            )
        if not matches:
            height, width = size
            forms = {"NHWC": f"(N, {height}, {width}, C)", "NCHW": f"(N, C, {height}, {width})"}
            raise ValueError(
                f"{self._path} has shape {shape}, but the model takes "
                f"{forms[requested] if requested else ' or '.join(forms.values())}. Resizing "
                "changes the likelihood, so reshape, crop or resize the images yourself."
            )
        return matches[0]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except _READ_ERRORS as error:
            raise OSError(
                f"{self._path} cannot be read as a NumPy file ({error}). Save it again."
            ) from error
