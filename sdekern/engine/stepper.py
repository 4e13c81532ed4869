"""The stepper: a state, the solver's history buffers and a position in a plan.

It never synchronizes with the device.
"""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, empty_like
from torch.compiler import is_compiling

from .. import kernels
from .._util import allocate_like
from ..kernels import Coefficients, NoiseKey, pack_coefficients, stack_coefficients
from ..kernels.torch_backend import TracedSteps
from ..plan import Stage
from ..processes import Level
from .prepared import Launch, PreparedPlan

GUIDED_OUTPUT = (0.0, 1.0, 0.0, 0.0)  # the output weights that return the guided output
_MAX_CHUNK_COEFFICIENTS = 1 << 20


class DeviceCoefficients:
    """The coefficients of guided launches for a guidance weight that is a tensor.

    They are assembled on the weight's device for many steps at once, so a step is one launch.
    """

    def __init__(self, prepared: PreparedPlan, weight: Tensor) -> None:
        self._prepared = prepared
        self._weight = weight
        # For each coefficient count: the first launch of a chunk, and the chunk.
        self._chunks: dict[int, tuple[int, Tensor]] = {}
        self._guided_output: Tensor | None = None

    @property
    def guided_output(self) -> Tensor:
        """The coefficients of a launch that only combines the two outputs."""
        if self._guided_output is None:
            with torch.inference_mode(False):  # a later step may save them for autograd
                self._guided_output = stack_coefficients(
                    pack_coefficients([GUIDED_OUTPUT], guidance=self._weight)
                )
        return self._guided_output

    def get_for_launch(self, index: int, size: int) -> Tensor:
        first, chunk = self._chunks.get(size) or (0, None)
        if chunk is None or not 0 <= index - first < len(chunk):
            first, chunk = self._chunks[size] = index, self._assemble_chunk(index, size)
        return chunk[index - first]

    @torch.inference_mode(False)
    def _assemble_chunk(self, first: int, size: int) -> Tensor:
        weight = self._weight.reshape(1, -1, 1)
        count = max(1, _MAX_CHUNK_COEFFICIENTS // max(1, size * weight.numel()))
        table = self._prepared.get_coefficient_table(weight.device)[first : first + count, None]
        others = table[..., 1:size].expand(-1, weight.numel(), -1)
        return torch.cat([weight.expand(len(table), -1, 1), others], 2)


class Stepper:
    """`open` applies a plan's initial step to `noise`, and each `advance` applies the next step.

    `noise` has the dtype and layout of the state, and is overwritten only if `owns_noise`. A later
    step may overwrite `state`. With `launches`, each step also writes the next network `input`.
    """

    def __init__(
        self,
        prepared: PreparedPlan,
        noise: Tensor,
        *,
        launches: Sequence[Launch] | None = None,
        input_dtype: torch.dtype | None = None,
        key: NoiseKey | None = None,
        backend: str | None = None,
        owns_noise: bool = False,
    ) -> None:
        self.prepared = prepared
        self.launches = launches or prepared.without_input
        self.key = key
        self.state = noise
        self.position = -1
        self.input: Tensor | None = None
        self.writes_input = True  # False for a caller that reads `state` itself
        self.buffers: dict[int, Tensor] = {}
        self._input_dtype = input_dtype or noise.dtype
        self._backend = backend
        self._kernel: Callable[..., Sequence[Tensor]] = kernels.step
        if is_compiling():
            self._kernel = TracedSteps(prepared.nfe)
        # What the next launch may overwrite: tensors that no caller or autograd node refers to.
        self._output_buffer: Tensor | None = noise if owns_noise else None
        self._owned_buffers: set[int] = set()
        self._times: list[Tensor] = []
        self._times_key = (0, 0)  # the position and batch size of the last entry of _times

    def open(self, image: Tensor | None = None) -> Self:
        if self.prepared.has_identity_opening and not self.launches[0].copies:
            self.position = 0
        else:
            self.advance(self.state if image is None else image)
        return self

    @property
    def level(self) -> Level:
        """The noise level of the next network call."""
        if self.position == self.prepared.nfe:
            raise ValueError(f"This run has ended, after its {self.position} network calls.")
        return self.prepared.plan.levels[self.position]

    @property
    def live_buffers(self) -> frozenset[int]:
        """The indices of the history buffers whose current values later steps read."""
        return self.prepared.live_buffers[self.position]

    def advance(
        self,
        out: Tensor,
        uncond: Tensor | None = None,
        guidance: float | DeviceCoefficients = 1.0,
        extra: Tensor | None = None,
    ) -> None:
        """Applies one step in one launch.

        `uncond` must be None for a step that has stages. `extra` is passed to those stages.
        """
        launches = self.launches if self.writes_input else self.prepared.without_input
        values, reads, writes, noisy, copies, stages = launches[self.position + 1]
        x, buffers = self.state, self.buffers
        for stage, stage_coefficients in stages:
            buffers[stage.write] = self._run_stage(stage, stage_coefficients, out, extra)
            self._owned_buffers.discard(stage.write)
        coefficients: Coefficients = values
        if uncond is not None:
            if isinstance(guidance, DeviceCoefficients):
                coefficients = guidance.get_for_launch(self.position + 1, len(values))
            else:
                coefficients = (guidance, *values[1:])

        outputs = [empty_like(x) if self._output_buffer is None else self._output_buffer]
        history = reads and [buffers[index] for index in reads]
        for index in writes:
            outputs.append(buffers[index] if index in self._owned_buffers else empty_like(x))
        next_input = None
        if copies == 1:
            next_input = allocate_like(x, self._input_dtype)
            outputs.append(next_input)
        elif copies:
            next_input = x.new_empty((2 * len(x), *x.shape[1:]), dtype=self._input_dtype)
            outputs += next_input.tensor_split(2)
        key = self.key if noisy else None
        results = self._kernel(
            coefficients, x, out, outputs, history, uncond, key, backend=self._backend
        )
        self.position += 1
        self.state = self._output_buffer = results[0]
        for output_index, index in enumerate(writes, 1):
            buffers[index] = results[output_index]
        if not is_compiling() and results is outputs:  # torch 2.11 cannot trace `is`
            self.input = next_input
            self._owned_buffers.update(writes)
        else:  # torch recorded the step, and may have saved its tensors
            self.restart(self.position, self.state)
            self.input = results[-1] if copies == 1 else None

    def launch(
        self,
        coefficients: Coefficients,
        out: Tensor,
        uncond: Tensor | None = None,
        key: NoiseKey | None = None,
    ) -> Tensor:
        """Returns a new tensor from a launch with one output, without taking a step."""
        x, backend = self.state, self._backend
        outputs = [empty_like(x)]
        return self._kernel(coefficients, x, out, outputs, (), uncond, key, backend=backend)[0]

    def replace_state(self, x: Tensor) -> None:
        """Copies `x` to the state, and shifts the earlier states in the buffers to match."""
        # Later gradients must reach the caller's tensor.
        with torch.set_grad_enabled(x.requires_grad or torch.is_grad_enabled()):
            x = x.to(self.state.dtype, memory_format=torch.contiguous_format, copy=True)
            for index, factor in self.prepared.edit_factors[self.position].items():
                self.buffers[index] = self.buffers[index].add(x - self.state, alpha=factor)
        self.restart(self.position, x)

    def select_samples(self, index: Tensor) -> None:
        self.restart(self.position, self.state.index_select(0, index))
        self.buffers = {n: self.buffers[n].index_select(0, index) for n in self.live_buffers}
        if not self.state.requires_grad:
            self.set_output_buffers(self.state, self.buffers)

    def restart(self, position: int, state: Tensor) -> None:
        """Continues from `state` with the current buffers. No step will overwrite any of them."""
        self.position = position
        self.state = state
        self.input = None
        self._output_buffer = None
        self._owned_buffers = set()

    def set_output_buffers(
        self, output: Tensor | None, buffers: dict[int, Tensor] | None = None
    ) -> Tensor:
        """Makes the next step write its state to `output` or a new tensor. Returns the state."""
        self._output_buffer = output
        if buffers:
            self.buffers.update(buffers)
            self._owned_buffers.update(buffers)
        return self.state

    def make_time(self, batch_size: int, dtype: torch.dtype) -> Tensor:
        """Returns a new tensor of the next call's time. It is cheap if called once per step."""
        if not self._times or self._times_key != (self.position, batch_size):
            times = self.prepared.make_times(self.position, batch_size, dtype, self.state)
            self._times = [*reversed(times)]
        self._times_key = (self.position + 1, batch_size)
        return self._times.pop()

    def __getstate__(self) -> dict[str, object]:
        """A copy steps independently."""
        self.restart(self.position, self.state)
        return vars(self) | {"buffers": dict(self.buffers), "_owned_buffers": set(), "_times": []}

    def _run_stage(
        self, stage: Stage, coefficients: tuple[float, ...], out: Tensor, extra: Tensor | None
    ) -> Tensor:
        x = self.state
        arguments: Sequence[Tensor] = [empty_like(x) for _ in stage.lines]
        if arguments:
            history = [self.buffers[index] for index in stage.reads]
            key = self.key if stage.noisy else None
            arguments = self._kernel(
                coefficients, x, out, arguments, history, None, key, backend=self._backend
            )
        stored = [self.buffers[index] for index in stage.stored]
        return stage.function(*arguments, *stored, extra=extra).to(x.dtype)
