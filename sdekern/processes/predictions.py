"""Converts between a network's output and (x0, ε) for each prediction type."""

from typing import NamedTuple

import numpy as np

from .base import Numbers, Process

PREDICTIONS = ("eps", "score", "x0", "v", "velocity")

WeightPair = tuple[Numbers, Numbers]


class Conversion(NamedTuple):
    """x0 and ε as weights on (x, network output)."""

    x0: WeightPair
    eps: WeightPair


def check_prediction(prediction: str) -> None:
    if prediction not in PREDICTIONS:
        raise ValueError(f"prediction must be one of {', '.join(PREDICTIONS)}, got {prediction!r}.")


def get_output_weights(prediction: str, alpha: Numbers, sigma: Numbers) -> WeightPair:
    """Returns the output as weights on (x0, ε), for every prediction type except "velocity"."""
    if prediction == "score":
        return 0.0, -1 / sigma
    return {"eps": (0.0, 1.0), "x0": (1.0, 0.0), "v": (-sigma, alpha)}[prediction]


def get_target_weights(
    prediction: str, process: Process, time: Numbers, *scales: Numbers
) -> WeightPair:
    """Returns the output as weights on (x0, ε). `scales` are α and σ at `time`."""
    return (
        process.rates(time) if prediction == "velocity" else get_output_weights(prediction, *scales)
    )


def solve_output(alpha: Numbers, sigma: Numbers, on_x0: Numbers, on_eps: Numbers) -> Conversion:
    """Solves x = α·x0 + σ·ε and output = on_x0·x0 + on_eps·ε for x0 and ε."""
    determinant = alpha * on_eps - sigma * on_x0
    if not (determinant if isinstance(determinant, float) else np.all(determinant)):
        raise ValueError(
            "At zero terminal SNR (α = 0) the sample is pure noise, so x0 cannot be recovered from "
            "an eps or score prediction. Use a network that predicts v, x0 or velocity, or a grid "
            "that starts below that level."
        )
    x0 = on_eps / determinant, -sigma / determinant
    return Conversion(x0, eps=(-on_x0 / determinant, alpha / determinant))


def get_conversion(
    prediction: str, process: Process, time: Numbers, *scales: Numbers
) -> Conversion:
    """Returns x0 and ε as weights on (x, network output). `scales` are α and σ at `time`."""
    alpha, sigma = scales
    return solve_output(alpha, sigma, *get_target_weights(prediction, process, time, *scales))
