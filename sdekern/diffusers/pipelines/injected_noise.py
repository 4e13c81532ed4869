"""Separates the noise that a stochastic scheduler adds from the part that a plan computes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from .schedule import Scheduler


class InjectedNoise:
    """Steps a copy of the scheduler from zero, with the same noise and predictions of x0 = 0.

    A step is linear in its sample, its noise and x0. So the latents less `latents` are a weighted
    sum of the initial noise and the predictions, as they are under a deterministic scheduler.
    """

    def __init__(self, scheduler: Scheduler, sample: Tensor) -> None:
        self._scheduler = deepcopy(scheduler)
        # A wrapper on the instance would step the original.
        vars(self._scheduler).pop("step", None)
        self.latents = torch.zeros_like(sample)

    def step(self, arguments: Mapping[str, Any], output: Tensor, variance: Tensor | None) -> None:
        """Takes the step that the original is about to take with `arguments`.

        `output` is the network output that predicts x0 = 0 for `latents`.
        """
        # The dtype of the output decides which numbers are drawn.
        output = output.to(arguments["model_output"].dtype)
        if variance is not None:
            output = torch.cat([output, variance], dim=1)
        replaced = {"model_output": output, "sample": self.latents}
        with _restore_generators(arguments.get("generator"), output.device):
            self.latents = self._scheduler.step(**{**arguments, **replaced})[0]


@contextmanager
def _restore_generators(
    generator: torch.Generator | list[torch.Generator] | None, device: torch.device
) -> Iterator[None]:
    generators = generator if isinstance(generator, list) else [generator] if generator else []
    if not generators:
        generators = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
