"""Images with a known ODE: Gaussian fields whose power falls with frequency, around a mean.

The fixtures of plan version 3 were made with these, so their values must not change.
"""

import math

import torch

import sdekern as sk

PROCESS, LABELS = sk.VP(), 4


def spectrum(shape):
    """The variance at each Fourier frequency of the last two axes, with a mean of 1/4."""
    down, across = (torch.fft.fftfreq(n, 1 / n) for n in shape[-2:])
    power = 1 / (1 + down[:, None] ** 2 + across**2) ** 1.5
    return power / power.mean() / 4


def mean_image(shape):
    return 0.5 * torch.arange(math.prod(shape)).mul(0.3).sin().view(shape)


def filtered(x, gains):
    return torch.fft.ifft2(torch.fft.fft2(x) * gains).real


def field_model(shape):
    """Label k makes the field narrower and moves its mean, and the label LABELS is none."""
    power, mean = spectrum(shape), mean_image(shape)

    def net(x, t, label=None):
        alpha, sigma = (s.to(x).view(-1, 1, 1, 1) for s in scales(t))
        label = torch.full_like(t, LABELS) if label is None else label.to(t)
        given = (label < LABELS).view_as(alpha)
        own = mean.to(x) * torch.where(given, (2 * label).cos().view_as(alpha), 1.0)
        variance = alpha**2 * power.to(x) * torch.where(given, 0.3, 1.0) + sigma**2
        return filtered(x - alpha * own, sigma / variance)

    return sk.Model(net, PROCESS, shape=shape)


def scales(t):
    alpha = torch.exp(-(0.1 * t.double() + 19.9 * t.double() ** 2 / 2) / 2)
    return alpha, (1 - alpha**2).sqrt()


def field_guidance(count):
    return {"cond": torch.arange(count) % LABELS, "uncond": torch.tensor([LABELS]), "guidance": 3.0}


def solution(noise):
    """Of the ODE without labels, in closed form."""
    shape, (alpha, sigma) = noise.shape[1:], map(float, scales(torch.ones(())))
    gains = (spectrum(shape) / (alpha**2 * spectrum(shape) + sigma**2)).sqrt()
    return mean_image(shape) + filtered(noise - alpha * mean_image(shape), gains)
