"""Validation in `gather`, and repeated use of `joined`."""

import os
import random
import subprocess
import sys

import pytest
import torch

from sdekern import distributed
from tests.cli import processes
from tests.support import ROOT


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (torch.ones(2, 3), torch.ones(2, 1)),
        (torch.ones(2, 2), torch.ones(2)),
        (torch.ones(2, dtype=torch.int64), torch.full((2,), 0.5)),
        (torch.ones(2), torch.ones(2, dtype=torch.float64)),
        ({"x": torch.ones(2)}, {"x": torch.ones(2), "y": torch.ones(2)}),
        ({"x": torch.ones(2)}, torch.ones(2)),
        (torch.ones(2), (torch.ones(2), torch.ones(2))),
    ],
)
def test_gather_raises_if_a_later_batch_differs(first, later):
    with pytest.raises(ValueError, match="ids 2 to 3 differ from the first batch"):
        distributed.gather(lambda ids: later if ids[0] else first, 4, batch_size=2)


@pytest.mark.parametrize("count", [0, 2.5, None])
def test_gather_raises_for_an_invalid_count(count):
    with pytest.raises(ValueError, match="count must be at least 1"):
        distributed.gather(torch.tensor, count)


def test_gather_equals_one_batch_even_if_compute_reuses_buffers_and_edits_ids():
    rng = random.Random(0)
    buffer = torch.empty(64, dtype=torch.int64)

    def compute(ids):
        rows = buffer[: len(ids)].copy_(torch.tensor(ids))
        ids.clear()
        return dict(rng.sample([("id", rows), ("half", rows / 2)], 2))

    for count in (1, 2, 63, 64, 65, 128, 1024):
        result = distributed.gather(compute, count, batch_size=rng.choice([1, 7, 32, 64]))
        assert torch.equal(result["id"], torch.arange(count))
        assert torch.equal(result["half"], torch.arange(count) / 2)


@pytest.mark.slow
def test_joined_can_be_repeated_without_torchrun(tmp_path):
    codes, logs = processes.run_ranks(2, tmp_path, processes.join_repeatedly)
    assert codes == [0, 0], logs


@pytest.mark.slow
def test_joined_can_be_repeated_under_torchrun():
    script = "from tests.cli.processes import join_repeatedly; join_repeatedly()"
    launcher = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --no-python"
    command = [sys.executable, *launcher.split(), "--master-port", processes.free_port()]
    environment = os.environ | processes.LOOPBACK
    with subprocess.Popen(
        [*command, sys.executable, "-c", script], cwd=ROOT, env=environment
    ) as job:
        try:
            assert job.wait(300) == 0
        finally:
            job.terminate()  # torchrun then stops its ranks
