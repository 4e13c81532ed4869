"""Samples with their density."""

import re
import runpy

import pytest
import torch

import sdekern as sk
from tests.support import MLP, PROCESSES, ROOT, gaussian, natural_prediction


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
@pytest.mark.parametrize("dimensions", [2, 16])
def test_the_density_is_that_of_the_samples(process, dimensions):
    mixture = sk.GaussianMixture.random(dimensions)
    model = mixture.model(process, natural_prediction(process))
    result = sk.sample_with_log_prob(model, (64, dimensions), seed=0)
    # What is left of a log weight is the prior's distance from the true top level.
    prior = torch.distributions.Normal(0, process.prior_std(process.highest))
    expected = mixture.log_prob(result.latent, *process.highest[1:])
    expected -= prior.log_prob(result.latent.double()).sum(1)
    log_weights = mixture.log_prob(result.x, *process.lowest[1:]) - result.log_prob
    assert (log_weights - expected).abs().max() < 0.02
    assert not result.stderr.any() and result.nfe == result.sample_nfe.max()


def test_log_weights_in_64_dimensions():
    mixture = sk.GaussianMixture.random(64, 2)
    result = sk.sample_with_log_prob(mixture.model(sk.Flow(), "velocity"), (12, 64), seed=0)
    assert (mixture.log_prob(result.x) - result.log_prob).std() < 0.02


@pytest.mark.parametrize("process", [sk.VE(), sk.VP()], ids=["VE", "VP"])
def test_a_seed_gives_the_samples_of_sample(process):
    model, options = gaussian(6).model(process), {"seed": 3, "ids": [7, 2, 9]}
    result = sk.sample_with_log_prob(model, (3, 2, 3), batch_size=2, **options)
    expected = sk.sample(model, (3, 2, 3), steps=100, **options)
    torch.testing.assert_close(result.x, expected, rtol=3e-3, atol=0)
    noise = result.latent / process.prior_std(process.highest)
    torch.testing.assert_close(sk.sample_with_log_prob(model, noise=noise).x, result.x)


@pytest.mark.parametrize("options", [{}, {"steps": 60}, {"probes": 2}])
def test_it_agrees_with_the_likelihood_of_its_samples(options):
    model, cond = sk.Model(MLP(4), sk.VP(), "v"), torch.randn(8, 4)
    result = sk.sample_with_log_prob(model, (8, 4), cond=cond, seed=0, **options)
    expected = sk.log_likelihood(model, result.x, cond=cond).log_prob
    assert ((result.log_prob - expected).abs() < 0.01 + 4 * result.stderr).all()


@pytest.mark.parametrize("checkpoint", [False, True])
def test_gradients(checkpoint):
    net = MLP(2, 6).double()

    def solve(noise, cond):
        result = sk.sample_with_log_prob(
            sk.Model(net, sk.VP(), "v"), noise=noise, cond=cond, steps=5, checkpoint=checkpoint
        )
        return result.x, result.log_prob

    inputs = [torch.randn(2, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(solve, inputs, fast_mode=True)


def test_an_empty_batch():
    assert sk.sample_with_log_prob(sk.Model(pytest.fail, sk.VP()), (0, 3)).x.shape == (0, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (2, 257)}, "need probes="),
        ({"shape": None}, "Pass a shape"),
        ({"shape": (2, 0)}, "at least one element"),
        ({"noise": torch.zeros(3, 3)}, "noise has shape"),
        ({"dtype": torch.int32}, "dtype must be"),
        ({"prior": torch.distributions.Normal(0, 1)}, "prior"),
        ({"tolerance": -1}, "tolerance must be positive"),
        ({"seed": -1}, "seed must"),
    ],
)
def test_invalid_input_raises_before_any_network_call(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sk.sample_with_log_prob(sk.Model(pytest.fail, sk.VP()), **{"shape": (2, 3)} | options)


def test_the_importance_sampling_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "importance.py"), run_name="__main__")
    log_z, stderr, _ = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert log_z == pytest.approx(2.0637, abs=0.03) and stderr < 0.015
