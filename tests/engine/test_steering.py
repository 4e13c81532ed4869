"""`Sampler.steer`, on Gaussian mixtures whose tilt is a mixture again."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sdekern as sk
from tests.support import MLP, PROCESSES, gaussian, natural_prediction

UNIT = sk.Sampler(gaussian(1, std=1.0).model(sk.VP()), 40, "dpmpp_2m_sde")


def compute_tilted_moments(mixture, slope):
    """The mode weights, mean and log Z of p(x)·exp(slope·x)."""
    shifts = (mixture.axes * mixture.variances[:, None] @ mixture.axes.mT) @ slope
    logs = mixture.log_weights + (mixture.means + shifts / 2) @ slope
    return logs.softmax(0), logs.softmax(0) @ (mixture.means + shifts), logs.logsumexp(0)


def compute_errors(mixture, process, solver, particles, populations=8):
    dimensions = mixture.means.shape[1]
    slope = torch.nn.functional.normalize(mixture.means[0] - mixture.means[1], dim=0)
    slope *= 2 / (mixture.means[0] - mixture.means[1]).norm()
    sampler = sk.Sampler(mixture.model(process, natural_prediction(process)), 60, solver)
    r = sampler.steer((populations, dimensions), lambda x: x @ slope.float(), particles, seed=0)
    weights, (modes, mean, log_z) = r.log_weights.exp(), compute_tilted_moments(mixture, slope)
    nearest = torch.cdist(r.x.double(), mixture.means.expand(populations, -1, -1)).argmin(2)
    fractions = torch.zeros(populations, len(modes)).double().scatter_add(1, nearest, weights)
    gaps = fractions - modes, (weights[..., None] * r.x).sum(1) - mean, r.log_z - log_z
    return torch.stack([gap.square().mean().sqrt() for gap in gaps])


@pytest.mark.parametrize("dimensions", [2, 16, 64])
def test_steering_converges_to_the_closed_form(dimensions):
    means = 2 * torch.eye(3, dimensions) - 0.5
    mixture = sk.GaussianMixture(means, 0.04 * torch.eye(dimensions).repeat(3, 1, 1), [1, 2, 3])
    few, many = (compute_errors(mixture, sk.VP(), "dpmpp_2m_sde", count) for count in (16, 1024))
    assert (many < few / 3).all() and (many < 0.05).all()


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
@pytest.mark.parametrize("solver", ["ddpm", "dpmpp_sde"])
def test_any_process_and_stochastic_solver(process, solver):
    mixture = sk.GaussianMixture([[1.0, 0.0], [-1.0, 0.0]], 0.04 * torch.eye(2).repeat(2, 1, 1))
    assert (compute_errors(mixture, process, solver, 1024, 2) < 0.1).all()


def test_a_narrow_likelihood_gives_the_posterior():
    r = UNIT.steer((8, 1), lambda x: -((x[:, 0] - 1) ** 2) / (2 * 0.09), 2048, seed=0)
    weights = r.log_weights.exp()
    mean, square = ((weights * r.x[..., 0] ** n).sum(1).mean() for n in (1, 2))
    assert float(mean) == pytest.approx(1 / 1.09, abs=0.02)
    assert float(square - mean**2) == pytest.approx(0.09 / 1.09, rel=0.1)
    assert float(r.log_z.mean()) == pytest.approx(math.log(0.09 / 1.09) / 2 - 0.5 / 1.09, abs=0.06)


def test_minus_infinity_removes_a_particle_without_bias():
    r = UNIT.steer((8, 1), lambda x: torch.where(x[:, 0] > 1, 0.0, -math.inf), 2048, seed=0)
    assert torch.equal(r.x[..., 0] > 1, r.log_weights.isfinite())
    assert float(r.log_z.exp().mean()) == pytest.approx(0.1587, rel=0.08)
    assert float((r.log_weights.exp() * r.x[..., 0]).sum(1).mean()) == pytest.approx(
        1.525, abs=0.04
    )
    assert (r.ancestors < 2048).all() and (r.ancestors > 100).all()


def test_populations_keep_their_conditions_and_do_not_depend_on_each_other():
    net, calls = MLP(), []
    net.register_forward_hook(lambda _, __, out: calls.append(len(out)))
    sampler, cond = sk.Sampler(sk.Model(net, sk.VP(), "v"), 6, "ddpm"), torch.randn(3, 3)
    options = {"seed": 1, "uncond": torch.zeros(1, 3), "guidance": 2.0}
    whole = sampler.steer((3, 3), lambda x: 90 * x[:, 0], 8, cond=cond, **options)
    assert calls == [2 * 3 * 8] * 6 and (whole.ancestors < 8).all()
    last = sampler.steer((1, 3), lambda x: 90 * x[:, 0], 8, cond=cond[2:], ids=[2], **options)
    torch.testing.assert_close(last.x, whole.x[2:])
    plain = sampler.steer((3, 3), lambda x: torch.zeros(24), 8, cond=cond, **options)
    expected = sampler((24, 3), cond=cond.repeat_interleave(8, 0), **options)
    torch.testing.assert_close(plain.x.flatten(0, 1), expected)
    assert plain.ancestors.tolist() == [8] * 3 and plain.log_z.abs().max() < 1e-12


def test_back_ends_agree(target):
    model = gaussian(2).model(sk.VP())
    sampler = sk.Sampler(model, 4, "ddpm", backend=target.backend)
    actual = sampler.steer((2, 2), lambda x: 5 * x[:, 0], 8, seed=0, device=target.device)
    expected = sk.Sampler(model, 4, "ddpm").steer((2, 2), lambda x: 5 * x[:, 0], 8, seed=0)
    torch.testing.assert_close(actual.x.cpu(), expected.x, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda x: x[:, 0] * math.nan, "NaN"),
        (lambda x: x, r"one number for each of 8 rows, got \(8, 1\)"),
        (lambda x: 1.0, "got float"),
        (lambda x: torch.tensor([0.0] * 4 + [-math.inf] * 4), "Population 1 died out"),
    ],
)
def test_an_invalid_reward_raises(reward, message):
    with pytest.raises(ValueError, match=message):
        UNIT.steer((2, 1), reward, 4)


def test_a_deterministic_solver_raises():
    with pytest.raises(ValueError, match="adds noise"):
        sk.Sampler(UNIT.model, 4).steer((1, 1), lambda x: x[:, 0])


@pytest.mark.parametrize("width", [0.3, 0.03])
def test_the_default_tempering_suits_a_likelihood_of_any_width(width):
    result = UNIT.steer((8, 1), lambda x: -(((x[:, 0] - 1) / width) ** 2) / 2, 1024, seed=0)
    exact = math.log(width / math.hypot(1, width)) - 0.5 / (1 + width**2)
    assert abs(result.log_z.mean() - exact) < 0.25


@pytest.mark.parametrize("tempering", [0.5, lambda level: math.nan, lambda level: -1.0])
def test_an_invalid_tempering_raises(tempering):
    with pytest.raises(ValueError, match="tempering must"):
        UNIT.steer((1, 1), lambda x: x[:, 0], 8, tempering=tempering)


def steer_to_observation(process, std, width=0.1, particles=512, dimensions=1):
    """Returns the particles for a measurement of N(0, std²) data, in units of std."""
    model = gaussian(dimensions, std).model(process, natural_prediction(process))
    sampler = sk.Sampler(model, 40, "dpmpp_2m_sde")
    result = sampler.steer(
        (8, dimensions), lambda x: -(((x[:, 0] / std - 1) / width) ** 2) / 2, particles, seed=0
    )
    return (result.log_weights.exp() * result.x[..., 0] / std).sum(1), result.log_z


@settings(max_examples=6)
@given(exponent=st.integers(-20, 20))
def test_steering_is_equivariant_under_a_change_of_units(exponent):
    scale = 2.0**exponent
    expected = steer_to_observation(sk.VE(0.002, 80), 1.0, particles=16, dimensions=2)
    actual = steer_to_observation(sk.VE(0.002 * scale, 80 * scale), scale, 0.1, 16, 2)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("process", "std"),
    [
        (sk.VP(), 1.0),
        (sk.VP(), 0.1),
        (sk.VP(), 5.0),
        (sk.VE(), 0.1),
        (sk.VE(), 5.0),
        (sk.VE(0.6, 24_000), 300.0),
        (sk.Flow(), 0.1),
        (sk.Flow(), 5.0),
    ],
)
@pytest.mark.parametrize("width", [0.3, 0.05])
def test_the_default_tempering_is_accurate_at_any_data_scale(process, std, width):
    means, log_z = steer_to_observation(process, std, width)
    expected_log_z = math.log(width / math.hypot(1, width)) - 0.5 / (1 + width**2)
    assert float(means.mean()) == pytest.approx(1 / (1 + width**2), abs=0.03)
    assert float(log_z.mean()) == pytest.approx(expected_log_z, abs=0.25)
