"""Rollouts for policy gradients: a run's states, with the log density of each step."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._util import tree_map_only
from ..model import Condition, Layout, Model, Outputs, select_samples
from ..plan import Plan
from .guidance import Guidance
from .history import History
from .keywords import State
from .loop import SamplingLoop
from .options import Options
from .prepared import PreparedPlan
from .run import Run
from .selection import SampleIndex, as_sample_index
from .transitions import compute_log_probs, prepare_transitions, sum_residuals

_MAX_PENDING_ELEMENTS = 1 << 19  # small steps are summed together, which saves launches
_STEPS_PER_LATER_TABLE = 16


@dataclass(frozen=True, eq=False)
class Rollout(Generic[State]):
    """The result of `Sampler.rollout`. Indexing it selects samples, as for a minibatch.

    The fields that are not listed here are internal.

    Attributes:
        x: The samples.
        states: Of shape (nfe + 1, *shape), in float32 or float64. A dict state is flattened.
        log_prob: Float64 of shape (B, nfe), in nats. Column n is the log density of
            `states[n + 1]` given `states[n]`, or 0 for a step without noise.
    """

    x: State
    states: Tensor
    log_prob: Tensor
    plan: Plan
    cond: Condition
    guidance: Guidance | None
    layout: Layout | None = None
    shared_leaves: tuple[Condition, ...] = field(default=(), repr=False)
    # For a minibatch: the batch size and conditioning of the original rollout.
    source: tuple[int, Condition] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.log_prob)

    def __getitem__(self, index: SampleIndex) -> "Rollout[State]":
        positions = as_sample_index(index, len(self), self.states.device)
        shared = {id(leaf): leaf for leaf in self.shared_leaves}
        select = partial(select_samples, index=positions, batch=len(self), shared=shared)
        return replace(
            self,
            x=tree_map_only(Tensor, lambda x: x[positions], self.x),
            states=self.states[:, positions],
            log_prob=self.log_prob[positions],
            cond=select(self.cond),
            guidance=self.guidance and self.guidance.select_samples(select),
            shared_leaves=tuple(shared.values()),
            source=self.source or (len(self), self.cond),
        )


class RecordingLoop(SamplingLoop):
    """Its steps write their states directly into one table, and their means into another.

    The first table has room for the whole run. Selecting samples or copying the loop moves the
    recorded states to a history, and continues in a short table.
    """

    _state_buffer: Tensor | None  # the entry of the table that was given to the last step

    def __init__(self, model: Model, prepared: PreparedPlan, options: Options) -> None:
        self._plan = prepared.plan
        self._stds, recording_plan = prepare_transitions(prepared.plan)
        if options.mask is not None:
            raise ValueError(
                "mask fixes part of the last state, which then has no density. Omit mask."
            )
        super().__init__(model, recording_plan, options)
        self._attention_mode = disable_attention_fast_path(model)
        self._archived_states = History()
        self._sums = History()
        # The variance channels of the steps that have not been summed.
        self._pending: list[Tensor | None] = []
        self._allocate_tables(0, prepared.nfe)

    @property
    def has_sample_history(self) -> bool:
        return self.stepper.position > 0

    def call_network(self, time: Tensor | None = None) -> Outputs:
        with self._attention_mode:
            return super().call_network(time)

    def apply_step(self, out: Tensor, uncond: Tensor | None, extra: Tensor | None) -> None:
        stepper = self.stepper
        if stepper.position + 1 - self._table_start == len(self._table):
            self._archive_table()
            self._allocate_tables(stepper.position, _STEPS_PER_LATER_TABLE)
        self._store_state()
        if len(self._pending) == len(self._means):
            self._sum_pending_steps()
        mean_index = stepper.launches[stepper.position + 1].writes[-1]
        mean_buffer = self._means[len(self._pending)]
        self._state_buffer = self._table[stepper.position + 1 - self._table_start]
        stepper.set_output_buffers(self._state_buffer, {mean_index: mean_buffer})
        # The network may reuse the memory of its output.
        variance = None if extra is None else extra.clone()
        super().apply_step(out, uncond, extra)
        mean = self.unguided_network.project(stepper.buffers[mean_index])
        if mean is not mean_buffer:
            mean_buffer.copy_(mean.detach())
        self._pending.append(variance)

    def select_states(self, index: Tensor) -> None:
        self._archive_table()
        super().select_states(index)
        self._archived_states.select_samples(index)
        self._sums.select_samples(index)
        self._allocate_tables(self.stepper.position, _STEPS_PER_LATER_TABLE)

    def build_rollout(self, x: State) -> Rollout[State]:
        self._store_state()
        self._sum_pending_steps()
        dimensions = self.unguided_network.dimensions(self.stepper.state)
        options = self.options
        return Rollout(
            x,
            self._archived_states.gather(self._table),
            compute_log_probs(self._sums.gather(), self._stds, dimensions),
            self._plan,
            options.cond,
            options.guidance,
            options.layout,
            options.shared_leaves,
        )

    @torch.inference_mode(False)
    def __getstate__(self) -> dict[str, object]:
        self._archive_table()
        self._allocate_tables(self.stepper.position, _STEPS_PER_LATER_TABLE)
        return super().__getstate__() | {
            "_archived_states": copy.copy(self._archived_states),
            "_sums": copy.copy(self._sums),
            "_pending": [],
            "_table": torch.zeros_like(self._table),
            "_means": torch.zeros_like(self._means),
        }

    @torch.inference_mode(False)
    def _allocate_tables(self, position: int, max_step_count: int) -> None:
        x = self.stepper.state
        step_count = min(max_step_count, self._plan.nfe - position)
        pending_count = max(1, min(step_count, _MAX_PENDING_ELEMENTS // max(1, x.numel())))
        self._table_start = position
        self._table = x.new_empty((step_count + 1, *x.shape))
        self._means = x.new_empty((pending_count, *x.shape))
        self._state_buffer = None

    @torch.inference_mode(False)
    def _archive_table(self) -> None:
        """Moves the states before the current one to the history."""
        self._store_state()
        self._sum_pending_steps()
        if step_count := self.stepper.position - self._table_start:
            self._archived_states.append(self._table[:step_count].clone())

    def _store_state(self) -> None:
        """The state is already in the table, unless it was edited or autograd recorded the step."""
        if self.stepper.state is not self._state_buffer:
            self._table[self.stepper.position - self._table_start] = self.stepper.state.detach()

    @torch.no_grad()
    def _sum_pending_steps(self) -> None:
        count, end, backend = len(self._pending), self.stepper.position, self.options.backend
        if not count:
            return
        stds = self._stds[end - count : end]
        means = self._means[:count]
        first = end - count + 1 - self._table_start
        states = self._table[first : first + count]
        if all(type(std) is float for std in stds):
            sums = [sum_residuals(states.flatten(0, 1), means.flatten(0, 1), 1.0, None, backend)]
        else:
            steps = zip(states, means, stds, self._pending, strict=True)
            sums = [sum_residuals(*step, backend) for step in steps]
        self._sums.append(torch.cat(sums).view(count, means.shape[1]))
        self._pending = []


class RecordingRun(Run[State]):
    """A run that ends with a `rollout`. `Sampler.start(record=True)` returns it."""

    __slots__ = ()
    _loop: RecordingLoop

    @property
    def rollout(self) -> Rollout[State]:
        """The states of the finished run, with the log density of each step.

        Raises:
            ValueError: If the run is not done.
        """
        if not self.done:
            raise ValueError(
                f"run.rollout needs the whole run, but position is {self.position}. "
                "Call run.finish() first."
            )
        return self._loop.build_rollout(tree_map_only(Tensor, Tensor.detach, self.x))

    def rewind(self, position: int) -> None:
        """Raises ValueError, because a rewind is not a step of the solver and has no density."""
        raise ValueError(
            f"A recorded run cannot be rewound to position {position}, because a rewind is not a "
            "step of its solver. Start the run without record=True."
        )


class _PassThroughMode(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return func(*args, **(kwargs or {}))


def disable_attention_fast_path(model: Model) -> AbstractContextManager[object]:
    """Without gradients, attention takes a path that rounds differently, except under a mode."""
    has_attention = any(isinstance(module, nn.MultiheadAttention) for module in model.modules())
    return _PassThroughMode() if has_attention else nullcontext()
