"""Plans in a pipeline's denoiser, on a GPU."""

import pytest
import torch

from tests.diffusers.small_pipelines import Function, ToyPipeline
from tests.diffusers.support import diffusers, fused, seeded
from tests.gpu.support import assert_close, count

STEP_COUNT = 12
NFE = 4


class DevicePipeline(ToyPipeline):
    def __call__(self, device, dtype=torch.float32, seed=0, counts=None):
        self.scheduler.set_timesteps(STEP_COUNT)
        states = [torch.randn(4, 1, 8, 8, generator=seeded(seed)).to(device, dtype)]
        for t in self.scheduler.timesteps:

            def take_step(t=t):
                output = self.unet(states[-1], t)
                states.append(self.scheduler.step(output, t, states[-1]).prev_sample)

            take_step() if counts is None else counts.append(count(take_step))
        return states[-1]


def build_pipeline():
    net = Function(lambda x, t: (x + float(t) / 1000).sin())
    return DevicePipeline(net, diffusers.FlowMatchEulerDiscreteScheduler())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.05)])
def test_a_plan_that_is_learned_on_the_device_matches_the_cpu(dtype, tolerance):
    results = []
    for device, device_dtype in (("cuda", dtype), ("cpu", torch.float32)):
        pipe = fused.accelerate(build_pipeline(), nfe=NFE)
        pipe(device, device_dtype, seed=1)
        results.append(pipe(device, device_dtype).float())
        assert fused.get_status(pipe).last_call.nfe == NFE
    assert_close(*results, tolerance)


def test_a_skipped_step_launches_once_and_never_synchronizes():
    pipe = fused.accelerate(fused.accelerate(build_pipeline()), nfe=NFE)
    pipe("cuda")
    pipe("cuda")
    counts = []
    pipe("cuda", counts=counts)
    steps = fused.get_status(pipe).last_call.plan.skips.steps
    assert all(step_counts.syncs == 0 for step_counts in counts[2:])
    # The second launch is the fused scheduler's. A step before an evaluation also sets the latents.
    skipped = [step for step in range(2, STEP_COUNT - 1) if not {step, step + 1} & set(steps)]
    assert {counts[step].launches for step in skipped} == {2}
