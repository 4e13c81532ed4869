"""The interface of a forward process, x_t = α_t·x_0 + σ_t·ε.

`noise_ratio` is λ = σ/α throughout. Methods on times take floats or numpy arrays, in float64.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from ..kernels import layout
from ..kernels.checks import check_like, check_tensor
from ..kernels.noise import STEP_LIMIT, Ids, Seed, Stream, make_noise_key, validate_integer
from .validation import to_array

Numbers: TypeAlias = Any  # a float, a float64 array, or an `on_device.TensorArray`
Times = float | Sequence[float] | np.ndarray | Tensor
Description = dict[str, Any]  # JSON values

# EDM's range of σ/α. It also bounds grids on a process whose σ/α reaches infinity.
MIN_NOISE_RATIO = 0.002
MAX_NOISE_RATIO = 80.0
_FLOAT32_ROUNDING = 1e-6


class Level(NamedTuple):
    """A noise level of a process.

    Attributes:
        time: The network's time.
        alpha: The scale of the data.
        sigma: The scale of the noise.
    """

    time: float
    alpha: float
    sigma: float

    @property
    def noise_ratio(self) -> float:
        """σ/α, which is infinite where α is 0."""
        return self.sigma / self.alpha if self.alpha else math.inf


def make_ve_level(sigma: float) -> Level:
    return Level(sigma, 1.0, sigma)


def get_renoising_weights(level: Level, target: Level) -> tuple[float, float]:
    """Returns the weights on (x, new noise) that take x from `level` to the noisier `target`."""
    on_x = target.alpha / level.alpha if level.alpha else 1.0
    return on_x, math.sqrt(max(0.0, target.sigma**2 - (on_x * level.sigma) ** 2))


def get_sigma_weight(levels: Sequence[Level]) -> float:
    """Returns the weight w for which x/(α + w·σ) is finite at all `levels`.

    It is 0 unless α reaches 0. For a flow it is 1, which gives the flow's own x, t and velocity.
    """
    return next((1 / level.sigma for level in levels if not level.alpha), 0.0)


class Process(ABC):
    """A forward process. It is immutable and hashable, because it is part of a plan's cache key."""

    default_grid = "uniform"
    exploding = False  # whether α is always 1
    clean_time: ClassVar[float] = 0.0

    @property
    @abstractmethod
    def time_range(self) -> tuple[float, float]:
        """The times of the lowest and the highest noise level of a run."""

    @abstractmethod
    def scales(self, time: Numbers) -> tuple[Numbers, Numbers]:
        """Returns α and σ at `time`, which is a float or an array."""

    @abstractmethod
    def rates(self, time: Numbers) -> tuple[Numbers, Numbers]:
        """Returns dα/dt and dσ/dt at `time`, which is a float or an array."""

    @abstractmethod
    def time_at(self, noise_ratio: Numbers) -> Numbers:
        """Returns the time at which σ/α equals `noise_ratio`."""

    def describe(self) -> Description:
        """Returns the JSON values that identify this process in plan files and job records.

        The keys are the constructor's public keywords, so they cannot be renamed.
        """
        return {"name": type(self).__name__, **asdict(self)}  # type: ignore[call-overload]

    def prior_std(self, level: Level) -> float:
        """Returns the standard deviation of the Gaussian from which a run at `level` starts."""
        return level.sigma if self.exploding else 1.0

    def level(self, time: float) -> Level:
        """Returns the noise level at a time.

        Args:
            time: The network's time.

        Returns:
            The `time`, `alpha`, `sigma` and `noise_ratio` there.
        """
        alpha, sigma = self.scales(time)
        return Level(float(time), float(alpha), float(sigma))

    def level_at(self, noise_ratio: float) -> Level:
        """Returns the noise level at which σ/α equals `noise_ratio`."""
        return self.level(self.time_at(noise_ratio)) if noise_ratio else self.clean

    @property
    def clean(self) -> Level:
        """The level of clean data."""
        return Level(self.clean_time, 1.0, 0.0)

    @property
    def lowest(self) -> Level:
        """The lowest noise level of a run."""
        return self.level(self.time_range[0])

    @property
    def highest(self) -> Level:
        """The highest noise level of a run."""
        return self.level(self.time_range[1])

    @property
    def max_time(self) -> float:
        """The largest time at which the process is defined."""
        return self.time_range[1]

    @property
    def grid_range(self) -> tuple[float, float]:
        """The finite range of σ/α that the grids in that variable cover."""
        low, high = self.lowest.noise_ratio, self.highest.noise_ratio
        return (low, high) if high < math.inf else (max(low, MIN_NOISE_RATIO), MAX_NOISE_RATIO)

    def check_times(self, values: object, name: str = "time", max_time: float = 0) -> np.ndarray:
        """Returns the argument `name` as an array, with rounding above the limit removed.

        The limit is `max_time` if it is given, and otherwise the highest time of a run.
        """
        max_time = max_time or self.time_range[1]
        times = to_array(name, values)
        is_valid = (times >= 0) & (times < max_time * (1 + _FLOAT32_ROUNDING))
        if not is_valid.all():
            raise ValueError(
                f"Times of {type(self).__name__} must lie between 0 and {max_time:g}, "
                f"got {times[~is_valid].flat[0]:g} in {name}."
            )
        return np.minimum(times, max_time)

    def validate_batch_times(self, x0: Tensor, time: Times) -> np.ndarray:
        """Returns one time, or one for each sample of `x0`, as a 1-D array."""
        times = self.check_times(time, "time", self.max_time)
        if times.size != 1 and not times.shape[:1] == x0.shape[:1] == (times.size,):
            raise ValueError(
                f"time must be one value or one for each sample, got shape {times.shape} for x0 "
                f"of shape {tuple(x0.shape)}."
            )
        return times.reshape(-1)

    def add_noise(
        self,
        x0: Tensor,
        time: Times,
        *,
        noise: Tensor | None = None,
        seed: Seed = None,
        step: int = 0,
        ids: Ids = None,
    ) -> Tensor:
        """Computes α·x0 + σ·noise in one kernel launch.

        Args:
            x0: A batch of clean data.
            time: One time, or one for each sample.
            noise: Standard normal noise shaped like `x0`. Defaults to
                `sk.ops.randn(..., stream="forward")` for `seed`, `step` and `ids`.
            seed: The seed of the default noise. By default it is drawn from torch's generator.
            step: The step index of the default noise.
            ids: The id of each sample. Defaults to 0, 1, 2 and so on.

        Returns:
            The noisy batch, in the dtype of `x0`.

        Raises:
            TypeError: If `x0` or `noise` is not a floating-point tensor.
            ValueError: If a shape does not match `x0`, or the process is undefined at `time`.
        """
        check_tensor("x0", x0)
        scales = self.scales(self.validate_batch_times(x0, time))
        step = validate_integer("step", step, STEP_LIMIT)
        coefficients = build_noising_coefficients([scales], noise is None, x0.device, step)
        key = None
        if noise is None:
            key = make_noise_key(
                seed, ids, Stream.FORWARD, x0.shape[0] if x0.ndim else 1, x0.device
            )
        else:
            check_like("noise", noise, "x0", x0)
        operand = x0 if noise is None else noise
        return kernels.step(coefficients, x0, operand, (torch.empty_like(x0),), (), None, key)[0]


def build_noising_coefficients(
    outputs: Sequence[tuple[Numbers, Numbers]],
    draws_noise: bool,
    device: torch.device,
    step: int = 0,
) -> Tensor:
    """Returns the kernel's coefficients for a·x0 + b·noise, for each (a, b) in `outputs`.

    Unless the kernel draws the noise, it reads it as its `out` operand.
    """
    table = np.zeros((len(outputs[0][1]), layout.count_coefficients(len(outputs), 0)))
    table[:, layout.STEP] = step
    for index, (on_x0, on_noise) in enumerate(outputs):
        start = layout.count_coefficients(index, 0)
        table[:, start] = on_x0
        table[:, start + (layout.NOISE if draws_noise else layout.OUT)] = on_noise
    coefficients = torch.from_numpy(table)
    # A single row is passed by value. The kernels' own upload of several would synchronize.
    if len(table) > 1 and device.type == "cuda":
        return coefficients.to(device, non_blocking=True)
    return coefficients


class TabulatedProcess(Process):
    """A process that is compared and hashed by the digest of its table."""

    _digest: bytes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TabulatedProcess) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)
