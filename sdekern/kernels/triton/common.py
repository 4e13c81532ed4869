"""Code shared by the Triton kernels. The unit of work is a vec4: four consecutive values.

Each set of compile-time constants costs the user one compilation, so dtypes and the presence of an
operand are run-time arguments: an operand is an address and a dtype code.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource

from ..._util.torch_private import current_device
from ..checks import FLOAT_DTYPES
from ..noise import Distribution, NoiseKey, convert_to_signed

INTERPRETED = bool(triton.knobs.runtime.interpret)
# The interpreter's cost is per program, so it gets fewer and larger ones.
VEC4_PER_PROGRAM = 4096 if INTERPRETED else 256
# One thread per vec4. Contraction is off, as in csrc/, so that all back ends round alike.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
# Code 0 is an absent operand.
DTYPE_CODES = {dtype: code for code, dtype in enumerate(FLOAT_DTYPES, 1)}
OPERAND_TYPES = ("i64",) * 2
KEY_TYPES = ("i64",) * 7
# A kernel can read a global only as a constexpr.
FLOAT32 = tl.constexpr(DTYPE_CODES[torch.float32])
FLOAT64 = tl.constexpr(DTYPE_CODES[torch.float64])
FLOAT16 = tl.constexpr(DTYPE_CODES[torch.float16])
BFLOAT16 = tl.constexpr(DTYPE_CODES[torch.bfloat16])
NORMAL = tl.constexpr(int(Distribution.NORMAL))
SIGNS = tl.constexpr(int(Distribution.SIGNS))


@cache
def compile_variant(
    device: int, kernel: Any, *constants: object, **types: object
) -> Callable[..., None]:
    """Returns a function of (program_count, arguments) that launches one variant of `kernel`.

    Arguments are int64 unless `types` names them, and the kernel's constants come last. Triton's
    launcher derives the variant from the arguments at every call, which costs more than the rest
    of a step.
    """
    if INTERPRETED:
        if device >= 0:
            raise RuntimeError(f"TRITON_INTERPRET=1 needs CPU tensors, got cuda:{device}.")
        return lambda program_count, arguments: kernel[(program_count,)](*arguments, *constants)

    values = dict(zip(kernel.arg_names[-len(constants) :], constants, strict=True))
    signature = dict.fromkeys(kernel.arg_names, "i64") | types | dict.fromkeys(values, "constexpr")
    with torch.cuda.device(device):
        compiled = triton.compile(ASTSource(kernel, signature, values), options=OPTIONS)
        run = compiled.run  # loads it on the current device
    get_stream = triton.runtime.driver.active.get_current_stream

    def launch_compiled(program_count: int, arguments: tuple[object, ...]) -> None:
        if current_device() != device:
            with torch.cuda.device(device):
                return launch_compiled(program_count, arguments)
        handles = (get_stream(device), compiled.function, compiled.packed_metadata)
        # The three Nones are the profiler hooks and their argument.
        run(program_count, 1, 1, *handles, None, None, None, *arguments, *constants)

    return launch_compiled


def get_arithmetic_type(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype == torch.float64 else tl.float32


def get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def pack_table(values: Tensor) -> tuple[int, int]:
    """The address and stride of one value for the batch, or one for each sample."""
    return values.data_ptr(), int(values.numel() > 1)


def pack_operand(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), DTYPE_CODES[tensor.dtype])


def count_programs(sample_count: int, sample_size: int) -> int:
    return -(-sample_count * ((sample_size + 3) // 4) // VEC4_PER_PROGRAM)


def pack_key(key: NoiseKey, step: int) -> tuple[int, ...]:
    """seed, seeds, seed_stride, first_id, ids, stream and step; a table is an address, or 0."""
    seed, ids, stream = key
    seeds = (convert_to_signed(seed), 0, 0) if isinstance(seed, int) else (0, *pack_table(seed))
    return (*seeds, *((ids, 0) if isinstance(ids, int) else (0, ids.data_ptr())), stream, step)


@triton.jit
def _load_or_default(
    default: tl.tensor, address: tl.tensor, index: tl.tensor, active: tl.tensor
) -> tl.tensor:
    """Loads from the int64 table at `address`, or returns `default` if the address is 0."""
    loaded = tl.load(
        _make_pointer(address, tl.int64) + index, mask=active & (address != 0), other=0
    )
    return tl.where(address != 0, loaded, default.to(tl.int64))


@triton.jit
def _select(index: tl.tensor, choices: tl.tuple) -> tl.tensor:
    a, b, c, d = choices
    return tl.where(index < 2, tl.where(index == 0, a, b), tl.where(index == 2, c, d))


@triton.jit
def _compute_normal_pair(radius_word: tl.tensor, angle_word: tl.tensor) -> tl.tuple:
    uniform = ((radius_word >> 1).to(tl.float32) + 0.5) * 4.656612873077393e-10  # 2^-31
    radius = tl.sqrt(-2.0 * tl.log(uniform))
    angle = angle_word.to(tl.int32, bitcast=True).to(tl.float32) * 1.4629180792671596e-09  # 2π/2^32
    return radius * tl.cos(angle), radius * tl.sin(angle)


@triton.jit
def _draw(
    DISTRIBUTION: tl.constexpr, key: tl.tuple, probe: tl.tensor, position: tl.tuple
) -> tl.tensor:
    """Random numbers for a column of vec4 indices, broadcast along `lane`."""
    seed, seeds, seed_stride, first_id, ids, stream, step = key
    sample, active, vec4, lane = position
    seed = _load_or_default(seed, seeds, sample * seed_stride, active)
    sample_id = _load_or_default(first_id + sample, ids, sample, active)
    block = vec4 >> 5 if DISTRIBUTION == SIGNS else vec4
    zero = (block * 0 + sample * 0).to(tl.uint32)
    words = tl.philox(
        seed,
        zero + block.to(tl.uint32),
        zero + step.to(tl.uint32),
        zero + sample_id.to(tl.uint32),
        zero + ((sample_id >> 32 << 16) | (stream + probe)).to(tl.uint32),
    )
    if DISTRIBUTION == SIGNS:
        shift = ((vec4 & 7) * 4 + lane).to(tl.uint32)
        numbers = 1.0 - 2.0 * (_select((vec4 >> 3) & 3, words) >> shift & 1).to(tl.float32)
    elif DISTRIBUTION == NORMAL:
        numbers = _select(
            lane,
            _compute_normal_pair(words[0], words[1]) + _compute_normal_pair(words[2], words[3]),
        )
    else:
        numbers = (_select(lane, words) >> 8).to(tl.float32) * 5.960464477539063e-08  # 2^-24
    return numbers


@triton.jit
def _load_mask_signs(
    address: tl.tensor, vec4: tl.tensor, lane: tl.tensor, sample_size: tl.tensor
) -> tl.tensor:
    word = _load_or_default(vec4 * 0, address, vec4 >> 4, vec4 * 4 < sample_size)
    return 1.0 - 2.0 * (word >> ((vec4 & 15) * 4 + lane) & 1).to(tl.float32)


@triton.jit
def _locate(
    sample_count: tl.tensor, sample_size: tl.tensor, ALIGNED: tl.constexpr, VEC4_COUNT: tl.constexpr
) -> tl.tuple:
    """The indices, offsets and masks of this program, as a matrix with one vec4 a row."""
    index = (tl.program_id(0).to(tl.int64) * VEC4_COUNT + tl.arange(0, VEC4_COUNT))[:, None]
    lane = tl.arange(0, 4)[None, :]
    vec4_count = (sample_size + 3) // 4
    sample, vec4 = index // vec4_count, index % vec4_count
    active = index < sample_count * vec4_count
    if ALIGNED:
        # In this form the compiler can prove that a vec4 is one vector load.
        offset, mask = index * 4 + lane, active
    else:
        offset, mask = (
            sample * sample_size + vec4 * 4 + lane,
            active & (vec4 * 4 + lane < sample_size),
        )
    return sample, vec4, lane, active, (offset, mask)


@triton.jit
def _make_pointer(
    address: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr = False
) -> tl.tensor:
    pointer = address.to(tl.int64).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    if pointer.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    tl.store(pointer, value.to(pointer.dtype.element_ty), mask=mask)


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    value = tl.load(pointer, mask=mask, other=0.0)
    if pointer.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    return value.to(REAL)


@triton.jit
def _read(
    operand: tl.tuple, access: tl.tuple, REAL: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """`access` is the offsets and their mask. An absent operand reads as zeros."""
    address, dtype_code = operand
    offset, mask = access
    value = _load(
        _make_pointer(address, tl.float32, ALIGNED) + offset, mask & (dtype_code == FLOAT32), REAL
    )
    if dtype_code == FLOAT16:
        value = _load(_make_pointer(address, tl.float16, ALIGNED) + offset, mask, REAL)
    elif dtype_code == BFLOAT16:
        value = _load(_make_pointer(address, tl.bfloat16, ALIGNED) + offset, mask, REAL)
    elif dtype_code == FLOAT64:
        value = _load(_make_pointer(address, tl.float64, ALIGNED) + offset, mask, REAL)
    return value


@triton.jit
def _write(operand: tl.tuple, value: tl.tensor, access: tl.tuple, ALIGNED: tl.constexpr) -> None:
    address, dtype_code = operand
    offset, mask = access
    if dtype_code == FLOAT32:
        _store(_make_pointer(address, tl.float32, ALIGNED) + offset, value, mask)
    elif dtype_code == FLOAT16:
        _store(_make_pointer(address, tl.float16, ALIGNED) + offset, value, mask)
    elif dtype_code == BFLOAT16:
        _store(_make_pointer(address, tl.bfloat16, ALIGNED) + offset, value, mask)
    elif dtype_code == FLOAT64:
        _store(_make_pointer(address, tl.float64, ALIGNED) + offset, value, mask)
