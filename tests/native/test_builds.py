"""Builds of csrc/ that the installed extension does not cover."""

import os
import platform
import re
import runpy
import shutil
import subprocess
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="compares x86-64 with Arm"),
]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
Hashes = namedtuple("Hashes", "noise everything")


def parse_hashes(output):
    return Hashes(*output.split()[1:])


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def run(*command, **environment):
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def build_settings():
    with mock.patch("setuptools.setup"):
        return runpy.run_path(str(ROOT / "setup.py"))


def build(compiler, flags, instruction_sets, directory):
    sources = [("csrc/cpu/kernels.cpp", extra) for extra in [[], *instruction_sets]]
    sources += [("csrc/cpu/launch.cpp", []), ("tests/native/run_kernels.cpp", [])]

    def compile_object(n):
        source, extra = sources[n]
        run(compiler, "-c", source, *flags, *extra, "-o", directory / f"{n}.o")
        return directory / f"{n}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        run(
            compiler,
            *pool.map(compile_object, range(len(sources))),
            *flags,
            "-o",
            directory / "run_kernels",
        )
    return directory / "run_kernels"


@pytest.fixture(scope="module")
def sanitized_hashes(build_settings, tmp_path_factory):
    flags = [*build_settings["CXX_FLAGS"], "-O0", "-fopenmp", *SANITIZERS]
    program = build(
        "g++",
        flags,
        build_settings["X86_INSTRUCTION_SETS"].values(),
        tmp_path_factory.mktemp("x86"),
    )
    # The empty name asks for the widest instruction set, and the program says which that was.
    outputs = (run(program, SDEKERN_CPU_ISA=isa).split() for isa in ("baseline", "avx2", ""))
    return {isa: Hashes(*hashes) for isa, *hashes in outputs}


@needs("g++")
def test_clean_under_sanitizers_with_the_same_noise_on_sse2(sanitized_hashes):
    assert sanitized_hashes["baseline"].noise == sanitized_hashes["avx2"].noise


@needs("g++")
def test_avx512_gives_the_same_bits(sanitized_hashes):
    if "avx512" not in sanitized_hashes:
        pytest.skip("this processor has no AVX-512")
    assert sanitized_hashes["avx512"] == sanitized_hashes["avx2"]


@needs("g++", "aarch64-linux-gnu-g++", "qemu-aarch64")
def test_arm_gives_the_same_bits(build_settings, sanitized_hashes, tmp_path):
    flags = [*build_settings["CXX_FLAGS"], "-O1", "-static"]
    program = build("aarch64-linux-gnu-g++", flags, [], tmp_path)
    assert parse_hashes(run("qemu-aarch64", program)) == sanitized_hashes["avx2"]


@needs("g++", "clang++")
def test_clang_gives_the_same_bits(build_settings, sanitized_hashes, tmp_path):
    flags = [*build_settings["CXX_FLAGS"], "-O1"]
    program = build("clang++", flags, build_settings["X86_INSTRUCTION_SETS"].values(), tmp_path)
    assert parse_hashes(run(program, SDEKERN_CPU_ISA="avx2")) == sanitized_hashes["avx2"]


@needs("g++")
def test_dlpack_declarations_match_the_header_in_torch():
    include = Path(torch.__file__).parent / "include"
    run("g++", "-std=c++17", "-fsyntax-only", "-I", include, "tests/native/dlpack_layout.cpp")


@needs("nvcc")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_cuda_kernels_stay_in_registers(build_settings, architecture, tmp_path):
    options = [*build_settings["NVCC_FLAGS"], f"-arch={architecture}", "-Xptxas=-v", "-cubin"]
    report = run("nvcc", "csrc/cuda/launch.cu", *options, "-o", tmp_path / "kernels.cubin")
    frames = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", report
    )
    assert len(frames) >= 16 and set(frames) == {("0", "0", "0")}, report
