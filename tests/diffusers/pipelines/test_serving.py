"""A call under a plan with skips is close to the unmodified one, or says why it fell back."""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.diffusers import small_pipelines as small
from tests.diffusers.pipelines.learning import (
    NFE,
    STEP_COUNT,
    build_mixture_pipeline,
    build_smooth_pipeline,
    get_last_call,
    learn_plan,
)
from tests.diffusers.pipelines.test_calibrate_pipelines import calls_of
from tests.diffusers.small_pipelines import Function, ToyPipeline, latents
from tests.diffusers.support import diffusers, distance, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

TOLERANCE = 0.01


@pytest.fixture(scope="module")
def trained():
    pipe, arguments = build_smooth_pipeline(small.sd3)
    arguments |= {
        name: torch.randn(2, *x.shape[1:]) for name, x in arguments.items() if "embeds" in name
    }
    return pipe, arguments, fused.get_status(learn_plan(pipe, arguments)).plans[0]


@pytest.fixture
def service(trained):
    """The unmodified pipeline, a copy with a stored plan, and the arguments of a covered call."""
    pipe, arguments, plan = trained
    return copy.deepcopy(pipe), fused.accelerate(copy.deepcopy(pipe), plan=plan), arguments


def make_callback(step, edit, *names):
    def callback(pipe, index, timestep, tensors):
        if index == step:
            edit(pipe, tensors)
        return tensors

    inputs = ["latents", *names]
    return {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": inputs}


def make_latent_edit(function):
    return lambda pipe, tensors: tensors.update(latents=function(tensors["latents"]))


def end_guidance(pipe, tensors):
    pipe._guidance_scale = 1.0
    for name in ("prompt_embeds", "pooled_prompt_embeds"):
        tensors[name] = tensors[name].chunk(2)[1]


EDITS = {
    "scaled latents": (make_latent_edit(lambda x: 0.9 * x), "latents were changed"),
    "one element": (lambda _, tensors: tensors["latents"].data[0, 0, 0, 0].add_(3), "latents"),
    "resampled batch": (make_latent_edit(lambda x: x[[1, 1]]), "latents were changed"),
    "no guidance": (end_guidance, "changed at step"),
    "other guidance": (lambda pipe, _: setattr(pipe, "_guidance_scale", 9.0), "guidance"),
    "other prompt": (lambda _, tensors: tensors["prompt_embeds"].data.neg_(), "encoder_hidden"),
}


@pytest.mark.parametrize("step", [0, 4, 5, 10])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_by_a_callback_ends_the_plan(service, name, step, caplog):
    pipe, accelerated, arguments = service
    edit, reason = EDITS[name]
    arguments = arguments | make_callback(step, edit, "prompt_embeds", "pooled_prompt_embeds")
    expected = latents(pipe, STEP_COUNT, **arguments)
    with caplog.at_level(logging.WARNING, "sdekern"):
        assert distance(latents(accelerated, STEP_COUNT, **arguments), expected) < TOLERANCE
    assert reason in get_last_call(accelerated).fallback_reason
    assert caplog.text.count(get_last_call(accelerated).fallback_reason) == 1


def test_a_callback_sees_every_step_and_nearly_the_same_latents(service):
    trajectories = []
    for pipe in service[:2]:
        trajectories.append([])

        def callback(pipe, index, timestep, tensors):
            trajectories[-1].append(tensors["latents"])
            return tensors

        latents(pipe, STEP_COUNT, **service[2], callback_on_step_end=callback)
    assert get_last_call(service[1])[::2] == (NFE, None)
    assert max(distance(*pair) for pair in zip(*trajectories, strict=True)) < 0.03


@pytest.mark.parametrize(
    ("change", "restarts"),
    [
        (make_callback(4, end_guidance, "prompt_embeds", "pooled_prompt_embeds"), (5,)),
        (make_callback(4, EDITS["other guidance"][0]), (5,)),
        ({"skip_guidance_layers": [0], "skip_layer_guidance_stop": 0.5}, (1, 6)),
    ],
    ids=["cutoff", "other scale", "skip-layer guidance"],
)
def test_a_change_that_every_call_makes_is_learned(service, change, restarts):
    pipe, _, arguments = service
    accelerated = learn_plan(pipe, arguments | change)
    actual = latents(accelerated, STEP_COUNT, **arguments | change)
    assert distance(actual, latents(pipe, STEP_COUNT, **arguments | change)) < TOLERANCE
    status = get_last_call(accelerated)
    assert (status.nfe, status.plan.skips.loop.restarts) == (NFE, restarts)
    actual = latents(accelerated, STEP_COUNT, **arguments)
    assert distance(actual, latents(pipe, STEP_COUNT, **arguments)) < TOLERANCE
    assert get_last_call(accelerated).fallback_reason


def test_an_edit_during_inpainting_ends_the_plan():
    pipe, arguments = build_smooth_pipeline(small.BUILDERS["sd3 inpaint"])
    accelerated = learn_plan(pipe, arguments)
    arguments |= make_callback(6, make_latent_edit(lambda x: 0.8 * x))
    expected = latents(pipe, STEP_COUNT, **arguments)
    assert distance(latents(accelerated, STEP_COUNT, **arguments), expected) < TOLERANCE
    assert "before step 7" in get_last_call(accelerated).fallback_reason


def test_inpainting_in_bfloat16_is_served():
    pipe, arguments = build_smooth_pipeline(small.in_bfloat16, small.BUILDERS["sd3 inpaint"])
    accelerated = learn_plan(pipe, arguments, nfe=8, step_count=40)
    actual, expected = (latents(one, 40, **arguments).float() for one in (accelerated, pipe))
    assert get_last_call(accelerated)[::2] == (8, None)
    assert distance(actual, expected) < 0.02


def test_each_request_may_have_a_pipeline_and_a_scheduler_of_its_own(service):
    pipe, accelerated, arguments = service
    expected = latents(accelerated, STEP_COUNT, **arguments)
    latents(accelerated, 5, **arguments)
    original = accelerated.scheduler
    for scheduler in (original.from_config(original.config), copy.copy(original)):
        request = type(pipe).from_pipe(accelerated, scheduler=scheduler)
        assert type(request.scheduler) is type(pipe.scheduler)
        assert torch.equal(latents(request, STEP_COUNT, **arguments), expected)
        assert get_last_call(accelerated).nfe == NFE
    assert torch.equal(latents(copy.deepcopy(accelerated), STEP_COUNT, **arguments), expected)


def test_threads_share_a_pipeline_and_have_a_status_each():
    pipe = build_mixture_pipeline(diffusers.DDIMScheduler(clip_sample=False))
    expected = [latents(pipe, 20, seed) for seed in range(24)]
    fused.accelerate(pipe, nfe=8)

    def serve(seed):
        return latents(pipe, 20, seed), get_last_call(pipe)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(serve, range(24)))
    assert get_last_call(pipe) is None
    assert 4 <= sum(status.plan is None for _, status in results) < 16
    for seed, (actual, status) in enumerate(results):
        assert torch.equal(actual, latents(pipe, 20, seed) if status.plan else expected[seed])


def shift_timesteps(pipe):
    set_timesteps = pipe.scheduler.set_timesteps

    def shifted(*args, **kwargs):
        set_timesteps(*args, **kwargs)
        pipe.scheduler.timesteps -= 2

    pipe.scheduler.set_timesteps = shifted


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda pipe: pipe.scheduler.set_shift(7), "timesteps"),
        (lambda pipe: pipe.scheduler.register_to_config(shift_terminal=0.2), "timesteps"),
        (shift_timesteps, "timesteps"),
        (lambda pipe: torch.nn.init.normal_(pipe.transformer.proj_out.weight.data), "weights"),
    ],
)
def test_a_changed_pipeline_gives_its_exact_result(service, change, reason):
    results = []
    for pipe in service[:2]:
        torch.manual_seed(0)
        change(pipe)
        results.append(latents(pipe, STEP_COUNT, **service[2]))
    assert torch.equal(*results)
    assert get_last_call(service[1])[:2] == (STEP_COUNT, None)
    assert reason in get_last_call(service[1]).fallback_reason


def test_guidance_is_measured_where_no_argument_shows_it():
    class Guided(ToyPipeline):
        weight = 3.0

        def __call__(self, num_inference_steps, generator, output_type=None):
            self.scheduler.set_timesteps(num_inference_steps)
            x = torch.randn(1, 64, generator=generator)
            for t in self.scheduler.timesteps:
                guided = torch.lerp(self.unet(x, t), self.unet(x + 1, t), self.weight)
                x = self.scheduler.step(guided, t, x).prev_sample
            return (x,)

    pipe = Guided(Function(lambda x, t: x.sin()), diffusers.FlowMatchEulerDiscreteScheduler())
    accelerated = learn_plan(pipe, {})
    pipe.weight = accelerated.weight = 20.0
    assert torch.equal(latents(accelerated, STEP_COUNT), latents(pipe, STEP_COUNT))
    assert "up to 3, but step 0 has 20" in get_last_call(accelerated).fallback_reason


def test_a_hand_written_loop_runs_in_full():
    pipe = build_mixture_pipeline(diffusers.DDIMScheduler())
    accelerated = learn_plan(pipe, {})
    accelerated.scheduler.set_timesteps(STEP_COUNT)
    x = torch.randn(1, 1, 8, 8)
    with calls_of(accelerated.unet) as calls:
        for t in accelerated.scheduler.timesteps:
            x = accelerated.scheduler.step(accelerated.unet(x, t), t, x).prev_sample
    assert len(calls) == STEP_COUNT
    assert "outside a pipeline" in get_last_call(accelerated).fallback_reason


def test_a_cache_that_is_enabled_later_runs_alone():
    pipe, arguments = build_smooth_pipeline(small.flux)
    pipe.transformer.transformer_blocks.append(
        copy.deepcopy(pipe.transformer.transformer_blocks[0])
    )
    accelerated = learn_plan(pipe, arguments)
    for one in (pipe, accelerated):
        one.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))
    assert torch.equal(*(latents(one, STEP_COUNT, **arguments) for one in (pipe, accelerated)))
    assert "disable_cache" in get_last_call(accelerated).fallback_reason


@pytest.mark.parametrize(
    ("builder", "arguments", "reason"),
    [
        (lambda: small.stable_diffusion(scheduler=diffusers.LCMScheduler()), {}, "distilled"),
        (small.BUILDERS["cogvideox dpm"], {}, "further tensors"),
        (small.sdxl, {"denoising_end": 0.6}, "denoising_end"),
        (small.sdxl, make_callback(3, make_latent_edit(torch.neg)), "latents were changed"),
    ],
)
def test_a_run_that_cannot_be_learned_stays_exact(builder, arguments, reason):
    pipe, common = build_smooth_pipeline(builder)
    accelerated = learn_plan(pipe, common | arguments)
    assert torch.equal(*(latents(p, STEP_COUNT, **common | arguments) for p in (pipe, accelerated)))
    assert reason in get_last_call(accelerated).fallback_reason
    assert not fused.get_status(accelerated).plans


def test_a_scheduler_that_secretly_adds_noise_is_not_learned():
    class Noisy(diffusers.DDIMScheduler):
        def step(self, model_output, timestep, sample):
            return super().step(model_output, timestep, sample, eta=1.0)

    accelerated = learn_plan(build_mixture_pipeline(Noisy(clip_sample=False)), {"batch_size": 4})
    assert "not a weighted sum" in get_last_call(accelerated).fallback_reason
    assert not fused.get_status(accelerated).plans


def compile_by_wrapping(pipe):
    pipe.unet = torch.compile(pipe.unet, backend="eager", fullgraph=True)


def compile_in_place(pipe):
    pipe.unet.compile(backend="eager", fullgraph=True)


@pytest.mark.parametrize("compiles_first", [False, True])
@pytest.mark.parametrize("compile_denoiser", [compile_by_wrapping, compile_in_place])
def test_a_compiled_denoiser_is_skipped(compile_denoiser, compiles_first):
    pipe = ToyPipeline(Function(lambda x, t: (x + t / 500).sin()), diffusers.DDIMScheduler())
    expected = latents(learn_plan(pipe, {}), STEP_COUNT)
    setups = [lambda pipe: fused.accelerate(pipe, nfe=NFE, recorded_samples=1), compile_denoiser]
    for set_up in setups[:: -1 if compiles_first else 1]:
        set_up(pipe)
    latents(pipe, STEP_COUNT, seed=100)
    assert torch.equal(latents(pipe, STEP_COUNT), expected)
    assert get_last_call(pipe).nfe == NFE


def test_inference_mode_and_fused_schedulers_keep_the_plan(service):
    _, accelerated, arguments = service
    expected = latents(accelerated, STEP_COUNT, **arguments)
    with torch.inference_mode():
        assert torch.equal(latents(accelerated, STEP_COUNT, **arguments), expected)
    actual = latents(fused.accelerate(accelerated), STEP_COUNT, **arguments)
    assert get_last_call(accelerated).nfe == NFE
    assert distance(actual, expected) < 1e-5


def test_restore_removes_every_attribute(service):
    pipe, accelerated, arguments = service
    latents(accelerated, STEP_COUNT, **arguments)
    assert vars(fused.restore(accelerated).transformer).keys() == vars(pipe.transformer).keys()
    assert fused.get_status(accelerated) == (None, [])
