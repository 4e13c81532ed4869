"""Exact-trace densities of mixtures, versus zuko's continuous flow at no greater accuracy."""

import math
from functools import partial

import pytest
import torch

import sdekern as sk

BATCH = 256
TOLERANCES = [10 ** (-k / 2) for k in range(2, 15)]


def make_zuko_transform(model, x, tolerance):
    """From data to noise. The network is in x̄ and log λ, where zuko takes far fewer steps."""
    transforms = pytest.importorskip("zuko.transforms")
    process = model.process

    def evaluate_field(log_ratio, scaled):
        level = process.level_at(math.exp(log_ratio))
        return level.noise_ratio * model.net(
            level.alpha * scaled, x.new_full((len(x),), level.time)
        )

    ends = (x.new_tensor(math.log(ratio)) for ratio in process.grid_range)
    return transforms.FreeFormJacobianTransform(
        evaluate_field, *ends, exact=True, atol=tolerance / 10, rtol=tolerance
    )


def compute_zuko_log_prob(model, prior, x, tolerance):
    low, high = model.process.lowest, model.process.highest
    latent, change = make_zuko_transform(model, x, tolerance).call_and_ladj(x / low.alpha)
    return prior(latent * high.alpha) + change + x.shape[1] * math.log(high.alpha / low.alpha)


class FixedNoise(torch.distributions.Normal):
    """Lets zuko start from our noise."""

    def __init__(self, draws, std):
        super().__init__(torch.zeros_like(draws), std)
        self.draws = draws

    def rsample(self, shape=()):
        return self.draws


def draw_zuko_samples(model, latent, tolerance):
    distributions = pytest.importorskip("zuko.distributions")
    low, high = model.process.lowest, model.process.highest
    base = FixedNoise(latent / high.alpha, model.process.prior_std(high) / high.alpha)
    flow = distributions.NormalizingFlow(make_zuko_transform(model, latent, tolerance), base)
    scaled, log_prob = flow.rsample_and_log_prob()
    return scaled * low.alpha, log_prob - latent.shape[1] * math.log(low.alpha)


@pytest.mark.parametrize("contender", ["sdekern", "zuko"])
@pytest.mark.parametrize("dimensions", [2, 8, 16])
@pytest.mark.parametrize("process", [sk.VE(), sk.VP()], ids=["VE", "VP"])
@torch.no_grad()
def test_mixture(measure, record, device, process, dimensions, contender):
    mixture = sk.GaussianMixture.random(dimensions, 8, seed=3, spread=0.2)
    model, x = mixture.model(process), mixture.sample(BATCH).float().to(device)
    exact = mixture.log_prob(x, *process.lowest[1:])

    def prior(z):
        return mixture.log_prob(z, *process.highest[1:])

    def run_sdekern():
        return sk.log_likelihood(model, x, prior=prior).log_prob

    def compute_error(run):
        return (run() - exact).square().mean().sqrt().item()

    run = run_sdekern
    if contender == "zuko":
        # The loosest tolerance that comes as close as we do.
        target_error = compute_error(run_sdekern)
        runs = (partial(compute_zuko_log_prob, model, prior, x, t) for t in TOLERANCES)
        run = next(candidate for candidate in runs if compute_error(candidate) <= target_error)
    case = f"{type(process).__name__}, {dimensions} dimensions"
    measure(run, f"Likelihood of {BATCH} mixture samples", case, contender, rounds=5)
    record("Error of those likelihoods", case, contender, compute_error(run), "nats")


@pytest.mark.parametrize("contender", ["sdekern", "zuko", "sample, then log_likelihood"])
@pytest.mark.parametrize(("batch", "dimensions"), [(16, 2), (4096, 2), (256, 16), (16, 64)])
@torch.no_grad()
def test_samples_with_density(measure, record, device, batch, dimensions, contender):
    mixture, process = sk.GaussianMixture.random(dimensions, 4, seed=3, spread=0.2), sk.VP()
    model, shape, top = mixture.model(process), (batch, dimensions), process.highest[1:]

    def run_sdekern():
        result = sk.sample_with_log_prob(model, shape, seed=0, device=device)
        return result.x, result.log_prob

    def sample_then_score():
        x = sk.sample(model, shape, steps=50, seed=0, device=device)
        return x, sk.log_likelihood(model, x, probes="exact").log_prob

    # A log weight is exactly this: the prior's distance from the true top level.
    latent = sk.sample_with_log_prob(model, shape, seed=0, device=device, steps=4).latent
    prior = torch.distributions.Normal(0, 1).log_prob(latent.double()).sum(1)
    exact = mixture.log_prob(latent, *top) - prior

    def compute_error(run):
        x, log_prob = run()
        log_weights = mixture.log_prob(x, *process.lowest[1:]) - log_prob
        return (log_weights - exact).square().mean().sqrt().item()

    run = run_sdekern if contender == "sdekern" else sample_then_score
    if contender == "zuko":
        target_error = compute_error(run_sdekern)
        runs = (partial(draw_zuko_samples, model, latent, t) for t in TOLERANCES)
        run = next(candidate for candidate in runs if compute_error(candidate) <= target_error)
    case = f"{batch} samples, {dimensions} dimensions"
    measure(run, "Samples with their density", case, contender, rounds=9)
    record("Error of those densities", case, contender, compute_error(run), "nats")


@pytest.mark.parametrize("batch_size", [None, 1000, 10_000])
def test_batches(measure, device, batch_size):
    mixture = sk.GaussianMixture.random(5)
    model, x = mixture.model(sk.VP()), mixture.sample(20_000).float().to(device)
    run = partial(sk.log_likelihood, model, x, batch_size=batch_size)
    measure(run, "Likelihood in batches", f"20,000 points, `{batch_size=}`", "sdekern", rounds=1)
