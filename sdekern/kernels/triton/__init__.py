"""The `triton` back end."""

from collections.abc import Callable
from types import SimpleNamespace

import triton

from .common import INTERPRETED
from .fill import launch_fill
from .step import StepLauncher
from .sums import launch_moments, launch_trace

_KERNEL_NAMES = ("step", "moments", "fill", "trace")


class TritonBackend:
    """`validators` has the C++ extension's operand checks, which the fast path needs.

    Each returns whether the kernel of the same name can run on its arguments as they are.
    """

    name = "triton"
    description = f"Triton {triton.__version__}" + (", interpreted" if INTERPRETED else "")

    def __init__(self, validators: object = None) -> None:
        self.step = StepLauncher().launch
        self.moments = launch_moments
        self.fill = launch_fill
        self.trace = launch_trace
        self.fast_path = validators and SimpleNamespace(
            **{
                name: _add_validation(getattr(validators, name), getattr(self, name))
                for name in _KERNEL_NAMES
            }
        )


def _add_validation(
    validator: Callable[..., bool], kernel: Callable[..., bool]
) -> Callable[..., bool]:
    return lambda *operands: validator(*operands) and kernel(*operands)
