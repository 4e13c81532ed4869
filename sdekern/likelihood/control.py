"""Step controllers for the Adams method: a precomputed grid, or adaptive steps for each sample.

Both run csrc/likelihood/ on the host, and only write coefficients for the step kernel. The kernel's
operands are a quantity's predicted value, the network's output, and three history buffers with the
parabola through the last slopes. It overwrites the value and the history buffers.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .._util.torch_private import in_functorch, is_eager
from ..kernels.backends import NATIVE
from ..kernels.layout import MOMENT_COUNT, Moments
from .coordinates import Coordinates
from .stderr import VarianceCoefficients

# The first steps have little history and a low order, so these factors shorten them.
INITIAL_STEP_FACTORS = (0.3, 0.6)
MAX_EXACT_STEP_SIZE = 1.0
# Step control must ignore a probed trace, so its steps are short enough for any Gaussian's trace.
MAX_PROBED_STEP_SIZE = 0.22
# Finished samples are removed once they are this fraction of the batch...
MIN_FINISHED_FRACTION = 0.25
# ...if another sample needs at least this many more calls.
MIN_REMAINING_CALLS = 6

# Computes `Adaptive`'s sums on the device, from one or two tensors of coefficients.
ResidualFunction = Callable[[Sequence[Tensor]], Tensor]


class NextCall(Protocol):
    """A network call's time, and the ODE's weights on the state and on the network's trace."""

    time: Tensor
    on_state: Tensor
    on_trace: Tensor


class Update(NamedTuple):
    """The coefficients that apply one network call."""

    coefficients: Sequence[Tensor]  # for the state, and for the trace if it is on the device
    variance_coefficients: Sequence[Tensor]
    step: Tensor  # the fields of StepTaken in csrc/likelihood/sample.h
    moments: tuple[Tensor, Tensor] | None = None  # of state and trace; None: the kernel sums them
    failed: Tensor | None = None  # marks the samples with a non-finite output


class Outcome(NamedTuple):
    """One entry for each sample."""

    trace: Tensor  # its integral; NaN if the sample failed
    call_count: Tensor
    stiff_call_count: Tensor
    stalled: Tensor


class Controller(Protocol):
    """Chooses the steps of one batch. The integrator uses it in this loop:

        while (call := controller.get_call(index)) is not None:
            out = network(x, call.time)
            apply(controller.complete_step(index, compute_residuals), out)
            if (remaining := controller.find_remaining_samples()) is not None:
                controller.select_samples(remaining)
        controller.get_outcome(...)

    Attributes:
        integrates_on_device: Whether updates include coefficients for the trace's integral.
            Otherwise the controller integrates the trace on the host.
        moments_device: The device of each update's `step` and `moments`.
    """

    integrates_on_device: bool
    moments_device: torch.device

    def get_call(self, index: int) -> NextCall | None:
        """Return network call number `index`, or None if all samples have stopped."""

    def complete_step(self, index: int, compute_residuals: ResidualFunction) -> Update:
        """Accept or reject the step that ends at call `index`, and choose the next step."""

    def find_remaining_samples(self) -> Tensor | None:
        """Return the indices of the running samples, if removing the others would save time."""

    def select_samples(self, index: Tensor) -> None:
        """Continue with the samples that `find_remaining_samples` returned."""

    def get_outcome(self, trace: Tensor, call_count: int) -> Outcome:
        """Return the outcome so far. `trace` is the device's integral, or zeros without one."""


class Adams:
    """The host's state of the Adams method. `samples` views Progress in csrc/likelihood/sample.h.

    With `with_moments`, the state's coefficients end with two outputs that the kernel sums: the
    residual, which is the corrected minus the extrapolated state over step_size·σ/n, and ε. With
    `with_trace`, the trace gets such coefficients too, and its fourth buffer is the dimension.
    """

    def __init__(
        self, coordinates: Coordinates, batch_size: int, *, with_moments: bool, with_trace: bool
    ) -> None:
        self._compute_point = coordinates.compute_point
        self._flags = (with_moments, with_trace)
        self.native = NATIVE.Adams(batch_size)
        self.samples = self.native.progress()
        self.samples["running"] = True
        self.samples["position"] = self.samples["next_target"] = coordinates.start

    def advance_samples(self) -> dict[str, np.ndarray]:
        """Move to `next_target`, and apply the current call where `accepted` is set.

        The entry `updates` contains the coefficients. The others are the fields of a Record, each
        of shape (fields, B). The first use returns the first call.
        """
        return self.native.advance(self._compute_point(self.samples["next_target"]), *self._flags)


class FixedGrid:
    """A stateless `Controller` of `call_count` calls, with all coefficients on the device."""

    integrates_on_device = True

    def __init__(
        self, coordinates: Coordinates, call_count: int, period: float | None, device: torch.device
    ) -> None:
        self.moments_device = device
        start, end = coordinates.start, coordinates.end
        # The first two steps together are about as long as one other step.
        self.step_size = (end - start) / (call_count - 2)
        step_sizes = np.array([*INITIAL_STEP_FACTORS, *[1.0] * call_count][: call_count - 1])
        step_sizes *= (end - start) / step_sizes.sum()
        targets = [*(start + step_sizes.cumsum()[:-1]), end, end]

        adams = Adams(coordinates, 1, with_moments=True, with_trace=True)
        calls = [adams.advance_samples()["next_call"]]
        adams.samples["accepted"] = True
        variance = VarianceCoefficients(period, 1) if period else None
        steps = []
        groups: list[Sequence[np.ndarray] | np.ndarray] = []
        for step_size, target in zip((*step_sizes, 0.0), targets, strict=True):
            adams.samples["next_step_size"] = step_size
            adams.samples["next_target"] = target
            record = adams.advance_samples()
            calls.append(record["next_call"])
            steps.append(record["step"])
            running = np.array([step_size > 0])
            groups.append(record["updates"])
            groups.append(variance.add_call(record["integrand"], running) if variance else [])
        device_calls, device_steps, *uploaded = _upload_arrays([calls[:-1], steps, *groups], device)
        self._calls = [NATIVE.NextCall(*call) for call in device_calls]
        self._updates = list(map(Update, uploaded[::2], uploaded[1::2], device_steps))

    def get_call(self, index: int) -> NextCall | None:
        return self._calls[index] if index < len(self._calls) else None

    def complete_step(self, index: int, compute_residuals: ResidualFunction) -> Update:
        return self._updates[index]

    def find_remaining_samples(self) -> None:
        """All samples finish at the last call."""

    def select_samples(self, index: Tensor) -> None:
        """The grid has no state for individual samples."""

    def get_outcome(self, trace: Tensor, call_count: int) -> Outcome:
        zeros = torch.zeros_like(trace, dtype=torch.int64)
        return Outcome(trace, zeros + call_count, zeros, zeros > 0)


class StepLimits(NamedTuple):
    """The limits on each sample's adaptive steps."""

    tolerance: float  # on the estimated error of one step, in nats
    max_calls: int
    max_stiff_calls: float  # a sample that needs more is stopped
    rounding: float  # the relative precision of the network


class Adaptive:
    """A `Controller` that bounds each step's error, with one download and one upload per call.

    Args:
        coordinates: The ODE.
        limits: The limits on the steps.
        period: The period of the probes, or None for an exact trace.
        state_norms: The norm of each sample's initial state.
        dimensions: The dimension of each sample's space.
        active: Marks the samples to integrate. None marks all.
    """

    moments_device = torch.device("cpu")
    _call: Tensor
    _residual_coefficients: list[Tensor]

    def __init__(
        self,
        coordinates: Coordinates,
        limits: StepLimits,
        period: float | None,
        state_norms: Tensor,
        dimensions: Tensor,
        active: Tensor | None,
    ) -> None:
        # The host integrates the trace in any case, but only torch can differentiate the integral.
        self.integrates_on_device = torch.is_grad_enabled() or not is_eager()
        batch_size = len(dimensions)
        self._adams = Adams(
            coordinates, batch_size, with_moments=False, with_trace=self.integrates_on_device
        )
        self._device = dimensions.device
        self._variance = VarianceCoefficients(period, batch_size) if period else None
        self._max_calls = limits.max_calls
        self._end = coordinates.end
        self._max_step_size = MAX_PROBED_STEP_SIZE if period else MAX_EXACT_STEP_SIZE
        self._limits = NATIVE.Limits(
            tolerance=limits.tolerance,
            max_step_size=self._max_step_size,
            max_stiff_calls=limits.max_stiff_calls,
            end=self._end,
            rounding=limits.rounding,
            exact_trace=not period,
        )
        samples = self._adams.samples
        samples["size"], samples["dimensions"] = _download(torch.stack([state_norms, dimensions]))
        self._upload_call(self._adams.advance_samples()["next_call"])
        if active is not None:
            samples["running"] &= _download(active)

    def get_call(self, index: int) -> NextCall | None:
        samples = self._adams.samples
        if index == self._max_calls:
            samples["stalled"] |= samples["running"]
            return None
        return NATIVE.NextCall(*self._call) if samples["running"].any() else None

    def complete_step(self, index: int, compute_residuals: ResidualFunction) -> Update:
        native = self._adams.native
        sums = _download(compute_residuals(self._pop_residual_coefficients()))
        linear_residual_squared, trace = sums[MOMENT_COUNT:]
        factor = INITIAL_STEP_FACTORS[index] if index < len(INITIAL_STEP_FACTORS) else 0
        self._limits.initial_step_size = factor * self._max_step_size
        is_finite = native.accept_steps(
            self._limits,
            residual_squared=sums[Moments.AA],
            eps_squared=sums[Moments.BB],
            linear_residual_squared=linear_residual_squared,
            trace=trace,
        )
        failed = None if is_finite else torch.from_numpy(~np.isfinite(sums.sum(0))).to(self._device)
        record = self._adams.advance_samples()
        variance = []
        if self._variance:
            running = self._adams.samples["running"]
            variance = self._variance.add_call(
                record["integrand"], running, index + 1 == self._max_calls
            )
        on_state, on_terms = self._upload_call(record["next_call"], record["updates"], variance)
        moments = torch.from_numpy(sums[:MOMENT_COUNT]), torch.from_numpy(record["trace_sums"])
        return Update(on_state, on_terms, torch.from_numpy(record["step"]), moments, failed)

    def find_remaining_samples(self) -> Tensor | None:
        samples = self._adams.samples
        running = samples["running"]
        if np.count_nonzero(running) > (1 - MIN_FINISHED_FRACTION) * len(running):
            return None
        if self._variance and not self._variance.is_period_complete():
            return None
        is_far = self._end - samples["position"] >= MIN_REMAINING_CALLS * samples["next_step_size"]
        if not (is_far & running).any():
            return None
        return torch.from_numpy(np.flatnonzero(running)).to(self._device)

    def select_samples(self, index: Tensor) -> None:
        host_index = np.flatnonzero(self._adams.samples["running"])
        self._adams.native.compact_batch(host_index)
        self._adams.samples = self._adams.native.progress()
        if self._variance:
            self._variance.select_samples(host_index)
        self._call = self._call[:, index]
        self._residual_coefficients = []

    def get_outcome(self, trace: Tensor, call_count: int) -> Outcome:
        names = ("trace", "calls", "stiff_calls", "stalled", "non_finite")
        fields = torch.from_numpy(np.array([self._adams.samples[name] for name in names]))
        fields = fields.to(self._device)
        calls, stiff_calls, stalled, non_finite = fields[1:].long()
        trace = trace if self.integrates_on_device else fields[0]
        trace = trace.masked_fill(stalled + non_finite > 0, torch.nan)
        return Outcome(trace, calls, stiff_calls, stalled > 0)

    def _upload_call(
        self, call: np.ndarray, *groups: Sequence[np.ndarray] | np.ndarray
    ) -> list[list[Tensor]]:
        """Upload the next call in one copy with `groups`, and return those."""
        # On a CPU, writing these large coefficients early would save no copy.
        prefetched = (
            [] if self._device.type == "cpu" else self._adams.native.get_residual_coefficients()
        )
        first_group, *uploaded = _upload_arrays([[call, *prefetched], *groups], self._device)
        self._call, *self._residual_coefficients = first_group
        return uploaded

    def _pop_residual_coefficients(self) -> list[Tensor]:
        """Return those of the residual and ε, and of the linear residual if a sample is stiff."""
        prefetched = self._residual_coefficients
        self._residual_coefficients = []
        return (
            prefetched
            or _upload_arrays([self._adams.native.get_residual_coefficients()], self._device)[0]
        )


def _download(values: Tensor) -> np.ndarray:
    # A torch.func wrapper has no storage that numpy could share.
    return np.array(values.tolist()) if in_functorch() else values.cpu().numpy()


def _upload_arrays(
    groups: Sequence[Sequence[np.ndarray] | np.ndarray], device: torch.device
) -> list[list[Tensor]]:
    """Convert groups of contiguous float64 arrays to tensors, with one asynchronous copy."""
    if device.type == "cpu":
        return [[torch.from_numpy(array) for array in group] for group in groups]
    arrays = [array for group in groups for array in group]
    # CUDA stages pageable memory before the call returns, so the source may be freed.
    buffer = torch.from_numpy(np.concatenate(arrays, axis=None))
    buffer = buffer.to(device, non_blocking=device.type == "cuda")
    segments = buffer.split([array.size for array in arrays])
    views = (segment.view(array.shape) for segment, array in zip(segments, arrays, strict=True))
    return [list(islice(views, len(group))) for group in groups]
