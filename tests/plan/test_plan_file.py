import base64
import copy
import json
from dataclasses import fields, replace
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdekern as sk
from sdekern.model.fingerprint import TOLERANCE, get_weight_fingerprint
from sdekern.plan.calibration import Calibration
from sdekern.plan.file import CALIBRATION_KEYS, write_envelope
from tests.calibration.fields import field_guidance, field_model
from tests.support import LINEAR_BETAS, PROCESSES, gaussian, natural_prediction

# Written by the first release. Never write it again: later releases have to open it as it is.
VERSION_1 = Path(__file__).parent / "plan_version_1.json"
HERE = VERSION_1.parent  # nor any other file here
TWO_BUMPS = sk.GaussianMixture([[0.4] * 4, [-0.4] * 4], 0.25 * torch.eye(4).repeat(2, 1, 1))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


def assert_contains(actual, expected):
    if isinstance(expected, dict):
        for key in expected.keys() - {"version", "checksum"}:
            assert_contains(actual[key], expected[key])
    else:
        assert actual == expected


def assert_saved_unchanged(source, path):
    """A file of version 4 keeps its bytes, and an older one becomes version 4 with its values."""
    plan = sk.load_plan(source)
    plan.save(path)
    actual, expected = (json.loads(one.read_text()) for one in (path, source))
    assert actual["version"] == 4
    assert_contains(actual, expected)
    assert sk.load_plan(path).calibration == plan.calibration
    assert expected["version"] < 4 or path.read_bytes() == source.read_bytes()


def test_every_field_of_a_calibration_has_a_stored_key():
    assert sorted(CALIBRATION_KEYS.values()) == sorted(field.name for field in fields(Calibration))


def test_a_version_1_file_still_runs():
    plan = sk.load_plan(VERSION_1)
    model = TWO_BUMPS.model(sk.DiscreteVP(LINEAR_BETAS))
    exact, actual = (
        sk.sample(model, (64, 4), seed=0, **run) for run in ({"steps": 200}, {"solver": plan})
    )
    assert (actual - exact).square().mean().sqrt() < 2 * plan.calibration.fitted_error < 0.02
    assert (plan.nfe, plan.calibration.shape, plan.calibration.guidance) == (4, (4,), 1.0)


def test_a_calibrated_version_1_file_gives_the_samples_of_its_release():
    plan = sk.load_plan(HERE / "calibrated_version_1.json")
    x = sk.sample(TWO_BUMPS.model(sk.Flow(), "velocity"), (6, 4), solver=plan, seed=0)
    expected = json.loads((HERE / "calibrated_version_1_samples.json").read_text())
    torch.testing.assert_close(x, torch.tensor(expected))


class Network(torch.nn.Module):
    """The one that the version 2 files were calibrated for."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(400.0).sin().view(100, 4))

    def forward(self, x, t):
        return TWO_BUMPS.model(sk.VP()).net(x, t) + x @ self.weight[:4] / 1000


def test_a_version_2_file_keeps_its_threshold_and_fingerprint(path):
    plan, model = sk.load_plan(HERE / "plan_version_2.json"), sk.Model(Network(), sk.VP())
    expected = json.loads((HERE / "plan_version_2_samples.json").read_text())
    torch.testing.assert_close(
        sk.sample(model, (6, 4), solver=plan, seed=0), torch.tensor(expected)
    )
    assert plan.steps[0].stages[0].function == sk.solvers.DynamicThreshold(0.9)
    assert plan.calibration.weights == (
        pytest.approx(get_weight_fingerprint(model.net).values, abs=1e-4),
    )
    assert_saved_unchanged(HERE / "plan_version_2.json", path)


def test_a_version_2_file_keeps_what_a_pipeline_was_called_with():
    record = sk.load_plan(HERE / "pipeline_version_2.json").calibration
    assert (record.shape, record.strength, record.start_time) == ((4, 8, 8), 0.6, 601)
    assert (record.settings, record.worth.scheduler) == ({"guidance_scale": 3}, "PNDMScheduler")


@pytest.mark.parametrize("name", ["plan_version_3", "guided_version_3", "plan_version_4"])
def test_a_file_with_tensors_gives_the_samples_of_its_release(name, path):
    plan, expected = sk.load_plan(HERE / f"{name}.json"), HERE / f"{name}_samples.json"
    options = field_guidance(3) if "guided" in name else {}
    results = [
        sk.sample(field_model((2, 3, 4)), (3, 2, 3, 4), solver=one, seed=0, **options)
        for one in (plan, plan.scalars)
    ]
    torch.testing.assert_close(torch.stack(results), torch.tensor(json.loads(expected.read_text())))
    assert_saved_unchanged(HERE / f"{name}.json", path)


def test_a_version_4_file_of_a_run_is_saved_as_it_was(path):
    plan = sk.load_plan(HERE / "run_version_4.json")
    assert (plan.calibration.num_inference_steps, len(plan.calibration.timesteps)) == (12, 12)
    plan.save(path)
    assert path.read_bytes() == (HERE / "run_version_4.json").read_bytes()


def encoded(values, kind="<f4"):
    return base64.b64encode(np.array(values, kind).tobytes()).decode()


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("basis", "mean"), encoded([0.0] * 23), "23 numbers"),
        (("basis", "mean"), encoded([np.inf] * 24), "finite"),
        (("basis", "mean"), "gASV!", "base64"),
        (("basis", "mean"), 7, "damaged"),
        (("basis", "mean"), None, "numbers should hold"),
        (("basis", "bands"), encoded([200] * 24, "u1"), "numbers should hold"),
        (("basis", "axes"), [2, 3, 5], "has the axes"),
        (("basis", "axes"), [-2, -3, 4], "has the axes"),
        (("basis", "matrices"), [], "shorter"),
        (("basis",), None, "damaged"),
        (("steps", 2, "stages", 0, "stored"), [30], "no earlier step wrote"),
        (("steps", 2, "stages", 0, "lines"), [], "0 lines"),
        (("scalars", "levels"), [], "for 0 levels"),
    ],
    ids=str,
)
def test_invalid_tensors_raise_despite_the_checksum(place, value, message, path):
    content = json.loads((HERE / "plan_version_3.json").read_text())
    reduce(getitem, place[:-1], content)[place[-1]] = value
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="its checksum"):
        sk.load_plan(path)
    del content["checksum"]
    write_envelope(path, 3, content)
    with pytest.raises(ValueError, match=message):
        sk.load_plan(path)


@given(seed=st.integers(0, 1000), scale=st.floats(0.02, 10), layers=st.integers(1, 20))
def test_a_fingerprint_ignores_casts_and_detects_training(seed, scale, layers):
    torch.manual_seed(seed)
    net = torch.nn.Sequential(*(torch.nn.Linear(9, 9) for _ in range(layers)))
    for weight in net.parameters():
        torch.nn.init.normal_(weight, std=scale)
    expected = get_weight_fingerprint(net).values
    for casts in ([torch.float16], [torch.bfloat16], [torch.float16, torch.bfloat16]):
        cast = reduce(torch.nn.Module.to, casts, copy.deepcopy(net))
        assert get_weight_fingerprint(cast).matches(expected, TOLERANCE)
    with torch.no_grad():
        net[seed % layers].weight += scale / 4 * torch.randn(9, 9)
    assert not get_weight_fingerprint(net).matches(expected, TOLERANCE)


def test_a_loaded_plan_saves_the_same_values(path):
    assert_saved_unchanged(VERSION_1, path)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
@pytest.mark.parametrize("solver", ["unipc", "ddpm", sk.solvers.DDIM(clip=0.4)], ids=str)
def test_any_plan_gives_the_same_samples_after_a_round_trip(process, solver, path):
    model = gaussian(3).model(process, natural_prediction(process))
    plan = sk.Sampler(model, 6, solver).plan
    plan.save(path)
    before, after = (sk.sample(model, (5, 3), solver=p, seed=0) for p in (plan, sk.load_plan(path)))
    assert torch.equal(before, after)


def test_another_layout_and_float32_betas_are_accepted(path):
    path.write_text(json.dumps(json.loads(VERSION_1.read_text()), indent=4))
    model = gaussian(4).model(sk.DiscreteVP(torch.linspace(1e-4, 0.02, 1000)))
    assert sk.Sampler(model, solver=sk.load_plan(path)).plan.nfe == 4


@pytest.mark.parametrize(
    ("process", "prediction"),
    [
        (sk.DiscreteVP(LINEAR_BETAS), "v"),
        (sk.DiscreteVP(LINEAR_BETAS[:500]), "eps"),
        (sk.DiscreteVP(torch.linspace(1e-4**0.5, 0.02**0.5, 1000) ** 2), "eps"),
        (sk.VP(), "eps"),
    ],
)
def test_a_model_that_does_not_fit_is_never_called(process, prediction):
    model = sk.Model(lambda *_: pytest.fail("the network was called"), process, prediction)
    with pytest.raises(ValueError, match="This plan was made for DiscreteVP"):
        sk.sample(model, (2, 4), solver=sk.load_plan(VERSION_1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "not JSON"),
        (lambda text: text[:-40], "not JSON"),
        (lambda text: "[1, 2]", "not a plan"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "version 99.*Upgrade"),
        (lambda text: text.replace("7", "8"), "damaged: its checksum"),
        (lambda text: text.replace('"checksum"', '"sum"'), "damaged: it lacks 'checksum'"),
    ],
)
def test_a_damaged_file_is_named(damage, message, path):
    path.write_text(damage(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=message) as caught:
        sk.load_plan(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reads": (9,)}, "no earlier step wrote"),
        ({"writes": (10**9,)}, "names the slots"),
        ({"writes": (0, 1, 2, 3)}, "more slots than"),
        ({"lines": ()}, "0 lines"),
        ({"lines": ((1.0,),)}, "finite numbers"),
        ({"bound": float("nan")}, "finite numbers"),
    ],
)
def test_an_invalid_table_raises_despite_its_checksum(change, message, path):
    plan = sk.load_plan(VERSION_1)
    replace(plan, steps=(plan.steps[0]._replace(**change), *plan.steps[1:])).save(path)
    with pytest.raises(ValueError, match=message):
        sk.load_plan(path)


def test_a_plan_with_python_functions_cannot_be_saved(path):
    solver = sk.solvers.DDPM(variance="learned")
    with pytest.raises(ValueError, match="a file cannot hold"):
        sk.Sampler(gaussian().model(sk.VP()), 3, solver).plan.save(path)
    assert not path.exists()


def test_a_loaded_process_cannot_be_evaluated():
    with pytest.raises(ValueError, match="use the model's own"):
        sk.load_plan(VERSION_1).process.level(3.0)


def test_plans_with_tensors_are_compared_by_value():
    names = ("plan_version_3", "plan_version_3", "guided_version_3")
    first, again, other = (sk.load_plan(HERE / f"{name}.json") for name in names)
    assert first.steps == again.steps != other.steps
    banded = next(stage.function for stage in again.stages if hasattr(stage.function, "basis"))
    banded.basis.bands[0] += 1
    assert first.steps != again.steps
