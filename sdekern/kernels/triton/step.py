"""The Triton step kernel and its launcher."""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from operator import attrgetter, itemgetter, or_

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..layout import (
    FIRST_HISTORY,
    HEADER_SIZE,
    MAX_HISTORY,
    MAX_OUTPUTS,
    STEP,
    Coefficients,
    count_coefficients,
)
from ..noise import NoiseKey
from . import common
from .common import NORMAL, _draw, _locate, _make_pointer, _read, _write

# An absent history buffer takes registers too, so there are variants for this many and for all.
SMALL_HISTORY_CAPACITY = 4
MAX_CACHED_SIGNATURES = 256
# The dtype codes of all operands are packed into one integer.
DTYPE_CODE_BITS = 3
_NO_NOISE = (0, 0, 0, 0, 0, -1, 0)
_get_address = Tensor.data_ptr
_get_dtype = attrgetter("dtype")
# A kernel can read a global only as a constexpr.
GUIDANCE = tl.constexpr(layout.GUIDANCE)
CLAMP_X = tl.constexpr(layout.CLAMP_X)
CLAMP_OUT = tl.constexpr(layout.CLAMP_OUT)
BOUND = tl.constexpr(layout.BOUND)
STEP_INDEX = tl.constexpr(STEP)
FIRST_WEIGHT = tl.constexpr(HEADER_SIZE)
OUTPUT_CAPACITY = tl.constexpr(MAX_OUTPUTS)
CODE_BITS = tl.constexpr(DTYPE_CODE_BITS)
CODE_MASK = tl.constexpr((1 << DTYPE_CODE_BITS) - 1)


@triton.jit
def _load_coefficient(
    values: tl.tuple, source: tl.tuple, INDEX: tl.constexpr, REAL: tl.constexpr
) -> tl.tensor:
    """Entry INDEX of `values`, or if that is empty of the table at (pointer, mask) `source`."""
    if len(values) == 0:
        return tl.load(source[0] + INDEX, mask=source[1], other=0.0).to(REAL)
    else:
        return tl.full((), values[INDEX], REAL)


@triton.jit
def _get_operand(operands: tl.tuple, dtype_codes: tl.tensor, INDEX: tl.constexpr) -> tl.tuple:
    return operands[INDEX], (dtype_codes.to(tl.int64) >> (CODE_BITS * INDEX)) & CODE_MASK


@triton.jit
def step_kernel(
    values: tl.tuple,
    table: tl.int64,
    operands: tl.tuple,
    sizes: tl.tuple,
    key: tl.tuple,
    REAL: tl.constexpr,
    ALIGNED: tl.constexpr,
    VEC4_COUNT: tl.constexpr,
) -> None:
    """`operands` are x, out, uncond, the history and the outputs. A negative stream means no noise.

    `values` has a weight for every history buffer and output, present or not. If it is empty, the
    coefficients are at the address `table`, with `weight_count` weights per output.
    """
    dtype_codes, table_stride, weight_count, batch_size, sample_size = sizes
    seed, seeds, seed_stride, first_id, ids, stream, step = key
    sample, vec4, lane, active, access = _locate(batch_size, sample_size, ALIGNED, VEC4_COUNT)
    header = _make_pointer(table, tl.float64) + sample * table_stride
    if len(values) == 0:
        step = tl.load(header + STEP_INDEX, mask=active, other=0.0).to(tl.int64)

    # Every input is read before any output is written, since they may be the same tensors.
    x = _read(_get_operand(operands, dtype_codes, 0), access, REAL, ALIGNED)
    out = _read(_get_operand(operands, dtype_codes, 1), access, REAL, ALIGNED)
    uncond = _read(_get_operand(operands, dtype_codes, 2), access, REAL, ALIGNED)
    history = ()
    for buffer in tl.static_range(3, len(operands) - OUTPUT_CAPACITY):
        value = _read(_get_operand(operands, dtype_codes, buffer), access, REAL, ALIGNED)
        history = history + (value,)  # type: ignore[assignment]  # noqa: RUF005

    z = tl.zeros((VEC4_COUNT, 4), REAL)
    if stream >= 0:
        step_key = (seed, seeds, seed_stride, first_id, ids, stream, step)
        z = _draw(NORMAL, step_key, 0, (sample, active, vec4, lane)).to(REAL)
    if operands[2] != 0:
        out = uncond + _load_coefficient(values, (header, active), GUIDANCE, REAL) * (out - uncond)
    bound = _load_coefficient(values, (header, active), BOUND, REAL)
    clamped = _load_coefficient(values, (header, active), CLAMP_X, REAL) * x
    clamped += _load_coefficient(values, (header, active), CLAMP_OUT, REAL) * out
    # Comparisons rather than minimum and maximum, which would swallow a NaN.
    clamped = tl.where(clamped > bound, bound, tl.where(clamped < -bound, -bound, clamped))

    terms = (x, out, tl.where(bound > 0, clamped, 0.0), z) + history  # noqa: RUF005
    for j in tl.static_range(OUTPUT_CAPACITY):
        output = _get_operand(operands, dtype_codes, 3 + len(history) + j)
        if output[0] != 0:
            # A table has no weights for absent buffers, but is indexed like `values`.
            weights = header + j * (weight_count - len(terms))
            total = tl.zeros((VEC4_COUNT, 4), REAL)
            for i in tl.static_range(len(terms)):
                source = (weights, active & (i < weight_count))
                total += terms[i] * _load_coefficient(
                    values, source, FIRST_WEIGHT + j * len(terms) + i, REAL
                )
            _write(output, total, access, ALIGNED)


class StepLauncher:
    """Launches `step_kernel`, and caches what depends only on the operands' count and dtypes."""

    def __init__(self) -> None:
        self._get_signature = lru_cache(MAX_CACHED_SIGNATURES)(_Signature)

    def launch(
        self,
        coefficients: Coefficients,
        x: Tensor,
        out: Tensor,
        outputs: Sequence[Tensor],
        history: Sequence[Tensor],
        uncond: Tensor | None,
        key: NoiseKey | None,
    ) -> bool:
        element_count = x.numel()
        if not element_count:
            return True
        operands = (x, out, *history, *outputs, *(() if uncond is None else (uncond,)))
        dtypes = tuple(map(_get_dtype, operands))
        by_value = isinstance(coefficients, tuple)
        signature = self._get_signature(
            x.get_device(), dtypes, len(history), len(outputs), by_value
        )
        if isinstance(coefficients, tuple):
            values = signature.pad_coefficients(coefficients) + signature.absent_weights
            table, table_stride, step = 0, 0, int(coefficients[STEP])
        else:
            count = signature.coefficient_count
            table_stride = count if coefficients.numel() > count else 0
            values, table, step = (), coefficients.data_ptr(), 0
        # Without per-sample values the batch is one long sample, so that loads stay aligned.
        batch_size = x.shape[0] if (key or table_stride) and x.ndim else 1
        sample_size = element_count // batch_size
        addresses = [*map(_get_address, operands), 0]
        aligned = not (reduce(or_, addresses) & 15 or sample_size & 3)
        launch = signature.launchers.get(aligned) or signature.compile_launcher(aligned)
        sizes = (
            signature.dtype_codes,
            table_stride,
            signature.weight_count,
            batch_size,
            sample_size,
        )
        key_arguments = common.pack_key(key, step) if key else _NO_NOISE
        arguments = (values, table, signature.pad_addresses(addresses), sizes, key_arguments)
        launch(common.count_programs(batch_size, sample_size), arguments)
        return True


class _Signature:
    """Maps the operands (x, out, *history, *outputs, uncond if any) to the kernel's arguments."""

    def __init__(
        self,
        device: int,
        dtypes: tuple[torch.dtype, ...],
        history_count: int,
        output_count: int,
        by_value: bool,
    ) -> None:
        self.coefficient_count = count_coefficients(output_count, history_count)
        self.weight_count = FIRST_HISTORY + history_count
        capacity = (
            SMALL_HISTORY_CAPACITY if history_count <= SMALL_HISTORY_CAPACITY else MAX_HISTORY
        )

        # Index -1 selects the address 0 of an absent operand.
        first_output = 2 + history_count
        uncond_index = first_output + output_count
        indices = [0, 1, uncond_index if uncond_index < len(dtypes) else -1]
        indices += [2 + i if i < history_count else -1 for i in range(capacity)]
        indices += [first_output + j if j < output_count else -1 for j in range(MAX_OUTPUTS)]
        self.pad_addresses = itemgetter(*indices)
        codes = [0 if index < 0 else common.DTYPE_CODES[dtypes[index]] for index in indices]
        # The spare sign bit keeps it out of [2^31, 2^32), which the interpreter shifts as int32.
        self.dtype_codes = sum(code << DTYPE_CODE_BITS * n for n, code in enumerate(codes)) - (
            1 << 63
        )

        # An absent buffer reads as zeros, so any finite number serves as its weight.
        columns = [i % self.weight_count for i in range(FIRST_HISTORY + capacity)]
        weights = [
            HEADER_SIZE + j * self.weight_count + i for j in range(output_count) for i in columns
        ]
        self.pad_coefficients = itemgetter(*range(HEADER_SIZE), *weights)
        self.absent_weights = (0.0,) * ((MAX_OUTPUTS - output_count) * len(columns))

        self.launchers: dict[bool, Callable[..., None]] = {}  # by alignment
        real = common.get_arithmetic_type(dtypes[0])
        self._variant = (device, step_kernel, real)
        self._types = {
            "values": (real.name,) * count_coefficients(MAX_OUTPUTS, capacity) if by_value else (),
            "operands": ("i64",) * len(indices),
            "sizes": ("i64",) * 5,
            "key": common.KEY_TYPES,
        }

    def compile_launcher(self, aligned: bool) -> Callable[..., None]:
        launch = common.compile_variant(
            *self._variant, aligned, common.VEC4_PER_PROGRAM, **self._types
        )
        self.launchers[aligned] = launch
        return launch
