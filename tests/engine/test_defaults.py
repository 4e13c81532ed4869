"""Ordinary uses that defaults have to get right."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sdekern as sk
from tests.support import PROCESSES, gaussian

SHORT = sk.DiscreteVP(torch.linspace(1e-3, 0.2, 100))


@pytest.mark.parametrize("solver", ["unipc", "ddpm"])
@pytest.mark.parametrize("options", [{"strength": 0.5}, {"mask": torch.ones(1)}])
def test_an_image_may_be_a_sample_of_the_same_seed(solver, options):
    model = gaussian().model(sk.VP())
    same = {"steps": 200 if solver == "ddpm" else 20, "solver": solver, "seed": 0}
    x = sk.sample(model, (20_000, 1), **same)
    again, other = (sk.sample(model, image=x, **options, **same | {"seed": s}) for s in (0, 1))
    assert again.std().item() == pytest.approx(0.5, abs=0.02)
    assert ((again - other) * x).mean().abs() < 0.01


@pytest.mark.parametrize("name", ["VE", "VP", "Flow", "DiscreteVP"])
@pytest.mark.parametrize(("dimensions", "spread"), [(2, 0.1), (16, 0.3)])
def test_inversion_reconstructs_the_same_mode(name, dimensions, spread):
    mixture = sk.GaussianMixture.random(dimensions, 6, seed=5, spread=spread)
    model, x = mixture.model(PROCESSES[name], "v"), mixture.sample(1000).float()
    back = sk.sample(model, noise=sk.invert(model, x))
    modes = [torch.cdist(points.double(), mixture.means).argmin(1) for points in (x, back)]
    assert (modes[0] != modes[1]).sum() < 2
    assert (back - x).norm(dim=1).median() < 0.01 * x.norm(dim=1).median()


def test_inversion_is_independent_of_the_batch():
    mixture = sk.GaussianMixture.random(2, 6, spread=0.1)
    model, x = mixture.model(sk.VP()), mixture.sample(60)
    noise, states = sk.invert(model, x, trajectory=True)
    assert torch.equal(states[-1], noise)
    torch.testing.assert_close(sk.invert(model, x[:3]), noise[:3])


@given(st.sampled_from(list(sk.solvers.NAMED)), st.integers(1, 130), st.booleans())
def test_default_grids_use_integer_timesteps(solver, steps, from_image):
    model = gaussian().model(SHORT)
    times = sk.Sampler(model, steps, solver, strength=0.6 if from_image else None).plan.times
    assert all(time % 1 == 0 and 0 <= time <= 99 for time in times)
    if not from_image:
        assert times[0] == 99 and len(set(times)) >= min(steps, 100)


def test_a_network_may_truncate_its_time():
    exact = sk.GaussianMixture.random(3).model(SHORT)
    cutting = sk.Model(lambda x, t: exact.net(x, t.long().float()), SHORT)
    assert torch.equal(sk.sample(cutting, (8, 3), seed=0), sk.sample(exact, (8, 3), seed=0))


@pytest.mark.parametrize(("name", "solver"), [("Flow", "adams"), ("VP", "unipc")])
def test_the_default_solver_depends_on_the_process(name, solver):
    model = gaussian().model(PROCESSES[name], "v")
    assert sk.Sampler(model).plan.steps == sk.Sampler(model, solver=solver).plan.steps


def test_integer_time():
    table = nn.Embedding(100, 3)

    def net(x, t):
        return x * table(t).tanh()

    with pytest.raises(TypeError, match="integer_time=True"):
        sk.sample(sk.Model(net, SHORT, "v"), (2, 3))
    model = sk.Model(net, SHORT, "v", integer_time=True)
    for options in (
        {},
        {"grid": "karras", "solver": "dpm_2"},
        {"solver": sk.solvers.Heun(churn=3)},
    ):
        actual = sk.sample(model, (2, 3), seed=0, **options)
        plan = sk.Sampler(model, **options).plan
        casting = sk.Model(lambda x, t: net(x, t.long()), SHORT, "v")
        assert torch.equal(actual, sk.sample(casting, (2, 3), seed=0, solver=plan))
    assert sk.Sampler(model).start((2, 3)).time.dtype == torch.int64
    with pytest.raises(ValueError, match=r"t = 50\.5"):
        sk.Sampler(model, grid=[99, 50.5])
    with pytest.raises(ValueError, match="needs a DiscreteVP"):
        sk.Model(net, sk.VP(), integer_time=True)


def test_seeds_and_steps_in_tensors_are_checked():
    with pytest.raises(ValueError, match="seed must lie between 0"):
        sk.ops.randn((2, 3), seed=torch.tensor([4, -1]))
    with pytest.raises(TypeError, match="step must be a single integer"):
        sk.ops.randn((2, 3), seed=0, step=torch.tensor([1, 2]))
    largest = torch.tensor(2**64 - 1, dtype=torch.uint64)
    assert torch.equal(sk.ops.randn((2, 3), seed=largest), sk.ops.randn((2, 3), seed=2**64 - 1))


@pytest.mark.parametrize("solver", ["ve_euler", "vp_sde", "langevin"])
def test_default_step_counts_suit_slowly_converging_solvers(solver):
    x = sk.sample(
        sk.Model(lambda x, t: t[:, None] * x / (0.25 + t[:, None] ** 2), sk.VE()),
        (4000, 1),
        solver=solver,
        seed=0,
    )
    assert x.std().item() == pytest.approx(0.5, abs=0.04)
