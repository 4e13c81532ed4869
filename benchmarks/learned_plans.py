"""Plans that `accelerate(pipe, nfe=N)` learns: distance to the pipeline's own run, and time.

    python -m benchmarks.learned_plans errors [--digits DIRECTORY] [--run NAME ...]
    python -m benchmarks.learned_plans times [--digits DIRECTORY] [--run NAME ...]

Each run replaces its own file in results/learned.
"""

import argparse
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import diffusers
import torch

from benchmarks.fewstep import caches
from benchmarks.fewstep.cache import load_or_compute
from benchmarks.fewstep.pipeline_cases import CASES
from benchmarks.records import RESULTS, write_results
from sdekern.diffusers import accelerate, get_status, restore

RECORDING_COUNT = 5
RECORDED_SAMPLES = 4
REPEAT_COUNT = 7


class Run(NamedTuple):
    case: str
    step_count: int
    scheduler: str | None = None  # None is the pipeline's
    config: dict | None = None
    budgets: tuple[int, ...] = (10,)
    tunes_forecast: bool = False  # `benchmarks.pipelines` has it for each pipeline's own scheduler


RUNS = {
    "digits-28": Run("digits", 28, budgets=(7, 10)),
    "digits-50": Run("digits", 50),
    "cifar-clipped": Run("cifar", 50),
    "cifar-unclipped": Run("cifar", 50, "DDIMScheduler", {"clip_sample": False}),
    "unet-pndm": Run("unet", 50),
    "unet-euler": Run("unet", 30, "EulerDiscreteScheduler", tunes_forecast=True),
    "unet-dpm": Run("unet", 25, "DPMSolverMultistepScheduler", tunes_forecast=True),
    "unet-unipc": Run("unet", 25, "UniPCMultistepScheduler", tunes_forecast=True),
    "unet-ancestral": Run("unet", 30, "EulerAncestralDiscreteScheduler"),
    "unet-sde": Run(
        "unet", 25, "DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}
    ),
}


def measure_errors(case, run):
    """Each recording has its own four prompts and noises, none of which is measured."""
    expected = load_or_compute(case.folder / "reference.pt", partial(sample, case, run.step_count))
    for nfe in run.budgets:
        yield describe("fewer steps", nfe, sample(case, nfe), expected, case)
        if run.tunes_forecast:
            yield describe("forecast", nfe, sample_forecast(case, run, nfe), expected, case)
        for index in range(RECORDING_COUNT):
            learn_plan(case, run, nfe, index)
            actual = sample(case, run.step_count)
            assert get_status(case.pipe).last_call.nfe == nfe
            restore(case.pipe)
            yield describe("learned", nfe, actual, expected, case)


def measure_times(case, run):
    """One whole call for one image, decoding included. The two sides alternate."""
    arguments = select_samples(case.unseen, slice(1)) | {"num_inference_steps": run.step_count}
    call = partial(case.pipe, **arguments, output_type="np")
    for nfe in run.budgets:
        learn_plan(case, run, nfe, 0)
        (plan,) = get_status(case.pipe).plans
        setups = {
            "original": partial(restore, case.pipe),
            "plan": partial(accelerate, case.pipe, plan=plan),
            "recorded and fitted": partial(accelerate, case.pipe, nfe=nfe, recorded_samples=1),
        }
        seconds = {name: [] for name in setups}
        for _ in range(REPEAT_COUNT):
            for name, set_up in setups.items():
                set_up()
                start = time.perf_counter()
                call()
                seconds[name].append(time.perf_counter() - start)
        restore(case.pipe)
        yield {"calls": nfe} | {name: statistics.median(row) for name, row in seconds.items()}


def learn_plan(case, run, nfe, index):
    rows = slice(index * RECORDED_SAMPLES, (index + 1) * RECORDED_SAMPLES)
    arguments = select_samples(case.tuning, rows) | {"num_inference_steps": run.step_count}
    output_type = "latent" if "latents" in arguments else "np"
    accelerate(case.pipe, nfe=nfe)
    case.pipe(**arguments, generator=torch.Generator().manual_seed(index), output_type=output_type)


def select_samples(arguments, rows):
    selected = {name: x[rows] if torch.is_tensor(x) else x for name, x in arguments.items()}
    count = rows.stop - (rows.start or 0)
    return selected | ({"batch_size": count} if "batch_size" in arguments else {})


def sample(case, step_count):
    torch.manual_seed(0)  # for the noise of a stochastic scheduler
    return case.sample(step_count)


def sample_forecast(case, run, nfe):
    tuning = replace(case, unseen=case.tuning)
    expected = tuning.sample(run.step_count)

    def forecast(case, steps):
        with caches.enable_forecast(case.network, steps):
            return case.sample(run.step_count)

    def compute_loss(steps):
        return compute_distances(forecast(tuning, steps), expected).mean()

    return forecast(
        case, caches.tune_evaluated_steps(compute_loss, nfe, run.step_count, case.trials)
    )


def compute_distances(actual, expected):
    return (actual - expected).flatten(1).square().mean(1).sqrt()


def describe(method, nfe, actual, expected, case):
    figures = {
        "mean": compute_distances(actual, expected).mean(),
        # A blurred sample is near every reference, but differs less between adjacent elements.
        "detail": actual.diff(dim=-1).std() / expected.diff(dim=-1).std(),
    }
    figures |= case.compare(actual, expected) if case.compare else {}
    figures = {name: float(f"{value:.4g}") for name, value in figures.items()}
    return {"method": method, "calls": nfe, **figures, "samples": len(actual)}


def main():
    parts = {"errors": measure_errors, "times": measure_times}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--run", nargs="+", choices=RUNS, help="by default, all that can run")
    parser.add_argument("--digits", type=Path, help="as for benchmarks.pipelines")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/sdekern/pipelines")
    options = parser.parse_args()
    available = [name for name, run in RUNS.items() if options.digits or run.case != "digits"]
    for name in options.run or available:
        run = RUNS[name]
        case = replace(CASES[run.case](options), folder=options.cache / name)
        case.pipe.set_progress_bar_config(disable=True)
        if run.scheduler:
            config = case.pipe.scheduler.config
            scheduler_class = getattr(diffusers, run.scheduler)
            case.pipe.scheduler = scheduler_class.from_config(config, **run.config or {})
        records = []
        for record in parts[options.part](case, run):
            print(name, record, flush=True)
            records.append(record)
        write_results(RESULTS / "learned" / f"{name}-{options.part}.json", "cpu", records)


if __name__ == "__main__":
    with torch.no_grad():
        main()
