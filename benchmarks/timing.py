"""Interleaved timing, so that drift in the machine's speed affects all functions equally."""

import statistics
from time import perf_counter

import torch


def time_interleaved(runs, device, seconds=0.6, min_repeats=5):
    """Return the median time in seconds of each function in the dict `runs`.

    The functions alternate, for at least `seconds` and at least `min_repeats` times each.
    """
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times = {name: [] for name in runs}
    for run in runs.values():
        run()
    deadline = perf_counter() + seconds
    while perf_counter() < deadline or min(map(len, times.values())) < min_repeats:
        for name, run in runs.items():
            synchronize()
            start = perf_counter()
            run()
            synchronize()
            times[name].append(perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}
