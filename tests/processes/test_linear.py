import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdekern as sk
from sdekern.processes.grids import NAMED, levels_of

MIXTURE = sk.GaussianMixture.random(2)
UNIT = (1e-5, 1.0)
from_scales = sk.LinearSDE.from_scales


def beta(t):
    return 0.1 + 19.9 * t


def integral(t):
    return 0.1 * t + 9.95 * t**2


def alpha(t):
    return (-integral(t) / 2).exp()


def vp():
    return sk.LinearSDE(lambda t: -beta(t) / 2, lambda t: beta(t).sqrt(), UNIT)


EQUIVALENT_PAIRS = {
    "VP": (sk.VP(), vp()),
    "VP scales": (sk.VP(), from_scales(alpha, lambda t: (1 - alpha(t) ** 2).sqrt(), UNIT)),
    "VE": (sk.VE(), sk.LinearSDE(lambda t: 0, lambda t: (2 * t).sqrt(), (0.002, 80))),
    "VE scales": (sk.VE(), from_scales(lambda t: 1, lambda t: t, (0.002, 80))),
    "SubVP": (sk.SubVP(), from_scales(alpha, lambda t: -(-integral(t)).expm1(), UNIT)),
    "Flow": (
        sk.Flow(),
        sk.LinearSDE(lambda t: -1 / (1 - t), lambda t: (2 * t / (1 - t)).sqrt(), UNIT),
    ),
    "Flow scales": (sk.Flow(), from_scales(lambda t: 1 - t, lambda t: t, UNIT)),
}
CUSTOM_PROCESSES = {
    "cosine": from_scales(
        lambda t: (math.pi / 2 * t).cos(), lambda t: (math.pi / 2 * t).sin(), (1e-4, 1)
    ),
    "root": from_scales(lambda t: (1 - t).sqrt(), torch.sqrt, (1e-6, 1)),
    "geometric": from_scales(lambda t: 1, lambda t: 0.002 * 1e5**t, (0, 1)),
    "wide prior": sk.LinearSDE(lambda t: -1, lambda t: 4.0, (1e-6, 8)),
}
each_pair = pytest.mark.parametrize(
    ("built_in", "actual"), EQUIVALENT_PAIRS.values(), ids=EQUIVALENT_PAIRS
)
each_custom_process = pytest.mark.parametrize(
    "process", CUSTOM_PROCESSES.values(), ids=CUSTOM_PROCESSES
)


@each_pair
@given(fraction=st.floats(0, 1))
def test_scales_and_rates_match_the_built_in_process(built_in, actual, fraction):
    low, high = built_in.time_range
    for time in (low + fraction * (high - low), min(high, low * (high / low) ** fraction)):
        assert actual.level(time) == pytest.approx(built_in.level(time), rel=1e-8, abs=1e-9)
        # Beside the pole of a flow's drift, σ's rate is a difference of large numbers.
        near_pole = built_in.highest.alpha == 0 and time > 0.999
        assert actual.rates(time) == pytest.approx(
            built_in.rates(time), 1e-3 if near_pole else 1e-6
        )
        assert actual.time_at(built_in.level(time).noise_ratio) == pytest.approx(time, rel=1e-6)


@each_pair
@pytest.mark.parametrize("solver", sk.solvers.NAMED)
def test_samples_match_the_built_in_process(built_in, actual, solver):
    def sample(process):
        model = MIXTURE.model(process, "v")
        return sk.sample(model, (8, 2), solver=solver, steps=20, seed=0, dtype=torch.float64)

    try:
        expected = sample(built_in)
    except ValueError:
        with pytest.raises(ValueError):
            sample(actual)
    else:
        torch.testing.assert_close(sample(actual), expected, rtol=1e-6, atol=1e-6)


@each_pair
def test_densities_and_grids_match_the_built_in_process(built_in, actual):
    x = MIXTURE.sample(8)
    result, expected = (sk.log_likelihood(MIXTURE.model(p, "v"), x) for p in (actual, built_in))
    torch.testing.assert_close(result.log_prob, expected.log_prob, rtol=0, atol=1e-6)
    for grid in NAMED:
        np.testing.assert_allclose(*(levels_of(p, grid, 9) for p in (actual, built_in)), 1e-6)


@each_custom_process
@pytest.mark.parametrize("prediction", ["x0", "velocity"])
def test_custom_process_gives_the_closed_form_density(process, prediction):
    x, low = MIXTURE.sample(16), process.lowest
    actual = sk.log_likelihood(MIXTURE.model(process, prediction), x).log_prob
    assert (actual - MIXTURE.log_prob(x, low.alpha, low.sigma)).abs().max() < 0.05


@each_custom_process
def test_custom_process_samples_match_the_mixture_covariance(process):
    x, exact = (
        sk.sample(MIXTURE.model(process, "v"), (20000, 2), steps=50, seed=0),
        MIXTURE.sample(100000),
    )
    torch.testing.assert_close(x.T.cov().double(), exact.T.cov(), rtol=0, atol=0.06)


def test_linear_sde_supports_rollouts_calibration_and_plan_files(tmp_path):
    model = MIXTURE.model(vp(), "v")
    sampler = sk.Sampler(model, 5, sk.solvers.FlowSDE())
    reference_sampler = sk.Sampler(MIXTURE.model(sk.VP(), "v"), 5, sk.solvers.FlowSDE())
    torch.testing.assert_close(
        *(s.rollout((4, 2), seed=0).log_prob for s in (sampler, reference_sampler))
    )

    plan = sk.calibrate(model, (2,), nfe=4, paths=64, progress=False)
    plan.save(tmp_path / "plan.json")
    loaded = sk.load_plan(tmp_path / "plan.json")
    again = MIXTURE.model(EQUIVALENT_PAIRS["VP scales"][1], "v")
    torch.testing.assert_close(
        sk.sample(again, (4, 2), solver=loaded, seed=0),
        sk.sample(model, (4, 2), solver=plan, seed=0),
    )
    with pytest.raises(ValueError, match="LinearSDE"):
        sk.sample(MIXTURE.model(CUSTOM_PROCESSES["cosine"], "v"), (4, 2), solver=loaded)


def test_linear_sde_is_hashable_and_picklable():
    copy = pickle.loads(pickle.dumps(vp()))
    assert copy == vp() and hash(copy) == hash(vp()) and copy != CUSTOM_PROCESSES["cosine"]
    assert copy.level(0) == (0, 1, 0) and CUSTOM_PROCESSES["cosine"].highest.alpha == 0
    with torch.inference_mode():
        assert from_scales(lambda t: 1 - t, lambda t: t, UNIT) == EQUIVALENT_PAIRS["Flow scales"][1]


@pytest.mark.parametrize(
    ("make", "first", "second", "message"),
    [
        (from_scales, lambda t: 1, lambda t: t * (1.2 - t), r"must rise.*t = 0\.60"),
        (from_scales, lambda t: 1, lambda t: t - 0.1 * (t > 0.3), r"must rise.*t = 0\.30"),
        (from_scales, lambda t: 1, lambda t: 0.5, r"must rise.*t = 1[.0-9]*e-05"),
        (from_scales, lambda t: 1 - 2 * t, lambda t: t, r"positive.*t = 0\.50"),
        (from_scales, lambda t: 1, lambda t: -t, "positive.*σ = -"),
        (from_scales, lambda t: (1 - 4 * t).sqrt(), lambda t: t, r"finite.*t = 0\.25"),
        (from_scales, lambda t: 2, lambda t: t, "start at 1"),
        (from_scales, lambda t: 1 - t.detach(), lambda t: t, "alpha must use torch"),
        (from_scales, lambda t: 1, lambda t: t[:, None], "sigma must.*got shape"),
        (sk.LinearSDE, lambda t: 0, lambda t: (t < 0.4).double(), r"must rise.*t = 0\.40"),
        (sk.LinearSDE, lambda t: 0, lambda t: 0.7 - t, r"positive diffusion.*t = 0\.70"),
        (sk.LinearSDE, lambda t: (0.2 - t).sqrt(), lambda t: 1, r"finite.*t = 0\.(2|199)"),
        (sk.LinearSDE, -1.0, lambda t: 1, "not callable"),
    ],
)
def test_invalid_functions_raise(make, first, second, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(first, second, UNIT)


@pytest.mark.parametrize("time_range", [(1, 0.5), (-1, 1), (0.1, math.inf), 1.0, (0, 1)])
def test_invalid_time_range_raises(time_range):
    with pytest.raises(ValueError, match="time_range"):
        sk.LinearSDE(lambda t: 0, lambda t: 1, time_range)


@pytest.mark.parametrize(
    ("expected", "make", "first", "second"),
    [
        (sk.VP(), sk.LinearSDE, lambda t: -beta(t) / 2, lambda t: math.sqrt(beta(t))),
        (
            sk.VP(),
            sk.LinearSDE,
            lambda t: -beta(t.mul_(1)) / 2,
            lambda t: t.mul_(19.9).add(0.1).sqrt(),
        ),
        (
            sk.VP(),
            from_scales,
            lambda t: math.exp(-integral(t) / 2),
            lambda t: np.sqrt(1 - np.exp(-integral(t))),
        ),
        (sk.Flow(), from_scales, lambda t: 1 - t if t < 1 else 0, lambda t: t.mul_(1)),
        (
            CUSTOM_PROCESSES["root"],
            from_scales,
            lambda t: math.sqrt(1 - t),
            math.sqrt,
        ),
    ],
)
def test_functions_may_use_math_or_numpy_and_modify_their_input(expected, make, first, second):
    process, times = make(first, second, expected.time_range), np.geomspace(1e-5, 0.999, 30)
    np.testing.assert_allclose(process.scales(times), expected.scales(times), rtol=1e-6)
    np.testing.assert_allclose(process.rates(times), expected.rates(times), rtol=1e-4)
    assert process.highest == pytest.approx(expected.highest, abs=1e-4)
    assert (process.highest.alpha == 0) == (expected.highest.alpha == 0)


def test_failing_function_raises_with_its_name():
    with pytest.raises(TypeError, match=r"^diffusion must return a number"):
        sk.LinearSDE(lambda t: 0, lambda: 1, UNIT)


def test_prior_uses_the_data_std_only_if_given():
    process = sk.LinearSDE(lambda t: -1.5, lambda t: 0.5, UNIT)
    top, with_std = process.highest, process.with_data_std(2)
    assert process.prior_std(top) == top.sigma and with_std != process
    assert with_std.prior_std(top) == math.hypot(2 * top.alpha, top.sigma)
    assert with_std.describe() == process.describe()
