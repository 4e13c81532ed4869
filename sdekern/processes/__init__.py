"""Forward processes, their grids, and the prediction types."""

from .base import Level, Process, get_renoising_weights, get_sigma_weight, make_ve_level
from .forward import VE, VP, DiscreteVP, Flow, SubVP
from .grids import Grid
from .linear import LinearSDE
from .predictions import Conversion, get_conversion, get_output_weights, solve_output
