import numpy as np
import pytest
import torch

from sdekern import ops
from sdekern.kernels.checks import FLOAT_DTYPES


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 700, 2), (2, 3, 5, 27), (2, 2, 20_003), (4, 6)])
def test_accumulates_in_float64(target, dtype, shape):
    options = {"seed": 9, "step": 3, "ids": range(5, 5 + shape[1]), "backend": target.backend}
    jv = torch.randn(shape, device=target.device).to(dtype)
    v = ops.rademacher(shape[1:], shape[0], device=target.device, **options)
    start, weight = torch.randn(2, shape[1], dtype=torch.float64, device=target.device)
    terms = (v.double() * jv.double()).reshape(*shape[:2], -1).cpu().numpy()
    expected = start.cpu().numpy() + weight.cpu().numpy() * terms.sum(2).mean(0)

    runs = [ops.trace_accumulate(start.clone(), jv, weight, **options) for _ in range(2)]
    np.testing.assert_allclose(runs[0].cpu(), expected, rtol=0, atol=1e-11)
    assert torch.equal(*runs)


def test_strided_operands(target):
    jv = torch.randn(3, 40, 2, device=target.device).permute(2, 0, 1)
    totals = torch.zeros(2, 3, 2, dtype=torch.float64, device=target.device)
    ops.trace_accumulate(totals[0, :, 0], jv, 0.5, seed=0, backend=target.backend)
    ops.trace_accumulate(totals[1, :, 0], jv.contiguous(), 0.5, seed=0, backend=target.backend)
    assert torch.equal(*totals) and totals[..., 0].all() and not totals[..., 1].any()


@pytest.mark.parametrize("probes", [1, 4])
def test_mean_and_variance_on_a_known_jacobian(probes):
    jacobian, batch = torch.tensor([[1.0, 2.0], [2.0, 3.0]]), 100_000
    jv = ops.rademacher((batch, 2), probes, seed=0) @ jacobian
    total = ops.trace_accumulate(torch.zeros(batch, dtype=torch.float64), jv, 1.0, seed=0)
    assert total.mean() == pytest.approx(4, abs=0.05)
    assert total.var() == pytest.approx(16 / probes, rel=0.02)


@pytest.mark.parametrize(
    ("total", "jv", "weight", "message"),
    [
        (torch.zeros(2), torch.ones(1, 2, 3), 1.0, "must be float64"),
        (torch.zeros(3).double(), torch.ones(1, 2, 3), 1.0, "must have shape"),
        (torch.zeros(2).double(), torch.ones(0, 2, 3), 1.0, "probes must lie"),
        (torch.zeros(2).double(), torch.ones(1, 2, 3), float("nan"), "weight must be finite"),
        (torch.zeros(1).double().expand(2), torch.ones(1, 2, 3), 1.0, "overlaps itself"),
    ],
)
def test_bad_operands(total, jv, weight, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.trace_accumulate(total, jv, weight, seed=0)
