"""The k-diffusion drop-ins against the package itself, and where it fails."""

import inspect
import math
import random

import pytest
import torch

import sdekern.k_diffusion as fused
from benchmarks.peers import import_k_diffusion_sampling

SAMPLERS = [name for name in fused.__all__ if name.startswith("sample_")]
BROWNIAN = ["sample_dpmpp_sde", "sample_dpmpp_2m_sde", "sample_dpmpp_3m_sde"]
CHOICES = {
    "s_churn": [0.0, 3.0, 40.0],
    "s_tmin": [0.0, 0.3],
    "s_tmax": [math.inf, 4.0],
    "s_noise": [1.0, 1.07],
    "eta": [0.0, 0.5, 1.0, 1.6],
    "order": [1, 2, 3, 4, 6],
    "r": [0.5, 0.3, 1.0],
    "solver_type": ["midpoint", "heun"],
}
SIGMAS = fused.get_sigmas_karras(6, 0.05, 14.0)


@pytest.fixture(scope="module")
def upstream():
    try:
        return import_k_diffusion_sampling()
    except ModuleNotFoundError as error:
        pytest.skip(str(error))


def gaussian(x, sigma):
    """The exact denoiser of N(0, 0.5²) data."""
    return x * (0.25 / (0.25 + sigma**2)).reshape(-1, *[1] * (x.ndim - 1))


def denoiser(x, sigma, shift=0.0):
    return gaussian(x, sigma) + 0.2 * torch.tanh(gaussian(x, sigma).flip(-1) + shift)


def start(sigmas=SIGMAS, shape=(2, 3, 5)):
    return sigmas[0] * torch.randn(shape, generator=torch.Generator().manual_seed(1))


def get_parameters(name):
    return inspect.signature(getattr(fused, name)).parameters


def assert_close(actual, expected, tolerance=1e-4):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert (actual - expected).double().norm() <= tolerance * expected.double().norm()


def record_events(sampler, x, sigmas, options):
    """Everything that a caller can see of a run, in order."""
    events, generator = [], torch.Generator().manual_seed(2)

    def model(x, sigma, **extra):
        events.append(("model", x, sigma))
        return denoiser(x, sigma, **extra)

    def noise_sampler(sigma, sigma_next):
        events.append(("noise", sigma, sigma_next))
        return torch.randn(x.shape, generator=generator, dtype=x.dtype)

    def callback(info):
        events.append(((*info, info["i"]), *(v for key, v in info.items() if key != "i")))

    if "noise_sampler" in inspect.signature(sampler).parameters:
        options = options | {"noise_sampler": noise_sampler}
    torch.manual_seed(3)
    result = sampler(model, x, sigmas, {"shift": 0.3}, callback, True, **options)
    return [*events, ("result", result)]


def assert_same_events(actual, expected, tolerance=1e-4):
    assert [event[0] for event in actual] == [event[0] for event in expected]
    for actual_event, expected_event in zip(actual, expected, strict=True):
        for first, second in zip(actual_event[1:], expected_event[1:], strict=True):
            assert_close(first, second, tolerance)


@pytest.mark.parametrize("name", SAMPLERS)
def test_seeded_sweep_of_every_option(upstream, name):
    rng = random.Random(name)
    for _ in range(12):
        options = {key: rng.choice(v) for key, v in CHOICES.items() if key in get_parameters(name)}
        schedule = rng.choice([upstream.get_sigmas_karras, upstream.get_sigmas_exponential])
        sigmas = schedule(rng.choice([4, 7, 12]), 0.05, rng.choice([14.0, 80.0]))
        sigmas = sigmas[: rng.choice([None, None, -1])]
        actual, expected = (
            record_events(getattr(module, name), start(sigmas), sigmas, options)
            for module in (fused, upstream)
        )
        assert_same_events(actual, expected)


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes_match_upstream(upstream, name, dtype):
    actual, expected = (
        record_events(getattr(module, name), start().to(dtype), SIGMAS, {})
        for module in (fused, upstream)
    )
    assert_same_events(actual, expected, max(1e-4, 10 * torch.finfo(dtype).eps))


@pytest.mark.parametrize("name", SAMPLERS)
def test_result_dtype_with_a_half_precision_network(upstream, name):
    options = {"noise_sampler": fused.default_noise_sampler(start())} if name in BROWNIAN else {}
    actual, expected = (
        getattr(module, name)(
            lambda *a: denoiser(*a).half(), start(), SIGMAS, disable=True, **options
        ).dtype
        for module in (fused, upstream)
    )
    assert actual == expected


@pytest.mark.parametrize("name", [name for name in SAMPLERS if "eta" in get_parameters(name)])
@pytest.mark.filterwarnings("ignore:Should have t")  # torchsde, for upstream as well
def test_default_noise_follows_the_global_seed_as_in_upstream(upstream, name):
    results = []
    for module in (fused, upstream):
        torch.manual_seed(4)
        x = getattr(module, name)(denoiser, start(), SIGMAS, disable=True)
        results.append(torch.cat([x.flatten(), torch.randn(3)]))
    assert_close(*results)


@pytest.mark.parametrize("seed", [5, [5, 6]])
def test_brownian_tree(upstream, seed):
    actual, expected = (
        module.BrownianTreeNoiseSampler(start(), 0.1, 9.0, seed, lambda sigma: -sigma.log())
        for module in (fused, upstream)
    )
    for pair in [(8.0, 2.0), (0.5, 3.0)]:
        assert_close(actual(*pair), expected(*pair), 1e-6)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("get_sigmas_karras", (0.03, 14.6, 5.0)),
        ("get_sigmas_exponential", (0.03, 14.6)),
        ("get_sigmas_polyexponential", (0.03, 14.6, 2.0)),
        ("get_sigmas_vp", ()),
    ],
)
def test_schedules_match_upstream_to_the_bit(upstream, name, arguments):
    for n in (1, 2, 37):
        assert torch.equal(
            getattr(fused, name)(n, *arguments), getattr(upstream, name)(n, *arguments)
        )
    with pytest.raises(ValueError, match="at least 1"):
        getattr(fused, name)(0, *arguments)


@pytest.mark.parametrize("name", fused.__all__)
def test_signatures_match_upstream(upstream, name):
    actual, expected = (
        [
            (p.name, callable(p.default) or p.default)
            for p in inspect.signature(getattr(m, name)).parameters.values()
        ]
        for m in (fused, upstream)
    )
    assert actual == expected


@pytest.mark.parametrize("name", SAMPLERS)
def test_one_step_gives_the_denoised_prediction(name):
    calls, x = [], start()

    def model(x, sigma):
        calls.append(sigma)
        return denoiser(x, sigma)

    result = getattr(fused, name)(model, x, torch.tensor([1.0, 0.0, 0.0]), disable=True)
    assert len(calls) == 1
    assert_close(result, denoiser(x, calls[0]), 1e-6)


@pytest.mark.parametrize("name", SAMPLERS)
def test_any_step_count_gives_the_gaussian_std(name):
    options = {}
    for steps in (1, 2, 3, 61, 501):
        sigmas = fused.get_sigmas_karras(steps, 0.01, 80.0)
        x = start(sigmas, (4, 1000))
        if name in BROWNIAN:
            options = {"noise_sampler": fused.default_noise_sampler(x)}
        result = getattr(fused, name)(gaussian, x, sigmas, disable=True, **options)
        assert result.isfinite().all()
        assert steps < 61 or result.std() == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_step_of_zero_length_changes_nothing(name):
    events = []
    sigmas = torch.tensor([9.0, 4.0, 2.0, 2.0, 1.0, 0.4, 0.0])
    result = getattr(fused, name)(denoiser, start(), sigmas, None, events.append, True)
    assert_close(events[3]["x"], events[2]["x"], 1e-6)
    assert result.isfinite().all()


@pytest.mark.parametrize("name", SAMPLERS)
def test_increasing_sigmas(upstream, name):
    rising, x = SIGMAS[:-1].flip(0), start() / 14
    noisy = {"eta": 1.0, "s_churn": 1.0}.items()
    if options := {key: value for key, value in noisy if key in get_parameters(name)}:
        with pytest.raises(ValueError, match="decreasing"):
            getattr(fused, name)(pytest.fail, x, rising, disable=True, **options)
    options = dict.fromkeys(options, 0.0)
    assert_same_events(
        *(record_events(getattr(m, name), x, rising, options) for m in (fused, upstream))
    )


@pytest.mark.parametrize(
    "sigmas", [[0.0, 1.0], [2.0, -1.0], [math.inf, 1.0], [math.nan, 0.0], [[1.0, 0.0]], []]
)
def test_invalid_sigmas_are_rejected(sigmas):
    with pytest.raises(ValueError, match="sigmas must"):
        fused.sample_euler(pytest.fail, start(), torch.tensor(sigmas), disable=True)


def test_float16_at_large_sigma():
    def model(x, sigma):
        return gaussian(x.float(), sigma.float()).half()

    sigmas = fused.get_sigmas_karras(40, 0.01, 5000.0)
    result = fused.sample_dpmpp_2m(model, start(sigmas, (4, 1000)).half(), sigmas, disable=True)
    assert result.dtype == torch.float16
    assert float(result.std()) == pytest.approx(0.5, rel=0.1)
    with pytest.raises(OverflowError, match="float16"):
        fused.sample_dpmpp_2m(model, start(sigmas * 10).half(), sigmas * 10, disable=True)


@pytest.mark.parametrize("name", SAMPLERS)
def test_gradients_reach_the_noise_and_the_conditioning(name):
    x = start(shape=(1, 2)).double().requires_grad_()
    shift = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    options = {"noise_sampler": fused.default_noise_sampler(x)} if name in BROWNIAN else {}

    def sampled(x, shift):
        torch.manual_seed(0)
        return getattr(fused, name)(
            denoiser, x, SIGMAS[2:], {"shift": shift}, None, True, **options
        )

    assert torch.autograd.gradcheck(sampled, (x, shift), fast_mode=True)


def test_parameters_alone_record_nothing_and_inputs_are_kept():
    weight, x = torch.nn.Parameter(torch.tensor(0.5)), start()
    noise = torch.ones_like(x)
    result = fused.sample_dpmpp_3m_sde(
        lambda x, sigma: weight * x, x, SIGMAS, noise_sampler=lambda *_: noise
    )
    assert not result.requires_grad
    assert torch.equal(x, start())
    assert torch.equal(noise, torch.ones_like(x))


@pytest.mark.parametrize("shape", [(3, 2, 4), (2, 3, 32, 32)])
def test_log_likelihood(upstream, shape):
    x = 0.5 * start(shape=shape) / SIGMAS[0]

    def model(x, sigma, scale):
        return scale * gaussian(x, sigma)

    (actual, info), (expected, upstream_info) = (
        module.log_likelihood(model, x, 0.01, 80.0, {"scale": 1.0}) for module in (fused, upstream)
    )
    exact = torch.distributions.Normal(0, math.hypot(0.5, 0.01)).log_prob(x).flatten(1).sum(1)
    assert (actual.dtype, actual.shape, info.keys()) == (
        expected.dtype,
        expected.shape,
        upstream_info.keys(),
    )
    assert (actual - exact).abs().max() < 5e-4 * x[0].numel()
    assert type(info["fevals"]) is int


@pytest.mark.parametrize("ends", [(0.3, 0), (7, 7), (1, 0), (900, 400), (900, 800), (0, 1)])
@pytest.mark.parametrize("seed", [3, [3, 4]])
def test_brownian_noise_is_standard_over_any_interval(ends, seed):
    sampler = fused.BrownianTreeNoiseSampler(torch.zeros(2, 4000), 0.3, 500, seed)
    noise = sampler(*map(torch.tensor, map(float, ends)))
    assert noise.std().item() == pytest.approx(1, abs=0.04) and noise.mean().abs() < 0.04
    assert torch.equal(noise, sampler(*ends))


@pytest.mark.parametrize(
    ("name", "default"),
    [
        ("sample_euler_ancestral", "default_noise_sampler"),
        ("sample_dpm_2_ancestral", "default_noise_sampler"),
        ("sample_dpmpp_2s_ancestral", "default_noise_sampler"),
        *((name, "BrownianTreeNoiseSampler") for name in BROWNIAN),
    ],
)
def test_a_replaced_default_noise_sampler_is_used(monkeypatch, name, default):
    x, noise = start(), torch.randn_like(start())
    expected = getattr(fused, name)(denoiser, x, SIGMAS, noise_sampler=lambda *_: noise)
    monkeypatch.setattr(fused, default, lambda *_: lambda *_: noise)
    assert torch.equal(getattr(fused, name)(denoiser, x, SIGMAS), expected)


def test_a_callback_may_edit_a_half_precision_sample():
    def shift(info):
        info["x"] += 1

    def net(x, sigma):
        return torch.zeros_like(x)

    ends = [
        fused.sample_dpmpp_2m(net, start().to(dtype), SIGMAS[:-1], callback=shift).float()
        for dtype in (torch.float16, torch.float32)
    ]
    torch.testing.assert_close(*ends, rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("key", ["x", "denoised"])
def test_in_place_edits_by_a_callback_act_as_upstream(upstream, name, key):
    def callback(info):
        info[key].add_(1).div_(2)

    options = {"noise_sampler": fused.default_noise_sampler(start())} if name in BROWNIAN else {}
    results = []
    for module in (fused, upstream):
        torch.manual_seed(0)
        sampler = getattr(module, name)
        results.append(sampler(denoiser, start(), SIGMAS[:-1], None, callback, True, **options))
    assert_close(*results)


@pytest.mark.parametrize("name", SAMPLERS)
def test_user_functions_may_reuse_their_outputs_and_edit_their_sigmas(name):
    def run_sampler(in_place):
        torch.manual_seed(0)
        sigmas = SIGMAS.clone()
        output_buffer, noise_buffer = torch.empty(2, *start().shape)

        def finish(result, buffer, *arguments):
            for argument in arguments if in_place else ():
                argument.mul_(3)
            return buffer.copy_(result) if in_place else result

        def model(x, sigma):
            return finish(denoiser(x, sigma), output_buffer, sigma)

        def noise_sampler(sigma, sigma_next):
            noise = torch.randn_like(noise_buffer) + (sigma - sigma_next) / 10
            return finish(noise, noise_buffer, sigma, sigma_next)

        def callback(info):
            finish(info["x"], torch.empty_like(info["x"]), info["sigma"], info["sigma_hat"])

        options = {"noise_sampler": noise_sampler} if "eta" in get_parameters(name) else {}
        result = getattr(fused, name)(model, start(), sigmas, None, callback, True, **options)
        assert torch.equal(sigmas, SIGMAS)
        return result

    assert torch.equal(run_sampler(True), run_sampler(False))


@pytest.mark.parametrize("name", SAMPLERS)
def test_samples_are_equivariant_to_the_scale_of_the_data(name):
    def run_sampler(scale):
        def model(x, sigma):
            return scale * denoiser(x / scale, sigma / scale)

        torch.manual_seed(0)
        x = scale * start(shape=(2, 1024))
        options = {"noise_sampler": fused.default_noise_sampler(x)} if name in BROWNIAN else {}
        options |= {"s_churn": 2.0} if "s_churn" in get_parameters(name) else {}
        return getattr(fused, name)(model, x, scale * SIGMAS, disable=True, **options) / scale

    rng = random.Random(name)
    for exponent in (rng.uniform(-7, -3), rng.uniform(-3, 3), rng.uniform(3, 6)):
        assert_close(run_sampler(10**exponent), run_sampler(1.0))


@pytest.mark.parametrize("scale", [1e-8, 1e-5, 1e-3, 1.0, 1e4])
@pytest.mark.filterwarnings("ignore:Should have t")
def test_brownian_noise_is_standard_at_any_scale(scale):
    sigmas = scale * fused.get_sigmas_karras(20, 0.002, 80.0)[:-1]
    sampler = fused.BrownianTreeNoiseSampler(torch.zeros(4096), sigmas[-1], sigmas[0], seed=0)
    for index in (0, 10, 17, 18):
        assert float(sampler(sigmas[index], sigmas[index + 1]).std()) == pytest.approx(1, abs=0.05)
