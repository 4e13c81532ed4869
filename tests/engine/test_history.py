"""Trajectories and rollouts under repeated selection: their values, and their cost."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sdekern as sk

MODEL = sk.Model(lambda x, t: x.tanh(), sk.VP(), "v")
ACTIONS = st.sampled_from(["step", "steps", "copy", "rewind"]) | st.lists(
    st.integers(0, 9), min_size=1, max_size=4
)


@given(actions=st.lists(ACTIONS, max_size=12), record=st.booleans())
def test_states_equal_those_of_an_eager_reference(actions, record):
    sampler = sk.Sampler(MODEL, 40, "ddpm")
    run = sampler.start((3, 2), seed=0, trajectory=True, record=record)
    expected = [run.input]

    def take_steps(count):
        for _ in range(min(count, 40 - run.position)):
            run.step(run.predict())
            expected.append(run.input)

    for action in actions:
        if action in ("step", "steps"):
            take_steps(1 if action == "step" else 19)
        elif action == "copy":
            original, run = run, copy.copy(run)
            original.x = original.x + 1
        elif action == "rewind" and not record:
            run.rewind(run.position // 2)
            expected[run.position :] = [run.input]
        elif isinstance(action, list):
            index = [position % len(expected[0]) for position in action]
            run.select(index)
            expected = [x[index] for x in expected]
    take_steps(40)
    assert torch.equal(run.states, torch.stack(expected))
    if record:
        assert torch.equal(run.rollout.states, run.states)
        log_prob = sampler.log_prob(run.rollout)
        torch.testing.assert_close(run.rollout.log_prob, log_prob, rtol=0, atol=1e-4)


class ElementCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += sum(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


@pytest.mark.parametrize("option", ["trajectory", "record"])
@pytest.mark.parametrize("forks", [False, True])
def test_selecting_at_every_step_takes_linear_work(option, forks):
    def count_elements(steps):
        run = sk.Sampler(MODEL, steps, "ddpm").start((4, 64), seed=0, **{option: True})
        counter = ElementCounter()
        while not run.done:
            run.step(run.predict())
            with counter:
                run.select([1, 2, 3, 3])
                run = run.fork(0) if forks else run
        with counter:
            _ = run.states if option == "trajectory" else run.rollout
        return counter.count

    assert count_elements(160) < 2.2 * count_elements(80)
