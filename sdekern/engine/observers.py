"""What a run reports after each network call: the callback's argument and the progress bar."""

from typing import Generic, NamedTuple, TypeVar

from tqdm.auto import tqdm

_State = TypeVar("_State")


class StepInfo(NamedTuple, Generic[_State]):
    """The argument of a callback. Its tensors are copies, which the callback may keep or change.

    Attributes:
        call: The index of the network call.
        time: The network time of that call.
        x: The state that was passed to the network.
        x0: The network's prediction of clean data, before any clipping.
    """

    call: int
    time: float
    x: _State
    x0: _State


def update_progress_bar(bar: tqdm | None, position: int, call_count: int) -> tqdm:
    """Counts the network call at `position`. A new bar is opened if `bar` is None."""
    if bar is None:
        bar = tqdm(total=call_count, initial=position, unit="call", leave=False)
    bar.update()
    if position + 1 == call_count:
        bar.close()
    return bar
