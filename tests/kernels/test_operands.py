"""Tensors whose memory does not contain their values in order, and the fast paths."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sdekern import kernels, ops
from sdekern.kernels import Distribution, checks, launch
from sdekern.kernels.backends import NATIVE
from sdekern.kernels.checks import FLOAT_DTYPES

CPU = torch.device("cpu")
GUIDED = kernels.pack_coefficients([(0.5, 2.0, 0, 0)], guidance=3.0)


def make_negated_view(tensor):
    """The same values, stored with the opposite sign."""
    return torch._neg_view(-tensor)


def fail(*_):
    raise AssertionError("took the validating path")


@pytest.mark.parametrize("shape", [(1, 1), (3, 70)])
@pytest.mark.parametrize(
    "which", ["coefficients", "x", "out", "output", "buffer", "uncond", "seed", "ids"]
)
def test_a_step_respects_the_negative_bit(target, shape, which):
    def run(coefficients, x, out, output, buffer, uncond, seed, ids):
        return kernels.step(
            coefficients, x, out, [output], [buffer], uncond, (seed, ids, 0), target.backend
        )[0]

    coefficients = kernels.pack_coefficients([(0.5, 2.0, 0, 0.25, -1.0)], guidance=3.0)
    operands = {name: torch.randn(shape) for name in ("x", "out", "output", "buffer", "uncond")}
    operands |= {"coefficients": torch.tensor(coefficients).double(), "seed": torch.tensor([7])}
    operands |= {"ids": torch.arange(shape[0]) + 1}
    operands = {name: tensor.to(target.device) for name, tensor in operands.items()}
    expected = run(**operands).clone()
    assert torch.equal(run(**operands | {which: make_negated_view(operands[which])}), expected)


@pytest.mark.parametrize("which", ["total", "jv", "weight", "ids"])
def test_a_trace_respects_the_negative_bit(target, which):
    def run(total, jv, weight, ids):
        return ops.trace_accumulate(total, jv, weight, seed=0, ids=ids, backend=target.backend)

    operands = {"total": torch.randn(3).double(), "jv": torch.randn(2, 3, 70)}
    operands |= {"weight": torch.randn(3).double(), "ids": torch.tensor([4, 9, 2])}
    operands = {name: tensor.to(target.device) for name, tensor in operands.items()}
    expected = run(**operands | {"total": operands["total"].clone()})
    assert torch.equal(run(**operands | {which: make_negated_view(operands[which])}), expected)


def test_noise_respects_the_negative_bit(target):
    def run(ids):
        return ops.randn((2, 5), seed=0, ids=ids, device=target.device, backend=target.backend)

    ids = torch.tensor([4, 9], device=target.device)
    assert torch.equal(run(ids), run(make_negated_view(ids)))


@pytest.mark.parametrize("first", [0, 1])
def test_zero_tensors_without_storage_and_conjugate_views(target, first):
    x = torch.randn(3 - first, 70, device=target.device)
    zeros = torch._efficientzerotensor((3, 70), device=target.device)[first:]
    imaginary = torch.complex(x, -x).conj().imag
    for _ in range(2):  # the second call tries the back end before any check
        (y,) = kernels.step(GUIDED, x, imaginary, [x * 0], (), zeros, backend=target.backend)
        torch.testing.assert_close(y, 6.5 * x)


@given(
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    dtype=st.sampled_from(FLOAT_DTYPES),
    channels_last=st.booleans(),
    data=st.data(),
)
def test_a_step_reads_a_network_output_of_any_strides(shape, dtype, channels_last, data):
    def strided():
        strides = [data.draw(st.sampled_from([0, 1, 2, 9, 18, 81])) for _ in shape]
        return torch.randn(3000).to(dtype).as_strided(shape, strides, 3)

    x, out, uncond = torch.randn(shape), strided(), strided()
    if channels_last and x.ndim == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    y = torch.empty_like(x)
    kernels.step(GUIDED, x, out, [y], (), uncond)
    torch.testing.assert_close(y, 0.5 * x + 2 * torch.lerp(uncond.float(), out.float(), 3.0))


def test_a_large_strided_output_skips_the_checks(monkeypatch):
    x, out = torch.randn(3, 200, 100), torch.randn(3, 100, 200).mT
    expected = kernels.step(GUIDED, x, out.contiguous(), [torch.empty_like(x)])[0]
    monkeypatch.setattr(launch, "_validate_and_step", fail)
    assert torch.equal(kernels.step(GUIDED, x, out, [torch.empty_like(x)])[0], expected)


@pytest.mark.parametrize("probes", [None, 3])
@pytest.mark.parametrize("shape", [(), (0, 2), (5, 7)])
def test_a_second_fill_skips_the_checks(monkeypatch, shape, probes):
    def run():
        return kernels.fill(Distribution.NORMAL, shape, (1, 2, 3), 4, probes=probes, device=CPU)

    monkeypatch.setattr(launch, "_fast_paths", {})
    expected = run()
    monkeypatch.setattr(checks, "check_noise", fail)
    assert torch.equal(run(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.int32}, "dtype must be"),
        ({"step": -1}, "step must lie"),
        ({"dtype": "float32"}, "dtype must be"),
        ({"step": True}, "step must be an integer"),
        ({"probes": 0}, "probes must lie"),
        ({"probes": -1}, "probes must lie"),
        ({"shape": (1, 2**35)}, "at most 2"),
    ],
)
def test_invalid_fill_arguments_raise_after_the_fast_path_is_cached(options, message):
    valid = {"distribution": Distribution.SIGNS, "shape": (2, 3), "key": (0, 0, 0), "device": CPU}
    kernels.fill(**valid)
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.fill(**valid | options)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_all_finite(device, dtype):
    x = ops.randn((3, 37), seed=0, dtype=dtype, device=device)
    x[0, :2] = torch.tensor([1, -1]).to(x) * torch.finfo(dtype).max
    assert kernels.all_finite(x) and kernels.all_finite(x.T) and kernels.all_finite(x[:0])
    assert NATIVE.is_finite_host_tensor(x.cpu())
    for index in [(0, 0), (1, 20), (2, 36)]:
        for value in (math.nan, -math.nan, math.inf, -math.inf):
            broken = x.clone()
            broken[index] = value
            assert not kernels.all_finite(broken) and not kernels.all_finite(broken.T)
            assert not kernels.all_finite(broken.clone().requires_grad_())
            assert kernels.all_finite(broken[:, 1:20])
