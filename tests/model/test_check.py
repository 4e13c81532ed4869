import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import sdekern as sk
from tests.support import CIFAR_MODEL, MLP, PROCESSES, ROOT, gaussian, natural_prediction

MIXTURE = sk.GaussianMixture.random(2)
DATA = MIXTURE.sample(256).float()
IMAGES = ROOT.parent / "shared" / "data" / "cifar10_test_0-49.npy"
ALL = PROCESSES | {"cosine": sk.LinearSDE.from_scales(torch.cos, torch.sin, (1e-3, math.pi / 2))}
each_process = pytest.mark.parametrize("process", ALL.values(), ids=ALL)
each_prediction = pytest.mark.parametrize("prediction", ["eps", "score", "x0", "v", "velocity"])


@each_process
@each_prediction
def test_exact_model_passes_and_untrained_model_fails(process, prediction):
    for mixture in (MIXTURE, gaussian(3)):
        assert sk.check(mixture.model(process, prediction), mixture.sample(256)).ok
    report = sk.check(sk.Model(MLP(2), process, prediction), DATA)
    assert not report.ok and "untrained" in str(report)


@each_process
def test_a_briefly_trained_model_passes(process):
    net, pool, high = MLP(2, 64), MIXTURE.sample(5000).float(), process.time_range[1]

    def scaled(x, t):
        if isinstance(process, sk.VE):
            return net(x / (1 + t[:, None] ** 2).sqrt(), t.log() / 4)
        return net(x, t / high)

    model = sk.Model(scaled, process, natural_prediction(process))
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for _ in range(200):
        optimizer.zero_grad()
        model.loss(pool[torch.randint(5000, (256,))]).mean().backward()
        optimizer.step()
    assert sk.check(model, DATA).ok
    assert not sk.check(replace(model, prediction="x0"), DATA).ok


@pytest.mark.parametrize(
    ("process", "trained", "declared"),
    [
        *[(process, "score", "eps") for process in ALL.values()],
        *[(ALL[name], "velocity", "v") for name in ("Flow", "VP")],
        (sk.Flow(), "v", "velocity"),
        (sk.VE(), "x0", "eps"),
    ],
)
def test_check_reports_wrong_prediction_type(process, trained, declared):
    report = sk.check(replace(MIXTURE.model(process, trained), prediction=declared), DATA)
    assert not report.ok and f'prediction type is "{trained}"' in str(report)


@pytest.mark.parametrize(
    ("process", "prediction", "sign", "transform_time", "hint"),
    [
        (sk.Flow(), "velocity", -1, lambda t: 1 - t, "other way, as 1 - t, and negate"),
        (sk.Flow(), "velocity", 1, lambda t: t / 1000, "scale, 1000 * t"),
        (ALL["DiscreteVP"], "eps", 1, lambda t: (999 * t).clamp(max=999), "scale, 0.001"),
        (sk.VE(0.01, 50), "score", 1, lambda t: 0.01 * 5000**t, "log(t / 0.01) / log(50 / 0.01)"),
    ],
)
def test_check_reports_wrong_time_convention(process, prediction, sign, transform_time, hint):
    exact, calls = MIXTURE.model(process, prediction), []

    def net(x, t):
        calls.append(t)
        return sign * exact.net(x, transform_time(t))

    report = sk.check(replace(exact, net=net), DATA)
    assert not report.ok and hint in str(report) and len(calls) <= 9


def test_check_reports_wrong_data_range():
    mixture = sk.GaussianMixture([[-0.6, 0.5], [0.6, -0.5]], 0.01 * torch.eye(2).repeat(2, 1, 1))
    model, data = mixture.model(sk.VP()), mixture.sample(256).clamp(-1, 1)
    assert sk.check(model, data).ok
    assert "2 * data - 1" in str(sk.check(model, (data + 1) / 2))
    assert "data / 127.5 - 1" in str(sk.check(model, (data + 1) * 127.5))


def test_check_repeats_cond_and_preserves_mode_and_rng_state():
    exact, dropout = gaussian(2, 0.1).model(sk.VE(), "x0"), torch.nn.Dropout(0.9)
    model = replace(exact, net=lambda x, t, mean: dropout(mean) + exact.net(x - mean, t))
    means = torch.randn(50, 2)
    data, state = means + 0.1 * torch.randn(50, 2), torch.get_rng_state()
    assert sk.check(model, data, cond={"mean": means}).error < 0.2
    assert dropout.training and torch.equal(state, torch.get_rng_state())


def test_check_keeps_integer_times_in_range():
    exact = MIXTURE.model(ALL["DiscreteVP"])
    times = []
    model = replace(exact, net=lambda x, t: times.append(t) or exact.net(x, t), integer_time=True)
    assert sk.check(model, DATA).ok and all(0 <= t.min() <= t.max() <= 999 for t in times)


def test_nan_is_reported():
    assert "NaN" in str(sk.check(sk.Model(lambda x, t: x * math.nan, sk.VP()), DATA))


@pytest.mark.parametrize("data", [DATA[:0], DATA * math.nan, DATA * 0, DATA.long(), DATA.numpy()])
def test_invalid_data_raises_before_any_network_call(data):
    with pytest.raises((TypeError, ValueError), match="data must"):
        sk.check(sk.Model(lambda x, t: pytest.fail("called"), sk.VP()), data)


@pytest.mark.slow
@pytest.mark.skipif(not IMAGES.exists(), reason="needs CIFAR-10 images")
def test_check_detects_data_range_on_cifar():
    pytest.importorskip("diffusers")
    try:
        model = sk.from_pretrained(CIFAR_MODEL)
    except FileNotFoundError as error:
        pytest.skip(str(error))
    images = torch.from_numpy(np.load(IMAGES)[:8]).permute(0, 3, 1, 2) / 255
    assert sk.check(model, 2 * images - 1).ok
    assert "2 * data - 1" in str(sk.check(model, images))


def make_schedules():
    kept = np.cos((np.linspace(0, 1, 1001) + 0.008) / 1.008 * math.pi / 2) ** 2
    betas = {
        "linear": np.linspace(1e-4, 0.02, 1000),
        "cosine": np.minimum(1 - kept[1:] / kept[:-1], 0.999),
        "scaled linear": np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2,
        "sigmoid": 1e-4 + 0.0199 / (1 + np.exp(-np.linspace(-6, 6, 1000))),
    }
    return {name: sk.DiscreteVP(values) for name, values in betas.items()}


SCHEDULES = make_schedules()


@pytest.mark.parametrize("prediction", ["eps", "v", "x0"])
@pytest.mark.parametrize("trained", SCHEDULES)
@pytest.mark.parametrize("wrapped", SCHEDULES)
def test_check_reports_wrong_beta_schedule(trained, wrapped, prediction):
    if (trained, wrapped, prediction) == ("linear", "scaled linear", "v"):
        pytest.xfail("the best times lower the error by only 1%, as they can by chance")
    exact, calls = MIXTURE.model(SCHEDULES[trained], prediction), []
    model = sk.Model(
        lambda x, t: calls.append(t) or exact.net(x, t), SCHEDULES[wrapped], prediction
    )
    report = sk.check(model, DATA)
    assert report.ok == (trained == wrapped) and len(calls) <= 9
    assert report.ok or "another noise schedule" in report.finding


@pytest.mark.parametrize("wrapped", [sk.VP(beta_max=10), sk.VP(beta_max=40), sk.SubVP()], ids=str)
def test_check_reports_wrong_continuous_schedule(wrapped):
    report = sk.check(replace(MIXTURE.model(sk.VP()), process=wrapped), DATA)
    assert "another noise schedule" in report.finding


def scale_mixture(scale):
    covariances = MIXTURE.axes * MIXTURE.variances[:, None] @ MIXTURE.axes.mT
    return sk.GaussianMixture(scale * MIXTURE.means, scale**2 * covariances)


@pytest.mark.parametrize(
    ("process", "scale", "cause"),
    [
        (sk.LinearSDE(lambda t: -1.0, lambda t: 2**0.5, (1e-4, 1)), 1, "highest noise level"),
        (sk.VE(), 100, "highest noise level"),
        (sk.VP(beta_max=3), 1, "highest noise level"),
        (sk.VE(), 1e-3, "lowest noise level"),
    ],
)
def test_check_reports_noise_range_that_does_not_span_the_data(process, scale, cause):
    report = sk.check(scale_mixture(scale).model(process), scale * DATA)
    assert not report.ok and cause in report.finding and "range of" not in report.finding


@pytest.mark.parametrize("scale", [2.0**-10, 0.1, 300])
@pytest.mark.parametrize("name", ["VE", "flow"])
def test_check_is_equivariant_under_rescaling(name, scale):
    def run_check(scale):
        process = sk.VE(0.002 * scale, 80 * scale)
        if name == "flow":
            process = sk.LinearSDE.from_scales(lambda t: 1 - t, lambda t: scale * t, (1e-5, 1))
        return sk.check(scale_mixture(scale).model(process, "x0"), scale * DATA)

    report = run_check(scale)
    assert report.ok and report.error == pytest.approx(run_check(1).error, rel=1e-3)


@pytest.mark.parametrize(("name", "prediction"), [("VP", "eps"), ("cosine", "v"), ("Flow", "x0")])
def test_conditional_network_is_not_reported_as_another_schedule(name, prediction):
    def draw_data():
        means = 2.0 * torch.randint(2, (256, 1)).expand(-1, 2) - 1
        return means + 0.3 * torch.randn(256, 2), means

    net = MLP(4, 64)
    model = sk.Model(lambda x, t, c: net(torch.cat([x, c], 1), t)[:, :2], ALL[name], prediction)
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for step in range(1, 401):
        x0, means = draw_data()
        optimizer.zero_grad()
        model.loss(x0, cond=means).mean().backward()
        optimizer.step()
        if step % 200 == 0:
            assert sk.check(model, x0, cond=means, seed=step).ok
