import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

import sdekern as sk
from sdekern.cli.jobs import sample_directory
from tests.cli import models
from tests.cli.commands import contents, identity, sample


def pixels(directory):
    return np.stack([Image.open(path) for path in sorted(directory.glob("0*.png"))])


def expected_pixels(count=7, **options):
    x = sk.sample(models.gaussian(), (count, *models.SHAPE), **options)
    return ((x.double() + 1) * 127.5).round().clamp(0, 255).permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("", {"seed": 0}),
        ("--solver ddpm --steps 5 --seed 3", {"solver": "ddpm", "steps": 5, "seed": 3}),
        ("--grid log_snr --batch-size 2", {"grid": "log_snr", "seed": 0}),
        ("--grid 80,3,0.5,0.1", {"grid": [80, 3, 0.5, 0.1], "seed": 0}),
    ],
)
def test_files_are_the_library_samples(tmp_path, line, options):
    assert sample(tmp_path, *line.split()) == 0
    assert sorted(p.name for p in tmp_path.glob("[!.]*")) == [f"{n:06}.png" for n in range(7)]
    np.testing.assert_array_equal(pixels(tmp_path), expected_pixels(**options))


def test_grey_samples_and_samples_that_are_not_images(tmp_path, capsys):
    assert sample(tmp_path / "grey", model="grey") == 0
    assert pixels(tmp_path / "grey").shape == (7, 4, 5)
    assert sample(tmp_path / "points", model="points") == 0
    saved = [np.load(tmp_path / "points" / f"{n:06}.npy") for n in range(7)]
    np.testing.assert_array_equal(saved, sk.sample(models.points(), (7, 2), seed=0))
    assert sample(tmp_path / "points", "--sheet", tmp_path / "s.png", model="points") == 1
    assert "--sheet needs" in capsys.readouterr().err


def test_samples_in_other_units_are_saved_unclamped(tmp_path, capsys):
    assert sample(tmp_path / "png", model="large_scale") == 0
    assert capsys.readouterr().err.count("use --format npy") == 1
    assert sample(tmp_path / "npy", "--format", "npy", model="large_scale") == 0
    saved = [np.load(tmp_path / "npy" / f"{n:06}.npy") for n in range(7)]
    expected = sk.sample(models.large_scale(), (7, *models.SHAPE), seed=0)
    np.testing.assert_array_equal(saved, expected)
    assert sample(tmp_path / "npy", model="large_scale") == 1
    assert "--format is npy there and not set now" in capsys.readouterr().err


def test_resuming_with_more_samples_another_batch_size_and_no_seed(tmp_path):
    assert sample(tmp_path, "-n", 4, "--solver", "ddpm", "--seed", 9, "--batch-size", 3) == 0
    (tmp_path / "000001.png").unlink()
    (tmp_path / "000002.png").write_bytes(b"")
    (tmp_path / ".000005.png.0123abcd.part").write_bytes(b"left by a kill")
    retained = {path: identity(path) for path in (tmp_path / "000000.png", tmp_path / "000003.png")}
    assert sample(tmp_path, "--solver", "ddpm", "--steps", 20, "--batch-size", 2) == 0
    np.testing.assert_array_equal(pixels(tmp_path), expected_pixels(solver="ddpm", seed=9))
    assert retained == {path: identity(path) for path in retained}
    assert not list(tmp_path.glob(".*.part"))


@pytest.mark.parametrize("model", ["renamed", "wrapped", "with_dropout", "never_called"])
def test_the_same_network_under_another_name_resumes(tmp_path, model):
    sample(tmp_path)
    before = contents(tmp_path)
    assert sample(tmp_path, model=model) == 0
    assert sample(tmp_path, "-n", 2, model=model) == 0
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "model", "message"),
    [
        ("--seed 1", "gaussian", "--seed is 0 there and 1 now"),
        ("--steps 5", "gaussian", "--steps is 20 there and 5 now"),
        ("--solver heun", "gaussian", "and heun now"),
        ("--grid uniform", "gaussian", "and uniform now"),
        ("--dtype float64", "gaussian", "--dtype is float32 there and float64 now"),
        ("", "retrained", "model weights"),
        ("", "wrapped_retrained", "model weights"),
        ("", "recoded", "gives other outputs"),
        ("", "other_process", "'sigma_max': 40.0"),
        ("", "grey", "sample shape"),
    ],
)
def test_other_settings_are_rejected(tmp_path, capsys, line, model, message):
    sample(tmp_path, "-n", 3)
    before = contents(tmp_path)
    assert sample(tmp_path, *line.split(), model=model) == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


class Nested:
    def __init__(self, net):
        self.parts = {"experts": [models.Gaussian(), net]}

    def __call__(self, x, t):
        return sum(expert(x, t) for expert in self.parts["experts"]) / 2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda std: models.Holder(std),
        lambda std: models.Holder(std).__call__,
        lambda std: partial(models.Holder.__call__, models.Holder(std)),
        lambda std: lambda x, t, holder=models.Holder(std): holder(x, t),  # noqa: B008
        lambda std: Nested(models.Gaussian(std)),
    ],
    ids=["object", "method", "partial", "default argument", "nested"],
)
def test_weights_are_found_behind_any_callable(tmp_path, monkeypatch, capsys, wrap):
    for std, count, status in ((0.5, 2, 0), (0.500001, 3, 1), (0.5, 3, 0)):
        monkeypatch.setattr(models, "held", partial(replace, models.gaussian(), net=wrap(std)))
        assert sample(tmp_path, "-n", count, model="held") == status
        assert ("model weights" in capsys.readouterr().err) == bool(status)


def test_a_plan_is_identified_by_its_content(tmp_path, capsys):
    out, first, second = tmp_path / "out", tmp_path / "a.json", tmp_path / "b.json"
    for path, seed in ((first, 0), (second, 1)):
        sk.calibrate(models.gaussian(), models.SHAPE, nfe=3 + seed, seed=seed).save(path)
    assert sample(out, "-n", 3, "--plan", first) == 0
    for other in (["--plan", second], [], ["--plan", first, "--solver", "ddim"]):
        assert sample(out, *other) == 1
        assert "--plan" in capsys.readouterr().err
    second.write_text(json.dumps(json.loads(first.read_text()), indent=4), newline="\r\n")
    assert sample(out, "--plan", second) == 0
    np.testing.assert_array_equal(pixels(out), expected_pixels(solver=sk.load_plan(first), seed=0))


def test_a_directory_without_a_job_record_is_unchanged(tmp_path, capsys):
    (tmp_path / "000000.png").write_bytes(b"someone's")
    assert sample(tmp_path) == 1
    assert "no job record" in capsys.readouterr().err
    assert sample(tmp_path / "000000.png") == 1
    assert "is a file" in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"someone's"]


def test_a_second_job_on_one_directory_is_rejected(tmp_path, capsys):
    with FileLock(tmp_path / ".sdekern.lock"):
        assert sample(tmp_path) == 1
    assert "Another job" in capsys.readouterr().err
    assert sample(tmp_path) == 0


@pytest.mark.parametrize(
    ("record", "message"),
    [("{", "damaged"), ("[]", "damaged"), ('{"format": "sdekern job", "version": 99}', "Upgrade")],
)
def test_a_record_that_cannot_be_read_stops_the_job(tmp_path, capsys, record, message):
    sample(tmp_path, "-n", 2)
    (tmp_path / ".sdekern.json").write_text(record)
    before = contents(tmp_path)
    assert sample(tmp_path) == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_job_that_finished_nothing_may_change_its_settings(tmp_path, capsys):
    assert sample(tmp_path, "--steps", 3, model="out_of_memory") == 1
    assert "smaller --batch-size" in capsys.readouterr().err
    assert sample(tmp_path) == 0
    np.testing.assert_array_equal(pixels(tmp_path), expected_pixels(seed=0))


def test_a_full_disk_leaves_complete_files_and_resumes(tmp_path, capsys, fill_disk):
    fill_disk(4)
    assert sample(tmp_path, "--batch-size", 1) == 1
    assert "No space left" in (message := capsys.readouterr().err) and "000003.png" in message
    assert set(contents(tmp_path)) == {".sdekern.json", "000000.png", "000001.png", "000002.png"}
    fill_disk(100)
    assert sample(tmp_path) == 0
    np.testing.assert_array_equal(pixels(tmp_path), expected_pixels(seed=0))


def test_failed_samples_are_reported_and_the_rest_kept(tmp_path, capsys):
    out, sheet = tmp_path / "out", tmp_path / "sheet.png"
    assert sample(out, "--batch-size", 4, "--sheet", sheet, model="second_is_nan") == 1
    message = capsys.readouterr().err
    assert "2 samples failed: 000001.png, 000005.png" in message and "non-finite" in message
    assert ".result" not in message
    np.testing.assert_array_equal(pixels(out), expected_pixels(seed=0)[[0, 2, 3, 4, 6]])
    assert sample(out) == 0
    np.testing.assert_array_equal(pixels(out), expected_pixels(seed=0))


def test_the_sheet_tiles_the_first_samples_old_and_new(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_directory, "MAX_SHEET_SAMPLES", 6)
    out = tmp_path / "out"
    assert sample(out, "-n", 2, "--sheet", out / "sheet.png") == 0
    assert sample(out, "--sheet", out / "sheet.png") == 0
    tiles = np.asarray(Image.open(out / "sheet.png")).reshape(2, 4, 3, 5, 3).swapaxes(1, 2)
    np.testing.assert_array_equal(tiles.reshape(6, 4, 5, 3), pixels(out)[:6])


@pytest.mark.parametrize("name", ["mine.png", "out/000003.png", "sheet.txt"])
def test_a_sheet_that_would_overwrite_a_file_is_rejected_before_sampling(tmp_path, name):
    Image.new("RGB", (2, 2)).save(tmp_path / "mine.png")
    before = contents(tmp_path)
    assert sample(tmp_path / "out", "--sheet", tmp_path / name) == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "model", "message"),
    [
        ("", "absent", "no function named absent"),
        ("", "Gaussian", "must return an sk.Model, got Gaussian"),
        ("", "shapeless", "shape="),
        ("", "dict_shaped", "shape={'image'"),
        ("", "zero_sized", "(3, 0, 5)"),
        ("", "Holder", "callable with no arguments"),
        ("--device nowhere", "gaussian", "--device nowhere"),
        ("--seed -1", "gaussian", "--seed must lie between"),
        ("--grid 1,2", "gaussian", "must be decreasing"),
    ],
)
def test_bad_arguments_create_no_files(tmp_path, capsys, line, model, message):
    assert sample(tmp_path / "out", *line.split(), model=model) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
