"""Plans in whole pipelines: results/calibration/pipeline-*."""

from operator import itemgetter
from statistics import mean

from benchmarks.records import RESULTS, read_results
from benchmarks.report.markdown import format_mean_and_range, format_number, format_table

RUNS = {"digits": ("transformer", 28), "unet": ("U-Net", 50), "cifar": ("CIFAR-10", 50)}
WITH_ODE = ("digits", "unet")
NOT_MEASURED = "Not measured for this release."


def render_blocks():
    return {
        "runs": _runs(),
        "run-pictures": _pictures(),
        "service": _service(),
        "ode-plans": _ode_plans(),
        "reports": _reports(),
    }


def _find(case, part, **expected):
    path = RESULTS / "calibration" / f"pipeline-{case}-{part}.json"
    records = read_results(path)["records"] if path.exists() else []
    return [record for record in records if expected.items() <= record.items()]


def _budgets(case, part):
    return dict.fromkeys(record["calls"] for record in _find(case, part))


def _over_seeds(case, part, calls):
    errors = [plan["mean"] for plan in _find(case, part, calls=calls)]
    return format_mean_and_range(errors)


def _best(records):
    return format_number(min(record["mean"] for record in records))


def _runs():
    rows = [
        [
            f"{title}, {steps} steps",
            calls,
            _over_seeds(case, "runs", calls),
            *(
                _best(_find(case, "skips", calls=calls, method=m))
                for m in ("forecast", "fewer steps")
            ),
        ]
        for case, (title, steps) in RUNS.items()
        for calls in _budgets(case, "runs")
    ]
    return format_table(["Run", "Calls", "plan", "forecast", "fewer steps"], rows)


def _pictures():
    if not _find("cifar", "runs"):
        return NOT_MEASURED
    sides = {
        "plan": _find("cifar", "runs"),
        **{record["method"]: [record] for record in _find("cifar", "skips")[::-1]},
    }
    rows = [
        [
            name,
            f"{mean(r['psnr'] for r in own):.1f} dB",
            format_number(mean(r["dino"] for r in own), 2),
        ]
        for name, own in sides.items()
    ]
    return format_table(["CIFAR-10, 10 calls", "PSNR", "DINOv2 distance"], rows)


def _service():
    if not all(_find(case, "service") for case in WITH_ODE):
        return NOT_MEASURED
    rows = []
    for case in WITH_ODE:
        for call in dict.fromkeys(record["call"] for record in _find(case, "service")):
            errors = [format_number(record["mean"]) for record in _find(case, "service", call=call)]
            rows.append([RUNS[case][0], call, *errors[:4]])
    header = ["Network", "Call", "the one plan", "a plan for that call", "10 steps", "20 steps"]
    moves = (_best(_find(case, "service", method="without it")) for case in WITH_ODE)
    return f"{format_table(header, rows)}\n\nThe LoRAs move the images by {' and '.join(moves)}."


def _ode_plans():
    rows = []
    for case in WITH_ODE:
        for calls in _budgets(case, "plans"):
            own = _find(case, "stock", calls=3 * calls, method="own")
            stock = [_find(case, "stock", calls=steps) for steps in (3 * calls // 2, 2 * calls)]
            plan = _over_seeds(case, "plans", calls)
            rows.append([RUNS[case][0], calls, plan, *map(_best, (own, *stock))])
    header = ["Network", "N", "plan", "own scheduler, 3N"]
    return format_table([*header, "stock, 1.5N", "stock, 2N"], rows) if rows else NOT_MEASURED


def _reports():
    rows = []
    for case, (title, _) in RUNS.items():
        for part, teacher in (("runs", "run"), ("plans", "ODE"))[: 1 + (case in WITH_ODE)]:
            if not (plans := _find(case, part)):
                continue
            ratios = sorted(plan["rms"] / plan["reported"] for plan in plans)
            too_high = sum(plan["own below worth"] < plan["mean"] for plan in plans)
            cells = [f"{ratios[0]:.2f} to {ratios[-1]:.2f}", f"{too_high} of {len(plans)}"]
            rows.append([title, teacher, f"{max(map(itemgetter('passes'), plans)):,}", *cells])
    return format_table(
        ["Network", "Teacher", "most passes", "error ÷ reported", "`worth` too high"], rows
    )
