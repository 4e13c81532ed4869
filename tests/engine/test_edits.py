"""Every way to change a run's state, or a sampler's model, takes effect."""

from dataclasses import replace

import pytest
import torch

import sdekern as sk
from tests.support import MLP, gaussian

MODEL, SHAPE = gaussian(3).model(sk.VP()), (2, 3)


def edit_through_data(run):
    run.x.data += 1


def replace_data(run):
    run.x.data = run.x + 1


def edit_through_numpy(run):
    run.x.numpy()[...] += 1


def edit_through_views(run):
    for row in run.x:
        row += 1


def edit_between_reads(run):
    retained = run.x
    retained.data += 0.5
    assert run.input is not None
    retained.data += 0.5


def edit_after_assignment(run):
    run.x = assigned = run.x + 0.25
    assigned.data += 0.75


def apply_fused_optimizer(run):
    run.x.grad = -torch.ones(SHAPE)
    torch.optim.SGD([run.x], lr=1.0, fused=True).step()


def assign_state(run):
    run.x = run.x + 1


def run_with_edit(solver, edit):
    run = sk.Sampler(MODEL, 4, solver).start(SHAPE, seed=0)
    while not run.done:
        edit(run)
        run.step(MODEL.net(run.input, run.time))
    return run.x


@pytest.mark.parametrize("solver", ["heun", "unipc", "dpmpp_2m_sde", "ddim"])
@pytest.mark.parametrize(
    "edit",
    [
        edit_through_data,
        replace_data,
        edit_through_numpy,
        edit_through_views,
        edit_between_reads,
        edit_after_assignment,
        apply_fused_optimizer,
    ],
)
def test_an_edit_in_place_equals_an_assignment(solver, edit):
    torch.testing.assert_close(run_with_edit(solver, edit), run_with_edit(solver, assign_state))


@pytest.mark.parametrize("solver", ["heun", "unipc"])
def test_an_edit_is_applied_in_inference_mode_and_in_finish(solver):
    results = []
    for edit in (assign_state, edit_through_numpy):
        with torch.inference_mode():
            run = sk.Sampler(MODEL, 4, solver).start(SHAPE, seed=0)
            run.step(MODEL.net(run.input, run.time))
            edit(run)
            results.append(run.finish())
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("solver", ["heun", "unipc"])
def test_reading_x_does_not_change_the_result(solver):
    expected = sk.sample(MODEL, SHAPE, steps=4, solver=solver, seed=0)
    torch.testing.assert_close(run_with_edit(solver, lambda run: run.x), expected)


@pytest.mark.parametrize("process", [sk.VP(), sk.Flow()])
def test_a_sampler_and_a_likelihood_run_the_model_that_was_set_last(process):
    old, new = sk.Model(MLP(), sk.VP(), "v"), sk.Model(MLP(), process, "x0")
    sampler, likelihood, x = sk.Sampler(old, 4), sk.Likelihood(old, steps=4), torch.randn(SHAPE)
    for _ in range(3):
        sampler(SHAPE, seed=0), likelihood(x)
    sampler.model = likelihood.model = new
    assert torch.equal(sampler(SHAPE, seed=0), sk.sample(new, SHAPE, steps=4, seed=0))
    assert torch.equal(likelihood(x).log_prob, sk.log_likelihood(new, x, steps=4).log_prob)


@pytest.mark.parametrize("name", ["steps", "solver", "grid", "strength", "plan"])
def test_sampler_settings_are_read_only(name):
    with pytest.raises(AttributeError):
        setattr(sk.Sampler(MODEL, 4), name, None)


def test_a_sampler_uses_a_rebound_network():
    net = MLP()
    model = sk.Model(lambda x, t: net(x, t), sk.VP(), "v")
    sampler = sk.Sampler(model, 4)
    for _ in range(3):
        sampler(SHAPE, seed=0)
    net = MLP()
    expected = sk.sample(replace(model, net=net), SHAPE, steps=4, seed=0)
    assert torch.equal(sampler(SHAPE, seed=0), expected)
