"""Models for the commands to load as tests.cli.models:NAME.

The jobs in version-*/ were made with `gaussian`, `held` and `labelled`, which must stay the same.
"""

import os
import signal
from dataclasses import replace

import torch

import sdekern as sk

SHAPE = (3, 4, 5)


class Gaussian(torch.nn.Module):
    """The exact network for N(0, std²) data. It rounds alike in every batch."""

    def __init__(self, std=0.5):
        super().__init__()
        self.std = torch.nn.Parameter(torch.tensor(std))

    def forward(self, x, t):
        sigma = t.view(-1, *[1] * (x.ndim - 1)).to(x.dtype)
        return sigma * x / (sigma * sigma + self.std * self.std)


def gaussian(std=0.5):
    return sk.Model(Gaussian(std), sk.VE(), shape=SHAPE)


def renamed():
    return gaussian()


def retrained():
    return gaussian(0.500001)


def wrapped(std=0.5):
    net = Gaussian(std)
    return replace(gaussian(), net=lambda x, t: net(x, t))


def wrapped_retrained():
    return wrapped(0.500001)


def recoded():
    model = gaussian()
    model.net.register_forward_hook(lambda net, inputs, out: 1.01 * out)
    return model


def other_process():
    return replace(gaussian(), process=sk.VE(sigma_max=40.0))


def grey():
    return replace(gaussian(), shape=(1, 4, 5))


def points():
    return replace(gaussian(), shape=(2,))


def shapeless():
    return replace(gaussian(), shape=None)


def dict_shaped():
    return replace(gaussian(), shape={"image": SHAPE, "pose": (2,)})


def zero_sized():
    return replace(gaussian(), shape=(3, 0, 5))


def large_scale():
    return sk.Model(Gaussian(300.0), sk.VE(sigma_max=30000.0), shape=SHAPE)


def flow():
    return sk.Model(lambda x, t: x.sin(), sk.Flow(), "x0", shape=(2,))


def linear_sde():
    process = sk.LinearSDE(lambda t: -1.0, lambda t: 0.5, (1e-3, 1.0))
    return sk.Model(lambda x, t: x / 2, process, shape=(2,))


def with_dropout():
    model = gaussian()
    model.net.dropout = torch.nn.Dropout(0.5)
    model.net.register_forward_hook(lambda net, inputs, out: net.dropout(out))
    return model


def _hooked(hook):
    """`gaussian`, with a hook on all calls but those on one sample, which take its fingerprint."""
    model = gaussian()
    model.net.register_forward_hook(lambda net, inputs, out: hook(out) if len(out) > 1 else out)
    return model


def second_is_nan():
    return _hooked(lambda out: out.index_fill(0, torch.tensor([1]), torch.nan))


def never_called():
    def raise_error(out):
        raise AssertionError("finished work was computed again")

    return _hooked(raise_error)


def out_of_memory():
    def raise_out_of_memory(out):
        raise torch.OutOfMemoryError("out of memory")

    return _hooked(raise_out_of_memory)


def _on_rank_1():
    return os.environ.get("RANK") == "1"


def raises_on_rank_1():
    return out_of_memory() if _on_rank_1() else gaussian()


def dies_on_rank_1():
    return _hooked(lambda out: os.kill(os.getpid(), signal.SIGKILL) if _on_rank_1() else out)


def unloadable_on_rank_1():
    if _on_rank_1():
        raise FileNotFoundError("no checkpoint here")
    return gaussian()


def retrained_on_rank_1():
    return retrained() if _on_rank_1() else gaussian()


UNRULY = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Dropout())


def unruly():
    return sk.Model(lambda x, t: UNRULY(x), sk.VP(), "v", shape=SHAPE)


class Holder:
    """A callable that is no module. On a VP process, the default grid has changed."""

    def __init__(self, std):
        self.net = Gaussian(std)

    def __call__(self, x, t):
        return self.net(x, t)


def held(std=0.5):
    return sk.Model(Holder(std), sk.VP(), shape=SHAPE)


class Labelled(Gaussian):
    """Three classes and the null class 3, which differ in their means."""

    def __init__(self):
        super().__init__(0.2)
        self.means = torch.nn.Embedding.from_pretrained(torch.tensor([[-0.5], [0.1], [0.5], [0]]))

    def forward(self, x, t, y):
        assert y.dtype == torch.int64 and y.shape == t.shape
        return super().forward(x - self.means(y).view(-1, 1, 1, 1), t)


def labelled():
    return replace(gaussian(), net=Labelled())


def optionally_labelled():
    net = Labelled()
    return replace(gaussian(), net=lambda x, t, y=None: net(x, t, t.long() * 0 if y is None else y))


def asserting_labels():
    net = Labelled()
    return replace(gaussian(), net=lambda x, t, y=None: net(x, t, y))


def ignoring_labels():
    net = Gaussian()
    return replace(gaussian(), net=lambda x, t, *_: net(x, t))


def captioned():
    return replace(gaussian(), net=lambda x, t, text, mask: x)
