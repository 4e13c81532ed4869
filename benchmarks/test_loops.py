"""Whole sampling runs, network included."""

import statistics
from itertools import pairwise
from timeit import timeit

import pytest
import torch
from torch import nn

import sdekern as sk
from benchmarks.timing import time_interleaved
from sdekern.engine.graphs import capture

PROCESS = sk.DiscreteVP(torch.linspace(1e-4, 0.02, 1000))
CONTENDERS = [
    "sdekern",
    "sdekern (graph)",
    "diffusers",
    "eager",
    "torch.compile",
    "graphed eager",
    "floor (network)",
]


class Policy(nn.Module):
    def __init__(self, width=256, actions=16 * 7):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(actions + 1, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, actions),
        )

    def forward(self, x, t):
        return self.layers(torch.cat([x, t[:, None] / 1000], dim=1))


def make_cifar_unet():
    """The architecture of google/ddpm-cifar10-32, with random weights."""
    basic, attention = "{}Block2D", "Attn{}Block2D"
    return pytest.importorskip("diffusers").UNet2DModel(
        sample_size=32,
        block_out_channels=(128, 256, 256, 256),
        down_block_types=[name.format("Down") for name in (basic, attention, basic, basic)],
        up_block_types=[name.format("Up") for name in (basic, basic, attention, basic)],
        attention_head_dim=None,
    )


# name: (network, shape, steps, solver, rounds)
RUNS = {
    "MLP, batch 1, 100 DDPM steps": (Policy, (1, 112), 100, "ddpm", None),
    "MLP, batch 1024, 100 DDPM steps": (Policy, (1024, 112), 100, "ddpm", 5),
    "CIFAR U-Net, batch 1, 20 DDIM steps": (make_cifar_unet, (1, 3, 32, 32), 20, "ddim", 5),
}


def make_eager_baseline(net, shape, steps, solver, device, compiled):
    """A hand-written loop with precomputed coefficients and few operations."""
    coefficient_table = []
    for level, next_level in pairwise(sk.grids.levels_of(PROCESS, "uniform", steps)):
        retained_fraction = next_level.noise_ratio / level.noise_ratio if solver == "ddpm" else 1
        on_x = next_level.alpha / level.alpha
        coefficient_table.append(
            (
                level.time,
                on_x,
                next_level.sigma * retained_fraction - on_x * level.sigma,
                next_level.sigma * (1 - retained_fraction**2) ** 0.5,
            )
        )
    table = torch.tensor(coefficient_table, device=device)
    times = table[:, :1].expand(-1, shape[0]).contiguous().unbind()

    def eager_step(x, t, coefficients):
        x = torch.add(x * coefficients[1], net(x, t), alpha=coefficients[2])
        return x.add_(torch.randn_like(x), alpha=coefficients[3]) if solver == "ddpm" else x

    def fusable_step(x, t, coefficients):
        x = coefficients[1] * x + coefficients[2] * net(x, t)
        return x + coefficients[3] * torch.randn_like(x) if solver == "ddpm" else x

    step, coefficient_table = (
        (torch.compile(fusable_step), table.unbind())
        if compiled
        else (eager_step, coefficient_table)
    )

    def run():
        x = torch.randn(shape, device=device)
        for t, coefficients in zip(times, coefficient_table, strict=True):
            x = step(x, t, coefficients)
        return x

    return run


def make_diffusers_loop(net, shape, steps, solver, device):
    diffusers = pytest.importorskip("diffusers")
    cls = diffusers.DDPMScheduler if solver == "ddpm" else diffusers.DDIMScheduler
    scheduler = cls(clip_sample=False, timestep_spacing="trailing")
    scheduler.set_timesteps(steps)
    times = scheduler.timesteps.to(device).float()[:, None].expand(-1, shape[0]).unbind()

    def run():
        x = torch.randn(shape, device=device)
        for t, time in zip(scheduler.timesteps, times, strict=True):
            x = scheduler.step(net(x, time), t, x).prev_sample
        return x

    return run


def make_run_factories(case, device):
    """For each contender, a function that sets up its run."""
    make, shape, steps, solver, _ = RUNS[case]
    module = make().to(device).eval()
    net = module if make is Policy else lambda x, t: module(x, t).sample
    model = sk.Model(module, PROCESS)
    x, t = torch.randn(shape, device=device), torch.ones(shape[0], device=device)
    graphed = sk.Sampler(model, steps, solver, graph=True)
    baseline_arguments = (net, shape, steps, solver, device)
    setups = {
        "sdekern": lambda: lambda: sk.sample(model, shape, steps=steps, solver=solver, seed=0),
        "sdekern (graph)": lambda: lambda: graphed(shape, seed=0),
        "diffusers": lambda: make_diffusers_loop(*baseline_arguments),
        "eager": lambda: make_eager_baseline(*baseline_arguments, compiled=False),
        "torch.compile": lambda: make_eager_baseline(*baseline_arguments, compiled=True),
        "graphed eager": lambda: capture(
            make_eager_baseline(*baseline_arguments, compiled=False), device
        ),
        "floor (network)": lambda: lambda: [net(x, t).shape for _ in range(steps)],
    }
    if make is make_cifar_unet:  # any contender could compile the network
        del setups["torch.compile"]
    return setups


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", RUNS)
@torch.no_grad()
def test_whole_run(measure, device, case, contender):
    if device.type != "cuda" or not (setup := make_run_factories(case, device).get(contender)):
        pytest.skip("a CPU's runs take turns, and a U-Net is not compiled")
    measure(setup(), "Whole runs", case, contender, rounds=RUNS[case][-1] or 40)


@pytest.mark.parametrize("case", RUNS)
@torch.no_grad()
def test_runs_in_turns(record, device, case):
    """A CPU drifts by more than the contenders differ."""
    if device.type != "cpu":
        pytest.skip("a GPU's runs are timed between events")
    runs = {
        name: setup()
        for name, setup in make_run_factories(case, device).items()
        if "graph" not in name
    }
    for contender, seconds in time_interleaved(runs, device, seconds=10).items():
        record("Whole runs", case, contender, seconds, "s")


@torch.no_grad()
def test_time_added_to_the_network(record, device):
    """A small difference of two times, so the runs take turns and share the machine's drift."""
    if device.type != "cpu":
        pytest.skip("a GPU overlaps the two")
    net, shape, steps = Policy().eval(), (1, 112), 100
    x, t, sampler = (
        torch.randn(shape),
        torch.ones(1),
        sk.Sampler(sk.Model(net, PROCESS), steps, "ddpm"),
    )
    baseline_arguments = (net, shape, steps, "ddpm", device)
    for contender, run in {
        "sdekern": lambda: sampler(shape, seed=0),
        "diffusers": make_diffusers_loop(*baseline_arguments),
        "eager": make_eager_baseline(*baseline_arguments, compiled=False),
    }.items():
        added = statistics.median(
            timeit(run, number=1) - timeit(lambda: net(x, t), number=steps) for _ in range(100)
        )
        record("Time added to each call", "MLP, batch 1, DDPM", contender, added / steps, "s")


@pytest.mark.parametrize("solver", ["ddim", "ddpm", "unipc"])
@pytest.mark.parametrize(("batch", "steps"), [(1, 100), (1, 1000), (1000, 100), (10_000, 100)])
def test_engine_alone(measure, device, solver, batch, steps):
    """With a network that returns its input, all the time is the engine's."""
    sampler = sk.Sampler(sk.Model(lambda x, t: x, PROCESS, "v", device=device), steps, solver)
    case = f"{batch}×112, {steps} steps"
    measure(
        lambda: sampler((batch, 112), seed=0),
        "Engine time per step",
        case,
        f"sdekern ({solver})",
        per=steps,
        rounds=15,
    )
