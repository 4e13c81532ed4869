"""Reduces ordinary pipeline calls to a Gram matrix, and fits a plan to it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..._util.tensors import get_float64_device
from ...calibration.simulation import Simulation, build_plan
from ...plan import Plan, PlanBuilder
from ...plan.calibration import Calibration
from ...plan.skips import LoopStructure, SkipSchedule
from .latents import LatentStream

# Bounds on what a call records, so that its memory and time do not grow with the latents.
MAX_SAMPLES = 16
MAX_ELEMENTS_PER_STEP = 1 << 15
MAX_ELEMENTS = 1 << 22
MAX_CANDIDATE_STEPS = 100
# An input that changes at this many steps depends on time, and is not conditioning.
VARYING_STEP_COUNT = 3
# A state is a weighted sum of the noise and the earlier predictions, up to this RMS fraction.
MAX_UNEXPLAINED_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class Recording:
    """Calls of one setting. It contains no image and no prompt.

    Attributes:
        gram: The sum over the samples of the matrix that `Simulation` takes.
        steps: The steps that `gram` covers.
        calibration: The calls' setting, with no errors.
    """

    gram: np.ndarray
    sample_count: int
    steps: tuple[int, ...]
    loop: LoopStructure
    calibration: Calibration

    def merge(self, newer: "Recording") -> "Recording":
        """The sum of both, or `newer` alone if their loops change at different steps."""
        if self.loop.restarts != newer.loop.restarts:
            return newer
        loops = (self.loop, newer.loop)
        loop = replace(
            newer.loop,
            varying_inputs=tuple(sorted({name for one in loops for name in one.varying_inputs})),
            max_guidance=max(filter(None, (one.max_guidance for one in loops)), default=None),
            overwrites_latents=any(one.overwrites_latents for one in loops),
        )
        sample_count = self.sample_count + newer.sample_count
        return replace(newer, gram=self.gram + newer.gram, sample_count=sample_count, loop=loop)

    def fit_plan(self, nfe: int, stream: LatentStream) -> Plan:
        """`stream` is that of any call of this setting.

        Raises:
            ValueError: The loop needs more than `nfe` calls.
        """
        if len(self.loop.restarts) >= nfe:
            raise ValueError(
                f"The conditioning or the guidance changes at the steps {self.loop.restarts}, "
                f"so a plan needs more than nfe={nfe} calls."
            )
        levels = list(map(stream.get_level, self.steps))
        element_count = math.prod(self.calibration.shape)
        simulation = Simulation(self.gram / self.sample_count, levels, nfe, element_count)
        chosen = simulation.select_steps(list(map(self.steps.index, self.loop.restarts)))
        schedule = stream.schedule
        plan = build_plan(
            PlanBuilder(schedule.process, schedule.prediction, stream.clip, stream.threshold),
            [levels[index] for index in chosen],
            simulation.fit_weights(chosen),
            stream.is_clipped,
        )
        skips = SkipSchedule(tuple(self.steps[index] for index in chosen), self.loop)
        return replace(plan, calibration=self.calibration, skips=skips)


class Recorder:
    """Keeps a bounded subset of one call's elements on their device, until the call ends."""

    def __init__(self, calibration: Calibration, sample_count: int, step_count: int) -> None:
        self._calibration = calibration
        self._sample_count = min(sample_count, MAX_SAMPLES)
        self._element_count = min(MAX_ELEMENTS_PER_STEP, MAX_ELEMENTS // step_count)
        self._tensors: dict[LatentStream, list[Tensor]] = defaultdict(list)
        self._changes: dict[str | None, set[int]] = defaultdict(set)
        self._guidance_weights: list[float] = []

    def add_tensors(self, stream: LatentStream, *tensors: Tensor) -> None:
        """Takes the state, x0 and ε of each step in turn, and then the final state."""
        self._tensors[stream] += [self._select_elements(tensor).clone() for tensor in tensors]

    def add_change(self, step: int, input_name: str | None) -> None:
        """`input_name` is None for a change of the networks, the branches or the guidance."""
        self._changes[input_name].add(step)

    def add_guidance(self, weight: float) -> None:
        self._guidance_weights.append(weight)

    def finish(self) -> Recording:
        """Raises ValueError if no plan can reproduce this call."""
        streams = list(self._tensors)
        loop = self._describe_loop(streams)
        count = min(loop.step_count, MAX_CANDIDATE_STEPS)
        evenly_spaced = np.linspace(0, loop.step_count - 1, count).round().astype(int).tolist()
        steps = tuple(sorted({*evenly_spaced, *loop.restarts}))
        indices = [3 * step for step in (*steps, loop.step_count)]
        indices += [3 * step + 1 for step in steps]
        indices += [3 * step + 2 for step in steps if streams[0].is_clipped]
        vectors = torch.cat([self._stack_tensors(stream, indices) for stream in streams], dim=1)
        vectors = vectors.to(get_float64_device(vectors)).double()
        gram = (vectors @ vectors.T).cpu().numpy() * self._sample_count / vectors.shape[1]
        _validate_gram(gram, len(steps))
        return Recording(gram, self._sample_count, steps, loop, self._calibration)

    def _describe_loop(self, streams: Sequence[LatentStream]) -> LoopStructure:
        step_count = len(streams[0].timesteps)
        threshold = min(VARYING_STEP_COUNT, step_count // 2)
        changes = self._changes.items()
        varying = sorted(name for name, steps in changes if name and len(steps) >= threshold)
        restarts = {step for name, steps in changes if name not in varying for step in steps}
        return LoopStructure(
            step_count=step_count,
            restarts=tuple(sorted(restarts)),
            varying_inputs=tuple(varying),
            max_guidance=max(self._guidance_weights, default=None),
            overwrites_latents=any(stream.edits.overwritten is not None for stream in streams),
            adds_noise=streams[0].adds_noise,
            step_options=streams[0].step_options,
        )

    def _select_elements(self, tensor: Tensor) -> Tensor:
        elements = tensor[: self._sample_count].flatten()
        stride = math.ceil(len(elements) / self._element_count)
        # A common factor would keep to some of the channels or columns.
        while math.gcd(stride, len(elements)) > 1:
            stride += 1
        return elements[::stride]

    def _stack_tensors(self, stream: LatentStream, indices: Sequence[int]) -> Tensor:
        vectors = torch.stack([self._tensors[stream][index] for index in indices])
        mask = stream.edits.overwritten
        return vectors if mask is None else vectors[:, ~self._select_elements(mask)]


def _validate_gram(gram: np.ndarray, step_count: int) -> None:
    if not (np.isfinite(gram).all() and gram.diagonal().any()):
        raise ValueError("The latents were not finite, or were all zero.")
    norms = np.sqrt(gram.diagonal()) + np.finfo(float).tiny
    cosines = gram / norms / norms[:, None]
    middle = step_count // 2
    earlier = (index for index in range(len(gram) - step_count - 1) if index % step_count < middle)
    terms = [0, *(step_count + 1 + index for index in earlier)]
    products = cosines[terms, middle]
    explained = products @ np.linalg.lstsq(cosines[np.ix_(terms, terms)], products, rcond=1e-12)[0]
    if 1 - explained > MAX_UNEXPLAINED_FRACTION**2:
        raise ValueError(
            "The scheduler's result is not a weighted sum of the initial noise and the network's "
            "predictions."
        )
