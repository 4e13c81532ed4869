"""Dicts of tensors, and samples on a subspace."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdekern as sk
from tests.support import PROCESSES, gaussian, natural_prediction

SHAPES = {"types": (4, 2), "positions": (4, 3, 2)}
FLAT = sk.GaussianMixture.random(8).model(sk.VP())
ATOMS, STD = torch.tensor([2, 5, 3, 4]), 0.5


def join_entries(parts):
    return torch.cat([parts["positions"].flatten(-2), parts["types"]], -1)


def split_entries(x):
    return {"types": x[..., 6:], "positions": x[..., :6].unflatten(-1, (3, 2))}


MODEL = replace(FLAT, net=lambda x, t: split_entries(FLAT.net(join_entries(x), t)))


@pytest.mark.parametrize("solver", ["unipc", "ddpm"])
@pytest.mark.parametrize("graph", [False, True])
def test_a_dict_is_sampled_as_its_flat_state(solver, graph):
    sampler, flat = (sk.Sampler(model, 5, solver, graph=graph) for model in (MODEL, FLAT))
    assert torch.equal(join_entries(sampler(SHAPES, seed=0)), flat((4, 8), seed=0))
    image, mask = torch.randn(4, 8), torch.arange(8) >= 6
    masks = {"types": torch.ones(()), "positions": torch.zeros(())}
    actual = sampler(image=split_entries(image), mask=masks, seed=0)
    assert torch.equal(join_entries(actual), flat(image=image, mask=mask, seed=0))


def test_dict_state_supports_stepping_edits_and_callbacks():
    runs, seen = [], []
    for model, shape in ((MODEL, SHAPES), (FLAT, (4, 8))):
        runs.append(
            sk.Sampler(model, 4).start(shape, seed=0, trajectory=True, callback=seen.append)
        )
    actual, flat = runs
    while not actual.done:
        actual.x["types"] = actual.x["types"] + 0.1
        flat.x[:, 6:] += 0.1
        out, expected = actual.predict(), flat.predict()
        assert torch.equal(join_entries(actual.x0(out)), flat.x0(expected))
        actual.step(out), flat.step(expected)
    assert torch.equal(join_entries(actual.x), flat.x) and torch.equal(
        join_entries(actual.states), flat.states
    )
    assert torch.equal(join_entries(seen[-2].x0), seen[-1].x0)


def test_dict_state_matches_flat_state_in_every_operation():
    x = torch.randn(4, 8)
    actual, flat = sk.log_likelihood(MODEL, split_entries(x)), sk.log_likelihood(FLAT, x)
    torch.testing.assert_close(
        (actual.log_prob, join_entries(actual.latent)), (flat.log_prob, flat.latent)
    )
    actual, flat = (
        sk.sample_with_log_prob(*pair, seed=0) for pair in ((MODEL, SHAPES), (FLAT, (4, 8)))
    )
    torch.testing.assert_close((actual.log_prob, join_entries(actual.x)), (flat.log_prob, flat.x))
    torch.testing.assert_close(join_entries(sk.invert(MODEL, split_entries(x))), sk.invert(FLAT, x))
    torch.testing.assert_close(MODEL.loss(split_entries(x), seed=0), FLAT.loss(x, seed=0))
    assert sk.check(MODEL, split_entries(sk.sample(FLAT, (256, 8), seed=0))).ok
    sampler = sk.Sampler(MODEL, 4, "ddpm")
    assert sampler.steer(SHAPES, lambda x: x["types"][:, 0], 6).x["types"].shape == (4, 6, 2)
    rollout = sampler.rollout(SHAPES)[[2, 0]]
    torch.testing.assert_close(sampler.log_prob(rollout), rollout.log_prob, atol=1e-3, rtol=0)
    quick = {"seed": 0, "passes": 3000, "progress": False}
    plan = sk.calibrate(MODEL, {name: shape[1:] for name, shape in SHAPES.items()}, 3, **quick)
    expected = sk.sample(FLAT, noise=x, solver=sk.calibrate(FLAT, (8,), 3, **quick))
    torch.testing.assert_close(
        join_entries(sk.sample(MODEL, noise=split_entries(x), solver=plan)), expected
    )


def center_and_pad(x, atoms):
    present = (torch.arange(x.shape[1]) < atoms[:, None])[..., None]
    return (x - (x * present).sum(1, keepdim=True) / atoms[:, None, None]) * present


def make_molecule_model(process, prediction=None):
    """A Gaussian on each subspace. The output has an arbitrary component outside it."""
    exact = gaussian(15, STD).model(process, prediction or natural_prediction(process))
    net = lambda x, t, atoms: exact.net(x, t) + (x - center_and_pad(x, atoms)).sin() + 1  # noqa: E731
    return replace(exact, net=net, project=center_and_pad)


def compute_exact_log_prob(x):
    dimensions = 3 * (ATOMS - 1)
    return (
        -(x.double().square().sum((1, 2)) / STD**2 + dimensions * math.log(math.tau * STD**2)) / 2
    )


@pytest.mark.parametrize("solver", sk.solvers.NAMED)
def test_states_stay_on_their_subspace(solver):
    atoms = ATOMS.repeat(50)
    model, steps = make_molecule_model(sk.VP()), None if "langevin" not in solver else 30
    x, states = sk.sample(
        model, (200, 5, 3), cond=atoms, solver=solver, steps=steps, trajectory=True
    )
    for state in (x, states[0], states[len(states) // 2]):
        torch.testing.assert_close(center_and_pad(state, atoms), state, atol=1e-5, rtol=0)
    plain = sk.sample(gaussian(15, STD).model(sk.VP()), (200, 15), solver=solver, steps=steps)
    assert float(x.square().sum() / (3 * (atoms - 1)).sum()) == pytest.approx(
        float(plain.var()), rel=0.15
    )


@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
@pytest.mark.parametrize("steps", [None, 100])
def test_the_density_is_that_on_the_subspace(process, steps):
    model, x = make_molecule_model(process), center_and_pad(STD * torch.randn(4, 5, 3), ATOMS)
    result = sk.log_likelihood(model, x, cond=ATOMS, steps=steps, batch_size=3)
    torch.testing.assert_close(result.log_prob, compute_exact_log_prob(x), atol=0.02, rtol=0)
    drawn = sk.sample_with_log_prob(model, (4, 5, 3), cond=ATOMS, steps=steps)
    torch.testing.assert_close(drawn.log_prob, compute_exact_log_prob(drawn.x), atol=0.02, rtol=0)


def test_a_rollout_has_the_density_on_the_subspace():
    sampler = sk.Sampler(make_molecule_model(sk.Flow()), 4, "flow_sde")
    rollout = sampler.rollout((4000, 5, 3), cond=ATOMS.repeat(1000), seed=0)
    plain = sk.Sampler(gaussian(1, STD).model(sk.Flow(), "velocity"), 4, "flow_sde")
    for_one = plain.rollout((100_000, 1), seed=0).log_prob.mean(0)
    actual = rollout.log_prob.view(1000, 4, 4).mean(0) / (3 * (ATOMS[:, None] - 1))
    torch.testing.assert_close(actual, for_one.expand(4, 4), atol=0.05, rtol=0)
    torch.testing.assert_close(sampler.log_prob(rollout), rollout.log_prob, atol=1e-3, rtol=0)


def test_plan_and_loss_use_the_subspace():
    model, noise = make_molecule_model(sk.VP()), torch.randn(4, 5, 3)
    plan = sk.calibrate(model, (5, 3), 3, cond=ATOMS, passes=3000, progress=False)
    x = sk.sample(model, noise=noise, cond=ATOMS, solver=plan)
    torch.testing.assert_close(x, STD * center_and_pad(noise, ATOMS), atol=0.02, rtol=0)
    moved = model.loss(x + 3, cond=ATOMS, seed=0)
    torch.testing.assert_close(moved, model.loss(x, cond=ATOMS, seed=0), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("shape", "project", "message"),
    [
        ({"a": (2, 3), "b": (3, 3)}, None, "one batch size"),
        ({}, None, "one batch size"),
        ((2, 3), lambda x: x - x[:, :1], "not an orthogonal projection"),
        ((2, 3), lambda x: x / 2, "not an orthogonal projection"),
        ((2, 3), lambda x: x[:, :2], "The result of project has shape"),
    ],
)
def test_bad_input_fails_before_any_network_call(shape, project, message):
    model = sk.Model(lambda *_: pytest.fail("the network was called"), sk.VP(), project=project)
    with pytest.raises(ValueError, match=message):
        sk.sample(model, shape)


def test_missing_output_entry_raises():
    with pytest.raises(ValueError, match=r"must be a dict of \['positions', 'types'\]"):
        sk.sample(replace(MODEL, net=lambda x, t: {"types": x["types"]}), SHAPES)


def test_project_may_modify_its_input_and_reuse_its_result():
    buffers = {}

    def project_in_place(x, atoms):
        result = buffers.setdefault(x.shape, torch.empty_like(x)).copy_(center_and_pad(x, atoms))
        x.fill_(math.nan)
        return result

    model, x0 = make_molecule_model(sk.VP()), torch.randn(4, 5, 3)
    results = [
        (sk.sample(m, (4, 5, 3), cond=ATOMS, seed=0), m.loss(x0, cond=ATOMS, seed=0), x0.clone())
        for m in (model, replace(model, project=project_in_place))
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@given(padded_size=st.sampled_from([5, 8, 10, 50, 128]), has_weight=st.booleans())
def test_loss_is_the_mean_over_the_subspace(padded_size, has_weight):
    model = sk.Model(lambda x, t, atoms: x.tanh(), sk.VP(), project=center_and_pad)
    x0, noise = torch.randn(2, 4, padded_size, 3, dtype=torch.float64)
    noisy = center_and_pad(sk.VP().add_noise(x0, 0.3, noise=noise), ATOMS)
    expected = center_and_pad(noisy.tanh() - noise, ATOMS).square().sum((1, 2)) / (3 * ATOMS - 3)
    options = {"time": 0.3, "weight": 1.0 if has_weight else None}
    for order in ([0, 1, 2, 3], [2, 0, 3, 1]):
        loss = model.loss(x0[order], cond=ATOMS[order], noise=noise[order], **options)
        torch.testing.assert_close(loss, expected[order])


def test_loss_counts_each_subspace_once_and_follows_a_modified_mask():
    mask, calls = torch.ones(40), []
    model = sk.Model(lambda x, t: 0 * x, sk.VP(), project=lambda x: calls.append(0) or x * mask)
    x0 = torch.ones(2, 40)
    for size in (40, 7, 0):
        mask.numpy()[size:] = 0
        model.loss(x0)
        calls.clear()
        assert model.loss(x0, noise=x0).tolist() == pytest.approx([min(size, 1)] * 2)
        assert len(calls) == 4


def test_projection_is_validated_for_each_conditioning():
    def center_over_padding(x, mask):
        return (x - x.mean(1, keepdim=True)) * mask

    model = sk.Model(lambda x, t, mask: x, sk.VP(), project=center_over_padding)
    sk.sample(model, (2, 3), cond=torch.ones(2, 3), steps=1)
    with pytest.raises(ValueError, match="not an orthogonal projection"):
        sk.sample(model, (2, 3), cond=torch.tensor([[1.0, 1, 0]]), steps=1)


def test_projection_across_samples_raises():
    model = sk.Model(lambda x, t: x, sk.VP(), project=lambda x: x - x.mean(0))
    with pytest.raises(ValueError, match="rows are not independent"):
        model.loss(torch.randn(5, 3))
