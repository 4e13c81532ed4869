"""Writes and reads plan files, and validates all that it reads. See docs/file-formats.md."""

import base64
import hashlib
import json
import math
import operator
import os
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._util.files import write_atomically
from ..kernels.layout import FIRST_HISTORY, MAX_HISTORY, MAX_OUTPUTS
from ..model import DynamicThreshold, fingerprint
from ..processes import Level, Process
from ..processes.predictions import check_prediction
from .bands import BandedSum, Basis, GuidanceDifference
from .calibration import Calibration, Worth
from .recorded_process import RecordedProcess
from .skips import LoopStructure, SkipSchedule
from .step import OutputWeights, Stage, Step

FORMAT = "sdekern plan"
# Every version must keep opening.
VERSIONS = (1, 2, 3, 4, 5)
# A plan with the maximum number of steps is smaller.
MAX_FILE_SIZE = 1 << 28
FLOAT_DTYPE = "<f4"
BYTE_DTYPE = "u1"
# The kernel also writes the state, and two network inputs under guidance.
MAX_WRITES = MAX_OUTPUTS - 3

# For each stored key, the attribute of `Calibration`. The keys never change.
CALIBRATION_KEYS = {
    "shape": "shape",
    "guidance": "guidance",
    "guidance_rescale": "guidance_rescale",
    "held_out": "held_out",
    "fitted_error": "fitted_error",
    "built_in": "built_in",
    "built_in_error": "built_in_error",
    "strength": "strength",
    "start_time": "start_time",
    "weights": "weights",
    "settings": "settings",
    "worth": "worth",
    "networks": "networks",
    "weight_tolerance": "weight_tolerance",
    "response": "response",
    "teacher_error": "teacher_error",
    "peak_to_peak": "peak_to_peak",
    "ranges": "ranges",
    "num_inference_steps": "num_inference_steps",
    "timesteps": "timesteps",
}

JsonObject = dict[str, Any]
BufferIndices = tuple[int, ...]


class Table(NamedTuple):
    """The fields in which a plan differs from its `scalars`."""

    levels: tuple[Level, ...]
    opening: Step
    steps: tuple[Step, ...]
    calibration: Calibration | None
    skips: SkipSchedule | None


class PlanFile(NamedTuple):
    process: Process
    prediction: str
    table: Table
    scalars: Table | None


def write_envelope(path: str | os.PathLike[str], version: int, content: JsonObject) -> None:
    content = {"format": FORMAT, "version": version, **content}
    content["checksum"] = _compute_checksum(content)
    entries = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    data = ("{\n" + ",\n".join(entries) + "\n}\n").encode()
    if len(data) > MAX_FILE_SIZE:
        raise ValueError(f"A plan's file may take {MAX_FILE_SIZE >> 20} MiB; save plan.scalars.")
    write_atomically(path, data)


def read_envelope(path: str | os.PathLike[str]) -> JsonObject:
    """The content of a file that says it is a plan, of any version, before validation."""
    if os.path.getsize(path) > MAX_FILE_SIZE:
        raise ValueError(f"{path} is not a plan: it is larger than {MAX_FILE_SIZE >> 20} MiB.")
    try:
        content = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or not a plan: it is not JSON ({error}).") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f'{path} is not a plan: it lacks "format": "{FORMAT}".')
    return content


def _compute_checksum(content: JsonObject) -> str:
    """Of the values, so that a formatter may reformat the file or write 1.0 as 1."""
    values = json.loads(json.dumps(content), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def write_plan_file(path: str | os.PathLike[str], plan: PlanFile) -> None:
    """Writes version 4, or version 5 if the plan has `skips`."""
    table = plan.table
    functions = [stage.function for step in (table.opening, *table.steps) for stage in step.stages]
    bases = [function.basis for function in functions if type(function) is BandedSum]
    if any(basis != bases[0] for basis in bases):
        raise ValueError("This plan has several bases, and a file holds only one.")
    content = {
        "process": plan.process.describe(),
        "prediction": plan.prediction,
        **_write_table(table),
        "basis": _write_basis(bases[0]) if bases else None,
        "scalars": _write_table(plan.scalars) if bases and plan.scalars else None,
    }
    write_envelope(path, 5 if table.skips else 4, content)


def _write_table(table: Table) -> JsonObject:
    record = table.calibration
    entry = {
        "calibration": record
        and {key: getattr(record, name) for key, name in CALIBRATION_KEYS.items()},
        "levels": [(level.time, level.alpha, level.sigma) for level in table.levels],
        "steps": list(map(_write_step, (table.opening, *table.steps))),
    }
    return entry | {"skips": _write_skips(table.skips)} if table.skips else entry


def _write_skips(skips: SkipSchedule) -> JsonObject:
    loop = skips.loop
    return {
        "steps": skips.steps,
        "step_count": loop.step_count,
        "restarts": loop.restarts,
        "varying_inputs": loop.varying_inputs,
        "max_guidance": loop.max_guidance,
        "overwrites_latents": loop.overwrites_latents,
        "adds_noise": loop.adds_noise,
        "step_options": dict(loop.step_options),
    }


def _write_step(step: Step) -> JsonObject:
    entry = {
        "lines": step.lines,
        "reads": step.reads,
        "writes": step.writes,
        "x0": step.x0,
        "bound": step.bound,
        "noisy": step.noisy,
    }
    return entry | {"stages": list(map(_write_stage, step.stages))} if step.stages else entry


def _write_stage(stage: Stage) -> JsonObject:
    function = stage.function
    fields = {
        "reads": stage.reads,
        "lines": stage.lines,
        "noisy": stage.noisy,
        "write": stage.write,
    }
    if type(function) is DynamicThreshold:
        largest = function.largest if function.largest < math.inf else None  # JSON has no ∞
        return {"threshold": [function.quantile, largest], **fields}
    if type(function) is BandedSum:
        return {
            "weights": _write_tensor(function.weights, FLOAT_DTYPE),
            "stored": stage.stored,
            **fields,
        }
    if type(function) is GuidanceDifference:
        return {"difference": True, **fields}
    raise ValueError(
        "This plan runs Python functions (learned variance or Langevin step sizes), "
        "which a file cannot hold."
    )


def _write_basis(basis: Basis) -> JsonObject:
    return {
        "shape": basis.shape,
        "axes": basis.axes,
        "matrices": [
            None if one is None else _write_tensor(one, FLOAT_DTYPE) for one in basis.matrices
        ],
        "bands": _write_tensor(basis.bands, BYTE_DTYPE),
        "mean": None if basis.mean is None else _write_tensor(basis.mean, FLOAT_DTYPE),
    }


def _write_tensor(tensor: Tensor, dtype: str) -> str:
    return base64.b64encode(tensor.numpy().astype(dtype).tobytes()).decode()


def read_plan_file(path: str | os.PathLike[str]) -> PlanFile:
    content = read_envelope(path)
    if content.get("version") not in VERSIONS:
        raise ValueError(
            f"{path} has plan format version {content.get('version')!r}, but this sdekern reads "
            f"up to version {VERSIONS[-1]}. Upgrade sdekern, or calibrate again."
        )
    try:
        if content.pop("checksum") != _compute_checksum(content):
            raise ValueError("its checksum does not match, so it changed after it was saved")
        check_prediction(content["prediction"])
        basis = content["basis"] if content["version"] >= 3 else None
        table = _read_table(content, content["version"], _read_basis(basis) if basis else None)
        scalars = basis and content["scalars"]
        scalars = _read_table(scalars, content["version"], None) if scalars else None
        return PlanFile(RecordedProcess(content["process"]), content["prediction"], table, scalars)
    except KeyError as error:
        raise ValueError(f"The plan {path} is damaged: it lacks {error}.") from error
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"The plan {path} is damaged: {str(error).rstrip('.')}.") from error


def _read_table(entry: JsonObject, version: int, basis: Basis | None) -> Table:
    levels = tuple(Level(*_read_numbers(level, 3)) for level in entry["levels"])
    written: set[int] = set()
    steps = [_read_step(step, written, basis) for step in entry["steps"]]
    if not levels or len(steps) != len(levels) + 1:
        raise ValueError(f"it has {len(steps)} steps for {len(levels)} levels")
    calibration = entry["calibration"] and _read_calibration(entry["calibration"])
    skips = _read_skips(entry["skips"], len(levels)) if version >= 5 else None
    if skips and not calibration:
        raise ValueError("it has skips, but no calibration")
    return Table(levels, steps[0], tuple(steps[1:]), calibration, skips)


def _read_skips(entry: JsonObject, nfe: int) -> SkipSchedule:
    steps = tuple(map(operator.index, entry["steps"]))
    loop = LoopStructure(
        step_count=operator.index(entry["step_count"]),
        restarts=tuple(map(operator.index, entry["restarts"])),
        varying_inputs=tuple(map(str, entry["varying_inputs"])),
        max_guidance=entry["max_guidance"] and float(entry["max_guidance"]),
        overwrites_latents=bool(entry["overwrites_latents"]),
        adds_noise=bool(entry["adds_noise"]),
        step_options={name: float(value) for name, value in dict(entry["step_options"]).items()},
    )
    is_increasing = all(step < next_step for step, next_step in pairwise((*steps, loop.step_count)))
    if len(steps) != nfe or not is_increasing or not {0, *loop.restarts} <= set(steps) or steps[0]:
        raise ValueError(
            f"its {nfe} calls are at the steps {steps} of {loop.step_count}, "
            f"which must increase from 0 and include the restarts {loop.restarts}"
        )
    return SkipSchedule(steps, loop)


def _read_basis(entry: JsonObject) -> Basis:
    shape, axes = tuple(entry["shape"]), tuple(entry["axes"])
    are_positive = all(type(length) is int and length > 0 for length in shape + axes)
    if not are_positive or (size := math.prod(shape)) != math.prod(axes):
        raise ValueError(f"its basis has the axes {axes} for samples of shape {shape}")
    matrices = tuple(
        None if text is None else _read_tensor(text, FLOAT_DTYPE, length, length)
        for length, text in zip(axes, entry["matrices"], strict=True)
    )
    mean = None if entry["mean"] is None else _read_tensor(entry["mean"], FLOAT_DTYPE, size)
    return Basis(shape, axes, matrices, _read_tensor(entry["bands"], BYTE_DTYPE, size), mean)


def _read_calibration(entry: JsonObject) -> Calibration:
    """Older versions have fewer keys."""
    fields: JsonObject = entry | {"shape": tuple(entry["shape"])}
    if "weights" in entry:
        fields["weights"] = tuple(_read_numbers(one, fingerprint.SIZE) for one in entry["weights"])
        fields["worth"] = entry["worth"] and Worth(*entry["worth"])
    if "networks" in entry:
        fields["networks"] = tuple(map(str, entry["networks"]))
        fields["timesteps"] = tuple(map(float, entry["timesteps"]))
    return Calibration(
        **{name: fields[key] for key, name in CALIBRATION_KEYS.items() if key in fields}
    )


def _read_step(entry: JsonObject, written: set[int], basis: Basis | None) -> Step:
    """`written` has the buffers written so far. Reading any other would give stale memory."""
    stages = tuple(_read_stage(stage, written, basis) for stage in entry.get("stages", ()))
    writes = tuple(entry["writes"])
    reads, lines = _read_launch(entry, writes, 1 + len(writes), written)
    on_x, on_out, bound = _read_numbers([*entry["x0"], entry["bound"]], 3)
    return Step(lines, reads, writes, (on_x, on_out), bound, bool(entry["noisy"]), stages)


def _read_stage(entry: JsonObject, written: set[int], basis: Basis | None) -> Stage:
    function: Callable[..., Tensor]
    stored: BufferIndices = ()
    argument_count = 1
    if basis and "weights" in entry:
        stored, argument_count = tuple(entry["stored"]), len(entry["lines"])
        if not (1 <= argument_count <= MAX_OUTPUTS and all(type(slot) is int for slot in stored)):
            raise ValueError(f"a sum has {argument_count} lines and the slots {stored}")
        shape = argument_count + len(stored) + (basis.mean is not None), int(basis.bands.max()) + 2
        function = BandedSum(basis, _read_tensor(entry["weights"], FLOAT_DTYPE, *shape))
    elif basis and "difference" in entry:
        function, argument_count = GuidanceDifference(), 0
    else:
        quantile, largest = entry["threshold"]
        function = DynamicThreshold(quantile, math.inf if largest is None else largest)
    reads, lines = _read_launch(entry, (entry["write"],), argument_count, written, stored)
    return Stage(function, reads, lines, bool(entry["noisy"]), entry["write"], stored)


def _read_launch(
    entry: JsonObject,
    writes: BufferIndices,
    output_count: int,
    written: set[int],
    stored: BufferIndices = (),
) -> tuple[BufferIndices, tuple[OutputWeights, ...]]:
    reads = tuple(entry["reads"])
    if not all(type(slot) is int and 0 <= slot < 4 * MAX_HISTORY for slot in reads + writes):
        raise ValueError(f"a step names the slots {reads + writes}")
    if len(reads) > MAX_HISTORY or len(writes) > MAX_WRITES:
        raise ValueError("a step uses more slots than the kernel takes")
    if not written.issuperset((*reads, *stored)):
        raise ValueError("a step reads a slot that no earlier step wrote")
    written.update(writes)
    lines = tuple(_read_numbers(line, FIRST_HISTORY + len(reads)) for line in entry["lines"])
    if len(lines) != output_count:
        raise ValueError(f"a step has {len(lines)} lines for {output_count} results")
    return reads, lines


def _read_numbers(values: Sequence[float], count: int) -> tuple[float, ...]:
    if len(values) != count or not all(map(math.isfinite, values)):
        raise ValueError(f"{values} should be {count} finite numbers")
    return tuple(map(float, values))


def _read_tensor(text: str, dtype: str, *shape: int) -> Tensor:
    values = np.frombuffer(base64.b64decode(text, validate=True), dtype)
    if len(values) != math.prod(shape) or not np.isfinite(values).all():
        raise ValueError(f"a tensor of {len(values)} numbers should hold {shape} finite ones")
    with torch.inference_mode(False):  # autograd could not save it otherwise
        return torch.from_numpy(
            values.astype("f4" if dtype == FLOAT_DTYPE else "i4").reshape(shape)
        )
