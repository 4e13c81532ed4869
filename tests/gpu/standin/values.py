"""Computes on the host the results of torch's CUDA operators and graphs.

Each operator first runs its real CUDA kernel, which validates, allocates, launches and synchronizes
as on a GPU. Its CPU kernel then writes the values into the same memory: immediately, or at each
replay if the stream is capturing.
"""

import ctypes
import re
import threading
import warnings
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# These only manage memory, and need no values.
NO_VALUES = re.compile(
    r"empty.*|resize_|set_|record_stream|is_set_to|_local_scalar_dense|_efficientzerotensor"
)
# These need cuBLAS, cuDNN or cuSOLVER, or read back what a kernel wrote.
SYNCHRONIZING = re.compile(r"nonzero|equal|_?linalg_eigh")
NO_REAL_KERNEL = re.compile(
    r"(add|badd)?(b?mm|mv)|dot|_addmm_activation|convolution.*|_?linalg_(?!vector_norm).*|"
    + SYNCHRONIZING.pattern
)
# These reach a device without having a kernel of their own for it.
SHARED = ["aten::copy_", "aten::convolution", "aten::convolution_backward"]

_library = torch.library.Library("aten", "IMPL")
_state = threading.local()
_tape = None  # the work recorded by the current capture


def install():
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        for name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *SHARED}:
            namespace, _, full_name = name.partition("::")
            base, _, overload = full_name.partition(".")
            if namespace == "aten" and not NO_VALUES.fullmatch(base):
                _override(getattr(getattr(torch.ops.aten, base), overload or "default"), base)
    # Attention then uses its math back end, which a CPU can compute.
    for name in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)
    torch.backends.cudnn.enabled = False
    _record_graphs()


def enqueue(work):
    """Runs `work` now, or records it if the current stream is capturing."""
    if _tape is None or not torch.cuda.is_current_stream_capturing():
        work()
    else:
        _tape.append(work)


def view_on_host(value):
    """For a CUDA tensor, a CPU tensor over the same bytes. Like a pointer, it owns nothing."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(view_on_host, value))
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
        storage = value.untyped_storage()
        memory = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), torch.device("cpu"), storage.nbytes()
        )
        view = torch.empty(0, dtype=value.dtype, device="cpu")
        view.set_(memory, value.storage_offset(), value.shape, value.stride())
        torch._C._set_neg(view, value.is_neg())
        torch._C._set_conj(view, value.is_conj())
        return view


def _override(op, name):
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return
    real = torch.library.get_kernel(op, "CUDA").call_boxed
    launch = partial(_allocate, op, name) if NO_REAL_KERNEL.fullmatch(name) else real
    takes_tensor = [
        isinstance(argument.type, torch.TensorType) for argument in op._schema.arguments
    ]

    def kernel(keys, *args, **kwargs):
        args = tuple(map(partial(_as_tensor, args), takes_tensor, args))
        # An operator that writes in place may call others, and must not be applied twice.
        if getattr(_state, "writing", False):
            return launch(keys, *args, **kwargs)
        random = _make_host_generator(op, args, kwargs)
        _state.writing = op._schema.is_mutable
        try:
            result = launch(keys, *args, **kwargs)
        finally:
            _state.writing = False
        options = {key: view_on_host(value) for key, value in kwargs.items()} | random
        enqueue(partial(_compute, op, view_on_host(args), options, view_on_host(result)))
        return result

    _library.impl(op, kernel, "CUDA", with_keyset=True)


def _as_tensor(args, expects_tensor, value):
    """The 2.0 of `x * 2.0` arrives as a number, and a kernel expects a tensor."""
    if not (expects_tensor and isinstance(value, int | float)):
        return value
    other = next(x for x in args if isinstance(x, Tensor))
    keeps_dtype = other.ndim and other.is_floating_point()
    dtype = torch.float64 if keeps_dtype else torch.result_type(other, value)
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")


def _compute(op, args, kwargs, result):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        values = op(*args, **kwargs)
        for target, value in zip(tree_leaves(result), tree_leaves(values), strict=True):
            if isinstance(target, Tensor) and value is not None and target.shape == value.shape:
                target.copy_(value)


def _allocate(op, name, keys, *args, **kwargs):
    """Replaces a real kernel: allocates, launches and synchronizes, but computes nothing."""
    (device,) = {leaf.device for leaf in tree_leaves(args) if isinstance(leaf, Tensor)}
    stream = torch.cuda.current_stream(device)
    ctypes.CDLL(None).standin_launch(ctypes.c_void_p(stream.cuda_stream))
    if SYNCHRONIZING.fullmatch(name):
        stream.synchronize()
    out = kwargs.pop("out", None)
    shapes = getattr(torch.ops.aten, name)(*view_on_host(args), **kwargs)
    if out is not None:
        return out.resize_(shapes.shape)
    return tree_map_only(Tensor, partial(torch.empty_like, device=device), shapes)


def _make_host_generator(op, args, kwargs):
    """As a keyword, a CPU generator whose numbers follow from the state of the CUDA one."""
    if not any(a.name == "generator" and a.kwarg_only for a in op._schema.arguments):
        return {}
    device = next(x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
    source = kwargs.get("generator") or torch.cuda.default_generators[device.index]
    state = (
        (source.initial_seed(), source.get_offset()) if _tape is None else (id(_tape), len(_tape))
    )
    return {"generator": torch.Generator().manual_seed(abs(hash(state)))}


def _record_graphs():
    graph_type = torch.cuda.CUDAGraph
    begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay

    def capture_begin(graph, *args, **kwargs):
        global _tape
        begin(graph, *args, **kwargs)
        _tape = graph.tape = []

    def capture_end(graph):
        global _tape
        _tape = None
        end(graph)

    def replay_tape(graph):
        replay(graph)
        for work in graph.tape:
            enqueue(work)

    graph_type.capture_begin, graph_type.capture_end = capture_begin, capture_end
    graph_type.replay = replay_tape
