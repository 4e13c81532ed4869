"""The models on which few-step sampling is measured, each with its held-out noise."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

import sdekern as sk
from benchmarks.fewstep.blobs import CLASSES, SHAPE, load_trained_network

BETAS = np.linspace(1e-4, 0.02, 1000)
NOISE_SEED = 2027
GUIDANCE = 3.0
# The other five settings have larger errors at 5, 10 and 20 calls, and the U-Net is slow.
CIFAR_BASELINES = (
    "UniPC 2, trailing",
    "UniPC 3, trailing",
    "UniPC 2, exponential",
    "UniPC 3, exponential",
    "UniPC 2, Karras",
)


@dataclass
class Case:
    model: sk.Model
    samples: int = 512
    reference_calls: int = 1000
    guided: bool = False
    nfe_values: tuple[int, ...] = (5, 10)
    baselines: tuple[str, ...] = ()  # names of diffusers schedulers; empty selects all
    noise: torch.Tensor = field(init=False)

    def __post_init__(self):
        # torch's generator makes this noise independent of the noise that calibration draws.
        generator = torch.Generator().manual_seed(NOISE_SEED)
        self.noise = torch.randn(self.samples, *self.model.shape, generator=generator)

    @property
    def is_flow(self):
        return isinstance(self.model.process, sk.Flow)

    def get_conditioning(self, count):
        """Return the keywords of `sk.sample` and `sk.calibrate` for `count` samples."""
        if not self.guided:
            return {}
        labels = torch.arange(count) % CLASSES
        return {"cond": labels, "uncond": torch.tensor([CLASSES]), "guidance": GUIDANCE}

    def call_network(self, x, t):
        """Evaluate the network with its guidance, for loops outside sdekern."""
        if not self.guided:
            return self.model.net(x, t)
        conditioning = self.get_conditioning(len(x))
        unconditional = self.model.net(x, t, conditioning["uncond"].expand(len(x)))
        return torch.lerp(unconditional, self.model.net(x, t, conditioning["cond"]), GUIDANCE)


def make_cifar(cache):
    unclipped = sk.from_pretrained("google/ddpm-cifar10-32", clip=False)
    return Case(unclipped, 16, 120, nfe_values=(3, 5, 10), baselines=CIFAR_BASELINES)


def make_mixture(cache):
    return Case(_make_mixture_model(64))


def make_mixture_2d(cache):
    return Case(_make_mixture_model(2))


def make_conditional(cache):
    process = sk.DiscreteVP(BETAS)
    net = load_trained_network(process, cache / "conditional-weights.pt")
    return Case(sk.Model(net, process, shape=SHAPE), guided=True)


def make_flow(cache):
    net = load_trained_network(sk.Flow(), cache / "flow-weights.pt")
    return Case(sk.Model(net, sk.Flow(), "velocity", shape=SHAPE))


def _make_mixture_model(dimensions):
    model = sk.GaussianMixture.random(dimensions, components=8).model(sk.DiscreteVP(BETAS))
    return replace(model, shape=(dimensions,))


CASES = {
    "cifar": make_cifar,
    "mixture": make_mixture,
    "mixture_2d": make_mixture_2d,
    "conditional": make_conditional,
    "flow": make_flow,
}
