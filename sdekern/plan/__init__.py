"""Symbols, the compiler that turns them into a plan, and the file that holds one."""

from .compiler import PlanBuilder, Prediction, StepCompiler
from .plan import Plan, load_plan
from .step import OutputWeights, Stage, Step
from .symbols import ZERO, Linear, weighted_sum
