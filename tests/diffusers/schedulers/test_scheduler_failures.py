"""Inputs on which the upstream schedulers fail."""

import math
import os

import pytest
import torch

from tests.diffusers.support import (
    ANCESTRAL,
    COG_DDIM,
    COG_DPM,
    DDIM,
    DDPM,
    DPM,
    EDM_DPM,
    EDM_EULER,
    EULER,
    FLOW,
    HEUN,
    INVERSE,
    LCM,
    NAMES,
    PNDM,
    STEPPED,
    UNIPC,
    assert_same_outputs,
    distance,
    fused,
    network,
    run,
    seeded,
    start,
    step_once,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SPACINGS = ["leading", "trailing", "linspace"]
SPACED = [name for name in STEPPED if name not in (FLOW, EDM_DPM, EDM_EULER, LCM, PNDM)]
# SDEKERN_EVERY_COUNT=1 samples at every count, which takes many minutes.
COUNTS = range(1, 1001) if os.environ.get("SDEKERN_EVERY_COUNT") else (1, 2, 7, 61, 501, 1000)
ZERO_SNR = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}


def create_scheduler(name, steps=None, **config):
    if name in (DDIM, INVERSE, DDPM):
        config = {"clip_sample": False} | config
    scheduler = getattr(fused, name)(**config)
    if steps is not None:
        scheduler.set_timesteps(steps)
    return scheduler


def gaussian_network(scheduler):
    """The exact network for N(0, 0.5²) data."""
    config = scheduler.config
    flow = "betas" not in vars(scheduler) or getattr(config, "use_flow_sigmas", False)

    def net(x, t):
        if "sigmas" not in vars(scheduler):
            signal = float(scheduler.alphas_cumprod[t])
            alpha, sigma = math.sqrt(signal), math.sqrt(1 - signal)
        else:
            sigma = float(scheduler.sigmas[scheduler.step_index or 0])
            norm = math.hypot(1, sigma)
            alpha, sigma = (1 - sigma, sigma) if flow else (1 / norm, sigma / norm)
        x0, eps = (weight / (0.25 * alpha**2 + sigma**2) for weight in (0.25 * alpha, sigma))
        variants = {"epsilon": eps, "sample": x0, "v_prediction": alpha * eps - sigma * x0}
        return x * (eps - x0 if flow else variants[config.prediction_type])

    return net


def sample(scheduler, dtype=torch.float32, **options):
    x = start(scheduler, dtype, (1, 1, 40, 50))
    net, generator = gaussian_network(scheduler), seeded()
    for t in scheduler.timesteps:
        x = step_once(scheduler, x, t, net, generator, **options).prev_sample
    return x


def assert_correct_std(scheduler, steps, **options):
    x = sample(scheduler, **options)
    assert x.isfinite().all(), steps
    # Few steps leave a sample narrow, or wide for some stochastic rules.
    assert steps < 50 or float(x.std()) == pytest.approx(0.5, rel=0.12), steps


@pytest.mark.parametrize("name", SPACED)
@pytest.mark.parametrize("spacing", ["leading", "trailing"])
def test_every_count_gives_that_many_steps_inside_the_table(name, spacing):
    scheduler = create_scheduler(name, timestep_spacing=spacing, steps_offset=1)
    for steps in range(1, 1001):
        scheduler.set_timesteps(steps)
        times = scheduler.timesteps
        assert len(times) == scheduler.order * (steps - 1) + 1
        assert 0 <= times.min() <= times.max() <= 999
        assert len(times.unique()) >= steps - 1
        assert "sigmas" not in vars(scheduler) or len(scheduler.sigmas) == len(times) + 1


@pytest.mark.parametrize("name", [DDIM, DDPM, EULER, ANCESTRAL, HEUN, DPM, UNIPC])
@pytest.mark.parametrize("spacing", SPACINGS)
def test_gaussian_std_at_any_count(name, spacing):
    config = {"timestep_spacing": spacing, "steps_offset": 1, "beta_start": 1e-4, "beta_end": 0.02}
    for steps in COUNTS:
        assert_correct_std(create_scheduler(name, steps, **config), steps)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (FLOW, {"shift": 3.0}),
        (DPM, {"use_karras_sigmas": True, "beta_schedule": "squaredcos_cap_v2", "solver_order": 3}),
        (DPM, {"algorithm_type": "sde-dpmsolver++", "lower_order_final": False}),
        (UNIPC, {"use_karras_sigmas": True, "beta_schedule": "squaredcos_cap_v2"}),
        (UNIPC, {"solver_type": "bh1", "lower_order_final": False, "solver_order": 3}),
        (UNIPC, {"predict_x0": False}),
        (UNIPC, {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}),
        (EULER, {"use_karras_sigmas": True, "sigma_max": 700.0}),
    ],
)
def test_gaussian_std_with_repeated_timesteps_and_a_last_sigma_of_zero(name, config):
    for steps in COUNTS:
        assert_correct_std(create_scheduler(name, steps, **config), steps)


@pytest.mark.parametrize("steps", [1, 2, 61, 1000])
def test_gaussian_std_of_the_score_sde(steps):
    scheduler = create_scheduler(
        "ScoreSdeVeScheduler", steps, num_train_timesteps=2, sigma_max=50.0
    )
    scheduler.set_sigmas(steps)
    x = start(scheduler, shape=(1, 2000))
    for sigma, t in zip(scheduler.sigmas, scheduler.timesteps, strict=True):
        x = scheduler.step_correct(-x / (0.25 + sigma**2), x).prev_sample
        x = scheduler.step_pred(-x / (0.25 + sigma**2), t, x).prev_sample
    assert x.isfinite().all()
    assert steps < 50 or float(x.std()) == pytest.approx(0.5, rel=0.12)


@pytest.mark.parametrize("name", [DPM, UNIPC, EULER, HEUN])
def test_a_repeated_first_timestep_given_by_value_starts_at_the_first(name):
    scheduler = create_scheduler(name, 6)
    scheduler.timesteps[1] = scheduler.timesteps[0]
    run(scheduler, times=scheduler.timesteps.tolist())
    assert scheduler.step_index == len(scheduler.timesteps)


@pytest.mark.parametrize("skip_prk_steps", [False, True])
@pytest.mark.parametrize("spacing", SPACINGS)
def test_pndm_at_the_counts_that_upstream_gets_wrong(spacing, skip_prk_steps):
    config = {"timestep_spacing": spacing, "steps_offset": 1, "skip_prk_steps": skip_prk_steps}
    for steps in (61, 1000):
        scheduler = create_scheduler(PNDM, steps, **config)
        assert len(scheduler.timesteps) == steps + (1 if skip_prk_steps else 9)
        assert_correct_std(scheduler, steps)
    with pytest.raises(ValueError, match="more than the 1000 training"):
        create_scheduler(PNDM, 1001, **config)


@pytest.mark.parametrize("name", [DPM, UNIPC, EULER, ANCESTRAL, HEUN, FLOW, EDM_DPM, LCM])
@pytest.mark.parametrize("first", [0, 2])
def test_a_rounded_first_timestep_is_found(name, first):
    for rounded in (
        lambda t: t.bfloat16(),
        lambda t: float(t.bfloat16()),
        lambda t: t.half()[None],
    ):
        scheduler = create_scheduler(name, 7)
        index = first * scheduler.order
        scheduler._init_step_index(rounded(scheduler.timesteps[index]))
        assert scheduler.step_index == index


@pytest.mark.parametrize("name", [DPM, UNIPC])
def test_a_first_timestep_off_the_grid(name):
    x = start(create_scheduler(name))
    expected = create_scheduler(name, 7).step(x, 999, x).prev_sample
    assert torch.equal(create_scheduler(name, 7).step(x, 1000, x).prev_sample, expected)
    for timestep in (500, 1200, -1):
        with pytest.raises(ValueError, match="is not in scheduler"):
            create_scheduler(name, 7).step(x, timestep, x)
    for timestep in (500, 20):  # which upstream mixes at the last level
        with pytest.raises(ValueError, match="is not in scheduler"):
            create_scheduler(name, 7).add_noise(x, x, torch.tensor([timestep]))


@pytest.mark.parametrize("name", [DDIM, INVERSE, DDPM, COG_DDIM, COG_DPM, PNDM])
@pytest.mark.parametrize("spacing", ["leading", "trailing"])
@pytest.mark.parametrize("times", [[900, 400, 100, 0], [901, 850, 700, 420]])
def test_edited_timesteps_are_followed(name, spacing, times):
    """With ε = 0 and no noise a step multiplies the sample by α'/α, whatever the solver."""
    options = {"skip_prk_steps": True, "set_alpha_to_one": True} if name == PNDM else {}
    scheduler = create_scheduler(name, 4, timestep_spacing=spacing, **options)
    scheduler._draw_noise = lambda like, *_: torch.zeros_like(like)
    alphas = [*scheduler.alphas_cumprod[times].sqrt().tolist(), 1.0]
    if name == PNDM:
        times, alphas = [*times[:2], *times[1:]], [*alphas[:2], *alphas[1:]]
    elif name == INVERSE:
        times, alphas = times[::-1], alphas[::-1]
    scheduler.timesteps = torch.tensor(times)
    for timesteps in (scheduler.timesteps, times):
        scheduler.counter, scheduler.ets = 0, []
        outputs = run(scheduler, torch.tensor([alphas[0]]), lambda x, t: 0 * x, times=timesteps)
        assert [float(out.prev_sample) for out in outputs] == pytest.approx(alphas[1:], rel=1e-5)


@pytest.mark.parametrize("spacing", SPACINGS)
def test_a_grid_truncated_stops_a_stride_below_its_end(spacing):
    scheduler = create_scheduler(DDIM, 5, timestep_spacing=spacing)
    scheduler.timesteps = times = scheduler.timesteps[:3]
    first, last = scheduler.alphas_cumprod[[int(times[0]), int(times[-1]) - 200]].sqrt()
    outputs = run(scheduler, first[None], lambda x, t: 0 * x)
    assert float(outputs[-1].prev_sample) == pytest.approx(float(last), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", STEPPED)
def test_mixing_in_half_precision_keeps_the_small_weight(name, dtype):
    scheduler = create_scheduler(name, 50 if name in (LCM, PNDM) else None)
    zero, one = torch.zeros(2, 1), torch.ones(2, 1)
    for method in ("add_noise", "get_velocity", "scale_noise"):
        if not hasattr(scheduler, method):
            continue
        key = "timestep" if method == "scale_noise" else "timesteps"
        times = {key: scheduler.timesteps[[1, -1]]}
        for clean, noise in [(zero, one), (one, zero)]:
            expected = getattr(scheduler, method)(clean, noise=noise, **times)
            actual = getattr(scheduler, method)(clean.to(dtype), noise=noise.to(dtype), **times)
            assert actual.dtype == dtype
            assert torch.equal(actual, expected.to(dtype))


@pytest.mark.parametrize("name", [DDIM, DDPM, PNDM, LCM])
def test_the_minimum_noise_of_stable_diffusion_in_bfloat16(name):
    scheduler = create_scheduler(
        name, beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"
    )
    one = torch.ones(1, dtype=torch.bfloat16)
    noisy = scheduler.add_noise(0 * one, one, torch.tensor([0]))
    assert float(noisy) == pytest.approx(math.sqrt(0.00085), rel=2**-8)


@pytest.mark.parametrize("name", [DPM, UNIPC, EULER, ANCESTRAL, FLOW])
@pytest.mark.parametrize("index", [2, 5])
def test_a_step_of_zero_length_changes_nothing(name, index):
    scheduler = create_scheduler(
        name, 6, **({"disable_corrector": [index - 1]} if name == UNIPC else {})
    )
    scheduler.sigmas[index] = scheduler.sigmas[index + 1]
    outputs = run(scheduler)
    assert distance(outputs[index].prev_sample, outputs[index - 1].prev_sample) < 1e-6
    assert outputs[-1].prev_sample.isfinite().all()


@pytest.mark.parametrize("spacing", ["leading", "trailing"])
@pytest.mark.parametrize("prediction_type", ["epsilon", "sample"])
@pytest.mark.parametrize("steps", [61, 501, 1000])
def test_inversion_round_trips(spacing, prediction_type, steps):
    config = {"timestep_spacing": spacing, "prediction_type": prediction_type}
    image, inverse, forward = (
        0.5 * torch.randn(1, 50),
        *(create_scheduler(n, steps, **config) for n in (INVERSE, DDIM)),
    )
    assert torch.equal(inverse.timesteps.flip(0), forward.timesteps)
    noise = run(inverse, image, gaussian_network(inverse))[-1].prev_sample
    assert noise.isfinite().all()
    if prediction_type == "epsilon":
        assert distance(run(forward, noise, gaussian_network(forward))[-1].prev_sample, image) < 0.1


@pytest.mark.parametrize("name", [DDIM, DDPM])
def test_zero_terminal_snr(name):
    options = {"eta": 1.0} if name == DDIM else {}
    for steps in (*range(1, 30), 61):
        scheduler = create_scheduler(name, steps, prediction_type="v_prediction", **ZERO_SNR)
        assert_correct_std(scheduler, steps, **options)
    with pytest.raises(ValueError, match="x0 cannot be recovered"):
        run(create_scheduler(name, 7, **ZERO_SNR))


def test_fixed_large_log_is_fixed_large():
    runs = [
        run(create_scheduler(DDPM, 9, variance_type=variant))
        for variant in ("fixed_large_log", "fixed_large")
    ]
    assert_same_outputs(*runs, 1e-7)


def test_learned_variance_needs_its_channels():
    with pytest.raises(ValueError, match="twice the sample's channels"):
        run(create_scheduler(DDPM, 3, variance_type="learned_range"))


@pytest.mark.parametrize("name", NAMES)
def test_zero_steps(name):
    with pytest.raises(ValueError, match="at least 1"):
        create_scheduler(name, 0)


@pytest.mark.parametrize("name", [FLOW, UNIPC])
def test_one_flow_step_with_a_terminal_shift(name):
    config = (
        {"use_flow_sigmas": True, "prediction_type": "flow_prediction"} if name == UNIPC else {}
    )
    scheduler = create_scheduler(name, 1, shift_terminal=0.1, **config)
    x = start(scheduler)
    assert distance(run(scheduler)[0].prev_sample, x - network(x, scheduler.timesteps[0])) < 1e-4


@pytest.mark.parametrize("name", [EULER, ANCESTRAL, DPM, UNIPC])
def test_float16_with_sigma_in_the_thousands(name):
    scheduler = create_scheduler(name, 61, prediction_type="v_prediction", **ZERO_SNR)
    assert scheduler.sigmas[0] > 4000
    assert_correct_std(scheduler, 61, dtype=torch.float16)
    scheduler.set_timesteps(61)
    image, noise = torch.randn(2, 1, 9)
    noisy = scheduler.add_noise(image.half(), noise.half(), scheduler.timesteps[:1])
    assert distance(noisy, scheduler.add_noise(image, noise, scheduler.timesteps[:1])) < 2e-3


@pytest.mark.parametrize("name", [EULER, ANCESTRAL, HEUN])
def test_a_state_too_large_for_float16_is_reported(name):
    scheduler = create_scheduler(name, 200, beta_schedule="squaredcos_cap_v2")
    with pytest.raises(OverflowError, match="float16"):
        run(scheduler, start(scheduler, torch.float16, (1, 9000)))


@pytest.mark.parametrize(
    "name", [EULER, ANCESTRAL, HEUN, DPM, UNIPC, FLOW, EDM_DPM, EDM_EULER, LCM]
)
def test_one_step_too_many(name):
    scheduler = create_scheduler(name, 3)
    run(scheduler)
    with pytest.raises(ValueError, match="call set_timesteps"):
        step_once(scheduler, start(scheduler), scheduler.timesteps[-1])


@pytest.mark.parametrize("name", [DDIM, INVERSE, DPM, UNIPC, EDM_DPM, LCM, COG_DDIM, COG_DPM, PNDM])
def test_a_step_before_set_timesteps(name):
    with pytest.raises(ValueError, match="call set_timesteps"):
        scheduler = create_scheduler(name)
        run(scheduler, times=[999] if name == PNDM else None)


def test_timesteps_that_cannot_be_stepped_from():
    x = torch.zeros(2, 3)
    for scheduler, timestep, message in [
        (create_scheduler(DDIM, 4), 1000, "from 0 to 999"),
        (create_scheduler(DDIM, 4), -1, "from 0 to 999"),
        (create_scheduler(DDIM, 4), torch.tensor([750, 500]), "one timestep for the whole batch"),
        (create_scheduler(DDPM, 4), 3, "not in scheduler.timesteps"),
        (create_scheduler(EULER, 4), 0, "loop index"),
        (create_scheduler(FLOW, 4), torch.tensor(0), "loop index"),
    ]:
        with pytest.raises(ValueError, match=message):
            scheduler.step(x, timestep, x)
    with pytest.raises(ValueError, match="has shape"):
        create_scheduler(DDIM, 4).step(torch.zeros(2, 4), 750, x)


def test_a_stochastic_solver_rejects_increasing_sigmas():
    with pytest.raises(ValueError, match="decreasing"):
        create_scheduler(DPM, algorithm_type="sde-dpmsolver++").set_timesteps(
            timesteps=[100, 500, 900]
        )


@pytest.mark.parametrize("name", [DDIM, DDPM, EULER, ANCESTRAL, HEUN, DPM, UNIPC, COG_DDIM])
def test_every_prediction_type_gives_the_same_samples(name):
    variants = ("epsilon", "sample", "v_prediction")
    first, *others = (create_scheduler(name, 12, prediction_type=variant) for variant in variants)
    expected = sample(first)
    assert all(distance(sample(other), expected) < 1e-4 for other in others)


@pytest.mark.parametrize("name", STEPPED)
def test_nan_stays_in_its_sample(name):
    def net(x, t):
        return network(x, t) * torch.tensor([1.0, math.nan]).reshape(2, 1, 1, 1)

    with_nan, without_nan = (run(create_scheduler(name, 4), net=n) for n in (net, network))
    assert with_nan[-1].prev_sample[1].isnan().all()
    assert torch.equal(with_nan[-1].prev_sample[0], without_nan[-1].prev_sample[0])
