import os
import random
import signal
import subprocess
import sys

import pytest
import torch

from sdekern import distributed
from sdekern.cli import main
from tests.cli import processes
from tests.cli.commands import contents, identity, likelihood_line, sample_line
from tests.cli.processes import run_ranks
from tests.support import ROOT


@pytest.fixture(params=["sample", "likelihood"])
def line(request, images):
    """line(directory, ...) is a command that writes only into that directory."""
    if request.param == "sample":
        return lambda directory, *more, **model: sample_line(
            directory, "--solver", "ddpm", *more, **model
        )
    return lambda directory, *more, **model: likelihood_line(
        images, directory / "s.csv", *more, **model
    )


@pytest.fixture
def single_process_output(line, tmp_path):
    assert main(line(tmp_path / "alone")) == 0
    return contents(tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 2), (3, 1)])
def test_several_ranks_equal_one(tmp_path, line, single_process_output, ranks, batch_size):
    # Seven samples leave the last round short, and with three ranks, two of them idle.
    codes, logs = run_ranks(ranks, tmp_path, main, line(tmp_path / "o", "--batch-size", batch_size))
    assert codes == [0] * ranks, logs
    assert contents(tmp_path / "o") == single_process_output


@pytest.mark.slow
def test_torchrun_resumes_the_job_of_one_process(tmp_path):
    main(sample_line(tmp_path / "alone"))
    main(sample_line(tmp_path / "o", "-n", 2))
    launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port"
    command = [sys.executable, *launch.split(), processes.free_port(), "-m", "sdekern"]
    environment = os.environ | processes.LOOPBACK
    subprocess.run(
        command + sample_line(tmp_path / "o"), cwd=ROOT, env=environment, check=True, timeout=300
    )
    assert contents(tmp_path / "o") == contents(tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("unloadable_on_rank_1", "Rank 1 failed with FileNotFoundError: no checkpoint here"),
        ("raises_on_rank_1", "Rank 1 failed with ValueError: A batch of 2 does not fit"),
        ("dies_on_rank_1", "lost contact"),
        ("retrained_on_rank_1", "The ranks were given different jobs: the model weights"),
    ],
)
def test_a_failing_rank_stops_the_others(tmp_path, model, message):
    line = sample_line(tmp_path / "o", "--batch-size", 2, model=model)
    codes, logs = run_ranks(2, tmp_path, main, line)
    assert codes[0] == 1 and codes[1] != 0
    assert message in logs[0]


@pytest.mark.slow
def test_a_rejection_on_rank_0_reaches_the_others(tmp_path, line, single_process_output):
    codes, logs = run_ranks(2, tmp_path, main, line(tmp_path / "alone", "--seed", 5))
    assert codes == [1, 1]
    assert all("--seed is 0 there and 5 now" in log for log in logs)
    assert contents(tmp_path / "alone") == single_process_output


@pytest.mark.slow
def test_a_job_killed_at_random_points_equals_an_uninterrupted_one(
    tmp_path, line, single_process_output
):
    def run_until_killed(point, directory, batch_size):
        command = line(directory, "--batch-size", batch_size)
        codes, logs = run_ranks(1, tmp_path, processes.main_killed_at, point, command)
        return codes[0], logs[0]

    points = int(run_until_killed(-1, tmp_path / "counted", 2)[1].split()[-1])
    generator, kills = random.Random(0), 0
    for trial in range(5):
        directory, finished = tmp_path / f"trial-{trial}", {}
        for _ in range(3):
            code, log = run_until_killed(
                generator.randrange(points // 2), directory, generator.randint(1, 3)
            )
            assert code in (0, -signal.SIGKILL), log
            kills += code != 0
            finished = {path: identity(path) for path in directory.glob("*.png")} | finished
        assert main(line(directory)) == 0
        assert contents(directory) == single_process_output
        assert finished == {path: identity(path) for path in finished}
    assert kills >= 8


@pytest.mark.slow
def test_gather_returns_the_full_result_on_every_rank_after_a_failure(tmp_path):
    codes, logs = run_ranks(2, tmp_path, processes.gather_after_a_failure, tmp_path)
    assert codes == [0, 0], logs
    assert "Rank 1 failed with ZeroDivisionError" in logs[0]
    assert logs[1].startswith("ZeroDivisionError")
    for rank in range(2):
        result = torch.load(tmp_path / f"{rank}.pt")
        assert torch.equal(result["x"], processes.draw(range(7))["x"])
        assert result["rank"].tolist() == [0, 0, 1, 1, 0, 0, 1]


def test_gather_works_in_a_single_process():
    with distributed.joined():
        assert distributed.gather(torch.tensor, 5, batch_size=2).tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"tensors of 2 rows, got \(3,\)"):
        distributed.gather(lambda ids: torch.ones(3), 5, batch_size=2)
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        distributed.gather(torch.tensor, 5, batch_size=0)


@pytest.mark.slow
def test_the_commands_import_no_extra_until_they_need_it(tmp_path):
    script = (
        "import sys, sdekern.cli\n"
        "assert not {'PIL', 'matplotlib', 'diffusers'} & set(sys.modules)\n"
        "sys.modules['PIL'] = None\n"
        "sys.exit(sdekern.cli.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", script, *sample_line(tmp_path / "o")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and 'pip install ".[images]"' in result.stderr
    assert not (tmp_path / "o").exists()
