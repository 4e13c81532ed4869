"""What the last pipeline call of each thread did."""

import threading
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from ...plan import Plan
from .call import get_denoisers

# The attribute in which a denoiser holds its plans.
ACCELERATOR = "_sdekern_accelerator"


class CallStatus(NamedTuple):
    """One pipeline call.

    Attributes:
        nfe: The number of steps at which the denoiser was evaluated, or None if the steps could
            not be observed.
        plan: The plan that replaced at least one step, or None.
        fallback_reason: Why the call, or its remaining steps, ran in full. None if a plan served
            the whole call.
    """

    nfe: int | None
    plan: Plan | None
    fallback_reason: str | None


class Status(NamedTuple):
    """The result of `get_status`.

    Attributes:
        last_call: This thread's last call of the pipeline, or of one that shares its denoiser.
            None before the first.
        plans: The plans that were passed to `accelerate`, and then those that it has learned.
    """

    last_call: CallStatus | None
    plans: list[Plan]


class _LastCalls(threading.local):
    def __init__(self) -> None:
        self.by_owner: WeakKeyDictionary[object, CallStatus | None] = WeakKeyDictionary()


_last_calls = _LastCalls()


def set_last_call(pipe: object, status: CallStatus | None) -> None:
    _last_calls.by_owner[_get_owner(pipe)] = status


def get_last_call(pipe: object) -> CallStatus | None:
    return _last_calls.by_owner.get(_get_owner(pipe))


def get_main_denoisers(pipe: object) -> list[nn.Module]:
    """The denoisers without the ControlNets, and without the wrapper of `torch.compile`."""
    modules = (module for name, module in get_denoisers(pipe).items() if "controlnet" not in name)
    return list(map(unwrap_compiled, modules))


def unwrap_compiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def _get_owner(pipe: object) -> object:
    """The denoiser, which a pipeline shares with its `from_pipe` copies."""
    return next(iter(get_main_denoisers(pipe)), pipe)
