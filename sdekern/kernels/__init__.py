"""Four kernels on four back ends. This package is independent of diffusion."""

from .checks import check_tensor, get_arithmetic_dtype
from .launch import all_finite, fill, get_fast_path, moments, pack_sign_mask, step, trace
from .layout import (
    MAX_HISTORY,
    MAX_OUTPUTS,
    Coefficients,
    TraceOperands,
    pack_coefficients,
    stack_coefficients,
)
from .noise import (
    Distribution,
    NoiseKey,
    Seed,
    Stream,
    convert_key_to_tensors,
    make_noise_key,
    validate_integer,
)
