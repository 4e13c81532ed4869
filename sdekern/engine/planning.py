"""Makes the plan for a model, a solver and a grid."""

from collections.abc import Callable
from functools import lru_cache, partial

from ..model import DynamicThreshold, Model
from ..plan import Plan
from ..processes import DiscreteVP, Grid, Process, grids
from ..solvers import Solver, resolve_solver
from .guidance import is_number


def make_plan(
    model: Model,
    solver: str | Solver | Plan | None,
    steps: int | None,
    grid: Grid | None,
    *,
    strength: float | None = None,
    inverse: bool = False,
    whole: bool = False,
) -> Plan:
    """With `strength`, the plan starts from a noised image and takes that fraction of the steps.

    With `whole`, a named grid is rounded to integer timesteps, as a default grid is.
    """
    if isinstance(solver, Plan):
        if steps not in (None, solver.nfe) or grid is not None or strength or inverse:
            raise ValueError(
                f"A plan fixes the whole run ({solver.nfe} calls, from noise to data), "
                "so it takes no steps, grid or strength, and cannot be inverted."
            )
        solver.check_model(model)
        return _validate_times(solver, model)
    solver = resolve_solver(solver, model.process)
    if not (grid is None or isinstance(grid, str)):
        grid = grids.convert_to_times(grid)
        if steps not in (None, len(grid)):
            raise ValueError(f"steps is {steps}, but the grid lists {len(grid)} times; omit steps.")
    if strength is not None and not (is_number(strength) and 0 < strength <= 1):
        raise ValueError(f"strength must be above 0 and at most 1, got {strength!r}.")
    steps = grids.check_steps(solver.default_steps if steps is None else steps)
    # Many networks truncate their time to an index, so default grids use only integer timesteps.
    whole = isinstance(model.process, DiscreteVP) and (whole or grid is None or model.integer_time)
    # A user's subclass may have mutable attributes, or ones that its equality ignores.
    is_cacheable = _is_built_in(solver) and _is_built_in(model.process)
    plan = (_build_cached_plan if is_cacheable else _build_plan)(
        model.process,
        model.prediction,
        model.clip,
        model.threshold,
        solver,
        steps,
        grid,
        None if strength is None else float(strength),
        inverse,
        whole,
    )
    return _validate_times(plan, model)


def _is_built_in(value: object) -> bool:
    return type(value).__module__.startswith("sdekern.")


def _validate_times(plan: Plan, model: Model) -> Plan:
    if model.integer_time and (fractional := [time for time in plan.times if time % 1]):
        raise ValueError(
            f"model has integer_time=True, but would be called at t = {fractional[0]:g}. "
            "Use a grid of integer times."
        )
    return plan


def _build_plan(
    process: Process,
    prediction: str,
    clip: float | None,
    threshold: DynamicThreshold | None,
    solver: Solver,
    steps: int,
    grid: Grid | None,
    strength: float | None,
    inverse: bool,
    integer_times: bool,
) -> Plan:
    grid = solver.default_grid(process, steps) if grid is None else grid
    levels = grids.levels_of(process, grid, steps, integer_times)
    solver.check_steps(len(levels) - 1)
    if strength is not None:
        step_count = max(1, int(strength * (len(levels) - 1) + 1e-9))
        levels = levels[-1 - step_count :]
    build: Callable[..., Plan] = partial(solver.plan, from_image=strength is not None)
    if inverse:
        build = solver.inverse_plan
    return build(
        process, prediction, levels, clip=clip, threshold=threshold, integer_times=integer_times
    )


_build_cached_plan = lru_cache(maxsize=32)(_build_plan)
