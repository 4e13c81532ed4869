"""The keyword options that the sampling functions share, declared once."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Generic, TypedDict, TypeVar, get_args, get_origin

import numpy as np
import torch
from torch import Tensor

from ..kernels.noise import Ids, Seed
from ..model import Condition
from .observers import StepInfo

State = TypeVar("State", Tensor, dict[str, Tensor])
Shape = Sequence[int]
DictShape = Mapping[str, Sequence[int]]
MaskValues = Tensor | np.ndarray | Sequence[float] | float
_Function = TypeVar("_Function", bound=Callable[..., object])

# The default of every other option is None.
DEFAULTS = {"guidance": 1.0, "guidance_rescale": 0.0, "checkpoint": False, "progress": False}


class CommonOptions(TypedDict, Generic[State], total=False):
    """The options of every sampling function.

    Attributes:
        seed: An integer, or an integer tensor with one seed or one per sample. None draws a seed
            from torch's global generator.
        ids: One integer per sample, which selects its noise. The default is 0, 1, 2, ...
        cond: The network's third argument. A tuple is unpacked, and a dict gives keywords.
        uncond: The conditioning of the unconditional branch of guidance.
        guidance: The guidance weight: a number, or a tensor with one value or one per sample.
        guidance_rescale: From 0 to 1: how far the standard deviation of the guided output is moved
            back to that of the conditional output.
        guidance_interval: The (low, high) network times between which guidance is applied.
        dtype: The dtype of the result. The default is that of the input tensor, or else float32
            (float64 for a float64 network).
        device: The default is the device of the input tensor, or else that of the model.
        checkpoint: Recompute the network's activations in the backward pass.
        progress: Show a progress bar.
        callback: Called with a `StepInfo` after each network call.
    """

    seed: Seed
    ids: Ids
    cond: Condition
    uncond: Condition
    guidance: float | Tensor
    guidance_rescale: float
    guidance_interval: Sequence[float] | None
    dtype: torch.dtype | None
    device: torch.device | str | None
    checkpoint: bool
    progress: bool
    callback: Callable[[StepInfo[State]], object] | None


class InvertOptions(CommonOptions[State], total=False):
    """The options of `invert`.

    Attributes:
        grad: Whether to record gradients. By default they are recorded only if an input tensor
            requires them; gradients for the network's parameters alone need True.
    """

    grad: bool | None


class SteerOptions(CommonOptions[State], total=False):
    """The options of `Sampler.steer`.

    Attributes:
        image: Clean data to start from (with `strength`) or to keep in part (with `mask`).
        mask: Broadcasts to `image`. 1 generates an element, and 0 keeps that of `image`.
    """

    image: State | None
    mask: MaskValues | Mapping[str, MaskValues] | None


class RolloutOptions(SteerOptions[State], total=False):
    """The options of `Sampler.rollout`.

    Attributes:
        noise: Standard normal starting noise, by default drawn from `seed`. It is multiplied by the
            prior's standard deviation: the first sigma for `VE`, and otherwise 1.
    """

    noise: State | None


class RunOptions(RolloutOptions[State], InvertOptions[State], total=False):
    """The options of `sample`, of calling a `Sampler` and of `Sampler.start`."""


def expand_options(function: _Function) -> _Function:
    """Lists the keys of `**options: Unpack[...]` in the signature and docstring that help shows."""
    signature = inspect.signature(function)
    *parameters, options = signature.parameters.values()
    option_class = get_origin(get_args(options.annotation)[0])
    for name, annotation in option_class.__annotations__.items():
        keyword = inspect.Parameter(name, options.KEYWORD_ONLY, annotation=annotation)
        parameters.append(keyword.replace(default=DEFAULTS.get(name)))
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    descriptions = "\n".join(dict.fromkeys(_describe_options(option_class)))
    section = f"\n\nKeyword Args:\n{descriptions}\n\nReturns:"
    function.__doc__ = (inspect.getdoc(function) or "").replace("\n\nReturns:", section, 1)
    return function


def _describe_options(option_class: type) -> Iterable[str]:
    """Yields the Attributes sections of the class and its bases."""
    for base in getattr(option_class, "__orig_bases__", ()):
        yield from _describe_options(get_origin(base) or base)
    if section := inspect.cleandoc(option_class.__doc__ or "").partition("Attributes:\n")[2]:
        yield section


def validate_keywords(function_name: str, options: Mapping[str, object], valid: list[str]) -> None:
    """Raises the TypeError that Python would raise if the options were separate parameters."""
    for name in options:
        if name not in valid:
            matches = get_close_matches(name, valid, 1, 0.75)
            hint = f"Did you mean {matches[0]!r}? " if matches else ""
            raise TypeError(
                f"{function_name}() got an unexpected keyword argument {name!r}. "
                f"{hint}Its options are {', '.join(valid)}."
            )


INVERT_KEYWORDS = list(InvertOptions.__annotations__)
STEER_KEYWORDS = list(SteerOptions.__annotations__)
ROLLOUT_KEYWORDS = list(RolloutOptions.__annotations__)
RUN_KEYWORDS = list(RunOptions.__annotations__)
