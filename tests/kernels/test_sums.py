"""The kernels of a likelihood call on every back end, against float64 formulas."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from sdekern import kernels, ops
from sdekern.kernels import Distribution, Stream, TraceOperands

SHAPES = [(5,), (37, 2), (3, 7, 5), (2, 64), (3, 4, 33), (2, 2052)]
LONG = (2, 65_537)  # several chunks on every back end
KEY = (9, 5, Stream.FIRST_PROBE)
dtypes = st.sampled_from([torch.float32, torch.float64])


def to_matrix(tensor):
    return tensor.detach().double().reshape(len(tensor), -1).cpu().numpy()


def draw_signs(probes, products, backend=None):
    """`probes` is (key, step, sign_mask)."""
    (key, step, sign_mask), (count, *shape) = probes, products.shape
    options = {"dtype": products.dtype, "device": products.device, "backend": backend}
    return kernels.fill(Distribution.SIGNS, shape, key, step, count, sign_mask, **options)


def run_trace(probes, products, weight, previous, backend):
    total, terms = previous or (
        products.new_empty(products.shape[1], dtype=torch.float64),
        products.new_empty(products.shape[1:]),
    )
    operands = TraceOperands(total, products, weight, *probes, terms, previous is not None)
    return kernels.trace(operands, backend)


def make_random_table(count, output_weights, history, device):
    table = (
        torch.rand(count, 5 + output_weights * (4 + history), dtype=torch.float64, device=device)
        - 0.5
    )
    table[:, :5] = 0
    return table


@pytest.mark.parametrize(
    ("shape", "masked"), [((3, 9), False), *((s, True) for s in [*SHAPES, LONG])]
)
def test_probes_and_their_sums(target, shape, masked):
    backend, device = target
    dtype = torch.float64 if len(shape) == 3 else torch.float32
    negated = (torch.rand(shape[1:], device=device) < 0.5) & masked
    probes = (KEY, 4, kernels.pack_sign_mask(negated.flatten()) if masked else None)
    products = torch.randn(3, *shape, dtype=dtype, device=device)
    weight = torch.randn(shape[0], dtype=torch.float64, device=device)

    signs = draw_signs(probes, products, backend)
    stored = ops.rademacher(shape, 3, seed=9, step=4, ids=range(5, 5 + shape[0]), device=device)
    assert signs.dtype == dtype and torch.equal(signs, stored.where(~negated, -stored).to(dtype))

    expected = (signs.double() * products.double()).sum(0)
    mean = weight.cpu().numpy() * to_matrix(expected).sum(1) / 3
    total, terms = run_trace(probes, products, weight, None, backend)
    np.testing.assert_allclose(total.cpu(), mean, rtol=0, atol=1e-10)
    torch.testing.assert_close(terms, expected.to(dtype))

    total, terms = run_trace(probes, -3 * products, weight, (total, terms), backend)
    np.testing.assert_allclose(total.cpu(), -2 * mean, rtol=0, atol=1e-4)
    torch.testing.assert_close(terms, -2 * expected.to(dtype))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@example(
    shape=LONG,
    state=torch.float32,
    network=torch.float32,
    stored=1,
    history_count=3,
    per_sample=True,
)
@given(
    shape=st.sampled_from(SHAPES),
    state=dtypes,
    network=st.sampled_from([torch.float32, torch.bfloat16]),
    stored=st.integers(0, kernels.MAX_OUTPUTS - 2),
    history_count=st.sampled_from([3, 7, kernels.MAX_HISTORY]),
    per_sample=st.booleans(),
)
def test_moments(target, shape, state, network, stored, history_count, per_sample):
    x, *history = torch.randn(1 + history_count, *shape, dtype=state, device=target.device)
    out = torch.randn(shape, device=target.device).to(network)
    table = make_random_table(
        shape[0] if per_sample else 1, stored + 2, history_count, target.device
    )
    weights = np.delete(to_matrix(table)[:, 5:].reshape(len(table), stored + 2, -1), [2, 3], 2)
    *values, a, b = (weights @ np.stack([to_matrix(t) for t in (x, out, *history)], 1)).swapaxes(
        0, 1
    )

    outputs = [*history, x][::-1][:stored]
    sums, outputs = kernels.moments(table, x, out, outputs, history, target.backend)

    error = 1e-13 if state == torch.float64 else 2e-6
    for output, expected in zip(outputs, values, strict=True):
        np.testing.assert_allclose(to_matrix(output), expected, rtol=0, atol=error)
    means = np.stack([a, b, a * a, a * b, b * b]).mean(2)
    np.testing.assert_allclose(sums.cpu() / a.shape[1], means, rtol=0, atol=3 * error)


@pytest.mark.parametrize("elements", [3, 200, 4099])
def test_sums_do_not_depend_on_the_batch(target, elements):
    x, out = torch.randn(2, 5, elements, device=target.device)
    table = make_random_table(5, 2, 0, target.device)

    def run(first, last):
        part, probes = slice(first, last), ((9, first, Stream.FIRST_PROBE), 0, None)
        total, _ = run_trace(probes, x[None, part], 1.0, None, target.backend)
        sums, _ = kernels.moments(table[part], x[part], out[part], backend=target.backend)
        return torch.cat([total[None], sums])

    assert torch.equal(run(0, 5)[:, 3:4], run(3, 4))


def test_operands_of_any_layout_and_bad_ones(target):
    x, out, y = (torch.randn(9, 4, device=target.device).T for _ in range(3))
    table = make_random_table(4, 3, 0, target.device)
    expected = kernels.moments(table, x.contiguous(), out.contiguous(), [y.contiguous()])
    sums, _ = kernels.moments(table, x, torch._neg_view(-out), [y], backend=target.backend)
    torch.testing.assert_close((sums, [y]), expected, rtol=1e-5, atol=1e-5)
    with pytest.raises(ValueError, match="has shape"):
        kernels.moments(table, x, out[:, 1:], [y], backend=target.backend)
    with pytest.raises(ValueError, match="coefficients must be"):
        kernels.moments(table, x, out, backend=target.backend)


@pytest.mark.parametrize("transform", ["autograd", "func", "compile"])
def test_gradients_pass_through_totals_and_outputs(transform):
    probes = (KEY, 1, kernels.pack_sign_mask(torch.tensor([1, 0, 1])))
    products = torch.randn(2, 4, 3)
    output_weights = [(2, 3, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0)]
    table = torch.tensor(kernels.pack_coefficients(output_weights), dtype=torch.float64)

    def loss(products):
        total, terms = run_trace(probes, products, 4.0, None, None)
        sums, (y,) = kernels.moments(table, products[0], products[1], [terms])
        return total.sum() + y.sum() + sums.sum() + terms.sum()

    if transform == "func":
        gradient = torch.func.grad(loss)(products)
    else:
        run = torch.compile(loss, backend="aot_eager", fullgraph=True)
        leaf = products.clone().requires_grad_()
        (gradient,) = torch.autograd.grad((run if transform == "compile" else loss)(leaf), leaf)
    expected = 2 * draw_signs(probes, products) + torch.tensor([2, 3])[:, None, None]
    torch.testing.assert_close(gradient, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [4, 8, 16, 32, 128, 136, 1024, 8191, 8192, 8200, 16384])
def test_signs_and_traces_at_vector_block_and_chunk_boundaries(target, size, dtype):
    """Nine probes take several passes on a GPU. Sums of small integers are exact in every dtype."""
    negated = torch.rand(size, device=target.device) < 0.5
    probes = (KEY, 2, kernels.pack_sign_mask(negated))
    products = torch.randint(-3, 4, (9, 3, size), device=target.device).to(dtype)
    signs = draw_signs(probes, products, "torch")
    assert torch.equal(draw_signs(probes, products, target.backend), signs)
    expected = (signs * products).double().sum(0)
    total, terms = run_trace(probes, products, 9.0, None, target.backend)
    assert torch.equal(terms.double(), expected)
    torch.testing.assert_close(total, expected.sum(1), rtol=1e-14, atol=1e-11)


def test_a_sample_with_more_chunks_than_a_block_has_threads(target):
    if target == ("triton", "cpu"):
        pytest.skip("too slow in Triton's interpreter")
    x = torch.randint(-3, 4, (2, 257 * 8192 + 1), device=target.device).float()
    table = x.new_tensor(
        kernels.pack_coefficients([(1, 0, 0, 0), (0, 2, 0, 0)]), dtype=torch.float64
    )
    sums, _ = kernels.moments(table, x, x, backend=target.backend)
    first, second = x.double().sum(1), x.double().square().sum(1)
    assert torch.equal(sums, torch.stack([first, 2 * first, second, 2 * second, 4 * second]))
