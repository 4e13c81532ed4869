"""Learns a diffusion policy that avoids an obstacle, on either side, to a given goal."""

import argparse
import math

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor, nn

import sdekern as sk

HORIZON = 16  # waypoints in a path from (-1, start) to (1, goal)
RADIUS = 0.3  # of the obstacle at the origin


def draw_observations(count: int) -> Tensor:
    """The heights of the start and the goal."""
    return torch.rand(count, 2) - 0.5


def draw_expert_paths(observations: Tensor) -> Tensor:
    """Passes above or below at random, so a policy that learned the mean path would crash."""
    progress = torch.linspace(0, 1, HORIZON)
    side = 2.0 * torch.randint(2, (len(observations), 1)) - 1
    straight = torch.lerp(observations[:, :1], observations[:, 1:], progress)
    height = torch.lerp(straight, 0.7 * side, (math.pi * progress).sin() ** 2)
    return torch.stack([(2 * progress - 1).expand_as(height), height], dim=2)


class Denoiser(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(2 * HORIZON + 3, width), nn.SiLU()),
            *(nn.Linear(width, width), nn.SiLU()),
            nn.Linear(width, 2 * HORIZON),
        )

    def forward(self, path: Tensor, t: Tensor, observations: Tensor) -> Tensor:
        return self.layers(torch.cat([path.flatten(1), t[:, None], observations], dim=1)).view_as(
            path
        )


def train_model(iterations: int) -> sk.Model:
    net = Denoiser()
    model = sk.Model(net, sk.VP(), prediction="x0")
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-3)
    for iteration in range(iterations):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - iteration / iterations)
        observations = draw_observations(256)
        optimizer.zero_grad()
        model.loss(draw_expert_paths(observations), cond=observations).mean().backward()
        optimizer.step()
    net.eval()
    return model


def plot_paths(paths: Tensor, file: str) -> None:
    figure = Figure((6, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.add_patch(Circle((0, 0), RADIUS, color="0.6"))
    axes.plot(paths[..., 0].T, paths[..., 1].T, linewidth=0.8)
    axes.set(title="Sampled paths", aspect="equal")
    figure.savefig(file, dpi=100)
    print(f"Saved {file}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=4000)
    parser.add_argument("-o", "--output", default="policy.png")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)

    # Planned once; a control loop would call it for each new observation.
    policy = sk.Sampler(train_model(options.iterations), steps=10, solver="ddim")
    observations = draw_observations(500)
    paths = policy((len(observations), HORIZON, 2), cond=observations, seed=0)

    clear = paths.norm(dim=2).amin(dim=1) > RADIUS
    print(f"Clear of the obstacle: {clear.float().mean():.1%}")
    print(f"Passing above it: {(paths[:, HORIZON // 2, 1] > 0).float().mean():.1%}")
    goal_errors = (paths[:, -1, 1] - observations[:, 1]).abs()
    print(f"Mean error of the goal's height: {goal_errors.mean():.3f}")
    plot_paths(paths[:40], options.output)


if __name__ == "__main__":
    main()
