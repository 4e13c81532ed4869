"""Reads the running pipeline call, and compares its settings with those of a plan.

Pipelines pass neither guidance nor strength to a scheduler, many keep no attribute for them, and
a scheduler may be shared or loaded without `accelerate`. So the arguments are read from the stack.
"""

import inspect
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from types import FrameType
from typing import Any, TypeAlias

import diffusers
import numpy as np
from torch import Tensor, nn

from ..._util.torch_private import list_modules
from ...model.fingerprint import refresh_fingerprints
from ...plan import Plan
from ...plan.calibration import Calibration, Setting, create_mismatch_error, settings_match
from .schedule import Scheduler, read_config

# A DiffusionPipeline or a ModularPipeline. Each subclass has its own components and arguments.
Pipeline: TypeAlias = Any

OVERRIDE_HINT = "insist with accelerate(pipe, plan=plan, check=False)"
GUIDANCE_SCALE_PATTERN = re.compile(r".*(guidance|cfg)_scale(_\d)?")

# Plan files store these keys.
_LORA_SCALE = "the LoRAs' scale"
_LATENT_SIZE = "the latents' size"
_IMAGE_SIDES = ("the image's height", "the image's width")
_AREA_GROUPS: list[tuple[str, ...]] = [("height", "width"), _IMAGE_SIDES, (_LATENT_SIZE,)]
_AREA_KEYS = frozenset(name for group in _AREA_GROUPS for name in group)

# The largest differences from the calibrated values that a plan covers.
_MAX_AREA_RATIO = 1.25
_SCALE_TOLERANCE = 0.15  # relative to a single guidance scale
_TIMESTEP_TOLERANCE = 0.03  # relative to the range of the timesteps
_TIMESTEP_ROUNDING = 1e-4  # relative to the same range

_SETTING = re.compile(
    r".*(guidance|cfg|attention_kwargs).*|.*_scale|guess_mode|guider|callback_on_step_end"
    r"|boundary_ratio|height|width|.*frames|audio_.*_in_s|resolution|max_area"
)
# Every version of the plan file records the arguments of this pattern that its pipeline had.
_GUIDANCE = re.compile(r".*(guidance|cfg).*|.*(ag|stg|modality)_scale")
# Guidance arguments that are on at the value 1. For all others, 0 and 1 mean off.
_GUIDANCE_SWITCH = re.compile(r"(do|use|enable)_.*|cfg_normaliz.*|.*(ag|stg)_scale|.*_layers")
# Guidance arguments whose effect is decided by another argument.
_DEPENDENT_GUIDANCE = re.compile(
    r"guidance|guidance_scale|do_classifier_free_guidance|true_cfg_scale|skip_layer_guidance_.*"
    r"|spatio_temporal_guidance_blocks"
)
# The guider that equals the guidance of an ordinary pipeline.
_STANDARD_GUIDER = {
    "class": "ClassifierFreeGuidance",
    "start": 0.0,
    "stop": 1.0,
    "use_original_formulation": 0.0,
}
_DENOISER = re.compile(r"(.*_)?(unet|transformer|controlnet)(_.*)?|prior|decoder")


@dataclass(frozen=True, eq=False)
class PipelineCall:
    """One call of a pipeline. An instance caches the state of the weights, so do not reuse it.

    Attributes:
        pipe: The pipeline, or None for a loop outside any pipeline.
        arguments: The call's arguments, the pipeline's config, and flags such as `do_true_cfg`.
        frame: The stack frame of the pipeline's `__call__`. It references all local tensors.
    """

    pipe: Pipeline | None
    arguments: Mapping[str, Any]
    frame: FrameType | None = None
    # A field, so that `dataclasses.replace` keeps it.
    _cache: dict[str, float] = field(default_factory=dict, repr=False)

    @property
    def strength(self) -> float:
        return self._get_number("strength", 1.0)

    @property
    def settings(self) -> dict[str, Setting]:
        """Every value that changes the ODE, apart from the conditioning and the weights."""
        if _LORA_SCALE not in self._cache:
            self._cache[_LORA_SCALE] = _compute_lora_scale(self.pipe)
        settings: dict[str, Setting] = {_LORA_SCALE: self._cache[_LORA_SCALE]}
        for name, value in self.arguments.items():
            if name.endswith("attention_kwargs"):
                settings[name] = _encode_setting((value or {}).get("scale", 1.0))
            elif _SETTING.fullmatch(name):
                settings[name] = _encode_setting(value)
        image = self.arguments.get("image")
        if image is not None and not settings.get("height"):
            settings.update(zip(_IMAGE_SIDES, _get_image_sides(image), strict=False))
        if isinstance(latents := self.arguments.get("latents"), Tensor):
            settings[_LATENT_SIZE] = float(math.prod(latents.shape[1:]))
        return settings

    def find_unsupported_argument(self) -> str | None:
        """Describe the first argument that no plan supports, if there is one."""
        for name in ("denoising_start", "denoising_end", "eta", "use_clipped_model_output"):
            value = self._get_number(name, 0)
            if value not in (0, name == "denoising_end"):
                return (
                    f"A plan fixes every step from its first to its last, so it takes no {name}, "
                    f"got {name}={value:g}."
                )
        return None

    def find_difference(self, plan: Plan, scheduler: Scheduler, *, strict: bool) -> str | None:
        """Describe why `plan` does not cover this call, or return None if it does.

        Args:
            plan: The plan to compare with.
            scheduler: The pipeline's original scheduler, holding this call's timesteps.
            strict: False compares only the strength and the arguments that no plan supports.
        """
        record = plan.calibration
        strength = record.strength if record else 1.0
        if self.pipe is not None and not settings_match(self.strength, strength):
            return (
                f"This plan starts at strength={strength:g}, got {self.strength:g}. "
                "Calibrate the pipeline at the strength that you use."
            )
        if (unsupported := self.find_unsupported_argument()) or not (strict and record):
            return unsupported
        difference = next(self._find_differences(record, scheduler), None)
        difference = difference or self.find_other_weights(record)
        return difference and str(create_mismatch_error(difference, OVERRIDE_HINT))

    def find_other_weights(self, record: Calibration) -> str | None:
        """Describe the network whose weights differ from `record`'s, if there is one."""
        if self.pipe is None or not record.weights:
            return None
        modules, denoisers = get_modules(self.pipe), get_denoisers(self.pipe)
        if "refreshed" not in self._cache:
            refresh_fingerprints(modules.values(), required=denoisers.values())
            self._cache["refreshed"] = True
        return record.find_other_weights(modules, denoisers)

    def keeps_tensors(self, plan: Plan) -> bool:
        """Whether the call has the shape and the LoRAs that `plan`'s tensors were fitted for."""
        if self.pipe is None or plan.calibration is None:
            return True
        expected, actual = plan.calibration.settings, self.settings
        names = expected.keys() & actual.keys() & {*_AREA_KEYS, _LORA_SCALE}
        return all(settings_match(actual[name], expected[name]) for name in names)

    def _find_differences(self, record: Calibration, scheduler: Scheduler) -> Iterator[str]:
        expected = dict(record.settings)
        actual = self.settings | {"scheduler": get_scheduler_setting(scheduler)}
        if record.timesteps and scheduler.timesteps is not None:
            yield from _compare_timesteps(scheduler.timesteps.tolist(), record.timesteps)
        is_modular = isinstance(actual.get("guider"), dict)
        if is_modular != isinstance(expected.get("guider"), dict):
            # A modular pipeline can run the plan of an ordinary one, and the reverse.
            actual, expected = _flatten_guider(actual), _flatten_guider(expected)
        # Flux passes guidance_scale to its network, where sk.calibrate would not have seen it.
        is_guided = is_modular or hasattr(type(self.pipe), "do_classifier_free_guidance")
        if is_guided or record.guidance != 1:
            expected.setdefault("guidance_scale", record.guidance)
        expected.setdefault("guidance_rescale", record.guidance_rescale)
        if record.networks:
            expected.setdefault(_LATENT_SIZE, float(math.prod(record.shape)))
        if self.pipe is None and any(map(GUIDANCE_SCALE_PATTERN.fullmatch, expected)):
            yield "guidance, which cannot be read from a loop outside a pipeline's call"
        for name, value in actual.items():
            if name not in expected and _is_active_guidance(name, value):
                yield f"no {name}, got {name}={_format_value(value)}"
        for name, value in expected.items():
            if name in actual:
                yield from _compare_setting(name, actual, expected, record.ranges.get(name))
            elif self.pipe is not None and not is_modular and _is_active_guidance(name, value):
                yield f"{name}={_format_value(value)}, which {type(self.pipe).__name__} lacks"

    def _get_number(self, name: str, default: float) -> float:
        value = self.arguments.get(name)
        return float(value) if isinstance(value, Real) else default


def find_pipeline_frame() -> FrameType | None:
    """Return the frame of the innermost running pipeline call of this thread."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_call = frame.f_code.co_name == "__call__"
        if is_call and hasattr(type(frame.f_locals.get("self")), "components"):
            return frame
    return None


def get_current_call() -> PipelineCall | None:
    """Return the innermost running pipeline call of this thread."""
    frame = find_pipeline_frame()
    if frame is None:
        return None
    code, variables = frame.f_code, frame.f_locals
    pipe = variables["self"]
    if hasattr(variables.get("state"), "values"):  # a modular pipeline
        arguments = dict(variables["state"].values)
        if arguments.get("image_latents") is None:  # then the default strength is unused
            arguments.pop("strength", None)
    else:
        parameters = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
        # Older pipelines take `callback` from their `**kwargs`.
        flags = (name for name in variables if name.startswith("do_") or name == "callback")
        arguments = {name: variables.get(name) for name in (*parameters, *flags)}
    guider = {"guider": pipe.guider} if "guider" in vars(pipe) else {}
    return PipelineCall(pipe, {**getattr(pipe, "config", {}), **guider, **arguments}, frame)


def get_modules(pipe: Pipeline) -> dict[str, nn.Module]:
    """Return the components that are modules, by name."""
    components = getattr(pipe, "__dict__", {})
    return {name: value for name, value in components.items() if isinstance(value, nn.Module)}


def get_denoisers(pipe: Pipeline) -> dict[str, nn.Module]:
    """Return the modules that have the name of a denoiser or a ControlNet."""
    return {name: module for name, module in get_modules(pipe).items() if _DENOISER.fullmatch(name)}


def find_cache(pipe: Pipeline) -> str | None:
    """Return the name of the first component with a diffusers cache, such as FirstBlockCache."""
    for name, module in get_modules(pipe).items():
        # diffusers has no public list of hooks, and `apply_*_cache` bypasses `is_cache_enabled`.
        for layer in list_modules([module]):
            registry = vars(layer).get("_diffusers_hook")
            if registry and any(hook._is_stateful for hook in registry.hooks.values()):
                return name
    return None


def is_same_area(first: float, second: float) -> bool:
    """Whether a plan that was calibrated at one of these areas covers the other."""
    return max(first, second) <= _MAX_AREA_RATIO * min(first, second)


def get_scheduler_setting(scheduler: Scheduler) -> Setting:
    """Return the class name and the non-default options, so that a new option changes nothing."""
    parameters = inspect.signature(type(scheduler).__init__).parameters
    options = {
        name: value
        for name, value in read_config(scheduler).items()
        if name in parameters
        and isinstance(value, str | Real)
        and value != parameters[name].default
    }
    return options | {"class": type(scheduler).__name__}


def _compare_timesteps(actual: Sequence[float], expected: Sequence[float]) -> Iterator[str]:
    if len(actual) != len(expected):
        yield f"other timesteps: {len(expected)} of them, got {len(actual)}"
        return
    shifts, extent = np.subtract(actual, expected), np.ptp(expected)
    # A shift by area, as in Flux, leaves the ends of the grid in place. An offset moves them too.
    is_offset = np.abs(shifts).min() > np.ptp(shifts) + _TIMESTEP_ROUNDING * extent
    if is_offset or max(np.ptp(shifts), np.abs(shifts).max()) > _TIMESTEP_TOLERANCE * extent:
        index = int(np.abs(shifts).argmax())
        yield f"other timesteps: timesteps[{index}]={expected[index]:g}, got {actual[index]:g}"


def _compare_setting(
    name: str,
    actual_settings: Mapping[str, Setting],
    expected_settings: Mapping[str, Setting],
    scale_range: list[float] | None,
) -> Iterator[str]:
    actual, expected = actual_settings[name], expected_settings[name]
    is_covered = name == _LORA_SCALE or name.endswith("attention_kwargs")
    if isinstance(actual, float) and isinstance(expected, float):
        if name in _AREA_KEYS:
            sides = next(group for group in _AREA_GROUPS if name in group)
            sides = tuple(side for side in sides if side in expected_settings)
            actual_area = _compute_area({**expected_settings, **actual_settings}, sides)
            is_covered = is_same_area(actual_area, _compute_area(expected_settings, sides))
        elif GUIDANCE_SCALE_PATTERN.fullmatch(name):
            margin = _SCALE_TOLERANCE * expected
            low, high = scale_range or (expected - margin, expected + margin)
            is_covered = low - 1e-6 <= actual <= high + 1e-6
    if not (is_covered or settings_match(actual, expected)):
        yield f"{name}={_format_value(scale_range or expected)}, got {_format_value(actual)}"


def _compute_area(settings: Mapping[str, Setting], sides: Sequence[str]) -> float:
    return math.prod(value for side in sides if isinstance(value := settings[side], float))


def _flatten_guider(settings: dict[str, Setting]) -> dict[str, Setting]:
    """Replace a guider with the equivalent arguments of an ordinary pipeline."""
    guider = settings.get("guider")
    if not isinstance(guider, dict):
        return settings
    arguments = {"guidance_scale": 1.0}
    if guider["enabled"]:
        arguments = {name: guider.get(name, 0.0) for name in ("guidance_scale", "guidance_rescale")}
        if any(guider.get(name) != value for name, value in _STANDARD_GUIDER.items()):
            arguments["do_custom_guidance"] = 1.0
    return arguments | {name: value for name, value in settings.items() if name != "guider"}


def _is_active_guidance(name: str, value: Setting) -> bool:
    if not _GUIDANCE.fullmatch(name) or _DEPENDENT_GUIDANCE.fullmatch(name):
        return False
    if _GUIDANCE_SWITCH.fullmatch(name):
        return bool(value)
    return any(item not in (None, 0, 1) for item in (value if isinstance(value, list) else [value]))


def _compute_lora_scale(pipe: Pipeline) -> float:
    """The mean over peft's layers. It is 0 for adapters that are disabled or merged."""
    layers: list[Any] = list_modules(get_denoisers(pipe).values())
    scales = [
        sum(layer.scaling.get(name, 0) for name in layer.active_adapters)
        * (not (layer.disable_adapters or layer.merged))
        for layer in layers
        if isinstance(vars(layer).get("scaling"), dict)
    ]
    return sum(scales) / max(len(scales), 1)


def _get_image_sides(image: Any) -> list[float]:
    while isinstance(image, list | tuple) and image:
        image = image[0]
    if isinstance(image, np.ndarray):  # channels last
        return list(map(float, image.shape[-3:-1] if image.ndim > 2 else image.shape))
    return list(map(float, image.shape[-2:] if isinstance(image, Tensor) else image.size[::-1]))


def _encode_setting(value: object) -> Setting:
    """Convert an argument to JSON values. Guiders and diffusers' callbacks become their options."""
    if isinstance(value, diffusers.ConfigMixin):
        names = (name for name in value.config if not name.startswith("_"))
        options = {name: _read_option(value, name) for name in names}
        enabled = getattr(value, "_enabled", True)
        return options | {"class": type(value).__name__, "enabled": enabled}
    value = value.tolist() if isinstance(value, Tensor) else getattr(value, "callbacks", value)
    if isinstance(value, list | tuple):
        return list(map(_encode_setting, value))
    return float(value) if isinstance(value, Real) else None


def _read_option(owner: diffusers.ConfigMixin, name: str) -> Setting:
    """A guider copies its config to attributes, and reads only those, so they take precedence."""
    configured = _encode_setting(getattr(owner.config, name))
    aliases = (f"guidance_{name}", name, f"_{name}", name.replace("perturbed", "skip_layer"))
    attribute = next((alias for alias in aliases if alias in vars(owner)), None)
    if attribute is None:
        return configured
    live = _encode_setting(vars(owner)[attribute])
    if isinstance(live, list) and not isinstance(configured, list):
        # The constructor expanded a number, or None, to one entry for each level or layer.
        unedited = (None, 1.0) if configured is None else (configured,)
        return configured if all(item in unedited for item in live) else live
    return live


def _format_value(value: Setting) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
