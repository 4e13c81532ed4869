"""The options that `calibrate` and `evaluate` pass to a diffusers pipeline."""

import argparse
import inspect
import sys
from pathlib import Path
from typing import Any

import torch

from .._util import import_optional
from .options import get_device
from .prompts import read_prompts

_OPTION_TYPES = {
    "num_inference_steps": int,
    "guidance_scale": float,
    "guidance_rescale": float,
    "true_cfg_scale": float,
    "negative_prompt": str,
    "height": int,
    "width": int,
    "num_frames": int,
}


def add_pipeline_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("diffusers pipelines", "The defaults are the pipeline's.")
    group.add_argument(
        "--prompts", type=Path, metavar="FILE", help="text with one prompt a line, CSV or JSON"
    )
    for name, option_type in _OPTION_TYPES.items():
        nargs = "+" if name.endswith("_scale") else None
        group.add_argument(_format_flag(name), type=option_type, nargs=nargs)


def get_pipeline_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were given, apart from the prompts, by the pipeline's names."""
    if options.prompts is None and (Path(options.model) / "text_encoder").is_dir():
        raise ValueError(f"{options.model} is a text-conditioned pipeline, so give --prompts FILE.")
    values = {name: getattr(options, name) for name in _OPTION_TYPES}
    return {
        name: value[0] if isinstance(value, list) and len(value) == 1 else value
        for name, value in values.items()
        if value is not None
    }


def load_prompts(options: argparse.Namespace) -> list[str]:
    prompts = read_prompts(options.prompts)
    if options.progress:
        print(f"Read {len(prompts)} prompts, the first being {prompts[0]!r}.", file=sys.stderr)
    return prompts


def load_pipeline(options: argparse.Namespace, arguments: dict[str, object]) -> object:
    """Load MODEL and check that it takes `arguments`. Pickles and remote code are never loaded."""
    if Path(options.model).is_file():
        raise ValueError(f"{options.model} is a file. Give a pipeline's directory or its hub name.")
    device = get_device(options)
    dtype = getattr(torch, options.dtype or "float32")
    pipeline_class = import_optional("diffusers", "diffusers").DiffusionPipeline
    pipe = pipeline_class.from_pretrained(options.model, dtype=dtype, use_safetensors=True)
    parameters = inspect.signature(pipe.__call__).parameters
    for name in arguments.keys() - parameters.keys():
        flag = "--prompts" if name == "prompt" else _format_flag(name)
        raise ValueError(f"{type(pipe).__name__} takes no {flag}.")
    if "prompt" in parameters and "prompt" not in arguments:
        raise ValueError(f"{type(pipe).__name__} needs prompts, so give --prompts FILE.")
    return pipe.to(device)


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
