"""Rescaling the data and the process by s changes a log density by -D·log s, and nothing else."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sdekern as sk
from tests.support import MLP

MIXTURE = sk.GaussianMixture.random(4)


def rescale_model(net, prediction, scale):
    unit = {"eps": 1, "x0": scale, "score": 1 / scale}[prediction]
    process = sk.VE(0.002 * scale, 80 * scale)
    return sk.Model(lambda x, t: unit * net(x / scale, t / scale), process, prediction)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    st.sampled_from([1e-6, 0.1, 300.0, 1e5]),
    st.sampled_from(["eps", "x0", "score"]),
    st.sampled_from([{}, {"steps": 12}, {"probes": 1}]),
    st.booleans(),
)
def test_results_are_equivariant(scale, prediction, options, toward_data):
    def solve(scale):
        model = rescale_model(MIXTURE.model(sk.VE(), prediction).net, prediction, scale)
        if toward_data:
            return sk.sample_with_log_prob(model, (3, 4), seed=0, dtype=torch.float64, **options)
        return sk.log_likelihood(model, scale * MIXTURE.sample(3), seed=0, **options)

    actual, expected = solve(scale), solve(1.0)
    assert torch.equal(actual.sample_nfe, expected.sample_nfe)
    torch.testing.assert_close(
        (actual.log_prob + 4 * math.log(scale), actual.stderr, actual.latent / scale),
        (expected.log_prob, expected.stderr, expected.latent),
        rtol=1e-5,
        atol=1e-5,
    )


@pytest.mark.parametrize("scale", [1e-6, 1e5])
@pytest.mark.parametrize("prediction", ["x0", "score"])
def test_a_detached_term_is_detected_in_any_units(scale, prediction):
    exact = MIXTURE.model(sk.VE(), prediction).net
    layers = MLP(4)
    model = rescale_model(lambda x, t: exact(x, t) + layers(x.detach(), t), prediction, scale)
    with pytest.raises(RuntimeError, match="misses part"):
        sk.log_likelihood(model, scale * MIXTURE.sample(8).float())


@pytest.mark.parametrize("shape", [(32,), (64,), (1024,), (4, 4, 4), (2, 32, 32)])
def test_sizes_that_are_powers_of_two(shape):
    """The batch size equals a sample's first size, which invites a transposed broadcast."""
    model = sk.Model(lambda x, t: (x.transpose(0, -1) * t / (1 + t**2)).transpose(0, -1), sk.VE())
    x = torch.randn(min(shape[0], 32), *shape)
    latent = x.double().flatten(1) * math.hypot(1, 80)
    expected = torch.distributions.Normal(0, 80.0).log_prob(latent) + math.log(math.hypot(1, 80))
    actual = sk.log_likelihood(model, x, seed=0).log_prob
    torch.testing.assert_close(actual, expected.sum(1), rtol=1e-3, atol=0)
