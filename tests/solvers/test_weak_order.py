"""Stochastic solvers converge in distribution at their order.

On Gaussian data every state is a weighted sum of the noises drawn so far, so its variance is known
exactly, with no sampling error.
"""

import math

import numpy as np
import pytest
import torch

import sdekern as sk
from sdekern import solvers
from tests.support import PROCESSES, gaussian

LANGEVIN = ("langevin", "predictor_corrector")
STOCHASTIC = {n: s for n, s in solvers.NAMED.items() if s.stochastic and n not in LANGEVIN} | {
    "ddpm large": solvers.DDPM(variance="large"),
    "ddim eta": solvers.DDIM(eta=0.5),
    "heun churn": solvers.Heun(churn=3),
    "dpmpp_3m eta": solvers.DPMPP3M(eta=1),
}


def get_variance(level):
    return (0.5 * level.alpha) ** 2 + level.sigma**2


def compute_variance_error(solver, process, steps):
    """Relative, at the last noisy level, from the exact distribution at the first."""
    grid = process.time_at(np.geomspace(10, 0.1, steps + 1))
    plan = sk.Sampler(gaussian().model(process), solver=solver, grid=grid).plan
    first, last = process.level(grid[0]), process.level(grid[-1])
    sources = iter(np.eye(plan.nfe + 2))
    x, slots = next(sources) * math.sqrt(get_variance(first)) / process.prior_std(first), {}
    for step, level in zip((plan.opening, *plan.steps[:-1]), (first, *plan.levels), strict=False):
        eps = x * level.sigma / get_variance(level)
        inputs = np.array([x, eps, 0 * x, next(sources), *(slots[n] for n in step.reads)])
        x, *kept = np.array(step.lines) @ inputs
        slots.update(zip(step.writes, kept, strict=True))
    assert plan.levels[-1].time >= last.time
    return abs(x @ x / get_variance(plan.levels[-1]) - 1)


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
@pytest.mark.parametrize("name", STOCHASTIC)
def test_declared_order(process, name):
    coarse, fine = (
        compute_variance_error(STOCHASTIC[name], process, steps) for steps in (100, 200)
    )
    assert math.log2(coarse / fine) > STOCHASTIC[name].order - 0.15


@pytest.mark.parametrize("name", ["VE", "VP"])
@pytest.mark.parametrize(
    "with_move_size",
    [
        lambda size: solvers.Langevin(step_size=size, iterations=2),
        lambda size: solvers.PredictorCorrector(snr=math.sqrt(size) / 2),
    ],
    ids=LANGEVIN,
)
def test_langevin_moves_are_of_first_order_in_their_size(name, with_move_size):
    """A finer grid alone leaves their bias, and smaller moves alone lag behind the grid."""
    coarse, fine = (
        compute_variance_error(with_move_size(0.6 / k), PROCESSES[name], 300 * k * k)
        for k in (1, 2)
    )
    assert math.log2(coarse / fine) > 0.85


def test_the_flow_sde_is_the_published_step():
    model = sk.GaussianMixture.random(3).model(sk.Flow(), "velocity")
    x = noise = torch.randn(4, 3, dtype=torch.float64)
    for n in range(5):
        t, dt = 1 - n / 5, -0.2
        square, v = 0.7**2 * t / (1 - t if n else -dt), model.net(x, x.new_full((4,), t))
        mean = x * (1 + square * dt / (2 * t)) + v * (1 + square * (1 - t) / (2 * t)) * dt
        x = mean + math.sqrt(-square * dt) * sk.ops.randn((4, 3), seed=2, step=n).double()
    torch.testing.assert_close(sk.sample(model, noise=noise, steps=5, solver="flow_sde", seed=2), x)


def test_dpmpp_sde_draws_share_one_brownian_path():
    model = sk.Model(lambda x, t: 0 * x, sk.VE(), "x0")
    options = {"solver": "dpmpp_sde", "grid": [4.0, 1.0], "trajectory": True, "seed": 0}
    _, (_, inner, end, _) = sk.sample(model, noise=torch.zeros(20_000, 1), **options)
    assert torch.corrcoef(torch.cat([inner, end], 1).T)[0, 1] == pytest.approx(
        (2 / 3) ** 0.5, abs=0.01
    )
