import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from sdekern.kernels import backends
from tests.support import GPU, Target

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=backends.NAMES)
def target(request, monkeypatch):
    """Each back end, on the GPU if there is one. Without one, CUDA kernels run on the host."""
    name = request.param
    if name == "cuda":
        pytest.importorskip("sdekern.kernels._cuda", reason="built without nvcc")
        if not GPU:
            native = backends._import_backend(name)
            monkeypatch.setitem(backends._selected, (name, torch.device("cpu")), native)
            monkeypatch.setattr("sdekern.kernels.launch._fast_paths", {})
    if name == "triton":
        pytest.importorskip("triton")
    return Target(name, "cuda" if GPU and name != "cpu" else "cpu")


@pytest.fixture(params=["cpu", "cuda"] if GPU else ["cpu"])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture(autouse=True)
def seeded_generator():
    torch.manual_seed(0)
