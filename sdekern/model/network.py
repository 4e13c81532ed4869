"""The bound network: the only code that evaluates a user's network."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import NamedTuple, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from .. import ops
from .._util.tensors import broadcast_per_sample, get_float64_device, is_capturing
from .._util.torch_private import get_direct_call, is_eager
from ..kernels.checks import check_like, check_tensor, validate_coefficients
from ..processes import DiscreteVP, Process, get_conversion
from .conditions import (
    Condition,
    broadcast_condition,
    join_conditions,
    select_samples,
    unpack_arguments,
)
from .evaluation_mode import EvaluationMode
from .graph_indices import may_index_batch
from .layout import flatten_batch, unflatten_batch
from .spec import NetworkSpec, Placement, UserFunction
from .subspace import get_dimension_counts, validate_projection

# The output, the unconditional output, and the variance channels.
Outputs = tuple[Tensor, Tensor | None, Tensor | None]
Result = TypeVar("Result")

_MIN_COUPLING = 1e-4  # relative; a smaller change of the output may be rounding


class _Branch(NamedTuple):
    """Consecutive samples of the network's input. Its output is projected with `subspace_cond`."""

    batch_size: int
    cond: Condition
    subspace_cond: Condition


class BoundNetwork:
    """A network bound to the conditioning of one batch. `Model.bind` constructs it.

    With `uncond`, the input contains the batch twice, the conditional half first. Both halves are
    in the subspace of `cond`. They share one call unless the conditioning indexes the batch.

    Attributes:
        model: The model's fields.
        batch_size: The number of samples.
        copies: The number of times that the input contains the batch: 2 with `uncond`, else 1.
        rows: The first size of the input.
    """

    def __init__(
        self,
        model: NetworkSpec,
        batch_size: int,
        cond: Condition = None,
        uncond: Condition = None,
        shared_leaves: Collection[Condition] = (),
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.model = model
        self.batch_size = batch_size
        self.branch_count = 1 if uncond is None else 2
        self.input_size = batch_size * self.branch_count
        self._conditions = cond, uncond
        self._shared_leaves = shared_leaves
        self._requested_placement = dtype, device
        self._cond = cond = broadcast_condition(cond, batch_size)
        branches = [_Branch(batch_size, cond, cond)]
        if uncond is not None:
            uncond = broadcast_condition(uncond, batch_size)
            if isinstance(cond, dict) and isinstance(uncond, dict):
                uncond = cond | uncond  # uncond needs only the entries that differ
            branches.append(_Branch(batch_size, uncond, cond))
            branches = self._merge_branches(branches, "cond and uncond", is_guidance=True)
        self._set_branches(branches)

    @staticmethod
    def concatenate(networks: Sequence["BoundNetwork"]) -> "BoundNetwork":
        """Returns a network on the concatenated inputs of `networks`, whose output is not split."""
        result = BoundNetwork(networks[0].model, sum(network.input_size for network in networks))
        branches = [branch for network in networks for branch in network._branches]
        if len(branches) == len(networks):
            branches = result._merge_branches(branches, "The runs' conditions", is_guidance=False)
        result._set_branches(branches)
        return result

    def __call__(self, x: Tensor, time: Tensor) -> Outputs:
        """Evaluates the network, which may modify or keep `x` and `time`."""
        shape = x.shape
        try:
            time = time.round().long() if self.model.integer_time else time
            if self._is_direct:
                output = self.model.net(x, time, *self._args, **self._kwargs)
            else:
                output = self._evaluate_branches(x, time)
        except (RuntimeError, IndexError) as error:
            self.diagnose_error(error)
            raise
        if self._has_one_output and type(output) is Tensor and output.shape == shape:
            return output, None, None
        return self.split(output, shape)

    @property
    def cond(self) -> Condition:
        """The conditioning of the first network call."""
        return self._branches[0].cond

    @property
    def placement(self) -> Placement:
        """The dtype of the state, the dtype of the network's input, and the device."""
        return self.model.get_placement(*self._requested_placement)

    def enter_evaluation_mode(self) -> EvaluationMode:
        """Returns a context manager for evaluation mode. Enter it once for many calls."""
        return self.model.enter_evaluation_mode()

    def select_samples(self, index: Tensor | slice) -> Self:
        """Returns the network bound to the conditioning of the samples at `index`."""
        shared = {id(leaf): leaf for leaf in self._shared_leaves}
        cond, uncond = (select_samples(c, index, self.batch_size, shared) for c in self._conditions)
        size = len(range(self.batch_size)[index] if isinstance(index, slice) else index)
        dtype, device = self._requested_placement
        leaves = list(shared.values())
        return type(self)(self.model, size, cond, uncond, leaves, dtype=dtype, device=device)

    def repeat(self, count: int) -> Self:
        """Returns the unguided network bound to `count` concatenated copies of the batch."""
        cond = join_conditions([self._cond] * count, [self.batch_size] * count, "Copies of cond")
        return type(self)(self.model, self.batch_size * count, cond)

    def compute_vjp(self, x: Tensor, time: Tensor, probes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the conditional output, and vᵀJ for each v in `probes` of shape (K, B, ...)."""
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            output = self(x.to(self.placement[1], copy=True), time.clone())[0]
        products = [
            torch.autograd.grad(output, x, probe, retain_graph=count < len(probes))[0]
            for count, probe in enumerate(probes.to(output.dtype), 1)
        ]
        return output.detach(), torch.stack(products)

    def get_probe_result(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Returns `compute()`, cached by `key` until the network's weights or variables change."""
        with self.enter_evaluation_mode():
            return self.model.probe_cache.get(key, self.model.net, compute)

    def project(self, x: Tensor) -> Tensor:
        """Projects a batch onto the subspace of `cond`. Returns `x` if there is no projection."""
        return self._project(x, self._cond)

    def dimensions(self, x: Tensor) -> Tensor:
        """Returns the dimension of each sample's subspace, as float64."""
        if self.model.project is None:
            return x.new_full((len(x),), x.shape[1:].numel(), dtype=torch.float64)
        return get_dimension_counts(self.project, x, self.model.probe_cache.dimension_counts)

    def check_projection(self, x: Tensor) -> None:
        """Raises unless `project` is an orthogonal projection of each sample of a batch like x."""
        if (
            not (self.model.project and is_eager() and x.numel())
            or x.is_meta
            or is_capturing(x.device)
        ):
            return
        validate = partial(validate_projection, self.project, x)
        if x.is_cpu:
            validate()
        else:  # validation synchronizes
            self.model.probe_cache.get(("projection", x.shape[1:]), self.model.project, validate)

    def couples_samples(self, x: Tensor) -> bool:
        """Returns whether, in a batch like `x`, one sample's output depends on another's input.

        It takes two network calls, and a third to rule out a random network if they differ.
        """
        process = self.model.process
        level = process.level_at(math.sqrt(math.prod(process.grid_range)))
        state_dtype, input_dtype, device = self.model.get_placement(x.dtype, x.device)
        shape = (self.input_size, *x.shape[1:])
        first, second = (ops.randn(shape, seed=seed, device=device) for seed in (0, 1))
        # The parity of the index's bits separates both adjacent and strided samples.
        is_fixed = torch.tensor(
            [n.bit_count() % 2 == 0 for n in range(self.input_size)], device=device
        )

        def evaluate(noise: Tensor) -> Tensor:
            time = torch.full((self.input_size,), level.time, dtype=state_dtype, device=device)
            output = self((2 * level.sigma * noise).to(input_dtype), time)[0]
            return output[is_fixed[: len(output)]].nan_to_num(0, 0, 0)

        with torch.no_grad(), self.enter_evaluation_mode():
            expected = evaluate(first)
            change = (
                evaluate(first.where(broadcast_per_sample(is_fixed, first), second)) - expected
            ).norm()
            tolerance = max(_MIN_COUPLING, torch.finfo(expected.dtype).eps) * expected.norm()
            return bool(change > tolerance and change > 4 * (evaluate(first) - expected).norm())

    def check_independence(self, x: Tensor, operation: str) -> None:
        """Raises if `cond` indexes the batch, so that `operation` cannot select or repeat samples.

        The network is probed once, and only if an integer tensor in `cond` resembles an index.
        """
        if self._cond is None or self.batch_size < 2:
            return
        if not is_eager() or x.is_meta or is_capturing(x.device):
            return
        signatures = self.model.probe_cache.label_signatures
        if not may_index_batch([self._cond], [self.batch_size], signatures):
            return
        if self.get_probe_result(("coupling", x.shape[1:]), partial(self.couples_samples, x)):
            raise ValueError(
                f"{operation} needs independent samples, but the rows of x are not independent: "
                "the network's output for one row depends on other rows, as for the nodes of a "
                "graph. Pad each graph to one sample of shape (nodes, features), and mask the "
                "padding with sk.Model(..., project=)."
            )

    def get_raw_call(self) -> tuple[UserFunction, tuple[Condition, ...], dict[str, Condition]]:
        """Returns (function, args, kwargs) for a loop that passes each output to `split`."""
        if self._is_direct:
            return get_direct_call(self.model.net), self._args, self._kwargs
        return self._evaluate_branches, (), {}

    def unwrap_output(self, output: object) -> Tensor:
        """Unwraps an output that is a dict or a diffusers object, without validating a tensor."""
        output = output if self.model.layout else getattr(output, "sample", output)
        return flatten_batch(self.model.layout, output, "The network's output")

    def split(self, output: object, shape: Sequence[int]) -> Outputs:
        """Validates the output for an input of `shape`, and separates its halves and channels."""
        tensor = self._validate_output(output, shape)
        variance = None
        if self.model.learned_variance:
            tensor, variance = tensor.chunk(2, dim=1)
        if self.branch_count == 1:
            return tensor, None, variance
        conditional, unconditional = tensor.tensor_split(2)
        return conditional, unconditional, None if variance is None else variance[: self.batch_size]

    def diagnose_error(self, error: Exception) -> None:
        """Raises a more specific error if the cause of the network's `error` is recognized."""
        message = str(error)
        if "indices" in message and "long" in message.lower() and not self.model.integer_time:
            raise TypeError(
                f"{error}\nIf the network uses t as an index, wrap it with "
                "sk.Model(..., integer_time=True), which passes t as int64."
            ) from error

    def _set_branches(self, branches: list[_Branch]) -> None:
        model = self.model
        self._branches = branches
        self._args, self._kwargs = unpack_arguments(branches[0].cond)
        self._is_direct = len(branches) == 1 and not (model.layout or model.project)
        self._has_one_output = self.branch_count == 1 and not model.learned_variance

    def _merge_branches(
        self, branches: list[_Branch], name: str, *, is_guidance: bool
    ) -> list[_Branch]:
        """Returns one branch for one network call, unless that would invalidate indices in cond."""
        sizes, conditions, subspace_conditions = zip(*branches, strict=True)
        # A trace cannot create the cache, and does not use it.
        signatures = self.model.probe_cache.label_signatures if is_eager() else set()
        is_indexed = may_index_batch(conditions, sizes, signatures, is_guidance=is_guidance)
        if is_indexed and not is_guidance:
            return branches
        cond = join_conditions(conditions, sizes, name, self._shared_leaves)  # also validates
        if is_indexed:
            return branches
        subspace_cond = None
        if self.model.project:
            subspace_cond = join_conditions(subspace_conditions, sizes, name, self._shared_leaves)
        return [_Branch(sum(sizes), cond, subspace_cond)]

    def _evaluate_branches(self, x: Tensor, time: Tensor) -> Tensor:
        if len(self._branches) == 1:
            return self._evaluate_branch(self._branches[0], x, time)
        sizes = [branch.batch_size for branch in self._branches]
        inputs = zip(self._branches, x.split(sizes), time.split(sizes), strict=True)
        # A network may modify its inputs, and may write each output over the previous one.
        outputs = [self._evaluate_branch(b, xs.clone(), ts.clone()).clone() for b, xs, ts in inputs]
        return torch.cat(outputs)

    def _evaluate_branch(self, branch: _Branch, x: Tensor, time: Tensor) -> Tensor:
        args, kwargs = unpack_arguments(branch.cond)
        shape = x.shape
        output = self.model.net(unflatten_batch(self.model.layout, x), time, *args, **kwargs)
        output = self._validate_output(self.unwrap_output(output), shape)
        return self._project(output, branch.subspace_cond)

    def _project(self, x: Tensor, cond: Condition) -> Tensor:
        project, layout = self.model.project, self.model.layout
        if project is None:
            return x
        args, kwargs = unpack_arguments(cond)
        # `project` may modify its input and reuse its result. A layout's conversions copy both.
        result = project(unflatten_batch(layout, x) if layout else x.clone(), *args, **kwargs)
        result = flatten_batch(layout, result, "The result of project")
        check_like("The result of project", result, "x", x)
        return result.to(x.dtype, copy=not layout)

    def _validate_output(self, output: object, shape: Sequence[int]) -> Tensor:
        tensor = cast(Tensor, getattr(output, "sample", output))  # diffusers wraps its outputs
        check_tensor("The network's output", tensor)
        has_variance = self.model.learned_variance
        expected = (shape[0], 2 * shape[1], *shape[2:]) if has_variance else shape
        if tensor.shape != expected:
            is_doubled = tensor.numel() == 2 * math.prod(shape) and not has_variance
            hint = " If it also predicts variance, set learned_variance=True." if is_doubled else ""
            raise ValueError(
                f"The network's output has shape {tuple(tensor.shape)} for an input of shape "
                f"{tuple(shape)}; expected {tuple(expected)}.{hint}"
            )
        return tensor


def validate_guidance_weight(
    uncond: Condition, guidance: float | Tensor, x: Tensor
) -> float | Tensor:
    """Returns the guidance weight as a float, or as a float64 tensor on the device of `x`."""
    if type(guidance) is not float or guidance != 1:
        _, (guidance,) = validate_coefficients(x, finite={"guidance": guidance})
        if uncond is None and (isinstance(guidance, Tensor) or guidance != 1):
            raise ValueError(
                "guidance needs uncond=, the conditioning of the unconditional branch; "
                "got uncond=None."
            )
    return guidance.to(get_float64_device(x)) if isinstance(guidance, Tensor) else guidance


def takes_integer_times(
    model: NetworkSpec, x: Tensor, cond: Condition = None, dtype: torch.dtype | None = None
) -> bool:
    """Returns whether the network has `integer_time`, or rounds t to an index itself.

    It takes two network calls at `x`, or three if the first two agree. `dtype` is the dtype of the
    network's input, if `x` does not determine it.
    """
    if model.integer_time or not isinstance(model.process, DiscreteVP):
        return model.integer_time
    network = BoundNetwork(model, len(x), cond)
    state_dtype, input_dtype, _ = model.get_placement(x.dtype, x.device)

    def evaluate(time: float) -> Tensor:
        times = torch.full((len(x),), time, dtype=state_dtype, device=x.device)
        return network(x.to(dtype or input_dtype, copy=True), times)[0].nan_to_num()

    with torch.no_grad(), network.enter_evaluation_mode():
        first = evaluate(0.1)
        # floor, round and ceil all map 0.1 and 0.4 to one index, and 1.4 to the next.
        next_time = min(1.4, model.process.time_range[1])
        return torch.equal(first, evaluate(0.4)) and not torch.equal(first, evaluate(next_time))


def interpolate_v(
    network: BoundNetwork, table: Tensor, x: Tensor, time: Tensor, dtype: torch.dtype
) -> Tensor:
    """Returns v at a fractional `time`, from network calls in `dtype` at the adjacent indices.

    It interpolates σ·v, the ODE's slope in log λ, which is nearly constant for both sharp and
    smooth data. Interpolating the output would err by several percent between the first indices.
    """
    lower_index = time.floor().clamp(max=table.shape[1] - 2)
    fraction = broadcast_per_sample(time - lower_index, x)
    slopes, sigmas = [], []
    for index in (lower_index, lower_index + 1):
        sigma, on_x, on_output = (
            broadcast_per_sample(row, x) for row in table[:, index.long()].to(x.dtype)
        )
        slopes.append(on_x * x + on_output * network(x.to(dtype, copy=True), index)[0])
        sigmas.append(sigma)
    sigma = sigmas[0] ** (1 - fraction) * sigmas[1] ** fraction
    return torch.lerp(slopes[0], slopes[1], fraction) / sigma


def build_slope_table(process: Process, prediction: str, device: torch.device) -> Tensor:
    """Returns, for each index, σ and the weights of σ·v on (x, network output)."""
    indices = np.arange(process.time_range[1] + 1)
    alpha, sigma = process.scales(indices)
    x0, eps = get_conversion(prediction, process, indices, alpha, sigma)
    on_x, on_output = (sigma * (alpha * eps[i] - sigma * x0[i]) for i in range(2))
    return torch.from_numpy(np.stack([sigma, on_x, on_output])).to(device)
