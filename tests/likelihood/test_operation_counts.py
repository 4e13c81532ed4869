"""The operations that a likelihood adds to each network call. The network is the identity."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import sdekern as sk
from sdekern._util import tensors
from sdekern.kernels import backends, launch
from sdekern.likelihood import control, probes

VECTORS, IMAGES = (4, 3072), (4, 3, 32, 32)


class OperationCounter(TorchDispatchMode):
    """Counts torch's operators and our kernels, and their operands of the state's size."""

    def __init__(self, size):
        super().__init__()
        self.size, self.counts = size, Counter()

    def record_launch(self, *operands):
        sizes = [leaf.numel() for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)]
        self.counts.update(launches=1, passes=sum(size // self.size for size in sizes))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not (operator.is_view or "empty" in operator.__name__ or "fresh" in operator.__name__):
            self.record_launch(args, result)
        return result

    def wrap_kernel(self, kernel):
        def run(*operands):
            with _disable_current_modes():
                launched = kernel(*operands)
            if launched:
                self.record_launch(operands)
            return launched

        return run


def count_operations_per_call(monkeypatch, shape, short, long, **options):
    """The difference between two solves, over the difference in their calls.

    `short` and `long` are (steps, the longest adaptive step).
    """
    model, x = sk.Model(lambda x, t: x, sk.VP(), "v"), torch.randn(shape)
    sk.log_likelihood(model, x, steps=short[0])  # probes the new model
    counter, backend, totals = OperationCounter(x.numel()), backends.NATIVE, []
    for name in ("step", "fill", "trace", "moments"):
        monkeypatch.setattr(backend, name, counter.wrap_kernel(getattr(backend, name)))
    # Under a dispatch mode the kernels would otherwise fall back to their torch definition.
    for module in (tensors, control, launch):
        monkeypatch.setattr(module, "is_eager", lambda: True)
    for steps, max_step_size in (short, long):
        monkeypatch.setattr(control, "MAX_PROBED_STEP_SIZE", max_step_size)
        counter.counts.clear()
        with counter:
            nfe = sk.log_likelihood(model, x, seed=0, steps=steps, **options).nfe
        totals.append((nfe, counter.counts["launches"], counter.counts["passes"]))
    calls, launches, passes = (b - a for a, b in zip(*totals, strict=True))
    assert calls >= 16 and calls % probes.PATTERN_COUNT == 0, (
        "a part of a period would count unevenly"
    )
    return launches / calls, passes / calls


@pytest.mark.parametrize(
    ("shape", "options"), [(VECTORS, {}), (IMAGES, {}), (IMAGES, {"hold_probes": True})]
)
def test_launch_count_of_a_fixed_grid_call(monkeypatch, shape, options):
    launches, passes = count_operations_per_call(
        monkeypatch, shape, (16, None), (32, None), **options
    )
    assert 4 <= launches <= 8 and 10 <= passes <= 20


@pytest.mark.parametrize("shape", [VECTORS, IMAGES])
def test_launch_count_of_an_adaptive_call(monkeypatch, shape):
    launches, passes = count_operations_per_call(monkeypatch, shape, (None, 0.3), (None, 0.177))
    assert 4 <= launches <= 8 and 10 <= passes <= 20


@pytest.mark.parametrize(
    ("shape", "device", "chunks"),
    [
        ((4096, 16), "meta", 1),
        ((4096, 16), "cpu", 4),
        ((16, 64), "cpu", 1),
        ((32, 3, 32, 32), "cpu", 3072),
    ],
)
def test_chunks_are_sized_for_the_device(shape, device, chunks):
    assert (
        sum(1 for _ in probes.ExactTrace(torch.empty(shape, device=device)).iterate_chunks())
        == chunks
    )
