"""Finds and decodes image files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from . import Tally, import_pillow

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_FORMATS = ("PNG", "JPEG", "BMP", "WEBP")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp")
_EIGHT_BIT_MODES = ("1", "L", "LA", "P", "PA", "RGB", "RGBA")
_ORIENTATION_TAG = 0x0112


class ImageFiles:
    """One image file, or all those under a directory, sorted by relative path."""

    def __init__(self, path: Path) -> None:
        self._pillow = import_pillow()
        self.skipped = Tally()
        self._root = path if path.is_dir() else path.parent
        self._names = sorted(self._find_images(path, "", ())) if path.is_dir() else [path.name]

    def __len__(self) -> int:
        return len(self._names)

    def get_name(self, id: int) -> str:
        return self._names[id]

    def read_pixels(self, id: int) -> np.ndarray:
        """Return uint8 of shape (height, width, 4), or raise a ValueError to follow the name."""
        path = os.path.join(self._root, self._names[id])
        try:
            with self._pillow.open(path, formats=_FORMATS) as image:
                if not (problem := _describe_problem(image)):
                    return _decode_upright(image)
        except Exception as error:  # Pillow's parsers raise many types on a damaged file
            problem = f"cannot be read ({error}). Replace it, or move it out of the directory"
        raise ValueError(problem)

    def _find_images(
        self, directory: Path, prefix: str, ancestors: tuple[Path, ...]
    ) -> Iterator[str]:
        if directory.resolve() in ancestors:  # a cycle of symbolic links
            return
        ancestors = (*ancestors, directory.resolve())
        with os.scandir(directory) as entries:
            for entry in entries:
                name = prefix + entry.name
                if entry.name.startswith("."):
                    continue
                if entry.is_dir():
                    yield from self._find_images(Path(entry), f"{name}/", ancestors)
                elif name.lower().endswith(_SUFFIXES):
                    yield name
                else:
                    self.skipped.add(escape_name(name))


def escape_name(name: str) -> str:
    """Replace the bytes of a file name that are not UTF-8 with escapes such as \\xe9."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _decode_upright(image: "ImageFile") -> np.ndarray:
    # exif_transpose serializes the remaining metadata again, which fails for a tag of the wrong
    # type. So it gets a copy whose only metadata is the orientation.
    rgba = image.convert("RGBA")
    rgba.info = {}
    rgba.getexif()[_ORIENTATION_TAG] = image.getexif().get(_ORIENTATION_TAG, 1)
    return np.asarray(import_pillow("ImageOps").exif_transpose(rgba))


def _describe_problem(image: "ImageFile") -> str | None:
    # Pillow opens 16-bit colour in mode RGB. Only the decoder's raw mode shows the bit depth.
    if image.format == "PNG" and any(";16" in str(tile[3]) for tile in image.tile):
        return "has 16 bits a channel, and bits/dim is defined on 8. Convert it to 8 bits"
    if image.mode not in _EIGHT_BIT_MODES:
        return f"has the colour mode {image.mode}. Convert it to 8-bit RGB or grey"
    # A camera's JPEG may contain a preview as a second frame.
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        return "is animated. Save the frames as separate images"
    return None
