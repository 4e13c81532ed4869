"""Batches, finished samples, checkpoints and comparisons between conditions."""

import gc

import pytest
import torch

import sdekern as sk
from tests.likelihood.test_outliers import MIXTURE, draw_uniform
from tests.support import MLP

EXACT = MIXTURE.model(sk.VP()).net
SHIFTS = 0.1 * draw_uniform(12, 8).double()
# Two outliers, which need many more calls than the rest.
X = torch.cat([MIXTURE.sample(5), draw_uniform(2, 8), MIXTURE.sample(5, seed=1)]) + SHIFTS


def evaluate_shifted(x, t, shift):
    alpha = torch.from_numpy(sk.VP().scales(t.numpy())[0])
    return EXACT(x - alpha[:, None] * shift, t)


def evaluate_per_sample(x, t, shift):
    """Rounds identically for any batch size. A stiff sample amplifies rounding differences."""
    return torch.cat(
        [
            evaluate_shifted(*arguments)
            for arguments in zip(x[:, None], t[:, None], shift[:, None], strict=True)
        ]
    )


def assert_results_close(result, expected):
    for name in ("log_prob", "stderr", "latent", "sample_nfe"):
        torch.testing.assert_close(getattr(result, name), getattr(expected, name))


@pytest.mark.parametrize("options", [{}, {"probes": 1}, {"probes": 1, "steps": 12}])
def test_results_are_independent_of_batch_size(options, capsys):
    model = sk.Model(evaluate_per_sample if options == {"probes": 1} else evaluate_shifted, sk.VP())
    options = options | {"seed": torch.arange(12), "ids": range(5, 17), "cond": SHIFTS}
    batched = sk.log_likelihood(model, X, batch_size=5, progress=True, **options)
    assert_results_close(batched, sk.log_likelihood(model, X, **options))
    assert "/12" in capsys.readouterr().err


def test_sample_error_reports_the_index_in_the_full_batch():
    x = X[:5].clone()
    x[3] = torch.nan
    with pytest.raises(sk.SampleError, match="Sample 3 met") as caught:
        sk.log_likelihood(MIXTURE.model(sk.VP()), x, batch_size=2)
    assert caught.value.result.log_prob.isnan().tolist() == [False, False, False, True, False]


@pytest.mark.parametrize("probes", [None, 1])
def test_finished_samples_are_removed_unless_the_network_closes_over_cond(probes):
    batch_sizes, net = [], evaluate_per_sample if probes else evaluate_shifted

    def count_samples(x, t, shift):
        batch_sizes.append(len(x))
        return net(x, t, shift)

    options = {"probes": probes, "seed": 0}
    result = sk.log_likelihood(sk.Model(count_samples, sk.VP()), X, cond=SHIFTS, **options)
    assert sum(batch_sizes) < 1.3 * result.sample_nfe.sum() < 0.8 * len(X) * result.nfe
    for closed in (
        lambda x, t: net(x, t, SHIFTS),
        lambda x, t: net(x, t, SHIFTS[: len(x)]),
    ):
        assert_results_close(sk.log_likelihood(sk.Model(closed, sk.VP()), X, **options), result)


@pytest.mark.parametrize("batch_size", [0, -1, 2.5, True])
def test_invalid_batch_size_raises(batch_size):
    with pytest.raises((TypeError, ValueError), match="batch_size"):
        sk.log_likelihood(sk.Model(pytest.fail, sk.VP()), X, batch_size=batch_size)


@pytest.mark.parametrize("autodiff", ["vjp", "jvp"])
@pytest.mark.parametrize("options", [{}, {"probes": 2, "steps": 8, "batch_size": 2}])
def test_checkpoints_give_the_same_gradients(autodiff, options):
    net, encoder = MLP(3), torch.nn.Linear(3, 3)
    net.layers.insert(1, torch.nn.Dropout(0.5))
    x = torch.randn(4, 3, requires_grad=True)

    def compute_gradients(checkpoint):
        offset = encoder(torch.ones(1, 3))
        model = sk.Model(lambda x, t, cond: net(x, t, cond + offset), sk.VP(), "v")
        result = sk.log_likelihood(
            model, x, cond=encoder(x), seed=0, autodiff=autodiff, checkpoint=checkpoint, **options
        )
        inputs = [x, *net.parameters(), *encoder.parameters()]
        return torch.autograd.grad(result.log_prob.sum(), inputs)

    torch.testing.assert_close(compute_gradients(True), compute_gradients(False))


def test_checkpoints_free_activations():
    net = MLP(3, 77)

    def count_live_activations(checkpoint):
        storages = []

        def record_storage(module, inputs, out):
            storages.append(torch.multiprocessing.reductions.StorageWeakRef(out.untyped_storage()))

        with net.layers[0].register_forward_hook(record_storage):
            model = sk.Model(net, sk.VP(), "v")
            options = {"steps": 10, "grad": True, "checkpoint": checkpoint}
            result = sk.log_likelihood(model, torch.randn(5, 3), **options)
        gc.collect()
        assert result.log_prob.requires_grad
        return sum(not storage.expired() for storage in storages)

    assert (count_live_activations(True), count_live_activations(False)) == (0, 10)


def test_equal_ids_share_probes_and_reduce_the_variance_of_differences():
    mixture = sk.GaussianMixture.random(48, 1)
    exact, x = mixture.model(sk.VE()).net, mixture.sample(1).float().expand(32, -1)
    model, shifts = sk.Model(lambda x, t, c: exact(x - c, t), sk.VE()), 0.01 * draw_uniform(32, 48)

    def compute_std(ids):
        result = sk.log_likelihood(model, x, cond=shifts, seed=0, ids=ids, steps=30)
        return (result.log_prob - mixture.log_prob(x - shifts)).std()

    assert compute_std([0] * 32) < compute_std(None) / 10


def test_bits_per_dim_is_independent_of_batch_size(monkeypatch):
    model = sk.GaussianMixture.random(12, spread=1.0).model(sk.VP())
    images = torch.randint(256, (5, 3, 2, 2), dtype=torch.uint8)
    unbatched = sk.bits_per_dim(model, images, seed=0)
    monkeypatch.setattr("sdekern.likelihood.images.CHUNK_ELEMENTS", 12)
    batched = sk.bits_per_dim(model, images, seed=0, batch_size=3)
    torch.testing.assert_close(batched.bits_per_dim, unbatched.bits_per_dim, rtol=0, atol=1e-4)
