"""`Sampler` and `sample`: a model with a plan, and complete runs of it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._util import make_read_only
from ..kernels import validate_integer
from ..model import Model, check_model, unflatten_batch
from ..plan import Plan
from ..processes import Grid
from ..solvers import Solver
from . import keywords
from .graphs import GraphCache, copy_key_to_buffers
from .keywords import (
    DictShape,
    RolloutOptions,
    RunOptions,
    Shape,
    State,
    SteerOptions,
    expand_options,
    validate_keywords,
)
from .loop import SamplingLoop, check_finite
from .options import Options, should_record_gradients, validate_options
from .planning import make_plan
from .prepared import PreparedPlan, prepared
from .replay import Replay, Steps
from .rollouts import RecordingLoop, RecordingRun, Rollout
from .run import Run
from .steering import Particles, Tempering, steer_particles

_MAX_PARTICLES = 1 << 31


class Sampler:
    """A model with a solver and a grid, planned once for many calls. Threads may share it.

    Only `model` can be set afterwards.

    Args:
        model: The network with its process.
        steps: The number of grid steps: at most 100,000, and by default 20 for most solvers.
            `plan.nfe` is the number of network calls.
        solver: A name, an object from `sk.solvers`, or a plan. The default is "adams" for a flow
            and "unipc" otherwise.
        grid: A name from `sk.grids`, or the network times, noisiest first. A last step leads to
            clean data. The default is the solver's choice.
        strength: Start from a noised `image`, and take only this fraction of the steps.
        graph: Capture the network and the steps as a CUDA graph, once for each shape. On other
            devices, calls use the same buffers without a capture.
        backend: Forces a kernel back end.

    Raises:
        ValueError: If a setting is invalid, or a plan was made for another model.

    Example:
        ```python
        sampler = sk.Sampler(model, steps=10, solver="ddim")
        x = sampler((16, 3, 32, 32), seed=0)
        ```
    """

    def __init__(
        self,
        model: Model,
        steps: int | None = None,
        solver: str | Solver | Plan | None = None,
        grid: Grid | None = None,
        *,
        strength: float | None = None,
        graph: bool = False,
        backend: str | None = None,
    ) -> None:
        self._settings = (solver, steps, grid)
        self._strength = strength
        self._uses_graphs = graph
        self.backend = backend
        self.model = model

    @property
    def model(self) -> Model:
        """The model. Setting it makes a new plan."""
        return self._model

    @model.setter
    def model(self, model: Model) -> None:
        check_model(model)
        self._prepared = prepared(make_plan(model, *self._settings, strength=self._strength))
        self._model = model
        self._graphs = None
        if self._uses_graphs:
            self._graphs = GraphCache(partial(_run_on_buffers, model), model)
        if not is_dynamo_compiling():
            model.get_root_modules()  # torch.compile cannot trace the search for them

    @property
    def plan(self) -> Plan:
        """The table of network times and step coefficients."""
        return self._prepared.plan

    steps = make_read_only("construct a new Sampler with steps=")
    solver = make_read_only("construct a new Sampler with solver=")
    grid = make_read_only("construct a new Sampler with grid=")
    strength = make_read_only("construct a new Sampler with strength=")
    graph = make_read_only("construct a new Sampler with graph=")

    @overload
    def __call__(
        self,
        shape: Shape | None = ...,
        *,
        trajectory: Literal[False] = ...,
        **options: Unpack[RunOptions[Tensor]],
    ) -> Tensor: ...
    @overload
    def __call__(
        self,
        shape: DictShape | None = ...,
        *,
        trajectory: Literal[False] = ...,
        **options: Unpack[RunOptions[dict[str, Tensor]]],
    ) -> dict[str, Tensor]: ...
    @overload
    def __call__(
        self,
        shape: Shape | None = ...,
        *,
        trajectory: Literal[True],
        **options: Unpack[RunOptions[Tensor]],
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(
        self,
        shape: DictShape | None = ...,
        *,
        trajectory: Literal[True],
        **options: Unpack[RunOptions[dict[str, Tensor]]],
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]: ...
    @expand_options
    def __call__(
        self,
        shape: Shape | DictShape | None = None,
        *,
        trajectory: bool = False,
        **options: Unpack[RunOptions[State]],
    ) -> State | tuple[State, State]:
        """Draws samples.

        Args:
            shape: The shape of the batch, or a dict of shapes. Not needed with `noise` or `image`.
            trajectory: Also return the states, of shape (nfe + 1, *shape).

        Returns:
            The samples, or with `trajectory` the samples and the states.

        Raises:
            ValueError: If an argument is invalid. No network call has been made then.
            SampleError: If a sample is not finite.
        """
        validate_keywords("Sampler.__call__", options, keywords.RUN_KEYWORDS)
        plan, validated = self._validate_options(shape, trajectory, options)
        layout = validated.layout
        states = None
        if not validated.noise.numel():
            x = validated.noise.to(validated.result_dtype)
            states = x.expand(plan.nfe + 1, *x.shape) if trajectory else None
        elif self._graphs is not None:
            x = self._graphs(validated.noise.device, plan, _convert_to_buffers(validated))
        else:
            # A checkpointed run reads its inputs again in the backward pass.
            validated = validated.copy_inputs() if validated.checkpoint else validated
            loop = SamplingLoop(self._model, plan, validated)
            x = loop.finish()
            states = loop.gather_trajectory(x) if trajectory else None
        result = unflatten_batch(layout, x)
        result = result if states is None else (result, unflatten_batch(layout, states))
        check_finite(x, validated, result)
        return result

    @overload
    def start(
        self,
        shape: Shape | None = ...,
        *,
        trajectory: bool = ...,
        record: Literal[False] = ...,
        **options: Unpack[RunOptions[Tensor]],
    ) -> Run[Tensor]: ...
    @overload
    def start(
        self,
        shape: DictShape | None = ...,
        *,
        trajectory: bool = ...,
        record: Literal[False] = ...,
        **options: Unpack[RunOptions[dict[str, Tensor]]],
    ) -> Run[dict[str, Tensor]]: ...
    @overload
    def start(
        self,
        shape: Shape | None = ...,
        *,
        trajectory: bool = ...,
        record: Literal[True],
        **options: Unpack[RunOptions[Tensor]],
    ) -> RecordingRun[Tensor]: ...
    @overload
    def start(
        self,
        shape: DictShape | None = ...,
        *,
        trajectory: bool = ...,
        record: Literal[True],
        **options: Unpack[RunOptions[dict[str, Tensor]]],
    ) -> RecordingRun[dict[str, Tensor]]: ...
    @expand_options
    def start(
        self,
        shape: Shape | DictShape | None = None,
        *,
        record: bool = False,
        trajectory: bool = False,
        **options: Unpack[RunOptions[State]],
    ) -> Run[State]:
        """Starts a run, and stops it before its first network call.

        Args:
            shape: The shape of the batch, or a dict of shapes. Not needed with `noise` or `image`.
            record: Record the log density of each step, for the finished run's `rollout`.
            trajectory: Keep the states, for `run.states`.

        Returns:
            The run, which has its own copy of the options.

        Raises:
            ValueError: If an argument is invalid, or `record` is set and the solver's steps have
                no density.
        """
        validate_keywords("Sampler.start", options, keywords.RUN_KEYWORDS)
        plan, validated = self._validate_options(shape, trajectory, options)
        if record:
            loop = RecordingLoop(self._model, plan, validated.copy_inputs())
            return RecordingRun(loop.initialize())
        return Run(SamplingLoop(self._model, plan, validated.copy_inputs()).initialize())

    @overload
    def steer(
        self,
        shape: Shape | None,
        reward: Callable[[Tensor], Tensor],
        particles: int = ...,
        *,
        tempering: Tempering | None = ...,
        **options: Unpack[SteerOptions[Tensor]],
    ) -> Particles[Tensor]: ...
    @overload
    def steer(
        self,
        shape: DictShape | None,
        reward: Callable[[dict[str, Tensor]], Tensor],
        particles: int = ...,
        *,
        tempering: Tempering | None = ...,
        **options: Unpack[SteerOptions[dict[str, Tensor]]],
    ) -> Particles[dict[str, Tensor]]: ...
    @expand_options
    def steer(
        self,
        shape: Shape | DictShape | None,
        reward: Callable[[State], Tensor],
        particles: int = 64,
        *,
        tempering: Tempering | None = None,
        **options: Unpack[SteerOptions[State]],
    ) -> Particles[State]:
        """Draws weighted samples of p(x)·exp(reward(x)) by sequential Monte Carlo.

        Args:
            shape: The shape of the batch, or a dict of shapes. Each sample becomes a population.
            reward: Maps predicted clean samples to one number each. Sample `b * particles + k` is
                particle k of population b.
            particles: The size of each population.
            tempering: Maps the noise level of a network call to the fraction of the reward that
                is applied so far. The default adapts to the scales of the data and the reward.

        Returns:
            The particles with their weights, and an estimate of the normalizing constant.

        Raises:
            ValueError: If the solver is deterministic, `reward` returns NaN or +inf, or it returns
                -inf for a whole population.

        Example:
            ```python
            result = sampler.steer((4, 2), lambda x: x[:, 0], particles=256, seed=0)
            means = (result.log_weights.exp()[..., None] * result.x).sum(1)
            ```
        """
        validate_keywords("Sampler.steer", options, keywords.STEER_KEYWORDS)
        if not self._prepared.noisy:
            raise ValueError(
                "steer needs a solver that adds noise, so that copies of a particle diverge. "
                "Use one such as 'ddpm', 'dpmpp_2m_sde' or 'flow_sde'."
            )
        particles = validate_integer("particles", particles, _MAX_PARTICLES)
        if not particles:
            raise ValueError("particles must be >= 1, got 0.")
        if not callable(reward):
            raise ValueError(f"reward must be callable, got {reward!r}.")
        if not (tempering is None or callable(tempering)):
            raise ValueError(f"tempering must be callable or None, got {tempering!r}.")
        plan, validated = self._validate_options(shape, False, {**options})
        network = self._model.with_layout(validated.layout).bind(
            len(validated.noise), validated.cond
        )
        network.check_independence(validated.noise, "steer")
        loop = SamplingLoop(self._model, plan, validated.repeat_samples(particles))
        return steer_particles(loop.initialize(), particles, validated.key, reward, tempering)

    @overload
    def rollout(
        self,
        shape: Shape | None = ...,
        *,
        trajectory: bool = ...,
        **options: Unpack[RolloutOptions[Tensor]],
    ) -> Rollout[Tensor]: ...
    @overload
    def rollout(
        self,
        shape: DictShape | None = ...,
        *,
        trajectory: bool = ...,
        **options: Unpack[RolloutOptions[dict[str, Tensor]]],
    ) -> Rollout[dict[str, Tensor]]: ...
    @expand_options
    def rollout(
        self,
        shape: Shape | DictShape | None = None,
        *,
        trajectory: bool = False,
        **options: Unpack[RolloutOptions[State]],
    ) -> Rollout[State]:
        """Draws samples with their states and the log density of each step, without gradients.

        Args:
            shape: The shape of the batch, or a dict of shapes. Not needed with `noise` or `image`.
            trajectory: Has no effect, because a rollout always contains its states.

        Returns:
            The rollout, which has its own copy of the conditioning.

        Raises:
            ValueError: If `mask` is passed, or the solver's steps are not Gaussian given the
                previous state.
            SampleError: If a sample is not finite.

        Example:
            ```python
            rollout = sampler.rollout((64, 2), seed=0)
            ratio = (sampler.log_prob(rollout) - rollout.log_prob).exp()
            ```
        """
        validate_keywords("Sampler.rollout", options, keywords.ROLLOUT_KEYWORDS)
        plan, validated = self._validate_options(shape, False, {**options, "grad": False})
        loop = RecordingLoop(self._model, plan, validated.copy_inputs()).initialize()
        loop.finish()
        run: RecordingRun[State] = RecordingRun(loop)
        return run.rollout

    def log_prob(
        self,
        rollout: Rollout[State],
        steps: Steps = None,
        *,
        predict: Callable[[State, Tensor, int | Tensor], State] | None = None,
        checkpoint: bool = False,
    ) -> Tensor:
        """Computes the log densities of a rollout's steps under the current weights.

        Args:
            rollout: The result of `rollout`, from a sampler with the same solver and grid.
            steps: Step indices for all samples, or a (B, k) tensor of indices for each sample.
                The default is all steps.
            predict: Replaces the network call. It maps (x, t, step) to the guided output.
            checkpoint: Recompute the network's activations in the backward pass.

        Returns:
            Float64 of shape (B, number of steps), with gradients for the network's parameters.

        Raises:
            TypeError: If an argument has the wrong type or shape.
            ValueError: If `rollout` has another solver or grid, or a step is out of range.
        """
        if not (predict is None or callable(predict)):
            raise TypeError(f"predict must be callable or None, got {predict!r}.")
        replay = Replay(self._model, self._prepared, rollout, self.backend, checkpoint)
        return replay.compute_log_probs(steps, predict)

    def _validate_options(
        self, shape: Shape | DictShape | None, trajectory: bool, options: RunOptions[Any]
    ) -> tuple[PreparedPlan, Options]:
        """Returns the plan for this call, and the validated options."""
        is_stochastic = self._prepared.noisy
        validated = validate_options(
            self._model, is_stochastic, self.backend, shape, trajectory, **options
        )
        if validated.image is None and self._strength is not None:
            raise ValueError(f"image is None, but strength={self._strength} needs it. Pass image=.")
        if validated.image is not None and self._strength is None and validated.mask is None:
            raise ValueError("image= goes with strength= or mask=, but both are None.")
        plan = self._prepared.plan
        if plan.calibration is None:
            return self._prepared, validated
        if validated.guidance and validated.guidance.interval is not None:
            raise ValueError(
                "A calibrated plan was fitted with no guidance_interval, got "
                f"{validated.guidance.interval}. Omit guidance_interval."
            )
        guidance = options.get("guidance", 1.0), options.get("guidance_rescale", 0.0)
        plan.check_call(validated.noise.shape[1:], *guidance)
        plan.check_weights(model := self._model.with_layout(validated.layout))
        if plan.scalars and not plan.has_valid_tensors(
            model, validated.cond, validated.noise.device
        ):
            return prepared(plan.scalars), validated
        return self._prepared, validated


@overload
def sample(
    model: Model,
    shape: Shape | None = ...,
    *,
    steps: int | None = ...,
    solver: str | Solver | Plan | None = ...,
    grid: Grid | None = ...,
    strength: float | None = ...,
    backend: str | None = ...,
    trajectory: Literal[False] = ...,
    **options: Unpack[RunOptions[Tensor]],
) -> Tensor: ...
@overload
def sample(
    model: Model,
    shape: DictShape | None = ...,
    *,
    steps: int | None = ...,
    solver: str | Solver | Plan | None = ...,
    grid: Grid | None = ...,
    strength: float | None = ...,
    backend: str | None = ...,
    trajectory: Literal[False] = ...,
    **options: Unpack[RunOptions[dict[str, Tensor]]],
) -> dict[str, Tensor]: ...
@overload
def sample(
    model: Model,
    shape: Shape | None = ...,
    *,
    steps: int | None = ...,
    solver: str | Solver | Plan | None = ...,
    grid: Grid | None = ...,
    strength: float | None = ...,
    backend: str | None = ...,
    trajectory: Literal[True],
    **options: Unpack[RunOptions[Tensor]],
) -> tuple[Tensor, Tensor]: ...
@overload
def sample(
    model: Model,
    shape: DictShape | None = ...,
    *,
    steps: int | None = ...,
    solver: str | Solver | Plan | None = ...,
    grid: Grid | None = ...,
    strength: float | None = ...,
    backend: str | None = ...,
    trajectory: Literal[True],
    **options: Unpack[RunOptions[dict[str, Tensor]]],
) -> tuple[dict[str, Tensor], dict[str, Tensor]]: ...
@expand_options
def sample(
    model: Model,
    shape: Shape | DictShape | None = None,
    *,
    steps: int | None = None,
    solver: str | Solver | Plan | None = None,
    grid: Grid | None = None,
    strength: float | None = None,
    backend: str | None = None,
    trajectory: bool = False,
    **options: Unpack[RunOptions[State]],
) -> State | tuple[State, State]:
    """Draws samples from a model.

    Args:
        model: The network with its process.
        shape: The shape of the batch, or a dict of shapes. Not needed with `noise` or `image`.
        steps: The number of grid steps: at most 100,000, and by default 20 for most solvers.
        solver: A name, an object from `sk.solvers`, or a plan. The default is "adams" for a flow
            and "unipc" otherwise.
        grid: A name from `sk.grids`, or the network times, noisiest first. A last step leads to
            clean data. The default is the solver's choice.
        strength: Start from a noised `image`, and take only this fraction of the steps.
        backend: Forces a kernel back end.
        trajectory: Also return the states, of shape (nfe + 1, *shape).

    Returns:
        The samples, or with `trajectory` the samples and the states.

    Raises:
        ValueError: If an argument is invalid. No network call has been made then.
        SampleError: If a sample is not finite.

    Example:
        ```python
        model = sk.GaussianMixture.random(2).model(sk.VP())
        x = sk.sample(model, (64, 2), steps=20, seed=0)
        ```
    """
    validate_keywords("sample", options, keywords.RUN_KEYWORDS)
    sampler: Callable[..., Any] = Sampler(
        model, steps, solver, grid, strength=strength, backend=backend
    )
    return sampler(shape, trajectory=trajectory, **options)


def _run_on_buffers(model: Model, plan: PreparedPlan, options: Options) -> Tensor:
    # A run overwrites its noise, which here is a graph's buffer.
    return SamplingLoop(model, plan, options._replace(noise=options.noise.clone())).finish()


def _convert_to_buffers(options: Options) -> Options:
    """Returns the options with every value that may change between replays as a tensor."""
    noise, guidance = options.noise, options.guidance
    is_recording = should_record_gradients(options.grad, (noise, options.inputs))
    if options.callback or options.trajectory or is_recording:
        raise ValueError(
            "A graph replays without Python or autograd, so it supports no callback, trajectory "
            "or gradients. Use a Sampler without graph=True for those."
        )
    if guidance is not None and not isinstance(guidance.weight, Tensor):
        weight = noise.new_full((), guidance.weight, dtype=torch.float64)
        guidance = guidance._replace(weight=weight)
    key = copy_key_to_buffers(options.key, noise)
    return options._replace(key=key, guidance=guidance, progress=False)
