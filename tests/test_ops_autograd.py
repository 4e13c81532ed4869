"""The ops under autograd, functorch, subclasses and torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from sdekern import ops
from sdekern.kernels import pack_coefficients


def apply_noisy_step(x, eps, beta=0.2, sigma=0.5):
    return ops.vp_sde_step(x, eps, beta, sigma, seed=1, step=2)


def make_doubles(*shapes):
    return [(0.2 + torch.rand(s, dtype=torch.float64)).requires_grad_() for s in shapes]


def accumulate(jv, weight):
    return ops.trace_accumulate(torch.zeros(3, dtype=torch.float64), jv, weight, seed=0)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (apply_noisy_step, [(3, 2), (3, 2), (3,), ()]),
        (ops.ve_euler_step, [(3, 2), (3, 2), (), (3,)]),
        (ops.ddim_step, [(3, 2), (3, 2), (), (3,), (3,), ()]),
        (accumulate, [(2, 3, 5), (3,)]),
    ],
)
def test_gradients(function, shapes):
    inputs = make_doubles(*shapes)
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs)
    with torch.no_grad():
        fused = function(*inputs)
    torch.testing.assert_close(function(*inputs), fused, rtol=1e-12, atol=1e-12)


def test_tangents_and_transforms_are_not_lost():
    x, eps = torch.randn(2, 3, 4)
    expected = apply_noisy_step(x, eps)
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(apply_noisy_step(forward_ad.make_dual(x, eps), eps))
    torch.testing.assert_close(tuple(dual), (expected, 1.1 * eps))
    gradient = torch.func.grad(lambda e: apply_noisy_step(x, e).sum())(eps)
    torch.testing.assert_close(gradient, torch.full_like(x, -0.4))
    mapped = torch.vmap(apply_noisy_step, (0, None))(torch.stack([x, x + 1]), eps)
    torch.testing.assert_close(mapped, torch.stack([expected, expected + 1.1]))


def test_subclasses_are_preserved():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(3, 4)
    result = apply_noisy_step(x.as_subclass(Tagged), x)
    assert type(result) is Tagged
    torch.testing.assert_close(result.as_subclass(torch.Tensor), apply_noisy_step(x, x))


def test_out_raises_if_a_gradient_is_required():
    x, eps = torch.zeros(2, 3), torch.ones(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="cannot record gradients"):
        ops.ve_euler_step(x, eps, 2.0, 1.0, out=x)
    assert not x.any()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck(device, requires_grad):
    x, out, buffer, uncond = (
        torch.randn(3, 5, device=device, requires_grad=requires_grad) for _ in range(4)
    )
    coefficients = pack_coefficients([(0.9, 0.2, 0.3, 0.4, 0.5)] * 2, guidance=2, clamp=(1, 1, 0.7))
    table = torch.tensor(
        coefficients, dtype=torch.float64, device=device, requires_grad=requires_grad
    )
    key = (torch.tensor([3], device=device), torch.arange(3, device=device), 256, None)
    operators = torch.ops.sdekern
    for operator, arguments in [
        (operators.step, (x, table, out, [buffer], uncond, [0, 3], *key)),
        (operators.step, (x, table[:9].detach(), out, [], None, [0], None, None, 0, None)),
        (operators.fill, ([2, 3, 5], torch.float32, 2, 4, *key)),
        (operators.trace, (x[None].detach().requires_grad_(requires_grad), 4, *key)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def apply_all_ops(x, eps, total, sigma, step):
    x = ops.ve_euler_step(x, eps, sigma, sigma * 0.9)
    x = ops.ddim_step(x, eps, 0.9, sigma, 0.95, sigma / 2)
    x = ops.vp_sde_step(x, eps, sigma / 10, sigma, seed=3, step=step)
    x = ops.multistep(x, eps, [eps], [0.9, sigma, 0.1], uncond=x, guidance=2.0)
    v = ops.rademacher(x.shape, 2, seed=3, step=step, device=x.device)
    ops.trace_accumulate(total, v * x, sigma, seed=3, step=step)
    return x + ops.randn(x.shape, seed=3, step=step, device=x.device)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiles_as_one_graph_without_recompiling(device, compiler):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(apply_all_ops, fullgraph=True, backend=counter)
    x, eps = torch.randn(2, 3, 7, device=device)
    totals = [torch.zeros(3, dtype=torch.float64, device=device) for _ in range(2)]
    for step in range(12):
        sigma = 0.9 - 0.05 * step
        expected = apply_all_ops(x, eps, totals[0], sigma, step)
        torch.testing.assert_close(compiled(x, eps, totals[1], sigma, step), expected)
        if step == 2:
            # By now dynamo has seen the numbers change, and has made them symbolic.
            warm = counter.frame_count
    assert counter.frame_count == warm
    torch.testing.assert_close(*totals, rtol=1e-5, atol=1e-5)


def test_gradients_through_the_registered_operators():
    torch.compiler.reset()
    for function, shapes in [
        (apply_noisy_step, [(3, 2), (3, 2), (3,), ()]),
        (accumulate, [(2, 3, 5), (3,)]),
    ]:
        assert gradcheck(
            torch.compile(function, fullgraph=True, backend="eager"), make_doubles(*shapes)
        )
