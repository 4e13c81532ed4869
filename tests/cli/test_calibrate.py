from pathlib import Path

import pytest

import sdekern as sk
from sdekern.cli import main

MODULE = """
import dataclasses
import sdekern as sk

def model():
    return dataclasses.replace(sk.GaussianMixture.random(4).model(sk.VE()), shape=(4,))
"""
QUICK = ["--paths", "64", "--teacher-steps", "24", "--rounds", "0", "--device", "cpu"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "calibrated_toy.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_one_file_for_each_nfe(capsys):
    arguments = ["calibrated_toy:model", "--nfe", "2", "3", "-o", "plans/{nfe}.json", *QUICK]
    assert main(["calibrate", *arguments]) == 0
    assert main(["calibrate", *arguments]) == 0  # a plan may be replaced
    printed = capsys.readouterr()
    assert "100%" in printed.err
    for nfe in (2, 3):
        plan = sk.load_plan(f"plans/{nfe}.json")
        assert plan.nfe == nfe
        assert str(plan.calibration) in printed.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nfe", "2", "3", "-o", "plan.json"], "put {nfe} in the name"),
        (["-o", "."], "a directory"),
        (["-o", "calibrated_toy.py"], "exists and is not a plan"),
        (["-o", "plan.json", "--paths", "1000000000"], "paths must be at most"),
        (["-o", "plan.json", "--height", "64"], "give --prompts"),
        (["-o", "plan.json", "--prompts", "p", "--classes", "3"], "are for models"),
        (["-o", "plan.json", "--prompts", "absent.txt"], "absent.txt"),
    ],
)
def test_a_bad_option_is_reported_before_the_model_loads(arguments, message, capsys):
    assert main(["calibrate", "absent:model", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert Path("calibrated_toy.py").read_text() == MODULE


def test_a_pipeline_with_a_file_of_prompts(capsys):
    from tests.diffusers import small_pipelines as small
    from tests.diffusers.support import fused

    pipe = small.with_text_encoder()[0]
    pipe.save_pretrained("pipe")
    Path("prompts.txt").write_text("a cat\na dog\n")
    command = ["calibrate", "pipe", "--nfe", "2", "-o", "plan.json", "--device", "cpu"]
    assert main(command) == 1
    assert "give --prompts" in capsys.readouterr().err
    command += ["--prompts", "prompts.txt", "--guidance", "2", "--height", "16"]
    assert main([*command, "--num-frames", "5"]) == 1
    assert "takes no --num-frames" in capsys.readouterr().err
    command += ["--width", "8", "--paths", "4", "--teacher-steps", "8", "--rounds", "0"]
    assert main(command) == 0
    assert "steps of PNDMScheduler" in capsys.readouterr().out
    fused.accelerate(pipe, plan=sk.load_plan("plan.json"))
    x = small.latents(pipe, 2, prompt="a bird", guidance_scale=2, height=16, width=8)
    assert x.shape == (1, 4, 16, 8)
