"""A mock CUDA runtime for machines without a GPU. docs/gpu.md describes what it tests.

runtime.cpp replaces NVIDIA's runtime and driver, so that torch.cuda, Triton's compiler
and launcher, and the `cuda` back end's host code run unmodified. No device code runs: values.py
and kernels.py compute on the host what each launch would have written.
"""

import ctypes
import os

DIRECTORY_VARIABLE = "SDEKERN_STANDIN"  # the build directory; set in processes that use the mock
ACTIVE = DIRECTORY_VARIABLE in os.environ
# Without values a launch costs nothing, so a timing measures only the host.
COMPUTES = os.environ.get("SDEKERN_STANDIN_VALUES") != "0"


def read(name):
    """Reads a counter of runtime.cpp."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"standin_{name}").value
