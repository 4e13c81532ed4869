"""Each sample is accurate, has a standard error that covers its error, or raises SampleError."""

import random

import pytest
import torch

import sdekern as sk
from tests.likelihood.test_accuracy import compute_errors
from tests.support import PROCESSES, gaussian

MIXTURE = sk.GaussianMixture.random(8)


def make_isotropic_mixture(dimensions, components, std):
    means = torch.randn(components, dimensions, generator=torch.Generator().manual_seed(0))
    return sk.GaussianMixture(means, std**2 * torch.eye(dimensions).expand(components, -1, -1))


def draw_uniform(count, dimensions, seed=0):
    return 2 * torch.rand(count, dimensions, generator=torch.Generator().manual_seed(seed)) - 1


def assert_stderr_covers(error, result):
    assert (error.abs() < 4 * result.stderr + 0.1).all()


@pytest.mark.parametrize(
    ("mixture", "x", "name"),
    [
        (make_isotropic_mixture(2, 5, 0.017), draw_uniform(8, 2), "VP"),
        (sk.GaussianMixture.random(4), 10 * draw_uniform(8, 4), "Flow"),
        (gaussian(4), 1000 * draw_uniform(4, 4), "VE"),
        (sk.GaussianMixture.random(48), draw_uniform(3, 48), "VE"),
        (make_isotropic_mixture(192, 4, 0.3), draw_uniform(2, 192).view(2, 3, 8, 8), "VP"),
    ],
    ids=["between", "outside", "far", "probes", "patterned probes"],
)
def test_outliers_have_under_one_percent_error(mixture, x, name):
    error, result = compute_errors(mixture, PROCESSES[name], x)
    assert result.log_prob.min() < -800
    assert (error.abs() < 0.01 * result.log_prob.abs()).all()
    assert (result.stderr < 0.01 * result.log_prob.abs()).all()
    assert_stderr_covers(error, result)


def test_the_midpoint_of_two_modes_with_probes():
    """The state is constant, so only the variance of the probes shows that it is stiff."""
    mean = torch.ones(64)
    mixture = sk.GaussianMixture(torch.stack([mean, -mean]), torch.eye(64).expand(2, -1, -1) / 32)
    error, result = compute_errors(mixture, sk.VP(), torch.zeros(1, 64))
    assert result.log_prob < -900 and error.abs() < 9


def draw_coarse_cases(count):
    """Hypothesis would draw other cases after any edit of the source, and some take a minute."""
    generator = random.Random(0)
    options = [{"steps": n} for n in (4, 5, 12, 30, 80)] + [{"tolerance": 10.0}]
    choices = ([2, 8, 40], [0.05, 0.3], ["VE", "VP", "Flow"], options, range(101))
    return [tuple(map(generator.choice, choices)) for _ in range(count)]


UNDERSTATED = pytest.mark.xfail(strict=True, reason="at 4 steps, one error is 4.6 times its stderr")


@pytest.mark.parametrize(
    ("dimensions", "spread", "name", "options", "seed"),
    [*draw_coarse_cases(12), pytest.param(8, 0.3, "Flow", {"steps": 4}, 0, marks=UNDERSTATED)],
    ids=str,
)
def test_coarse_steps_report_their_error(dimensions, spread, name, options, seed):
    if dimensions > 32 and "tolerance" in options:
        options = options | {"probes": "exact"}
    mixture = sk.GaussianMixture.random(dimensions, seed=seed, spread=spread)
    x = torch.cat([draw_uniform(4, dimensions, seed), mixture.sample(4).float()])
    assert_stderr_covers(*compute_errors(mixture, PROCESSES[name], x, **options))


@pytest.mark.parametrize(("steps", "max_stderr"), [(20, 0.5), (50, 0.02)])
def test_a_fixed_grid_does_not_overstate_the_error_of_ordinary_samples(steps, max_stderr):
    error, result = compute_errors(MIXTURE, sk.VP(), MIXTURE.sample(64).float(), steps=steps)
    assert_stderr_covers(error, result)
    assert 0 < result.stderr.median() < max_stderr


def test_exceeding_max_nfe_raises_and_a_larger_limit_succeeds():
    x = torch.cat([MIXTURE.sample(1).float(), draw_uniform(1, 8)])
    with pytest.raises(sk.SampleError, match=r"Sample 1 did not meet .* Raise max_nfe") as caught:
        compute_errors(MIXTURE, sk.VP(), x, max_nfe=80)
    error, result = compute_errors(MIXTURE, sk.VP(), x, max_nfe=800)
    assert error.abs().max() < 0.3 and result.stderr[0] == 0
    assert caught.value.result.log_prob[0] == result.log_prob[0]


@pytest.mark.parametrize("name", ["VE", "VP", "Flow"])
@pytest.mark.parametrize("hidden", [False, True])
def test_an_x0_network_in_bfloat16(name, hidden):
    process = PROCESSES[name]
    exact = MIXTURE.model(process, "x0").net

    def net(x, t):
        out = exact(x.bfloat16().float(), t).bfloat16()
        return out.float() if hidden else out

    x = MIXTURE.sample(16).float()
    model = sk.Model(net, process, "x0", dtype=None if hidden else torch.bfloat16)
    result = sk.log_likelihood(model, x)
    assert_stderr_covers(result.log_prob - MIXTURE.log_prob(x, *process.lowest[1:]), result)
    assert result.stderr.max() < 0.5 and result.nfe < 80


@pytest.mark.parametrize(
    "x", [make_isotropic_mixture(8, 4, 0.01).sample(4).float(), draw_uniform(4, 8)]
)
def test_stderr_covers_half_precision_errors(x):
    mixture = make_isotropic_mixture(8, 4, 0.01 if x.abs().max() > 1 else 0.1)
    exact = mixture.model(sk.VP()).net
    model = sk.Model(lambda x, t: exact(x.float(), t).bfloat16(), sk.VP(), dtype=torch.bfloat16)
    result = sk.log_likelihood(model, x)
    assert_stderr_covers(result.log_prob - mixture.log_prob(x, *sk.VP().lowest[1:]), result)


def test_typical_samples_use_the_high_order_method():
    """It fails if the maximum stiff step size is 0.06 rather than 0.03."""
    mixture = sk.GaussianMixture.random(16, 8, seed=3, spread=0.2)
    error, result = compute_errors(mixture, sk.VP(), mixture.sample(96).float())
    assert error.abs().max() < 0.008 and result.nfe <= 68 and not result.stderr.any()


def test_stderr_covers_the_error_of_a_very_coarse_grid():
    assert_stderr_covers(
        *compute_errors(
            make_isotropic_mixture(3, 10, 0.4), sk.Flow(), 2 * draw_uniform(16, 3), steps=4
        )
    )
