"""Selects and verifies the back end for a device, and runs it on base tensors of any layout."""

import os
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._util.tensors import get_float64_device, is_capturing
from .layout import StepOperands, TraceOperands, pack_coefficients
from .noise import Distribution, NoiseKey, Stream
from .overlap import check_writable
from .torch_backend import TorchBackend

NAMES = ("cpu", "cuda", "triton", "torch")
BACKEND_VARIABLE = "SDEKERN_BACKEND"
SELF_TEST_TOLERANCE = 2e-5
# Elements per sample. The GPU back ends have separate code for long, aligned samples.
_SELF_TEST_SIZES = (131, 3072)
_CHANNELS_LAST_BY_NDIM = {4: torch.channels_last, 5: torch.channels_last_3d}
# The C++ extension, or None in an installation that had no compiler.
NATIVE: Any = find_spec(f"{__package__}._cpu") and import_module(f"{__package__}._cpu")
INSTALL_HINTS = {
    "cpu": "Install a C++ compiler (g++ or clang++), then reinstall sdekern.",
    "cuda": "Put nvcc and a C++ compiler on PATH, then reinstall sdekern.",
    "triton": "Install a CUDA or ROCm build of torch, which includes it.",
}

_Value = TypeVar("_Value")


class BackendError(RuntimeError):
    """A back end is not installed, does not support the device, or failed its self-test."""


# Every back end has the attributes of the reference implementation.
Backend = TorchBackend
_selected: dict[tuple[str | None, torch.device], Backend] = {}


def require_extension(purpose: str) -> Any:
    """The C++ extension. If it is missing, raises a BackendError that names `purpose`."""
    if not NATIVE:
        raise BackendError(f"{purpose} needs sdekern's C++ extension. {INSTALL_HINTS['cpu']}")
    return NATIVE


def select(device: torch.device, name: str | None = None) -> Backend:
    """The back end `name`, else the one in SDEKERN_BACKEND, else the first that works."""
    name = name or os.environ.get(BACKEND_VARIABLE) or None
    backend = _selected.get((name, device))
    if backend is None:
        backend = load(name, device) if name else _load_first_working(device)
        # The self-test cannot run during a capture, so it is left to a later call.
        if not is_capturing(device):
            _selected[name, device] = backend
    return backend


def get_backend_names(device: torch.device) -> tuple[str, ...]:
    """The names of the back ends that support `device`, in order of preference."""
    if device.type == "cuda":
        return ("triton", "torch") if torch.version.hip else ("cuda", "triton", "torch")
    return ("cpu", "torch") if device.type == "cpu" else ("torch",)


def load(name: str, device: torch.device) -> Backend:
    """Imports a back end for a device, and on a GPU compares it with the `torch` back end."""
    if name not in NAMES:
        raise ValueError(f"Unknown back end {name!r}. Set backend to one of {', '.join(NAMES)}.")
    try:
        backend = _import_backend(name)
    except ImportError as error:
        message = f"The {name} back end is not installed ({error}). {INSTALL_HINTS[name]}"
        raise BackendError(message) from error
    interpreted = backend.description.endswith("interpreted")
    if name not in get_backend_names(device) and not (interpreted and device.type == "cpu"):
        hint = " Set TRITON_INTERPRET=1 to interpret it there." if name == "triton" else ""
        raise BackendError(f"The {name} back end cannot run on device {device}.{hint}")
    if device.type == "cuda" and name != "torch" and not is_capturing(device):
        try:
            compare_with_torch(backend, device)
        except Exception as error:
            raise BackendError(f"The {name} back end failed on {device}: {error}") from error
    return backend


def _load_first_working(device: torch.device) -> Backend:
    *preferred, fallback = get_backend_names(device)
    for name in preferred:
        try:
            return load(name, device)
        except BackendError as error:
            # A native module is expected to be missing in an installation without a compiler.
            if name == "triton" or not isinstance(error.__cause__, ModuleNotFoundError):
                warnings.warn(f"{error} Using the next back end.", RuntimeWarning, stacklevel=2)
    return load(fallback, device)


@cache
def _import_backend(name: str) -> Backend:
    if name == "triton":
        from .triton import TritonBackend

        return cast(Backend, TritonBackend(NATIVE and NATIVE.validators))
    if name == "torch":
        return TorchBackend()
    module = import_module(f"{__package__}._{name}")
    vars(module).update(name=name, fast_path=module)
    return cast(Backend, module)


def compare_with_torch(backend: Backend, device: torch.device) -> float:
    """Returns the maximum difference from the `torch` back end, and raises if it is too large."""
    with torch.no_grad():
        actual, expected = (
            torch.cat([_run_all_kernels(kernels, device, size) for size in _SELF_TEST_SIZES])
            for kernels in (backend, TorchBackend())
        )
    difference = float((actual - expected).abs().max())
    if not difference <= SELF_TEST_TOLERANCE:
        raise RuntimeError(f"its results differ from the torch back end's by {difference:.3g}.")
    return difference


def _run_all_kernels(backend: Backend, device: torch.device, sample_size: int) -> Tensor:
    # Deterministic inputs, so that the user's generator does not advance.
    inputs = torch.arange(12 * sample_size, dtype=torch.float32, device=device).sin().view(4, 3, -1)
    x, out, uncond, buffer = (tensor.clone() for tensor in inputs)
    weights = [(0.9, -0.3, 0.2, 0.5, 0.1), (0.0, 0.4, 1.0, 0.0, -0.7)]
    coefficients = pack_coefficients(weights, guidance=1.5, clamp=(1.1, -0.4, 0.8), step=3)
    table = torch.tensor(
        pack_coefficients([*weights, weights[0]]), dtype=torch.float64, device=device
    )
    key = (2**40 + 5, 7, Stream.FIRST_PROBE)
    sign_mask = torch.arange(-(-sample_size // 64), device=device) * 0x123456789ABCDEF
    outputs = [torch.zeros_like(x), torch.zeros_like(x)]
    signs = torch.zeros_like(inputs)
    terms = torch.zeros_like(x)
    total, sums = (torch.zeros(size, dtype=torch.float64, device=device) for size in (3, (5, 3)))
    _check_launched(
        backend.step(coefficients, x, out.half(), outputs, [buffer], uncond, key)
        and backend.fill(signs, True, int(Distribution.SIGNS), key, 3, sign_mask)
        and backend.trace(total, inputs, 0.5, key, 3, sign_mask, terms, True)
        and backend.moments(sums, table, x, out, [buffer], [buffer])
    )
    results = (*outputs, signs, total, terms, buffer, sums / sample_size)
    return torch.cat([result.flatten().double() for result in results])


def make_dense(
    value: _Value, memory_format: torch.memory_format = torch.contiguous_format
) -> _Value:
    """A base tensor whose memory contains the values of `value` in `memory_format`.

    It is copied only if necessary. Anything but a strided tensor is returned unchanged.
    """
    tensor: Any = value
    if not isinstance(value, Tensor) or tensor.layout is not torch.strided:
        return tensor
    if type(tensor) is not Tensor or tensor.requires_grad or tensor.is_neg():
        tensor = tensor.detach().as_subclass(Tensor).resolve_neg()
    if not tensor.is_contiguous(memory_format=memory_format):
        return tensor.contiguous(memory_format=memory_format)
    # Autograd's zero tensors have no storage, so the address of a view of one is its offset.
    address = tensor.data_ptr()
    has_storage = address and address != tensor.storage_offset() * tensor.itemsize
    return tensor if has_storage and address % tensor.itemsize == 0 else tensor.clone()


def choose_memory_format(x: Tensor, key: NoiseKey | None) -> torch.memory_format:
    """Keeps channels-last unless there is noise, which is indexed in contiguous order."""
    candidate = None if key or x.is_contiguous() else _CHANNELS_LAST_BY_NDIM.get(x.ndim)
    if candidate and x.is_contiguous(memory_format=candidate):
        return candidate
    return torch.contiguous_format


def run_step(operands: StepOperands, backend: str | None, sums: Tensor | None = None) -> None:
    """Runs `step`, or `moments` if there are `sums`, on dense copies of the operands if needed."""
    coefficients, x, out, outputs, history, uncond, key = operands
    for index, output in enumerate(outputs):
        check_writable("out", output, operands.inputs, allow_in_place=True)
        check_writable("out", output, outputs[:index], allow_in_place=False)
    if not isinstance(coefficients, Tensor):
        coefficients = tuple(map(float, coefficients))
    elif (
        sums is None
        and coefficients.is_cpu
        and not x.is_cpu
        and coefficients.numel() == coefficients.shape[-1]
    ):
        coefficients = tuple(make_dense(coefficients).flatten().tolist())
    else:
        coefficients = make_dense(coefficients.to(get_float64_device(x)))

    memory_format = choose_memory_format(x, key) if sums is None else torch.contiguous_format
    x, out, *history = (make_dense(tensor, memory_format) for tensor in (x, out, *history))
    uncond = make_dense(uncond, memory_format)
    targets = [make_dense(output, memory_format) for output in outputs]
    kernels = select(x.device, backend)
    if sums is None:
        key = key and _make_dense_key(key)
        _check_launched(kernels.step(coefficients, x, out, targets, history, uncond, key))
    elif x.numel():
        _check_launched(kernels.moments(sums, cast(Tensor, coefficients), x, out, targets, history))
    else:
        sums.zero_()
    _copy_to_outputs(outputs, targets)


def run_fill(
    target: Tensor,
    stacked: bool,
    distribution: int,
    key: NoiseKey,
    step: int,
    sign_mask: Tensor | None,
    backend: str | None,
) -> None:
    kernels = select(target.device, backend)
    _check_launched(
        kernels.fill(target, stacked, distribution, _make_dense_key(key), step, sign_mask)
    )


def run_trace(operands: TraceOperands, backend: str | None) -> None:
    total, products, weight = operands.total, operands.products, operands.weight
    check_writable("total", total, [products], allow_in_place=False)
    dense = operands._replace(
        total=make_dense(total),
        products=make_dense(products),
        weight=make_dense(weight.to(total)) if isinstance(weight, Tensor) else weight,
        key=_make_dense_key(operands.key),
    )
    _check_launched(select(total.device, backend).trace(*dense))
    _copy_to_outputs([total], [dense.total])


def _make_dense_key(key: NoiseKey) -> NoiseKey:
    seed, ids, stream = key
    return make_dense(seed), make_dense(ids), stream


def _copy_to_outputs(outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for output, target in zip(outputs, targets, strict=True):
        if target.data_ptr() != output.data_ptr():
            output.copy_(target)


def _check_launched(launched: bool) -> None:
    if not launched:
        raise RuntimeError("A kernel rejected valid operands. Please report this bug.")
