"""Conditions of any type are selected with their samples, and a run copies them."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch

import sdekern as sk

ORDER, SHAPE = [3, 1, 0, 2], (4, 2)
WORDS = ["a", "bbb", "cc", "dddd"]
Pair = namedtuple("Pair", "held")


@dataclass
class Record:
    held: Any


@dataclass(frozen=True, slots=True)
class Frozen:
    held: Any


class Plain:
    def __init__(self, held):
        self.held, self.itself = held, self


class Keys(dict):
    pass


LEAF_FACTORIES = {
    "tensor": lambda: torch.arange(4.0),
    "array": lambda: np.arange(4.0),
    "array of strings": lambda: np.array(WORDS),
    "strings": lambda: list(WORDS),
    "numbers": lambda: [0, 1.5, 2, 3],
    "numbers and None": lambda: [1, None, 3, 2],
    "mixed": lambda: ["a", ["bb", "c"], None, np.str_("dddd")],
    "tokens": lambda: [[1], [2, 1], [0], [1, 1, 2]],
    "dicts": lambda: [{"held": word} for word in WORDS],
    "captions": lambda: [torch.arange(2.0 * n).view(n, 2) / n for n in (4, 1, 3, 2)],
}
CONTAINER_FACTORIES = {
    "bare": lambda leaf: leaf,
    "dict": lambda leaf: {"held": leaf},
    "named tuple": Pair,
    "dataclass": Record,
    "nested": lambda leaf: Record(Frozen(leaf)),
    "namespace": lambda leaf: SimpleNamespace(held=leaf),
    "object": Plain,
    "user dict": lambda leaf: UserDict(held=leaf),
    "dict subclass": lambda leaf: Keys(held=leaf),
}


def unwrap_value(value):
    while hasattr(value, "held") or hasattr(value, "keys"):
        value = value.held if hasattr(value, "held") else value["held"]
    return value


def to_number(entry):
    entry = unwrap_value(entry)
    if isinstance(entry, list):
        return sum(map(to_number, entry))
    if isinstance(entry, torch.Tensor):
        return float(entry.flatten().cumsum(0).mean())
    return len(entry) if isinstance(entry, str) else float(entry or 0)


def net(x, t, given, table=None):
    return x - torch.tensor([to_number(entry) for entry in unwrap_value(given)])[:, None]


SAMPLER = sk.Sampler(sk.Model(net, sk.Flow(), "velocity"), 3, "flow_sde")


def assert_same_policy(rollout):
    torch.testing.assert_close(SAMPLER.log_prob(rollout), rollout.log_prob, rtol=0, atol=1e-4)


@pytest.mark.parametrize("container", CONTAINER_FACTORIES)
@pytest.mark.parametrize("leaf", LEAF_FACTORIES)
def test_conditions_are_selected_with_samples_and_copied(leaf, container):
    given = LEAF_FACTORIES[leaf]()
    rollout = SAMPLER.rollout(SHAPE, cond={"given": CONTAINER_FACTORIES[container](given)}, seed=0)
    given[0] = given[3]
    for index in (slice(None), ORDER, [2, 2, 0], 1, torch.tensor([True, False, True, True])):
        assert_same_policy(rollout[index])
    assert_same_policy(rollout[ORDER][1:])


@pytest.mark.parametrize("container", CONTAINER_FACTORIES)
@pytest.mark.parametrize("leaf", ["tensor", "array", "strings", "captions"])
def test_guided_conditions_are_selected_with_samples(leaf, container):
    given, weight, table = LEAF_FACTORIES[leaf], torch.tensor([1.5, 2, 3, 4]), torch.ones(7, 2)
    other = given()[::-1] if leaf != "tensor" else -given()
    cond, uncond = (
        {"given": CONTAINER_FACTORIES[container](one), "table": table} for one in (given(), other)
    )
    options = {"cond": cond, "uncond": uncond, "guidance": weight, "seed": 0}
    rollout = SAMPLER.rollout(SHAPE, **options)
    torch.testing.assert_close(rollout.x, SAMPLER(SHAPE, **options))
    weight += 1
    other[0] = other[1]
    assert_same_policy(rollout[ORDER])


@pytest.mark.parametrize(
    "given",
    [(0, 1, 2, 3), list(torch.randn(4, 4, 2)), tuple(torch.randn(4, 3, 2))],
    ids=["a tuple of numbers", "as many tokens as samples", "a tuple of captions"],
)
def test_ambiguous_condition_raises_only_on_selection(given):
    rollout = SAMPLER.rollout(SHAPE, cond={"given": given}, seed=0)
    assert_same_policy(rollout)
    with pytest.raises(ValueError, match="The conditioning holds"):
        rollout[ORDER]


def test_rebinding_an_attribute_does_not_change_the_rollout():
    given = Record(torch.arange(4.0))
    rollout = SAMPLER.rollout(SHAPE, cond=given, seed=0)
    given.held = torch.zeros(4)
    assert_same_policy(rollout)


def test_run_copies_its_condition_and_image():
    cond, image, mask = torch.arange(4.0), torch.randn(SHAPE), torch.tensor([[0.0, 1.0]])
    options = {"cond": cond, "image": image, "mask": mask, "seed": 0}
    expected, run = SAMPLER(SHAPE, **options), SAMPLER.start(SHAPE, **options)
    for given in (cond, image, mask):
        given.zero_()
    torch.testing.assert_close(run.finish(), expected)


@pytest.mark.parametrize("leaf", ["array", "strings", "numbers and None", "captions"])
def test_batched_likelihood_slices_its_conditions(leaf):
    x, options = torch.randn(SHAPE), {"cond": Record(LEAF_FACTORIES[leaf]()), "steps": 6}
    whole, parts = (
        sk.log_likelihood(SAMPLER.model, x, batch_size=size, **options) for size in (None, 3)
    )
    torch.testing.assert_close(parts.log_prob, whole.log_prob, rtol=0, atol=1e-3)
