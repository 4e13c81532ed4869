"""Draws pairs of images side by side, for `Evaluation.save_sheet`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from ..._util.files import open_atomically

# Stored as the file's comment, so that the command can tell its sheets from other images.
_MARKER = "sdekern evaluation sheet"
_MIN_SIDE = 192
_MAX_SIDE = 768
_MARGIN = 8
_CAPTION_HEIGHT = 16


class SheetRow(NamedTuple):
    caption: str
    frames: list[Image.Image]
    reference_frames: list[Image.Image]


def get_image_format(path: str | os.PathLike[str]) -> str:
    image_format = Image.registered_extensions().get(Path(path).suffix.lower())
    if image_format not in Image.SAVE:
        raise ValueError(f"The sheet's path must end in .png or another image suffix, got {path}.")
    return str(image_format)


def is_sheet(path: Path) -> bool:
    with Image.open(path) as image:
        return image.info.get("comment") in (_MARKER, _MARKER.encode())


def select_frames(output: object) -> list[Image.Image]:
    """Return an image, or a video's first, middle and last frame, at the sheet's size."""
    frames: list[Any] = output if isinstance(output, list) else [output]
    if not all(isinstance(frame, Image.Image) for frame in frames):
        raise ValueError(
            f"A sheet needs images or videos, but the pipeline returned {type(frames[0]).__name__}."
        )
    indices = sorted({0, len(frames) // 2, len(frames) - 1})
    return [_resize_frame(frames[index]) for index in indices]


def write_sheet(path: str | os.PathLike[str], image_format: str, rows: Sequence[SheetRow]) -> None:
    """Each row has the plan's frames on the left, and the reference's on the right."""
    frames = [frame for row in rows for frame in (*row.frames, *row.reference_frames)]
    frame_width = max(frame.width for frame in frames)
    row_height = _CAPTION_HEIGHT + max(frame.height for frame in frames) + _MARGIN
    column_width = max(frame_width * max(len(row.frames) for row in rows), _MIN_SIDE) + _MARGIN
    size = (_MARGIN + 2 * column_width, _MARGIN + len(rows) * row_height)
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    for row_index, row in enumerate(rows):
        top = _MARGIN + row_index * row_height
        columns = [(f"plan, {row.caption}", row.frames), ("reference", row.reference_frames)]
        for column_index, (caption, frames) in enumerate(columns):
            left = _MARGIN + column_index * column_width
            draw.text((left, top), caption, fill="black")
            for frame_index, frame in enumerate(frames):
                sheet.paste(frame, (left + frame_index * frame_width, top + _CAPTION_HEIGHT))
    metadata = PngInfo()
    metadata.add_text("comment", _MARKER)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as file:
        sheet.save(file, image_format, pnginfo=metadata, comment=_MARKER)


def _resize_frame(frame: Image.Image) -> Image.Image:
    frame = frame.convert("RGB")
    frame.thumbnail((_MAX_SIDE, _MAX_SIDE))
    factor = max(_MIN_SIDE // max(frame.size), 1)
    return frame.resize((frame.width * factor, frame.height * factor), Image.Resampling.NEAREST)
