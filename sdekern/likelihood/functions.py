"""Functions that construct a `Likelihood` and call it once."""

from typing import TypedDict, Unpack

import torch

from ..kernels.noise import Ids, Seed
from ..model import Model
from .estimator import Autodiff, Likelihood, Probes, Samples, Shape
from .prior import Prior
from .results import LikelihoodResult, SampleResult


class LikelihoodSettings(TypedDict, total=False):
    """The keywords that the likelihood functions pass to `Likelihood`, which documents them."""

    steps: int | None
    tolerance: float | None
    probes: Probes
    hold_probes: bool
    autodiff: Autodiff
    prior: Prior | None
    max_nfe: int
    graph: bool
    backend: str | None


def make_likelihood(function_name: str, model: Model, settings: LikelihoodSettings) -> Likelihood:
    """Construct a `Likelihood`. The error for an unknown keyword names the public function."""
    names = LikelihoodSettings.__annotations__
    for name in settings:
        if name not in names:
            raise TypeError(
                f"{function_name}() got an unexpected keyword argument {name!r}. "
                f"Its settings are {', '.join(names)}."
            )
    return Likelihood(model, **settings)


def log_likelihood(
    model: Model,
    x: Samples,
    *,
    seed: Seed = None,
    ids: Ids = None,
    cond: object = None,
    grad: bool | None = None,
    batch_size: int | None = None,
    checkpoint: bool = False,
    progress: bool = False,
    **settings: Unpack[LikelihoodSettings],
) -> LikelihoodResult:
    """Compute each sample's log density under the probability-flow ODE, at the lowest noise level.

    Args:
        model: The network and its process.
        x: A batch of samples, as a tensor or a dict of tensors.
        seed: The seed of the probes. The default comes from torch's global generator.
        ids: Each sample's id. Samples with equal ids share their probes.
        cond: The network's conditioning. A tuple gives arguments, and a dict keywords.
        grad: Whether to record gradients. By default, they are recorded if `x` or `cond` requires
            them. Pass True for the network's parameters.
        batch_size: The number of samples that are solved at once. It changes no result.
        checkpoint: Whether the backward pass calls the network again to save memory.
        progress: Whether to show a progress bar over the batches.
        **settings: `steps`, `tolerance`, `probes`, `hold_probes`, `autodiff`, `prior`, `max_nfe`,
            `graph` and `backend`, as in `Likelihood`.

    Returns:
        The log densities, their estimated errors and the latents.

    Raises:
        SampleError: If some samples fail. Its `result` contains the others.
        RuntimeError: If autodiff cannot give the network's Jacobian.
        TypeError: If an argument is unknown or has the wrong type.
        ValueError: If an argument is invalid, or the rows of `x` are not independent.

    Examples:
        >>> mixture = sk.GaussianMixture.random(4)
        >>> result = sk.log_likelihood(mixture.model(sk.VE()), mixture.sample(16))
        >>> result.log_prob.shape
        torch.Size([16])
    """
    return make_likelihood("log_likelihood", model, settings)(
        x,
        seed=seed,
        ids=ids,
        cond=cond,
        grad=grad,
        batch_size=batch_size,
        checkpoint=checkpoint,
        progress=progress,
    )


def sample_with_log_prob(
    model: Model,
    shape: Shape | None = None,
    *,
    noise: Samples | None = None,
    seed: Seed = None,
    ids: Ids = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    cond: object = None,
    grad: bool | None = None,
    batch_size: int | None = None,
    checkpoint: bool = False,
    progress: bool = False,
    **settings: Unpack[LikelihoodSettings],
) -> SampleResult:
    """Draw samples of the probability-flow ODE with their log densities, in one solve.

    Args:
        model: The network and its process.
        shape: The shape of the batch, or a dict of shapes.
        noise: Standard normal noise to start from. The default is the noise of `sk.sample`.
        seed: The seed of the noise and the probes.
        ids: Each sample's id.
        dtype: The dtype of the samples.
        device: The device of the samples. The default is the model's.
        cond: The network's conditioning.
        grad: Whether to record gradients. By default, if `noise` or `cond` requires them.
        batch_size: The number of samples that are solved at once.
        checkpoint: Whether the backward pass calls the network again to save memory.
        progress: Whether to show a progress bar over the batches.
        **settings: The keywords of `Likelihood`, except `prior`. The trace is exact by default up
            to 256 elements; above that, `probes` is required.

    Returns:
        The samples, their log densities and the estimated errors.

    Raises:
        SampleError: If some samples fail. Its `result` contains the others.
        TypeError: If an argument is unknown or has the wrong type.
        ValueError: If an argument is invalid.

    Examples:
        >>> mixture = sk.GaussianMixture.random(8)
        >>> result = sk.sample_with_log_prob(mixture.model(sk.Flow(), "velocity"), (64, 8), seed=0)
        >>> log_weights = mixture.log_prob(result.x) - result.log_prob
    """
    return make_likelihood("sample_with_log_prob", model, settings).sample(
        shape,
        noise=noise,
        seed=seed,
        ids=ids,
        dtype=dtype,
        device=device,
        cond=cond,
        grad=grad,
        batch_size=batch_size,
        checkpoint=checkpoint,
        progress=progress,
    )
