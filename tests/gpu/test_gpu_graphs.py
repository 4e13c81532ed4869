"""CUDA graphs: the library's, and those that a user captures around its calls."""

import copy
import gc
import pickle
import threading
from collections import UserDict, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch

import sdekern as sk
from sdekern.engine.graphs import CaptureError
from tests.gpu.support import assert_close, count_second_call
from tests.support import MLP, ROOT

SHAPE = (2, 3)


@pytest.fixture
def captures(monkeypatch):
    made, begin = [], torch.cuda.CUDAGraph.capture_begin

    def counted(*arguments, **options):
        made.append(None)
        begin(*arguments, **options)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", counted)
    return made


def make_sampling_call(model, graph):
    return partial(sk.Sampler(model, 3, graph=graph), SHAPE, seed=0)


def make_likelihood_call(model, graph):
    measure, x = sk.Likelihood(model, steps=4, probes=1, graph=graph), torch.ones(SHAPE).cuda()
    return lambda: measure(x, seed=0).log_prob


def overwrite_free_memory():
    torch.cuda.empty_cache()
    return [torch.full((128,), torch.nan, device="cuda") for _ in range(100)]


class Shifted(MLP):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.randn(3))

    def forward(self, x, t):
        return super().forward(x, t) + self.shift


@pytest.mark.parametrize("name", ["plan_version_3", "guided_version_3"])
def test_a_plan_with_tensors_is_captured(name, backend, captures):
    plan, shape = sk.load_plan(ROOT / "tests" / "plan" / f"{name}.json"), (2, 2, 3, 4)
    model = sk.Model(lambda x, t, shift=0.0: (x + shift).tanh(), sk.VP())

    def sample(seed, device, sampler):
        shifts = {
            "cond": torch.ones(shape, device=device),
            "uncond": torch.zeros(shape, device=device),
        }
        options = {**shifts, "guidance": 3.0} if plan.reads_difference else {}
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        return sampler(noise=noise.to(device), **options).cpu()

    graphed, host = (
        sk.Sampler(model, solver=plan, graph=True),
        sk.Sampler(model, solver=plan, backend="torch"),
    )
    for seed in range(2):
        expected = sample(seed, "cpu", host)
        assert (sample(seed, "cuda", graphed) - expected).norm() < 1e-4 * expected.norm()
    assert len(captures) == 1


def test_a_replay_reads_new_values(backend, model, captures):
    graphed, eager = (sk.Sampler(model, 2, "ddpm", graph=graph) for graph in (True, False))
    for seed in range(2):
        cond, uncond = torch.randn(2, *SHAPE, device="cuda")
        options = {"seed": seed, "cond": cond, "uncond": uncond, "guidance": 2.0 + seed}
        assert_close(graphed(SHAPE, **options), eager(SHAPE, **options))
    assert len(captures) == 1


def test_a_replay_costs_the_host_the_same_for_any_number_of_steps(model):
    short, long = (
        count_second_call(partial(sk.Sampler(model, steps, graph=True), SHAPE, seed=0))
        for steps in (2, 6)
    )
    assert short.syncs == long.syncs == 1
    assert short == long


def test_float64_with_a_stage_is_captured(backend):
    model = sk.Model(lambda x, t: x.sin(), sk.VP(), "v", device="cuda", dtype=torch.float64)
    solver = sk.solvers.DDIM(threshold=sk.solvers.DynamicThreshold())
    graphed, eager = (sk.Sampler(model, 2, solver, graph=g)((2, 4), seed=0) for g in (True, False))
    assert_close(graphed, eager, 1e-12)


def test_a_likelihood_is_captured(backend, model):
    assert_close(make_likelihood_call(model, True)(), make_likelihood_call(model, False)())


@pytest.mark.parametrize("job", [make_sampling_call, make_likelihood_call])
def test_a_graph_keeps_its_tables_through_other_work(model, captures, job):
    # The tables are made here, and not on the capture's own stream, whose memory stays apart.
    expected, graphed = job(model, False)(), job(model, True)
    graphed()
    for n in range(34):
        other = sk.Model(lambda x, t: x, sk.VP(beta_max=21.0 + n), "v", device="cuda")
        if job is make_sampling_call or n < 18:
            job(other, False)()
    _retained = overwrite_free_memory()
    assert_close(graphed(), expected)
    # A Likelihood looks its grid up afresh, and captures again if that gives a new one.
    assert job is make_likelihood_call or len(captures) == 1


def offload(net):
    net.cpu()
    retained = overwrite_free_memory()
    net.cuda()
    return retained


def replace_a_parameter(net):
    old = net.layers[0].weight  # kept, as an optimiser would
    net.layers[0].weight = torch.nn.Parameter(old + 1)
    return old


def replace_a_buffer(net):
    old, net.shift = net.shift, net.shift + 1
    return old


def replace_a_layer(net):
    old, net.layers[1] = net.layers[1], torch.nn.Tanh()
    return old


@pytest.mark.parametrize(
    "change", [offload, replace_a_parameter, replace_a_buffer, replace_a_layer]
)
@pytest.mark.parametrize(
    ("job", "hidden"),
    [(make_sampling_call, False), (make_sampling_call, True), (make_likelihood_call, True)],
)
def test_a_changed_network_is_captured_again(captures, change, job, hidden):
    net = Shifted().cuda()
    model = sk.Model((lambda x, t: net(x, t)) if hidden else net, sk.VP(), "v", device="cuda")
    graphed = job(model, True)
    graphed()
    _retained = change(net)
    assert_close((graphed(), graphed()), (job(model, False)(),) * 2)
    assert len(captures) == 2


def test_tensors_outside_modules_are_tracked(captures):
    weights = {"scale": torch.full((3,), 0.5, device="cuda")}
    model = sk.Model(lambda x, t: x * weights["scale"], sk.VP(), "v", device="cuda")
    graphed, eager = make_sampling_call(model, True), make_sampling_call(model, False)
    graphed()
    weights["scale"].add_(0.1)
    assert_close(graphed(), eager())
    assert len(captures) == 1
    weights["scale"] = weights["scale"] + 0.1
    assert_close(graphed(), eager())
    weights["scale"].data = weights["scale"] + 0.1
    assert_close(graphed(), eager())


def test_a_graph_does_not_keep_an_offloaded_network_on_the_device():
    net = MLP(width=512).cuda()
    graphed = make_sampling_call(sk.Model(net, sk.VP(), "v"), True)
    graphed()
    before = torch.cuda.memory_allocated()
    net.cpu()
    assert before - torch.cuda.memory_allocated() >= 4 * 512**2


def test_a_failed_capture_restores_the_cuda_state(model):
    def reserved():
        gc.collect(1)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    reader = sk.Model(lambda x, t: x * t[0].item(), sk.VP(), device="cuda")
    stream = torch.cuda.current_stream()
    with pytest.raises(CaptureError, match="may not read tensor values"):
        make_sampling_call(reader, True)()
    assert torch.cuda.current_stream() == stream
    assert torch.randn(3, device="cuda").isfinite().all()
    before = reserved()
    torch.empty(1 << 24, device="cuda")
    assert reserved() <= before
    assert_close(make_sampling_call(model, True)(), make_sampling_call(model, False)())


def test_out_of_memory_in_a_capture_is_propagated():
    def net(x, t):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x

    with pytest.raises(torch.OutOfMemoryError):
        make_sampling_call(sk.Model(net, sk.VP(), "v", device="cuda"), True)()


@pytest.mark.parametrize("job", ["sample", "graphed sample", "step"])
def test_an_unseeded_call_in_a_user_capture_draws_new_noise(backend, model, job):
    x = torch.zeros(SHAPE, device="cuda")
    run = partial(sk.Sampler(model, 1, graph=job == "graphed sample"), SHAPE)
    if job == "step":
        run = partial(sk.ops.vp_sde_step, x, x, 0.5, 1.0)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    graph.replay()
    first = result.clone()
    graph.replay()
    assert (result != first).all() and result.isfinite().all()


def test_one_tensor_in_both_cond_and_uncond():
    model = sk.Model(lambda x, t, own, shared: x * own + shared.sum(), sk.VP(), "v", device="cuda")
    graphed, eager = (sk.Sampler(model, 2, graph=graph) for graph in (True, False))
    for _ in range(2):
        (cond, uncond), shared = torch.randn(2, *SHAPE).cuda(), torch.randn(5).cuda()
        options = {"seed": 0, "cond": (cond, shared), "uncond": (uncond, shared), "guidance": 2.0}
        assert_close(graphed(SHAPE, **options), eager(SHAPE, **options))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_graph_can_be_copied(model, duplicate):
    x = torch.randn(SHAPE, device="cuda")
    sampler, measure = sk.Sampler(model, 2, graph=True), sk.Likelihood(model, steps=4, graph=True)
    expected = sampler(noise=x), measure(x).log_prob
    sampler, measure = duplicate((sampler, measure))
    model.net.layers[0].weight.data.add_(1)
    assert_close((sampler(noise=x), measure(x).log_prob), expected)


def test_a_graph_on_another_device(second_device):
    model = sk.Model(MLP().to(second_device), sk.VP(), "v")
    result = make_sampling_call(model, True)()
    assert result.device == second_device and torch.cuda.current_device() == 0
    assert_close(result, make_sampling_call(model, False)())


def test_a_graph_under_autocast(model):
    with torch.autocast("cuda", torch.float16):
        graphed = make_sampling_call(model, True)
        graphed()
    _retained = overwrite_free_memory()
    with torch.autocast("cuda", torch.float16):
        assert_close(graphed(), make_sampling_call(model, False)(), 1e-2)


@dataclass
class Mutable:
    value: Any


@dataclass(frozen=True, slots=True)
class Frozen:
    value: Any
    names: list


class WithLock:
    def __init__(self, value):
        self.value, self.itself, self.lock = value, self, LOCK


class CallableObject:
    def __init__(self, value):
        self.value = value

    def __call__(self):
        return self.value


LOCK = threading.Lock()
CONTAINERS = {
    "dataclass": Mutable,
    "frozen dataclass with a list": lambda value: Frozen(value, ["arm"]),
    "namespace": lambda value: SimpleNamespace(value=value),
    "cyclic object with a lock": WithLock,
    "callable object": CallableObject,
}


def sample_observation(read):
    """Returns a function from `cond` to the sample, which is the value that `read` finds in it."""
    model = sk.Model(lambda x, t, cond: 0 * x + read(cond), sk.VP(), "x0", device="cuda")
    sampler = sk.Sampler(model, 1, "ddim", graph=True)
    return lambda cond: round(sampler((1, 1), cond=(cond,), seed=0).item(), 3)


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("is_reused", [False, True])
def test_a_replay_reads_the_current_tensor_of_an_object(captures, name, is_reused):
    sample = sample_observation(lambda cond: cond.value)
    cond, old_tensors = CONTAINERS[name](None), []
    for value in (1.0, 2.0, 3.0):
        old_tensors.append(torch.full((1, 1), value, device="cuda"))
        cond = cond if is_reused else CONTAINERS[name](None)
        object.__setattr__(cond, "value", old_tensors[-1])
        assert sample(cond) == value
    assert len(captures) == (3 if name == "callable object" else 1)


@pytest.mark.parametrize(
    "values",
    [np.zeros(10_000), torch.zeros(3), [0.0], deque([0.0]), UserDict({-1: 0.0})],
    ids=lambda values: type(values).__name__,
)
@pytest.mark.parametrize("is_cond", [False, True])
def test_overwritten_host_values_are_captured_again(captures, values, is_cond):
    if is_cond:
        sample = partial(sample_observation(lambda cond: float(cond.value[-1])), Mutable(values))
    else:
        sample = partial(sample_observation(lambda _: float(values[-1])), None)
    for value in (1.0, 2.0, 2.0, 3.0):
        values[-1] = value
        assert sample() == value
    assert len(captures) == 3


def test_an_object_without_tensors_keeps_its_identity():
    class Task:
        pass

    gains = {Task(): 1.0, Task(): 2.0}
    assert list(map(sample_observation(lambda task: gains[task]), gains)) == [1.0, 2.0]


def test_dtensor_weights_are_tracked(captures, tmp_path):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Replicate

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh, net = DeviceMesh("cuda", [0]), torch.nn.Module()
        sample = sample_observation(lambda _: net.weight.to_local())
        for value in (1.0, 2.0):
            local = torch.full((1, 1), value, device="cuda")
            net.weight = torch.nn.Parameter(DTensor.from_local(local, mesh, [Replicate()]))
            assert [sample(None), sample(None)] == [value] * 2
    finally:
        torch.distributed.destroy_process_group()
    assert len(captures) == 2


@pytest.mark.parametrize("solver", ["ddpm", "dpmpp_2m"])
@pytest.mark.parametrize("weights", [2.0, [2.0, 3.0]], ids=["number", "per sample"])
def test_a_guided_step_in_a_graph_is_one_launch(backend, monkeypatch, solver, weights):
    model = sk.Model(lambda x, t, cond: x, sk.VP(), "v", device="cuda")
    cond = torch.zeros(SHAPE, device="cuda")
    guidance = weights if isinstance(weights, float) else torch.tensor(weights).cuda()
    # The function that would be captured runs directly, so that its launches can be counted.
    monkeypatch.setattr("sdekern.engine.graphs.capture", lambda run, *_: run)

    def count_run(steps):
        sampler = sk.Sampler(model, steps, solver, graph=True)
        call = partial(sampler, SHAPE, seed=0, cond=cond, uncond=cond, guidance=guidance)
        return count_second_call(call)

    assert count_run(7) - count_run(5) == (2, 0)
