"""The pretrained CIFAR-10 network. The reference data is not part of the repository."""

import math

import numpy as np
import pytest
import torch

import sdekern as sk
from tests.support import CIFAR_MODEL, PROCESSES, ROOT

pytestmark = pytest.mark.slow
REFERENCE = ROOT.parent / "shared" / "data" / "cifar10_reference.npz"


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("diffusers")
    try:
        return sk.from_pretrained(CIFAR_MODEL)
    except FileNotFoundError as error:
        pytest.skip(str(error))


def test_ddim_matches_diffusers(model):
    from diffusers import DDIMScheduler

    scheduler = DDIMScheduler()
    scheduler.set_timesteps(20)
    x = z = torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(model.net(x, t), t, x).prev_sample
    actual = sk.sample(model, noise=z, solver="ddim", grid=scheduler.timesteps)
    assert (actual - x).norm() < 1e-3 * x.norm()


@pytest.mark.skipif(not REFERENCE.exists(), reason="needs the CIFAR-10 reference")
def test_likelihood_matches_the_reference(model):
    reference = np.load(REFERENCE)
    scale = 3072 * math.log(2)
    result = sk.log_likelihood(model, torch.from_numpy(reference["x"]).float(), seed=0)
    error = 7 - result.log_prob.numpy() / scale - reference["bits_per_dim"]
    assert np.sqrt(np.mean(error**2)) < 0.014 and result.nfe <= 42
    assert (result.stderr / scale < 0.014).all()


def test_benchmark_reference_matches_the_closed_form():
    pytest.importorskip("scipy")
    from benchmarks.likelihood_cifar import make_reference

    mixture, process = sk.GaussianMixture.random(12, 1, spread=1.0), PROCESSES["DiscreteVP"]
    images = torch.randint(256, (4, 3, 2, 2), dtype=torch.uint8)
    reference = make_reference(mixture.model(process), images)
    assert ((reference["x"] + 1) * 128).floor().byte().equal(images)
    exact = 7 - mixture.log_prob(reference["x"], *process.lowest[1:]) / (12 * math.log(2))
    assert ((reference["bits_per_dim"] - exact).abs() < 5 * reference["stderr"] + 0.005).all()
    assert reference["stderr"].max() < 0.03
