import pytest
import torch

import sdekern as sk
from tests.support import GPU, MLP

# Without a device, test_standin.py runs all the others in a process on the mock CUDA runtime.
collect_ignore_glob = ["test_standin.py"] if GPU else ["test_gpu_*.py"]


@pytest.fixture(params=["cuda", "triton"])
def backend(request, monkeypatch):
    """Each GPU back end, set as the default."""
    pytest.importorskip("sdekern.kernels._cuda" if request.param == "cuda" else "triton")
    monkeypatch.setenv("SDEKERN_BACKEND", request.param)
    return request.param


@pytest.fixture
def model():
    return sk.Model(MLP().cuda(), sk.VP(), "v")


@pytest.fixture
def second_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    return torch.device("cuda", 1)
