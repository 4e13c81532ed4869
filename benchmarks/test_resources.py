"""Peak memory, import time and the first call, each in a new process."""

import subprocess
import sys

import pytest

PEAK = """
import re, sys, time, torch, sdekern as sk
device = sys.argv[-1]
def peak():
    if device != "cpu":
        return torch.cuda.max_memory_allocated()
    # Not getrusage, whose peak starts from that of the parent process.
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
MEMORY = """
job, steps = sys.argv[1], int(sys.argv[2])
model = sk.Model(lambda x, t: x.sin(), sk.VP(), "v")
def run(batch, steps):
    x = torch.randn(batch, 1 << 16, device=device)
    if job == "sample":
        sk.sample(model, noise=x, steps=steps)
    else:
        sk.log_likelihood(model, x, steps=steps)
run(1, 4)
before = peak()
run(16, steps)
print(peak() - before)
"""
POINTS = """
mixture = sk.GaussianMixture.random(2)
model, points = mixture.model(sk.VP()), mixture.sample(20_000).float().to(device)
x = points.repeat(int(sys.argv[1]) // len(points), 1)  # a larger draw would set the peak itself
sk.log_likelihood(model, x[:8])
before, start = peak(), time.perf_counter()
sk.log_likelihood(model, x).log_prob.sum().item()
print(peak() - before, time.perf_counter() - start)
"""
START = """
import sys, time, torch
x = torch.zeros(1, 112, device=sys.argv[2])
start = time.perf_counter()
if sys.argv[1] == "sdekern":
    import sdekern as sk
    imported = time.perf_counter()
    sk.sample(sk.Model(lambda x, t: x, sk.VP(), "v"), noise=x, steps=20, solver="ddim")
else:
    from diffusers import DDIMScheduler
    imported = time.perf_counter()
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(20)
    for t in scheduler.timesteps:
        x = scheduler.step(x, t, x).prev_sample
    x.sum().item()
print(imported - start, time.perf_counter() - imported)
"""


def run_program(program, *arguments, returns_memory=True):
    # Otherwise glibc keeps freed blocks, and the peak depends on its heuristics.
    command = [
        "env",
        *["MALLOC_MMAP_THRESHOLD_=65536"] * returns_memory,
        sys.executable,
        "-c",
        program,
        *map(str, arguments),
    ]
    return [float(word) for word in subprocess.check_output(command, text=True).split()]


@pytest.mark.parametrize("steps", [20, 200])
@pytest.mark.parametrize("job", ["sample", "log_likelihood"])
def test_peak_memory(record, device, job, steps):
    (peak,) = run_program(PEAK + MEMORY, job, steps, device)
    record("Peak memory for a state of 4 MiB", f"`{job}`, {steps} steps", "sdekern", peak, "B")


@pytest.mark.parametrize("points", [20_000, 1_000_000])
def test_many_points(record, device, points):
    # With the allocator as a user has it, since returning each block would be timed too.
    peak, seconds = run_program(PEAK + POINTS, points, device, returns_memory=False)
    table, case = "`log_likelihood` of 2-D points, by default", f"{points:,} points"
    record(table, case, "added memory", peak, "B")
    record(table, case, "time for each point", seconds / points, "s")


@pytest.mark.parametrize("contender", ["sdekern", "diffusers"])
def test_start_up(record, device, contender):
    pytest.importorskip(contender)
    runs = [run_program(START, contender, device) for _ in range(3)]
    for case, times in zip(
        ["import, after torch", "first 20-step run"], zip(*runs, strict=True), strict=True
    ):
        record("Start-up", case, contender, sorted(times)[1], "s")
