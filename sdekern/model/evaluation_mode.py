"""A context manager that puts modules in evaluation mode, safely across threads."""

import threading
from collections.abc import Iterable

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._util.torch_private import list_modules

# For each module, the number of active contexts, in any thread, that disable its training mode.
_context_counts: dict[nn.Module, int] = {}
_lock = threading.Lock()


class EvaluationMode:
    """In training mode, dropout makes the ODE random and BatchNorm overwrites its statistics.

    Only the flags change: an overridden `train()` may merge weights or freeze parameters.
    """

    __slots__ = ("_is_traced", "_modules", "_roots")

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self._roots = roots

    def __enter__(self) -> None:
        modules = list_modules(self._roots)
        self._is_traced = is_dynamo_compiling()  # which cannot trace a lock
        if self._is_traced:
            self._modules = [module for module in modules if module.training]
            for module in self._modules:
                module.training = False
            return
        with _lock:
            # A frozen TorchScript module has no flag.
            self._modules = [
                m for m in modules if getattr(m, "training", False) or m in _context_counts
            ]
            for module in self._modules:
                _context_counts[module] = _context_counts.get(module, 0) + 1
                _set_training(module, False)

    def __exit__(self, *_: object) -> None:
        if self._is_traced:
            for module in self._modules:
                module.training = True
        elif self._modules:
            with _lock:
                for module in self._modules:
                    _context_counts[module] -= 1
                    if not _context_counts[module]:
                        _set_training(module, True)
                        del _context_counts[module]


def _set_training(module: nn.Module, training: bool) -> None:
    # nn.Module's __setattr__ is as slow as a small layer.
    attributes = module.__dict__
    if "training" in attributes:
        attributes["training"] = training
    else:
        module.training = training
