"""The drop-ins against the libraries that they replace."""

import importlib
import inspect

import pytest
import torch

import sdekern.k_diffusion
from benchmarks.peers import import_k_diffusion_sampling
from benchmarks.records import format_shape

STEPS = 20
SHAPES = [(1, 16, 7), (1, 4, 64, 64), (64, 3, 32, 32)]
LATENT_SHAPES = [(1, 4, 64, 64), (1, 4, 128, 128)]
DETERMINISTIC = [
    "DDIM",
    "EulerDiscrete",
    "DPMSolverMultistep",
    "UniPCMultistep",
    "FlowMatchEulerDiscrete",
    "PNDM",
    "EDMDPMSolverMultistep",
    "EDMEuler",
    "CogVideoXDDIM",
]
STOCHASTIC = ["DDPM", "EulerAncestralDiscrete", "LCM", "CogVideoXDPM"]
KERNEL_NOISE = "sdekern (kernel noise)"
SCHEDULERS = [
    *(
        (name, contender)
        for name in DETERMINISTIC + STOCHASTIC
        for contender in ("diffusers", "sdekern")
    ),
    *((name, KERNEL_NOISE) for name in STOCHASTIC),
]
SAMPLERS = [name for name in sdekern.k_diffusion.__all__ if name.startswith("sample_")]


@pytest.mark.parametrize(("name", "contender"), SCHEDULERS)
@pytest.mark.parametrize("shape", SHAPES, ids=format_shape)
def test_scheduler_step(measure, device, shape, name, contender):
    """`set_timesteps` is outside the timing; finding the run's first step is inside."""
    pytest.importorskip("diffusers")
    module = importlib.import_module(
        "diffusers" if contender == "diffusers" else "sdekern.diffusers"
    )
    config = {"skip_prk_steps": True} if name == "PNDM" else {}  # as Stable Diffusion ships it
    scheduler = getattr(module, f"{name}Scheduler")(**config)
    scheduler.is_scale_input_called = True  # so that Euler's step logs no reminder
    if contender == KERNEL_NOISE:
        scheduler.kernel_noise = True
    start, output = torch.randn(2, *shape, device=device)
    times = []

    def prepare():
        scheduler.set_timesteps(STEPS, device=device)
        times[:] = scheduler.timesteps

    def run():
        x = start
        for t in times:
            x = scheduler.step(output, t, x).prev_sample

    def run_with_history():
        x, x0, last = start, None, None
        for t in times:
            (x, x0), last = scheduler.step(output, x0, t, last, x), t

    prepare()
    loop, case = (
        run_with_history if name == "CogVideoXDPM" else run,
        f"{name}, {format_shape(shape)}",
    )
    measure(loop, "Scheduler step", case, contender, per=len(times), setup=prepare)


@pytest.mark.parametrize("contender", ["k-diffusion", "sdekern"])
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("shape", LATENT_SHAPES, ids=format_shape)
def test_k_diffusion_loop(measure, device, shape, name, contender):
    """The network is one multiplication, and both sides are handed the same ready-made noise."""
    try:
        upstream = import_k_diffusion_sampling()
    except ModuleNotFoundError as error:
        pytest.skip(str(error))
    sampler = getattr(sdekern.k_diffusion if contender == "sdekern" else upstream, name)
    sigmas = upstream.get_sigmas_karras(STEPS, 0.03, 14.6, device=device)
    x, noise = torch.randn(2, *shape, device=device)
    options = {"disable": True}
    if "noise_sampler" in inspect.signature(sampler).parameters:
        options["noise_sampler"] = lambda sigma, sigma_next: noise

    def run():
        sampler(lambda x, sigma: x * 0.5, x, sigmas, **options)

    measure(run, "k-diffusion step", f"{name}, {format_shape(shape)}", contender, per=STEPS)
