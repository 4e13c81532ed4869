"""Networks, contexts and inputs that the likelihood supports."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sdekern as sk
from tests.support import MLP, gaussian

MIXTURE = sk.GaussianMixture.random(6)
X = MIXTURE.sample(4).float()
FIRST_USE_CALLS = 2


def compute_likelihood(net, x=X, **options):
    return sk.log_likelihood(sk.Model(net, sk.VP(), "v"), x, **{"seed": 0, "steps": 12} | options)


def assert_results_close(result, expected, atol=1e-3):
    torch.testing.assert_close(result.log_prob.cpu(), expected.log_prob.cpu(), rtol=0, atol=atol)


class BackwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy())


def test_back_ends_agree(target):
    net, x = MLP(48), torch.randn(2, 3, 4, 4)
    expected = compute_likelihood(net, x, probes=2, backend="torch")
    result = compute_likelihood(
        net.to(target.device), x.to(target.device), probes=2, backend=target.backend
    )
    assert_results_close(result, expected)


@pytest.mark.parametrize("probes", [1, 3, "exact"])
@pytest.mark.parametrize(
    ("wrap", "mode"),
    [
        (lambda net: lambda x, t: net(BackwardOnly.apply(x), t), "vjp"),
        (lambda net: lambda x, t: checkpoint(net, x, t, use_reentrant=False), "vjp"),
        (lambda net: lambda x, t: checkpoint(net, x, t, use_reentrant=True), "vjp"),
        (lambda net: lambda x, t: net(x.mul_(2) / 2, t), "vjp"),
        (lambda net: torch.compile(net, backend="aot_eager"), "vjp"),
        (lambda net: torch.no_grad()(net.forward), "jvp"),
    ],
    ids=["backward only", "checkpoint", "reentrant", "in place", "compiled", "no_grad inside"],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_auto_selects_a_strategy_and_preserves_parameters(wrap, mode, probes):
    net = MLP(6)
    net.layers[0].weight.grad = torch.ones_like(net.layers[0].weight)
    result = compute_likelihood(wrap(net), probes=probes)
    assert_results_close(result, compute_likelihood(net, probes=probes))
    assert result.autodiff == mode and not result.log_prob.requires_grad
    first, *others = net.parameters()
    assert (first.grad == 1).all() and all(p.grad is None for p in others)
    assert all(p.requires_grad for p in net.parameters())


@pytest.mark.parametrize("probes", [1, "exact"])
def test_jvp_and_vjp_agree_with_attention(probes):
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(2, 2, 8, 0, batch_first=True), 1
    ).eval()

    def net(x, t):
        heads = x.view(-1, 1, 3, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return encoder(mixed[:, 0]).flatten(1)

    assert_results_close(
        *(compute_likelihood(net, probes=probes, autodiff=mode) for mode in ("jvp", "vjp"))
    )
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("autodiff", ["vjp", "jvp"])
def test_under_no_grad_and_inference_mode(context, autodiff):
    layers = MLP(6)

    def net(x, t, gain):
        return layers(x * gain, t)

    expected = compute_likelihood(net, cond=X.cos(), probes=2)
    with context():
        result = compute_likelihood(net, X.clone(), cond=X.cos(), probes=2, autodiff=autodiff)
        assert not torch.is_grad_enabled()
    assert_results_close(result, expected)


def test_a_network_built_under_inference_mode():
    net = MLP(6)
    with torch.inference_mode():
        copied_net = MLP(6)
        copied_net.load_state_dict(net.state_dict())
        assert_results_close(compute_likelihood(copied_net), compute_likelihood(net))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autodiff", ["vjp", "jvp"])
def test_half_precision_networks(dtype, autodiff):
    net = MLP(6)
    expected = compute_likelihood(net, steps=None)
    result = compute_likelihood(net.to(dtype), steps=None, autodiff=autodiff)
    assert_results_close(result, expected, atol=0.05)
    assert result.nfe < 1.5 * expected.nfe


def test_a_detached_network_raises_and_a_constant_one_does_not():
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        compute_likelihood(lambda x, t: x.detach().sin())
    assert_results_close(
        compute_likelihood(lambda x, t: torch.zeros(x.shape)),
        compute_likelihood(lambda x, t: x * 0),
    )
    with pytest.raises(RuntimeError, match="Try autodiff='auto'"):
        compute_likelihood(lambda x, t: BackwardOnly.apply(x), autodiff="jvp")
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2"):
        compute_likelihood(MLP(5))


@pytest.mark.parametrize("probes", [1, "exact"])
def test_a_result_is_independent_of_other_samples(probes):
    model, x = MIXTURE.model(sk.VP()), MIXTURE.sample(6) * torch.linspace(0.5, 2, 6)[:, None]
    x = x.view(6, 2, 3)
    batched = sk.log_likelihood(model, x, seed=0, probes=probes)
    assert len(batched.sample_nfe.unique()) > 1
    for i in range(6):
        alone = sk.log_likelihood(model, x[i, None], seed=0, ids=[i], probes=probes)
        assert alone.nfe == batched.sample_nfe[i]
        torch.testing.assert_close(
            (alone.log_prob, alone.stderr), (batched.log_prob[i, None], batched.stderr[i, None])
        )


@pytest.mark.parametrize("probes", [5, "exact"])
def test_probes_share_a_forward_pass_for_any_chunk_size(probes, monkeypatch):
    net, calls = MLP(6), []
    net.register_forward_hook(lambda *_: calls.append(1))
    expected = compute_likelihood(net, probes=probes, autodiff="jvp")
    assert len(calls) - FIRST_USE_CALLS == expected.nfe == 12
    monkeypatch.setattr("sdekern.likelihood.probes.CHUNK_ELEMENTS", 2 * X.numel())
    assert_results_close(compute_likelihood(net, probes=probes), expected)
    assert len(calls) == 2 * (12 + FIRST_USE_CALLS)


@pytest.mark.parametrize("steps", [None, 20])
def test_a_nan_raises_sample_error_and_preserves_other_samples(steps):
    exact = MIXTURE.model(sk.VP(), "v").net

    def net(x, t):
        return exact(x, t) * torch.where((torch.arange(4) == 2) & (t > 0.3), torch.nan, 1)[:, None]

    with pytest.raises(sk.SampleError, match="Sample 2 met a non-finite") as caught:
        compute_likelihood(net, steps=steps)
    good = [0, 1, 3]
    assert torch.equal(
        caught.value.result.log_prob[good], compute_likelihood(exact, steps=steps).log_prob[good]
    )


def test_an_unreachable_tolerance_raises_sample_error():
    with pytest.raises(sk.SampleError, match="did not meet the tolerance within 50 network calls"):
        compute_likelihood(lambda x, t: x + 50 * torch.randn_like(x), steps=None, max_nfe=50)


def test_a_distribution_as_prior():
    net = MLP(6)
    default, wide = (
        compute_likelihood(net),
        compute_likelihood(net, prior=torch.distributions.Normal(0.0, 2.0)),
    )
    expected = (default.latent.double() ** 2 * (1 / 2 - 1 / 8) - torch.log(torch.tensor(2.0))).sum(
        1
    )
    torch.testing.assert_close(wide.log_prob - default.log_prob, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("autodiff", ["vjp", "jvp"])
@pytest.mark.parametrize("probes", [2, "exact"])
def test_gradients(autodiff, probes):
    net = MLP(2, 6).double()

    def log_prob(x, cond, weight):
        def call_with_weight(*arguments):
            return torch.func.functional_call(net, {"layers.2.weight": weight}, arguments)

        return compute_likelihood(
            call_with_weight, x, cond=cond, steps=5, probes=probes, autodiff=autodiff, grad=True
        ).log_prob

    inputs = [
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(2, 2), (2, 2), (6, 6)]
    ]
    assert torch.autograd.gradcheck(log_prob, inputs, fast_mode=True)


def test_the_gradient_of_the_density_is_the_score():
    x = (0.5 * torch.randn(3, 2)).requires_grad_()
    sk.log_likelihood(gaussian(2).model(sk.VP()), x).log_prob.sum().backward()
    torch.testing.assert_close(x.grad, -4 * x.detach(), rtol=0.01, atol=0)


def test_empty_batch():
    assert compute_likelihood(MLP(6), X[:0], steps=None).log_prob.shape == (0,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 2}, "at least 4"),
        ({"tolerance": 0.1}, "not with steps"),
        ({"probes": 0}, "positive number"),
        ({"probes": "all"}, "positive number"),
        ({"autodiff": "fd"}, "autodiff must be"),
        ({"x": X.byte()}, "x must be float"),
        ({"x": X[0, 0]}, "batch of samples"),
        ({"prior": lambda z: z.sum()}, "one log density for each"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compute_likelihood(MLP(6), **options)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (torch.rand(1, 3, 4, 4), {}, "integer tensor"),
        (torch.full((1, 3, 4, 4), 300), {}, "levels 0 to 255"),
        (torch.full((1, 3, 4, 4), -1, dtype=torch.int8), {}, "levels 0 to 255"),
        (torch.full((1, 3, 4, 4), 32, dtype=torch.uint8), {"levels": 32}, "levels 0 to 31"),
        (torch.zeros(1, 4, 4, 3, dtype=torch.uint8), {}, "channels first"),
        (torch.zeros(1, 3, 4, 4, dtype=torch.bool), {}, "2 levels"),
        (torch.zeros(1, 3, 4, 4, dtype=torch.uint8), {"data_range": (1, 0)}, "low < high"),
    ],
)
def test_invalid_images_raise(images, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sk.bits_per_dim(sk.Model(MLP(48), sk.VP(), shape=(3, 4, 4)), images, **options)
