"""Which examples a calibration sees, and what a plan notices about its network afterwards."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sdekern as sk
from tests.calibration.fields import field_model
from tests.support import MLP

SHAPE = (1, 4, 4)
FIELD = field_model(SHAPE)
QUICK = {"seed": 0, "paths": 12, "teacher_steps": 12, "rounds": 0, "progress": False}
KINDS = {
    "tensor": lambda labels: labels,
    "array": lambda labels: labels.numpy(),
    "numbers": lambda labels: labels.tolist(),
    "strings": lambda labels: [str(label) for label in labels.tolist()],
    "object": lambda labels: SimpleNamespace(labels=labels),
}


def labelled(seen):
    def net(x, t, labels):
        labels = [int(label) for label in getattr(labels, "labels", labels)]
        seen.append(labels)
        return FIELD.net(x, t, torch.tensor(labels) % 4)

    return sk.Model(net, FIELD.process, shape=SHAPE)


@pytest.mark.parametrize("kind", KINDS)
def test_the_plan_is_independent_of_example_order_and_duplicates(kind):
    ordered = torch.arange(8).repeat_interleave(50)
    first, second = (
        sk.calibrate(labelled([]), nfe=2, cond=KINDS[kind](labels), tensors=False, **QUICK)
        for labels in (ordered, torch.arange(8).flip(0))
    )
    assert first.steps == second.steps
    assert first.calibration.fitted_error == second.calibration.fitted_error


def test_all_examples_are_used_and_some_are_held_out():
    seen = []
    sk.calibrate(labelled(seen), nfe=2, cond=torch.arange(8).repeat_interleave(50), **QUICK)
    assert {label for batch in seen for label in batch} == set(range(8))
    groups = {frozenset(batch) for batch in seen}
    assert any(
        len(group) == 2 and all(other <= group or not other & group for other in groups)
        for group in groups
    )


def test_the_nodes_of_a_graph_are_not_taken_for_examples():
    def net(x, t, graph):
        means = torch.zeros_like(x).index_add(0, graph, x)
        return x - means[graph]

    nodes = torch.tensor([0, 0, 1, 1, 1, 2, 2, 2])
    with pytest.raises(ValueError, match="calibrate needs independent samples"):
        sk.calibrate(sk.Model(net, sk.VP()), (3,), 2, cond=nodes, **QUICK)


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.number, self.array, self.options = 0, np.zeros(1), {"label": 0}
        self.register_buffer("buffer", torch.zeros(1))
        self.inner = torch.nn.Module()
        self.inner.label = torch.zeros(1)
        self.embedding = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, x, t):
        label = self.number + self.array[0] + self.options["label"]
        label = self.buffer + self.inner.label + self.embedding + label
        return FIELD.net(x, t, label.expand(len(x)))


CHANGES = {
    "number": lambda net: setattr(net, "number", 2),
    "array": lambda net: net.array.fill(2),
    "dict": lambda net: net.options.update(label=2),
    "buffer": lambda net: net.buffer.data.fill_(2),
    "inner": lambda net: setattr(net.inner, "label", torch.full((1,), 2.0)),
}


@pytest.fixture(scope="module")
def wrapper_plan():
    # A coarser teacher's own error would hide what the tensors gain.
    effort = QUICK | {"paths": 48, "teacher_steps": 40}
    plan = sk.calibrate(sk.Model(Wrapper(), FIELD.process), SHAPE, 3, **effort)
    assert plan.scalars
    return plan


@pytest.mark.parametrize("change", CHANGES)
def test_another_label_in_an_attribute_runs_the_scalars(wrapper_plan, change, tmp_path):
    wrapper_plan.save(tmp_path / "plan.json")
    model, noise = sk.Model(Wrapper(), FIELD.process), torch.randn(4, *SHAPE)
    sampler = sk.Sampler(model, solver=sk.load_plan(tmp_path / "plan.json"))
    scalars = sk.Sampler(model, solver=wrapper_plan.scalars)
    for _ in range(2):
        assert not torch.allclose(sampler(noise=noise), scalars(noise=noise), atol=1e-4)
    CHANGES[change](model.net)
    torch.testing.assert_close(sampler(noise=noise), scalars(noise=noise))
    torch.testing.assert_close(sampler.start(noise=noise).finish(), scalars(noise=noise))


@pytest.mark.parametrize("how", ["load_state_dict", "data", "new data", "rebound", "model"])
def test_other_weights_raise_at_the_next_call(how):
    net, other = MLP(), MLP()
    model = sk.Model(lambda x, t: net(x, t), sk.VP(), "v")
    plan = sk.calibrate(model, (3,), 2, tensors=False, check=False, **QUICK)
    sampler = sk.Sampler(model, solver=plan)
    for _ in range(2):
        sampler((2, 3))
    with pytest.raises(ValueError, match="other weights"):
        if how == "load_state_dict":
            net.load_state_dict(other.state_dict())
        for weight, other_weight in zip(net.parameters(), other.parameters(), strict=True):
            if how == "data":
                weight.data.copy_(other_weight)
            if how == "new data":
                weight.data = other_weight.data
        net = other if how == "rebound" else net
        if how == "model":
            sampler.model = sk.Model(other, sk.VP(), "v")
        sampler((2, 3))


def test_a_plan_with_tensors_uses_only_mps_operators(wrapper_plan):
    class LikeMPS(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert operator.overloadpacket is not torch.ops.aten.take
            return operator(*args, **(kwargs or {}))

    model = sk.Model(Wrapper(), FIELD.process)
    with LikeMPS():
        sk.sample(model, (2, *SHAPE), solver=wrapper_plan, backend="torch")
