"""The baselines: unmodified diffusers schedulers, in a pipeline's loop."""

from functools import partial

from diffusers import (
    DPMSolverMultistepScheduler,
    FlowMatchEulerDiscreteScheduler,
    SchedulerMixin,
    UniPCMultistepScheduler,
)
from torch import Tensor

from benchmarks.fewstep.reference import Network

_FLOW_CONFIG = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}

# The schedulers' default betas are those of every variance-preserving case here.
VP_BASELINES = {
    "DPM-Solver++ 2M": partial(DPMSolverMultistepScheduler),
    "DPM-Solver++ 2M, Karras": partial(DPMSolverMultistepScheduler, use_karras_sigmas=True),
    "DPM-Solver++ 3M, Karras": partial(
        DPMSolverMultistepScheduler, solver_order=3, use_karras_sigmas=True
    ),
    "UniPC 3": partial(UniPCMultistepScheduler, solver_order=3),
    "UniPC 2, Karras": partial(UniPCMultistepScheduler, use_karras_sigmas=True),
    "UniPC 3, Karras": partial(UniPCMultistepScheduler, solver_order=3, use_karras_sigmas=True),
    "UniPC 2, trailing": partial(UniPCMultistepScheduler, timestep_spacing="trailing"),
    "UniPC 3, trailing": partial(
        UniPCMultistepScheduler, solver_order=3, timestep_spacing="trailing"
    ),
    "UniPC 2, exponential": partial(UniPCMultistepScheduler, use_exponential_sigmas=True),
    "UniPC 3, exponential": partial(
        UniPCMultistepScheduler, solver_order=3, use_exponential_sigmas=True
    ),
}
FLOW_BASELINES = {
    "flow-match Euler": partial(FlowMatchEulerDiscreteScheduler),
    "DPM-Solver++ 2M": partial(DPMSolverMultistepScheduler, **_FLOW_CONFIG),
    "UniPC 2": partial(UniPCMultistepScheduler, **_FLOW_CONFIG),
    "UniPC 3": partial(UniPCMultistepScheduler, solver_order=3, **_FLOW_CONFIG),
}


def run_scheduler(
    scheduler: SchedulerMixin, net: Network, noise: Tensor, calls: int, is_flow: bool
) -> Tensor:
    """Sample with a diffusers scheduler, as a pipeline does."""
    scheduler.set_timesteps(calls)
    x = noise
    for i, timestep in enumerate(scheduler.timesteps):
        # A flow network takes sigma; the timestep is sigma times 1000, rounded.
        t = scheduler.sigmas[i] if is_flow else timestep
        x = scheduler.step(net(x, t.float().expand(len(x))), timestep, x).prev_sample
    return x
