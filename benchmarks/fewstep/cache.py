"""A disk cache of tensors, so that the parts of a benchmark can run separately."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor


def load_or_compute(path: Path, compute: Callable[[], Tensor]) -> Tensor:
    """Load the tensor at `path`, after computing and storing it if the file is missing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".partial")
        torch.save(compute(), temporary_path)
        temporary_path.replace(path)
    return torch.load(path)
