"""List the back ends and check each against the torch back end."""

import argparse
import platform

import torch

from .. import __version__
from ..kernels import backends


def run(options: argparse.Namespace) -> int:
    print(f"sdekern {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    all_passed = True
    for device in (torch.device("cpu"), *gpus):
        threads = f"{platform.machine()}, {torch.get_num_threads()} threads"
        print(f"\n{device} ({torch.cuda.get_device_name(device) if device in gpus else threads})")
        for name in backends.NAMES:
            passed, status = _check_backend(name, device)
            all_passed &= passed
            print(f"  {name:<7} {status}")
        print(f"  in use: {backends.select(device).name}")
    if not backends.NATIVE:
        print(
            "\nThe C++ extension is missing. Sampling, plans, calibration and the drop-ins run "
            f"without it, but the likelihood does not. {backends.INSTALL_HINTS['cpu']}"
        )
    if not gpus:
        print("\nNo CUDA device was found.")
    return 0 if all_passed else 1


def _check_backend(name: str, device: torch.device) -> tuple[bool, str]:
    """Return whether the back end passed or is expected to be absent, and a status line."""
    try:
        backend = backends.load(name, device)
    except backends.BackendError as error:
        is_optional = isinstance(error.__cause__, ModuleNotFoundError)
        is_expected = is_optional or name not in backends.get_backend_names(device)
        return is_expected, f"{'unavailable' if is_expected else 'FAILED'}: {error}"
    try:
        difference = backends.compare_with_torch(backend, device)
    except RuntimeError as error:
        return False, f"FAILED: {error}"
    return True, f"ok ({backend.description}; differs from torch by {difference:.1e})"
