"""The CSV file of a likelihood job: its text, and the detection of a user's edits to it."""

import codecs
import csv
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

COLUMNS = ["file", "bits_per_dim", "stderr", "nfe"]


class Score(NamedTuple):
    bits_per_dim: float
    stderr: float
    nfe: int


NamedScore = tuple[str, Score]


class CsvEditedError(ValueError):
    """The CSV file contains something that the job did not write."""


def encode_csv(scores: Iterable[NamedScore], is_ascii: bool) -> Iterator[bytes]:
    # Excel needs a byte order mark to read UTF-8, but it confuses some other readers.
    yield (b"" if is_ascii else codecs.BOM_UTF8) + ",".join(COLUMNS).encode() + b"\n"
    for name, score in scores:
        # Always quoted, because a spreadsheet may also split at semicolons, tabs or spaces.
        quoted = _escape_formula(name).replace('"', '""')
        yield f'"{quoted}",{",".join(_format_score(score))}\n'.encode()


def count_rows(path: Path, scores: Iterable[NamedScore]) -> int:
    """Count the `scores` that the file contains, possibly rounded. Return -1 if it has no header.

    Raises:
        CsvEditedError: If the file contains anything else.
    """
    remaining = iter(scores)
    count = -1
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.reader(file)
        try:
            for cells in filter(any, reader):
                while not cells[-1]:
                    cells.pop()
                edit = _compare_header(cells) if count < 0 else _compare_row(cells, remaining)
                if edit:
                    raise CsvEditedError(f"line {reader.line_num} {edit}")
                count += 1
        except (UnicodeDecodeError, csv.Error) as error:
            raise CsvEditedError(f"it is no longer UTF-8 CSV text ({error})") from error
    return count


def _compare_header(cells: list[str]) -> str | None:
    if cells == COLUMNS:
        return None
    return f"is {','.join(cells)!r}, not the comma-separated header {','.join(COLUMNS)!r}"


def _compare_row(cells: list[str], remaining: Iterator[NamedScore]) -> str | None:
    if len(cells) != len(COLUMNS):
        return f"has {len(cells)} cells, not {len(COLUMNS)}: {','.join(cells)!r}"
    score = next((score for name, score in remaining if _escape_formula(name) == cells[0]), None)
    if score is None:
        return f"names {cells[0]!r}, which is out of order or was not scored by this job"
    for column, actual, expected in zip(COLUMNS[1:], cells[1:], _format_score(score), strict=True):
        if actual != expected and not _is_rounded(actual, expected):
            return f"has {actual!r} as {column}, where the job has {expected}"
    return None


def _is_rounded(actual: str, expected: str) -> bool:
    """A spreadsheet saves only the digits that it displays."""
    try:
        value = Decimal(actual)
        tolerance = Decimal("0.5").scaleb(int(value.as_tuple().exponent))
        return abs(value - Decimal(expected)) <= tolerance
    except (ArithmeticError, ValueError):
        return False


def _escape_formula(name: str) -> str:
    """Prefix ./ to a path that a spreadsheet could evaluate, such as one that starts with =."""
    return name if name[0].isalnum() or name[0] == "_" else f"./{name}"


def _format_score(score: Score) -> list[str]:
    return [f"{score.bits_per_dim:.10g}", f"{score.stderr:.10g}", str(score.nfe)]
