"""The two components of `stderr`: the variance of the probes, and the error of steps and rounding.

Element i of v ⊙ Jv is J_ii plus noise, and the variance of v·Jv is twice the summed variance of the
elements (less, if J is not symmetric). J_ii is smooth along the trajectory and the noise is not, so
a second difference over three consecutive groups of calls isolates the noise. A group is one period
of the probes, so noise that cancels within a period is not counted.

With `hold_probes`, all calls are one group. The variation of the diagonal is then indistinguishable
from noise, and the result is an upper bound.

A shift δ of the state changes the log density by score·δ, and the score is -ε/σ. An unpredicted
jump d in ε means that the step crossed a boundary between modes, and skipped step_size·|d|²/4 of
the trace. docs/mathematics.md has the derivation. The constants are fitted on Gaussian mixtures.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..kernels import layout
from ..kernels.backends import NATIVE
from ..kernels.layout import Moments

EPSILON = 1e-30
# A sample with more elements has enough of them to estimate the variance without their mean.
MAX_SMALL_SAMPLE_ELEMENTS = 8
MAX_QUEUED_CALLS = 64
MAX_QUEUED_SUMS = 1 << 15
# The fraction of a step's residual that remains after the correction, per unit of step size.
REMAINING_FRACTION_RATE = 0.2
MIN_REMAINING_FRACTION = 0.12
MAX_REMAINING_FRACTION = 0.8
_FIRST_MINUS_LAST = np.array([1.0, 0.0, -1.0])[:, None, None]


class VarianceCoefficients:
    """Writes, on the host, kernel coefficients for two outputs whose covariance is a call's
    contribution to the variance. `period` is infinite with `hold_probes`.
    """

    def __init__(self, period: float, batch_size: int) -> None:
        self._period = period
        self._call_count = 0
        self._window: list[np.ndarray] = []
        self._was_running = np.ones(batch_size, dtype=bool)  # at the start of the current group
        self._pending_weight = np.zeros(batch_size)  # squared widths of groups with no estimate yet
        self._offset_integral = np.zeros(batch_size)

    def add_call(
        self, integrand: np.ndarray, running: np.ndarray, is_last: bool = False
    ) -> list[np.ndarray]:
        """Return the `coefficients` of `ProbeError.add_terms`. The `running` samples continue."""
        self._call_count += 1
        if self._period == math.inf:
            return self._add_held_call(NATIVE.Integrand(*integrand), running)
        is_last = is_last or not running.any()
        self._window.append(integrand)
        period = int(self._period)
        window_size = len(self._window)
        if window_size % period and not is_last:
            return []
        was_running = self._was_running
        self._was_running = running.copy()
        if window_size <= 2 * period:
            return []
        # The last group may be incomplete, and is padded with calls of zero width.
        is_position = [[name == "position"] for name in NATIVE.Integrand._fields]
        padding = [integrand * is_position] * (3 * period - window_size) if is_last else []
        groups = np.array(self._window + padding).reshape(3, period, len(integrand), -1)
        del self._window[:period]
        window = NATIVE.Integrand(*groups.transpose(2, 0, 1, 3))

        # A window's noise represents its middle group, and an end of the trajectory. A rejected
        # call may be far from the trajectory, so a window with a fully rejected group is skipped.
        widths = window.width.sum(1)
        first, middle, last = widths**2
        new_weight = middle + first * (self._call_count == window_size) + last * ~running
        total_weight = self._pending_weight + was_running * new_weight
        weight = total_weight * (widths.all(0) | ~running)
        self._pending_weight = total_weight - weight
        noise_weights = _compute_noise_weights(window, weight)
        on_terms = (noise_weights * window.on_terms).reshape(2, 3 * period, -1)[:, :window_size]
        return [_pack_coefficients(on_terms), (noise_weights * window.offset).sum((1, 2))]

    def is_period_complete(self) -> bool:
        """Return whether the variance of the finished samples is final."""
        return not len(self._window) % self._period

    def select_samples(self, index: np.ndarray) -> None:
        self._window = [integrand[:, index] for integrand in self._window]
        self._was_running = self._was_running[index]
        self._pending_weight = self._pending_weight[index]
        self._offset_integral = self._offset_integral[index]

    def _add_held_call(self, integrand: Any, running: np.ndarray) -> list[np.ndarray]:
        """Add the call to each element's integral, which is summed when its sample finishes."""
        finished = self._was_running & ~running
        self._was_running = running.copy()
        self._offset_integral = self._offset_integral + integrand.width * integrand.offset
        weights = np.array([np.ones_like(integrand.width), integrand.width * integrand.on_terms])
        output_weights = np.array([weights, weights * finished, weights * finished])
        offset = self._offset_integral * finished
        return [_pack_coefficients(output_weights), np.array([offset, offset])]


def _compute_noise_weights(window: Any, weight: np.ndarray) -> np.ndarray:
    """Return two sets of weights on the integrands of a window of shape (3 groups, period, B)."""
    width = window.width + EPSILON
    fractions = width / width.sum(1, keepdims=True)
    centres = (fractions * window.position).sum(1, keepdims=True)
    before, after = np.diff(centres, axis=0)
    on_groups = np.array([-after, before + after, -before])
    difference = corrected = on_groups * fractions
    if fractions.shape[1] > 1:
        # Groups are far enough apart for the curvature of the diagonal to matter. The slopes within
        # them measure it with independent noise, so it cancels in the product.
        distances = window.position - centres
        variances = (fractions * distances**2).sum(1, keepdims=True)
        slopes = fractions * distances / (variances + EPSILON)
        has_slopes = ((window.width[::2] > 0).sum(1) > 1).all(0)
        corrected = difference - _FIRST_MINUS_LAST * slopes * (has_slopes * before * after / 2)
    return np.array([difference * (weight / ((on_groups**2).sum(0) + EPSILON)), corrected])


def _pack_coefficients(output_weights: np.ndarray) -> np.ndarray:
    """Lay out weights of shape (outputs, operands, B) on x, out and the history buffers."""
    output_count, operand_count, batch_size = output_weights.shape
    coefficients = np.zeros(
        (batch_size, layout.count_coefficients(output_count, operand_count - 2))
    )
    table = coefficients[:, layout.HEADER_SIZE :].reshape(batch_size, output_count, -1)
    output_weights = output_weights.transpose(2, 0, 1)
    table[..., :2] = output_weights[..., :2]
    table[..., layout.FIRST_HISTORY :] = output_weights[..., 2:]
    return coefficients


class _Accumulator:
    """Sums over the calls of a trajectory, several calls at a time.

    For a small batch, accumulating each call separately would take more launches than its step.
    """

    _accumulate_calls: Callable[..., None]  # receives the queue, with calls along dimension 1
    _queue: tuple[tuple[Tensor, ...], ...] = ()

    def add_call(self, *sums: Tensor) -> None:
        self._queue += (sums,)
        if len(self._queue) >= min(MAX_QUEUED_CALLS, MAX_QUEUED_SUMS // sums[0].shape[-1]):
            self._flush_queue()

    def _flush_queue(self) -> None:
        if queue := self._queue:
            self._queue = ()
            self._accumulate_calls(*(torch.stack(sums, 1) for sums in zip(*queue, strict=True)))


class ProbeError(_Accumulator):
    """Stores the terms of the last three groups on the device, and accumulates their variance."""

    def __init__(self, y: Tensor, period: float, probe_count: int, backend: str | None) -> None:
        self._period = period
        self._probe_count = probe_count
        self._backend = backend
        self._element_count = y[0].numel()
        self._window = [torch.zeros_like(y)] if period == math.inf else []
        self._variance = y.new_zeros(len(y), dtype=torch.float64)

    def add_terms(self, terms: Tensor, coefficients: Sequence[Tensor]) -> None:
        """Add one call's v ⊙ Jv, summed over its probes."""
        self._window.append(terms)
        if not coefficients:
            return
        on_terms, offsets = coefficients
        x, out, *history = self._window
        is_held = self._period == math.inf
        sums, outputs = kernels.moments(
            on_terms, x, out, [x] if is_held else [], history, self._backend
        )
        self._window = list(outputs) if is_held else self._window[int(self._period) :]
        self.add_call(sums, offsets)

    def select_samples(self, index: Tensor) -> None:
        self._flush_queue()
        self._window = [terms[index] for terms in self._window]
        self._variance = self._variance[index]

    def estimate_error(self) -> Tensor:
        self._flush_queue()
        return self._variance.clamp(min=0).sqrt()

    def _accumulate_calls(self, sums: Tensor, offsets: Tensor) -> None:
        sum_a, sum_b, _, sum_ab, _ = sums
        count = self._element_count
        covariance = (sum_ab - sum_a * sum_b / count) / self._probe_count**2
        if count > MAX_SMALL_SAMPLE_ELEMENTS:
            # The mean over the elements contains 2/D of the noise and most of the diagonal's
            # curvature, so it is omitted.
            covariance = covariance * (count / (count - 2))
        else:
            means = sums[:2] / (count * self._probe_count) + offsets
            covariance = covariance + count * means.prod(0)
        self._variance = self._variance + 2 * covariance.sum(0)


class StepError(_Accumulator):
    """Accumulates the error of integration and rounding, on the device of `state_norms`.

    `add_call` takes the moments of the residual and ε for the state, the same for the trace, and
    the step. `state_norms` are the norms of the initial states.
    """

    def __init__(self, state_norms: Tensor, element_count: int, rounding: float) -> None:
        self._state_norms = state_norms
        self._element_count = element_count
        self._rounding = rounding
        self._sums = state_norms.new_zeros(6, len(state_norms))
        self._max_step_size = torch.zeros_like(state_norms)

    def select_samples(self, index: Tensor) -> None:
        self._flush_queue()
        index = index.to(self._sums.device)
        self._state_norms = self._state_norms[index]
        self._sums = self._sums[:, index]
        self._max_step_size = self._max_step_size[index]

    def estimate_error(self, probe_error: Tensor) -> Tensor:
        """Return the error in nats, excluding what `probe_error` already contains."""
        self._flush_queue()
        state, trace, drift, skipped, blur, bias = self._sums.to(probe_error.device)
        fraction = REMAINING_FRACTION_RATE * self._max_step_size.to(probe_error.device)
        fraction = fraction.clamp(MIN_REMAINING_FRACTION, MAX_REMAINING_FRACTION)
        variance = fraction**2 * state + (fraction**2 * trace - probe_error**2).clamp(min=0)
        return variance.sqrt() + drift + skipped + blur.sqrt() + bias

    def _accumulate_calls(
        self, state_moments: Tensor, trace_moments: Tensor, steps: Tensor
    ) -> None:
        residual = state_moments[Moments.AA].sqrt()
        eps = state_moments[Moments.BB].sqrt()
        eps_dot_residual = state_moments[Moments.AB]
        trace_residual, eps_trace = trace_moments[: Moments.AA]
        step = NATIVE.StepTaken(*steps)
        step_size = step.step_size
        noise_fraction = step.noise_fraction
        count = self._element_count
        rounding = self._rounding
        noise = NATIVE.estimate_eps_rounding(rounding, self._state_norms, eps, noise_fraction)

        # Both factors of ε·residual contain rounding errors, whose effect is counted separately.
        bound = noise * (noise + eps / count**0.5)
        state = step_size * (eps_dot_residual - eps_dot_residual.clamp(-bound, bound))
        trace = step_size * noise_fraction * trace_residual
        skipped = NATIVE.estimate_missed_trace(step_size, residual - noise, count)
        # The stiff method has a relative error of order step_size² in all that it integrates.
        sharpness = noise_fraction * eps_trace
        drift = step.stiff * step_size**3 * (eps**2 + sharpness.abs())
        # Rounding the state blurs it, which matters in proportion to the density's sharpness.
        blur = step_size * (sharpness.abs() / count - rounding).clamp(min=0) * (noise / 8) ** 2
        skipped = skipped + step_size * (sharpness.clamp(max=0) * noise / 16) ** 2 / count
        bias = blur / 2 + step_size * rounding / 8 * (count * step.on_state.abs() + sharpness.abs())
        terms = torch.stack([state**2, trace**2, drift, skipped, blur, bias])
        self._sums = self._sums + terms.where(step_size > 0, 0).sum(1)
        self._max_step_size = self._max_step_size.maximum(step_size.amax(0))
