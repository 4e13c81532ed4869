"""Sample a closed-form mixture, compare its likelihood with the exact value, and save a plot."""

import argparse
import math
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..engine import sample
from ..kernels.backends import select
from ..likelihood import log_likelihood
from ..model.mixture import GaussianMixture
from ..processes.forward import VP
from .jobs.summary import check_summary_path, create_figure, write_summary

PLOT_LIMIT = 3.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, default=Path("demo.png"), help="the plot")


def run(options: argparse.Namespace) -> None:
    with suppress(ModuleNotFoundError):  # without Pillow no plot is written either
        check_summary_path(options.output)
    mixture = _create_pinwheel()
    model = mixture.model(VP())
    x = sample(model, (2000, 2), steps=30, seed=0)
    result = log_likelihood(model, x)
    exact = mixture.log_prob(x)
    print(f"{len(x)} samples of a 2-D mixture, on the {select(x.device).name} back end\n")
    print(f"{'sample':>18} {'log p (sdekern)':>16} {'log p (exact)':>14}")
    for (a, b), estimate, expected in zip(x[:5].tolist(), result.log_prob, exact, strict=False):
        print(f"{f'({a:.2f}, {b:.2f})':>18} {estimate:16.4f} {expected:14.4f}")
    print(f"{'mean of all':>18} {result.log_prob.mean():16.4f} {exact.mean():14.4f}")
    print(f"\nLargest error: {(result.log_prob - exact).abs().max():.4f} nats")
    try:
        _write_plot(mixture, x, result.log_prob, exact, options.output)
    except ModuleNotFoundError as error:
        print(f"No plot was saved. {error}")
    else:
        print(f"Saved {options.output}")


def _create_pinwheel(arm_count: int = 6) -> GaussianMixture:
    angles = torch.arange(arm_count) * (2 * math.pi / arm_count)
    directions = torch.stack([(angles + 0.9).cos(), (angles + 0.9).sin()], dim=1)
    covariances = 0.2 * directions[:, :, None] * directions[:, None, :] + 0.012 * torch.eye(2)
    return GaussianMixture(1.4 * torch.stack([angles.cos(), angles.sin()], dim=1), covariances)


def _write_plot(
    mixture: GaussianMixture, x: Tensor, estimate: Tensor, exact: Tensor, path: Path
) -> None:
    figure = create_figure(9, 4)
    left, right = figure.subplots(1, 2)
    axis = torch.linspace(-PLOT_LIMIT, PLOT_LIMIT, 200)
    density = mixture.log_prob(torch.cartesian_prod(axis, axis)).exp().view(200, 200).T
    left.contour(axis, axis, density, levels=4, colors="0.25", linewidths=0.5)
    dots = left.scatter(*x.T, c=estimate, s=3)
    left.set(title="Samples on the exact density", aspect="equal")
    figure.colorbar(dots, ax=left, label="log p from sdekern (nats)")
    right.scatter(exact, estimate - exact, s=3)
    right.set(title="Error of the likelihood", xlabel="exact log p (nats)", ylabel="nats")
    write_summary(path, figure)
