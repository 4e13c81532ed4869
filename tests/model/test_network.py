"""The bound network: guidance on subspaces and graphs, sample selection, VJPs and probing."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdekern as sk
from sdekern.model import BoundNetwork
from tests.support import MLP

GRAPH_IDS = torch.tensor([0, 0, 0, 1, 1, 2])
EDGES = torch.tensor([[0, 1, 2, 3, 4], [1, 2, 0, 4, 3]])


def denoise(x, sigma, mean):
    return mean + (x - mean) / (1 + sigma[:, None] ** 2)


def pool_graphs(values, graph_ids):
    is_same_graph = (graph_ids[:, None] == graph_ids).to(values.dtype)
    return is_same_graph @ values / is_same_graph.sum(1, keepdim=True)


def pool_edges(values, edges):
    return torch.zeros_like(values).index_add(0, edges[1], values[edges[0]])


def make_graph_model(pool):
    def net(x, t, target, graph):
        graph = getattr(graph, "batch", graph)
        return denoise(x, t, pool(target + x.tanh(), torch.as_tensor(graph)))

    return sk.Model(net, sk.VE(), "x0")


def guide_by_two_calls(model, cond, uncond, weight):
    def net(x, t):
        return torch.lerp(model.net(x, t, **cond | uncond), model.net(x, t, **cond), weight)

    return sk.Model(net, model.process, model.prediction)


@pytest.mark.parametrize(
    ("pool", "graph"),
    [
        (pool_graphs, GRAPH_IDS),
        (pool_graphs, GRAPH_IDS.int()),
        (pool_graphs, GRAPH_IDS.numpy()),
        (pool_graphs, torch.tensor([7, 3, 7, 3, 9, 9])),
        (pool_graphs, torch.zeros(6, dtype=torch.int64)),
        (pool_graphs, SimpleNamespace(batch=GRAPH_IDS)),
        (pool_edges, EDGES),
    ],
)
@pytest.mark.parametrize("is_stepped", [False, True])
def test_guidance_keeps_the_graphs_of_its_halves_apart(pool, graph, is_stepped):
    model = make_graph_model(pool)
    cond, uncond = {"target": torch.randn(6, 2), "graph": graph}, {"target": torch.zeros(6, 2)}
    expected = sk.sample(guide_by_two_calls(model, cond, uncond, 2.5), (6, 2), steps=5, seed=0)
    options = {"cond": cond, "uncond": uncond, "guidance": 2.5, "seed": 0}
    sampler = sk.Sampler(model, 5)
    x = sampler.start((6, 2), **options).finish() if is_stepped else sampler((6, 2), **options)
    torch.testing.assert_close(x, expected, atol=1e-4, rtol=1e-4)


def test_guidance_on_labels_takes_one_call():
    sizes = []
    model = sk.Model(lambda x, t, label: sizes.append(len(x)) or x * label[:, None], sk.VP())
    model.bind(6, GRAPH_IDS, torch.tensor([3]))(torch.ones(12, 2), torch.ones(12))
    assert sizes == [12]


@pytest.mark.parametrize(
    ("pool", "graphs"),
    [(pool_graphs, (GRAPH_IDS, GRAPH_IDS.flip(0))), (pool_edges, (EDGES, EDGES[:, :3]))],
)
def test_concatenated_networks_keep_their_graphs_apart(pool, graphs):
    model = make_graph_model(pool)
    networks = [model.bind(6, (torch.randn(6, 2), graph)) for graph in graphs]
    x, time = torch.randn(12, 2), torch.rand(12)
    expected = [
        n(*inputs)[0] for n, *inputs in zip(networks, x.chunk(2), time.chunk(2), strict=True)
    ]
    torch.testing.assert_close(BoundNetwork.concatenate(networks)(x, time)[0], torch.cat(expected))


def test_coupled_samples_raise_and_labels_do_not():
    x = torch.randn(6, 2)
    for pool, graph in ((pool_graphs, GRAPH_IDS), (pool_edges, EDGES)):
        with pytest.raises(ValueError, match="rows of x are not independent"):
            sk.check(make_graph_model(pool), x, cond=(x, graph))
    for net in (lambda x, t, label: x * label[:, None], lambda x, t, label: torch.randn_like(x)):
        assert not sk.Model(net, sk.VP()).bind(6, GRAPH_IDS).couples_samples(x)


@pytest.mark.parametrize("is_concatenated", [False, True])
def test_both_halves_of_guidance_are_in_the_subspace_of_cond(is_concatenated):
    model = sk.Model(
        lambda x, t, mean, mask: denoise(x, t, mean), sk.VE(), "x0", project=lambda x, _, m: x * m
    )
    mask, mean = torch.tensor([[1.0, 1, 0], [1, 0, 0]]), torch.ones(2, 3)
    options = {"cond": (mean, mask), "guidance": 3.0, "seed": 0}
    if is_concatenated:
        network = BoundNetwork.concatenate([model.bind(2, (mean, mask), (mean, 0 * mask))] * 2)
        assert torch.equal(network(torch.ones(8, 3), torch.ones(8))[0], mask.repeat(4, 1))
    x = sk.sample(model, (2, 3), uncond=(0 * mean, 0 * mask), **options)
    assert torch.equal(x, sk.sample(model, (2, 3), uncond=(0 * mean, mask), **options))
    torch.testing.assert_close(x, sk.sample(model, (2, 3), cond=(3 * mean, mask), seed=0))


@given(index=st.lists(st.integers(0, 3), min_size=1, max_size=5))
def test_selection_keeps_a_shared_leaf_whose_length_becomes_the_batch_size(index):
    table, labels = torch.randn(len(index) + 4 * (len(index) in (1, 4)), 2), torch.randn(4, 2)
    model = sk.Model(add_table, sk.VP())
    network = model.bind(4, (labels, table), (-labels, table)).select_samples(torch.tensor(index))
    network = pickle.loads(pickle.dumps(network)).select_samples(slice(1))
    conditional, unconditional, _ = network(torch.zeros(2, 2), torch.zeros(2))
    torch.testing.assert_close(conditional[0], labels[index[0]] + table.sum(0))
    torch.testing.assert_close(unconditional[0], table.sum(0) - labels[index[0]])


def add_table(x, t, label, table):
    return x + label + table.sum(0)


def test_vjp_matches_the_closed_form():
    matrix, x, probes = torch.randn(3, 3), torch.randn(4, 3), torch.randn(2, 4, 3)
    network = sk.Model(lambda x, t: x.sin_() @ matrix, sk.VP()).bind(4)
    with torch.no_grad():
        output, products = network.compute_vjp(x, torch.ones(4), probes)
    torch.testing.assert_close((output, products), (x.sin() @ matrix, probes @ matrix.T * x.cos()))


def test_probe_result_is_recomputed_after_a_weight_or_variable_changes():
    net, settings, results = MLP(), {"scale": 1.0}, iter(range(10))
    model = sk.Model(lambda x, t: settings["scale"] * net(x, t), sk.VP())

    def get_result():
        return model.bind(2).get_probe_result("key", results.__next__)

    assert [get_result(), get_result()] == [0, 0]
    settings["scale"] = 2.0
    assert [get_result(), get_result()] == [1, 1]
    with torch.no_grad():
        net.layers[-1].weight.mul_(2)
    assert [get_result(), get_result()] == [2, 2]


def test_labels_that_resemble_a_batch_vector_are_probed_once():
    calls = []
    model = sk.Model(lambda x, t, label: calls.append(t) or x * label[:, None], sk.VP())
    for labels in (GRAPH_IDS, GRAPH_IDS.flip(0), 0 * GRAPH_IDS):
        model.bind(6, labels).check_independence(torch.ones(6, 2), "select")
    assert len(calls) == 2


def test_advance_matches_separate_runs_on_graphs_and_steer_raises():
    sampler = sk.Sampler(make_graph_model(pool_graphs), 3, "ddpm")
    requests = [{"cond": (torch.randn(6, 2), GRAPH_IDS), "seed": seed} for seed in range(2)]
    runs = [sampler.start((6, 2), **request) for request in requests]
    while not runs[0].done:
        sk.advance(runs)
    for run, request in zip(runs, requests, strict=True):
        torch.testing.assert_close(run.x, sampler((6, 2), **request))
    with pytest.raises(ValueError, match="not independent"):
        sampler.steer((6, 2), lambda x: x[:, 0], 4, **requests[0])
