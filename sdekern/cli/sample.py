"""Write samples to a directory. The same command resumes an interrupted job."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from .. import distributed, load_plan, solvers
from ..engine import Sampler
from ..engine.sampler import make_plan
from ..model import DynamicThreshold, Model
from ..processes import DiscreteVP, grids
from .jobs import format_count
from .jobs.archive import SampleArchive
from .jobs.record import SEED_KEY, JobRecord, Settings, hash_json
from .jobs.sample_directory import MAX_SHEET_SAMPLES, SampleDirectory
from .jobs.summary import Source, check_summary_path, write_summary
from .labels import Labels, add_label_arguments
from .options import add_job_arguments, get_batch_size, load_on_every_rank, parse_positive

MAX_SAMPLES = 10**8
# Keys of the job record. A record that lacks one is of a job without that feature.
_CLIP_KEY = "--clip"
_THRESHOLD_KEY = "thresholding"
_INTEGER_TIMESTEPS_KEY = "keeping to whole indices"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, has_clip=True)
    add = parser.add_argument
    add("-n", "--count", type=_parse_count, default=16, help="number of samples (default: 16)")
    add("-o", "--output", type=Path, default=Path("out"), metavar="DIR", help="default: out")
    add("--format", choices=["npy"], help="save unquantized arrays, even for the shape of an image")
    add("--steps", type=parse_positive, help="default: 20, for most solvers")
    solver_names = f"{', '.join(solvers.NAMED)} (default: as in sk.sample)"
    add("--solver", choices=solvers.NAMED, metavar="NAME", help=solver_names)
    grid_names = f"{', '.join(grids.NAMED)}, or times such as 900,600,300,0"
    add("--grid", type=_parse_grid, help=grid_names)
    add("--plan", type=Path, metavar="PLAN.json", help="from `sdekern calibrate`")
    add("--sheet", type=Path, metavar="FILE.png", help=f"tile up to {MAX_SHEET_SAMPLES} samples")
    add("--npz", type=Path, metavar="FILE.npz", help="also pack the samples for ADM's evaluator")
    add_label_arguments(parser)


def run(options: argparse.Namespace) -> None:
    labels = Labels.from_options(options)
    with load_on_every_rank(options) as (model, shape):
        directory = SampleDirectory(options.output, options.count, shape, options.format == "npy")
        if (options.sheet or options.npz) and not directory.stores_images:
            raise ValueError(
                f"{'--sheet' if options.sheet else '--npz'} needs PNG samples of shape "
                f"(1 or 3, height, width), got .npy samples of shape {shape}."
            )
        output_fingerprint = labels.probe_model(model)
        model, seed, recorded = directory.restore_settings(model, options.seed)
        if options.plan:
            sampler, settings = _build_plan_sampler(model, options)
        else:
            sampler, settings = _build_solver_sampler(model, options, recorded)
        settings = {"command": "sample", SEED_KEY: seed} | settings | labels.get_settings()
        if options.format:
            settings["--format"] = options.format
        record = JobRecord(settings, model, options.model, output_fingerprint)
        source = Source(directory.record_path, record.settings)
        archive = options.npz and SampleArchive(
            options.npz, directory, labels.classes, record.settings
        )
        if options.sheet:
            distributed.broadcast_call(lambda: check_summary_path(options.sheet, source))
        if archive:
            distributed.broadcast_call(archive.check_path)
        progress = distributed.rank() == 0 and sys.stderr.isatty()

        def compute(ids: list[int]) -> Tensor:
            conditioning = labels.get_conditioning(model, ids)
            batch_shape = (len(ids), *shape)
            return sampler(batch_shape, seed=seed, ids=ids, progress=progress, **conditioning)

        def report() -> None:
            finished_count = directory.count_results()
            print(f"{format_count(finished_count, 'sample')} in {directory.path}")
            if options.sheet:
                write_summary(options.sheet, directory.draw_sheet(), source)
                print(f"Sheet: {options.sheet}")
            if archive and finished_count == directory.count:
                archive.write()
                print(f"Packed into {archive.path}")

        directory.compute_missing(record, compute, get_batch_size(options, shape, 64), report)


def _parse_count(text: str) -> int:
    if parse_positive(text) > MAX_SAMPLES:
        raise argparse.ArgumentTypeError(f"must be at most {MAX_SAMPLES:,}, got {text}")
    return int(text)


def _parse_grid(text: str) -> str | list[float]:
    try:
        return text if text in grids.NAMED else [float(time) for time in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"must be one of {', '.join(grids.NAMED)}, or comma-separated times, got {text!r}"
        ) from None


def _build_solver_sampler(
    model: Model, options: argparse.Namespace, recorded: Settings
) -> tuple[Sampler, Settings]:
    """Return the sampler and its settings, with every default resolved to a value.

    A resumed job keeps its solver, steps, grid, clipping and rounding, even if defaults change.
    """
    default_solver = solvers.get_default_solver(model.process)
    solver_name = options.solver or recorded.get("--solver", default_solver)
    solver = solvers.NAMED[solver_name]
    recorded_grid = recorded.get("--grid") if recorded.get("--solver") == solver_name else None
    grid = options.grid or recorded_grid
    default_steps = recorded.get("--steps", solver.default_steps)
    steps = options.steps or (len(grid) if isinstance(grid, list) else default_steps)
    integer_timesteps = not grid and isinstance(model.process, DiscreteVP)
    grid = grid or solver.default_grid(model.process, steps)
    if recorded:
        integer_timesteps = bool(recorded.get(_INTEGER_TIMESTEPS_KEY))
        if options.clip is None:
            threshold = None
            if recorded.get(_THRESHOLD_KEY):
                quantile, largest = recorded[_THRESHOLD_KEY]
                threshold = DynamicThreshold(quantile=quantile, largest=largest)
            model = replace(model, clip=recorded.get(_CLIP_KEY), threshold=threshold)
    settings = {
        "--solver": solver_name,
        "--steps": steps,
        "--grid": grid,
        _CLIP_KEY: model.clip,
        _THRESHOLD_KEY: model.threshold and [model.threshold.quantile, model.threshold.largest],
        _INTEGER_TIMESTEPS_KEY: integer_timesteps or None,
    }
    plan = make_plan(model, solver_name, steps, grid, whole=integer_timesteps)
    return Sampler(model, solver=plan), settings


def _build_plan_sampler(model: Model, options: argparse.Namespace) -> tuple[Sampler, Settings]:
    if options.solver or options.clip is not None:
        raise ValueError(
            "--plan replaces the solver and its clipping. Remove --solver and --clip, or --plan."
        )
    sampler = Sampler(model, options.steps, load_plan(options.plan), options.grid)
    return sampler, {"--plan's hash": hash_json(json.loads(options.plan.read_bytes()))}
