"""The error plot and the sample grid of the calibration benchmark."""

from collections import defaultdict

import torch
from matplotlib.figure import Figure

import sdekern as sk
from benchmarks.records import read_results

IMAGE_COUNT = 12


def draw_figures(measurer, results, output_directory):
    baselines, solvers, plans = (
        read_results(results / f"cifar-{part}.json")["records"]
        for part in ("stock", "solvers", "plans")
    )
    plans = [record for record in plans if record["method"] == "calibrated plan"]
    output_directory.mkdir(parents=True, exist_ok=True)
    _plot_errors(baselines, solvers, plans).savefig(
        output_directory / "calibration-error.png", dpi=90
    )
    _plot_samples(measurer, baselines, plans).savefig(
        output_directory / "calibration-samples.png", dpi=80
    )


def _find_best_baseline(baselines, calls, metric="rms"):
    return min((r for r in baselines if r["calls"] == calls), key=lambda record: record[metric])


def _plot_errors(baselines, solvers, plans):
    figure = Figure((7.5, 4.4), layout="constrained")
    axes = figure.subplots()

    def draw(label, records, **style):
        axes.loglog(
            *zip(*((r["calls"], r["rms"]) for r in records), strict=True), label=label, **style
        )

    by_solver = defaultdict(list)
    for record in solvers:
        by_solver[f"{record['method']}, {record['grid']}"].append(record)
    for label, records in by_solver.items():
        draw(label, records, marker=".", linewidth=1)
    nfe_values = sorted({record["calls"] for record in baselines})
    best = [_find_best_baseline(baselines, calls) for calls in nfe_values]
    draw("best stock diffusers", best, color="0.45", marker="s", linestyle="--")
    draw("calibrated plan", plans, color="black", marker="o", linewidth=2.5)
    axes.set_xticks(nfe_values, map(str, nfe_values))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="network calls", ylabel="RMS distance to the ODE solution")
    axes.set_title("google/ddpm-cifar10-32")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _plot_samples(measurer, baselines, plans):
    rows = {"teacher": measurer.reference}
    for record in plans[:2]:
        calls = record["calls"]
        baseline = _find_best_baseline(baselines, calls, "mean")
        plan = sk.load_plan(measurer.get_plan_path(calls))
        rows[f"plan, {calls} calls\n{record['psnr']:.1f} dB"] = measurer.sample(solver=plan)
        images = measurer.sample_baseline(baseline["method"], calls)
        rows[f"stock, {calls} calls\n{baseline['psnr']:.1f} dB"] = images
    figure = Figure((0.75 * IMAGE_COUNT + 1.6, 0.8 * len(rows)), layout="constrained")
    for axes, (label, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        strip = torch.cat(list(images[:IMAGE_COUNT]), dim=2).permute(1, 2, 0)
        axes.set_anchor("E")
        axes.imshow((strip / 2 + 0.5).clamp(0, 1), interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
    return figure
