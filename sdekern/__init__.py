"""Fused kernels for sampling from diffusion models and measuring their likelihood."""

import os

import torch

from . import ops, solvers
from ._util import SampleError
from .calibration import calibrate
from .engine import Sampler, advance, invert, sample
from .likelihood import Likelihood, bits_per_dim, log_likelihood, sample_with_log_prob
from .model import Model
from .model.check import check
from .model.mixture import GaussianMixture
from .plan import Plan, load_plan
from .processes import VE, VP, DiscreteVP, Flow, LinearSDE, SubVP, grids

__version__ = "0.3.0"

__all__ = [
    "VE",
    "VP",
    "DiscreteVP",
    "Flow",
    "GaussianMixture",
    "Likelihood",
    "LinearSDE",
    "Model",
    "Plan",
    "SampleError",
    "Sampler",
    "SubVP",
    "advance",
    "bits_per_dim",
    "calibrate",
    "check",
    "from_pretrained",
    "grids",
    "invert",
    "load_plan",
    "log_likelihood",
    "ops",
    "sample",
    "sample_with_log_prob",
    "solvers",
]


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
    clip: bool | float | None = None,
) -> Model:
    """Load a diffusers `UNet2DModel` with a beta schedule.

    Only JSON and safetensors files are read, never pickles or remote code.

    Args:
        name: A hub name or a local directory.
        device: The network's device. The default is the CPU.
        dtype: The network's dtype.
        clip: None follows the scheduler's `clip_sample` or `thresholding`. False disables
            clipping, which gives the plain ODE. A number clamps each predicted x0 to ±clip.

    Returns:
        The network in evaluation mode, with its process, prediction type and sample shape.

    Raises:
        FileNotFoundError: If the model or one of its files cannot be found.
        ValueError: If it is not an unconditional pixel-space model with a beta schedule.

    Example:
        ```python
        model = sk.from_pretrained("google/ddpm-cifar10-32")
        x = sk.sample(model, (4, 3, 32, 32), seed=0)
        ```
    """
    from .diffusers.pretrained import load_model  # importing diffusers takes seconds

    return load_model(name, device, dtype, clip)
