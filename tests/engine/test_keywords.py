"""The public signatures list their options, and errors name the function and the argument."""

import inspect
import pydoc

import numpy as np
import pytest
import torch

import sdekern as sk
from tests.support import gaussian

MODEL = gaussian(2).model(sk.VP())
SAMPLER = sk.Sampler(MODEL, 2, "ddpm")
X = torch.zeros(3, 2)
FUNCTIONS = {
    "sample": (sk.sample, MODEL, X.shape),
    "invert": (sk.invert, MODEL, X),
    "Sampler.__call__": (SAMPLER.__call__, X.shape),
    "Sampler.start": (SAMPLER.start, X.shape),
    "Sampler.rollout": (SAMPLER.rollout, X.shape),
    "Sampler.steer": (SAMPLER.steer, X.shape, lambda x: x[:, 0]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_misspelled_keyword_names_the_function(name):
    function, *arguments = FUNCTIONS[name]
    with pytest.raises(TypeError, match=rf"^{name}\(\) .* 'sed'. Did you mean 'seed'"):
        function(*arguments, sed=0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_help_describes_every_keyword_with_its_true_default(name):
    function, *arguments = FUNCTIONS[name]
    parameters = inspect.signature(function).parameters
    assert {"seed", "cond", "guidance"} <= parameters.keys()
    text = pydoc.plain(pydoc.render_doc(function))
    assert all(f"    {key}: " in text for key in parameters)
    defaults = {key: p.default for key, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    results = [function(*arguments, **options | {"seed": 0}) for options in (defaults, {})]
    torch.testing.assert_close(*[getattr(result, "x", result) for result in results])


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: SAMPLER(image=X, mask={"a": 1}), "mask"),
        (lambda: SAMPLER(image={"a": X}, mask={"a": "all"}), r"mask\['a'\]"),
        (lambda: SAMPLER(image={"a": X}, mask=X), "mask"),
        (lambda: SAMPLER(3, noise=X), "shape"),
        (lambda: SAMPLER(X.shape, callback=3), "callback"),
        (lambda: SAMPLER(X.shape, guidance_rescale=None), "guidance_rescale"),
        (lambda: SAMPLER(X.shape, uncond=X, guidance_interval=(None, 1)), "guidance_interval"),
        (lambda: SAMPLER(X.shape, steps=3), "steps"),
        (lambda: sk.Sampler(MODEL, strength="0.5"), "strength"),
        (lambda: SAMPLER.rollout(X.shape, grad=True), "grad"),
        (lambda: SAMPLER.steer(X.shape, lambda x: x[:, 0], noise=X), "noise"),
        (lambda: SAMPLER.steer(X.shape, lambda x: x[:, 0], 0), "particles"),
        (lambda: SAMPLER.steer(X.shape, lambda x: x[:, 0], tempering=print), "tempering"),
        (lambda: SAMPLER.steer(X.shape, None), "reward"),
        (lambda: SAMPLER.log_prob(SAMPLER.rollout(X.shape), predict=3), "predict"),
        (lambda: SAMPLER.start(X.shape).select({0, 1}), "index"),
        (lambda: SAMPLER.start(X.shape).select(None), "index"),
        (lambda: SAMPLER.start(X.shape).select([True, False]), "index"),
        (lambda: sk.advance(SAMPLER.start(X.shape)), "runs"),
        (lambda: sk.invert(MODEL, X, noise=X), "noise"),
    ],
)
def test_an_invalid_argument_is_named(call, name):
    with pytest.raises((TypeError, ValueError, IndexError), match=rf"(^|[ ']){name}[ ']"):
        call()


@pytest.mark.parametrize(
    "index",
    [np.arange(3)[::-1], np.array([2, 1, 0], np.uint32), slice(None, None, -1), range(2, -1, -1)],
)
def test_any_integer_sequence_selects_samples(index):
    run, rollout = SAMPLER.start(X.shape, seed=0), SAMPLER.rollout(X.shape, seed=0)
    run.select(index)
    assert torch.equal(run.finish(), rollout.x.flip(0))
    assert torch.equal(rollout[index].x, rollout.x.flip(0))
