"""Real pipelines with tiny random weights, and a toy one around an exact denoiser."""

import json
import string
import tempfile
from functools import partial
from pathlib import Path

import torch

from tests.diffusers.support import diffusers, seeded

SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
QUICK = {"seed": 0, "paths": 4, "teacher_steps": 8, "passes": 1, "batch_size": 4, "progress": False}
WIDTH = 8
PICTURE = torch.rand(1, 3, 8, 8, generator=seeded(2))
MASK = (torch.arange(8) >= 4).float().expand(1, 1, 8, 8).clone()
EDIT = {"image": PICTURE, "strength": 0.6}
INPAINT = {"image": PICTURE, "mask_image": MASK, "height": 8, "width": 8}
_UNET = {
    "block_out_channels": (4, 4),
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "down_block_types": ("DownBlock2D", "DownBlock2D"),
    "cross_attention_dim": WIDTH,
    "attention_head_dim": 2,
}
_UP = {"up_block_types": ("UpBlock2D", "UpBlock2D"), "sample_size": 8}


def build(kind, **parts):
    """Parts that are not given are absent."""
    kind = getattr(diffusers, kind)
    absent = dict.fromkeys(kind._get_signature_keys(kind)[0])
    if "safety_checker" in absent:
        parts["requires_safety_checker"] = False
    pipe = kind(**absent | parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def embeddings(count=1, pooled=False, negative=True):
    shapes = {"prompt_embeds": (3, WIDTH)} | ({"pooled_prompt_embeds": (WIDTH,)} if pooled else {})
    made = {name: torch.randn(count, *shape) for name, shape in shapes.items()}
    return made | {f"negative_{name}": 0 * x[:1] for name, x in made.items() if negative}


def vae(**config):
    return diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2, **config)


def stable_diffusion(kind="", channels=4, scheduler=None, parts=(), **arguments):
    pipe = build(
        f"StableDiffusion{kind}Pipeline",
        vae=vae(),
        unet=diffusers.UNet2DConditionModel(in_channels=channels, **_UNET, **_UP),
        scheduler=scheduler
        or diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1, **SD_BETAS),
        **dict(parts),
    )
    return pipe, embeddings() | {"guidance_scale": 3.0} | arguments


def with_controlnet():
    net = diffusers.ControlNetModel(conditioning_embedding_out_channels=(4,), **_UNET)
    for weight in net.parameters():  # its last layers start at zero
        torch.nn.init.normal_(weight, std=0.3)
    parts = {"controlnet": net}
    return stable_diffusion("ControlNet", parts=parts, image=PICTURE, control_guidance_end=0.7)


def with_text_encoder():
    import transformers

    tokens = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps({t: n for n, t in enumerate(tokens)}))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        tokenizer = transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=12)
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=1,
        bos_token_id=len(tokens) - 2,
        eos_token_id=len(tokens) - 1,
    )
    parts = {"tokenizer": tokenizer, "text_encoder": transformers.CLIPTextModel(config)}
    return stable_diffusion(parts=parts)[0], {"prompt": "a cat", "guidance_scale": 3.0}


def sdxl(kind="", scheduler=None, **arguments):
    unet = diffusers.UNet2DConditionModel(
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=12 + WIDTH,
        **_UNET,
        **_UP,
    )
    scheduler = scheduler or diffusers.EulerDiscreteScheduler(
        timestep_spacing="leading", **SD_BETAS
    )
    pipe = build(f"StableDiffusionXL{kind}Pipeline", vae=vae(), unet=unet, scheduler=scheduler)
    return pipe, embeddings(pooled=True) | {"guidance_scale": 3.0} | arguments


def sd3(kind="", **arguments):
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=16,
        out_channels=16,
        num_layers=1,
        attention_head_dim=WIDTH,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=WIDTH,
    )
    pipe = build(
        f"StableDiffusion3{kind}Pipeline",
        transformer=transformer,
        vae=vae(latent_channels=16, shift_factor=0.1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )
    return pipe, embeddings(pooled=True) | {"guidance_scale": 3.0} | arguments


def flux(kind="", **arguments):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(2, 2, 4),
        guidance_embeds=True,
    )
    pipe = build(
        f"Flux{kind}Pipeline",
        transformer=transformer,
        vae=vae(latent_channels=1, shift_factor=0.1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )
    size = {"height": 8, "width": 8, "guidance_scale": 3.0}
    return pipe, embeddings(pooled=True, negative=False) | size | arguments


def wan():
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=1,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=WIDTH,
        freq_dim=8,
        ffn_dim=8,
        num_layers=1,
        rope_max_seq_len=8,
    )
    pipe = build(
        "WanPipeline",
        transformer=transformer,
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    )
    return pipe, embeddings() | {"height": 32, "width": 32, "num_frames": 5, "guidance_scale": 3.0}


def cogvideox(kind="CogVideoXDDIMScheduler"):
    transformer = diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=1,
        attention_head_dim=16,
        in_channels=4,
        out_channels=4,
        time_embed_dim=4,
        text_embed_dim=WIDTH,
        num_layers=1,
        sample_width=4,
        sample_height=4,
        sample_frames=5,
        max_text_seq_length=3,
    )
    scheduler = getattr(diffusers, kind)(
        prediction_type="v_prediction", rescale_betas_zero_snr=True, timestep_spacing="trailing"
    )
    pipe = build("CogVideoXPipeline", transformer=transformer, scheduler=scheduler)
    return pipe, embeddings() | {"height": 32, "width": 32, "num_frames": 5, "guidance_scale": 3.0}


def in_bfloat16(builder):
    pipe, arguments = builder()
    cast = {name: x.bfloat16() for name, x in arguments.items() if name.endswith("embeds")}
    return pipe.to(torch.bfloat16), arguments | cast


def with_lora():
    import peft

    pipe, arguments = with_text_encoder()
    pipe.unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    return pipe, arguments | {"cross_attention_kwargs": {"scale": 0.5}}


BUILDERS = {
    "sd": partial(stable_diffusion, guidance_rescale=0.7),
    "sd img2img": partial(stable_diffusion, "Img2Img", **EDIT),
    "sd inpaint": partial(stable_diffusion, "Inpaint", **INPAINT),
    "sd inpaint, 9 channels": partial(stable_diffusion, "Inpaint", 9, **INPAINT, strength=0.8),
    "controlnet": with_controlnet,
    "lora and text encoder": with_lora,
    "sdxl": sdxl,
    "sdxl img2img, edm": lambda: sdxl("Img2Img", diffusers.EDMEulerScheduler(), **EDIT),
    "sd3 img2img": partial(sd3, "Img2Img", **EDIT),
    "sd3 inpaint": partial(sd3, "Inpaint", **INPAINT, strength=1.0),
    "flux in bfloat16": partial(in_bfloat16, flux),
    "flux img2img": partial(flux, "Img2Img", **EDIT),
    "flux inpaint": partial(flux, "Inpaint", **INPAINT, strength=0.7),
    "wan": wan,
    "cogvideox": cogvideox,
    "cogvideox dpm": partial(cogvideox, "CogVideoXDPMScheduler"),
}


def latents(pipe, steps, seed=0, **arguments):
    return pipe(
        num_inference_steps=steps, generator=seeded(seed), output_type="latent", **arguments
    )[0]


def denoiser(pipe):
    return getattr(pipe, "unet", None) or pipe.transformer


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, t):
        return self.function(x, t)


class ToyPipeline(diffusers.DiffusionPipeline):
    """The usual loop around any function of (x, timestep), on samples of 64 elements."""

    def __init__(self, unet, scheduler):
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)

    def __call__(self, num_inference_steps, generator, batch_size=1, output_type=None):
        scheduler = self.scheduler
        scheduler.set_timesteps(num_inference_steps)
        x = diffusers.utils.torch_utils.randn_tensor((batch_size, 1, 8, 8), generator)
        x = x * getattr(scheduler, "init_noise_sigma", 1)
        for t in scheduler.timesteps:
            shown = (
                scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
            )
            x = scheduler.step(self.unet(shown, t), t, x).prev_sample
        return (x,)


def wan_with_experts():
    """The second takes over at t = 875."""
    (one, arguments), other = wan(), wan()[0]
    parts = {"transformer": one.transformer, "transformer_2": other.transformer}
    return build("WanPipeline", **parts, scheduler=one.scheduler, boundary_ratio=0.875), arguments


def qwen():
    """It is guided only if it gets a negative prompt."""
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 2, 2),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = build("QwenImagePipeline", transformer=transformer, scheduler=scheduler)
    mask = {"prompt_embeds_mask": torch.ones(1, 3, dtype=torch.long)}
    size = {"height": 32, "width": 32, "true_cfg_scale": 4.0}
    return pipe, embeddings(negative=False) | mask | size


def flux2():
    """All the pictures in `image` are references for one sample."""
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        timestep_guidance_channels=8,
        axes_dims_rope=[2, 2, 2, 2],
    )
    encoder = diffusers.AutoencoderKLFlux2(
        block_out_channels=[4] * 4, norm_num_groups=2, latent_channels=4, layers_per_block=1
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipe = build("Flux2Pipeline", transformer=transformer, vae=encoder, scheduler=scheduler)
    return pipe, embeddings(negative=False) | {"height": 32, "width": 32}
