"""The launches and synchronizations for each network call; the network is the identity."""

import pytest
import torch

import sdekern as sk
from sdekern.likelihood import control
from tests.gpu.support import count_second_call


def count_operations_per_call(monkeypatch, shape, *settings):
    """The difference between two solves, each given as (steps, the longest adaptive step)."""
    model, results = sk.Model(lambda x, t: x, sk.VP(), "v"), []
    x = torch.randn(shape).cuda()

    def count_operations(steps, max_step_size):
        monkeypatch.setattr(control, "MAX_PROBED_STEP_SIZE", max_step_size)
        total = count_second_call(
            lambda: results.append(sk.log_likelihood(model, x, seed=0, steps=steps))
        )
        return results[-1].nfe, *total

    short, long = (count_operations(*setting) for setting in settings)
    calls, launches, syncs = (b - a for a, b in zip(short, long, strict=True))
    assert calls >= 4
    return launches / calls, syncs / calls


@pytest.mark.parametrize("shape", [(2, 40), (2, 4, 4, 4)])
def test_a_fixed_grid_call_does_not_synchronize(backend, monkeypatch, shape):
    launches, syncs = count_operations_per_call(monkeypatch, shape, (12, None), (16, None))
    assert launches <= 7 and syncs == 0


def test_an_adaptive_call_synchronizes_once(monkeypatch):
    launches, syncs = count_operations_per_call(monkeypatch, (2, 40), (None, 0.3), (None, 0.24))
    assert launches <= 8 + 2 and syncs == 1  # with one copy each way
