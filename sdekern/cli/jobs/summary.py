"""Summary images: sheets and plots. One is replaced only if it can be drawn again."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..._util import import_optional
from ..._util.files import open_atomically
from . import (
    SAMPLE_NAME_PATTERN,
    SAMPLE_RECORD_NAME,
    check_replaceable,
    has_content,
    import_pillow,
)
from .record import Settings, hash_settings, read_settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

# PNG text chunks. The second is JSON: the relative path of the job record, and its settings' hash.
_MARKER = ("Software", "sdekern summary")
_SOURCE_KEY = "sdekern job"


class Source(NamedTuple):
    """The job that a summary is drawn from."""

    record_path: Path
    settings: Settings


def create_figure(width: float, height: float) -> "Figure":
    return import_optional("matplotlib.figure", "plot").Figure(
        (width, height), layout="constrained"
    )


def check_summary_path(path: Path, source: Source | None = None) -> None:
    """Raise if writing a summary of `source` to `path` would fail or lose data."""
    if path.suffix.lower() != ".png":
        raise ValueError(f"{path} is for a PNG image, so its name must end in .png.")
    target = path.resolve()
    record_path = target.with_name(SAMPLE_RECORD_NAME)
    is_own_directory = source is not None and source.record_path.resolve() == record_path
    is_sample_directory = is_own_directory or record_path.exists()
    if is_sample_directory and re.fullmatch(SAMPLE_NAME_PATTERN, target.name):
        raise ValueError(f"{path} would be taken for a sample. Choose another name.")
    check_replaceable(path, "a sheet or plot", lambda _: _MARKER in _read_text_chunks(path).items())
    if has_content(path) and not _is_reproducible(target, source):
        raise FileExistsError(
            f"{path} summarizes another job, which has been moved or deleted, so it is not "
            "replaced. Choose another name, or delete the file."
        )


def write_summary(path: Path, content: "Image | Figure", source: Source | None = None) -> None:
    check_summary_path(path, source)
    chunks = dict([_MARKER])
    if source:
        relative_path = os.path.relpath(source.record_path.resolve(), path.resolve().parent)
        settings_hash = hash_settings(read_settings(source.record_path))
        chunks[_SOURCE_KEY] = json.dumps([relative_path, settings_hash])
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as file:
        if hasattr(content, "savefig"):
            content.savefig(file, format="png", dpi=120, metadata=chunks)
        else:
            info = import_pillow("PngImagePlugin").PngInfo()
            for key, value in chunks.items():
                info.add_text(key, value)
            content.save(file, format="png", pnginfo=info)


def _read_text_chunks(path: Path) -> dict[str, str]:
    with import_pillow().open(path, formats=["PNG"]) as image:
        return image.info


def _is_reproducible(path: Path, source: Source | None) -> bool:
    """Whether the summary at `path` names no job, or `source`, or a job that still exists."""
    stored_source = _read_text_chunks(path).get(_SOURCE_KEY)
    if stored_source is None:
        return True
    relative_path, settings_hash = json.loads(stored_source)
    candidates = [source.settings] if source else []
    with suppress(OSError, ValueError):
        candidates.append(read_settings(path.parent / relative_path))
    return settings_hash in map(hash_settings, candidates)
