"""One-step students get no plan, and denoisers that resemble them do."""

import math

import pytest
import torch

import sdekern as sk
from tests.calibration.fields import filtered, spectrum
from tests.diffusers import small_pipelines as small
from tests.diffusers.support import diffusers, fused, seeded

SHAPE, POWER = (1, 8, 8), spectrum((8, 8))
QUICK = small.QUICK | {"teacher_steps": 16, "batch_size": 16, "tensors": False}
SHUFFLE = torch.randperm(64, generator=seeded(0))
SD = sk.DiscreteVP(diffusers.DDPMScheduler(**small.SD_BETAS).betas)


def exact(x, alpha, sigma):
    """Where the ODE of a Gaussian field ends."""
    return filtered(x, (POWER / (alpha**2 * POWER + sigma**2)).sqrt())


def adversarial(x, alpha, sigma):
    """A draw from the posterior, which owes nothing to the ODE."""
    variance, unrelated = alpha**2 * POWER + sigma**2, x.flatten(1)[:, SHUFFLE].view_as(x)
    drawn = filtered(unrelated, (POWER * sigma**2 / variance).sqrt())
    return filtered(x, alpha * POWER / variance) + drawn


def two_tones(x, alpha, sigma):
    return 0.7 * torch.tanh(3 * x / math.hypot(0.7 * alpha, sigma))


def model_of(x0_of, process, prediction):
    def net(x, t):
        level = process.level(float(t[0]))
        x0 = x0_of(x, level.alpha, level.sigma)
        eps = (x - level.alpha * x0) / level.sigma
        v = level.alpha * eps - level.sigma * x0
        return {"x0": x0, "eps": eps, "v": v, "velocity": eps - x0}[prediction]

    return sk.Model(net, process, prediction, shape=SHAPE)


@pytest.mark.parametrize("student", [exact, adversarial, two_tones])
@pytest.mark.parametrize("kind", ["EulerDiscreteScheduler", "EulerAncestralDiscreteScheduler"])
def test_a_student_with_turbos_scheduler_raises(student, kind):
    net = model_of(student, SD, "eps").net
    scheduler = getattr(diffusers, kind)(timestep_spacing="trailing", **small.SD_BETAS)
    pipe = small.ToyPipeline(small.Function(lambda x, t: net(x, t[None])), scheduler)
    with pytest.raises(ValueError, match=r"is distilled.*check=False"):
        fused.calibrate(pipe, 2, **QUICK)


def test_a_flow_student_raises_unless_check_is_false():
    net = model_of(exact, sk.Flow(), "velocity").net
    unet = small.Function(lambda x, t: net(x, t[None] / 1000))
    pipe = small.ToyPipeline(unet, diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0))
    with pytest.raises(ValueError, match="is distilled"):
        fused.calibrate(pipe, 2, **QUICK)
    assert fused.calibrate(pipe, 2, **QUICK, check=False).nfe == 2


@pytest.mark.parametrize(
    ("process", "prediction"),
    [(sk.VP(), "v"), (sk.VE(), "x0"), (sk.Flow(), "velocity"), (SD, "eps")],
)
def test_a_student_model_raises(process, prediction):
    with pytest.raises(ValueError, match="is distilled"):
        sk.calibrate(model_of(exact, process, prediction), nfe=2, **QUICK)


@pytest.mark.parametrize("width", [0.05, 0.5, 1.0])
@pytest.mark.parametrize("prediction", ["eps", "v"])
def test_a_denoiser_of_distant_modes_is_calibrated(prediction, width):
    modes = torch.randn(8, 4096, generator=seeded(0)) / 2

    def x0_of(x, alpha, sigma):
        variance, flat = (alpha * width) ** 2 + sigma**2, x.flatten(1)
        mean = (-torch.cdist(flat, alpha * modes).square() / variance / 2).softmax(1) @ modes
        return (mean + alpha * width**2 / variance * (flat - alpha * mean)).view_as(x)

    model = sk.Model(model_of(x0_of, SD, prediction).net, SD, prediction)
    for seed in range(2):
        assert sk.calibrate(model, (4, 32, 32), 1, **QUICK | {"seed": seed}).nfe == 1


def test_straight_trajectories_are_calibrated():
    def x0_of(x, alpha, sigma):
        return filtered(x, POWER.sqrt() / (alpha * POWER.sqrt() + sigma))

    assert sk.calibrate(model_of(x0_of, sk.Flow(), "velocity"), nfe=2, **QUICK).nfe == 2
