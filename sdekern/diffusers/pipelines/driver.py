"""Calls a pipeline many times, cheaply, and observes each step of its scheduler.

A pipeline cannot be entered in mid-run. To reach a later step, it is run from the start with its
networks stubbed: they return zeros at no cost, while all that the pipeline does itself, such as
blending in a mask or ending a ControlNet's window, happens as in a real run.
"""

import hashlib
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any, NoReturn

import diffusers
import torch
from torch import Tensor

from ..._util import tree_map_only
from ..._util.torch_private import MODULE_CALL, get_module_call, tree_flatten, tree_unflatten
from ...calibration.example_order import ExampleOrder
from ...model.evaluation_mode import EvaluationMode
from .accelerator import Accelerator
from .call import Pipeline, get_denoisers, get_modules
from .examples import Examples
from .hooks import use_accelerator
from .schedule import Scheduler

# The arguments of `scheduler.step` by name.
StepArguments = dict[str, Any]
# Gets a step's index and its arguments. A tensor that it returns replaces the step's result.
StepCallback = Callable[[int, StepArguments], Tensor | None]

_PROGRESS_BAR = "_progress_bar_config"


class _StopLoop(BaseException):
    """Leaves a pipeline's loop, past any `except Exception`."""


class Driver:
    """It calls a shallow copy, so the user's pipeline keeps its scheduler and its attributes.

    Attributes:
        networks: The modules that were called between two steps, and those named as denoisers.
        step_count: The steps that the current or last call has taken.
    """

    def __init__(self, pipe: Pipeline, examples: Examples, seed: int) -> None:
        self.pipe: Pipeline = object.__new__(type(pipe))
        self.pipe.__dict__.update(vars(pipe))
        self.networks = get_denoisers(pipe)
        self.step_count = 0
        self.examples = examples
        self.order = ExampleOrder([], seed)
        self._seed = seed
        self._stubbable: set[str] = set()
        self._is_stubbed = False
        self._is_between_steps = False
        self._zero_outputs: dict[Hashable, object] = {}
        self._encodings_by_batch: dict[Hashable, dict[Hashable, Any]] = {}
        self._encodings: dict[Hashable, Any] = {}
        self._encoder_calls = Counter[str]()

    @contextmanager
    def attach_hooks(self) -> Iterator[None]:
        """Changes the modules, which the user's pipeline shares, until the block ends."""
        pipe, modules = self.pipe, get_modules(self.pipe)
        with ExitStack() as stack:

            def override(owner: object, name: str, value: object) -> None:
                stack.enter_context(_override_attribute(owner, name, value))

            stack.callback(self._offload_modules)
            stack.enter_context(EvaluationMode(list(modules.values())))
            for name, module in modules.items():
                override(
                    module, MODULE_CALL, partial(self._call_module, name, get_module_call(module))
                )
            encoders = {"encode_prompt": pipe, "encode_image": pipe, "encode": modules.get("vae")}
            for name, owner in encoders.items():
                if hasattr(owner, name):
                    override(owner, name, partial(self._encode, name, getattr(owner, name)))
            for name, component in vars(pipe).items():
                if isinstance(component, diffusers.SchedulerMixin) and name != "scheduler":
                    override(component, "step", partial(_reject_step, name))
            # In a modular pipeline, each loop block has its own progress bar.
            owners = [pipe, *filter(None, [vars(pipe).get("_blocks")])]
            for owner in owners:
                owners += vars(owner).get("sub_blocks", {}).values()
                override(owner, _PROGRESS_BAR, {"disable": True})
            yield

    def call_pipeline(
        self,
        scheduler: Scheduler,
        steps: int,
        trajectory_ids: range,
        callback: StepCallback,
        *,
        stubbed_steps: float = 0,
        stop: int | None = None,
        accelerator: Accelerator | None = None,
        overrides: Mapping[str, object] | None = None,
    ) -> Tensor:
        """Returns the result of the last step.

        Args:
            scheduler: Replaces the pipeline's.
            steps: The pipeline's `num_inference_steps`.
            trajectory_ids: They determine the examples and the noise of the batch.
            callback: Is called before each step.
            stubbed_steps: The number of steps at the start that call no network.
            stop: The number of steps after which the call is abandoned.
            accelerator: Replaces the one that the user has attached, if any.
            overrides: Pipeline arguments that replace the examples'.
        """
        signature = inspect.signature(type(scheduler).step.__get__(scheduler))
        latents = torch.empty(0)

        @wraps(type(scheduler).step.__get__(scheduler))
        def observe_step(*args: Any, **kwargs: Any) -> Any:
            nonlocal latents
            # A network under CUDA graphs writes each output over its last.
            bound = signature.bind(*args, **kwargs).arguments
            arguments = tree_map_only(Tensor, Tensor.clone, bound)
            sample = arguments["sample"]
            if self.step_count and sample.shape[1:] != latents.shape[1:]:
                _reject_step("scheduler for a tensor of another shape")
            # DiT's pipeline steps both branches of guidance, and continues with the first.
            copies = 1 + (len(sample) == 2 * len(trajectory_ids) and torch.equal(*sample.chunk(2)))
            for name in ("sample", "model_output") if copies == 2 else ():
                arguments[name] = arguments[name][: len(trajectory_ids)]
            replacement = callback(self.step_count, arguments)
            result = type(scheduler).step(scheduler, *args, **kwargs)
            latents = result[0].chunk(copies)[0]
            self.step_count += 1
            if self.step_count == stop:
                raise _StopLoop
            self._is_stubbed = self.step_count < stubbed_steps
            self._is_between_steps = self.step_count < min(steps, len(scheduler.timesteps))
            if replacement is None:
                return result
            replacement = torch.cat([replacement] * copies)
            return (replacement,) if type(result) is tuple else type(result)(replacement)

        indices = self.order.get_indices(trajectory_ids)
        # A pipeline encodes the negative prompt only at some guidance scales.
        batch_key = (*indices, trajectory_ids.start % self.examples.scale_count)
        if overrides or batch_key not in self._encodings_by_batch:
            # With CPU offloading, the last call left its network on the device.
            self._offload_modules()
        self._encodings = {} if overrides else self._encodings_by_batch.setdefault(batch_key, {})
        self._encoder_calls.clear()
        self.step_count = 0
        self._is_stubbed = stubbed_steps > 0
        self._is_between_steps = False
        scheduler.step = observe_step
        self.pipe.__dict__["scheduler"] = scheduler
        generators = list(map(self._create_generator, trajectory_ids))
        arguments = self.examples.arguments(indices, trajectory_ids.start) | dict(overrides or {})
        arguments["num_inference_steps"] = steps
        arguments["generator"] = generators if len(generators) > 1 else generators[0]
        with use_accelerator(self.pipe, accelerator), suppress(_StopLoop), torch.no_grad():
            self.pipe(**arguments)
        return latents

    def _offload_modules(self) -> None:
        if hasattr(self.pipe, "maybe_free_model_hooks"):
            self.pipe.maybe_free_model_hooks()

    def _create_generator(self, trajectory_id: int) -> torch.Generator:
        """Its seed is a hash, so that the seeds that people choose give unseen noise."""
        digest = hashlib.sha256(f"calibration {self._seed} {trajectory_id}".encode()).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest[:8]))

    def _call_module(
        self, name: str, call: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        if self._is_between_steps:
            self.networks[name] = getattr(self.pipe, name)
            self._stubbable.add(name)
        if name not in self._stubbable:
            return call(*args, **kwargs)
        shapes = [getattr(leaf, "shape", None) for leaf in tree_flatten((args, kwargs))[0]]
        key = (name, len(args), *kwargs, *shapes)
        if self._is_stubbed and key in self._zero_outputs:
            return tree_map_only(Tensor, Tensor.contiguous, self._zero_outputs[key])
        result = call(*args, **kwargs)
        if key not in self._zero_outputs:
            zeros = tree_map_only(Tensor, lambda x: x.new_zeros(()).expand_as(x), result)
            self._zero_outputs[key] = zeros
        return result

    def _encode(
        self, name: str, encode: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """Before the first step, the nth call for the same batch has the same result."""
        if self.step_count:
            return encode(*args, **kwargs)
        self._encoder_calls[name] += 1
        key = (name, self._encoder_calls[name])
        if key not in self._encodings:
            leaves, structure = tree_flatten(encode(*args, **kwargs))
            stored = [
                (x.to("cpu", copy=True), x.device) if isinstance(x, Tensor) else (x, None)
                for x in leaves
            ]
            self._encodings[key] = stored, structure
        stored, structure = self._encodings[key]
        leaves = [x.to(device, copy=True) if device else x for x, device in stored]
        return tree_unflatten(leaves, structure)


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    original = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = value
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(original)


def _reject_step(name: str, *_: object, **__: object) -> NoReturn:
    raise ValueError(f"it also steps its {name}, so it denoises several latents")
