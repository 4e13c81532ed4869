"""Installs where there is no C++ compiler, or one that fails."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import sdekern as sk
from tests.support import ROOT

pytestmark = pytest.mark.slow

PROGRAM = """
import sys, torch, sdekern as sk
from sdekern.cli import main
assert sk.__file__.startswith(sys.argv[1])
model = sk.GaussianMixture.random(3).model(sk.VP())
plan = sk.calibrate(model, (3,), 3, seed=0, paths=32, teacher_steps=16, rounds=0, progress=False)
samples = [sk.sample(model, (5, 3), solver=one, seed=1) for one in ("unipc", "ddpm", plan)]

import diffusers, sdekern.diffusers
x = torch.randn(2, 3)
steps = []
for module in (diffusers, sdekern.diffusers):
    scheduler = module.DDIMScheduler()
    scheduler.set_timesteps(5)
    steps.append(scheduler.step(x.sin(), scheduler.timesteps[0], x).prev_sample)
torch.testing.assert_close(*steps)
plan.save("plan.json"), torch.save(samples, "samples.pt")
assert main(["doctor"]) == 0 and main(["demo"]) == 1
"""


def install(directory, compiler):
    source = directory / "source"
    for name in ("sdekern", "csrc"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", directory / "site"]
    command = [sys.executable, "-m", "pip", "install", *options, source]
    variables = os.environ | {"CC": compiler, "CXX": compiler}
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_with_no_compiler_all_but_the_likelihood_runs_and_gives_the_same_samples(tmp_path):
    installed = install(tmp_path, "no-such-compiler")
    assert installed.returncode == 0, installed.stderr
    site = str(tmp_path / "site")
    result = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", PROGRAM, site],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": site},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "The C++ extension is missing" in result.stdout and "in use: torch" in result.stdout
    assert "likelihood needs sdekern's C++ extension. Install a C++ compiler" in result.stderr
    model, plan = sk.GaussianMixture.random(3).model(sk.VP()), sk.load_plan(tmp_path / "plan.json")
    native = [sk.sample(model, (5, 3), solver=one, seed=1) for one in ("unipc", "ddpm", plan)]
    torch.testing.assert_close(torch.load(tmp_path / "samples.pt"), native, atol=1e-4, rtol=0)


def test_a_compiler_that_fails_is_an_error(tmp_path):
    assert install(tmp_path, "false").returncode
