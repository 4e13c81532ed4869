"""The input of a likelihood job. An image that would need a lossy conversion is rejected."""

import hashlib
import json
import sys
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ... import distributed
from . import Tally, format_count
from .array_file import ArrayFile
from .image_files import ImageFiles, escape_name


class ImageSet:
    """Images that have been validated against the model's shape. A sample id is an index."""

    def __init__(self, source: ImageFiles | ArrayFile, shape: tuple[int, ...]) -> None:
        self._source = source
        self._shape = shape
        self._digests = array("Q")
        problems = Tally()
        disable = distributed.rank() > 0 or None  # None shows the bar only on a terminal
        for id in tqdm(range(len(source)), "Checking images", leave=False, disable=disable):
            try:
                self._digests.append(_hash_pixels(self._read_image(id)))
            except ValueError as error:
                problems.add(f"{self.get_name(id)} {error}.")
        if problems.count:
            raise ValueError(
                f"{format_count(problems.count, 'image')} cannot be scored, so nothing was "
                "started:\n  " + problems.format_items("\n  ")
            )

    def __len__(self) -> int:
        return len(self._digests)

    def get_name(self, id: int) -> str:
        return escape_name(self._source.get_name(id))

    def encode_manifest(self) -> Iterator[bytes]:
        """Yield one JSON line for each image, with its name and the hash of its pixels."""
        for id, digest in enumerate(self._digests):
            yield json.dumps([self.get_name(id), f"{digest:016x}"]).encode() + b"\n"

    def read_batch(self, ids: Sequence[int]) -> Tensor:
        """Return uint8 of shape (len(ids), channels, height, width)."""
        batch = np.empty((len(ids), *self._shape), np.uint8)
        for image, id in zip(batch, ids, strict=True):
            try:
                image[:] = self._read_image(id)
            except ValueError as error:
                raise ValueError(f"{self.get_name(id)} now {error}.") from error
            if _hash_pixels(image) != self._digests[id]:
                raise ValueError(
                    f"{self.get_name(id)} was changed while the job was running. "
                    "Restore it, and run the same command."
                )
        return torch.from_numpy(batch)

    def _read_image(self, id: int) -> np.ndarray:
        """Convert losslessly to the model's channels: between grey and RGB, or drop alpha."""
        image = self._source.read_pixels(id).transpose(2, 0, 1)
        channels, height, width = self._shape
        if image.shape[1:] != (height, width):
            raise ValueError(
                f"is {image.shape[2]}x{image.shape[1]}, but the model takes {width}x{height}. "
                "Resizing changes the likelihood, so crop or resize it yourself"
            )
        if len(image) == 4 != channels:
            if image[3].min() < 255:
                raise ValueError("has transparent pixels. Flatten it onto a background first")
            image = image[:3]
        if channels == 1 and len(image) == 3:
            if (image != image[0]).any():
                raise ValueError("is in colour, but the model takes grey. Convert it to grey")
            image = image[:1]
        if len(image) != channels and (len(image), channels) != (1, 3):
            raise ValueError(f"has {len(image)} channels, but the model takes {channels}")
        return np.broadcast_to(image, self._shape)


@contextmanager
def open_images(
    path: Path, shape: tuple[int, ...], key: str | None = None, layout: str | None = None
) -> Iterator[ImageSet]:
    """Open a directory, an image file, or a .npy or .npz file, for a model of this `shape`."""
    if len(shape) != 3:
        raise ValueError(
            f"bits/dim needs a model of images, with shape (channels, height, width), got {shape}. "
            "For other data, call sk.log_likelihood."
        )
    if not path.exists():
        raise FileNotFoundError(f"IMAGES must be an existing file or directory, got {path}.")
    with ExitStack() as stack:
        source: ImageFiles | ArrayFile
        if path.suffix.lower() in (".npy", ".npz") and not path.is_dir():
            source = ArrayFile(path, shape, key, layout, stack)
        elif key or layout:
            raise ValueError(f"--key and --layout are for .npy and .npz files, not for {path}.")
        else:
            source = ImageFiles(path)
            if source.skipped.count and distributed.rank() == 0:
                print(
                    f"Skipping {format_count(source.skipped.count, 'file')} not named as PNG, "
                    f"JPEG, BMP or WebP: {source.skipped.format_items()}",
                    file=sys.stderr,
                )
        if not len(source):
            raise ValueError(
                f"{path} holds no images. Give a directory of PNG, JPEG, BMP or WebP files, "
                "or one .npy or .npz file."
            )
        yield ImageSet(source, shape)


def _hash_pixels(image: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:8])
