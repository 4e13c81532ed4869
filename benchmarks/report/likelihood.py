"""The likelihood of CIFAR-10 images: results/likelihood_*.json."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.records import RESULTS, read_results
from benchmarks.report.markdown import format_machine, format_number, format_quantity, format_table

GOAL = 0.01  # bits/dim
STARTS = {"mean": "index 0, σ = 0.01 (`from_pretrained`)", "paper": "t = 1e-5, σ = 0.001 (papers)"}


class Method(NamedTuple):
    name: str
    image_count: int
    calls: float
    seconds: float
    error: float

    @property
    def seconds_to_goal(self):
        return self.seconds * max(1, (self.error / GOAL) ** 2)


def render_blocks(images):
    results = read_results(RESULTS / "likelihood_rivals.json")
    methods = list(_methods(results["records"]))
    _plot(methods).savefig(images / "likelihood-error.png", dpi=90)
    header = ["Method", "images", "calls", "time per image", "RMS error, bits/dim", "time to 0.01"]
    rows = [
        [
            *(m.name, m.image_count, round(m.calls), format_quantity(m.seconds, "s")),
            *(format_number(m.error, 2), format_quantity(m.seconds_to_goal, "s")),
        ]
        for m in methods
    ]
    floor = format_number(results["records"][0]["reference_stderr"], 2)
    return {
        "likelihood-rivals": f"{format_table(header, rows)}\n\n"
        f"The reference's standard error is {floor} bits/dim. {format_machine(results)}",
        "likelihood-mean": format_table(
            ["Start", "images", "calls, at most", "bits/dim"],
            list(_mean_rows()),
        ),
    }


def _mean_rows():
    for part, start in STARTS.items():
        (mean,) = read_results(RESULTS / f"likelihood_{part}.json")["records"]
        bits = f"{mean['bits_per_dim']:.2f} ± {mean['stderr']:.2f}"
        yield [start, mean["images"], mean["most_calls"], bits]


def _methods(records):
    runs = defaultdict(list)
    for record in records:
        runs[record["method"]].append(record)
    for name, group in runs.items():
        calls, seconds = (
            np.mean([r[key] for r in group]) for key in ("calls", "seconds_per_image")
        )
        error = np.sqrt(np.mean(np.square([r["errors"] for r in group])))
        yield Method(name, len(group[0]["errors"]), calls, seconds, error)


def _plot(methods):
    drawing = Figure((7.5, 4), layout="constrained")
    axes = drawing.subplots()
    for method in methods:
        (dot,) = axes.loglog(method.seconds, method.error, "o", label=method.name)
        if method.error > GOAL:
            line = ([method.seconds, method.seconds_to_goal], [method.error, GOAL])
            axes.loglog(*line, ":", color=dot.get_color())
    axes.axhline(GOAL, color="0.6", linewidth=0.8)
    axes.set(xlabel="seconds per image", ylabel="RMS error, bits/dim")
    axes.set_title("google/ddpm-cifar10-32; dotted: computed for the mean of several runs")
    drawing.legend(loc="outside right center", frameon=False)
    return drawing
