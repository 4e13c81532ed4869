"""Computes on the host the results of both GPU back ends' launches."""

import os
import sys
import threading
from functools import cache, partial, wraps
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import BuiltinFunctionType
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaLauncher
from triton.language import core  # noqa: F401  (the interpreter patches what is imported here)
from triton.runtime import interpreter

from . import DIRECTORY_VARIABLE, read
from .values import enqueue, view_on_host

NATIVE = "sdekern.kernels._cuda"
_interpreting = threading.Lock()


def load_native():
    """Replaces the installed `cuda` back end with the one that is linked against the mock."""
    path = Path(os.environ[DIRECTORY_VARIABLE], "_cuda.so")
    sys.modules[NATIVE] = None
    if path.exists():
        spec = spec_from_file_location(NATIVE, path)
        sys.modules[NATIVE] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[NATIVE])


def install():
    native = sys.modules[NATIVE]
    for name, function in vars(native).items() if native else ():
        if isinstance(function, BuiltinFunctionType):
            setattr(native, name, _repeat_on_host(function))
    _interpret_triton_launches()


def _repeat_on_host(function):
    """Repeats each launch on CPU views, where the `cuda` back end runs its blocks in sequence."""

    @wraps(function)
    def call(*args):
        before = read("launches")
        result = function(*args)
        if read("launches") > before:
            enqueue(partial(_call_without_modes, function, view_on_host(args)))
        return result

    return call


def _call_without_modes(function, args):
    with torch._C.DisableTorchFunction():
        assert function(*args) is not False


def _interpret_triton_launches():
    """Triton's interpreter runs each kernel with the addresses and values of its launch."""
    prepare, launch = CudaLauncher.__init__, CudaLauncher.__call__

    def prepare_and_store_source(launcher, source, metadata):
        prepare(launcher, source, metadata)
        launcher.source = source

    def launch_and_interpret(launcher, *args):
        launch(launcher, *args)
        type_names = launcher.source.signature.values()
        arguments = list(map(_convert_argument, type_names, args[-len(type_names) :]))
        enqueue(partial(_interpret, launcher.source.fn, args[:3], arguments))

    CudaLauncher.__init__, CudaLauncher.__call__ = prepare_and_store_source, launch_and_interpret


def _convert_argument(type_name, value):
    if isinstance(type_name, tuple):
        return tuple(map(_convert_argument, type_name, value))
    if type_name == "constexpr":
        return value
    dtype = tl.str_to_ty(type_name, None)
    number = value.data_ptr() if isinstance(value, torch.Tensor) else value
    data = np.array([number], dtype=interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


@cache
def _rewrite(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _interpret(kernel, grid, arguments):
    def call(function, *args, **kwargs):
        return _rewrite(function.fn)(*args, **kwargs)

    with _interpreting, mock.patch.object(triton.JITFunction, "__call__", call):
        language = interpreter._patch_lang(_interpret)
        try:
            interpreter.interpreter_builder.set_grid_dim(*grid)
            for program in np.ndindex(grid):
                interpreter.interpreter_builder.set_grid_idx(*program)
                kernel(*arguments)
        finally:
            language.restore()
