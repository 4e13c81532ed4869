"""Real processes, forked from a server that has imported torch once so that they start quickly."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from itertools import count

import pytest
import torch

import sdekern as sk
from sdekern import distributed
from sdekern.cli import main
from tests.cli import models

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["sdekern.cli", "torch.fx.experimental.symbolic_shapes"])
LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "OMP_NUM_THREADS": "1",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_ranks(ranks, directory, function, *arguments):
    """Each rank's exit code and error output. Unlike torchrun, nothing stops a rank that hangs."""
    shared = LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": str(ranks)}
    logs = [directory / f"rank-{rank}.log" for rank in range(ranks)]
    processes = [
        _CONTEXT.Process(target=_rank, args=(shared | {"RANK": str(n)}, log, function, arguments))
        for n, log in enumerate(logs)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            assert not process.is_alive(), "a rank hung"
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
    return [process.exitcode for process in processes], [log.read_text() for log in logs]


def _rank(environment, log, function, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.stderr = log.open("w", buffering=1)
    sys.exit(function(*arguments))


def main_killed_at(point, line):
    """Runs a command, and kills it at the given call that its output code makes into C."""
    calls = count()
    output_modules = ("files.py", "sample_directory.py", "scores.py", "score_csv.py")

    def kill_at_point(frame, event, argument):
        if (
            event == "c_call"
            and frame.f_code.co_filename.endswith(output_modules)
            and next(calls) == point
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(kill_at_point)
    sys.setprofile(kill_at_point)
    code = main(line)
    print(next(calls), file=sys.stderr)
    return code


def draw(ids):
    shape = (len(ids), *models.SHAPE)
    x = sk.sample(models.gaussian(), shape, steps=3, solver="ddpm", seed=1, ids=ids)
    return {"x": x, "rank": torch.full((len(ids),), distributed.rank())}


def gather_after_a_failure(directory):
    with distributed.joined():
        try:
            distributed.gather(lambda ids: torch.ones(len(ids)) * (1 // (ids[0] - 2)), 8, 2)
        except (ZeroDivisionError, distributed.RankError) as error:
            print(repr(error), file=sys.stderr)
        torch.save(
            distributed.gather(draw, 7, batch_size=2), directory / f"{distributed.rank()}.pt"
        )


def join_repeatedly():
    for iteration in range(4):
        # The early rank would read the late rank's address from the previous group.
        time.sleep(0.2 * (int(os.environ["RANK"]) == iteration % 2))
        with distributed.joined():
            with pytest.raises(ValueError, match=r"same on every rank, got \[4, 5\]"):
                distributed.gather(torch.tensor, 4 + distributed.rank())
            with pytest.raises(ValueError, match="differ from the first batch"):
                distributed.gather(lambda ids: torch.ones(1, 2 - distributed.rank()), 2)
            ranks = distributed.gather(lambda ids: torch.tensor([distributed.rank()]), 2)
            assert ranks.tolist() == [0, 1]
