"""Distance to the converged ODE solution against network calls: stock, built-in and calibrated.

Each part replaces its own records in results/calibration/CASE-PART.json, so parts can run apart.
"""

import argparse
from pathlib import Path

import torch

from benchmarks.fewstep.cases import CASES
from benchmarks.fewstep.measure import Measurer
from benchmarks.records import RESULTS, write_results

PARTS = ("stock", "solvers", "grids", "plans", "half", "cost", "figures")
# Few CPUs could run the U-Net in 16 bits in reasonable time.
ONLY_FOR = {"half": "conditional", "cost": "cifar", "figures": "cifar"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path.home() / ".cache" / "sdekern" / "calibration",
        help="keeps references, weights and samples; empty it after changing a solver",
    )
    options = parser.parse_args()
    for name in options.case:
        case = CASES[name](options.cache)
        measurer = Measurer(case, options.cache / f"{name}-{case.samples}")
        for part in options.part:
            run_part(name, part, measurer)


def run_part(name, part, measurer):
    if ONLY_FOR.get(part, name) != name:
        return
    if part == "figures":
        from benchmarks.fewstep.figures import draw_figures

        draw_figures(measurer, RESULTS / "calibration", Path(__file__).parents[1] / "docs/images")
        return
    measurements = {
        "stock": measurer.measure_baselines(),
        "solvers": measurer.measure_solvers(),
        "grids": measurer.measure_grids(),
        "plans": measurer.measure_plans(),
        "half": measurer.measure_half_precision(),
        "cost": measurer.measure_step_cost(),
    }
    records = []
    for record in measurements[part]:
        print(name, record, flush=True)
        records.append(record)
    write_results(RESULTS / "calibration" / f"{name}-{part}.json", "cpu", records)


if __name__ == "__main__":
    with torch.no_grad():
        main()
