"""Plans that hold tensors: weights by frequency, the mean, and the halves of guidance."""

import copy
import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sdekern as sk
from sdekern.calibration.frequencies import find_frequencies
from sdekern.calibration.refinement import count_round_calls
from sdekern.calibration.workload import Request, Workload
from sdekern.plan.bands import BandedSum
from tests.calibration.fields import (
    LABELS,
    field_guidance,
    field_model,
    filtered,
    solution,
    spectrum,
)
from tests.support import gaussian

SHAPE = (2, 8, 8)
MODEL = field_model(SHAPE)
QUICK = {"seed": 0, "paths": 48, "teacher_steps": 60, "rounds": 0, "progress": False}
NOISE = torch.randn(16, *SHAPE, generator=torch.Generator().manual_seed(1))


@cache
def get_plan(examples=0, nfe=3):
    options = field_guidance(examples) if examples else {}
    if examples > LABELS:  # repeats are dropped, so these differ by a little
        options["cond"] = options["cond"] + 1e-6 * torch.arange(examples)
        options["uncond"] = options["uncond"].float()
    return sk.calibrate(MODEL, nfe=nfe, **QUICK, **options)


def distance(x, y):
    return float((x - y).flatten(1).square().mean(1).sqrt().mean())


def test_tensors_halve_the_error_against_the_closed_form():
    plan = get_plan()
    actual, scalars = (sk.sample(MODEL, noise=NOISE, solver=one) for one in (plan, plan.scalars))
    assert 2 * distance(actual, solution(NOISE)) < distance(scalars, solution(NOISE))
    assert not plan.scalars.stages


def test_scalars_are_returned_if_tensors_gain_nothing_or_are_disabled():
    white = sk.calibrate(gaussian(64).model(sk.VE()), (64,), 3, **QUICK)
    for plan in (white, sk.calibrate(MODEL, nfe=3, tensors=False, **QUICK)):
        assert (plan.stages, plan.scalars, plan.calibration.fit_won) == ([], None, True)


ONE_FITTED_EXAMPLE = pytest.mark.xfail(
    strict=True,
    reason="One of two examples is held out. Weights on the difference of guidance, fitted to the "
    "other alone, gain less than 5% there, so the plan has only scalars.",
)


@pytest.mark.parametrize(
    ("examples", "bands", "mean"),
    [pytest.param(2, 0, 0, marks=ONE_FITTED_EXAMPLE), (3, 0, 0), (4, 1, 0), (64, 1, 1)],
)
def test_guidance_branches_are_fitted_and_few_examples_are_not_overfitted(examples, bands, mean):
    plan, options = get_plan(examples), {"noise": NOISE, **field_guidance(len(NOISE))}
    options["cond"] %= examples
    exact = sk.sample(MODEL, steps=200, **options)
    actual, scalars = (sk.sample(MODEL, solver=one, **options) for one in (plan, plan.scalars))
    assert distance(actual, exact) < 0.9 * distance(scalars, exact)
    basis = plan.stages[-1].function.basis
    assert plan.reads_difference
    assert (basis.bands.any(), basis.mean is not None) == (bands, mean)


def test_a_banded_sum_equals_its_definition():
    """Against dense float64 matrices."""
    function = get_plan().steps[1].stages[0].function
    basis, weights = function.basis, function.weights.double().numpy()
    matrix = np.kron(np.kron(*basis.matrices[:2]), basis.matrices[2]).astype(float)
    terms = NOISE[:15].view(3, 5, *SHAPE)
    coefficients = [*(terms.flatten(2).numpy() @ matrix.T), basis.mean.numpy()]
    total = sum(row[basis.bands] * c for row, c in zip(weights, coefficients, strict=True))
    np.testing.assert_allclose(function(*terms).flatten(1), total @ matrix, atol=1e-4)


@pytest.mark.parametrize("examples", [0, 4])
def test_all_execution_modes_agree(examples, tmp_path):
    plan = get_plan(examples)
    options = {"noise": NOISE, **(field_guidance(len(NOISE)) if examples else {})}
    sampler = sk.Sampler(MODEL, solver=plan)
    expected, results = sampler(**options), []
    stepped, batched = sampler.start(**options), sampler.start(**options)
    while not stepped.done:
        out = stepped.predict()
        stepped = copy.deepcopy(stepped)
        stepped.step(out)
        sk.advance([batched, sampler.start(**options)])
    plan.save(tmp_path / "plan.json")
    with torch.inference_mode():
        loaded = sk.load_plan(tmp_path / "plan.json")
    for same in (loaded, pickle.loads(pickle.dumps(plan))):
        assert same.steps == plan.steps != plan.scalars.steps
        assert torch.equal(sk.sample(MODEL, solver=same, **options), expected)
    assert sk.sample(
        MODEL, solver=loaded, **options | {"noise": NOISE.clone().requires_grad_()}
    ).grad_fn
    with torch.autocast("cpu"):
        results.append(sampler(**options))
    results += [stepped.x, batched.x, sampler(**options, trajectory=True)[0]]
    results += [
        sk.Sampler(MODEL, solver=plan, **one)(**options)
        for one in ({"graph": True}, {"backend": "torch"})
    ]
    for x in results:
        torch.testing.assert_close(x, expected, atol=2e-4, rtol=0)


def test_repeated_small_calls_agree():
    sampler = sk.Sampler(MODEL, solver=get_plan())
    first, *others = (sampler((2, *SHAPE), seed=3) for _ in range(4))
    assert all(torch.equal(first, x) for x in others)


@pytest.mark.parametrize("examples", [0, 4])
def test_a_plan_compiles_with_fullgraph(examples):
    sampler = sk.Sampler(MODEL, solver=get_plan(examples))
    options = field_guidance(len(NOISE)) if examples else {}
    compiled = torch.compile(
        lambda z: sampler(noise=z, **options), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(NOISE), sampler(noise=NOISE, **options), atol=2e-4, rtol=0)


@pytest.mark.parametrize("examples", [0, 4])
def test_gradients(examples):
    sampler = sk.Sampler(replace(MODEL, dtype=torch.float64), solver=get_plan(examples))
    options = field_guidance(1) if examples else {}
    noise = NOISE[:1].double().requires_grad_()
    assert torch.autograd.gradcheck(lambda z: sampler(noise=z, **options), noise, fast_mode=True)


def test_an_edited_state_continues_along_the_ode():
    sampler = sk.Sampler(MODEL, solver=get_plan(nfe=6))
    run, other = sampler.start(noise=NOISE), sampler.start(noise=-NOISE)
    for one in (run, other):
        one.step(one.predict())
    run.x = other.x
    assert distance(run.finish(), solution(-NOISE)) < distance(solution(NOISE), run.x) / 2


def test_an_output_without_uncond_raises_and_leaves_the_run_valid():
    sampler, options = sk.Sampler(MODEL, solver=get_plan(4)), field_guidance(len(NOISE))
    run = sampler.start(noise=NOISE, **options)
    with pytest.raises(ValueError, match=r"plan\.scalars"):
        run.step(NOISE)
    assert torch.equal(run.finish(), sampler(noise=NOISE, **options))


def test_another_shape_gets_scalar_weights_without_the_check():
    noise = torch.randn(4, 2, 10, 10, generator=torch.Generator().manual_seed(0))
    model, plan = field_model((2, 10, 10)), sk.calibrate(MODEL, nfe=6, **QUICK)
    assert isinstance(plan.stages[0].function, BandedSum)
    x = sk.sample(model, noise=noise, solver=replace(plan, calibration=None))
    assert distance(x, solution(noise)) < 0.3


@settings(max_examples=30)
@given(shape=st.lists(st.integers(1, 7), max_size=4) | st.tuples(st.integers(140, 1100)))
def test_a_basis_is_orthonormal_for_any_shape(shape):
    x = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0))
    basis, order, sizes, power = find_frequencies(x, x.flip(0))
    torch.testing.assert_close(basis.samples(basis.coefficients(x)), x, atol=1e-4, rtol=0)
    assert float(basis.coefficients(x).norm()) == pytest.approx(float(x.norm()), rel=1e-4)
    assert basis.bands[order].tolist() == np.repeat(range(len(sizes)), sizes).tolist()
    assert (power.diff() <= 0).all()


def test_the_rows_of_packed_tokens_are_found():
    noise = torch.randn(8, 6, 12, 20, generator=torch.Generator().manual_seed(0))
    tokens = [x.flatten(2).mT for x in (filtered(noise, spectrum((12, 20)).sqrt()), noise)]
    assert find_frequencies(*tokens)[0].axes == (12, 20, 6)


@pytest.mark.parametrize(
    ("shape", "given", "most"), [((3, 32, 32), None, 3000), ((4, 64, 64), 600, 600)], ids=str
)
def test_calibration_does_not_exceed_passes(shape, given, most):
    exact, passes = field_model(shape), []

    def net(x, t):
        passes.append(len(x))
        return exact.net(x, t)

    plan = sk.calibrate(replace(exact, net=net), nfe=10, seed=0, passes=given, progress=False)
    noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    runs = ({"solver": plan}, {"steps": 20})
    actual, built_in = (distance(sk.sample(exact, noise=noise, **r), solution(noise)) for r in runs)
    assert sum(passes) <= most
    assert actual < built_in


def count_passes(workload, nfe):
    limits = workload.get_search_limits(nfe, count_round_calls(nfe, workload.follows_loop))
    return workload.count_fixed_passes(nfe) + limits.passes


@pytest.mark.parametrize("size", [4, 4096, 10**6])
@pytest.mark.parametrize("loop_steps", [0, 51])
def test_a_pipeline_is_planned_within_3000_passes_at_any_size(size, loop_steps):
    for nfe in range(1, 51):
        workload = Workload.from_request(Request(nfe, 0, passes=3000), size, True, loop_steps)
        assert count_passes(workload, nfe) <= 3000
        assert workload.held_out_count >= 8 or nfe > 16


@pytest.mark.parametrize("loop_steps", [12, 28, 51, 100])
def test_a_run_is_planned_within_1000_passes_by_default(loop_steps):
    for nfe in range(1, min(loop_steps, 21)):
        workload = Workload.from_request(Request(nfe, 0), 4096, True, loop_steps)
        assert count_passes(workload, nfe) <= 1000


def test_a_run_too_long_for_the_default_passes_gets_the_minimum():
    workload = Workload.from_request(Request(10, 0), 4096, True, 250)
    assert (workload.fitted_count, workload.held_out_count) == (3, 2)
    with pytest.raises(ValueError, match=r"needs \d+ passes, got 1000"):
        Workload.from_request(Request(10, 0, passes=1000), 4096, True, 250)


@pytest.mark.parametrize("nfe", [3, 5, 10, [3, 5, 10]])
def test_a_large_models_trajectories_have_priority_over_the_search(nfe):
    workload = Workload.from_request(Request(nfe, 0), 3 * 32 * 32, False)
    assert workload.fitted_count >= 27
    assert workload.get_search_limits(10, count_round_calls(10, False)).trials >= 4 or nfe in (3, 5)
