"""Captures a function of tensors as CUDA graphs, one for each shape of its arguments."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from .._util import is_capturing, record_tensor_reads, torch_private, tree_map_only
from .._util.torch_private import get_inner_tensors, get_local_tensors, list_modules
from ..kernels import NoiseKey, convert_key_to_tensors
from ..model import Model, Variables
from ..model.modules import ModuleSearch
from .graph_arguments import GraphArguments

MAX_GRAPHS = 8  # each owns the memory of a whole run

_Result = TypeVar("_Result")


class CaptureError(RuntimeError):
    """The network does something that a CUDA graph cannot record."""


class _Graph(Generic[_Result]):
    """A captured call, with the external tensors and variables that it depends on.

    A graph reads whatever is stored at its addresses. Keeping the old memory alive would replay old
    weights and defeat offloading, so the tensors are tracked by weak reference instead.
    """

    def __init__(
        self,
        function: Callable[..., _Result],
        arguments: GraphArguments,
        model: Model,
        device: torch.device,
    ) -> None:
        self.buffers = [tensor.detach().clone() for tensor in arguments.tensors]
        # A replay reads the buffers, and `run` keeps the objects in the cache's key alive.
        self._run = partial(function, *arguments.rebuild(self.buffers))
        self._dependencies = (model.net, *arguments.user_objects)
        self._search = ModuleSearch(self._dependencies)
        self._variables: Variables | None = None
        self._external_tensors: list[weakref.ref[Tensor]] = []
        self.replay = capture(self._run, device, self._find_dependencies)
        # A tensor that was freed before the end of the capture is not part of the graph.
        self._external_tensors = [ref for ref in self._external_tensors if ref() is not None]
        self._addresses = self._get_addresses()
        if self._variables:
            self._variables.ignore_changed()

    def is_stale(self) -> bool:
        if self._addresses != self._get_addresses():
            return True
        return self._variables is not None and self._variables.has_changed()

    def _find_dependencies(self, run: Callable[[], object]) -> None:
        # This follows the warm-up, so attributes that the network initializes lazily are tracked.
        self._variables = Variables(self._dependencies, follows_tensors=True)
        _, tensors = record_tensor_reads(run)
        # A module's tensors are looked up at each call, because they may have been replaced.
        modules = list_modules(self._search.get_root_modules())
        module_ids = {id(tensor) for module in modules for tensor in get_local_tensors(module)}
        self._external_tensors = [weakref.ref(x) for x in tensors if id(x) not in module_ids]

    def _get_addresses(self) -> list[object]:
        modules = list_modules(self._search.get_root_modules())
        module_tensors = (tensor for module in modules for tensor in get_local_tensors(module))
        external_tensors = (ref() for ref in self._external_tensors)
        return [*map(id, modules), *map(_get_address, (*module_tensors, *external_tensors))]


def _get_address(tensor: object) -> object:
    """Returns the address and layout of a tensor's memory."""
    if not isinstance(tensor, Tensor):  # freed, or the device mesh of a DTensor
        return None
    if type(tensor) not in (Tensor, nn.Parameter) and (inner := get_inner_tensors(tensor)):
        return list(map(_get_address, inner))
    try:
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    except (RuntimeError, ValueError):  # sparse or uninitialized
        return id(tensor)


class GraphCache(Generic[_Result]):
    """Tensors in the arguments are copied into fixed buffers, and results are copied out.

    Any other value is frozen in the graph, so a new value causes a new capture. So does moving,
    replacing or freeing a tensor that the function reads, or rebinding a variable of the model.
    """

    def __init__(self, function: Callable[..., _Result], model: Model) -> None:
        self._function = function
        self._model = model
        self._graphs: OrderedDict[Hashable, _Graph[_Result]] = OrderedDict()
        self._lock = threading.Lock()
        self._last_streams: dict[torch.device, torch.cuda.Stream] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy captures its own graphs."""
        return GraphCache, (self._function, self._model)

    def __call__(self, device: torch.device, *arguments: object) -> _Result:
        if is_capturing(device):
            return self._function(*arguments)  # the work becomes part of the caller's graph
        graph_arguments = GraphArguments(arguments, device)
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        key = (device, autocast, graph_arguments.key)
        # Buffers that were made under inference_mode could not be written outside it.
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._wait_for_last_call(device)
            graph = self._graphs.pop(key, None)
            if graph and graph.is_stale():
                graph = None  # frees its memory before the new capture
            if graph is None:
                graph = _Graph(self._function, graph_arguments, self._model, device)
            self._graphs[key] = graph
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
            for buffer, tensor in zip(graph.buffers, graph_arguments.tensors, strict=True):
                buffer.copy_(tensor)
            return tree_map_only(Tensor, Tensor.clone, graph.replay())

    def _wait_for_last_call(self, device: torch.device) -> None:
        """Calls share the buffers, including calls on different streams."""
        if device.type == "cuda":
            stream = torch.cuda.current_stream(device)
            if self._last_streams.setdefault(device, stream) != stream:
                stream.wait_stream(self._last_streams[device])
                self._last_streams[device] = stream


def copy_key_to_buffers(key: NoiseKey, x: Tensor) -> NoiseKey:
    """Returns the key with its seed and ids as tensors, so that a replay can change them."""
    return (*convert_key_to_tensors(key, len(x), x.device), key[2])


def capture(
    run: Callable[[], _Result],
    device: torch.device,
    inspect: Callable[[Callable[[], _Result]], None] | None = None,
) -> Callable[[], _Result]:
    """Returns a function that repeats `run` on the current contents of the tensors it read.

    `inspect(run)` is called between the warm-up and the capture.
    """
    if device.type != "cuda":
        return run
    # Autocast's cached copies of the weights would be freed while the graph still reads them.
    autocast = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    uncached = torch.autocast("cuda", autocast[1], enabled=autocast[0], cache_enabled=False)
    with torch.cuda.device(device), uncached:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                run()  # compiles, tunes and checks back ends, none of which a capture allows
                if inspect:
                    inspect(run)
                graph = torch.cuda.CUDAGraph()
                result = record_call(run, _open_capture(graph, stream))
        finally:
            torch.cuda.current_stream().wait_stream(stream)

    def replay() -> _Result:
        with torch.cuda.device(device):
            graph.replay()
        return result

    return replay


@contextmanager
def _open_capture(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    pool = torch.cuda.graph_pool_handle()
    # Other threads, such as a data loader's, can still use the device.
    capture_graph = partial(torch.cuda.graph, stream=stream, capture_error_mode="thread_local")
    try:
        with capture_graph(graph, pool):
            yield
    except RuntimeError:
        torch_private.abandon_capture(stream.device_index, pool)
        # torch's generator raises until a capture has ended successfully.
        with capture_graph(torch.cuda.CUDAGraph()):
            torch.zeros(1, device=stream.device)
        raise


def record_call(run: Callable[[], _Result], recording: AbstractContextManager[object]) -> _Result:
    """Calls `run` in the `recording` context, and explains a failure."""
    try:
        with recording:
            return run()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        # Ending a broken capture raises again; the first error is the one that names the cause.
        cause = error.__context__ or error
        raise CaptureError(
            f"The network runs, but cannot be captured as a CUDA graph: {cause}\n"
            "A captured network may not read tensor values on the host (.item(), .cpu(), `if` on a "
            "tensor), copy from the host, or make shapes that depend on data. Remove that, or "
            "omit graph=True."
        ) from error
