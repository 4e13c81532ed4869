"""Gradient checkpointing of network calls that contain their own backward passes."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

Result = TypeVar("Result")


class Checkpointer:
    """Stores the saved tensors of one call at a time, and recomputes any other call's on demand.

    `torch.utils.checkpoint` would recompute the call for every backward pass inside it.
    """

    def __init__(self) -> None:
        self._current_function: object = None
        self._saved_tensors: list[Tensor] = []

    def __call__(self, function: Callable[[], Result], device: torch.device) -> Result:
        """Return `function()`, which must run the same operations each time."""
        autocast_dtype = torch.get_autocast_dtype(device.type)
        is_autocast = torch.is_autocast_enabled(device.type)

        def run_function() -> Result:
            self._reset_storage(function)
            # A cached cast would be saved by the first run and not by the second.
            autocast = torch.autocast(device.type, autocast_dtype, is_autocast, cache_enabled=False)
            with torch.enable_grad(), autocast, saved_tensors_hooks(pack_tensor, unpack_tensor):
                return function()

        def pack_tensor(tensor: Tensor) -> int:
            self._saved_tensors.append(tensor.detach())
            return len(self._saved_tensors) - 1

        def unpack_tensor(index: int) -> Tensor:
            if self._current_function is not function:
                run_function()
            return self._saved_tensors[index]

        result = run_function()
        self._reset_storage(None)
        return result

    def _reset_storage(self, function: object) -> None:
        self._current_function = function
        self._saved_tensors = []
