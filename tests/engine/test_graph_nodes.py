"""Batches whose rows are the nodes of graphs, with the batch vector as `cond`."""

import pytest
import torch

import sdekern as sk

BATCH = torch.tensor([0, 0, 0, 1, 1])
SHAPE = (5, 2)


def pooling_net(x, t, batch):
    sums = x.new_zeros(len(x), 2).index_add(0, batch, x)
    return (x + sums[batch]).tanh()


SAMPLER = sk.Sampler(sk.Model(pooling_net, sk.VP(), "v"), 3, "ddpm")


def test_advance_keeps_the_graphs_of_different_runs_apart():
    runs = [SAMPLER.start(SHAPE, cond=BATCH, seed=seed) for seed in (0, 1)]
    for _ in range(3):
        sk.advance(runs)
    for seed, run in enumerate(runs):
        torch.testing.assert_close(run.x, SAMPLER(SHAPE, cond=BATCH, seed=seed))


@pytest.mark.parametrize(
    "select_nodes",
    [
        lambda: SAMPLER.start(SHAPE, cond=BATCH).select([0, 3]),
        lambda: SAMPLER.steer(SHAPE, lambda x: x[:, 0], 4, cond=BATCH),
        lambda: SAMPLER.log_prob(SAMPLER.rollout(SHAPE, cond=BATCH)[[3, 0, 1]][1:]),
    ],
)
def test_selecting_or_repeating_nodes_raises(select_nodes):
    with pytest.raises(ValueError, match="not independent"):
        select_nodes()
