"""Clipping, stages and the multistep solvers, against upstream diffusers or reference formulas."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdekern as sk
from sdekern import solvers
from sdekern.solvers.exponential import compute_moments
from tests.support import PROCESSES

DISCRETE = PROCESSES["DiscreteVP"]
MIXTURE = sk.GaussianMixture.random(48, spread=0.6)
SHAPE = (2, 3, 4, 4)
THRESHOLD = {"thresholding": True, "dynamic_thresholding_ratio": 0.8, "sample_max_value": 1.7}


@pytest.mark.parametrize(
    ("solver", "scheduler_name", "config"),
    [
        (solvers.DDIM(clip=1.0), "DDIMScheduler", {"clip_sample": True}),
        (solvers.DDIM(threshold=solvers.DynamicThreshold(0.8, 1.7)), "DDIMScheduler", THRESHOLD),
        (solvers.DDPM(clip=1.0), "DDPMScheduler", {"clip_sample": True}),
        (
            solvers.DDPM(variance="learned", threshold=solvers.DynamicThreshold(0.8, 1.7)),
            "DDPMScheduler",
            # diffusers adds noise at the last step too, unless that is at time 0.
            {"variance_type": "learned_range", "timestep_spacing": "linspace"} | THRESHOLD,
        ),
        ("dpmpp_2m", "DPMSolverMultistepScheduler", {}),
        ("dpmpp_2m_sde", "DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
        ("unipc", "UniPCMultistepScheduler", {}),
        (solvers.UniPC(terms=3), "UniPCMultistepScheduler", {"solver_order": 3}),
    ],
)
def test_engine_matches_upstream_diffusers(solver, scheduler_name, config, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    scheduler = getattr(diffusers, scheduler_name)(**{"timestep_spacing": "trailing"} | config)
    scheduler.set_timesteps(10)
    learned, exact = "variance_type" in config, MIXTURE.model(DISCRETE).net

    def net(x, t):
        return torch.cat([exact(x, t), x.sin()], 1) if learned else exact(x, t)

    x = z = torch.randn(SHAPE)
    for n, t in enumerate(scheduler.timesteps):
        noise = sk.ops.randn(SHAPE, seed=0, step=n)
        monkeypatch.setattr(torch, "randn", lambda *_, noise=noise, **__: noise)
        x = scheduler.step(net(x, t.expand(2).float()), t, x).prev_sample
    model = sk.Model(net, DISCRETE, learned_variance=learned)
    actual = sk.sample(model, noise=z, solver=solver, grid=scheduler.timesteps, seed=0)
    torch.testing.assert_close(actual, x, rtol=2e-4, atol=2e-4)


def test_heun_with_churn_is_the_sampler_of_karras_et_al():
    denoise, sigmas = MIXTURE.model(sk.VE(), "x0").net, [40.0, 9.0, 2.0, 0.3, 0.0]
    z = torch.randn(SHAPE, dtype=torch.float64)
    x, noise_steps = sigmas[0] * z, [2**32 - 1, 1, 3, 5]

    def slope(x, sigma):
        return (x - denoise(x, x.new_full((2,), sigma))) / sigma

    for step, (sigma, to) in zip(noise_steps, pairwise(sigmas), strict=True):
        raised = sigma * (1.25 if sigma > 1 else 1)
        x = (
            x
            + 1.1
            * math.sqrt(raised**2 - sigma**2)
            * sk.ops.randn(SHAPE, seed=0, step=step).double()
        )
        first = slope(x, raised)
        second = slope(x + (to - raised) * first, to) if to else first
        x = x + (to - raised) * (first + second) / 2
    solver = solvers.Heun(churn=1.0, churn_range=(1, 50), churn_noise=1.1)
    model = MIXTURE.model(sk.VE())
    torch.testing.assert_close(sk.sample(model, noise=z, solver=solver, grid=sigmas, seed=0), x)


def test_corrector_step_from_norms():
    model, z = MIXTURE.model(sk.VE(), "score"), torch.randn(2, 48, dtype=torch.float64)
    x, noise = 3 * z, sk.ops.randn(z.shape, seed=0).double()
    score = model.net(x, x.new_full((2,), 3))
    size = 2 * (0.16 * noise.norm(dim=1, keepdim=True) / score.norm(dim=1, keepdim=True)) ** 2
    solver = solvers.PredictorCorrector(from_norms=True)
    states = sk.sample(model, noise=z, solver=solver, grid=[3], seed=0, trajectory=True)[1]
    torch.testing.assert_close(states[1], x + size * score + (2 * size).sqrt() * noise)


@given(h=st.floats(-3, 3).filter(lambda h: abs(h) > 1e-9))
def test_moments_against_quadrature(h):
    roots, weights = np.polynomial.legendre.leggauss(20)
    u = (roots + 1) / 2
    expected = [h / 2 * weights @ (np.exp(h * (u - 1)) * u**k) for k in range(4)]
    np.testing.assert_allclose(compute_moments(h, 4), expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("name", "slots"), [("ddim", 0), ("heun", 2), ("dpmpp_2m", 1), ("unipc", 3), ("ipndm", 3)]
)
def test_history_buffer_count_is_independent_of_run_length(name, slots):
    assert sk.Sampler(MIXTURE.model(sk.VE()), 200, name).plan.slots == slots


@pytest.mark.parametrize(
    "make",
    [
        lambda: solvers.DDIM(eta=-1),
        lambda: solvers.DDIM(clip=0),
        lambda: solvers.DDPM(variance="huge"),
        lambda: solvers.Heun(churn=math.nan),
        lambda: solvers.IPNDM(terms=5),
        lambda: solvers.UniPC(variant="bh3"),
        lambda: solvers.Langevin(step_size=4),
        lambda: solvers.DynamicThreshold(quantile=2),
    ],
)
def test_invalid_solver_options_raise(make):
    with pytest.raises(ValueError, match="got"):
        make()
