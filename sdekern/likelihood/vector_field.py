"""The network as the likelihood ODE evaluates it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._util import flatten_samples
from ..model.network import BoundNetwork, interpolate_v


class FieldProperties(NamedTuple):
    """The results of probing a network."""

    dtype: torch.dtype  # of the network's input
    rounding: float  # the network's relative precision
    autodiff: str  # a setting that gives the complete Jacobian
    prediction: str  # of the VectorField
    slope_table: Tensor | None = None  # for a network that accepts only integer times
    shares_time: bool = False  # whether one sample's time affects another sample's output


@dataclass(frozen=True)
class VectorField:
    """The output of a bound network as a function of time and state."""

    network: BoundNetwork
    properties: FieldProperties

    def __call__(self, time: Tensor, x: Tensor) -> Tensor:
        """Return the output. `time` has one value, or one for each sample."""
        dtype = self.properties.dtype
        table = self.properties.slope_table
        # The network may modify its arguments in place.
        time = time.expand(len(x)).to(x.dtype, copy=True)
        x = self.network.project(x)
        if table is not None:
            return interpolate_v(self.network, table, x.clone(), time, dtype)
        return self.network(x.to(dtype, copy=True), time)[0]

    @torch.no_grad()
    def select_if_equal(
        self, index: Tensor, time: Tensor, x: Tensor, out: Tensor
    ) -> "VectorField | None":
        """Return the field for the samples at `index`, if it reproduces their part of `out`.

        A network that closes over per-sample conditioning does not.
        """
        try:
            with torch.enable_grad():
                field = VectorField(self.network.select_samples(index), self.properties)
            actual = field(time[index], x[index])
        except Exception:  # the network may raise any type for a smaller batch
            return None
        expected = out[index].to(x.dtype)
        tolerance = self.properties.rounding**0.5 / 8 * flatten_samples(expected).norm(dim=1)
        return (
            field if (flatten_samples(actual - expected).norm(dim=1) <= tolerance).all() else None
        )
