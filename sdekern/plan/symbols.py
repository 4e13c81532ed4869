"""Symbolic weighted sums. A solver is arithmetic on these, and never accesses a tensor."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any


class Linear:
    """Σ weight·symbol, in float64."""

    __slots__ = ("weights",)
    __array_ufunc__ = None  # so that numpy scalars defer to __rmul__

    def __init__(self, weights: Mapping[Any, float]) -> None:
        self.weights = weights

    @classmethod
    def of(cls, symbol: Hashable) -> "Linear":
        return cls({symbol: 1.0})

    def __add__(self, other: "Linear") -> "Linear":
        weights = dict(self.weights)
        for symbol, weight in other.weights.items():
            weights[symbol] = weights.get(symbol, 0.0) + weight
        return Linear(weights)

    def __sub__(self, other: "Linear") -> "Linear":
        return self + other * -1.0

    def __mul__(self, factor: float) -> "Linear":
        factor = float(factor)
        if not factor:
            return ZERO
        return Linear({symbol: weight * factor for symbol, weight in self.weights.items()})

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Linear":
        return self * (1 / divisor)

    def get_weights(self, symbols: Iterable[Hashable]) -> tuple[float, ...]:
        """Returns the weights of `symbols`, in order."""
        return tuple(self.weights.get(symbol, 0.0) for symbol in symbols)


ZERO = Linear({})


def weighted_sum(weights: Iterable[float], terms: Iterable[Linear]) -> Linear:
    return sum((term * weight for weight, term in zip(weights, terms, strict=True)), ZERO)
