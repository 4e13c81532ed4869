"""Jacobian products of a network, by the fastest autodiff strategy that the network supports."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

import torch
from torch import Tensor

from .._util import record_tensor_reads
from .._util.torch_private import in_functorch
from .probes import ProductConsumer
from .switches import AUTODIFF_LOCK, ignore_vmap_warning, use_unfused_attention

Function = Callable[[Tensor], Tensor]
AUTO_HINT = " Try autodiff='auto'."


class NotDifferentiable(RuntimeError):
    """No autodiff mode gives the network's Jacobian."""


def _run_vjp(function: Function, y: Tensor, consumer: ProductConsumer, *, batched: bool) -> Tensor:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), use_unfused_attention if create_graph else nullcontext():
        if in_functorch():
            out, pullback = torch.func.vjp(function, y)[:2]
        else:
            y = y if create_graph and y.requires_grad else y.detach().requires_grad_()
            out = function(y)
            pullback = partial(torch.autograd.grad, out, y)

    def compute_vjp(v: Tensor, retain_graph: bool = True) -> Tensor:
        return pullback(v, retain_graph=retain_graph or create_graph, create_graph=create_graph)[0]

    for chunk, is_last in consumer.iterate_chunks():
        cotangents = chunk.to(out.dtype)
        if batched and len(chunk) > 1:
            with ignore_vmap_warning:
                products = torch.vmap(compute_vjp)(cotangents)
        else:
            retain_flags = [True] * (len(chunk) - 1) + [not is_last]
            products = _stack_tensors(list(map(compute_vjp, cotangents, retain_flags)))
        consumer.accumulate_products(chunk, products)
    return out if create_graph else out.detach()


def _run_backward(function: Function, y: Tensor, consumer: ProductConsumer) -> Tensor:
    """Run a forward pass and `.backward()` for each probe.

    Reentrant checkpoints support nothing else, and a compiled graph may not support
    `retain_graph=True`. Parameters are frozen meanwhile, so their `.grad` does not change.
    """
    if torch.is_grad_enabled():
        raise RuntimeError("Tensor.backward() cannot itself be differentiated")

    def compute_vjp(v: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = y.detach().requires_grad_()
            function(leaf).backward(v.to(out.dtype))
        if leaf.grad is None:
            raise RuntimeError("the output does not depend on the input")
        return leaf.grad

    with AUTODIFF_LOCK, ExitStack() as restore:
        out, operands = record_tensor_reads(partial(function, y))
        for parameter in [tensor for tensor in operands if tensor.requires_grad and tensor.is_leaf]:
            restore.callback(parameter.requires_grad_, True)
            parameter.requires_grad_(False)
        for chunk, _ in consumer.iterate_chunks():
            consumer.accumulate_products(chunk, _stack_tensors(list(map(compute_vjp, chunk))))
    return out


def _run_jvp(function: Function, y: Tensor, consumer: ProductConsumer, *, batched: bool) -> Tensor:
    def compute_jvp(v: Tensor) -> tuple[Tensor, ...]:
        return torch.func.jvp(function, (y,), (v,), strict=True)

    with AUTODIFF_LOCK, use_unfused_attention:
        for chunk, _ in consumer.iterate_chunks():
            if batched and len(chunk) > 1:
                # The primal is not batched, so the probes share one forward pass.
                with ignore_vmap_warning:
                    out, products = torch.vmap(compute_jvp, 0, (None, 0))(chunk)  # type: ignore[arg-type]
            else:
                (out, *_), tangents = zip(*map(compute_jvp, chunk.contiguous()), strict=True)
                products = _stack_tensors(list(tangents))
            consumer.accumulate_products(chunk, products)
    return out


def _stack_tensors(tensors: list[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


# (mode, strategy), fastest first.
_STRATEGIES: list[tuple[str, Callable[[Function, Tensor, ProductConsumer], Tensor]]] = [
    ("vjp", partial(_run_vjp, batched=True)),
    ("vjp", partial(_run_vjp, batched=False)),
    ("vjp", _run_backward),
    ("jvp", partial(_run_jvp, batched=True)),
    ("jvp", partial(_run_jvp, batched=False)),
]


class Differentiator:
    """Tries the strategies of `autodiff` in order, and remembers the first that succeeds."""

    def __init__(self, autodiff: str) -> None:
        self._candidates = [pair for pair in _STRATEGIES if autodiff in ("auto", pair[0])]
        self._hint = "" if autodiff == "auto" else AUTO_HINT

    @property
    def mode(self) -> str:
        """The mode of the current strategy: "vjp" or "jvp"."""
        return self._candidates[0][0]

    def get_lock(self) -> AbstractContextManager[object]:
        """Return the lock for a solve. Forward mode disables the kernels in all other threads."""
        return AUTODIFF_LOCK if self.mode == "jvp" else nullcontext()

    def __call__(self, function: Function, y: Tensor, consumer: ProductConsumer) -> Tensor:
        """Pass the Jacobian products at `y` to `consumer`, and return `function(y)`."""
        failures: dict[str, str] = {}
        candidates = self._candidates
        for index, (mode, strategy) in enumerate(candidates):
            try:
                out = strategy(function, y, consumer)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                failures.setdefault(mode, str(error).strip().partition("\n")[0])
                continue
            self._candidates = candidates[index:]
            return out

        # A network that also fails without autodiff raises its own error here.
        out = function(y).clone()
        is_constant = torch.equal(out, function(y * 1.25 + 0.25))
        if is_constant:
            for chunk, _ in consumer.iterate_chunks():
                consumer.accumulate_products(chunk, torch.zeros_like(chunk))
            return out
        causes = " ".join(f"With {mode}: {cause}" for mode, cause in failures.items())
        raise NotDifferentiable(
            "The likelihood needs the network's Jacobian, but the network cannot be "
            f"differentiated. {causes}{self._hint}"
        )
