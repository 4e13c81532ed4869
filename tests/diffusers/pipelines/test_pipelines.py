"""The schedulers inside real pipelines, most of them with tiny random weights."""

import json
from functools import cache, wraps

import pytest
import torch

import sdekern as sk
from tests.diffusers.small_pipelines import cogvideox, flux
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
    HEUN,
    LCM,
    PNDM,
    UNIPC,
    diffusers,
    distance,
    fused,
    seeded,
)
from tests.support import CIFAR_MODEL

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SD_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
IMAGE = torch.rand(1, 3, 8, 8, generator=seeded(2))


@cache
def vae(**config):
    blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    return diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4, **blocks, **config)


@cache
def conditional_unet(**config):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **BLOCKS,
        **config,
    )


def prompt(*names):
    shapes = {"prompt_embeds": (1, 3, 8), "pooled_prompt_embeds": (1, 8)}
    return {
        prefix + name: torch.randn(shapes[name])
        for name in ("prompt_embeds", *names)
        for prefix in ("", "negative_")
    }


def stable_diffusion(kind, name):
    config = SD_SCHEDULE | {"steps_offset": 1, "clip_sample": False, "skip_prk_steps": True}
    scheduler = getattr(diffusers, name).from_config(config)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    parts = {"vae": vae(), "unet": conditional_unet(), "scheduler": scheduler}
    return kind(**parts, **absent, requires_safety_checker=False)


def pixel_pipeline(kind=None):
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(sample_size=8, **blocks, **BLOCKS)
    return (kind or diffusers.DDPMPipeline)(unet, diffusers.DDPMScheduler())


def images(pipe, steps=4, output_type="np", **arguments):
    pipe.set_progress_bar_config(disable=True)
    output = pipe(
        num_inference_steps=steps, generator=seeded(), output_type=output_type, **arguments
    )
    return torch.as_tensor(output[0])


def assert_same_image(pipe, tolerance=1e-4, **arguments):
    expected, stock_class = images(pipe, **arguments), type(pipe.scheduler)
    assert fused.accelerate(pipe) is pipe
    assert type(pipe.scheduler) is getattr(fused, stock_class.__name__)
    assert expected.std() > 0.01
    assert distance(images(pipe, **arguments), expected) < tolerance


@pytest.mark.parametrize("name", [DDIM, DDPM, EULER, ANCESTRAL, HEUN, DPM, UNIPC, PNDM, LCM])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("StableDiffusionPipeline", {"eta": 0.5}),
        ("StableDiffusionImg2ImgPipeline", {"image": IMAGE, "strength": 0.75}),
        (
            "StableDiffusionInpaintPipeline",
            {"image": IMAGE, "mask_image": IMAGE[:, :1].round(), "strength": 0.75},
        ),
    ],
)
def test_stable_diffusion(name, kind, arguments):
    assert_same_image(stable_diffusion(getattr(diffusers, kind), name), **prompt(), **arguments)


def test_pndm_with_its_runge_kutta_start():
    pipe = stable_diffusion(diffusers.StableDiffusionPipeline, PNDM)
    pipe.scheduler = diffusers.PNDMScheduler(**SD_SCHEDULE)
    assert_same_image(pipe, steps=6, **prompt())


@pytest.mark.parametrize("arguments", [{}, {"image": IMAGE, "strength": 0.6}])
def test_latent_consistency(arguments):
    parts = stable_diffusion(diffusers.StableDiffusionPipeline, LCM).components
    kind = getattr(diffusers, f"LatentConsistencyModel{'Img2Img' * bool(arguments)}Pipeline")
    parts |= {"unet": conditional_unet(time_cond_proj_dim=8), "requires_safety_checker": False}
    assert_same_image(kind(**parts), prompt_embeds=torch.randn(1, 3, 8), **arguments)


@pytest.mark.parametrize("name", [COG_DDIM, COG_DPM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cogvideox(name, dtype):
    """Six steps do not divide the schedule, so stock's stride misses the trailing grid."""
    pipe, arguments = cogvideox(name)
    pipe.transformer.to(dtype)
    arguments |= {key: value.to(dtype) for key, value in arguments.items() if "embeds" in key}
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    assert_same_image(pipe, tolerance, steps=6, output_type="latent", **arguments)


@pytest.mark.parametrize("name", [EULER, EDM_DPM, EDM_EULER])
@pytest.mark.parametrize("arguments", [{}, {"image": IMAGE, "strength": 0.75}])
def test_stable_diffusion_xl(name, arguments):
    unet = conditional_unet(
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=20,
    )
    scheduler = getattr(diffusers, name).from_config({"timestep_spacing": "leading", **SD_SCHEDULE})
    kind = getattr(diffusers, f"StableDiffusionXL{'Img2Img' * bool(arguments)}Pipeline")
    pipe = kind(vae(), None, None, None, None, unet, scheduler)
    assert_same_image(pipe, **prompt("pooled_prompt_embeds"), **arguments)


def test_flux():
    pipe, arguments = flux()
    assert_same_image(pipe, **arguments)


def test_ddim_pipeline():
    assert_same_image(pixel_pipeline(diffusers.DDIMPipeline), eta=0.5)


@pytest.mark.slow
def test_cifar():
    try:
        pipe = diffusers.DDPMPipeline.from_pretrained(CIFAR_MODEL)
    except OSError as error:
        pytest.skip(f"{CIFAR_MODEL} is not available: {error}")
    assert_same_image(pipe, steps=3)


def test_a_pipeline_saved_while_accelerated_loads_without_sdekern(tmp_path):
    pipe = fused.accelerate(pixel_pipeline())
    diffusers.DDPMPipeline(**pipe.components).save_pretrained(tmp_path / "rebuilt")
    pipe.save_pretrained(tmp_path / "accelerated")
    assert not any("sdekern" in file.read_text() for file in tmp_path.rglob("*.json"))
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "accelerated")
    assert distance(images(loaded), images(pipe)) < 1e-4
    assert type(fused.restore(pipe).scheduler) is type(loaded.scheduler) is diffusers.DDPMScheduler


def test_a_fused_scheduler_assigned_by_hand_is_saved_as_itself(tmp_path):
    pipe = pixel_pipeline()
    pipe.scheduler = fused.DDPMScheduler()
    pipe.save_pretrained(tmp_path / "twin")
    fused.restore(pipe).save_pretrained(tmp_path / "stock")
    for folder, module in [("twin", fused), ("stock", diffusers)]:
        index = json.loads((tmp_path / folder / "model_index.json").read_text())
        assert index["scheduler"] == [module.__name__, DDPM]
        loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / folder)
        assert type(loaded.scheduler) is module.DDPMScheduler


@pytest.mark.parametrize("method", ["step", "set_timesteps", "scale_model_input"])
@pytest.mark.parametrize("name", [DDIM, EULER, DPM, PNDM])
@pytest.mark.parametrize("wrapped_first", [True, False])
def test_a_method_wrapped_on_the_instance(name, method, wrapped_first):
    pipe, arguments, calls = stable_diffusion(diffusers.StableDiffusionPipeline, name), prompt(), []
    expected = images(pipe, **arguments)
    pipe = stable_diffusion(diffusers.StableDiffusionPipeline, name)
    inner = getattr((pipe if wrapped_first else fused.accelerate(pipe)).scheduler, method)

    @wraps(inner)
    def counting(*args, **kwargs):
        calls.append(method)
        return inner(*args, **kwargs)

    setattr(pipe.scheduler, method, counting)
    for swap in (fused.accelerate, fused.restore):
        calls.clear()
        assert distance(images(swap(pipe), **arguments), expected) < 1e-4
        assert calls


class CombinedPipeline(diffusers.DiffusionPipeline):
    """Built like Kandinsky's: the inner pipelines run, on the outer one's components."""

    def __init__(self, unet, scheduler, prior_scheduler):
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler, prior_scheduler=prior_scheduler)
        self.prior_pipe = diffusers.DDPMPipeline(unet, prior_scheduler)
        self.decoders = [diffusers.DDPMPipeline(unet, scheduler)]
        self.decoders[0].outer, self.alias = self, scheduler


def test_inner_pipelines_and_shared_schedulers():
    pipe = CombinedPipeline(
        **pixel_pipeline().components, prior_scheduler=diffusers.UnCLIPScheduler()
    )
    decoder, expected = pipe.decoders[0], images(pipe.decoders[0])
    for swap, module in [(fused.accelerate, fused), (fused.restore, diffusers)]:
        assert swap(pipe).scheduler is decoder.scheduler is pipe.alias
        assert type(decoder.scheduler) is module.DDPMScheduler
        assert type(pipe.prior_pipe.scheduler) is diffusers.UnCLIPScheduler
        assert distance(images(decoder), expected) < 1e-4
    process = sk.DiscreteVP(pipe.scheduler.betas)
    plan = sk.solvers.DDIM().plan(process, "eps", sk.grids.levels_of(process, "karras", 4))
    assert fused.accelerate(pipe, plan=plan).scheduler.plan is decoder.scheduler.plan is plan
    assert fused.restore(pipe).scheduler is decoder.scheduler
    assert type(decoder.scheduler) is diffusers.DDPMScheduler


def test_accelerate_keeps_edits_and_leaves_the_old_scheduler_alone():
    pipe, arguments = flux()
    old = pipe.scheduler
    old.set_shift(2.5)
    images(fused.accelerate(pipe, kernel_noise=True), **arguments)
    assert (pipe.scheduler.shift, pipe.scheduler.kernel_noise) == (2.5, True)
    assert old.step_index is None


def test_accelerate_raises_for_a_scheduler_with_no_fused_form():
    pipe = pixel_pipeline()
    pipe.scheduler, pipe.low_res_scheduler = diffusers.TCDScheduler(), pipe.scheduler
    with pytest.raises(ValueError, match="no fused form of TCDScheduler") as refusal:
        fused.accelerate(pipe)
    assert "DPM" not in str(refusal.value)  # which would give a distilled network's user noise
    assert type(pipe.low_res_scheduler) is diffusers.DDPMScheduler
    with pytest.raises(TypeError, match="Expected a pipeline"):
        fused.accelerate(pipe.unet)
