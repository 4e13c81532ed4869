"""Detects outputs that overlap other operands in memory."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
from torch import Tensor


def check_writable(
    name: str, output: Tensor, operands: Sequence[Tensor], *, allow_in_place: bool
) -> None:
    """Raises ValueError if `output` overlaps itself or one of `operands`.

    With `allow_in_place`, `output` may be the same view as an operand.
    """
    if _overlaps_itself(output):
        raise ValueError(
            f"{name} overlaps itself in memory: it has shape {tuple(output.shape)} and strides "
            f"{output.stride()}. Pass a tensor that is not expanded."
        )
    for operand in operands:
        in_place = allow_in_place and _is_same_view(output, operand)
        if not in_place and _shares_memory(output, operand):
            alternative = ", or the input tensor itself" if allow_in_place else ""
            raise ValueError(
                f"{name} overlaps another operand in memory. Pass a separate tensor{alternative}."
            )


def _overlaps_itself(tensor: Tensor) -> bool:
    max_offset = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= max_offset:
            return tensor.numel() > 0
        max_offset += stride * (size - 1)
    return False


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    dimensions = zip(a.shape, a.stride(), b.stride(), strict=False)
    return (a.data_ptr(), a.itemsize) == (b.data_ptr(), b.itemsize) and all(
        size == 1 or a_stride == b_stride for size, a_stride, b_stride in dimensions
    )


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    if not (a.numel() and b.numel()):
        return False
    if a.data_ptr() >= _get_end_address(b) or b.data_ptr() >= _get_end_address(a):
        return False
    # Interleaved views, such as two halves of the channels, share an address range but no element.
    return np.shares_memory(_make_address_view(a), _make_address_view(b))


def _get_end_address(tensor: Tensor) -> int:
    dimensions = zip(tensor.stride(), tensor.shape, strict=True)
    max_offset = sum(stride * (size - 1) for stride, size in dimensions)
    return tensor.data_ptr() + tensor.itemsize * (1 + max_offset)


def _make_address_view(tensor: Tensor) -> np.ndarray:
    """An array over the same addresses, on any device. It must not be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
