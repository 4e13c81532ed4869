"""Builds the native back ends. Everything else about the package is in pyproject.toml."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Contraction is off so that SIMD bodies, scalar tails and CUDA threads round alike.
CXX_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-Wno-psabi"]
NVCC_FLAGS = ["-std=c++17", "-O3", "-fmad=false", "-Xcompiler=-fPIC,-ffp-contract=off"]
PYBIND11 = ["-isystem", pybind11.get_include()]
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_INSTRUCTION_SETS = {"avx2": [*AVX2, "-DSK_ISA_AVX2"], "avx512": [*AVX512, "-DSK_ISA_AVX512"]}
# Machine code for Turing, Ampere and Ada, Hopper and both Blackwell families, if this nvcc supports
# them. The driver compiles Hopper's PTX for later GPUs.
CUDA_ARCHITECTURES = (75, 80, 90, 100, 120)
SOURCES = sorted(str(path) for path in Path("csrc").rglob("*") if path.is_file())
CXX = shutil.which(
    shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")[0]
)
NVCC = None if os.environ.get("SDEKERN_NO_CUDA") else shutil.which("nvcc")


def get_cuda_targets() -> list[str]:
    supported = subprocess.check_output([NVCC, "--list-gpu-code"], text=True).split()
    numbers = [number for number in CUDA_ARCHITECTURES if f"sm_{number}" in supported]
    machine_code = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return [*machine_code, "-gencode=arch=compute_90,code=compute_90"]


class BuildKernels(build_ext):
    """Compiles each object with its own flags, which setuptools alone cannot do."""

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        newest = max(Path(source).stat().st_mtime for source in [*SOURCES, "setup.py"])
        if not self.force and target.exists() and target.stat().st_mtime > newest:
            return
        module = ext.name.rpartition(".")[2]
        cuda = module == "_cuda"
        defines = [f"-DSK_MODULE={module}", f"-DSK_HAS_CUDA={int(cuda)}"]
        jobs = [(self.compile_cxx, module, "csrc/bindings/module.cpp", [*defines, *PYBIND11])]
        if cuda:
            jobs.append((self.compile_cuda, "kernels", "csrc/cuda/launch.cu", get_cuda_targets()))
        else:
            instruction_sets = {"baseline": []} | (
                X86_INSTRUCTION_SETS if platform.machine() == "x86_64" else {}
            )
            jobs.append((self.compile_cxx, "launch", "csrc/cpu/launch.cpp", OPENMP))
            jobs += [
                (self.compile_cxx, name, "csrc/cpu/kernels.cpp", instruction_sets[name])
                for name in instruction_sets
            ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = [job.result() for job in [pool.submit(*job) for job in jobs]]
        target.parent.mkdir(parents=True, exist_ok=True)
        if cuda:
            # nvcc locates its static runtime, with which the module loads without a driver.
            self.run_nvcc("-shared", "-cudart=static", *objects, "-o", str(target))
        else:
            self.compiler.link_shared_object(
                objects, str(target), extra_postargs=OPENMP, target_lang="c++"
            )

    def compile_cxx(self, name: str, source: str, flags: list[str]) -> str:
        return self.compiler.compile(
            [source],
            output_dir=str(Path(self.build_temp, name)),
            extra_postargs=CXX_FLAGS + flags,
        )[0]

    def compile_cuda(self, name: str, source: str, flags: list[str]) -> str:
        target = Path(self.build_temp, f"{name}.o")
        target.parent.mkdir(parents=True, exist_ok=True)
        self.run_nvcc("-c", source, "--threads=0", *NVCC_FLAGS, *flags, "-o", str(target))
        return str(target)

    def run_nvcc(self, *arguments: str) -> None:
        if subprocess.run([NVCC, *arguments], check=False).returncode:
            raise SystemExit(
                "nvcc could not build the cuda back end (it needs CUDA 12 or newer). "
                "Set SDEKERN_NO_CUDA=1 to install without it; GPUs then use Triton."
            )


# Without a compiler, the `torch` and `triton` back ends are used. A failing compiler is an error.
modules = [] if not CXX else ["_cpu", "_cuda"] if NVCC else ["_cpu"]
setup(
    ext_modules=[Extension(f"sdekern.kernels.{name}", [], depends=SOURCES) for name in modules],
    cmdclass={"build_ext": BuildKernels},
)
