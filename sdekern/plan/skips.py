"""Where a plan's calls are in a pipeline's own loop, and how that loop behaves."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class LoopStructure:
    """The behaviour of a denoising loop. A call that behaves differently is not covered.

    Attributes:
        step_count: The number of scheduler steps.
        restarts: The steps at which the conditioning, the guidance or the network changes. The
            denoiser must be evaluated there.
        varying_inputs: The network arguments that change at most steps, such as the timestep.
        max_guidance: The largest guidance weight that the scheduler's input showed, if any.
        overwrites_latents: Whether the pipeline replaces part of the latents, as in inpainting.
        adds_noise: Whether the scheduler's step draws noise.
        step_options: The numeric options of `scheduler.step` that are not at their defaults.
    """

    step_count: int
    restarts: tuple[int, ...] = ()
    varying_inputs: tuple[str, ...] = ()
    max_guidance: float | None = None
    overwrites_latents: bool = False
    adds_noise: bool = False
    step_options: Mapping[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class SkipSchedule:
    """The plan's call n is step `steps[n]` of the loop. The denoiser is skipped at all others."""

    steps: tuple[int, ...]
    loop: LoopStructure
