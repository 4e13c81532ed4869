"""Likelihood on google/ddpm-cifar10-32: error against time, and the mean over a set of images.

    python -m benchmarks.likelihood_cifar rivals IMAGES.npy
    python -m benchmarks.likelihood_cifar mean IMAGES.npy
    python -m benchmarks.likelihood_cifar paper IMAGES.npy

IMAGES.npy is uint8, channels last. `rivals` scores its first 16 images, in batches of 4, against
references that are computed once and stored in build/. It replaces its results after each method.
`paper` is `mean` from the start time that papers use.
"""

import argparse
import math
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.integrate import solve_ivp

import sdekern as sk
from benchmarks.peers import import_k_diffusion_sampling
from benchmarks.records import RESULTS, write_results

MODEL = "google/ddpm-cifar10-32"
ELEMENTS = 3 * 32 * 32
NATS_PER_BIT = ELEMENTS * math.log(2)
PAPER_CALLS = 32
IMAGE_COUNT = 16
BATCH_SIZE = 4


def score_with_sdekern(model, x, seed, **settings):
    result = sk.log_likelihood(model, x, seed=seed, **settings)
    return result.log_prob, result.nfe, result.stderr


def score_with_k_diffusion(model, x, seed, tolerance=1e-4):
    process = model.process
    low, high = process.lowest, process.highest

    def denoise(scaled, sigma):
        # Its solver overshoots the end of the range, so α follows σ past the last index.
        ratio = float(sigma[0])
        eps = model.net(
            scaled / math.hypot(1, ratio), x.new_full((len(x),), process.time_at(ratio))
        )
        return scaled - ratio * eps

    torch.manual_seed(seed)
    log_prob, info = import_k_diffusion_sampling().log_likelihood(
        denoise, x / low.alpha, low.noise_ratio, high.noise_ratio, atol=tolerance, rtol=tolerance
    )
    return log_prob.double() - ELEMENTS * math.log(low.alpha), info["fevals"], None


def score_with_score_sde(model, x, seed):
    """Song et al.'s recipe: RK45 at 1e-5 in t, one held probe, and two forward passes a call."""
    process, batch = model.process, len(x)
    probe = sk.ops.rademacher(x.shape, seed=seed, device=x.device)[0]
    log_alphas = np.log(process.scales(np.arange(1000.0))[0])
    betas = -2 * np.gradient(log_alphas)

    def compute_drift(state, index):
        eps = model.net(state, x.new_full((batch,), index))
        return (
            -np.interp(index, np.arange(1000), betas)
            / 2
            * (state - eps / process.level(index).sigma)
        )

    def evaluate_field(index, flat):
        state = torch.from_numpy(flat[:-batch]).to(x).view_as(x)
        with torch.no_grad():
            velocity = compute_drift(state, index)
        state.requires_grad_()
        (pulled,) = torch.autograd.grad(compute_drift(state, index), state, probe)
        return torch.cat([velocity.flatten(), (pulled * probe).sum((1, 2, 3))]).cpu().numpy()

    start = np.concatenate([x.flatten().cpu().numpy(), np.zeros(batch)])
    solution = solve_ivp(evaluate_field, process.time_range, start, rtol=1e-5, atol=1e-5)
    latent, change = torch.from_numpy(solution.y[:, -1]).split([x.numel(), batch])
    prior = torch.distributions.Normal(0.0, 1.0).log_prob(latent).view(batch, -1).sum(1)
    return prior + change, solution.nfev, None


def make_reference(model, images, calls=128, probes=8, seed=0):
    """Plain PyTorch: Runge-Kutta 4 in log λ, with independent probes at every call."""
    process, generator = model.process, torch.Generator().manual_seed(seed)
    low, high, elements = process.lowest, process.highest, images[0].numel()
    x = (images + torch.rand(images.shape, generator=generator).to(images.device)) / 128 - 1

    def compute_slopes(log_ratio, scaled):
        level, scaled = process.level_at(math.exp(log_ratio)), scaled.detach().requires_grad_()
        slope = level.noise_ratio * model.net(
            level.alpha * scaled, x.new_full((len(x),), level.time)
        )
        signs = 2 * torch.randint(2, (probes, *x.shape), generator=generator).to(x) - 1
        products = [torch.autograd.grad(slope, scaled, v, retain_graph=True)[0] for v in signs]
        return slope.detach(), (torch.stack(products) * signs).flatten(2).double().sum(2)

    ends = np.log([low.noise_ratio, high.noise_ratio])
    starts, step = np.linspace(*ends, calls // 4, endpoint=False, retstep=True)
    scaled, traces = x / low.alpha, 0
    for start in starts:
        first, slope = scaled, 0
        for fraction, weight in [(0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1, 1 / 6)]:
            slope, trace = compute_slopes(start + fraction * step, first + fraction * step * slope)
            scaled, traces = scaled + weight * step * slope, traces + weight * step * trace
    prior = torch.distributions.Normal(0.0, 1.0).log_prob(high.alpha * scaled.double())
    log_probs = prior.flatten(1).sum(1) + traces + elements * math.log(high.alpha / low.alpha)
    bits = (7 - log_probs / (elements * math.log(2))).cpu()
    return {"x": x.cpu(), "bits_per_dim": bits.mean(0), "stderr": bits.std(0) / probes**0.5}


METHODS = {
    "sdekern, 20 steps": partial(score_with_sdekern, steps=20),
    "sdekern": score_with_sdekern,
    "sdekern, 4 probes": partial(score_with_sdekern, probes=4),
    "k-diffusion, tolerance 0.01": partial(score_with_k_diffusion, tolerance=1e-2),
    "k-diffusion": score_with_k_diffusion,
    "score_sde RK45": score_with_score_sde,
}


def load_references(model, images, directory, device):
    """Return one reference for each batch, and compute those that are not in `directory`."""
    references = []
    for index, batch in enumerate(images[:IMAGE_COUNT].split(BATCH_SIZE)):
        path = directory / f"cifar10_reference_{index}.npz"
        if not path.exists():
            directory.mkdir(parents=True, exist_ok=True)
            np.savez(path, **make_reference(model, batch.to(device), seed=index))
        references.append(dict(np.load(path)))
        # Rounding may move a dequantised value to the upper edge of its bin.
        offsets = (references[-1]["x"] + 1) * 128 - batch.numpy()
        if np.abs(offsets - 0.5).max() > 0.501:
            raise SystemExit(f"{path} was computed from other images. Delete it.")
    return references


def compare_methods(model, images, options):
    """Yield one record for each method, with one error for each image."""
    if len(images) < IMAGE_COUNT:
        raise SystemExit(f"{options.images} has {len(images)} images; {IMAGE_COUNT} are required.")
    references = load_references(model, images, options.reference_directory, options.device)
    batches = [torch.from_numpy(r["x"]).float().to(options.device) for r in references]
    expected, reference_stderr = (
        np.concatenate([reference[key] for reference in references])
        for key in ("bits_per_dim", "stderr")
    )
    # The first-use probing, for fixed and for adaptive steps, is not timed.
    for settings in ({"steps": 4}, {"max_nfe": 1}):
        with suppress(sk.SampleError):
            score_with_sdekern(model, batches[0], 0, **settings)
    for name in options.only or METHODS:
        start = time.perf_counter()
        results = [METHODS[name](model, x, seed) for seed, x in enumerate(batches)]
        log_probs, call_counts, stderrs = zip(*results, strict=True)
        bits = 7 - torch.cat(log_probs).cpu().numpy() / NATS_PER_BIT
        has_stderr = stderrs[0] is not None
        yield {
            "method": name,
            "seconds_per_image": (time.perf_counter() - start) / IMAGE_COUNT,
            "calls": float(np.mean(call_counts)),
            "errors": (bits - expected).round(5).tolist(),
            "stderr": torch.cat(stderrs).mean().item() / NATS_PER_BIT if has_stderr else None,
            "reference_stderr": float(reference_stderr.mean()),
        }


def measure_mean(model, images, options, **settings):
    result = sk.bits_per_dim(model, images, seed=0, batch_size=5, progress=True, **settings)
    yield {
        "images": len(images),
        "bits_per_dim": result.bits_per_dim.mean().item(),
        "stderr": result.bits_per_dim.std().item() / len(images) ** 0.5,
        "most_calls": int(result.sample_nfe.max()),
    }


def measure_paper_mean(model, images, options):
    continuous = sk.Model(lambda x, t: model.net(x, 999 * t), sk.VP(), device=options.device)
    return measure_mean(continuous, images, options, steps=PAPER_CALLS)


COMMANDS = {"rivals": compare_methods, "mean": measure_mean, "paper": measure_paper_mean}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("images", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--reference-directory", type=Path, default=Path("build"))
    parser.add_argument(
        "--only", nargs="+", choices=METHODS, help="run these methods, and drop the other results"
    )
    options = parser.parse_args()
    model = sk.from_pretrained(MODEL, device=options.device)
    images = torch.from_numpy(np.load(options.images)).permute(0, 3, 1, 2)
    records = []
    for record in COMMANDS[options.command](model, images, options):
        print(record, flush=True)
        records.append(record)
        write_results(RESULTS / f"likelihood_{options.command}.json", options.device, records)


if __name__ == "__main__":
    main()
