"""The named steps: formulas, layouts and errors."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sdekern import ops
from sdekern.kernels.checks import FLOAT_DTYPES

# name: (the call, the same in plain arithmetic, its coefficients)
STEPS = {
    "ve_euler": (
        ops.ve_euler_step,
        lambda x, e, s, s2: x - e * (s**2 - s2**2) / (2 * s),
        (2.0, 1.5),
    ),
    "ddim": (
        ops.ddim_step,
        lambda x, e, a, s, a2, s2: a2 * (x / a + e * (s2 / a2 - s / a)),
        (0.6, 0.8, 0.8, 0.6),
    ),
    "vp_sde": (
        lambda x, *rest, **options: ops.vp_sde_step(x, *rest, seed=4, step=3, **options),
        lambda x, e, beta, s: (
            (1 + beta / 2) * x
            - beta * e / s
            + beta**0.5 * ops.randn(x.shape, seed=4, step=3, device=x.device).double()
        ),
        (0.02, 0.7),
    ),
}
LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "strided": lambda t: torch.stack([t, t], dim=-1)[..., 0],
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}
each_step = pytest.mark.parametrize(("call", "formula", "numbers"), STEPS.values(), ids=STEPS)


def assert_matches(result, expected, like):
    assert result.dtype == like.dtype and result.shape == like.shape
    rounding = 1.01 * torch.finfo(like.dtype).eps
    torch.testing.assert_close(result.double(), expected, rtol=rounding, atol=2e-6)


@each_step
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 0), (7,), (2, 3, 5, 7)])
def test_formulas(target, call, formula, numbers, dtype, shape):
    x, eps = torch.randn(2, *shape, device=target.device).to(dtype)
    result = call(x, eps, *numbers, backend=target.backend)
    assert_matches(result, formula(x.double(), eps.double(), *numbers), x)


@each_step
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("affected", ["x", "eps", "out", "x eps out"])
def test_layouts(target, call, formula, numbers, layout, affected):
    tensors = dict(
        zip(("x", "eps", "out"), torch.randn(3, 2, 3, 5, 7).to(target.device), strict=True)
    )
    expected = call(tensors["x"], tensors["eps"], *numbers, backend=target.backend)
    x, eps, out = (LAYOUTS[layout](t) if n in affected.split() else t for n, t in tensors.items())
    assert call(x, eps, *numbers, out=out, backend=target.backend) is out
    assert torch.equal(out, expected)
    assert torch.equal(call(x, eps, *numbers, out=x, backend=target.backend), expected)


@each_step
def test_coefficients_per_sample(target, call, formula, numbers):
    x, eps = torch.randn(2, 5, 3, 11, device=target.device)
    varied = [n * torch.linspace(0.7, 1, 5, device=target.device) for n in numbers]
    columns = [values.double().view(5, 1, 1) for values in varied]
    expected = formula(x.double(), eps.double(), *columns)
    assert_matches(call(x, eps, *varied, backend=target.backend), expected, x)


@each_step
@pytest.mark.parametrize("number_type", [np.float32, np.float64, torch.tensor])
def test_other_number_types(call, formula, numbers, number_type):
    x, eps = torch.randn(2, 3, 4)
    torch.testing.assert_close(call(x, eps, *map(number_type, numbers)), call(x, eps, *numbers))


def test_requests_at_different_steps_share_a_batch(target):
    x, eps = torch.randn(2, 3, 50, device=target.device)
    seeds, steps, betas = [5, 6, 7], [0, 9, 4], [0.5, 0.25, 0.125]
    options = {"seed": torch.tensor(seeds), "step": torch.tensor(steps), "ids": [0, 0, 0]}
    together = ops.vp_sde_step(x, eps, torch.tensor(betas), 0.5, backend=target.backend, **options)
    for i in range(3):
        options = {"seed": seeds[i], "step": steps[i], "backend": target.backend}
        alone = ops.vp_sde_step(x[i, None], eps[i, None], betas[i], 0.5, **options)
        torch.testing.assert_close(together[i], alone[0])


def test_explicit_noise_and_guided_history(target):
    x, eps, uncond, older, z = torch.randn(5, 2, 99, device=target.device)
    result = ops.vp_sde_step(x, eps, 0.25, 0.5, noise=z, backend=target.backend)
    torch.testing.assert_close(result, 1.125 * x - 0.5 * eps + 0.5 * z)
    options = {"uncond": uncond, "guidance": 3.0, "backend": target.backend}
    result = ops.multistep(x, eps, [older, z], [0.9, -0.5, 0.2, 0.1], **options)
    torch.testing.assert_close(
        result, 0.9 * x - 0.5 * (3 * eps - 2 * uncond) + 0.2 * older + 0.1 * z
    )


def test_float16_does_not_overflow_inside_a_step(target):
    x = torch.full((1, 70), 60_000.0, dtype=torch.float16, device=target.device)
    result = ops.ve_euler_step(x, torch.full_like(x, 10), 20_000.0, 0.0, backend=target.backend)
    assert (result == -40_000).all()


def test_out_bumps_the_version_counter():
    x, weight = torch.ones(2, 3), torch.ones(2, 3, requires_grad=True)
    loss = (x * weight).sum()
    ops.ve_euler_step(x, x, 2.0, 1.0, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_interleaved_views_do_not_count_as_overlap():
    both = torch.ones(2, 6, 4)
    ops.ve_euler_step(both[:, :3], both[:, :3], 2.0, 1.0, out=both[:, 3:])
    assert (both[:, :3] == 1).all() and (both[:, 3:] == 0.25).all()


def test_lazily_negated_and_unaligned_memory():
    negated = torch.tensor([1 + 2j]).conj().imag
    assert ops.ve_euler_step(negated, torch.zeros(1), 2.0, 1.0).item() == -2
    unaligned = torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1).fill_(1)
    assert (ops.ve_euler_step(unaligned, unaligned, 2.0, 1.0, out=unaligned) == 0.25).all()


FLAT = torch.zeros(20)
X = FLAT[:12].view(3, 4)
BAD_ARGUMENTS = [
    ({"eps": torch.zeros(3, 5)}, r"shape \(3, 5\), but x has shape \(3, 4\)"),
    ({"eps": torch.zeros(4)}, "shape"),
    ({"eps": X.long()}, "must be float32"),
    ({"x": X.cfloat()}, "must be float32"),
    ({"x": X.numpy()}, "must be a torch.Tensor"),
    ({"eps": X.to_sparse()}, "dense"),
    ({"eps": X.to("meta")}, "on device meta"),
    ({"out": torch.zeros(4, 3)}, "out has shape"),
    ({"out": X.double()}, "out has dtype"),
    ({"out": FLAT[2:14].view(3, 4)}, "overlaps another"),
    ({"out": FLAT[:12].view(4, 3).T}, "overlaps another"),
    ({"out": torch.zeros(4).expand(3, 4)}, "overlaps itself"),
    ({"sigma": 0.0}, "sigma must be positive"),
    ({"sigma": 1e-300}, "finite in torch.float32"),
    ({"beta": float("nan")}, "beta must be finite"),
    ({"beta": float("inf")}, "beta must be finite"),
    ({"beta": torch.tensor([0.1, -0.1, 0.1])}, "not negative"),
    ({"beta": torch.ones(4)}, "each of the 3 samples"),
    ({"beta": "0.1"}, "must be a number"),
    ({"seed": -1}, "seed must lie between"),
    ({"seed": 1.5}, "seed must be an integer"),
    ({"step": -1}, "step must lie between"),
    ({"step": 2**32}, "step must lie between"),
    ({"ids": [1, 2]}, "each of the 3 samples"),
    ({"ids": [1, 2, 2**48]}, "ids must lie"),
    ({"ids": torch.tensor([1, 2, -1])}, "ids must lie"),
    ({"noise": X}, "not both"),
    ({"noise": X[:2], "seed": None}, r"noise .* has shape \(2, 4\)"),
    ({"ids": 5}, "ids must be a sequence"),
    ({"ids": np.array(5)}, "ids must be a sequence"),
    ({"ids": [0.0, 1.0, 2.0]}, "ids must be an integer"),
    ({"seed": [1, 2]}, "seed must have one entry for each of the 3 samples"),
    ({"seed": np.array([1, 2, -1])}, "seed must lie between"),
    ({"seed": "0"}, "seed must be an integer"),
    ({"step": None}, "step must be an integer"),
    ({"step": torch.tensor([True] * 3)}, "step must hold integers"),
    ({"step": torch.tensor(2**63, dtype=torch.uint64)}, f"step must lie .* got {2**63}"),
    ({"beta": np.array(["a"] * 3)}, "beta must be a number"),
    ({"out": "x"}, "out must be a torch.Tensor"),
]


@pytest.mark.parametrize(("change", "message"), BAD_ARGUMENTS)
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_bad_arguments_are_named_and_nothing_is_written(backend, change, message):
    arguments = {"x": X, "eps": X + 1, "beta": 0.1, "sigma": 0.5, "seed": 0, "backend": backend}
    ops.vp_sde_step(**arguments)  # caches the fast path
    with pytest.raises((TypeError, ValueError), match=message):
        ops.vp_sde_step(**arguments | change)
    assert not FLAT.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.multistep(X, X, None, [1.0, 1.0]), "history and weights must be sequences"),
        (lambda: ops.multistep(X, X, [], 1.0), "history and weights must be sequences"),
        (lambda: ops.multistep(X, X, [X], [1.0, 1.0]), "weights must have 3 entries"),
        (lambda: ops.multistep(X, X, [X, X.T], [1.0] * 4), r"history\[1\] has shape"),
        (lambda: ops.multistep(X, X, [X] * 13, [1.0] * 15), "history must have at most 12"),
        (lambda: ops.multistep(X, X, [], [1.0, 1.0], uncond=X[:1]), "uncond has shape"),
        (lambda: ops.multistep(X, X, [], [1.0, 1.0], guidance=None), "guidance must be a number"),
        (lambda: ops.randn(3), "shape must be a tuple"),
        (lambda: ops.randn((2**64,)), "size in shape must lie"),
        (lambda: ops.randn((2,), stream=["step"]), "stream must be one of"),
        (lambda: ops.randn((2,), step=1.0), "step must be an integer"),
        (lambda: ops.rademacher((2,), None), "probes must be an integer"),
        (lambda: ops.rademacher((2,), -1), "probes must lie between 1"),
        (lambda: ops.trace_accumulate(X[:, 0].double(), X[None], 1.0, seed=None), "seed must be"),
    ],
)
def test_errors_name_the_argument(call, message):
    ops.randn((2,))  # caches the fast path
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_arrays_and_iterators_work_as_sequences():
    x, eps, older = torch.randn(3, 4, 5)
    sigmas = np.array([1.0, 2.0, 3.0, 4.0])[::-1]
    expected = x - eps * torch.tensor([2.0, 1.5, 1.0, 0.5])[:, None]
    torch.testing.assert_close(ops.ve_euler_step(x, eps, sigmas, 0.0), expected)
    actual = ops.multistep(x, eps, reversed([older]), np.array([3.0, 2.0, 1.0])[::-1])
    torch.testing.assert_close(actual, x + 2 * eps + 3 * older)


@given(exponent=st.integers(-40, 40), log_size=st.integers(0, 14))
def test_steps_are_equivariant_under_rescaling(exponent, log_size):
    """A power of two scales every float exactly, so the results must be equal to the bit."""
    scale = 2.0**exponent
    x, eps = ops.randn((2, 2, 2**log_size), seed=log_size)
    expected = ops.ve_euler_step(x, eps, 2.0, 1.5), ops.ddim_step(x, eps, 0.6, 0.8, 0.8, 0.6)
    actual = (
        ops.ve_euler_step(scale * x, eps, scale * 2.0, scale * 1.5),
        ops.ddim_step(scale * x, eps, 0.6, scale * 0.8, 0.8, scale * 0.6),
    )
    assert torch.equal(torch.stack(actual), scale * torch.stack(expected))
