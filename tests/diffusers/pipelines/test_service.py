"""Plans that reproduce a pipeline's own run, and the calls that they cover."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sdekern as sk
from sdekern.calibration.student import PARAMETER_COUNT, Features, Student
from sdekern.calibration.teacher import LoopTeacher
from sdekern.calibration.workload import Request, Workload
from sdekern.diffusers.pipelines.driver import Driver
from sdekern.diffusers.pipelines.examples import Examples
from sdekern.diffusers.pipelines.loop_runner import LoopRunner
from tests.calibration.fields import field_model
from tests.diffusers import small_pipelines as small
from tests.diffusers.pipelines.test_calibrate_pipelines import (
    DIGITS,
    SCHEDULES,
    calls_of,
    mixture_pipeline,
)
from tests.diffusers.small_pipelines import BUILDERS, Function, ToyPipeline, denoiser, latents
from tests.diffusers.support import diffusers, distance, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

QUICK = {"seed": 0, "paths": 4, "passes": 1, "batch_size": 4, "progress": False}


def calibrate_run(pipe, nfe, steps, **arguments):
    return fused.calibrate(pipe, nfe, num_inference_steps=steps, **QUICK | arguments)


@pytest.mark.parametrize(("name", "config", "network"), SCHEDULES)
def test_three_calls_reproduce_a_run_on_gaussian_data(name, config, network):
    scheduler = getattr(diffusers, name)(**config)
    pipe = ToyPipeline(Function(network(scheduler)), scheduler)
    own, converged = latents(pipe, 7), latents(pipe, 100)
    fused.accelerate(pipe, plan=calibrate_run(pipe, 3, 7))
    assert distance(latents(pipe, 7), own) < min(0.005, distance(converged, own))


@pytest.mark.parametrize("name", ["sd", "sd inpaint", "sdxl", "sd3 img2img", "wan", "cogvideox"])
def test_an_unchanged_pipeline_call_makes_fewer_network_calls(name):
    pipe, arguments = BUILDERS[name]()
    own, fewer = (latents(pipe, steps, **arguments) for steps in (12, 4))
    plan = calibrate_run(pipe, 4, 12, **arguments)
    with calls_of(denoiser(pipe)) as calls:
        x = latents(fused.accelerate(pipe, plan=plan), 12, **arguments)
    assert len(calls) == (8 if name == "wan" else 4)
    assert distance(x, own) < distance(fewer, own)
    assert "from the run of 12 steps" in str(plan.calibration) and "PSNR" in str(plan.calibration)


@pytest.mark.parametrize(
    "scheduler",
    [diffusers.DDIMScheduler(clip_sample_range=0.7), diffusers.EulerDiscreteScheduler()],
    ids=["clipping", "in sigma"],
)
def test_a_plan_with_all_steps_reproduces_the_run(scheduler):
    pipe, _ = mixture_pipeline(scheduler)
    driver = Driver(pipe, Examples(pipe, {}, 0), 0)
    with driver.attach_hooks():
        runner = LoopRunner(driver, scheduler, Request(4, batch_size=8), steps=5)
        teacher = LoopTeacher(runner, Workload(8, 2, 5, follows_loop=True))
        parameters = np.zeros((5, PARAMETER_COUNT))
        parameters[:, 0] = range(5)
        student = Student(runner, teacher, Features())
        plan = student.build_plan(student.fit(parameters, range(8)))
        samples = runner.run_plan(plan, range(8, 10))
    assert teacher.compute_distances(samples, range(8, 10)).max() < 0.005


@pytest.mark.parametrize(
    ("scheduler", "arguments", "message"),
    [
        (diffusers.EulerAncestralDiscreteScheduler(), {}, "adds noise"),
        (diffusers.LCMScheduler(), {}, "adds noise"),
        (diffusers.DDIMScheduler(), {"eta": 1.0}, "no eta"),
        (diffusers.DDIMScheduler(), {"num_inference_steps": 3}, "makes 3 network calls"),
        (diffusers.DDIMScheduler(), {"teacher_steps": 20}, "is for the ODE"),
        (diffusers.DDIMScheduler(), {"guidance_scale": []}, "finite numbers"),
        (diffusers.DDIMScheduler(), {"paths": None, "passes": 50}, r"needs \d+ passes"),
    ],
)
def test_a_run_that_cannot_be_reproduced_raises(scheduler, arguments, message):
    pipe, usual = small.stable_diffusion(scheduler=scheduler)
    with pytest.raises(ValueError, match=message):
        fused.calibrate(pipe, 3, **{"num_inference_steps": 8} | QUICK | usual | arguments)


@pytest.fixture(scope="module")
def service():
    torch.manual_seed(0)
    pipe, arguments = small.sdxl(height=16, width=16)
    ranged = calibrate_run(pipe, 2, 8, **arguments | {"guidance_scale": [2.0, 5.0]})
    strong = calibrate_run(pipe, 3, 8, **arguments | {"guidance_scale": 9.0})
    return pipe, arguments, [ranged, strong, fused.calibrate(pipe, 4, **QUICK, **arguments)]


@pytest.mark.parametrize(
    ("steps", "change", "calls"),
    [
        (8, {"guidance_scale": 2}, 2),
        (8, {"guidance_scale": 4.2, "height": 32, "width": 8}, 2),
        (8, {"guidance_scale": 9.5}, 3),
        (4, {}, 4),
        (8, {"guidance_scale": 6.0}, 8),
        (8, {"guidance_scale": 1.0}, 8),
        (8, {"guidance_rescale": 0.5}, 8),
        (8, {"height": 24}, 8),
        (8, {"latents": torch.ones(1, 4, 8, 8)}, 8),
        (8, {"denoising_end": 0.5}, 4),
        (8, {"timesteps": [999, 990, 980, 970, 960, 950, 940, 0]}, 8),
        (5, {}, 5),
    ],
)
def test_each_call_gets_its_plan_or_its_exact_image(service, steps, change, calls, caplog):
    pipe, arguments, plans = service
    expected = latents(fused.restore(pipe), steps, **arguments | change)
    fused.accelerate(pipe, plan=plans)
    latents(pipe, 8, **arguments)
    with calls_of(pipe.unet) as made, caplog.at_level(logging.WARNING, "sdekern"):
        x = latents(pipe, steps, **arguments | change)
    planned = calls < 4 or steps == 4
    lines = [record for record in caplog.records if record.name.startswith("sdekern")]
    assert (len(made), torch.equal(x, expected), len(lines)) == (calls, not planned, not planned)


def test_only_a_call_for_an_ode_plans_steps_raises(service):
    pipe, arguments, plans = service
    with pytest.raises(ValueError, match="guidance_scale=3, got 7"):
        latents(fused.accelerate(pipe, plan=plans), 4, **arguments | {"guidance_scale": 7.0})


def test_another_scheduler_or_network_falls_back(service):
    original, arguments, plans = service
    for change in ("scheduler", "weights"):
        pipe = copy.deepcopy(fused.accelerate(original, plan=plans[0]))
        if change == "weights":
            torch.nn.init.normal_(pipe.unet.conv_in.weight)
        else:
            pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(
                pipe.scheduler.config
            )
            fused.accelerate(pipe, plan=plans[0])
        x = latents(pipe, 8, **arguments)
        assert torch.equal(x, latents(fused.restore(pipe), 8, **arguments))


def test_a_pipeline_that_tests_its_schedulers_class_gets_its_exact_image():
    pipe, arguments = small.cogvideox("CogVideoXDPMScheduler")
    expected = latents(pipe, 5, **arguments)
    fused.accelerate(pipe, plan=fused.calibrate(pipe, 2, **QUICK, **arguments))
    for _ in range(2):
        assert torch.equal(latents(pipe, 5, **arguments), expected)
        assert latents(pipe, 2, **arguments).isfinite().all()


def end_guidance(pipe, step, timestep, tensors):
    if step == 4:
        pipe._guidance_scale = 0.0
        tensors["prompt_embeds"] = tensors["prompt_embeds"].chunk(2)[1]
    return tensors


CALLBACK = {
    "callback_on_step_end": end_guidance,
    "callback_on_step_end_tensor_inputs": ["prompt_embeds"],
}


def test_a_callback_that_counts_steps_is_calibrated_at_its_step():
    pipe, arguments = small.stable_diffusion(
        scheduler=diffusers.EulerDiscreteScheduler(), **CALLBACK
    )
    expected = latents(pipe, 12, **arguments)
    plan = calibrate_run(pipe, 5, 12, **arguments)
    assert plan.skips.loop.restarts == (5,) and 5 in plan.skips.steps
    x = latents(fused.accelerate(pipe, plan=plan), 12, **arguments)
    assert fused.get_status(pipe).last_call == (5, plan, None)
    assert (x - expected).square().mean().sqrt() < 2 * plan.calibration.fitted_error
    with pytest.raises(ValueError, match="nfe must be at least 2, got 1"):
        calibrate_run(pipe, 1, 12, **arguments)


def test_an_accelerated_pipeline_is_calibrated_against_its_unmodified_run():
    pipe, _ = mixture_pipeline(diffusers.EulerDiscreteScheduler())
    expected = calibrate_run(pipe, 3, 8)
    fused.accelerate(pipe, plan=calibrate_run(pipe, 2, 8))
    assert calibrate_run(pipe, 3, 8).steps == expected.steps
    latents(pipe, 8)
    assert fused.get_status(pipe).last_call.nfe == 2


def test_a_built_in_solver_that_wins_has_skips(monkeypatch):
    monkeypatch.setattr("sdekern.calibration.search.DEFAULT_INPUT_PERTURBATION", 1000.0)
    pipe, _ = mixture_pipeline(diffusers.EulerDiscreteScheduler())
    plan = calibrate_run(pipe, 4, 12)
    assert not plan.calibration.fit_won and plan.skips.steps == (0, 3, 6, 9)
    latents(fused.accelerate(pipe, plan=plan), 12)
    assert fused.get_status(pipe).last_call.nfe == 4


def test_tensors_of_a_run_have_scalars_with_the_same_skips():
    field, scheduler = field_model((1, 8, 8)), diffusers.DDIMScheduler(clip_sample=False)
    pipe = ToyPipeline(
        Function(lambda x, t: field.net(x, (t.expand(len(x)) + 1) / 1000)), scheduler
    )
    expected = latents(pipe, 10, batch_size=16)
    plan = calibrate_run(pipe, 3, 10, paths=24, batch_size=24, rounds=1)
    assert plan.stages and plan.skips == plan.scalars.skips
    tensor_error, scalar_error = (
        distance(latents(fused.accelerate(pipe, plan=one), 10, batch_size=16), expected)
        for one in (plan, plan.scalars)
    )
    assert tensor_error < 0.8 * scalar_error


def test_a_lora_or_another_shape_gets_the_scalars():
    peft = pytest.importorskip("peft")
    pipe, arguments = small.flux(height=16)
    plan = calibrate_run(pipe, 3, 8, **arguments)
    twin = sk.Plan(**vars(plan) | {"scalars": copy.copy(plan)})
    fused.accelerate(pipe, plan=twin)

    def get_plan(**change):
        latents(pipe, 8, **arguments | change)
        return fused.get_status(pipe).last_call.plan

    assert get_plan() is twin and get_plan(height=8, width=16) is twin.scalars
    config = peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False)
    pipe.transformer.add_adapter(config)
    assert get_plan() is twin.scalars
    pipe.transformer.disable_adapters()
    assert get_plan() is twin


def test_several_plans_are_saved_with_their_pipeline(service, tmp_path):
    pipe, arguments, plans = service
    plans = [replace(plan, skips=None) for plan in plans]  # as in files of version 4
    for chosen in (plans, plans[:2]):
        fused.accelerate(pipe, plan=chosen).scheduler.save_pretrained(tmp_path)
        loaded = fused.PlanScheduler.from_pretrained(tmp_path)
        assert [one.calibration for one in loaded.plans] == [one.calibration for one in chosen]
    expected, pipe.scheduler = latents(pipe, 8, **arguments), loaded
    assert torch.equal(latents(pipe, 8, **arguments), expected)


def measure_version_4_file():
    """The error of each sample, and the one that the file reports."""
    plan = sk.load_plan(Path(__file__).parents[2] / "plan" / "run_version_4.json")
    pipe, _ = mixture_pipeline(diffusers.DDIMScheduler(clip_sample_range=1.5))
    expected = latents(pipe, 12, batch_size=16)
    with calls_of(pipe.unet) as calls:
        actual = latents(fused.accelerate(pipe, plan=plan), 12, batch_size=16)
    assert len(calls) == 3
    return (actual - expected).flatten(1).square().mean(1).sqrt(), plan.calibration.fitted_error


def test_a_version_4_file_reproduces_its_run():
    errors, reported = measure_version_4_file()
    assert errors.median() < reported


@pytest.mark.xfail(
    strict=True,
    reason="The RMS is 0.294 for a bound of 0.126: 2 of the 16 samples of the mixture change mode, "
    "which none did of the few that the stored report was measured on.",
)
def test_a_version_4_file_has_at_most_twice_its_reported_rms_error():
    errors, reported = measure_version_4_file()
    assert errors.square().mean().sqrt() < 2 * reported


@pytest.mark.slow
@pytest.mark.skipif(not DIGITS.exists(), reason="needs a trained transformer")
def test_seven_calls_reproduce_twenty_eight_within_the_reported_error():
    from benchmarks.fewstep.pipeline_cases import digits

    case = digits(SimpleNamespace(digits=DIGITS))
    pipe, own = case.pipe, latents(case.pipe, 28, **case.unseen)
    with calls_of(pipe.transformer) as batches:
        plan = fused.calibrate(
            pipe, 7, num_inference_steps=28, seed=0, batch_size=16, progress=False, **case.seen
        )
    actual = latents(fused.accelerate(pipe, plan=plan), 28, **case.unseen)
    error, record = (actual - own).flatten(1).square().mean(1).sqrt().mean(), plan.calibration
    assert error < min(0.03, 1.5 * record.fitted_error)
    assert sum(batches) // 2 <= 1000 and record.held_out >= 8
