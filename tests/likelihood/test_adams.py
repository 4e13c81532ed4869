"""The coefficients that csrc/likelihood/ writes, applied with numpy."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial import Polynomial

from sdekern.likelihood.control import Adams
from sdekern.likelihood.coordinates import Point

# The slope is the network's output.
IDENTITY_SLOPE = SimpleNamespace(start=0.0, compute_point=lambda u: Point(u, 1, 0, 1, 1, 0, 1))
step_sizes = st.floats(0.05, 1)


def integrate_slope(slope, steps):
    """`steps` are (step_size, accepted); a rejected call gets a slope that must have no effect."""
    adams, tensors = Adams(IDENTITY_SLOPE, 1, with_moments=False, with_trace=False), np.zeros(4)
    adams.advance_samples()
    position, target, accepted = 0.0, 0.0, True
    for step_size, next_accepted in [*steps, (0.0, False)]:
        out = slope(target) if accepted else 99.0
        position = target if accepted else position
        target = position + step_size
        adams.samples[["accepted", "next_step_size", "next_target"]] = (accepted, step_size, target)
        output_weights = adams.advance_samples()["updates"][0][0, 5:].reshape(4, -1)
        tensors, accepted = output_weights @ [tensors[0], out, 0, 0, *tensors[1:]], next_accepted
    return tensors[0], position


@given(st.lists(step_sizes, max_size=2), st.lists(st.tuples(step_sizes, st.booleans()), max_size=6))
def test_a_step_is_exact_for_polynomials_of_its_order(initial_steps, steps):
    initial_steps = [(step_size, True) for step_size in initial_steps]
    slope = Polynomial([0.3, -1.1, 0.7, 0.2][: 2 + len(initial_steps)])
    (first, start), (last, end) = (
        integrate_slope(slope, initial_steps),
        integrate_slope(slope, initial_steps + steps),
    )
    assert last - first == pytest.approx(slope.integ()(end) - slope.integ()(start), abs=1e-8)


def test_arrays_of_the_wrong_size_raise():
    wrong = SimpleNamespace(start=0.0, compute_point=lambda u: IDENTITY_SLOPE.compute_point(u[:2]))
    with pytest.raises(ValueError, match="one for each sample"):
        Adams(wrong, 3, with_moments=False, with_trace=False).advance_samples()
