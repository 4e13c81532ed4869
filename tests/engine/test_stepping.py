"""`sampler.start` and the run that it returns."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdekern as sk
from tests.support import MLP, PROCESSES, gaussian

DETERMINISTIC = [name for name, solver in sk.solvers.NAMED.items() if not solver.stochastic]
DETERMINISTIC.remove("ve_euler")  # its own error is larger than what is looked for


def finish_by_stepping(run):
    while not run.done:
        run.step(run.predict())
    return run.x


def start_and_step(sampler, calls, *shape, **options):
    run = sampler.start(*shape, **options)
    for _ in range(calls):
        run.step(run.predict())
    return run


@pytest.fixture
def model():
    return sk.Model(MLP(), sk.VP(), "v")


@pytest.mark.parametrize("solver", sk.solvers.NAMED)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"guidance": 3.0},
        {"guidance": torch.tensor([0.5, 4.0]), "guidance_rescale": 0.5},
        {"guidance": 3.0, "guidance_interval": (0.2, 0.7), "dtype": torch.float16},
        {"image": torch.ones(2, 3), "mask": torch.tensor([0, 0.5, 1])},
    ],
    ids=["plain", "guided", "rescaled", "interval", "mask"],
)
def test_a_stepped_run_equals_a_sampler_call(model, solver, options):
    options = options | {"seed": 0, "cond": torch.randn(2, 3), "uncond": torch.zeros(1, 3)}
    sampler = sk.Sampler(model, 4, solver)
    assert torch.equal(
        finish_by_stepping(sampler.start((2, 3), **options)), sampler((2, 3), **options)
    )


@pytest.mark.parametrize("solver", ["unipc", "heun", sk.solvers.DDPM(variance="learned")])
def test_step_accepts_a_custom_network_call(solver):
    def net(x, t):
        return torch.cat([x.sin() * t[:, None], x.cos()], 1).bfloat16()

    model = sk.Model(net, sk.VP(), "v", dtype=torch.bfloat16, learned_variance=True)
    sampler = sk.Sampler(model, 5, solver)
    run, times = sampler.start((2, 3), seed=0), []
    while not run.done:
        assert run.input.dtype == torch.bfloat16 and run.time.shape == (2,)
        run.input.zero_()
        times.append(run.level.time)
        run.step(net(run.input, run.time))
    assert tuple(times) == sampler.plan.times
    assert torch.equal(run.x, sampler((2, 3), seed=0))
    assert torch.equal(finish_by_stepping(sampler.start((2, 3), seed=0)), run.x)


def test_previews_and_states_are_those_of_the_callback(model):
    sampler, seen, saved = sk.Sampler(model, 5), [], []
    _, states = sampler((2, 3), seed=0, callback=seen.append, trajectory=True)
    run = sampler.start((2, 3), seed=0, trajectory=True)
    for info in seen:
        out = run.predict()
        assert torch.equal(run.predict(), out) and torch.equal(run.x0(out), info.x0)
        saved.append(run.x)
        run.step(out)
    assert torch.equal(torch.stack([*saved, run.x]), states) and torch.equal(run.states, states)


@pytest.mark.parametrize("solver", ["unipc", "heun", "dpmpp_sde"])
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))]
)
def test_a_copied_run_is_independent(model, solver, duplicate):
    options = {"seed": 0, "cond": torch.randn(2, 3), "uncond": torch.zeros(1, 3), "guidance": 2.0}
    sampler = sk.Sampler(model, 5, solver)
    run = start_and_step(sampler, 3, (2, 3), **options)
    edited_run, other = duplicate(run), duplicate(run)
    edited_run.x += 1
    expected = sampler((2, 3), **options)
    assert not torch.allclose(finish_by_stepping(edited_run), expected)
    assert torch.equal(finish_by_stepping(run), expected) and torch.equal(
        finish_by_stepping(other), expected
    )


def assign(run, change):
    run.x = run.x + change


def add_in_place(run, change):
    run.x.add_(change)


def edit_twice(run, change):
    x = run.x
    x += change / 2
    run.predict()
    x += change / 2


@pytest.mark.parametrize("solver", DETERMINISTIC)
@pytest.mark.parametrize("name", ["VE", "VP", "Flow"])
def test_an_edit_propagates_to_the_samples(solver, name):
    """On Gaussian data the ODE scales a change of x by the ratio of standard deviations."""
    process = PROCESSES[name]
    times = process.time_at(torch.logspace(1, -2, 120).double().numpy())
    sampler = sk.Sampler(gaussian(2).model(process, "v"), solver=solver, grid=times)
    plain = sampler((1, 2), seed=0)
    for calls, edit in zip((0, 60, 61), (assign, add_in_place, edit_twice), strict=True):
        run = start_and_step(sampler, calls, (1, 2), seed=0)
        growth = 0.5 / math.hypot(0.5 * run.level.alpha, run.level.sigma)
        edit(run, 0.3)
        assert (finish_by_stepping(run) - plain)[0].tolist() == pytest.approx(
            [0.3 * growth] * 2, rel=0.05
        )


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("solver", "prediction"), [("heun", "eps"), ("dpm_2", "eps"), ("unipc", "x0"), ("lms", "eps")]
)
@given(calls=st.integers(0, 5), change=st.floats(-2, 2))
def test_an_edit_is_exact_for_a_constant_network(context, solver, prediction, calls, change):
    model = sk.Model(lambda x, t: torch.full_like(x, 0.3), sk.VE(0.1, 5), prediction)
    sampler = sk.Sampler(model, 7, solver)
    with context():
        plain, run = (start_and_step(sampler, calls, (1, 2), seed=0) for _ in range(2))
        sigma = run.level.sigma
        add_in_place(run, change)
        for each in (plain, run):
            each.step(each.predict())
        expected = change * (run.level.sigma / sigma if prediction == "x0" else 1)
        assert (run.x - plain.x)[0].tolist() == pytest.approx([expected] * 2, abs=1e-4)


@pytest.mark.parametrize("solver", ["unipc", "heun", "dpmpp_2m_sde"])
def test_setting_the_state_to_itself_changes_nothing(model, solver):
    sampler = sk.Sampler(model, 5, solver)
    run = sampler.start((2, 3), seed=0)
    while not run.done:
        run.x = run.x.double()
        run.step(run.predict())
    assert torch.equal(run.x, sampler((2, 3), seed=0))


@pytest.mark.parametrize("solver", ["unipc", "heun", "ddpm"])
def test_gradients_flow_through_steps_and_edits(model, solver):
    model.net.double()
    sampler = sk.Sampler(model, 4, solver)

    def result(noise, cond, change):
        run = start_and_step(sampler, 1, noise=noise, cond=cond, seed=0)
        run.x = run.x + change
        return finish_by_stepping(run)

    inputs = torch.randn(3, 2, 3, dtype=torch.float64)
    for n in range(3):
        chosen = [part.clone().requires_grad_(i == n) for i, part in enumerate(inputs)]
        assert torch.autograd.gradcheck(result, chosen, fast_mode=True)


def test_the_gradient_of_a_preview_with_respect_to_the_state():
    run = start_and_step(sk.Sampler(gaussian(2).model(sk.VE()), 8), 5, (1, 2), seed=0)
    for _ in range(2):
        x, shrink = run.x.requires_grad_(), 0.25 / (0.25 + run.level.sigma**2)
        out = run.predict()
        (gradient,) = torch.autograd.grad(run.x0(out).sum(), x)
        torch.testing.assert_close(gradient, torch.full((1, 2), shrink))
        with torch.no_grad():
            run.step(out)
        assert not run.x.requires_grad


def test_errors_leave_the_run_usable(model):
    sampler = sk.Sampler(model, 4)
    run = start_and_step(sampler, 2, (2, 3), seed=0)
    for wrong, message in [
        (torch.zeros(1, 3), r"shape \(1, 3\)"),
        (None, "must be a torch.Tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            run.step(wrong)
        with pytest.raises((TypeError, ValueError), match=message):
            run.x = wrong
    x = finish_by_stepping(run)
    for late in (lambda: run.step(x), run.predict, lambda: run.time, lambda: run.x0(x)):
        with pytest.raises(ValueError, match="has ended"):
            late()
    assert torch.equal(run.x, sampler((2, 3), seed=0))


def test_a_non_finite_result_raises(model):
    run = sk.Sampler(model, 2).start((2, 3))
    run.x[1] = torch.nan
    with pytest.raises(sk.SampleError, match="Sample 1 came out non-finite"):
        finish_by_stepping(run)


@pytest.mark.parametrize("graph", [False, True])
def test_the_unconditional_branch_runs_only_when_it_has_an_effect(graph):
    net, batches = MLP(), []

    def counted(x, t, cond):
        batches.append(len(x))
        return net(x, t, cond)

    def reference_net(x, t):
        plain = net(x, t, torch.zeros(3))
        return plain + (3 if 0.35 < t[0] < 0.85 else 1) * (net(x, t, cond) - plain)

    cond = torch.randn(2, 3)
    sampler = sk.Sampler(sk.Model(counted, sk.VP(), "v"), 5, "ddim", graph=graph)
    options = {"seed": 0, "cond": cond, "uncond": torch.zeros(1, 3)}
    x = sampler((2, 3), guidance=3.0, guidance_interval=(0.4, 0.8), **options)
    expected = sk.sample(
        sk.Model(reference_net, sk.VP(), "v"), (2, 3), steps=5, solver="ddim", seed=0
    )
    torch.testing.assert_close(x, expected)
    assert batches == [2, 4, 4, 4, 2]
    for one in (1, 1.0, torch.ones(2)):
        sampler((2, 3), guidance=one, **options)
    assert batches[5:] == [2] * 15
