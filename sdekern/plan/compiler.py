"""Compiles a solver's arithmetic on symbols to steps, and those to a plan.

A value that only its own step uses is folded into that step's weights. A value that a later step
uses is written to a history buffer.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

from torch import Tensor

from ..processes import Conversion, Level, Process, get_conversion
from .buffers import allocate_buffers
from .plan import Plan
from .step import OutputWeights, Stage, Step
from .symbols import Linear, weighted_sum

StageFunction = Callable[..., Tensor]


class Prediction(NamedTuple):
    """The symbolic result of one network call.

    Attributes:
        level: The noise level of the call.
        x: The network's input, which equals α·x0 + σ·eps.
        x0: The predicted clean data, after any clipping.
        eps: The predicted noise, consistent with `x0`.
        raw_eps: The predicted noise before clipping.
    """

    level: Level
    x: Linear
    x0: Linear
    eps: Linear
    raw_eps: Linear


@dataclass(eq=False, slots=True)
class _Symbol:
    defined_at: int
    definition: Linear | None = None


class _PendingStage(NamedTuple):
    result: _Symbol
    function: StageFunction
    arguments: list[Linear]
    stored: list[_Symbol]


class StepCompiler:
    """Compiles sums of symbols to the output weights of one kernel launch.

    x0 is clamped to ±clip, or else passed through the stage `threshold`, if either is given.
    `inputs` are the symbols of the kernel's x, network output, clamped x0 and noise.
    """

    def __init__(
        self,
        clip: float | None = None,
        threshold: StageFunction | None = None,
        *,
        number: int = 0,
        inputs: Sequence[Hashable] = (),
    ) -> None:
        self._clip = clip
        self._threshold = threshold
        self._number = number
        self.inputs = tuple(inputs) or tuple(_Symbol(number) for _ in range(4))
        self.x, self.out, self.clamped, self.noise = map(Linear.of, self.inputs)
        self.x0_weights = (0.0, 0.0)
        self.bound = 0.0
        self.stages: list[_PendingStage] = []

    def predict(self, level: Level, weights: Conversion, x: Linear | None = None) -> Prediction:
        """Interprets the network's output as a prediction for `x`, by default the kernel's own."""
        x = self.x if x is None else x
        self.x0_weights = (float(weights.x0[0]), float(weights.x0[1]))
        x0 = self.keep(weighted_sum(weights.x0, (x, self.out)))
        eps = raw_eps = self.keep(weighted_sum(weights.eps, (x, self.out)))
        if self._threshold or self._clip:
            self.bound = 0.0 if self._threshold else float(self._clip or 0)
            x0 = self.stage(self._threshold, x0) if self._threshold else self.clamped
            eps = self.keep((x - level.alpha * x0) / level.sigma) if level.sigma else eps
        return Prediction(level, x, x0, eps, raw_eps)

    def keep(self, value: Linear) -> Linear:
        return Linear.of(_Symbol(self._number, self.fold(value)))

    def stage(
        self, function: StageFunction, *arguments: Linear, stored: Sequence[Linear] = ()
    ) -> Linear:
        result = _Symbol(self._number)
        symbols = [symbol for (symbol,) in (value.weights for value in stored)]
        self.stages.append(_PendingStage(result, function, [*map(self.fold, arguments)], symbols))
        return Linear.of(result)

    def fold(self, value: Linear) -> Linear:
        """Replaces the values defined in this step by their definitions."""
        weights: dict[Hashable, float] = {}
        for symbol, weight in value.weights.items():
            inline = (
                type(symbol) is _Symbol and symbol.defined_at == self._number and symbol.definition
            )
            for term, factor in inline.weights.items() if inline else [(symbol, 1.0)]:
                weights[term] = weights.get(term, 0.0) + weight * factor
        return Linear({symbol: weight for symbol, weight in weights.items() if weight})

    def lines(
        self, values: Sequence[Linear], stored: Sequence[Hashable]
    ) -> tuple[OutputWeights, ...]:
        """Returns the weights of each value on the inputs, and then on the symbols `stored`."""
        lines = tuple(self.fold(value).get_weights((*self.inputs, *stored)) for value in values)
        if not all(math.isfinite(weight) for line in lines for weight in line):
            raise ValueError(
                f"This solver's coefficients are not finite on this grid, got {lines}. "
                "Use another grid or solver."
            )
        return lines

    def compile(
        self,
        outputs: Sequence[Linear],
        buffer_indices: Mapping[Hashable, int],
        writes: Sequence[int] = (),
    ) -> Step:
        """`buffer_indices` gives the buffer of each stored symbol and of each stage's result."""

        def get_indices(symbols: Sequence[Hashable]) -> tuple[int, ...]:
            return tuple(buffer_indices[symbol] for symbol in symbols)

        def tabulate(
            values: Sequence[Linear],
        ) -> tuple[tuple[int, ...], tuple[OutputWeights, ...], bool]:
            used = dict.fromkeys(symbol for value in values for symbol in self.fold(value).weights)
            stored = [symbol for symbol in used if symbol not in self.inputs]
            return get_indices(stored), self.lines(values, stored), self.inputs[3] in used

        stages = tuple(
            Stage(function, *tabulate(arguments), buffer_indices[result], get_indices(stored))
            for result, function, arguments, stored in self.stages
        )
        reads, lines, noisy = tabulate(outputs)
        return Step(lines, reads, tuple(writes), self.x0_weights, self.bound, noisy, stages)


class PlanBuilder:
    """Records a solver's network calls and arithmetic. `Solver.solve` receives one.

    Args:
        process: The forward process.
        prediction: The network's prediction type.
        clip: Clamps each predicted x0 to ±clip.
        threshold: A stage that is applied to each predicted x0 instead.
        integer_times: Whether `level_at` rounds to the nearest training index.

    Attributes:
        noise_input: The symbol of the run's initial noise.
        image_input: The symbol of the run's initial image.
    """

    def __init__(
        self,
        process: Process,
        prediction: str,
        clip: float | None = None,
        threshold: StageFunction | None = None,
        integer_times: bool = False,
    ) -> None:
        self.process = process
        self.prediction = prediction
        self._clipping = clip, threshold
        self._integer_times = integer_times
        self.levels: list[Level] = []
        self._steps = [StepCompiler()]
        self._states: list[Linear] = []
        self._drew_noise = False
        self.noise_input = self._steps[0].x
        self.image_input = self._steps[0].out

    def steps(self, levels: Sequence[Level]) -> Iterator[tuple[Level, Level]]:
        """Iterates over the steps of a grid.

        Args:
            levels: The noise levels of the grid.

        Returns:
            (level, next level) for each step.
        """
        return pairwise(levels)

    def level_at(self, noise_ratio: float) -> Level:
        """Finds a noise level for a network call between two levels of the grid.

        Args:
            noise_ratio: σ/α.

        Returns:
            That level, rounded to a training index if the model requires it.
        """
        level = self.process.level_at(noise_ratio)
        if self._integer_times and level.sigma:
            return self.process.level(round(level.time))
        return level

    def predict(self, x: Linear, level: Level) -> Prediction:
        """Records a network call, which ends the current step.

        Args:
            x: The network's input.
            level: The noise level of `x`.

        Returns:
            The symbols `x`, `x0` and `eps` of that call.
        """
        self._states.append(self._steps[-1].fold(x))
        self.levels.append(level)
        self._steps.append(StepCompiler(*self._clipping, number=len(self._steps)))
        self._drew_noise = False
        return self._steps[-1].predict(level, get_conversion(self.prediction, self.process, *level))

    def keep(self, value: Linear) -> Linear:
        """Stores a sum, so that later steps read one tensor instead of its terms.

        Args:
            value: A weighted sum of symbols.

        Returns:
            The symbol of the stored sum.
        """
        return self._steps[-1].keep(value)

    def noise(self) -> Linear:
        """Records a draw of standard normal noise, which the kernel generates.

        Returns:
            The symbol of the noise.

        Raises:
            RuntimeError: If it is called twice between two network calls.
        """
        if self._drew_noise:
            raise RuntimeError("A solver may draw noise only once between two network calls.")
        self._drew_noise = True
        return self._steps[-1].noise

    def extend_noise(self, first: Linear, fraction: float) -> Linear:
        """Returns the noise of a full step, given that of the first `fraction` of its path."""
        return math.sqrt(fraction) * first + math.sqrt(1 - fraction) * self.noise()

    def stage(
        self, function: StageFunction, *arguments: Linear, stored: Sequence[Linear] = ()
    ) -> Linear:
        """Records a nonlinear function, which is evaluated on tensors when the plan runs.

        Args:
            function: Called as `function(*arguments, *stored, extra=...)`.
            *arguments: Sums, each computed into a new tensor.
            stored: Results of stages, or values kept in earlier steps. They are not copied, and
                `function` must not modify them.

        Returns:
            The symbol of the function's result.
        """
        return self._steps[-1].stage(function, *arguments, stored=stored)

    def finish(self, result: Linear) -> Plan:
        """Returns the plan of the recorded steps, whose final state is `result`."""
        self._states.append(self._steps[-1].fold(result))
        numbers: dict[Hashable, int] = defaultdict(count().__next__)
        recorded = zip(self._steps, self._states, self._find_stored_values(), strict=True)
        first, *steps = allocate_buffers(
            [
                compiler.compile([state, *stored.values()], numbers, [numbers[s] for s in stored])
                for compiler, state, stored in recorded
            ]
        )
        return Plan(self.process, self.prediction, tuple(self.levels), first, tuple(steps))

    def _find_stored_values(self) -> list[dict[_Symbol, Linear]]:
        """Returns the values that each step must write for later steps."""
        stored: list[dict[_Symbol, Linear]] = [{} for _ in self._steps]
        for n, compiler in reversed(list(enumerate(self._steps))):
            arguments: list[Linear] = []
            for stage in compiler.stages:
                stored[n].pop(stage.result, None)  # a stage writes its own buffer
                arguments += [*stage.arguments, *map(Linear.of, stage.stored)]
            for value in [self._states[n], *stored[n].values(), *arguments]:
                for symbol in value.weights:
                    if symbol.defined_at < n:
                        stored[symbol.defined_at][symbol] = symbol.definition or Linear.of(symbol)
        return stored
