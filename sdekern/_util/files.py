"""Atomic file writes: after a kill or a full disk, a file has its old or its new content."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_TEMPORARY_NAME = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{8}\.part")


def write_atomically(path: str | os.PathLike[str], content: bytes | Iterable[bytes]) -> None:
    """`content` is the bytes, or an iterable of chunks."""
    with open_atomically(path) as file:
        file.writelines([content] if isinstance(content, bytes) else content)


@contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` on success. A symbolic link is followed."""
    # Strings throughout: pathlib interns names, so its memory would grow with every file written.
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise FileExistsError(f"{path} is a directory or a device. Pass the path of a file.")
    directory, name = os.path.split(target)
    temporary_path = os.path.join(directory, f".{name}.{secrets.token_hex(4)}.part")
    try:
        with open(temporary_path, "xb") as file:
            yield file
            file.flush()
            # Otherwise a power failure could keep the new name and lose the content.
            os.fsync(file.fileno())
        os.replace(temporary_path, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with suppress(OSError):
            os.unlink(temporary_path)


def remove_temporary_files(directory: Path, name_pattern: str) -> None:
    """Removes the temporary files of killed writers whose target name matches `name_pattern`."""
    with os.scandir(directory) as entries:
        for entry in entries:
            match = _TEMPORARY_NAME.fullmatch(entry.name)
            if match and re.fullmatch(name_pattern, match["name"]):
                os.unlink(entry)
