"""Likelihoods against closed forms."""

import math

import numpy as np
import pytest
import torch
from torch.special import ndtr

import sdekern as sk
from tests.support import PROCESSES, gaussian, natural_prediction

each_process = pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)


def compute_errors(mixture, process, x, prediction=None, **options):
    """With the true prior, the exact answer is the mixture's density at the lowest level."""
    model = mixture.model(process, prediction or natural_prediction(process))
    result = sk.log_likelihood(
        model, x, prior=lambda z: mixture.log_prob(z, *process.highest[1:]), **{"seed": 0} | options
    )
    return result.log_prob - mixture.log_prob(x, *process.lowest[1:]), result


@each_process
def test_gaussian_with_the_default_prior(process):
    x = torch.cat([torch.zeros(1, 4), 0.5 * torch.randn(20, 4)])
    result = sk.log_likelihood(gaussian(4).model(process, natural_prediction(process)), x)
    exact = torch.distributions.Normal(0, 0.5).log_prob(x.double()).sum(1)
    torch.testing.assert_close(result.log_prob, exact, rtol=0, atol=0.01)
    expected_latent = 2 * x * process.prior_std(process.highest)
    torch.testing.assert_close(result.latent, expected_latent, rtol=5e-3, atol=0)
    assert not result.stderr.any() and result.nfe == result.sample_nfe.max()


@each_process
@pytest.mark.parametrize(
    ("dimensions", "spread"), [(2, 0.3), (2, 0.01), (8, 0.05), (16, 0.3), (32, 0.2)]
)
def test_mixtures_with_defaults(process, dimensions, spread):
    mixture = sk.GaussianMixture.random(dimensions, 6, seed=2, spread=spread)
    x = mixture.sample(40).float()
    assert compute_errors(mixture, process, x)[0].abs().max() < 0.05


def test_points_between_modes():
    mixture = sk.GaussianMixture([[-1.0, 0], [1.0, 0]], 0.09 * torch.eye(2).expand(2, 2, 2))
    x = torch.stack([torch.linspace(-2, 2, 21), torch.zeros(21)], dim=1)
    assert compute_errors(mixture, sk.VP(), x)[0].abs().max() < 0.05


@pytest.mark.parametrize("prediction", ["eps", "score", "x0", "v", "velocity"])
@pytest.mark.parametrize("autodiff", ["vjp", "jvp"])
def test_every_prediction_type(prediction, autodiff):
    mixture = sk.GaussianMixture.random(3)
    error, result = compute_errors(
        mixture, sk.VP(), mixture.sample(5), prediction, autodiff=autodiff
    )
    assert error.abs().max() < 0.02 and result.autodiff == autodiff


def test_zero_terminal_snr():
    process, mixture = (
        sk.DiscreteVP([*np.linspace(1e-4, 0.02, 999), 1]),
        sk.GaussianMixture.random(3),
    )
    assert compute_errors(mixture, process, mixture.sample(9), "v")[0].abs().max() < 0.02
    with pytest.raises(ValueError, match="x0 cannot be recovered"):
        compute_errors(mixture, process, mixture.sample(9), "eps")


def test_error_decreases_with_steps_and_tolerance():
    mixture = sk.GaussianMixture.random(2, spread=0.7)
    x = mixture.sample(20)

    def error(**options):
        return compute_errors(mixture, sk.VE(), x, **options)[0].abs().mean()

    assert error(steps=160) < error(steps=40) / 50
    assert error(tolerance=1e-4) < 1e-4


@pytest.mark.parametrize("name", ["VE", "VP"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((192,), {}),
        ((3, 8, 8), {}),
        ((192,), {"probes": 3}),
        ((3, 8, 8), {"steps": 40, "probes": 2}),
    ],
)
def test_probes_are_unbiased_and_stderr_is_calibrated(name, shape, options):
    mixture = sk.GaussianMixture.random(192, 2)
    x = mixture.sample(150).float().view(-1, *shape)
    error, result = compute_errors(mixture, PROCESSES[name], x, **options)
    assert error.mean().abs() < 3 * error.std() / len(x) ** 0.5
    assert 0.8 < result.stderr.square().mean().sqrt() / error.std() < 1.25


def test_sign_patterns_reduce_variance_and_hold_probes_increases_it():
    def make_covariance(size, correlation):
        return correlation ** (torch.arange(size) - torch.arange(size)[:, None]).abs()

    covariance = torch.kron(
        make_covariance(3, 0.98), torch.kron(make_covariance(8, 0.6), make_covariance(8, 0.6))
    )
    mixture = sk.GaussianMixture(torch.zeros(1, 192), covariance[None] / 4)
    x = mixture.sample(150).float()
    patterned, result = compute_errors(mixture, sk.VP(), x.view(-1, 3, 8, 8))
    fresh = compute_errors(mixture, sk.VP(), x)[0]
    held, held_result = compute_errors(mixture, sk.VP(), x, hold_probes=True)
    assert patterned.std() < 0.75 * fresh.std() < 0.3 * held.std()
    assert 1 / 1.5 < result.stderr.mean() / patterned.std() < 1.5
    assert 0.9 < held_result.stderr.mean() / held.std() < 1.5


@pytest.mark.parametrize("probes", [1, 4, "exact"])
def test_trace_mean_and_variance_for_a_known_jacobian(probes):
    jacobian, process = torch.tensor([[1.0, 2.0], [2.0, 3.0]]), sk.VE(1.0, 1.1)
    model, x = sk.Model(lambda x, t: x @ jacobian, process), torch.zeros(4000, 2)
    options = {"probes": probes, "hold_probes": probes != "exact", "prior": lambda z: z[:, 0] * 0}
    trace = sk.log_likelihood(model, x, seed=0, steps=12, **options).log_prob / 0.1
    assert trace.mean() == pytest.approx(4, abs=1e-3 if probes == "exact" else 0.2)
    assert trace.var() == pytest.approx(0 if probes == "exact" else 16 / probes, rel=0.1, abs=1e-9)


@pytest.mark.parametrize(
    ("data_range", "levels", "bits"),
    [((0.0, 1.0), 256, 8), ((-1.0, 1.0), 256, 8), ((-1.0, 1.0), 32, 5)],
)
def test_uniform_density_gives_log2_levels_bits(data_range, levels, bits):
    def eps(x, t):
        sigma = t.view(-1, 1, 1, 1)
        # Reflected to the nearer edge, where the normal's tail is accurate.
        side = torch.where(x > sum(data_range) / 2, 1.0, -1.0)
        near, far = (
            (edge * (data_range[1] - data_range[0]) / 2 - side * (x - sum(data_range) / 2)) / sigma
            for edge in (1, -1)
        )
        density = (torch.exp(-(near**2) / 2) - torch.exp(-(far**2) / 2)) / math.sqrt(2 * math.pi)
        return side * density / (ndtr(near) - ndtr(far))

    model = sk.Model(eps, sk.VE(1e-5, 500), dtype=torch.float64)
    images = torch.randint(levels, (3, 3, 6, 6), dtype=torch.uint8)
    result = sk.bits_per_dim(model, images, levels=levels, data_range=data_range, seed=0)
    torch.testing.assert_close(
        result.bits_per_dim, torch.full((3,), bits).double(), rtol=0, atol=0.01
    )
