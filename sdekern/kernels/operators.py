"""The kernels as `torch.library` operators, for torch.compile and the torch.func transforms.

The operators are functional. Every value that changes between steps is a tensor or a SymInt, so
one compiled graph serves a whole loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import backends, layout
from .checks import FLOAT_DTYPES, get_extent
from .layout import StepOperands, TraceOperands
from .noise import Distribution, NoiseKey, convert_key_to_tensors
from .torch_backend import compute_step

# (seed, ids, stream, backend), the last four arguments of every operator.
KeyArguments = tuple[Tensor | None, Tensor | None, int, str | None]
_KEY_SCHEMA = "Tensor? seed, Tensor? ids, int stream, str? backend"

_library = torch.library.Library("sdekern", "DEF")
# Inductor takes an operator's device from its first tensor, so `x` precedes the coefficients.
# Host coefficients are passed by value, which a CUDA graph would freeze.
_library.define(
    "step(Tensor x, Tensor coefficients, Tensor out, Tensor[] history, Tensor? uncond, "
    f"int[] dtype_codes, {_KEY_SCHEMA}) -> Tensor[]",
    tags=[torch.Tag.cudagraph_unsafe],
)
_library.define(
    "fill(SymInt[] shape, ScalarType dtype, int distribution, SymInt step, "
    f"{_KEY_SCHEMA}) -> Tensor"
)
_library.define(f"trace(Tensor products, SymInt step, {_KEY_SCHEMA}) -> Tensor")
step = torch.ops.sdekern.step
fill = torch.ops.sdekern.fill
trace = torch.ops.sdekern.trace


def flatten_key(
    key: NoiseKey | None, shape: Sequence[int], device: torch.device, backend: str | None
) -> KeyArguments:
    if key is None:
        return None, None, 0, backend
    return *convert_key_to_tensors(key, get_extent(shape)[0], device), key[2], backend


def call_step(operands: StepOperands, backend: str | None) -> list[Tensor]:
    """Computes a step with the `step` operator. `operands.outputs` only supply the dtypes."""
    coefficients, x, out, outputs, history, uncond, key = operands
    dtype_codes = [FLOAT_DTYPES.index(output.dtype) for output in outputs]
    key_arguments = flatten_key(key, x.shape, x.device, backend)
    table = _convert_to_table(coefficients)
    return step(x, table, out, list(history), uncond, dtype_codes, *key_arguments)


def draw_step_noise(operands: StepOperands, backend: str | None) -> Tensor | None:
    """The noise z that a step with these operands draws, or None if it has no key."""
    if operands.key is None:
        return None
    shape = operands.x.shape
    key_arguments = flatten_key(operands.key, shape, operands.x.device, backend)
    table = _convert_to_table(operands.coefficients).detach()
    # The step number is in the table, so the noise comes from a step whose only weight is on z.
    indices = torch.arange(layout.count_coefficients(1, 0), device=table.device)
    step_entry = table[..., layout.STEP, None] * (indices == layout.STEP)
    noise_only = step_entry + (indices == layout.HEADER_SIZE + layout.NOISE)
    zeros = torch.zeros(shape, dtype=torch.float32, device=operands.x.device)
    return step(zeros, noise_only, zeros, [], None, [0], *key_arguments)[0]


def _convert_to_table(coefficients: layout.Coefficients) -> Tensor:
    if isinstance(coefficients, Tensor):
        return coefficients
    return torch.tensor(coefficients, dtype=torch.float64, device="cpu")


def _allocate_step(
    x: Tensor,
    coefficients: Tensor,
    out: Tensor,
    history: list[Tensor],
    uncond: Tensor | None,
    dtype_codes: list[int],
    *key_arguments: object,
) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=FLOAT_DTYPES[code]) for code in dtype_codes]


def _run_step(
    x: Tensor,
    coefficients: Tensor,
    out: Tensor,
    history: list[Tensor],
    uncond: Tensor | None,
    dtype_codes: list[int],
    seed: Tensor | None,
    ids: Tensor,
    stream: int,
    backend: str | None,
) -> list[Tensor]:
    outputs = _allocate_step(x, coefficients, out, history, uncond, dtype_codes)
    key = None if seed is None else (seed, ids, stream)
    backends.run_step(StepOperands(coefficients, x, out, outputs, history, uncond, key), backend)
    return outputs


def _save_step_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    x, coefficients, out, history, uncond, _, seed, ids, ctx.stream, ctx.backend = inputs
    ctx.save_for_backward(seed, ids, uncond, coefficients, x, out, *history)


def _backward_step(ctx: Any, gradients: list[Tensor]) -> tuple[object, ...]:
    seed, ids, uncond, coefficients, x, out, *history = ctx.saved_tensors
    key = None if seed is None else (seed, ids, ctx.stream)
    z = draw_step_noise(StepOperands(coefficients, x, out, (), key=key), ctx.backend)

    def forward(
        x: Tensor,
        coefficients: Tensor,
        out: Tensor,
        history: list[Tensor],
        uncond: Tensor | None = None,
    ) -> list[Tensor]:
        return compute_step(StepOperands(coefficients, x, out, gradients, history, uncond), z)

    optional_inputs = () if uncond is None else (uncond,)
    pullback = torch.func.vjp(forward, x, coefficients, out, history, *optional_inputs)[1]
    return (*pullback(gradients), *[None] * (6 - len(optional_inputs)))


def _allocate_fill(
    shape: Sequence[int], dtype: torch.dtype, distribution: int, step: int, seed: Tensor, *_: object
) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=seed.device)


def _run_fill(
    shape: Sequence[int],
    dtype: torch.dtype,
    distribution: int,
    step: int,
    seed: Tensor,
    ids: Tensor,
    stream: int,
    backend: str | None,
) -> Tensor:
    target = _allocate_fill(shape, dtype, distribution, step, seed)
    backends.run_fill(target, True, distribution, (seed, ids, stream), step, None, backend)
    return target


def _allocate_trace(products: Tensor, *_: object) -> Tensor:
    return products.new_zeros(get_extent(products.shape[1:])[0], dtype=torch.float64)


def _run_trace(
    products: Tensor, step: int, seed: Tensor, ids: Tensor, stream: int, backend: str | None
) -> Tensor:
    total = _allocate_trace(products)
    backends.run_trace(TraceOperands(total, products, 1.0, (seed, ids, stream), step), backend)
    return total


def _save_trace_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    products, ctx.step, seed, ids, ctx.stream, ctx.backend = inputs
    ctx.shape = products.shape
    ctx.dtype = products.dtype
    ctx.save_for_backward(seed, ids)


def _backward_trace(ctx: Any, gradient: Tensor) -> tuple[object, ...]:
    key_arguments = (*ctx.saved_tensors, ctx.stream, ctx.backend)
    signs = fill(ctx.shape, ctx.dtype, int(Distribution.SIGNS), ctx.step, *key_arguments)
    per_sample = gradient.reshape(-1, *[1] * (signs.ndim - 2)) / ctx.shape[0]
    return ((signs * per_sample).to(ctx.dtype), *[None] * 5)


def _register(name: str, run: Callable[..., object], allocate: Callable[..., object]) -> None:
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sdekern::{name}", allocate, lib=_library)


_register("step", _run_step, _allocate_step)
_register("fill", _run_fill, _allocate_fill)
_register("trace", _run_trace, _allocate_trace)
torch.library.register_autograd(
    "sdekern::step", _backward_step, setup_context=_save_step_context, lib=_library
)
torch.library.register_autograd(
    "sdekern::trace", _backward_trace, setup_context=_save_trace_context, lib=_library
)
