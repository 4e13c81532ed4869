"""`sdekern evaluate` on pipelines with tiny networks."""

import csv
from pathlib import Path

import pytest
from PIL import Image

from sdekern.cli import main
from tests.diffusers import small_pipelines as small
from tests.diffusers.pipelines.test_evaluation import learn_plan
from tests.diffusers.pipelines.test_pipelines import pixel_pipeline
from tests.diffusers.pipelines.test_plan_scheduler_serving import create_solver_plan
from tests.diffusers.support import diffusers, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

COMMAND = ["evaluate", "pipe", "plan.json", "--device", "cpu", "--quiet"]
PROMPTS = ["=a cat", 'a "dog"; a hen', "a café"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_table():
    with open("out/errors.csv", newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_the_command_writes_the_errors_of_evaluate_plan(capsys):
    pipe, arguments = small.with_text_encoder()
    plan = learn_plan(pipe, arguments)
    plan.save("plan.json")
    pipe.save_pretrained("pipe")
    Path("prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")
    assert main(COMMAND) == 1
    assert "give --prompts" in capsys.readouterr().err
    command = [*COMMAND, "--prompts", "prompts.txt", "-o", "out/errors.csv", "--seed", "5"]
    command += ["--sheet", "out/sheet.png"]
    assert main([*command, "--guidance-scale", "3"]) == 0
    expected = fused.evaluate_plan(pipe, plan, seed=5, prompt=PROMPTS, guidance_scale=3.0)
    rows = read_table()
    assert [row["prompt"] for row in rows] == ["'=a cat", *PROMPTS[1:]]
    assert [row["seed"] for row in rows] == ["5", "6", "7"]
    assert [float(row["error"]) for row in rows] == pytest.approx(expected.errors, rel=1e-3)
    assert "over 3 examples" in capsys.readouterr().out
    assert main([*command, "--guidance-scale", "9", "-n", "1"]) == 0  # replaces its own files
    assert "got 9" in read_table()[0]["fallback_reason"]
    assert Image.open("out/sheet.png").height == 224


def test_an_unconditional_pipeline_needs_no_prompts(capsys):
    pipe = pixel_pipeline(diffusers.DDIMPipeline)
    pipe.save_pretrained("pipe")
    create_solver_plan(pipe.scheduler).save("plan.json")
    for _ in range(2):
        assert main([*COMMAND, "-n", "2", "--num-inference-steps", "5", "--sheet", "s.jpg"]) == 0
        assert "over 2 examples" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "plan.json"], "exists and is not a table"),
        (["-o", "annotated.csv"], "exists and is not a table"),
        (["-o", "photo.png"], "exists and is not a table"),
        (["--sheet", "photo.png"], "exists and is not an evaluation sheet"),
        (["--sheet", "sheet.txt"], "image suffix"),
        (["--sheet", "same.png", "-o", "same.png"], "must differ"),
    ],
)
def test_other_files_are_never_replaced(arguments, message, capsys):
    create_solver_plan(diffusers.DDIMScheduler()).save("plan.json")
    Image.new("RGB", (4, 4)).save("photo.png")
    header = "example,prompt,seed,error,nfe,fallback_reason"
    Path("annotated.csv").write_text(f"{header}\n0,a,0,0.1,4,,my note\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main([*COMMAND, *arguments]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
