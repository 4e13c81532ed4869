"""The Triton kernels that reduce over each sample.

A program reads VEC4_COUNT vectors at a time from each of SAMPLE_COUNT samples. It loops over one
chunk and writes that chunk's sums. A `tiling` is (batch size, sample size, chunks per sample).
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..checks import get_extent
from ..noise import NoiseKey
from . import common
from .common import (
    OPERAND_TYPES,
    SIGNS,
    _draw,
    _load_mask_signs,
    _make_pointer,
    _read,
    _write,
    get_address,
    pack_operand,
)

HEADER_SIZE = tl.constexpr(layout.HEADER_SIZE)
FIRST_HISTORY = tl.constexpr(layout.FIRST_HISTORY)
CHUNK_SIZE = 8192
MAX_STORED_OUTPUTS = layout.MAX_OUTPUTS - layout.REDUCED_OUTPUTS
# An absent history buffer takes registers too, so there are variants for this many and for all.
SMALL_HISTORY_CAPACITY = 6


@triton.jit
def _locate_vectors(
    sample: tl.tensor, vec4: tl.tensor, tiling: tl.tuple, ALIGNED: tl.constexpr
) -> tl.tuple:
    """The lanes, offsets and mask of these vectors, of shape (SAMPLE_COUNT, VEC4_COUNT, 4)."""
    batch_size, sample_size, _ = tiling
    lane = tl.arange(0, 4)[None, None, :]
    if ALIGNED:
        # In this form the compiler can prove that a vec4 is one vector load.
        offset, in_bounds = (sample * (sample_size // 4) + vec4) * 4 + lane, vec4 * 4 < sample_size
    else:
        offset, in_bounds = sample * sample_size + vec4 * 4 + lane, vec4 * 4 + lane < sample_size
    return lane, offset, (sample < batch_size) & in_bounds


@triton.jit
def trace_kernel(
    tiling: tl.tuple,
    operands: tl.tuple,
    weighting: tl.tuple,
    key: tl.tuple,
    REAL: tl.constexpr,
    ALIGNED: tl.constexpr,
    SAMPLE_COUNT: tl.constexpr,
    VEC4_COUNT: tl.constexpr,
) -> None:
    batch_size, sample_size, chunk_count = tiling
    totals, products, probes, sign_mask, terms, accumulate = operands
    weight, weights, weight_stride = weighting
    program = tl.program_id(0).to(tl.int64)
    samples, chunk = (
        program // chunk_count * SAMPLE_COUNT + tl.arange(0, SAMPLE_COUNT),
        program % chunk_count,
    )
    sample, active = samples[:, None, None], samples < batch_size
    sums = tl.zeros((SAMPLE_COUNT, VEC4_COUNT, 4), tl.float64)
    first_vec4 = chunk * VEC4_COUNT
    while first_vec4 * 4 < sample_size:
        vec4 = (first_vec4 + tl.arange(0, VEC4_COUNT))[None, :, None]
        lane, offset, mask = _locate_vectors(sample, vec4, tiling, ALIGNED)
        mask_signs = _load_mask_signs(sign_mask, vec4, lane, sample_size)
        summed = _read(terms, (offset, mask & (accumulate != 0)), REAL, ALIGNED)
        probe = chunk * 0
        while probe < probes:
            signs = _draw(SIGNS, key, probe, (sample, sample < batch_size, vec4, lane))
            probe_offset = offset + (
                probe * batch_size * (sample_size // 4) * 4
                if ALIGNED
                else probe * batch_size * sample_size
            )
            term = _read(products, (probe_offset, mask), REAL, ALIGNED) * (mask_signs * signs).to(
                REAL
            )
            summed += term
            sums += term.to(tl.float64)
            probe += 1
        if terms[0] != 0:
            _write(terms, summed, (offset, mask), ALIGNED)
        first_vec4 += chunk_count * VEC4_COUNT

    weight_pointer = _make_pointer(weights, tl.float64) + samples * weight_stride
    scale = tl.full((), weight, tl.float64) * tl.load(
        weight_pointer, mask=active & (weights != 0), other=1.0
    )
    mean = scale * (tl.sum(tl.sum(sums, 2), 1) / probes.to(tl.float64))
    total = _make_pointer(totals, tl.float64) + samples * chunk_count + chunk
    previous = tl.load(total, mask=active & (accumulate != 0) & (chunk_count == 1), other=0.0)
    tl.store(total, previous + mean, mask=active)


@triton.jit
def _compute_output(
    weights: tl.tensor,
    active: tl.tensor,
    values: tl.tuple,
    weight_count: tl.tensor,
    REAL: tl.constexpr,
) -> tl.tensor:
    """`values` are x, out and the history."""
    total = values[0] * tl.load(weights, mask=active, other=0.0).to(REAL)
    total += values[1] * tl.load(weights + 1, mask=active, other=0.0).to(REAL)
    for buffer in tl.static_range(len(values) - 2):
        present = active & (FIRST_HISTORY + buffer < weight_count)
        weight = tl.load(weights + FIRST_HISTORY + buffer, mask=present, other=0.0)
        total += values[2 + buffer] * weight.to(REAL)
    return total


@triton.jit
def moments_kernel(
    tiling: tl.tuple,
    tables: tl.tuple,
    inputs: tl.tuple,
    outputs: tl.tuple,
    REAL: tl.constexpr,
    ALIGNED: tl.constexpr,
    SAMPLE_COUNT: tl.constexpr,
    VEC4_COUNT: tl.constexpr,
) -> None:
    batch_size, sample_size, chunk_count = tiling
    moments, table, table_stride, weight_count, stored_count = tables
    program = tl.program_id(0).to(tl.int64)
    samples, chunk = (
        program // chunk_count * SAMPLE_COUNT + tl.arange(0, SAMPLE_COUNT),
        program % chunk_count,
    )
    sample, active = samples[:, None, None], (samples < batch_size)[:, None, None]
    weights = _make_pointer(table, tl.float64) + sample * table_stride + HEADER_SIZE
    sum_a = tl.zeros((SAMPLE_COUNT, VEC4_COUNT), tl.float64)
    sum_b, sum_aa, sum_ab, sum_bb = sum_a, sum_a, sum_a, sum_a
    first_vec4 = chunk * VEC4_COUNT
    while first_vec4 * 4 < sample_size:
        vec4 = (first_vec4 + tl.arange(0, VEC4_COUNT))[None, :, None]
        _, offset, mask = _locate_vectors(sample, vec4, tiling, ALIGNED)
        # Every input is read before any output is written, since they may be the same tensors.
        values = ()
        for i in tl.static_range(len(inputs)):
            values = values + (_read(inputs[i], (offset, mask), REAL, ALIGNED),)  # type: ignore[assignment]  # noqa: RUF005
        for j in tl.static_range(len(outputs)):
            if outputs[j][0] != 0:
                value = _compute_output(
                    weights + j * weight_count, active, values, weight_count, REAL
                )
                _write(outputs[j], value, (offset, mask), ALIGNED)
        a = _compute_output(
            weights + stored_count * weight_count, active, values, weight_count, REAL
        ).to(tl.float64)
        b = _compute_output(
            weights + (stored_count + 1) * weight_count, active, values, weight_count, REAL
        ).to(tl.float64)
        sum_a += tl.sum(a, 2)
        sum_b += tl.sum(b, 2)
        sum_aa += tl.sum(a * a, 2)
        sum_ab += tl.sum(a * b, 2)
        sum_bb += tl.sum(b * b, 2)
        first_vec4 += chunk_count * VEC4_COUNT

    sums = (sum_a, sum_b, sum_aa, sum_ab, sum_bb)
    for i in tl.static_range(len(sums)):
        destination = (
            _make_pointer(moments, tl.float64) + (i * batch_size + samples) * chunk_count + chunk
        )
        tl.store(destination, tl.sum(sums[i], 1), mask=samples < batch_size)


def _get_tiling(shape: Sequence[int]) -> tuple[int, int, int]:
    """The chunks depend only on the sample size, so sums do not change with the batch."""
    batch_size, sample_size = get_extent(shape)
    return batch_size, sample_size, -(-sample_size // CHUNK_SIZE)


def _launch(
    kernel: object,
    tensors: Sequence[Tensor],
    tiling: tuple[int, int, int],
    *arguments: object,
    **types: object,
) -> None:
    """`tensors` are the elementwise operands. The first sets the device and the arithmetic."""
    batch_size, sample_size, chunk_count = tiling
    # Only three tile shapes, since each costs a compilation.
    vec4_count = 1 if sample_size <= 8 else 16 if sample_size <= 256 else common.VEC4_PER_PROGRAM
    sample_count = common.VEC4_PER_PROGRAM // vec4_count
    aligned = sample_size % 4 == 0 and not any(tensor.data_ptr() % 16 for tensor in tensors)
    constants = (common.get_arithmetic_type(tensors[0].dtype), aligned, sample_count, vec4_count)
    device = tensors[0].get_device()
    launch = common.compile_variant(device, kernel, *constants, tiling=("i64",) * 3, **types)
    launch(-(-batch_size // sample_count) * chunk_count, (tiling, *arguments))


def launch_trace(
    total: Tensor,
    products: Tensor,
    weight: float | Tensor,
    key: NoiseKey,
    step: int,
    sign_mask: Tensor | None,
    terms: Tensor | None,
    accumulate: bool,
) -> bool:
    if not products.numel():
        return True
    batch_size, _, chunk_count = tiling = _get_tiling(products.shape[1:])
    chunk_totals = total if chunk_count == 1 else total.new_empty(batch_size, chunk_count)
    _launch(
        trace_kernel,
        [products] if terms is None else [products, terms],
        tiling,
        (
            chunk_totals.data_ptr(),
            pack_operand(products),
            len(products),
            get_address(sign_mask),
            pack_operand(terms),
            int(accumulate),
        ),
        (1.0, *common.pack_table(weight)) if isinstance(weight, Tensor) else (float(weight), 0, 0),
        common.pack_key(key, step),
        operands=("i64", OPERAND_TYPES, "i64", "i64", OPERAND_TYPES, "i64"),
        weighting=("fp64", "i64", "i64"),
        key=common.KEY_TYPES,
    )
    if chunk_count > 1 and accumulate:
        total.add_(chunk_totals.sum(1))
    elif chunk_count > 1:
        torch.sum(chunk_totals, 1, out=total)
    return True


def launch_moments(
    sums: Tensor,
    coefficients: Tensor,
    x: Tensor,
    out: Tensor,
    outputs: Sequence[Tensor],
    history: Sequence[Tensor],
) -> bool:
    _, _, chunk_count = tiling = _get_tiling(x.shape)
    chunk_sums = sums if chunk_count == 1 else sums.new_empty(*sums.shape, chunk_count)
    count = layout.count_coefficients(len(outputs) + layout.REDUCED_OUTPUTS, len(history))
    table_stride = count if coefficients.numel() > count else 0
    weight_count = layout.FIRST_HISTORY + len(history)
    capacity = (
        SMALL_HISTORY_CAPACITY if len(history) <= SMALL_HISTORY_CAPACITY else layout.MAX_HISTORY
    )
    _launch(
        moments_kernel,
        [x, out, *history, *outputs],
        tiling,
        (chunk_sums.data_ptr(), coefficients.data_ptr(), table_stride, weight_count, len(outputs)),
        _pack_padded([x, out, *history], 2 + capacity),
        _pack_padded(outputs, MAX_STORED_OUTPUTS),
        tables=("i64",) * 5,
        inputs=(OPERAND_TYPES,) * (2 + capacity),
        outputs=(OPERAND_TYPES,) * MAX_STORED_OUTPUTS,
    )
    if chunk_count > 1:
        torch.sum(chunk_sums, 2, out=sums)
    return True


def _pack_padded(tensors: Sequence[Tensor], length: int) -> tuple[tuple[int, int], ...]:
    return tuple(map(pack_operand, [*tensors, *[None] * (length - len(tensors))]))
