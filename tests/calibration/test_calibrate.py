import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import sdekern as sk
from sdekern.calibration.model_runner import ModelRunner
from sdekern.calibration.teacher import OdeTeacher
from sdekern.calibration.workload import Workload
from tests.support import LINEAR_BETAS, PROCESSES, gaussian, natural_prediction

DIMENSIONS = 6
MIXTURE = sk.GaussianMixture.random(DIMENSIONS, components=3, spread=0.6)
QUICK = {"seed": 0, "paths": 192, "teacher_steps": 64, "rounds": 1, "progress": False}
NOISE = torch.randn(256, DIMENSIONS, generator=torch.Generator().manual_seed(1))


def calibrate(model, nfe=5, shape=(DIMENSIONS,), **options):
    return sk.calibrate(model, shape, nfe, **QUICK | options)


def distances(model, *runs, noise=NOISE, **options):
    """The mean distance of each run, a dict of `sample` keywords, to the converged solution."""
    exact = sk.sample(model, noise=noise, steps=200, solver="unipc", grid="log_snr", **options)
    results = (sk.sample(model, noise=noise, **run, **options) for run in runs)
    return [float((x - exact).square().mean(1).sqrt().mean()) for x in results]


def guided_model():
    """Label k selects component k of the mixture, and -1 the whole of it."""
    process = sk.VP()
    covariances = MIXTURE.axes * MIXTURE.variances[:, None] @ MIXTURE.axes.mT
    parts = [
        sk.GaussianMixture(m[None], c[None])
        for m, c in zip(MIXTURE.means, covariances, strict=True)
    ]
    nets = [mixture.model(process).net for mixture in (*parts, MIXTURE)]

    def net(x, t, label):
        return torch.stack([one(x, t) for one in nets])[label, torch.arange(len(x))]

    return sk.Model(net, process)


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
def test_five_calls_have_a_lower_error_than_ten_of_the_built_in_solvers(process):
    model = MIXTURE.model(process, natural_prediction(process))
    plan = calibrate(model)
    baselines = [{"solver": name, "steps": 10} for name in ("ddim", "dpmpp_2m", "unipc", "ipndm")]
    actual, *baseline = distances(model, {"solver": plan}, *baselines)
    assert plan.nfe == 5
    assert plan.calibration.fit_won
    assert actual < min(baseline)


@pytest.mark.parametrize("prediction", ["score", "x0", "v", "velocity"])
def test_every_prediction_type_fits(prediction):
    record = calibrate(MIXTURE.model(sk.VP(), prediction), rounds=0).calibration
    assert record.fitted_error < record.built_in_error / 2


def test_zero_terminal_snr():
    betas = torch.cat([LINEAR_BETAS[:-1], torch.ones(1)])
    assert calibrate(MIXTURE.model(sk.DiscreteVP(betas), "v"), rounds=0).calibration.fit_won


def test_refinement_lowers_the_error():
    model, guidance = guided_model(), {"uncond": torch.tensor([-1]), "guidance": 2.5}
    options = {"cond": torch.arange(3), "tensors": False, **guidance}
    plans = [calibrate(model, 6, **options, rounds=rounds) for rounds in (0, 4)]
    runs, labels = ({"solver": plan} for plan in plans), torch.arange(len(NOISE)) % 3
    plain, refined = distances(model, *runs, cond=labels, **guidance)
    assert refined < 0.8 * plain


def test_nfe_values_share_one_teacher_and_are_independent():
    passes = []
    exact = MIXTURE.model(sk.VE())

    def net(x, t):
        passes[-1] += len(x)
        return exact.net(x, t)

    def counted(nfe):
        passes.append(0)
        return calibrate(replace(exact, net=net), nfe, rounds=0, check=False)

    together, apart = counted([3, 2]), [counted(3), counted(2)]
    assert [plan.steps for plan in together] == [plan.steps for plan in apart]
    teacher = Workload(QUICK["paths"], QUICK["paths"] // 3, QUICK["teacher_steps"]).teacher_passes
    assert passes[0] == passes[1] + passes[2] - teacher


@pytest.mark.parametrize("nfe", [1, 2, 15])
def test_the_reported_error_is_the_error_on_unseen_noise(nfe):
    # 15 calls is more history than the kernel has slots for.
    model = gaussian(DIMENSIONS).model(sk.VE()) if nfe == 1 else MIXTURE.model(sk.VE())
    plan = calibrate(model, nfe, rounds=0, teacher_steps=200)
    record = plan.calibration
    exact = sk.sample(model, noise=NOISE, steps=600, solver="ipndm", grid="karras")
    error = (sk.sample(model, noise=NOISE, solver=plan) - exact).square().mean().sqrt()
    assert (plan.nfe, record.fit_won, record.held_out) == (nfe, True, 64)
    assert record.fitted_error / 2.5 < error < 2.5 * record.fitted_error


def test_the_built_in_plan_is_returned_where_it_is_better():
    # The fitted paths all get one width of data, and the held-out paths another.
    model = sk.Model(lambda x, t, std: x * t[:, None] / (std**2 + t[:, None] ** 2), sk.VE())
    widths = torch.tensor([[0.2]] * 6 + [[2.0]] * 2)
    plan = calibrate(model, 12, cond=widths, paths=6, rounds=0)
    record = plan.calibration
    solver, _, _, grid, _ = record.built_in.split()
    assert record.built_in_error < record.fitted_error
    assert plan.steps == sk.Sampler(model, 12, solver, grid).plan.steps
    assert "built-in one" in str(record)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_plan_is_accurate_on_a_half_precision_network(dtype):
    exact = MIXTURE.model(sk.VP())
    rounded = replace(exact, net=lambda x, t: exact.net(x.float(), t).to(dtype), dtype=dtype)
    truth = sk.sample(exact, noise=NOISE, steps=200)
    plans = [calibrate(model, 8, rounds=0) for model in (exact, rounded)]
    stock, *actual = (
        (sk.sample(rounded, noise=NOISE, solver=solver, steps=8) - truth).norm(dim=1).mean()
        for solver in ("unipc", *plans)
    )
    assert max(actual) < stock / 3


def test_guidance_is_fitted_and_recorded():
    model, free = guided_model(), torch.tensor([-1])
    plan = calibrate(model, cond=torch.arange(3), uncond=free, guidance=2.5, rounds=0)
    options = {"cond": torch.arange(len(NOISE)) % 3, "uncond": free, "guidance": 2.5}
    actual, stock = distances(model, {"solver": plan}, {"solver": "unipc", "steps": 10}, **options)
    assert actual < stock
    options |= {"noise": NOISE, "solver": plan}
    weights = torch.full((len(NOISE),), 2.5)
    each = sk.sample(model, **options | {"guidance": weights})
    torch.testing.assert_close(each, sk.sample(model, **options))
    weights[1] = 3.0
    for wrong in [{"guidance": 1.0}, {"guidance": weights}, {"guidance_rescale": 0.7}]:
        with pytest.raises(ValueError, match=r"calibrated with guidance=2\.5"):
            sk.sample(model, **options | wrong)


def test_calls_do_not_exceed_batch_size():
    exact, seen = gaussian(DIMENSIONS).model(sk.VE()), []

    def net(x, t, label, shared):
        assert not torch.is_grad_enabled()
        assert shared.shape == (len(x), 2)
        seen.append(label.tolist())
        return exact.net(x, t)

    cond = {"label": torch.arange(3), "shared": torch.zeros(1, 2)}
    calibrate(replace(exact, net=net), 1, cond=cond, paths=8, teacher_steps=8, batch_size=5)
    assert {label for labels in seen for label in labels} == {0, 1, 2}
    assert max(map(len, seen)) == 5


def test_the_seed_determines_the_plan_and_its_noise_differs_from_sampling_noise():
    exact, seen = MIXTURE.model(sk.VP()), []

    def net(x, t):
        seen.append(x)
        return exact.net(x, t)

    model = replace(exact, net=net)
    first, again, other = (calibrate(model, 2, seed=seed, rounds=0) for seed in (0, 0, 1))
    assert first.steps == again.steps != other.steps
    for stream in ("initial", "step"):
        assert torch.cdist(seen[0], sk.ops.randn((512, 6), seed=0, stream=stream)).min() > 0.05


@pytest.mark.parametrize("shape", [(), (1,), (2, 1, 3)])
def test_shapes_and_float64(shape):
    model = replace(gaussian(int(np.prod(shape))).model(sk.VP()), dtype=torch.float64)
    model = replace(
        model, shape=shape, net=lambda x, t, net=model.net: net(x.view(len(x), -1), t).view_as(x)
    )
    x = sk.sample(model, (2000, *shape), solver=calibrate(model, 2, None, rounds=0), seed=0)
    assert float(x.std()) == pytest.approx(0.5, rel=0.05)


def test_data_that_is_one_point():
    model = sk.Model(lambda x, t: torch.zeros_like(x), sk.VP(), "x0")
    assert sk.sample(model, noise=NOISE, solver=calibrate(model, 3)).abs().max() < 1e-4


def test_the_teacher_interpolates_between_its_steps():
    model = replace(gaussian(DIMENSIONS).model(sk.VE()), dtype=torch.float64)
    teacher = OdeTeacher(
        ModelRunner(model, (DIMENSIONS,), 0, {"cond": None}, {}, 3), Workload(8, 2, 200)
    )
    for sigma in (0.0021, 0.37, 79.0):
        exact = 80 * teacher.noise[2:7] * np.hypot(sigma, 0.5) / np.hypot(80, 0.5)
        call = np.log(sigma), range(2, 7)
        torch.testing.assert_close(teacher.get_state(*call), exact, rtol=1e-3, atol=0)
        x0 = exact * 0.25 / (0.25 + sigma**2)
        torch.testing.assert_close(teacher.get_x0(*call), x0, rtol=5e-3, atol=1e-5)


@pytest.mark.parametrize(
    "clipping", [{"clip": 0.7}, {"threshold": sk.solvers.DynamicThreshold(0.9)}], ids=str
)
def test_the_plan_applies_and_stores_the_models_clipping(clipping, tmp_path):
    plain = MIXTURE.model(sk.VP())
    model = replace(plain, **clipping)
    calibrate(model, 6, rounds=0).save(tmp_path / "plan.json")
    plan = sk.load_plan(tmp_path / "plan.json")
    actual, built_in = distances(model, {"solver": plan}, {"steps": 6})
    assert actual < built_in < distances(plain, {"solver": plan})[0]
    assert torch.equal(*(sk.sample(one, noise=NOISE, solver=plan) for one in (model, plain)))


@pytest.mark.parametrize("declared", [True, False])
def test_a_network_with_integer_timesteps_is_called_at_integers(declared):
    exact = MIXTURE.model(sk.DiscreteVP(np.linspace(1e-3, 0.2, 100)))
    model = replace(exact, net=lambda x, t: exact.net(x, t.long().float()), integer_time=declared)
    plan = calibrate(model, rounds=1)
    assert all(time == int(time) for time in plan.times)
    actual, built_in = distances(exact, {"solver": plan}, {"steps": 5})
    assert actual < built_in / 2
    few = replace(model, process=sk.DiscreteVP([0.1, 0.5, 0.9]), integer_time=True)
    with pytest.raises(ValueError, match="only 3 of the indices"):
        calibrate(few)


@pytest.mark.parametrize("wrapped", [False, True])
def test_another_shape_or_other_weights_raise(wrapped):
    class Network(torch.nn.Linear):
        def forward(self, x, t):
            return super().forward(x.to(self.weight.dtype)).tanh()

    net = Network(DIMENSIONS, DIMENSIONS)
    model = sk.Model((lambda x, t: net(x, t)) if wrapped else net, sk.Flow(), "velocity")
    plan = calibrate(model, 2, rounds=0)
    expected = sk.sample(model, noise=NOISE, solver=plan)
    with pytest.raises(ValueError, match=r"shape \(6,\), got \(2, 6\)"):
        sk.sample(model, (1, 2, DIMENSIONS), solver=plan)
    half = replace(model, net=copy.deepcopy(net).bfloat16())
    torch.testing.assert_close(
        sk.sample(half, noise=NOISE, solver=plan), expected, atol=0.1, rtol=0
    )
    net.load_state_dict(Network(DIMENSIONS, DIMENSIONS).state_dict())
    with pytest.raises(ValueError, match="other weights"):
        sk.sample(model, noise=NOISE, solver=plan)
    assert sk.sample(model, noise=NOISE, solver=replace(plan, calibration=None)).isfinite().all()


@pytest.mark.parametrize("prediction", ["eps", "x0"])
@pytest.mark.parametrize("scale", [2.0**-12, 2.0**9])
def test_calibration_is_equivariant_when_data_and_process_are_rescaled(scale, prediction):
    unit_model = MIXTURE.model(sk.VE(), prediction)

    def sample_and_report(scale):
        def net(x, t):
            return unit_model.net(x / scale, t / scale) * (scale if prediction == "x0" else 1)

        model = sk.Model(net, sk.VE(0.002 * scale, 80 * scale), prediction)
        plan = calibrate(model, 4, paths=24, teacher_steps=24, rounds=0)
        x = sk.sample(model, noise=NOISE, solver=plan)
        return x / scale, plan.calibration.fitted_error / scale

    torch.testing.assert_close(sample_and_report(scale), sample_and_report(1), atol=1e-3, rtol=0)


def test_a_wrong_keyword_names_the_function():
    with pytest.raises(TypeError, match=r"calibrate\(\) got an unexpected keyword argument 'sed'"):
        calibrate(MIXTURE.model(sk.VP()), sed=0)


def test_progress_bar(capsys):
    calibrate(MIXTURE.model(sk.VE()), 1, rounds=0, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nfe": 0}, ValueError, "nfe must be at least 1, got 0"),
        ({"nfe": []}, ValueError, "one or more budgets"),
        ({"nfe": 51}, ValueError, "at most 50"),
        ({"nfe": 2.5}, TypeError, "nfe must be an integer"),
        ({"nfe": "10"}, TypeError, "nfe must be an integer"),
        ({"shape": None}, ValueError, "pass the shape"),
        ({"shape": 6}, TypeError, "shape must be a tuple"),
        ({"shape": (0, 3)}, ValueError, "no empty dimension"),
        ({"paths": 3}, ValueError, "paths must be at least 4"),
        ({"teacher_steps": 9}, ValueError, "teacher_steps must be at least 10"),
        ({"paths": 10**9}, ValueError, "paths must be at most"),
        ({"teacher_steps": 10**9}, ValueError, "teacher_steps must be at most"),
        ({"rounds": 10**9}, ValueError, "rounds must be at most"),
        ({"shape": (10**6,), "paths": 1000}, ValueError, "would store 477 GiB"),
        ({"rounds": -1}, ValueError, "rounds must be at least 0"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"seed": -1}, ValueError, "seed must lie between"),
        ({"guidance": 2.0}, ValueError, "guidance needs uncond"),
        ({"guidance_rescale": 2.0}, ValueError, r"guidance_rescale must be a number in \[0, 1\]"),
        ({"cond": (torch.ones(2), torch.ones(3))}, ValueError, r"leading sizes \[2, 3\]"),
    ],
)
def test_bad_input_fails_before_any_network_call(options, error, message):
    model = sk.Model(lambda *_: pytest.fail("the network was called"), sk.VP())
    with pytest.raises(error, match=message):
        calibrate(model, **options)


def test_a_network_that_returns_nan_is_an_error():
    with pytest.raises(sk.SampleError, match="non-finite"):
        calibrate(sk.Model(lambda x, t: x * torch.nan, sk.VP()))
