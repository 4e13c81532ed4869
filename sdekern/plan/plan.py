"""A plan: everything that a run computes apart from the network, as an immutable table."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._util import is_capturing, is_eager, is_host_readable
from ..model import Model
from ..model.fingerprint import compute_output_fingerprint, outputs_match
from ..processes import Level, Process
from .bands import GuidanceDifference
from .calibration import Calibration, create_mismatch_error, settings_match
from .file import PlanFile, Table, read_plan_file, write_plan_file
from .skips import SkipSchedule
from .step import Stage, Step

OVERRIDE_HINT = "run dataclasses.replace(plan, calibration=None)"
# Weights may drift as far as their fingerprint allows.
RESPONSE_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Everything that a run computes apart from the network, as an immutable table.

    `calibrate`, `load_plan` and `Sampler.plan` return one. Pass it as `solver=` to `sample`, or as
    `plan=` to `sdekern.diffusers.accelerate`.

    Attributes:
        process: The forward process that the plan is for.
        prediction: The prediction type of the network.
        levels: The noise level of each network call.
        opening: The step that computes the first input from the noise and an optional image.
        steps: The step after each network call.
        calibration: What the plan was fitted for, and its measured errors. None for a solver's.
        scalars: For a plan that contains tensors, one that was fitted with it and has none.
        skips: For a plan that runs inside a pipeline's own loop, the steps of its calls.

    Example:
        ```py
        plan = sk.calibrate(model, nfe=5)
        plan.save("plan.json")
        x = sk.sample(model, (64, 3, 32, 32), solver=sk.load_plan("plan.json"))
        ```
    """

    process: Process
    prediction: str
    levels: tuple[Level, ...]
    opening: Step
    steps: tuple[Step, ...]
    calibration: Calibration | None = None
    scalars: "Plan | None" = None
    skips: SkipSchedule | None = None

    @property
    def nfe(self) -> int:
        """Network calls per sample."""
        return len(self.steps)

    @property
    def times(self) -> tuple[float, ...]:
        """The time of each network call."""
        return tuple(level.time for level in self.levels)

    @property
    def slots(self) -> int:
        """The number of history buffers that a run needs."""
        written = (slot for step in (self.opening, *self.steps) for slot in step.writes)
        return 1 + max((*(stage.write for stage in self.stages), *written), default=-1)

    @property
    def stages(self) -> list[Stage]:
        """The functions that run outside the kernel."""
        return [stage for step in (self.opening, *self.steps) for stage in step.stages]

    @property
    def reads_difference(self) -> bool:
        """Whether a step needs the two branches of guidance separately."""
        return any(type(stage.function) is GuidanceDifference for stage in self.stages)

    @property
    def noisy(self) -> bool:
        """Whether a run draws noise."""
        launches: list[Step | Stage] = [self.opening, *self.steps, *self.stages]
        return any(launch.noisy for launch in launches)

    def check_call(self, shape: Sequence[int], guidance: float | Tensor, rescale: float) -> None:
        """Raise ValueError if the plan was calibrated for other guidance or another shape.

        A tensor that is traced or on an accelerator is not read, to avoid a synchronization.
        """
        if (record := self.calibration) is None:
            return
        if not isinstance(guidance, Tensor) or is_host_readable(guidance):
            weights = guidance.flatten().tolist() if isinstance(guidance, Tensor) else [guidance]
            pairs = [*((w, record.guidance) for w in weights), (rescale, record.guidance_rescale)]
            if not all(settings_match(*pair) for pair in pairs):
                fitted = f"{record.guidance:g} and guidance_rescale={record.guidance_rescale:g}"
                raise create_mismatch_error(
                    f"guidance={fitted}, got {guidance} and {rescale}", OVERRIDE_HINT
                )
        record.check_shape(tuple(shape), OVERRIDE_HINT)

    def check_model(self, model: Model) -> None:
        """Raise ValueError if the plan is for another process, prediction type or network."""
        if (self.process, self.prediction) != (model.process, model.prediction):
            raise ValueError(
                f"This plan was made for {self.process} with prediction {self.prediction!r}, "
                f"but the model has {model.process} with prediction {model.prediction!r}."
            )
        if self.skips and self.skips.loop.adds_noise:
            raise ValueError(
                "This plan needs the noise of its pipeline's scheduler, so it cannot run as a "
                "solver. Use accelerate(pipe, plan=plan)."
            )
        record = self.calibration
        if record is None or not is_eager():
            return
        if record.strength != 1:
            raise ValueError(
                f"This plan was calibrated for a pipeline's image-to-image at strength "
                f"{record.strength:g}, and runs only there."
            )
        self.check_weights(model)

    def check_weights(self, model: Model) -> None:
        """Raise ValueError if the plan was calibrated for other weights."""
        if not (self.calibration and self.calibration.weights and is_eager()):
            return
        # A function may hold its weights in plain tensors, and then has no roots.
        roots = {
            root: root
            for root in model.get_root_modules()
            if next(root.parameters(), None) is not None
        }
        sizes = {one: sum(map(Tensor.numel, one.parameters())) for one in roots if len(roots) > 1}
        denoisers = [max(sizes, key=sizes.__getitem__)] if sizes else roots
        if other := roots and self.calibration.find_other_weights(roots, denoisers):
            raise create_mismatch_error(other, OVERRIDE_HINT)

    def has_valid_tensors(self, model: Model, cond: object, device: torch.device) -> bool:
        """Whether the plan's tensors are valid for this call. If not, `scalars` must run.

        A network that was fitted with no `cond` may read its conditioning from a variable. So its
        output is compared with the recorded one whenever one of its variables has changed.
        """
        record = self.calibration
        if record is None or record.response is None:
            return True
        if cond is not None or not is_eager() or is_capturing(device):
            return cond is None
        expected = record.response

        def compare_outputs() -> bool:
            actual = compute_output_fingerprint(model, record.shape, device)
            is_unchanged = outputs_match(expected, actual, RESPONSE_TOLERANCE)
            if not is_unchanged:
                logging.getLogger(__name__).warning(
                    "The network's output differs from that during calibration, so plan.scalars "
                    "is run. Pass what varies as cond, also to calibrate."
                )
            return is_unchanged

        return model.bind(1).get_probe_result(("response", *expected["values"]), compare_outputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan to a JSON file, atomically.

        Args:
            path: The file to create or replace.

        Raises:
            ValueError: The plan uses learned variance or Langevin steps sized by norms, or its
                file would exceed 256 MiB.
        """
        scalars = _get_table(self.scalars) if self.scalars else None
        write_plan_file(path, PlanFile(self.process, self.prediction, _get_table(self), scalars))

    def __repr__(self) -> str:
        return f"Plan({self.nfe} calls, {self.process}, prediction={self.prediction!r})"


def load_plan(path: str | os.PathLike[str]) -> Plan:
    """Read a file that `Plan.save` wrote, in this or any earlier release.

    Args:
        path: The JSON file.

    Returns:
        The plan. `sample` and `accelerate` check that it fits the model.

    Raises:
        OSError: The file cannot be read.
        ValueError: The file is not a plan, is damaged, or is from a later release.
    """
    process, prediction, table, scalar_table = read_plan_file(path)
    scalars = Plan(process, prediction, **scalar_table._asdict()) if scalar_table else None
    return Plan(process, prediction, **table._asdict(), scalars=scalars)


def _get_table(plan: Plan) -> Table:
    return Table(plan.levels, plan.opening, plan.steps, plan.calibration, plan.skips)
