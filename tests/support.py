"""Models and constants that several test files use."""

from pathlib import Path
from typing import NamedTuple

import torch

import sdekern as sk

GPU = torch.cuda.is_available()
ROOT = Path(__file__).parent.parent
CIFAR_MODEL = "google/ddpm-cifar10-32"
LINEAR_BETAS = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
PROCESSES = {
    "VE": sk.VE(),
    "VP": sk.VP(),
    "SubVP": sk.SubVP(),
    "DiscreteVP": sk.DiscreteVP(LINEAR_BETAS),
    "Flow": sk.Flow(),
}


class Target(NamedTuple):
    backend: str
    device: str


def gaussian(dimensions=1, std=0.5):
    """N(0, std²) data; `.model(process, prediction)` is its exact network."""
    return sk.GaussianMixture(torch.zeros(1, dimensions), std**2 * torch.eye(dimensions)[None])


def natural_prediction(process):
    return "velocity" if isinstance(process, sk.Flow) else "eps"


class MLP(torch.nn.Module):
    """A small smooth network, with optional conditioning of the same width as x."""

    def __init__(self, dimensions=3, width=16):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(dimensions + 1, width),
            torch.nn.SiLU(),
            torch.nn.Linear(width, width),
            torch.nn.SiLU(),
            torch.nn.Linear(width, dimensions),
        )

    def forward(self, x, t, cond=None):
        features = x if cond is None else x + cond
        return self.layers(torch.cat([features.flatten(1), t[:, None].to(x.dtype)], 1)).view_as(x)
