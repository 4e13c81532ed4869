"""Calibrated plans in whole pipelines: distance to the pipeline's own run, and to its ODE.

Each part replaces its own records in results/calibration/pipeline-CASE-PART.json.
"""

import argparse
import copy
import math
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import torch

import sdekern as sk
from benchmarks.fewstep import caches as rivals
from benchmarks.fewstep.cache import load_or_compute
from benchmarks.fewstep.pipeline_cases import CASES
from benchmarks.records import RESULTS, write_results
from sdekern.diffusers import calibrate
from sdekern.diffusers.pipelines.api import use_plan

ODE_BUDGETS = (6, 10)
SEEDS = range(3)
ORIGINAL_STEPS = (18, 30, 50)
BASELINE_STEPS = (9, 12, 15, 20)
WORTH_TOLERANCE = 1.15
LORA_SIZE = 0.1  # of each weight that it changes, by norm


def runs(case):
    """Plans that reproduce the pipeline's own run."""
    yield from _measure_plans(case, case.budgets, case.steps, _sample_original(case, case.steps))


def plans(case):
    """Plans that follow the ODE."""
    if case.converge:
        yield from _measure_plans(case, ODE_BUDGETS, None, _solve_reference(case))


def stock(case):
    for steps in ORIGINAL_STEPS if case.converge else ():
        yield _create_record("own", steps, _sample_original(case, steps), _solve_reference(case))
    for (name, scheduler), steps in product(case.rivals.items(), BASELINE_STEPS):
        x = load_or_compute(
            case.folder / f"{name} {steps}.pt", partial(case.sample, steps, scheduler)
        )
        yield _create_record(name, steps, x, _solve_reference(case))


def skips(case):
    """Fewer steps, and a first-order forecast whose calls are chosen on the seen prompts."""
    expected, tuning = _sample_original(case, case.steps), replace(case, unseen=case.tuning)
    seen = tuning.sample(case.steps)

    def forecast(case, chosen):
        with rivals.enable_forecast(case.network, chosen):
            return case.sample(case.steps)

    for nfe in case.budgets:
        yield _create_record("fewer steps", nfe, _sample_original(case, nfe), expected, case)
        chosen = rivals.tune_evaluated_steps(
            lambda chosen: _compute_distances(forecast(tuning, chosen), seen).mean(),
            nfe,
            case.steps,
            case.trials,
        )
        yield _create_record("forecast", nfe, forecast(case, chosen), expected, case) | {
            "steps": chosen
        }


def caches(case):
    """Every setting, with its time for the whole batch. They apply to transformers only."""
    if not hasattr(case.pipe, "transformer"):
        return
    expected = _sample_original(case, case.steps)
    for nfe in case.budgets:
        plan = sk.load_plan(_get_plan_path(case, nfe, case.steps, SEEDS[0]))
        run = partial(_sample_with_plan, case, plan, case.steps)
        x, seconds = min((_time_call(run) for _ in range(3)), key=lambda timed: timed[1])
        yield _create_record("plan", nfe, x, expected) | {"seconds": seconds}
    seen = partial(replace(case, unseen=case.tuning).sample, case.steps)
    for name, options, apply in rivals.settings(case.pipe, case.steps, seen):
        with rivals.enable_cache(case.pipe, apply, case.steps) as full:
            x, seconds = _time_call(partial(case.sample, case.steps))
        yield _create_record(name, len(full), x, expected) | {
            "seconds": seconds,
            "options": options,
        }


def service(case):
    """One plan for a range of guidance, on other calls, beside a plan made for each of them."""
    if not case.scales:
        return
    nfe, ends = case.budgets[-1], [case.scales[0], case.scales[-1]]
    fit = partial(calibrate, nfe=nfe, num_inference_steps=case.steps, seed=0, batch_size=16)
    shared = fit(case.pipe, **case.seen | {"guidance_scale": ends})
    calls = [(f"guidance {scale:g}", case, {"guidance_scale": scale}) for scale in case.scales]
    calls += [("{height}×{width}".format(**size), case, size) for size in case.sizes]
    for name, served, more in [*calls, ("a LoRA", _add_lora(case), {})]:
        served = replace(served, unseen=case.unseen | more)
        if "height" in more:
            shape = [more[side] // case.pipe.vae_scale_factor for side in ("height", "width")]
            served.unseen["latents"] = case.noise(*shape)
        expected = served.sample(case.steps)
        own = {"one plan": shared, "its own plan": fit(served.pipe, **case.seen | more)}
        for method, plan in own.items():
            x = _sample_with_plan(served, plan, case.steps)
            yield _create_record(method, nfe, x, expected) | {"call": name}
        for steps in (nfe, 2 * nfe):
            yield _create_record("fewer steps", steps, served.sample(steps), expected) | {
                "call": name
            }
    yield _create_record("without it", case.steps, _sample_original(case, case.steps), expected) | {
        "call": name
    }


def _measure_plans(case, budgets, steps, expected):
    """With the defaults, but for a batch size that only saves time."""
    fit = partial(calibrate, case.pipe, num_inference_steps=steps, batch_size=16, **case.seen)
    for seed, nfe in product(SEEDS, budgets):
        with _count_batches(case.network) as batches:
            plan = fit(nfe, seed=seed)
        plan.save(_get_plan_path(case, nfe, steps, seed))
        x = _sample_with_plan(case, plan, steps or nfe)
        report = plan.calibration
        # If this many steps already have as low an error, the report's `worth` was too high.
        fewer = math.floor(report.worth.steps / WORTH_TOLERANCE)
        yield _create_record("plan", nfe, x, expected, case) | {
            "seed": seed,
            "passes": sum(batches) // (2 if case.scales else 1),
            "reported": _round_figure(report.fitted_error),
            "worth": report.worth.steps,
            "own below worth": _round_figure(
                _compute_distances(_sample_original(case, fewer), expected).mean()
            ),
        }


def _get_plan_path(case, nfe, steps, seed):
    return case.folder / f"plan {nfe} {steps} {seed}.json"


def _sample_with_plan(case, plan, steps):
    with use_plan(case.pipe, plan) as pipe:
        return replace(case, pipe=pipe).sample(steps)


def _sample_original(case, steps):
    return load_or_compute(case.folder / f"own {steps}.pt", partial(case.sample, steps))


def _solve_reference(case):
    return load_or_compute(case.folder / "reference.pt", case.converge)


def _add_lora(case):
    """A random one of rank 4, on the attention weights."""
    from peft import LoraConfig

    case = replace(case, pipe=copy.deepcopy(case.pipe))
    torch.manual_seed(0)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    case.network.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=targets))
    for layer in (m for m in case.network.modules() if hasattr(m, "lora_B")):
        up = layer.lora_B["default"].weight.normal_()
        up *= LORA_SIZE * layer.weight.norm() / layer.get_delta_weight("default").norm()
    return case


@contextmanager
def _count_batches(network):
    batches = []
    with network.register_forward_hook(lambda _, __, out: batches.append(len(out[0]))):
        yield batches


def _time_call(call):
    started = time.perf_counter()
    return call(), round(time.perf_counter() - started, 5)


def _compute_distances(x, expected):
    return (x - expected).flatten(1).square().mean(1).sqrt()


def _round_figure(value):
    return float(f"{value:.4g}")


def _create_record(method, steps, x, expected, case=None):
    distances = _compute_distances(x, expected)
    figures = {"mean": distances.mean(), "median": distances.quantile(0.5)}
    figures["rms"] = distances.square().mean().sqrt()
    figures |= case.compare(x, expected) if case and case.compare else {}
    figures = {name: _round_figure(value) for name, value in figures.items()}
    return {"method": method, "calls": steps, **figures, "samples": len(x)}


def main():
    parts = {part.__name__: part for part in (runs, skips, caches, service, stock, plans)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, help="by default, all that can run")
    parser.add_argument("--part", nargs="+", choices=parts, default=list(parts))
    parser.add_argument(
        "--digits",
        type=Path,
        help="also measure the SD3Transformer2DModel in this folder, which holds prompts.pt",
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path.home() / ".cache" / "sdekern" / "pipelines",
        help="keeps the U-Net's weights, the references, stock's samples and the plans",
    )
    options = parser.parse_args()
    for name in options.case or [name for name in CASES if options.digits or name != "digits"]:
        case = replace(CASES[name](options), folder=options.cache / name)
        case.pipe.set_progress_bar_config(disable=True)
        case.folder.mkdir(parents=True, exist_ok=True)
        for part in options.part:
            records = []
            for record in parts[part](case):
                print(name, record, flush=True)
                records.append(record)
            if records:
                path = RESULTS / "calibration" / f"pipeline-{name}-{part}.json"
                write_results(path, "cpu", records)


if __name__ == "__main__":
    with torch.no_grad():
        main()
