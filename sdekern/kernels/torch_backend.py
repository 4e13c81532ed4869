"""The `torch` back end: the reference definition of every kernel. It is differentiable."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import layout
from .checks import get_arithmetic_dtype, get_extent
from .layout import Coefficients, StepOperands
from .noise import Distribution, NoiseKey, convert_key_to_tensors

WORD_MASK = 0xFFFFFFFF
RADIANS_PER_UNIT = 2 * math.pi / 2**32
_MAX_PREDRAWN_ELEMENTS = 1 << 20


def philox(counter: Sequence[Any], key: Sequence[Tensor]) -> list[Tensor]:
    """Philox4x32-10 on 32-bit words stored in int64."""
    (a, b, c, d), (low_key, high_key) = counter, key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (second >> 32 ^ b ^ low_key) & WORD_MASK, second & WORD_MASK
        c, d = (first >> 32 ^ d ^ high_key) & WORD_MASK, first & WORD_MASK
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return [a, b, c, d]


def draw(
    distribution: int, shape: Sequence[int], key: NoiseKey, step: int | Tensor, device: torch.device
) -> Tensor:
    """Draws float32 random numbers from one stream."""
    batch_size, sample_size = get_extent(shape)
    per_block = 128 if distribution == Distribution.SIGNS else 4
    blocks = torch.arange(-(-sample_size // per_block), device=device)
    seed, ids = (
        tensor.reshape(-1, 1) for tensor in convert_key_to_tensors(key, batch_size, device)
    )
    counter = (blocks, step, ids & WORD_MASK, (ids >> 32 << 16 | key[2]) & WORD_MASK)
    words = philox(counter, (seed, seed >> 32))
    if distribution == Distribution.NORMAL:
        numbers = torch.stack(
            [*_compute_normal_pair(*words[:2]), *_compute_normal_pair(*words[2:])], dim=-1
        )
    elif distribution == Distribution.UNIFORM:
        numbers = (torch.stack(words, dim=-1) >> 8).float() * 2.0**-24
    else:
        bits = torch.stack(words, dim=-1)[..., None] >> torch.arange(32, device=device) & 1
        numbers = (1 - 2 * bits).float()
    return numbers.flatten(1)[:, :sample_size].reshape(shape)


def _compute_normal_pair(radius_word: Tensor, angle_word: Tensor) -> tuple[Tensor, Tensor]:
    # In float64 if the device has it, so that SIMD bodies and tails round to the same float32.
    dtype = torch.float32 if radius_word.is_mps else torch.float64
    uniform = ((radius_word >> 1).float() + 0.5) * 2.0**-31
    radius = torch.sqrt(-2 * torch.log(uniform.to(dtype)))
    angle = angle_word.to(dtype) * RADIANS_PER_UNIT
    return (radius * torch.cos(angle)).float(), (radius * torch.sin(angle)).float()


def compute_step(operands: StepOperands, z: Tensor | None = None) -> list[Tensor]:
    """The outputs of layout.py, each in the dtype of its output tensor if it has one."""
    coefficients, x, out, outputs, history, uncond, _ = operands
    dtype = get_arithmetic_dtype(x.dtype)
    values: Sequence[Any]
    if isinstance(coefficients, Tensor):
        shape = (-1, *[1] * (x.ndim - 1)) if x.ndim else ()
        values = [c.reshape(shape) for c in coefficients.to(dtype).to(x.device).unbind(-1)]
    else:
        values = coefficients
    guidance, clamp_x, clamp_out, bound, _ = values[: layout.HEADER_SIZE]

    x = x.to(dtype)
    out = out.to(dtype)
    if uncond is not None:
        out = uncond.to(dtype) + guidance * (out - uncond.to(dtype))
    clamped = None
    if isinstance(coefficients, Tensor) or bound > 0:
        clamped = torch.clamp(clamp_x * x + clamp_out * out, -bound, bound)

    inputs = [x, out, clamped, z, *history]
    results: list[Tensor] = []
    for index, start in enumerate(range(layout.HEADER_SIZE, len(values), len(inputs))):
        total = values[start] * x
        for weight, tensor in zip(values[start + 1 :], inputs[1:], strict=False):
            if tensor is not None:
                total = total + weight * tensor.to(dtype)
        results.append(total.to(outputs[index].dtype) if index < len(outputs) else total)
    return results


def apply_sign_mask(signs: Tensor, sign_mask: Tensor | None) -> Tensor:
    """Negates `signs`, of shape (probes, B, ...), where the bit in `sign_mask` is set."""
    if sign_mask is None:
        return signs
    bits = (sign_mask[:, None] >> torch.arange(64, device=sign_mask.device) & 1).flatten()
    return signs * (1 - 2 * bits[: math.prod(signs.shape[2:])]).reshape(signs.shape[2:])


def compute_trace(products: Tensor, signs: Tensor, weight: float | Tensor) -> tuple[Tensor, Tensor]:
    """The `total` and `terms` that TraceOperands specifies."""
    terms = products * signs
    sums = terms.reshape(len(products), *get_extent(products.shape[1:])).sum(2, dtype=torch.float64)
    return weight * sums.mean(0), terms.sum(0)


def compute_moments(a: Tensor, b: Tensor) -> Tensor:
    """Each sample's Σa, Σb, Σa², Σab and Σb², in float64."""
    a, b = (values.reshape(get_extent(a.shape)).double() for values in (a, b))
    return torch.stack([values.sum(1) for values in (a, b, a * a, a * b, b * b)])


class TorchBackend:
    """The four kernels, on dense operands of one memory format. Each returns whether it ran."""

    name = "torch"
    description = f"torch {torch.__version__}"
    # Kernels that accept unvalidated operands, and return False unless they can run on them.
    fast_path: "TorchBackend | None" = None

    def step(
        self,
        coefficients: Coefficients,
        x: Tensor,
        out: Tensor,
        outputs: Sequence[Tensor],
        history: Sequence[Tensor],
        uncond: Tensor | None,
        key: NoiseKey | None,
    ) -> bool:
        z = None
        if key is not None:
            step: int | Tensor
            if isinstance(coefficients, Tensor):
                step = coefficients[..., layout.STEP].long().reshape(-1, 1).to(x.device)
            else:
                step = int(coefficients[layout.STEP])
            z = draw(Distribution.NORMAL, x.shape, key, step, x.device)
        operands = StepOperands(coefficients, x, out, outputs, history, uncond)
        return _write_outputs(outputs, compute_step(operands, z))

    def moments(
        self,
        sums: Tensor,
        coefficients: Tensor,
        x: Tensor,
        out: Tensor,
        outputs: Sequence[Tensor],
        history: Sequence[Tensor],
    ) -> bool:
        *values, a, b = compute_step(StepOperands(coefficients, x, out, outputs, history))
        return _write_outputs([*outputs, sums], [*values, compute_moments(a, b)])

    def fill(
        self,
        target: Tensor,
        stacked: bool,
        distribution: int,
        key: NoiseKey,
        step: int,
        sign_mask: Tensor | None,
    ) -> bool:
        seed, ids, stream = key
        target = target if stacked else target[None]
        for index, probe in enumerate(target):
            probe.copy_(
                draw(distribution, probe.shape, (seed, ids, stream + index), step, probe.device)
            )
        return _write_outputs([target], [apply_sign_mask(target, sign_mask)])

    def trace(
        self,
        total: Tensor,
        products: Tensor,
        weight: float | Tensor,
        key: NoiseKey,
        step: int,
        sign_mask: Tensor | None,
        terms: Tensor | None,
        accumulate: bool,
    ) -> bool:
        signs = torch.empty_like(products)
        self.fill(signs, True, Distribution.SIGNS, key, step, sign_mask)
        write = Tensor.add_ if accumulate else Tensor.copy_
        for target, value in zip(
            (total, terms), compute_trace(products, signs, weight), strict=True
        ):
            if target is not None:
                write(target, value)
        return True


def _write_outputs(targets: Sequence[Tensor], values: Sequence[Tensor]) -> bool:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)
    return True


class TracedSteps:
    """Replaces `kernels.step` in a traced run of `step_count` steps that share one key.

    It emits ordinary torch operations, which a compiler can fuse with the network, unlike a custom
    operator. Coefficients must be passed by value.
    """

    def __init__(self, step_count: int) -> None:
        self._step_count = step_count
        self._noise_by_step: dict[int, Tensor] = {}

    def __call__(
        self,
        coefficients: Coefficients,
        x: Tensor,
        out: Tensor,
        outputs: Sequence[Tensor],
        history: Sequence[Tensor] = (),
        uncond: Tensor | None = None,
        key: NoiseKey | None = None,
        backend: str | None = None,
    ) -> list[Tensor]:
        z = None if key is None else self._get_noise(int(coefficients[layout.STEP]), x, key)
        return compute_step(StepOperands(coefficients, x, out, outputs, history, uncond), z)

    def _get_noise(self, step: int, x: Tensor, key: NoiseKey) -> Tensor:
        """Draws many steps at once, since each draw adds 150 operations to the graph."""
        if step not in self._noise_by_step:
            batch_size, sample_size = get_extent(x.shape)
            max_count = _MAX_PREDRAWN_ELEMENTS // max(1, x.numel())
            count = max(1, min(self._step_count - step, max_count))
            tensors = convert_key_to_tensors(key, batch_size, x.device)
            seeds, ids = (tensor.expand(batch_size).repeat(count) for tensor in tensors)
            steps = step + torch.arange(count * batch_size, device=x.device)[:, None] // batch_size
            shape = (count * batch_size, sample_size)
            z = draw(Distribution.NORMAL, shape, (seeds, ids, key[2]), steps, x.device)
            self._noise_by_step = dict(enumerate(z.reshape(count, *x.shape).unbind(), step))
        return self._noise_by_step[step]
