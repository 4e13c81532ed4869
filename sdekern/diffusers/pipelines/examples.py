"""Splits a pipeline's arguments into examples, and assembles batches of them."""

import inspect
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from ...calibration.example_order import ExampleOrder
from .call import GUIDANCE_SCALE_PATTERN, Pipeline

_CHOSEN_BY_CALIBRATION = {
    "timesteps": "calibration chooses the grid",
    "sigmas": "calibration chooses the grid",
    "generator": "seed= decides the noise",
    "latents": "seed= decides the noise",
}
SCALE_QUANTILES = (0.5, 1, 0)
# Lists with an entry for each ControlNet, adapter or layer.
_SHARED_LISTS = re.compile(r"control_(guidance|mode).*|.*_scale|ip_adapter.*|callback.*|.*layers")


class Examples:
    """A list or a batched tensor contains examples. One of length 1, like all else, is shared.

    Attributes:
        is_conditioned: False if the arguments are only numbers.
        scales: For each guidance scale that is a list, the values that trajectories take in turn.
        scale_count: The number of those values.
        image_lists: The arguments that list images, which some pipelines take as one example.
    """

    def __init__(self, pipe: Pipeline, arguments: dict[str, Any], seed: int) -> None:
        modular = hasattr(pipe, "blocks")
        self._accepted = pipe.blocks.input_names if modular else inspect.signature(pipe).parameters
        for name, value in arguments.items():
            if name in _CHOSEN_BY_CALIBRATION and value is not None:
                raise ValueError(f"calibrate takes no {name}: {_CHOSEN_BY_CALIBRATION[name]}.")
            # Many pipelines would ignore a misspelled name.
            if name not in self._accepted:
                raise TypeError(f"{type(pipe).__name__} has no argument named {name}.")
        lists = {
            n: v for n, v in arguments.items() if GUIDANCE_SCALE_PATTERN.fullmatch(n) and np.ndim(v)
        }
        if not all(len(values) and np.isfinite(values).all() for values in lists.values()):
            raise ValueError(f"A list of guidance scales must hold finite numbers, got {lists}.")
        # A pipeline takes one scale in a call, so many would leave no batches.
        self.scales = {name: np.quantile(v, SCALE_QUANTILES).tolist() for name, v in lists.items()}
        self.scale_count = len(SCALE_QUANTILES) if lists else 1
        arguments = {name: value for name, value in arguments.items() if name not in lists}
        self._arguments = arguments
        self._seed = seed
        self.is_conditioned = not all(v is None or isinstance(v, Real) for v in arguments.values())
        self._sizes = {name: len(v) for name, v in arguments.items() if _contains_examples(name, v)}
        # Embeddings from several layers of an encoder have the examples along their second axis.
        unlayered = [name for name in self._sizes if getattr(arguments[name], "ndim", 1) < 4]
        example_counts = {self._sizes[name] for name in unlayered} or {1}
        self._layered = {
            name
            for name, value in arguments.items()
            if "embeds" in name
            and getattr(value, "ndim", 0) == 4
            and value.shape[1] in example_counts
        }
        for name in self._layered:
            arguments[name] = arguments[name].swapaxes(0, 1)
            self._sizes[name] = len(arguments[name])
        lists = {n: v for n, v in arguments.items() if "image" in n and isinstance(v, list)}
        flat = {n: v for n, v in lists.items() if not any(isinstance(one, list) for one in v)}
        self.image_lists = {n: v for n, v in flat.items() if self._sizes.get(n, 0) > 1}

    @property
    def example_count(self) -> int:
        """Duplicates are counted too."""
        return max(self._sizes.values(), default=1)

    def nest_images(self, name: str) -> None:
        """The pipeline makes one sample from all these images, which the user may not intend."""
        images = self._arguments[name]
        others = {size for other, size in self._sizes.items() if other != name}
        if max(others, default=1) == 1 or len(images) in others:
            raise ValueError(
                f"This pipeline makes one sample from all the images in {name}, so nest them: "
                f"{name}=[[a, b]] is one example, and {name}=[[a], [b]] is two."
            )
        self._arguments[name] = [images]
        self._sizes[name] = 1

    def order(self) -> ExampleOrder:
        sizes = set(self._sizes.values()) - {1}
        if len(sizes) > 1 or 0 in sizes:
            raise ValueError(
                "Lists and batched tensors must each hold the same number of examples, or one to "
                f"be shared by all, got {self._sizes}."
            )
        columns = [self._arguments[name] for name in sorted(self._sizes) if self._sizes[name] > 1]
        return ExampleOrder(columns, self._seed)

    def arguments(self, indices: Sequence[int], trajectory_id: int = 0) -> dict[str, Any]:
        """Those of a call that makes one sample from each of these examples, and decodes none."""
        batch = dict(self._arguments)
        for name, value in batch.items():
            if name in self._sizes:
                selected = _select_examples(value, [n % len(value) for n in indices])
                batch[name] = selected.swapaxes(0, 1) if name in self._layered else selected
            elif isinstance(value, str) and "prompt" in name:
                batch[name] = [value] * len(indices)
        batch |= {name: scales[trajectory_id % len(scales)] for name, scales in self.scales.items()}
        fixed = {"batch_size": len(indices), "output_type": "latent"}
        fixed |= {name: 1 for name in self._accepted if re.fullmatch(r"num_\w+_per_prompt", name)}
        return batch | {name: value for name, value in fixed.items() if name in self._accepted}


def _contains_examples(name: str, value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        # A single image or mask may come without a batch axis.
        is_image = name.endswith("image")
        return value.ndim >= (4 if is_image else 1)
    if not isinstance(value, list) or _SHARED_LISTS.fullmatch(name):
        return False
    # A video is itself a list of frames.
    return not name.endswith("video") or all(isinstance(entry, list) for entry in value)


def _select_examples(value: Any, indices: Sequence[int]) -> Any:
    if not isinstance(value, list):
        return value[list(indices)]
    batch = [value[n] for n in indices]
    if not isinstance(batch[0], list):
        return batch
    # A pipeline that takes several images for a sample may share them over its batch.
    return batch[0] if len(batch) == 1 else batch
