"""The comparison of a pipeline call's settings with those of a plan."""

import dataclasses
import inspect
from types import SimpleNamespace

import pytest
import torch

from sdekern.diffusers.pipelines.call import (
    PipelineCall,
    find_cache,
    get_current_call,
    get_scheduler_setting,
)
from sdekern.plan.calibration import Calibration
from tests.diffusers import small_pipelines as small
from tests.diffusers.support import NAMES, create_scheduler_pair, diffusers, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

GUIDED = {"guidance_scale": 3.0}
SKIP_LAYER = {"skip_layer_guidance_scale": 2.8, "skip_guidance_layers": None}


def find_difference(calibrated, called, **fields):
    """The difference between a plan that was calibrated on one call, and another call."""
    pipe, scheduler = SimpleNamespace(), fields.pop("scheduler", diffusers.DDIMScheduler())
    fields = {"settings": PipelineCall(pipe, calibrated).settings} | fields
    record = Calibration((4,), calibrated.get("guidance_scale", 1.0), 0.0, 0, 0.0, "", 0.0)
    plan = SimpleNamespace(calibration=dataclasses.replace(record, **fields))
    call = PipelineCall(None, {}) if called is None else PipelineCall(pipe, called)
    return call.find_difference(plan, scheduler, strict=True)


@pytest.mark.parametrize(
    "guidance",
    [
        {"pag_scale": 10},
        {"pag_scale": 1},
        {"sag_scale": 0.75},
        {"skip_guidance_layers": [0]},
        {"do_true_cfg": True},
        {"use_dynamic_cfg": True},
        {"image_guidance_scale": 1.5},
    ],
)
def test_active_guidance_on_one_side_only_is_a_difference(guidance):
    (name,) = guidance
    assert name in find_difference(GUIDED, GUIDED | guidance)
    assert name in find_difference(GUIDED | guidance, GUIDED)
    assert find_difference(GUIDED | guidance, GUIDED | guidance) is None


@pytest.mark.parametrize(
    "inactive",
    [
        {"pag_scale": 0.0, "pag_adaptive_scale": 0.0},
        SKIP_LAYER,
        {"true_cfg_scale": 4.0, "do_true_cfg": False},
        {"control_guidance_start": [0.0], "control_guidance_end": [1.0]},
        {"decode_noise_scale": 0.025},
    ],
)
def test_inactive_guidance_is_no_difference(inactive):
    assert find_difference(GUIDED, GUIDED | inactive) is None
    assert find_difference(GUIDED | inactive, GUIDED) is None


def test_settings_of_older_plan_files_match_the_same_call():
    call = GUIDED | {"controlnet_conditioning_scale": 0.5, "guess_mode": True, "pag_scale": 2.0}
    assert find_difference(GUIDED, call, settings=GUIDED | {"pag_scale": 2.0}) is None


def create_guiders():
    guiders = diffusers.guiders
    yield guiders.ClassifierFreeGuidance(3.0, start=0.1)
    yield guiders.SkipLayerGuidance(skip_layer_guidance_layers=[1])
    yield guiders.PerturbedAttentionGuidance(perturbed_guidance_layers=1)
    yield guiders.SmoothedEnergyGuidance(seg_guidance_layers=[1])
    yield guiders.AutoGuidance(auto_guidance_layers=1, dropout=0.1)
    yield guiders.AdaptiveProjectedGuidance(adaptive_projected_guidance_momentum=-0.5)
    yield guiders.ClassifierFreeZeroStarGuidance()


def test_an_unedited_guider_has_the_setting_of_its_config():
    def encode(value):
        if isinstance(value, list | tuple):
            return list(map(encode, value))
        return float(value) if isinstance(value, int | float) else None

    for guider in create_guiders():
        stored = {name: encode(value) for name, value in guider.config.items() if name[0] != "_"}
        stored |= {"class": type(guider).__name__, "enabled": True}
        assert PipelineCall(None, {"guider": guider}).settings["guider"] == stored


def test_an_edited_attribute_of_a_guider_is_a_difference():
    for guider in create_guiders():
        attributes = ["guidance_scale", "_stop", "skip_layer_guidance_scale"]
        for name in vars(guider).keys() & attributes:
            settings = PipelineCall(None, {"guider": guider}).settings
            assert find_difference({}, {"guider": guider}, settings=settings) is None
            setattr(guider, name, 0.7)
            assert "guider" in find_difference({}, {"guider": guider}, settings=settings)


def test_only_the_standard_guider_equals_the_guidance_of_an_ordinary_pipeline():
    guider = diffusers.guiders.ClassifierFreeGuidance(3.0)
    assert find_difference(GUIDED, {"guider": guider}) is None
    assert find_difference({"guider": guider}, GUIDED) is None
    assert "guidance_scale=1, got 3" in find_difference({}, {"guider": guider})
    for other in create_guiders():
        other.guidance_scale = 3.0
        assert find_difference(GUIDED, {"guider": other})
    guider.disable()
    assert "guidance_scale=3, got 1" in find_difference(GUIDED, {"guider": guider})


def test_guidance_cannot_be_verified_outside_a_pipeline():
    assert "outside a pipeline" in find_difference(GUIDED, None)
    assert find_difference({}, None) is None


@pytest.mark.parametrize("offset", [-1, 5, 60])
def test_timesteps_that_differ_by_a_constant_are_a_difference(offset):
    scheduler = diffusers.DDIMScheduler()
    scheduler.set_timesteps(10)
    timesteps = scheduler.timesteps.tolist()
    assert find_difference({}, {}, scheduler=scheduler, timesteps=timesteps) is None
    shifted = [t + offset for t in timesteps]
    assert "other timesteps" in find_difference({}, {}, scheduler=scheduler, timesteps=shifted)


@pytest.mark.parametrize("side", ["height", "width"])
def test_the_reason_names_the_side_that_differs(side):
    size = {"height": 32, "width": 32}
    assert f"{side}=32, got 64" in find_difference(size, size | {side: 64})
    assert find_difference(size, {"height": 16, "width": 64}) is None


@pytest.mark.parametrize("name", NAMES)
def test_a_fused_scheduler_has_the_setting_of_its_base_class(name):
    base, swapped = create_scheduler_pair(name, num_train_timesteps=500)
    constructed = getattr(fused, name).from_config(base.config)
    assert get_scheduler_setting(base)["num_train_timesteps"] == 500
    assert (
        get_scheduler_setting(base)
        == get_scheduler_setting(swapped)
        == get_scheduler_setting(constructed)
    )


def test_an_assignment_to_the_config_changes_the_scheduler_setting():
    scheduler = diffusers.DDIMScheduler()
    scheduler.config.clip_sample = False
    expected = get_scheduler_setting(diffusers.DDIMScheduler(clip_sample=False))
    assert get_scheduler_setting(scheduler) == expected


def test_the_call_holds_the_frame_of_the_innermost_pipeline():
    class Pipeline(small.ToyPipeline):
        def __call__(self, guidance_scale):
            return get_current_call(), inspect.currentframe()

    call, frame = Pipeline(torch.nn.Identity(), diffusers.DDIMScheduler())(2)
    assert call.frame is frame
    assert call.settings["guidance_scale"] == 2
    assert get_current_call() is None


def test_find_cache_names_the_component():
    pipe, _ = small.flux()
    assert find_cache(pipe) is None
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    assert find_cache(pipe) == "transformer"
    pipe.transformer.disable_cache()
    assert find_cache(pipe) is None
