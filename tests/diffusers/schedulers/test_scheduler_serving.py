"""What a server does to a scheduler: copy it, reconfigure it, and use it in several threads."""

import copy
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.diffusers.support import (
    DDIM,
    DPM,
    EULER,
    FLOW,
    STEPPED,
    UNIPC,
    assert_same_outputs,
    create_scheduler_pair,
    diffusers,
    distance,
    fused,
    network,
    ready,
    run,
    seeded,
    start,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

COPY_FUNCTIONS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "from_config": lambda scheduler: scheduler.from_config(scheduler.config),
}
FLOW_CONFIG = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}


@pytest.mark.parametrize("name", STEPPED)
@pytest.mark.parametrize("method", COPY_FUNCTIONS)
def test_a_copy_for_each_request_matches_upstream(name, method):
    results = []
    for scheduler in ready(name):
        first, second = (COPY_FUNCTIONS[method](scheduler) for _ in range(2))
        assert type(first) is type(scheduler)
        first.set_timesteps(4)
        second.set_timesteps(5)
        results.append(run(first) + run(second) + run(scheduler))
    assert_same_outputs(results[1], results[0])


@pytest.mark.parametrize("method", COPY_FUNCTIONS)
@pytest.mark.parametrize(
    ("name", "config", "edit"),
    [
        (FLOW, {}, lambda scheduler: scheduler.set_shift(7.0)),
        (UNIPC, FLOW_CONFIG, lambda scheduler: scheduler.register_to_config(flow_shift=12.0)),
        (DPM, FLOW_CONFIG, lambda scheduler: setattr(scheduler.config, "flow_shift", 12.0)),
        (DDIM, {}, lambda scheduler: scheduler.register_to_config(clip_sample=False)),
    ],
)
def test_reconfiguring_before_a_copy_matches_upstream(name, config, edit, method):
    results = []
    for scheduler in ready(name, **config):
        before = run(scheduler)
        edit(scheduler)
        results.append([])
        for each in (scheduler, COPY_FUNCTIONS[method](scheduler)):
            each.set_timesteps(6)
            results[-1] += run(each)
        assert distance(results[-1][5].prev_sample, before[-1].prev_sample) > 0.01
    assert_same_outputs(results[1], results[0])


@pytest.mark.parametrize("name", STEPPED)
def test_threads_with_a_shallow_copy_each_match_serial_runs(name):
    shared = ready(name)[1]

    def serve(step_count):
        scheduler = copy.copy(shared)
        scheduler.set_timesteps(step_count)
        return run(scheduler)[-1].prev_sample

    step_counts = random.Random(name).choices(range(4, 9), k=12)
    expected = list(map(serve, step_counts))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            actual = list(pool.map(serve, step_counts))
    finally:
        sys.setswitchinterval(interval)
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("step_count", [1000, 1001])
def test_correcting_a_grid_never_writes_the_config_that_copies_share(step_count, monkeypatch):
    scheduler = fused.EulerDiscreteScheduler(timestep_spacing="leading", steps_offset=1)
    config = scheduler.config
    observed = []
    upstream_range = np.arange

    def observe_config(*arguments, **keywords):
        observed.append((scheduler.config.timestep_spacing, scheduler.config.steps_offset))
        return upstream_range(*arguments, **keywords)

    monkeypatch.setattr("numpy.arange", observe_config)
    scheduler.set_timesteps(step_count)
    assert len(observed) > 1 and set(observed) == {("leading", 1)}
    assert scheduler.config is config and scheduler.timesteps.max() == 999


def test_a_pipeline_that_compares_the_exact_type_gets_the_same_result():
    results = []
    for scheduler in ready(FLOW):
        x = start(scheduler)
        for t in scheduler.timesteps:
            is_exact = type(scheduler) is diffusers.FlowMatchEulerDiscreteScheduler
            network_input = x if is_exact else scheduler.scale_model_input(x, t)
            x = scheduler.step(network(network_input, t), t, x).prev_sample
        results.append(x)
    assert distance(results[1], results[0]) < 1e-5


def test_an_option_in_a_tensor_is_cached_by_value():
    s_noise = torch.tensor(1.0)
    for value in (1.0, 2.0):
        s_noise.fill_(value)
        expected, actual = (run(each, s_churn=3.0, s_noise=s_noise) for each in ready(EULER))
        assert_same_outputs(actual, expected)


@pytest.mark.parametrize("name", STEPPED)
def test_unclipped_steps_are_equivariant_to_the_scale_of_the_data(name):
    rng = random.Random(name)
    scheduler = create_scheduler_pair(name)[1]
    scheduler.register_to_config(clip_sample=False)

    def run_scaled(scale):
        generator = seeded()
        scheduler._draw_noise = lambda like, *_: (
            scale * torch.randn(like.shape, generator=generator)
        )
        scheduler.set_timesteps(5)
        x = scale * start(scheduler, shape=(2, 1, 1024))
        return run(scheduler, x, lambda x, t: scale * network(x / scale, t))[-1].prev_sample / scale

    for exponent in (rng.uniform(-6, -1), rng.uniform(1, 6)):
        assert distance(run_scaled(10**exponent), run_scaled(1.0)) < 1e-4
