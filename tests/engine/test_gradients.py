import pytest
import torch
from torch.autograd import gradcheck

import sdekern as sk
from sdekern import solvers
from tests.support import MLP


@pytest.fixture
def model():
    return sk.Model(MLP(2, 8).double(), sk.VP(), "v")


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize(
    "solver",
    [
        "ddpm",
        "unipc",
        solvers.Heun(churn=1),
        solvers.DPMPP3M(threshold=solvers.DynamicThreshold(0.7)),
    ],
)
def test_gradients_of_noise_conditioning_and_guidance(model, solver, checkpoint):
    def run(z, cond, guidance):
        options = {"cond": cond, "uncond": -cond, "guidance": guidance, "checkpoint": checkpoint}
        return sk.sample(model, noise=z, steps=4, solver=solver, seed=0, **options)

    inputs = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(2, 2), (2, 2), ()]]
    assert gradcheck(run, inputs, fast_mode=True)
    assert gradcheck(lambda cond: run(inputs[0].detach(), cond, 2.0), inputs[1], fast_mode=True)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("solver", ["ipndm", solvers.Heun(churn=1)])
def test_gradients_of_parameters_with_grad_true(model, solver, checkpoint):
    def run(weight):
        parameters = {"layers.2.weight": weight}
        wrapped = sk.Model(
            lambda *xt: torch.func.functional_call(model.net, parameters, xt), sk.VP(), "v"
        )
        options = {"grad": True, "checkpoint": checkpoint, "dtype": torch.float64, "solver": solver}
        return sk.sample(wrapped, (2, 2), steps=5, seed=0, **options)

    assert gradcheck(run, model.net.layers[2].weight.detach().requires_grad_(), fast_mode=True)


def test_forward_mode_and_functorch(model):
    def run(z):
        return sk.sample(model, noise=z, steps=3, solver="ddpm", seed=0)

    z = torch.randn(1, 2, dtype=torch.float64)
    expected = torch.autograd.functional.jacobian(run, z)
    torch.testing.assert_close(torch.func.jacrev(run)(z), expected)
    torch.testing.assert_close(torch.func.jacfwd(run)(z), expected)


def test_checkpoints_keep_no_activations():
    def saved_elements(checkpoint):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        ):
            sk.sample(sk.Model(MLP(2, 64), sk.VP()), (8, 2), grad=True, checkpoint=checkpoint)
        return sum(sizes)

    assert saved_elements(True) < saved_elements(False) / 50


@pytest.mark.parametrize("solver", solvers.NAMED)
def test_compiled_networks_compile_once(solver):
    torch.compiler.reset()
    graphs, net = [], MLP()
    compiled = torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    options = {"shape": (4, 3), "steps": 6, "solver": solver, "seed": 0}
    x = sk.sample(sk.Model(compiled, sk.VP(), "v"), **options)
    assert torch.equal(x, sk.sample(sk.Model(net, sk.VP(), "v"), **options)) and len(graphs) == 1
