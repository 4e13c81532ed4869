"""The log density at the highest noise level."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from .._util import flatten_samples
from ..model import Model, unflatten_batch

# A function receives a tensor or a dict of tensors, like the network.
Prior = Callable[[Any], Tensor] | Distribution


def validate_prior(prior: Prior | None, model: Model) -> None:
    if not (prior is None or callable(getattr(prior, "log_prob", prior))):
        raise TypeError(f"prior must be a function or a torch distribution, got {prior!r}.")
    is_builtin = type(prior).__module__.startswith("torch.distributions")
    if is_builtin and (model.project or model.layout):
        raise ValueError(
            f"prior={prior!r} is a density on all elements of one tensor, but the samples are a "
            "dict or are on the subspace of project. Pass a function that returns each sample's "
            "log density on that space, or omit prior=."
        )


def evaluate_prior(
    prior: Prior | None, model: Model, latent: Tensor, dimensions: Tensor | int = 0
) -> Tensor:
    """Return each sample's log density as float64. The default is the process's Gaussian."""
    if prior is None:
        std = model.process.prior_std(model.process.highest)
        squared_norm = (flatten_samples(latent).double() / std).square().sum(1)
        return -(squared_norm + dimensions * math.log(math.tau * std**2)) / 2
    # A distribution would reject the entire batch for one NaN, which is restored below.
    log_density: Any = getattr(prior, "log_prob", prior)
    values = log_density(unflatten_batch(model.layout, latent.nan_to_num()))
    if not isinstance(values, Tensor) or values.shape != latent.shape[: max(1, values.ndim)]:
        received = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"prior must return one log density for each of the {len(latent)} samples, "
            f"got {received}."
        )
    return flatten_samples(values).double().sum(1) + flatten_samples(latent).sum(1) * 0
