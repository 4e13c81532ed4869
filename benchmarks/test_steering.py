"""The arithmetic of a steered step, versus a hand-written Feynman-Kac loop in PyTorch."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch

import sdekern as sk
from benchmarks.records import format_shape
from benchmarks.timing import time_interleaved

STEPS, PARTICLES = 20, 64


def net(x, t):
    return x


def reward(x):
    """It costs nothing, and is steep enough that some steps resample."""
    return 300 * x.flatten(1)[:, 0]


def compute_coefficients(levels, solver, device):
    """For each step: its time, x0's weights, and the next state's weights."""
    coefficient_table, last = [], None
    for level, next_level in pairwise(levels):
        decay = next_level.sigma * level.alpha / (level.sigma * next_level.alpha)
        on_x, on_x0, on_previous = (
            next_level.sigma / level.sigma * decay,
            next_level.alpha * (1 - decay**2),
            0,
        )
        if solver == "dpmpp_2m_sde" and last and decay:
            on_previous = -on_x0 * math.log(decay) / math.log(last) / 2
        time, last = torch.full((PARTICLES,), level.time, device=device), decay
        step = on_x, on_x0 - on_previous, on_previous, next_level.sigma * math.sqrt(1 - decay**2)
        coefficient_table.append((time, level.alpha, level.sigma, *step))
    return coefficient_table


def make_eager_steering(shape, solver, device):
    """One population, a network that predicts eps, and the same potentials and resampling rule."""
    coefficient_table = compute_coefficients(
        sk.grids.levels_of(sk.VP(), "uniform", STEPS), solver, device
    )
    strata = torch.arange(PARTICLES, dtype=torch.float64, device=device)

    @torch.no_grad()
    def run():
        x, previous_x0 = torch.randn(PARTICLES, *shape, device=device), None
        offsets, reward_std, resample_count = torch.zeros_like(strata), 1, 0
        variance = 0
        for t, alpha, sigma, on_x, on_x0, on_previous, noise_std in coefficient_table:
            x0 = (x / alpha).sub_(net(x, t), alpha=sigma / alpha)
            if variance * alpha**2 < sigma**2:
                stride = max(1, min(PARTICLES // 8, x.numel() >> 16))
                a, b = (tensor[::stride] - tensor[::stride].mean(0) for tensor in (x, x0))
                slope = min(max(alpha * ((a * b).sum() / a.square().sum()).item(), 0), 0.9)
                variance = slope / (1 - slope) * (sigma / alpha) ** 2
            values = reward(x0).double()
            reward_std = max(reward_std, values.std(correction=0).item())
            potential = variance * alpha**2 / (variance * alpha**2 + sigma**2 * reward_std) * values
            total = (potential - offsets).logsumexp(0)
            weights = (potential - offsets - total).exp()
            if weights.square().sum() * PARTICLES > 2:
                points = (strata + torch.rand((), device=device)) / PARTICLES
                index = torch.searchsorted(weights.cumsum(0), points).clamp_(max=PARTICLES - 1)
                offsets = potential[index] - total + math.log(PARTICLES)
                x, x0 = x.index_select(0, index), x0.index_select(0, index)
                previous_x0 = previous_x0.index_select(0, index) if on_previous else None
                resample_count += 1
            x.mul_(on_x).add_(x0, alpha=on_x0)
            if on_previous:
                x.add_(previous_x0, alpha=on_previous)
            if noise_std:
                x.add_(torch.randn_like(x), alpha=noise_std)
            previous_x0 = x0
        log_weights = reward(x).double() - offsets
        total = log_weights.logsumexp(0)
        return x, log_weights - total, total - math.log(PARTICLES), resample_count

    return run


@pytest.mark.parametrize("solver", ["ddpm", "dpmpp_2m_sde"])
@pytest.mark.parametrize("shape", [(16, 2), (4, 64, 64)], ids=format_shape)
def test_steered_step(record, device, shape, solver):
    sampler = sk.Sampler(sk.Model(net, sk.VP(), "eps", device=device), STEPS, solver, "uniform")
    runs = {
        "sdekern": partial(sampler.steer, (1, *shape), reward, PARTICLES),
        "eager": make_eager_steering(shape, solver, device),
    }
    assert runs["eager"]()[-1] > 1
    for contender, seconds in time_interleaved(runs, device).items():
        case = f"{PARTICLES} particles of {format_shape(shape)}, {solver}"
        record("Steered step", case, contender, seconds / STEPS, "s")
