"""Runs a small CPU run in csrc/bindings/loop.h, where Python would cost more than the steps."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .. import kernels
from ..kernels import checks
from ..kernels.backends import make_dense
from ..model import BoundNetwork, Model
from .options import Options
from .stepper import Stepper

_MAX_ELEMENTS = 1 << 15  # above this, the stepper's overhead is negligible


def run_native_loop(
    model: Model,
    networks: Sequence[BoundNetwork],
    stepper: Stepper,
    options: Options,
    combine_outputs: Callable[[Tensor, Tensor | None], Tensor],
    apply_mask: Callable[[int, Tensor], Tensor],
) -> bool:
    """Takes all steps of a run that has not been opened. Returns False if it cannot."""
    x = stepper.state
    if options.checkpoint or options.has_observers or model.project:
        return False
    is_small = type(x) is Tensor and x.numel() <= _MAX_ELEMENTS
    extension = is_small and kernels.get_fast_path(x.get_device(), options.backend)
    prepared = stepper.prepared
    loop = hasattr(extension, "Loop") and prepared.get_native_loop(stepper.launches, extension)
    if not loop:
        return False

    def compute_guided_output(position: int, output: object) -> Tensor:
        network = networks[stepper.launches[position].copies - 1]
        out, uncond, _ = network.split(output, (network.input_size, *x.shape[1:]))
        checks.check_device("The network's output", out, "the state", x)
        return combine_outputs(out, uncond)

    guidance = options.guidance
    weight = guidance.weight if guidance else 1.0
    is_fused = not guidance or (
        type(weight) is float and not guidance.rescale and options.mask is None
    )
    stepper.state = make_dense(x)
    try:
        loop.finish(
            stepper.state,
            stepper.state if options.image is None else make_dense(options.image),
            stepper.key if prepared.noisy else None,
            checks.FLOAT_DTYPES.index(options.network_dtype),
            bool(model.integer_time),
            [network.get_raw_call() for network in networks],
            weight if is_fused else 1.0,
            not is_fused or model.learned_variance,
            make_dense,
            compute_guided_output,
            None if options.mask is None else apply_mask,
        )
    except (RuntimeError, IndexError) as error:
        networks[0].diagnose_error(error)
        raise
    stepper.position = prepared.nfe
    return True
