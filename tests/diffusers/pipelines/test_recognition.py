"""Which changes to a pipeline invalidate a plan, and which examples a plan is fitted on."""

import copy
from functools import cache

import PIL.Image
import pytest
import torch

from tests.diffusers import small_pipelines as small
from tests.diffusers.small_pipelines import QUICK, latents
from tests.diffusers.support import diffusers, distance, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
SCALARS = QUICK | {"tensors": False}
MISMATCH_MESSAGE = "was calibrated with"


@cache
def _calibrate_once(builder, nfe):
    torch.manual_seed(1)
    pipe, arguments = builder()
    return pipe, arguments, fused.calibrate(pipe, nfe, **SCALARS, **arguments)


def get_calibrated(builder, nfe=2):
    pipe, arguments, plan = _calibrate_once(builder, nfe)
    return copy.deepcopy(pipe), arguments, plan


def run_plan(pipe, plan, **arguments):
    return latents(fused.accelerate(pipe, plan=plan), plan.nfe, **arguments)


def randomize_weights(module):
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.1)


def cast_to_fp8(module):
    module.to(torch.float8_e4m3fn)


def cast_to_int8(module):
    first = next(module.parameters()).requires_grad_(False)
    first.data = first.data.to(torch.int8)


@pytest.mark.parametrize("cast", [cast_to_fp8, cast_to_int8, lambda module: module.to("meta")])
@pytest.mark.parametrize("component", ["vae", "text_encoder"])
def test_an_unreadable_component_is_not_matched_to_the_denoiser(component, cast):
    pipe, _, plan = get_calibrated(small.with_text_encoder)
    cast(getattr(pipe, component))
    fused.accelerate(pipe, plan=plan)
    randomize_weights(pipe.unet)
    with pytest.raises(ValueError, match="other weights"):
        fused.accelerate(pipe, plan=plan)


def test_a_network_that_is_stored_in_fp8_is_distinguished_from_another():
    for same in (True, False):
        pipe, arguments, plan = get_calibrated(small.sd3)
        if not same:
            randomize_weights(pipe.transformer)
        pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        if same:
            assert run_plan(pipe, plan, **arguments).isfinite().all()
        else:
            with pytest.raises(ValueError, match="other weights"):
                run_plan(pipe, plan, **arguments)


@pytest.mark.parametrize("change", ["transformer", "transformer_2", "swapped", "boundary"])
def test_each_expert_and_their_boundary_are_recognized(change):
    pipe, arguments, plan = get_calibrated(small.wan_with_experts, 4)
    assert run_plan(pipe, plan, **arguments).isfinite().all()
    if change == "swapped":
        pipe.transformer, pipe.transformer_2 = pipe.transformer_2, pipe.transformer
    elif change == "boundary":
        pipe.register_to_config(boundary_ratio=0.3)
    else:
        randomize_weights(getattr(pipe, change))
    with pytest.raises(ValueError, match=MISMATCH_MESSAGE):
        latents(pipe, plan.nfe, **arguments)


def test_a_negative_prompt_that_switches_guidance_on_is_other_guidance():
    pipe, arguments, plan = get_calibrated(small.qwen)
    assert run_plan(pipe, plan, **arguments).isfinite().all()
    negative = {f"negative_{name}": x for name, x in arguments.items() if "prompt" in name}
    with pytest.raises(ValueError, match=MISMATCH_MESSAGE):
        run_plan(pipe, plan, **arguments, **negative)


def test_true_guidance_in_flux_is_other_guidance():
    pipe, arguments, plan = get_calibrated(small.flux)
    negative = {f"negative_{name}": x for name, x in arguments.items() if "prompt" in name}
    with pytest.raises(ValueError, match=MISMATCH_MESSAGE):
        run_plan(pipe, plan, **arguments, **negative, true_cfg_scale=6.0)


def test_a_modular_pipeline_runs_a_plan_only_at_its_guidance():
    donor, arguments, plan = get_calibrated(small.flux)
    pipe = diffusers.modular_pipelines.FluxAutoBlocks().sub_blocks["denoise"].init_pipeline()
    pipe.update_components(transformer=donor.transformer, scheduler=donor.scheduler)
    fused.accelerate(pipe, plan=plan).set_progress_bar_config(disable=True)
    arguments = arguments | {"num_inference_steps": 2, "output": "latents"}
    arguments["latents"], pipe.vae = torch.randn(1, *plan.calibration.shape), donor.vae
    assert pipe(**arguments).isfinite().all()
    with pytest.raises(ValueError, match=MISMATCH_MESSAGE):
        pipe(**arguments | {"guidance_scale": 9.0})


def test_references_for_one_sample_must_be_nested():
    pipe, arguments = small.flux2()
    images = [PIL.Image.new("RGB", (64, 64), color) for color in ("red", "blue")]
    with pytest.raises(ValueError, match="nest them"):
        fused.calibrate(pipe, 2, **SCALARS, **arguments, image=images)
    tokens = set()
    pipe.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: tokens.add(kwargs["hidden_states"].shape[1]), with_kwargs=True
    )
    plan = fused.calibrate(pipe, 2, **SCALARS | {"batch_size": 1}, **arguments, image=[images])
    assert run_plan(pipe, plan, **arguments, image=images).isfinite().all()
    assert len(tokens) == 1


def offload_to_disk(level):
    blocks = {"num_blocks_per_group": 1} if level == "block_level" else {}
    return lambda pipe, directory: pipe.transformer.enable_group_offload(
        torch.device("cpu"), offload_type=level, offload_to_disk_path=str(directory), **blocks
    )


def offload_by_accelerate(pipe, directory):
    for name in ("vae", "transformer"):
        offload = pytest.importorskip("accelerate").disk_offload
        offload(getattr(pipe, name), directory / name, torch.device("cpu"))


@pytest.mark.parametrize(
    "offload",
    [offload_to_disk("block_level"), offload_to_disk("leaf_level"), offload_by_accelerate],
)
def test_offloaded_weights_are_recognized(offload, tmp_path):
    pipe, arguments, plan = get_calibrated(small.sd3)
    expected = run_plan(pipe, plan, **arguments)
    offload(pipe, tmp_path / "same")
    for _ in range(2):
        assert distance(run_plan(pipe, plan, **arguments), expected) < 1e-5
    other = get_calibrated(small.sd3)[0]
    randomize_weights(other.transformer)
    offload(other, tmp_path / "other")
    with pytest.raises(ValueError, match="other weights"):
        run_plan(other, plan, **arguments)


def test_a_plan_that_was_fitted_under_offloading_runs_without(tmp_path):
    pipe, arguments, _ = get_calibrated(small.sd3)
    offload_to_disk("block_level")(pipe, tmp_path)
    plan = fused.calibrate(pipe, 2, **SCALARS, **arguments)
    assert run_plan(get_calibrated(small.sd3)[0], plan, **arguments).isfinite().all()


@pytest.mark.parametrize(
    ("builder", "callback"),
    [(small.stable_diffusion, "SDCFGCutoffCallback"), (small.sdxl, "SDXLCFGCutoffCallback")],
)
def test_guidance_that_is_cut_off_is_calibrated(builder, callback):
    pipe, arguments = builder()
    cutoff = {"callback_on_step_end": getattr(diffusers.callbacks, callback)(0.4)}
    plan = fused.calibrate(pipe, 3, **SCALARS | {"batch_size": None}, **arguments, **cutoff)
    assert run_plan(pipe, plan, **arguments, **cutoff).isfinite().all()
    with pytest.raises(ValueError, match=MISMATCH_MESSAGE):
        run_plan(pipe, plan, **arguments)


def test_the_order_and_repeats_of_prompts_do_not_matter():
    pipe, arguments = small.with_text_encoder()
    subjects = ["a cat", "a dog", "a hen", "a fox"]
    first, second = (
        fused.calibrate(pipe, 2, **SCALARS, **arguments | {"prompt": prompts})
        for prompts in (sorted(subjects * 5), subjects[::-1])
    )
    assert first.steps == second.steps
