"""Pipelines whose networks are smooth in time, and the calls that teach them a plan."""

import copy

import torch

import sdekern as sk
from tests.diffusers.small_pipelines import Function, ToyPipeline, latents
from tests.diffusers.support import diffusers, fused

STEP_COUNT = 12
NFE = 5


def build_smooth_pipeline(builder, *args, **kwargs):
    """A random time embedding is too rough for any solver, so its frequencies are lowered."""
    torch.manual_seed(0)
    pipe, arguments = builder(*args, **kwargs)
    for component in pipe.components.values():
        for module in component.eval().modules() if isinstance(component, torch.nn.Module) else ():
            if isinstance(module, diffusers.models.embeddings.Timesteps):
                module.scale *= 0.003
    return pipe, arguments


def build_mixture_pipeline(scheduler):
    """The exact denoiser of a Gaussian mixture, with a few elements beyond ±1, as in images."""
    torch.manual_seed(0)
    factors = torch.randn(3, 64, 64, dtype=torch.float64) * torch.logspace(-1, -2.5, 64)
    mixture = sk.GaussianMixture(0.45 * torch.randn(3, 64), factors @ factors.mT)
    model = mixture.model(sk.DiscreteVP(scheduler.betas))
    return ToyPipeline(Function(lambda x, t: model.net(x, t.expand(len(x)))), scheduler)


def learn_plan(pipe, arguments, nfe=NFE, step_count=STEP_COUNT):
    """An accelerated copy of `pipe` that has recorded one call."""
    accelerated = fused.accelerate(copy.deepcopy(pipe), nfe=nfe, recorded_samples=1)
    latents(accelerated, step_count, seed=100, **arguments)
    return accelerated


def get_last_call(pipe):
    return fused.get_status(pipe).last_call
