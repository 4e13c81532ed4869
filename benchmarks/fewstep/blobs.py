"""A small class-conditional network, trained on synthetic 8×8 images of an oriented blob."""

import math

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import sdekern as sk
from benchmarks.fewstep.cache import load_or_compute

CLASSES = 4  # the blob's direction; the label CLASSES means unconditional
SHAPE = (1, 8, 8)
WIDTH = 192
STEPS = 3000


class BlobNetwork(nn.Module):
    """Predicts the velocity under `sk.Flow`, and otherwise the noise."""

    def __init__(self, process):
        super().__init__()
        self.process = process
        size = math.prod(SHAPE)
        self.first = nn.Linear(size + 8, WIDTH)
        self.last = nn.Linear(WIDTH, size)
        self.labels = nn.Embedding(CLASSES + 1, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, WIDTH)) for _ in range(3)
        )

    def forward(self, x, t, label=None):
        label = torch.full((len(x),), CLASSES) if label is None else label
        phases = t[:, None] / self.process.time_range[1] * 2.0 ** torch.arange(1, 5)
        h = self.first(torch.cat([x.flatten(1), phases.sin(), phases.cos()], 1).to(x.dtype))
        h = h + self.labels(label)
        for block in self.blocks:
            h = h + block(h)
        out = self.last(h).view_as(x)
        if isinstance(self.process, sk.Flow):
            return out
        # The layers learn v, since a small network cannot copy its input well enough for ε.
        alpha, sigma = (x.new_tensor(s).view(-1, 1, 1, 1) for s in self.process.scales(t.numpy()))
        return sigma * x + alpha * out


def load_trained_network(process, path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = BlobNetwork(process)
        vector_to_parameters(load_or_compute(path, lambda: _train(net)), net.parameters())
    return net.eval()


def _generate_images(count):
    labels = torch.randint(CLASSES, (count,))
    angle = ((labels + 0.15 * torch.randn(count)) * math.pi / CLASSES).view(-1, 1, 1)
    axis = torch.linspace(-1, 1, SHAPE[-1])
    centre = torch.rand(2, count, 1, 1) - 0.5
    dx, dy = axis - centre[0], axis[:, None] - centre[1]
    length = dx * angle.cos() + dy * angle.sin()
    width = dy * angle.cos() - dx * angle.sin()
    blobs = 2 * torch.exp(-((length / 0.8) ** 2) - (width / 0.3) ** 2) - 1
    return blobs[:, None] + 0.05 * torch.randn(count, *SHAPE), labels


@torch.enable_grad()
def _train(net):
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    for _ in range(STEPS):
        x0, labels = _generate_images(256)
        labels[torch.rand(len(x0)) < 0.2] = CLASSES
        noise = torch.randn_like(x0)
        t = torch.rand(len(x0)) * net.process.time_range[1]
        target = noise - x0 if isinstance(net.process, sk.Flow) else noise
        out = net(net.process.add_noise(x0, t, noise=noise), t, labels)
        optimizer.zero_grad()
        (out - target).square().mean().backward()
        optimizer.step()
        schedule.step()
    return parameters_to_vector(net.parameters()).detach()
