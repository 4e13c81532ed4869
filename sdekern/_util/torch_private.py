"""Every private name of torch that sdekern uses, each with its reason."""

import sys
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _increment_version,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

# Conditioning is any nest of containers, and torch.compile traces only these pytree functions.
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

# No public function says whether torch.func is transforming the caller.
in_functorch = _are_functorch_transforms_active
# The public wrapper costs a tenth of a small step.
increment_versions = _increment_version
# The public context manager costs as much as a small step.
set_grad_enabled = torch._C._set_grad_enabled

# The public wrapper costs a tenth of a Triton step. A build without CUDA has only the wrapper.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def is_eager() -> bool:
    """False under torch.compile, tracing, dispatch modes, functorch and forward-mode autodiff.

    A kernel that writes through a raw pointer is invisible to those, and only the first has a
    public query.
    """
    return not (
        is_dynamo_compiling()
        or forward_ad._current_level >= 0
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _is_tracing()
    )


def list_modules(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """The roots and their descendants. `Module.modules()` takes ten times as long, at every run."""
    modules = list(roots)
    visited = {None}
    for module in modules:
        for child in module._modules.values():
            if child not in visited:
                visited.add(child)  # type: ignore[arg-type]
                modules.append(child)  # type: ignore[arg-type]
    return modules


def find_first_parameter(module: nn.Module, dtypes: Container[torch.dtype]) -> Tensor | None:
    """The first of `module.parameters()` with one of these dtypes, in a tenth of the time."""
    for parameter in module._parameters.values():
        if parameter is not None and parameter.dtype in dtypes:
            return parameter
    for child in module._modules.values():
        result = None if child is None else find_first_parameter(child, dtypes)
        if result is not None:
            return result
    return None


def get_version(tensor: Tensor) -> int | None:
    """The counter of in-place changes, which has no public API. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


# An instance attribute of this name replaces a module's call, hooks included.
# No public API can skip a call.
MODULE_CALL = "_compiled_call_impl"


def get_module_call(module: nn.Module) -> Callable[..., Any]:
    return vars(module).get(MODULE_CALL) or module._call_impl


def get_direct_call(net: Any) -> Any:
    """A module's `forward`, if calling the module would do nothing else. This is the condition of
    `Module._call_impl`, evaluated once per run, which saves as much as a small step costs.
    """
    has_default_call = (
        type(net).__call__ is nn.Module._wrapped_call_impl and not net._compiled_call_impl
    )
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    hooks = (getattr(net, name) or getattr(nn.modules.module, f"_global{name}") for name in names)
    return net.forward if has_default_call and not any(hooks) else net


# The dicts of a module's children and buffers. Reading them by name takes ten times as long.
MODULE_TABLES = ("_modules", "_buffers")


def get_local_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module._parameters.values() if parameter is not None]


def get_local_tensors(module: nn.Module) -> list[Tensor]:
    """A module's parameters and buffers, without its children's, in a tenth of the time."""
    tensors = (*module._parameters.values(), *module._buffers.values())
    return [tensor for tensor in tensors if tensor is not None]


def get_inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensors that store the values of a subclass, such as a quantised weight."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    attributes = [getattr(tensor, name) for name in flatten()[0]] if flatten else []
    # DTensor also lists its device mesh.
    return [attribute for attribute in attributes if isinstance(attribute, Tensor)]


def disable_compilation() -> AbstractContextManager[Any]:
    """Runs compiled code eagerly. Setting the stance unconditionally would import the compiler."""
    compiler_imported = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiler_imported else nullcontext()


def abandon_capture(device: int, pool: tuple[int, int]) -> None:
    """Resets the allocator, which after a failed capture keeps using the pool and frees nothing."""
    with suppress(RuntimeError):  # the capture had ended
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
