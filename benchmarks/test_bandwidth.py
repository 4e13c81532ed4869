"""Device time of each kernel, without the host's launch cost, beside a device copy."""

import math
from functools import partial

import pytest
import torch

from benchmarks.records import format_shape
from sdekern import kernels, ops
from sdekern.kernels import Stream, TraceOperands

# The first has 512 MiB in each float32 tensor. The second cannot fill a GPU with a block a sample.
SHAPES = [(2048, 4, 128, 128), (1, 4, 128, 128)]
QUICK_SHAPE = (2, 4, 8, 8)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
BACKENDS = {"sdekern": "cuda", "sdekern (triton)": "triton"}
PROBES = 4
KERNEL_NAMES = [
    "plain step",
    "noisy step",
    "guided multistep",
    "normal noise",
    "4 probes",
    "trace of 1 probe",
    "trace of 4 probes",
    "trace of 4 probes, with terms",
    "moments",
]


def make_kernels(shape, dtype, device, backend):
    """By name: the call, and the number of tensors of `shape` that it must read or write."""
    products = torch.randn(PROBES, *shape, dtype=dtype, device=device)
    x, eps, uncond, history = products
    y = torch.empty_like(x)
    total = torch.zeros(shape[0], dtype=torch.float64, device=device)
    lines = [(1.0, -1.0, 0.0, 0.0), (0.0, 1.0, 0.0, 0.0)]
    table = torch.tensor(kernels.pack_coefficients(lines), dtype=torch.float64, device=device)
    trace_operands = TraceOperands(
        total, products, 0.1, (0, 0, Stream.FIRST_PROBE), 3, None, y, False
    )
    step_options = {"out": y, "backend": backend}
    fill_options = {"seed": 0, "dtype": dtype, "device": device, "backend": backend}
    multistep = partial(ops.multistep, x, eps, [history], (0.9, -0.4, 0.2), **step_options)
    trace = partial(ops.trace_accumulate, total, weight=0.1, seed=0, backend=backend)
    calls = [
        (partial(ops.ddim_step, x, eps, 0.6, 0.8, 0.8, 0.6, **step_options), 3),
        (partial(ops.vp_sde_step, x, eps, 0.02, 0.7, seed=0, **step_options), 3),
        (partial(multistep, uncond=uncond, guidance=7.5), 5),
        (partial(ops.randn, shape, **fill_options), 1),
        (partial(ops.rademacher, shape, PROBES, **fill_options), PROBES),
        (partial(trace, products[:1]), 1),
        (partial(trace, products), PROBES),
        (partial(kernels.trace, trace_operands, backend), PROBES + 1),
        (partial(kernels.moments, table, x, eps, backend=backend), 2),
    ]
    return dict(zip(KERNEL_NAMES, calls, strict=True))


@pytest.fixture(params=SHAPES, ids=format_shape)
def shape(request, device, quick):
    if device.type != "cuda":
        pytest.skip("needs a GPU or the mock CUDA runtime")
    return QUICK_SHAPE if quick else request.param


@pytest.fixture(params=DTYPES)
def dtype(request):
    return DTYPES[request.param]


@pytest.fixture
def measure_kernel(measure, shape, dtype):
    table = f"Device time, {format_shape(shape)} in {str(dtype).removeprefix('torch.')}"

    def run(function, tensor_count, case, contender):
        byte_count = tensor_count * math.prod(shape) * dtype.itemsize
        measure(function, table, case, contender, device_only=True, bytes=byte_count)

    return run


def test_copy(measure_kernel, shape, dtype, device):
    x, y = torch.randn(2, *shape, dtype=dtype, device=device)
    measure_kernel(partial(y.copy_, x), 2, "copy", "floor (copy)")


@pytest.mark.parametrize("contender", BACKENDS)
@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_kernel(measure_kernel, shape, dtype, device, name, contender):
    if BACKENDS[contender] == "cuda":
        pytest.importorskip("sdekern.kernels._cuda", reason="built without nvcc")
    measure_kernel(*make_kernels(shape, dtype, device, BACKENDS[contender])[name], name, contender)
