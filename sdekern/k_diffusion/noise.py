"""Noise samplers: functions from the two sigmas of a step to standard normal noise."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._util import import_optional
from ..kernels.noise import draw_seed

NoiseSampler = Callable[[Tensor, Tensor], Tensor]
# The fraction of a step that may be outside the Brownian path because of rounding.
_ROUNDING = 1e-3
# torchsde rounds times to this tolerance by default. A path that starts below _MIN_DEFAULT_START
# would lose its last increments to that, so it gets a tolerance relative to its start.
_DEFAULT_TOLERANCE = 1e-6
_MIN_DEFAULT_START = 9e-6


def default_noise_sampler(x: Tensor) -> NoiseSampler:
    """Create a noise sampler that draws independent noise from torch's global generator.

    Args:
        x: A tensor with the shape, dtype and device of the noise.

    Returns:
        A function from `(sigma, sigma_next)` to standard normal noise.
    """
    return lambda sigma, sigma_next: torch.randn_like(x)


class BrownianTreeNoiseSampler:
    """A noise sampler that returns the normalized increments of one Brownian path.

    The path does not depend on the sigmas at which it is sampled.

    Args:
        x: A tensor with the shape, dtype and device of the noise.
        sigma_min: The start of the path.
        sigma_max: The end of the path.
        seed: One seed for the batch, or a list with one for each sample. None draws it from torch.
        transform: Maps sigma to the time of the path.

    Raises:
        ValueError: If `seed` is a list whose length is not the batch size.
    """

    def __init__(
        self,
        x: Tensor,
        sigma_min: float | Tensor,
        sigma_max: float | Tensor,
        seed: int | Sequence[int] | None = None,
        transform: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        self.transform = transform
        self._torchsde = import_optional("torchsde", "k-diffusion")
        self._start, self._end, self._direction = self._transform_interval(
            *(torch.as_tensor(sigma).clone() for sigma in (sigma_min, sigma_max))
        )
        seeds: Any = int(draw_seed()) if seed is None else seed
        self._per_sample = hasattr(seeds, "__len__") and getattr(seeds, "ndim", 1) > 0
        if self._per_sample and len(seeds) != len(x):
            raise ValueError(
                f"seed must be an integer or have one entry for each sample, got {len(seeds)} "
                f"seeds for a batch of {len(x)} samples."
            )
        self._seeds = list(seeds) if self._per_sample else [seeds]
        self._origin = torch.zeros_like(x[0] if self._per_sample else x)

    def __call__(self, sigma: float | Tensor, sigma_next: float | Tensor) -> Tensor:
        """Sample the noise of one step.

        Args:
            sigma: The noise level at the start of the step.
            sigma_next: The noise level at its end.

        Returns:
            Standard normal noise with the shape of `x`.
        """
        start, end, direction = self._transform_interval(sigma, sigma_next)
        length = end - start
        overlap = end.minimum(self._end) - start.maximum(self._start)
        sign = direction * self._direction
        if overlap > 0 and overlap >= length * (1 - _ROUNDING):
            return self._get_increment(start, end) / (length.sqrt() * sign)
        # Outside the path, and for an empty interval, the noise is independent of the path.
        shape = self._origin.shape
        key = (float(start), float(end))
        generators = [torch.Generator().manual_seed(hash((int(s), *key))) for s in self._seeds]
        noise = self._stack_samples(
            [torch.randn(shape, generator=g).to(self._origin) for g in generators]
        )
        if overlap > length * _ROUNDING:
            increment = self._get_increment(start.maximum(self._start), end.minimum(self._end))
            noise = (increment + (length - overlap).sqrt() * noise) / length.sqrt()
        return noise * sign

    def _get_increment(self, start: Tensor, end: Tensor) -> Tensor:
        return self._stack_samples([tree(start, end) for tree in self._trees])

    def _stack_samples(self, samples: list[Tensor]) -> Tensor:
        return torch.stack(samples) if self._per_sample else samples[0]

    @cached_property
    def _trees(self) -> list[Callable[[Tensor, Tensor], Tensor]]:
        # Lazy, because a run with one positive sigma has an empty interval and draws no noise.
        start = float(self._start)
        tolerance = start * _ROUNDING if 0 < start < _MIN_DEFAULT_START else _DEFAULT_TOLERANCE
        return [
            self._torchsde.BrownianTree(
                self._start, self._origin, self._end, entropy=seed, tol=tolerance
            )
            for seed in self._seeds
        ]

    def _transform_interval(
        self, first: float | Tensor, second: float | Tensor
    ) -> tuple[Tensor, Tensor, int]:
        first, second = (self.transform(torch.as_tensor(sigma)) for sigma in (first, second))
        return (first, second, 1) if first < second else (second, first, -1)
