"""Integrates the state and the Jacobian's trace from one end of the process to the other."""

import math
from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from .._util import broadcast_per_sample, flatten_samples
from ..kernels import NoiseKey, convert_key_to_tensors
from ..kernels.backends import NATIVE
from ..kernels.layout import Moments
from .autodiff import Differentiator
from .checkpointing import Checkpointer
from .control import Adaptive, Controller, FixedGrid, NextCall, StepLimits, Update
from .coordinates import Coordinates
from .deflation import StiffDeflation, SubspaceDeflation, make_initial_basis
from .probes import ExactTrace, ProductConsumer, RandomTrace, TraceEstimator
from .stderr import ProbeError, StepError
from .vector_field import VectorField

# A sample is restarted above this standard error of the probes, over √D. Images give about 1/3.
MAX_RELATIVE_PROBE_ERROR = 1.0


class Method(NamedTuple):
    """The settings with which a batch is integrated."""

    coordinates: Coordinates
    grid: FixedGrid | None  # None for adaptive steps
    limits: StepLimits
    probe_count: int  # for each call
    period: float | None  # of the probes; None for an exact trace
    differentiator: Differentiator
    backend: str | None
    checkpoint: bool


class InitialValues(NamedTuple):
    """The tensors from which a batch is integrated."""

    y: Tensor
    key: NoiseKey
    dimensions: Tensor
    subspace_direction: Tensor | None  # for SubspaceDeflation


class Integral(NamedTuple):
    """One entry for each sample."""

    x: Tensor  # the final state
    probe_error: Tensor
    step_error: Tensor
    trace: Tensor  # NaN if the sample failed
    call_count: Tensor
    stiff_call_count: Tensor
    stalled: Tensor


def integrate_batch(
    field: VectorField, method: Method, initial: InitialValues
) -> tuple[Integral, int]:
    """Return the integral and the number of evaluations of `field`.

    Samples that are too stiff for random probes are stopped, and restarted with deflation.
    """
    y = initial.y
    if not len(y):
        empty = initial.dimensions
        return Integral(y, empty, empty, empty, empty.long(), empty.long(), empty > 0), 0
    first, call_count = _Integrator(field, method, initial).run_steps()
    max_stiff_calls = method.limits.max_stiff_calls
    if max_stiff_calls == math.inf:
        return first, call_count
    is_noisy = first.probe_error > MAX_RELATIVE_PROBE_ERROR * y[0].numel() ** 0.5
    restarted = (first.stiff_call_count >= max_stiff_calls) | (is_noisy & first.trace.isfinite())
    if not restarted.any():
        return first, call_count
    method = method._replace(limits=method.limits._replace(max_stiff_calls=math.inf))
    second, second_call_count = _Integrator(field, method, initial, restarted).run_steps()
    second = second._replace(call_count=first.call_count + second.call_count)
    pairs = zip(first, second, strict=True)
    merged = Integral(*(new.where(broadcast_per_sample(restarted, new), old) for old, new in pairs))
    return merged, call_count + second_call_count


class _Integrator:
    """The samples that the network still receives.

    The state and the trace's integral are each a predicted value and its history buffers. With
    `restarted`, only the marked samples are integrated, and their stiff directions are deflated.
    """

    def __init__(
        self,
        field: VectorField,
        method: Method,
        initial: InitialValues,
        restarted: Tensor | None = None,
    ) -> None:
        self._field = field
        self._method = method
        y, self._key, self._dimensions, self._subspace_direction = initial
        state_norms = flatten_samples(y.detach()).norm(dim=1).double()
        self._controller: Controller = method.grid or Adaptive(
            method.coordinates,
            method.limits,
            method.period,
            state_norms,
            self._dimensions,
            restarted,
        )
        self._step_error = StepError(
            state_norms.to(self._controller.moments_device), y[0].numel(), method.limits.rounding
        )
        self._probe_error = None
        if method.period:
            self._probe_error = ProbeError(
                y.detach(), method.period, method.probe_count, method.backend
            )
        history = [torch.zeros_like(y) for _ in range(NATIVE.HISTORY)]
        self._state: Sequence[Tensor] = [y * method.coordinates.initial_norm, *history]
        buffer_count = len(self._state) if self._controller.integrates_on_device else 1
        self._trace: Sequence[Tensor] = [
            torch.zeros_like(self._dimensions) for _ in range(buffer_count)
        ]
        self._estimator = self._make_estimator()
        self._stiff_basis = None if restarted is None else make_initial_basis(y)
        is_checkpointed = method.checkpoint and torch.is_grad_enabled()
        self._checkpointer = Checkpointer() if is_checkpointed else None
        # After the batch has shrunk: the full batch's results, and the current samples' indices.
        self._removed: tuple[Integral, Tensor] | None = None

    def run_steps(self) -> tuple[Integral, int]:
        controller = self._controller
        can_shrink = True
        call_count = 0
        while (call := controller.get_call(call_count)) is not None:
            out, trace, estimator = self._evaluate_call(call_count, call)
            compute_residuals = partial(self._compute_residuals, out, trace)
            update = controller.complete_step(call_count, compute_residuals)
            remaining = controller.find_remaining_samples() if can_shrink else None
            smaller_field = None
            if remaining is not None:
                # The network may overwrite its last output in the next call.
                out = out.clone()
                smaller_field = self._field.select_if_equal(
                    remaining, call.time, self._state[0], out
                )
                can_shrink = smaller_field is not None
            moments = self._apply_update(update, out, trace, estimator)
            del update  # its coefficients are most of a large batch's memory
            self._step_error.add_call(*moments)
            del moments
            call_count += 1
            if remaining is not None and smaller_field is not None:
                self._select_samples(remaining, smaller_field, call_count)
        return self._collect_integral(call_count), call_count

    def _evaluate_call(self, index: int, call: NextCall) -> tuple[Tensor, Tensor, TraceEstimator]:
        """Return the network's output at the predicted state, its trace, and the estimator."""
        # A checkpoint repeats the call after these attributes have changed.
        field = self._field
        x = self._state[0]
        template = self._estimator
        stiff_basis = self._stiff_basis
        direction = self._subspace_direction
        dimensions = self._dimensions
        differentiate = partial(self._method.differentiator, partial(field, call.time), x)

        def run_call() -> tuple[Tensor, Tensor, TraceEstimator, Tensor | None]:
            estimator = copy(template)
            estimator.call_index = index
            consumer: ProductConsumer = estimator
            if direction is not None:
                consumer = SubspaceDeflation(consumer, direction, field.network.project, dimensions)
            if stiff_basis is None:
                return differentiate(consumer), estimator.total, estimator, None
            stiff = StiffDeflation(consumer, stiff_basis, -call.on_state / call.on_trace)
            return differentiate(stiff), estimator.total + stiff.total, estimator, stiff.next_basis

        def run_checkpointed_call() -> tuple[Tensor, Tensor, TraceEstimator, Tensor | None]:
            # The backward pass runs after the solve has restored the modules' training modes.
            with field.network.enter_evaluation_mode():
                return run_call()

        out, trace, estimator, self._stiff_basis = (
            self._checkpointer(run_checkpointed_call, x.device)
            if self._checkpointer
            else run_call()
        )
        return out.contiguous(), trace, estimator  # several kernels read the output

    def _compute_residuals(
        self, out: Tensor, trace: Tensor, coefficients: Sequence[Tensor]
    ) -> Tensor:
        """Return the moments of the residual and ε, the squared linear residual, and `trace`."""
        x, constant, _, quadratic = self._state
        with torch.no_grad():
            sums = [
                kernels.moments(weights, x, out, (), history, self._method.backend)[0]
                for weights, history in zip(
                    coefficients, ([constant], [constant, quadratic]), strict=False
                )
            ]
            return torch.cat([sums[0], sums[-1][Moments.AA, None], trace[None]]).detach()

    def _apply_update(
        self, update: Update, out: Tensor, trace: Tensor, estimator: TraceEstimator
    ) -> tuple[Tensor, ...]:
        """Advance the state and the trace's integral. Return the arguments for StepError."""
        if update.failed is not None:
            # The network must never receive a NaN.
            out = out.masked_fill(broadcast_per_sample(update.failed, out), 0)
        backend = self._method.backend
        x, *history = self._state
        operands = (update.coefficients[0], x, out, _get_outputs(self._state), history)
        if update.moments:
            self._state = kernels.step(*operands, backend=backend)
        else:
            state_moments, self._state = kernels.moments(*operands, backend)
        if self._controller.integrates_on_device:
            integral, *history = self._trace
            trace_moments, self._trace = kernels.moments(
                update.coefficients[1],
                integral,
                trace,
                _get_outputs(self._trace),
                [*history, self._dimensions],
                backend,
            )
        if self._probe_error:
            self._probe_error.add_terms(estimator.terms, update.variance_coefficients)
        return *(update.moments or (state_moments, trace_moments)), update.step

    def _collect_integral(self, call_count: int) -> Integral:
        """Return the results of the full batch. They are final for the finished samples."""
        probe_error = torch.zeros_like(self._dimensions)
        if self._probe_error:
            probe_error = self._probe_error.estimate_error()
        current = Integral(
            self._state[0],
            probe_error,
            self._step_error.estimate_error(probe_error),
            *self._controller.get_outcome(self._trace[0], call_count),
        )
        if self._removed is None:
            return current
        full, indices = self._removed
        pairs = zip(full, current, strict=True)
        return Integral(*(old.index_copy(0, indices, new) for old, new in pairs))

    def _select_samples(self, index: Tensor, field: VectorField, call_count: int) -> None:
        """Continue with the samples at `index`, for which `field` is bound."""
        indices = index if self._removed is None else self._removed[1][index]
        self._removed = (self._collect_integral(call_count), indices)
        seed, ids = convert_key_to_tensors(self._key, len(self._dimensions), index.device)
        self._key = (seed[index] if seed.numel() > 1 else seed, ids[index], self._key[2])
        self._field = field
        self._dimensions = self._dimensions[index]
        self._controller.select_samples(index)
        self._step_error.select_samples(index)
        if self._probe_error:
            self._probe_error.select_samples(index)
        self._state = [tensor[index] for tensor in self._state]
        self._trace = [tensor[index] for tensor in self._trace]
        self._estimator = self._make_estimator()
        if self._stiff_basis is not None:
            self._stiff_basis = self._stiff_basis[:, index]
        if self._subspace_direction is not None:
            self._subspace_direction = self._subspace_direction[index]

    def _make_estimator(self) -> TraceEstimator:
        y = self._state[0].detach()
        method = self._method
        if method.period is None:
            return ExactTrace(y)
        return RandomTrace(y, method.probe_count, method.period, self._key, method.backend)


def _get_outputs(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return buffers for the next values. Autograd may have saved the current values."""
    return [torch.empty_like(tensor) for tensor in tensors] if torch.is_grad_enabled() else tensors
