"""The sampling loop: a stepper joined to a network, with guidance, a mask and observers."""

import copy
from typing import Any, Self

import torch
import torch.utils.checkpoint
from torch import Tensor
from tqdm.auto import tqdm

from .. import kernels
from .._util import make_sample_error
from .._util.tensors import find_non_finite_samples, is_capturing
from .._util.torch_private import is_eager, set_grad_enabled, tree_map_only
from ..kernels import checks, pack_coefficients
from ..model import BoundNetwork, Model, Outputs, unflatten_batch
from .guidance import combine_outputs
from .history import History
from .masking import check_mask_range, constrain_to_target
from .native_loop import run_native_loop
from .observers import StepInfo, update_progress_bar
from .options import Options, should_record_gradients
from .prepared import PreparedPlan
from .selection import SeedOffsets
from .stepper import DeviceCoefficients, Stepper

_NO_OFFSETS = SeedOffsets()


class SamplingLoop:
    """Alternates `call_network` and `apply_step`. All of its tensors are flat, never dicts."""

    options: Options
    stepper: Stepper
    # Each step resets these two.
    exposed_state: Any = None  # the value of `Run.x`, which the user may edit in place
    predicted_extra: Tensor | None = None  # from `predict`, for the stages of the next step
    _progress_bar: tqdm | None = None
    # Whether an edit reordered the samples. It stays on the device until the samples are read.
    is_reordered: Tensor | bool = False
    seed_offsets = _NO_OFFSETS

    def __init__(self, model: Model, prepared: PreparedPlan, options: Options) -> None:
        self.model = model.with_layout(options.layout)
        self.states = History()  # filled with trajectory=True
        guidance = options.guidance
        self.stepper = Stepper(
            prepared,
            options.noise,
            launches=prepared.get_guided(guidance.interval) if guidance else prepared.unguided,
            input_dtype=options.network_dtype,
            key=options.key,
            backend=options.backend,
            owns_noise=True,
        )
        self._set_options(options)

    @property
    def done(self) -> bool:
        return self.stepper.position == self.stepper.prepared.nfe

    @property
    def network(self) -> BoundNetwork:
        """The network of the next call, which is guided only within the guidance interval."""
        return self._networks[self.stepper.launches[self.stepper.position].copies == 2]

    @property
    def unguided_network(self) -> BoundNetwork:
        return self._networks[0]

    @property
    def has_sample_history(self) -> bool:
        """Whether later results depend on earlier states of each sample."""
        return bool(self.stepper.live_buffers)

    def initialize(self) -> Self:
        """Applies the plan's initial step, which leads to the first network call."""
        self._networks[0].check_projection(self.stepper.state)
        self.stepper.open(self.options.image)
        self.project_state()
        return self

    def finish(self) -> Tensor:
        """Takes the remaining steps, and returns `compute_samples()`."""
        stepper = self.stepper
        was_recording = torch.is_grad_enabled()
        is_recording = self.should_record_gradients()
        set_grad_enabled(is_recording)  # the context manager costs as much as a small step
        try:
            with self.model.enter_evaluation_mode():
                if stepper.position < 0 and (is_recording or not self._run_natively()):
                    self.initialize()
                for _ in range(stepper.prepared.nfe - stepper.position):
                    self.apply_step(*self.call_network())
            return self.compute_samples()
        finally:
            set_grad_enabled(was_recording)

    def should_record_gradients(self) -> bool:
        return should_record_gradients(self.options.grad, (self.stepper.state, self.options.inputs))

    def call_network(self, time: Tensor | None = None) -> Outputs:
        stepper, network = self.stepper, self.network
        x = stepper.input
        stepper.input = None
        stepper.writes_input = True
        if x is None:
            x = torch.cat([stepper.state] * network.branch_count).to(self.options.network_dtype)
        if time is None:
            time = stepper.make_time(network.input_size, stepper.state.dtype)
        if self.options.checkpoint:
            return torch.utils.checkpoint.checkpoint(
                _call_on_copies, self.model, network, x, time, use_reentrant=False
            )
        return network(x, time)

    def predict(self) -> Tensor:
        """Returns the guided output, and keeps the other results that the next step needs."""
        out, uncond, variance = self.call_network()
        # The network may reuse the memory of its output before the step is taken.
        variance = None if variance is None else variance.clone()
        self.predicted_extra = self._get_extra(out, uncond, variance)
        return self._combine_outputs(out, uncond)

    def validate_output(self, output: object) -> Outputs:
        """Validates a user's guided output, whose variance channels may come from `predict`."""
        x, extra = self.stepper.state, self.predicted_extra
        out = self._networks[0].unwrap_output(output)
        if self.model.learned_variance and getattr(out, "shape", None) != x.shape:
            out, _, extra = self._networks[0].split(out, x.shape)
        checks.check_like("The network's output", out, "the state", x)
        return out, None, extra

    def apply_step(self, out: Tensor, uncond: Tensor | None, extra: Tensor | None) -> None:
        """Takes one step. The kernel applies guidance unless the guided output is needed first."""
        stepper, options = self.stepper, self.options
        needs_output = options.has_observers or options.mask is not None
        weight: float | DeviceCoefficients = 1.0
        if uncond is not None and options.guidance:
            extra = self._get_extra(out, uncond, extra)
            has_stages = stepper.launches[stepper.position + 1].stages
            is_separate = needs_output or has_stages or options.guidance.rescale
            if is_separate or isinstance(self._guidance_weight, Tensor):
                out, uncond = self._combine_outputs(out, uncond), None
            else:
                weight = self._guidance_weight
        if options.mask is not None:
            out = self._apply_mask(stepper.position, out)
        if needs_output:
            out, extra = self._notify_observers(out, extra)
        stepper.advance(out, uncond, weight, extra)
        self.project_state()
        self.exposed_state = self.predicted_extra = None

    def project_state(self) -> None:
        if self.model.project:
            stepper = self.stepper
            stepper.restart(stepper.position, self._networks[0].project(stepper.state))

    def compute_x0(self, out: Tensor) -> Tensor:
        weights = self.stepper.prepared.plan.steps[self.stepper.position].x0
        return self.stepper.launch(pack_coefficients([(*weights, 0.0, 0.0)]), out)

    def compute_samples(self) -> Tensor:
        """Returns the result of a finished run, which may be the state itself."""
        x, options = self.stepper.state, self.options
        if options.mask is not None and options.image is not None:
            x = self._constrain(x, options.image)
            x = torch.where(options.mask == 0, options.image, x)
        return x if x.dtype is options.result_dtype else x.to(options.result_dtype)

    def gather_trajectory(self, last_state: Tensor) -> Tensor:
        """Returns a new tensor of the earlier states and `last_state`."""
        return self.states.gather(last_state[None].clone()).to(self.options.result_dtype)

    def select_states(self, index: Tensor) -> None:
        """Selects samples of all that the steps have computed. Options and noise do not move."""
        self.stepper.select_samples(index)
        self.states.select_samples(index)
        if self.predicted_extra is not None:
            self.predicted_extra = self.predicted_extra.index_select(0, index)
        self.exposed_state = None

    def select_samples(self, index: Tensor) -> None:
        options = self.options.select_samples(index, len(self.stepper.state))
        self.select_states(index)
        self._set_options(options)
        self.set_noise(self.seed_offsets.select_samples(index))

    def set_noise(self, offsets: SeedOffsets, seed: int | Tensor | None = None) -> None:
        if seed is not None:
            self.options = self.options._replace(key=(seed, *self.options.key[1:]), is_seeded=True)
        self.seed_offsets = offsets
        self.stepper.key = offsets.apply_to_key(self.options.key, self.stepper.state)

    def restart(self, position: int, state: Tensor) -> None:
        """Continues from `state` at an earlier position."""
        self.states.drop_last_blocks(self.stepper.position - position)
        self.stepper.restart(position, state)
        self.project_state()
        self.exposed_state = self.predicted_extra = self._progress_bar = None

    def __getstate__(self) -> dict[str, object]:
        """A copy steps independently, and shares the network."""
        result = self.exposed_state if self.done else None
        return vars(self) | {
            "stepper": copy.copy(self.stepper),
            "states": copy.copy(self.states),
            "exposed_state": tree_map_only(Tensor, Tensor.clone, result),
            "_progress_bar": None,
        }

    def _set_options(self, options: Options) -> None:
        self.options = options
        batch_size = len(self.stepper.state)
        self._networks = [self.model.bind(batch_size, options.cond)]
        if guidance := options.guidance:
            self._networks.append(
                self.model.bind(batch_size, options.cond, guidance.uncond, options.shared_leaves)
            )
            weight = guidance.weight
            self._guidance_weight: float | Tensor | DeviceCoefficients = weight
            if isinstance(weight, Tensor) and is_eager() and not weight.requires_grad:
                self._guidance_weight = DeviceCoefficients(self.stepper.prepared, weight)

    def _run_natively(self) -> bool:
        return run_native_loop(
            self.model,
            self._networks,
            self.stepper,
            self.options,
            self._combine_outputs,
            self._apply_mask,
        )

    def _get_extra(
        self, out: Tensor, uncond: Tensor | None, variance: Tensor | None
    ) -> Tensor | None:
        """Returns the `extra` argument of the plan's stages."""
        if uncond is None or not self.stepper.prepared.reads_difference:
            return variance
        return out.to(self.stepper.state.dtype) - uncond

    def _combine_outputs(self, out: Tensor, uncond: Tensor | None) -> Tensor:
        guidance = self.options.guidance
        if uncond is None or guidance is None:
            return out
        return combine_outputs(self.stepper, out, uncond, self._guidance_weight, guidance.rescale)

    def _apply_mask(self, position: int, out: Tensor) -> Tensor:
        """Where the mask is 0, replaces the output by the one that predicts the image."""
        stepper, image, mask = self.stepper, self.options.image, self.options.mask
        assert image is not None and mask is not None
        target = stepper.launch(stepper.prepared.image_coefficients[position], image)
        out = target.lerp(out if out.dtype is target.dtype else out.to(target.dtype), mask)
        return self._constrain(out, target)

    def _constrain(self, x: Tensor, target: Tensor) -> Tensor:
        options = self.options
        if not self.model.project or options.mask is None:
            return x
        project = self._networks[0].project
        return constrain_to_target(x, target, options.mask, project, options.constraint_iterations)

    def _notify_observers(self, out: Tensor, extra: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns `out` and `extra`, copied if a callback could overwrite the network's output."""
        stepper, options = self.stepper, self.options
        position = stepper.position
        if options.trajectory:
            self.states.append(stepper.set_output_buffers(None)[None])
        if options.callback:
            out, extra = out.clone(), None if extra is None else extra.clone()
            x = unflatten_batch(options.layout, stepper.state.clone())
            x0 = unflatten_batch(options.layout, self.compute_x0(out))
            options.callback(StepInfo(position, stepper.level.time, x, x0))
        if options.progress:
            call_count = stepper.prepared.nfe
            self._progress_bar = update_progress_bar(self._progress_bar, position, call_count)
        return out, extra


def check_finite(x: Tensor, options: Options, result: object) -> None:
    """Raises SampleError with `result` if a sample is not finite. This synchronizes with a GPU."""
    if not is_eager() or x.is_meta or is_capturing(x.device) or kernels.all_finite(x):
        return
    if options.mask is not None:
        check_mask_range(options.mask)
    hint = "The network returned such values, or received them."
    if torch.float16 in (options.network_dtype, x.dtype):
        hint += (
            " float16 cannot hold values above 65504: if the state grows that large, "
            "use bfloat16 or float32."
        )
    problem = "came out non-finite (NaN or infinity)"
    raise make_sample_error(problem, find_non_finite_samples(x), options.key[1], result, hint)


def _call_on_copies(model: Model, network: BoundNetwork, x: Tensor, time: Tensor) -> Outputs:
    # The backward pass repeats this call, and the network may change its arguments.
    with model.enter_evaluation_mode():
        return network(x.clone(), time.clone())
