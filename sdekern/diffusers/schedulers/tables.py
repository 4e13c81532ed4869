"""Reads a scheduler's tables as Python numbers, without synchronizing with a device.

Pipelines replace these tensors and edit them in place, so the cache detects both. While
torch.compile traces, entries stay tensors although they are annotated as numbers, and code that
needs their values becomes one operator in the graph. A compiled step therefore equals the eager
one, also after the tables change.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling

from ..._util.sigmas import check_constant
from ..._util.torch_private import get_version, is_eager

Table = Sequence[float]
Timestep = float | Tensor
Function = TypeVar("Function", bound=Callable[..., object])

_VIEWABLE_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


class HostTable:
    """`values` is a view of the table if the host can read its memory, and otherwise a copy."""

    __slots__ = ("address", "device", "dtype", "source", "stride", "values", "version")

    def __init__(self, name: str, source: Tensor | Table | float) -> None:
        table = source if isinstance(source, Tensor) else torch.as_tensor(source)
        check_constant(f"The scheduler's {name}", table)
        if unpack_dual(table).tangent is not None:
            raise ValueError(
                f"scheduler.{name} has a tangent, but fused steps treat noise levels as constants. "
                "Use the diffusers scheduler to differentiate a schedule."
            )
        self.address = _get_address(table)
        self.device = table.get_device()
        self.dtype = table.dtype
        self.stride = table.itemsize * ((table.stride(0) if table.ndim else 1) or 1)
        is_view = (
            table.is_cpu
            and table.dtype in _VIEWABLE_DTYPES
            and not table.requires_grad
            and is_eager()
        )
        self.values: Table = (
            table.numpy().reshape(-1).data if is_view else table.reshape(-1).tolist()
        )
        self.version = None if is_view else get_version(table)
        # Without an address or a version counter an edit is undetectable, so this is not reused.
        self.source = table if self.address and (is_view or self.version is not None) else None

    def position(self, timestep: Timestep) -> int | None:
        """Return the index of `timestep` if it is a view of this table, as in a loop over it."""
        if type(timestep) is Tensor and timestep.dtype is self.dtype and timestep.numel() == 1:
            index = (_get_address(timestep) - self.address) // self.stride
            if self.address and 0 <= index < len(self.values):
                return index if timestep.get_device() == self.device else None
        return None

    def find(self, timestep: Timestep) -> tuple[float, int | None]:
        """Return `timestep` as a number, and its index if it is a view of this table."""
        index = self.position(timestep)
        if index is not None:
            return self.values[index], index
        if isinstance(timestep, Tensor) and timestep.numel() != 1:
            raise ValueError(
                f"step takes one timestep for the whole batch, got shape {tuple(timestep.shape)}."
            )
        return timestep.item() if hasattr(timestep, "item") else timestep, None


class TracedTable:
    """Replaces a `HostTable` under torch.compile, where entries stay tensors."""

    def __init__(self, name: str, source: Tensor | Table | float) -> None:
        self.values = torch.as_tensor(source).reshape(-1)
        check_constant(f"The scheduler's {name}", self.values)

    def position(self, timestep: Timestep) -> None:
        return None

    def find(self, timestep: Timestep) -> tuple[Timestep, None]:
        return timestep.reshape(()) if isinstance(timestep, Tensor) else timestep, None


class HostTables(dict[str, HostTable]):
    """Caches one scheduler's tables by name. A deep copy or a pickle starts empty."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def get_table(self, name: str, source: Tensor) -> HostTable:
        if is_dynamo_compiling():
            return TracedTable(name, source)  # type: ignore[return-value]
        table = self.get(name)
        if (
            table is None
            or table.source is not source
            or table.address != source.data_ptr()
            or (table.version is not None and table.version != get_version(source))
        ):
            table = self[name] = HostTable(name, source)
        return table


def find_index(values: Table, time: float) -> int | None:
    # In an evenly spaced table, interpolation finds the index in constant time.
    if extent := values[-1] - values[0]:
        guess = round((time - values[0]) / extent * (len(values) - 1))
        if 0 <= guess < len(values) and values[guess] == time:
            return guess
    return next((n for n, entry in enumerate(values) if entry == time), None)


def _get_address(tensor: Tensor) -> int:
    try:
        return tensor.data_ptr()
    except RuntimeError:  # torch.func's wrappers have no memory of their own
        return 0


def on_host(function: Function, *shape: int) -> Function:
    """Wrap a pure function of numbers. While traced, it maps tensors to a tensor of `shape`."""
    if is_dynamo_compiling():
        return partial(_defer_call, get_qualified_name(function), shape)  # type: ignore[return-value]
    return function


def get_qualified_name(function: Callable[..., object]) -> str:
    return f"{function.__module__}:{function.__name__}"


@torch.compiler.allow_in_graph
def _defer_call(function: str, shape: tuple[int, ...], *arguments: object) -> Tensor:
    tensors: list[Tensor] = []

    def extract_tensor(value: Any) -> dict[str, int]:
        dtype = torch.float64 if isinstance(value, torch.SymFloat) else torch.int64
        is_tensor = isinstance(value, Tensor)
        tensors.append(value if is_tensor else torch.full((), value, dtype=dtype, device="cpu"))
        return {"tensor": len(tensors) - 1}

    return _call_on_host(function, shape, json.dumps(arguments, default=extract_tensor), tensors)


@torch.library.custom_op("sdekern::on_host", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _call_on_host(function: str, shape: list[int], arguments: str, tensors: list[Tensor]) -> Tensor:
    numbers = json.loads(arguments, object_hook=lambda entry: tensors[entry["tensor"]].tolist())
    result = resolve_name(function)(*_convert_to_tuples(numbers))
    return torch.tensor(result, dtype=torch.float64, device="cpu")


_call_on_host.register_fake(
    lambda _, shape, *__: torch.empty(shape, dtype=torch.float64, device="cpu")
)


def _convert_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list) else value
