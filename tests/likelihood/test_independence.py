"""Networks whose output for one row depends on other rows."""

import pytest
import torch

import sdekern as sk
from tests.support import MLP, gaussian

EXACT = gaussian(2).model(sk.VE()).net
GRAPH_INDEX = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2])


def pool_graphs(x, graph_index):
    is_same_graph = (graph_index[:, None] == graph_index).to(x.dtype)
    return is_same_graph @ x / is_same_graph.sum(1, keepdim=True)


@pytest.mark.parametrize(
    "mix_rows",
    [
        pool_graphs,
        lambda x, graph_index: 0.02 * pool_graphs(x, graph_index),
        lambda x, graph_index: pool_graphs(x, graph_index).detach(),
        lambda x, _: x.roll(4, 0),
        lambda x, _: x[[0]] * (torch.arange(8) == 7)[:, None],
        lambda x, _: torch.nn.functional.batch_norm(x, None, None, training=True),
    ],
    ids=["graphs", "weak", "detached", "stride 4", "one pair", "batch statistics"],
)
@pytest.mark.parametrize("options", [{}, {"steps": 8, "probes": 1, "autodiff": "jvp"}])
def test_dependent_rows_raise(mix_rows, options):
    model = sk.Model(lambda x, t, cond: EXACT(x + mix_rows(x, cond), t), sk.VE())
    with pytest.raises(ValueError, match="rows of x are not independent"):
        sk.log_likelihood(model, torch.randn(8, 2), cond=GRAPH_INDEX, **options)


def test_a_projection_across_rows_raises():
    def centre_graphs(x, graph_index):
        return x - pool_graphs(x, graph_index)

    model = sk.Model(lambda x, t, _: EXACT(x, t), sk.VE(), project=centre_graphs)
    with pytest.raises(ValueError, match="not independent"):
        sk.sample_with_log_prob(model, (8, 2), cond=GRAPH_INDEX)


def test_a_first_call_with_one_row_does_not_hide_the_dependence():
    model = sk.Model(lambda x, t: EXACT(x + x.mean(0), t), sk.VE())
    sk.log_likelihood(model, torch.randn(1, 2), steps=4)
    with pytest.raises(ValueError, match="not independent"):
        sk.log_likelihood(model, torch.randn(2, 2), steps=4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("batch_size", [2, 64])
def test_rounding_is_not_reported_as_dependence(dtype, batch_size):
    model = sk.Model(MLP(8).to(dtype), sk.VP(), "v")
    assert sk.log_likelihood(model, torch.randn(batch_size, 8), probes=1).log_prob.isfinite().all()


@pytest.mark.parametrize("reduce", [lambda t: t[0], torch.min, torch.max, torch.mean])
def test_a_network_that_uses_one_time_for_the_batch(reduce):
    mixture = sk.GaussianMixture.random(2)
    exact = mixture.model(sk.VE()).net
    x = mixture.sample(3).float()
    result = sk.log_likelihood(sk.Model(lambda x, t: exact(x, reduce(t).expand_as(t)), sk.VE()), x)
    expected = sk.log_likelihood(sk.Model(exact, sk.VE()), x)
    torch.testing.assert_close(result.log_prob, expected.log_prob, rtol=0, atol=1e-3)
    assert result.nfe == result.sample_nfe.sum()


def test_one_time_with_per_sample_data_needs_a_fixed_grid():
    shifts = torch.randn(3, 2)
    model = sk.Model(lambda x, t: EXACT(x - shifts[: len(x)], t[:1].expand_as(t)), sk.VE())
    with pytest.raises(ValueError, match="Pass steps="):
        sk.log_likelihood(model, shifts)
    expected = gaussian(2).log_prob(0 * shifts)
    actual = sk.log_likelihood(model, shifts, steps=40).log_prob
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.01)
