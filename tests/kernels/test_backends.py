"""Choosing a back end, and building the GPU ones without a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from sdekern import ops
from sdekern.cli import main
from sdekern.kernels import backends
from sdekern.kernels.backends import compare_with_torch
from sdekern.kernels.torch_backend import TorchBackend
from tests.support import ROOT


def run_python(*arguments, **environment):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run(
        [sys.executable, *arguments],
        env=variables | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


class InaccurateBackend(TorchBackend):
    def trace(self, total, products, weight, *rest):
        return super().trace(total, products, 1.01 * weight, *rest)


def test_the_variable_forces_a_back_end(monkeypatch):
    x = torch.ones(2, 3)
    ops.ve_euler_step(x, x, 2.0, 1.0)
    monkeypatch.setenv("SDEKERN_BACKEND", "cuda")
    with pytest.raises(backends.BackendError, match="cuda back end"):
        ops.ve_euler_step(x, x, 2.0, 1.0)
    assert ops.ve_euler_step(x, x, 2.0, 1.0, backend="torch").eq(0.25).all()
    with pytest.raises(ValueError, match="Unknown back end 'gpu'"):
        ops.ve_euler_step(x, x, 2.0, 1.0, backend="gpu")


def test_a_gpu_back_end_that_fails_its_check_is_dropped_or_raises(monkeypatch):
    gpu, cpu = torch.device("cuda", 0), torch.device("cpu")
    fakes = {"cuda": InaccurateBackend(), "triton": TorchBackend()}
    monkeypatch.setattr(backends, "_selected", {})
    monkeypatch.setattr(backends, "_import_backend", fakes.get)
    monkeypatch.setattr(backends, "is_capturing", lambda device: False)
    monkeypatch.setattr(backends, "compare_with_torch", lambda b, _: compare_with_torch(b, cpu))
    with pytest.warns(RuntimeWarning, match="cuda back end failed.*differ"):
        assert backends.select(gpu) is fakes["triton"]
    with pytest.raises(backends.BackendError, match="differ"):
        backends.select(gpu, "cuda")


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    assert "cpu     ok" in capsys.readouterr().out


@pytest.mark.slow
def test_import_loads_no_optional_dependency():
    heavy = "{'diffusers', 'PIL', 'matplotlib', 'triton'}"
    result = run_python("-c", f"import sys, sdekern; print({heavy} & set(sys.modules))")
    assert result.stdout == "set()\n", result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    if isa == "avx2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this processor has no AVX2")
    files = [f"tests/kernels/test_{name}.py" for name in ("step", "noise", "trace")]
    only = "cpu and not 32_bits"
    result = run_python("-m", "pytest", "-q", "-k", only, *files, SDEKERN_CPU_ISA=isa)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_triton_kernels_compile_for_gpus(tmp_path):
    pytest.importorskip("triton")
    result = run_python("-m", "tests.kernels.compile_triton", TRITON_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("step_kernel") == result.stdout.count("fill_kernel") == 3
    assert all(result.stdout.count(f"{name}_kernel") == 3 for name in ("trace", "moments"))
