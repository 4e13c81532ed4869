"""Steps and runs on both GPU back ends: their values, launches and synchronizations."""

import copy

import pytest
import torch

import sdekern as sk
from sdekern import ops
from sdekern.kernels import backends
from tests.gpu.support import assert_close, copy_to_cpu, count, count_second_call
from tests.support import PROCESSES, natural_prediction

SHAPE = (2, 4)
IDENTITY = sk.Model(lambda x, t, *cond: x, sk.VP(), "v", device="cuda")


def test_counters_record_launches_and_synchronizations():
    x = torch.ones(SHAPE, device="cuda")
    assert count_second_call(lambda: x + x * x) == (2, 0)
    assert count_second_call(lambda: x[0, 0].item()).syncs == 1
    assert count_second_call(lambda: torch.ones(1).cuda()).syncs == 1


def test_a_comparison_on_the_device_can_fail():
    x = torch.ones(SHAPE, device="cuda")
    assert torch.equal(x, x * 1) and not torch.equal(x, x * 2)


def test_a_back_end_passes_its_self_test(backend):
    assert backends.select(torch.device("cuda", 0)).name == backend


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_step_is_one_launch_without_synchronization(backend, dtype):
    x, eps = torch.randn(2, *SHAPE, dtype=dtype, device="cuda")
    assert count_second_call(lambda: ops.vp_sde_step(x, eps, 0.02, 0.7, seed=1, step=3)) == (1, 0)
    expected = 0.8 * (x - 0.8 * eps) / 0.6 + 0.6 * eps
    assert_close(ops.ddim_step(x, eps, 0.6, 0.8, 0.8, 0.6), expected, 50 * torch.finfo(dtype).eps)


def test_device_coefficients_seeds_and_ids_do_not_synchronize(backend):
    def step(x, beta, seed, ids, **options):
        return ops.vp_sde_step(x, x.half(), beta, 0.7, seed=seed, step=3, ids=ids, **options)

    given = torch.randn(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([5, 2**62]), torch.arange(2)
    on_device = [tensor.cuda() for tensor in given]
    assert count_second_call(lambda: step(*on_device)).syncs == 0
    assert_close(step(*on_device), step(*given, backend="torch"))


@pytest.mark.parametrize("solver", ["ddpm", "unipc"])
def test_a_guided_run_matches_the_cpu(backend, model, solver):
    cond, uncond = torch.randn(2, 2, 3)
    options = {"steps": 3, "solver": solver, "seed": 1, "guidance": 2.0}
    actual = sk.sample(model, (2, 3), cond=cond.cuda(), uncond=uncond.cuda(), **options)
    expected = sk.sample(
        copy_to_cpu(model), (2, 3), cond=cond, uncond=uncond, backend="cpu", **options
    )
    assert actual.is_cuda
    assert_close(actual, expected)


@pytest.mark.parametrize("guided", [False, True])
def test_a_run_has_one_launch_per_step_and_one_synchronization(backend, guided):
    cond = torch.zeros(SHAPE, device="cuda")
    options = {"cond": cond, "uncond": cond, "guidance": 2.0} if guided else {}

    def counts(steps):
        sampler = sk.Sampler(IDENTITY, steps, "dpmpp_2m_sde")
        return count_second_call(lambda: sampler(SHAPE, seed=0, **options))

    short, long = counts(2), counts(4)
    assert short.syncs == 1
    assert long - short == (2, 0)


@pytest.mark.parametrize("solver", sk.solvers.NAMED)
def test_every_solver_synchronizes_once(solver):
    process = sk.Flow() if "flow" in solver else sk.VE() if "ve_" in solver else sk.VP()
    model = sk.Model(lambda x, t: x.tanh(), process, natural_prediction(process), device="cuda")
    sampler = sk.Sampler(model, 4, solver)
    assert count_second_call(lambda: sampler(SHAPE, seed=0)).syncs == 1


def test_manual_stepping_does_not_synchronize(backend):
    sampler = sk.Sampler(IDENTITY, 3)
    expected, run = sampler(SHAPE, seed=0), sampler.start(SHAPE, seed=0)
    while not run.done:
        assert count(lambda: (run.x0(run.input), run.time)).syncs == 0
        out = run.predict()
        # A caller that read `x` may have edited it, so the next step copies it back.
        copied_run = copy.copy(run)
        assert count(lambda other=copied_run, out=out: (other.x, other.step(out))).syncs == 0
        assert count(lambda out=out: run.step(out)) == (1, 0)
    assert_close(run.x, expected)


def test_advance_does_not_synchronize(model):
    samplers = sk.Sampler(model, 3), sk.Sampler(model, 2, "ddpm")
    expected = [sampler((2, 3), seed=0) for sampler in samplers]
    runs = [sampler.start((2, 3), seed=0) for sampler in samplers]
    while waiting := [run for run in runs if not run.done]:
        assert count(lambda runs=waiting: sk.advance(runs)).syncs == 0
    assert_close([run.x for run in runs], expected)


def test_a_rollout_and_its_gradient_match_the_cpu(backend, model):
    def work(model, **options):
        sampler = sk.Sampler(model, 3, "ddpm", **options)
        rollout = sampler.rollout((2, 3), seed=0)
        again = sampler.log_prob(rollout, steps=[0, 1])
        return rollout.log_prob, again, torch.autograd.grad(again.sum(), model.net.layers[0].bias)

    assert_close(work(model), work(copy_to_cpu(model), backend="cpu"), 2e-3)


def test_a_rollout_synchronizes_once():
    sampler = sk.Sampler(IDENTITY, 4, "ddpm")
    assert count_second_call(lambda: sampler.rollout(SHAPE, seed=0)).syncs == 1


def test_time_tensors_are_16_byte_aligned():
    addresses = []
    model = sk.Model(lambda x, t: addresses.append(t.data_ptr()) or x, sk.VP(), "v", device="cuda")
    for batch in (1, 3):
        sk.sample(model, (batch, 3), steps=4, seed=0)
    assert {address % 16 for address in addresses} == {0}


@pytest.mark.parametrize("name", PROCESSES)
def test_a_mixture_network_does_not_synchronize(name):
    process, mixture = PROCESSES[name], sk.GaussianMixture.random(3)
    x, t = torch.randn(4, 3), torch.tensor([0.02, 0.3, 0.77, 1.0]) * process.time_range[1]
    on_device = x.cuda(), t.cuda()
    for prediction in ("eps", "velocity"):
        net = mixture.model(process, prediction).net
        assert count_second_call(lambda net=net: net(*on_device)).syncs == 0
        assert_close(net(*on_device), net(x, t))


def test_a_mixture_on_the_device():
    means, covariances = torch.randn(2, 3), 0.1 * torch.eye(3).expand(2, 3, 3)
    here, there = (
        sk.GaussianMixture(means, covariances),
        sk.GaussianMixture(means.cuda(), covariances),
    )
    x = there.sample(5)
    assert x.is_cuda
    assert_close((x, there.log_prob(x)), (here.sample(5), here.log_prob(x.cpu())))
    actual, expected = (sk.sample(m.model(sk.VP()), (2, 3), steps=3, seed=0) for m in (there, here))
    assert actual.is_cuda
    assert_close(actual, expected)


def test_the_loss_does_not_synchronize(backend, monkeypatch):
    x0 = torch.ones(SHAPE, device="cuda")
    assert count_second_call(lambda: IDENTITY.loss(x0)).syncs == 0
    assert count_second_call(lambda: IDENTITY.loss(x0, time=torch.rand(len(x0)))).syncs == 0
    on_device = IDENTITY.loss(x0, seed=1)
    monkeypatch.delenv("SDEKERN_BACKEND")
    assert_close(on_device, sk.Model(IDENTITY.net, sk.VP(), "v").loss(x0.cpu(), seed=1))


@pytest.mark.parametrize("graph", [False, True])
def test_a_float_mask_is_validated_without_synchronizing(graph):
    sampler, image = sk.Sampler(IDENTITY, 2, graph=graph), torch.ones(SHAPE, device="cuda")
    mask = torch.tensor([0, 0.5, 1, 1], device="cuda")
    assert count_second_call(lambda: sampler(image=image, mask=mask, seed=0)).syncs == 1
    assert count_second_call(lambda: sampler.start(image=image, mask=mask, seed=0)).syncs == 0
    for invalid in (255 * mask, -mask, mask * torch.nan):
        with pytest.raises(ValueError, match="mask must be in the range"):
            sampler(image=image, mask=invalid, seed=0)
