import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdekern as sk
from tests.support import MLP, PROCESSES

COSINE = sk.LinearSDE.from_scales(torch.cos, torch.sin, (1e-3, math.pi / 2))
ALL = PROCESSES | {"cosine": COSINE}
each_process = pytest.mark.parametrize("process", ALL.values(), ids=ALL)


class RecordingNetwork:
    def __call__(self, x, t):
        self.x, self.t = x.clone(), t.clone()
        t.zero_()  # a network owns its inputs
        return x.sin()


@each_process
@pytest.mark.parametrize("prediction", ["eps", "score", "x0", "v", "velocity"])
@given(seed=st.integers(0, 2**64 - 1))
def test_loss_matches_the_formula(process, prediction, seed):
    x0, net = torch.randn(5, 2, 3, dtype=torch.float64), RecordingNetwork()
    model = sk.Model(net, process, prediction)
    loss = model.loss(x0, seed=seed)
    t, z = net.t, sk.ops.randn(x0.shape, seed=seed, stream="forward").double()
    alpha, sigma, *rates = (
        torch.tensor(part)[:, None, None]
        for part in (*process.scales(t.numpy()), *process.rates(t.numpy()))
    )
    one = torch.ones_like(alpha)
    a, b = {
        "eps": (0 * one, one),
        "score": (0 * one, -1 / sigma),
        "x0": (one, 0 * one),
        "v": (-sigma, alpha),
        "velocity": rates,
    }[prediction]
    plain = ((alpha * x0 + sigma * z).sin() - a * x0 - b * z).square().mean((1, 2))
    torch.testing.assert_close(loss, plain / (a**2 + b**2).flatten())
    torch.testing.assert_close(model.loss(x0, time=t, noise=z), loss)
    torch.testing.assert_close(model.loss(x0, seed=seed, weight=1), plain)
    torch.testing.assert_close(model.loss(x0, seed=seed, weight=t), t * plain)
    torch.testing.assert_close(model.loss(x0, seed=seed, weight=torch.sqrt), t.sqrt() * plain)


@each_process
def test_times_are_uniform_within_a_batch_and_across_seeds(process):
    model = sk.Model(net := RecordingNetwork(), process)
    model.loss(torch.zeros(1000, 1))
    within, across = net.t, []
    for seed in range(1000):
        model.loss(torch.zeros(1, 1), seed=seed)
        across.append(net.t)
    for times, tolerance in ((within, 0.01), (torch.cat(across), 0.06)):
        assert not isinstance(process, sk.DiscreteVP) or torch.equal(times, times.round())
        warp = np.log if isinstance(process, sk.VE) else np.array
        low, high = warp(process.time_range)
        fractions = (np.sort(warp(times.tolist())) - low) / (high - low)
        assert np.abs(fractions - np.linspace(0, 1, 1000)).max() < tolerance


def test_a_sample_does_not_depend_on_its_batch():
    model, x0 = sk.Model(RecordingNetwork(), sk.VP()), torch.randn(20000, 2)
    whole = model.loss(x0, seed=3)
    torch.testing.assert_close(model.loss(x0[5:9], seed=3, ids=range(5, 9)), whole[5:9])
    indices = torch.tensor([19000, 2])
    torch.testing.assert_close(
        model.loss(x0[indices], seed=torch.tensor(3), ids=indices), whole[indices]
    )
    assert model.loss(x0[:0]).shape == (0,) and model.loss(x0[:3, 0], time=0.5).shape == (3,)


def test_one_launch_computes_the_input_and_the_target(monkeypatch):
    calls, step = [], sk.kernels.step
    monkeypatch.setattr(sk.kernels, "step", lambda *args: calls.append(args) or step(*args))
    monkeypatch.setattr(sk.kernels, "fill", None)
    sk.Model(RecordingNetwork(), sk.Flow(), "velocity").loss(torch.randn(4, 3))
    assert len(calls) == 1


def test_every_back_end_agrees(target, monkeypatch):
    model, x0 = sk.Model(RecordingNetwork(), sk.VP(), "v"), torch.randn(3, 5)
    expected = model.loss(x0, seed=1)
    monkeypatch.setenv("SDEKERN_BACKEND", target.backend)
    torch.testing.assert_close(model.loss(x0.to(target.device), seed=1).cpu(), expected)


def test_gradients_reach_the_data_after_a_call_in_inference_mode():
    model, x0 = (
        sk.Model(RecordingNetwork(), sk.VP(0.2), "v"),
        torch.randn(2, 3, dtype=torch.float64),
    )
    with torch.inference_mode():
        model.loss(x0)
    assert torch.autograd.gradcheck(lambda x: model.loss(x, seed=0), x0.requires_grad_())


def test_loss_supports_training_mode_learned_variance_and_integer_times():
    table, seen = torch.nn.Embedding(1000, 6), []

    def net(x, t, shift):
        seen.append(table.training)
        return table(t) + shift

    model = sk.Model(net, PROCESSES["DiscreteVP"], learned_variance=True, integer_time=True)
    for training in (True, False):
        table.train(training)
        model.loss(torch.randn(4, 3), cond={"shift": torch.ones(1, 1)}).sum().backward()
    assert seen == [True, False]
    assert table.weight.grad[:, :3].any() and not table.weight.grad[:, 3:].any()
    with pytest.raises(ValueError, match="integer times"):
        model.loss(torch.randn(4, 3), time=0.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_loss_matches_float32(dtype):
    model, x0 = sk.Model(MLP(), sk.VP()), torch.randn(8, 3)
    expected = model.loss(x0, seed=0)
    with torch.autocast("cpu", dtype):
        losses = [model.loss(x0, seed=0)]
    model.net.to(dtype)
    for loss in (*losses, model.loss(x0, seed=0), model.loss(x0.to(dtype), seed=0)):
        torch.testing.assert_close(loss, expected, rtol=0.03, atol=0.01)
        loss.sum().backward()


def test_compiled_and_distributed_losses_match_eager(tmp_path):
    net, x0 = MLP(), torch.randn(8, 3)
    model = sk.Model(net, sk.VP())
    expected = model.loss(x0, seed=0)
    compiled = sk.Model(torch.compile(net, backend="eager"), sk.VP())
    torch.testing.assert_close(compiled.loss(x0, seed=0), expected)
    torch.testing.assert_close(torch.compile(model.loss, backend="eager")(x0, seed=0), expected)

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = sk.Model(torch.nn.parallel.DistributedDataParallel(net), sk.VP())
        for _ in range(2):
            (loss := wrapped.loss(x0, seed=0)).mean().backward()
        torch.testing.assert_close(loss, expected)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x0": torch.zeros(4, 3, dtype=torch.uint8)}, "x0 must be float"),
        ({"x0": torch.zeros(())}, "batch"),
        ({"time": 2.0}, "between 0 and 1"),
        ({"time": math.nan}, "between 0 and 1"),
        ({"time": 0.0}, "infinite at time 0"),
        ({"time": torch.rand(3)}, "one for each"),
        ({"weight": -1.0}, "weight must be"),
        ({"weight": lambda t: t[:2]}, "weight must hold"),
        ({"noise": torch.zeros(4, 2)}, r"^noise has shape \(4, 2\)"),
        ({"noise": np.zeros((4, 3))}, "^noise must be"),
        ({"t": 0.5}, r"Model.loss\(\) got an unexpected keyword argument"),
        ({"time": "early"}, "^time must be"),
        ({"weight": "snr"}, "^weight must be"),
        ({"weight": lambda t: None}, "^weight must be"),
        ({"x0": {"a": 1}}, "of x0 must be"),
        ({"seed": -1}, "seed"),
    ],
)
def test_invalid_argument_raises_before_any_network_call(options, message):
    model = sk.Model(lambda x, t: pytest.fail("called"), sk.VP(), "score")
    with pytest.raises((TypeError, ValueError), match=message):
        model.loss(**{"x0": torch.zeros(4, 3)} | options)


@given(seed=st.integers(0, 2**64 - 1) | st.sampled_from([2**63 - 1, 2**63, 2**64 - 1]))
def test_seed_as_int_or_tensor_gives_one_loss(seed):
    model, x0 = sk.Model(RecordingNetwork(), sk.VP()), torch.randn(3, 2)
    for seeds in (seed, [seed] * 3):
        loss = model.loss(x0, seed=torch.tensor(seeds, dtype=torch.uint64))
        assert torch.equal(loss, model.loss(x0, seed=seed))


@pytest.mark.parametrize("time", [None, torch.tensor([0.1, 0.5, 0.9])])
def test_weight_function_cannot_change_the_times(time):
    model, x0 = sk.Model(RecordingNetwork(), sk.VP()), torch.randn(3, 2)
    options = {"seed": 0, "time": time}
    expected = model.loss(x0, weight=lambda t: t.clamp(max=0.2), **options)
    assert torch.equal(model.loss(x0, weight=lambda t: t.clamp_(max=0.2), **options), expected)


@given(sigma=st.floats(1e-6, 1e6) | st.just(81.6))
def test_ve_loss_is_defined_at_any_sigma(sigma):
    x0, noise = torch.randn(2, 3, 4, dtype=torch.float64)
    loss = sk.Model(lambda x, t: x / t[:, None], sk.VE()).loss(x0, time=sigma, noise=noise)
    torch.testing.assert_close(loss, (x0 / sigma).square().mean(1), rtol=1e-6, atol=0)
    torch.testing.assert_close(sk.VE().add_noise(x0, sigma, noise=noise), x0 + sigma * noise)


@pytest.mark.parametrize("convert", [list, lambda values: np.array(values[::-1])[::-1]])
def test_time_and_weight_accept_sequences(convert):
    model, x0, values = sk.Model(RecordingNetwork(), sk.VP()), torch.randn(2, 3), [0.25, 0.5]
    expected = model.loss(x0, time=torch.tensor(values), weight=torch.tensor(values), seed=0)
    assert torch.equal(
        model.loss(x0, time=convert(values), weight=convert(values), seed=0), expected
    )
