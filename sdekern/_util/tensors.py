"""Batch views, tensor predicates, and a recorder of the tensors that a function reads."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, empty_like
from torch.overrides import TorchFunctionMode

from .torch_private import disable_compilation, is_eager, tree_leaves

_Result = TypeVar("_Result")


def broadcast_per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Shapes one value for each sample so that it broadcasts against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def flatten_samples(x: Tensor) -> Tensor:
    return x.flatten(1) if x.ndim > 1 else x[:, None]


def find_non_finite_samples(x: Tensor) -> list[int]:
    """The batch indices of the samples that contain NaN or infinity."""
    return (~flatten_samples(x).isfinite()).any(1).nonzero().flatten().tolist()


def allocate_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    # Parsing the keyword costs a tenth of a small step.
    return empty_like(like) if like.dtype is dtype else empty_like(like, dtype=dtype)


def record_tensor_reads(run: Callable[[], _Result]) -> tuple[_Result, list[Tensor]]:
    """Returns the result of `run`, and the tensors that it read but did not create."""
    with disable_compilation(), _TensorRecorder() as recorder:
        return run(), recorder.external_tensors


class _TensorRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.external_tensors: list[Tensor] = []
        self._visited: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.external_tensors += self._visit_tensors((args, kwargs))
        result = func(*args, **(kwargs or {}))
        self._visit_tensors(result)
        return result

    def _visit_tensors(self, values: object) -> list[Tensor]:
        new = [
            x for x in tree_leaves(values) if isinstance(x, Tensor) and id(x) not in self._visited
        ]
        self._visited.update((id(tensor), tensor) for tensor in new)
        return new


def is_base_tensor(tensor: Tensor) -> bool:
    """Whether a kernel may read this tensor's memory without losing a gradient or a subclass."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (
        tensor.is_meta or (tensor.requires_grad and torch.is_grad_enabled())
    )


def are_base_tensors(values: Iterable[object]) -> bool:
    return is_eager() and all(
        is_base_tensor(value) for value in values if isinstance(value, Tensor)
    )


def is_host_readable(tensor: Tensor) -> bool:
    """Whether the host can read the values without synchronizing or breaking a trace."""
    return is_eager() and tensor.is_cpu


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def get_float64_device(x: Tensor) -> torch.device:
    """The device of the coefficient tables for `x`. MPS has no float64."""
    return torch.device("cpu") if x.is_mps else x.device
