"""Loads an unconditional pixel-space diffusers model from the Hugging Face hub or a directory."""

import inspect
import json
import os
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch
from torch import Tensor, nn

from ..model import Model
from ..processes import DiscreteVP
from .pipelines.schedule import read_clipping
from .schedulers.formulas import PREDICTION_TYPES

_REQUIRED_SCHEDULER_CONFIG = {
    "use_flow_sigmas": False,
    "timestep_type": "discrete",
    "snr_shift_scale": 1.0,
}
# Only these are fetched: no pickles and no code.
_DOWNLOAD_PATTERNS = ["*config.json", "model_index.json", "*diffusion_pytorch_model.safetensors"]


class _UNet(nn.Module):
    """Unwraps the output object of a diffusers U-Net."""

    def __init__(self, unet: nn.Module) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, x: Tensor, t: Tensor, *args: object, **kwargs: object) -> Tensor:
        return self.unet(x, t, *args, **kwargs).sample


def load_model(
    name: str | os.PathLike[str],
    device: torch.device | str | None,
    dtype: torch.dtype,
    clip: bool | float | None,
) -> Model:
    """Load a `UNet2DModel` with a beta schedule from safetensors, in evaluation mode."""
    directory = _resolve_directory(os.fspath(name))
    index = directory / "model_index.json"
    components = {
        key for key in (_read_json(index) if index.exists() else {}) if not key.startswith("_")
    }
    if unsupported := sorted(components - {"unet", "scheduler"}):
        raise ValueError(
            f"{name} is not an unconditional pixel-space model: it also has "
            f"{', '.join(unsupported)}. Use its pipeline with "
            "sdekern.diffusers.accelerate, or wrap its network with sk.Model."
        )
    unet_config = _find_file(directory, "unet", "config.json", name)
    schedule = _read_json(_find_file(directory, "scheduler", "scheduler_config.json", name))
    class_name = _read_json(unet_config).get("_class_name")
    if class_name != "UNet2DModel" or not {"beta_schedule", "trained_betas"} & set(schedule):
        raise ValueError(
            f"from_pretrained takes a UNet2DModel with a beta schedule, but {name} "
            f"has {class_name} with {schedule.get('_class_name')}. Wrap its network with sk.Model."
        )
    prediction = schedule.get("prediction_type", "epsilon")
    if not schedule.get("predict_epsilon", True):  # the spelling in early checkpoints
        prediction = "sample"
    if prediction not in PREDICTION_TYPES:
        raise ValueError(
            f"{name} has the unknown prediction_type {prediction!r}. "
            f"Supported are {', '.join(PREDICTION_TYPES)}."
        )
    for key, expected in _REQUIRED_SCHEDULER_CONFIG.items():
        if schedule.get(key, expected) != expected:
            raise ValueError(
                f"{name} has {key}={schedule[key]!r}, so its network's time is not an index into a "
                "table of betas. Wrap its network with sk.Model and the process it was trained on."
            )
    _find_file(unet_config.parent, "", "diffusion_pytorch_model.safetensors", name)

    unet, loading = diffusers.UNet2DModel.from_pretrained(
        unet_config.parent, use_safetensors=True, torch_dtype=dtype, output_loading_info=True
    )
    # diffusers only warns, and leaves such weights random.
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"{name} lacks weights that its config.json requires: {len(missing)} tensors, "
            f"such as {missing[0]}."
        )
    betas = diffusers.DDPMScheduler(**_resolve_config(schedule, diffusers.DDPMScheduler)).betas
    size = unet.config.sample_size
    channels = unet.config.in_channels
    bound = float(clip or 0) or None
    threshold = None
    if clip is None:
        scheduler = getattr(diffusers, str(schedule.get("_class_name")), diffusers.DDPMScheduler)
        bound, threshold = read_clipping(_resolve_config(schedule, scheduler), scheduler)
    return Model(
        _UNet(unet).to(device).eval(),
        DiscreteVP(betas),
        PREDICTION_TYPES[prediction],
        shape=size and (channels, *([size] * 2 if isinstance(size, int) else size)),
        integer_time=unet.config.time_embedding_type == "learned",
        learned_variance=unet.config.out_channels == 2 * channels,
        clip=bound,
        threshold=threshold,
    )


def _resolve_config(config: dict[str, Any], scheduler_class: type) -> dict[str, Any]:
    """Drop the keys that `scheduler_class` ignores, and fill in its defaults."""
    parameters = inspect.signature(scheduler_class).parameters.values()
    return {option.name: config.get(option.name, option.default) for option in parameters}


def _resolve_directory(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise ValueError(
            f"{name} is a file, but a model is a diffusers directory or a hub name. Load your "
            "own weights in Python and wrap them with sk.Model. The command line takes a "
            "module:function that returns it."
        )
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_DOWNLOAD_PATTERNS))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{name} is neither a folder nor a model on the hub: {error}"
        ) from error


def _find_file(directory: Path, component: str, file: str, name: object) -> Path:
    """Look in the component's subdirectory, then at the top level, as in early checkpoints."""
    for path in (directory / component / file, directory / file):
        if path.is_file():
            return path
    hint = " Pickled weights are never loaded." if file.endswith("safetensors") else ""
    raise FileNotFoundError(f"{name} has no {file}.{hint}")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
