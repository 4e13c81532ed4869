"""The exact network under torch transforms. test_theory.py and the likelihood test its values."""

import pickle

import pytest
import torch

import sdekern as sk
from tests.support import LINEAR_BETAS, PROCESSES

MIXTURE = sk.GaussianMixture.random(3)
ZERO_SNR = sk.DiscreteVP(torch.cat([LINEAR_BETAS[:-1], torch.ones(1)]))


@pytest.mark.parametrize("prediction", ["eps", "score", "x0", "v", "velocity"])
@pytest.mark.parametrize("process", [*PROCESSES.values(), ZERO_SNR], ids=[*PROCESSES, "zero SNR"])
def test_mixture_network_supports_pickle_and_vmap(process, prediction):
    net = pickle.loads(pickle.dumps(MIXTURE.model(process, prediction))).net
    x = torch.randn(5, 3, dtype=torch.float64)
    t = torch.tensor([1e-4, 0.3, 0.77, 0.9995, 1], dtype=x.dtype) * process.time_range[1]
    mapped = torch.vmap(lambda x, t: net(x[None], t[None])[0])(x, t)
    torch.testing.assert_close(mapped, MIXTURE.model(process, prediction).net(x, t))


def test_torch_func_differentiates_a_run():
    def total(noise):
        return sk.sample(MIXTURE.model(sk.VP()), noise=noise, steps=3).sum()

    noise = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(
        torch.func.grad(total)(noise), *torch.autograd.grad(total(noise), noise)
    )
