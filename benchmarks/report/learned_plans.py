"""Plans that `accelerate` learns: results/learned, and the baselines in results/calibration."""

from statistics import mean

from benchmarks.records import RESULTS, read_results
from benchmarks.report.markdown import (
    format_machine,
    format_mean_and_range,
    format_number,
    format_quantity,
    format_table,
)

DETERMINISTIC_RUNS = {
    "digits-28": "transformer, 28 Euler steps",
    "digits-50": "transformer, 50 Euler steps",
    "cifar-clipped": "CIFAR-10, 50 DDIM steps",
    "cifar-unclipped": "CIFAR-10, 50 DDIM steps, no clipping",
    "unet-pndm": "U-Net, 50 PNDM steps",
    "unet-euler": "U-Net, 30 Euler steps",
    "unet-dpm": "U-Net, 25 DPM-Solver++ steps",
    "unet-unipc": "U-Net, 25 UniPC steps",
}
STOCHASTIC_RUNS = {
    "unet-ancestral": "U-Net, 30 Euler ancestral steps",
    "unet-sde": "U-Net, 25 SDE-DPM-Solver++ steps",
}
# The runs whose forecast `benchmarks.pipelines` has tuned, and their names there.
PIPELINE_CASES = {"digits-28": "digits", "cifar-clipped": "cifar", "unet-pndm": "unet"}
TIME_MARGIN = 1.1  # a cache may take this much longer than a plan


def render_blocks():
    return {
        "learned-errors": format_errors(),
        "learned-images": format_images(),
        "learned-stochastic": format_stochastic(),
        "learned-times": format_times(),
        "learned-caches": format_caches(),
    }


def read_baselines(case, part):
    return read_results(RESULTS / "calibration" / f"pipeline-{case}-{part}.json")["records"]


def read_errors(run):
    records = read_results(RESULTS / "learned" / f"{run}-errors.json")["records"]
    baselines = read_baselines(PIPELINE_CASES[run], "skips") if run in PIPELINE_CASES else []
    return records + select(baselines, method="forecast")


def select(records, **fields):
    return [record for record in records if fields.items() <= record.items()]


def format_mean(records):
    values = [record["mean"] for record in records]
    if len(values) < 2:
        return format_number(values[0]) if values else "not measured"
    return format_mean_and_range(values)


def format_errors():
    methods = ("learned", "forecast", "fewer steps")
    rows = [
        [title, nfe, *(format_mean(select(records, calls=nfe, method=name)) for name in methods)]
        for run, title in DETERMINISTIC_RUNS.items()
        for records in [read_errors(run)]
        for nfe in dict.fromkeys(record["calls"] for record in records)
    ]
    return format_table(["Run", "Calls", "learned plan", "tuned forecast", "fewer steps"], rows)


def format_images():
    rows = []
    for method in ("learned", "forecast", "fewer steps"):
        records = select(read_errors("cifar-clipped"), method=method)
        psnr, distance = (mean(record[key] for record in records) for key in ("psnr", "dino"))
        rows.append([method, f"{psnr:.1f} dB", format_number(distance, 2)])
    return format_table(["CIFAR-10, 10 calls", "PSNR", "DINOv2 distance"], rows)


def format_stochastic():
    rows = []
    for run, title in STOCHASTIC_RUNS.items():
        sides = [select(read_errors(run), method=name) for name in ("learned", "fewer steps")]
        details = (format_number(mean(record["detail"] for record in side)) for side in sides)
        rows.append([title, *map(format_mean, sides), *details])
    return format_table(
        ["Run", "error, plan", "error, 10 steps", "detail, plan", "detail, 10 steps"], rows
    )


def format_times():
    rows = []
    for run in PIPELINE_CASES:
        results = read_results(RESULTS / "learned" / f"{run}-times.json")
        for record in results["records"]:
            sides = ("original", "recorded and fitted", "plan")
            times = (format_quantity(record[side], "s") for side in sides)
            gain = format_number(record["original"] / record["plan"], 2)
            rows.append([DETERMINISTIC_RUNS[run], record["calls"], *times, f"{gain}×"])
    header = ["Run", "Calls", "unmodified", "recording and fitting", "with the plan", "gain"]
    return f"{format_table(header, rows)}\n\n{format_machine(results)}"


def format_caches():
    records = read_baselines("digits", "caches")
    plans = select(records, method="plan")
    rows = []
    for name in dict.fromkeys(record["method"] for record in records if record not in plans):
        cells = []
        for plan in plans:
            for key, limit in (
                ("seconds", TIME_MARGIN * plan["seconds"]),
                ("calls", plan["calls"]),
            ):
                errors = [one["mean"] for one in select(records, method=name) if one[key] <= limit]
                cells.append(format_number(min(errors)) if errors else "too slow")
        rows.append([name, *cells])
    columns = ("in the time of {} calls", "with {} full calls")
    header = [column.format(plan["calls"]) for plan in plans for column in columns]
    return format_table(["Cache", *header], rows)
