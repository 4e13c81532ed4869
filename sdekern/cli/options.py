"""The arguments that commands share: MODEL, its device and dtype, and the options of a job."""

import argparse
import inspect
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from numbers import Integral
from pathlib import Path

import torch
from torch import nn

from .. import distributed, from_pretrained
from ..kernels.noise import SEED_LIMIT, validate_integer
from ..model import Model

DTYPES = ("float32", "float16", "bfloat16", "float64")
_FACTORY_PATTERN = re.compile(r"(?P<module>.+):(?P<function>\w+)")
_NO_CLIPPING = 0.0
# Larger samples get a proportionally smaller default batch size.
_REFERENCE_SAMPLE_SIZE = 3 * 64 * 64


def add_model_arguments(parser: argparse.ArgumentParser, *, has_clip: bool = True) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a diffusers directory, or module:function")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--dtype", choices=DTYPES, help="of the network (default: float32)")
    parser.set_defaults(clip=None)
    if has_clip:
        add("--clip", type=_parse_clip, help="a bound on each x0, or 'none' (default: the model's)")


def add_job_arguments(parser: argparse.ArgumentParser, *, has_clip: bool) -> None:
    add_model_arguments(parser, has_clip=has_clip)
    add = parser.add_argument
    add("--seed", type=int, help="default: the seed of the job being resumed, or 0")
    add("--batch-size", type=parse_positive, help="for each process (default: by sample size)")


def parse_positive(text: str) -> int:
    with suppress(ValueError):
        if int(text) >= 1:
            return int(text)
    raise argparse.ArgumentTypeError(f"must be at least 1 and an integer, got {text}")


def _parse_clip(text: str) -> float:
    if text == "none":
        return _NO_CLIPPING
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number or 'none', got {text!r}")


def get_batch_size(options: argparse.Namespace, shape: tuple[int, ...], max_default: int) -> int:
    scaled_default = max_default * _REFERENCE_SAMPLE_SIZE // math.prod(shape)
    return options.batch_size or max(1, min(max_default, scaled_default))


def get_device(options: argparse.Namespace) -> torch.device:
    """Validate --device and return it. The default is a GPU if there is one."""
    name = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        # Allocating on "cuda" would initialize GPU 0 on every rank, before it selects its own.
        if device.type != "cuda":
            torch.empty(0, device=device)
        elif (device.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"torch finds {torch.cuda.device_count()} CUDA devices.")
    except (RuntimeError, AssertionError) as error:  # a build without this device type asserts
        raise ValueError(f"--device {name} cannot be used: {error}") from error
    return device


def load_model(options: argparse.Namespace) -> Model:
    """Load MODEL and apply --device, --dtype and --clip. Its `shape` is a tuple of integers."""
    device = get_device(options)
    dtype = options.dtype and getattr(torch, options.dtype)
    factory = _FACTORY_PATTERN.fullmatch(options.model)
    if factory and not Path(options.model).is_dir():
        model = _call_factory(factory["module"], factory["function"])
        # The tensors in a function's closure cannot be moved, so by default nothing is.
        is_movable = isinstance(model.net, nn.Module) and model.device is None
        model = _move_model(model, device if options.device or is_movable else None, dtype)
    else:
        model = from_pretrained(options.model, device=device, dtype=dtype or torch.float32)
    shape = model.shape
    sizes = tuple(shape) if isinstance(shape, tuple | list) else ()
    if not sizes or not all(isinstance(size, Integral) and size > 0 for size in sizes):
        raise ValueError(
            f"The command line needs samples that are one tensor of a known shape, but "
            f"{options.model} has shape={shape!r}. Return sk.Model(..., shape=(channels, height, "
            "width)) from a module:function. For a dict of tensors, use the Python API."
        )
    if options.clip is not None:
        model = replace(model, clip=options.clip or None, threshold=None)
    return replace(model, shape=tuple(map(int, sizes)))


@contextmanager
def load_on_every_rank(options: argparse.Namespace) -> Iterator[tuple[Model, tuple[int, ...]]]:
    """Yield the model and its sample shape. An error in the block on one rank stops all ranks."""
    if options.seed is not None:
        validate_integer("--seed", options.seed, SEED_LIMIT)
    with distributed.joined(get_device(options)), distributed.propagate_errors():
        model = load_model(options)
        yield model, tuple(model.shape or ())


def _call_factory(module: str, name: str) -> Model:
    if module.endswith(".py") or not all(map(str.isidentifier, module.split("."))):
        raise ValueError(
            f"{module} is not a module name. Write it as in an import, such as "
            f"models.unet:{name} for models/unet.py under the current directory."
        )
    # `python -m sdekern` searches the current directory, and the installed command must too.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    function = getattr(import_module(module), name, None)
    if isinstance(function, Model) or not callable(function):
        raise ValueError(
            f"The module {module} has no function named {name}. "
            "MODEL must name a function that returns an sk.Model."
        )
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ValueError(f"{module}:{name} must be callable with no arguments: {error}.") from None
    model = function()
    if not isinstance(model, Model):
        raise ValueError(f"{module}:{name} must return an sk.Model, got {type(model).__name__}.")
    return model


def _move_model(model: Model, device: torch.device | None, dtype: torch.dtype | None) -> Model:
    if isinstance(model.net, nn.Module):
        model.net.to(device=device, dtype=dtype)
    return replace(model, device=device or model.device, dtype=dtype or model.dtype)
