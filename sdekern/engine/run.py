"""`Run`: the public interface for taking one step at a time."""

import copy
from typing import Any, Generic, Self

import torch
from torch import Tensor

from .._util.torch_private import tree_map, tree_map_only
from ..kernels import pack_coefficients
from ..kernels.noise import Seed, Stream, draw_seed, make_noise_key, validate_integer
from ..model import copy_leaves, unflatten_batch
from ..processes import Level
from .editing import apply_edits, get_edited_state, replace_state
from .keywords import State
from .loop import SamplingLoop, check_finite
from .selection import SampleIndex, as_sample_index


class Run(Generic[State]):
    """A sampling run that takes one step at a time. `Sampler.start` returns it.

    Only `x` can be set. A run can be copied or pickled at any position.

    Example:
        ```python
        run = sampler.start((4, 8), seed=0)
        while not run.done:
            run.step(run.predict())
        samples = run.x
        ```
    """

    __slots__ = ("_loop",)  # so that assigning an option, which would have no effect, raises

    def __init__(self, loop: SamplingLoop) -> None:
        self._loop = loop

    @property
    def position(self) -> int:
        """The number of steps taken, with one step for each network call."""
        return self._loop.stepper.position

    @property
    def done(self) -> bool:
        """Whether all steps have been taken."""
        return self._loop.done

    @property
    def level(self) -> Level:
        """The noise level of the next network call: its `time`, `alpha` and `sigma`."""
        return self._loop.stepper.level

    @property
    def guided(self) -> bool:
        """Whether the next network call needs the unconditional output."""
        return self._loop.network.branch_count == 2

    @property
    def time(self) -> Tensor:
        """The time of the next network call, as a new tensor of shape (B,)."""
        x = self._loop.stepper.state
        dtype = torch.int64 if self._loop.model.integer_time else x.dtype
        return torch.full((len(x),), self.level.time, dtype=dtype, device=x.device)

    @property
    def input(self) -> State:
        """A copy of the state in the network's dtype."""
        loop = self._loop
        return self._unflatten(apply_edits(loop).to(loop.options.network_dtype, copy=True))

    @property
    def x(self) -> State:
        """The state, which can be edited in place or set. After the last step, it is the samples.

        Raises:
            SampleError: If the run is done and a sample is not finite.
        """
        loop = self._loop
        if loop.exposed_state is None:
            # Reading x under no_grad must not detach the state.
            with torch.set_grad_enabled(loop.stepper.state.requires_grad):
                flat_state = get_edited_state(loop).clone()
                x = self._unflatten(flat_state)
            if loop.done:
                check_finite(flat_state, loop.options, x)
            loop.exposed_state = x
        return loop.exposed_state

    @x.setter
    def x(self, value: State) -> None:
        loop = self._loop
        replace_state(loop, value)
        dtype = loop.options.result_dtype if loop.done else loop.stepper.state.dtype
        loop.exposed_state = tree_map(lambda leaf: leaf.to(dtype).contiguous(), value)

    @property
    def states(self) -> State:
        """The states so far, of shape (position + 1, *shape).

        Raises:
            ValueError: If the run was started without `trajectory=True`.
        """
        if not self._loop.options.trajectory:
            raise ValueError("run.states needs a run that was started with trajectory=True.")
        return self._unflatten(self._loop.gather_trajectory(get_edited_state(self._loop)))

    def predict(self) -> State:
        """Calls the network on the current state.

        Returns:
            The guided network output for `input` at `time`.

        Raises:
            ValueError: If the run is done.
        """
        loop = self._get_unfinished_loop()
        with (
            torch.set_grad_enabled(loop.should_record_gradients()),
            loop.model.enter_evaluation_mode(),
        ):
            return self._unflatten(loop.predict())

    def x0(self, out: State) -> State:
        """Converts a network output to the clean data that it predicts.

        Args:
            out: A guided network output for the current state.

        Returns:
            The predicted clean data, before any clipping.

        Raises:
            ValueError: If the run is done, or `out` does not have the shape of the state.
        """
        loop = self._get_unfinished_loop()
        return self._unflatten(loop.compute_x0(loop.validate_output(out)[0]))

    def step(self, out: State) -> None:
        """Takes one step.

        Args:
            out: The result of `predict`, or a guided network output that you computed.

        Raises:
            ValueError: If the run is done, or `out` does not have the shape of the state.
        """
        loop = self._get_unfinished_loop()
        with torch.set_grad_enabled(torch.is_grad_enabled() and loop.options.grad is not False):
            loop.apply_step(*loop.validate_output(out))

    def finish(self) -> State:
        """Takes the remaining steps.

        Returns:
            A copy of the samples. Unlike `x`, it is not checked for non-finite values.
        """
        loop = get_loop(self)
        loop.finish()
        with torch.set_grad_enabled(loop.should_record_gradients()):
            return self._unflatten(get_edited_state(loop).clone())

    def select(self, index: SampleIndex) -> None:
        """Keeps the given samples, with their solver history, conditions, seeds and trajectory.

        The first copy of a sample keeps its noise, and each further copy gets independent noise.

        Args:
            index: Batch indices, which may repeat, or a boolean mask or a slice.

        Raises:
            TypeError: If `index` has another type, or more than one dimension.
            IndexError: If `index` does not fit the batch size.
            ValueError: If the network's output for one sample depends on other samples.
        """
        loop = self._loop
        x = apply_edits(loop)
        positions = as_sample_index(index, len(x), x.device)
        loop.unguided_network.check_independence(x, "select")
        samples = loop.exposed_state if loop.done else None
        loop.select_samples(positions)
        loop.exposed_state = tree_map_only(Tensor, lambda leaf: leaf[positions], samples)

    def fork(self, seed: Seed = None) -> Self:
        """Copies the run, with another seed for its remaining noise.

        Args:
            seed: An integer or an integer tensor. None draws one from torch's global generator.

        Returns:
            The copy, which shares the network.

        Raises:
            ValueError: If `seed` is outside [0, 2⁶⁴), or does not fit the batch size.
        """
        x = self._loop.stepper.state
        valid_seed = copy_leaves(make_noise_key(seed, None, 0, len(x), x.device)[0])
        run = copy.copy(self)
        run._loop.set_noise(run._loop.seed_offsets, valid_seed)
        return run

    def rewind(self, position: int) -> None:
        """Adds noise by the forward process, up to the noise level of an earlier network call.

        The steps from there draw new noise.

        Args:
            position: The index of that call, from 0 to the current `position`.

        Raises:
            ValueError: If the solver reads earlier outputs at `position`, the plan is calibrated,
                or the run was started with `record=True`.
        """
        loop, stepper = self._loop, self._loop.stepper
        position = validate_integer("position", position, self.position + 1)
        if position == self.position:
            return
        state_weight, noise_weight = stepper.prepared.get_forward_weights(self.position, position)
        x = get_edited_state(loop).to(stepper.state.dtype)
        seed = None if loop.options.is_seeded else draw_seed()
        loop.set_noise(loop.seed_offsets.replace_all(x), seed)
        coefficients = pack_coefficients([(state_weight, 0.0, 0.0, noise_weight)], step=position)
        key = stepper.key and (stepper.key[0], stepper.key[1], Stream.FORWARD)
        stepper.restart(self.position, x)
        loop.restart(position, stepper.launch(coefficients, x, key=key))

    def __getstate__(self) -> tuple[None, dict[str, SamplingLoop]]:
        return None, {"_loop": copy.copy(get_loop(self))}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy steps independently, and shares the network."""
        return copy.copy(self)

    def _get_unfinished_loop(self) -> SamplingLoop:
        _ = self.level  # raises if the run is done
        return get_loop(self)

    def _unflatten(self, x: Tensor) -> State:
        return unflatten_batch(self._loop.options.layout, x)


def get_loop(run: Run[Any]) -> SamplingLoop:
    """Returns the run's internal loop, with all edits of `run.x` applied."""
    apply_edits(run._loop)
    return run._loop
