"""The device and stream on which both GPU back ends launch their kernels."""

import subprocess
import sys

import pytest
import torch

from sdekern import ops
from tests.gpu.support import count_second_call, get_launch_target
from tests.support import ROOT

SHAPE = (2, 4)
STEP_ON_A_NEW_THREAD = """
import torch, sdekern as sk
from concurrent.futures import ThreadPoolExecutor
from tests.gpu.support import get_initialized_devices

torch.cuda.set_device(1)
x = torch.ones(2, 8, device="cuda:1")
out = torch.empty_like(x)
for _ in range(2):
    with ThreadPoolExecutor() as pool:
        pool.submit(sk.ops.ddim_step, x, x, 0.5, 0.5, 0.5, 0.5, out=out).result()
assert torch.allclose(out.cpu(), torch.ones(2, 8))
assert get_initialized_devices() == [1]
"""


def test_a_graph_replay_counts_as_one_launch():
    x, graph = torch.ones(SHAPE, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1).mul_(2).sub_(3)
    assert count_second_call(graph.replay) == (1, 0)


def test_kernels_launch_on_the_current_stream(backend):
    x, stream = torch.zeros(SHAPE, device="cuda"), torch.cuda.Stream()

    def apply_step():
        return ops.ve_euler_step(x, x, 2.0, 1.0)

    apply_step()
    default_target = get_launch_target(apply_step)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert get_launch_target(apply_step) == get_launch_target(x.neg) != default_target
        torch.cuda._sleep(50_000_000)
        x.fill_(1)
        assert (apply_step() == 0.25).all()


def test_kernels_launch_on_the_device_of_their_operands(backend, second_device):
    x = torch.ones(SHAPE, device=second_device)
    y = torch.empty_like(x)
    for _ in range(2):  # the first call validates its operands, and the second takes the fast path
        device_index, _ = get_launch_target(lambda: ops.ve_euler_step(x, x, 2.0, 1.0, out=y))
        assert device_index == 1 and torch.cuda.current_device() == 0
        assert (y == 0.25).all()
    assert ops.ve_euler_step(x, x, 2.0, 1.0).device == second_device
    with pytest.raises(ValueError, match="is on device cuda:0"):
        ops.ve_euler_step(x, x.to("cuda:0"), 2.0, 1.0)


def test_a_step_on_a_new_thread_initializes_no_other_device(backend, second_device):
    command = [sys.executable, "-c", STEP_ON_A_NEW_THREAD]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
