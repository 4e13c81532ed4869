"""Dispatches each kernel call according to its operands.

Base tensors go to a back end. Tensors with gradients, tangents or a subclass go through the torch
definition, and torch.compile gets the operators of operators.py. Always use the returned tensors:
they are new ones whenever torch has to record the computation.
"""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._util import is_eager
from .._util.tensors import are_base_tensors, is_base_tensor, is_capturing
from . import backends, checks, operators
from .layout import MOMENT_COUNT, REDUCED_OUTPUTS, Coefficients, StepOperands, TraceOperands
from .noise import STEP_LIMIT, Distribution, NoiseKey, validate_integer
from .torch_backend import apply_sign_mask, compute_moments, compute_step, compute_trace

# os.environ.get would cost a third of a small step.
_environment: dict[object, object] = os.environ._data  # type: ignore[attr-defined]
_BACKEND_VARIABLE = os.environ.encodekey(backends.BACKEND_VARIABLE)
# The fast path of each back end in use, by (forced name, device index).
_fast_paths: dict[tuple[object, int], backends.Backend | None] = {}
# The fast path of `fill` allocates its result before the arguments are validated.
_MAX_UNVALIDATED_ELEMENTS = 1 << 24


def get_fast_path(device_index: int, backend: str | None) -> Any:
    """The kernels to try before validating in Python, or a false value if there are none.

    Each returns False, having written nothing, if it cannot run on its operands as they are.
    """
    return is_eager() and _fast_paths.get(
        (backend or _environment.get(_BACKEND_VARIABLE), device_index)
    )


def step(
    coefficients: Coefficients,
    x: Tensor,
    out: Tensor,
    outputs: Sequence[Tensor],
    history: Sequence[Tensor] = (),
    uncond: Tensor | None = None,
    key: NoiseKey | None = None,
    backend: str | None = None,
) -> Sequence[Tensor]:
    """Computes the step that layout.py specifies, with noise if `key` is not None.

    Returns `outputs` itself if it was written in place. An output may be one of the inputs.
    """
    fast = get_fast_path(x.get_device(), backend)
    if fast and fast.step(coefficients, x, out, outputs, history, uncond, key):
        return outputs
    # A network chooses the strides of its output, which are the most common reason for a rejection.
    if (
        fast
        and _is_strided_base_tensor(out)
        and (uncond is None or _is_strided_base_tensor(uncond))
    ):
        memory_format = backends.choose_memory_format(x, key)
        dense_out = backends.make_dense(out, memory_format)
        dense_uncond = backends.make_dense(uncond, memory_format)
        if fast.step(coefficients, x, dense_out, outputs, history, dense_uncond, key):
            return outputs
    operands = StepOperands(coefficients, x, out, outputs, history, uncond, key)
    return _validate_and_step(operands, backend)


def _validate_and_step(operands: StepOperands, backend: str | None) -> Sequence[Tensor]:
    checks.check_step(operands)
    if are_base_tensors([operands.coefficients, *operands.inputs, *operands.outputs]):
        backends.run_step(operands, backend)
        _cache_fast_path(operands.x, backend)
        return operands.outputs
    if is_dynamo_compiling():
        return operators.call_step(operands, backend)
    return compute_step(operands, operators.draw_step_noise(operands, backend))


def moments(
    coefficients: Tensor,
    x: Tensor,
    out: Tensor,
    outputs: Sequence[Tensor] = (),
    history: Sequence[Tensor] = (),
    backend: str | None = None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """A `step` without guidance, clamp or noise, whose last two outputs a and b are reduced.

    Returns each sample's Σa, Σb, Σa², Σab and Σb², as float64 of shape (5, B) without a gradient,
    and the other outputs.
    """
    sums = x.new_empty((MOMENT_COUNT, x.shape[0] if x.ndim else 1), dtype=torch.float64)
    fast = get_fast_path(x.get_device(), backend)
    if fast and fast.moments(sums, coefficients, x, out, outputs, history):
        return sums, outputs
    operands = StepOperands(coefficients, x, out, outputs, history)
    checks.check_step(operands, REDUCED_OUTPUTS)
    if are_base_tensors([coefficients, *operands.inputs, *outputs]):
        backends.run_step(operands, backend, sums)
        _cache_fast_path(x, backend)
        return sums, outputs
    *values, a, b = compute_step(operands)
    return compute_moments(a.detach(), b.detach()), values


def fill(
    distribution: Distribution,
    shape: Sequence[int],
    key: NoiseKey,
    step: int = 0,
    probes: int | None = None,
    sign_mask: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device,
    backend: str | None = None,
) -> Tensor:
    """Draws random numbers of `shape`, or of (probes, *shape) from consecutive streams.

    `sign_mask`, from `pack_sign_mask`, negates the same elements in every probe and sample.
    """
    stacked = probes is not None
    probe_count = 1 if probes is None else probes
    result_shape = (probe_count, *shape) if stacked else shape
    fast = get_fast_path(-1 if device.index is None else device.index, backend)
    # Comparing the dtype also rejects objects that torch.empty would not name in its error.
    if (
        fast
        and dtype in checks.FLOAT_DTYPES
        and 0 <= math.prod(result_shape) <= _MAX_UNVALIDATED_ELEMENTS
    ):
        target = torch.empty(result_shape, dtype=dtype, device=device)
        if fast.fill(target, stacked, distribution, key, step, sign_mask):
            return target

    checks.check_dtype("dtype", dtype)
    checks.check_noise(key, shape, probe_count)
    step = validate_integer("step", step, STEP_LIMIT)
    if is_eager() and device.type != "meta":
        target = torch.empty(result_shape, dtype=dtype, device=device)
        backends.run_fill(target, stacked, int(distribution), key, step, sign_mask, backend)
        _cache_fast_path(target, backend)
        return target
    key_arguments = operators.flatten_key(key, shape, device, backend)
    target = operators.fill((probe_count, *shape), dtype, int(distribution), step, *key_arguments)
    target = apply_sign_mask(target, sign_mask)
    # In place, so that the result is not a view.
    return target if stacked else target.squeeze_(0)


def pack_sign_mask(negated: Tensor) -> Tensor:
    """Packs a boolean per element, along the last dimension, into the int64 of a sign mask."""
    bits = torch.nn.functional.pad(negated.long(), (0, -negated.shape[-1] % 64))
    return (bits.unflatten(-1, (-1, 64)) << torch.arange(64, device=bits.device)).sum(-1)


def trace(operands: TraceOperands, backend: str | None = None) -> tuple[Tensor, Any]:
    """Returns `total` and `terms`, written in place unless torch has to record the computation."""
    total, products, weight, key, step, sign_mask, terms, accumulate = operands
    fast = get_fast_path(products.get_device(), backend)
    if fast and fast.trace(*operands):
        return total, terms
    probe_count, *shape = products.shape
    checks.check_noise(key, shape, probe_count)
    step = validate_integer("step", step, STEP_LIMIT)
    if are_base_tensors([total, products, weight, terms]):
        backends.run_trace(operands._replace(step=step), backend)
        _cache_fast_path(products, backend)
        return total, terms
    device = products.device
    if is_dynamo_compiling() and terms is None and sign_mask is None:
        mean = weight * operators.trace(
            products, step, *operators.flatten_key(key, shape, device, backend)
        )
        return total + mean if accumulate else mean, None
    signs = fill(
        Distribution.SIGNS,
        shape,
        key,
        step,
        probe_count,
        sign_mask,
        dtype=products.dtype,
        device=device,
        backend=backend,
    )
    mean, new_terms = compute_trace(products, signs, weight)
    if not accumulate:
        return mean, new_terms.detach()
    return total + mean, None if terms is None else terms + new_terms.detach()


def all_finite(x: Tensor) -> bool:
    """Whether no element is NaN or infinite. On an accelerator this synchronizes once."""
    if backends.NATIVE and backends.NATIVE.is_finite_host_tensor(x):
        return True
    # Unlike isfinite, aminmax allocates nothing of the size of x, and it propagates NaN.
    return not x.numel() or bool(torch.stack(x.detach().aminmax()).isfinite().all())


def _is_strided_base_tensor(tensor: object) -> bool:
    if type(tensor) is not Tensor:
        return False
    return is_base_tensor(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def _cache_fast_path(x: Tensor, backend: str | None) -> None:
    if not is_capturing(x.device):
        name = backend or _environment.get(_BACKEND_VARIABLE)
        _fast_paths[name, x.get_device()] = backends.select(x.device, backend).fast_path
