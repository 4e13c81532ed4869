"""Least squares for one step: the weights on a few tensors that best approximate a target."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Keeps linearly dependent terms solvable.
JITTER = 1e-11
# In coefficients. A video's trajectories in float64 would fill the memory.
CHUNK_SIZE = 1 << 16
FOLD_COUNT = 6
# Candidates for the weight of an adjacent band's Gram matrix. It decays geometrically from there.
SMOOTHING_FACTORS = (0.03, 0.2, 0.6)
MAX_AVERAGING_EXPONENT = 16.0


class Fit(NamedTuple):
    weights: np.ndarray  # a row for each term, and a column for each band
    scalars: np.ndarray  # the best weights that all bands share
    result: Tensor


def fit_weights(
    terms: Sequence[Tensor],
    target: Tensor,
    band_widths: list[int],
    band_sizes: list[int],
    rounding: Sequence[float],
    *,
    is_banded: bool,
    band_weights: np.ndarray,
    trajectory_weights: Tensor,
    perturbations: Sequence[float] = (),
    ignored_terms: Sequence[int] = (),
) -> Fit:
    """Strong bands have few coefficients, so cross-validation decides how much each is smoothed.

    Args:
        terms: Each has a row for each trajectory, with the coefficients band after band.
        target: The tensor to approximate.
        band_widths: The number of columns of each band.
        band_sizes: The number of coefficients that those columns represent.
        rounding: The variance of the noise that each term may have in a later run. It is the
            ridge, so weights are large only where their gain exceeds that noise.
        is_banded: Whether each band gets its own weights.
        band_weights: The importance of an error in each band.
        trajectory_weights: A factor on each trajectory.
        perturbations: They move the result from the optimum, along the component of each of the
            first terms that is orthogonal to the others. Their unit is the residual's norm.
        ignored_terms: The indices of terms that do not count among those others.
    """
    count = len(target)
    fold_count = min(count, FOLD_COUNT) if is_banded else 1
    vectors = torch.stack([*terms, target])
    weighted = vectors * (trajectory_weights / trajectory_weights.square().mean().sqrt())[:, None]
    folds = torch.nn.functional.pad(weighted, (0, 0, 0, -count % fold_count))
    bands = folds.unflatten(1, (fold_count, -1)).split(band_widths, -1)
    fold_grams = np.stack(list(map(_compute_fold_grams, bands)), 1)
    total = fold_grams.sum(0) + count * np.multiply.outer(band_sizes, np.diag([*rounding, 0.0]))
    # With each fold left out in turn, and then with none.
    grams = np.concatenate([total - fold_grams, total[None]]) if is_banded else total[None]
    pooled_gram = np.einsum("b,fbij->fij", band_weights, grams)[:, None]
    pooled = _solve_normal_equations(pooled_gram, perturbations, ignored_terms)
    weights = pooled[1, -1]
    if is_banded:
        smoothed_grams = _smooth_grams(grams, band_widths)
        fits = _solve_normal_equations(smoothed_grams, perturbations, ignored_terms)
        shared = np.broadcast_to(pooled[:, None], fits[:, :1].shape)
        optimal, perturbed = np.concatenate([fits, shared], 1)
        fractions = _weigh_candidates(optimal, fold_grams, count)
        weights = np.einsum("cb,cbi->bi", fractions, perturbed[:, -1])
    expanded = vectors.new_tensor(weights.repeat(band_widths, 0) if is_banded else weights)
    return Fit(weights.T, pooled[1, -1, 0], (vectors[:-1] * expanded.T[:, None]).sum(0))


def _compute_fold_grams(band: Tensor) -> np.ndarray:
    chunks = (chunk.transpose(0, 1).flatten(2).double() for chunk in band.split(CHUNK_SIZE, -1))
    return np.sum([(chunk @ chunk.mT).numpy() for chunk in chunks], axis=0)


def _solve_normal_equations(
    grams: np.ndarray, perturbations: Sequence[float], ignored_terms: Sequence[int]
) -> np.ndarray:
    """The optimal weights, and the perturbed ones."""
    matrix, products = grams[..., :-1, :-1], grams[..., :-1, -1]
    identity = np.eye(matrix.shape[-1])
    matrix = matrix + JITTER * (matrix + 1e-30) * identity
    optimal = np.linalg.solve(matrix, products[..., None])[..., 0]
    if not any(perturbations):
        return np.stack([optimal, optimal])
    for index in ignored_terms:
        matrix[..., index, :] = matrix[..., :, index] = identity[index]
    selectors = identity[:, : len(perturbations)]
    directions = np.linalg.solve(
        matrix, np.broadcast_to(selectors, (*optimal.shape, len(perturbations)))
    )
    residual = np.sqrt((grams[..., -1, -1] - (optimal * products).sum(-1)).clip(0))
    norms = np.sqrt(np.abs(directions.diagonal(0, -2, -1)))
    offsets = (directions * (perturbations / norms)[..., None, :]).sum(-1)
    return np.stack([optimal, optimal + residual[..., None] * offsets])


def _smooth_grams(grams: np.ndarray, band_widths: list[int]) -> np.ndarray:
    """Adds its neighbors' to each band's Gram matrix, for each of `SMOOTHING_FACTORS`."""
    indices = np.arange(len(band_widths))
    offsets = np.abs(np.subtract.outer(indices, indices))
    kernels = np.stack(
        [np.where(offsets, factor**offsets, np.diag(band_widths)) for factor in SMOOTHING_FACTORS]
    )
    scaled = grams / (grams[-1, :, -1, -1, None, None] + 1e-100)
    return (kernels[:, None] @ scaled.reshape(*grams.shape[:2], -1)).reshape(-1, *grams.shape)


def _weigh_candidates(fits: np.ndarray, fold_grams: np.ndarray, count: int) -> np.ndarray:
    """The fraction of each fit in each band's average, from its error on the left-out folds."""
    weights = np.concatenate([fits[:, :-1], -np.ones_like(fits[:, :-1, :, :1])], -1)
    errors = ((fold_grams @ weights[..., None])[..., 0] * weights).sum((1, 3)).clip(1e-100)
    fractions = (errors.min(0) / errors) ** min(count / 2, MAX_AVERAGING_EXPONENT)
    return fractions / fractions.sum(0)
