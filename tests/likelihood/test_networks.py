"""Networks whose autodiff or time input would give a wrong likelihood without probing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import sdekern as sk
from sdekern.model.network import takes_integer_times
from tests.likelihood.test_behaviour import MIXTURE, X, assert_results_close, compute_likelihood
from tests.support import MLP, PROCESSES, gaussian

COARSE = sk.DiscreteVP(torch.linspace(1e-3, 0.2, 100))


def make_preconditioned_model(inner):
    def net(x, t):
        sigma = t[:, None]
        total = sigma**2 + 0.25
        return 0.25 / total * x + 0.5 * sigma / total.sqrt() * inner(x / total.sqrt(), t.log() / 4)

    return sk.Model(net, sk.VE(), "x0")


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize("batch", [1, 4])
def test_a_part_under_no_grad_selects_jvp(batch):
    inner = MLP(6)
    hidden = make_preconditioned_model(torch.no_grad()(inner.forward))
    result = sk.log_likelihood(hidden, X[:batch])
    assert_results_close(result, sk.log_likelihood(make_preconditioned_model(inner), X[:batch]))
    assert result.autodiff == "jvp"
    with pytest.raises(RuntimeError, match=r"misses part.*Try autodiff='auto'"):
        sk.log_likelihood(hidden, X[:batch], autodiff="vjp")


@pytest.mark.parametrize(
    "hide",
    [
        lambda net: lambda x, t: torch.inference_mode()(net.forward)(x, t).clone(),
        lambda net: lambda x, t: net(x.detach(), t),
        lambda net: lambda x, t: net(WrongBackward.apply(x), t),
    ],
    ids=["inference_mode", "detach", "wrong backward"],
)
def test_an_incomplete_jacobian_raises(hide):
    with pytest.raises(RuntimeError, match="misses part of the network's Jacobian"):
        sk.log_likelihood(make_preconditioned_model(hide(MLP(6))), X)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("batch", [1, 2, 8])
def test_kinks_and_internal_rounding_pass_the_jacobian_check(dtype, batch):
    for seed in range(12):
        torch.manual_seed(seed)
        layers = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)).to(dtype)
        model = make_preconditioned_model(
            lambda x, t, layers=layers: 4 * layers(x.to(dtype)).float()
        )
        assert sk.log_likelihood(model, torch.randn(batch, 2), steps=4).autodiff == "vjp"


def test_probing_results_are_cached():
    net, calls = MLP(6), []
    net.register_forward_hook(lambda *_: calls.append(1))
    model = sk.Model(net, sk.VP(), "v")
    for _ in range(3):
        sk.log_likelihood(model, X, steps=4)
    assert len(calls) == 3 * 4 + 2


def test_results_are_independent_of_training_mode():
    layers = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.5))
    result = compute_likelihood(lambda x, t: layers(x))
    assert layers[2].training and not layers[1].running_mean.any()
    layers.eval()
    assert_results_close(result, compute_likelihood(lambda x, t: layers(x)), atol=0)


@pytest.mark.parametrize("prediction", ["eps", "x0"])
@pytest.mark.parametrize("to_integer", [torch.floor, torch.round, None])
def test_integer_times_are_interpolated(prediction, to_integer):
    exact, time_dtypes = MIXTURE.model(COARSE, prediction).net, []

    def net(x, t):
        time_dtypes.append(t.dtype)
        return exact(x, to_integer(t) if to_integer else t)

    model, x = (
        sk.Model(net, COARSE, prediction, integer_time=not to_integer),
        MIXTURE.sample(16).float(),
    )
    assert takes_integer_times(model, x)
    result = sk.log_likelihood(model, x, prior=lambda z: MIXTURE.log_prob(z, *COARSE.highest[1:]))
    assert (result.log_prob - MIXTURE.log_prob(x, *COARSE.lowest[1:])).abs().max() < 0.1
    assert set(time_dtypes) == {torch.float32 if to_integer else torch.int64}


def test_continuous_networks_are_not_detected_as_integer_time():
    assert not takes_integer_times(MIXTURE.model(COARSE), X)
    assert not takes_integer_times(sk.Model(lambda x, t: x, COARSE), X)
    assert not takes_integer_times(sk.Model(lambda x, t: x * t.long()[:, None], sk.VE()), X)


def test_the_likelihood_never_clips():
    net = MIXTURE.model(sk.VP()).net
    plain, clipped = (sk.Model(net, sk.VP(), clip=clip) for clip in (None, 0.1))
    assert_results_close(sk.log_likelihood(clipped, X), sk.log_likelihood(plain, X), atol=0)


def test_threads_in_forward_mode():
    net, barrier = MLP(6), threading.Barrier(8)

    def solve_one(n):
        return compute_likelihood(net, X + n, autodiff="jvp" if n % 4 else "vjp", probes=2)

    def solve_concurrently(n):
        barrier.wait()
        return solve_one(n)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(solve_concurrently, range(8)))
    for n, result in enumerate(results):
        assert_results_close(result, solve_one(n), atol=1e-4)
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("options", [{}, {"steps": 12}, {"probes": 2}, {"autodiff": "jvp"}])
def test_torch_func_grad(options):
    model = sk.Model(MLP(6), sk.VP(), "v")

    def sum_log_probs(x):
        return sk.log_likelihood(model, x, seed=0, **options).log_prob.sum()

    actual, x = torch.func.grad(sum_log_probs)(X), X.clone().requires_grad_()
    torch.testing.assert_close(
        actual, torch.autograd.grad(sum_log_probs(x), x)[0], rtol=1e-3, atol=1e-4
    )


def test_torch_func_jvp_is_the_score():
    x, model = 0.5 * torch.randn(3, 2), gaussian(2).model(sk.VP())
    _, slope = torch.func.jvp(lambda x: sk.log_likelihood(model, x).log_prob, (x,), (x,))
    torch.testing.assert_close(slope.float(), -4 * x.square().sum(1), rtol=0.01, atol=0)


def test_out_of_memory_in_the_backward_pass_propagates():
    def raise_out_of_memory(gradient):
        raise torch.OutOfMemoryError("out of memory")

    def net(x, t):
        out = x.sin()
        if out.requires_grad:
            out.register_hook(raise_out_of_memory)
        return out

    with pytest.raises(torch.OutOfMemoryError):
        compute_likelihood(net)


def test_one_sample_with_several_conditions():
    with pytest.raises(ValueError, match=r"one sample but cond holds 4(.|\n)*x.expand\(4"):
        compute_likelihood(MLP(6), X[:1], cond=X)
    net = MLP(6)
    assert_results_close(
        compute_likelihood(net, X[:1], cond=X[0]), compute_likelihood(net, X[:1], cond=X[:1])
    )


def test_ddp_does_not_broadcast_buffers_during_a_solve(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        net, sync_flags = MLP(6), []
        net.register_buffer("statistic", torch.zeros(1))
        wrapped = nn.parallel.DistributedDataParallel(net)
        net.register_forward_hook(lambda *_: sync_flags.append(wrapped.will_sync_module_buffers()))
        assert_results_close(
            compute_likelihood(lambda x, t: wrapped(x, t), steps=None),
            compute_likelihood(net, steps=None),
        )
        assert not any(sync_flags[:10]) and wrapped.broadcast_buffers
    finally:
        torch.distributed.destroy_process_group()


def test_tables_cached_under_torch_func_work_in_eager_mode():
    model = sk.Model(MLP(6), sk.DiscreteVP(torch.linspace(0.01, 0.5, 17)), "v", integer_time=True)
    _, expected = torch.func.grad_and_value(
        lambda x: sk.log_likelihood(model, x, steps=7).log_prob.sum()
    )(X)
    plain = sk.log_likelihood(model, X, steps=7).log_prob.sum()
    torch.testing.assert_close(plain, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_u_net_passes_the_jacobian_check(dtype):
    unet = pytest.importorskip("diffusers").UNet2DModel(
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
    )
    model = sk.Model(unet.to(dtype), PROCESSES["DiscreteVP"])
    result = sk.log_likelihood(model, torch.rand(1, 3, 8, 8), steps=4)
    assert (result.autodiff, result.nfe) == ("vjp", 4)


def test_a_network_is_probed_again_after_its_weights_change():
    """While the last layer is zero, neither its no_grad nor its t.long() affects the output."""
    inner = MLP(6)
    weights = {name: value.clone() for name, value in inner.state_dict().items()}
    nn.init.zeros_(inner.layers[-1].weight)

    def net(x, t):
        with torch.no_grad():
            residual = inner(x, t.long() / 100)
        return 0.1 * x + residual

    model = sk.Model(net, COARSE, "v")
    before = sk.log_likelihood(model, X, steps=6)
    inner.load_state_dict(weights)
    after = sk.log_likelihood(model, X, steps=6)
    assert (before.autodiff, before.nfe, after.autodiff, after.nfe) == ("vjp", 6, "jvp", 12)
    assert_results_close(after, sk.log_likelihood(sk.Model(net, COARSE, "v"), X, steps=6), atol=0)
