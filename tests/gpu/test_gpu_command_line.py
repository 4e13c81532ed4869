"""The commands on a GPU, alone and with a GPU for each rank."""

import os
import subprocess
import sys

import numpy as np
import pytest

from sdekern.cli import main
from tests.cli.processes import LOOPBACK, free_port
from tests.support import ROOT

MODEL = "tests.cli.models:gaussian"
RANK = """
import argparse, sys, torch
from sdekern import distributed
from sdekern.cli.options import get_device
from tests.gpu.support import get_initialized_devices

rank = int(sys.argv[1])
device = get_device(argparse.Namespace(device=None))
assert not torch.cuda.is_initialized()
with distributed.joined(device):
    assert torch.distributed.get_backend() == "gloo"
    index = torch.ones(1, device=device).get_device()
    assert distributed.gather(lambda ids: torch.tensor([index]), 2, 1).tolist() == [0, 1]
assert get_initialized_devices() == [rank]
"""


def test_doctor_finds_the_gpu_back_ends(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert main(["doctor"]) == 0
    assert "triton  ok" in capsys.readouterr().out.partition("cuda:0")[2]


def test_samples_and_scores_match_the_cpu(tmp_path):
    image = pytest.importorskip("PIL.Image")

    def run_commands(name, *device):
        directory, table = tmp_path / name, tmp_path / f"{name}.csv"
        options = ["--steps", "4", "--seed", "0", *device]
        assert main(["sample", MODEL, "-o", str(directory), "-n", "2", *options]) == 0
        assert main(["likelihood", MODEL, str(tmp_path / "cpu"), "-o", str(table), *options]) == 0
        pixels = [np.asarray(image.open(path)) for path in sorted(directory.glob("*.png"))]
        scores = np.genfromtxt(table, delimiter=",", names=True, encoding="utf-8-sig")
        return np.array(pixels, dtype=int), scores["bits_per_dim"]

    (expected_pixels, expected_scores), (pixels, scores) = (
        run_commands("cpu", "--device", "cpu"),
        run_commands("gpu"),
    )
    assert len(pixels) == 2 and abs(pixels - expected_pixels).max() <= 1
    assert scores == pytest.approx(expected_scores, abs=1e-3)


def test_a_missing_device_is_reported(tmp_path, capsys):
    assert main(["sample", MODEL, "-o", str(tmp_path), "--device", "cuda:99"]) != 0
    assert "--device cuda:99 cannot be used" in capsys.readouterr().err


def test_each_rank_opens_only_its_own_device(second_device):
    shared = LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, rank],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            cwd=ROOT,
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
