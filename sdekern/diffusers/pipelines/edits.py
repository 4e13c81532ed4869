"""Notices changes of the latents between two steps of a scheduler."""

import torch
from torch import Tensor

from ..._util.torch_private import get_version

# In half precision, an overwritten element often keeps its value by chance. The mask of such
# elements is complete after this many steps.
MASK_STEP_COUNT = 3
# A pipeline that changes more than this fraction of the elements is not inpainting.
MAX_OVERWRITTEN_FRACTION = 0.98
# The RMS change, relative to the latents, that counts as an edit beside such a mask.
MASKED_EDIT_TOLERANCE = 0.02


class EditDetector:
    """Compares the latents with the scheduler's last result.

    Attributes:
        overwritten: Marks the elements that the pipeline has replaced since the first step, as
            inpainting does. Their changes are no edits. None if there are none.
        by_value: Whether values are compared. Otherwise only the tensor's identity and version
            are, which needs no synchronization.
        always_by_value: Keeps `by_value` on, also once the pipeline has passed on a result as is.
    """

    def __init__(self) -> None:
        self.overwritten: Tensor | None = None
        self.by_value = True
        self.always_by_value = False
        self._result_count = 0
        self._result = self._copy = torch.empty(0)
        self._version: int | None = None

    @property
    def latents(self) -> Tensor:
        return self._copy

    def set_result(self, result: Tensor) -> None:
        self._result_count += 1
        self._result = result
        self._version = get_version(result)
        self._copy = result.clone() if self.by_value else result

    def is_sample_edited(self, sample: Tensor) -> bool:
        """Checks the input of the scheduler's next step."""
        is_written = get_version(self._result) != self._version
        if sample is self._result and not is_written:
            if not self.always_by_value and self.overwritten is None:
                self.by_value = False
                return False
        elif sample.shape != self._copy.shape or (is_written and not self.by_value):
            return True
        expected = self._copy.to(sample)
        if self.overwritten is None and torch.equal(sample, expected):
            return False
        if self.overwritten is None and self._result_count > 1:
            return True
        is_edited = self._exceeds_tolerance(sample, expected, MASKED_EDIT_TOLERANCE)
        changed = sample != expected
        self.overwritten = changed if self.overwritten is None else self.overwritten | changed
        if self._result_count <= MASK_STEP_COUNT:
            return float(self.overwritten.float().mean()) > MAX_OVERWRITTEN_FRACTION
        return is_edited

    def is_input_edited(self, view: Tensor, scale: float, may_overwrite: bool) -> bool:
        """Checks the network's next input, which is `scale` times the latents."""
        if may_overwrite and self._result_count <= MASK_STEP_COUNT:
            return False
        tolerance = get_rounding(view, self._copy)
        if self.overwritten is not None:
            tolerance = max(tolerance, MASKED_EDIT_TOLERANCE)
        return self._exceeds_tolerance(view, scale * self._copy.float(), tolerance)

    def _exceeds_tolerance(self, actual: Tensor, expected: Tensor, tolerance: float) -> bool:
        difference = actual.float() - expected
        if self.overwritten is not None:
            difference.masked_fill_(self.overwritten, 0)
        return bool(difference.norm() > tolerance * expected.float().norm())


def get_rounding(*tensors: Tensor) -> float:
    """A bound on the relative RMS error that scaling and casting add to these tensors."""
    return max(1e-4, *(torch.finfo(tensor.dtype).eps for tensor in tensors))
