"""Recovers the normalising constant of a density by importance sampling from a small flow."""

import math

import torch
from torch import Tensor, nn

import sdekern as sk

RADIUS = 2.0
WIDTH = 0.25
# The ring is far enough from the origin for the radial integral to be that of a full Gaussian.
TRUE_LOG_Z = math.log(2 * math.pi * RADIUS * WIDTH * math.sqrt(2 * math.pi))


def log_target(x: Tensor) -> Tensor:
    """A ring, known only up to its constant."""
    return -(((x.norm(dim=1) - RADIUS) / WIDTH) ** 2) / 2


def draw_approximate_samples(count: int) -> Tensor:
    """Too wide and a little too small, as a short simulation might give."""
    angle, radius = 2 * math.pi * torch.rand(count), 1.9 + 0.35 * torch.randn(count, 1)
    return radius * torch.stack([angle.cos(), angle.sin()], dim=1)


def train_model(iterations: int = 500) -> sk.Model:
    layers = nn.Sequential(
        nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)
    )

    def velocity(x: Tensor, t: Tensor) -> Tensor:
        return layers(torch.cat([x, 4 * t[:, None] - 2], dim=1))

    model = sk.Model(velocity, sk.Flow(), prediction="velocity")
    optimizer = torch.optim.Adam(layers.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=iterations)
    for _ in range(iterations):
        loss = model.loss(draw_approximate_samples(256)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model


def main() -> None:
    torch.manual_seed(0)
    result = sk.sample_with_log_prob(train_model(), (8000, 2), seed=0)
    weights = (log_target(result.x) - result.log_prob).exp()
    log_z = weights.mean().log().item()
    stderr = (weights.std() / weights.mean()).item() / len(weights) ** 0.5
    print(f"log Z is {log_z:.3f} ± {stderr:.3f}, and the true value is {TRUE_LOG_Z:.3f}")
    if abs(log_z - TRUE_LOG_Z) > 4 * stderr:
        raise SystemExit("The estimate is more than 4 standard errors from the true value.")


if __name__ == "__main__":
    main()
