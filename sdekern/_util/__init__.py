"""Small helpers that are independent of kernels and diffusion."""

from .errors import SampleError, import_optional, make_read_only, make_sample_error
from .tensors import (
    allocate_like,
    broadcast_per_sample,
    flatten_samples,
    is_base_tensor,
    is_capturing,
    is_host_readable,
    record_tensor_reads,
)
from .torch_private import is_eager, tree_leaves, tree_map, tree_map_only
