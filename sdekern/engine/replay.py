"""Recomputes the log densities of a rollout's steps under the current weights."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util import flatten_samples, tree_map_only
from ..kernels import validate_integer
from ..model import Model, Outputs, unflatten_batch
from .loop import SamplingLoop
from .options import validate_options
from .prepared import PreparedPlan
from .rollouts import Rollout, disable_attention_fast_path
from .selection import as_sample_index
from .transitions import compute_log_probs, prepare_transitions, sum_residuals

Steps = Iterable[int] | np.ndarray | Tensor | None


class Replay:
    """Repeats single steps of a rollout."""

    def __init__(
        self,
        model: Model,
        prepared: PreparedPlan,
        rollout: Rollout[Any],
        backend: str | None,
        checkpoint: bool,
    ) -> None:
        plan = prepared.plan
        self._rollout = rollout
        self._stds = prepare_transitions(plan)[0]
        if not isinstance(rollout, Rollout):
            raise TypeError(
                f"rollout must be what rollout() returned, got {type(rollout).__name__}."
            )
        if (rollout.plan.levels, rollout.plan.steps) != (plan.levels, plan.steps):
            raise ValueError(
                f"rollout was made with another solver or grid ({rollout.plan.nfe} calls) than "
                f"this sampler's ({plan.nfe} calls). Use a sampler with the same settings."
            )
        cond, guidance = tree_map_only(Tensor, _make_savable, (rollout.cond, rollout.guidance))
        options = validate_options(
            model, False, backend, None, noise=rollout.states[0], cond=cond, checkpoint=checkpoint
        )
        options = options._replace(
            guidance=guidance, layout=rollout.layout, shared_leaves=rollout.shared_leaves
        )
        self._loop = SamplingLoop(model, prepared, options)

    def compute_log_probs(self, steps: Steps, predict: Callable[..., object] | None) -> Tensor:
        batch_size = len(self._rollout)
        dimensions = self._loop.unguided_network.dimensions(self._loop.stepper.state)
        columns = _validate_steps(steps, batch_size, len(self._stds))
        if self._rollout.source and predict is None and batch_size:
            x = self._loop.stepper.state
            network = self._loop.model.bind(*self._rollout.source)
            like = x[:1].expand(network.batch_size, *x.shape[1:])
            network.check_independence(like, "rollout[index]")
        log_probs = self._rollout.log_prob.new_zeros(batch_size, len(columns))
        for column_index, column in enumerate(columns):
            noisy_steps = sorted({step for step in column if self._stds[step] and batch_size})
            outputs = self._call_network(column, noisy_steps, predict) if noisy_steps else ()
            is_uniform = len(set(column)) == 1
            for step in noisy_steps:
                loop = self._loop
                index: slice | Tensor = slice(None)
                if not is_uniform:
                    index = as_sample_index(np.equal(column, step), batch_size, log_probs.device)
                    loop = copy.copy(loop)
                    loop.select_samples(index)
                selected = [None if output is None else output[index] for output in outputs]
                log_probs[index, column_index] = self._compute_log_prob(
                    loop, step, index, selected, dimensions[index]
                )
        return log_probs

    def _call_network(
        self, column: list[int], noisy_steps: list[int], predict: Callable[..., object] | None
    ) -> Outputs:
        """Makes one network call, with each sample at its step in `column`."""
        loop, rollout, stepper = self._loop, self._rollout, self._loop.stepper
        step: int | Tensor = column[0]
        x = rollout.states[step]
        if len(set(column)) > 1:
            step = torch.tensor(column, device="cpu").to(x.device, non_blocking=True)
            x = rollout.states[step, torch.arange(len(x), device=x.device)]
        # The call is guided if any of its steps is.
        position = max(noisy_steps, key=lambda index: stepper.launches[index].copies)
        stepper.restart(position, _make_savable(x))
        times = x.new_tensor([rollout.plan.levels[index].time for index in column], device="cpu")
        times = times.to(x.device, non_blocking=True).expand(len(x))
        with loop.model.enter_evaluation_mode():
            if predict is None:
                with disable_attention_fast_path(loop.model):
                    return loop.call_network(times.repeat(loop.network.branch_count))
            network_input = unflatten_batch(
                rollout.layout, x.to(loop.options.network_dtype, copy=True)
            )
            times = times.to(torch.int64 if loop.model.integer_time else x.dtype, copy=True)
            return loop.validate_output(predict(network_input, times, step))

    def _compute_log_prob(
        self,
        loop: SamplingLoop,
        step: int,
        index: slice | Tensor,
        outputs: list[Any],
        dimensions: Tensor,
    ) -> Tensor:
        state, next_state = self._rollout.states[step : step + 2, index]
        state = _make_savable(state)
        std = self._stds[step]

        def compute_mean(out: Tensor, uncond: Tensor | None, variance: Tensor | None) -> Tensor:
            loop.stepper.restart(step, state)
            loop.stepper.key = None  # without noise, the step leads to its mean
            loop.apply_step(out, uncond if loop.network.branch_count == 2 else None, variance)
            return loop.stepper.state

        # The value comes from the kernels, as the rollout's did, and only the gradient from torch.
        with torch.no_grad():
            detached = tree_map_only(Tensor, Tensor.detach, outputs)
            mean = compute_mean(*detached)
            sums = sum_residuals(next_state, mean, std, detached[2], loop.options.backend)
            value = compute_log_probs(sums[None], [std], dimensions)[:, 0]
        if not any(output is not None and output.requires_grad for output in outputs):
            return value
        residual = next_state - compute_mean(*outputs)
        if isinstance(std, float):
            surrogate = flatten_samples(residual).square().sum(1) * (-0.5 / std**2)
        else:
            stds = std(torch.ones_like(next_state), outputs[2])
            surrogate = -flatten_samples((residual / stds).square() / 2 + stds.log()).sum(1)
        return value + (surrogate - surrogate.detach()).double()


def _validate_steps(steps: Steps, batch_size: int, step_count: int) -> list[list[int]]:
    """Returns for each column of the result one step for all samples, or one per sample."""
    values = range(step_count) if steps is None else steps
    if isinstance(values, Tensor | np.ndarray):
        table = np.array(values.tolist(), dtype=object).reshape(values.shape)
    else:
        table = np.array([*values] if isinstance(values, Iterable) else values, dtype=object)
    if not (table.ndim == 1 or (table.ndim == 2 and len(table) == batch_size)):
        raise TypeError(
            f"steps must list step indices, as [3] or a ({batch_size}, k) tensor does; "
            f"got {steps!r}."
        )
    return [
        [validate_integer("Each entry of steps", step, step_count) for step in column]
        for column in np.atleast_2d(table).T
    ]


def _make_savable(tensor: Tensor) -> Tensor:
    """Autograd cannot save tensors that were made under inference_mode."""
    return tensor.clone() if tensor.is_inference() else tensor
