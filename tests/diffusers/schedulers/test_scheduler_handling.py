"""What pipelines do to a scheduler, and what a step may cost."""

import copy
import inspect
import pickle
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from sdekern.diffusers.schedulers import launch
from sdekern.diffusers.schedulers.patches import FUSED_HELPERS
from sdekern.diffusers.schedulers.tables import HostTables
from tests.diffusers.support import (
    ANCESTRAL,
    COG_DDIM,
    COG_DPM,
    DDIM,
    DDPM,
    DPM,
    EDM_DPM,
    EDM_EULER,
    EULER,
    FLOW,
    HEUN,
    LCM,
    NAMES,
    PNDM,
    STEPPED,
    UNIPC,
    assert_same_outputs,
    create_scheduler_pair,
    distance,
    fused,
    network,
    ready,
    run,
    seeded,
    start,
    step_once,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

COUNTED = [EULER, ANCESTRAL, HEUN, DPM, UNIPC, FLOW, EDM_DPM, EDM_EULER]
NOISY = [
    (DDIM, {}, {"eta": 1.0}),
    (DDPM, {}, {}),
    (EULER, {}, {"s_churn": 3.0}),
    (ANCESTRAL, {}, {}),
    (DPM, {"algorithm_type": "sde-dpmsolver++", "thresholding": True, "sample_max_value": 9.0}, {}),
    (FLOW, {"stochastic_sampling": True}, {}),
    (LCM, {}, {}),
    (EDM_DPM, {"algorithm_type": "sde-dpmsolver++"}, {}),
    (COG_DPM, {}, {}),
]


def assert_edit_is_followed(name, between):
    upstream, fused_scheduler = ready(name)
    assert_same_outputs(run(fused_scheduler, between=between), run(upstream, between=between))


@pytest.mark.parametrize("name", COUNTED)
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_sigmas_edited_or_replaced_during_a_run(name, mode):
    def between(scheduler, n):
        if n == 2:
            scheduler.sigmas[3:] *= 0.8
        if n == 4:
            scheduler.sigmas = scheduler.sigmas * 0.9

    with mode():
        assert_edit_is_followed(name, between)


@pytest.mark.parametrize("name", [DDIM, DDPM, PNDM, LCM, COG_DDIM, COG_DPM])
def test_tables_edited_or_replaced_during_a_run(name):
    def between(scheduler, n):
        if n == 2:
            scheduler.alphas_cumprod = scheduler.alphas_cumprod**0.9
            scheduler.final_alpha_cumprod = torch.tensor(0.99) if name == COG_DPM else 0.99
        if n == 3:
            scheduler.alphas_cumprod.share_memory_().mul_(0.95)

    assert_edit_is_followed(name, between)


def test_a_table_that_the_host_cannot_view_is_copied_again_after_an_edit():
    """bfloat16 takes the same route as a table on a GPU."""
    tables, table = HostTables(), torch.ones(3, dtype=torch.bfloat16)
    first = tables.get_table("sigmas", table)
    assert tables.get_table("sigmas", table) is first
    with torch.inference_mode():
        table[1] = 0.5
        assert tables.get_table("sigmas", table).values == [1.0, 0.5, 1.0]
        unversioned = table.clone()
        tables.get_table("sigmas", unversioned)
        unversioned[0] = 2.0
        assert tables.get_table("sigmas", unversioned).values == [2.0, 0.5, 1.0]


@pytest.mark.parametrize("name", [EULER, ANCESTRAL, DPM, UNIPC, FLOW])
def test_a_rewound_step_index(name):
    def between(scheduler, n):
        if n == 4:
            scheduler._step_index -= 1

    assert_edit_is_followed(name, between)


@pytest.mark.parametrize("name", [DDIM, DDPM, EULER, HEUN, DPM, UNIPC, LCM, COG_DDIM])
def test_config_assigned_or_registered_during_a_run(name):
    def between(scheduler, n):
        if n == 2:
            scheduler.config.clip_sample = False
            scheduler.config.prediction_type = "v_prediction"
        if n == 4:
            scheduler.register_to_config(prediction_type="sample")

    assert_edit_is_followed(name, between)


@pytest.mark.parametrize("name", [DPM, UNIPC])
def test_history_sliced_during_a_run(name):
    results = []
    for scheduler in ready(name, solver_order=3):
        x = run(scheduler, times=scheduler.timesteps[:3])[-1].prev_sample
        scheduler.model_outputs = [output[:, :, [0, -1]] for output in scheduler.model_outputs]
        if name == UNIPC:
            scheduler.last_sample = scheduler.last_sample[:, :, [0, -1]]
        results.append(run(scheduler, x[:, :, [0, -1]], times=scheduler.timesteps[3:]))
    assert_same_outputs(results[1], results[0])


@pytest.mark.parametrize("name", STEPPED)
@pytest.mark.parametrize("set_begin_index", [False, True])
def test_starting_at_a_later_step(name, set_begin_index):
    results = []
    for scheduler in ready(name):
        if set_begin_index and hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(2 * scheduler.order)
        results.append(run(scheduler, times=scheduler.timesteps[2 * scheduler.order :]))
    assert_same_outputs(results[1], results[0])


@pytest.mark.parametrize("name", STEPPED)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_copy_made_during_a_run_is_independent(name, duplicate):
    scheduler = ready(name)[1]
    x = run(scheduler, times=scheduler.timesteps[:3])[-1].prev_sample
    duplicated, rest = duplicate(scheduler), scheduler.timesteps[3:]
    assert_same_outputs(run(scheduler, x, times=rest), run(duplicated, x, times=rest), 1e-12)


@pytest.mark.parametrize("name", STEPPED)
def test_no_input_is_written_and_no_output_reused(name):
    scheduler, retained = ready(name)[1], []
    x = start(scheduler)
    for t in scheduler.timesteps:
        out = network(x, t)
        retained += [(tensor, tensor.clone()) for tensor in (x, out)]
        output = step_once(scheduler, x, t, lambda *_, out=out: out)
        retained += [(tensor, tensor.clone()) for tensor in output.values()]
        x = output.prev_sample
    assert all(torch.equal(tensor, before) for tensor, before in retained)


@pytest.mark.parametrize("name", STEPPED)
def test_one_launch_for_each_step_and_no_tensor_read(name):
    scheduler = ready(name)[1]
    reads = ["item", "tolist", "numpy", "nonzero", "__int__", "__float__", "__bool__", "__index__"]
    with (
        mock.patch.object(launch, "step", wraps=launch.step) as step,
        mock.patch.multiple(
            torch.Tensor, **dict.fromkeys(reads, mock.Mock(side_effect=AssertionError))
        ),
    ):
        run(scheduler, torch.randn(2, 3))
    assert step.call_count == len(scheduler.timesteps)


@pytest.mark.parametrize(
    ("name", "config"),
    [(name, {}) for name in STEPPED] + [(DDPM, {"thresholding": True, "sample_max_value": 3.0})],
)
def test_gradients_match_upstream(name, config):
    gradients = []
    for scheduler in ready(name, **config):
        x, weight = start(scheduler).requires_grad_(), torch.tensor(0.9, requires_grad=True)
        result = run(scheduler, x, lambda x, t, weight=weight: weight * network(x, t))[-1]
        gradients.append(torch.autograd.grad(result.prev_sample.square().sum(), (x, weight)))
    assert all(
        distance(actual, expected) < 1e-4 for expected, actual in zip(*gradients, strict=True)
    )


def test_gradients_through_the_langevin_step_size():
    gradients = []
    for scheduler in create_scheduler_pair("ScoreSdeVeScheduler", num_train_timesteps=10):
        x = torch.randn(2, 5, generator=seeded(1), requires_grad=True)
        result = scheduler.step_correct(-x.sin(), x, generator=seeded()).prev_sample
        gradients.append(torch.autograd.grad(result.square().sum(), x)[0])
    assert distance(gradients[1], gradients[0]) < 1e-4


def test_a_schedule_with_a_tangent_is_rejected():
    scheduler = ready(EULER)[1]
    x, sigmas = start(scheduler), scheduler.sigmas

    def result(sigmas):
        scheduler.sigmas = sigmas
        return run(scheduler, x)[-1].prev_sample

    with pytest.raises(ValueError, match="constants"):
        torch.func.jvp(result, (sigmas,), (sigmas,))


def test_a_schedule_that_needs_gradients_is_rejected():
    scheduler = ready(EULER)[1]
    x = start(scheduler)
    scheduler.sigmas = scheduler.sigmas.clone().requires_grad_()
    with pytest.raises(ValueError, match="requires grad"):
        run(scheduler, x)


@pytest.mark.parametrize(("name", "config", "options"), NOISY)
def test_kernel_noise_has_the_upstream_std_and_depends_on_the_generator(name, config, options):
    def first_step(generator, in_kernel=True):
        scheduler = ready(name, **config)[1]
        scheduler.kernel_noise = in_kernel
        x = torch.zeros(len(generator) if isinstance(generator, list) else 2, 1, 4000)
        t = scheduler.timesteps[0]
        return step_once(scheduler, x, t, lambda x, t: x, generator, **options).prev_sample

    generator = seeded()
    actual, following, drawn = (
        first_step(generator),
        first_step(generator),
        first_step(seeded(), False),
    )
    assert float(actual.std()) == pytest.approx(float(drawn.std()), rel=0.05)
    assert torch.equal(actual, first_step(seeded()))
    assert (
        min(distance(following, actual), distance(drawn, actual), distance(actual[0], actual[1]))
        > 1
    )
    assert torch.equal(first_step([seeded(1), seeded(2)])[1], first_step([seeded(2)])[0])


def test_kernel_noise_in_the_steps_that_need_it_as_a_tensor():
    learned = ready(DDPM, variance_type="learned_range")[1]
    score = fused.ScoreSdeVeScheduler(num_train_timesteps=10)
    x, stds = torch.zeros(2, 1, 4000), []
    for learned.kernel_noise in (False, True):
        score.kernel_noise = learned.kernel_noise
        moves = (
            learned.step(torch.zeros(2, 2, 4000), learned.timesteps[0], x),
            score.step_correct(x + 1, x),
            score.step_pred(x, score.timesteps[0], x),
        )
        stds.append([float(move.prev_sample.std()) for move in moves])
    assert stds[1] == pytest.approx(stds[0], rel=0.05)


@pytest.mark.parametrize("name", NAMES)
def test_configs_load_in_upstream_and_fused_classes(name, tmp_path):
    upstream, fused_scheduler = create_scheduler_pair(name, num_train_timesteps=50)
    fused_scheduler.save_pretrained(tmp_path)
    for loaded in (
        type(upstream).from_pretrained(tmp_path),
        type(fused_scheduler).from_config(upstream.config),
    ):
        assert loaded.config.num_train_timesteps == 50


def get_called_methods(scheduler):
    """The names of the scheduler's methods that run during its steps."""
    names = set()

    def record(frame, event, _):
        if event == "call" and frame.f_locals.get("self") is scheduler:
            names.add(frame.f_code.co_name)

    previous = sys.getprofile()
    sys.setprofile(record)
    try:
        run(scheduler)
    finally:
        sys.setprofile(previous)
    return {name for name in names if inspect.isfunction(getattr(type(scheduler), name, None))}


@pytest.mark.parametrize("name", STEPPED)
def test_every_helper_that_a_step_skips_is_in_fused_helpers(name):
    options = inspect.signature(getattr(fused, name)).parameters
    config = {k: v for k, v in {"thresholding": True, "solver_order": 3}.items() if k in options}
    upstream, fused_scheduler = map(get_called_methods, ready(name, **config))
    assert upstream - fused_scheduler <= set(FUSED_HELPERS)


@pytest.mark.parametrize("where", ["subclass", "instance", "class"])
@pytest.mark.parametrize(
    ("name", "helper", "config"),
    [
        (DDIM, "_threshold_sample", {"thresholding": True}),
        (DDPM, "_get_variance", {}),
        (DPM, "convert_model_output", {}),
        (UNIPC, "multistep_uni_p_bh_update", {}),
        (PNDM, "_get_prev_sample", {}),
        (EDM_EULER, "precondition_outputs", {}),
    ],
)
def test_an_overridden_helper_is_followed(name, helper, config, where, monkeypatch):
    upstream, fused_scheduler = ready(name, **config)
    original, unmodified = getattr(type(upstream), helper), run(ready(name, **config)[1])

    def halved(self, *args, **kwargs):
        return original(self, *args, **kwargs) / 2

    for scheduler in (upstream, fused_scheduler):
        if where == "subclass":
            scheduler.__class__ = type("Custom", (type(scheduler),), {helper: halved})
        elif where == "instance":
            setattr(scheduler, helper, halved.__get__(scheduler))
        else:
            monkeypatch.setattr(type(upstream), helper, halved)
    actual = run(fused_scheduler)
    assert_same_outputs(actual, run(upstream))
    assert distance(actual[-1].prev_sample, unmodified[-1].prev_sample) > 0.01


@pytest.mark.parametrize("name", STEPPED)
def test_on_each_device(name, device):
    results = []
    for scheduler in create_scheduler_pair(name):
        scheduler.set_timesteps(5, device=device)
        results.append(run(scheduler, start(scheduler).to(device)))
    assert_same_outputs(results[1], results[0])
