"""Trains a small flow on two clusters, then increases a reward with clipped policy gradients."""

import torch
from torch import Tensor, nn

import sdekern as sk

GOAL = torch.tensor([1.0, 0.0])


class Velocity(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)
        )

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.layers(torch.cat([x, t[:, None]], dim=1))


def reward(x: Tensor) -> Tensor:
    return -(x - GOAL).norm(dim=1)


def take_gradient_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    net = Velocity()
    model = sk.Model(net, sk.Flow(), "velocity")
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(400):
        x0 = GOAL * torch.randn(256, 1).sign() + 0.2 * torch.randn(256, 2)
        take_gradient_step(optimizer, model.loss(x0).mean())

    before = reward(sk.sample(model, (2000, 2), seed=0)).mean()
    sampler = sk.Sampler(model, 10, sk.solvers.FlowSDE(noise_level=0.7))
    optimizer = torch.optim.Adam(net.parameters(), 1e-3)
    for seed in range(1, 31):
        rollout = sampler.rollout((256, 2), seed=seed)
        rewards = reward(rollout.x)
        advantage = ((rewards - rewards.mean()) / rewards.std())[:, None]
        for update in range(2):
            ratio = (sampler.log_prob(rollout) - rollout.log_prob).exp()
            assert update or (ratio == 1).all()
            objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            take_gradient_step(optimizer, -objective.mean())

    after = reward(sk.sample(model, (2000, 2), seed=0)).mean()
    print(f"Mean reward: {before:.2f} before, {after:.2f} after")
    assert after > before + 0.5


if __name__ == "__main__":
    main()
