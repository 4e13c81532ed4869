"""How many Triton variants a user may have to compile. Nothing is compiled or launched here."""

import itertools
from collections import Counter

import pytest
import torch

import sdekern as sk
from sdekern import kernels
from sdekern.kernels import backends, launch
from sdekern.kernels.checks import FLOAT_DTYPES

pytest.importorskip("triton")
from sdekern.kernels import triton as triton_backend
from sdekern.kernels.triton import common


@pytest.fixture
def variants(monkeypatch):
    requested = set()

    def record_variant(device, kernel, *constants, **types):
        requested.add((kernel.__name__, *constants, *types.values()))
        return lambda programs, arguments: None

    monkeypatch.setattr(common, "compile_variant", record_variant)
    return requested


def test_all_operands_together_need_58(variants):
    backend, ids = triton_backend.TritonBackend(), torch.arange(2, device="cuda")
    memories = [torch.empty(2000, dtype=dtype, device="cuda") for dtype in FLOAT_DTYPES]
    layouts = [(0, 4), (1, 4), (0, 3), (0, 64), (0, 65), (0, 400), (1, 400)]
    keys = itertools.cycle([(1, 0, 0), (ids, 16, 1), (2**63, ids, 256), (ids, ids, 0)])
    table = torch.empty(5, 101, dtype=torch.float64, device="cuda")
    total, sums = table[0, :2], table[:, :2]
    for pair, (start, size), history in itertools.product(
        itertools.product(memories, repeat=2), layouts, [0, 1, 4, 5, 7, kernels.MAX_HISTORY]
    ):
        x, other = (memory[start : start + 2 * size].view(2, size) for memory in pair)
        buffers, outputs = [other] * history, [x, *[other] * (history % 4)]
        coefficients = kernels.pack_coefficients(
            [(1,) * (4 + history)] * len(outputs), clamp=(1, 1, history % 2)
        )
        table = table[:2, : len(coefficients)]
        backend.step(coefficients, x, other, outputs, buffers, other, next(keys))
        backend.step(table, x, other, outputs, buffers, None, None)
        backend.fill(x, False, history % 3, next(keys), history, ids if history % 2 else None)
        backend.trace(
            total, x[None], total if history else 0.5, next(keys), history, None, None, True
        )
        backend.moments(sums, table, x, other, outputs, buffers)
    assert Counter(name for name, *_ in variants) == {
        "step_kernel": 16,
        "fill_kernel": 6,
        "trace_kernel": 12,
        "moments_kernel": 24,
    }


def test_a_first_run_of_any_solver_needs_9(variants, monkeypatch):
    backend, device = triton_backend.TritonBackend(), torch.device("cuda", 0)
    monkeypatch.setattr(backends, "_selected", {("triton", device): backend})
    monkeypatch.setattr(launch, "_fast_paths", {})
    monkeypatch.setattr(kernels, "all_finite", lambda x: True)
    for elements in backends._SELF_TEST_SIZES:
        backends._run_all_kernels(backend, device, elements)
    assert len(variants) == 8
    cond = torch.zeros(2, 8, device=device)
    options = {"steps": 6, "seed": 0, "cond": cond, "uncond": cond, "guidance": 2.0}
    for solver in sk.solvers.NAMED:
        process = sk.Flow() if "flow" in solver else sk.VE() if "ve_" in solver else sk.VP()
        model = sk.Model(
            lambda x, t, cond: x, process, "velocity", dtype=torch.float16, device=device
        )
        sk.sample(model, cond.shape, solver=solver, backend="triton", **options)
    assert len(variants) == 9


def test_fma_contraction_is_disabled(monkeypatch):
    """Triton's default for this changes from one release to the next."""

    def raise_option(source, options):
        raise InterruptedError(options.get("enable_fp_fusion"))

    monkeypatch.setattr("triton.compile", raise_option)
    monkeypatch.setattr(common, "compile_variant", common.compile_variant.__wrapped__)
    with pytest.raises(InterruptedError, match="False"):
        triton_backend.TritonBackend().fill(
            torch.empty(1, 2, 4, device="cuda"), True, 0, (1, 0, 0), 0, None
        )
