"""`PlanScheduler` under what servers and callbacks do to a pipeline."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module

import pytest
import torch

import sdekern as sk
from sdekern.diffusers.pipelines.call import get_current_call, get_scheduler_setting
from sdekern.diffusers.pipelines.status import get_last_call
from sdekern.plan.calibration import Calibration
from tests.diffusers import small_pipelines as small
from tests.diffusers.small_pipelines import Function, ToyPipeline, latents
from tests.diffusers.support import diffusers, distance, fused, network, seeded

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

NFE = 4
STEPS = 8
FLOW_UNIPC = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}


def create_solver_plan(scheduler, solver=None):
    is_flow = not hasattr(scheduler, "betas") or scheduler.config.get("use_flow_sigmas")
    process = sk.Flow() if is_flow else sk.DiscreteVP(scheduler.betas)
    levels = sk.grids.levels_of(process, "uniform", NFE)
    return (solver or sk.solvers.UniPC()).plan(process, "velocity" if is_flow else "eps", levels)


def install_plan(pipe, arguments, steps=STEPS, check=True):
    """Install a plan with the record of this call: for a run as in version 4, or for the ODE."""
    scheduler, fields = pipe.scheduler, {}
    set_timesteps = scheduler.set_timesteps

    def record_settings(*args, **kwargs):
        fields["settings"] = get_current_call().settings
        return set_timesteps(*args, **kwargs)

    record_settings.__wrapped__ = set_timesteps
    scheduler.set_timesteps = record_settings
    shape = tuple(latents(pipe, steps or NFE, **arguments).shape[1:])
    del scheduler.set_timesteps
    if steps:
        fields["settings"]["scheduler"] = get_scheduler_setting(scheduler)
        fields |= {"num_inference_steps": steps, "timesteps": tuple(scheduler.timesteps.tolist())}
    record = Calibration(shape, arguments.get("guidance_scale", 1.0), 0.0, 0, 0, "", 0, **fields)
    plan = replace(create_solver_plan(scheduler), calibration=record)
    pipe.scheduler = fused.PlanScheduler(plan, scheduler, check=check)
    return plan


def create_toy(scheduler, function=network):
    unet = Function(function)
    unet.dtype, unet.device = torch.float32, torch.device("cpu")  # `from_pipe` reads these
    return ToyPipeline(unet, scheduler)


def assert_falls_back(pipe, reason, steps=STEPS, **arguments):
    actual = latents(pipe, steps, **arguments)
    status = get_last_call(pipe)
    assert (status.nfe, status.plan) == (len(pipe.scheduler.timesteps), None)
    assert reason in status.fallback_reason
    unmodified = copy.copy(pipe)
    vars(unmodified)["scheduler"] = pipe.scheduler.replaced
    assert torch.equal(actual, latents(unmodified, steps, **arguments))


COPIERS = {
    "from_config": lambda scheduler: scheduler.from_config(scheduler.config),
    "from_config of a dict": lambda scheduler: scheduler.from_config(dict(scheduler.config)),
    "from_config of the class": lambda scheduler: type(scheduler).from_config(scheduler.config),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda scheduler: pickle.loads(pickle.dumps(scheduler)),
}


@pytest.mark.parametrize("last_steps", [None, STEPS, 5], ids=["new", "plan", "fallback"])
@pytest.mark.parametrize("name", COPIERS)
def test_a_scheduler_for_each_request_keeps_the_plan(name, last_steps):
    pipe = create_toy(diffusers.EulerDiscreteScheduler())
    plan = install_plan(pipe, {})
    expected = latents(copy.deepcopy(pipe), STEPS)
    if last_steps:
        latents(pipe, last_steps)
    request = ToyPipeline.from_pipe(pipe, scheduler=COPIERS[name](pipe.scheduler))
    assert request.scheduler.replaced is not pipe.scheduler.replaced
    assert torch.equal(latents(request, STEPS), expected)
    assert get_last_call(request) == (NFE, request.scheduler.plans[0], None)
    assert name == "pickle" or request.scheduler.plans == [plan]
    assert_falls_back(request, "num_inference_steps=8, got 6", steps=6)


def test_from_config_passes_its_keywords_to_the_original_scheduler():
    pipe = create_toy(diffusers.DDIMScheduler())
    install_plan(pipe, {})
    scheduler, unused = pipe.scheduler.from_config(
        pipe.scheduler.config, return_unused_kwargs=True, prediction_type="v_prediction", other=1
    )
    assert unused["other"] == 1
    assert_falls_back(create_toy(scheduler), "prediction type")
    with pytest.raises(TypeError, match="config holds no plan"):
        fused.PlanScheduler.from_config(dict(pipe.scheduler.config))


@pytest.mark.parametrize("last_steps", [STEPS, 5], ids=["plan", "fallback"])
@pytest.mark.parametrize(
    ("scheduler", "edit", "reason"),
    [
        ("flow", lambda scheduler: scheduler.set_shift(7), "other timesteps"),
        ("unipc", lambda scheduler: scheduler.register_to_config(flow_shift=12), "other timesteps"),
        ("unipc", lambda scheduler: setattr(scheduler.config, "flow_shift", 12), "other timesteps"),
        ("ddim", lambda scheduler: setattr(scheduler.config, "clip_sample", False), "clip_sample"),
        ("ddim", lambda s: setattr(s.config, "prediction_type", "sample"), "prediction type"),
    ],
)
def test_an_edit_reaches_the_original_scheduler_and_is_detected(
    scheduler, edit, reason, last_steps
):
    scheduler = {
        "flow": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        "unipc": diffusers.UniPCMultistepScheduler(**FLOW_UNIPC),
        "ddim": diffusers.DDIMScheduler(),
    }[scheduler]
    unmodified, pipe = create_toy(copy.deepcopy(scheduler)), create_toy(scheduler)
    install_plan(pipe, {})
    latents(pipe, last_steps)
    edit(pipe.scheduler)
    edit(unmodified.scheduler)
    assert torch.equal(latents(pipe, STEPS), latents(unmodified, STEPS))
    assert reason in get_last_call(pipe).fallback_reason


def test_an_ode_plan_raises_after_an_edit_of_the_clipping():
    pipe = create_toy(diffusers.DDIMScheduler())
    install_plan(pipe, {}, steps=None)
    pipe.scheduler.register_to_config(timestep_spacing="trailing")
    assert latents(pipe, NFE).isfinite().all()
    pipe.scheduler.register_to_config(clip_sample=False)
    with pytest.raises(ValueError, match="clipping changed"):
        latents(pipe, NFE)


def test_the_shift_that_dpm_solver_derives_from_mu_is_no_edit():
    scheduler = diffusers.DPMSolverMultistepScheduler(**FLOW_UNIPC, use_dynamic_shifting=True)
    expected = get_scheduler_setting(scheduler)
    scheduler.set_timesteps(4, mu=0.5)
    assert get_scheduler_setting(scheduler) == expected


@pytest.mark.parametrize("copies", [False, True], ids=["shared", "copied"])
@pytest.mark.parametrize("name", ["DDIMScheduler", "UniPCMultistepScheduler"])
def test_interleaved_threads_get_their_own_images(name, copies):
    """Every thread takes step n before any takes step n + 1. One of them falls back."""
    requests = [(STEPS, 0), (STEPS, 1), (STEPS, 2), (NFE, 3)]
    barrier = threading.Barrier(len(requests), timeout=60)

    def synchronized_network(x, t):
        if threading.current_thread() is not threading.main_thread():
            barrier.wait()
        return network(x, t)

    pipe = create_toy(getattr(diffusers, name)(), synchronized_network)
    plan = install_plan(pipe, {})

    def serve(request):
        served = copy.copy(pipe)
        if copies:
            vars(served)["scheduler"] = copy.copy(pipe.scheduler)
        return latents(served, *request), get_last_call(served).plan

    expected = [latents(pipe, *request) for request in requests]
    with ThreadPoolExecutor(len(requests)) as pool:
        images, plans = zip(*pool.map(serve, requests), strict=True)
    assert all(map(torch.equal, images, expected))
    assert plans == (plan, plan, plan, None)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_a_copy_in_mid_run_continues_independently_on_another_thread(copier):
    original = diffusers.DDIMScheduler()
    scheduler = fused.PlanScheduler(create_solver_plan(original), original)

    def take_steps(scheduler, x, indices):
        for t in scheduler.timesteps[indices]:
            x = scheduler.step(network(x, t), t, x).prev_sample
        return x

    scheduler.set_timesteps(NFE)
    x = take_steps(scheduler, torch.randn(2, 4, generator=seeded()), slice(2))
    duplicate = copier(scheduler)
    expected = take_steps(scheduler, x, slice(2, None))
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(take_steps, duplicate, x, slice(2, None)).result(), expected)


def test_a_wrapped_step_sees_every_later_call():
    pipe = create_toy(diffusers.DDIMScheduler())
    install_plan(pipe, {})
    expected = [latents(pipe, steps) for steps in (STEPS, 5)]
    step, calls = pipe.scheduler.step, []
    pipe.scheduler.step = lambda *args: calls.append(1) or step(*args)
    assert all(map(torch.equal, [latents(pipe, steps) for steps in (STEPS, 5)], expected))
    assert len(calls) == NFE + 5


def test_a_pipeline_that_tests_the_exact_scheduler_type_falls_back():
    transformer = diffusers.BriaTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=small.WIDTH,
        axes_dims_rope=[0, 4, 4],
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    components = {"vae": small.vae(shift_factor=0.0), "scheduler": scheduler}
    pipe = small.build("BriaPipeline", transformer=transformer, **components)
    arguments = small.embeddings() | {"height": 16, "width": 16, "guidance_scale": 3.0}
    plan = install_plan(pipe, arguments)
    assert_falls_back(pipe, "guidance_scale=3, got 9", **arguments | {"guidance_scale": 9.0})

    def interrupt(*_):
        raise KeyboardInterrupt

    with pipe.transformer.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        latents(pipe, STEPS, **arguments)
    assert get_last_call(pipe).plan is plan
    assert_falls_back(pipe, "got 5", steps=5, **arguments)


def end_guidance(pipe, index, timestep, tensors):
    if index == 3:
        pipe._guidance_scale = 1.01
    return tensors


@pytest.mark.parametrize(
    ("builder", "arguments"),
    [
        (small.sd3, {"callback_on_step_end": end_guidance}),
        (small.sd3, {"skip_guidance_layers": [0]}),
        (
            small.sdxl,
            {
                "callback_on_step_end": import_module("diffusers.callbacks").SDXLCFGCutoffCallback(
                    0.4
                )
            },
        ),
        (small.stable_diffusion, {"callback": lambda *_: None, "callback_steps": 1}),
        (small.with_controlnet, {"control_guidance_end": 0.7}),
    ],
)
def test_a_plan_that_shortens_the_loop_falls_back_for_what_counts_steps(builder, arguments):
    pipe, defaults = builder()
    plan = install_plan(pipe, defaults | arguments)
    assert_falls_back(pipe, f"{next(iter(arguments))} counts steps", **defaults | arguments)
    pipe.scheduler = fused.PlanScheduler(plan, pipe.scheduler, check=False)
    latents(pipe, STEPS, **defaults | arguments)
    assert get_last_call(pipe).plan is plan


@pytest.mark.parametrize(("window", "reason"), [({}, None), ({"stop": 0.5}, "guider.stop counts")])
def test_a_guider_with_a_window_counts_steps(window, reason):
    pipe = create_toy(diffusers.DDIMScheduler())
    pipe.guider = diffusers.guiders.ClassifierFreeGuidance(3.0, **window)
    install_plan(pipe, {})
    if reason:
        assert_falls_back(pipe, reason)
    else:
        latents(pipe, STEPS)
        assert get_last_call(pipe).nfe == NFE


@pytest.mark.parametrize("steps", [STEPS, None], ids=["run", "ODE"])
def test_a_cache_that_is_enabled_later_is_detected(steps):
    pipe, arguments = small.flux()
    install_plan(pipe, arguments, steps)
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    if steps:
        assert_falls_back(pipe, "transformer has a cache", **arguments)
    else:
        with pytest.raises(ValueError, match="transformer has a cache"):
            latents(pipe, NFE, **arguments)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("indices", [[2, 0, 1], [1, 1, 2]])
def test_the_history_follows_a_callback_that_resamples(indices, in_place):
    pipe, arguments = small.stable_diffusion(num_images_per_prompt=3)
    install_plan(pipe, arguments, steps=None)

    def resample(pipe, index, timestep, tensors):
        x = tensors["latents"]
        if index == 1:
            x = x.copy_(x[indices]) if in_place else x[indices]
        return {"latents": x}

    expected = latents(pipe, NFE, **arguments)[indices]
    actual = latents(pipe, NFE, **arguments, callback_on_step_end=resample)
    assert distance(actual, expected) < 1e-5


@pytest.mark.parametrize("indices", [[1], [0, 2, 2, 1]])
def test_the_history_follows_a_loop_that_changes_the_batch_size(indices):
    original = diffusers.DDIMScheduler()
    scheduler = fused.PlanScheduler(create_solver_plan(original), original)

    def run_loop(indices):
        scheduler.set_timesteps(NFE)
        x = torch.randn(3, 6, generator=seeded())
        for index, t in enumerate(scheduler.timesteps):
            x = scheduler.step(network(x, t), t, x).prev_sample
            x = x[indices] if index == 1 else x
        return x

    assert distance(run_loop(indices), run_loop([0, 1, 2])[indices]) < 1e-6


@pytest.mark.parametrize("offset", [0.1, 5.0])
def test_an_edit_between_steps_equals_the_same_edit_of_an_engine_run(offset):
    original = diffusers.FlowMatchEulerDiscreteScheduler()
    plan = create_solver_plan(original)
    model = sk.Model(lambda x, t: torch.sin(3 * t)[:, None].expand_as(x), sk.Flow(), "velocity")
    x = noise = torch.randn(3, 6, generator=seeded())
    scheduler = fused.PlanScheduler(plan, original)
    scheduler.set_timesteps(NFE)
    run = sk.Sampler(model, solver=plan).start(noise=noise)
    for index, t in enumerate(scheduler.timesteps):
        x = scheduler.step(model.net(x, t.expand(3) / 1000), t, x).prev_sample
        run.step(run.predict())
        if index == 1:
            x, run.x = x + offset, run.x + offset
    assert distance(x, run.x) < 1e-5


def test_a_loop_outside_a_pipeline_cannot_verify_guidance(caplog):
    pipe, arguments = small.sd3()
    plan = install_plan(pipe, arguments)
    original, x = pipe.scheduler.replaced, torch.zeros(1, *plan.calibration.shape)
    with pytest.raises(ValueError, match="Call set_timesteps before step"):
        pipe.scheduler.step(x, pipe.scheduler.timesteps[0], x)
    pipe.scheduler.set_timesteps(STEPS)
    assert len(pipe.scheduler.timesteps) == STEPS
    assert "outside a pipeline" in caplog.text
    unchecked = fused.PlanScheduler(plan, original, check=False)
    unchecked.set_timesteps(STEPS)
    assert len(unchecked.timesteps) == NFE
    ode = replace(plan.calibration, num_inference_steps=None, timesteps=())
    with pytest.raises(ValueError, match="outside a pipeline"):
        fused.PlanScheduler(replace(plan, calibration=ode), original).set_timesteps(NFE)


def test_a_fallback_reports_the_steps_that_ran():
    pipe, arguments = small.BUILDERS["sd3 img2img"]()
    pipe.scheduler = fused.PlanScheduler(create_solver_plan(pipe.scheduler), pipe.scheduler)
    latents(pipe, 10, **arguments)
    assert get_last_call(pipe).nfe == 6
