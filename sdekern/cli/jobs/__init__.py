"""Resumable jobs, and the helpers that their inputs and outputs share."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from zipfile import BadZipFile

from ..._util import import_optional

MAX_LISTED_ITEMS = 10
SAMPLE_RECORD_NAME = ".sdekern.json"
SAMPLE_NAME_PATTERN = r"\d{6,}\.(png|npy)"


class Tally:
    """Counts items and stores only the first few, so that a report takes constant memory."""

    def __init__(self) -> None:
        self.count = 0
        self._first_items: list[str] = []

    def add(self, item: str) -> None:
        self.count += 1
        if self.count <= MAX_LISTED_ITEMS:
            self._first_items.append(item)

    def format_items(self, separator: str = ", ") -> str:
        omitted_count = self.count - len(self._first_items)
        suffix = f"{separator}and {omitted_count} more" if omitted_count else ""
        return separator.join(self._first_items) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def import_pillow(module: str = "Image") -> ModuleType:
    return import_optional(f"PIL.{module}", "images")


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def check_replaceable(path: Path, description: str, recognize: Callable[[Path], object]) -> None:
    """Raise unless `path` is writable, and is absent, empty or a file of the expected type.

    `recognize` raises or returns False for a file that is not what `description` says.
    """
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is a directory or a device. Give the name of a file.")
    try:
        is_replaceable = not has_content(path) or recognize(path) is not False
    except (OSError, ValueError, BadZipFile):
        is_replaceable = False
    if not is_replaceable:
        raise FileExistsError(
            f"{path} exists and is not {description} from sdekern, so it is not replaced. "
            "Choose another name."
        )
    directory = next(parent for parent in path.resolve().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise PermissionError(f"Cannot write {path}: {directory} is not a writable directory.")
