"""Fingerprints of a network's weights, which survive a cast, and of its outputs.

Plan files and job records store these values, so their computation must not change.
"""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypedDict
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from .. import ops
from .._util.torch_private import get_local_parameters, list_modules
from .conditions import Condition
from .model import Model
from .probing import get_weight_stamp

SIZE = 16
_SAMPLE_COUNT = 32  # elements sampled from each parameter
_SMALL_WEIGHT = 0.01  # changes count relative to a weight, or to this if it is smaller
TOLERANCE = 0.005  # a cast to bfloat16 moves weights by 0.0017
# diffusers' fuse_qkv_projections adds copies of weights under these names.
_FUSED_COPY = re.compile(r"\battn\d?\.to_(qkv|kv|added_qkv)\.")
_QUANTIZED = re.compile(r"weight_scale|scale_weight")
# The rounding difference between devices, relative to the network's largest output.
_ROUNDING = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}
_TF32_ROUNDING = 5e-3


class Fingerprint(NamedTuple):
    """Random projections of sampled weights. Two differ by the weights' RMS relative change."""

    values: tuple[float, ...]
    tolerance: float

    def matches(self, values: Sequence[float], tolerance: float) -> bool:
        return math.dist(self.values, values) <= max(self.tolerance, tolerance) * math.sqrt(SIZE)


class _Offloaded(NamedTuple):
    source: Hashable
    load: Callable[[], Tensor]


# The stamps of a module's weights, and its fingerprint with and without LoRAs.
_CacheEntry = tuple[list[Hashable], dict[bool, Fingerprint | None]]
_cache: WeakKeyDictionary[nn.Module, _CacheEntry] = WeakKeyDictionary()
_first_values: WeakKeyDictionary[nn.Module, bytes] = WeakKeyDictionary()


def get_weight_fingerprint(module: nn.Module, with_loras: bool = True) -> Fingerprint | None:
    """Returns the weights' fingerprint, or None if they are absent, quantized or sharded.

    It is cached until a weight changes, so a repeated call neither launches nor synchronizes.
    """
    layers = list_modules([module])
    offloaded = dict(entry for layer in layers for entry in _list_offloaded(layer))
    stamps = [
        offloaded[id(weight)].source if id(weight) in offloaded else get_weight_stamp(weight)
        for layer in layers
        for weight in get_local_parameters(layer)
    ]
    if module not in _cache or _cache[module][0] != stamps:
        _cache[module] = stamps, {}
    fingerprints = _cache[module][1]
    if with_loras not in fingerprints:
        fingerprints[with_loras] = _compute_fingerprint(module, offloaded, with_loras)
    return fingerprints[with_loras]


def refresh_fingerprints(modules: Iterable[nn.Module], required: Iterable[nn.Module]) -> None:
    """Discard the cached fingerprints of modules whose GPU weights were written through `.data`.

    Such a write, as by `fuse_lora()`, increments no version. This reads the first value of each
    weight with one synchronization. It skips modules that have no fingerprint yet, unless they
    are `required`.
    """
    groups = defaultdict[tuple[nn.Module, torch.device], list[Tensor]](list)
    for module in dict.fromkeys([*required, *filter(_cache.__contains__, modules)]):
        for weight in (
            weight for layer in list_modules([module]) for weight in get_local_parameters(layer)
        ):
            if type(weight) is nn.Parameter and not weight.is_cpu and weight.data_ptr():
                first = weight.detach().as_strided((1,), (1,)).view(torch.uint8)
                groups[module, weight.device].append(first)
    if not groups:
        return
    chunks = list(map(torch.cat, groups.values()))
    on_host = torch.cat([chunk.to(chunks[0].device) for chunk in chunks]).cpu()
    values = defaultdict[nn.Module, bytes](bytes)
    for (module, _), chunk in zip(groups, on_host.split(list(map(len, chunks))), strict=True):
        values[module] += chunk.numpy().tobytes()
    for module, first_values in values.items():
        if _first_values.get(module) != first_values:
            _cache.pop(module, None)
            _first_values[module] = first_values


def _compute_fingerprint(
    module: nn.Module, offloaded: dict[int, _Offloaded], with_loras: bool
) -> Fingerprint | None:
    samples: list[Tensor] = []
    tolerance = TOLERANCE
    for name, parameter in module.named_parameters():
        if type(parameter) is not nn.Parameter or _QUANTIZED.search(name):
            return None
        if (
            parameter.numel()
            and not _FUSED_COPY.search(name)
            and (with_loras or ".lora_" not in name)
        ):
            weight = offloaded[id(parameter)].load() if id(parameter) in offloaded else parameter
            if weight.is_meta or not weight.is_floating_point():
                return None
            if weight.itemsize == 1:
                tolerance = max(tolerance, torch.finfo(weight.dtype).eps)
            sampled = weight.detach().flatten()[
                _get_sample_indices(weight.numel()).to(weight.device)
            ]
            samples.append(sampled.to(samples[0].device if samples else None, torch.float32))
    if not samples:
        return None
    values = np.arcsinh(np.array(torch.cat(samples).tolist()) / _SMALL_WEIGHT)
    projections = _generate_signs(len(values)) @ np.nan_to_num(values, posinf=0, neginf=0)
    return Fingerprint(tuple((projections / math.sqrt(len(values))).round(5).tolist()), tolerance)


def _list_offloaded(layer: nn.Module) -> Iterator[tuple[int, _Offloaded]]:
    """Yields the id and the source of each parameter that diffusers or accelerate has offloaded."""
    attributes = vars(layer)
    for hook in (
        attributes["_diffusers_hook"].hooks.values() if "_diffusers_hook" in attributes else ()
    ):
        if (group := getattr(hook, "group", None)) and group.offload_to_disk_path is not None:
            for weight, key in group.tensor_to_key.items():
                location = group.safetensors_file_path, key
                yield (
                    id(weight),
                    _Offloaded((id(weight), location), partial(_load_tensor, *location)),
                )
    outer = attributes.get("_hf_hook")
    for hook in getattr(outer, "hooks", [outer]) if outer else ():
        if getattr(hook, "offload", False):
            for name, weight in layer.named_parameters(recurse=hook.place_submodules):
                yield id(weight), _Offloaded(id(hook), partial(hook.weights_map.get, name))


def _load_tensor(path: str, key: str) -> Tensor:
    from safetensors import safe_open  # installed, since it wrote the file

    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def _get_sample_indices(size: int) -> Tensor:
    count = min(size, _SAMPLE_COUNT)
    # The square prevents all indices from falling in one column.
    indices = [(n * size // count + n * n % (size // count)) for n in range(count)]
    return torch.tensor(indices, device="cpu")


def _generate_signs(count: int) -> np.ndarray:
    """The signs come from a standard hash, because libraries may change their random numbers."""
    stream = hashlib.shake_128(b"sdekern weights").digest(count * SIZE // 8)
    return np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(count, SIZE).T * 2.0 - 1


class OutputFingerprint(TypedDict):
    values: list[float]
    tolerance: float


def compute_output_fingerprint(
    model: Model, shape: Sequence[int], device: torch.device | None = None, cond: Condition = None
) -> OutputFingerprint:
    """Returns the fingerprint of the outputs of two network calls on one sample of `shape`."""
    network = model.bind(1, cond, device=device)
    state_dtype, dtype, device = network.placement
    low, high = model.process.grid_range
    values: list[float] = []
    for step, fraction in enumerate((0.4, 0.6)):
        level = model.process.level_at(low * (high / low) ** fraction)
        z = ops.randn((1, *shape), seed=0, step=step, device=device)
        x = z * (level.alpha**2 / 4 + level.sigma**2) ** 0.5
        time = torch.full((1,), level.time, dtype=state_dtype, device=device)
        with torch.no_grad(), network.enter_evaluation_mode():
            out = network(x.to(dtype), time)[0].flatten().cpu().double()
        indices = torch.arange(16, device="cpu") * (len(out) - 1) // 15
        values += out[indices].nan_to_num(0, 0, 0).tolist()
    floor = _TF32_ROUNDING if device.type != "cpu" and dtype == torch.float32 else 0
    rounded = [float(f"{value:.9g}") for value in values]
    return {"values": rounded, "tolerance": max(_ROUNDING[dtype], floor)}


def outputs_match(
    first: OutputFingerprint, second: OutputFingerprint, tolerance: float = 0.0
) -> bool:
    expected, actual = np.array(first["values"]), np.array(second["values"])
    allowed = max(first["tolerance"], second["tolerance"], tolerance) * np.abs(expected).max()
    return expected.shape == actual.shape and bool(np.abs(expected - actual).max() <= allowed)
