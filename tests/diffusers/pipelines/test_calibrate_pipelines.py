"""`sdekern.diffusers.calibrate`."""

import math
import re
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sdekern as sk
from sdekern.calibration.student import PARAMETER_COUNT, Features, Student
from sdekern.calibration.teacher import OdeTeacher
from sdekern.calibration.workload import Request, Workload
from sdekern.diffusers.pipelines.driver import Driver
from sdekern.diffusers.pipelines.examples import Examples
from sdekern.diffusers.pipelines.ode_runner import OdeRunner
from tests.calibration.fields import field_model
from tests.diffusers import small_pipelines as small
from tests.diffusers.small_pipelines import (
    BUILDERS,
    QUICK,
    Function,
    ToyPipeline,
    denoiser,
    latents,
)
from tests.diffusers.support import diffusers, distance, fused, seeded
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

STD = 0.5
DIGITS = ROOT.parent / "shared" / "data" / "digits-sd3"


@contextmanager
def calls_of(module):
    """The batch size of each call."""
    sizes = []
    with module.register_forward_hook(lambda _, __, out: sizes.append(len(out[0]))):
        yield sizes


@pytest.mark.parametrize("name", BUILDERS)
def test_a_plan_runs_in_the_pipeline_as_it_was_fitted(name, tmp_path):
    """The fit reaches each call with the earlier ones stubbed, which a whole run must bear out."""
    pipe, arguments = BUILDERS[name]()
    driver = Driver(pipe, Examples(pipe, arguments, 0), 0)
    with driver.attach_hooks():
        runner = OdeRunner(driver, pipe.scheduler, Request(4, batch_size=3))
        teacher = OdeTeacher(runner, Workload(4, 1, 8))
        bands = runner.sets_every_element
        student = Student(runner, teacher, Features(bands, mean=bands))
        parameters = np.zeros((4, PARAMETER_COUNT))
        parameters[:, 0] = np.linspace(*teacher.position_range[::-1], 6)[1:5]
        trial = student.fit(parameters, range(4))
        final = teacher.to_coefficients(runner.run_plan(student.build_plan(trial), range(4)))
    assert bands == (name not in ("sd inpaint", "sd3 inpaint", "flux inpaint"))
    tolerance = teacher.final.norm() * (0.02 if "bfloat16" in name else 1e-4)
    assert (final - trial.final_fit.result).norm() < tolerance

    plan = fused.calibrate(pipe, 3, **QUICK, **arguments)
    plan.save(tmp_path / "plan.json")
    loaded = sk.load_plan(tmp_path / "plan.json")
    assert loaded.calibration == plan.calibration
    with calls_of(denoiser(pipe)) as calls:
        x = latents(fused.accelerate(pipe, plan=loaded), 3, **arguments)
    assert len(calls) == (6 if name == "wan" else 3)
    assert x.isfinite().all()


def gaussian_x0(x, alpha, sigma):
    return x * alpha * STD**2 / ((alpha * STD) ** 2 + sigma**2)


def beta_network(scheduler):
    signal = scheduler.alphas_cumprod.double().numpy()
    kind = scheduler.config.prediction_type

    def net(x, t):
        alpha = math.sqrt(np.interp(float(t), np.arange(len(signal)), signal))
        sigma = math.sqrt(1 - alpha**2)
        x0 = gaussian_x0(x, alpha, sigma)
        eps = (x - alpha * x0) / sigma
        return {"epsilon": eps, "sample": x0, "v_prediction": alpha * eps - sigma * x0}[kind]

    return net


def flow_network(scheduler):
    inverted = scheduler.config.get("invert_sigmas")

    def net(x, t):
        sigma = 1 - float(t) / 1000 if inverted else float(t) / 1000
        spread = ((1 - sigma) * STD) ** 2 + sigma**2
        return (-1 if inverted else 1) * x * (sigma - (1 - sigma) * STD**2) / spread

    return net


def edm_network(scheduler):
    data = scheduler.config.get("sigma_data", 1.0)
    sign = -1 if scheduler.config.prediction_type == "v_prediction" else 1

    def net(shown, t):
        sigma = math.exp(4 * float(t))
        size = math.hypot(sigma, data)
        x = shown * size
        return sign * (gaussian_x0(x, 1, sigma) - (data / size) ** 2 * x) * size / (sigma * data)

    return net


V = {"prediction_type": "v_prediction"}
ZERO_SNR = V | {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
CONTINUOUS = {"timestep_type": "continuous", "use_karras_sigmas": True, "sigma_min": 0.002}
SCHEDULES = [
    ("DDIMScheduler", {"clip_sample": False}, beta_network),
    ("DDIMScheduler", {"clip_sample": False, **ZERO_SNR}, beta_network),
    ("EulerDiscreteScheduler", ZERO_SNR, beta_network),
    ("HeunDiscreteScheduler", {"prediction_type": "sample"}, beta_network),
    ("CogVideoXDDIMScheduler", ZERO_SNR, beta_network),
    ("EDMEulerScheduler", {"sigma_data": 0.8}, edm_network),
    ("EDMDPMSolverMultistepScheduler", {"sigma_data": 0.8, **V}, edm_network),
    ("EulerDiscreteScheduler", {**CONTINUOUS, "sigma_max": 700.0, **V}, edm_network),
    ("FlowMatchEulerDiscreteScheduler", {"shift": 2.0}, flow_network),
    ("FlowMatchEulerDiscreteScheduler", {"invert_sigmas": True}, flow_network),
]


@pytest.mark.parametrize(("name", "config", "network"), SCHEDULES)
def test_gaussian_data_gives_the_closed_form(name, config, network):
    scheduler = getattr(diffusers, name)(**config)
    pipe = ToyPipeline(Function(network(scheduler)), scheduler)
    exact = STD * torch.randn(1, 1, 8, 8, generator=seeded())
    assert distance(latents(pipe, 200), exact) < 0.05  # so stock reads the network as it is meant
    plan = fused.calibrate(pipe, 3, **QUICK | {"teacher_steps": 60})
    assert distance(latents(fused.accelerate(pipe, plan=plan), 3), exact) < 0.01


def mixture_pipeline(scheduler):
    model = sk.GaussianMixture.random(64, 3, spread=0.6).model(sk.DiscreteVP(scheduler.betas))
    return ToyPipeline(Function(lambda x, t: model.net(x, t.expand(len(x)))), scheduler), model


def test_worth_gives_the_steps_of_equal_error():
    pipe, model = mixture_pipeline(diffusers.UniPCMultistepScheduler(use_karras_sigmas=True))
    # A nearer plan would lie beyond the steps that are searched.
    options = {"paths": 48, "teacher_steps": 80, "batch_size": 48, "tensors": False}
    plan = fused.calibrate(pipe, 3, **QUICK | options)
    steps, bound, name = plan.calibration.worth
    exact = sk.sample(model, noise=torch.randn(64, 1, 8, 8, generator=seeded()), steps=300)

    def error(steps):
        return (latents(pipe, steps, batch_size=64) - exact).flatten(1).norm(dim=1).mean()

    fewer, more = error(round(steps / 1.5)), error(round(steps * 1.5))
    fused.accelerate(pipe, plan=plan)
    assert more < error(3) < fewer
    assert (bound, name) == ("about", "UniPCMultistepScheduler")
    assert f"worth about {steps} steps of {name}" in str(plan.calibration)


@pytest.mark.parametrize(
    ("config", "bound"),
    [({"clip_sample_range": 0.7}, 0.7), ({"thresholding": True, "sample_max_value": 2.0}, 1.0)],
)
def test_the_schedulers_clipping_is_followed(config, bound, tmp_path):
    pipe, model = mixture_pipeline(diffusers.DDPMScheduler(**config))
    fused.calibrate(pipe, 6, **QUICK | {"teacher_steps": 40, "paths": 12}).save(tmp_path / "plan")
    plan = sk.load_plan(tmp_path / "plan")
    x = latents(fused.accelerate(pipe, plan=plan), 6, batch_size=16)
    assert x.abs().max() < 1.2 * bound < sk.sample(model, x.shape, seed=0).abs().max() / 2
    assert "DDPMScheduler adds noise" in str(plan.calibration)


def test_a_network_with_a_table_of_times_gets_indices():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(
        sample_size=4,
        block_out_channels=[4],
        norm_num_groups=2,
        layers_per_block=1,
        add_attention=False,
        time_embedding_type="learned",
        num_train_timesteps=20,
        **blocks,
    )
    pipe = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler(num_train_timesteps=20))
    plan = fused.calibrate(pipe, 3, **QUICK | {"teacher_steps": None})
    assert all(time == int(time) for time in plan.times)
    assert np.isfinite(latents(fused.accelerate(pipe, plan=plan), 3)).all()


def test_examples_are_encoded_once_and_the_cost_is_announced(capsys):
    pipe, _ = small.with_text_encoder()
    options = {"prompt": ["a", "b", "c"], "negative_prompt": "x", "batch_size": None}
    options |= {"paths": None, "teacher_steps": None, "passes": 400}
    with calls_of(pipe.text_encoder) as encoded, calls_of(pipe.unet) as passes:
        plans = fused.calibrate(pipe, [3, 2], **QUICK | options | {"progress": True})
    assert [plan.nfe for plan in plans] == [3, 2]
    assert len(encoded) == 2 * 3
    assert set(passes) == {2}  # as in an ordinary guided call
    printed = capsys.readouterr().err
    announced = int(re.search(r"Calibration takes about (\d+) network passes", printed)[1])
    assert announced == pytest.approx(len(passes), rel=0.3)
    assert "100%" in printed


@pytest.mark.parametrize(("given", "most"), [({}, 3000), ({"passes": 600}, 600)])
def test_large_latents_do_not_exceed_passes(given, most):
    exact, scheduler = field_model((4, 64, 64)), diffusers.DDIMScheduler(clip_sample=False)

    class UNet(Function):
        config = SimpleNamespace(sample_size=64, in_channels=4)
        device, dtype = torch.device("cpu"), torch.float32

    def net(x, t):
        return diffusers.models.unets.unet_2d.UNet2DOutput(
            exact.net(x, (t.expand(len(x)) + 1) / 1000)
        )

    pipe = diffusers.DDIMPipeline(UNet(net), scheduler)
    with calls_of(pipe.unet) as passes:
        plan = fused.calibrate(pipe, 10, seed=0, progress=False, batch_size=8, **given)
    assert sum(passes) <= most
    assert plan.calibration.fitted_error < plan.calibration.built_in_error / 5


def test_batched_tensors_are_examples_and_the_batch_size_changes_nothing():
    pipe, arguments = small.flux("Img2Img", image=torch.rand(3, 3, 8, 8), strength=0.5)
    arguments |= small.embeddings(3, pooled=True, negative=False)
    chosen = Examples(pipe, arguments, 0).arguments([2, 0])
    assert torch.equal(chosen["image"], arguments["image"][[2, 0]])
    one, four = (fused.calibrate(pipe, 2, **QUICK | {"batch_size": n}, **arguments) for n in (1, 4))
    assert one.times == pytest.approx(four.times)
    assert one.calibration.fitted_error == pytest.approx(four.calibration.fitted_error, rel=1e-2)


def test_a_range_that_includes_no_guidance_encodes_each_scale_separately():
    pipe, _ = small.with_text_encoder()
    plan = fused.calibrate(pipe, 2, **QUICK, prompt="a", guidance_scale=[1.0, 1.0, 5.0])
    assert plan.calibration.ranges == {"guidance_scale": [1.0, 5.0]}


def test_a_modular_pipeline_shows_no_progress_bar(capsys):
    donor, arguments = small.flux()
    pipe = diffusers.modular_pipelines.FluxAutoBlocks().sub_blocks["denoise"].init_pipeline()
    pipe.update_components(transformer=donor.transformer, scheduler=donor.scheduler)
    pipe.vae = donor.vae
    fused.calibrate(pipe, 2, **QUICK, **arguments)
    assert "it/s" not in capsys.readouterr().err
    pipe(**arguments, num_inference_steps=2, output="latents")
    assert "2/2" in capsys.readouterr().err


def get_attribute_ids(pipe):
    parts = (pipe, pipe.scheduler, pipe.unet, pipe.vae)
    return [{name: id(value) for name, value in vars(part).items()} for part in parts]


@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
def test_the_pipeline_is_left_unchanged(failure):
    pipe, arguments = BUILDERS["sd img2img"]()
    pipe.unet.train()
    expected, calls = latents(pipe, 5, **arguments), []

    def fail(*_):
        calls.append(pipe.unet.training)
        if failure and len(calls) == 20:
            raise failure

    before, random = get_attribute_ids(pipe), torch.get_rng_state()
    with pipe.unet.register_forward_hook(fail):
        if failure:
            with pytest.raises(failure):
                fused.calibrate(pipe, 2, **QUICK, **arguments)
        else:
            fused.calibrate(pipe, 2, **QUICK, **arguments)
    assert get_attribute_ids(pipe) == before
    assert not any(calls)
    assert torch.equal(torch.get_rng_state(), random)
    assert torch.equal(latents(pipe, 5, **arguments), expected)


def with_cache():
    pipe, arguments = small.flux()
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    return pipe, arguments


def with_memory():
    outputs = [0]

    def net(x, t):
        outputs.append(x + outputs[-1])
        return outputs[-1]

    return ToyPipeline(Function(net), diffusers.DDIMScheduler()), {}


class TwoLatents(ToyPipeline):
    def __call__(self, num_inference_steps, generator):
        return [super(TwoLatents, self).__call__(num_inference_steps, generator) for _ in range(2)]


@pytest.mark.parametrize(
    ("builder", "more", "message"),
    [
        (lambda: small.stable_diffusion(scheduler=diffusers.LCMScheduler()), {}, "distilled"),
        (with_cache, {}, "disable_cache"),
        (with_memory, {}, "depends on earlier steps"),
        (
            lambda: (TwoLatents(Function(lambda x, t: x), diffusers.DDIMScheduler()), {}),
            {},
            "several latents",
        ),
        (small.sdxl, {"denoising_end": 0.8}, "takes no denoising_end"),
        (small.stable_diffusion, {"eta": 0.5}, "eta"),
        (small.stable_diffusion, {"guidance": 4.0}, "no argument named guidance"),
        (small.stable_diffusion, {"prompt": ["a", "b"], **small.embeddings(3)}, "same number"),
        (small.stable_diffusion, {"paths": 10**9}, "paths must be at most"),
        (BUILDERS["sd inpaint"], {"mask_image": 0 * small.MASK}, "mask empty"),
    ],
)
def test_an_unsupported_pipeline_raises_within_ten_network_calls(builder, more, message):
    pipe, arguments = builder()
    with calls_of(denoiser(pipe)) as calls, pytest.raises((ValueError, TypeError), match=message):
        fused.calibrate(pipe, 3, **QUICK | arguments | more)
    assert len(calls) <= 10


@pytest.mark.slow
@pytest.mark.skipif(not DIGITS.exists(), reason="needs a trained transformer")
def test_six_calls_on_a_trained_network_beat_eighteen_of_its_own_and_nine_of_any():
    from benchmarks.fewstep.pipeline_cases import digits

    case = digits(SimpleNamespace(digits=DIGITS))
    pipe, levels = case.pipe, sk.grids.levels_of(sk.Flow(), "karras", 60)
    exact = fused.PlanScheduler(
        sk.solvers.UniPC().plan(sk.Flow(), "velocity", levels), pipe.scheduler
    )
    plan = fused.calibrate(pipe, 6, seed=0, batch_size=16, progress=False, **case.seen)
    sides = [(exact, 60), (fused.PlanScheduler(plan, pipe.scheduler), 6), (pipe.scheduler, 18)]
    samples = []
    for scheduler, steps in [*sides, (case.rivals["UniPC 2, shift 1.0"], 9)]:
        pipe.scheduler = scheduler
        samples.append(latents(pipe, steps, **case.unseen))
    error, *baselines = ((x - samples[0]).flatten(1).norm(dim=1).mean() for x in samples[1:])
    assert error < min(baselines)
