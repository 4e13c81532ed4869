"""Resampling, rewinding and steering do not synchronize with the device."""

import pytest
import torch

import sdekern as sk
from tests.gpu.support import assert_close, copy_to_cpu, count, count_second_call

SHAPE = (4, 3)


def take_steps(model, solver, backend=None, **options):
    run = sk.Sampler(model, 5, solver, backend=backend).start(SHAPE, seed=0, **options)
    for _ in range(2):
        run.step(run.predict())
    return run


@pytest.mark.parametrize("location", ["list", "host", "device"])
def test_select_does_not_synchronize(backend, model, location):
    rows, cond = [3, 0, 0, 2], torch.randn(SHAPE)
    index = {"list": list, "host": torch.tensor, "device": lambda n: torch.tensor(n).cuda()}
    index = index[location](rows)
    run = take_steps(model, "dpmpp_2m_sde", cond=cond.cuda())
    assert count_second_call(lambda: (run.select(index), run.step(run.predict()))).syncs == 0
    expected = take_steps(copy_to_cpu(model), "dpmpp_2m_sde", cond=cond, backend="cpu")
    for _ in range(2):
        expected.select(rows)
        expected.step(expected.predict())
    assert_close(run.finish(), expected.finish())


def test_rewind_and_fork_do_not_synchronize(backend, model):
    def rewound(run):
        run.rewind(1)
        run.step(run.predict())

    run, expected = take_steps(model, "ddpm"), take_steps(copy_to_cpu(model), "ddpm", backend="cpu")
    assert count_second_call(lambda: rewound(run)).syncs == 0
    assert count_second_call(lambda: run.fork(3)).syncs == 0
    for _ in range(2):
        rewound(expected)
    assert_close(run.fork(3).finish(), expected.fork(3).finish())


def test_a_steered_step_does_not_synchronize(backend, model):
    def syncs(steps):
        sampler = sk.Sampler(model, steps, "dpmpp_2m_sde")
        return count_second_call(
            lambda: sampler.steer((1, 3), lambda x: 9 * x[:, 0], 4, seed=0)
        ).syncs

    assert syncs(2) == syncs(4)


def test_reordering_x_raises_when_the_samples_are_read(backend, model):
    run = take_steps(model, "dpmpp_2m_sde")

    def reorder():
        run.x = run.x.flip(0)
        run.step(run.predict())

    assert count(reorder).syncs == 0
    while not run.done:
        run.step(run.predict())
    for read in (lambda: run.x, run.finish):
        with pytest.raises(ValueError, match=r"run\.select"):
            read()
