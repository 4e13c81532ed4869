"""The training loss without the network's time, and a `LinearSDE` versus a built-in process."""

from functools import partial

import pytest
import torch

import sdekern as sk
from benchmarks.timing import time_interleaved

SHAPES = {"256×2": (256, 2), "64×3×32×32": (64, 3, 32, 32)}


def beta(t):
    return 0.1 + 19.9 * t


def vp_alpha(t):
    return torch.exp(-4.975 * t**2 - 0.05 * t)


def vp_sigma(t):
    return (1 - vp_alpha(t) ** 2).sqrt()


def add_noise_eagerly(name, x0, t, noise):
    t = t.view(-1, *[1] * (x0.ndim - 1))
    if name == "Flow":
        return (1 - t) * x0 + t * noise
    alpha = vp_alpha(t)
    return alpha * x0 + (1 - alpha**2).sqrt() * noise


def compute_eager_loss(name, net, x0):
    t, noise = 1e-5 + (1 - 1e-5) * torch.rand(len(x0), device=x0.device), torch.randn_like(x0)
    target = noise - x0 if name == "Flow" else noise
    return (net(add_noise_eagerly(name, x0, t, noise), t) - target).square().flatten(1).mean(1)


def identity(x, t):
    return x


def make_training_runs(name, x0):
    """Returns the functions to compare, by table."""
    process = getattr(sk, name)()
    model = sk.Model(identity, process, "velocity" if name == "Flow" else "eps")
    t = torch.rand(len(x0))  # on the host, where sdekern reads it
    device_times = t.to(x0.device)
    return {
        "`model.loss`": {
            "sdekern": partial(model.loss, x0),
            "eager": partial(compute_eager_loss, name, identity, x0),
        },
        "`add_noise`": {
            "sdekern": partial(process.add_noise, x0, t),
            "eager": lambda: add_noise_eagerly(name, x0, device_times, torch.randn_like(x0)),
        },
    }


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["VP", "Flow"])
def test_training(record, device, name, shape):
    for table, runs in make_training_runs(name, torch.randn(SHAPES[shape], device=device)).items():
        for contender, seconds in time_interleaved(runs, device).items():
            record(table, f"{name}, {shape}", contender, seconds, "s")


def test_linear_sde(record, device):
    builders = {
        "Building from drift and diffusion": partial(
            sk.LinearSDE, lambda t: -beta(t) / 2, lambda t: beta(t).sqrt(), (1e-5, 1)
        ),
        "Building from α and σ": partial(sk.LinearSDE.from_scales, vp_alpha, vp_sigma, (1e-5, 1)),
    }
    for case, seconds in time_interleaved(builders, device).items():
        record("`LinearSDE`", case, "sdekern", seconds, "s")

    processes = {"sdekern": builders["Building from α and σ"](), "floor (`sk.VP`)": sk.VP()}
    runs = {
        contender: partial(sk.sample, sk.Model(identity, process, "v"), (256, 2), device=device)
        for contender, process in processes.items()
    }
    for contender, seconds in time_interleaved(runs, device).items():
        record("`LinearSDE`", "20 steps at 256×2, network aside", contender, seconds, "s")
