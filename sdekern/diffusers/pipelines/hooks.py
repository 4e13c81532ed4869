"""Routes a pipeline's network calls and scheduler steps to the `SkippingCall` of its call.

The accelerator is an attribute of the denoiser, so every pipeline that shares the denoiser has it.
A scheduler is observed through its class, so instances can be copied, replaced and type-checked.
The state of a call is stored in the pipeline's stack frame, so it belongs to one thread and is
released however the call ends.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._util.torch_private import MODULE_CALL, get_module_call
from .accelerator import Accelerator
from .call import Pipeline, find_pipeline_frame, get_current_call, get_denoisers
from .latents import bind_arguments
from .plan_scheduler import get_original_scheduler
from .skipping import SkippingCall
from .status import (
    ACCELERATOR,
    CallStatus,
    get_last_call,
    get_main_denoisers,
    set_last_call,
    unwrap_compiled,
)

_CALL = "<sdekern call>"
_OUTSIDE_PIPELINE = CallStatus(
    None, None, "The denoiser is called outside a pipeline, where the setting cannot be read."
)

_lock = threading.Lock()
_logger = logging.getLogger(__name__)


def get_accelerator(pipe: Pipeline) -> Accelerator | None:
    """That of `use_accelerator` if there is one, and otherwise the denoiser's."""
    for owner in (pipe, *get_main_denoisers(pipe)):
        if ACCELERATOR in vars(owner):
            return vars(owner)[ACCELERATOR]
    return None


def set_accelerator(pipe: Pipeline, accelerator: Accelerator | None) -> None:
    """Attaches `accelerator` to the denoiser. None removes it, and the hooks."""
    for module in get_main_denoisers(pipe):
        vars(module).pop(ACCELERATOR, None)
        if accelerator:
            vars(module)[ACCELERATOR] = accelerator
    if accelerator:
        _install_hooks(pipe)
    else:
        _remove_hooks(pipe)


@contextmanager
def use_accelerator(pipe: Pipeline, accelerator: Accelerator | None) -> Iterator[None]:
    """Overrides the denoiser's accelerator for calls of `pipe`, which no other thread may share."""
    attributes: dict[str, object] = pipe.__dict__
    attributes[ACCELERATOR] = accelerator
    try:
        if accelerator:
            _install_hooks(pipe)
        yield
    finally:
        del attributes[ACCELERATOR]
        if accelerator and not get_accelerator(pipe):
            _remove_hooks(pipe)


class _NetworkHook:
    """Replaces a module's whole call, so a skipped step runs no other hook and moves no weights."""

    def __init__(self, module: nn.Module) -> None:
        self.replaced = vars(module).get(MODULE_CALL)
        self._module = module
        self._evaluate = get_module_call(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = None if is_dynamo_compiling() else self._get_call()
        if call is None or call.is_busy:
            return self._evaluate(*args, **kwargs)
        call.is_busy = True
        try:
            return call.call_network(self._module, self._evaluate, args, kwargs)
        finally:
            call.is_busy = False

    def _get_call(self) -> SkippingCall | None:
        frame = find_pipeline_frame()
        if frame is None:
            module = unwrap_compiled(self._module)
            if ACCELERATOR in vars(module) and get_last_call(module) is not _OUTSIDE_PIPELINE:
                set_last_call(module, _OUTSIDE_PIPELINE)
                _logger.warning("No step is skipped. %s", _OUTSIDE_PIPELINE.fallback_reason)
            return None
        variables = frame.f_locals
        if variables.get(_CALL) is None:
            variables[_CALL] = _begin_call()
        return variables[_CALL]


def _begin_call() -> SkippingCall | None:
    call = get_current_call()
    accelerator = call and get_accelerator(call.pipe)
    if not (call and accelerator) or _has_scheduler_plan(call.pipe):
        return None
    _install_hooks(call.pipe)
    # The frame will own the result, which must not refer back to it.
    return SkippingCall(accelerator, replace(call, frame=None))


def _has_scheduler_plan(pipe: Pipeline) -> bool:
    """Whether a `PlanScheduler` has taken this call."""
    status = get_last_call(pipe)
    has_plans = hasattr(vars(pipe).get("scheduler"), "plans")
    return bool(has_plans and status and status.plan and not status.plan.skips)


def _install_hooks(pipe: Pipeline) -> None:
    with _lock:
        for module in get_denoisers(pipe).values():
            if not isinstance(vars(module).get(MODULE_CALL), _NetworkHook):
                # torch.compile must not trace the hook of the module that it wraps.
                _remove_hook(unwrap_compiled(module))
                vars(module)[MODULE_CALL] = _NetworkHook(module)
        if "scheduler" in vars(pipe):
            _observe_scheduler_class(type(get_original_scheduler(pipe)))


def _remove_hooks(pipe: Pipeline) -> None:
    with _lock:
        for module in get_denoisers(pipe).values():
            _remove_hook(module)
            _remove_hook(unwrap_compiled(module))


def _remove_hook(module: nn.Module) -> None:
    if isinstance(hook := vars(module).get(MODULE_CALL), _NetworkHook):
        del vars(module)[MODULE_CALL]
        if hook.replaced:
            vars(module)[MODULE_CALL] = hook.replaced


def _observe_scheduler_class(scheduler_class: type) -> None:
    """The wrappers stay, and do nothing outside the calls of an accelerated pipeline."""
    for name, wrap in (("step", _wrap_step), ("set_timesteps", _wrap_set_timesteps)):
        method = getattr(scheduler_class, name, None)
        if method and not hasattr(method, "_sdekern_observed"):
            wrapper = wrap(method)
            vars(wrapper)["_sdekern_observed"] = True
            setattr(scheduler_class, name, wrapper)


def _wrap_step(step: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(step)
    def observe_step(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        frame = None if is_dynamo_compiling() else find_pipeline_frame()
        call = frame and frame.f_locals.get(_CALL)
        if not call or call.is_busy:
            return step(scheduler, *args, **kwargs)
        arguments = bind_arguments(step, args, kwargs)
        call.is_busy = True
        try:
            return call.step_scheduler(
                scheduler, partial(step, scheduler, *args, **kwargs), arguments
            )
        finally:
            call.is_busy = False

    return observe_step


def _wrap_set_timesteps(set_timesteps: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(set_timesteps)
    def observe_set_timesteps(*args: Any, **kwargs: Any) -> Any:
        if frame := None if is_dynamo_compiling() else find_pipeline_frame():
            variables = frame.f_locals
            variables[_CALL] = None  # a pipeline may run several loops
            # Compiling, copying or adding a network since the last call leaves it with no hook.
            if get_accelerator(variables["self"]):
                _install_hooks(variables["self"])
        return set_timesteps(*args, **kwargs)

    return observe_set_timesteps
