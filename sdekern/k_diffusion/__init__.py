"""The functions of `k_diffusion.sampling`, with one kernel launch after each network call.

Front ends replace `default_noise_sampler` and `BrownianTreeNoiseSampler` in this module, so the
samplers that look them up are defined here.
"""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from .. import likelihood, solvers
from ..model import Model
from ..processes import VE
from .loop import Callback, Denoiser, ExtraArgs, Request, run_solver
from .noise import BrownianTreeNoiseSampler, NoiseSampler, default_noise_sampler
from .sigmas import (
    get_sigmas_exponential,
    get_sigmas_karras,
    get_sigmas_polyexponential,
    get_sigmas_vp,
)

__all__ = [
    "BrownianTreeNoiseSampler",
    "default_noise_sampler",
    "get_sigmas_exponential",
    "get_sigmas_karras",
    "get_sigmas_polyexponential",
    "get_sigmas_vp",
    "log_likelihood",
    "sample_dpm_2",
    "sample_dpm_2_ancestral",
    "sample_dpmpp_2m",
    "sample_dpmpp_2m_sde",
    "sample_dpmpp_2s_ancestral",
    "sample_dpmpp_3m_sde",
    "sample_dpmpp_sde",
    "sample_euler",
    "sample_euler_ancestral",
    "sample_heun",
    "sample_lms",
]


@dataclass(frozen=True, kw_only=True)
class _DPM2Ancestral(solvers.DPM2Ancestral):
    adds_noise_at_clean = False  # k-diffusion adds no noise where it falls back to Euler


@dataclass(frozen=True, kw_only=True)
class _DPMPP2MHeun(solvers.DPMPP2M):
    midpoint = False


@dataclass(frozen=True, kw_only=True)
class _DPMPP3M(solvers.DPMPP3M):
    curvature = 0.5
    max_extrapolation = inf


def _run_with_churn(
    request: Request,
    solver_class: type[solvers.Euler],
    s_churn: float,
    churn_range: tuple[float, float],
    s_noise: float,
) -> Tensor:
    if not s_churn > 0:
        return run_solver(request, solver_class(), has_early_slope=True)
    # k-diffusion compares the sigmas with the range in the sigmas' dtype.
    dtype = torch.result_type(torch.as_tensor(request.sigmas), 1.0)
    low, high = torch.tensor(churn_range, dtype=dtype).tolist()
    solver = solver_class(churn=float(s_churn), churn_range=(low, high))
    return run_solver(
        request, solver, s_noise, lambda *_: torch.randn_like(request.x), has_early_slope=True
    )


def _run_ancestral(
    request: Request, solver: solvers.Solver, s_noise: float, noise_sampler: NoiseSampler | None
) -> Tensor:
    if noise_sampler is None:
        noise_sampler = default_noise_sampler(request.x)
    return run_solver(request, solver, s_noise, noise_sampler)


def _run_sde(
    request: Request, solver: solvers.Solver, s_noise: float, noise_sampler: NoiseSampler | None
) -> Tensor:
    if noise_sampler is None:
        sigmas = torch.as_tensor(request.sigmas)
        if len(positive := sigmas[sigmas > 0]):
            noise_sampler = BrownianTreeNoiseSampler(request.x, positive.min(), positive.max())
    return run_solver(request, solver, s_noise, noise_sampler)


def sample_euler(
    model: Denoiser,
    x: Tensor,
    sigmas: Tensor,
    extra_args: ExtraArgs | None = None,
    callback: Callback | None = None,
    disable: bool | None = None,
    s_churn: float = 0.0,
    s_tmin: float = 0.0,
    s_tmax: float = inf,
    s_noise: float = 1.0,
) -> Tensor:
    """Sample with Euler's method.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The noisy samples at `sigmas[0]`.
        sigmas: The noise levels, with 0 only at the end.
        extra_args: Keyword arguments for `model`.
        callback: Called at each step with a dict of x, i, sigma, sigma_hat and denoised.
        disable: Hide the progress bar.
        s_churn: The total amount of churn. 0 adds no noise.
        s_tmin: The lowest sigma with churn.
        s_tmax: The highest sigma with churn.
        s_noise: A factor on the added noise.

    Returns:
        The samples at `sigmas[-1]`.

    Raises:
        ValueError: If `sigmas` or an option is invalid.
        OverflowError: If a float16 sample overflows.
    """
    request = Request(model, x, sigmas, extra_args, callback, disable)
    return _run_with_churn(request, solvers.Euler, s_churn, (s_tmin, s_tmax), s_noise)


def sample_heun(
    model: Denoiser,
    x: Tensor,
    sigmas: Tensor,
    extra_args: ExtraArgs | None = None,
    callback: Callback | None = None,
    disable: bool | None = None,
    s_churn: float = 0.0,
    s_tmin: float = 0.0,
    s_tmax: float = inf,
    s_noise: float = 1.0,
) -> Tensor:
    """Sample with Heun's method.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The noisy samples at `sigmas[0]`.
        sigmas: The noise levels, with 0 only at the end.
        extra_args: Keyword arguments for `model`.
        callback: Called at each step with a dict of x, i, sigma, sigma_hat and denoised.
        disable: Hide the progress bar.
        s_churn: The total amount of churn. 0 adds no noise.
        s_tmin: The lowest sigma with churn.
        s_tmax: The highest sigma with churn.
        s_noise: A factor on the added noise.

    Returns:
        The samples at `sigmas[-1]`.

    Raises:
        ValueError: If `sigmas` or an option is invalid.
        OverflowError: If a float16 sample overflows.
    """
    request = Request(model, x, sigmas, extra_args, callback, disable)
    return _run_with_churn(request, solvers.Heun, s_churn, (s_tmin, s_tmax), s_noise)


def sample_dpm_2(
    model: Denoiser,
    x: Tensor,
    sigmas: Tensor,
    extra_args: ExtraArgs | None = None,
    callback: Callback | None = None,
    disable: bool | None = None,
    s_churn: float = 0.0,
    s_tmin: float = 0.0,
    s_tmax: float = inf,
    s_noise: float = 1.0,
) -> Tensor:
    """Sample with second-order DPM-Solver.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The noisy samples at `sigmas[0]`.
        sigmas: The noise levels, with 0 only at the end.
        extra_args: Keyword arguments for `model`.
        callback: Called at each step with a dict of x, i, sigma, sigma_hat and denoised.
        disable: Hide the progress bar.
        s_churn: The total amount of churn. 0 adds no noise.
        s_tmin: The lowest sigma with churn.
        s_tmax: The highest sigma with churn.
        s_noise: A factor on the added noise.

    Returns:
        The samples at `sigmas[-1]`.

    Raises:
        ValueError: If `sigmas` or an option is invalid.
        OverflowError: If a float16 sample overflows.
    """
    request = Request(model, x, sigmas, extra_args, callback, disable)
    return _run_with_churn(request, solvers.DPM2, s_churn, (s_tmin, s_tmax), s_noise)


def sample_lms(
    model: Denoiser,
    x: Tensor,
    sigmas: Tensor,
    extra_args: ExtraArgs | None = None,
    callback: Callback | None = None,
    disable: bool | None = None,
    order: int = 4,
) -> Tensor:
    """Sample with the Adams-Bashforth method.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The noisy samples at `sigmas[0]`.
        sigmas: The noise levels, with 0 only at the end.
        extra_args: Keyword arguments for `model`.
        callback: Called at each step with a dict of x, i, sigma, sigma_hat and denoised.
        disable: Hide the progress bar.
        order: The number of slopes in each step, at most 13.

    Returns:
        The samples at `sigmas[-1]`.

    Raises:
        ValueError: If `sigmas` or an option is invalid.
        OverflowError: If a float16 sample overflows.
    """
    request = Request(model, x, sigmas, extra_args, callback, disable)
    return run_solver(request, solvers.LMS(terms=order), has_early_slope=True)


def sample_dpmpp_2m(
    model: Denoiser,
    x: Tensor,
    sigmas: Tensor,
    extra_args: ExtraArgs | None = None,
    callback: Callback | None = None,
    disable: bool | None = None,
) -> Tensor:
    """Sample with second-order multistep DPM-Solver++.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The noisy samples at `sigmas[0]`.
        sigmas: The noise levels, with 0 only at the end.
        extra_args: Keyword arguments for `model`.
        callback: Called at each step with a dict of x, i, sigma, sigma_hat and denoised.
        disable: Hide the progress bar.

    Returns:
        The samples at `sigmas[-1]`.

    Raises:
        ValueError: If `sigmas` is invalid.
        OverflowError: If a float16 sample overflows.

    Examples:
        >>> sigmas = get_sigmas_karras(20, 0.01, 80.0)
        >>> denoiser = lambda x, sigma: x / (1 + sigma[:, None] ** 2)
        >>> sample_dpmpp_2m(denoiser, 80 * torch.randn(4, 8), sigmas, disable=True).shape
        torch.Size([4, 8])
    """
    request = Request(model, x, sigmas, extra_args, callback, disable)
    return run_solver(request, solvers.DPMPP2M())


def sample_euler_ancestral(
    model: Denoiser,
    x: Tensor,
    sigmas: Tensor,
    extra_args: ExtraArgs | None = None,
    callback: Callback | None = None,
    disable: bool | None = None,
    eta: float = 1.0,
    s_noise: float = 1.0,
    noise_sampler: NoiseSampler | None = None,
) -> Tensor:
    """Sample with ancestral Euler steps.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The noisy samples at `sigmas[0]`.
        sigmas: The noise levels, with 0 only at the end.
        extra_args: Keyword arguments for `model`.
        callback: Called at each step with a dict of x, i, sigma, sigma_hat and denoised.
        disable: Hide the progress bar.
        eta: The amount of noise injected at each step. 0 is deterministic.
        s_noise: A factor on the added noise.
        noise_sampler: Maps `(sigma, sigma_next)` to standard normal noise.

    Returns:
        The samples at `sigmas[-1]`.

    Raises:
        ValueError: If `sigmas` or an option is invalid.
        OverflowError: If a float16 sample overflows.
    """
    request = Request(model, x, sigmas, extra_args, callback, disable)
    return _run_ancestral(request, solvers.EulerAncestral(eta=float(eta)), s_noise, noise_sampler)


def sample_dpm_2_ancestral(
    model: Denoiser,
    x: Tensor,
    sigmas: Tensor,
    extra_args: ExtraArgs | None = None,
    callback: Callback | None = None,
    disable: bool | None = None,
    eta: float = 1.0,
    s_noise: float = 1.0,
    noise_sampler: NoiseSampler | None = None,
) -> Tensor:
    """Sample with ancestral second-order DPM-Solver steps.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The noisy samples at `sigmas[0]`.
        sigmas: The noise levels, with 0 only at the end.
        extra_args: Keyword arguments for `model`.
        callback: Called at each step with a dict of x, i, sigma, sigma_hat and denoised.
        disable: Hide the progress bar.
        eta: The amount of noise injected at each step. 0 is deterministic.
        s_noise: A factor on the added noise.
        noise_sampler: Maps `(sigma, sigma_next)` to standard normal noise.

    Returns:
        The samples at `sigmas[-1]`.

    Raises:
        ValueError: If `sigmas` or an option is invalid.
        OverflowError: If a float16 sample overflows.
    """
    request = Request(model, x, sigmas, extra_args, callback, disable)
    return _run_ancestral(request, _DPM2Ancestral(eta=float(eta)), s_noise, noise_sampler)


def sample_dpmpp_2s_ancestral(
    model: Denoiser,
    x: Tensor,
    sigmas: Tensor,
    extra_args: ExtraArgs | None = None,
    callback: Callback | None = None,
    disable: bool | None = None,
    eta: float = 1.0,
    s_noise: float = 1.0,
    noise_sampler: NoiseSampler | None = None,
) -> Tensor:
    """Sample with ancestral single-step DPM-Solver++.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The noisy samples at `sigmas[0]`.
        sigmas: The noise levels, with 0 only at the end.
        extra_args: Keyword arguments for `model`.
        callback: Called at each step with a dict of x, i, sigma, sigma_hat and denoised.
        disable: Hide the progress bar.
        eta: The amount of noise injected at each step. 0 is deterministic.
        s_noise: A factor on the added noise.
        noise_sampler: Maps `(sigma, sigma_next)` to standard normal noise.

    Returns:
        The samples at `sigmas[-1]`.

    Raises:
        ValueError: If `sigmas` or an option is invalid.
        OverflowError: If a float16 sample overflows.
    """
    request = Request(model, x, sigmas, extra_args, callback, disable)
    return _run_ancestral(request, solvers.DPMPP2SAncestral(eta=float(eta)), s_noise, noise_sampler)


def sample_dpmpp_sde(
    model: Denoiser,
    x: Tensor,
    sigmas: Tensor,
    extra_args: ExtraArgs | None = None,
    callback: Callback | None = None,
    disable: bool | None = None,
    eta: float = 1.0,
    s_noise: float = 1.0,
    noise_sampler: NoiseSampler | None = None,
    r: float = 1 / 2,
) -> Tensor:
    """Sample with single-step SDE DPM-Solver++, by default on a Brownian tree.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The noisy samples at `sigmas[0]`.
        sigmas: The noise levels, with 0 only at the end.
        extra_args: Keyword arguments for `model`.
        callback: Called at each step with a dict of x, i, sigma, sigma_hat and denoised.
        disable: Hide the progress bar.
        eta: The amount of noise injected at each step. 0 is deterministic.
        s_noise: A factor on the added noise.
        noise_sampler: Maps `(sigma, sigma_next)` to standard normal noise.
        r: The position of the inner network call, as a fraction of the step in log sigma.

    Returns:
        The samples at `sigmas[-1]`.

    Raises:
        ValueError: If `sigmas` or an option is invalid.
        OverflowError: If a float16 sample overflows.
    """
    request = Request(model, x, sigmas, extra_args, callback, disable)
    return _run_sde(request, solvers.DPMPPSDE(eta=float(eta), r=float(r)), s_noise, noise_sampler)


def sample_dpmpp_2m_sde(
    model: Denoiser,
    x: Tensor,
    sigmas: Tensor,
    extra_args: ExtraArgs | None = None,
    callback: Callback | None = None,
    disable: bool | None = None,
    eta: float = 1.0,
    s_noise: float = 1.0,
    noise_sampler: NoiseSampler | None = None,
    solver_type: str = "midpoint",
) -> Tensor:
    """Sample with second-order multistep SDE DPM-Solver++, by default on a Brownian tree.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The noisy samples at `sigmas[0]`.
        sigmas: The noise levels, with 0 only at the end.
        extra_args: Keyword arguments for `model`.
        callback: Called at each step with a dict of x, i, sigma, sigma_hat and denoised.
        disable: Hide the progress bar.
        eta: The amount of noise injected at each step. 0 is deterministic.
        s_noise: A factor on the added noise.
        noise_sampler: Maps `(sigma, sigma_next)` to standard normal noise.
        solver_type: "midpoint" or "heun".

    Returns:
        The samples at `sigmas[-1]`.

    Raises:
        ValueError: If `sigmas` or an option is invalid.
        OverflowError: If a float16 sample overflows.
    """
    request = Request(model, x, sigmas, extra_args, callback, disable)
    if solver_type not in ("midpoint", "heun"):
        raise ValueError(f"solver_type must be 'midpoint' or 'heun', got {solver_type!r}.")
    solver_class = solvers.DPMPP2M if solver_type == "midpoint" else _DPMPP2MHeun
    return _run_sde(request, solver_class(eta=float(eta)), s_noise, noise_sampler)


def sample_dpmpp_3m_sde(
    model: Denoiser,
    x: Tensor,
    sigmas: Tensor,
    extra_args: ExtraArgs | None = None,
    callback: Callback | None = None,
    disable: bool | None = None,
    eta: float = 1.0,
    s_noise: float = 1.0,
    noise_sampler: NoiseSampler | None = None,
) -> Tensor:
    """Sample with third-order multistep SDE DPM-Solver++, by default on a Brownian tree.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The noisy samples at `sigmas[0]`.
        sigmas: The noise levels, with 0 only at the end.
        extra_args: Keyword arguments for `model`.
        callback: Called at each step with a dict of x, i, sigma, sigma_hat and denoised.
        disable: Hide the progress bar.
        eta: The amount of noise injected at each step. 0 is deterministic.
        s_noise: A factor on the added noise.
        noise_sampler: Maps `(sigma, sigma_next)` to standard normal noise.

    Returns:
        The samples at `sigmas[-1]`.

    Raises:
        ValueError: If `sigmas` or an option is invalid.
        OverflowError: If a float16 sample overflows.
    """
    request = Request(model, x, sigmas, extra_args, callback, disable)
    return _run_sde(request, _DPMPP3M(eta=float(eta)), s_noise, noise_sampler)


def log_likelihood(
    model: Denoiser,
    x: Tensor,
    sigma_min: float,
    sigma_max: float,
    extra_args: ExtraArgs | None = None,
    atol: float = 1e-4,
    rtol: float = 1e-4,
) -> tuple[Tensor, dict[str, int]]:
    """Compute each sample's log density with the probability flow ODE.

    Args:
        model: Maps `(x, sigma, **extra_args)` to the denoised prediction.
        x: The samples to score.
        sigma_min: The noise level at which the density is evaluated.
        sigma_max: The noise level of the Gaussian prior.
        extra_args: Keyword arguments for `model`.
        atol: The error that one step may add, in nats.
        rtol: The additional error that one step may add for each element of a sample, in nats.

    Returns:
        The log densities in nats, of shape (batch,), and `{"fevals": network calls}`.

    Raises:
        ValueError: If the noise levels or tolerances are invalid.
        SampleError: If the integration fails for some samples.
    """
    wrapped = Model(model, VE(float(sigma_min), float(sigma_max)), "x0")
    tolerance = atol + rtol * x.shape[1:].numel()
    result = likelihood.log_likelihood(wrapped, x, cond=extra_args, tolerance=tolerance)
    return result.log_prob.to(x.dtype), {"fevals": result.nfe}
