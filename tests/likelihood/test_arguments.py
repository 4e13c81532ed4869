"""An invalid argument raises an error that names it, before any network call."""

import inspect

import numpy as np
import pytest
import torch

import sdekern as sk
from sdekern.likelihood import LikelihoodSettings
from tests.support import gaussian

MODEL = sk.Model(pytest.fail, sk.VP())
X = torch.zeros(2, 3)
IMAGES = torch.zeros(2, 3, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (sk.log_likelihood, (MODEL, X)),
        (sk.sample_with_log_prob, (MODEL, (2, 3))),
        (sk.bits_per_dim, (MODEL, IMAGES)),
        (sk.Likelihood.__call__, (sk.Likelihood(MODEL), X)),
        (sk.Likelihood.sample, (sk.Likelihood(MODEL), (2, 3))),
    ],
)
def test_an_unknown_keyword_names_the_public_function(function, arguments):
    with pytest.raises(TypeError, match=rf"^{function.__qualname__}\(\) .* keyword argument 'sed'"):
        function(*arguments, sed=0)


def test_the_settings_are_the_keywords_of_likelihood():
    _, *parameters = inspect.signature(sk.Likelihood).parameters.values()
    assert {p.name: p.annotation for p in parameters} == LikelihoodSettings.__annotations__


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", X.numpy()),
        ("x", X[:, :0]),
        ("steps", 4.5),
        ("tolerance", "0.1"),
        ("tolerance", [0.1]),
        ("tolerance", np.ones(2)),
        ("probes", 1.5),
        ("probes", np.ones(2)),
        ("prior", 3),
        ("max_nfe", None),
        ("backend", "gpu"),
        ("seed", 0.5),
        ("ids", [0.5, 1]),
    ],
)
def test_log_likelihood_names_the_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=name.removesuffix("s")):
        sk.log_likelihood(MODEL, **{"x": X, name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("images", np.array([["a"]])),
        ("images", [[1]]),
        ("data_range", 1),
        ("data_range", (0, 1, 2)),
        ("levels", 2.5),
    ],
)
def test_bits_per_dim_names_the_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        sk.bits_per_dim(MODEL, **{"images": IMAGES, name: value})


def test_reversed_big_endian_images_are_accepted():
    model = gaussian(3).model(sk.VP())
    images = np.arange(6).reshape(2, 3)
    actual = sk.bits_per_dim(model, images.astype(">u2")[::-1], seed=0, steps=4)
    expected = sk.bits_per_dim(model, torch.from_numpy(images).flip(0), seed=0, steps=4)
    assert torch.equal(actual.bits_per_dim, expected.bits_per_dim)
