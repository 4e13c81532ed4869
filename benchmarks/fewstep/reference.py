"""Converged ODE solutions, by an integrator that shares no code with the measured solvers."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

Network = Callable[[Tensor, Tensor], Tensor]
ORDER = 4


def _integrate_adams_bashforth(
    slope: Callable[[Tensor, float], Tensor], x: Tensor, nodes: np.ndarray
) -> Tensor:
    """Integrate dx = slope(x, s) ds through `nodes`, then take one Euler step to s = 0."""
    slopes: list[Tensor] = []
    for i, (start, end) in enumerate(pairwise(nodes)):
        slopes = [slope(x, start), *slopes[: ORDER - 1]]
        past = (nodes[i::-1][: len(slopes)] - start) / (end - start)
        for j, value in enumerate(slopes):
            others = np.delete(past, j)
            lagrange = Polynomial.fromroots(others) if len(others) else Polynomial([1.0])
            x = x + float((end - start) * lagrange.integ()(1.0) / lagrange(past[j])) * value
    return x - float(nodes[-1]) * slope(x, nodes[-1])


def _call_network(net: Network, x: Tensor, t: float) -> Tensor:
    return net(x.float(), torch.full((len(x),), t)).double()


def solve_discrete_vp(net: Network, betas: np.ndarray, noise: Tensor, calls: int) -> Tensor:
    """Solve for a noise-predicting network, from the last training index down to clean data."""
    signal = np.cumprod(1 - betas)
    ratios = np.sqrt((1 - signal) / signal)

    def slope(x: Tensor, ratio: float) -> Tensor:
        t = np.interp(np.log(ratio), np.log(ratios), np.arange(len(ratios)))
        return _call_network(net, x / float(np.hypot(1, ratio)), float(t))

    nodes = np.linspace(ratios[-1] ** (1 / 7), ratios[0] ** (1 / 7), calls) ** 7
    return _integrate_adams_bashforth(
        slope, noise.double() / float(np.sqrt(signal[-1])), nodes
    ).float()


def solve_flow(net: Network, noise: Tensor, calls: int) -> Tensor:
    """Solve for a velocity-predicting network, from t = 1 down to clean data."""
    nodes = np.linspace(1, 0, calls + 1)[:-1]
    return _integrate_adams_bashforth(
        lambda x, t: _call_network(net, x, float(t)), noise.double(), nodes
    ).float()
