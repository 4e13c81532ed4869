"""Evaluates the processes' numpy formulas on a tensor of times, with no device read."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from .._util.torch_private import get_version


class DeviceCache:
    """A cache of constants, uploaded once to each device. It is empty after unpickling."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, tuple[object, int | None, Tensor]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return DeviceCache, ()

    def get_like(self, x: Tensor, source: Tensor | np.ndarray) -> Tensor:
        """Returns `source` on the device and in the dtype of `x`."""
        if isinstance(source, Tensor) and (source.device == x.device or source.requires_grad):
            return source.to(x)
        key = id(source), x.device, x.dtype
        version = get_version(source) if isinstance(source, Tensor) else None
        if key not in self._copies or self._copies[key][1] != version:
            with torch.inference_mode(False):
                value = source if isinstance(source, Tensor) else torch.tensor(source, device="cpu")
                # Only an upload is safe without synchronization.
                copy = value.to(x.dtype).to(x.device, non_blocking=value.is_cpu)
                self._copies[key] = source, version, copy  # the reference prevents reuse of its id
        return self._copies[key][2]


class TensorArray(NDArrayOperatorsMixin):
    """Dispatches numpy functions to their torch counterparts on the 1-D `tensor`."""

    def __init__(self, tensor: Tensor, copies: DeviceCache) -> None:
        self.tensor = tensor
        self._copies = copies

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object) -> "TensorArray":
        return self.__array_function__(ufunc, (), inputs, {})

    def __array_function__(
        self, function: Callable[..., object], types: object, inputs: Sequence[object], _: object
    ) -> "TensorArray":
        counterpart = _TORCH_COUNTERPARTS.get(function) or getattr(torch, function.__name__)
        return TensorArray(counterpart(*map(self._as_tensor, inputs)), self._copies)

    def _as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, TensorArray):
            return value.tensor
        if np.ndim(value):
            return self._copies.get_like(self.tensor, value)
        return self.tensor.new_full((), value)


def _interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    x = x.clamp(knots[0], knots[-1])
    left = (torch.searchsorted(knots, x, right=True) - 1).clamp(max=len(knots) - 2)
    fraction = (x - knots.gather(0, left)) / (knots.gather(0, left + 1) - knots.gather(0, left))
    return torch.lerp(values.gather(0, left), values.gather(0, left + 1), fraction)


_TORCH_COUNTERPARTS: dict[object, Callable[..., Tensor]] = {
    np.interp: _interpolate,
    np.power: torch.pow,
}
