"""`accelerate(pipe, nfe=...)`: recording, fitting and serving."""

import copy
import gc
import json
import pickle
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sdekern as sk
from sdekern.diffusers.pipelines.accelerator import MAX_SETTINGS
from sdekern.diffusers.pipelines.hooks import get_accelerator
from sdekern.plan.file import write_envelope
from tests.diffusers import small_pipelines as small
from tests.diffusers.pipelines.learning import (
    NFE,
    STEP_COUNT,
    build_mixture_pipeline,
    build_smooth_pipeline,
    get_last_call,
    learn_plan,
)
from tests.diffusers.pipelines.test_calibrate_pipelines import DIGITS, SCHEDULES, calls_of
from tests.diffusers.small_pipelines import Function, ToyPipeline, denoiser, latents
from tests.diffusers.support import diffusers, distance, fused, seeded

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

VERSION_5 = Path(__file__).parents[2] / "plan" / "learned_version_5.json"
BUILDERS = {name: builder for name, builder in small.BUILDERS.items() if name != "cogvideox dpm"}
BUILDERS |= {"experts": small.wan_with_experts, "qwen": small.qwen, "flux2": small.flux2}


def test_the_first_four_samples_are_exact_and_later_calls_skip_steps():
    pipe = build_mixture_pipeline(diffusers.DDIMScheduler(clip_sample=False))
    expected = [latents(pipe, 30, seed, batch_size=size) for seed, size in enumerate((1, 2, 1, 8))]
    fewer_steps_error = distance(latents(pipe, 10, 3, batch_size=8), expected[3])
    scheduler = pipe.scheduler
    fused.accelerate(pipe, nfe=10)
    assert fused.get_status(pipe) == (None, [])
    for seed, size in enumerate((1, 2, 1)):
        with calls_of(pipe.unet) as calls:
            assert torch.equal(latents(pipe, 30, seed, batch_size=size), expected[seed])
        assert (len(calls), get_last_call(pipe).nfe, get_last_call(pipe).plan) == (30, 30, None)
        assert "of the 4 samples" in get_last_call(pipe).fallback_reason
    with calls_of(pipe.unet) as calls:
        actual = latents(pipe, 30, 3, batch_size=8)
    (plan,) = fused.get_status(pipe).plans
    assert (len(calls), get_last_call(pipe)) == (10, (10, plan, None))
    assert distance(actual, expected[3]) < fewer_steps_error / 2
    assert pipe.scheduler is scheduler
    assert torch.equal(latents(fused.restore(pipe), 30, 3, batch_size=8), expected[3])


@pytest.mark.parametrize(("name", "config", "network"), SCHEDULES)
def test_three_calls_reproduce_a_run_on_gaussian_data(name, config, network):
    scheduler = getattr(diffusers, name)(**config)
    pipe = ToyPipeline(Function(network(scheduler)), scheduler)
    accelerated = learn_plan(pipe, {}, nfe=3)
    assert distance(latents(accelerated, STEP_COUNT), latents(pipe, STEP_COUNT)) < 1e-3
    assert get_last_call(accelerated).nfe == 3


@pytest.mark.parametrize("name", BUILDERS)
def test_a_learned_plan_beats_as_many_steps(name):
    pipe, arguments = build_smooth_pipeline(BUILDERS[name])
    expected = latents(pipe, STEP_COUNT, **arguments).float()
    accelerated = learn_plan(pipe, arguments)
    modules = [denoiser(accelerated), *filter(None, [getattr(accelerated, "controlnet", None)])]
    with calls_of(modules[-1]) as calls:
        actual = latents(accelerated, STEP_COUNT, **arguments).float()
    assert get_last_call(accelerated)[::2] == (NFE, None)
    assert name == "experts" or len(calls) == NFE * (2 if name == "wan" else 1)
    fewer_steps = latents(pipe, round(NFE / arguments.get("strength", 1)), **arguments).float()
    gain = 1 if "bfloat16" in name else 2  # there, rounding is half of the error
    assert distance(actual, expected) < min(0.02, distance(fewer_steps, expected) / gain)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("DDIMScheduler", {}),
        ("DDIMScheduler", {"thresholding": True, "sample_max_value": 2.0}),
        ("PNDMScheduler", {}),
        ("DPMSolverMultistepScheduler", {"thresholding": True, "sample_max_value": 2.0}),
        ("UniPCMultistepScheduler", {}),
        ("LMSDiscreteScheduler", {}),
        ("DDPMScheduler", {}),
        ("EulerAncestralDiscreteScheduler", {}),
        ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
    ],
)
def test_clipping_multistep_and_stochastic_schedulers_are_served(name, config):
    pipe = build_mixture_pipeline(getattr(diffusers, name)(**config))

    def sample(pipe, step_count):
        torch.manual_seed(1)
        return latents(pipe, step_count, batch_size=16)

    accelerated = learn_plan(pipe, {"batch_size": 4}, nfe=10, step_count=30)
    expected = sample(pipe, 30)
    errors = [
        (x - expected).flatten(1).norm(dim=1) for x in (sample(accelerated, 30), sample(pipe, 10))
    ]
    assert get_last_call(accelerated)[::2] == (10, None)
    assert errors[0].median() < errors[1].median() / 2


@pytest.mark.parametrize("eta", [0.5, 1.0])
def test_a_stochastic_run_on_one_point_is_exact_and_consumes_the_same_random_numbers(eta):
    """The output of such a network is known from one call, so only the noise can differ."""
    scheduler = diffusers.DDIMScheduler(
        clip_sample=False, set_alpha_to_one=False, steps_offset=40, beta_start=0.01
    )

    class UNet(Function):
        config = SimpleNamespace(sample_size=8, in_channels=3)
        device, dtype = torch.device("cpu"), torch.float32

    def predict_noise(x, t):
        product = scheduler.alphas_cumprod[t]
        return diffusers.models.unets.unet_2d.UNet2DOutput(
            (x - 0.1 * product**0.5) / (1 - product) ** 0.5
        )

    pipe = diffusers.DDIMPipeline(UNet(predict_noise), scheduler)
    pipe.scheduler = scheduler

    def sample(seed):
        generator = seeded(seed)
        images = pipe(4, generator, eta, num_inference_steps=20, output_type="np").images
        return torch.from_numpy(images), generator.get_state()

    expected = sample(1)
    fused.accelerate(pipe, nfe=3)
    sample(0)
    actual = sample(1)
    assert get_last_call(pipe).nfe == 3
    assert expected[0].std() > 0.02
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_two_latents_with_a_scheduler_each_are_served():
    class TwoLatents(ToyPipeline):
        def __call__(self, num_inference_steps, generator, output_type=None):
            self.scheduler.set_timesteps(num_inference_steps)
            schedulers = self.scheduler, copy.deepcopy(self.scheduler)
            states = [torch.randn(1, size, generator=generator) for size in (64, 24)]
            for t in self.scheduler.timesteps:
                outputs = self.unet(states, t)
                rows = zip(schedulers, outputs, states, strict=True)
                states = [scheduler.step(out, t, x).prev_sample for scheduler, out, x in rows]
            return (torch.cat(states, 1),)

    def predict(states, t):
        return tuple(x.sin() * t / 1000 + other.mean() for x, other in (states, states[::-1]))

    pipe = TwoLatents(Function(predict), diffusers.FlowMatchEulerDiscreteScheduler())
    accelerated = learn_plan(pipe, {})
    expected = latents(pipe, STEP_COUNT)
    assert (
        distance(latents(accelerated, STEP_COUNT), expected)
        < distance(latents(pipe, NFE), expected) / 5
    )
    assert get_last_call(accelerated)[::2] == (NFE, None)


@settings(max_examples=8)
@given(exponent=st.integers(-8, 8))
def test_the_fit_is_equivariant_under_rescaling(exponent):
    def sample(scale):
        sigmas = {"sigma_min": 0.002 * scale, "sigma_max": 80 * scale, "sigma_data": 0.5 * scale}
        net = Function(lambda x, t: (x.flip(-1) + t - torch.tensor(scale).log() / 4).sin())

        class EDMEulerScheduler(diffusers.EDMEulerScheduler):
            init_noise_sigma = 80 * scale  # the base class adds a variance of 1

        pipe = ToyPipeline(net, EDMEulerScheduler(**sigmas))
        return latents(learn_plan(pipe, {}), STEP_COUNT) / scale

    assert distance(sample(2.0**exponent), sample(1.0)) < 1e-3


@pytest.mark.parametrize(
    "change",
    [{"guidance_scale": 3.2}, {"height": 16, "width": 16}, {"guidance_rescale": 0.5}],
    ids=str,
)
def test_each_setting_is_learned_separately(change):
    pipe, arguments = build_smooth_pipeline(small.sdxl)
    accelerated = learn_plan(pipe, arguments)
    expected = latents(pipe, STEP_COUNT, **arguments | change)
    assert torch.equal(latents(accelerated, STEP_COUNT, **arguments | change), expected)
    for call_arguments, plan in zip(
        (arguments, arguments | change), fused.get_status(accelerated).plans, strict=True
    ):
        latents(accelerated, STEP_COUNT, **call_arguments)
        assert get_last_call(accelerated) == (NFE, plan, None)


def test_new_weights_are_a_new_setting():
    pipe, arguments = build_smooth_pipeline(small.sdxl)
    accelerated = learn_plan(pipe, arguments)
    torch.nn.init.normal_(accelerated.unet.conv_in.weight)
    latents(accelerated, STEP_COUNT, **arguments)
    assert get_last_call(accelerated)[:2] == (STEP_COUNT, None)


@pytest.mark.parametrize("recorded_samples", [1, 2])
def test_the_number_of_settings_is_bounded(recorded_samples):
    pipe = ToyPipeline(Function(lambda x, t: x.sin()), diffusers.FlowMatchEulerDiscreteScheduler())
    fused.accelerate(pipe, nfe=2, recorded_samples=recorded_samples)
    for index in range(MAX_SETTINGS + 3):
        pipe.scheduler.set_shift(1 + index / 10)
        latents(pipe, 3)
    accelerator = get_accelerator(pipe)
    assert len(accelerator.get_plans()) + len(accelerator.get_recordings()) == MAX_SETTINGS


@pytest.mark.parametrize("fails", [False, True])
def test_no_tensor_outlives_its_call(fails):
    references = []

    def predict(x, t):
        references.append(weakref.ref(x))
        if fails and len(references) == 5:
            raise KeyboardInterrupt
        return x.sin()

    pipe = fused.accelerate(ToyPipeline(Function(predict), diffusers.DDIMScheduler()), nfe=3)
    try:
        latents(pipe, 8)
    except KeyboardInterrupt:
        assert fails
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert b"torch" not in pickle.dumps(get_accelerator(pipe))
    assert len(get_accelerator(pipe).get_recordings()) == (not fails)


def test_a_long_run_is_served():
    pipe = build_mixture_pipeline(diffusers.DDIMScheduler(clip_sample=False))
    accelerated = learn_plan(pipe, {"batch_size": 4}, nfe=10, step_count=250)
    assert distance(latents(accelerated, 250), latents(pipe, 250)) < 0.02
    assert get_last_call(accelerated).nfe == 10


def test_a_learned_plan_is_saved_and_loaded(tmp_path):
    pipe, arguments = build_smooth_pipeline(small.BUILDERS["controlnet"])
    accelerated = learn_plan(pipe, arguments)
    (plan,) = fused.get_status(accelerated).plans
    plan.save(tmp_path / "plan.json")
    loaded = sk.load_plan(tmp_path / "plan.json")
    assert (loaded.skips, loaded.calibration) == (plan.skips, plan.calibration)
    assert "evaluate_plan" in str(loaded.calibration)
    fused.accelerate(pipe, plan=loaded, nfe=NFE)
    assert torch.equal(*(latents(one, STEP_COUNT, **arguments) for one in (pipe, accelerated)))
    assert get_last_call(pipe) == (NFE, loaded, None)


def test_save_pretrained_writes_the_plans_that_were_passed(tmp_path):
    pipe, arguments = small.stable_diffusion()
    (plan,) = fused.get_status(learn_plan(pipe, arguments)).plans
    expected = latents(fused.accelerate(pipe, plan=plan), STEP_COUNT, **arguments)
    pipe.save_pretrained(tmp_path / "with")
    loaded = diffusers.DiffusionPipeline.from_pretrained(
        tmp_path / "with", text_encoder=None, tokenizer=None
    )
    with calls_of(loaded.unet) as calls:
        assert distance(latents(loaded, STEP_COUNT, **arguments), expected) < 1e-4
    assert len(calls) == NFE
    fused.accelerate(loaded, plan=fused.get_status(loaded).plans)
    assert type(loaded.scheduler) is type(pipe.scheduler) is diffusers.PNDMScheduler
    assert torch.equal(latents(loaded, STEP_COUNT, **arguments), expected)
    fused.restore(pipe).save_pretrained(tmp_path / "without")
    assert not list((tmp_path / "without").rglob("plan*.json"))


def test_a_version_5_file_gives_the_samples_of_its_release(tmp_path):
    plan = sk.load_plan(VERSION_5)
    pipe = ToyPipeline(Function(lambda x, t: (x + t / 500).sin()), diffusers.DDIMScheduler())
    expected = json.loads(VERSION_5.with_name("learned_version_5_samples.json").read_text())
    actual = latents(fused.accelerate(pipe, plan=plan), STEP_COUNT)
    torch.testing.assert_close(actual.flatten(), torch.tensor(expected), atol=1e-4, rtol=0)
    assert get_last_call(pipe) == (NFE, plan, None)
    plan.save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_bytes() == VERSION_5.read_bytes()


@pytest.mark.parametrize(
    "change", [{"steps": [1, 2, 3, 4, 5]}, {"steps": [0, 1, 2, 3, 12]}, {"restarts": [99]}], ids=str
)
def test_skips_that_cannot_run_raise(change, tmp_path):
    content = json.loads(VERSION_5.read_text())
    del content["checksum"]
    write_envelope(tmp_path / "plan.json", 5, content | {"skips": content["skips"] | change})
    with pytest.raises(ValueError, match="must increase from 0"):
        sk.load_plan(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nfe": 0}, "nfe must be"),
        ({"nfe": 2.5}, "nfe must be"),
        ({"nfe": 10, "recorded_samples": 0}, "recorded_samples must be"),
        ({"nfe": 10, "plan": "plan.json"}, "plan must be"),
    ],
)
def test_invalid_arguments_raise_and_change_nothing(arguments, message):
    pipe = ToyPipeline(Function(lambda x, t: x), diffusers.DDIMScheduler())
    attributes = set(vars(pipe.unet))
    with pytest.raises((ValueError, TypeError), match=message):
        fused.accelerate(pipe, **arguments)
    assert set(vars(pipe.unet)) == attributes


@pytest.mark.slow
@pytest.mark.skipif(not DIGITS.exists(), reason="needs a trained transformer")
def test_ten_calls_reproduce_twenty_eight_steps_of_a_trained_network():
    from benchmarks.fewstep.pipeline_cases import digits
    from benchmarks.learned_plans import compute_distances, select_samples

    case = digits(SimpleNamespace(digits=DIGITS))
    expected = latents(case.pipe, 28, **case.unseen)
    latents(fused.accelerate(case.pipe, nfe=10), 28, **select_samples(case.tuning, slice(4)))
    assert compute_distances(latents(case.pipe, 28, **case.unseen), expected).mean() < 0.016
