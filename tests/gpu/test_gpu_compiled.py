"""Steps and calibration inside torch.compile's CUDA graphs."""

from dataclasses import replace

import pytest
import torch

import sdekern as sk
from tests.gpu.support import assert_close, count_second_call
from tests.support import MLP


@pytest.fixture
def graphed():
    """A product and our steps leave Inductor no kernel of its own, which the mock runtime lacks."""
    yield lambda function: torch.compile(function, mode="reduce-overhead", fullgraph=True)
    torch.compiler.reset()


def test_an_op_takes_new_coefficients_at_each_replay(graphed):
    w = torch.randn(8, 8, device="cuda")

    def step(x, alpha, next_alpha):
        return sk.ops.ddim_step(x, x @ w, alpha, 0.6, next_alpha, 0.4)

    compiled = graphed(step)
    for n in range(5):
        arguments = torch.randn(2, 8, device="cuda"), 0.3 + n / 10, 0.9 - n / 50
        assert_close(compiled(*arguments), step(*arguments))


def test_a_fused_scheduler_reads_its_timestep_at_each_replay(graphed):
    pytest.importorskip("diffusers")
    from sdekern.diffusers import DDIMScheduler

    scheduler, w = DDIMScheduler(), torch.randn(8, 8, device="cuda")
    scheduler.set_timesteps(5)

    def step(x, t):
        return scheduler.step(x @ w, t, x, return_dict=False)[0]

    compiled = graphed(step)
    for t in scheduler.timesteps:
        x = torch.randn(2, 8, device="cuda")
        assert_close(compiled(x, t), step(x, t))


@pytest.mark.parametrize("guided", [False, True])
def test_a_graphed_network_calibrates_like_the_eager_one(graphed, guided):
    w = (torch.randn(4, 4) / 4).cuda()

    def net(x, t, cond=None):
        return x @ w

    cond = torch.ones(1, device="cuda")
    options = {"cond": cond, "uncond": 0 * cond, "guidance": 2.0} if guided else {}
    effort = {"paths": 4, "teacher_steps": 8, "rounds": 0, "progress": False, "check": False}
    errors = []
    for one in (net, graphed(net)):
        model = sk.Model(one, sk.VP(), "v", device="cuda")
        plan = sk.calibrate(model, (4,), 2, seed=0, **effort, **options)
        errors.append(plan.calibration.fitted_error)
    assert errors[1] == pytest.approx(errors[0], rel=1e-3)


def test_a_graphed_network_is_calibrated_in_a_pipeline(graphed):
    diffusers = pytest.importorskip("diffusers")
    import sdekern.diffusers
    from tests.diffusers.small_pipelines import QUICK, Function, ToyPipeline

    w = (torch.randn(8, 8) / 6).cuda()

    class Pipeline(ToyPipeline):
        def __call__(self, num_inference_steps, generator, batch_size=1, output_type=None):
            self.scheduler.set_timesteps(num_inference_steps)
            shape = (batch_size, 8)
            x = diffusers.utils.torch_utils.randn_tensor(shape, generator, w.device)
            for t in self.scheduler.timesteps:
                x = self.scheduler.step(self.unet(x, None), t, x).prev_sample
            return (x,)

    def net(x, t):
        return x @ w

    pipes = (
        Pipeline(Function(one), diffusers.FlowMatchEulerDiscreteScheduler())
        for one in (net, graphed(net))
    )
    plain, compiled = (sdekern.diffusers.calibrate(pipe, 2, **QUICK, check=False) for pipe in pipes)
    assert compiled.calibration.fitted_error == pytest.approx(plain.calibration.fitted_error, 1e-3)


def test_checking_plan_weights_neither_launches_nor_synchronizes():
    net = MLP()
    effort = {"paths": 4, "teacher_steps": 8, "rounds": 0, "progress": False, "check": False}
    plan = sk.calibrate(sk.Model(net, sk.VP(), "v"), (3,), 2, seed=0, tensors=False, **effort)
    model = sk.Model(net.cuda(), sk.VP(), "v")
    checked, unchecked = (
        count_second_call(lambda one=one: sk.sample(model, (2, 3), solver=one, seed=0))
        for one in (plan, replace(plan, calibration=None))
    )
    assert checked == unchecked
