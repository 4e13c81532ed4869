"""Plans inside real pipelines with tiny random weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import sdekern as sk
from tests.diffusers import small_pipelines as small
from tests.diffusers.pipelines.test_pipelines import (
    flux,
    images,
    pixel_pipeline,
    prompt,
    stable_diffusion,
)
from tests.diffusers.small_pipelines import QUICK, latents
from tests.diffusers.support import DDIM, diffusers, distance, fused, seeded

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def wrap_unet(pipe):
    return sk.Model(lambda x, t: pipe.unet(x, t).sample, sk.DiscreteVP(pipe.scheduler.betas))


def create_plan(process, prediction="eps", solver=None, steps=4):
    levels = sk.grids.levels_of(process, "karras", steps)
    return (solver or sk.solvers.UniPC()).plan(process, prediction, levels)


@pytest.mark.parametrize("kind", ["DDPMPipeline", "DDIMPipeline"])
def test_a_plan_gives_the_engines_image(kind):
    pipe = pixel_pipeline(getattr(diffusers, kind))
    model = wrap_unet(pipe)
    plan = create_plan(model.process, solver=sk.solvers.UniPC(clip=1.0))
    expected = sk.sample(model, noise=torch.randn(1, 3, 8, 8, generator=seeded()), solver=plan)
    expected = (expected / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1)
    fused.accelerate(pipe, plan=plan)
    assert distance(images(pipe), expected) < 1e-5
    assert distance(images(pipe), expected) < 1e-5


def test_a_plan_is_saved_with_its_pipeline(tmp_path):
    pipe = pixel_pipeline()
    fused.accelerate(pipe, plan=create_plan(wrap_unet(pipe).process)).save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert torch.equal(images(loaded), images(pipe))
    assert type(fused.restore(loaded).scheduler) is diffusers.DDPMScheduler


def test_a_first_order_plan_equals_the_base_scheduler_on_its_grid():
    pipe, arguments = stable_diffusion(diffusers.StableDiffusionPipeline, DDIM), prompt()
    expected = images(pipe, **arguments)
    process = sk.DiscreteVP(pipe.scheduler.betas)
    levels = sk.grids.levels_of(process, pipe.scheduler.timesteps, 4)
    fused.accelerate(pipe, plan=sk.solvers.DDIM().plan(process, "eps", levels))
    assert distance(images(pipe, **arguments), expected) < 1e-4

    pipe, arguments = flux()
    expected = images(pipe, **arguments)
    levels = sk.grids.levels_of(sk.Flow(), pipe.scheduler.sigmas[:-1], 4)
    fused.accelerate(pipe, plan=sk.solvers.DDIM().plan(sk.Flow(), "velocity", levels))
    assert distance(images(pipe, **arguments), expected) < 1e-4


def test_a_calibrated_plan_from_a_file(tmp_path):
    base_scheduler = diffusers.DDPMScheduler()
    model = sk.GaussianMixture.random(4).model(sk.DiscreteVP(base_scheduler.betas))
    sk.calibrate(model, (4,), nfe=4, seed=0).save(tmp_path / "plan.json")
    scheduler = fused.PlanScheduler(sk.load_plan(tmp_path / "plan.json"), base_scheduler)
    x = noise = torch.randn(8, 4)
    for t in scheduler.timesteps:
        x = scheduler.step(model.net(x, t.expand(8)), t, x).prev_sample
    assert distance(x, sk.sample(model, noise=noise, solver=scheduler.plan)) < 1e-5


def test_a_plan_that_sets_its_first_input_runs_as_its_scalars(caplog):
    pipe = pixel_pipeline(diffusers.DDIMPipeline)
    model = sk.GaussianMixture.random(4).model(sk.DiscreteVP(pipe.scheduler.betas))
    plan = sk.calibrate(model, (4,), nfe=2, seed=0, rounds=0, progress=False)
    assert plan.opening.stages
    assert fused.PlanScheduler(plan, pipe.scheduler).plan is plan.scalars
    assert "runs plan.scalars" in caplog.text
    with pytest.raises(ValueError, match="changes the starting noise"):
        fused.PlanScheduler(replace(plan, scalars=None), pipe.scheduler)


def test_a_stochastic_plan_follows_the_generator():
    base_scheduler = diffusers.DDPMScheduler()
    scheduler = fused.PlanScheduler(
        create_plan(sk.DiscreteVP(base_scheduler.betas), solver=sk.solvers.DDPM()), base_scheduler
    )
    x, results = torch.zeros(1, 2, 50), []
    for seed in (0, 0, 1):
        scheduler.set_timesteps(4)
        results.append(scheduler.step(x, scheduler.timesteps[0], x, generator=seeded(seed))[0])
    assert torch.equal(results[0], results[1])
    assert distance(results[2], results[0]) > 1


def test_a_mismatched_plan_or_step_raises():
    base_scheduler = diffusers.DDPMScheduler()
    process = sk.DiscreteVP(base_scheduler.betas)
    for plan, message in [
        (create_plan(sk.DiscreteVP(np.linspace(1e-4, 0.03, 1000))), "noise schedule"),
        (create_plan(sk.Flow(), "velocity"), "noise schedule"),
        (create_plan(process, "v"), "prediction type"),
        (
            sk.solvers.Heun(churn=1.0).plan(
                process, "eps", sk.grids.levels_of(process, [500, 9], 2)
            ),
            "starting noise",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            fused.PlanScheduler(plan, base_scheduler)
    scheduler, x = fused.PlanScheduler(create_plan(process), base_scheduler), torch.zeros(1, 2)
    scheduler.set_timesteps(50)
    assert len(scheduler.timesteps) == 50
    scheduler.set_timesteps(4)
    with pytest.raises(ValueError, match="pure noise"):
        scheduler.set_begin_index(2)
    with pytest.raises(ValueError, match="in order"):
        scheduler.step(x, scheduler.timesteps[2], x)
    for t in scheduler.timesteps:
        scheduler.step(x, t, x)
    with pytest.raises(ValueError, match="call set_timesteps"):
        scheduler.step(x, t, x)


@pytest.mark.parametrize("name", ["sd3 inpaint", "flux inpaint", "flux img2img", "wan"])
def test_a_first_order_plan_equals_eulers_scheduler_in_other_flow_pipelines(name):
    pipe, arguments = small.BUILDERS[name]()
    if "strength" in arguments:
        arguments["strength"] = 1.0
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0)
    expected = latents(pipe, 4, **arguments)
    levels = sk.grids.levels_of(sk.Flow(), pipe.scheduler.sigmas[:-1], 4)
    fused.accelerate(pipe, plan=sk.solvers.DDIM().plan(sk.Flow(), "velocity", levels))
    assert distance(latents(pipe, 4, **arguments), expected) < 1e-4


@pytest.mark.parametrize("name", ["sd3 img2img", "flux inpaint", "sdxl img2img, edm"])
def test_below_full_strength_a_plan_matches_many_original_steps(name):
    pipe, arguments = small.BUILDERS[name]()
    converged, few = (latents(pipe, steps, **arguments) for steps in (100, 10))
    plan = fused.calibrate(pipe, 6, **QUICK | {"teacher_steps": 24}, **arguments)
    actual = latents(fused.accelerate(pipe, plan=plan), 6, **arguments)
    assert distance(actual, converged) < min(0.05, distance(few, converged))
    with pytest.raises(ValueError, match=r"starts at strength=0\.\d, got 0\.9"):
        latents(pipe, 6, **arguments | {"strength": 0.9})


@pytest.fixture(scope="module")
def calibrated():
    torch.manual_seed(1)
    pipe, arguments = small.sdxl()
    return pipe, arguments, fused.calibrate(pipe, 2, **QUICK, **arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"guidance_scale": 7.0}, "guidance_scale=3, got 7"),
        ({"guidance_rescale": 0.5}, "guidance_rescale=0, got 0.5"),
        ({"height": 16}, "height=8, got 16"),
    ],
)
def test_other_settings_raise_unless_check_is_false(calibrated, change, message):
    pipe, arguments, plan = calibrated
    with pytest.raises(ValueError, match=f"{message}.*check=False"):
        latents(fused.accelerate(pipe, plan=plan), 2, **arguments | change)
    x = latents(fused.accelerate(pipe, plan=plan, check=False), 2, **arguments | change)
    assert x.isfinite().all()


def test_denoising_end_raises(calibrated):
    pipe, arguments, plan = calibrated
    with pytest.raises(ValueError, match="no denoising_end"):
        latents(fused.accelerate(pipe, plan=plan, check=False), 2, **arguments, denoising_end=0.8)


def test_other_weights_raise_and_a_cast_does_not(calibrated):
    original, arguments, plan = calibrated
    other = small.sdxl()[0]
    with pytest.raises(ValueError, match="other weights"):
        fused.accelerate(other, plan=plan)
    assert type(other.scheduler) is diffusers.EulerDiscreteScheduler
    other.unet.load_state_dict(original.unet.state_dict())
    expected = latents(fused.accelerate(other, plan=plan), 2, **arguments)
    other.unet.fuse_qkv_projections()
    assert distance(latents(other, 2, **arguments), expected) < 1e-4
    fused.accelerate(other.to(torch.bfloat16), plan=plan)
    torch.nn.init.normal_(other.unet.conv_in.weight)
    with pytest.raises(ValueError, match="other weights"):
        latents(other, 2, **arguments)


def test_a_flux_plan_raises_in_sd3_and_at_another_area():
    pipe, arguments = small.flux(height=16)
    plan = fused.calibrate(pipe, 2, **QUICK, **arguments)
    with pytest.raises(ValueError, match="other weights"):
        fused.accelerate(small.sd3()[0], plan=plan)
    with pytest.raises(ValueError, match="height=16, got 8"):
        latents(fused.accelerate(pipe, plan=plan), 2, **arguments | {"height": 8, "width": 8})


def test_a_loaded_pipeline_still_runs_and_checks_its_plan(tmp_path):
    pipe, arguments = small.BUILDERS["sd img2img"]()
    fused.accelerate(pipe, plan=fused.calibrate(pipe, 2, **QUICK, **arguments))
    pipe.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(
        tmp_path, text_encoder=None, tokenizer=None
    )
    assert torch.equal(latents(loaded, 2, **arguments), latents(pipe, 2, **arguments))
    with pytest.raises(ValueError, match="guidance_scale=3"):
        latents(loaded, 2, **arguments | {"guidance_scale": 5})
    with pytest.raises(ValueError, match="height=8, got 16"):
        latents(loaded, 2, **arguments | {"image": torch.rand(1, 3, 16, 8)})
