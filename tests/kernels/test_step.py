"""The step kernel on every back end, against float64 formulas."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sdekern import kernels
from sdekern.kernels.checks import FLOAT_DTYPES
from tests.kernels import reference

GUARD = 77.0
NOISE_ERROR = 3e-6
dtypes = st.sampled_from(FLOAT_DTYPES)


def make_guarded(shape, dtype, device, offset):
    """A view with guard values on both sides, and the buffer that contains them."""
    size = int(np.prod(shape))
    buffer = torch.full((size + offset + 70,), GUARD, dtype=dtype, device=device)
    return buffer[offset : offset + size].view(shape), buffer


def get_sample(tensor, i):
    return None if tensor is None else tensor[i].double().flatten().cpu().numpy()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    shape=st.sampled_from(
        [(1, 1), (5,), (37, 2), (3, 7, 5), (2, 64), (3, 4, 33), (2, 2053), (3, 1032)]
    ),
    state=dtypes,
    network=dtypes,
    output_dtypes=st.lists(dtypes, min_size=1, max_size=kernels.MAX_OUTPUTS),
    history_count=st.sampled_from([0, 1, 3, kernels.MAX_HISTORY]),
    options=st.sets(st.sampled_from(["guided", "clamped", "noisy"])),
    passed_as=st.sampled_from(["value", "shared", "per sample"]),
    offset=st.sampled_from([1, 3, 64]),
)
def test_any_step_matches_float64(
    target, shape, state, network, output_dtypes, history_count, options, passed_as, offset
):
    def operand(dtype):
        return make_guarded(shape, dtype, target.device, offset)[0].copy_(torch.randn(shape))

    batch, rng = shape[0], np.random.default_rng(history_count)
    x, out, history = (
        operand(state),
        operand(network),
        [operand(state) for _ in range(history_count)],
    )
    uncond = operand(network) if "guided" in options else None
    count = batch if passed_as == "per sample" else 1
    table = rng.uniform(-1, 1, (count, 5 + len(output_dtypes) * (4 + history_count)))
    table[:, 3] = 0.6 if "clamped" in options else 0
    table[:, 4] = rng.integers(2**32, size=count)
    coefficients = (
        tuple(table[0].tolist()) if passed_as == "value" else torch.tensor(table).to(target.device)
    )
    seeds, ids = rng.integers(2**63, size=batch), rng.integers(2**48, size=batch)
    key = (torch.tensor(seeds).to(target.device), torch.tensor(ids).to(target.device), 0)
    guarded_outputs = [make_guarded(shape, dtype, target.device, offset) for dtype in output_dtypes]
    outputs, buffers = zip(*guarded_outputs, strict=True)
    before = [tensor.clone() for tensor in (x, out, *history)]

    noisy = "noisy" in options
    kernels.step(
        coefficients, x, out, outputs, history, uncond, key if noisy else None, target.backend
    )

    for i in range(batch):
        numbers = table[i % count]
        z = reference.normals(int(seeds[i]), int(ids[i]), int(numbers[4]), 0, x[0].numel()) * noisy
        tensors = (get_sample(tensor, i) for tensor in (x, out, uncond))
        expected = reference.step(
            numbers, *tensors, z, [get_sample(tensor, i) for tensor in history]
        )
        for output, values in zip(outputs, expected, strict=True):
            # Half precision is reached through float32, so it may round twice.
            rounding = torch.finfo(output.dtype).eps * 1.01
            arithmetic = (1e-13 if state == torch.float64 else 4e-6) + NOISE_ERROR * noisy
            np.testing.assert_allclose(
                get_sample(output, i),
                values,
                rounding,
                arithmetic + 6e-8 * (output.dtype == torch.float16),
            )
    assert all(map(torch.equal, before, (x, out, *history)))
    for buffer in buffers:
        assert (buffer[:offset] == GUARD).all() and (buffer[offset + x.numel() :] == GUARD).all()


def test_outputs_may_alias_other_inputs(target):
    x, out, buffer = (torch.randn(3, 203, device=target.device) for _ in range(3))
    expected = [buffer + out, x * 2]
    coefficients = kernels.pack_coefficients([(0, 1, 0, 0, 1), (2, 0, 0, 0, 0)])
    kernels.step(coefficients, x, out, [x, buffer], [buffer], backend=target.backend)
    assert torch.equal(x, expected[0]) and torch.equal(buffer, expected[1])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_clamp_propagates_nan(target, dtype):
    x = torch.tensor([[float("nan"), 9.0, -9.0, 0.25] * 33], dtype=dtype, device=target.device)
    coefficients = kernels.pack_coefficients([(0, 0, 1, 0)], clamp=(1, 0, 1))
    (y,) = kernels.step(
        coefficients, x, torch.zeros_like(x), [torch.empty_like(x)], backend=target.backend
    )
    torch.testing.assert_close(y, x.clamp(-1, 1), equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_as_torch_does(target, dtype):
    if dtype == torch.bfloat16 and target == ("triton", "cpu"):
        pytest.skip("Triton's interpreter truncates to bfloat16")
    every = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    x = torch.cat([every, (every[1:] + every[:-1]) / 2, every * 1.0003]).to(target.device)
    y = torch.empty_like(x, dtype=dtype)
    kernels.step(
        kernels.pack_coefficients([(1, 0, 0, 0)]),
        x,
        torch.zeros_like(x),
        [y],
        backend=target.backend,
    )
    torch.testing.assert_close(y, x.to(dtype), equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_cpu_results_do_not_depend_on_threads(threads):
    def run():
        key = (5, 0, kernels.Stream.FIRST_PROBE)
        coefficients = kernels.pack_coefficients([(0.9, 0.3, 0, 0.5)], step=2)
        total = kernels.trace(kernels.TraceOperands(torch.zeros(3).double(), x[None], 1.0, key))[0]
        return *kernels.step(coefficients, x, x, [torch.empty_like(x)], key=key), total

    x, before = torch.randn(3, 50_001), torch.get_num_threads()
    expected = run()
    torch.set_num_threads(threads)
    try:
        assert all(map(torch.equal, run(), expected))
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_indices_past_32_bits(device):
    size = 2**31 + 131
    x = torch.empty(size, dtype=torch.bfloat16, device=device).view(1, -1)
    x[0, -300:] = 3
    kernels.step(kernels.pack_coefficients([(1, 1, 0, 0)]), x, x, [x])
    assert (x[0, -300:] == 6).all()
