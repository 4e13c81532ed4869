import csv
import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import sdekern as sk
from sdekern.cli import main
from sdekern.cli.jobs.scores import ScoreOutput
from tests.cli import models
from tests.cli.commands import (
    contents,
    identity,
    likelihood,
    random_images,
    read_rows,
    save_images,
)


@pytest.fixture
def table(tmp_path):
    return tmp_path / "results" / "scores.csv"


@pytest.fixture
def uninterrupted(tmp_path, images):
    assert likelihood(images, tmp_path / "unbroken.csv") == 0
    return (tmp_path / "unbroken.csv").read_bytes()


def test_rows_and_summary_are_the_library_scores(images, table, tmp_path, capsys):
    line = f"likelihood tests.cli.models:gaussian {images} --seed 4 -o {table} --batch-size 3"
    assert main([*line.split(), "--device", "cpu", "--histogram", str(tmp_path / "h.png")]) == 0
    result = sk.bits_per_dim(models.gaussian(), random_images(7).transpose(0, 3, 1, 2), seed=4)
    rows = read_rows(table)
    assert table.read_bytes().startswith(b"file,bits_per_dim,stderr,nfe\n")
    assert [row["file"] for row in rows] == [f"{n}.png" for n in range(7)]
    assert [int(row["nfe"]) for row in rows] == result.sample_nfe.tolist()
    for column in ("bits_per_dim", "stderr"):
        actual = [float(row[column]) for row in rows]
        np.testing.assert_allclose(actual, getattr(result, column), rtol=1e-9)
    mean, error = result.bits_per_dim.mean(), result.bits_per_dim.std() / 7**0.5
    assert f"mean {mean:.4f} bits/dim, standard error {error:.4f}" in capsys.readouterr().out
    assert np.asarray(Image.open(tmp_path / "h.png")).std() > 10


def test_one_image_can_be_scored_and_plotted_twice(images, table, tmp_path, capsys):
    for _ in range(2):
        assert likelihood(images / "3.png", table, "--histogram", tmp_path / "h.png") == 0
        assert "1 image: mean" in capsys.readouterr().out
    assert [row["file"] for row in read_rows(table)] == ["3.png"]


def test_file_names_are_escaped_as_text_and_remain_valid_paths(tmp_path, table):
    names = ["=1+1.png", "+a.png", "-b.png", "@c.png", ' "q",;\n.png', "été/猫.png", "007.png"]
    directory = save_images(tmp_path / "images", random_images(7), names)
    for _ in range(2):
        assert likelihood(directory, table) == 0
    cells = [row["file"] for row in read_rows(table)]
    assert [directory / cell for cell in cells] == [directory / name for name in sorted(names)]
    assert all(cell[0].isalnum() or cell.startswith("./") for cell in cells)
    assert table.read_bytes().startswith(b"\xef\xbb\xbf")


def test_failed_images_are_reported_and_filled_in_later(images, table, uninterrupted, capsys):
    assert likelihood(images, table, "--batch-size", 4, model="second_is_nan") == 1
    assert "2 samples failed: 1.png, 5.png" in capsys.readouterr().err
    assert [row["file"][0] for row in read_rows(table)] == list("02346")
    assert likelihood(images, table) == 0
    assert table.read_bytes() == uninterrupted


@pytest.mark.parametrize("after", range(7))
def test_a_full_disk_at_any_write_resumes(images, table, uninterrupted, fill_disk, after):
    fill_disk(after)
    assert likelihood(images, table, "--batch-size", 2) == 1
    assert not table.exists() or uninterrupted.startswith(table.read_bytes())
    fill_disk(100)
    assert likelihood(images, table, "--batch-size", 3) == 0
    assert table.read_bytes() == uninterrupted


def test_a_score_that_was_truncated_is_computed_again(images, table, uninterrupted):
    likelihood(images, table)
    table.unlink()
    scores = table.parent / "scores.csv.job" / "scores.bin"
    os.truncate(scores, scores.stat().st_size - 40)
    assert likelihood(images, table) == 0
    assert table.read_bytes() == uninterrupted


def test_a_finished_job_is_untouched_even_if_its_images_moved(images, table, tmp_path):
    likelihood(images, table, "--seed", 8)
    before = identity(table)
    assert likelihood(images.rename(tmp_path / "moved"), table, model="never_called") == 0
    assert identity(table) == before


@pytest.mark.parametrize(
    ("change", "line", "message"),
    [
        (lambda f: None, "--seed 1", "--seed is 0 there and 1 now"),
        (lambda f: None, "--probes 2", "--probes is not set there and 2 now"),
        (lambda f: shutil.copy(f / "0.png", f / "4.png"), "", "pixels of 4.png have changed"),
        (lambda f: shutil.copy(f / "0.png", f / "9.png"), "", "7 is absent there and 9.png now"),
        (lambda f: (f / "2.png").unlink(), "", "image 2 is 2.png there and 3.png now"),
    ],
)
def test_other_settings_or_inputs_are_rejected(images, table, capsys, change, line, message):
    likelihood(images, table)
    before = contents(table.parent)
    change(images)
    assert likelihood(images, table, *line.split()) == 1
    assert message in capsys.readouterr().err
    assert contents(table.parent) == before


def test_a_csv_without_a_job_record_is_unchanged(images, table, capsys):
    table.parent.mkdir()
    table.write_text("file,bits_per_dim,stderr,nfe\n0.png,3.0,0.1,20\n")
    assert likelihood(images, table) == 1
    assert "no job record" in capsys.readouterr().err
    assert list(table.parent.iterdir()) == [table] and read_rows(table)[0]["nfe"] == "20"


def save_as_spreadsheet(table, edit=lambda rows: rows, encoding="utf-8-sig", delimiter=","):
    """As a spreadsheet does it: CRLF, fewer quotes and fewer digits."""
    header, *rows = csv.reader(table.read_text().splitlines())
    rows = [[name, f"{float(bits):.4f}", f"{float(e):.2E}", nfe] for name, bits, e, nfe in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(edit([header, *rows]))
    table.write_bytes(text.getvalue().encode(encoding))


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: rows,
        lambda rows: [[*row, ""] for row in rows] + [[""] * 5],
        lambda rows: rows[:2] + rows[4:],
    ],
    ids=["saved", "empty cells", "rows deleted"],
)
def test_a_csv_saved_by_a_spreadsheet_resumes(images, table, uninterrupted, edit):
    likelihood(images, table, model="second_is_nan")
    save_as_spreadsheet(table, edit)
    assert likelihood(images, table) == 0
    assert table.read_bytes() == uninterrupted


@pytest.mark.parametrize(
    ("save_options", "message"),
    [
        ({"delimiter": ";"}, "not the comma-separated header"),
        ({"encoding": "utf-16"}, "no longer UTF-8"),
        ({"edit": lambda rows: [*rows[:2], [*rows[2], "a note"]]}, "line 3 has 5 cells"),
        ({"edit": lambda rows: [rows[0], *rows[:0:-1]]}, "out of order"),
        ({"edit": lambda rows: [*rows, ["mean", 1, 2, 3]]}, "'mean'"),
        ({"edit": lambda rows: [rows[0], ["0.png", 1.5, 0, 6]]}, "'1.5' as bits_per_dim"),
    ],
)
def test_an_edited_csv_is_kept_and_no_score_is_lost(
    images, table, uninterrupted, capsys, save_options, message
):
    likelihood(images, table)
    save_as_spreadsheet(table, **save_options)
    edited = table.read_bytes()
    assert likelihood(images, table) == 1
    assert message in capsys.readouterr().err
    assert table.read_bytes() == edited
    table.rename(table.with_name("mine.csv"))
    assert likelihood(images, table, model="never_called") == 0
    assert table.read_bytes() == uninterrupted


def after_each_batch(monkeypatch, action):
    save = ScoreOutput.save_results
    monkeypatch.setattr(
        ScoreOutput, "save_results", lambda *arguments: (save(*arguments), action())
    )


def test_an_edit_during_the_job_neither_stops_it_nor_is_lost(images, table, monkeypatch, capsys):
    after_each_batch(monkeypatch, lambda: table.write_text("my notes"))
    assert likelihood(images, table, "--batch-size", 2) == 1
    assert "7 images: mean" in capsys.readouterr().out
    assert table.read_text() == "my notes"


def test_an_image_changed_during_the_job_is_not_scored(images, table, monkeypatch, capsys):
    after_each_batch(monkeypatch, lambda: shutil.copy(images / "0.png", images / "5.png"))
    assert likelihood(images, table, "--batch-size", 2) == 1
    assert "5.png was changed while the job was running" in capsys.readouterr().err
    assert len(read_rows(table)) == 4


def test_bad_input_is_reported_before_anything_is_written(images, table, capsys):
    assert likelihood(images, table, "--histogram", images / "h.png") == 1
    assert "would become one of the input images" in capsys.readouterr().err
    assert likelihood(images, table, model="points") == 1
    assert "needs a model of images" in capsys.readouterr().err
    (images / "last.png").write_text("not an image")
    assert likelihood(images, table) == 1
    assert "last.png cannot be read" in capsys.readouterr().err
    assert not table.parent.exists()
