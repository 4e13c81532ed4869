"""Class labels and guidance from the command line, and their validation against a model."""

import argparse
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..model import Model
from ..model.fingerprint import OutputFingerprint, compute_output_fingerprint
from .jobs.record import Settings
from .options import parse_positive

# Networks raise these for a missing, unexpected or out-of-range label.
_LABEL_ERRORS = (TypeError, ValueError, LookupError, AttributeError, AssertionError, RuntimeError)
_MISSING_LABELS_HINT = (
    "needs class labels: give --classes to sample or calibrate it, and to score images, "
    "call sk.bits_per_dim with cond="
)


def add_label_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--classes",
        type=parse_positive,
        metavar="N",
        help="sample id gets the label id %% N as cond",
    )
    add("--guidance", type=float, help="the weight of classifier-free guidance; 1 is none")
    add("--null-class", type=int, metavar="LABEL", help="the label that means no class")


@dataclass(frozen=True)
class Labels:
    """With no `classes` the model gets no labels, and with no `null_class` no guidance."""

    classes: int | None = None
    guidance: float | None = None
    null_class: int | None = None

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> "Labels":
        classes = options.classes
        guidance = options.guidance
        null_class = options.null_class
        if classes is None and (guidance, null_class) != (None, None):
            raise ValueError("--guidance and --null-class need --classes, the number of labels.")
        if guidance is None and null_class is not None:
            raise ValueError("--null-class is used only with --guidance; give its weight.")
        if guidance in (None, 1):
            return cls(classes)
        if not math.isfinite(guidance):
            raise ValueError(f"--guidance must be finite, got {guidance}.")
        if null_class is None:
            raise ValueError(
                "--guidance needs --null-class, the label that the model was given when its class "
                f"was dropped in training. It is often the number of classes, {classes}."
            )
        if 0 <= null_class < classes:
            raise ValueError(
                f"--null-class {null_class} is one of the labels 0 to {classes - 1} that --classes "
                "asks for. If the model's classes start from 1, shift them in its wrapper."
            )
        return cls(classes, guidance, null_class)

    def get_settings(self) -> Settings:
        """Return the entries of the job record. The keys are a stored format."""
        return {
            "--classes": self.classes,
            "--guidance": self.guidance,
            "--null-class": self.null_class,
        }

    def get_conditioning(self, model: Model, ids: Iterable[int]) -> dict[str, Any]:
        """Return the `cond`, `uncond` and `guidance` arguments for these sample ids."""
        if self.classes is None:
            return {}
        cond = torch.tensor([id % self.classes for id in ids], device=model.get_placement()[2])
        if self.null_class is None:
            return {"cond": cond}
        uncond = torch.full_like(cond, self.null_class)
        return {"cond": cond, "uncond": uncond, "guidance": self.guidance}

    def probe_model(self, model: Model) -> OutputFingerprint:
        """Validate the first, last and null label, and return the first's output fingerprint."""
        first = _probe_label(model, None if self.classes is None else 0)
        if isinstance(first, Exception):
            raise self._explain_error(model, first)
        last = self.classes and self.classes - 1
        for flag, label in (("--classes", last), ("--null-class", self.null_class)):
            other = _probe_label(model, label) if label else None
            if isinstance(other, Exception):
                raise ValueError(
                    f"The model takes the label 0 but not {label}, which {flag} asks for: {other}"
                ) from other
            if other == first:
                raise ValueError(
                    f"The model gives the same output for the labels 0 and {label}, so {flag} "
                    "would do nothing. Its wrapper must pass the third argument on to the network."
                )
        return first

    def _explain_error(self, model: Model, error: Exception) -> Exception:
        """Attribute `error` to the labels if the call succeeds with them added or removed."""
        if not isinstance(_probe_label(model, 0 if self.classes is None else None), Exception):
            hint = (
                "takes no labels, so leave out --classes" if self.classes else _MISSING_LABELS_HINT
            )
            return ValueError(f"The model {hint}. Its network raised {error!r}.")
        if isinstance(error, TypeError) and "required" in str(error):
            return ValueError(
                f"The model needs conditioning other than a label: {error}. Bind it in the "
                "function that returns the model."
            )
        return error


def _probe_label(model: Model, label: int | None) -> OutputFingerprint | Exception:
    """Return the output fingerprint for `label`, or the error that the network raises."""
    cond = None if label is None else torch.tensor([label], device=model.get_placement()[2])
    try:
        return compute_output_fingerprint(model, model.shape or (), cond=cond)
    except _LABEL_ERRORS as error:
        return error
