"""Distinguishes a distilled network from a denoiser. Only a denoiser has an ODE to fit a plan to.

At a noise level that hides the data, a one-step student already predicts a finished sample, and
does not change it. So may straight trajectories, or a denoiser of a few distant modes, but their
ODE ends at that prediction.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .runner import Runner
from .teacher import Teacher

# Over all trajectories, to estimate a variance.
ELEMENT_COUNT = 512
# Limits on λ over the data's standard deviation, at the first and at the second call.
MIN_FIRST_RATIO = 4.0
MAX_SECOND_RATIO = 5.0
# The ODE doubles an exact student's standard deviation, so its x0 has a quarter of the variance.
MIN_VARIANCE_FRACTION = 0.12
MIN_OVERSHOOT = 1.22
# Correlations of the first two x0. That of an untrained network reaches 0.94.
SIMILAR_CORRELATION = 0.7
EQUAL_CORRELATION = 0.97
# The covariance of x0 with the noise beyond a denoiser's, over the data's standard deviation.
MIN_EXCESS_COVARIANCE = 0.15


def is_distilled(runner: Runner, teacher: Teacher, first_trajectory_id: int) -> bool:
    sizes, power = teacher.band_sizes, teacher.power.double().numpy()
    std = math.sqrt(np.average(power, weights=sizes))
    top = runner.start
    if top.noise_ratio < MIN_FIRST_RATIO * std:
        return False
    ratios = np.geomspace(min(top.noise_ratio / 3, MAX_SECOND_RATIO * std), std / 5, 6)
    lower = [runner.get_level(runner.process.time_at(ratio)) for ratio in ratios]
    levels = list({level.time: level for level in (top, *lower)}.values())
    if len(levels) < 2:
        return False
    count = 1 + math.ceil(ELEMENT_COUNT / sum(sizes))
    trajectory_ids = range(first_trajectory_id, first_trajectory_id + count)
    noise = runner.get_noise(trajectory_ids)
    predictions: tuple[list[Tensor], ...] = ([], [])
    runner.run_plan(
        runner.build_solver_plan("ddim", [*levels[:2], runner.process.clean]),
        trajectory_ids,
        lambda _, index, tensors: predictions[index].append(tensors[1]),
    )
    first, second = map(torch.cat, predictions)
    variance = _compute_covariance(first, first)
    second_variance = _compute_covariance(second, second)
    bands = teacher.to_coefficients(first).var(0).split(sizes)
    detail = np.median(np.repeat([float(band.mean()) for band in bands] / power, sizes))
    if not min(variance / std**2, detail) > MIN_VARIANCE_FRACTION:
        return False
    # An ε-network's error looks like a sample too, but falls with the noise level.
    if not 0.5 < second_variance / variance < 2:
        return False
    correlation = _compute_covariance(first, second) / math.sqrt(variance * second_variance)
    if correlation < SIMILAR_CORRELATION:
        return False
    # By Stein's lemma, a denoiser's covariance with its noise is at most std² / λ.

    follows_noise = all(
        _compute_covariance(x0, noise) / std > MIN_EXCESS_COVARIANCE + std / level.noise_ratio
        for x0, level in zip((first, second), levels, strict=False)
    )
    # Trajectories are straightened with velocities, and no untrained ε-network gets here.
    predicts_noise = runner.prediction in ("eps", "score")
    if predicts_noise and follows_noise:
        return True
    if not (predicts_noise or follows_noise or correlation > EQUAL_CORRELATION):
        return False
    direction = noise if follows_noise else second
    plan = runner.build_solver_plan("ddim", [*levels, runner.process.clean])
    final_covariance = _compute_covariance(direction, runner.run_plan(plan, trajectory_ids))
    return final_covariance > MIN_OVERSHOOT * _compute_covariance(direction, second)


def _compute_covariance(x: Tensor, y: Tensor) -> float:
    return float(((x - x.mean(0)) * y).double().sum(0).mean()) / (len(x) - 1)
