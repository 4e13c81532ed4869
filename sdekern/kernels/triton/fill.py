"""The Triton kernel that writes random numbers."""

import triton
import triton.language as tl
from torch import Tensor

from ..checks import get_extent
from ..noise import NoiseKey
from . import common
from .common import SIGNS, _draw, _load_mask_signs, _locate, _write


@triton.jit
def fill_kernel(
    target: tl.tuple,
    sizes: tl.tuple,
    key: tl.tuple,
    sign_mask: tl.int64,
    DISTRIBUTION: tl.constexpr,
    ALIGNED: tl.constexpr,
    VEC4_COUNT: tl.constexpr,
) -> None:
    probes, batch_size, sample_size = sizes
    index, vec4, lane, active, access = _locate(
        probes * batch_size, sample_size, ALIGNED, VEC4_COUNT
    )
    numbers = _draw(
        DISTRIBUTION, key, index // batch_size, (index % batch_size, active, vec4, lane)
    )
    if DISTRIBUTION == SIGNS:
        numbers *= _load_mask_signs(sign_mask, vec4, lane, sample_size)
    _write(target, numbers, access, ALIGNED)


def launch_fill(
    target: Tensor,
    stacked: bool,
    distribution: int,
    key: NoiseKey,
    step: int,
    sign_mask: Tensor | None,
) -> bool:
    if not target.numel():
        return True
    probes = len(target) if stacked else 1
    batch_size, sample_size = get_extent(target.shape[stacked:])
    aligned = sample_size % 4 == 0 and target.data_ptr() % 16 == 0
    launch = common.compile_variant(
        target.get_device(),
        fill_kernel,
        int(distribution),
        aligned,
        common.VEC4_PER_PROGRAM,
        target=common.OPERAND_TYPES,
        sizes=("i64",) * 3,
        key=common.KEY_TYPES,
    )
    arguments = (
        common.pack_operand(target),
        (probes, batch_size, sample_size),
        common.pack_key(key, step),
        common.get_address(sign_mask),
    )
    launch(common.count_programs(probes * batch_size, sample_size), arguments)
    return True
