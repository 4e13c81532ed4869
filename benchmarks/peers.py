"""Loads the libraries that tests and benchmarks compare with."""

import importlib.util
import sys
from functools import cache
from types import ModuleType


@cache
def import_k_diffusion_sampling():
    """Import `k_diffusion.sampling`. Raises ModuleNotFoundError if it is not installed.

    Importing the package would import its training libraries. The samplers use one function of
    `k_diffusion.utils`, so they are loaded under a private package that defines only that.
    """
    spec = importlib.util.find_spec("k_diffusion")
    if spec is None:
        raise ModuleNotFoundError("k-diffusion is not installed.", name="k_diffusion")
    package = ModuleType("_k_diffusion_samplers")
    package.__path__ = list(spec.submodule_search_locations)
    package.utils = ModuleType(f"{package.__name__}.utils")
    package.utils.append_dims = lambda x, ndim: x[(..., *[None] * (ndim - x.ndim))]
    sys.modules[package.__name__] = package
    return importlib.import_module(f"{package.__name__}.sampling")
