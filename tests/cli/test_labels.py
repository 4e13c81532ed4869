import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import sdekern as sk
from sdekern.cli import main
from tests.cli import models
from tests.cli.commands import contents, likelihood, sample, sample_line
from tests.cli.processes import run_ranks

GUIDED = ["--classes", 3, "--guidance", 1.5, "--null-class", 3]
LABELS = [0, 1, 2, 0, 1, 2, 0]


def expected(guidance=1.5, **options):
    cond = {"cond": torch.tensor(LABELS), "uncond": torch.full((7,), 3), "guidance": guidance}
    x = sk.sample(models.labelled(), (7, *models.SHAPE), seed=0, **cond, **options)
    return ((x.double() + 1) * 127.5).round().clamp(0, 255).permute(0, 2, 3, 1).numpy()


def calibrate(path, *options, model="labelled"):
    line = ["calibrate", f"tests.cli.models:{model}", "--nfe", 3, "-o", path, "--device", "cpu"]
    effort = ["--paths", 12, "--teacher-steps", 12, "--rounds", 0]
    return main(list(map(str, [*line, *effort, *options])))


@pytest.mark.parametrize(("options", "guidance"), [(GUIDED, 1.5), (GUIDED[:2], 1.0)])
def test_a_resumed_job_packs_the_library_samples(tmp_path, options, guidance):
    options = [*options, "--npz", path := tmp_path / "new" / "s.npz"]
    assert sample(tmp_path / "o", *options, "-n", 4, model="labelled") == 0
    assert sample(tmp_path / "o", *options, "--batch-size", 2, model="labelled") == 0
    with np.load(path) as arrays:
        assert (arrays["arr_0"].dtype, arrays["arr_1"].dtype) == (np.uint8, np.int64)
        np.testing.assert_array_equal(arrays["arr_0"], expected(guidance))
        assert arrays["arr_1"].tolist() == LABELS
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_an_archive_without_labels_can_be_scored(tmp_path):
    assert sample(tmp_path / "o", "--npz", tmp_path / "s.npz", model="grey") == 0
    with np.load(tmp_path / "s.npz") as arrays:
        assert {name: array.shape for name, array in arrays.items()} == {"arr_0": (7, 4, 5, 3)}
        grey = np.stack([Image.open(path) for path in sorted(tmp_path.glob("o/*.png"))])
        np.testing.assert_array_equal(arrays["arr_0"], np.stack([grey] * 3, axis=-1))
    assert likelihood(tmp_path / "s.npz", tmp_path / "s.csv", model="grey") == 0


@pytest.mark.slow
def test_two_ranks_equal_one(tmp_path):
    def line(name):
        options = [*GUIDED, "--batch-size", 2, "--npz", tmp_path / name / "s.npz"]
        return sample_line(tmp_path / name, *options, model="labelled")

    codes, logs = run_ranks(2, tmp_path, main, line("two"))
    assert [*codes, main(line("one"))] == [0, 0, 0], logs
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "--classes is 3 there and not set now"),
        ("--classes 2 --guidance 1.5 --null-class 3", "--classes is 3 there and 2 now"),
        ("--classes 3 --guidance 2 --null-class 3", "--guidance is 1.5 there and 2.0 now"),
        ("--classes 3", "--null-class is 3 there and not set now"),
    ],
)
def test_other_labels_are_rejected(tmp_path, capsys, line, message):
    assert sample(tmp_path, "-n", 2, *GUIDED, model="optionally_labelled") == 0
    assert sample(tmp_path, *line.split(), model="optionally_labelled") == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", [sample, calibrate])
@pytest.mark.parametrize(
    ("line", "model", "message"),
    [
        ("", "labelled", "needs class labels"),
        ("", "asserting_labels", "needs class labels"),
        ("", "captioned", "conditioning other than a label"),
        ("--classes 3", "captioned", "conditioning other than a label"),
        ("--classes 3", "gaussian", "takes no labels"),
        ("--classes 3", "ignoring_labels", "same output for the labels 0 and 2"),
        ("--classes 5", "labelled", "not 4, which --classes"),
        ("--classes 3 --guidance 2 --null-class 4", "labelled", "not 4, which --null-class"),
        ("--classes 3 --guidance 2 --null-class -1", "labelled", "not -1, which --null-class"),
        ("--classes 3 --guidance 2 --null-class 0", "absent", "one of the labels 0 to 2"),
        ("--classes 3 --guidance 0", "absent", "needs --null-class"),
        ("--classes 3 --guidance nan --null-class 3", "absent", "must be finite"),
        ("--classes 3 --null-class 3", "absent", "only with --guidance"),
        ("--guidance 2 --null-class 3", "absent", "need --classes"),
    ],
)
def test_bad_labels_create_no_files(tmp_path, capsys, command, line, model, message):
    assert command(tmp_path / "out", *line.split(), model=model) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_scoring_a_conditional_model_gets_a_message(images, tmp_path, capsys):
    assert likelihood(images, tmp_path / "s.csv", model="labelled") == 1
    assert "needs class labels" in capsys.readouterr().err


def test_a_plan_for_labels(tmp_path, capsys):
    plan, path = tmp_path / "plan.json", tmp_path / "s.npz"
    assert calibrate(plan, *GUIDED) == 0
    assert sample(tmp_path / "o", *GUIDED[:2], "--plan", plan, model="labelled") == 1
    assert "guidance=1.5" in capsys.readouterr().err
    assert sample(tmp_path / "o", *GUIDED, "--plan", plan, "--npz", path, model="labelled") == 0
    with np.load(path) as arrays:
        np.testing.assert_array_equal(arrays["arr_0"], expected(solver=sk.load_plan(plan)))


@pytest.mark.parametrize(
    ("name", "model"),
    [
        *((name, "gaussian") for name in ("mine.npz", "text.npz", "s.npy", "text.npz/s.npz")),
        ("s.npz", "points"),
    ],
)
def test_an_archive_that_cannot_be_written_is_rejected_before_any_work(tmp_path, name, model):
    np.savez(tmp_path / "mine.npz", np.zeros((7, 4, 5, 3), np.uint8))
    (tmp_path / "text.npz").write_text("mine")
    before = contents(tmp_path)
    assert sample(tmp_path / "out", "--npz", tmp_path / name, model=model) == 1
    assert contents(tmp_path) == before


def test_an_archive_is_written_atomically(tmp_path, capsys, fill_disk):
    out, path = tmp_path / "out", tmp_path / "s.npz"
    assert sample(out, "--npz", path, model="second_is_nan") == 1 and not path.exists()
    assert sample(out, "--npz", path) == 0
    before = path.read_bytes()
    Image.new("RGB", (4, 5)).save(out / "000006.png")
    assert sample(out, "--npz", path) == 1
    assert "000006.png was changed" in capsys.readouterr().err
    (out / "000006.png").unlink()
    fill_disk(1)
    assert sample(out, "--npz", path) == 1
    assert "No space left" in capsys.readouterr().err and (out / "000006.png").exists()
    assert path.read_bytes() == before and not list(tmp_path.glob(".*.part"))
