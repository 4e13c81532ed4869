import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdekern as sk
from sdekern.processes.grids import NAMED, levels_of
from tests.support import LINEAR_BETAS, PROCESSES

ZERO_SNR = sk.DiscreteVP(torch.cat([LINEAR_BETAS[:-1], torch.ones(1)]))
ALL = PROCESSES | {"zero SNR": ZERO_SNR}
each_process = pytest.mark.parametrize("process", ALL.values(), ids=ALL)


def test_scales_match_the_closed_forms():
    alpha = math.exp(-(0.3**2) * 19.9 / 4 - 0.3 * 0.1 / 2)
    assert sk.VP().scales(0.3) == pytest.approx((alpha, math.sqrt(1 - alpha**2)))
    assert sk.SubVP().scales(0.3) == pytest.approx((alpha, 1 - alpha**2))
    assert sk.VE().scales(0.3) == (1, 0.3) and sk.Flow().scales(0.25) == (0.75, 0.25)


def test_discrete_table_and_its_interpolation():
    process, kept = PROCESSES["DiscreteVP"], torch.cumprod(1 - LINEAR_BETAS, 0).numpy()
    np.testing.assert_allclose(process.scales(np.arange(1000)), np.sqrt([kept, 1 - kept]), 1e-11)
    low, middle, high = (process.level(t).noise_ratio for t in (3, 3.5, 4))
    assert middle == pytest.approx(math.sqrt(low * high))
    assert ZERO_SNR.highest == (999, 0, 1)


@each_process
@given(fraction=st.floats(0, 1))
def test_time_at_inverts_scales(process, fraction):
    low, high = process.time_range
    level = process.level(low + fraction * (high - low))
    assert process.time_at(level.noise_ratio) == pytest.approx(level.time, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("name", ["VE", "VP", "SubVP", "Flow"])
def test_rates_are_derivatives(name):
    process = PROCESSES[name]
    slopes = (np.array(process.scales(0.4001)) - np.array(process.scales(0.3999))) / 2e-4
    np.testing.assert_allclose(process.rates(0.4), slopes, rtol=1e-6)


@each_process
def test_add_noise(process):
    x0, times = torch.randn(3, 5), torch.tensor([0.1, 0.5, 1.0])
    z = sk.ops.randn((3, 5), seed=2, stream="forward")
    alpha, sigma = (
        torch.tensor(s).float()[:, None] for s in process.scales(times.double().numpy())
    )
    torch.testing.assert_close(process.add_noise(x0, times, seed=2), alpha * x0 + sigma * z)
    torch.testing.assert_close(process.add_noise(x0, 0.5, noise=z), alpha[1] * x0 + sigma[1] * z)


@each_process
@pytest.mark.parametrize("grid", NAMED)
@given(steps=st.integers(1, 1500))
def test_named_grids_decrease_from_the_highest_level_in_the_requested_steps(process, grid, steps):
    levels = levels_of(process, grid, steps)
    assert levels[0] == process.highest and levels[-1] == process.clean
    assert (np.diff([level.noise_ratio for level in levels]) < 0).all()
    # A shifted grid may run into the lowest level, where repeats are dropped.
    assert len(levels) - 1 == steps or (grid == "shifted" and levels[-2] == process.lowest)


def test_grids_match_reference_values():
    assert sk.grids.uniform(PROCESSES["DiscreteVP"], 4).tolist() == [999, 749, 499, 249]
    assert sk.grids.uniform(PROCESSES["DiscreteVP"], 1000).tolist() == list(range(999, -1, -1))
    middle = ((80 ** (1 / 7) + 0.002 ** (1 / 7)) / 2) ** 7
    assert sk.grids.karras(sk.VE(), 3) == pytest.approx([80, middle, 0.002])
    t = np.array([1, 0.75, 0.5, 0.25])
    assert sk.grids.shifted(sk.Flow(), 4, 3.0) == pytest.approx(3 * t / (1 + 2 * t))


@pytest.mark.parametrize(
    "make",
    [
        lambda: sk.VE(1.0, 0.5),
        lambda: sk.VP(beta_max=float("nan")),
        lambda: sk.SubVP(t_min=0),
        lambda: sk.Flow(t_min=1),
        lambda: sk.DiscreteVP([0.1, 1.0, 0.2]),
        lambda: sk.DiscreteVP([[0.1, 0.2]]),
        lambda: sk.VP().add_noise(torch.zeros(1), 2.0),
    ],
)
def test_invalid_process_arguments_raise(make):
    with pytest.raises(ValueError, match="got"):
        make()


@each_process
@given(seed=st.integers(0, 2**64 - 1), step=st.integers(0, 2**32 - 1))
def test_add_noise_draws_the_forward_stream_in_its_launch(process, seed, step):
    x0, times = torch.randn(3, 2, 5), torch.rand(3, 1, 1) * process.time_range[1]
    key = {"seed": seed, "step": step, "ids": [7, 0, 2**40]}
    z = sk.ops.randn(x0.shape, stream="forward", **key)
    scales = [torch.as_tensor(scale) for scale in process.scales(times.double().numpy())]
    assert torch.equal(process.add_noise(x0, times, **key), sk.ops.multistep(x0, z, (), scales))


def test_descriptions_keep_their_stored_keys():
    betas = {"beta_min": 0.1, "beta_max": 20.0, "t_min": 1e-5}
    assert sk.VE().describe() == {"name": "VE", "sigma_min": 0.002, "sigma_max": 80.0}
    assert sk.VP().describe() == {"name": "VP", **betas}
    assert sk.SubVP().describe() == {"name": "SubVP", **betas}
    assert sk.Flow().describe() == {"name": "Flow", "t_min": 1e-5}


def test_tensor_arguments_are_copied():
    value, betas = torch.tensor(0.5), np.linspace(0.5, 0.1, 5)
    objects = [
        sk.VE(sigma_max=value),
        sk.solvers.DDIM(eta=value, clip=value),
        sk.DiscreteVP(betas[::-1]),
    ]
    expected = [
        sk.VE(sigma_max=0.5),
        sk.solvers.DDIM(eta=0.5, clip=0.5),
        sk.DiscreteVP([*betas[::-1]]),
    ]
    value += 1
    betas /= 2
    assert set(objects) == set(expected)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: sk.VE("low"), "sigma_min"),
        (lambda: sk.DiscreteVP("linear"), "betas"),
        (lambda: sk.VP().add_noise(torch.zeros(2), 0.5, noise=torch.zeros(3)), "noise"),
        (lambda: sk.grids.karras(sk.VE(), 0), "steps"),
        (lambda: levels_of(sk.VE(), ["a"], 1), "grid"),
        (lambda: sk.solvers.DDIM(eta=None), "eta"),
        (lambda: sk.solvers.Langevin(iterations=2.5), "iterations"),
        (lambda: sk.solvers.Heun(churn_range=1), "churn_range"),
        (lambda: sk.GaussianMixture([[0.0]], [[[-1.0]]]), "covariances"),
        (lambda: sk.GaussianMixture([[0.0]], [[[1.0]]], [1, 1]), "weights"),
    ],
)
def test_errors_name_the_argument(make, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        make()
