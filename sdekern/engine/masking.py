"""Inpainting masks, and their combination with a model's subspace."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor

from .. import ops
from .._util import broadcast_per_sample, flatten_samples, is_capturing, is_eager, is_host_readable

_MAX_ITERATIONS = 1000
_TRACED_ITERATIONS = 8  # used where no value can be read, so convergence cannot be measured
_CONVERGED_RESIDUAL = 32  # in units of the dtype's epsilon, relative to the initial residual
_MIN_TOLERANCE = 1e-4

Projection = Callable[[Tensor], Tensor]


def broadcast_mask(name: str, mask: object, image: Tensor) -> Tensor:
    """Returns `mask` as a tensor whose shape broadcasts to that of `image`."""
    if not isinstance(mask, Tensor):
        try:
            mask = torch.tensor(mask.tolist() if hasattr(mask, "tolist") else mask, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"{name} must be a tensor or numbers, got {mask!r}.") from None
    sizes = zip(reversed(mask.shape), reversed(image.shape), strict=False)
    if mask.ndim > image.ndim or any(size not in (1, expected) for size, expected in sizes):
        raise ValueError(
            f"{name} of shape {tuple(mask.shape)} does not broadcast to the shape of image, "
            f"{tuple(image.shape)}."
        )
    return mask


def expand_dict_mask(mask: object, image: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not (isinstance(mask, Mapping) and mask.keys() == image.keys()):
        received = list(mask) if isinstance(mask, Mapping) else type(mask).__name__
        raise ValueError(f"mask must be a dict with the keys {list(image)}, got {received}.")
    return {
        key: broadcast_mask(f"mask[{key!r}]", mask[key], x).to(x).expand_as(x)
        for key, x in image.items()
    }


def validate_mask(mask: object, image: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns the mask in `dtype`, on the device of `image`.

    Reading an accelerator's values would synchronize. There, values outside [0, 1] become NaN,
    which the final check of the samples reports.
    """
    if image is None:
        raise ValueError("mask= needs image=, the data to keep where mask is 0; got image=None.")
    mask = broadcast_mask("mask", mask, image)
    if mask.dtype != torch.bool and mask.numel():
        if is_host_readable(mask):
            check_mask_range(mask)
        else:
            mask = mask.to(dtype)
            mask = mask.where((mask >= 0) & (mask <= 1), torch.nan)
    return mask.to(image.device, dtype)


def check_mask_range(mask: Tensor) -> None:
    low, high = mask.detach().aminmax()
    if not 0 <= low.item() <= high.item() <= 1:
        values = "NaN or values outside it" if low.isnan() else f"{low.item():g} to {high.item():g}"
        raise ValueError(
            f"mask must be in the range between 0 (keep image) and 1 (generate), got {values}."
        )


def constrain_to_target(
    x: Tensor, target: Tensor, mask: Tensor, project: Projection, iteration_count: int
) -> Tensor:
    """Returns the point of the subspace nearest to `x` that equals `target` where `mask` is 0."""
    iterates = _iterate_constraint(project(x), target, mask == 0, project)
    return next(islice(iterates, iteration_count, None))[0]


@torch.no_grad()
def count_constraint_iterations(
    image: Tensor, mask: Tensor, project: Projection, dtype: torch.dtype
) -> int:
    """Returns the `iteration_count` that `constrain_to_target` needs from a random point.

    Raises:
        ValueError: If no point of the subspace equals `image` where `mask` is 0.
    """
    if not is_eager() or is_capturing(image.device):
        return _TRACED_ITERATIONS
    tolerance = max(_MIN_TOLERANCE, torch.finfo(image.dtype).eps)
    is_fixed = (mask == 0).expand_as(image)
    target = image.to(dtype).where(is_fixed, 0)
    scale = (_sum_squares(target) / _sum_squares(is_fixed.to(dtype)).clamp(min=1)).sqrt()
    noise = ops.randn(image.shape, seed=0, ids=[0] * len(image), dtype=dtype, device=image.device)
    start = project(noise * scale.where(scale > 0, 1))
    iterates = _iterate_constraint(start, target, is_fixed, project)
    x, is_active = next(iterates)
    count = 0
    while count < _MAX_ITERATIONS and is_active.any():
        x, is_active = next(iterates)
        count += 1
    initial, final = (_sum_squares((target - point) * is_fixed) for point in (start, x))
    is_infeasible = final > tolerance**2 * (initial + _sum_squares(target))
    if infeasible := is_infeasible.flatten().nonzero().flatten().tolist():
        raise ValueError(
            f"No point of the subspace of the model's project equals image where mask is 0, for "
            f"sample {infeasible[0]}. Pass a projected image, or set mask to 1 for more elements."
        )
    return count


def _iterate_constraint(
    x: Tensor, target: Tensor, is_fixed: Tensor, project: Projection
) -> Iterator[tuple[Tensor, Tensor]]:
    """Conjugate gradients on the normal equations, which is stable if the constraints conflict.

    Yields each iterate, and for each sample whether it has yet to converge. Centering needs at
    most two iterations.
    """
    residual = (target - x).where(is_fixed, 0)
    threshold = (_CONVERGED_RESIDUAL * torch.finfo(x.dtype).eps) ** 2 * _sum_squares(residual)
    direction = project(residual)
    gradient_norm = _sum_squares(direction)
    while True:
        is_active = gradient_norm > threshold
        yield x, is_active
        change = direction * is_fixed
        step_size = is_active * gradient_norm / _sum_squares(change).where(is_active, 1)
        x = x + step_size * direction
        residual = residual - step_size * change
        gradient = project(residual)
        previous_norm = gradient_norm.where(is_active, 1)
        gradient_norm = _sum_squares(gradient)
        direction = gradient + is_active * gradient_norm / previous_norm * direction


def _sum_squares(x: Tensor) -> Tensor:
    return broadcast_per_sample(flatten_samples(x).square().sum(1), x)
