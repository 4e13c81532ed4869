"""FlowSDE with a noise level for each step, against Flow-GRPO's formula."""

import math

import numpy as np
import pytest
import torch

import sdekern as sk
from sdekern.solvers import FlowSDE

LEVELS, TIMES = [0.0, 0.7, 0.3, 0.0], [1.0, 0.75, 0.5, 0.25, 0.0]


def velocity(x, t):
    return torch.tanh(x) * (1 + t[:, None]) - 0.3


MODEL = sk.Model(velocity, sk.Flow(), "velocity", dtype=torch.float64)


def compute_transition(x, n, level):
    t, dt = TIMES[n], TIMES[n + 1] - TIMES[n]
    v, square = velocity(x, torch.full((len(x),), t)), level**2 * t / (1 - min(t, TIMES[1]))
    return x + dt * (v + square / (2 * t) * (x + (1 - t) * v)), math.sqrt(-square * dt)


@pytest.mark.parametrize(("strength", "first"), [(None, 0), (0.75, 1), (0.5, 2)])
def test_each_step_uses_its_noise_level(strength, first):
    sampler = sk.Sampler(MODEL, solver=FlowSDE(noise_level=LEVELS), strength=strength)
    image = {"image": torch.ones(500, 4, dtype=torch.float64)} if strength else {}
    rollout = sampler.rollout((500, 4), seed=0, **image)
    _, states = sampler((500, 4), seed=0, trajectory=True, **image)
    assert [step.noisy for step in sampler.plan.steps] == [level > 0 for level in LEVELS[first:]]
    for n, level in enumerate(LEVELS[first:]):
        mean, std = compute_transition(states[n], first + n, level)
        expected = torch.zeros(500, dtype=torch.float64)
        if level:
            assert float((states[n + 1] - mean).std()) == pytest.approx(std, rel=0.06)
            expected = torch.distributions.Normal(mean, std).log_prob(states[n + 1]).sum(1)
        else:
            torch.testing.assert_close(states[n + 1], mean)
        torch.testing.assert_close(rollout.log_prob[:, n], expected)
    torch.testing.assert_close(sampler.log_prob(rollout), rollout.log_prob)


def test_steps_without_noise_leave_gradients_finite():
    gain = torch.ones((), requires_grad=True)
    model = sk.Model(lambda x, t: gain * velocity(x, t), sk.Flow(), "velocity")
    sampler = sk.Sampler(model, solver=FlowSDE(noise_level=LEVELS))
    sampler.log_prob(sampler.rollout((8, 4), seed=0)).sum().backward()
    assert gain.grad.isfinite() and gain.grad != 0


@pytest.mark.parametrize("convert", [list, tuple, np.array, torch.tensor])
def test_equal_noise_levels_match_a_scalar(convert):
    solver = FlowSDE(noise_level=convert([0.5] * 3))
    assert len({solver, FlowSDE(noise_level=(0.5, 0.5, 0.5))}) == 1
    x = sk.sample(MODEL, (2, 4), solver=FlowSDE(noise_level=0.5), steps=3, seed=0)
    assert torch.equal(sk.sample(MODEL, (2, 4), solver=solver, seed=0), x)


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 3},
        {"steps": 5, "grid": "shifted"},
        {"grid": [0.9, 0.5]},
        {"steps": 8, "strength": 0.5},
        {"steps": 10, "strength": 0.5, "grid": "shifted"},
    ],
)
def test_mismatched_step_count_raises(options):
    with pytest.raises(ValueError, match="noise_level lists 4 steps"):
        sk.Sampler(MODEL, solver=FlowSDE(noise_level=LEVELS), **options)


@pytest.mark.parametrize("levels", [[], [[0.7]], [0.7, -1], [math.nan], None])
def test_invalid_noise_levels_raise(levels):
    with pytest.raises(ValueError, match="noise_level must be"):
        FlowSDE(noise_level=levels)
