"""Stable Diffusion's pipeline and scheduler around a small U-Net that is trained here.

The latents are the image: a striped blob, whose direction and colour depend on the prompt, and a
random spot.
"""

import math

import diffusers
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.fewstep.cache import load_or_compute

IMAGE_SIZE = 8
CHANNELS = 4
EMBEDDING_SIZE = 8
TRAINING_STEPS = 1200
BATCH_SIZE = 48
GUIDANCE = 5.0


def load_trained_pipeline(path):
    """Return the pipeline, with Stable Diffusion 1.5's scheduler. `path` caches the weights."""
    scheduler = diffusers.PNDMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        steps_offset=1,
        skip_prk_steps=True,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        unet = diffusers.UNet2DConditionModel(
            sample_size=IMAGE_SIZE,
            block_out_channels=(16, 32),
            layers_per_block=1,
            norm_num_groups=4,
            cross_attention_dim=EMBEDDING_SIZE,
            attention_head_dim=2,
            down_block_types=("DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
        )
        vae = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4)
        vector_to_parameters(
            load_or_compute(path, lambda: _train(unet, scheduler)), unet.parameters()
        )
    missing_components = dict.fromkeys(
        ["text_encoder", "tokenizer", "safety_checker", "feature_extractor"]
    )
    return diffusers.StableDiffusionPipeline(
        vae=vae.eval(),
        unet=unet.eval(),
        scheduler=scheduler,
        **missing_components,
        requires_safety_checker=False,
    )


def make_arguments(count, seed):
    """Return the arguments of a pipeline call with `count` prompts, which differ for each seed."""
    embeds = _generate_prompts(count, torch.Generator().manual_seed(seed))[0]
    return {
        "prompt_embeds": embeds,
        "negative_prompt_embeds": torch.zeros_like(embeds),
        "guidance_scale": GUIDANCE,
    }


def _generate_prompts(count, generator=None):
    angle = math.pi * torch.rand(count, generator=generator)
    colour = torch.randn(count, CHANNELS, generator=generator)
    colour /= colour.norm(dim=1, keepdim=True)
    embeds = torch.zeros(count, 2, EMBEDDING_SIZE)
    embeds[:, 0, 0], embeds[:, 0, 1] = (2 * angle).cos(), (2 * angle).sin()
    embeds[:, 1, -CHANNELS:] = colour
    return 2 * embeds, angle, colour


def _generate_images(count):
    embeds, angle, colour = _generate_prompts(count)
    angle = (angle + 0.3 * torch.randn(count)).view(-1, 1, 1, 1)
    colour = (colour + 0.3 * torch.randn_like(colour))[..., None, None]
    axis = torch.linspace(-1, 1, IMAGE_SIZE)
    centres = torch.rand(4, count, 1, 1, 1) - 0.5
    dx, dy = axis - centres[0], axis[:, None] - centres[1]
    length = dx * angle.cos() + dy * angle.sin()
    width = dy * angle.cos() - dx * angle.sin()
    stripes = 1 + 0.5 * (6 * length + math.tau * torch.rand(count, 1, 1, 1)).sin()
    blob = torch.exp(-((length / 0.9) ** 2) - (width / 0.35) ** 2) * stripes
    spot = torch.exp(-((axis - 2 * centres[2]) ** 2 + (axis[:, None] - 2 * centres[3]) ** 2) / 0.1)
    images = 3 * colour * blob + 1.5 * torch.randn_like(colour) * spot
    return images + 0.1 * torch.randn_like(images), embeds


@torch.enable_grad()
def _train(unet, scheduler):
    optimizer = torch.optim.Adam(unet.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=TRAINING_STEPS)
    for _ in range(TRAINING_STEPS):
        x0, embeds = _generate_images(BATCH_SIZE)
        embeds[torch.rand(BATCH_SIZE) < 0.15] = 0
        noise = torch.randn_like(x0)
        t = torch.randint(len(scheduler), (BATCH_SIZE,))
        out = unet(scheduler.add_noise(x0, noise, t), t, embeds).sample
        optimizer.zero_grad()
        (out - noise).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return parameters_to_vector(unet.parameters()).detach()
