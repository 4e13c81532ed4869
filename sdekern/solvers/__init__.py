"""Solvers, which compile a process and a grid to a plan in float64 arithmetic."""

from ..model.clipping import DynamicThreshold
from ..plan.plan import Plan
from ..processes import Process
from .base import Solver
from .exponential import DPMPP2M, DPMPP2MSDE, DPMPP3M, DPMPPSDE, DPMPP2SAncestral, UniPC
from .first_order import (
    DDIM,
    DDPM,
    VPSDE,
    EulerAncestral,
    FlowSDE,
    Langevin,
    PredictorCorrector,
    VEEuler,
)
from .slopes import DPM2, IPNDM, LMS, Adams, DPM2Ancestral, Euler, Heun, is_flow

__all__ = [
    "DDIM",
    "DDPM",
    "DPM2",
    "DPMPP2M",
    "DPMPP2MSDE",
    "DPMPP3M",
    "DPMPPSDE",
    "IPNDM",
    "LMS",
    "NAMED",
    "VPSDE",
    "Adams",
    "DPM2Ancestral",
    "DPMPP2SAncestral",
    "DynamicThreshold",
    "Euler",
    "EulerAncestral",
    "FlowSDE",
    "Heun",
    "Langevin",
    "PredictorCorrector",
    "Solver",
    "UniPC",
    "VEEuler",
]

NAMED: dict[str, Solver] = {
    "ve_euler": VEEuler(),
    "ddim": DDIM(),
    "ddpm": DDPM(),
    "vp_sde": VPSDE(),
    "langevin": Langevin(),
    "predictor_corrector": PredictorCorrector(),
    "euler_ancestral": EulerAncestral(),
    "heun": Heun(),
    "dpmpp_2m": DPMPP2M(),
    "dpmpp_3m": DPMPP3M(),
    "dpmpp_2m_sde": DPMPP2MSDE(),
    "unipc": UniPC(),
    "ipndm": IPNDM(),
    "euler": Euler(),
    "lms": LMS(),
    "dpm_2": DPM2(),
    "dpm_2_ancestral": DPM2Ancestral(),
    "dpmpp_2s_ancestral": DPMPP2SAncestral(),
    "dpmpp_sde": DPMPPSDE(),
    "flow_sde": FlowSDE(),
    "adams": Adams(),
}


def get_default_solver(process: Process) -> str:
    """Returns the name of the solver that is used on `process` when none is given."""
    return "adams" if is_flow(process) else "unipc"


def resolve_solver(solver: str | Solver | None, process: Process | None = None) -> Solver:
    """Resolves a name, or None for the default solver of `process`."""
    if solver is None and process is not None:
        solver = get_default_solver(process)
    if isinstance(solver, Solver):
        return solver
    if not isinstance(solver, str):
        raise TypeError(f"solver must be a name or a solver object, got {solver!r}.")
    if solver not in NAMED:
        raise ValueError(f"Unknown solver {solver!r}; choose from {', '.join(NAMED)}.")
    return NAMED[solver]
