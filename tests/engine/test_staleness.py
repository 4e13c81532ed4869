"""`Variables` detects the changes that a CUDA graph of a network would not replay."""

from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sdekern.model import Variables

CONTAINERS = {
    "array": np.zeros,
    "tensor": torch.zeros,
    "bfloat16 tensor": lambda size: torch.zeros(size, dtype=torch.bfloat16),
    "list": lambda size: [0.0] * size,
    "deque": lambda size: deque([0.0] * size),
    "dict": lambda size: dict.fromkeys(range(size), 0.0),
    "bytearray": bytearray,
}


@pytest.mark.parametrize("name", CONTAINERS)
@given(exponent=st.integers(0, 14), fraction=st.floats(0, 1), for_graph=st.booleans())
def test_an_edit_of_any_element_is_detected(name, exponent, fraction, for_graph):
    container = CONTAINERS[name](2**exponent)
    index = int(fraction * (len(container) - 1))
    variables = Variables(lambda x, t: x + container[index], follows_tensors=for_graph)
    assert not variables.has_changed()
    # A write through .data leaves a tensor's version counter unchanged.
    (container.data if isinstance(container, torch.Tensor) else container)[index] = 1
    assert variables.has_changed()


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net[1], "negative_slope", 0.5),
        lambda net: net[0].register_forward_hook(lambda module, inputs, output: 2 * output),
        lambda net: net.register_forward_pre_hook(lambda module, inputs: None),
    ],
)
def test_module_settings_and_hooks_are_tracked_for_graphs(change):
    net = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU())
    variables = Variables(net, follows_tensors=True)
    net.eval()
    assert not variables.has_changed()
    change(net)
    assert variables.has_changed()
