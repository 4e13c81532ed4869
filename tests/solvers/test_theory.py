"""The mathematical relations between solvers."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import stats

import sdekern as sk
from sdekern import solvers
from sdekern.processes.grids import levels_of
from tests.support import PROCESSES, gaussian

MIXTURE = sk.GaussianMixture.random(3, spread=0.5)
NOISE = torch.randn(6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
DETERMINISTIC = {name: s for name, s in solvers.NAMED.items() if not s.stochastic} | {
    "unipc 1": solvers.UniPC(terms=1),
    "unipc 3 bh1": solvers.UniPC(terms=3, variant="bh1"),
    "ipndm 2": solvers.IPNDM(terms=2),
}
STOCHASTIC = {name: s for name, s in solvers.NAMED.items() if s.stochastic} | {
    "ddpm large": solvers.DDPM(variance="large"),
    "ddim eta": solvers.DDIM(eta=0.5),
    "heun churn": solvers.Heun(churn=40),
}
REQUIRE_POSITIVE_ALPHA = ("ve_euler", "vp_sde", "langevin")
each_process = pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)


def run_reference_loop(process, step, steps=12, grid="karras"):
    """Runs `step(scaled x, eps, λ, λ', call)` in the variables x̄ and λ."""
    net, levels = MIXTURE.model(process).net, levels_of(process, grid, steps)
    x = NOISE * process.prior_std(levels[0]) / levels[0].alpha
    for n, (level, to) in enumerate(pairwise(levels)):
        eps = net(level.alpha * x, torch.full((len(x),), level.time, dtype=torch.float64))
        x = step(x, eps, level.noise_ratio, to.noise_ratio, n)
    return x


def run(process, solver, steps=12, grid="karras", prediction="eps"):
    model = MIXTURE.model(process, prediction)
    return sk.sample(model, noise=NOISE, solver=solver, steps=steps, grid=grid, seed=5)


def draw_noise(step):
    return sk.ops.randn(NOISE.shape, seed=5, step=step).double()


def step_ancestral(x, eps, now, to, n):
    gap = now**2 - to**2
    return x - eps * gap / now + to / now * math.sqrt(gap) * draw_noise(n)


@pytest.mark.parametrize("name", ["VE", "VP", "SubVP", "DiscreteVP"])
@pytest.mark.parametrize(
    ("solver", "step"),
    [
        ("ddim", lambda x, eps, now, to, n: x + eps * (to - now)),
        ("ve_euler", lambda x, eps, now, to, n: x - eps * (now**2 - to**2) / (2 * now)),
        (
            solvers.Langevin(deterministic=True),
            lambda x, eps, now, to, n: x + (now**2 - to**2) * (-eps / now) / 2,
        ),
        ("ddpm", step_ancestral),
        ("euler_ancestral", step_ancestral),
        (solvers.DDIM(eta=1), step_ancestral),
    ],
)
def test_steps_match_the_reference_formulas(name, solver, step):
    torch.testing.assert_close(
        run(PROCESSES[name], solver), run_reference_loop(PROCESSES[name], step)
    )


def test_vp_steps_match_the_formulas_in_beta():
    process, steps = sk.VP(), 40
    net, xs = MIXTURE.model(process, "score").net, {"sde": NOISE, "large": NOISE}
    for n, (level, to) in enumerate(pairwise(levels_of(process, "uniform", steps))):
        for name, x in xs.items():
            score = net(x, torch.full((len(x),), level.time, dtype=torch.float64))
            if not to.sigma:
                xs[name] = (x + level.sigma**2 * score) / level.alpha
            elif name == "sde":
                beta = (0.1 + 19.9 * level.time) / steps
                xs[name] = (1 + beta / 2) * x + beta * score + beta**0.5 * draw_noise(n)
            else:
                beta = 1 - (level.alpha / to.alpha) ** 2
                xs[name] = (x + beta * score) / (1 - beta) ** 0.5 + beta**0.5 * draw_noise(n)
    torch.testing.assert_close(run(process, "vp_sde", steps, "uniform"), xs["sde"])
    large = run(process, solvers.DDPM(variance="large"), steps, "uniform")
    torch.testing.assert_close(large, xs["large"])


def test_ddpm_and_the_vp_sde_converge_together():
    def gap(steps):
        options = {"shape": (200, 1), "steps": steps, "seed": 0, "dtype": torch.float64}
        pair = (solvers.DDPM(variance="large"), "vp_sde")
        first, second = (sk.sample(gaussian().model(sk.VP()), solver=s, **options) for s in pair)
        return (first - second).std()

    assert gap(800) < gap(100) / 6


@each_process
@pytest.mark.parametrize("name", DETERMINISTIC)
def test_declared_order(process, name):
    """On Gaussian data the ODE scales x by the ratio of standard deviations."""
    solver, errors = DETERMINISTIC[name], []
    model = gaussian().model(process, "v")
    for steps in (80, 160):
        times = process.time_at(np.geomspace(40, 0.02, steps))
        start, end = process.level(times[0]), process.level(times[-1])
        options = {"solver": solver, "grid": times, "trajectory": True}
        states = sk.sample(model, noise=NOISE[:1, :1], **options)[1].flatten()
        growth = math.hypot(0.5 * end.alpha, end.sigma) / math.hypot(0.5 * start.alpha, start.sigma)
        errors.append(abs(states[-2] / states[0] / growth - 1))
    assert math.log2(errors[0] / errors[1]) > solver.order - 0.15


@each_process
@pytest.mark.parametrize("name", STOCHASTIC)
def test_the_sde_has_the_marginals_of_the_ode(process, name):
    mixture = sk.GaussianMixture([[-1.0], [0.7]], [[[0.09]], [[0.16]]], [0.3, 0.7])
    grid = process.time_at(np.geomspace(60, 0.02, 300))
    x = sk.sample(mixture.model(process), (2000, 1), solver=STOCHASTIC[name], grid=grid, seed=0)

    def cdf(v):
        return 0.3 * stats.norm.cdf(v, -1, 0.3) + 0.7 * stats.norm.cdf(v, 0.7, 0.4)

    assert stats.kstest(x.flatten(), cdf).pvalue > 1e-3


@each_process
@pytest.mark.parametrize("name", solvers.NAMED)
def test_every_prediction_type_gives_the_same_samples(process, name):
    grid = process.time_at(np.geomspace(30, 0.02, 25))
    predictions = ("eps", "x0", "v", "score", "velocity")
    first, *others = (run(process, name, None, grid, convert) for convert in predictions)
    for other in others:
        torch.testing.assert_close(other, first, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("name", solvers.NAMED)
@pytest.mark.parametrize("grid", sk.grids.NAMED)
@pytest.mark.parametrize(
    "process", [PROCESSES["DiscreteVP"], sk.Flow()], ids=["DiscreteVP", "Flow"]
)
def test_any_solver_runs_on_any_grid(process, grid, name):
    if name in REQUIRE_POSITIVE_ALPHA and isinstance(process, sk.Flow):
        with pytest.raises(ValueError, match="infinite at zero SNR"):
            run(process, name, 5, grid, "v")
        return
    for steps in (1, 2, 3, 7):
        assert run(process, name, steps, grid, "v").isfinite().all()


@pytest.mark.parametrize("name", ["ddim", "ddpm", "dpmpp_2m", "dpmpp_3m", "unipc", "ipndm"])
@pytest.mark.parametrize("grid", ["uniform", "linspace", "karras"])
@pytest.mark.parametrize("steps", [61, 501, 999, 1000, 1001])
def test_step_counts_near_the_table_length_keep_the_std(name, grid, steps):
    model = gaussian().model(PROCESSES["DiscreteVP"])
    z = torch.special.ndtri(torch.linspace(0.001, 0.999, 999))[:, None]
    x = sk.sample(model, noise=z, solver=name, grid=grid, steps=steps, seed=0)
    assert x.std() == pytest.approx(0.5, abs=0.075 if name == "ddpm" else 0.035)


def test_zero_terminal_snr():
    process = sk.DiscreteVP([*np.linspace(1e-4, 0.02, 999), 1.0])
    for name in set(solvers.NAMED) - set(REQUIRE_POSITIVE_ALPHA):
        x = sk.sample(gaussian().model(process, "v"), (2000, 1), steps=200, solver=name, seed=0)
        assert x.std() == pytest.approx(0.5, abs=0.04), name
    with pytest.raises(ValueError, match="x0 cannot be recovered"):
        sk.sample(gaussian().model(process), (1, 1))


@pytest.mark.parametrize("name", solvers.NAMED)
def test_repeated_time_is_dropped(name):
    repeated = run(sk.VE(), name, None, [9, 3, 3, 1, 0.2, 0.2, 0])
    assert torch.equal(repeated, run(sk.VE(), name, None, [9, 3, 1, 0.2]))
