"""Masks, alone and together with a model's subspace."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdekern as sk
from tests.support import gaussian


def center(x):
    return x - x.mean(1, keepdim=True)


def make_model(size, project, std=1.0):
    return replace(gaussian(size, std).model(sk.VE(0.002 * std, 80 * std)), project=project)


@pytest.mark.parametrize("solver", ["unipc", "dpmpp_2m_sde"])
def test_masked_samples_follow_the_conditional_on_the_subspace(solver):
    """Given x₀ = 3 and Σx = 0, the other three elements have mean -1 and variance 2/3."""
    image, mask = torch.tensor([3.0, 9, 9, 9]).repeat(4000, 1), torch.tensor([0, 1, 1, 1])
    x = sk.sample(make_model(4, center), image=image, mask=mask, solver=solver, steps=60, seed=0)
    assert (x[:, 0] == 3).all() and x.sum(1).abs().max() < 1e-5
    assert x[:, 1:].mean(0).tolist() == pytest.approx([-1] * 3, abs=0.05)
    assert x[:, 1:].var(0).tolist() == pytest.approx([2 / 3] * 3, rel=0.1)


@given(
    size=st.sampled_from([4, 7, 16, 64]),
    exponent=st.integers(-12, 12),
    seed=st.integers(0, 99),
    options=st.sampled_from([{}, {"graph": True}, {"strength": 0.5}]),
    has_soft_values=st.booleans(),
)
def test_any_subspace_and_mask_hold_together(size, exponent, seed, options, has_soft_values):
    torch.manual_seed(seed)
    scale, basis = 2.0**exponent, torch.linalg.qr(torch.randn(size, size // 2))[0]

    def project(x):
        return x @ basis @ basis.T

    image = scale * project(torch.randn(3, size))
    mask = (torch.rand(3, size) > torch.tensor([[0.2], [0.8], [1.0]])).float()
    mask = mask * torch.rand(3, size) if has_soft_values else mask
    sampler = sk.Sampler(make_model(size, project, scale), 4, "ddpm", **options)
    x = sampler(image=image, mask=mask, seed=0)
    assert torch.equal(x[mask == 0], image[mask == 0])
    torch.testing.assert_close(project(x), x, rtol=0, atol=1e-4 * scale)


def test_stepped_steered_and_dict_runs_stay_on_the_subspace():
    image, mask = torch.randn(2, 4), torch.tensor([0, 0, 1, 1])
    sampler = sk.Sampler(make_model(4, center), 4, "ddpm")
    run = sampler.start(image=image, mask=mask, seed=0)
    run.select([1, 1, 0])
    particles = sampler.steer(None, lambda x: x[:, 3], 4, image=image, mask=mask, seed=0)
    dict_model = sk.Model(lambda x, t: x, sk.VP(), "v", project=lambda x: {"a": center(x["a"])})
    entries = sk.sample(dict_model, image={"a": image}, mask={"a": mask}, steps=3)
    for x in (run.finish(), particles.x, entries["a"]):
        assert x.sum(-1).abs().max() < 1e-5
    assert torch.equal(run.x[:, :2], image[[1, 1, 0], :2])


def test_an_image_that_conflicts_with_the_subspace_raises():
    image = torch.tensor([[1.0, -1.0], [1.0, 1.0]])
    model = sk.Model(lambda x, t: pytest.fail("the network was called"), sk.VP(), project=center)
    with pytest.raises(ValueError, match="equals image where mask is 0, for sample 1"):
        sk.sample(model, image=image, mask=0)


@pytest.mark.parametrize("mask", [[1, 0], (True, False), np.array([0.0, 1.0])[::-1]])
def test_a_mask_may_be_numbers_or_an_array(mask):
    sampler, image = sk.Sampler(sk.Model(lambda x, t: x, sk.VP(), "v"), 3), torch.randn(3, 2)
    expected = sampler(image=image, mask=torch.tensor([1.0, 0.0]), seed=0)
    assert torch.equal(sampler(image=image, mask=mask, seed=0), expected)
    entries = {"a": image[:, :1], "b": image[:, 1:]}
    actual = sampler(image=entries, mask={"a": mask[0], "b": mask[1]}, seed=0)
    assert torch.equal(torch.cat([actual["a"], actual["b"]], 1), expected)
