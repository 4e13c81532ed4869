"""Single ops with `out=`, versus in-place eager PyTorch and torch.compile."""

import math

import pytest
import torch

from benchmarks.records import format_shape
from sdekern import ops
from sdekern.kernels import backends

SHAPES = [
    (1, 16, 7),
    (1, 4, 64, 64),
    (66, 3, 32, 32),
    (100_000, 2),
    (16, 4, 128, 128),
    (160, 4, 128, 128),
]
GPU_SHAPE = (2048, 4, 128, 128)
CONTENDERS = ["sdekern", "sdekern (triton)", "eager", "torch.compile"]
PROBES = 4


@pytest.fixture(params=[*SHAPES, GPU_SHAPE], ids=format_shape)
def shape(request, device):
    if request.param == GPU_SHAPE and device.type != "cuda":
        pytest.skip("sized for a GPU")
    return request.param


@pytest.fixture
def compare(shape, measure, device):
    """Times one contender. A fused kernel reads or writes `tensor_count` tensors."""

    def run(table, contender, tensor_count, *, fused, eager, formula=None):
        function = eager
        if contender.startswith("sdekern"):
            name = "triton" if "triton" in contender else None
            if name and device.type != "cuda":
                pytest.skip("Triton is timed on GPUs only")
            backend = backends.select(device, name).name
            function = lambda: fused(backend)  # noqa: E731
        elif contender == "torch.compile":
            torch.compiler.reset()
            function = torch.compile(formula, dynamic=False)
        measure(
            function,
            table,
            format_shape(shape),
            contender,
            bytes=4 * tensor_count * math.prod(shape),
        )

    return run


def make_tensors(count, shape, device):
    return [torch.randn(shape, device=device) for _ in range(count)]


def test_copy(compare, shape, device):
    x, y = make_tensors(2, shape, device)
    compare("Plain step", "floor (copy)", 2, fused=None, eager=lambda: y.copy_(x))


@pytest.mark.parametrize("contender", [*CONTENDERS, "floor (torch.add)"])
def test_plain_step(compare, shape, device, contender):
    """DDIM. One torch.add cannot scale x as well, so it is a lower bound, not a baseline."""
    x, eps, y = make_tensors(3, shape, device)
    on_x, on_eps = 0.8 / 0.6, 0.6 - 0.8 * 0.8 / 0.6
    eager = {
        "floor (torch.add)": lambda: torch.add(x, eps, alpha=on_eps, out=y),
        "eager": lambda: torch.mul(x, on_x, out=y).add_(eps, alpha=on_eps),
    }
    compare(
        "Plain step",
        contender,
        3,
        fused=lambda backend: ops.ddim_step(x, eps, 0.6, 0.8, 0.8, 0.6, out=y, backend=backend),
        eager=eager.get(contender),
        formula=lambda: y.copy_(on_x * x + on_eps * eps),
    )


@pytest.mark.parametrize("contender", CONTENDERS)
def test_noisy_step(compare, shape, device, contender):
    x, eps, y = make_tensors(3, shape, device)
    beta, sigma = 0.02, 0.7
    on_x, on_eps, root = 1 + beta / 2, -beta / sigma, beta**0.5
    compare(
        "Noisy step",
        contender,
        3,
        fused=lambda backend: ops.vp_sde_step(
            x, eps, beta, sigma, seed=0, step=3, out=y, backend=backend
        ),
        eager=lambda: y.normal_(0, root).add_(x, alpha=on_x).add_(eps, alpha=on_eps),
        formula=lambda: y.copy_(on_x * x + on_eps * eps + root * torch.randn_like(x)),
    )


@pytest.mark.parametrize("contender", CONTENDERS)
def test_guided_multistep(compare, shape, device, contender):
    x, eps, uncond, old, older, y = make_tensors(6, shape, device)
    a, b, c, d = weights = (0.9, -0.4, 0.2, -0.05)

    def eager():
        torch.lerp(uncond, eps, 7.5, out=y).mul_(b)
        y.add_(x, alpha=a).add_(old, alpha=c).add_(older, alpha=d)

    compare(
        "Guidance with two history terms",
        contender,
        6,
        fused=lambda backend: ops.multistep(
            x, eps, (old, older), weights, uncond=uncond, guidance=7.5, out=y, backend=backend
        ),
        eager=eager,
        formula=lambda: y.copy_(a * x + b * (uncond + 7.5 * (eps - uncond)) + c * old + d * older),
    )


@pytest.mark.parametrize("contender", CONTENDERS)
def test_probes(compare, shape, device, contender):
    (jv,) = make_tensors(1, (PROBES, *shape), device)
    total = torch.zeros(shape[0], dtype=torch.float64, device=device)

    def fused(backend):
        ops.rademacher(shape, PROBES, seed=0, step=3, device=device, backend=backend)
        ops.trace_accumulate(total, jv, 0.1, seed=0, step=3, backend=backend)

    def unfused():
        v = torch.randint_like(jv, 2).mul_(2).sub_(1)
        total.add_((v * jv).flatten(2).sum((0, 2), dtype=torch.float64), alpha=0.1 / PROBES)
        return v

    compare(
        "Four probes with accumulation",
        contender,
        2 * PROBES,
        fused=fused,
        eager=unfused,
        formula=unfused,
    )


@pytest.mark.parametrize("with_out", [True, False])
@pytest.mark.parametrize("contender", ["sdekern", "floor (torch.add)"])
def test_cost_of_a_call(measure, device, contender, with_out):
    x, eps, y = make_tensors(3, SHAPES[0], device)
    out = y if with_out else None

    def fused():
        for _ in range(100):
            ops.ddim_step(x, eps, 0.6, 0.8, 0.8, 0.6, out=out)

    def add():
        for _ in range(100):
            torch.add(x, eps, out=out)

    case = "with `out=`" if with_out else "new tensor"
    measure(fused if contender == "sdekern" else add, "A small call", case, contender, per=100)
