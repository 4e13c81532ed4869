"""log_likelihood with a small MLP, compared with the same network and autograd calls alone.

It uses only the public interface, so the same file can time another checkout of sdekern.
"""

import pytest
import torch
from torch import nn

import sdekern as sk

WIDTH = 64
EXACT_UP_TO = 32


class MLP(nn.Sequential):
    def __init__(self, dimensions):
        hidden = nn.Linear(dimensions + 1, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.SiLU()
        super().__init__(*hidden, nn.Linear(WIDTH, dimensions))

    def forward(self, x, t):
        return super().forward(torch.cat([x, t[:, None]], 1))


@pytest.mark.parametrize("contender", ["sdekern", "floor (network and autograd)"])
@pytest.mark.parametrize(
    ("batch", "dimensions"), [(16, 2), (256, 2), (16, 16), (256, 16), (256, 256), (32, 4096)]
)
def test_small_mlp(measure, device, batch, dimensions, contender):
    torch.manual_seed(0)
    net, x = MLP(dimensions).to(device).eval(), torch.randn(batch, dimensions, device=device)
    # An untrained network's v is small, and so describes data near a unit Gaussian.
    model = sk.Model(net, sk.VP(), "v")

    def run_sdekern():
        return sk.log_likelihood(model, x, seed=0)

    calls, time = run_sdekern().nfe, x.new_full((batch,), 0.5)
    probes = torch.randn(dimensions if dimensions <= EXACT_UP_TO else 1, *x.shape, device=device)

    def run_network_only():
        for _ in range(calls):
            leaf = x.detach().requires_grad_()
            many = len(probes) > 1
            out = net(leaf, time)
            torch.autograd.grad(out, leaf, probes if many else probes[0], is_grads_batched=many)

    run = run_sdekern if contender == "sdekern" else run_network_only
    case = f"{batch} samples, {dimensions} dimensions"
    measure(run, "Likelihood with a small MLP", case, contender, rounds=10, calls=calls)
