"""Small conditional policy networks, and hand-written eager baselines for sampling them."""

from itertools import pairwise

import torch
from torch import nn

import sdekern as sk

HORIZON, ACTIONS, OBSERVATIONS = 16, 2, 16
BETAS = torch.linspace(1e-3, 0.2, 100)
# name: (process, prediction, solver)
METHODS = {
    "flow Euler": (sk.Flow(), "velocity", "euler"),
    "DDIM": (sk.DiscreteVP(BETAS), "eps", "ddim"),
    "clipped DDPM": (sk.DiscreteVP(BETAS), "eps", sk.solvers.DDPM(clip=1.0)),
}


class MLPPolicy(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(HORIZON * ACTIONS + OBSERVATIONS + 1, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, HORIZON * ACTIONS),
        )

    def forward(self, x, t, observation):
        return self.layers(torch.cat([x.flatten(1), t[:, None], observation], dim=1)).view_as(x)


class Conv1dPolicy(nn.Module):
    """Its output is a transposed view, as that of most such policies is."""

    def __init__(self, width=32, blocks=2):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(OBSERVATIONS + 1, width), nn.Mish())
        self.first, self.last = (
            nn.Conv1d(ACTIONS, width, 5, padding=2),
            nn.Conv1d(width, ACTIONS, 1),
        )
        self.shifts = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv1d(width, width, 5, padding=2), nn.GroupNorm(8, width), nn.Mish())
            for _ in range(blocks)
        )

    def forward(self, x, t, observation):
        context = self.embed(torch.cat([t[:, None], observation], dim=1))
        hidden = self.first(x.transpose(1, 2))
        for shift, block in zip(self.shifts, self.blocks, strict=True):
            hidden = hidden + block(hidden + shift(context)[:, :, None])
        return self.last(hidden).transpose(1, 2)


NETWORKS = {"MLP": MLPPolicy, "Conv1d": Conv1dPolicy}


def make_sampler(net, method, steps):
    process, prediction, solver = METHODS[method]
    return sk.Sampler(sk.Model(net, process, prediction), steps, solver)


def _prepare_baseline_steps(method, levels, batch, device):
    """Coefficients and times are precomputed, and a step has the minimum number of operations."""
    levels = list(pairwise(levels))
    times = [torch.full((batch,), level.time, device=device) for level, _ in levels]

    def flow(x, out, dt):
        return torch.add(x, out, alpha=dt)

    def ddim(x, out, on_x, on_out):
        return torch.add(x * on_x, out, alpha=on_out)

    def ddpm(x, out, alpha, sigma, on_x, on_x0, on_noise):
        scaled_x0 = torch.sub(x, out, alpha=sigma).clamp_(-alpha, alpha)
        x = torch.add(x * on_x, scaled_x0, alpha=on_x0 / alpha)
        return x.add_(torch.randn_like(x), alpha=on_noise) if on_noise else x

    def compute_ddpm_coefficients(level, next_level):
        retained_fraction = next_level.noise_ratio / level.noise_ratio
        on_x = next_level.sigma * retained_fraction / level.sigma
        return (
            level.alpha,
            level.sigma,
            on_x,
            next_level.alpha - on_x * level.alpha,
            next_level.sigma * (1 - retained_fraction**2) ** 0.5,
        )

    step, compute_coefficients = {
        "flow Euler": (flow, lambda level, next_level: (next_level.time - level.time,)),
        "DDIM": (
            ddim,
            lambda level, next_level: (
                r := next_level.alpha / level.alpha,
                next_level.sigma - r * level.sigma,
            ),
        ),
        "clipped DDPM": (ddpm, compute_ddpm_coefficients),
    }[method]
    return step, times, [compute_coefficients(*pair) for pair in levels]


def make_eager_baseline(net, method, steps, batch, device):
    levels, shape = (
        sk.grids.levels_of(METHODS[method][0], "uniform", steps),
        (batch, HORIZON, ACTIONS),
    )
    step, times, coefficient_table = _prepare_baseline_steps(method, levels, batch, device)

    def run(observation):
        with torch.no_grad():
            x = torch.randn(shape, device=device)
            for t, values in zip(times, coefficient_table, strict=True):
                x = step(x, net(x, t, observation), *values)
        return x

    return run


def make_warm_starts(net, method, steps, batch, device):
    """sdekern and its baseline: the end of a grid, from a noised chunk with a fixed first half."""
    process, prediction, solver = METHODS[method]
    total = min(2 * steps, max(steps, len(BETAS)))
    image = torch.randn(batch, HORIZON, ACTIONS, device=device).clamp(-1, 1)
    mask = (torch.arange(HORIZON, device=device) >= HORIZON // 2).float()[:, None]
    sampler = sk.Sampler(sk.Model(net, process, prediction), total, solver, strength=steps / total)
    levels = sk.grids.levels_of(process, "uniform", total)[total - steps :]
    step, times, coefficient_table = _prepare_baseline_steps(method, levels, batch, device)

    def run_baseline(observation):
        with torch.no_grad():
            noise = torch.randn_like(image)
            x = torch.add(image * levels[0].alpha, noise, alpha=levels[0].sigma)
            for t, values, next_level in zip(times, coefficient_table, levels[1:], strict=True):
                x = step(x, net(x, t, observation), *values)
                x = torch.add(image * next_level.alpha, noise, alpha=next_level.sigma).lerp_(
                    x, mask
                )
        return x

    return lambda observation: sampler(image=image, mask=mask, cond=observation), run_baseline


class Deployed(nn.Module):
    """The recipe of docs/small-networks.md."""

    def __init__(self, net, method, steps):
        super().__init__()
        self.net, self.sampler = net, make_sampler(net, method, steps)

    def forward(self, observation):
        return self.sampler((len(observation), HORIZON, ACTIONS), cond=observation)


class DeployedBaseline(nn.Module):
    """The eager baseline as a module, which is exported and compiled exactly as `Deployed` is."""

    def __init__(self, net, method, steps, device):
        super().__init__()
        self.net = net
        self.loop = make_eager_baseline(net, method, steps, 1, device)

    def forward(self, observation):
        return self.loop(observation)


def compile_ahead_of_time(module, observation, path):
    with torch.no_grad():
        program = torch.export.export(module, (observation,))
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    return torch._inductor.aoti_load_package(path)
