"""The validated options of one run, with its starting noise."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import kernels, ops
from .._util.torch_private import in_functorch, tree_leaves
from ..kernels import checks
from ..kernels.noise import Distribution, NoiseKey, Stream, make_noise_key
from ..kernels.torch_backend import draw
from ..model import Condition, Layout, Model, copy_leaves, flatten_batch, select_samples
from .guidance import Guidance, validate_guidance
from .keywords import DictShape, RunOptions, Shape
from .masking import count_constraint_iterations, expand_dict_mask, validate_mask

_SCALAR_TYPES = (float, int, str)
_CONTAINER_TYPES = (tuple, list, dict)


class Options(NamedTuple):
    """The run owns `noise`. A CUDA graph keeps all of these tensors in fixed buffers."""

    noise: Tensor
    image: Tensor | None
    mask: Tensor | None
    constraint_iterations: int  # that reconcile `mask` with the model's subspace
    key: NoiseKey
    is_seeded: bool  # False if the seed in `key` is a placeholder
    cond: Condition
    guidance: Guidance | None
    network_dtype: torch.dtype
    result_dtype: torch.dtype
    backend: str | None
    layout: Layout | None
    grad: bool | None
    checkpoint: bool
    progress: bool
    callback: Callable[..., object] | None
    trajectory: bool
    shared_leaves: tuple[Condition, ...] = ()  # that `select_samples` found not to be per-sample

    @property
    def has_observers(self) -> bool:
        return bool(self.callback or self.trajectory or self.progress)

    @property
    def inputs(self) -> tuple[object, ...]:
        """The values other than the state that may require gradients."""
        return self.image, self.mask, self.cond, self.guidance

    def select_samples(self, index: Tensor, batch_size: int) -> "Options":
        """Returns the options of these samples, with `noise` unchanged."""
        shared = {id(leaf): leaf for leaf in self.shared_leaves}
        select = partial(select_samples, index=index, batch=batch_size, shared=shared)
        seed, ids, stream = self.key
        is_mask_shared = self.mask is None or self.mask.ndim < self.noise.ndim
        return self._replace(
            image=select(self.image),
            mask=self.mask if is_mask_shared else select(self.mask),
            key=(select(seed), index + ids if isinstance(ids, int) else ids[index], stream),
            cond=select(self.cond),
            guidance=self.guidance and self.guidance.select_samples(select),
            shared_leaves=tuple(shared.values()),
        )

    def repeat_samples(self, count: int) -> "Options":
        """Repeats each sample `count` times. Copy k draws the noise of the id id·count + k."""
        x = self.noise
        positions = torch.arange(len(x) * count, device=x.device)
        options = self.select_samples(positions // count, len(x))
        original_ids = self.key[1]
        ids: range | Tensor
        if isinstance(original_ids, int):
            ids = range(original_ids * count, (original_ids + len(x)) * count)
        else:
            ids = options.key[1] * count + positions % count
        key = make_noise_key(options.key[0], ids, options.key[2], len(positions), x.device)
        shape = (len(positions), *x.shape[1:])
        noise = _draw_initial_noise(shape, key, x.dtype, x.device, self.backend)
        return options._replace(key=key, noise=noise)

    def copy_inputs(self) -> "Options":
        """For a run that outlives the call, after which the caller may overwrite its arguments."""
        names = ("image", "mask", "key", "cond", "guidance")
        return self._replace(**{name: copy_leaves(getattr(self, name)) for name in names})


def validate_options(
    model: Model,
    is_stochastic: bool,
    backend: str | None,
    shape: Shape | DictShape | None,
    trajectory: bool = False,
    **options: Unpack[RunOptions[Any]],
) -> Options:
    """Validates the options of a call, and draws the starting noise if none was passed."""
    noise, image, mask = options.get("noise"), options.get("image"), options.get("mask")
    dtype, device = options.get("dtype"), options.get("device")
    layout = None
    example = shape if shape is not None else image if noise is None else noise
    batch_shape: Any = shape
    if isinstance(example, dict):
        layout, batch_shape = Layout.from_batch(example)
        noise = None if noise is None else flatten_batch(layout, noise, "noise")
        if image is not None:
            entries, image = image, flatten_batch(layout, image, "image")
            if mask is not None:
                mask = flatten_batch(layout, expand_dict_mask(mask, entries), "mask")
    if noise is not None or image is not None:
        like = _validate_input_tensors(batch_shape, noise, image, device)
        batch_shape, dtype, device = like.shape, dtype or like.dtype, like.device
    if batch_shape is None or not (ops.validate_shape(batch_shape) >= 0 and len(batch_shape)):
        raise ValueError(
            f"Pass a shape that starts with the batch size, or noise= or image=; got shape={shape}."
        )
    if dtype is not None:
        checks.check_dtype("dtype", dtype)
    callback = options.get("callback")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable, got {callback!r}.")
    state_dtype, network_dtype, device = model.get_placement(dtype, device)

    # The image may be a sample of the same seed, so its run draws from separate streams.
    stream = Stream.STEP if image is None else Stream.IMAGE_STEP
    seed = options.get("seed")
    # A run that draws no noise leaves torch's generator unchanged.
    is_seeded = seed is not None or noise is None or is_stochastic
    key = make_noise_key(
        seed if is_seeded else 0, options.get("ids"), stream, batch_shape[0], device
    )
    if noise is None:
        noise = _draw_initial_noise(batch_shape, key, state_dtype, device, backend)
    else:
        noise = noise.to(state_dtype, memory_format=torch.contiguous_format, copy=True)

    cond, uncond = options.get("cond"), options.get("uncond")
    guidance = validate_guidance(
        uncond,
        options.get("guidance", 1.0),
        options.get("guidance_rescale", 0.0),
        options.get("guidance_interval"),
        noise,
    )
    if guidance is None and uncond is not None:
        model.bind(len(noise), cond, uncond)  # validated even at a weight that ignores it

    constraint_iterations = 0
    valid_mask = None if mask is None else validate_mask(mask, image, state_dtype)
    if model.project and valid_mask is not None and image is not None:
        network = model.with_layout(layout).bind(len(noise), cond)
        network.check_projection(noise)
        constraint_iterations = count_constraint_iterations(
            image, valid_mask, network.project, state_dtype
        )
    # Keywords would double the cost of this call.
    return Options(
        noise,
        None if image is None else image.to(state_dtype),
        valid_mask,
        constraint_iterations,
        key,
        is_seeded,
        cond,
        guidance,
        network_dtype,
        dtype or state_dtype,
        backend,
        layout,
        options.get("grad"),
        options.get("checkpoint", False),
        options.get("progress", False),
        callback,
        trajectory,
    )


def _draw_initial_noise(
    shape: Shape, key: NoiseKey, dtype: torch.dtype, device: torch.device, backend: str | None
) -> Tensor:
    key = key[0], key[1], Stream.INITIAL if key[2] == Stream.STEP else Stream.IMAGE_INITIAL
    if is_compiling():  # as torch operations, which the compiler can fuse
        return draw(Distribution.NORMAL, shape, key, 0, device).to(dtype).contiguous()
    return kernels.fill(
        Distribution.NORMAL, shape, key, dtype=dtype, device=device, backend=backend
    )


def _validate_input_tensors(
    shape: Sequence[int] | None,
    noise: Tensor | None,
    image: Tensor | None,
    device: torch.device | str | None,
) -> Tensor:
    """Returns `noise`, or `image` if there is no noise."""
    tensors = {name: x for name, x in (("noise", noise), ("image", image)) if x is not None}
    first = next(iter(tensors.values()))
    if shape is not None:
        ops.validate_shape(shape)
    for name, tensor in tensors.items():
        checks.check_tensor(name, tensor)
        shape = tensor.shape if shape is None else shape
        if tensor.shape != tuple(shape):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {tuple(shape)}.")
        checks.check_device(name, tensor, "noise", first)
    if device is not None and ops.resolve_device(device) != first.device:
        raise ValueError(
            f"device is {device}, but {next(iter(tensors))} is on {first.device}. "
            "Move the tensor, or omit device."
        )
    return first


def should_record_gradients(grad: bool | None, inputs: Iterable[object]) -> bool:
    """By default, true only if a tensor in `inputs` requires grad.

    A network's parameters require grad whether or not their gradients are needed, and recording
    every call of a long run would exhaust memory, so they alone need `grad=True`.
    """
    if not torch.is_grad_enabled():
        if grad:
            raise ValueError("grad=True was passed under torch.no_grad or torch.inference_mode.")
        return False
    if grad is not None:
        return grad
    return in_functorch() or _requires_grad(inputs)


def _requires_grad(values: Iterable[object]) -> bool:
    for value in values:
        if value is None or isinstance(value, _SCALAR_TYPES):
            continue
        if isinstance(value, Tensor):
            result = value.requires_grad
        elif isinstance(value, _CONTAINER_TYPES):  # flattening these costs more than a step
            result = _requires_grad(value.values() if isinstance(value, dict) else value)
        else:
            result = any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(value))
        if result:
            return True
    return False
