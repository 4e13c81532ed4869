"""Distances to the converged solution, for diffusers schedulers, built-in solvers and plans."""

import copy
import statistics
import timeit
from dataclasses import replace
from functools import partial

import torch

import sdekern as sk
from benchmarks.fewstep.baselines import FLOW_BASELINES, VP_BASELINES, run_scheduler
from benchmarks.fewstep.cache import load_or_compute
from benchmarks.fewstep.reference import solve_discrete_vp, solve_flow

CALLS = (5, 10, 20)
PEAK_TO_PEAK = 2.0
# The solvers that could be the library's default are also run on other grids.
DEFAULT_CANDIDATES = ("ipndm", "unipc", "dpmpp_2m")
GRIDS = ("karras", "log_snr", "quadratic", "uniform")


class Measurer:
    """Yields the records of one case. Samples are cached on disk, except those of plans."""

    def __init__(self, case, cache_directory):
        self.case = case
        self.cache_directory = cache_directory
        self.reference = load_or_compute(cache_directory / "reference.pt", self._solve_reference)

    def sample_baseline(self, name, calls):
        case = self.case
        scheduler = (FLOW_BASELINES if case.is_flow else VP_BASELINES)[name]()
        run = partial(run_scheduler, scheduler, case.call_network, case.noise, calls, case.is_flow)
        return load_or_compute(self.cache_directory / f"stock {name} {calls}.pt", run)

    def sample(self, model=None, **options):
        case = self.case
        conditioning = case.get_conditioning(case.samples)
        return sk.sample(model or case.model, noise=case.noise, **conditioning, **options)

    def measure_baselines(self):
        case = self.case
        for name in case.baselines or (FLOW_BASELINES if case.is_flow else VP_BASELINES):
            for calls in sorted({n * times for n in case.nfe_values for times in (1, 2, 3)}):
                yield self._make_record(name, calls, self.sample_baseline(name, calls))

    def measure_solvers(self):
        """Stochastic solvers are omitted, since they do not follow the ODE."""
        for name, solver in sk.solvers.NAMED.items():
            if not solver.stochastic:
                grid = solver.default_grid(self.case.model.process, 20)
                yield from self._measure_solver(
                    name, grid if isinstance(grid, str) else None, CALLS
                )

    def measure_grids(self):
        for name in DEFAULT_CANDIDATES:
            for grid in GRIDS:
                yield from self._measure_solver(name, grid, CALLS[1:])

    def measure_plans(self):
        """Calibrate the plans of all call counts together, with the default options."""
        case = self.case
        batch_sizes = []

        def net(x, *arguments):
            batch_sizes.append(len(x) // (1 + case.guided))
            return case.model.net(x, *arguments)

        model = replace(case.model, net=net)
        conditioning = case.get_conditioning(4)
        for plan in sk.calibrate(model, nfe=case.nfe_values, seed=0, **conditioning):
            plan.save(self.get_plan_path(plan.nfe))
            details = {"passes": sum(batch_sizes), "self_check": str(plan.calibration)}
            yield self._make_record("calibrated plan", plan.nfe, self.sample(solver=plan)) | details
            if plan.scalars:
                yield self._make_record("its scalars", plan.nfe, self.sample(solver=plan.scalars))

    def measure_step_cost(self):
        """Time one step of the longest saved plan, with an identity network."""
        case = self.case
        plan = sk.load_plan(self.get_plan_path(max(case.nfe_values)))
        identity_model = replace(case.model, net=lambda x, t: x)
        for batch in (1, 16):
            noise = case.noise[:batch]
            t = torch.full((batch,), plan.times[-1])
            calls = {"network": (partial(case.model.net, noise, t), 1)}
            for name, variant in {"tensors": plan, "scalars": plan.scalars}.items():
                sampler = sk.Sampler(identity_model, solver=replace(variant, calibration=None))
                calls[name] = partial(sampler, noise=noise), plan.nfe
            yield {"batch": batch} | {
                name: float(f"{statistics.median(timeit.repeat(call, number=1, repeat=7)) / n:.3g}")
                for name, (call, n) in calls.items()
            }

    def measure_half_precision(self):
        """Run the saved float32 plans on the same network rounded to 16 bits."""
        for dtype in (torch.float16, torch.bfloat16):
            model = replace(self.case.model, net=copy.deepcopy(self.case.model.net).to(dtype))
            for calls in self.case.nfe_values:
                x = self.sample(model, solver=sk.load_plan(self.get_plan_path(calls)))
                name = str(dtype).removeprefix("torch.")
                yield self._make_record("calibrated plan", calls, x) | {"dtype": name}

    def get_plan_path(self, calls):
        return self.cache_directory / f"plan {calls}.json"

    def _measure_solver(self, name, grid, nfe_values):
        """Measure a built-in solver. `grid=None` selects its default grid for each step count."""
        for calls in nfe_values:
            steps = (calls + 1) // 2 if name == "heun" else calls
            try:
                plan = sk.Sampler(self.case.model, steps, name, grid).plan
            except ValueError:  # not defined at a flow's first level
                continue
            path = self.cache_directory / f"solver {name} {grid} {calls}.pt"
            x = load_or_compute(path, partial(self.sample, solver=plan))
            yield self._make_record(name, plan.nfe, x) | {"grid": grid or "default"}

    def _solve_reference(self):
        case = self.case
        if case.is_flow:
            return solve_flow(case.call_network, case.noise, case.reference_calls)
        betas = case.model.process.betas
        return solve_discrete_vp(case.call_network, betas, case.noise, case.reference_calls)

    def _make_record(self, method, calls, x):
        squares = (x - self.reference).flatten(1).square().mean(1)
        return {
            "method": method,
            "calls": calls,
            "mean": float(f"{squares.sqrt().mean():.4g}"),
            "psnr": round(float(10 * (PEAK_TO_PEAK**2 / squares).log10().mean()), 2),
            "rms": float(f"{squares.mean().sqrt():.4g}"),
            "median": float(f"{squares.sqrt().quantile(0.5):.4g}"),
            "samples": len(x),
        }
