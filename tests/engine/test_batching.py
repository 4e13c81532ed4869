"""`sk.advance`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdekern as sk
from tests.support import MLP

CALLS = []


def net(x, t, cond, scale=1.0):
    """Elementwise, so that it rounds alike in every batch."""
    CALLS.append(len(x))
    return scale * (x - cond) * t[:, None] / (1 + x * x)


MODEL = sk.Model(net, sk.VP(), "v")
REQUESTS = st.fixed_dictionaries(
    {
        "solver": st.sampled_from(["unipc", "heun", "ddpm", "dpmpp_sde", "ipndm"]),
        "steps": st.integers(1, 5),
        "batch": st.integers(1, 3),
        "arrives": st.integers(0, 4),
        "guidance": st.sampled_from([1.0, 2.5]),
        "guidance_rescale": st.sampled_from([0.0, 0.5]),
        "guidance_interval": st.sampled_from([None, (0.3, 0.8)]),
    }
)


@given(st.lists(REQUESTS, min_size=1, max_size=5), st.booleans())
def test_each_batched_run_equals_its_unbatched_result(requests, named):
    runs, expected = [], []
    for seed, request in enumerate(map(dict, requests)):
        sampler = sk.Sampler(MODEL, request.pop("steps"), request.pop("solver"))
        shape, arrives = (request.pop("batch"), 3), request.pop("arrives")
        cond, uncond = torch.randn(shape), torch.randn(1, 3)
        if named:
            cond, uncond = {"cond": cond, "scale": 2.0}, {"cond": uncond}
        options = request | {"seed": seed, "cond": cond, "uncond": uncond}
        expected.append(sampler(shape, **options))
        runs.append((arrives, sampler.start(shape, **options)))
    for tick in range(14):
        live = [run for arrives, run in runs if arrives <= tick and not run.done]
        rows = sum(len(run.x) * (1 + run.guided) for run in live)
        CALLS.clear()
        sk.advance(live)
        assert [rows] * bool(live) == CALLS
    for (_, run), solo in zip(runs, expected, strict=True):
        assert torch.equal(run.x, solo)


def test_gradients_are_recorded_only_for_runs_that_require_them():
    sampler, noise = (
        sk.Sampler(sk.Model(MLP(), sk.VP(), "v"), 3),
        torch.randn(2, 3).requires_grad_(),
    )
    runs = [sampler.start(noise=noise), sampler.start((1, 3))]
    for _ in range(3):
        sk.advance(runs)
    gradients = [torch.autograd.grad(x.sum(), noise)[0] for x in (runs[0].x, sampler(noise=noise))]
    torch.testing.assert_close(*gradients)
    assert not runs[1].x.requires_grad


def start(model=MODEL, shape=(1, 3), cond=1.0):
    return sk.Sampler(model, 3).start(shape, seed=0, cond=cond)


def make_finished_run():
    run = start()
    run.finish()
    return run


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda run: start(sk.Model(lambda x, t, cond: x, sk.VP(), "v")), "different models"),
        (lambda run: start(sk.Model(net, sk.VE(), "v")), "different models"),
        (lambda run: start(shape=(1, 4)), "agree in sample shape"),
        (lambda run: start(cond=2.0), "conditions share one network call"),
        (lambda run: start(cond=(1.0, 1.0)), "same arguments"),
        (lambda run: make_finished_run(), "Run 1 has ended"),
        (lambda run: run, "listed twice"),
        (lambda run: "run", "takes runs"),
    ],
)
def test_invalid_runs_raise_and_stay_usable(other, message):
    run = start()
    with pytest.raises((TypeError, ValueError), match=message):
        sk.advance([run, other(run)])
    assert run.position == 0 and torch.equal(run.finish(), make_finished_run().x)


def test_a_network_that_fails_leaves_the_runs_usable():
    failures = [lambda x: x[:1], lambda x: 1 / 0]

    def failing_net(x, t, cond):
        return failures.pop()(x.zero_()) if failures else net(x, t, cond)

    runs = [start(sk.Model(failing_net, sk.VP(), "v")) for _ in range(2)]
    for error in (ZeroDivisionError, ValueError):
        with pytest.raises(error):
            sk.advance(runs)
    for _ in range(3):
        sk.advance(runs)
    assert torch.equal(runs[0].x, make_finished_run().x) and torch.equal(
        runs[1].x, make_finished_run().x
    )
