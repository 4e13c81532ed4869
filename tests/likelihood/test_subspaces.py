"""Dimensions and log densities on the subspace of a projection."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sdekern as sk
from sdekern.model.dimensions import count_dimensions

STD = 0.5


def centre(x, dim=1):
    return x - x.mean(dim, keepdim=True)


def centre_present(x, atom_counts):
    is_present = (torch.arange(x.shape[1]) < atom_counts[:, None])[..., None]
    return (x - (x * is_present).sum(1, keepdim=True) / atom_counts[:, None, None]) * is_present


def filter_frequencies(x):
    """Keep frequencies 0 to 99, which span 199 dimensions. Every matrix entry is non-zero."""
    return torch.fft.irfft(torch.fft.rfft(x)[:, :100], x.shape[1])


def make_gaussian_model(project, prediction="x0", variance=STD**2):
    def net(x, t, *cond):
        sigma = t.view(-1, *[1] * (x.ndim - 1))
        return x * (variance if prediction == "x0" else sigma) / (variance + sigma**2)

    return sk.Model(net, sk.VE(0.002, 400), prediction, project=project)


def compute_log_density(x, dimensions, variance=STD**2):
    variance = torch.as_tensor(variance).expand(x.shape[1:]) + 0.002**2
    quadratic = (x.double() ** 2 / variance).flatten(1).sum(1)
    return -(quadratic + dimensions * (math.tau * variance).log().mean()) / 2


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([1, 2, 3, 5, 7, 8, 16, 32, 35]), min_size=3, max_size=3),
    st.sets(st.integers(1, 3), min_size=1),
)
def test_centring_along_any_axes_has_the_exact_dimension(shape, axes):
    x = torch.empty(1, *shape)
    mean_count = x.numel() // math.prod(x.shape[axis] for axis in axes)
    assert count_dimensions(lambda x: centre(x, tuple(axes)), x) == x.numel() - mean_count


@pytest.mark.parametrize("stride", [1, 5, 7 * 11, 1024, 5 * 7 * 11 * 13])
def test_one_constraint_is_counted_at_any_stride(stride):
    def tie_elements(x):
        x[:, [3, 3 + stride]] = x[:, [3, 3 + stride]].mean(1, keepdim=True)
        return x

    assert count_dimensions(tie_elements, torch.empty(1, 8192)) == 8191


def test_a_dense_projection_has_the_exact_dimension():
    assert count_dimensions(filter_frequencies, torch.empty(2, 2048)).tolist() == [199, 199]


def test_the_call_count_of_a_sparse_projection_is_independent_of_the_size():
    calls = []
    x = torch.empty(1, 3, 256, 256)
    assert count_dimensions(lambda x: calls.append(1) or centre(x), x) == 2 * 256 * 256
    assert len(calls) < 50


@pytest.mark.parametrize("prediction", ["x0", "eps"])
@pytest.mark.parametrize("options", [{}, {"steps": 60}, {"probes": 2, "hold_probes": True}])
def test_centred_channels_give_the_closed_form(prediction, options):
    x = centre(STD * torch.randn(2, 3, 32, 32))
    result = sk.log_likelihood(make_gaussian_model(centre, prediction), x, seed=0, **options)
    assert result.dimensions.tolist() == [2048, 2048]
    # One dimension more or less would be 5 nats. Integration errs by 0.0005 for each.
    assert ((result.log_prob - compute_log_density(x, 2048)).abs() < 2 * result.stderr).all()
    assert result.stderr.max() < 1.2


def test_each_padded_sample_has_its_own_dimension():
    atom_counts = torch.tensor([1, 2, 64, 128])
    dimensions = 3 * (atom_counts - 1)
    model = make_gaussian_model(centre_present)
    result = sk.sample_with_log_prob(model, (4, 128, 3), cond=atom_counts, seed=0, probes=1)
    expected = compute_log_density(result.x, dimensions)
    torch.testing.assert_close(result.log_prob, expected, rtol=0.002, atol=0.02)
    result = sk.log_likelihood(model, result.x, cond=atom_counts, seed=0, batch_size=3)
    assert torch.equal(result.dimensions, dimensions)
    torch.testing.assert_close(result.log_prob, expected, rtol=0.002, atol=0.02)


def test_probes_stay_unbiased_with_unequal_eigenvalues():
    variance = torch.tensor([0.1, 0.3, 1.0, 3.0]) ** 2
    x = centre(variance.sqrt() * torch.randn(400, 3, 4))
    result = sk.log_likelihood(make_gaussian_model(centre, variance=variance), x, seed=0, probes=1)
    error = result.log_prob - compute_log_density(x, 8, variance)
    assert error.mean().abs() < 3 * error.std() / len(x) ** 0.5
    # For a nearly diagonal Jacobian with unequal entries, stderr is an upper bound.
    assert 0.8 < result.stderr.square().mean().sqrt() / error.std() < 2.5


def test_the_gradient_under_probes_is_the_score():
    x = centre(STD * torch.randn(2, 3, 4)).requires_grad_()
    model = make_gaussian_model(centre)
    result = sk.log_likelihood(model, x, seed=0, probes=1, steps=40, checkpoint=True)
    (gradient,) = torch.autograd.grad(result.log_prob.sum(), x)
    torch.testing.assert_close(gradient, -x.detach() / STD**2, rtol=0, atol=0.05)


@pytest.mark.parametrize("probes", ["exact", 1])
def test_in_place_functions_change_neither_the_input_nor_the_result(probes):
    model = make_gaussian_model(centre)

    def overwrite_arguments(x, t):
        out = model.net(x.clone(), t.clone())
        x.mul_(0)
        t.zero_()
        return out

    def centre_in_place(x):
        return x.sub_(x.mean(1, keepdim=True))

    def compute_prior(z):
        return -z.div_(400).square().flatten(1).sum(1)

    x = torch.randn(3, 4, 2)
    original = x.clone()
    in_place = sk.Model(overwrite_arguments, model.process, "x0", project=centre_in_place)
    actual = sk.log_likelihood(in_place, x, seed=0, probes=probes, prior=compute_prior)
    assert torch.equal(x, original)
    expected = sk.log_likelihood(
        model, x, seed=0, probes=probes, prior=lambda z: compute_prior(z.clone())
    )
    assert actual.autodiff == "vjp"
    torch.testing.assert_close(
        (actual.log_prob, actual.latent), (expected.log_prob, expected.latent)
    )


def test_an_elementwise_prior_on_a_subspace_raises():
    with pytest.raises(ValueError, match=r"prior=Normal.*subspace"):
        prior = torch.distributions.Normal(0, 400)
        sk.log_likelihood(make_gaussian_model(centre), torch.zeros(1, 3), prior=prior)


def test_padding_does_not_change_bits_per_dim():
    images = torch.randint(256, (2, 1, 4, 4), dtype=torch.uint8)
    padded = torch.cat([images, 0 * images], 1)
    model = make_gaussian_model(lambda x: x * torch.tensor([1.0, 0.0])[:, None, None])
    actual = sk.bits_per_dim(model, padded, seed=0)
    expected = sk.bits_per_dim(make_gaussian_model(None), images, seed=0)
    torch.testing.assert_close(actual.bits_per_dim, expected.bits_per_dim, rtol=0, atol=1e-3)
