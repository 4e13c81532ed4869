"""Fused steps, noise and trace probes, for use in custom loops.

The first dimension of every tensor is the batch. A coefficient is a number, or a tensor with one
value or one for each sample. Coefficients on a GPU are not range-checked, since reading them would
synchronize. Arithmetic is float32, or float64 if `x` is float64, and results have the dtype of `x`.

Every function supports autograd and `torch.compile(fullgraph=True)`. Its `backend` is "cpu",
"cuda", "triton" or "torch". The default is `SDEKERN_BACKEND`, or else chosen by the device.
"""

from collections.abc import Sequence
from math import inf
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import kernels
from ._util.torch_private import increment_versions, is_eager
from .kernels import Distribution, NoiseKey, Stream, checks, make_noise_key, stack_coefficients
from .kernels.checks import Coefficient, validate_coefficients
from .kernels.noise import SEED_LIMIT, STEP_LIMIT, Ids, Seed, validate_integer

__all__ = [
    "ddim_step",
    "multistep",
    "rademacher",
    "randn",
    "trace_accumulate",
    "ve_euler_step",
    "vp_sde_step",
]

_STREAMS = {"step": Stream.STEP, "initial": Stream.INITIAL, "forward": Stream.FORWARD}
_SIZE_LIMIT = 1 << 62


def ve_euler_step(
    x: Tensor,
    eps: Tensor,
    sigma: Coefficient,
    sigma_next: Coefficient,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Takes one Euler step of the probability-flow ODE in σ².

    Args:
        x: The state.
        eps: The predicted noise, with the shape and device of `x`.
        sigma: The current noise level σ, positive.
        sigma_next: The next noise level σ', not negative.
        out: The tensor to write. It may be an input, but must not partially overlap one.
        backend: The back end to use instead of the default.

    Returns:
        `x - eps·(σ² - σ'²)/(2σ)`, which is `out` if that was passed.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices differ, a coefficient is out of range, or `out` overlaps.
        RuntimeError: `out` was passed and a gradient is required.
    """
    # Here and below, valid floats skip a validation call that would cost more than the kernel.
    by_value = type(sigma) is type(sigma_next) is float and not is_dynamo_compiling()
    if not (by_value and 0 < sigma < inf and 0 <= sigma_next < inf):
        by_value, (sigma, sigma_next) = validate_coefficients(
            x, positive={"sigma": sigma}, non_negative={"sigma_next": sigma_next}
        )
    weight = (sigma_next - sigma) * (sigma_next + sigma) / (2 * sigma)
    values = (1.0, 0.0, 0.0, 0.0, 0.0, 1.0, weight, 0.0, 0.0)
    return _apply_step(values, by_value, x, eps, (), None, None, out, backend)


def ddim_step(
    x: Tensor,
    eps: Tensor,
    alpha: Coefficient,
    sigma: Coefficient,
    alpha_next: Coefficient,
    sigma_next: Coefficient,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Takes one deterministic DDIM step, which is an Euler step in σ/α.

    Args:
        x: The state, α·x0 + σ·eps.
        eps: The predicted noise, with the shape and device of `x`.
        alpha: The current signal scale α, positive.
        sigma: The current noise level σ, not negative.
        alpha_next: The next signal scale α', not negative.
        sigma_next: The next noise level σ', not negative.
        out: The tensor to write. It may be an input, but must not partially overlap one.
        backend: The back end to use instead of the default.

    Returns:
        `α'·(x - σ·eps)/α + σ'·eps`, which is `out` if that was passed.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices differ, a coefficient is out of range, or `out` overlaps.
        RuntimeError: `out` was passed and a gradient is required.

    Example:
        ```python
        x0, eps = torch.randn(2, 4, 3)
        x = sk.ops.ddim_step(0.6 * x0 + 0.8 * eps, eps, 0.6, 0.8, 1.0, 0.0)
        torch.testing.assert_close(x, x0)
        ```
    """
    by_value = (
        type(alpha) is type(sigma) is type(alpha_next) is type(sigma_next) is float
        and not is_dynamo_compiling()
        and alpha + sigma + alpha_next + sigma_next < inf
    )
    if not (by_value and alpha > 0 and sigma >= 0 and alpha_next >= 0 and sigma_next >= 0):
        non_negative = {"sigma": sigma, "alpha_next": alpha_next, "sigma_next": sigma_next}
        by_value, (alpha, sigma, alpha_next, sigma_next) = validate_coefficients(
            x, positive={"alpha": alpha}, non_negative=non_negative
        )
    ratio = alpha_next / alpha
    values = (1.0, 0.0, 0.0, 0.0, 0.0, ratio, sigma_next - ratio * sigma, 0.0, 0.0)
    return _apply_step(values, by_value, x, eps, (), None, None, out, backend)


def vp_sde_step(
    x: Tensor,
    eps: Tensor,
    beta: Coefficient,
    sigma: Coefficient,
    *,
    seed: Seed = None,
    step: int | Tensor = 0,
    ids: Ids = None,
    noise: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Takes one Euler-Maruyama step of the reverse VP SDE.

    Args:
        x: The state.
        eps: The predicted noise, with the shape and device of `x`.
        beta: β(t)·Δt of this step, not negative.
        sigma: The current noise level σ, positive.
        seed: As in `randn`.
        step: The step number, or an integer tensor with one for each sample.
        ids: As in `randn`.
        noise: The noise z. By default the kernel generates `randn` of `seed`, `step` and `ids`.
        out: The tensor to write. It may be an input, but must not partially overlap one.
        backend: The back end to use instead of the default.

    Returns:
        `(1 + β/2)·x - β·eps/σ + √β·z`, which is `out` if that was passed.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices differ, a value is out of range, `out` overlaps, or `noise`
            was passed together with `seed` or `ids`.
        RuntimeError: `out` was passed and a gradient is required.
    """
    by_value = (
        type(beta) is type(sigma) is float and type(step) is int and not is_dynamo_compiling()
    )
    if not (by_value and 0 <= beta < inf and 0 < sigma < inf):
        if step is None:
            raise TypeError("step must be an integer or an integer tensor, got None.")
        by_value, (sigma, beta, step) = validate_coefficients(
            x, positive={"sigma": sigma}, non_negative={"beta": beta}, step=step
        )
    values = (1.0, 0.0, 0.0, 0.0, step, 1 + beta / 2, -beta / sigma, 0.0, beta**0.5)
    if noise is not None:
        if seed is not None or ids is not None:
            raise ValueError("Pass either noise= or seed= and ids=, not both.")
        # The weight of the generated noise moves to a history tensor.
        with_history = (*values[:-1], 0.0, values[-1])
        return _apply_step(with_history, by_value, x, eps, (noise,), None, None, out, backend)
    if by_value and ids is None and type(seed) is int and 0 <= seed < SEED_LIMIT:
        key: NoiseKey = (seed, 0, Stream.STEP)
    else:
        checks.check_tensor("x", x)
        key = make_noise_key(
            seed, ids, Stream.STEP, checks.get_extent(x.shape)[0], x.device, copy=False
        )
    return _apply_step(values, by_value, x, eps, (), None, key, out, backend)


def multistep(
    x: Tensor,
    eps: Tensor,
    history: Sequence[Tensor],
    weights: Sequence[Coefficient],
    *,
    uncond: Tensor | None = None,
    guidance: Coefficient = 1.0,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Computes a linear multistep update, with optional classifier-free guidance.

    Args:
        x: The state.
        eps: The network output, with the shape and device of `x`.
        history: Up to 12 more tensors with that shape and device, such as earlier outputs.
        weights: One coefficient each for `x`, `eps` and the tensors of `history`.
        uncond: The unconditional output. If passed, `eps` is first replaced by
            `uncond + guidance·(eps - uncond)`.
        guidance: The guidance scale. It has no effect without `uncond`.
        out: The tensor to write. It may be an input, but must not partially overlap one.
        backend: The back end to use instead of the default.

    Returns:
        The weighted sum of `(x, eps, *history)`, which is `out` if that was passed.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes, devices or lengths differ, a weight is not finite, or `out` overlaps.
        RuntimeError: `out` was passed and a gradient is required.

    Example:
        ```python
        x, slope, previous_slope = torch.randn(3, 4, 2)
        h = 0.1  # an Adams-Bashforth step of order 2
        x = sk.ops.multistep(x, slope, [previous_slope], [1.0, 1.5 * h, -0.5 * h])
        ```
    """
    try:
        history, weights = tuple(history), tuple(weights)
    except TypeError:
        raise TypeError(
            "history and weights must be sequences, "
            f"got {type(history).__name__} and {type(weights).__name__}."
        ) from None
    if len(weights) != 2 + len(history):
        raise ValueError(
            f"weights must have {2 + len(history)} entries, for x, eps and each tensor of history, "
            f"got {len(weights)}."
        )
    by_value = not is_dynamo_compiling() and {type(guidance), *map(type, weights)} == {float}
    if not by_value:
        named = {"guidance": guidance} | {f"weights[{i}]": w for i, w in enumerate(weights)}
        by_value, (guidance, *weights) = validate_coefficients(x, finite=named)
    values = (guidance, 0.0, 0.0, 0.0, 0.0, weights[0], weights[1], 0.0, 0.0, *weights[2:])
    return _apply_step(values, by_value, x, eps, history, uncond, None, out, backend)


def randn(
    shape: Sequence[int],
    *,
    seed: Seed = None,
    step: int = 0,
    ids: Ids = None,
    stream: Literal["step", "initial", "forward"] = "step",
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
    backend: str | None = None,
) -> Tensor:
    """Draws standard normal noise that depends only on the seed, sample id, step and element index.

    Args:
        shape: The shape of the result, batch first.
        seed: An integer in [0, 2⁶⁴), or a sequence, array or tensor with one for each sample.
            None draws a seed from torch's global generator.
        step: The step number, in [0, 2³²).
        ids: One integer in [0, 2⁴⁸) for each sample. The default is 0, 1, 2, ...
        stream: "step" is the noise of a solver step, "initial" the noise that `sample` starts from,
            and "forward" the noise of `process.add_noise`.
        dtype: The dtype of the result. The numbers are generated in float32.
        device: The device of the result. None is torch's default device.
        backend: The back end to use instead of the default.

    Returns:
        A new tensor of `shape`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A value is out of range, or `seed` or `ids` does not match the batch size.

    Example:
        ```python
        batch = sk.ops.randn((64, 2), seed=0)
        assert torch.equal(sk.ops.randn((1, 2), seed=0, ids=[41]), batch[41:42])
        ```
    """
    if not isinstance(stream, str) or stream not in _STREAMS:
        raise ValueError(f"stream must be one of {', '.join(_STREAMS)}, got {stream!r}.")
    device = resolve_device(device)
    key = make_noise_key(seed, ids, _STREAMS[stream], validate_shape(shape), device, copy=False)
    return kernels.fill(
        Distribution.NORMAL, shape, key, step, dtype=dtype, device=device, backend=backend
    )


def rademacher(
    shape: Sequence[int],
    probes: int = 1,
    *,
    seed: Seed = None,
    step: int = 0,
    ids: Ids = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
    backend: str | None = None,
) -> Tensor:
    """Draws independent probe vectors of ±1, for Hutchinson's trace estimator.

    Args:
        shape: The shape of one probe, batch first.
        probes: The number of probes, from 1 to 65,280.
        seed: As in `randn`.
        step: As in `randn`.
        ids: As in `randn`.
        dtype: The dtype of the result.
        device: The device of the result. None is torch's default device.
        backend: The back end to use instead of the default.

    Returns:
        A new tensor of shape `(probes, *shape)`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A value is out of range, or `seed` or `ids` does not match the batch size.
    """
    device = resolve_device(device)
    key = make_noise_key(seed, ids, Stream.FIRST_PROBE, validate_shape(shape), device, copy=False)
    # `fill` checks the range of an int.
    if type(probes) is not int:
        probes = validate_integer("probes", probes, STEP_LIMIT)
    return kernels.fill(
        Distribution.SIGNS, shape, key, step, probes, dtype=dtype, device=device, backend=backend
    )


def trace_accumulate(
    total: Tensor,
    jv: Tensor,
    weight: Coefficient,
    *,
    seed: Seed,
    step: int = 0,
    ids: Ids = None,
    backend: str | None = None,
) -> Tensor:
    """Adds a Hutchinson estimate of each sample's trace to `total`, in place.

    The kernel regenerates the probes v from `seed`, `step` and `ids`, so they need not be stored.

    Args:
        total: The accumulator, float64 of shape (B,).
        jv: The products of the Jacobian with the probes, of shape (probes, B, ...).
        weight: The factor on the estimate, such as a quadrature weight.
        seed: The seed that was passed to `rademacher`. It cannot be None.
        step: The step that was passed to `rademacher`.
        ids: The ids that were passed to `rademacher`.
        backend: The back end to use instead of the default.

    Returns:
        `total`, increased by `weight` times the mean over the probes of `v·jv`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices differ, a value is out of range, or `total` overlaps.

    Example:
        ```python
        jacobian = torch.tensor([[1.0, 2.0], [2.0, 3.0]])
        v = sk.ops.rademacher((1, 2), probes=10_000, seed=0)
        total = sk.ops.trace_accumulate(torch.zeros(1).double(), v @ jacobian, 1.0, seed=0)
        assert abs(total - jacobian.trace()) < 0.2
        ```
    """
    checks.check_tensor("jv", jv)
    checks.check_tensor("total", total)
    if total.dtype != torch.float64:
        raise TypeError(f"total must be float64, got {total.dtype}.")
    if jv.ndim < 2 or total.shape != jv.shape[1:2]:
        raise ValueError(
            "jv must have shape (probes, B, ...) and total shape (B,), "
            f"got {tuple(jv.shape)} and {tuple(total.shape)}."
        )
    checks.check_device("total", total, "jv", jv)
    if seed is None:
        raise TypeError("seed must be the seed that was passed to rademacher, got None.")
    if is_dynamo_compiling() or not (type(weight) is float and -inf < weight < inf):
        _, (weight,) = validate_coefficients(total, finite={"weight": weight})
    key = make_noise_key(seed, ids, Stream.FIRST_PROBE, len(total), jv.device, copy=False)
    result = kernels.trace(kernels.TraceOperands(total, jv, weight, key, step), backend)[0]
    if is_dynamo_compiling() or result is not total:
        return total.copy_(result)
    increment_versions((total,))
    return total


def validate_shape(shape: Sequence[int]) -> int:
    """Validates a shape, and returns its batch size."""
    if not isinstance(shape, tuple | list):
        raise TypeError(f"shape must be a tuple of sizes, batch first, got {type(shape).__name__}.")
    for size in shape:
        if type(size) is not int or not 0 <= size < _SIZE_LIMIT:
            validate_integer("Each size in shape", size, _SIZE_LIMIT)
    return int(shape[0]) if shape else 1


def resolve_device(device: torch.device | str | None) -> torch.device:
    """Returns the device with an explicit index. None is torch's default device."""
    return torch.empty(0, device=device).device


def _apply_step(
    values: tuple[Any, ...],
    by_value: bool,
    x: Tensor,
    eps: Tensor,
    history: Sequence[Tensor],
    uncond: Tensor | None,
    key: NoiseKey | None,
    out: Tensor | None,
    backend: str | None,
) -> Tensor:
    """`values` has the layout of kernels/layout.py, and contains tensors unless `by_value`."""
    if not isinstance(x, Tensor) or not isinstance(eps, Tensor):
        checks.check_tensor("x", x)
        checks.check_tensor("eps", eps)
    coefficients = values if by_value else stack_coefficients(values)
    if out is None:
        outputs = (torch.empty_like(x),)
        return kernels.step(coefficients, x, eps, outputs, history, uncond, key, backend)[0]
    if out is not x and isinstance(out, Tensor) and out.dtype != x.dtype:
        raise TypeError(
            f"out has dtype {out.dtype}, but x has dtype {x.dtype}. They must be equal."
        )
    outputs = (out,)
    results = kernels.step(coefficients, x, eps, outputs, history, uncond, key, backend)
    if results is outputs:
        increment_versions(outputs)
        return out
    if is_eager() and (results[0].requires_grad or out.requires_grad):
        raise RuntimeError("out= cannot record gradients, but an operand requires grad. Omit out=.")
    return out.copy_(results[0])
