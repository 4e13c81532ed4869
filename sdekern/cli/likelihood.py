"""Write each image's bits/dim to a CSV file. The same command resumes an interrupted job."""

import argparse
import math
from pathlib import Path

import numpy as np

from .. import distributed
from ..likelihood import BitsPerDim, bits_per_dim
from .jobs import format_count
from .jobs.array_file import LAYOUTS
from .jobs.images import open_images
from .jobs.record import SEED_KEY, JobRecord, hash_chunks
from .jobs.scores import ScoreOutput
from .jobs.summary import Source, check_summary_path, create_figure, write_summary
from .labels import Labels
from .options import add_job_arguments, get_batch_size, load_on_every_rank, parse_positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, has_clip=False)
    add = parser.add_argument
    add("images", type=Path, metavar="IMAGES", help="a directory, an image, or a .npy or .npz file")
    add("-o", "--output", type=Path, required=True, metavar="FILE.csv")
    add("--steps", type=parse_positive, help="a fixed number of network calls (default: adaptive)")
    add("--tolerance", type=float, help="the error that one adaptive step may add, in nats")
    add("--probes", type=_parse_probes, help="probes for each network call, or 'exact'")
    add("--key", help="the array to read from a .npz file that has several")
    add("--layout", type=str.upper, choices=LAYOUTS, help="for an array whose shape matches both")
    add("--histogram", type=Path, metavar="FILE.png", help="plot the images' bits/dim")


def run(options: argparse.Namespace) -> None:
    with (
        load_on_every_rank(options) as (model, shape),
        open_images(options.images, shape, options.key, options.layout) as images,
    ):
        output = ScoreOutput(options.output, images)
        model, seed, _ = output.restore_settings(model, options.seed)
        settings = {
            "command": "likelihood",
            SEED_KEY: seed,
            "--steps": options.steps,
            "--tolerance": options.tolerance,
            "--probes": options.probes,
            "the input images' hash": hash_chunks(images.encode_manifest()),
        }
        record = JobRecord(settings, model, options.model, Labels().probe_model(model))
        source = Source(output.record_path, record.settings)
        if options.histogram:
            distributed.broadcast_call(lambda: _check_histogram_path(options, source))

        def compute(ids: list[int]) -> BitsPerDim:
            return bits_per_dim(
                model,
                images.read_batch(ids),
                seed=seed,
                ids=ids,
                steps=options.steps,
                tolerance=options.tolerance,
                probes=options.probes,
            )

        batch_size = get_batch_size(options, shape, 16)
        output.compute_missing(
            record, compute, batch_size, lambda: _report_scores(output, options.histogram, source)
        )


def _parse_probes(text: str) -> int | str:
    if text != "exact" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a positive integer or 'exact', got {text!r}")
    return text if text == "exact" else parse_positive(text)


def _check_histogram_path(options: argparse.Namespace, source: Source) -> None:
    create_figure(1, 1)  # reports a missing extra before the first batch
    path = options.histogram.resolve()
    if path.is_relative_to(options.images.resolve()):
        raise ValueError(
            f"--histogram {options.histogram} would become one of the input images. "
            f"Put it outside {options.images}."
        )
    if path == options.output.resolve():
        raise ValueError(f"--histogram and -o are both {options.output}. Choose two names.")
    check_summary_path(options.histogram, source)


def _report_scores(output: ScoreOutput, histogram_path: Path | None, source: Source) -> None:
    scores = ((score.bits_per_dim, score.stderr) for _, score in output.read_scores())
    bits, errors = np.fromiter(scores, (float, 2)).T
    print(_format_mean(bits, errors) if len(bits) else "No image was scored.")
    output.refresh_csv()
    print(f"Scores: {output.path}")
    if histogram_path:
        figure = create_figure(6, 4)
        axes = figure.subplots()
        axes.hist(bits, min(60, math.isqrt(len(bits)) + 1))
        axes.set(xlabel="bits/dim", ylabel="images", title=format_count(len(bits), "image"))
        write_summary(histogram_path, figure, source)
        print(f"Histogram: {histogram_path}")


def _format_mean(bits: np.ndarray, errors: np.ndarray) -> str:
    count = len(bits)
    scoring_error = np.linalg.norm(errors) / count
    prefix = f"{format_count(count, 'image')}: mean {bits.mean():.4f} bits/dim, standard error"
    if count == 1:
        return f"{prefix} {scoring_error:.4f} from scoring"
    # The standard deviation across images already includes the error of each score.
    return f"{prefix} {bits.std(ddof=1) / count**0.5:.4f} ({scoring_error:.4f} from scoring alone)"
