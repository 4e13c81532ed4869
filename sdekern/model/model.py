"""`Model`: a network with the process that it was trained on."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.noise import Ids, Seed
from ..processes.base import Times
from .conditions import Condition
from .layout import Batch, Layout, flatten_batch
from .loss import LossWeight, compute_loss
from .network import BoundNetwork
from .spec import NetworkSpec


@dataclass(frozen=True, eq=False)
class Model(NetworkSpec):
    """A network with the process that it was trained on.

    Args:
        net: The network, called as `net(x, t, *cond)`. `t` has shape (B,), and is float32, or
            float64 if the samples are.
        process: The forward process, such as `sk.VP()`.
        prediction: What `net` returns: "eps", "score", "x0", "v" (α·ε - σ·x0) or "velocity"
            (dx/dt).
        shape: The shape of one sample, without the batch. The command line requires it.
        dtype: The dtype of the network's input. Defaults to that of a module's parameters.
        device: The device of the network's input. Defaults to that of a module's parameters.
        learned_variance: Whether `net` returns twice the channels, of which the second half are
            variance fractions.
        integer_time: Whether `net` takes `t` as int64. It is then called only at the indices of a
            `DiscreteVP`.
        clip: The bound to which sampling clamps each predicted x0, unless the solver sets its own.
        threshold: Dynamic thresholding of each predicted x0, as an alternative to `clip`.
        project: An orthogonal projection onto the subspace that contains the samples, called as
            `project(x, *cond)`.
        layout: For internal use: the layout of a dict of tensors.

    Raises:
        TypeError: If `net` or `project` is not callable, or `process` is not a process.
        ValueError: If `prediction` is unknown, or two options are incompatible.

    Example:
        ```python
        model = sk.Model(lambda x, sigma: x / (1 + sigma[:, None] ** 2), sk.VE(), "x0")
        x = sk.sample(model, (16, 2), seed=0)
        ```
    """

    def bind(
        self,
        batch_size: int,
        cond: Condition = None,
        uncond: Condition = None,
        shared_leaves: Collection[Condition] = (),
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> BoundNetwork:
        """Returns the network bound to one batch's conditioning. For internal use."""
        return BoundNetwork(
            self, batch_size, cond, uncond, shared_leaves, dtype=dtype, device=device
        )

    def loss(
        self,
        x0: Batch,
        *,
        cond: Condition = None,
        time: Times | None = None,
        weight: LossWeight | None = None,
        noise: Batch | None = None,
        seed: Seed = None,
        ids: Ids = None,
    ) -> Tensor:
        """Computes the denoising score matching loss in the model's prediction type.

        Args:
            x0: A batch of clean data, as a tensor or a dict of tensors.
            cond: The network's conditioning.
            time: One time, or one for each sample. By default the times are drawn uniformly, in
                log σ if the process is variance exploding.
            weight: One weight, one for each sample, or a function of the tensor of times. The
                default is 1/(a² + b²) for the target a·x0 + b·ε.
            noise: ε, shaped like `x0`. By default it is drawn from `seed` and `ids`.
            seed: The seed of the times and the noise. By default it is drawn from torch's
                generator.
            ids: The id of each sample. Defaults to 0, 1, 2 and so on.

        Returns:
            Each sample's weighted mean squared error, of shape (B,). With `project`, the mean is
            over the dimensions of the sample's subspace.

        Raises:
            TypeError: If an argument has the wrong type.
            ValueError: If a shape does not match `x0`, or the target is undefined at `time`.

        Example:
            ```python
            model.loss(x0, cond=labels).mean().backward()
            ```
        """
        model, x0 = self.flatten(x0, "x0")
        if noise is not None:
            noise = flatten_batch(model.layout, noise, "noise")
        return compute_loss(model, x0, cond, time, weight, noise, seed, ids)

    def with_layout(self, layout: Layout | None) -> Self:
        """Returns this model for flat states, if its network takes dicts with `layout`."""
        if layout is None:
            return self
        if is_dynamo_compiling():
            return replace(self, layout=layout)
        cache = vars(self).setdefault("_flat_models", {})
        return cache.get(layout) or cache.setdefault(layout, replace(self, layout=layout))

    def flatten(self, x: Batch, name: str = "x") -> tuple[Self, Tensor]:
        """Returns the model for flat states, and the argument `name` as one tensor."""
        layout = Layout.from_batch(x, name)[0] if isinstance(x, dict) else None
        return self.with_layout(layout), flatten_batch(layout, x, name)


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be an sk.Model, got {type(model).__name__}; "
            "wrap a network with sk.Model(net, process)."
        )
