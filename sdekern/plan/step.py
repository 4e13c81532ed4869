"""The entries of a plan: one kernel launch, and the functions that run before it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

# The weights of one kernel output, on (x, network output, clamped x0, noise, *buffers read).
OutputWeights = tuple[float, ...]


class Stage(NamedTuple):
    """A function that the kernel cannot compute. Its result goes to the history buffer `write`.

    It gets one tensor for each of `lines`, then the buffers `stored`. As `extra=` it gets the
    network's variance channels, or the difference of the branches of guidance if the plan reads it.
    """

    function: Callable[..., Tensor]
    reads: tuple[int, ...]
    lines: tuple[OutputWeights, ...]
    noisy: bool
    write: int
    stored: tuple[int, ...] = ()


class Step(NamedTuple):
    """One kernel launch. Its first output is the next state, and the others go to `writes`."""

    lines: tuple[OutputWeights, ...]
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    x0: tuple[float, float] = (0.0, 0.0)  # the predicted x0, as weights on (x, network output)
    bound: float = 0.0  # x0 is clamped to ±bound, unless it is 0
    noisy: bool = False
    stages: tuple[Stage, ...] = ()
