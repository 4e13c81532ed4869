"""The diffusers schedulers under their stock names, with each step fused into one kernel."""

# ruff: noqa: E402
from .._util import import_optional

# diffusers looks this name up in the module that model_index.json records for a scheduler.
SchedulerMixin = import_optional("diffusers", "diffusers").SchedulerMixin

from .pipelines.api import accelerate as accelerate
from .pipelines.api import get_status as get_status
from .pipelines.api import restore as restore
from .pipelines.calibrate import calibrate as calibrate
from .pipelines.evaluation import Evaluation as Evaluation
from .pipelines.evaluation import evaluate_plan as evaluate_plan
from .pipelines.plan_scheduler import PlanScheduler as PlanScheduler
from .schedulers.ddim import CogVideoXDDIMScheduler as CogVideoXDDIMScheduler
from .schedulers.ddim import CogVideoXDPMScheduler as CogVideoXDPMScheduler
from .schedulers.ddim import DDIMInverseScheduler as DDIMInverseScheduler
from .schedulers.ddim import DDIMScheduler as DDIMScheduler
from .schedulers.ddim import PNDMScheduler as PNDMScheduler
from .schedulers.ddpm import DDPMScheduler as DDPMScheduler
from .schedulers.ddpm import LCMScheduler as LCMScheduler
from .schedulers.ddpm import ScoreSdeVeScheduler as ScoreSdeVeScheduler
from .schedulers.euler import EDMEulerScheduler as EDMEulerScheduler
from .schedulers.euler import EulerAncestralDiscreteScheduler as EulerAncestralDiscreteScheduler
from .schedulers.euler import EulerDiscreteScheduler as EulerDiscreteScheduler
from .schedulers.euler import FlowMatchEulerDiscreteScheduler as FlowMatchEulerDiscreteScheduler
from .schedulers.euler import HeunDiscreteScheduler as HeunDiscreteScheduler
from .schedulers.multistep import DPMSolverMultistepScheduler as DPMSolverMultistepScheduler
from .schedulers.multistep import EDMDPMSolverMultistepScheduler as EDMDPMSolverMultistepScheduler
from .schedulers.multistep import UniPCMultistepScheduler as UniPCMultistepScheduler

_SCHEDULERS = [name for name in dir() if name.endswith("Scheduler")]
__all__ = [
    "Evaluation",
    "accelerate",
    "calibrate",
    "evaluate_plan",
    "get_status",
    "restore",
    *_SCHEDULERS,
]
# Saved pipelines and pickles then name this package, whatever files lie behind it.
for _name in _SCHEDULERS:
    globals()[_name].__module__ = __name__
