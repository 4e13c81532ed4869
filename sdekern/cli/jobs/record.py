"""The job record: a JSON file with the settings that determine the results of a job.

Its keys, and the way each value is computed, are a stored format. Every version must stay
readable; tests/cli/version-* contain jobs to resume.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, permutations
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ... import __version__
from ..._util.files import write_atomically
from ...model import Model
from ...model.fingerprint import OutputFingerprint, outputs_match
from ...processes import LinearSDE

FORMAT = "sdekern job"
VERSION = 2
SEED_KEY = "--seed"
_WEIGHTS_KEY = "the model weights' hash"
_FINGERPRINT_KEY = "network output"
_PRIOR_KEY = "prior std"  # only for a LinearSDE, and absent in records of 0.3.0
_VERSION_1_WEIGHTS_KEY = "the hash of some of the weights"  # in memory only
_MAX_PERMUTED_MODULES = 4

Settings = dict[str, Any]


class JobRecord:
    """The settings of the current command, together with those that identify its model."""

    def __init__(
        self,
        settings: Settings,
        model: Model,
        model_name: str,
        output_fingerprint: OutputFingerprint,
    ) -> None:
        self._modules = model.get_root_modules()
        self._model_name = model_name
        self.settings: Settings = settings | {
            _WEIGHTS_KEY: _hash_weights(self._modules),
            "process": model.process.describe(),
            "prediction": model.prediction,
            "sample shape": model.shape,
            "--dtype": str(model.get_placement()[1]).removeprefix("torch."),
            _FINGERPRINT_KEY: output_fingerprint,
        }
        if isinstance(model.process, LinearSDE):
            prior_std = model.process.prior_std(model.process.highest)
            self.settings[_PRIOR_KEY] = float(f"{prior_std:.7g}")

    def write(self, path: Path) -> None:
        record = {
            "format": FORMAT,
            "version": VERSION,
            "written by": f"sdekern {__version__}",
            "model name": self._model_name,
            "settings": self.settings,
        }
        write_atomically(path, json.dumps(record, indent=1).encode() + b"\n")

    def describe_changes(self, recorded: Settings) -> list[str]:
        """Return one phrase for each setting that differs from `recorded`."""
        if digest := recorded.pop(_VERSION_1_WEIGHTS_KEY, None):
            matches = digest == self.settings[_WEIGHTS_KEY] or self._matches_version_1(digest)
            recorded[_WEIGHTS_KEY] = self.settings[_WEIGHTS_KEY] if matches else digest
        recorded.setdefault(_PRIOR_KEY, self.settings.get(_PRIOR_KEY))  # see restore_prior
        return describe_differences(recorded, self.settings, "there", "now")

    def _matches_version_1(self, digest: str) -> bool:
        """Version 1 hashed a subset of the modules, in any order.

        With too many modules to enumerate, only the output fingerprint identifies the model.
        """
        count = len(self._modules)
        subsets = chain.from_iterable(permutations(self._modules, n) for n in range(count + 1))
        return count > _MAX_PERMUTED_MODULES or digest in map(_hash_weights, subsets)


def restore_prior(model: Model, recorded: Settings) -> Model:
    """Give a job from 0.3.0 the prior of that release, which assumed data of unit variance."""
    if recorded and _PRIOR_KEY not in recorded and isinstance(model.process, LinearSDE):
        return replace(model, process=model.process.with_data_std(1.0))
    return model


def _hash_weights(modules: Iterable[nn.Module]) -> str:
    return hash_chunks(
        value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        for module in modules
        for value in module.state_dict().values()
        if isinstance(value, Tensor)
    )


def hash_chunks(chunks: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:16]


def hash_json(value: object) -> str:
    return hash_chunks([json.dumps(value, sort_keys=True).encode()])


def hash_settings(settings: Settings) -> str:
    """Identify a job. The output fingerprint is excluded because it varies with the device."""
    return hash_json(settings | {_FINGERPRINT_KEY: None})


def read_settings(path: Path) -> Settings:
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT:
            raise ValueError(f"its format is {record['format']!r}")
        if record["version"] <= VERSION:
            settings = dict(record["settings"])
            if record["version"] == 1:
                settings[_VERSION_1_WEIGHTS_KEY] = settings.pop(_WEIGHTS_KEY)
            return settings
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"The job record {path} is damaged ({error}), so the settings of its results are "
            "unknown. Restore the record, or choose another output with -o."
        ) from error
    raise ValueError(
        f"{path} has format version {record['version']}, and this sdekern reads up to {VERSION}. "
        "Upgrade sdekern to resume that job."
    )


def describe_differences(
    first: Settings, second: Settings, first_label: str, second_label: str
) -> list[str]:
    """Return a phrase for each setting that differs, such as '--steps is 20 there and 50 now'."""
    first, second = json.loads(json.dumps([first, second]))
    differences = [
        f"{key} is {_format_value(first.get(key))} {first_label} "
        f"and {_format_value(second.get(key))} {second_label}"
        for key in first | second
        if key != _FINGERPRINT_KEY and first.get(key) != second.get(key)
    ]
    if not differences and not outputs_match(first[_FINGERPRINT_KEY], second[_FINGERPRINT_KEY]):
        return ["the model's network gives other outputs, so its code or its weights differ"]
    return differences


def _format_value(value: object) -> str:
    return "not set" if value is None else str(value)
