"""The setting that a calibrated plan was fitted for, and its measured errors."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import nn

from ..model.fingerprint import TOLERANCE, OutputFingerprint, get_weight_fingerprint

Setting = float | str | list[Any] | dict[str, Any] | None


class Worth(NamedTuple):
    """The number of steps at which a pipeline's scheduler has the same error as the plan."""

    steps: int
    bound: Literal["about", "more than", "fewer than"]
    scheduler: str

    def __str__(self) -> str:
        return f"{self.bound} {self.steps} steps of {self.scheduler}"


@dataclass(frozen=True)
class Calibration:
    """What a plan was fitted for, and its errors. `print` gives a summary.

    The errors are RMS distances to the teacher on held-out noise, with the teacher's own error.
    They are None for a plan that `accelerate` has learned.

    Attributes:
        shape: The shape of one sample.
        guidance: The guidance weight.
        guidance_rescale: The rescaling of guidance.
        held_out: The number of held-out trajectories.
        fitted_error: The error of the fitted plan.
        built_in: The best built-in solver with as many calls.
        built_in_error: The error of that solver.
        strength: The strength of a pipeline's image-to-image call.
        start_time: The time of the state that a run starts from.
        weights: A fingerprint of each network's weights.
        settings: The pipeline's arguments that set its guidance and size.
        worth: The steps at which the pipeline's scheduler has the same error.
        networks: The pipeline's name for each of `weights`.
        weight_tolerance: The distance within which two fingerprints match.
        response: A few outputs of the network, if tensors were fitted with no `cond`.
        teacher_error: The teacher's own error.
        peak_to_peak: The range of the teacher's samples.
        ranges: The minimum and maximum of each guidance scale that was given as a list.
        num_inference_steps: That of the run that the plan reproduces. None for the ODE.
        timesteps: The scheduler's timesteps in that run.
    """

    shape: tuple[int, ...]
    guidance: float
    guidance_rescale: float
    held_out: int
    fitted_error: float | None
    built_in: str
    built_in_error: float | None
    strength: float = 1.0
    start_time: float | None = None
    weights: tuple[tuple[float, ...], ...] = ()
    settings: Mapping[str, Setting] = field(default_factory=dict, hash=False)
    worth: Worth | None = None
    networks: tuple[str, ...] = ()
    weight_tolerance: float = TOLERANCE
    response: OutputFingerprint | None = field(default=None, hash=False)
    teacher_error: float = 0.0
    peak_to_peak: float | None = None
    ranges: Mapping[str, list[float]] = field(default_factory=dict, hash=False)
    num_inference_steps: int | None = None
    timesteps: tuple[float, ...] = ()

    @property
    def psnr(self) -> float | None:
        """The plan's peak signal-to-noise ratio against the teacher, in dB."""
        if self.fitted_error is None or self.built_in_error is None or not self.peak_to_peak:
            return None
        error = max(min(self.fitted_error, self.built_in_error), 1e-30)
        return 20 * math.log10(self.peak_to_peak / error)

    @property
    def fit_won(self) -> bool:
        """Whether the plan is the fitted one. If not, it is the built-in solver's."""
        if self.fitted_error is None or self.built_in_error is None:
            return True
        return self.fitted_error < self.built_in_error

    def check_shape(self, shape: Sequence[int], hint: str) -> None:
        """Raise ValueError, ending in `hint`, if samples have another shape."""
        if shape != self.shape:
            raise create_mismatch_error(f"samples of shape {self.shape}, got {tuple(shape)}", hint)

    def find_other_weights(
        self, modules: Mapping[Any, nn.Module], denoisers: Container[Any]
    ) -> str | None:
        """Describes a fitted network that none of `modules` matches, or returns None.

        Each of `denoisers` whose weights cannot be read is accepted for one network.
        """
        remaining = {
            name: modules[name] for name in sorted(modules, key=lambda n: n not in denoisers)
        }
        for n, values in enumerate(self.weights):
            named, unreadable = self.networks[n : n + 1], []
            for name in named if named and named[0] in remaining else remaining:
                if get_weight_fingerprint(remaining[name]):
                    # Files before version 4, and the plans of models, count the LoRAs.
                    candidates = (
                        get_weight_fingerprint(remaining[name], loras)
                        for loras in (True, not self.networks)
                    )
                    if any(
                        one and one.matches(values, self.weight_tolerance) for one in candidates
                    ):
                        break
                elif (name in denoisers or name in named) and list(remaining[name].parameters()):
                    unreadable.append(name)
            else:
                if not unreadable:
                    return f"other weights than this {''.join(named) or 'network'} has"
                del remaining[unreadable[0]]
        return None

    def __str__(self) -> str:
        run = self.num_inference_steps
        if self.fitted_error is None:
            return f"Learned from runs of {run} steps. Measure its error with evaluate_plan."
        return (
            f"RMS error from {f'the run of {run} steps' if run else 'the ODE'} on {self.held_out} "
            f"held-out noises: {self.fitted_error:.3g} fitted, {self.built_in_error:.3g} for "
            f"{self.built_in}. The plan is the {'fitted' if self.fit_won else 'built-in'} one"
            + ("." if self.psnr is None else f", with a PSNR of {self.psnr:.1f} dB.")
            + (f" It is worth {self.worth}." if self.worth else "")
        )


def settings_match(actual: Setting, expected: Setting) -> bool:
    if not (isinstance(actual, int | float) and isinstance(expected, int | float)):
        return actual == expected
    return abs(actual - expected) <= 1e-6 * abs(expected)  # math.isclose cannot be traced


def create_mismatch_error(difference: str, hint: str) -> ValueError:
    return ValueError(f"This plan was calibrated with {difference}. Calibrate again, or {hint}.")
