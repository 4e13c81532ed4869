"""Compare a plan with the unmodified pipeline on your prompts, and show the worst cases."""

import argparse
import csv
import io
from collections.abc import Iterable, Sequence
from itertools import cycle
from pathlib import Path

from .._util.files import write_atomically
from ..plan import load_plan
from .jobs import check_replaceable
from .options import add_model_arguments, parse_positive
from .pipeline_options import (
    add_pipeline_arguments,
    get_pipeline_arguments,
    load_pipeline,
    load_prompts,
)

_COLUMNS = ["example", "prompt", "seed", "error", "nfe", "fallback_reason"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, has_clip=False)
    add = parser.add_argument
    add("plan", type=Path, metavar="PLAN.json")
    add("-o", "--output", type=Path, metavar="FILE.csv", help="write each example's error")
    add("--sheet", type=Path, metavar="FILE.png", help="write the worst pairs side by side")
    count_help = "examples to run (default: one for each prompt, or 16 without prompts)"
    add("-n", "--count", type=parse_positive, help=count_help)
    add("--seed", type=int, default=0, help="example i gets this seed plus i (default: 0)")
    check_help = "run the plan also on other guidance, sizes or weights"
    add("--no-check", dest="check", action="store_false", help=check_help)
    add("--quiet", dest="progress", action="store_false", help="show no progress bar")
    add_pipeline_arguments(parser)


def run(options: argparse.Namespace) -> None:
    plan = load_plan(options.plan)
    arguments = get_pipeline_arguments(options)
    if options.prompts is not None:
        arguments["prompt"] = load_prompts(options)
    if options.output:
        check_replaceable(options.output, "a table of errors", _is_error_table)
    from ..diffusers import evaluate_plan  # importing diffusers takes seconds
    from ..diffusers.pipelines.sheet import get_image_format, is_sheet

    if options.sheet:
        if options.output and options.output.resolve() == options.sheet.resolve():
            raise ValueError(f"--sheet and -o must differ, got {options.sheet} for both.")
        if get_image_format(options.sheet) not in ("PNG", "JPEG"):
            raise ValueError(f"--sheet must end in .png or .jpg, got {options.sheet}.")
        check_replaceable(options.sheet, "an evaluation sheet", is_sheet)
    report = evaluate_plan(
        load_pipeline(options, arguments),
        plan,
        seed=options.seed,
        sample_count=options.count,
        check=options.check,
        progress=options.progress,
        **arguments,
    )
    print(report)
    if options.output:
        prompts = cycle(map(_escape_formula, arguments.get("prompt", [""])))
        results = enumerate(zip(report.errors, report.statuses, prompts, strict=False))
        rows = (
            (index, prompt, options.seed + index, float(error), status.nfe, status.fallback_reason)
            for index, (error, status, prompt) in results
        )
        _write_table(options.output, rows)
        print(f"Saved {options.output}")
    if options.sheet:
        report.save_sheet(options.sheet)
        print(f"Saved {options.sheet}")


def _is_error_table(path: Path) -> bool:
    """A table to which the user has added a column is no longer this command's."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        try:
            rows = filter(None, csv.reader(file))
            return next(rows, None) == _COLUMNS and all(len(row) == len(_COLUMNS) for row in rows)
        except csv.Error:
            return False


def _escape_formula(prompt: str) -> str:
    """A spreadsheet evaluates a cell that starts with one of these characters, even if quoted."""
    return f"'{prompt}" if prompt.lstrip().startswith(("=", "+", "-", "@")) else prompt


def _write_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    buffer = io.StringIO()
    buffer.write(",".join(_COLUMNS) + "\n")
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(rows)
    text = buffer.getvalue()
    path.parent.mkdir(parents=True, exist_ok=True)
    # Excel needs a byte order mark to read UTF-8, but it confuses some other readers.
    write_atomically(path, text.encode("utf-8" if text.isascii() else "utf-8-sig"))
