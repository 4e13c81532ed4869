"""The validation that precedes a Triton launch on the fast path."""

import math

import pytest
import torch

from sdekern import kernels
from sdekern.kernels import MAX_HISTORY, MAX_OUTPUTS, launch, pack_coefficients
from sdekern.kernels.backends import NATIVE
from sdekern.kernels.checks import FLOAT_DTYPES
from tests.support import GPU

pytest.importorskip("triton")
from sdekern.kernels.triton import TritonBackend, common

DEVICE = "cuda" if GPU else "cpu"
COEFFICIENTS = pack_coefficients([(1.0, 2.0, 0, 0)])
MEMORY = torch.zeros(40)
X, OUT, Y = MEMORY[:8].view(2, 4), MEMORY[8:16].view(2, 4), MEMORY[16:24].view(2, 4)
VALID = {
    "coefficients": COEFFICIENTS,
    "x": X,
    "out": OUT,
    "outputs": [Y],
    "history": [],
    "uncond": None,
    "key": None,
}
IMAGE = torch.zeros(2, 3, 2, 2).to(memory_format=torch.channels_last)
IMAGES = {"x": IMAGE, "out": IMAGE, "outputs": [IMAGE]}
ACCEPTED = {
    "in index": {"outputs": [X]},
    "channels last": IMAGES,
    "mixed dtypes": {"outputs": [Y.half()]},
    "guidance": {"uncond": OUT},
    "per-sample coefficients": {
        "coefficients": torch.tensor([COEFFICIENTS, COEFFICIENTS], dtype=torch.float64)
    },
    "the last seed and ids": {"key": (2**64 - 1, 2**48 - 2, 0)},
    "seeds and ids in tensors": {"key": (torch.arange(2), torch.arange(2), 0)},
}
REJECTED = {
    "no output of the network": {"out": None},
    "another shape": {"out": OUT.view(4, 2)},
    "another order": {"out": OUT.view(4, 2).T},
    "integers": {"out": OUT.int()},
    "sparse": {"out": OUT.to_sparse()},
    "a gradient": {"uncond": OUT.clone().requires_grad_()},
    "a subclass": {"out": torch.nn.Parameter(OUT, requires_grad=False)},
    "the negative bit": {"out": torch._neg_view(OUT)},
    "no memory": {"out": torch.empty(3, 4, device="meta")[1:]},
    "a partial overlap": {"outputs": [MEMORY[1:9].view(2, 4)]},
    "a narrower view": {"outputs": [MEMORY[:4].view(torch.float16).view(2, 4)]},
    "one output twice": {"coefficients": pack_coefficients([(1, 2, 0, 0)] * 2), "outputs": [X, X]},
    "no outputs": {"coefficients": pack_coefficients([]), "outputs": []},
    "too few coefficients": {"coefficients": COEFFICIENTS[:-1]},
    "NaN": {"coefficients": (math.nan, *COEFFICIENTS[1:])},
    "too large for float32": {"coefficients": (*COEFFICIENTS[:-1], 1e39)},
    "a negative step": {"coefficients": pack_coefficients([(1, 2, 0, 0)], step=-1)},
    "a table for another batch size": {
        "coefficients": torch.tensor([COEFFICIENTS] * 3, dtype=torch.float64)
    },
    "a float32 table": {"coefficients": torch.tensor(COEFFICIENTS)},
    "noise in channels last": IMAGES | {"key": (0, 0, 0)},
    "a negative seed": {"key": (-1, 0, 0)},
    "ids past the last": {"key": (0, 2**48 - 1, 0)},
    "too few ids": {"key": (0, torch.arange(1), 0)},
}


@pytest.mark.parametrize("case", ACCEPTED | REJECTED)
def test_only_valid_dense_operands_are_launched(monkeypatch, case):
    launches, backend = [], TritonBackend(NATIVE.validators)
    monkeypatch.setattr(
        common, "compile_variant", lambda *_, **__: lambda *arguments: launches.append(arguments)
    )
    operands = VALID | (ACCEPTED | REJECTED)[case]
    assert backend.fast_path.step(*operands.values()) == bool(launches) == (case in ACCEPTED)


def test_there_is_no_fast_path_without_the_extension():
    assert TritonBackend(None).fast_path is None


def test_operands_of_a_cached_signature_may_change_shape_and_address():
    def check(x):
        (y,) = kernels.step(COEFFICIENTS, x, x, [torch.empty_like(x)], backend="triton")
        assert torch.equal(y, x + 2 * x)

    memory = torch.randn(65, device=DEVICE)
    for x in (memory[:64].view(2, 32), memory[1:].view(2, 32), memory[:63].view(9, 7)):
        check(x)


@pytest.mark.parametrize("state", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("history", "outputs"), [(0, 1), (4, 2), (5, 3), (MAX_HISTORY, MAX_OUTPUTS)]
)
def test_a_repeated_step_skips_python_validation_and_is_correct(
    monkeypatch, state, history, outputs
):
    def mixed(count):
        return [torch.randn(2, 6).to(DEVICE, FLOAT_DTYPES[n % 4]) for n in range(count)]

    x, (uncond, out, *buffers) = torch.randn(2, 6, dtype=state, device=DEVICE), mixed(2 + history)
    output_weights = torch.randn(outputs, 4 + history, dtype=torch.float64).tolist()
    coefficients = pack_coefficients(output_weights, guidance=1.3, clamp=(0.9, 0.1, 0.7), step=5)

    def run(backend):
        targets = [torch.empty_like(x) for _ in range(outputs)]
        return kernels.step(coefficients, x, out, targets, buffers, uncond, None, backend)

    expected, _ = run("torch"), run("triton")
    monkeypatch.delattr(launch, "_validate_and_step")
    tolerance = 100 * torch.finfo(state).eps
    torch.testing.assert_close(run("triton"), expected, rtol=tolerance, atol=tolerance)
