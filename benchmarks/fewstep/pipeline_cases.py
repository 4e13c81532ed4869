"""The pipelines on which plans are measured, each with prompts that calibration never sees."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import torch

from benchmarks.fewstep import blob_pipeline
from benchmarks.fewstep.reference import solve_discrete_vp, solve_flow

SAMPLES, TUNING_SAMPLES = 60, 20
REFERENCE_CALLS = 200
_SOLVERS = {
    "DPM-Solver++ 2M": ("DPMSolverMultistepScheduler", {}),
    "DPM-Solver++ 3M": ("DPMSolverMultistepScheduler", {"solver_order": 3}),
    "UniPC 2": ("UniPCMultistepScheduler", {}),
    "UniPC 3": ("UniPCMultistepScheduler", {"solver_order": 3}),
    "DEIS 3": ("DEISMultistepScheduler", {"solver_order": 3}),
}
_SPACINGS = {
    "trailing": {"timestep_spacing": "trailing"},
    "Karras": {"use_karras_sigmas": True},
    "exponential": {"use_exponential_sigmas": True},
    "beta": {"use_beta_sigmas": True},
}


@dataclass
class PipelineCase:
    pipe: Any
    seen: dict  # the arguments that calibration gets
    unseen: dict  # those of the measured call, with its noise
    tuning: dict  # those on which a rival is tuned
    steps: int  # of the run that plans stand in for
    budgets: tuple[int, ...] = (10,)
    rivals: dict = field(default_factory=dict)  # stock schedulers, by name
    converge: Callable[[], torch.Tensor] | None = None
    scales: tuple[float, ...] = ()  # of guidance, and `sizes` of pictures, that one plan serves
    sizes: tuple[dict, ...] = ()
    compare: Callable | None = None  # more measures of two batches of pictures
    trials: int = 120  # of the search that tunes a rival
    folder: Path = Path()

    @property
    def network(self):
        return getattr(self.pipe, "unet", None) or self.pipe.transformer

    def noise(self, *size):
        return _noise(self.unseen["latents"].shape[1], *size)

    def sample(self, steps, scheduler=None):
        """The final latents, or for a pipeline without any, the pictures in [-1, 1]."""
        arguments = self.unseen | {"num_inference_steps": steps}
        with patch.object(self.pipe, "scheduler", scheduler or self.pipe.scheduler):
            if "latents" in arguments:
                return self.pipe(**arguments, output_type="latent")[0]
            generator = torch.Generator().manual_seed(2027 + arguments["batch_size"])
            pictures = self.pipe(**arguments, generator=generator, output_type="np")[0]
        return 2 * torch.from_numpy(pictures).permute(0, 3, 1, 2) - 1


def unet(options):
    pipe = blob_pipeline.load_trained_pipeline(options.cache / "unet-weights.pt")
    unseen = blob_pipeline.make_arguments(SAMPLES, seed=1) | {"latents": _noise(4, 8, 8)}
    betas = pipe.scheduler.betas

    def net(x, t):
        outputs = (pipe.unet(x, t, unseen[f"{side}prompt_embeds"]) for side in ("negative_", ""))
        return torch.lerp(*(output.sample for output in outputs), unseen["guidance_scale"])

    def converge():
        return solve_discrete_vp(net, betas.double().numpy(), unseen["latents"], REFERENCE_CALLS)

    rivals = _rivals(_SPACINGS, trained_betas=betas.numpy())
    rivals["PNDM, trailing"] = type(pipe.scheduler).from_config(
        pipe.scheduler.config, timestep_spacing="trailing", set_alpha_to_one=True
    )
    seen = blob_pipeline.make_arguments(32, seed=0)
    tuning = blob_pipeline.make_arguments(TUNING_SAMPLES, seed=0) | _tuning_noise(4, 8, 8)
    pipe.vae_scale_factor = 8  # heights and widths must be multiples of 8
    sides = [pipe.vae_scale_factor * side for side in (6, 10)]
    sizes = tuple({"height": h, "width": w} for h, w in (sides, sides[::-1]))
    return PipelineCase(pipe, seen, unseen, tuning, 50, (10,), rivals, converge, (3, 5, 7.5), sizes)


def digits(options):
    """Stable Diffusion 3's pipeline around a small transformer that draws MNIST digits."""
    transformer = diffusers.SD3Transformer2DModel.from_pretrained(options.digits).float()
    prompts = torch.load(options.digits / "prompts.pt")
    absent = [f"{part}{n}" for part in ("text_encoder", "tokenizer") for n in ("", "_2", "_3")]
    pipe = diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=diffusers.AutoencoderKL(
            block_out_channels=[8], norm_num_groups=4, latent_channels=1, shift_factor=0.0
        ),
        **dict.fromkeys(absent),
    )

    def arguments(labels):
        embeds = {"prompt_embeds": prompts[labels], "pooled_prompt_embeds": prompts[labels, 0]}
        negative = {f"negative_{name}": torch.zeros_like(x) for name, x in embeds.items()}
        return embeds | negative | {"guidance_scale": 4.0}

    unseen = arguments(1 + 2 * torch.arange(SAMPLES) % 10) | {"latents": _noise(1, 16, 16)}

    def net(x, t):
        outputs = (
            transformer(
                x, unseen[f"{s}prompt_embeds"], unseen[f"{s}pooled_prompt_embeds"], 1000 * t
            )
            for s in ("negative_", "")
        )
        return torch.lerp(*(output.sample for output in outputs), unseen["guidance_scale"])

    shifts = {f"shift {shift}": {"flow_shift": shift} for shift in (1.0, 1.5, 2.0, 3.0)}
    rivals = _rivals(shifts, prediction_type="flow_prediction", use_flow_sigmas=True)
    rivals["Euler, shift 1.0"] = diffusers.FlowMatchEulerDiscreteScheduler()
    return PipelineCase(
        pipe,
        arguments(torch.arange(0, 10, 2)),
        unseen,
        arguments(2 * torch.arange(TUNING_SAMPLES) % 10) | _tuning_noise(1, 16, 16),
        28,
        (7, 10),
        rivals,
        lambda: solve_flow(net, unseen["latents"], REFERENCE_CALLS),
        (2, 3, 4, 5.5, 7),
    )


def cifar(options):
    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
    return PipelineCase(
        pipe, {}, {"batch_size": 16}, {"batch_size": 3}, 50, compare=_as_pictures, trials=40
    )


def _as_pictures(x, wanted):
    """Mean PSNR, and the mean cosine distance between DINOv2's embeddings."""
    psnr = 10 * (4 / (x - wanted).flatten(1).square().mean(1)).log10()
    likeness = torch.cosine_similarity(_embed(x), _embed(wanted))
    return {"psnr": psnr.mean(), "dino": (1 - likeness).mean()}


def _embed(x):
    pictures = torch.nn.functional.interpolate((x + 1) / 2, 224, mode="bicubic")
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return _dino()((pictures - mean) / std).pooler_output


@cache
def _dino():
    from transformers import AutoModel

    return AutoModel.from_pretrained("facebook/dinov2-small")


def _tuning_noise(*shape):
    generator = torch.Generator().manual_seed(1)
    return {"latents": torch.randn(TUNING_SAMPLES, *shape, generator=generator)}


def _noise(*shape):
    return torch.randn(SAMPLES, *shape, generator=torch.Generator().manual_seed(2027))


def _rivals(spacings, **config):
    return {
        f"{name}, {spacing}": getattr(diffusers, kind)(**config, **order, **spacings[spacing])
        for (name, (kind, order)), spacing in product(_SOLVERS.items(), spacings)
    }


CASES = {"unet": unet, "digits": digits, "cifar": cifar}
