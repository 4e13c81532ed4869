"""A fused scheduler's loop under torch.func and torch.compile."""

import pytest
import torch

from tests.diffusers.support import (
    ANCESTRAL,
    COG_DDIM,
    DDIM,
    DDPM,
    DPM,
    EDM_DPM,
    EULER,
    FLOW,
    HEUN,
    INVERSE,
    LCM,
    PNDM,
    STEPPED,
    UNIPC,
    assert_same_outputs,
    create_scheduler_pair,
    distance,
    fused,
    ready,
    run,
    seeded,
    start,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Dynamo")


@pytest.fixture(autouse=True)
def empty_compiler_cache():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "set_inside"),
    # Upstream's other set_timesteps go through numpy, which torch.func rejects.
    [(name, False) for name in STEPPED]
    + [(name, True) for name in STEPPED if name not in (EULER, ANCESTRAL, HEUN, DPM, UNIPC)],
)
def test_func_grad_and_jvp_equal_autograd_on_upstream(name, set_inside):
    upstream, fused_scheduler = ready(name, 4)
    x = start(upstream).requires_grad_()
    expected = torch.autograd.grad(run(upstream, x)[-1].prev_sample.square().sum(), x)[0]

    def loss(x):
        if set_inside:
            fused_scheduler.set_timesteps(4)
        return run(fused_scheduler, x)[-1].prev_sample.square().sum()

    assert distance(torch.func.grad(loss)(x.detach()), expected) < 1e-4
    fused_scheduler.set_timesteps(4)
    slope = torch.func.jvp(loss, (x.detach(),), (expected,))[1]
    assert distance(slope, expected.square().sum()) < 1e-4
    fused_scheduler.set_timesteps(4)
    assert run(fused_scheduler)[-1].prev_sample.grad_fn is None


def test_func_grad_of_the_score_sde():
    gradients = []
    for scheduler in create_scheduler_pair("ScoreSdeVeScheduler", num_train_timesteps=10):

        def loss(x, scheduler=scheduler):
            x = scheduler.step_correct(-x.sin(), x, generator=seeded()).prev_sample
            return scheduler.step_pred(-x.sin(), scheduler.timesteps[8], x, seeded())[0].norm()

        gradients.append(torch.func.grad(loss)(torch.randn(2, 5, generator=seeded(1))))
    assert distance(gradients[1], gradients[0]) < 1e-4


def begin_run(scheduler, steps):
    """Without a begin index the first step searches `timesteps`, which upstream cannot trace."""
    scheduler.set_timesteps(steps)
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)
    torch.manual_seed(0)


def loop(scheduler, x, times):
    for t in times:
        x = scheduler.step(scheduler.scale_model_input(x, t).sin(), t, x).prev_sample
    return x


@pytest.mark.parametrize(
    ("name", "config"),
    [
        (DDIM, {"timestep_spacing": "trailing", "thresholding": True, "sample_max_value": 3.0}),
        (UNIPC, {"solver_type": "bh1", "lower_order_final": False}),  # upstream gives NaN
        (PNDM, {"skip_prk_steps": True}),
        *((name, {}) for name in (INVERSE, DDPM, EULER, ANCESTRAL, HEUN, DPM, FLOW)),
        *((name, {}) for name in (LCM, EDM_DPM, COG_DDIM)),
    ],
)
def test_a_full_loop_in_one_graph_gives_the_eager_result(name, config):
    scheduler = getattr(fused, name)(**config)
    begin_run(scheduler, 3)
    x, times = start(scheduler), scheduler.timesteps.tolist()
    expected = loop(scheduler, x, times)
    begin_run(scheduler, 3)
    actual = torch.compile(loop, fullgraph=True, backend="eager")(scheduler, x, times)
    assert distance(actual, expected) < 1e-6


@pytest.mark.parametrize(("name", "table"), [(DDIM, "alphas_cumprod"), (FLOW, "sigmas")])
def test_a_graph_contains_no_value_of_a_table_and_has_gradients(name, table):
    scheduler = getattr(fused, name)()
    x = start(scheduler).requires_grad_()
    compiled = torch.compile(loop, fullgraph=True, backend="aot_eager")
    for stance in ("default", "fail_on_recompile"):
        results = []
        for function in (loop, compiled):
            begin_run(scheduler, 3)
            if stance != "default" and (name == FLOW or function is loop):
                getattr(scheduler, table).mul_(0.9)
            with torch.compiler.set_stance(stance):
                result = function(scheduler, x, scheduler.timesteps)
            results.append(torch.cat([result, *torch.autograd.grad(result.norm(), x)]))
        assert distance(results[1], results[0]) < 1e-6


def test_set_timesteps_and_add_noise_inside_the_graph():
    def edit(scheduler, image):
        scheduler.set_timesteps(4)
        x = scheduler.add_noise(image, image.cos(), scheduler.timesteps[2:3])
        return loop(scheduler, x, scheduler.timesteps[2:])

    scheduler, image = fused.DDIMScheduler(steps_offset=1), torch.randn(1, 5).bfloat16()
    actual = torch.compile(edit, fullgraph=True, backend="eager")(scheduler, image)
    assert torch.equal(actual, edit(scheduler, image))


@pytest.mark.parametrize("name", [DDIM, DDPM, UNIPC, FLOW])
def test_a_step_compiled_by_itself(name):
    upstream, fused_scheduler = ready(name, 3)
    fused_scheduler.step = torch.compile(fused_scheduler.step, backend="eager")
    assert_same_outputs(run(fused_scheduler), run(upstream))
