"""Small runs on a CPU loop in C++.

Each result is compared with the stepper's.
"""

import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.modules import module as modules

import sdekern as sk
from tests.support import MLP

SHAPE = (2, 3)


def make_warm_sampler(model, steps=9, solver="unipc", **options):
    sampler = sk.Sampler(model, steps, solver)
    for _ in range(3):
        sampler(SHAPE, **options)
    return sampler


def run_stepper(sampler, shape=SHAPE, **options):
    return sampler.start(shape, **options).finish()


@pytest.mark.parametrize("solver", ["ddpm", "unipc", "dpmpp_sde", sk.solvers.Heun(churn=2)])
def test_native_loop_results_equal_stepped_runs(solver):
    net = MLP()
    net.layers.append(nn.Dropout())
    with torch.inference_mode():
        sampler = make_warm_sampler(sk.Model(net, sk.VP(), "v"), solver=solver)
    results = []
    for n, seed in enumerate([None, 3, torch.tensor([4, 5]), None, 2**64 - 1]):
        options = {"seed": seed, "cond": torch.randn(1 + n % 2, 3)}
        for draw in (sampler, lambda *a, **k: run_stepper(sampler, *a, **k)):
            torch.manual_seed(n)
            results.append(draw(SHAPE, **options))
    assert all(map(torch.equal, results[::2], results[1::2])) and net.training


@pytest.mark.parametrize("integer_time", [False, True])
@pytest.mark.parametrize(
    "modify_time",
    [
        lambda t: t.zero_(),
        lambda t: t.data.zero_(),
        lambda t: t.numpy().fill(0),
        lambda t: t.unsqueeze_(1),
        lambda t: t.requires_grad_(t.is_floating_point()),
    ],
)
def test_the_network_may_change_its_time(modify_time, integer_time):
    def net(x, t):
        assert t.shape == (2,) and not t.requires_grad
        out = x * t[:, None] / 100
        modify_time(t)
        return out

    process = sk.DiscreteVP(torch.linspace(1e-3, 0.2, 100))
    sampler = make_warm_sampler(sk.Model(net, process, "v", integer_time=integer_time))
    assert torch.equal(sampler(SHAPE, seed=0), run_stepper(sampler, seed=0))


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.double(),
        lambda net: net.register_forward_hook(lambda _, __, out: 2 * out),
        lambda net: net.register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:])),
        lambda net: modules.register_module_forward_hook(lambda m, _, out: out * (1 + (m is net))),
        lambda net: setattr(net, "forward", lambda x, t: x),
        lambda net: setattr(net, "_compiled_call_impl", lambda x, t: x),
        lambda net: net.load_state_dict(MLP().double().state_dict(), assign=True),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_a_change_to_the_network_takes_effect(change, training):
    sampler = make_warm_sampler(sk.Model(MLP().train(training), sk.VP(), "v"))
    before, handle = sampler(SHAPE, seed=0), change(sampler.model.net)
    try:
        after, expected = sampler(SHAPE, seed=0), run_stepper(sampler, seed=0)
    finally:
        getattr(handle, "remove", int)()
    assert torch.equal(after, expected) and not torch.equal(after, before.to(after))


def test_calls_with_different_options_are_independent():
    sampler = make_warm_sampler(sk.Model(MLP(), sk.VP(), "v"))
    assert sampler(SHAPE, cond=torch.ones(SHAPE, requires_grad=True)).requires_grad
    assert torch.equal(sampler((5, 3), seed=0), run_stepper(sampler, (5, 3), seed=0))
    with pytest.raises(ValueError, match="seed must lie"):
        sampler(SHAPE, seed=-1)
    copy = pickle.loads(pickle.dumps(make_warm_sampler(sampler.model)))
    assert torch.equal(copy(SHAPE, seed=0), run_stepper(sampler, seed=0))
    with pytest.raises(sk.SampleError, match="Sample 1 came out"):
        make_warm_sampler(sampler.model)(SHAPE, cond=torch.tensor([[0.0], [torch.nan]]))


def test_inference_mode_does_not_affect_later_calls():
    with torch.inference_mode():
        sampler = make_warm_sampler(
            sk.Model(lambda x, t: x.mul_(t.mul_(0.5)[:, None]), sk.VP(), "v")
        )
    assert torch.equal(sampler(SHAPE, seed=0), run_stepper(sampler, seed=0))


def test_threads_share_a_sampler():
    sampler = make_warm_sampler(sk.Model(MLP(), sk.VP(), "v"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: sampler(SHAPE, seed=seed), range(60)))
    assert all(torch.equal(x, run_stepper(sampler, seed=seed)) for seed, x in enumerate(results))


@given(
    solver=st.sampled_from(sorted(set(sk.solvers.NAMED) - {"langevin"})),
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    seed=st.integers(0, 2**64 - 1),
    has_noise=st.booleans(),
    guidance=st.sampled_from([1.0, 0.0, 2.5]),
)
def test_the_loop_equals_the_stepper(solver, shape, dtype, seed, has_noise, guidance):
    def net(x, t, cond=0):
        assert x.dtype == dtype and x.data_ptr() % 64 == 0
        assert (x.stride(), t.stride()) == (torch.empty(x.shape).stride(), (1,))
        return ((x + cond).movedim(0, -1).contiguous().tanh() * t.to(dtype)).movedim(-1, 0)

    sampler = sk.Sampler(sk.Model(net, sk.VP(), "v", dtype=dtype, clip=2.0), 7, solver)
    options = (
        {"noise": torch.randn(shape), "ids": [*range(9, 9 - shape[0], -1)]} if has_noise else {}
    )
    if guidance != 1:
        options |= {"cond": torch.randn(shape), "uncond": torch.randn(shape), "guidance": guidance}
    expected = run_stepper(sampler, shape, seed=seed, **options)
    for _ in range(3):
        assert torch.equal(sampler(shape, seed=seed, **options), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.layers[-1].train(),
        lambda net: net.layers.append(nn.Dropout()),
        lambda net: net.layers.__setitem__(1, nn.Dropout()),
        lambda net: (net.layers.__delitem__(1), net.layers.insert(1, nn.Dropout())),
    ],
)
def test_a_module_set_to_training_mode_is_detected(change):
    net = MLP()
    net.layers.append(nn.Dropout())
    sampler = make_warm_sampler(sk.Model(net.eval(), sk.VP(), "v"))
    change(net)
    assert all(torch.equal(sampler(SHAPE, seed=0), run_stepper(sampler, seed=0)) for _ in range(3))


def test_a_module_rebound_in_a_closure_is_detected():
    inner = MLP().eval()
    sampler = make_warm_sampler(sk.Model(lambda x, t: inner(x, t), sk.VP(), "v"))
    inner = MLP()
    inner.layers.append(nn.Dropout())
    assert torch.equal(sampler(SHAPE, seed=0), run_stepper(sampler, seed=0))


def test_evaluation_mode_outlasts_a_concurrent_run():
    net, entered, leave = MLP(), threading.Event(), threading.Event()
    model, modes = sk.Model(net, sk.VP(), "v"), []

    def hold():
        with model.enter_evaluation_mode():
            entered.set()
            leave.wait(60)

    def end_the_hold(*_):
        leave.set()
        holder.join()
        modes.append(net.training)

    (holder := threading.Thread(target=hold)).start()
    entered.wait(60)
    sampler = make_warm_sampler(model)
    net.layers[0].register_forward_hook(end_the_hold)
    sampler(SHAPE)
    assert modes and not any(modes) and net.training


def test_the_network_may_keep_its_arguments_or_take_gradients_for_them():
    saved = []

    def net(x, t):
        saved.append((x, x.clone(), t.numpy(), t.clone()))
        with torch.enable_grad():
            x.requires_grad_().sin().sum().backward()
        return x.grad

    sampler = make_warm_sampler(sk.Model(net, sk.VP(), "v"))
    assert torch.equal(sampler(SHAPE, seed=0), run_stepper(sampler, seed=0))
    assert all(torch.equal(x, copy) and (t == time.numpy()).all() for x, copy, t, time in saved)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "wrap_output",
    [
        lambda out: SimpleNamespace(sample=out),
        lambda out: SimpleNamespace(sample=out.requires_grad_()),
        lambda out: out.as_subclass(Marked),
        lambda out: torch._neg_view(-out),
    ],
)
def test_an_output_that_the_kernel_rejects_is_converted(wrap_output):
    plain, wrapped = (
        make_warm_sampler(sk.Model(lambda x, t, f=f: f(x.tanh()), sk.VP(), "v"))
        for f in (torch.clone, wrap_output)
    )
    assert torch.equal(wrapped(SHAPE, seed=0), plain(SHAPE, seed=0))


@pytest.mark.parametrize(
    ("corrupt", "error", "message"),
    [
        (lambda out: out[:1], ValueError, "has shape"),
        (lambda out: out.long(), TypeError, "must be float32"),
        (lambda out: out.to("meta"), ValueError, "on device meta"),
        (lambda out: (out,), TypeError, "must be a torch.Tensor"),
        (lambda out: 1 / 0, ZeroDivisionError, "by zero"),
    ],
)
def test_a_network_failure_raises_and_leaks_no_references(corrupt, error, message):
    failure_flags, outputs = [], []

    def net(x, t, cond):
        outputs.append(weakref.ref(out := x.tanh()))
        return corrupt(out) if failure_flags and t[0] < 0.5 else out

    cond = torch.zeros(SHAPE)
    sampler, owners = (
        make_warm_sampler(sk.Model(net, sk.VP(), "v"), cond=cond),
        sys.getrefcount(cond),
    )
    expected = sampler(SHAPE, seed=0, cond=cond)
    failure_flags.append(True)
    for _ in range(2):
        with pytest.raises(error, match=message):
            sampler(SHAPE, cond=cond)
    failure_flags.clear()
    assert torch.is_grad_enabled() and torch.equal(sampler(SHAPE, seed=0, cond=cond), expected)
    assert sys.getrefcount(cond) == owners and not any(out() is not None for out in outputs)


def test_sizes_need_not_be_hashable():
    sampler, shape = sk.Sampler(sk.Model(MLP(), sk.VP(), "v")), (torch.tensor(2).numpy(), 3)
    assert all(sampler(shape).shape == SHAPE for _ in range(4))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: torch.jit.trace(net, (torch.zeros(SHAPE), torch.zeros(2))),
        lambda net: torch.compile(net, backend="aot_eager"),
        lambda net: lambda x, t: net(pickle.loads(pickle.dumps(x)), t.share_memory_()),
    ],
)
def test_traced_compiled_and_pickling_networks(wrap):
    sampler = make_warm_sampler(sk.Model(wrap(MLP()), sk.VP(), "v"))
    assert torch.equal(sampler(SHAPE, seed=0), run_stepper(sampler, seed=0))
