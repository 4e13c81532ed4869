"""The stepper, and the sampling loops that are built on it."""

from .batching import advance
from .inversion import invert
from .keywords import RunOptions
from .observers import StepInfo
from .rollouts import RecordingRun, Rollout
from .run import Run
from .sampler import Sampler, sample
from .steering import Particles
