"""Probes a network before a solve, to find settings under which its Jacobian is correct."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .. import kernels
from .._util import broadcast_per_sample, flatten_samples, tree_leaves
from .._util.torch_private import in_functorch
from ..kernels import Distribution
from ..model.network import BoundNetwork, build_slope_table, takes_integer_times
from .autodiff import AUTO_HINT, Differentiator, NotDifferentiable
from .coordinates import Coordinates, Point
from .independence import (
    DependentSamples,
    detect_coupling,
    detect_shared_time,
    find_changed_samples,
    make_sample_weights,
)
from .probes import ProductConsumer, split_into_chunks
from .vector_field import FieldProperties, VectorField

# Distances in u below the highest noise level: noise ratios of 1.6 and 0.12 for VP.
TRIAL_DEPTHS = (2.5, 5.0)
# Finite-difference steps, in units of σ.
SCREENING_STEP = 0.005
DIFFERENCE_STEPS = (0.01, 0.05, 0.25)
# In nats for each unit of u, over √D.
TRACE_TOLERANCE = 0.002
COUPLING_TOLERANCE = 1e-4
# From this batch size, one trial decides.
MIN_DECISIVE_BATCH_SIZE = 16
MAX_TRIALS = 12


def validate_conditions(network: BoundNetwork, x: Tensor) -> None:
    """Explain the failure of a network that receives one sample `x` and several conditions."""
    tensors = [leaf for leaf in tree_leaves(network.cond) if isinstance(leaf, Tensor)]
    count = max((len(tensor) for tensor in tensors if tensor.ndim), default=1)
    if count == 1:
        return
    time = x.new_full((1,), network.model.process.highest.time)
    try:
        with torch.no_grad():
            network(x.to(network.placement[1], copy=True), time)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"x has one sample but cond holds {count}, and the network raised: {error}\n"
            f"To score x under each condition, pass x.expand({count}, *x.shape[1:]), and "
            f"ids=[0] * {count} so that they share their probes."
        ) from error


def probe_network(
    network: BoundNetwork, y: Tensor, autodiff: str, is_adaptive: bool
) -> FieldProperties:
    """Return the network's properties at the states `y`, cached until the network changes.

    Raises:
        NotDifferentiable: If `autodiff` allows no mode that gives the complete Jacobian.
        DependentSamples: If one sample's output depends on another sample's state.
    """
    dtype = network.placement[1]
    is_autocast = not y.is_meta and torch.is_autocast_enabled(y.device.type)
    rounding = torch.finfo(torch.get_autocast_dtype(y.device.type) if is_autocast else dtype).eps
    properties = FieldProperties(dtype, rounding, autodiff, network.model.prediction)
    if y.is_meta or not len(y):
        return properties
    key = (properties, y.device, len(y) > 1, is_adaptive)
    run_trials = partial(_run_trials, network, properties, y, is_adaptive)
    # The cache reads the network's tensors, which have no storage under torch.func.
    return run_trials() if in_functorch() else network.get_probe_result(key, run_trials)


@torch.no_grad()
def _run_trials(
    network: BoundNetwork, properties: FieldProperties, y: Tensor, is_adaptive: bool
) -> FieldProperties:
    model = network.model
    y = y.detach().nan_to_num(0, 0, 0)
    if takes_integer_times(model, y, network.cond, properties.dtype):
        table = build_slope_table(model.process, model.prediction, y.device)
        properties = properties._replace(prediction="v", slope_table=table)
    field = VectorField(network, properties)
    autodiff = properties.autodiff
    coordinates = Coordinates(model.process, properties.prediction)
    # The samples alternate between the depths. A single sample is tried at each.
    depths = np.resize(TRIAL_DEPTHS, (len(TRIAL_DEPTHS) if len(y) == 1 else 1, len(y)))
    positions = np.maximum(coordinates.end - depths, coordinates.start)
    points = [coordinates.compute_point(u) for u in positions]
    # Forward mode differentiates through torch.no_grad, so "auto" tries it next.
    for mode in (autodiff, "jvp") if autodiff == "auto" else (autodiff,):
        make_trial = partial(_Trial, field, Differentiator(mode), y)
        try:
            trials = [make_trial(point, 0) for point in points]
        except NotDifferentiable:
            if mode == autodiff:
                raise
            break
        rounding = max(properties.rounding, min(trial.measure_rounding() for trial in trials))
        trials[0].validate_independence(rounding)
        if all(trial.passes_screening() or _vote(trial, make_trial, rounding) for trial in trials):
            properties = properties._replace(rounding=rounding, autodiff=mode)
            field = VectorField(network, properties)
            shares_time = is_adaptive and len(y) > 1 and trials[0].detect_shared_time(field)
            return properties._replace(shares_time=shares_time)
        # Autodiff does not see a dependence on detached values.
        if len(y) > 1 and detect_coupling(trials[0].evaluate_perturbed, y, rounding):
            raise DependentSamples
    raise NotDifferentiable(
        "Autodiff misses part of the network's Jacobian, so the likelihood would be wrong: finite "
        "differences give another derivative. Part of the network runs under torch.no_grad or "
        "torch.inference_mode, is detached, or has an incorrect backward function."
        + ("" if autodiff == "auto" else AUTO_HINT)
    )


def _vote(trial: "_Trial", make_trial: Callable[[Point, int], "_Trial"], rounding: float) -> bool:
    """Return whether trials at several states accept the Jacobian. One small batch can mislead."""
    required_margin = 1 if len(trial.point.time) >= MIN_DECISIVE_BATCH_SIZE else 3
    threshold = min(required_margin, 2)
    margin = 0  # failed minus passed trials
    for draw_index in range(1, MAX_TRIALS):
        margin += 1 if trial.is_incorrect(rounding) else -1
        if margin in (required_margin, -threshold):
            break
        trial = make_trial(trial.point, draw_index)
    return margin < threshold


def _exceeds_one_third(flags: Tensor) -> bool:
    return bool(flags.sum() > len(flags) / 3)


class _Trial(ProductConsumer):
    """The network's output and its product with one probe, at one noise level for each sample."""

    def __init__(
        self,
        field: VectorField,
        differentiator: Differentiator,
        y: Tensor,
        point: Point,
        draw_index: int,
    ) -> None:
        self.point = point
        self._field = field
        self._time = y.new_tensor(point.time)
        self._norm = broadcast_per_sample(y.new_tensor(point.norm), y)
        self._sigma = broadcast_per_sample(y.new_tensor(point.noise_fraction), y)
        # Converts a norm of output differences to the units of the tolerances.
        self._weight = y.new_tensor(abs(point.on_output)) / y[0].numel() ** 0.5
        draw = partial(kernels.fill, shape=y.shape, step=draw_index, dtype=y.dtype, device=y.device)
        self._probe = draw(Distribution.SIGNS, key=(0, 0, 0))
        noise = draw(Distribution.NORMAL, key=(0, 0, 1))
        self._y = (1 - self._sigma**2) ** 0.5 * y + self._sigma * noise
        self._sample_weights = make_sample_weights(y)
        self._out = differentiator(self._evaluate_state, self._y, self).detach().to(y.dtype)

    def iterate_chunks(self) -> Iterator[tuple[Tensor, bool]]:
        """Yield the probe, and for several samples the probe times their weights."""
        self._products: list[Tensor] = []
        probes = torch.stack([self._probe, self._sample_weights * self._probe])[: len(self._y)]
        for chunk in split_into_chunks(len(probes), self._y):
            yield probes[chunk.start : chunk.stop], chunk.stop == len(probes)

    def accumulate_products(self, probes: Tensor, products: Tensor) -> None:
        self._products += products.to(self._y.dtype, copy=True)

    def validate_independence(self, rounding: float) -> None:
        product = self._products[0]
        actual = product + self._products[-1] - self._sample_weights * product
        if find_changed_samples(actual, product, rounding, COUPLING_TOLERANCE / self._weight).any():
            raise DependentSamples

    def evaluate_perturbed(self, is_perturbed: Tensor) -> Tensor:
        return self._evaluate_state(
            self._y + broadcast_per_sample(is_perturbed, self._y) * self._probe
        )

    def detect_shared_time(self, field: VectorField) -> bool:
        high_time, low_time = self.point.time[:2].tolist()
        return detect_shared_time(field, self._y * self._norm, low_time, high_time)

    def measure_rounding(self) -> float:
        """Return the precision of the output's values, which a wrapper may have upcast."""
        out = self._out.nan_to_num()
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            # A constant output may be exact in any dtype.
            if torch.equal(out.to(dtype).to(out.dtype), out) and self._products[0].any():
                return torch.finfo(dtype).eps
        return torch.finfo(out.dtype).eps

    def passes_screening(self) -> bool:
        mismatch = self._measure_mismatch(SCREENING_STEP, 0)
        return not _exceeds_one_third(mismatch.abs() > TRACE_TOLERANCE)

    def is_incorrect(self, rounding: float) -> bool:
        """Return whether several finite differences agree that v·Jv is incorrect.

        Kinks and rounding also affect a finite difference, but by an amount that depends on its
        end points.
        """
        is_half_precision = rounding >= torch.finfo(torch.float16).eps
        first_step, *other_steps = DIFFERENCE_STEPS[is_half_precision:]
        intervals = [(first_step, 0), (0, -first_step), *((step, -step) for step in other_steps)]
        mismatches = torch.stack([self._measure_mismatch(*interval) for interval in intervals])
        # `output_unit` is 1 for a network that predicts ε, and makes this independent of units.
        output_unit = self._y.new_tensor(self.point.eps_on_output).abs().reciprocal()
        magnitude = flatten_samples(self._y).norm(dim=1) * output_unit + flatten_samples(
            self._out
        ).norm(dim=1)
        noise = rounding * magnitude * self._weight / (other_steps[-1] * self._sigma.flatten())
        mean = mismatches.mean(0)
        threshold = torch.maximum(TRACE_TOLERANCE + noise, 2 * (mismatches - mean).abs().amax(0))
        return _exceeds_one_third(mean.abs() > threshold)

    def _evaluate_state(self, y: Tensor) -> Tensor:
        # A network under CUDA graphs overwrites its last output.
        return self._field(self._time, y * self._norm).clone()

    def _measure_mismatch(self, upper_step: float, lower_step: float) -> Tensor:
        upper, lower = (
            self._evaluate_state(self._y + step * self._sigma * self._probe) if step else self._out
            for step in (upper_step, lower_step)
        )
        slope = (upper.to(self._y.dtype) - lower) / ((upper_step - lower_step) * self._sigma)
        return flatten_samples((slope - self._products[0]) * self._probe).sum(1) * self._weight
