"""Ten times the samples take the same peak memory, counted by allocation."""

import gc
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from sdekern.cli.jobs import sample_directory
from tests.cli import models
from tests.cli.commands import likelihood, sample, save_images

SHAPE = (3, 64, 64)
SMALL_COUNT = 12
LARGE_COUNT = 120
# Keeping every image, even as bytes, would take ten times this.
MAX_GROWTH = (LARGE_COUNT - SMALL_COUNT) * np.prod(SHAPE) / 10


def measure_python_peak(job):
    """Of Python objects and NumPy arrays."""
    gc.collect()
    tracemalloc.start()
    try:
        assert job() == 0
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure_tensor_peak(job):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        assert job() == 0
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()


@pytest.fixture(autouse=True)
def large_model(monkeypatch):
    model = replace(models.gaussian(), shape=SHAPE)
    monkeypatch.setattr(models, "gaussian", lambda: model)


def assert_constant_memory(peak, job):
    """job(count, name) runs a new job. The first one pays for imports and caches."""
    job(SMALL_COUNT, "warm")
    few, many = peak(lambda: job(SMALL_COUNT, "few")), peak(lambda: job(LARGE_COUNT, "many"))
    assert few > np.prod(SHAPE)
    assert many - few < MAX_GROWTH


@pytest.mark.parametrize("peak", [measure_python_peak, measure_tensor_peak])
def test_sampling(tmp_path, monkeypatch, peak):
    monkeypatch.setattr(sample_directory, "MAX_SHEET_SAMPLES", SMALL_COUNT)
    options = ["--steps", 2, "--batch-size", 4, "--sheet", tmp_path / "sheet.png"]
    options += ["--npz", tmp_path / "samples.npz"]
    assert_constant_memory(peak, lambda count, name: sample(tmp_path / name, "-n", count, *options))


@pytest.mark.parametrize(
    ("peak", "suffix", "save"),
    [
        (measure_python_peak, "", save_images),
        (measure_python_peak, ".npy", np.save),
        (measure_python_peak, ".npz", np.savez_compressed),
        (measure_tensor_peak, ".npy", np.save),
    ],
)
def test_likelihood(tmp_path, peak, suffix, save):
    for count in (SMALL_COUNT, LARGE_COUNT):
        save(tmp_path / f"{count}{suffix}", torch.randint(256, (count, 64, 64, 3)).byte().numpy())

    def job(count, name):
        return likelihood(
            tmp_path / f"{count}{suffix}", tmp_path / f"{name}.csv", "--batch-size", 4
        )

    assert_constant_memory(peak, job)
