"""`evaluate_plan`, which compares a plan with the unmodified pipeline on the user's examples."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsFloat

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.noise import SEED_LIMIT, validate_integer
from ...plan import Plan
from .api import use_plan
from .call import GUIDANCE_SCALE_PATTERN, Pipeline
from .examples import Examples
from .plan_scheduler import get_original_scheduler
from .schedule import copy_scheduler
from .sheet import SheetRow, get_image_format, select_frames, write_sheet
from .status import CallStatus, get_last_call, set_last_call

# For a pipeline whose arguments are only numbers.
DEFAULT_SAMPLE_COUNT = 16
MAX_SAMPLE_COUNT = 10**7
_QUANTILES = {"median": 0.5, "90th percentile": 0.9, "99th percentile": 0.99}
_MAX_LISTED_EXAMPLES = 10
_GRID_ARGUMENTS = ("num_inference_steps", "timesteps", "sigmas")

# Its arguments are one entry each of the pipeline's output, in the type that `output_type` selects.
Metric = Callable[[Any, Any], SupportsFloat]


class _Pair(NamedTuple):
    """The outputs and the durations of one example's two calls."""

    output: Any
    reference: Any
    seconds: tuple[float, float]
    status: CallStatus


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate_plan`. `print` gives a summary.

    Attributes:
        errors: One error for each example, in the order given. Larger is worse.
        statuses: What the call with the plan did, for each example: `nfe`, `plan` and
            `fallback_reason`.
        speedup: The median time of an unmodified call, divided by that of a call with the plan.
            Decoding is included only if there is a metric.
        error_name: What `errors` measures.
    """

    errors: NDArray[np.float64]
    statuses: tuple[CallStatus, ...]
    speedup: float
    error_name: str
    _comparison: "_Comparison" = field(repr=False)

    @property
    def worst_indices(self) -> list[int]:
        """The examples' indices by descending error. NaN is the worst."""
        return np.argsort(-np.nan_to_num(self.errors, nan=np.inf), kind="stable").tolist()

    def save_sheet(self, path: str | os.PathLike[str], count: int = 8) -> None:
        """Write an image with the worst examples, each beside the unmodified pipeline's result.

        The report stores no images, so these examples are generated again from their seeds. Call
        this before changing the pipeline's weights. A video is shown by three of its frames.

        Args:
            path: The output file. Its suffix, such as `.png`, selects the format.
            count: The largest number of examples to show.

        Raises:
            ValueError: `count` is below 1, the suffix is not that of an image format, or the
                pipeline's output is neither images nor videos.
        """
        if count < 1:
            raise ValueError(f"count must be >= 1, got {count}.")
        image_format = get_image_format(path)
        indices = self.worst_indices[:count]
        rows = []
        with self._comparison.open() as run_example:
            for index in indices:
                pair = run_example(index, "pil")
                caption = f"example {index}: {self.errors[index]:.3g}"
                caption += " (fell back)" if pair.status.fallback_reason else ""
                frames = map(select_frames, (pair.output[0], pair.reference[0]))
                rows.append(SheetRow(caption, *frames))
        write_sheet(path, image_format, rows)

    def __str__(self) -> str:
        errors, worst_index = self.errors, self.worst_indices[0]
        quantiles = (f"{name} {np.quantile(errors, q):.3g}" for name, q in _QUANTILES.items())
        lines = [
            f"{self.error_name} over {len(errors)} example{'s' * (len(errors) > 1)}: "
            f"mean {errors.mean():.3g}, {', '.join(quantiles)}, "
            f"maximum {errors[worst_index]:.3g} (example {worst_index}).",
            f"Measured speed-up: {self.speedup:.2f}x.",
        ]
        fallbacks = defaultdict[str, list[int]](list)
        for index, status in enumerate(self.statuses):
            if status.fallback_reason:
                fallbacks[status.fallback_reason].append(index)
        for reason, indices in fallbacks.items():
            listed = ", ".join(map(str, indices[:_MAX_LISTED_EXAMPLES]))
            listed += ", ..." if len(indices) > _MAX_LISTED_EXAMPLES else ""
            lines.append(f"{len(indices)} fell back (examples {listed}): {reason}")
        return "\n".join(lines)


def evaluate_plan(
    pipe: Pipeline,
    plan: Plan,
    metric: Metric | None = None,
    *,
    seed: int = 0,
    sample_count: int | None = None,
    check: bool = True,
    progress: bool = True,
    **pipeline_arguments: Any,
) -> Evaluation:
    """Run each example with `plan` and with the unmodified pipeline, and compare the results.

    The pipeline is left as it was, whether or not it is accelerated, and learns nothing from
    these calls. Only one example is held in memory at a time.

    Args:
        pipe: A `DiffusionPipeline` or a `ModularPipeline`.
        plan: A plan from `calibrate`, `get_status`, `sk.load_plan` or a solver.
        metric: `metric(image, reference_image)` returns an example's error, where larger is
            worse. It gets decoded outputs: PIL images, unless you pass `output_type`. By default
            the error is the RMS difference of the final latents, or of the pixels scaled to
            [-1, 1] if the pipeline returns no latents.
        seed: Example `i` uses `torch.Generator().manual_seed(seed + i)`.
        sample_count: The number of examples to run. Lists repeat, with new noise, to reach it.
            The default is the length of the lists, or for an unconditional pipeline its
            `batch_size` or else 16.
        check: False runs the plan also on other guidance, sizes or weights than it was fitted for.
        progress: Whether to show a progress bar.
        **pipeline_arguments: The pipeline's own arguments. A list or a batched tensor holds
            examples, as in `calibrate`, and the values in a list of guidance scales are used in
            turn. `num_inference_steps` defaults to the plan's. An ODE plan always takes its `nfe`
            steps, so there it sets only the reference, and defaults to the pipeline's.

    Returns:
        The errors, the speed-up and each call's status.

    Raises:
        TypeError: `plan` is not a plan, `metric` is not callable, or the pipeline has no argument
            of a given name.
        ValueError: The lists differ in length, `generator` or `latents` is given, the plan is for
            other weights, or an ODE plan does not cover an example.

    Example:
        ```py
        report = evaluate_plan(pipe, plan, prompt=prompts, guidance_scale=4.0)
        print(report)
        report.save_sheet("worst.png")
        ```
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be one sk.Plan, got {plan!r:.80}.")
    if not (metric is None or callable(metric)):
        raise TypeError(f"metric must be a function of two images, or None, got {metric!r:.80}.")
    output_type = pipeline_arguments.pop("output_type", "pil")
    comparison = _Comparison(pipe, plan, pipeline_arguments, seed, check)
    if sample_count is None:
        sample_count = comparison.example_count
    if not validate_integer("sample_count", sample_count, MAX_SAMPLE_COUNT):
        raise ValueError("sample_count must be >= 1, got 0.")
    errors, statuses, seconds = [], [], []
    with comparison.open() as run_example:
        indices = range(sample_count)
        for index in diffusers.utils.logging.tqdm(indices, "Evaluating", disable=not progress):
            pair = run_example(index, output_type if metric else "latent")
            if metric:
                errors.append(float(metric(pair.output[0], pair.reference[0])))
            else:
                difference = _convert_to_latents(pair.output) - _convert_to_latents(pair.reference)
                errors.append(float(difference.square().mean().sqrt()))
            statuses.append(pair.status)
            seconds.append(pair.seconds)
    # Medians, since the first call also pays for compilation and allocation.
    plan_seconds, reference_seconds = np.median(seconds, axis=0)
    speedup = float(reference_seconds / plan_seconds)
    error_name = getattr(metric, "__name__", "The metric") if metric else "RMS error in latents"
    return Evaluation(np.array(errors), tuple(statuses), speedup, error_name, comparison)


class _Comparison:
    """Runs any example twice from its seed: with the plan, and on the unmodified pipeline."""

    def __init__(
        self, pipe: Pipeline, plan: Plan, arguments: dict[str, Any], seed: int, check: bool
    ) -> None:
        self._pipe = _copy_pipeline(pipe)
        self._plan = plan
        self._seed = validate_integer("seed", seed, SEED_LIMIT)
        self._check = check
        arguments = dict(arguments)
        for name in ("generator", "latents"):
            if arguments.get(name) is not None:
                raise ValueError(f"evaluate_plan takes no {name}. Pass seed= to choose the noise.")
        grid = {name: arguments.pop(name, None) for name in _GRID_ARGUMENTS}
        grid = {name: value for name, value in grid.items() if value is not None}
        if reference_steps := plan.calibration and plan.calibration.num_inference_steps:
            self._reference_grid = grid or {"num_inference_steps": reference_steps}
            self._plan_grid = self._reference_grid
        else:
            self._plan_grid = {"num_inference_steps": plan.nfe}
            self._reference_grid = grid
        self._scales = {
            name: list(map(float, value))
            for name, value in arguments.items()
            if GUIDANCE_SCALE_PATTERN.fullmatch(name) and np.ndim(value)
        }
        self._examples = Examples(pipe, arguments, self._seed)
        self._examples.order()  # validates the lengths
        sizes = [self._examples.example_count, *map(len, self._scales.values())]
        self.example_count = max(sizes)
        if all(np.isscalar(value) and not isinstance(value, str) for value in arguments.values()):
            self.example_count = arguments.get("batch_size", DEFAULT_SAMPLE_COUNT)

    @contextmanager
    def open(self) -> Iterator[Callable[[int, str], _Pair]]:
        """Yield `run_example(index, output_type)`."""
        pipe, last_call = self._pipe, get_last_call(self._pipe)

        def run_example(index: int, output_type: str) -> _Pair:
            reference, reference_seconds = self._call(
                unmodified, index, output_type, self._reference_grid
            )
            set_last_call(planned, None)
            output, plan_seconds = self._call(planned, index, output_type, self._plan_grid)
            status = get_last_call(planned) or CallStatus(None, None, "No step was observed.")
            return _Pair(output, reference, (plan_seconds, reference_seconds), status)

        try:
            with (
                use_plan(pipe, self._plan, self._check) as planned,
                use_plan(pipe, None) as unmodified,
            ):
                yield run_example
        finally:
            set_last_call(pipe, last_call)

    def _call(
        self, pipe: Pipeline, index: int, output_type: str, grid: dict[str, Any]
    ) -> tuple[Any, float]:
        arguments = self._examples.arguments([index]) | grid
        arguments |= {name: values[index % len(values)] for name, values in self._scales.items()}
        if "output_type" in arguments:
            arguments["output_type"] = output_type
        generator = torch.Generator().manual_seed((self._seed + index) % SEED_LIMIT)
        start = time.perf_counter()
        with torch.no_grad():
            output = _get_output(pipe, pipe(**arguments, generator=generator), output_type)
        # The copy waits for the device, so it must be inside the timed interval.
        output = output.cpu() if isinstance(output, Tensor) else output
        return output, time.perf_counter() - start


def _is_modular(pipe: Pipeline) -> bool:
    """An `isinstance` test would import all modular pipelines."""
    return "_blocks" in vars(pipe)


def _copy_pipeline(pipe: Pipeline) -> Pipeline:
    """A shallow copy with its own scheduler state, and without progress bars."""
    duplicate = object.__new__(type(pipe))
    scheduler = copy_scheduler(get_original_scheduler(pipe))
    vars(duplicate).update(vars(pipe), scheduler=scheduler, _progress_bar_config={"disable": True})
    if _is_modular(pipe):
        blocks = [pipe.blocks]  # a deep copy
        vars(duplicate)["_blocks"] = blocks[0]
        for block in blocks:
            vars(block)["_progress_bar_config"] = {"disable": True}
            blocks += block.sub_blocks.values()
    return duplicate


def _get_output(pipe: Pipeline, result: Any, output_type: str) -> Any:
    """The batch of images, videos or latents in a pipeline's result."""
    if not _is_modular(pipe):
        return result[0]
    names = ["latents"] if output_type == "latent" else ["images", "videos"]
    for name in names:
        if (output := result.get(name)) is not None:
            return output
    raise ValueError(
        f"The modular pipeline produced no {' or '.join(names)}. A metric and a sheet need its "
        "decoding blocks."
    )


def _convert_to_latents(output: Tensor | np.ndarray | Sequence[Tensor]) -> Tensor:
    if isinstance(output, np.ndarray):  # pixels in [0, 1]
        return 2 * torch.from_numpy(output).double() - 1
    return torch.cat([sample.cpu().double().flatten() for sample in output])
