"""Errors for failed samples, read-only attributes and missing optional dependencies."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from torch import Tensor

_MAX_LISTED_SAMPLES = 10


class SampleError(FloatingPointError, RuntimeError):
    """Some samples of a batch failed. The other samples in `result` are valid.

    Attributes:
        reason: The message, without the hint for Python callers.
        positions: The batch indices of the failed samples.
        ids: The sample ids of the failed samples.
        result: What the call would have returned, for the full batch.
    """

    def __init__(self, reason: str, positions: list[int], ids: list[int], result: Any) -> None:
        super().__init__(reason, positions, ids, result)
        self.reason = reason
        self.positions = positions
        self.ids = ids
        self.result = result

    def __str__(self) -> str:
        return f"{self.reason} The full batch is in this error's .result."


def make_sample_error(
    problem: str, positions: Sequence[int], batch_ids: int | Tensor, result: object, hint: str = ""
) -> SampleError:
    """Builds a SampleError. `batch_ids` is the batch's first sample id, or all of its ids."""
    indices = list(positions)
    if isinstance(batch_ids, Tensor):
        ids = batch_ids[indices].tolist()
    else:
        ids = [batch_ids + index for index in indices]
    listed = ", ".join(
        f"{index}" if index == sample_id else f"{index} (id {sample_id})"
        for index, sample_id in zip(indices[:_MAX_LISTED_SAMPLES], ids, strict=False)
    )
    if len(indices) > _MAX_LISTED_SAMPLES:
        listed += f" and {len(indices) - _MAX_LISTED_SAMPLES} more"
    reason = f"{'Samples' if len(indices) > 1 else 'Sample'} {listed} {problem}. {hint}"
    return SampleError(reason.strip(), indices, ids, result)


def make_read_only(hint: str) -> Any:
    """A class attribute that raises on assignment, for settings that it would not change."""

    def reject_assignment(instance: object, value: object) -> NoReturn:
        cls = type(instance)
        names = [name for name in dir(cls) if getattr(cls, name, None) is attribute]
        subject = f"{cls.__name__}.{', .'.join(names)} {'are' if names[1:] else 'is'}"
        raise AttributeError(f"{subject} read-only; {hint}.")

    attribute = property(fset=reject_assignment)
    return attribute


def import_optional(module: str, extra: str) -> Any:
    """Imports `module`, or raises an error that says how to install sdekern's `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This feature needs {error.name}, which is in sdekern's '{extra}' extra. "
            f'In a clone of sdekern, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
