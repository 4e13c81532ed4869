import pickle

import pytest
import torch

import sdekern as sk
from tests.support import MLP, PROCESSES, gaussian

MIXTURE = sk.GaussianMixture.random(3, spread=0.5)
MODEL = MIXTURE.model(sk.VP())


def conditional(x, t, cond, scale=1.0):
    return scale * torch.tanh(x - cond) * t[:, None].to(x.dtype)


@pytest.mark.parametrize("solver", ["ddpm", "unipc", sk.solvers.Heun(churn=5, clip=2.0)])
def test_back_ends_agree(target, solver):
    model = sk.Model(conditional, sk.VP(), "v")
    options = {"shape": (3, 37), "steps": 5, "solver": solver, "seed": 1, "guidance": 2.0}
    labels = {"cond": torch.randn(3, 37), "uncond": torch.zeros(1, 37)}
    expected = sk.sample(model, backend="torch", **options, **labels)
    labels = {name: label.to(target.device) for name, label in labels.items()}
    x = sk.sample(model, backend=target.backend, device=target.device, **options, **labels)
    torch.testing.assert_close(x.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_ids_determine_the_samples(device):
    sampler = sk.Sampler(sk.Model(lambda x, t: x / 2, sk.VP(), "v", device=device), 5, "ddpm")
    whole = sampler((50, 3), seed=3)
    assert whole.device == device
    assert torch.equal(sampler((2, 3), seed=3, ids=[7, 41]), whole[[7, 41]])
    z = sk.ops.randn((50, 3), seed=3, stream="initial", device=device)
    assert torch.equal(sampler(noise=z, seed=3), whole)
    assert not torch.equal(sampler((50, 3), seed=4), whole)


def test_the_global_generator_advances_only_if_a_seed_is_needed():
    before = torch.get_rng_state()
    sk.sample(MODEL, noise=torch.ones(2, 3))
    first = sk.sample(MODEL, (2, 3), seed=0)
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(sk.sample(MODEL, (2, 3)), first)


@pytest.mark.parametrize("guidance", [3.0, torch.tensor(3.0), torch.tensor([0.0, 1.0, 2.5, 7.0])])
@pytest.mark.parametrize("rescale", [0.0, 0.7])
@pytest.mark.parametrize(
    "wrap", [lambda c: c, lambda c: (c, 1.0), lambda c: {"cond": c, "scale": 1.0}]
)
def test_guidance_in_one_batched_call(guidance, rescale, wrap):
    cond, uncond, z, batches = torch.randn(4, 6), torch.zeros(1, 6), torch.randn(4, 6), []

    def reference_net(x, t):
        out, plain = conditional(x, t, cond), conditional(x, t, uncond)
        guided = plain + torch.as_tensor(guidance).reshape(-1, 1) * (out - plain)
        return torch.lerp(guided, guided * (out.std(1) / guided.std(1))[:, None], rescale)

    def counted(x, *args, **kwargs):
        batches.append(len(x))
        return conditional(x, *args, **kwargs)

    options = {"cond": wrap(cond), "uncond": wrap(uncond), "guidance_rescale": rescale}
    x = sk.sample(sk.Model(counted, sk.VP(), "v"), noise=z, steps=6, guidance=guidance, **options)
    expected = sk.sample(sk.Model(reference_net, sk.VP(), "v"), noise=z, steps=6)
    torch.testing.assert_close(x, expected, rtol=1e-4, atol=1e-4)
    assert batches == [8] * 6


@pytest.mark.parametrize("solver", sk.solvers.NAMED)
def test_the_network_may_keep_change_or_reuse_tensors(solver):
    saved, buffer, z = [], torch.empty(2, 3), torch.randn(2, 3)

    def overwriting_net(x, t):
        buffer.copy_(MODEL.net(x, t))
        saved.append(x.fill_(len(saved)))
        t.zero_()
        return buffer

    options, original = {"noise": z, "steps": 4, "solver": solver, "seed": 0}, z.clone()
    assert torch.equal(
        sk.sample(sk.Model(overwriting_net, sk.VP()), **options), sk.sample(MODEL, **options)
    )
    assert all((x == n).all() for n, x in enumerate(saved)) and torch.equal(z, original)


@pytest.mark.parametrize("solver", ["ddpm", "unipc", "heun"])
@pytest.mark.parametrize("shape", [(3, 2), (5, 1000), (2, 10_000)])
@pytest.mark.parametrize("transposed_call", [0, 4, 8])
def test_an_output_in_another_layout_may_come_at_any_call(solver, shape, transposed_call):
    calls = []

    def net(x, t):
        calls.append(None)
        out = x.sin() * t[:, None]
        return out.T.contiguous().T if len(calls) - 1 == transposed_call else out

    sampler = sk.Sampler(sk.Model(net, sk.VP(), "v"), 9, solver)
    mixed = sampler(shape, seed=0)
    assert len(calls) == sampler.plan.nfe
    assert torch.equal(mixed, sampler(shape, seed=0))


def test_interleaved_runs_equal_solo_runs():
    sampler, inner = sk.Sampler(MODEL, 6, "dpmpp_2m_sde"), []
    outer = sampler((2, 3), seed=0, callback=lambda _: inner.append(sampler((2, 3), seed=1)))
    assert torch.equal(outer, sampler((2, 3), seed=0))
    assert len(inner) == 6 and all(torch.equal(x, sampler((2, 3), seed=1)) for x in inner)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_state_keeps_its_precision_for_any_network_dtype(dtype):
    seen = set()

    def net(x, t):
        seen.add((x.dtype, t.dtype))
        return gaussian().model(sk.VP()).net(x.to(t.dtype), t).to(dtype)

    options = {"shape": (64, 1), "steps": 1000, "solver": "ddim", "seed": 0}
    x = sk.sample(sk.Model(net, sk.VP(), dtype=dtype), **options)
    state = torch.promote_types(dtype, torch.float32)
    assert seen == {(dtype, state)} and x.dtype == state
    expected = sk.sample(gaussian().model(sk.VP()), **options)
    assert (x - expected).norm() < 0.004 * expected.norm()


def test_module_parameters_determine_the_input_dtype():
    net = MLP()
    model = sk.Model(net, sk.VP(), "v")
    net.bfloat16()
    x = sk.sample(model, (2, 3), steps=3)
    assert x.dtype == torch.float32 and not x.requires_grad


def test_callback_trajectory_and_progress(capsys):
    seen = []
    x, states = sk.sample(
        MODEL,
        (2, 3),
        steps=4,
        solver="ddim",
        seed=0,
        callback=seen.append,
        trajectory=True,
        progress=True,
    )
    assert states.shape == (5, 2, 3) and torch.equal(states[-1], x)
    assert [info.time for info in seen] == [1, 0.75, 0.5, 0.25]
    assert torch.equal(torch.stack([info.x for info in seen]), states[:-1])
    torch.testing.assert_close(seen[-1].x0, x)
    assert "/4" in capsys.readouterr().err


def test_empty_batch():
    assert sk.sample(MODEL, (0, 3)).shape == (0, 3)


def test_starting_from_an_image():
    image, z = torch.randn(2, 4, 3)
    x, states = sk.sample(
        MODEL, noise=z, image=image, strength=0.3, steps=10, solver="ddim", trajectory=True
    )
    assert len(states) == 4
    torch.testing.assert_close(states[0], sk.VP().add_noise(image, 0.3, noise=z))
    torch.testing.assert_close(
        x, sk.sample(MODEL, noise=states[0], solver="ddim", grid=[0.3, 0.2, 0.1])
    )


@pytest.mark.parametrize("solver", ["ddpm", "dpmpp_2m_sde"])
def test_inpainting_keeps_the_masked_elements_and_correlates_with_them(solver):
    pair = sk.GaussianMixture([[0.0, 0.0]], [[[1, 0.99], [0.99, 1]]]).model(sk.VP())
    image, mask = torch.tensor([1.5, 0.0]).expand(500, 2), torch.tensor([False, True])
    x = sk.sample(pair, image=image, mask=mask, steps=100, solver=solver, seed=0)
    assert (x[:, 0] == 1.5).all() and x[:, 1].mean() > 1.2


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
@pytest.mark.parametrize("solver", ["ddim", "heun", "dpmpp_2m", "dpmpp_3m", "unipc", "ipndm"])
def test_inversion_reconstructs_the_input(process, solver):
    model, x = MIXTURE.model(process, "v"), MIXTURE.sample(200)
    z = sk.invert(model, x, steps=150, solver=solver)
    error = (sk.sample(model, noise=z, steps=150, solver=solver) - x).abs().mean()
    assert error < (0.04 if solver == "ddim" else 2e-3)
    assert z.std() == pytest.approx(1, abs=0.1)


def test_a_nan_raises_sample_error_and_affects_no_other_sample():
    def net(x, t):
        return MODEL.net(x, t).index_fill(0, torch.tensor([1]), torch.nan)

    with pytest.raises(sk.SampleError, match=r"Sample 1 \(id 8\) came out non-finite") as caught:
        sk.sample(
            sk.Model(net, sk.VP()), (3, 3), seed=0, ids=[7, 8, 9], solver=sk.solvers.DDPM(clip=2)
        )
    error = pickle.loads(pickle.dumps(caught.value))
    expected = sk.sample(MODEL, (3, 3), seed=0, ids=[7, 8, 9], solver=sk.solvers.DDPM(clip=2))
    assert error.ids == [8] and torch.equal(error.result[::2], expected[::2])


def test_float16_at_large_sigma():
    def sample(sigma_max):
        exact = gaussian().model(sk.VE(sigma_max=sigma_max))
        model = sk.Model(lambda x, t: exact.net(x.float(), t).half(), exact.process, "eps")
        return sk.sample(model, noise=torch.randn(500, 1).half(), steps=60, solver="ddim")

    assert sample(5000).dtype == torch.float16 and sample(5000).std() == pytest.approx(
        0.5, abs=0.08
    )
    with pytest.raises(sk.SampleError, match="float16 cannot hold"):
        sample(1e5)


def never_called(x, t):
    raise AssertionError("the network was called")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must lie between 1"),
        ({"steps": 10**9}, "steps must lie between 1"),
        ({"steps": 2.5}, "steps must be an integer"),
        ({"solver": "rk4"}, "Unknown solver 'rk4'"),
        ({"grid": "cosine"}, "Unknown grid"),
        ({"grid": []}, "list of 1 to"),
        ({"grid": [0.0]}, "at least one time with noise"),
        ({"grid": [900, 600]}, "between 0 and 1, got 900"),
        ({"grid": [1, float("nan")]}, "got nan"),
        ({"grid": [0.2, 0.9], "solver": "ddpm"}, "rises from 0.2 to 0.9"),
        ({"grid": [1, 0.5], "steps": 3}, "grid lists 2"),
        ({"shape": None}, "Pass a shape"),
        ({"shape": (-1, 3)}, "size in shape"),
        ({"shape": torch.zeros(2, 3)}, "shape must be a tuple"),
        ({"noise": torch.zeros(3, 3)}, "noise has shape"),
        ({"noise": torch.zeros(2, 3).long()}, "noise must be float"),
        ({"ids": [1]}, "each of the 2 samples"),
        ({"guidance": 3.0}, "needs uncond"),
        ({"uncond": torch.zeros(2)}, "same arguments"),
        ({"cond": torch.zeros(2, 4), "uncond": torch.zeros(2, 5)}, "agree in shape"),
        ({"cond": "a", "uncond": "b"}, "differ only in tensors"),
        ({"strength": 0.5}, "needs it"),
        ({"image": torch.zeros(2, 3)}, "goes with strength"),
        ({"image": torch.zeros(2, 3), "mask": torch.ones(2)}, "does not broadcast"),
        ({"image": torch.zeros(2, 3), "mask": torch.full((3,), 255)}, "between 0"),
        ({"solver": sk.Sampler(MIXTURE.model(sk.VE())).plan}, "VE"),
    ],
)
def test_invalid_options_raise_before_any_call(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sk.sample(sk.Model(never_called, sk.VP()), **{"shape": (2, 3)} | options)


def test_a_stochastic_solver_cannot_invert():
    with pytest.raises(ValueError, match="rising noise"):
        sk.invert(sk.Model(never_called, sk.VP()), torch.zeros(2, 3), solver="ddpm")


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (lambda x, t: x[:, :1], r"shape \(2, 1\) for an input of shape \(2, 3\)"),
        (lambda x, t: x.repeat(1, 2), "learned_variance=True"),
        (lambda x, t: (x,), "must be a torch.Tensor, got tuple"),
        (lambda x, t: x.long(), "must be float32"),
    ],
)
def test_invalid_network_outputs_raise(net, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sk.sample(sk.Model(net, sk.VP()), (2, 3))
