"""`Likelihood`: validates the arguments, solves each batch, and assembles the result."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from numbers import Real
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import ops
from .._util import flatten_samples, make_read_only, tree_map_only
from ..engine.graphs import GraphCache, copy_key_to_buffers
from ..engine.options import should_record_gradients, validate_options
from ..kernels import NoiseKey, Stream, backends, checks, make_noise_key
from ..kernels.noise import MAX_PROBES, Ids, Seed, validate_integer
from ..model import Layout, Model, check_model, unflatten_batch
from ..model.conditions import copy_leaves, select_samples
from ..processes.grids import MAX_STEPS
from .autodiff import Differentiator
from .batching import ColumnCollector, choose_batch_size, iterate_batches, slice_key
from .control import FixedGrid, StepLimits
from .coordinates import Coordinates, compute_norm
from .deflation import find_subspace_direction
from .integrate import InitialValues, Integral, Method, integrate_batch
from .jacobian_check import probe_network, validate_conditions
from .prior import Prior, evaluate_prior, validate_prior
from .probes import get_probe_period
from .results import LikelihoodResult, SampleResult, validate_result
from .vector_field import FieldProperties, VectorField

# The trace is exact by default up to this many elements.
MAX_EXACT_ELEMENTS = 32
# Densities of samples and of molecules become importance weights, which probes would bias.
MAX_EXACT_WEIGHT_ELEMENTS = 256
MIN_STEPS = 4
# In nats for one step. With probes the default grows with the dimension, as their variance does.
DEFAULT_TOLERANCE = 0.015
DEFAULT_TOLERANCE_PER_ELEMENT = 4e-3
# After this many stiff calls, a sample with random probes is restarted with deflation.
MAX_STIFF_CALLS = 12
# In nats. With an exact trace and the default tolerance, a smaller step error is reported as 0.
MIN_REPORTED_ERROR = 0.1
# A longer step can skip structure in the data without a residual that shows it.
MAX_RESOLVING_STEP_SIZE = 1.5

Samples = Tensor | Mapping[str, Tensor]
Shape = Sequence[int] | Mapping[str, Sequence[int]]
Autodiff = Literal["auto", "vjp", "jvp"]
Probes = int | Literal["exact"] | None

_get_coordinates = lru_cache(maxsize=16)(Coordinates)
_get_fixed_grid = lru_cache(maxsize=16)(FixedGrid)


class _Job(NamedTuple):
    """The arguments of one call. `model` is for flat states."""

    model: Model
    start: Tensor  # data, or with `toward_data` standard normal noise
    dtype: torch.dtype | None
    key: NoiseKey
    toward_data: bool
    cond: object
    grad: bool | None
    batch_size: int | None
    checkpoint: bool
    progress: bool


class Likelihood:
    """A model with reusable settings for computing log densities.

    Only `model` can be reassigned. The model's `clip` and `threshold` are ignored.

    Args:
        model: The network and its process.
        steps: The number of network calls of a fixed grid, at least 4. By default, each sample
            chooses its own steps.
        tolerance: The estimated error that one adaptive step may add, in nats. The default is
            0.015, or with random probes 0.004 for each element if that is more.
        probes: The number of random probes for each call, or "exact". The default is "exact" up to
            32 elements (256 for a dict, a subspace or `sample`), and otherwise 1.
        hold_probes: Whether all calls use the same probes, as published results do.
        autodiff: "vjp", "jvp", or "auto" for the fastest mode that gives the complete Jacobian.
        prior: The log density at the highest noise level, as a function of the batch or a torch
            distribution. The default is the process's Gaussian.
        max_nfe: The number of network calls after which an unfinished sample fails.
        graph: Whether to capture the solve as a CUDA graph. It requires `steps`.
        backend: The kernels' back end: "cpu", "cuda", "triton" or "torch".

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range, or conflicts with another.

    Examples:
        >>> likelihood = sk.Likelihood(model, steps=20)
        >>> likelihood(x, seed=0).log_prob
    """

    def __init__(
        self,
        model: Model,
        *,
        steps: int | None = None,
        tolerance: float | None = None,
        probes: Probes = None,
        hold_probes: bool = False,
        autodiff: Autodiff = "auto",
        prior: Prior | None = None,
        max_nfe: int = 5000,
        graph: bool = False,
        backend: str | None = None,
    ) -> None:
        backends.require_extension("The likelihood")
        if steps is not None and validate_integer("steps", steps, MAX_STEPS + 1) < MIN_STEPS:
            raise ValueError(f"steps must be at least {MIN_STEPS}, got {steps}.")
        if tolerance is not None:
            is_scalar = isinstance(tolerance, Real) or getattr(tolerance, "ndim", None) == 0
            if not (is_scalar and 0 < tolerance < math.inf):
                raise ValueError(f"tolerance must be positive and finite, got {tolerance!r}.")
            if steps is not None:
                raise ValueError(
                    f"tolerance={tolerance} is used with adaptive steps, not with steps={steps}. "
                    "Pass one of them."
                )
        if isinstance(probes, str):
            is_valid = probes == "exact"
        else:
            is_valid = probes is None or validate_integer("probes", probes, MAX_PROBES + 1) > 0
        if not is_valid:
            raise ValueError(f"probes must be a positive number or 'exact', got {probes!r}.")
        if hold_probes and probes == "exact":
            raise ValueError("hold_probes=True needs a number of probes, got probes='exact'.")
        if autodiff not in ("auto", "vjp", "jvp"):
            raise ValueError(f"autodiff must be 'auto', 'vjp' or 'jvp', got {autodiff!r}.")
        if backend and backend not in backends.NAMES:
            raise ValueError(f"backend must be one of {backends.NAMES}, got {backend!r}.")
        if graph and steps is None:
            raise ValueError(
                "graph=True needs steps=, because adaptive steps read values from the device."
            )
        self._steps = steps
        self._tolerance = tolerance
        self._probes = probes
        self._hold_probes = hold_probes
        self._autodiff = autodiff
        self._prior = prior
        self._max_nfe = validate_integer("max_nfe", max_nfe, MAX_STEPS + 1)
        self._graph = graph
        self._backend = backend
        self.model = model

    @property
    def model(self) -> Model:
        """The model. Assigning another one discards the captured graphs."""
        return self._model

    @model.setter
    def model(self, model: Model) -> None:
        check_model(model)
        _get_coordinates(model.process, model.prediction, False)  # raises if there is no ODE
        self._model = model
        self._differentiators: dict[str, Differentiator] = {}
        self._graphs = GraphCache(_bind_and_integrate, model) if self._graph else None

    steps = tolerance = probes = hold_probes = make_read_only("make another Likelihood")
    autodiff = prior = max_nfe = graph = backend = steps

    def __call__(
        self,
        x: Samples,
        *,
        seed: Seed = None,
        ids: Ids = None,
        cond: object = None,
        grad: bool | None = None,
        batch_size: int | None = None,
        checkpoint: bool = False,
        progress: bool = False,
    ) -> LikelihoodResult:
        """Compute the log density of each sample at the process's lowest noise level.

        Args:
            x: A batch of samples, as a tensor or a dict of tensors.
            seed: The seed of the probes. The default comes from torch's global generator.
            ids: Each sample's id. Samples with equal ids share their probes.
            cond: The network's conditioning. A tuple gives arguments, and a dict keywords.
            grad: Whether to record gradients. By default, they are recorded if `x` or `cond`
                requires them. Pass True for the network's parameters.
            batch_size: The number of samples that are solved at once. It changes no result.
            checkpoint: Whether the backward pass calls the network again to save memory.
            progress: Whether to show a progress bar over the batches.

        Returns:
            The log densities, their estimated errors and the latents.

        Raises:
            SampleError: If some samples fail. Its `result` contains the others.
            RuntimeError: If autodiff cannot give the network's Jacobian.
            TypeError: If an argument has the wrong type.
            ValueError: If an argument is invalid, or the rows of `x` are not independent.
        """
        model, start = self._model.flatten(x)
        checks.check_tensor("x", start)
        _validate_shape("x", start.shape)
        # An exact trace must not advance torch's global generator.
        is_seed_unused = seed is None and self._is_exact(model, start.shape, toward_data=False)
        seed = 0 if is_seed_unused else seed
        key = make_noise_key(seed, ids, Stream.FIRST_PROBE, len(start), start.device)
        options = (cond, grad, batch_size, checkpoint, progress)
        return self._solve_job(_Job(model, start, start.dtype, key, False, *options))

    def sample(
        self,
        shape: Shape | None = None,
        *,
        noise: Samples | None = None,
        seed: Seed = None,
        ids: Ids = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        cond: object = None,
        grad: bool | None = None,
        batch_size: int | None = None,
        checkpoint: bool = False,
        progress: bool = False,
    ) -> SampleResult:
        """Draw samples of the probability-flow ODE with their log densities.

        Args:
            shape: The shape of the batch, or a dict of shapes.
            noise: Standard normal noise to start from. The default is the noise of `sk.sample`.
            seed: The seed of the noise and the probes.
            ids: Each sample's id.
            dtype: The dtype of the samples.
            device: The device of the samples. The default is the model's.
            cond: The network's conditioning.
            grad: Whether to record gradients. By default, if `noise` or `cond` requires them.
            batch_size: The number of samples that are solved at once.
            checkpoint: Whether the backward pass calls the network again to save memory.
            progress: Whether to show a progress bar over the batches.

        Returns:
            The samples, their log densities and the estimated errors.

        Raises:
            SampleError: If some samples fail. Its `result` contains the others.
            ValueError: If `prior` is set, or if `probes` is not set above 256 elements.
        """
        example = shape if noise is None else noise
        if example is None:
            raise ValueError("Pass a shape that starts with the batch size, or noise=.")
        if isinstance(example, dict):
            example = Layout.from_batch(example)[1]
        elif noise is not None:
            checks.check_tensor("noise", noise)
        flat_shape = cast(Sequence[int], getattr(example, "shape", example))
        _validate_shape("shape" if noise is None else "noise", flat_shape)
        if self._prior is not None:
            raise ValueError("Samples start from the process's Gaussian prior, so omit prior=.")
        is_exact = self._is_exact(self._model, flat_shape, toward_data=True)
        if self._probes is None and not (is_exact or self._hold_probes):
            raise ValueError(
                f"Samples of {math.prod(flat_shape[1:])} dimensions need probes=. The trace is "
                f"exact by default up to {MAX_EXACT_WEIGHT_ELEMENTS}. probes='exact' takes one "
                "backward pass for each dimension; a number is faster, but biases importance "
                "weights."
            )
        initial = validate_options(
            self._model,
            not is_exact,
            self._backend,
            shape,
            noise=noise,
            seed=seed,
            ids=ids,
            dtype=dtype,
            device=device,
        )
        model = self._model.with_layout(initial.layout)
        key = (*initial.key[:2], Stream.FIRST_PROBE)
        dtype = dtype or getattr(noise, "dtype", None)
        options = (cond, grad, batch_size, checkpoint, progress)
        result = self._solve_job(_Job(model, initial.noise, dtype, key, True, *options))
        return cast(SampleResult, result)

    def _solve_job(self, job: _Job) -> LikelihoodResult:
        model = job.model
        validate_prior(self._prior, model)
        if job.batch_size is not None and not validate_integer(
            "batch_size", job.batch_size, 1 << 63
        ):
            raise ValueError("batch_size must be positive, got 0.")
        needs_grad = should_record_gradients(job.grad, (job.start, job.cond))
        if needs_grad and self._graph:
            raise ValueError("A graph has no gradients. Use a Likelihood without graph=True.")

        # The trace needs autograd even under torch.inference_mode, which would disable it.
        with torch.inference_mode(False), torch.set_grad_enabled(needs_grad), _prepare_model(model):
            job = self._prepare_job(job)
            collector = ColumnCollector(len(job.start))
            nfe = 0
            for batch_slice in iterate_batches(len(job.start), job.batch_size, job.progress):
                call_count, autodiff = self._solve_batch(job, batch_slice, collector)
                nfe += call_count
            log_prob, stderr, sample_nfe, dimensions, stalled, *states = collector.get_columns()
            latent = unflatten_batch(model.layout, states[-1])
            result = LikelihoodResult(
                log_prob, stderr, latent, nfe, sample_nfe, autodiff, dimensions
            )
            if job.toward_data:
                x = unflatten_batch(model.layout, states[0].to(job.dtype))
                result = SampleResult(**vars(result), x=x)
        validate_result(result, stalled, job.key[1])
        return result

    def _prepare_job(self, job: _Job) -> _Job:
        """Return the job with conditioning that autograd can save, and with its batch size."""
        cond = tree_map_only(Tensor, lambda t: t.clone() if t.is_inference() else t, job.cond)
        cond = copy_leaves(cond) if job.checkpoint and torch.is_grad_enabled() else cond
        batch_size = job.batch_size
        if batch_size is None and not torch.is_grad_enabled():
            batch_size = choose_batch_size(job.model, job.start, cond, self._prior)
        return job._replace(cond=cond, batch_size=batch_size)

    def _solve_batch(
        self, job: _Job, batch_slice: slice, collector: ColumnCollector
    ) -> tuple[int, str]:
        """Add one batch's results to `collector`. Return its network calls and autodiff mode."""
        model = job.model
        process = model.process
        start = job.start[batch_slice]
        # Binding the entire job would broadcast shared conditioning to all its samples.
        cond = job.cond
        if len(start) < len(job.start):
            cond = select_samples(cond, batch_slice, len(job.start))
        network = model.bind(len(start), cond, dtype=job.dtype, device=start.device)
        start = start.to(network.placement[0])
        if len(job.start) == 1:
            validate_conditions(network, start)
        dimensions = network.dimensions(start)
        start = network.project(start)
        prior_std = process.prior_std(process.highest)
        low_norm = compute_norm(process, process.lowest)
        high_norm = compute_norm(process, process.highest)
        y = (start * (prior_std / high_norm if job.toward_data else 1 / low_norm)).contiguous()
        properties = probe_network(network, y, self._autodiff, self._steps is None)
        if properties.shares_time:
            # Each sample chooses its own times, so the network gets one sample in each call.
            indices = range(batch_slice.start, batch_slice.stop)
            solves = [self._solve_batch(job, slice(i, i + 1), collector) for i in indices]
            return sum(call_count for call_count, _ in solves), solves[-1][1]

        method = self._make_method(job, properties, y)
        direction = None
        if model.project and method.period and len(y):
            direction = find_subspace_direction(network.project, y)
        initial = InitialValues(y, slice_key(job.key, batch_slice), dimensions, direction)
        with method.differentiator.get_lock():
            if self._graphs is None or not len(y):
                field = VectorField(network, properties)
                integral, call_count = integrate_batch(field, method, initial)
            else:
                initial = initial._replace(key=copy_key_to_buffers(initial.key, y))
                arguments = (model, cond, properties, method, initial)
                integral, call_count = self._graphs(y.device, *arguments)

        # The change of variables along the trajectory.
        trace = integral.trace.where(integral.trace.isfinite(), torch.nan)
        if job.toward_data:
            log_prob = evaluate_prior(None, model, y * high_norm, dimensions) - trace
            log_prob = (
                log_prob + flatten_samples(integral.x.detach()).sum(1) * 0
            )  # NaN if a step failed
        else:
            log_prob = evaluate_prior(self._prior, model, integral.x, dimensions) + trace
        log_prob = log_prob + dimensions * math.log(high_norm / low_norm)
        calls_per_output = 1 if properties.slope_table is None else 2
        sample_nfe = calls_per_output * integral.call_count
        stderr = _combine_errors(integral, method)
        columns = [log_prob, stderr, sample_nfe, dimensions.long(), integral.stalled, integral.x]
        # The last column is the latent.
        collector.add_batch(
            batch_slice, [*columns, start * prior_std] if job.toward_data else columns
        )
        return calls_per_output * call_count, method.differentiator.mode

    def _make_method(self, job: _Job, properties: FieldProperties, y: Tensor) -> Method:
        steps = self._steps
        is_exact = self._is_exact(job.model, y.shape, job.toward_data)
        coordinates = _get_coordinates(job.model.process, properties.prediction, job.toward_data)
        period = None if is_exact else get_probe_period(y, self._hold_probes, steps)
        probed_tolerance = 0 if is_exact else DEFAULT_TOLERANCE_PER_ELEMENT * y.shape[1:].numel()
        can_restart = not (steps or is_exact or self._hold_probes)
        autodiff = properties.autodiff
        return Method(
            coordinates,
            grid=_get_fixed_grid(coordinates, steps, period, y.device) if steps else None,
            limits=StepLimits(
                tolerance=float(self._tolerance or max(DEFAULT_TOLERANCE, probed_tolerance)),
                max_calls=self._max_nfe,
                max_stiff_calls=MAX_STIFF_CALLS if can_restart else math.inf,
                rounding=properties.rounding,
            ),
            probe_count=0 if is_exact else int(self._probes or 1),
            period=period,
            differentiator=self._differentiators.setdefault(autodiff, Differentiator(autodiff)),
            backend=self._backend,
            checkpoint=job.checkpoint,
        )

    def _is_exact(self, model: Model, shape: Sequence[int], toward_data: bool) -> bool:
        if self._probes is not None:
            return self._probes == "exact"
        gives_weights = toward_data or model.project or model.layout
        max_elements = MAX_EXACT_WEIGHT_ELEMENTS if gives_weights else MAX_EXACT_ELEMENTS
        return math.prod(shape[1:]) <= max_elements and not self._hold_probes


def _bind_and_integrate(
    model: Model, cond: object, properties: FieldProperties, method: Method, initial: InitialValues
) -> tuple[Integral, int]:
    """The function that a graph captures. Its `cond` contains the graph's input buffers."""
    return integrate_batch(
        VectorField(model.bind(len(initial.y), cond), properties), method, initial
    )


def _validate_shape(name: str, shape: Sequence[int]) -> None:
    ops.validate_shape(shape)
    if not (shape and all(shape[1:])):
        raise ValueError(
            f"{name} must be a batch of samples with at least one element each, "
            f"got shape {tuple(shape)}."
        )


def _combine_errors(integral: Integral, method: Method) -> Tensor:
    error = integral.step_error
    if method.grid:
        excess = max(1, method.grid.step_size / MAX_RESOLVING_STEP_SIZE)
        error = error * excess**1.5 + integral.x.shape[1:].numel() * (excess - 1) / 2
    elif not method.period and method.limits.tolerance <= DEFAULT_TOLERANCE:
        error = error * (error > MIN_REPORTED_ERROR)
    return torch.hypot(integral.probe_error, error)


@contextmanager
def _prepare_model(model: Model) -> Iterator[None]:
    with model.enter_evaluation_mode(), ExitStack() as restore:
        for module in model.modules():
            # A broadcast would block, because ranks make different numbers of calls.
            if isinstance(module, DistributedDataParallel):
                restore.callback(setattr, module, "broadcast_buffers", module.broadcast_buffers)
                module.broadcast_buffers = False
        yield
