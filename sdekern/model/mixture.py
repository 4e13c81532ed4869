"""Gaussian mixtures, whose denoiser and density are known exactly at every noise level."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .._util.torch_private import in_functorch
from ..kernels import validate_integer
from ..processes import VE, VP, DiscreteVP, Flow, Process, SubVP
from ..processes.on_device import DeviceCache, TensorArray
from ..processes.predictions import get_target_weights
from ..processes.validation import to_array
from .model import Model

ArrayLike = Tensor | np.ndarray | Sequence[object]

_ROUNDING = 1e-5  # of a covariance given in float32


class GaussianMixture:
    """A mixture of K Gaussians in D dimensions, with an exact network for any process.

    Args:
        means: The means, of shape (K, D).
        covariances: The covariance matrices, of shape (K, D, D).
        weights: The relative weights, of shape (K,). They are equal by default.

    Raises:
        ValueError: If the shapes do not agree, or a weight or an eigenvalue is negative.

    Example:
        ```python
        mixture = sk.GaussianMixture.random(2)
        x = sk.sample(mixture.model(sk.VP()), (16, 2), seed=0)
        log_prob = mixture.log_prob(x)
        ```
    """

    def __init__(
        self, means: ArrayLike, covariances: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        self.means = _to_tensor("means", means)
        # Decomposed on the CPU, so that a seed gives the same samples on any device.
        covariances = _to_tensor("covariances", covariances).cpu()
        if self.means.ndim != 2 or covariances.shape != (*self.means.shape, self.means.shape[1]):
            raise ValueError(
                "means must have shape (K, D) and covariances (K, D, D), "
                f"got {tuple(self.means.shape)} and {tuple(covariances.shape)}."
            )
        variances, axes = torch.linalg.eigh(covariances)
        if not (variances >= -_ROUNDING * variances.abs().amax(1, keepdim=True)).all():
            raise ValueError(
                f"covariances must be positive semidefinite, got eigenvalue {variances.min():g}."
            )
        count = len(self.means)
        weights = _to_tensor("weights", [1] * count if weights is None else weights)
        if weights.shape != (count,) or not (weights.min() >= 0 < weights.sum()):
            raise ValueError(
                f"weights must be {count} non-negative numbers, not all 0, got {weights.tolist()}."
            )
        self.variances = variances.clamp(min=0).to(self.means)
        self.axes = axes.to(self.means)
        self.log_weights = (weights / weights.sum()).log().to(self.means)
        self._copies = DeviceCache()

    @classmethod
    def random(
        cls, dimensions: int, components: int = 4, seed: int = 0, spread: float = 0.3
    ) -> Self:
        """Constructs a mixture with standard normal means and random correlations.

        Args:
            dimensions: D, the number of elements in a sample.
            components: K, the number of Gaussians.
            seed: The seed of the means and covariances.
            spread: The approximate standard deviation of each component.

        Returns:
            A mixture with equal weights.
        """
        generator = torch.Generator().manual_seed(seed)
        draw = partial(torch.randn, generator=generator, dtype=torch.float64)
        means = draw(components, dimensions)
        factors = draw(components, dimensions, dimensions) / dimensions**0.5
        return cls(means, spread**2 * (factors @ factors.mT + 0.05 * torch.eye(dimensions)))

    def sample(self, count: int, seed: int = 0) -> Tensor:
        """Draws exact samples.

        Args:
            count: The number of samples.
            seed: The seed of the draw.

        Returns:
            A float64 tensor of shape (count, D).
        """
        if not validate_integer("count", count, 1 << 62):
            return self.means[:0].clone()
        generator = torch.Generator().manual_seed(seed)
        components = torch.multinomial(
            self.log_weights.exp().cpu(), count, True, generator=generator
        )
        z = torch.randn(count, self.means.shape[1], generator=generator, dtype=torch.float64)
        offsets = (z.to(self.means) * self.variances.sqrt()[:, None]) @ self.axes.mT
        return (self.means[:, None] + offsets)[components, torch.arange(count)]

    def log_prob(self, x: Tensor, alpha: float = 1.0, sigma: float = 0.0) -> Tensor:
        """Computes the exact log density of α·x0 + σ·ε.

        Args:
            x: A batch of samples with D elements each.
            alpha: The scale of the data.
            sigma: The scale of the noise.

        Returns:
            A float64 tensor of shape (B,), in nats.

        Raises:
            ValueError: If a sample of `x` does not have D elements.
        """
        return self._evaluate_components(x.double(), alpha, sigma)[0].logsumexp(0)

    def model(self, process: Process, prediction: str = "eps") -> Model:
        """Constructs the exact network, for samples of any shape with D elements.

        Args:
            process: The forward process.
            prediction: The network's prediction type.

        Returns:
            A model on the device of `means`.
        """
        device = None if self.means.is_cpu else self.means.device
        return Model(
            partial(self._predict, process, prediction), process, prediction, device=device
        )

    def _predict(self, process: Process, prediction: str, x: Tensor, t: Tensor) -> Tensor:
        # numpy is faster, but reading t would synchronize a GPU, and torch.func cannot trace it.
        uses_torch = t.is_cuda or (in_functorch() and torch.func.debug_unwrap(t) is not t)
        uses_torch &= type(process) in (VE, VP, SubVP, DiscreteVP, Flow)  # others may need numpy
        time = TensorArray(t.double(), self._copies) if uses_torch else np.array(t.tolist())
        scales = process.scales(time)
        weights = get_target_weights(prediction, process, time, *scales)
        alpha, sigma, on_x0, on_eps = (_to_column(value, x) for value in (*scales, *weights))
        log_joint, whitened, means, variances, axes = self._evaluate_components(x, alpha, sigma)
        # Both x0 and ε are computed directly, so neither cancels where α or σ is small.
        along_axes = whitened * (on_x0 * alpha * variances + on_eps * sigma)
        outputs = on_x0 * means + along_axes @ axes.mT
        return (log_joint.softmax(0)[..., None] * outputs).sum(0).reshape(x.shape)

    def _evaluate_components(
        self, x: Tensor, alpha: Tensor | float, sigma: Tensor | float
    ) -> tuple[Tensor, ...]:
        """Returns each component's log joint density, Σ⁻¹(x - mean) on its axes, and parameters."""
        if x.ndim < 2 or x.shape[1:].numel() != self.means.shape[1]:
            raise ValueError(
                f"x must be a batch of samples with {self.means.shape[1]} elements each, "
                f"got shape {tuple(x.shape)}."
            )
        parameters = self.means, self.variances, self.axes, self.log_weights
        means, variances, axes, log_weights = (self._copies.get_like(x, p) for p in parameters)
        means, variances = means[:, None], variances[:, None]
        noisy_variances = alpha**2 * variances + sigma**2
        offsets = (x.flatten(1) - alpha * means) @ axes
        whitened = offsets / noisy_variances
        energy = (offsets * whitened + (2 * math.pi * noisy_variances).log()).sum(2) / 2
        return log_weights[:, None] - energy, whitened, means, variances, axes


def _to_tensor(name: str, values: ArrayLike) -> Tensor:
    """Copies `values` as float64. A tensor that requires grad is being trained, and is shared."""
    if isinstance(values, Tensor):
        return values.to(torch.float64, copy=not values.requires_grad)
    return torch.as_tensor(to_array(name, values).copy())


def _to_column(value: TensorArray | np.ndarray | float, x: Tensor) -> Tensor | float:
    if isinstance(value, float):
        return value
    tensor = value.tensor.to(x) if isinstance(value, TensorArray) else x.new_tensor(value)
    return tensor.reshape(-1, 1)
