"""Runs a formula on tensors, also under torch.compile, and packs the result as diffusers does."""

from collections import OrderedDict
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import torch
from diffusers.utils import BaseOutput
from torch import Tensor, empty_like
from torch.compiler import is_dynamo_compiling

from ..._util import allocate_like
from ...kernels import NoiseKey, Stream, get_arithmetic_dtype, step
from ...kernels.layout import count_coefficients
from ...kernels.noise import DRAWN_SEED_LIMIT, draw_seed
from .formulas import Clipping, Coefficients, Formula, compile_coefficients, resolve_clipping
from .tables import get_qualified_name, on_host

Generators = torch.Generator | list[torch.Generator] | None
Noise = Tensor | NoiseKey | None

_new_output = OrderedDict.__new__
_set_item = OrderedDict.__setitem__


def launch(
    formula: Formula,
    arguments: tuple[object, ...],
    x: Tensor,
    out: Tensor,
    outputs: Sequence[Tensor],
    noise: Any = None,
    clipping: Clipping = (),
    buffers: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """Evaluate `formula` in one launch. Use the returned tensors, which may not be `outputs`."""
    has_noise_tensor = noise is not None and type(noise) is not tuple
    if is_dynamo_compiling():
        threshold = resolve_clipping(*clipping)[1]
        size = count_coefficients(
            len(outputs), len(buffers) + (threshold is not None) + has_noise_tensor
        )
        compile_flat = on_host(_compile_flat, size + (count_coefficients(1, 0) if threshold else 0))
        both = compile_flat(
            get_qualified_name(formula), arguments, clipping, len(buffers), has_noise_tensor
        )
        coefficients = both[:size]
        x0_coefficients = both[size:]
    else:
        coefficients, x0_coefficients, threshold = compile_coefficients(
            formula, arguments, clipping, len(buffers), has_noise_tensor
        )
    try:
        inputs = buffers
        if threshold:
            x0 = step(x0_coefficients, x, out, (allocate_like(x, get_arithmetic_dtype(x.dtype)),))[
                0
            ]
            inputs = (*inputs, threshold(x0))
        if has_noise_tensor:
            return step(coefficients, x, out, outputs, (*inputs, noise))
        return step(coefficients, x, out, outputs, inputs, None, noise)
    except ValueError as error:
        # diffusers broadcasts. That is rare, so shapes are compared only after a failed launch.
        tensors = [x, out, *buffers, *[noise] * has_noise_tensor]
        if len({tensor.shape for tensor in (*tensors, *outputs)}) == 1:
            raise
        try:
            x, out, *rest = torch.broadcast_tensors(*tensors)
        except RuntimeError:
            raise error from None
    outputs = [x.new_empty(x.shape, dtype=output.dtype) for output in outputs]
    noise = rest.pop() if has_noise_tensor else noise
    return launch(formula, arguments, x, out, outputs, noise, clipping, rest)


def _compile_flat(formula_name: str, *arguments: object) -> Coefficients:
    coefficients, x0_coefficients, _ = compile_coefficients(resolve_name(formula_name), *arguments)
    return coefficients + x0_coefficients


def split_variance(model_output: Tensor, sample: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the prediction, and the variance channels if the output has twice the sample's."""
    if sample.ndim < 2 or model_output.shape[1] != 2 * sample.shape[1]:
        return model_output, None
    out, variance = model_output.chunk(2, dim=1)
    return out, variance


def promote_dtypes(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    return first if first is second else torch.promote_types(first, second)


def allocate_sample_and_x0(
    x: Tensor, out: Tensor, out_is_x0: bool, other: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Allocate the next sample and x0, in the dtypes that type promotion gives in diffusers.

    `other` is an additional operand of the next sample.
    """
    if x.dtype is out.dtype and other is None:
        return empty_like(x), empty_like(x)
    dtype = promote_dtypes(x.dtype, out.dtype)
    x0 = allocate_like(x, out.dtype if out_is_x0 else dtype)
    return allocate_like(x, dtype if other is None else promote_dtypes(dtype, other.dtype)), x0


def allocate_sample_and_history(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Allocate the next sample, and a history buffer of at least float32."""
    if x.dtype is dtype is torch.float32:
        return empty_like(x), empty_like(x)
    return allocate_like(x, dtype), allocate_like(x, get_arithmetic_dtype(dtype))


def draw_noise_key(generator: Generators, like: Tensor) -> NoiseKey:
    """Draw a seed from each generator, so that its state determines the noise."""
    if generator is None:
        return draw_seed(), 0, Stream.STEP
    sources = generator if isinstance(generator, list) else [generator]
    if len(sources) not in (1, len(like)):
        raise ValueError(
            f"generator must be one generator or a list with one for each sample, got "
            f"{len(sources)} generators for a batch of {len(like)} samples."
        )
    draws = [torch.randint(DRAWN_SEED_LIMIT, (1,), generator=g, device=g.device) for g in sources]
    if len(draws) == 1:
        return int(draws[0]) if draws[0].is_cpu else draws[0].to(like.device), 0, Stream.STEP
    seeds = torch.cat(draws)
    # A copy from pageable memory would synchronize with the device.
    pinned = seeds.is_cpu and like.is_cuda
    seeds = (seeds.pin_memory() if pinned else seeds).to(like.device, non_blocking=pinned)
    # With the same id for all, a sample's noise depends on its own generator alone.
    return seeds, torch.zeros_like(seeds), Stream.STEP


def pack_output(
    output_class: type[BaseOutput], prev_sample: Tensor, second: Tensor | None = None
) -> BaseOutput:
    """Build `output_class(prev_sample, second)`. Its constructor costs more than a step."""
    if is_dynamo_compiling():  # which would lose the writes below
        return output_class(prev_sample) if second is None else output_class(prev_sample, second)
    output = _new_output(output_class)
    attributes = output.__dict__
    _set_item(output, "prev_sample", prev_sample)
    attributes["prev_sample"] = prev_sample
    if second is not None:
        name = output_class.__match_args__[1]
        _set_item(output, name, second)
        attributes[name] = second
    return output
