"""Short runs of small networks, batched stepping and rollouts, versus eager PyTorch."""

import math
from functools import partial

import pytest
import torch

import sdekern as sk
from benchmarks import policies
from benchmarks.policies import ACTIONS, HORIZON, METHODS, NETWORKS, OBSERVATIONS
from benchmarks.timing import time_interleaved


@pytest.fixture
def compare(record, device):
    def run(table, case, runs, per=1, **options):
        for contender, seconds in time_interleaved(runs, device, **options).items():
            record(table, case, contender, seconds / per, "s")

    return run


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.mark.parametrize("steps", [4, 10, 100])
@pytest.mark.parametrize("threads", [1, 2], indirect=True)
@pytest.mark.parametrize("batch", [1, 256])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("network", NETWORKS)
def test_small_run(compare, device, network, method, batch, threads, steps):
    net = NETWORKS[network]().to(device).eval()
    observation = torch.randn(batch, OBSERVATIONS, device=device)
    sampler = policies.make_sampler(net, method, steps)
    runs = {
        "sdekern": partial(sampler, (batch, HORIZON, ACTIONS), cond=observation),
        "eager": partial(
            policies.make_eager_baseline(net, method, steps, batch, device), observation
        ),
    }
    compare(
        "Small runs",
        f"{network}, {method}, {batch}, {threads}, {steps}",
        runs,
        seconds=2,
        min_repeats=9,
    )


@pytest.mark.parametrize("steps", [10, 100])
@pytest.mark.parametrize("threads", [1], indirect=True)
@pytest.mark.parametrize("method", ["flow Euler", "clipped DDPM"])
@pytest.mark.parametrize("network", NETWORKS)
def test_warm_start(compare, device, network, method, threads, steps):
    net, observation = (
        NETWORKS[network]().to(device).eval(),
        torch.randn(1, OBSERVATIONS, device=device),
    )
    run_sdekern, run_baseline = (
        partial(run, observation)
        for run in policies.make_warm_starts(net, method, steps, 1, device)
    )
    case = f"{network}, {steps} steps of {method}"
    runs = {"sdekern": run_sdekern, "eager": run_baseline}
    compare("Warm start with a mask", case, runs, seconds=2, min_repeats=9)


@pytest.mark.parametrize("threads", [1], indirect=True)
@pytest.mark.parametrize("method", ["flow Euler", "clipped DDPM"])
def test_deployed(compare, device, tmp_path, method, threads):
    net = policies.Conv1dPolicy().to(device).eval()
    observation = torch.randn(1, OBSERVATIONS, device=device)
    module = policies.Deployed(net, method, 10)
    baseline = policies.DeployedBaseline(net, method, 10, device)
    runs = {
        "sdekern": policies.compile_ahead_of_time(module, observation, tmp_path / "sdekern.pt2"),
        "eager (compiled)": policies.compile_ahead_of_time(
            baseline, observation, tmp_path / "eager.pt2"
        ),
        "sdekern (not compiled)": module,
        "eager": baseline,
    }
    runs = {name: partial(run, observation) for name, run in runs.items()}
    compare("Compiled ahead of time", f"Conv1d, 10 steps of {method}", runs, seconds=2)


@pytest.mark.parametrize("guidance", [1.0, 3.0])
def test_advance(compare, device, guidance):
    """Complete runs, including their start and the read of their results."""
    net = policies.MLPPolicy(width=1200).to(device).eval()
    sampler = sk.Sampler(sk.Model(net, sk.VP(), "v"), 20)
    observations = torch.randn(32, OBSERVATIONS, device=device)
    options = {"uncond": torch.zeros(1, OBSERVATIONS, device=device), "guidance": guidance}

    def run_together():
        return sampler((32, HORIZON, ACTIONS), cond=observations, seed=0, **options)

    def run_separately():
        runs = [
            sampler.start((1, HORIZON, ACTIONS), cond=cond, seed=seed, **options)
            for seed, cond in enumerate(observations.split(1))
        ]
        while not runs[0].done:
            sk.advance(runs)
        return [run.x for run in runs]

    runs = {"sdekern (32 runs)": run_separately, "floor (one run of 32)": run_together}
    compare(
        "`sk.advance`, for each call", f"MLP of width 1200, guidance {guidance:g}", runs, per=20
    )


def make_eager_rollout(net, shape, steps, device):
    coefficient_table = []
    for n in range(steps):
        t, dt = 1 - n / steps, -1 / steps
        square = 0.7**2 * t / (1 - t if n else -dt)
        on_v = (1 + square * (1 - t) / (2 * t)) * dt
        time = torch.full(shape[:1], t, device=device)
        coefficient_table.append((time, 1 + square * dt / (2 * t), on_v, math.sqrt(-square * dt)))

    @torch.no_grad()
    def run():
        states, log_probs = [torch.randn(shape, device=device)], []
        for t, on_x, on_v, noise_std in coefficient_table:
            mean = torch.add(states[-1] * on_x, net(states[-1], t), alpha=on_v)
            states.append(torch.add(mean, torch.randn_like(mean), alpha=noise_std))
            squares = (states[-1] - mean).square_().flatten(1).sum(1)
            constant = mean[0].numel() * math.log(noise_std * math.sqrt(math.tau))
            log_probs.append(squares * (-0.5 / noise_std**2) - constant)
        return torch.stack(states), torch.stack(log_probs, 1)

    return run


@pytest.mark.parametrize(
    ("network", "shape"),
    [
        ("no network", (1, 16, 64, 64)),
        ("no network", (8, 16, 64, 64)),
        ("MLP", (1, HORIZON, ACTIONS)),
        ("MLP", (256, HORIZON, ACTIONS)),
    ],
)
def test_rollout(compare, device, network, shape):
    observation = torch.randn(shape[0], OBSERVATIONS, device=device)
    net = partial(policies.MLPPolicy().to(device).eval(), observation=observation)
    net = net if network == "MLP" else lambda x, t: x
    sampler = sk.Sampler(sk.Model(net, sk.Flow(), "velocity", device=device), 10, "flow_sde")
    runs = {
        "sdekern": partial(sampler.rollout, shape),
        "eager": make_eager_rollout(net, shape, 10, device),
        "floor (trajectory)": partial(sampler, shape, trajectory=True),
    }
    compare("Rollout of 10 steps", f"{network}, {'×'.join(map(str, shape))}", runs)
