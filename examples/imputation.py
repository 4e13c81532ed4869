"""Imputation: draws a missing coordinate given an observed one, by steering with a likelihood.

The data is a Gaussian mixture, so the true conditional is known. `mask=` does not sample it.
"""

import torch
from torch import Tensor

import sdekern as sk

OBSERVED = 0.5
OBSERVATION_STD = 0.05
POPULATIONS = 16
PARTICLES = 1024
MIXTURE = sk.GaussianMixture(
    means=[[-0.5, -1.0], [0.5, 1.0]],
    covariances=[[[0.36, 0.2], [0.2, 0.16]], [[0.36, -0.2], [-0.2, 0.16]]],
    weights=[3, 1],
)


def log_likelihood(x: Tensor) -> Tensor:
    """A sample never equals the observation, so the observation is given a small Gaussian error."""
    return -(((x[:, 0] - OBSERVED) / OBSERVATION_STD) ** 2) / 2


def compute_distance(values: Tensor, weights: Tensor) -> float:
    """Returns the Kolmogorov-Smirnov distance to the true conditional."""
    grid = torch.linspace(-4, 4, 801)
    expected = MIXTURE.log_prob(torch.stack([torch.full_like(grid, OBSERVED), grid], 1)).softmax(0)
    actual = torch.bincount(torch.bucketize(values.contiguous(), grid[:-1]), weights, len(grid))
    return float((actual / actual.sum() - expected).cumsum(0).abs().max())


def main() -> None:
    sampler = sk.Sampler(MIXTURE.model(sk.VP()), 50, "dpmpp_2m_sde")

    result = sampler.steer((POPULATIONS, 2), log_likelihood, PARTICLES, seed=0)
    steered = compute_distance(result.x[..., 1].flatten(), result.log_weights.exp().flatten())

    image = torch.tensor([OBSERVED, 0.0]).repeat(POPULATIONS * PARTICLES, 1)
    filled = sampler(image=image, mask=torch.tensor([0.0, 1.0]), seed=0)
    masked = compute_distance(filled[:, 1], torch.ones(len(filled)))

    print(f"Distance to the true conditional: {steered:.3f} by steer, {masked:.3f} by mask=")
    assert steered < 0.05 and masked > 0.1


if __name__ == "__main__":
    main()
