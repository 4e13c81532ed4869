"""A smooth stand-in network, and the loop that a pipeline runs."""

import inspect
import warnings
from functools import cache
from types import SimpleNamespace

import pytest
import torch

diffusers = pytest.importorskip("diffusers")

from diffusers.schedulers.scheduling_dpm_cogvideox import DDIMSchedulerOutput  # noqa: E402

import sdekern.diffusers as fused  # noqa: E402

NAMES = [name for name in dir(fused) if name.endswith("Scheduler") and name != "PlanScheduler"]
STEPPED = [name for name in NAMES if name != "ScoreSdeVeScheduler"]
DDIM, INVERSE, DDPM = "DDIMScheduler", "DDIMInverseScheduler", "DDPMScheduler"
EULER, ANCESTRAL = "EulerDiscreteScheduler", "EulerAncestralDiscreteScheduler"
HEUN, FLOW = "HeunDiscreteScheduler", "FlowMatchEulerDiscreteScheduler"
DPM, UNIPC = "DPMSolverMultistepScheduler", "UniPCMultistepScheduler"
EDM_DPM, EDM_EULER = "EDMDPMSolverMultistepScheduler", "EDMEulerScheduler"
COG_DDIM, COG_DPM = "CogVideoXDDIMScheduler", "CogVideoXDPMScheduler"
PNDM, LCM = "PNDMScheduler", "LCMScheduler"
SHAPE = (2, 3, 4, 5)


def create_scheduler_pair(name, **config):
    """The stock scheduler and ours."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        stock = getattr(diffusers, name)(**config)
    # A copy costs less than building the tables again.
    return stock, fused.accelerate(SimpleNamespace(scheduler=stock)).scheduler


def ready(name, steps=6, **config):
    schedulers = create_scheduler_pair(name, **config)
    for scheduler in schedulers:
        scheduler.set_timesteps(steps)
    return schedulers


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def network(x, t):
    return 0.6 * x + 0.3 * torch.sin(x.flip(-1) + t / 300)


def start(scheduler, dtype=torch.float32, shape=SHAPE):
    scale = getattr(scheduler, "init_noise_sigma", 1.0)
    return (torch.randn(shape, generator=seeded(1)) * scale).to(dtype)


@cache
def takes_generator(kind):
    return "generator" in inspect.signature(kind.step).parameters


def step_once(scheduler, x, t, net=network, generator=None, earlier=(None, None), **options):
    """`earlier` is the last step's x0 and timestep, which CogVideoX's pipelines keep."""
    shown = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
    if takes_generator(type(scheduler)):
        options["generator"] = generator
    if type(scheduler).__name__ != COG_DPM:
        return scheduler.step(net(shown, t), t, x, **options)
    results = scheduler.step(net(shown, t), earlier[0], t, earlier[1], x, **options)
    return results if options.get("return_dict") is False else DDIMSchedulerOutput(*results)


def run(scheduler, x=None, net=network, generator=None, times=None, between=None, **options):
    """Every step's output. `between(scheduler, n)` runs before step n."""
    x = start(scheduler) if x is None else x
    generator, outputs, earlier = generator or seeded(), [], (None, None)
    for n, t in enumerate(scheduler.timesteps if times is None else times):
        if between:
            between(scheduler, n)
        outputs.append(step_once(scheduler, x, t, net, generator, earlier, **options))
        x, earlier = outputs[-1].prev_sample, (outputs[-1].get("pred_original_sample"), t)
    return outputs


def distance(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


def assert_same_outputs(got, expected, tolerance=1e-4):
    for ours, stock in zip(got, expected, strict=True):
        assert type(ours) is type(stock)
        assert list(ours) == list(stock)
        for name in stock:
            assert getattr(ours, name) is ours[name]
            assert (ours[name].dtype, ours[name].shape) == (stock[name].dtype, stock[name].shape)
            assert distance(ours[name], stock[name]) < tolerance
