"""Jobs that users left unfinished must resume under every later release.

Each fixture was written by a release with that version of the record; version-1-callable by 0.2.0.
Never write them again: add a fixture for a new version.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sdekern as sk
from sdekern.cli import main
from tests.cli import models
from tests.cli.commands import contents, likelihood, read_rows, sample


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(Path(__file__).parent / "version-1", tmp_path / "old")


def test_a_version_1_sample_job_resumes(old, tmp_path, capsys):
    options = ["--solver", "ddpm", "--steps", 5, "--grid", "karras"]
    before = contents(old)
    assert sample(old / "samples", *options, "--seed", 0) == 1
    assert "--seed is 11 there and 0 now." in capsys.readouterr().err
    assert sample(old / "samples", *options) == 0
    assert "2 of 7 already done, seed 11" in capsys.readouterr().err
    assert before.items() < contents(old).items()
    sample(tmp_path / "new", *options, "--seed", 11)
    for name in map("{:06}.png".format, range(7)):
        actual, expected = (
            Image.open(directory / name) for directory in (tmp_path / "new", old / "samples")
        )
        np.testing.assert_allclose(np.asarray(actual, int), np.asarray(expected, int), atol=1)


def test_a_version_1_likelihood_job_resumes(old, capsys):
    before = read_rows(old / "scores.csv")
    assert likelihood(old / "images.npy", old / "scores.csv") == 0
    assert "2 of 3 already done, seed 11" in capsys.readouterr().err
    after = read_rows(old / "scores.csv")
    assert [row["file"] for row in after] == [f"images.npy[{n}]" for n in range(3)]
    assert after[::2] == before


@pytest.mark.parametrize("job", ["samples --steps 8", "planned --plan plan.json"])
def test_a_version_1_job_resumes_without_the_later_default_clipping(job, tmp_path, monkeypatch):
    pytest.importorskip("diffusers")
    stored, name = Path(__file__).parent / "version-1-folder", job.split()[0]
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "old"))

    def distance(directory):
        pairs = (
            (Path(directory, f"00000{n}.png"), stored / name / f"00000{n}.png") for n in (2, 3)
        )
        return max(abs(np.subtract(*map(Image.open, pair), dtype=int)).max() for pair in pairs)

    for n in (2, 3):
        Path(name, f"00000{n}.png").unlink()
    assert main(f"sample model -n 4 --device cpu -o {job}".split()) == 0
    assert distance(name) <= 1
    # A new job follows today's defaults, unless it runs a plan or asks for the old ones.
    assert main(f"sample model -n 4 --device cpu -o new_{job}".split()) == 0
    assert (distance(f"new_{name}") <= 1) == (name == "planned")
    if name == "samples":
        assert main(f"sample model -n 5 -o {job} --clip 1".split()) == 1
        line = f"sample model -n 4 --device cpu -o same_{job} --clip none --grid quadratic"
        assert main(line.split()) == 0 and distance("same_samples") <= 1


def resamples_identically(directory, *options, model):
    """Whether a job that lost its last three samples makes the stored ones again."""
    paths = [directory / f"00000{n}.png" for n in (1, 2, 3)]
    stored = np.array([Image.open(path) for path in paths], int)
    for path in paths:
        path.unlink()
    assert sample(directory, "-n", 4, *options, model=model) == 0
    return abs(np.array([Image.open(path) for path in paths]) - stored).max() <= 1


def test_a_job_on_a_callable_object_keeps_its_old_default_grid(tmp_path, monkeypatch, capsys):
    old = shutil.copytree(Path(__file__).parent / "version-1-callable", tmp_path / "old")
    assert resamples_identically(old, model="held")
    assert resamples_identically(old, "--solver", "unipc", "--grid", "quadratic", model="held")
    assert sample(tmp_path / "new", "-n", 4, "--seed", 11, model="held") == 0
    assert (tmp_path / "new" / "000001.png").read_bytes() != (old / "000001.png").read_bytes()
    # That record has no hash of the weights, so their output has to tell.
    monkeypatch.setattr(models, "held", lambda held=models.held: held(0.51))
    assert sample(old, model="held") == 1
    assert "gives other outputs" in capsys.readouterr().err


def test_version_2_jobs_resume(tmp_path, capsys):
    old = shutil.copytree(Path(__file__).parent / "version-2", tmp_path / "old")
    guided = ["--classes", 3, "--guidance", 1.5, "--null-class", 3]
    assert resamples_identically(old / "samples", *guided, model="labelled")
    before = read_rows(old / "scores.csv")
    assert likelihood(old / "images.npy", old / "scores.csv", model="held") == 0
    assert "2 of 3 already done, seed 11" in capsys.readouterr().err
    after = read_rows(old / "scores.csv")
    assert len(after) == 3 and after[::2] == before


def load_arrays(directory):
    return np.stack([np.load(path) for path in sorted(directory.glob("*.npy"))])


@pytest.mark.parametrize("solver", [None, "unipc"])
def test_a_job_on_a_flow_resumes_with_its_recorded_solver(tmp_path, solver):
    assert sample(tmp_path, "-n", 3, *(["--solver", solver] if solver else []), model="flow") == 0
    assert sample(tmp_path, model="flow") == 0
    expected = sk.sample(models.flow(), (7, 2), seed=0, solver=solver or "adams")
    np.testing.assert_allclose(load_arrays(tmp_path), expected, atol=1e-5)


def test_a_linear_sde_job_without_a_recorded_prior_keeps_the_prior_of_0_3_0(tmp_path, monkeypatch):
    model = models.linear_sde()
    old_model = replace(model, process=model.process.with_data_std(1.0))
    with monkeypatch.context() as patch:
        patch.setattr(models, "linear_sde", lambda: old_model)
        assert sample(tmp_path, "-n", 3, model="linear_sde") == 0
    assert sample(tmp_path, model="linear_sde") == 1
    record = json.loads((tmp_path / ".sdekern.json").read_text())
    del record["settings"]["prior std"]
    (tmp_path / ".sdekern.json").write_text(json.dumps(record))
    assert sample(tmp_path, model="linear_sde") == 0
    expected = sk.sample(old_model, (7, 2), seed=0)
    np.testing.assert_allclose(load_arrays(tmp_path), expected, atol=1e-5)
