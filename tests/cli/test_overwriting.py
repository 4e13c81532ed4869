"""No output replaces a file whose content would be lost."""

import random
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

from sdekern.cli import main
from tests.cli.commands import contents, likelihood, sample


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_archive():
    with np.load("s.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize(
    ("line", "model", "message"),
    [
        ("other -n 3", "gaussian", "contains 7 samples, more than -n 3"),
        ("first -n 3", "gaussian", "contains 7 samples, more than -n 3"),
        ("other --seed 1", "gaussian", "another job"),
        ("other -n 9 --steps 5", "gaussian", "another job"),
        ("other", "retrained", "another job"),
        ("other", "grey", "another job"),
    ],
)
def test_an_archive_with_other_samples_is_rejected_before_sampling(
    tmp_path, capsys, line, model, message
):
    assert sample("first", "--npz", "s.npz") == 0
    before = contents(tmp_path)
    assert sample(*line.split(), "--npz", "s.npz", model=model) == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_equal_settings_with_other_network_code_do_not_replace_an_archive(tmp_path, capsys):
    assert sample("first", "--npz", "s.npz") == 0
    before = (tmp_path / "s.npz").read_bytes()
    assert sample("other", "--npz", "s.npz", model="recoded") == 1
    assert "another sample 0" in capsys.readouterr().err
    assert (tmp_path / "s.npz").read_bytes() == before


def test_an_array_that_the_user_appended_is_kept(capsys):
    assert sample("out", "--npz", "s.npz") == 0
    with zipfile.ZipFile("s.npz", "a") as archive, archive.open("mu.npy", "w") as member:
        np.save(member, np.ones(3))
    assert sample("out", "--npz", "s.npz") == 1
    assert "contains mu.npy" in capsys.readouterr().err and "mu" in read_archive()


@pytest.mark.parametrize(("seed", "status", "shape"), [(0, 0, (7, 4, 5, 3)), (1, 1, (3, 4, 5, 1))])
def test_an_archive_from_0_3_0_is_recognized_by_its_samples(tmp_path, seed, status, shape):
    assert sample("old", "-n", 3, model="grey") == 0
    images = np.stack([Image.open(path) for path in sorted(tmp_path.glob("old/*.png"))])
    np.savez("s.npz", images[..., None])
    with zipfile.ZipFile("s.npz", "a") as archive:
        archive.comment = b"sdekern samples"
    assert sample("new", "-n", 3, "--seed", seed, model="grey") == 0
    assert sample("new", "--npz", "s.npz", model="grey") == status
    assert read_archive()["arr_0"].shape == shape


@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_commands_loses_an_archived_sample(seed):
    rng = random.Random(seed)
    archived = np.empty((0, 4, 5, 3))
    archived_seed = None
    for _ in range(10):
        job_seed = rng.randrange(2)
        count = rng.randint(1, 8)
        directory = f"{rng.choice('ab')}{job_seed}"
        if rng.random() < 0.3:
            shutil.rmtree(directory, ignore_errors=True)
        status = sample(directory, "-n", count, "--seed", job_seed, "--steps", 2, "--npz", "s.npz")
        is_superset = archived_seed in (None, job_seed) and count >= len(archived)
        assert status == (0 if is_superset else 1)
        images = read_archive()["arr_0"]
        assert len(images) == (count if is_superset else len(archived))
        np.testing.assert_array_equal(images[: len(archived)], archived)
        archived = images
        archived_seed = job_seed if is_superset else archived_seed


def test_a_summary_is_replaced_only_if_it_can_be_drawn_again(tmp_path, images, capsys):
    assert sample("first", "--sheet", "s.png") == 0
    assert sample("second", "--seed", 1, "--sheet", "s.png") == 0
    shutil.rmtree("second")
    before = contents(tmp_path)
    assert sample("first", "--sheet", "s.png") == 1
    assert sample("second", "--seed", 2, "--sheet", "s.png") == 1
    assert likelihood(images, "s.csv", "--histogram", "s.png") == 1
    assert main(["demo", "-o", "s.png"]) == 1
    assert capsys.readouterr().err.count("summarizes another job") == 4
    assert contents(tmp_path) == before
    assert sample("third", "--seed", 1, "--sheet", "s.png") == 0


def test_a_summary_cannot_become_a_sample_of_another_job(images, capsys):
    assert sample("first") == 0
    assert sample("second", "--sheet", "first/000009.png") == 1
    assert likelihood(images, "s.csv", "--histogram", "first/000009.png") == 1
    assert capsys.readouterr().err.count("would be taken for a sample") == 2


def test_the_default_plot_of_the_demo_replaces_no_user_file(tmp_path):
    Image.new("RGB", (2, 2)).save("demo.png")
    before = contents(tmp_path)
    assert main(["demo"]) == 1
    assert contents(tmp_path) == before


def test_a_user_file_in_the_job_directory_is_kept(tmp_path, images, capsys):
    (tmp_path / "s.csv.job").mkdir()
    (tmp_path / "s.csv.job" / "inputs.jsonl").write_text("user data")
    before = contents(tmp_path)
    assert likelihood(images, "s.csv") == 1
    assert "no job record" in capsys.readouterr().err
    assert contents(tmp_path) == before
