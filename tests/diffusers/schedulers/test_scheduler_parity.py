"""The schedulers against upstream, over every option."""

import inspect
import itertools
import os
import random
from unittest import mock

import numpy as np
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
    SHAPE,
    STEPPED,
    UNIPC,
    assert_same_outputs,
    create_scheduler_pair,
    diffusers,
    distance,
    fused,
    network,
    run,
    seeded,
    start,
    step_once,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

CASES = int(os.environ.get("SDEKERN_SWEEP", 40))
MIXERS = ["add_noise", "get_velocity", "scale_noise"]
BOOL = [False, True]
CHOICES = {
    "num_train_timesteps": [1000, 1000, 400],
    "beta_start": [1e-4, 0.00085],
    "beta_end": [0.02, 0.012],
    "beta_schedule": ["linear", "scaled_linear", "squaredcos_cap_v2"],
    "trained_betas": [None],
    "prediction_type": ["epsilon", "sample", "v_prediction"],
    "clip_sample": BOOL,
    "clip_sample_range": [1.0, 2.5],
    "thresholding": [False, False, True],
    "dynamic_thresholding_ratio": [0.995, 0.8],
    "sample_max_value": [1.0, 3.0, 0.7],
    "set_alpha_to_one": BOOL,
    "steps_offset": [0, 1],
    "timestep_spacing": ["leading", "trailing", "linspace"],
    "rescale_betas_zero_snr": [False, False, True],
    "variance_type": ["fixed_small", "fixed_small_log", "fixed_large", "learned", "learned_range"],
    "interpolation_type": ["linear", "linear", "log_linear"],
    "sigma_min": [None, 0.05],
    "sigma_max": [None, 10.0],
    "timestep_type": ["discrete", "continuous"],
    "final_sigmas_type": ["zero", "sigma_min"],
    "solver_order": [1, 2, 3, 3, 4],
    "algorithm_type": ["dpmsolver", "dpmsolver++", "sde-dpmsolver", "sde-dpmsolver++"],
    "solver_type": ["midpoint", "heun", "bh1", "bh2"],
    "lower_order_final": BOOL,
    "euler_at_final": BOOL,
    "lambda_min_clipped": [-float("inf"), -3.0],
    "flow_shift": [1.0, 3.0],
    "predict_x0": BOOL,
    "disable_corrector": [[], [0], [1, 3]],
    "solver_p": [None],
    "shift": [1.0, 3.0],
    "use_dynamic_shifting": [False, False, True],
    "time_shift_type": ["exponential", "exponential", "linear"],
    "invert_sigmas": [False, False, True],
    "shift_terminal": [None, None, 0.1],
    "stochastic_sampling": BOOL,
    "base_shift": [0.5],
    "max_shift": [1.15],
    "base_image_seq_len": [256],
    "max_image_seq_len": [4096],
    "skip_prk_steps": BOOL,
    "original_inference_steps": [50, 100],
    "timestep_scaling": [10.0, 0.01],
    "snr_shift_scale": [1.0, 3.0],
    "sigma_data": [0.5, 1.0],
    "sigma_schedule": ["karras", "exponential"],
    "rho": [7.0, 3.0],
}
EDM_CHOICES = {"sigma_min": [0.002, 0.05], "sigma_max": [80.0, 10.0]}
STEP_CHOICES = {
    DDIM: {"eta": [0.0, 0.4, 1.0], "use_clipped_model_output": BOOL},
    EULER: {
        "s_churn": [0.0, 2.0, 40.0],
        "s_tmin": [0.0, 0.5],
        "s_tmax": [5.0, 1e9],
        "s_noise": [1.0, 1.1],
    },
}
STEP_CHOICES |= {EDM_EULER: STEP_CHOICES[EULER], COG_DDIM: STEP_CHOICES[DDIM]}


def draw_case(name, rng):
    options = set(inspect.signature(getattr(diffusers, name)).parameters) - {"kwargs"}
    grids = sorted(options - set(CHOICES))
    assert all(grid.startswith("use_") for grid in grids), "an option is missing from the sweep"
    choices = CHOICES | (EDM_CHOICES if name in (EDM_DPM, EDM_EULER) else {})
    config = {option: rng.choice(choices[option]) for option in sorted(options & set(choices))}
    if grids and rng.random() < 0.7:
        config[rng.choice(grids)] = True
    if name in (DPM, UNIPC) and rng.random() < (0.8 if config.get("use_flow_sigmas") else 0.05):
        config["prediction_type"] = "flow_prediction"
    if name == DPM:
        config["variance_type"] = rng.choice([None, "learned_range"])
    if name == DDPM and rng.random() < 0.2:
        config["beta_schedule"] = "sigmoid"
    if "trained_betas" in config and rng.random() < 0.1:
        config["trained_betas"] = np.geomspace(1e-3, 0.03, config["num_train_timesteps"]).tolist()
    grid = {"num_inference_steps": rng.choice([2, 3, 5, 6, 8, 10, 16, 20])}
    if config.get("use_dynamic_shifting"):
        grid["mu"] = 0.8
    return config, grid, {key: rng.choice(v) for key, v in STEP_CHOICES.get(name, {}).items()}


def create_network(name, config):
    learned = str(config.get("variance_type")).startswith("learned")
    if learned and (name == DDPM or config["prediction_type"] == "epsilon"):
        return lambda x, t: torch.cat([network(x, t), 0.2 * torch.sigmoid(x)], dim=1)
    return network


def is_finite(outputs):
    return all(value.isfinite().all() for output in outputs for value in output.values())


def is_upstream_grid_valid(name, upstream):
    """Whether upstream steps from each timestep to the next one, starting with the first."""
    times, config = upstream.timesteps.tolist(), upstream.config
    if name in (DDIM, INVERSE) and config.timestep_spacing != "leading":
        stride = config.num_train_timesteps // len(times)
        return {abs(a - b) for a, b in itertools.pairwise(times)} == {stride}
    return name == PNDM or times[0] != times[1]


def loses_precision_upstream(upstream, config):
    """Upstream's float32 rounding alone passes 1e-4 where it subtracts very unequal terms."""
    if "sigmas" not in vars(upstream) or isinstance(upstream, getattr(diffusers, FLOW)):
        return False
    sigmas = upstream.sigmas.double()
    ratios = sigmas / (1 - sigmas) if config.get("use_flow_sigmas") else sigmas
    ratios = ratios[ratios > 0]
    return ratios[0] > 1000 or bool((ratios[:-1] > 300 * ratios[1:]).any())


def run_in_float64(scheduler, grid, net, options):
    scheduler.set_timesteps(**grid)
    scheduler.sigmas, x = scheduler.sigmas.double(), start(scheduler, torch.float64)
    with mock.patch("torch.float32", torch.float64):  # which upstream casts samples to
        return run(scheduler, x, net, **options)


@pytest.mark.parametrize("name", STEPPED)
def test_seeded_sweep_of_every_option(name):
    rng, compared = random.Random(name), 0
    while compared < CASES:
        config, grid, options = draw_case(name, rng)
        net, generators = create_network(name, config), (seeded(), seeded())
        try:
            upstream, fused_scheduler = create_scheduler_pair(name, **config)
            upstream.set_timesteps(**grid)
            expected = run(upstream, net=net, generator=generators[0], **options)
        except (
            ValueError,
            NotImplementedError,
            IndexError,
            AssertionError,
            UnboundLocalError,
            torch.linalg.LinAlgError,
        ):
            continue
        tabulated = name in (DDIM, DDPM, LCM, COG_DDIM, COG_DPM)
        pure_noise = tabulated and upstream.alphas_cumprod[upstream.timesteps[0]] == 0
        unrecoverable = pure_noise and config["prediction_type"] == "epsilon"
        if unrecoverable or not (is_finite(expected) and is_upstream_grid_valid(name, upstream)):
            continue
        fused_scheduler.set_timesteps(**grid)
        try:
            assert torch.equal(fused_scheduler.timesteps, upstream.timesteps)
            actual = run(fused_scheduler, net=net, generator=generators[1], **options)
            if loses_precision_upstream(upstream, config):
                actual, expected = (
                    run_in_float64(s, grid, net, options) for s in (fused_scheduler, upstream)
                )
                if not is_finite(expected):
                    continue
            assert_same_outputs(actual, expected)
            assert torch.equal(generators[0].get_state(), generators[1].get_state())
        except Exception as error:
            error.add_note(f"{config} {grid} {options}")
            raise
        compared += 1


@pytest.mark.parametrize(
    ("name", "config", "grid"),
    [
        (DDPM, {}, {"timesteps": [900, 500, 499, 20]}),
        (DDPM, {"num_train_timesteps": 30}, None),
        (EULER, {}, {"timesteps": [999, 850, 343, 24]}),
        (EULER, {"prediction_type": "original_sample"}, {"sigmas": [14.6, 3.8, 0.9, 0.1, 0.0]}),
        (HEUN, {"beta_schedule": "exp"}, {"timesteps": [999, 850, 343, 24]}),
        (DPM, {"solver_order": 3}, {"timesteps": [999, 850, 736, 343, 124, 24]}),
        (LCM, {}, {"timesteps": [999, 759, 499, 259]}),
        (LCM, {}, {"timesteps": [999, 759, 499, 259], "strength": 0.5}),
        (LCM, {}, {"num_inference_steps": 3, "original_inference_steps": 20, "strength": 0.6}),
        (EDM_EULER, {}, {"sigmas": torch.tensor([0.0, 0.3, 0.9])}),
        (FLOW, {"shift": 2.0}, {"sigmas": [1.0, 0.7, 0.2]}),
        (
            UNIPC,
            {"use_flow_sigmas": True, "prediction_type": "flow_prediction"},
            {"sigmas": np.array([0.9, 0.7, 0.2])},
        ),
    ],
)
def test_custom_grids(name, config, grid):
    upstream, fused_scheduler = create_scheduler_pair(name, **config)
    for scheduler in (upstream, fused_scheduler) if grid else ():
        scheduler.set_timesteps(**grid)
    assert_same_outputs(run(fused_scheduler), run(upstream))


DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


@pytest.mark.parametrize("name", STEPPED)
@pytest.mark.parametrize("prediction_type", ["v_prediction", "sample"])
def test_dtypes_match_upstream(name, prediction_type):
    config = {} if name in (FLOW, ANCESTRAL) else {"prediction_type": prediction_type}
    if name in (PNDM, EDM_DPM, EDM_EULER) and prediction_type == "sample":  # which they lack
        config = {"skip_prk_steps": True} if name == PNDM else {"final_sigmas_type": "sigma_min"}
    config |= {"set_alpha_to_one": False} if name == INVERSE else {}
    for sample_dtype, output_dtype in itertools.product(DTYPES, DTYPES):
        if name == UNIPC and sample_dtype != output_dtype:
            continue  # upstream cannot mix them
        outputs = []
        for scheduler in create_scheduler_pair(name, **config):
            scheduler.set_timesteps(4)

            def net(x, t, dtype=output_dtype):
                return network(x.float(), t).to(dtype)

            outputs.append(run(scheduler, start(scheduler, sample_dtype), net))
        coarsest = max(torch.finfo(dtype).eps for dtype in (sample_dtype, output_dtype))
        assert_same_outputs(outputs[1], outputs[0], max(1e-4, 30 * coarsest))


@pytest.mark.parametrize("name", [DDPM, ANCESTRAL, LCM, COG_DPM])
def test_lists_of_generators_and_the_global_one(name):
    results = []
    for scheduler in create_scheduler_pair(name):
        scheduler.set_timesteps(4)
        results.append(run(scheduler, generator=[seeded(3), seeded(4)]))
        scheduler.set_timesteps(4)
        torch.manual_seed(5)
        x, t = start(scheduler), scheduler.timesteps[0]
        results[-1].append(step_once(scheduler, x, t))
    assert_same_outputs(results[1], results[0])


@pytest.mark.parametrize("shape", [SHAPE, (1, *SHAPE[1:])])
@pytest.mark.parametrize(
    ("name", "config", "options"),
    [(DDIM, {}, {"eta": 0.7}), (DPM, {"algorithm_type": "sde-dpmsolver++"}, {})],
)
def test_given_noise_broadcasts(name, config, options, shape):
    noise, results = torch.randn(shape), []
    for scheduler in create_scheduler_pair(name, **config):
        scheduler.set_timesteps(4)
        x, t = start(scheduler), scheduler.timesteps[0]
        results.append([scheduler.step(network(x, t), t, x, variance_noise=noise, **options)])
    assert_same_outputs(results[1], results[0])


@pytest.mark.parametrize("name", STEPPED)
def test_tuples_python_timesteps_and_channels_last(name):
    upstream, fused_scheduler = create_scheduler_pair(name)
    results = []
    for scheduler in (upstream, fused_scheduler):
        scheduler.set_timesteps(5)
        x = start(scheduler).contiguous(memory_format=torch.channels_last)
        *times, last = scheduler.timesteps.tolist()
        x = run(scheduler, x, times=times)[-1].prev_sample
        torch.manual_seed(0)
        results.append(step_once(scheduler, x, last, return_dict=False))
    assert type(results[1]) is tuple
    assert all(distance(actual, expected) < 1e-4 for expected, actual in zip(*results, strict=True))


def test_options_that_fall_back_to_upstream():
    results = []
    for module in (diffusers, fused):
        unipc = module.UniPCMultistepScheduler(solver_p=diffusers.DDIMScheduler())
        flow = module.FlowMatchEulerDiscreteScheduler()
        unipc.set_timesteps(4)
        flow.set_timesteps(4)
        per_token = flow.timesteps[torch.tensor([[0, 1, 2]])]
        x = start(flow, shape=(1, 3, 8))
        results.append(run(unipc) + run(flow, x, per_token_timesteps=per_token))
        edm = module.EDMEulerScheduler()
        edm.set_timesteps(4)
        results[-1] += run(edm, x, pred_original_sample=x.sin())
    assert_same_outputs(results[1], results[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("per_sample", BOOL)
def test_score_sde(dtype, per_sample):
    results = []
    for scheduler in create_scheduler_pair("ScoreSdeVeScheduler", snr=0.1, sigma_max=50.0):
        scheduler.set_timesteps(12)
        scheduler.set_sigmas(12)
        x, generator, outputs = start(scheduler, dtype), seeded(), []
        for sigma, t in zip(scheduler.sigmas, scheduler.timesteps, strict=True):
            outputs.append(scheduler.step_correct(-x / (1 + sigma**2), x, generator=generator))
            x, t = outputs[-1].prev_sample, t.expand(len(x)) if per_sample else t
            outputs.append(scheduler.step_pred(-x / (1 + sigma**2), t, x, generator=generator))
            x = outputs[-1].prev_sample
        results.append(outputs)
    assert_same_outputs(results[1], results[0], 3e-3 if dtype == torch.float16 else 1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_signatures_and_attributes_match_upstream(name):
    upstream, fused_scheduler = getattr(diffusers, name)(), getattr(fused, name)()
    assert isinstance(fused_scheduler, type(upstream))
    assert vars(fused_scheduler).keys() - {"_host_tables"} == vars(upstream).keys()
    for method in ("__init__", "set_timesteps", "step", "step_pred", "step_correct", *MIXERS):
        if hasattr(upstream, method):
            expected, actual = (
                inspect.signature(getattr(s, method)).parameters
                for s in (upstream, fused_scheduler)
            )
            assert [(p.name, p.default) for p in actual.values()] == [
                (p.name, p.default) for p in expected.values()
            ]
    for attribute in ("set_begin_index", "sigmas", "step", "init_noise_sigma", *MIXERS):
        assert hasattr(fused_scheduler, attribute) == hasattr(upstream, attribute)
