"""The symbols that step formulas are written in, and their compilation to kernel coefficients.

`formula(step, *arguments)` takes a `StepCompiler` and numbers, and returns the outputs of one
launch as symbols. Pipelines edit a scheduler's tables, so coefficients are cached by the values of
`arguments`, never by scheduler or step index. `arguments` must not contain a mutable object.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

from diffusers.configuration_utils import FrozenDict

from ...kernels import pack_coefficients
from ...model import DynamicThreshold
from ...plan import Linear
from ...plan.compiler import Prediction, StageFunction, StepCompiler
from ...processes import Conversion, Level, get_output_weights, solve_output

Formula = Callable[..., Sequence[Linear]]
Coefficients = tuple[float, ...]
# Empty for no clipping, (bound,) for clipping, and (bound, quantile) for dynamic thresholding.
Clipping = tuple[float, ...]

_INPUTS = ("x", "out", "clamped", "noise")
X, OUT, _, NOISE = map(Linear.of, _INPUTS)
history_symbol = Linear.of  # history_symbol(n) is the n-th history buffer of the launch

PREDICTION_TYPES = {"epsilon": "eps", "sample": "x0", "v_prediction": "v"}


def get_x0_clipping(config: FrozenDict, clips: bool = True, thresholds: bool = True) -> Clipping:
    """Return the clipping of x0 that `config` requests.

    A config may contain keys that its class ignores. `clips` and `thresholds` say which it reads.
    """
    if thresholds and config.thresholding:
        return config.sample_max_value, config.dynamic_thresholding_ratio
    return (config.clip_sample_range,) if clips and config.clip_sample else ()


def resolve_clipping(
    bound: float | None = None, quantile: float | None = None
) -> tuple[float | None, StageFunction | None]:
    """Convert a `Clipping` to the `clip` and `threshold` of a `StepCompiler`."""
    # With bound <= 1 the clamped quantile is a constant. At 1 that is the kernel's own clipping.
    if bound is None or quantile is None or bound == 1:
        return bound, None
    if bound < 1:
        return None, lambda x0: x0.clamp(-bound, bound) / bound
    return None, DynamicThreshold(quantile, bound)


@lru_cache(maxsize=8192)  # enough for several runs of a thousand steps
def compile_coefficients(
    formula: Formula,
    arguments: tuple[object, ...],
    clipping: Clipping,
    buffer_count: int,
    has_noise_tensor: bool,
) -> tuple[Coefficients, Coefficients, StageFunction | None]:
    """Return the step's coefficients and, if x0 is thresholded, those of x0 and the threshold.

    The step reads the history buffers, then the thresholded x0 and the noise tensor, if any.
    """
    clip, threshold = resolve_clipping(*clipping)
    step = StepCompiler(clip, threshold, inputs=_INPUTS)
    outputs = formula(step, *arguments)
    weights = step.lines(outputs, [*range(buffer_count), *(stage.result for stage in step.stages)])
    if has_noise_tensor:
        weights = tuple((x, out, x0, 0.0, *stored, noise) for x, out, x0, noise, *stored in weights)
    coefficients = pack_coefficients(weights, clamp=(*step.x0_weights, step.bound), step=0.0)
    return (
        coefficients,
        pack_coefficients([(*step.x0_weights, 0.0, 0.0)]) if threshold else (),
        threshold,
    )


def predict(step: StepCompiler, level: Level, prediction_type: str) -> Prediction:
    return step.predict(level, get_output_conversion(prediction_type, level))


def get_output_conversion(
    prediction_type: str, level: Level, sigma_data: float | None = None
) -> Conversion:
    """Map an output to x0 and ε. The network input is scaled to α² + σ² = 1, or as in EDM."""
    supported = ("epsilon", "v_prediction") if sigma_data else PREDICTION_TYPES
    if prediction_type not in supported:
        raise ValueError(
            f"prediction_type must be one of {', '.join(supported)} for this scheduler, "
            f"got {prediction_type!r}."
        )
    _, alpha, sigma = level
    if sigma_data:
        norm = math.hypot(sigma_data, sigma)
        gain = (sigma_data if prediction_type == "epsilon" else -sigma_data) / norm
        return Conversion(x0=(gain**2, gain * sigma), eps=(sigma / norm**2, -gain))
    if prediction_type == "sample" and not sigma:
        return Conversion(x0=(0.0, 1.0), eps=(0.0, 0.0))
    norm = math.hypot(alpha, sigma)
    weights = get_output_weights(PREDICTION_TYPES[prediction_type], alpha / norm, sigma / norm)
    return solve_output(alpha, sigma, *weights)


def make_vp_level(alpha_cumprod: float) -> Level:
    return Level(0.0, math.sqrt(alpha_cumprod), math.sqrt(1 - alpha_cumprod))


def make_flow_level(sigma: float) -> Level:
    return Level(sigma, 1 - sigma, sigma)
