"""Graph mode's buffers. On the CPU, a recording of torch's operators replaces the capture.

tests/gpu has the tests of the capture itself.
"""

import pickle
from contextlib import nullcontext

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import sdekern as sk
from sdekern.engine import graphs
from tests.support import MLP


@pytest.fixture
def captures(monkeypatch, device):
    """Lists captures. Like a CUDA graph, the mock freezes every Python value and refuses to
    read a tensor's, so it shows whether all that varies lives in the buffers.
    """
    made, real = [], graphs.capture

    def capture(run, device, inspect):
        made.append(device)
        if device.type == "cuda":
            return real(run, device, inspect)
        run()
        return graphs.record_call(make_fx(run, tracing_mode="real"), nullcontext())

    monkeypatch.setattr(graphs, "capture", capture)
    return made


@pytest.fixture
def model(device):
    return sk.Model(MLP().to(device), sk.VP(), "v")


@pytest.mark.parametrize("solver", ["ddpm", "unipc"])
def test_new_values_need_no_new_capture(model, device, captures, solver):
    graphed, eager = (sk.Sampler(model, 4, solver, graph=graph) for graph in (True, False))
    results = []
    for seed, batch in enumerate([2, 2, 5, 2]):
        cond, uncond = torch.randn(2, batch, 3, device=device)
        ids = range(seed, seed + batch) if seed % 2 else list(range(batch))[::-1]
        options = {"seed": seed, "ids": ids, "cond": cond, "uncond": uncond, "guidance": 2.0 + seed}
        with torch.inference_mode(seed == 0):
            results.append((graphed((batch, 3), **options), eager((batch, 3), **options)))
    assert len(captures) == 2
    for actual, expected in results:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_fixed_grid_likelihood(model, device, captures):
    graphed, eager = (sk.Likelihood(model, steps=5, probes=1, graph=g) for g in (True, False))
    for seed in range(2):
        x, cond = torch.randn(2, 4, 3, device=device)
        actual, expected = (measure(x, seed=seed, cond=cond) for measure in (graphed, eager))
        torch.testing.assert_close(
            vars(actual) | {"autodiff": 0}, vars(expected) | {"autodiff": 0}, rtol=1e-4, atol=1e-4
        )
    assert len(captures) == 1


def test_a_host_read_raises_capture_error(device, captures):
    model = sk.Model(lambda x, t: x * t[0].item(), sk.VP(), device=device)
    with pytest.raises(graphs.CaptureError, match="may not read tensor values"):
        sk.Sampler(model, 2, graph=True)((2, 3))


def test_old_graphs_are_evicted():
    cache = graphs.GraphCache(lambda x: x + 1, sk.Model(MLP(), sk.VP()))
    for size in range(20):
        assert cache(torch.device("cpu"), torch.zeros(size)).sum() == size
    assert len(cache) == graphs.MAX_GRAPHS


def test_unsupported_graph_options_raise(model, device):
    sampler = sk.Sampler(model, 2, graph=True)
    for options in ({"callback": print}, {"grad": True}, {"trajectory": True}):
        with pytest.raises(ValueError, match="without graph=True"):
            sampler((2, 3), **options)
    with pytest.raises(ValueError, match="needs steps"):
        sk.Likelihood(model, graph=True)


def test_a_used_graph_pickles(model, device):
    sampler = sk.Sampler(model, 2, graph=True)
    expected = sampler((2, 3), seed=0)
    assert torch.equal(pickle.loads(pickle.dumps(sampler))((2, 3), seed=0), expected)
