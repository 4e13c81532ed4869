"""The liveness, the allocation and the contents of a plan's history buffers.

These are derived from the steps, so a plan from a file gets the same result as a compiled one.
"""

from collections.abc import Sequence
from itertools import count

from ..kernels.layout import CLAMPED, FIRST_HISTORY, OUT, X
from ..processes import get_sigma_weight
from .plan import Plan
from .step import Step

_ROUNDING = 1e-9


def find_live_buffers(steps: Sequence[Step]) -> list[frozenset[int]]:
    """Returns the buffers that are live before each step, followed by an empty set."""
    live_sets = [frozenset[int]()]
    for step in reversed(steps):
        live = live_sets[-1].difference(step.writes).union(step.reads)
        for stage in reversed(step.stages):
            live = live.difference([stage.write]).union(stage.reads, stage.stored)
        live_sets.append(live)
    return live_sets[::-1]


def allocate_buffers(steps: Sequence[Step]) -> list[Step]:
    """Renumbers buffers that are each written once, so that dead ones are reused."""
    indices: dict[int, int] = {}

    def allocate(value: int) -> int:
        in_use = set(indices.values())
        indices[value] = next(index for index in count() if index not in in_use)
        return indices[value]

    def look_up(values: Sequence[int]) -> tuple[int, ...]:
        return tuple(indices[value] for value in values)

    result = []
    for step, live in zip(steps, find_live_buffers(steps)[1:], strict=True):
        stages = tuple(
            stage._replace(
                reads=look_up(stage.reads),
                stored=look_up(stage.stored),
                write=allocate(stage.write),
            )
            for stage in step.stages
        )
        reads = look_up(step.reads)
        # A kernel reads before it writes, so a step may overwrite a buffer that it reads last.
        for value in indices.keys() - live:
            del indices[value]
        writes = tuple(map(allocate, step.writes))
        result.append(step._replace(reads=reads, writes=writes, stages=stages))
    return result


def compute_edit_factors(plan: Plan) -> list[dict[int, float]]:
    """Returns, for each position, the buffers that store a state, and their factor on an edit.

    UniPC, Heun and some plan files compute the next state from an earlier one, so an edit of the
    current state alone would be lost. Such a buffer gets the change that would have produced the
    edit, with x0 fixed if the solver stores x0, and otherwise with the slope fixed.
    """
    sigma_weight = get_sigma_weight(plan.levels)
    norms = [level.alpha + sigma_weight * level.sigma for level in plan.levels]
    live_sets = find_live_buffers(plan.steps)
    state_calls: dict[int, int] = {}  # the call that wrote each buffer that stores a state
    derivatives: dict[int, float] = {}  # of each buffer by the state, with x0 fixed
    stores_x0 = False
    factors = []
    for call, step in enumerate((plan.opening, *plan.steps[:-1]), -1):
        for stage in step.stages:
            state_calls.pop(stage.write, None)
            derivatives[stage.write] = 0.0
        gain, *written = (_differentiate(weights, step, derivatives) for weights in step.lines)
        are_states = [_is_state(weights, step, state_calls) for weights in step.lines[1:]]
        for index, derivative, is_state in zip(step.writes, written, are_states, strict=True):
            derivatives[index] = derivative
            state_calls.pop(index, None)
            if is_state:
                state_calls[index] = call
            stores_x0 |= abs(derivative) < _ROUNDING
        for index, derivative in derivatives.items():
            derivatives[index] = derivative / gain if abs(gain) > _ROUNDING else 0.0
        factors.append(
            {
                index: derivatives[index] if stores_x0 or n < 0 else norms[n] / norms[call + 1]
                for index, n in state_calls.items()
                if index in live_sets[call + 1]
            }
        )
    return [*factors, {}]


def _differentiate(weights: Sequence[float], step: Step, derivatives: dict[int, float]) -> float:
    on_x, on_output = step.x0
    direct = weights[X] - (weights[OUT] * on_x / on_output if on_output else 0.0)
    stored = zip(weights[FIRST_HISTORY:], step.reads, strict=True)
    return direct + sum(weight * derivatives[index] for weight, index in stored)


def _is_state(weights: Sequence[float], step: Step, state_calls: dict[int, int]) -> bool:
    stored = zip(weights[FIRST_HISTORY:], step.reads, strict=True)
    if sources := [index for weight, index in stored if weight]:
        return any(index in state_calls for index in sources)
    return bool(weights[X]) and not (weights[OUT] or weights[CLAMPED])
