"""Fit a plan that reaches a model's or a pipeline's samples in few network calls."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..calibration import calibrate
from ..calibration.workload import Request
from ..plan.file import read_envelope
from .jobs import check_replaceable
from .labels import Labels, add_label_arguments
from .options import add_model_arguments, load_model
from .pipeline_options import (
    add_pipeline_arguments,
    get_pipeline_arguments,
    load_pipeline,
    load_prompts,
)

_PLACEHOLDER = "{nfe}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--nfe", type=int, nargs="+", default=[10], help="network calls per sample (default: 10)")
    output_help = f"with several values of --nfe, a name that contains {_PLACEHOLDER}"
    add("-o", "--output", required=True, metavar="PLAN.json", help=output_help)
    add("--seed", type=int, default=0, help="of the teacher's trajectories (default: 0)")
    add("--passes", type=int, help="the maximum number of network passes for one plan")
    add("--paths", type=int, help="the number of teacher trajectories to fit on")
    add("--teacher-steps", type=int, help="network calls along each trajectory")
    add("--rounds", type=int, help="rounds of refinement; 0 is fastest")
    add("--batch-size", type=int, help="the maximum number of trajectories in one network call")
    add("--no-tensors", dest="tensors", action="store_false", help="fit only scalars")
    add("--no-check", dest="check", action="store_false", help="accept a distilled network")
    add("--quiet", dest="progress", action="store_false", help="show no progress bar")
    add_label_arguments(parser)
    add_pipeline_arguments(parser)


def run(options: argparse.Namespace) -> None:
    request = {field.name: getattr(options, field.name) for field in fields(Request)}
    request["nfe"] = list(dict.fromkeys(Request(**request).nfe_values))
    arguments = _read_pipeline_arguments(options)
    labels = Labels() if arguments else Labels.from_options(options)
    output_paths = _validate_output_paths(options.output, request["nfe"])
    if arguments:
        from .. import diffusers  # importing diffusers takes seconds

        plans = diffusers.calibrate(load_pipeline(options, arguments), **request, **arguments)
    else:
        model = load_model(options)
        labels.probe_model(model)
        plans = calibrate(
            model, **request, **labels.get_conditioning(model, range(labels.classes or 0))
        )
    for plan, path in zip(plans, output_paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        plan.save(path)
        print(f"Saved {path}, {plan.nfe} calls. {plan.calibration}")


def _read_pipeline_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Return an empty dict if MODEL is not to be loaded as a pipeline."""
    arguments = get_pipeline_arguments(options)
    if options.prompts is None:
        if arguments:
            names = ", ".join(arguments)
            raise ValueError(
                f"Only a pipeline takes {names}. To calibrate one, give --prompts FILE."
            )
        return {}
    if options.clip is not None:
        raise ValueError("A pipeline is clipped as its scheduler says, so it takes no --clip.")
    if (options.classes, options.null_class) != (None, None):
        raise ValueError("--classes and --null-class are for models, and --prompts for pipelines.")
    scale = options.guidance
    if scale is not None and arguments.setdefault("guidance_scale", scale) != scale:
        raise ValueError(
            f"For a pipeline, --guidance {scale:g} is the same option as --guidance-scale "
            f"{arguments['guidance_scale']}. Give one of them."
        )
    return arguments | {"prompt": load_prompts(options)}


def _validate_output_paths(pattern: str, nfes: list[int]) -> list[Path]:
    """Called before any work, so that a mistyped name loses neither minutes nor a file."""
    paths = [Path(pattern.replace(_PLACEHOLDER, str(nfe))) for nfe in nfes]
    if len(set(paths)) < len(paths):
        raise ValueError(
            f"Each value of --nfe needs its own file, got -o {pattern}: put {_PLACEHOLDER} in the "
            f"name, as in -o plan-{_PLACEHOLDER}.json."
        )
    for path in paths:
        check_replaceable(path, "a plan", read_envelope)
    return paths
