"""User functions may overwrite or keep the tensors that they receive."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

import sdekern as sk

SHAPES = st.sampled_from([(3, 2), {"a": (3, 2), "b": (3, 1)}])
SOLVERS = st.sampled_from(["ddpm", "euler_ancestral", "dpmpp_2m_sde"])


def net(x, t):
    return tree_map(lambda leaf: leaf.tanh() * t[:, None], x)


MODEL = sk.Model(net, sk.VP(), "v")


def overwrite_tensors(*values):
    for leaf in tree_leaves(values):
        if isinstance(leaf, torch.Tensor):
            leaf.fill_(7)


def add_overwriting(function):
    def call(*arguments):
        result = tree_map(torch.clone, function(*arguments))
        overwrite_tensors(*arguments)
        return result

    return call


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@given(shape=SHAPES, solver=SOLVERS, steps=st.integers(2, 4))
def test_a_reward_may_overwrite_its_argument(shape, solver, steps):
    def reward(x):
        return 5 * tree_leaves(x)[0][:, 0]

    sampler = sk.Sampler(MODEL, steps, solver)
    expected = sampler.steer(shape, reward, 8, seed=0)
    assert_equal(vars(sampler.steer(shape, add_overwriting(reward), 8, seed=0)), vars(expected))


@given(shape=SHAPES, solver=SOLVERS)
def test_a_callback_may_overwrite_its_argument(shape, solver):
    sampler = sk.Sampler(MODEL, 3, solver)
    expected = sampler(shape, seed=0, trajectory=True)
    assert_equal(sampler(shape, seed=0, trajectory=True, callback=overwrite_tensors), expected)
    x = expected[0]
    actual = sk.invert(MODEL, x, steps=3, rounds=1, callback=overwrite_tensors)
    assert_equal(actual, sk.invert(MODEL, x, steps=3, rounds=1))


@pytest.mark.parametrize("function", ["call", "advance", "steer"])
def test_user_functions_may_call_a_network_that_reuses_its_output(function):
    buffers = {}

    def reusing_net(x, t):
        return buffers.setdefault(x.shape, x.clone()).copy_(net(x, t))

    def overwrite_output(*_):
        overwrite_tensors(buffers)

    def run(model):
        sampler = sk.Sampler(model, 3, "ddpm")
        if function == "call":
            return sampler((3, 2), seed=0, callback=overwrite_output)
        if function == "steer":
            return sampler.steer((1, 2), lambda x: overwrite_output() or x[:, 0], 4, seed=0).x
        runs = [sampler.start((3, 2), seed=seed, callback=overwrite_output) for seed in (0, 1)]
        sk.advance(runs)
        return [run.x for run in runs]

    assert_equal(run(replace(MODEL, net=reusing_net)), run(MODEL))


@given(shape=SHAPES, steps=st.sampled_from([None, torch.tensor([[0], [1], [0]])]))
def test_predict_may_overwrite_its_arguments(shape, steps):
    sampler = sk.Sampler(MODEL, 3, "ddpm")
    rollout = sampler.rollout(shape, seed=0)
    expected = sampler.log_prob(rollout, steps)
    predict = add_overwriting(lambda x, t, step: net(x, t))
    for _ in range(2):
        assert_equal(sampler.log_prob(rollout, steps, predict=predict), expected)


@given(shape=SHAPES, record=st.booleans())
def test_the_results_of_a_run_may_be_overwritten(shape, record):
    sampler = sk.Sampler(MODEL, 3, "ddpm")
    run = sampler.start(shape, seed=0, trajectory=True, record=record)
    overwrite_tensors(run.states, run.input, run.time, run.x0(run.predict()))
    overwrite_tensors(run.finish(), run.states)
    assert_equal((run.x, run.states), sampler(shape, seed=0, trajectory=True))


def test_a_changed_custom_solver_gets_a_new_plan():
    class Scaled(sk.solvers.DDIM):
        scale = 1.0

        def solve(self, builder, x, levels):
            return self.scale * super().solve(builder, x, levels)

    solver = Scaled()
    first = sk.sample(MODEL, (3, 2), solver=solver, seed=0)
    solver.scale = 2.0
    torch.testing.assert_close(sk.sample(MODEL, (3, 2), solver=solver, seed=0), 2 * first)
