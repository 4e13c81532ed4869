"""The likelihood and calibration on a GPU."""

import pytest
import torch

import sdekern as sk
from tests.gpu.support import assert_close, copy_to_cpu, count_second_call
from tests.support import MLP

IDENTITY = sk.Model(lambda x, t: x, sk.VP(), "v", device="cuda")


@pytest.mark.parametrize("probes", [2, "exact"])
def test_a_fixed_grid_matches_the_cpu(backend, model, probes, monkeypatch):
    x, options = torch.randn(2, 3), {"steps": 4, "probes": probes, "seed": 1}
    actual = sk.log_likelihood(model, x.cuda(), **options)
    monkeypatch.delenv("SDEKERN_BACKEND")
    expected = sk.log_likelihood(copy_to_cpu(model), x, **options)
    assert_close((actual.log_prob, actual.latent), (expected.log_prob, expected.latent), 1e-3)


def test_adaptive_steps_find_a_mixtures_density():
    mixture, process = sk.GaussianMixture.random(2, 2, spread=1.0), sk.VP()
    x = mixture.sample(3).float().cuda()
    result = sk.log_likelihood(mixture.model(process), x)
    assert_close(result.log_prob, mixture.log_prob(x, *process.lowest[1:]), 0.03)


def test_forward_mode_agrees(model):
    x = torch.randn(2, 3, device="cuda")
    vjp, jvp = (sk.log_likelihood(model, x, steps=4, autodiff=mode) for mode in ("vjp", "jvp"))
    assert_close(jvp.log_prob, vjp.log_prob)


def test_on_another_device(second_device):
    model, x = sk.Model(MLP().to(second_device), sk.VP(), "v"), torch.randn(2, 3)
    options = {"steps": 4, "probes": 1, "seed": 1}
    result = sk.log_likelihood(model, x.to(second_device), **options).log_prob
    assert result.device == second_device and torch.cuda.current_device() == 0
    assert_close(result, sk.log_likelihood(copy_to_cpu(model), x, **options).log_prob, 1e-3)


def test_a_fixed_grid_synchronizes_once():
    x, likelihood = torch.randn(2, 40, device="cuda"), sk.Likelihood(IDENTITY, steps=5)
    assert count_second_call(lambda: likelihood(x, seed=0)).syncs == 1


def test_an_exact_trace_takes_one_backward_pass_a_call():
    backward_passes = []

    def net(x, t):
        out = 0.5 * x
        if out.requires_grad:
            out.register_hook(lambda gradient: backward_passes.append(None))
        return out

    model = sk.Model(net, sk.VP(), "v", device="cuda")
    sk.log_likelihood(model, torch.randn(4096, 16, device="cuda"), steps=4)
    assert 4 <= len(backward_passes) <= 5


def test_out_of_memory_in_the_backward_pass_propagates():
    def raise_out_of_memory(gradient):
        return torch.empty(1 << 50, device="cuda")

    def net(x, t):
        out = x.sin()
        if out.requires_grad:
            out.register_hook(raise_out_of_memory)
        return out

    with pytest.raises(torch.OutOfMemoryError):
        sk.log_likelihood(sk.Model(net, sk.VP(), "v"), torch.ones(2, 3, device="cuda"), steps=4)


def test_calibration_matches_the_cpu():
    def draw_samples(device):
        means = torch.tensor([[-1.0, 0.0], [1.0, 0.5]], device=device)
        model = sk.GaussianMixture(means, 0.3 * torch.eye(2).expand(2, 2, 2)).model(sk.VP())
        options = {"seed": 0, "paths": 16, "teacher_steps": 8, "rounds": 0, "progress": False}
        return sk.sample(model, (4, 2), solver=sk.calibrate(model, (2,), 2, **options), seed=1)

    assert_close(draw_samples("cuda"), draw_samples("cpu"), 1e-2)


@pytest.mark.parametrize("graph", [False, True])
def test_a_subspace_matches_the_cpu(graph):
    def compute_likelihood(x, graph):
        model = sk.Model(
            lambda x, t: x.sin(), sk.VP(), "v", project=lambda x: x - x.mean(1, keepdim=True)
        )
        return sk.log_likelihood(model, x, seed=0, steps=4, probes=1, graph=graph)

    x = torch.randn(2, 3, 32)
    actual = compute_likelihood(x.cuda(), graph)
    assert actual.dimensions.tolist() == [64, 64]
    assert_close(actual.log_prob, compute_likelihood(x, False).log_prob, 1e-3)


def test_dependent_rows_raise():
    model = sk.Model(lambda x, t: x + x.mean(0), sk.VP(), "v")
    with pytest.raises(ValueError, match="not independent"):
        sk.log_likelihood(model, torch.randn(4, 3, device="cuda"), steps=4)
