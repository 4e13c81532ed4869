"""`select`, `fork` and `rewind`, and each sample's own steps in `log_prob`."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdekern as sk
from tests.support import MLP, gaussian

UNIT = gaussian(1, std=1.0).model(sk.VP())
SHAPE = (5, 3)


def captioned_net(x, t, shift, captions):
    lengths = torch.tensor([float(len(caption)) for caption in captions])
    return (x + shift + lengths[:, None]).tanh() * t[:, None]


def make_per_sample_options():
    cond = (torch.randn(SHAPE), ["a" * n for n in range(5)])
    uncond = (torch.zeros(1, 3), [""] * 5)
    edit = {"image": torch.randn(SHAPE), "mask": torch.rand(SHAPE) < 0.7}
    guidance = {"cond": cond, "uncond": uncond, "guidance": 1 + torch.rand(5)}
    return {"seed": torch.arange(5) + 7, "ids": [9, 2, 4, 1, 30], **guidance, **edit}


def take_steps(run, calls):
    for _ in range(calls):
        run.step(run.predict())
    return run


@given(
    solver=st.sampled_from(["ddpm", "unipc", "heun", "dpmpp_2m_sde", "dpmpp_sde", "ipndm"]),
    index=st.lists(st.integers(-5, 4), min_size=1, max_size=8),
    position=st.integers(0, 5),
)
def test_select_moves_all_per_sample_state(solver, index, position):
    sampler, options = (
        sk.Sampler(sk.Model(captioned_net, sk.VP(), "v"), 6, solver),
        make_per_sample_options(),
    )
    x, states = sampler(**options, trajectory=True)
    run = take_steps(sampler.start(**options, trajectory=True), position)
    run.select(index)
    result, rows = run.finish(), [n % 5 for n in index]
    firsts = [rows.index(n) == position_in_index for position_in_index, n in enumerate(rows)]
    same = firsts if sampler.plan.noisy else slice(None)
    torch.testing.assert_close(result[same], x[index][same])
    torch.testing.assert_close(run.states[: position + 1], states[: position + 1, index])


@pytest.mark.parametrize("solver", ["dpmpp_2m_sde", "ddpm"])
def test_shuffling_at_every_step_keeps_the_distribution(solver):
    sampler = sk.Sampler(UNIT, 25, solver)
    run = sampler.start((20_000, 1), seed=0)
    while not run.done:
        run.select(torch.randperm(20_000))
        take_steps(run, 1)
    assert torch.equal(run.x.sort(0).values, sampler((20_000, 1), seed=0).sort(0).values)


def test_repeated_samples_draw_independent_seeded_noise(target):
    def result(seed):
        sampler = sk.Sampler(UNIT, 100, "ddpm", backend=target.backend)
        run = sampler.start((1, 1), seed=seed, device=target.device)
        run.select([0] * 40)
        run.select(torch.arange(40).repeat(50))
        return run.finish()

    if target.backend == "triton" and target.device == "cpu":
        pytest.skip("too slow in the interpreter")
    x = result(3)
    assert len(x.unique()) > 1990 and 0.88 < x.std() < 1.05
    assert torch.equal(x, result(3)) and not torch.equal(x, result(4))


def test_the_noise_of_repeats_is_the_same_in_every_release():
    run = sk.Sampler(UNIT, 3, "ddpm").start((2, 1), seed=5)
    run.select([1, 1, 0, 1])
    take_steps(run, 2).rewind(1)
    expected = [0.752907, 0.698846, 0.131573, -0.400036]
    assert run.finish().flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_a_selected_recording_is_a_rollout_of_its_samples():
    sampler = sk.Sampler(sk.Model(MLP(), sk.Flow(), "velocity"), 6, "flow_sde")
    options = {"seed": 0, "cond": torch.randn(SHAPE)}
    run = take_steps(sampler.start(SHAPE, record=True, **options), 3)
    run.select([4, 0, 0])
    run.finish()
    rollout = run.rollout
    torch.testing.assert_close(
        rollout.log_prob[:2], sampler.rollout(SHAPE, **options).log_prob[[4, 0]]
    )
    torch.testing.assert_close(sampler.log_prob(rollout), rollout.log_prob, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="recorded run cannot be rewound"):
        run.rewind(1)


def test_a_fork_continues_with_the_noise_of_its_seed():
    sampler = sk.Sampler(UNIT, 8, "ddpm")
    run = take_steps(sampler.start((4, 1), seed=0), 3)
    forks = [run.fork(seed).finish() for seed in (0, 1, 1, 2)]
    assert torch.equal(forks[0], run.finish()) and torch.equal(run.x, sampler((4, 1), seed=0))
    assert torch.equal(forks[1], forks[2]) and not torch.equal(forks[1], forks[3])
    pair = sampler.start((1, 1), seed=0)
    pair.select([0, 0])
    first, second = pickle.loads(pickle.dumps(pair)).fork(9).finish()
    assert first != second


@pytest.mark.parametrize("solver", ["ddpm", "ddim"])
def test_repaints_loop_keeps_the_distribution(solver):
    sampler = sk.Sampler(UNIT, 100, solver)
    run = sampler.start(noise=torch.randn(20_000, 1))
    while not run.done:
        for _ in range(3):
            take_steps(run, 10).rewind(run.position - 10)
        take_steps(run, 10)
    assert float(run.x.std()) == pytest.approx(float(sampler((20_000, 1)).std()), rel=0.05)


def test_a_rewind_is_the_forward_process():
    run = sk.Sampler(UNIT, 10, "ddpm").start((20_000, 1), seed=0)
    to, now, x = take_steps(run, 5).level, take_steps(run, 3).level, run.x.clone()
    run.rewind(5)
    rest = run.x - to.alpha / now.alpha * x
    variance = to.sigma**2 - (to.alpha / now.alpha * now.sigma) ** 2
    assert float(rest.var()) == pytest.approx(variance, rel=0.04)
    assert abs(float((rest * x).mean())) < 0.03 and run.position == 5


def test_an_invalid_rewind_raises():
    run = take_steps(sk.Sampler(UNIT, 6, "dpmpp_2m_sde").start((2, 1), seed=0), 4)
    expected = copy.copy(run).finish()
    with pytest.raises(ValueError, match="reads what earlier calls stored"):
        run.rewind(2)
    with pytest.raises(ValueError, match="position must lie between 0 and 4"):
        run.rewind(5)
    with pytest.raises(IndexError, match="2 rows"):
        run.select([2])
    assert torch.equal(run.finish(), expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_reordering_x_raises_if_the_solver_has_history(in_place):
    def shuffled(solver):
        run = take_steps(sk.Sampler(UNIT, 25, solver).start((20_000, 1), seed=0), 5)
        run.x = run.x + 0.001  # by chance, some rows now equal others
        if in_place:
            run.x[:] = run.x.flip(0)
        else:
            run.x = run.x.flip(0)
        return run.finish()

    assert 0.8 < shuffled("ddpm").std() < 1.05
    with pytest.raises(ValueError, match=r"run\.select"):
        shuffled("dpmpp_2m_sde")


def test_resampling_x_with_jitter_raises():
    sampler = sk.Sampler(gaussian(16, std=1.0).model(sk.VP()), 25, "dpmpp_2m_sde")
    run = take_steps(sampler.start((64, 16), seed=0), 5)
    jitter = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
    run.x = run.x + jitter
    with pytest.raises(ValueError, match=r"run\.select"):
        run.x = run.x[torch.arange(64) // 4] + 0.01 * jitter


@pytest.mark.parametrize("name", ["seed", "position", "done", "level", "cond", "model", "state"])
def test_setting_a_read_only_attribute_raises(name):
    with pytest.raises(AttributeError):
        setattr(sk.Sampler(UNIT, 3).start((2, 1)), name, 1)


@pytest.mark.parametrize("solver", [sk.solvers.FlowSDE(noise_level=[0.7, 0, 0.7, 0.5]), "ddpm"])
@pytest.mark.parametrize("interval", [None, (0.4, 0.8)])
def test_log_prob_accepts_per_sample_steps(solver, interval):
    net, calls = MLP(), []
    net.register_forward_hook(lambda *_: calls.append(1))
    sampler = sk.Sampler(replace(sk.Model(net, sk.Flow(), "velocity"), clip=2.0), 4, solver)
    guidance = {"uncond": torch.zeros(1, 3), "guidance": 2.0, "guidance_interval": interval}
    rollout = sampler.rollout(SHAPE, seed=0, cond=torch.randn(SHAPE), **guidance)
    steps = torch.tensor([[0, 2], [2, 2], [1, 2], [3, 2], [0, 2]])
    calls.clear()
    own = sampler.log_prob(rollout, steps)
    assert len(calls) == 2
    whole = sampler.log_prob(rollout).gather(1, steps)
    torch.testing.assert_close(own, whole, atol=1e-4, rtol=0)
    actual, expected_gradients = (
        torch.autograd.grad(v.sum(), net.layers[0].weight) for v in (own, whole)
    )
    torch.testing.assert_close(actual, expected_gradients, atol=1e-4, rtol=1e-3)
    with pytest.raises(TypeError, match="steps must list"):
        sampler.log_prob(rollout, steps[:3])


def apply_padding(x, keep):
    return x * keep


PADDED = sk.Model(lambda x, t, keep: x.tanh(), sk.VP(), "v", project=apply_padding)
KEEP = (torch.arange(15).view(SHAPE) % 4 > 0).float()


@pytest.mark.parametrize("solver", ["heun", "unipc", "dpmpp_sde"])
@pytest.mark.parametrize("position", range(5))
def test_an_edit_may_follow_a_selection(solver, position):
    sampler = sk.Sampler(sk.Model(MLP(), sk.VP(), "v"), 5, solver)
    whole, part = (take_steps(sampler.start(SHAPE, seed=0), position) for _ in range(2))
    part.select([3, 1])
    whole.x, part.x = whole.x + 0.1, part.x + 0.1
    torch.testing.assert_close(part.finish(), whole.finish()[[3, 1]])


def test_a_projected_recording_is_selected_after_x_is_read():
    sampler = sk.Sampler(PADDED, 4, "ddpm")
    run = take_steps(sampler.start(SHAPE, seed=0, cond=KEEP, record=True), 2)
    assert run.x.shape == SHAPE
    run.select([4, 1])
    torch.testing.assert_close(run.finish(), sampler(SHAPE, seed=0, cond=KEEP)[[4, 1]])


@pytest.mark.parametrize("inference", [False, True])
def test_a_fork_of_a_recording_is_independent(inference):
    sampler = sk.Sampler(UNIT, 5, "ddpm")
    run = take_steps(sampler.start((3, 1), seed=0, record=True), 2)
    with torch.inference_mode(inference):
        fork = run.fork(0)
    run.x = run.x + 1
    run.finish(), fork.finish()
    assert torch.equal(fork.rollout.states, sampler.rollout((3, 1), seed=0).states)


def test_a_fork_copies_its_seed_tensor():
    run, seeds = sk.Sampler(UNIT, 3, "ddpm").start((2, 1), seed=0), torch.tensor([4, 5])
    expected, fork = run.fork(seeds).finish(), run.fork(seeds)
    seeds += 2
    assert torch.equal(fork.finish(), expected)


def test_an_empty_batch_does_not_pass_the_check_of_a_projection():
    sampler = sk.Sampler(replace(UNIT, project=lambda x: 2 * x), 2)
    sampler.start((0, 1))
    with pytest.raises(ValueError, match="not an orthogonal projection"):
        sampler((2, 1))


def test_advance_rejects_different_layouts_or_projections():
    sampler = sk.Sampler(sk.Model(lambda x, t: x, sk.VP(), "v"), 2)
    centred = sk.Sampler(replace(sampler.model, project=lambda x: x - x.mean(1, True)), 2)
    other_parts = [sampler.start({"a": (1, n), "b": (1, 3 - n)}) for n in (1, 2)]
    for runs in (other_parts, [centred.start(SHAPE), sampler.start(SHAPE)]):
        with pytest.raises(ValueError, match="different models"):
            sk.advance(runs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("index", [[], [1, 1, 0]])
@pytest.mark.parametrize("position", [0, 2, 4])
def test_a_guided_dict_is_selected_copied_and_rewound_anywhere(dtype, index, position):
    def net(x, t, shift):
        return {name: (part + shift).tanh() for name, part in x.items()}

    sampler = sk.Sampler(sk.Model(net, sk.VP(), "v"), 4, "ddpm")
    image = {"a": torch.randn(2, 3, dtype=dtype), "b": torch.randn(2, 1, dtype=dtype)}
    options = {"cond": torch.randn(2, 1), "uncond": torch.zeros(1, 1), "guidance": 2.0}
    mask = {"a": torch.ones(()), "b": torch.zeros(())}
    run = take_steps(sampler.start(image=image, mask=mask, trajectory=True, **options), position)
    with torch.inference_mode():
        assert run.x["a"].shape == (2, 3)
        run.select(index)
        run = run.fork(1)
        run.rewind(0)
    assert torch.equal(run.finish()["b"], image["b"][index])
    assert run.states["a"].shape == (5, len(index), 3)


def test_an_empty_batch_is_steered_recorded_and_scored():
    sampler = sk.Sampler(sk.Model(MLP(), sk.VP(), "v"), 3, "ddpm")
    assert sampler.steer((0, 3), lambda x: x.sum(1), 4).x.shape == (0, 4, 3)
    rollout = sampler.rollout((0, 3))
    assert sampler.log_prob(rollout, torch.zeros(0, 2, dtype=torch.int64)).shape == (0, 2)


def table_net(x, t, labels, table, sides, scales):
    own = table[labels] + table.sum(0) + sides[0] - sides[-1] + scales[0][0] * len(scales)
    return (x + own).tanh() * t[:, None]


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("middle", [[3, 0], [3, 0, 1, 1, 2, 0]])
def test_a_shared_leaf_stays_shared_when_the_batch_size_matches_it(middle, guided):
    size, sampler = len(middle), sk.Sampler(sk.Model(table_net, sk.VP(), "v"), 4, "ddim")
    cond = {"labels": torch.tensor([1, 0, 0, 1]), "table": torch.randn(size, 3)}
    cond |= {"sides": [*range(size)], "scales": [torch.randn(7, 3) for _ in middle]}
    guidance = {"uncond": {"labels": torch.tensor([0])}, "guidance": 2.0} if guided else {}
    options = {"seed": 0, "cond": cond, **guidance}
    run = take_steps(sampler.start((4, 3), **options), 1)
    run.select(middle)
    take_steps(run, 1).select([1, 0, 0])
    torch.testing.assert_close(run.finish(), sampler((4, 3), **options)[[0, 3, 3]])


def test_a_minibatch_keeps_the_shared_leaves_of_its_rollout():
    sampler = sk.Sampler(sk.Model(table_net, sk.VP(), "v"), 4, "ddpm")
    cond = torch.tensor([1, 0, 0, 1]), torch.randn(2, 3), [1, 2], [torch.randn(7, 3)]
    minibatch = sampler.rollout((4, 3), seed=0, cond=cond)[[3, 0]]
    torch.testing.assert_close(sampler.log_prob(minibatch[[1, 0]]), minibatch.log_prob[[1, 0]])
    own = sampler.log_prob(minibatch, torch.tensor([[0], [1]]))
    torch.testing.assert_close(own[:, 0], minibatch.log_prob.diagonal())
