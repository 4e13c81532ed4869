"""The accuracy of the default solver and grid."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sdekern as sk
from tests.support import gaussian


def compute_sample_std(process, std, prediction="x0", dtype=torch.float64, solver=None):
    """A deterministic run on Gaussian data is linear, so a noise of 1 gives the samples' std."""
    model = gaussian(1, std).model(process, prediction)
    return float(sk.sample(model, noise=torch.ones(1, 1, dtype=dtype), solver=solver))


def make_ornstein_uhlenbeck(end, scale=1.0):
    return sk.LinearSDE(lambda t: -1.0, lambda t: scale * 2**0.5, (1e-4, end))


def make_speech_sde(scale=1.0):
    gain = scale * 0.05 * math.sqrt(2 * math.log(10))
    return sk.LinearSDE(lambda t: -1.5, lambda t: gain * 10**t, (1e-4, 1))


@pytest.mark.parametrize("process", [sk.VE(), sk.VP(), sk.SubVP(), sk.Flow()], ids=str)
@pytest.mark.parametrize("std", [0.01, 0.03, 0.1, 0.3, 1.0, 2.0])
def test_default_sampling_keeps_the_std_of_a_gaussian(process, std):
    assert compute_sample_std(process, std) == pytest.approx(std, rel=0.1)
    assert compute_sample_std(process, std, solver="unipc") == pytest.approx(std, rel=0.1)


@pytest.mark.parametrize("end", [3, 5, 9, 10, 20, 50, 300])
@pytest.mark.parametrize("prediction", ["eps", "x0"])
def test_long_ornstein_uhlenbeck_process_keeps_the_std(end, prediction):
    process = make_ornstein_uhlenbeck(end)
    for std in (0.1, 1, 2):
        result = compute_sample_std(process, std, prediction, torch.float32)
        assert result == pytest.approx(std, rel=0.05)


@pytest.mark.parametrize("solver", sk.solvers.NAMED)
def test_every_solver_converges_on_a_long_process(solver):
    model = gaussian(1, 1).model(make_ornstein_uhlenbeck(50))
    steps = max(100, sk.solvers.NAMED[solver].default_steps)
    options = {"steps": 200 if solver == "langevin" else steps, "solver": solver, "seed": 0}
    assert float(sk.sample(model, (1000, 1), **options).std()) == pytest.approx(1, rel=0.12)


@pytest.mark.parametrize("process", [sk.VP(beta_max=200), sk.SubVP(t_min=1e-12)], ids=str)
def test_wide_range_of_noise_levels_keeps_the_std(process):
    assert compute_sample_std(process, 0.5) == pytest.approx(0.5, rel=0.05)


def test_speech_enhancement_sde_keeps_the_std():
    assert compute_sample_std(make_speech_sde(), 0.1) == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize(
    "make_process",
    [
        make_speech_sde,
        lambda scale: make_ornstein_uhlenbeck(50, scale),
        lambda scale: sk.LinearSDE.from_scales(lambda t: 1 - t, lambda t: scale * t, (1e-5, 1)),
        lambda scale: sk.VE(0.002 * scale, 80 * scale),
    ],
)
@settings(max_examples=8)
@given(
    exponent=st.integers(-10, 10), solver=st.sampled_from([None, "unipc", "heun", "ipndm", "ddim"])
)
def test_sampling_is_equivariant_under_rescaling(make_process, exponent, solver):
    scale = 2.0**exponent
    result = compute_sample_std(make_process(scale), 0.25 * scale, solver=solver)
    expected = compute_sample_std(make_process(1.0), 0.25, solver=solver)
    assert result == pytest.approx(scale * expected, rel=1e-5)


def integrate_midpoint(net, x, steps):
    for step in range(steps):
        t = x.new_full((len(x),), 1 - step / steps)
        x = x - net(x - net(x, t) / (2 * steps), t - 0.5 / steps) / steps
    return x


@pytest.mark.parametrize("seed", range(10, 16))
def test_default_on_a_flow_beats_the_midpoint_method_at_20_calls(seed):
    mixture = sk.GaussianMixture.random(4, 2 + seed % 5, seed, spread=0.1 * (2 + seed % 4))
    model, noise = mixture.model(sk.Flow(), "velocity"), torch.randn(128, 4, dtype=torch.float64)
    expected = integrate_midpoint(model.net, noise, 200)
    error, midpoint_error = (
        (x - expected).norm(dim=1).median()
        for x in (sk.sample(model, noise=noise), integrate_midpoint(model.net, noise, 10))
    )
    assert error < midpoint_error
