"""Noise schedules: n decreasing sigmas, followed by 0.

Unlike sdekern.grids, which use float64, these round exactly as k-diffusion does: a change in the
last bit of a sigma measurably changes the noise of a Brownian tree.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

Device = torch.device | str


def get_sigmas_karras(
    n: int, sigma_min: float, sigma_max: float, rho: float = 7.0, device: Device = "cpu"
) -> Tensor:
    """Return sigmas evenly spaced in σ^(1/rho) (Karras et al. 2022).

    Args:
        n: The number of steps.
        sigma_min: The last positive sigma.
        sigma_max: The first sigma.
        rho: The exponent of the spacing.
        device: The device of the result.

    Returns:
        `n` decreasing sigmas, followed by 0.

    Raises:
        ValueError: If `n` is below 1.
    """
    start = sigma_max ** (1 / rho)
    end = sigma_min ** (1 / rho)
    return _append_zero((start + _make_linspace(0, 1, n, None) * (end - start)) ** rho).to(device)


def get_sigmas_exponential(
    n: int, sigma_min: float, sigma_max: float, device: Device = "cpu"
) -> Tensor:
    """Return sigmas evenly spaced in log σ.

    Args:
        n: The number of steps.
        sigma_min: The last positive sigma.
        sigma_max: The first sigma.
        device: The device of the result.

    Returns:
        `n` decreasing sigmas, followed by 0.

    Raises:
        ValueError: If `n` is below 1, or a sigma is not positive.
    """
    return _append_zero(_make_linspace(*_get_log_range(sigma_min, sigma_max), n, device).exp())


def get_sigmas_polyexponential(
    n: int, sigma_min: float, sigma_max: float, rho: float = 1.0, device: Device = "cpu"
) -> Tensor:
    """Return sigmas whose log σ is a power of the fraction of steps remaining.

    Args:
        n: The number of steps.
        sigma_min: The last positive sigma.
        sigma_max: The first sigma.
        rho: The exponent of the spacing.
        device: The device of the result.

    Returns:
        `n` decreasing sigmas, followed by 0.

    Raises:
        ValueError: If `n` is below 1, or a sigma is not positive.
    """
    start, end = _get_log_range(sigma_min, sigma_max)
    return _append_zero((_make_linspace(1, 0, n, device) ** rho * (start - end) + end).exp())


def get_sigmas_vp(
    n: int, beta_d: float = 19.9, beta_min: float = 0.1, eps_s: float = 1e-3, device: Device = "cpu"
) -> Tensor:
    """Return sigmas evenly spaced in the time of a VP process with linear β.

    Args:
        n: The number of steps.
        beta_d: The increase of β from time 0 to 1.
        beta_min: β at time 0.
        eps_s: The last time.
        device: The device of the result.

    Returns:
        `n` decreasing sigmas, followed by 0.

    Raises:
        ValueError: If `n` is below 1.
    """
    time = _make_linspace(1, eps_s, n, device)
    integral = beta_d * time**2 / 2 + beta_min * time
    variance = integral.exp() - 1
    # At a very small eps_s that difference rounds to zero, and a sigma must be positive.
    return _append_zero(torch.where(variance > 0, variance, integral).sqrt())


def _make_linspace(start: float, end: float, n: int, device: Device | None) -> Tensor:
    if n < 1:
        raise ValueError(f"n, the number of steps, must be at least 1, got {n}.")
    return torch.linspace(start, end, n, device=device)


def _get_log_range(sigma_min: float, sigma_max: float) -> tuple[float, float]:
    if not (sigma_min > 0 and sigma_max > 0):
        raise ValueError(f"sigma_min and sigma_max must be positive, got {sigma_min}, {sigma_max}.")
    return math.log(sigma_max), math.log(sigma_min)


def _append_zero(sigmas: Tensor) -> Tensor:
    return pad(sigmas, (0, 1))
