"""Converts user-supplied numbers to Python and numpy values, with errors that name the argument."""

import math
from numbers import Integral

import numpy as np
from torch import Tensor


def to_array(name: str, values: object) -> np.ndarray:
    """Returns `values` as a float64 array, which may share memory with them."""
    if isinstance(values, Tensor):
        values = values.numpy(force=True) if values.itemsize > 2 else values.tolist()
    try:
        if values is None or isinstance(values, str):
            raise TypeError
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{name} must be a number or an array of numbers, got {values!r:.80}."
        ) from None


def to_number(name: str, value: object) -> float:
    """Returns `value` as a Python number."""
    if isinstance(value, int | float):
        return value
    array = to_array(name, value)
    if array.size != 1:
        raise TypeError(f"{name} must be a single number, got shape {array.shape}.")
    return int(value) if isinstance(value, Integral) else array.item()


def convert_fields(instance: object, *names: str) -> None:
    """Converts these fields of a frozen dataclass to Python numbers.

    Such instances are cache keys, and a tensor field would be hashed by identity.
    """
    for name in names:
        value = getattr(instance, name)
        if not isinstance(value, int | float):
            object.__setattr__(instance, name, to_number(name, value))


def validate_range(name: str, value: float, *, positive: bool = False) -> None:
    """Raises unless `value` is finite and non-negative, or positive with `positive`."""
    if not (0 <= value < math.inf and (value or not positive)):
        raise ValueError(f"{name} must be finite and {'>' if positive else '>='} 0, got {value}.")
