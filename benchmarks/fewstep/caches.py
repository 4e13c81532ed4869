"""Baselines for plans: diffusers' step caches, and linear extrapolation of the output."""

import ast
import copy
import io
from contextlib import contextmanager, redirect_stdout
from functools import wraps
from itertools import count, product
from unittest.mock import patch

import torch
from diffusers import hooks
from diffusers.hooks.hooks import CacheContext, _set_cache_context


def iterate_settings(pipe, steps, run):
    """Yield each cache's name, its options and a function that applies it to a module.

    `run` calls the pipeline on the tuning prompts, to calibrate MagCache.
    """
    for threshold in (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 1.0):
        yield _make_setting("FirstBlockCache", hooks.apply_first_block_cache, threshold=threshold)
    stdout = io.StringIO()
    config = hooks.MagCacheConfig(calibrate=True, num_inference_steps=steps)
    with (
        redirect_stdout(stdout),
        enable_cache(pipe, lambda m: hooks.apply_mag_cache(m, config), steps),
    ):
        run()
    ratios = ast.literal_eval(stdout.getvalue().strip().splitlines()[-1])
    for threshold, skips, retention in product((0.1, 0.3, 1.0), (2, 3, 4, 6), (0.04, 0.1, 0.2)):
        options = {"threshold": threshold, "max_skip_steps": skips, "retention_ratio": retention}
        fixed = {"mag_ratios": ratios, "num_inference_steps": steps}
        yield _make_setting("MagCache", hooks.apply_mag_cache, fixed, **options)
    for threshold, skips, order in product((0.1, 0.2, 0.3, 0.45, 0.7, 1.2), (2, 3, 0), (0, 1)):
        options = {"threshold": threshold, "max_consecutive_cached": skips, "residual_order": order}
        fixed = {"raw_vision_callback": _get_frames, "power_exp": 2.0}  # the exponent for images
        yield _make_setting("SeaCache", hooks.apply_sea_cache, fixed, **options)
    for interval, first, order, lite in product((3, 4, 5, 7), (1, 2, 3), (1, 2), (True, False)):
        options = {"cache_interval": interval, "disable_cache_before_step": first}
        options |= {"max_order": order, "use_lite_mode": lite}
        fixed = {"taylor_factors_dtype": torch.float32}
        yield _make_setting("TaylorSeerCache", hooks.apply_taylorseer_cache, fixed, **options)
    for skips, max_timestep, weight in product((2, 4), (681, 1000), (0.0, 0.5)):
        options = {"spatial_attention_block_skip_range": skips}
        options["spatial_attention_timestep_skip_range"] = (-1, max_timestep)
        fixed = {"attention_weight_callback": lambda _, w=weight: w, "tensor_format": "BCHW"}
        # Its cache of the unconditional half needs the arguments of a video transformer.
        fixed["is_guidance_distilled"] = True
        yield _make_setting("FasterCache", hooks.apply_faster_cache, fixed, **options)


def _make_setting(name, apply, fixed=(), **options):
    config = getattr(hooks, f"{name}Config")
    return name, options, lambda module: apply(module, config(**dict(fixed), **options))


def _get_frames(module, args, kwargs):
    return list(kwargs["hidden_states"].unsqueeze(2))


@contextmanager
def enable_cache(pipe, apply, steps):
    """Enable a cache for one pipeline call, and set its step context, which SD3's pipeline omits.

    Yields a list that gets one item for each evaluation of the last block.
    """
    network = copy.deepcopy(pipe.transformer)
    step_counter = count()
    evaluations = []
    last_block = network.transformer_blocks[-1]
    forward = last_block.forward

    # The caches fail on the None that the last block returns for the prompt, which nothing reads.
    @wraps(forward)
    def forward_with_prompt(*args, **kwargs):
        return kwargs["encoder_hidden_states"], forward(*args, **kwargs)[1]

    last_block.forward = forward_with_prompt
    apply(network)

    def set_step_context(module, args, kwargs):
        time = float(kwargs["timestep"][0])
        _set_cache_context(
            module, CacheContext("cond", next(step_counter), steps, time, time / 1000)
        )

    network.register_forward_pre_hook(set_step_context, with_kwargs=True)
    last_block.attn.to_q.register_forward_hook(lambda *_: evaluations.append(1))
    with patch.object(pipe, "transformer", network):
        yield evaluations


@contextmanager
def enable_forecast(network, evaluated_steps):
    """For one pipeline call, extrapolate the last two outputs outside `evaluated_steps`."""
    forward = network.forward
    step_counter = count()
    history = []

    def forward_or_forecast(*args, **kwargs):
        if (step := next(step_counter)) in evaluated_steps:
            history.append((step, forward(*args, **kwargs)))
            return history[-1][1]
        old_step, old = history[max(len(history) - 2, 0)]
        new_step, new = history[-1]
        extrapolated = torch.lerp(old[0], new[0], (step - old_step) / max(new_step - old_step, 1))
        return type(new)([extrapolated]) if isinstance(new, tuple) else type(new)(extrapolated)

    with patch.object(network, "forward", forward_or_forecast):
        yield


def tune_evaluated_steps(loss, calls, steps, trials):
    """Return the `calls` steps of least `loss`, by a local search of at most `trials` evaluations.

    It starts from the best of four spacings. A move shifts one call, or it and all later ones.
    """
    losses = {}

    def compute_loss(candidate):
        valid = all(a < b for a, b in zip(candidate, [*candidate[1:], steps], strict=True))
        if valid and candidate not in losses and len(losses) < trials:
            losses[candidate] = loss(candidate)
        return losses.get(candidate, torch.inf)

    powers = (0.8, 1.0, 1.2, 1.5)
    starts = [tuple(round(steps * (n / calls) ** p) for n in range(calls)) for p in powers]
    best = min(starts, key=compute_loss)
    previous = None
    while best != previous:
        previous = best
        for single, first, shift in product((False, True), range(1, calls), (1, -1)):
            moves = range(first, first + 1 if single else calls)
            best = min(
                best, tuple(s + shift * (n in moves) for n, s in enumerate(best)), key=compute_loss
            )
    return best
