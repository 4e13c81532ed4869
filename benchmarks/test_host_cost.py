"""The host time of a step. On the mock CUDA runtime without values, that is all that is timed."""

import pytest
import torch

import sdekern as sk
from sdekern import ops
from sdekern.kernels import backends
from tests.gpu import standin

CALLS = 500
TABLE = "Host time for a small step"
CONTENDERS = {"sdekern": "cuda", "sdekern (triton)": "triton"}


def make_steps(device, backend):
    """By case: the sdekern call, and the same work in eager PyTorch."""
    x, eps, uncond, old, older, y = torch.empty(6, 1, 4, 64, 64, device=device)
    options = {"out": y, "backend": backend}
    weights = (0.9, -0.4, 0.2, -0.05)

    def guided():
        torch.lerp(uncond, eps, 7.5, out=y).mul_(-0.4)
        y.add_(x, alpha=0.9).add_(old, alpha=0.2).add_(older, alpha=-0.05)

    return {
        "`ddim_step`": (
            lambda: ops.ddim_step(x, eps, 0.6, 0.8, 0.8, 0.6, **options),
            lambda: torch.mul(x, 1.3, out=y).add_(eps, alpha=-0.5),
        ),
        "`vp_sde_step`": (
            lambda: ops.vp_sde_step(x, eps, 0.02, 0.7, seed=0, step=3, **options),
            lambda: y.normal_(0, 0.14).add_(x, alpha=1.01).add_(eps, alpha=-0.03),
        ),
        "`multistep`, guided": (
            lambda: ops.multistep(
                x, eps, (old, older), weights, uncond=uncond, guidance=7.5, **options
            ),
            guided,
        ),
    }


@pytest.fixture(autouse=True)
def require_cuda(device, monkeypatch):
    if device.type != "cuda":
        pytest.skip("needs a GPU or the mock CUDA runtime")
    if not standin.COMPUTES:
        monkeypatch.setattr(backends, "compare_with_torch", lambda backend, device: 0.0)
        monkeypatch.setattr("sdekern.kernels.all_finite", lambda x: True)


def get_backend(contender):
    if CONTENDERS.get(contender) == "cuda":
        pytest.importorskip("sdekern.kernels._cuda", reason="built without nvcc")
    return CONTENDERS.get(contender)


@pytest.mark.parametrize("contender", [*CONTENDERS, "eager"])
@pytest.mark.parametrize("case", make_steps("meta", None))
def test_step(measure, device, quick, case, contender):
    step = make_steps(device, get_backend(contender))[case][contender == "eager"]
    calls = 1 if quick else CALLS

    def run():
        for _ in range(calls):
            step()

    measure(run, TABLE, case, contender, per=calls)


@pytest.mark.parametrize("contender", CONTENDERS)
def test_step_of_a_run(measure, device, quick, contender):
    model = sk.Model(lambda x, t: x, sk.VP(), "v", device=device)
    calls = 3 if quick else CALLS
    sampler = sk.Sampler(model, calls, backend=get_backend(contender))
    measure(lambda: sampler((1, 112), seed=0), TABLE, "in a UniPC run", contender, per=calls)
