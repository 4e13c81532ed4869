"""The base class of solvers, and the variables in which they step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ..model.clipping import ClippingOptions, DynamicThreshold
from ..plan import Linear, Plan, PlanBuilder, Prediction
from ..processes import DiscreteVP, Level, Process, grids
from ..processes.validation import convert_fields, to_number, validate_range

FINE_GRID_STEPS = 500  # for the solvers whose samples are far too wide on a coarse grid
MIN_LOG_SNR_STEPS = 8  # fewer steps in log λ are too long at every scale
# Beyond these limits, a grid over the whole process spends most steps where nothing changes.
_MIN_TERMINAL_ALPHA = 1e-4
_MAX_NOISE_RATIO_RANGE = 2e8


@dataclass(frozen=True, kw_only=True)
class Solver(ClippingOptions, ABC):
    """The base class of solvers. A subclass implements `solve`.

    Args:
        clip: Clamps each predicted x0 to ±clip. It overrides the model's clipping.
        threshold: Applies dynamic thresholding to each predicted x0 instead.

    Raises:
        ValueError: If an option is out of range, or both `clip` and `threshold` are given.
    """

    default_steps: ClassVar[int] = 20
    # The grid that measured best on variance-preserving models; None selects the process's.
    preferred_grid: ClassVar[str | None] = None
    ode_order: ClassVar[int] = 1

    @property
    def order(self) -> int:
        """The order of convergence: to the ODE's solution, or in distribution if `stochastic`."""
        return 1 if self.stochastic else self.ode_order

    @property
    def stochastic(self) -> bool:
        """Whether the steps add noise."""
        return False

    @abstractmethod
    def solve(self, builder: PlanBuilder, x: Linear, levels: Sequence[Level]) -> Linear:
        """Records the steps of a run.

        Args:
            builder: Records network calls, noise and stored values.
            x: The symbolic state at `levels[0]`.
            levels: The noise levels of the grid.

        Returns:
            The symbolic state at `levels[-1]`.
        """

    def check_steps(self, steps: int) -> None:
        """Raises if the solver's options are incompatible with a full grid of `steps` steps."""

    def default_grid(self, process: Process, steps: int) -> str | list[float]:
        """Returns the name or the times of the grid to use when none is given.

        With equal steps in time, the last step skips any narrow detail of the data. A beta table
        with signal at its end is used for images, which have no such detail.
        """
        top = process.highest
        is_discrete = isinstance(process, DiscreteVP)
        if top.alpha == 1:
            return process.default_grid
        if top.alpha and not is_discrete:
            low, high = process.grid_range
            is_wide = self.preferred_grid and high > _MAX_NOISE_RATIO_RANGE * low
            if is_wide or top.alpha < _MIN_TERMINAL_ALPHA:
                return grids.truncated_log_snr(process, steps)
        if not self.preferred_grid:
            return process.default_grid
        if steps < MIN_LOG_SNR_STEPS or (top.alpha and is_discrete):
            return self.preferred_grid if top.alpha else process.default_grid
        if not top.alpha and process.prior_std(top) != 1:
            return grids.scaled_log_snr(process, steps)
        return "log_snr"

    def plan(
        self,
        process: Process,
        prediction: str,
        levels: Sequence[Level],
        from_image: bool = False,
        *,
        clip: float | None = None,
        threshold: DynamicThreshold | None = None,
        integer_times: bool = False,
    ) -> Plan:
        """Compiles a run from the prior, or with `from_image` from an image noised to `levels[0]`.

        The keywords are those of `PlanBuilder`, and describe the model.
        """
        # From an image, `levels` are only the end of a grid.
        self.check_steps(max(len(levels) - 1, self.default_steps if from_image else 0))
        builder = self._create_builder(process, prediction, clip, threshold, integer_times)
        first = levels[0]
        x = process.prior_std(first) * builder.noise_input
        if from_image:
            x = first.alpha * builder.image_input + first.sigma * builder.noise_input
        return builder.finish(self.solve(builder, x, levels))

    def inverse_plan(
        self,
        process: Process,
        prediction: str,
        levels: Sequence[Level],
        *,
        clip: float | None = None,
        threshold: DynamicThreshold | None = None,
        integer_times: bool = False,
    ) -> Plan:
        """Compiles a run from an image to the noise that `plan` maps to that image."""
        if self.stochastic:
            raise ValueError(
                f"solver={type(self).__name__} is stochastic, so it cannot run on rising noise "
                "levels; invert with a deterministic solver such as 'ddim' or 'dpmpp_2m'."
            )
        builder = self._create_builder(process, prediction, clip, threshold, integer_times)
        rising = levels[-2::-1]
        # Clean data has no network time, so the first step uses that of its target level.
        signal = rising[0].alpha * builder.image_input
        x = signal + rising[0].sigma * builder.predict(signal, rising[0]).eps
        return builder.finish(self.solve(builder, x, rising) / process.prior_std(levels[0]))

    def _create_builder(
        self,
        process: Process,
        prediction: str,
        clip: float | None,
        threshold: DynamicThreshold | None,
        integer_times: bool,
    ) -> PlanBuilder:
        if self.clip or self.threshold:
            clip, threshold = self.clip, self.threshold
        return PlanBuilder(process, prediction, clip, threshold, integer_times)

    def _validate_number(self, name: str, *, positive: bool = False) -> None:
        convert_fields(self, name)
        validate_range(name, getattr(self, name), positive=positive)

    def _validate_integer(self, name: str, minimum: int, maximum: int = grids.MAX_STEPS) -> None:
        value = to_number(name, getattr(self, name))
        if value not in range(minimum, maximum + 1):
            raise ValueError(
                f"{name} must be an integer between {minimum} and {maximum}, got {value}."
            )
        object.__setattr__(self, name, int(value))


@dataclass(frozen=True, kw_only=True)
class StochasticSolver(Solver):
    """A solver that replaces the state's noise at the rate `eta`. At 0 it follows the ODE."""

    eta: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_number("eta")

    @property
    def stochastic(self) -> bool:
        return self.eta > 0


def get_noise_decay(level: Level, next_level: Level) -> float:
    """Returns λ'/λ, which is finite even where λ is not."""
    denominator = level.sigma * next_level.alpha
    return next_level.sigma * level.alpha / denominator if denominator else math.inf


def step_first_order(prediction: Prediction, next_level: Level) -> Linear:
    """Returns the first-order step: x at `next_level` for a constant prediction."""
    return next_level.alpha * prediction.x0 + next_level.sigma * prediction.eps


def get_log_step(level: Level, next_level: Level) -> float:
    """Returns the step size h in -log λ, the time variable of exponential integrators."""
    ratio = get_noise_decay(level, next_level)
    return -math.log(ratio) if ratio else math.inf


def interpolate_level(
    builder: PlanBuilder, level: Level, next_level: Level, fraction: float
) -> Level | None:
    """Returns the level at `fraction` of a step in log λ, or None if the step is infinite."""
    if not (level.alpha and next_level.alpha and next_level.sigma):
        return None
    return builder.level_at(level.noise_ratio * get_noise_decay(level, next_level) ** fraction)
