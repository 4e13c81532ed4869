"""Distances to the ODE solution: results/calibration/."""

from operator import itemgetter
from statistics import geometric_mean

from benchmarks.records import RESULTS, read_results
from benchmarks.report.markdown import format_machine, format_number, format_quantity, format_table

CASES = {
    "cifar": "CIFAR-10 U-Net",
    "mixture": "64-D mixture",
    "mixture_2d": "2-D mixture",
    "conditional": "conditional MLP",
    "flow": "flow MLP",
}


def render_blocks():
    return {
        "calibration": _plans(),
        "plan-step-cost": _step_cost(),
        "solver-errors": _solvers(),
    }


def _results(case, part):
    return read_results(RESULTS / "calibration" / f"{case}-{part}.json")


def _plans():
    rows = []
    for case, title in CASES.items():
        stock, plans = (_results(case, part)["records"] for part in ("stock", "plans"))
        scalars = {r["calls"]: r for r in plans if r["method"] == "its scalars"}
        for plan in (r for r in plans if r["method"] == "calibrated plan"):
            calls = plan["calls"]
            rivals = [
                min((r for r in stock if r["calls"] == times * calls), key=itemgetter("mean"))
                for times in (1, 2, 3)
            ]
            cells = [_cell(r, case == "cifar") for r in (plan, scalars.get(calls, plan), *rivals)]
            rows.append([title, calls, *cells, f"{plan['passes']:,}"])
    header = ["Model", "N", "plan", "its scalars", "stock, N", "stock, 2N", "stock, 3N", "passes"]
    half = ", ".join(
        f"{_cell(record)} at {record['calls']} calls in {record['dtype']}"
        for record in _results("conditional", "half")["records"]
    )
    return (
        f"{format_table(header, rows)}\n\n"
        f"With the conditional network rounded to 16 bits, its plans give {half}."
    )


def _cell(record, psnr=False):
    second = f"{record['psnr']:.1f} dB" if psnr else format_number(record["median"], 2)
    return f"{format_number(record['mean'], 2)} ({second})"


def _step_cost():
    results = _results("cifar", "cost")
    rows = [
        [
            record["batch"],
            *(format_quantity(record[name], "s") for name in ("network", "scalars", "tensors")),
            f"{100 * record['tensors'] / record['network']:.2f}%",
        ]
        for record in results["records"]
    ]
    header = ["Batch", "U-Net call", "step of scalars", "step with tensors", "its share of a call"]
    return f"{format_table(header, rows)}\n\n{format_machine(results)}"


def _solvers():
    """Medians, since on mixtures the few paths that change mode would decide the mean square."""
    errors = {}
    for case in CASES:
        for part in ("solvers", "grids"):
            for record in _results(case, part)["records"]:
                row = errors.setdefault((record["method"], record["grid"]), {})
                row[case, record["calls"]] = record["median"]
    diffusions = [case for case in CASES if case != "flow"]
    complete = {key: row for key, row in errors.items() if all((c, 20) in row for c in diffusions)}
    ranked = sorted(
        complete, key=lambda key: geometric_mean(errors[key][c, 20] for c in diffusions)
    )
    rows = [
        [f"`{solver}`", f"`{grid}`", *(_pair(errors[solver, grid], case) for case in CASES)]
        for solver, grid in ranked
    ]
    return format_table(["Solver", "Grid", *CASES.values()], rows)


def _pair(row, case):
    return " / ".join(
        format_number(row[case, calls], 2) for calls in (10, 20) if (case, calls) in row
    )
