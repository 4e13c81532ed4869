"""Reads prompts from a text file, a column of a table, or JSON."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path

_MAX_FILE_SIZE = 1 << 28
_MAX_HEADER_ROW = 20
_MAX_SNIFFED_CHARACTERS = 4096
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".jl")
_MARKUP_SUFFIXES = (".yaml", ".yml", ".toml", ".xml", ".html", ".htm", ".rtf")
_JSON_START = re.compile(r'\s*(\[\s*)?(\{\s*"[^"\n]*"\s*:|(?<=[\[\s])"[^"\n]*"\s*[,\]])')
# Patterns for normalized headings. A prompt heading is recognized even above a single column.
_QUALIFIER = r"(image|img|video|text|positive|pos|input|user|full|final|main|generation) "
_PROMPT_HEADING = rf"({_QUALIFIER})*prompts?( text)?"
_SINGLE_COLUMN_HEADINGS = ("prompts?", _PROMPT_HEADING, "captions?", "text", "descriptions?")
_WORD = r"(?!(an?|the|neg|negative|system) )\w+ "
# In order of preference.
_HEADINGS = (*_SINGLE_COLUMN_HEADINGS, rf"({_WORD}){{1,2}}(prompt|caption)s?")
_POSSIBLE_HEADING = rf"({_WORD}){{0,2}}(prompt|caption|text|description)s?( \w+)?"
_PROSE = re.compile(r'[,;\t"]|^(an?|the) ', re.IGNORECASE)
_HINT = (
    "Head the column 'prompt' in the first row and quote prompts that contain commas, "
    "or save one prompt to a line as .txt."
)

Rows = list[list[str]]


def read_prompts(path: Path) -> list[str]:
    """Return the non-blank prompts in a UTF-8 file, whose suffix selects the format."""
    if path.stat().st_size > _MAX_FILE_SIZE:
        raise ValueError(f"{path} is larger than {_MAX_FILE_SIZE >> 20} MiB. 100 prompts suffice.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError("it contains null bytes")
        entries = _parse_text(text, path.suffix.lower())
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read prompts from {path}: {error}") from error
    prompts = [" ".join(entry.split()) for entry in entries if entry.strip()]
    numeric_count = sum(not any(map(str.isalpha, prompt)) for prompt in prompts)
    if 2 * numeric_count > len(prompts) or not prompts:
        raise ValueError(f"{path} holds no prompts, or mostly numbers. {_HINT}")
    return prompts


def _parse_text(text: str, suffix: str) -> list[str]:
    if suffix == ".json":
        return _parse_json(text)
    if suffix in _JSON_LINES_SUFFIXES:
        return _parse_json_lines(text)
    if suffix in _MARKUP_SUFFIXES:
        raise ValueError(f"{suffix} is not supported. Save them as .txt, .csv, .json or .jsonl.")
    if _JSON_START.match(text):
        raise ValueError("it contains JSON. Give it the suffix .json or .jsonl.")
    if suffix in (".csv", ".tsv"):
        return _parse_table(text, "," if suffix == ".csv" else "\t")
    lines = text.strip().split("\n")
    first_row = _sniff_row(lines[0])
    # A spreadsheet exports a tab-separated table as .txt.
    if len(first_row) > 1 and _find_column(first_row, [_PROMPT_HEADING]) is not None:
        return _parse_table(text, "\t")
    if _find_column(lines[:1], [_PROMPT_HEADING]) is not None:
        return lines[1:]
    _reject_possible_heading(lines[0])
    return lines


def _sniff_delimiter(sample: str, default: str) -> str:
    try:
        return csv.Sniffer().sniff(sample[:_MAX_SNIFFED_CHARACTERS], ",;\t").delimiter
    except csv.Error:  # there is only one column
        return default


def _sniff_row(line: str) -> list[str]:
    line = line[:_MAX_SNIFFED_CHARACTERS]
    return next(csv.reader([line], delimiter=_sniff_delimiter(line, ","), skipinitialspace=True))


def _find_header_line(text: str) -> str | None:
    """Return the first header with several cells, or else the first with one."""
    single_cell_header = None
    for line in text.split("\n", _MAX_HEADER_ROW)[:_MAX_HEADER_ROW]:
        cells = [cell for cell in _sniff_row(line) if cell.strip()]
        if not any(map(_PROSE.search, cells)) and _is_header(cells):
            if len(cells) > 1:
                return line
            single_cell_header = single_cell_header or line
    return single_cell_header


def _parse_table(text: str, default_delimiter: str) -> list[str]:
    """Return the column under a heading such as "prompt", or else the only column."""
    # Prompts are full of commas, so the header line, if there is one, is the sample to sniff.
    delimiter = _sniff_delimiter(_find_header_line(text) or text, default_delimiter)
    rows = _read_rows(text, delimiter)
    header_index = _find_header(rows)
    header = [""] if header_index is None else rows[header_index]
    first_index = 0 if header_index is None else header_index + 1
    body = [row for row in rows[first_index:] if row and row != header]
    if long_row := next((row for row in body if len(row) > len(header)), None):
        raise ValueError(f"the row {delimiter.join(long_row)!r} has {len(long_row)} cells. {_HINT}")
    column = _find_column(header) or 0
    prompts = [row[column] for row in body if len(row) > column]
    mean_words = sum(map(_count_words, prompts)) / max(len(prompts), 1)
    if header_index is None and prompts:
        _reject_possible_heading(prompts[0], _count_words(prompts[0]) == 1 and mean_words >= 1.5)
    # A data row may contain "text" or "caption" as the category of the phrase next to it.
    name = _normalize_heading(header[column])
    max_words = max(map(_count_words, header))
    is_category = mean_words < 2 <= max_words and "prompt" not in name and len(header) > 1
    if is_category or (name == "text" and max_words > 2):
        raise ValueError(f"the row {delimiter.join(header)!r} may be a heading or data. {_HINT}")
    return prompts


def _read_rows(text: str, delimiter: str) -> Rows:
    """Parse a table, and drop the empty cells at the end of each row."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    rows = []
    line_number = 1
    try:
        for row in reader:
            while row and not row[-1].strip():
                row.pop()
            rows.append(row)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"a quote from line {line_number} on is not closed, or does not end its cell ({error})."
        ) from error
    return rows


def _find_header(rows: Rows) -> int | None:
    """Return the index of the header row. Only titles, which have one cell, can precede it."""
    header_index = None
    for index, row in enumerate(rows[:_MAX_HEADER_ROW]):
        cells = [cell.strip() for cell in row if cell.strip()]
        if _is_header(cells):
            if len(cells) > 1 or index == 0 or not rows[index - 1] or header_index == index - 1:
                header_index = index
            elif header_index is None and cells[0].lower() != "text":
                _reject_possible_heading(cells[0])
        if len(cells) > 1:
            break
    return header_index


def _is_header(row: list[str]) -> bool:
    patterns = _HEADINGS if len(row) > 1 else _SINGLE_COLUMN_HEADINGS
    return _find_column(row, patterns) is not None and not any(map(str.isdigit, row))


def _find_column(headings: Sequence[str], patterns: Sequence[str] = _HEADINGS) -> int | None:
    """Return the index of the heading that matches the earliest pattern."""
    names = list(map(_normalize_heading, headings))
    for pattern in patterns:
        indices = [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]
        if len(indices) > 1:
            listing = " and ".join(repr(headings[index]) for index in indices)
            raise ValueError(f"both {listing} may contain the prompts. Name only one 'prompt'.")
        if indices:
            return indices[0]
    return None


def _normalize_heading(heading: str) -> str:
    """Turn "imagePrompt", "image_prompt:" and "Image prompt (English)" into "image prompt"."""
    heading = re.sub(r"(?<=[a-z])(?=[A-Z])|\([^()]*\)\s*$|[-_:#*]", " ", heading)
    return " ".join(heading.lower().split())


def _reject_possible_heading(entry: str, is_suspicious: bool = False) -> None:
    if is_suspicious or re.fullmatch(_POSSIBLE_HEADING, _normalize_heading(entry)):
        raise ValueError(
            f"{entry!r} may be a heading or a prompt. If it is a heading, change it to 'prompt'. "
            "Otherwise insert a first row that says 'prompt'."
        )


def _count_words(cell: str) -> int:
    return len(cell.split())


def _parse_json(text: str) -> list[str]:
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        hint = "Correct it, or use the suffix .jsonl if each line is a JSON value."
        raise ValueError(f"{error}. {hint}") from error
    entries = _get_prompt_field(content)
    if not isinstance(entries, list):
        raise ValueError("it must contain a list, or an object with a list under 'prompts'.")
    return [_get_prompt(entry, f"entry {number}") for number, entry in enumerate(entries, 1)]


def _parse_json_lines(text: str) -> list[str]:
    prompts = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                prompts.append(_get_prompt(json.loads(line), f"line {number}"))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number} is not valid JSON ({error.msg} at column {error.colno})."
            ) from error
    return prompts


def _get_prompt(entry: object, location: str) -> str:
    prompt = _get_prompt_field(entry)
    if not isinstance(prompt, str):
        raise ValueError(
            f"{location}, {entry!r:.80}, is neither a string nor an object with a 'prompt'."
        )
    return prompt


def _get_prompt_field(entry: object) -> object:
    """Return the prompt field of a JSON object. Any other value is returned unchanged."""
    if not isinstance(entry, dict):
        return entry
    index = _find_column(list(entry))
    return None if index is None else list(entry.values())[index]
