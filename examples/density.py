"""Learns a 2-D density with a flow, then plots its samples and its likelihood."""

import argparse
import math

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import sdekern as sk

EXTENT = 2.5  # half the side of the plotted square
CELLS = 64  # along each side


def draw_two_moons(count: int) -> Tensor:
    angle, side = math.pi * torch.rand(count), 2.0 * torch.randint(2, (count, 1)) - 1
    arc = torch.stack([angle.cos() - 0.5, angle.sin() - 0.25], dim=1)
    return side * arc + 0.12 * torch.randn(count, 2)


class Velocity(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(3, width), nn.SiLU()),
            *(nn.Linear(width, width), nn.SiLU()),
            *(nn.Linear(width, width), nn.SiLU()),
            nn.Linear(width, 2),
        )

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.layers(torch.cat([x, 4 * t[:, None] - 2], dim=1))


def train_model(iterations: int) -> sk.Model:
    net = Velocity()
    model = sk.Model(net, sk.Flow(), prediction="velocity")
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=iterations)
    for _ in range(iterations):
        loss = model.loss(draw_two_moons(512)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=4000)
    parser.add_argument("-o", "--output", default="density.png")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    model = train_model(options.iterations)

    samples = sk.sample(model, (2000, 2), steps=20, seed=0)
    held_out = sk.log_likelihood(model, draw_two_moons(1000)).log_prob
    axis = torch.linspace(-EXTENT, EXTENT, CELLS)
    density = sk.log_likelihood(model, torch.cartesian_prod(axis, axis)).log_prob.exp()
    print(f"Mean log density of new data: {held_out.mean():.3f} nats")
    print(f"Probability inside the plot: {density.sum() * (axis[1] - axis[0]) ** 2:.3f}")

    figure = Figure((9, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True, subplot_kw={"aspect": "equal"})
    left.scatter(*samples.T.numpy(), s=2)
    left.set_title("Samples")
    figure.colorbar(right.pcolormesh(axis, axis, density.view(CELLS, CELLS).T))
    right.set(
        title="Density from sk.log_likelihood", xlim=(-EXTENT, EXTENT), ylim=(-EXTENT, EXTENT)
    )
    figure.savefig(options.output, dpi=100)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
