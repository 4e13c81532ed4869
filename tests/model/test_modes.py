"""A network left in training mode gives its evaluation-mode result, and its mode is restored."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import sdekern as sk


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)
        )

    def forward(self, x, t):
        return nn.functional.dropout(self.layers(x), 0.5, self.training) * t[:, None]


class Wrapper:
    __slots__ = ("_inner",)

    def __init__(self, net):
        self._inner = {"ema": [net]}

    @property
    def inner(self):
        return self._inner["ema"][0]

    def __call__(self, x, t):
        return self.denoise(x, t)

    def denoise(self, x, t):
        return self.inner(x, t)


class Unregistered(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.hidden = (net,)

    def forward(self, x, t):
        return self.hidden[0](x, t)


def wrap_in_global(net):
    names = {"settings": SimpleNamespace(net=net)}
    exec("def get(): return getattr(settings, 'net')\nnet = lambda x, t: get()(x, t)", names)
    return names["net"]


WRAPPERS = {
    "module": lambda net: net,
    "lambda": lambda net: lambda x, t: net(x, t),
    "default argument": lambda net: lambda x, t, inner=net: inner(x, t),
    "forward": lambda net: net.forward,
    "partial": lambda net: partial(lambda x, t, inner: inner(x, t), inner=net),
    "decorated": lambda net: torch.no_grad()(lambda x, t: net(x, t)),
    "object": Wrapper,
    "method": lambda net: Wrapper(net).denoise,
    "unregistered": Unregistered,
    "global": wrap_in_global,
    "compiled": lambda net: torch.compile(net, backend="eager"),
}


def draw_samples(net, **options):
    return sk.sample(sk.Model(net, sk.VP(), "v"), (4, 3), steps=4, seed=0, **options)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_training_mode_does_not_change_samples(wrap):
    net = Net()
    net.layers[0].eval()
    modes, frozen = [module.training for module in net.modules()], copy.deepcopy(net).eval()
    assert torch.equal(draw_samples(wrap(net)), draw_samples(frozen))
    assert [module.training for module in net.modules()] == modes
    torch.testing.assert_close(net.state_dict(), frozen.state_dict(), rtol=0, atol=0)


def test_stepping_and_checkpointing_use_evaluation_mode():
    net = Net()
    frozen = copy.deepcopy(net).eval()
    sampler, expected = sk.Sampler(sk.Model(net, sk.VP(), "v"), 4), draw_samples(frozen)
    stepped, batched = (sampler.start((4, 3), seed=0) for _ in range(2))
    while not stepped.done:
        stepped.step(stepped.predict())
        sk.advance([batched])
        assert net.training
    assert torch.equal(stepped.x, expected) and torch.equal(batched.x, expected)
    for module in (net, frozen):
        draw_samples(module, grad=True, checkpoint=True).sum().backward()
    assert torch.equal(net.layers[0].weight.grad, frozen.layers[0].weight.grad)
    torch.testing.assert_close(net.state_dict(), frozen.state_dict(), rtol=0, atol=0)


def test_modules_added_later_use_evaluation_mode():
    net = Net().eval()
    sampler = sk.Sampler(sk.Model(lambda x, t: net(x, t), sk.VP(), "v"), 4)
    sampler((4, 3))
    net.layers.append(nn.Dropout())
    assert torch.equal(sampler((4, 3), seed=0), sampler((4, 3), seed=0))
    net = Net()
    assert torch.equal(sampler((4, 3), seed=0), draw_samples(copy.deepcopy(net).eval()))


def test_modes_are_restored_after_an_error():
    net = Net()
    with pytest.raises(ZeroDivisionError):
        draw_samples(net, callback=lambda _: 1 / 0)
    assert all(module.training for module in net.modules())


def test_evaluation_mode_lasts_until_the_last_thread_exits():
    net, inside, ended = Net(), threading.Event(), threading.Event()
    expected = draw_samples(copy.deepcopy(net).eval())

    def wait_for_the_first(_):
        inside.set()
        assert ended.wait(30)

    with ThreadPoolExecutor(1) as pool:
        later = []

        def begin_the_second(info):
            if not info.call:
                later.append(pool.submit(draw_samples, net, callback=wait_for_the_first))
                assert inside.wait(30)

        first = draw_samples(net, callback=begin_the_second)
        ended.set()
        assert torch.equal(later[0].result(), expected) and torch.equal(first, expected)
    assert net.training


def test_unreferenced_module_is_not_a_root():
    trainer = SimpleNamespace(ema=Net(), online=Net())
    model = sk.Model(lambda x, t: trainer.ema(x, t), sk.VP())
    assert model.get_root_modules() == [trainer.ema]


def test_a_used_model_can_be_pickled():
    model = sk.Model(Net(), sk.VP(), "v")
    expected = sk.sample(model, (4, 3), steps=4, seed=0)
    assert torch.equal(
        sk.sample(pickle.loads(pickle.dumps(model)), (4, 3), steps=4, seed=0), expected
    )


def test_module_assigned_to_an_empty_variable_uses_evaluation_mode():
    online, averaged = Net().eval(), None
    sampler = sk.Sampler(sk.Model(lambda x, t: (averaged or online)(x, t), sk.VP(), "v"), 4)
    sampler((4, 3))
    averaged = Net()
    assert torch.equal(sampler((4, 3), seed=0), draw_samples(copy.deepcopy(averaged).eval()))
