"""Validates the operands of the kernels and the coefficients of `ops`, and names what is wrong."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._util.tensors import get_float64_device, is_base_tensor, is_host_readable
from . import layout
from .layout import StepOperands
from .noise import (
    MAX_SAMPLE_ELEMENTS,
    STEP_LIMIT,
    STREAM_LIMIT,
    NoiseKey,
    check_integers,
    validate_integer,
)

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# A real number, or a tensor with one value or one for each sample.
Coefficient = float | Tensor
NamedCoefficients = Mapping[str, Coefficient] | None

_LOWER_BOUND_CHECKS = {
    "positive and finite": lambda value: value > 0,
    "finite and not negative": lambda value: value >= 0,
    "finite": lambda value: value > -math.inf,
}


def get_extent(shape: Sequence[int]) -> tuple[int, int]:
    """The batch size and the number of elements per sample. A scalar is one sample."""
    return (shape[0] if shape else 1), math.prod(shape[1:])


def get_arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the kernels compute on a state of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, got {dtype!r}.")


def check_tensor(name: str, tensor: object) -> None:
    """Raises TypeError unless `tensor` is a dense floating-point tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}.")
    check_dtype(name, tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested:
        actual = "a nested tensor" if tensor.is_nested else f"layout {tensor.layout}"
        raise TypeError(f"{name} must be a dense tensor, got {actual}.")


def check_device(name: str, tensor: Tensor, reference_name: str, reference: Tensor) -> None:
    if tensor.device != reference.device:
        raise ValueError(
            f"{name} is on device {tensor.device}, but {reference_name} is on {reference.device}. "
            "Move them to one device."
        )


def check_like(name: str, tensor: Tensor, reference_name: str, reference: Tensor) -> None:
    """Raises unless `tensor` is a floating-point tensor with the reference's shape and device."""
    check_tensor(name, tensor)
    if tensor.shape != reference.shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, "
            f"but {reference_name} has shape {tuple(reference.shape)}. They must be equal."
        )
    check_device(name, tensor, reference_name, reference)


def check_step(operands: StepOperands, reduced_outputs: int = 0) -> None:
    """Validates a step. The last `reduced_outputs` outputs have weights but no tensor."""
    coefficients, x, out, outputs, history, uncond, key = operands
    check_tensor("x", x)
    check_like("The network output (eps)", out, "x", x)
    if uncond is not None:
        check_like("uncond", uncond, "x", x)
    for index, buffer in enumerate(history):
        check_like(f"noise or history[{index}]", buffer, "x", x)
    for index, output in enumerate(outputs):
        check_like(f"out[{index}]" if index else "out", output, "x", x)
    _check_coefficients(coefficients, x, len(outputs) + reduced_outputs, len(history))
    if key is not None:
        check_noise(key, x.shape)


def _check_coefficients(
    coefficients: layout.Coefficients, x: Tensor, output_count: int, history_count: int
) -> None:
    if history_count > layout.MAX_HISTORY:
        raise ValueError(
            f"history must have at most {layout.MAX_HISTORY} tensors, got {history_count}."
        )
    if not 1 <= output_count <= layout.MAX_OUTPUTS:
        raise ValueError(f"A step must have 1 to {layout.MAX_OUTPUTS} outputs, got {output_count}.")
    count = layout.count_coefficients(output_count, history_count)
    if isinstance(coefficients, Tensor):
        shapes = ((count,), (1, count), (get_extent(x.shape)[0], count))
        if coefficients.dtype != torch.float64 or coefficients.shape not in shapes:
            raise ValueError(
                f"coefficients must be float64 of shape {shapes[1]} or {shapes[2]}, "
                f"got {coefficients.dtype} of shape {tuple(coefficients.shape)}."
            )
        return
    if len(coefficients) != count:
        raise ValueError(f"coefficients must have {count} entries, got {len(coefficients)}.")
    dtype = get_arithmetic_dtype(x.dtype)
    max_value = torch.finfo(dtype).max
    if not all(abs(value) <= max_value for value in coefficients):
        raise ValueError(f"A step's coefficients must be finite in {dtype}, got {coefficients}.")
    validate_integer("step", int(coefficients[layout.STEP]), STEP_LIMIT)


def check_noise(key: NoiseKey, shape: Sequence[int], probes: int = 1) -> None:
    """Raises ValueError if the Philox counter cannot index this many elements or probes."""
    if get_extent(shape)[1] > MAX_SAMPLE_ELEMENTS:
        raise ValueError(f"A sample must have at most 2^34 elements, got shape {tuple(shape)}.")
    if not 1 <= probes <= STREAM_LIMIT - key[2]:
        raise ValueError(f"probes must lie between 1 and {STREAM_LIMIT - key[2]}, got {probes}.")


def validate_coefficients(
    x: Tensor,
    *,
    positive: NamedCoefficients = None,
    non_negative: NamedCoefficients = None,
    finite: NamedCoefficients = None,
    step: int | Tensor | None = None,
) -> tuple[bool, list[Any]]:
    """Validates the named coefficients of a step on `x`.

    Values on an accelerator are not range-checked, since reading them would synchronize.

    Returns:
        Whether all values are Python numbers, and the values in the order of the parameters. If
        one value is a tensor, all are converted to float64 tensors.
    """
    check_tensor("x", x)
    groups = zip(_LOWER_BOUND_CHECKS, (positive, non_negative, finite), strict=True)
    values = [
        _validate_coefficient(name, value, requirement, x)
        for requirement, group in groups
        for name, value in (group or {}).items()
    ]
    if isinstance(step, Tensor):
        check_integers("step", step, STEP_LIMIT)
        values.append(_flatten_per_sample("step", step, x))
    elif step is not None:
        values.append(validate_integer("step", step, STEP_LIMIT))
    has_tensors = any(isinstance(value, Tensor) for value in values)
    if not has_tensors and not is_dynamo_compiling():
        return True, values
    # Multiplying keeps a number symbolic under torch.compile, where torch.tensor would specialize.
    one = torch.ones(
        (), dtype=torch.float64, device=get_float64_device(x) if has_tensors else "cpu"
    )
    return False, [v.to(one.device).double() if isinstance(v, Tensor) else one * v for v in values]


def _validate_coefficient(name: str, value: object, requirement: str, x: Tensor) -> Coefficient:
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
        value = torch.from_numpy(value.astype(np.float64))
    if isinstance(value, Tensor):
        value = _flatten_per_sample(name, value, x)
        if not (is_host_readable(value) and value.numel()):
            return value
        if value.numel() > 1 or not is_base_tensor(value):
            for extreme in value.detach().aminmax():
                _validate_coefficient(name, float(extreme), requirement, x)
            return value
    elif not isinstance(value, float | int | Real):
        raise TypeError(f"{name} must be a number or a tensor, got {type(value).__name__}.")
    number = float(value)
    if not (_LOWER_BOUND_CHECKS[requirement](number) and number < math.inf):
        raise ValueError(f"{name} must be {requirement}, got {number}.")
    return number


def _flatten_per_sample(name: str, value: Tensor, x: Tensor) -> Tensor:
    batch_size = get_extent(x.shape)[0]
    if value.is_complex():
        raise TypeError(f"{name} must be real, got dtype {value.dtype}.")
    if value.numel() == 1:
        return value.reshape(()) if value.ndim else value
    if value.numel() != batch_size or value.shape[0] != batch_size:
        raise ValueError(
            f"{name} must hold one value, or one for each of the {batch_size} samples, "
            f"got shape {tuple(value.shape)}."
        )
    return value.reshape(batch_size)
