"""The diffusers schedulers and k-diffusion's functions on a GPU."""

from importlib import import_module

import pytest
import torch

from tests.gpu.support import assert_close, count, count_second_call

SHAPE = (2, 2, 2, 2)
SCHEDULERS = [
    "DDIM",
    "DDPM",
    "DPMSolverMultistep",
    "EulerAncestralDiscrete",
    "EulerDiscrete",
    "FlowMatchEulerDiscrete",
    "HeunDiscrete",
    "UniPCMultistep",
]


def create_scheduler(library, name, steps=3):
    pytest.importorskip("diffusers")
    scheduler = getattr(import_module(library), f"{name}Scheduler")()
    scheduler.is_scale_input_called = True  # so that Euler's step logs no reminder
    # Upstream DDIM keeps to its grid only where the stride is whole.
    scheduler.set_timesteps(steps + (name == "DDIM"), device="cuda")
    return scheduler


def run(scheduler, x, **options):
    for t in scheduler.timesteps:
        x = scheduler.step(x.sin(), t, x, **options).prev_sample
    return x


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_matches_upstream_without_synchronizing(name):
    x = torch.randn(SHAPE, device="cuda")
    results = []
    for library in ("diffusers", "sdekern.diffusers"):
        torch.manual_seed(1)
        results.append(run(create_scheduler(library, name), x))
    assert_close(*results, 1e-3)
    scheduler = create_scheduler("sdekern.diffusers", name)
    assert count(lambda: run(scheduler, x)).syncs == 0


def test_a_schedulers_step_is_one_launch(backend):
    x = torch.randn(SHAPE, device="cuda", dtype=torch.float16)
    run(create_scheduler("sdekern.diffusers", "UniPCMultistep"), x)
    scheduler = create_scheduler("sdekern.diffusers", "UniPCMultistep")
    for t in scheduler.timesteps:
        assert count(lambda t=t: scheduler.step(x, t, x)) == (1, 0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("many", [False, True])
def test_kernel_noise_does_not_synchronize(device, many):
    x = torch.randn(SHAPE, device="cuda")

    def noisy_run():
        generators = [torch.Generator(device).manual_seed(seed) for seed in range(len(x))]
        scheduler = create_scheduler("sdekern.diffusers", "DDPM")
        scheduler.kernel_noise = True
        return lambda: run(scheduler, x, generator=generators if many else generators[0])

    assert torch.equal(noisy_run()(), noisy_run()())
    assert count(noisy_run()).syncs == 0


def test_a_k_diffusion_loop_launches_once_a_step_and_synchronizes_once(backend):
    from sdekern import k_diffusion

    x = torch.randn(SHAPE, device="cuda")

    def counts(steps):
        sigmas = k_diffusion.get_sigmas_karras(steps, 0.1, 10.0, device="cuda")
        return count_second_call(
            lambda: k_diffusion.sample_dpmpp_2m(lambda x, _: x, x, sigmas, disable=True)
        )

    short, long = counts(2), counts(4)
    assert short.syncs == 1  # to read the sigmas
    assert long - short == (2, 0)


@pytest.mark.parametrize("name", ["sample_heun", "sample_lms", "sample_dpmpp_2s_ancestral"])
def test_a_k_diffusion_loop_matches_the_cpu(name):
    from sdekern import k_diffusion

    start, noise = torch.randn(2, *SHAPE)

    def sample(device):
        sigmas = k_diffusion.get_sigmas_karras(4, 0.1, 10.0, device=device)
        options = {"noise_sampler": lambda *_: noise.to(device)} if "ancestral" in name else {}
        sampler = getattr(k_diffusion, name)
        return sampler(lambda x, _: x.tanh(), start.to(device), sigmas, disable=True, **options)

    assert_close(sample("cuda"), sample("cpu"))
