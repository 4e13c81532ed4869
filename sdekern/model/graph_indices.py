"""Detects conditioning that indexes the batch, such as a graph's batch vector or edge list.

Such indices are invalid in a concatenation of batches. A false positive only costs separate network
calls or a probe, so the tests here are conservative.
"""

from collections.abc import Hashable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from .._util.tensors import is_capturing
from .._util.torch_private import is_eager
from .conditions import Condition, list_arrays

_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16)


def may_index_batch(
    conditions: Sequence[Condition],
    batch_sizes: Sequence[int],
    label_signatures: set[Hashable],
    *,
    is_guidance: bool = False,
) -> bool:
    """Returns whether `conditions` may contain indices of their samples or of groups of samples.

    Reading an accelerator's tensor synchronizes, so each structure that proves to contain only
    labels is added to `label_signatures`, and is not read again. With `is_guidance`, `conditions`
    are cond and uncond, which describe the same graphs.
    """
    leaves = [_list_integer_arrays(cond) for cond in conditions]
    if not all(leaves):
        return False
    for arrays, batch_size in zip(leaves, batch_sizes, strict=True):
        if any(len(array) not in (1, batch_size) for array in arrays):
            return True  # an edge list or offsets
    if not is_guidance and max(batch_sizes) < 2:
        return False
    device = next((x.device for x in leaves[0] if isinstance(x, Tensor) and not x.is_cpu), None)
    if not is_eager() or (device and device.type == "meta"):
        return is_guidance and any(first is second for first, second in product(*leaves))
    signature = len(leaves[0]), is_guidance
    if device and signature in label_signatures:
        return False
    if device and is_capturing(device):
        return True
    values = [[x.numpy(force=True) if isinstance(x, Tensor) else x for x in row] for row in leaves]
    if all(any(map(_is_batch_vector, arrays)) for arrays in values):
        return True
    if is_guidance and any(_is_shared_index(*pair) for pair in product(*values)):
        return True
    label_signatures.add(signature)
    return False


def _list_integer_arrays(cond: Condition) -> list[Tensor | np.ndarray]:
    return [
        array
        for array in list_arrays(cond)
        if (array.dtype in _INDEX_DTYPES if isinstance(array, Tensor) else array.dtype.kind == "i")
        and array.ndim
        and all(array.shape)
    ]


def _is_batch_vector(array: np.ndarray) -> bool:
    """Returns whether `array` assigns the samples to the groups 0 to n, leaving none empty."""
    if array.size != len(array):
        return False
    groups = set(array.ravel().tolist())
    return min(groups) == 0 and max(groups) == len(groups) - 1


def _is_shared_index(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether both are the same group ids, or the same table of neighbors."""
    return np.array_equal(first, second) and bool(first.ndim == 1 or first.max() < len(first))
