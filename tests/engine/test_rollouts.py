"""`sampler.rollout` and `sampler.log_prob`, against torch.distributions in float64."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal

import sdekern as sk
from sdekern import solvers
from tests.support import MLP

GAUSSIAN = {
    "flow_sde": "flow_sde",
    "ddpm": "ddpm",
    "large": solvers.DDPM(variance="large", clip=0.5),
    "thresholded": solvers.DDPM(threshold=solvers.DynamicThreshold(0.5)),
    "learned": solvers.DDPM(variance="learned"),
    "ddim": solvers.DDIM(eta=0.5),
    "vp_sde": "vp_sde",
    "euler_ancestral": "euler_ancestral",
    "churn": solvers.Euler(churn=2),
    "langevin": solvers.Langevin(iterations=2),
    "predictor_corrector": "predictor_corrector",
}


class WithVariance(MLP):
    def forward(self, x, t, cond=None):
        out = super().forward(x, t, cond)
        return torch.cat([out, out.sin()], 1)


def flow_step(x, v, t, following):
    dt, square = following - t, 0.7**2 * t / (1 - (following if t == 1 else t))
    mean = x * (1 + square * dt / (2 * t)) + v * (1 + square * (1 - t) / (2 * t)) * dt
    return Normal(mean, math.sqrt(-square * dt))


def ddpm_step(x, out, t, following, clip=math.inf):
    now, to = sk.VP().level(t), sk.VP().level(following)
    beta = 1 - (now.alpha / to.alpha) ** 2
    x0 = (now.alpha * x - now.sigma * out[:, :3]).clamp(-clip, clip)
    mean = (to.alpha * beta * x0 + now.alpha / to.alpha * to.sigma**2 * x) / now.sigma**2
    small, share = beta * to.sigma**2 / now.sigma**2, (out[:, 3:] + 1) / 2
    return Normal(mean, (small * (beta / small) ** share if share.numel() else small) ** 0.5)


@pytest.mark.parametrize("guidance", [1.0, 2.5])
@pytest.mark.parametrize(
    ("network", "process", "solver", "step"),
    [
        (MLP, sk.Flow(), "flow_sde", flow_step),
        (MLP, sk.VP(), "ddpm", ddpm_step),
        (MLP, sk.VP(), solvers.DDPM(clip=0.3), lambda *a: ddpm_step(*a, clip=0.3)),
        (WithVariance, sk.VP(), solvers.DDPM(variance="learned"), ddpm_step),
    ],
)
def test_values_and_gradients(network, process, solver, step, guidance):
    net, cond, flow = network().double(), torch.randn(4, 3).double(), isinstance(process, sk.Flow)
    model = sk.Model(net, process, "velocity" if flow else "v", learned_variance=network is not MLP)
    sampler = sk.Sampler(model, 5, solver)
    options = {"cond": cond, "uncond": 0 * cond, "guidance": guidance, "seed": 0}
    rollout = sampler.rollout((4, 3), **options)
    assert torch.equal(rollout.states, sampler((4, 3), trajectory=True, **options)[1])

    times, expected = [*sampler.plan.times, 0.0], []
    for n in range(5 if flow else 4):
        x, t = rollout.states[n], torch.full((4,), times[n], dtype=torch.float64)
        out, plain = net(x, t, cond), net(x, t, 0 * cond)
        out = torch.cat([torch.lerp(plain, out, guidance)[:, :3], out[:, 3:]], 1)
        expected.append(step(x, out, *times[n : n + 2]).log_prob(rollout.states[n + 1]).sum(1))
    expected = torch.stack(expected, 1)
    torch.testing.assert_close(rollout.log_prob[:, : expected.shape[1]], expected)
    assert flow or not rollout.log_prob[:, -1].any()

    weights = torch.randn(4, 2)
    actual, expected_gradients = (
        torch.autograd.grad((weights * values).sum(), list(net.parameters()))
        for values in (sampler.log_prob(rollout, steps=[3, 1]), expected[:, [3, 1]])
    )
    torch.testing.assert_close(actual, expected_gradients)


@pytest.mark.parametrize("name", GAUSSIAN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch", [3, 4000])
def test_the_first_ratio_is_exactly_one(name, dtype, batch, monkeypatch):
    monkeypatch.setattr("sdekern.engine.rollouts._MAX_PENDING_ELEMENTS", 50_000)
    net = (WithVariance if name == "learned" else MLP)().to(dtype)
    net.layers.append(torch.nn.Dropout())
    sampler = sk.Sampler(
        sk.Model(net, sk.VP(), "v", learned_variance=name == "learned"), 6, GAUSSIAN[name]
    )
    with torch.inference_mode():
        cond = torch.randn(batch, 3, dtype=dtype)
        guidance = {"guidance": 3.0, "uncond": 0 * cond, "guidance_interval": (0.3, 0.9)}
        rollout = sampler.rollout((batch, 3), cond=cond, seed=0, **guidance)
    again = sampler.log_prob(rollout)
    assert again.requires_grad and torch.equal(again, rollout.log_prob)
    assert rollout.states.dtype == torch.float32 and again.dtype == torch.float64
    again.sum().backward()
    if batch > 1000 and name != "learned":
        # The residuals are standard normal: -2 log p is χ² with 3 degrees, plus a constant.
        variances = rollout.log_prob.var(0)
        assert variances[variances > 0].tolist() == pytest.approx(
            [1.5] * (variances > 0).sum(), rel=0.15
        )


def test_a_rollout_accepts_a_custom_network_call():
    net, cond = MLP(), torch.randn(2, 3)
    sampler = sk.Sampler(sk.Model(lambda x, t: 1 / 0, sk.Flow(), "velocity"), 4, "flow_sde")
    run = sampler.start((2, 3), seed=0, record=True)
    with pytest.raises(ValueError, match="needs the whole run"):
        _ = run.rollout
    with torch.no_grad():
        while not run.done:
            run.x = run.x + 0.01
            run = copy.copy(run)
            run.step(net(run.input, run.time, cond))
    again = sampler.log_prob(run.rollout, predict=lambda x, t, step: net(x, t, cond))
    assert again.requires_grad and torch.equal(again, run.rollout.log_prob)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.lists(st.integers(0, 3), max_size=3))
def test_any_minibatch_of_any_steps(samples, steps):
    sampler = sk.Sampler(sk.Model(MLP(), sk.Flow(), "velocity"), 4, "flow_sde")
    options = {
        "cond": torch.randn(6, 3),
        "uncond": torch.zeros(1, 3),
        "guidance": 1 + torch.rand(6),
    }
    rollout = pickle.loads(pickle.dumps(sampler.rollout((6, 3), seed=0, **options)))
    part = sampler.log_prob(rollout[samples], steps, checkpoint=True)
    torch.testing.assert_close(part, rollout.log_prob[samples][:, steps], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("solver", "options", "message"),
    [
        ("ddim", {}, "adds no noise"),
        ("unipc", {}, "depend on earlier calls"),
        ("dpmpp_2m_sde", {}, "depend on earlier calls"),
        ("dpm_2_ancestral", {}, "depend on earlier calls"),
        (solvers.PredictorCorrector(from_norms=True), {}, "not Gaussian"),
        ("ddpm", {"image": torch.ones(2, 3), "mask": torch.ones(3)}, "no density"),
    ],
)
def test_unsupported_solvers_raise_before_any_call(solver, options, message):
    with pytest.raises(ValueError, match=message):
        sk.Sampler(sk.Model(lambda x, t: 1 / 0, sk.VP()), 5, solver).rollout((2, 3), **options)


def test_invalid_steps_and_rollouts_raise_before_any_call():
    rollout = sk.Sampler(sk.Model(MLP(), sk.VP()), 5, "ddpm").rollout((2, 3))
    broken = sk.Model(lambda x, t: 1 / 0, sk.VP())
    for steps, given_rollout, listed, message in [
        (5, rollout, [0, 5], "between 0 and 4"),
        (5, rollout, 3, "must list"),
        (5, rollout, [0.5], "must be an integer"),
        (5, rollout.states, None, "what rollout"),
        (6, rollout, None, "another solver or grid"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sk.Sampler(broken, steps, "ddpm").log_prob(given_rollout, listed)


def test_attention_rounds_identically_with_and_without_gradients():
    encoder = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).bfloat16()
    model = sk.Model(lambda x, t: encoder(x), sk.Flow(), "velocity", dtype=torch.bfloat16)
    sampler = sk.Sampler(model, 3, "flow_sde")
    rollout = sampler.rollout((2, 5, 16), seed=0)
    assert torch.equal(sampler.log_prob(rollout), rollout.log_prob)
    with torch.no_grad():
        assert torch.equal(sampler.log_prob(rollout), rollout.log_prob)
