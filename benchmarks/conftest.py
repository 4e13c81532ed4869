"""One way of timing for every benchmark, on the CPU and on CUDA."""

import os
import statistics
from pathlib import Path

import pytest
import torch

from benchmarks.records import RESULTS, describe_machine, read_results, write_results
from tests.gpu import standin

L2_FLUSH_BYTES = 0 if standin.ACTIVE else 256 << 20
GPU_ROUNDS = 15
LAUNCH_DELAY_CYCLES = 2_000_000
_records = {}


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.addoption("--results", type=Path, help="JSON file for benchmarks.report")
    parser.addoption("--append", action="store_true", help="keep the file's other records")
    parser.addoption("--quick", action="store_true", help="rehearse: one small case, one round")


def pytest_configure(config):
    # A contender that does not apply is skipped after its fixtures were made.
    config.addinivalue_line("filterwarnings", "ignore:Benchmark fixture was not used")
    path = config.getoption("results")
    rehearsal = config.getoption("quick") or standin.ACTIVE
    if path and rehearsal and path.resolve() in (RESULTS / "cpu.json", RESULTS / "gpu.json"):
        raise pytest.UsageError(f"--quick and the mock runtime give no valid timings for {path}.")
    if path and path.exists() and config.getoption("append"):
        earlier = read_results(path)
        if earlier["machine"]["device"] != describe_machine(config.getoption("device"))["device"]:
            raise pytest.UsageError(
                f"{path} is from another device. Choose another --results file."
            )
        _records.update((_get_cell_key(record), record) for record in earlier["records"])


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        first_items = {}
        for item in items:
            contender = item.callspec.params.get("contender") if hasattr(item, "callspec") else None
            first_items.setdefault((item.function, contender), item)
        items[:] = first_items.values()


def _get_cell_key(record):
    return record["table"], record["case"], record["contender"]


@pytest.fixture
def quick(request):
    return request.config.getoption("quick")


@pytest.fixture
def device(request):
    return torch.empty(0, device=request.config.getoption("device")).device


@pytest.fixture
def record(request):
    """Adds a figure to the results: one cell of the table, in the row `case`.

    The file is written at once, so an interrupted run loses nothing.
    """

    def add(table, case, contender, value, unit, **notes):
        forced = os.environ.get("SDEKERN_BACKEND")
        if forced and contender.startswith("sdekern"):
            contender = (
                f"{contender[:-1]}, {forced})" if "(" in contender else f"sdekern ({forced})"
            )
        cell = {"table": table, "case": case, "contender": contender, "value": value, "unit": unit}
        _records[_get_cell_key(cell)] = cell | notes
        if path := request.config.getoption("results"):
            write_results(path, request.config.getoption("device"), _records.values())

    return add


@pytest.fixture
def measure(benchmark, device, record, quick):
    """Records the median seconds of `function()`, divided by `per`.

    The library's contenders are named "sdekern" or "sdekern (...)", and lower bounds "floor (...)".
    `setup` runs untimed before each call. On CUDA, time is measured between events with a cold L2
    cache. It includes the host's launch cost unless `device_only` is set.
    """

    def run(
        function,
        table,
        case,
        contender,
        *,
        per=1,
        setup=None,
        rounds=None,
        device_only=False,
        **notes,
    ):
        benchmark.group = f"{table}: {case}"
        prepare = setup or (lambda: None)
        rounds = 1 if quick else rounds
        for _ in range(0 if quick else 2):
            prepare()
            function()
        if device.type == "cuda":
            rounds = rounds or GPU_ROUNDS
            seconds = _time_on_gpu(benchmark, function, prepare, rounds, device, device_only)
        else:
            if setup or rounds:
                benchmark.pedantic(function, setup=lambda: prepare() and None, rounds=rounds or 50)
            else:
                benchmark(function)
            seconds = benchmark.stats.stats.median if benchmark.stats else float("nan")
        record(table, case, contender, seconds / per, "s", **notes)

    return run


def _time_on_gpu(benchmark, function, prepare, rounds, device, device_only):
    flush_buffer = torch.zeros(L2_FLUSH_BYTES // 4, device=device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    milliseconds = []

    def flush_cache():
        prepare()
        # A read, since a write would leave dirty cache lines for `function` to write back.
        flush_buffer.sum()
        # With the queue empty, the events also include the host's launch cost.
        torch.cuda.synchronize(device)

    def time_call():
        if device_only:
            # The host enqueues all of `function` while the device is busy.
            torch.cuda._sleep(LAUNCH_DELAY_CYCLES)
        start.record()
        function()
        end.record()
        end.synchronize()
        milliseconds.append(start.elapsed_time(end))

    benchmark.pedantic(time_call, setup=flush_cache, rounds=rounds)
    return statistics.median(milliseconds) / 1e3
