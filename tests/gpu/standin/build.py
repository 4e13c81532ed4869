"""Builds the mock runtime, and the `cuda` back end against it, once per version of the sources."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pybind11
from filelock import FileLock

from . import DIRECTORY_VARIABLE

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CACHE = ROOT / "build" / "standin"
SITE = Path(find_spec("torch").origin).parents[1]
TOOLKIT = SITE / "nvidia" / "cu13"
RUNTIME = "libcudart.so.13"


def get_missing_requirement():
    """A message that names what is missing to build the mock runtime, or None."""
    if sys.platform != "linux" or not (TOOLKIT / "lib" / RUNTIME).exists():
        return "The mock CUDA runtime needs Linux and a torch wheel for CUDA 13."
    if not (shutil.which("g++") and shutil.which("nm") and find_spec("triton")):
        return "The mock CUDA runtime needs g++, nm and Triton."
    return None


def get_environment():
    """The variables under which a process, and those that it starts, use the mock runtime."""
    runtime = _build_once("runtime", [HERE / "runtime.cpp"], _build_runtime)
    # The sources of the sdekern that will be imported, which need not be this checkout's.
    csrc = Path(find_spec("sdekern").origin).parents[1] / "csrc"
    sources = sorted(path for path in csrc.rglob("*") if path.is_file())
    module = _build_once(
        "module", sources, lambda directory: _build_module(directory, csrc, runtime)
    )
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def extend_search_path(name, first, *last):
        return os.pathsep.join(str(part) for part in (first, variables.get(name), *last) if part)

    return variables | {
        DIRECTORY_VARIABLE: str(module),
        "LD_PRELOAD": str(runtime / RUNTIME),
        "LD_LIBRARY_PATH": extend_search_path("LD_LIBRARY_PATH", runtime),
        "PYTHONPATH": extend_search_path("PYTHONPATH", HERE / "startup", ROOT),
        "TRITON_LIBCUDA_PATH": str(runtime),
        # What Triton links against the mock must stay out of the user's own cache.
        "TRITON_CACHE_DIR": str(runtime / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(runtime / "inductor"),
    }


def _build_once(name, sources, build):
    contents = b"".join(path.read_bytes() for path in [Path(__file__), *sources])
    digest = hashlib.sha256(contents + f"{SITE} {shutil.which('nvcc')}".encode()).hexdigest()
    directory = CACHE / f"{name}-{digest[:12]}"
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        if not (directory / "done").exists():
            build(directory)
            (directory / "done").touch()
    return directory


def _build_runtime(directory):
    # Triton's headers supply the crt/ directory that the runtime's wheel lacks.
    headers = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "include"
    exported = _run("nm", "-D", "--defined-only", TOOLKIT / "lib" / RUNTIME)
    names = set(re.findall(r" T (\w+)", exported))
    names |= set(re.findall(r"\bcu(?!GetProcAddress)[A-Z]\w+", (headers / "cuda.h").read_text()))
    stubs = (f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in sorted(names))
    (directory / "stubs.c").write_text("".join(stubs))
    (directory / "versions").write_text(f"{RUNTIME} {{ global: *; }};")
    _run(
        *("g++", "-O1", "-shared", "-fPIC", HERE / "runtime.cpp"),
        *("-I", TOOLKIT / "include", "-idirafter", headers, "-xc", directory / "stubs.c"),
        *(
            f"-Wl,-soname,{RUNTIME},--version-script={directory / 'versions'}",
            "-o",
            directory / RUNTIME,
        ),
    )
    for driver in ("libcuda.so", "libcuda.so.1"):
        (directory / driver).unlink(missing_ok=True)
        (directory / driver).symlink_to(RUNTIME)


def _build_module(directory, csrc, runtime):
    """The installed module links its own runtime, which would look for a real driver."""
    if not shutil.which("nvcc") or "release 13" not in _run("nvcc", "--version"):
        return
    _run(
        *("nvcc", "-std=c++17", "-O1", "-shared", "-cudart=none", "-fdevice-syntax-only"),
        *(
            "-Xcompiler=-fPIC,-ffp-contract=off,-fvisibility=hidden",
            "-I",
            sysconfig.get_path("include"),
        ),
        *("-I", pybind11.get_include()),
        *("-DSK_MODULE=_cuda", "-DSK_HAS_CUDA=1", csrc / "bindings" / "module.cpp"),
        *(*csrc.glob("cuda/*.cu"), f"-L{runtime}", f"-l:{RUNTIME}", "-o", directory / "_cuda.so"),
    )


def _run(*command):
    return subprocess.check_output(command, text=True)
