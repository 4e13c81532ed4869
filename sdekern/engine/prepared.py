"""What all runs of a plan share: its steps as kernel launches, and its times as tensors."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._util import is_eager
from ..kernels import pack_coefficients
from ..kernels.noise import STEP_LIMIT
from ..plan import Plan, Stage, Step
from ..plan.buffers import compute_edit_factors, find_live_buffers
from ..processes import get_renoising_weights

_INITIAL_NOISE_STEP = STEP_LIMIT - 1  # keeps the initial step's noise apart from every call's
_MAX_TIME_TENSORS = 256  # that are allocated together
_MAX_CACHE_ENTRIES = 16
_INTERVAL_TOLERANCE = 1e-6  # relative; a rounded grid time on a bound counts as inside
_GPU_ALIGNMENT = 4  # elements; a network's kernels may assume 16-byte alignment

Interval = tuple[float, float]
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Launch(NamedTuple):
    """A step as the kernel takes it. csrc/bindings/loop.h reads these fields by name."""

    row: tuple[float, ...]  # the coefficients
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    noisy: bool
    copies: int  # of the next network input, which are the last outputs
    stages: tuple[tuple[Stage, tuple[float, ...]], ...]  # with the coefficients of its arguments


class PreparedPlan:
    """It never frees a device tensor, so a CUDA graph that keeps it alive stays valid."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.noisy = plan.noisy
        self.nfe = plan.nfe
        self.reads_difference = plan.reads_difference
        self.has_identity_opening = plan.opening == Step(((1.0, 0.0, 0.0, 0.0),))
        self.unguided = self._build_launches([1] * plan.nfe)
        self._guided: dict[Interval | None, tuple[Launch, ...]] = {}
        self._native_loops: dict[int, tuple[Sequence[Launch], Any]] = {}
        self._coefficient_tables: dict[torch.device, Tensor] = {}
        self._time_columns: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        self._repeated_times: dict[tuple[int, int, torch.dtype], Tensor] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return PreparedPlan, (self.plan,)

    @cached_property
    def without_input(self) -> tuple[Launch, ...]:
        """Launches that write no network input."""
        return self._build_launches([0] * self.nfe)

    def get_guided(self, interval: Interval | None) -> tuple[Launch, ...]:
        """Returns launches that write the input twice for calls within `interval`, or for all."""
        # A compiled graph would depend on the contents of the cache.
        cache = {} if is_compiling() else self._guided
        if launches := cache.get(interval):
            return launches
        low, high = interval or (-math.inf, math.inf)
        low -= _INTERVAL_TOLERANCE * abs(low)
        high += _INTERVAL_TOLERANCE * abs(high)
        copies = [2 if low <= level.time <= high else 1 for level in self.plan.levels]
        return _store_in_cache(cache, interval, self._build_launches(copies))

    def get_coefficient_table(self, device: torch.device) -> Tensor:
        """Returns the coefficients of each launch with two input copies, padded with zeros.

        Those of a launch with fewer copies are a prefix of them.
        """
        if device not in self._coefficient_tables:
            rows = [launch.row for launch in self.get_guided(None)]
            size = max(map(len, rows))
            padded = [row + (0.0,) * (size - len(row)) for row in rows]
            table = torch.tensor(padded, dtype=torch.float64, device="cpu")
            self._coefficient_tables.setdefault(device, table.to(device, non_blocking=True))
        return self._coefficient_tables[device]

    def get_native_loop(self, launches: Sequence[Launch], extension: Any) -> Any:
        """Returns the C++ loop, or False if a launch has stages or overflows float32."""
        entry = self._native_loops.get(id(launches))
        if entry is None:
            limit = torch.finfo(torch.float32).max
            is_supported = all(
                max(map(abs, launch.row)) <= limit and not launch.stages for launch in launches
            )
            # The entry keeps the launches alive, so their id stays unique.
            entry = launches, is_supported and extension.Loop(launches, self.plan.times)
            _store_in_cache(self._native_loops, id(launches), entry)
        return entry[1]

    @cached_property
    def image_coefficients(self) -> list[tuple[float, ...]]:
        """For each call, the coefficients that convert an image to the output that predicts it."""
        return [
            pack_coefficients([(-a / b, 1 / b, 0.0, 0.0)])
            for a, b in (s.x0 for s in self.plan.steps)
        ]

    @cached_property
    def live_buffers(self) -> list[frozenset[int]]:
        """For each position, the buffers that are read before they are written again."""
        return find_live_buffers(self.plan.steps)

    @cached_property
    def edit_factors(self) -> list[dict[int, float]]:
        """For each position, the buffers that contain an earlier state, and their edit factors."""
        return compute_edit_factors(self.plan)

    def get_forward_weights(self, position: int, earlier_position: int) -> tuple[float, float]:
        """Returns the weights on the state and on new noise that lead to an earlier noise level."""
        plan = self.plan
        level = plan.levels[position] if position < self.nfe else plan.process.clean
        target = plan.levels[earlier_position]
        if plan.calibration or target.noise_ratio < level.noise_ratio:
            description = "calibrated" if plan.calibration else "inverted"
            raise ValueError(
                f"This {description} plan cannot be rewound: its states are not noised data."
            )
        if self.live_buffers[earlier_position]:
            raise ValueError(
                f"solver cannot be rewound to position {earlier_position}, whose step reads what "
                "earlier calls stored. Use one without history, such as 'ddpm' or 'ddim'."
            )
        return get_renoising_weights(level, target)

    def make_times(
        self, first: int, batch_size: int, dtype: torch.dtype, like: Tensor
    ) -> Sequence[Tensor]:
        """Returns new time tensors for some calls from `first` on, on the device of `like`."""
        if not (is_eager() and batch_size):
            time = self.plan.levels[first].time
            return [torch.full((batch_size,), time, dtype=dtype, device=like.device)]
        # The results of an unsafe split are not views, so each has its own version counter.
        if like.is_cpu:
            key = (first, batch_size, dtype)
            repeated = self._repeated_times.get(key)
            if repeated is None:
                repeated = self._repeat_times(*key, like.device)
                _store_in_cache(self._repeated_times, key, repeated)
            return torch.unsafe_split(repeated.clone(), batch_size)
        padded_size = batch_size + -batch_size % _GPU_ALIGNMENT
        repeated = self._repeat_times(first, padded_size, dtype, like.device)
        times = torch.unsafe_split(repeated, padded_size)
        return times if padded_size == batch_size else [time[:batch_size] for time in times]

    def _repeat_times(
        self, first: int, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        column = self._time_columns.get((dtype, device))
        if column is None:
            times = torch.tensor(self.plan.times, dtype=torch.float64, device="cpu").to(dtype)
            column = times[:, None].to(device, non_blocking=True)
            column = self._time_columns.setdefault((dtype, device), column)
        count = max(1, _MAX_TIME_TENSORS**2 // max(batch_size, _MAX_TIME_TENSORS))
        return column[first : first + count].expand(-1, batch_size).clone().flatten()

    def _build_launches(self, copies: Sequence[int]) -> tuple[Launch, ...]:
        steps = (self.plan.opening, *self.plan.steps)
        noise_steps = (_INITIAL_NOISE_STEP, *range(self.nfe))
        return tuple(map(_build_launch, steps, noise_steps, (*copies, 0)))


prepared = lru_cache(maxsize=32)(PreparedPlan)


def _store_in_cache(cache: dict[_Key, _Value], key: _Key, value: _Value) -> _Value:
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
    return value


def _build_launch(step: Step, noise_step: int, copies: int) -> Launch:
    make_coefficients = partial(
        pack_coefficients, clamp=(*step.x0, step.bound), step=float(noise_step)
    )
    coefficients = make_coefficients(step.lines + step.lines[:1] * copies)
    stages = tuple([(stage, make_coefficients(stage.lines)) for stage in step.stages])
    return Launch(coefficients, step.reads, step.writes, step.noisy, copies, stages)
