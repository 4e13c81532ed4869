"""The base class of the fused schedulers, and the argument checks that their steps share."""

import diffusers
import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from .launch import Generators, Noise, draw_noise_key
from .patches import apply_patches
from .tables import HostTables, Table, Timestep, on_host

FUSED_CLASS_BY_BASE: dict[type, type] = {}

AlphaCumprods = tuple[float, float]

_INDEX_TYPES = frozenset((int, torch.int32, torch.int64))


class FusedScheduler(diffusers.SchedulerMixin):
    """A fused scheduler lists this class first and the diffusers scheduler second as its bases.

    State stays in the attributes of the diffusers class, because pipelines edit them. Steps read
    `_internal_dict` directly, which saves a call of the `config` property.

    Attributes:
        kernel_noise: Generate noise inside the kernel. This is faster, and changes the image that
            a seed gives.
    """

    kernel_noise = False
    # The attribute that extends `alphas_cumprod` to negative timesteps.
    _final_alpha_attribute = "final_alpha_cumprod"
    # Shared until `set_timesteps` is called. That is safe: an entry is validated at each use.
    _host_tables = HostTables()

    def __init_subclass__(cls) -> None:
        if cls.__bases__[0] is FusedScheduler:
            FUSED_CLASS_BY_BASE[cls.__bases__[1]] = cls
            apply_patches(cls, cls.__bases__[1])

    def _prepare_tables(self) -> None:
        """Read the tables from the device now, so that no step has to synchronize."""
        # A new cache, because a shallow copy of this scheduler shares the old one.
        tables = self._host_tables = HostTables(vars(self).get("_host_tables", ()))
        names = ("timesteps", "sigmas", "alphas_cumprod", self._final_alpha_attribute)
        for name in vars(self).keys() & names:
            tables.get_table(name, getattr(self, name))

    def _count_calls(self, step_count: int) -> int:
        return self.order * (step_count - 1) + 1

    def _locate_step(
        self, timestep: Timestep, name: str = "sigmas", lookahead: int = 1
    ) -> tuple[Table, int]:
        """Return a table and the index of this step, which reads `lookahead` further entries."""
        if (index := self._step_index) is None:
            self._init_step_index(timestep)
            index = self._step_index
        values = self._host_tables.get_table(name, getattr(self, name)).values
        if index + lookahead >= len(values):
            raise make_finished_error(len(self.timesteps))
        return values, index

    def _get_alpha_cumprods(self, time: float, other_time: float) -> AlphaCumprods:
        """Return `alphas_cumprod` at two timesteps, of which the second may be negative."""
        tables = self._host_tables
        final_value = 1.0
        if type(other_time) is not int or other_time < 0:
            name = self._final_alpha_attribute
            final_value = tables.get_table(name, getattr(self, name)).values[0]
        table = tables.get_table("alphas_cumprod", self.alphas_cumprod).values
        return on_host(_index_table, 2)(table, time, other_time, final_value)

    def _draw_noise(self, like: Tensor, dtype: torch.dtype, generator: Generators) -> Noise:
        """Return the noise that diffusers would draw, or a key if the kernel generates it."""
        if self.kernel_noise:
            return draw_noise_key(generator, like)
        if like.is_cpu and (generator is None or type(generator) is torch.Generator):
            return torch.randn(like.shape, dtype=dtype, generator=generator, device=like.device)
        return randn_tensor(like.shape, generator=generator, device=like.device, dtype=dtype)


def _index_table(table: Table, time: float, other_time: float, final_value: float) -> AlphaCumprods:
    if not (0 <= time < len(table) and other_time < len(table)) or time % 1:
        raise ValueError(
            f"timestep must be an integer from 0 to {len(table) - 1}, got {time}. "
            "Pass an entry of scheduler.timesteps."
        )
    return table[int(time)], final_value if other_time < 0 else table[int(other_time)]


def check_timesteps_set(attribute: object) -> None:
    if attribute is None:
        raise ValueError("This scheduler has no timesteps yet: call set_timesteps before step.")


def make_finished_error(step_count: int) -> ValueError:
    return ValueError(
        f"All {step_count} planned steps have been taken: call set_timesteps to start another run."
    )


def reject_loop_index(timestep: Timestep) -> None:
    if getattr(timestep, "dtype", type(timestep)) in _INDEX_TYPES and isinstance(
        timestep, (int, torch.IntTensor, torch.LongTensor)
    ):
        raise ValueError(
            f"timestep must be an entry of scheduler.timesteps, got the integer {timestep}, "
            "which looks like a loop index."
        )
