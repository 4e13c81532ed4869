"""The timed suite: results/cpu.json, and results/gpu.json if there is one."""

from collections import defaultdict
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks.records import RESULTS, read_results
from benchmarks.report.markdown import format_machine, format_number, format_quantity, format_table

KERNELS = [
    "Plain step",
    "Noisy step",
    "Guidance with two history terms",
    "Four probes with accumulation",
]
DROP_NOISE = ("sample_euler", "sample_heun", "sample_dpm_2")
SECTIONS = {
    "kernels": [*KERNELS, "A small call"],
    "drop-ins": ["Scheduler step", "k-diffusion step"],
    "loops": ["Whole runs", "Time added to each call", "Engine time per step"],
    "warm-starts": ["Warm start with a mask"],
    "deployed": ["Compiled ahead of time"],
    "stepping": ["`sk.advance`, for each call", "Rollout of 10 steps"],
    "steering": ["Steered step"],
    "training": ["`model.loss`", "`add_noise`", "`LinearSDE`"],
    "mixtures": ["Likelihood of 256 mixture samples", "Error of those likelihoods"],
    "densities": ["Samples with their density", "Error of those densities"],
    "likelihood-engine": ["Likelihood with a small MLP", "Likelihood in batches"],
    "resources": ["Peak memory for a state of 4 MiB", "Start-up"],
    "many-points": ["`log_likelihood` of 2-D points, by default"],
}


def render_blocks(images):
    results = read_results(RESULTS / "cpu.json")
    tables = _group_records(results)
    _plot(tables).savefig(images / "speed.png", dpi=90)
    text = {name: _render(tables, titles) for name, titles in SECTIONS.items()}
    return text | {
        "small-runs": _render_small_runs(tables["Small runs"]),
        "cpu": format_machine(results),
        "gpu": _render_gpu(),
        "host-cost": _render(
            host := _group_records(read_results(RESULTS / "host_cost.json")), list(host)
        ),
    }


def _render_gpu():
    if not (RESULTS / "gpu.json").exists():
        return "**Not measured.** No path of this library has run on a real GPU."
    results = read_results(RESULTS / "gpu.json")
    tables = _group_records(results)
    return f"{format_machine(results)}\n\n{_render(tables, list(tables))}"


def _group_records(results):
    """Records by table, case and contender."""
    tables = defaultdict(lambda: defaultdict(dict))
    for record in results["records"]:
        tables[record["table"]][record["case"]][record["contender"]] = record
    return tables


def _compute_speedup(cells):
    """The fastest baseline's time divided by sdekern's, if the row has both."""
    baselines = [cell for name, cell in cells.items() if not name.startswith(("sdekern", "floor"))]
    if baselines and "sdekern" in cells and baselines[0]["unit"] == "s":
        return min(cell["value"] for cell in baselines) / cells["sdekern"]["value"]
    return None


def _format_bandwidth_ratio(cell, copy):
    return f"{cell['bytes'] / cell['value'] / (copy['bytes'] / copy['value']):.0%}"


def _render(tables, titles):
    blocks = []
    for title in titles:
        if not (rows := tables[title]):
            blocks.append("Not measured.")
            continue
        names = list(dict.fromkeys(name for cells in rows.values() for name in cells))
        names.sort(key=lambda name: (not name.startswith("sdekern"), name.startswith("floor")))
        columns = {
            name: [
                format_quantity(cells[name]["value"], cells[name]["unit"]) if name in cells else ""
                for cells in rows.values()
            ]
            for name in names
        }
        gains = [_compute_speedup(cells) for cells in rows.values()]
        if all(gains):
            columns["gain"] = [f"{format_number(gain)}×" for gain in gains]
        if title in KERNELS:
            copies = tables["Plain step"]
            columns["of copy bandwidth"] = [
                _format_bandwidth_ratio(cells["sdekern"], copies[case]["floor (copy)"])
                for case, cells in rows.items()
            ]
        if title.startswith("Device time") and "copy" in rows:
            copy = rows["copy"]["floor (copy)"]
            for name in (name for name in names if name.startswith("sdekern")):
                columns[f"{name}, of copy bandwidth"] = [
                    _format_bandwidth_ratio(cells[name], copy) if name in cells else ""
                    for cells in rows.values()
                ]
        blocks.append(format_table([title, *columns], zip(rows, *columns.values(), strict=True)))
        if title in SECTIONS["drop-ins"] and all(gains):
            comparable = [
                g
                for case, g in zip(rows, gains, strict=True)
                if case.split(",")[0] not in DROP_NOISE
            ]
            blocks.append(
                f"The geometric mean is {format_number(geometric_mean(comparable))}×, "
                f"from {format_number(min(comparable))}× to {format_number(max(comparable))}×."
            )
    return "\n\n".join(blocks)


def _render_small_runs(cases):
    """One row for each network, method and batch; the columns are threads and steps."""
    rows = defaultdict(dict)
    for case, cells in cases.items():
        *row, threads, steps = case.split(", ")
        time_text = format_quantity(cells["sdekern"]["value"], "s")
        cell_text = f"{_compute_speedup(cells):.2f}×" + (
            f" ({time_text})" if threads == "1" else ""
        )
        rows[tuple(row)][f"{steps} steps" + ("" if threads == "1" else f", {threads} threads")] = (
            cell_text
        )
    columns = sorted(next(iter(rows.values())), key=lambda name: "threads" in name)
    lines = sorted([*row, *map(cells.get, columns)] for row, cells in rows.items())
    return format_table(["Network", "Method", "Batch", *columns], lines)


def _plot(tables):
    by_shape = defaultdict(dict)
    for case, cells in tables["Scheduler step"].items():
        scheduler, shape = case.split(", ")
        by_shape[shape][scheduler] = _compute_speedup(cells)
    plot = Figure((7.5, 7), layout="constrained")
    axes = plot.subplots()
    for n, (shape, gains) in enumerate(by_shape.items()):
        positions = [row + (n - 1) / 4 for row in range(len(gains))]
        axes.bar_label(
            axes.barh(positions, list(gains.values()), 0.23, label=shape), fmt=" %.1f×", size=8
        )
    axes.set_yticks(range(len(gains)), gains)
    axes.invert_yaxis()
    axes.set(xlabel="diffusers' time for scheduler.step over sdekern's, on a CPU")
    axes.margins(x=0.1)
    axes.legend(title="sample shape", frameon=False)
    return plot
