"""The fields of a `Model`: everything that a bound network needs to evaluate `net`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._util.torch_private import find_first_parameter, list_modules
from ..kernels.checks import FLOAT_DTYPES, check_dtype
from ..ops import resolve_device
from ..processes import DiscreteVP, Process
from ..processes.predictions import check_prediction
from .clipping import ClippingOptions
from .evaluation_mode import EvaluationMode
from .layout import Layout
from .modules import ModuleSearch
from .probing import ProbeCache

UserFunction = Callable[..., Any]
# The dtype of the state, the dtype of the network's input, and the device.
Placement = tuple[torch.dtype, torch.dtype, torch.device]


@dataclass(frozen=True, eq=False)
class NetworkSpec(ClippingOptions):
    """The base class of `Model`, which documents the fields."""

    net: UserFunction
    process: Process
    prediction: str = "eps"
    _: KW_ONLY
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    device: torch.device | str | None = None
    learned_variance: bool = False
    integer_time: bool = False
    project: UserFunction | None = None
    layout: Layout | None = field(default=None, repr=False)  # set by `Model.with_layout`

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.net):
            raise TypeError(f"net must be callable as net(x, t), got {type(self.net).__name__}.")
        if not isinstance(self.process, Process):
            raise TypeError(f"process must be an instance such as sk.VP(), got {self.process!r}.")
        check_prediction(self.prediction)
        if self.dtype is not None:
            check_dtype("dtype", self.dtype)
        if self.integer_time and not isinstance(self.process, DiscreteVP):
            raise ValueError(f"integer_time=True needs a DiscreteVP process, got {self.process}.")
        if not (self.project is None or callable(self.project)):
            raise TypeError(f"project must be callable as project(x), got {self.project!r}.")
        if self.learned_variance and (self.project or self.layout):
            raise ValueError(
                "learned_variance=True supports neither project= nor a dict of tensors. "
                "Drop the variance channels in net, and omit learned_variance."
            )

    def __getstate__(self) -> dict[str, object]:
        """Omits the caches, which refer to local functions and device memory."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def probe_cache(self) -> ProbeCache:
        """The results of probing this network, shared by all its bound networks."""
        return ProbeCache()

    @cached_property
    def _module_search(self) -> ModuleSearch:
        return ModuleSearch(self.net)

    def get_root_modules(self) -> list[nn.Module]:
        """Returns `net` if it is a module, and the modules that its code refers to."""
        if not is_dynamo_compiling():
            return self._module_search.get_root_modules()
        # torch.compile cannot trace a search, so it gets the result of the last one.
        return [self.net] if isinstance(self.net, nn.Module) else self._module_search.last_roots

    def modules(self) -> list[nn.Module]:
        """Returns the root modules and all their submodules."""
        return list_modules(self.get_root_modules())

    def enter_evaluation_mode(self) -> EvaluationMode:
        """Returns a context manager that puts the network in evaluation mode."""
        return EvaluationMode(self.get_root_modules())

    def get_placement(
        self, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> Placement:
        """Returns the dtype of the state, the dtype of the network's input, and the device.

        `dtype` and `device` describe the user's samples, if known. The parameters are inspected on
        every call, because a module can be moved after it was wrapped.
        """
        weight = None
        if isinstance(net := self.net, nn.Module):
            weight = find_first_parameter(net, FLOAT_DTYPES)
            if weight is None:
                weight = next((item for item in net.buffers() if item.dtype in FLOAT_DTYPES), None)
        # The dtype of a buffer does not determine the dtype of the input.
        input_dtype = self.dtype or (weight.dtype if isinstance(weight, nn.Parameter) else None)
        input_dtype = input_dtype or dtype or torch.get_default_dtype()
        state_dtype = torch.float64 if torch.float64 in (dtype, input_dtype) else torch.float32
        if device is None:
            device = self.device
            if device is None and weight is not None:
                return state_dtype, input_dtype, weight.device
        return state_dtype, input_dtype, resolve_device(device)
