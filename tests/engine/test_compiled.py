"""A whole sampler under torch.compile and torch.export."""

import pytest
import torch
from torch import nn

import sdekern as sk
from tests.support import MLP


class Policy(nn.Module):
    def __init__(self, solver, **options):
        super().__init__()
        self.net, self.options = MLP(), options
        self.net.layers.append(nn.Dropout())
        self.sampler = sk.Sampler(sk.Model(self.net, sk.VP(), "v"), 4, solver)

    def forward(self, observation, seed=None):
        return self.sampler((len(observation), 3), cond=observation, seed=seed, **self.options)


GUIDED = {"uncond": torch.zeros(1, 3), "guidance": 2.0, "guidance_interval": (0.3, 1.0)}
CASES = {
    "ddim": ("ddim", {}),
    "clipped ddpm": (sk.solvers.DDPM(clip=1.0), {}),
    "guided unipc": ("unipc", GUIDED),
}


def compiled(policy, _):
    torch.compiler.reset()
    return torch.compile(policy, fullgraph=True, backend="aot_eager")


def exported(policy, arguments):
    program = torch.export.export(policy, arguments)
    assert "sdekern." not in str(program.graph)  # so it runs where sdekern is not installed
    return program.module()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("trace", [compiled, exported])
def test_the_traced_sampler_gives_the_eager_samples(case, trace):
    solver, options = CASES[case]
    policy = Policy(solver, **options)
    traced = trace(policy, (torch.randn(2, 3), torch.tensor(0)))
    for seed in torch.arange(2):
        observation = torch.randn(2, 3)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            x = traced(observation, seed.clone())
        torch.testing.assert_close(x, policy(observation, int(seed)), rtol=1e-4, atol=1e-4)
    assert policy.net.training


@pytest.mark.parametrize("trace", [compiled, exported])
def test_each_unseeded_call_draws_new_noise(trace):
    observation = torch.randn(2, 3)
    traced = trace(Policy("ddim"), (observation,))
    assert not torch.allclose(traced(observation), traced(observation))


def test_compiling_may_break_the_graph_anywhere():
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    model = sk.Model(lambda x, t: net(x) * float(t[0]), sk.VP(), "v")

    def draw():
        return sk.sample(model, (2, 3), steps=3, solver="ddpm", seed=0)

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(draw, backend="eager")(), draw(), rtol=1e-4, atol=1e-4)
    assert net.training
