"""A large job is split into batches by default, unless that would change its result."""

import pytest
import torch

import sdekern as sk
from tests.support import gaussian

COUNT, MAX_BATCH_SIZE = 45_000, 20_000
EXACT = gaussian(2).model(sk.VE()).net


@pytest.fixture(scope="module")
def shifts():
    return torch.linspace(-2, 2, 2 * COUNT).view(COUNT, 2)


def score_in_batches(net, x, **options):
    """The densities, and the largest batch that the network got."""
    sizes = []

    def record_size(x, t, *cond):
        sizes.append(len(x))
        return net(x, t, *cond)

    return sk.log_likelihood(sk.Model(record_size, sk.VE()), x, steps=4, **options).log_prob, max(
        sizes
    )


def evaluate_shifted(x, t, shift):
    return EXACT(x - torch.as_tensor(shift), t)


@pytest.mark.parametrize("case", ["tensor", "array", "shared"])
def test_cond_is_sliced_with_the_samples(shifts, case):
    cond = {"tensor": shifts, "array": shifts.numpy(), "shared": shifts[:1]}[case]
    actual, largest = score_in_batches(evaluate_shifted, shifts.flip(0), cond=cond)
    assert largest <= MAX_BATCH_SIZE
    expected = score_in_batches(evaluate_shifted, shifts.flip(0), cond=cond, batch_size=COUNT)[0]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("case", ["tensor", "sliced", "array", "prior"])
def test_closed_over_per_sample_data_prevents_splitting(shifts, case):
    array, x = shifts.numpy(), shifts.flip(0)
    net = {
        "tensor": lambda x, t: evaluate_shifted(x, t, shifts),
        "sliced": lambda x, t: evaluate_shifted(x, t, shifts[: len(x)]),
        "array": lambda x, t: evaluate_shifted(x, t, array[: len(x)]),
        "prior": EXACT,
    }[case]
    options = (
        {"prior": lambda z: -(z - shifts[: len(z)]).square().sum(1)} if case == "prior" else {}
    )
    expected = score_in_batches(net, x, batch_size=COUNT, **options)[0]
    torch.testing.assert_close(score_in_batches(net, x, **options)[0], expected)


@pytest.mark.parametrize("classes", [3, 7])
def test_dependence_on_the_batch_index_prevents_splitting(shifts, classes):
    def net(x, t):
        return evaluate_shifted(x, t, torch.arange(len(x))[:, None] % classes)

    expected = score_in_batches(net, shifts, batch_size=COUNT)[0]
    torch.testing.assert_close(score_in_batches(net, shifts)[0], expected)


def test_samples_with_their_density_do_not_depend_on_the_batches():
    model = gaussian(2).model(sk.VE())
    actual, unbatched = (
        sk.sample_with_log_prob(model, (COUNT, 2), seed=0, steps=4, batch_size=size)
        for size in (None, COUNT)
    )
    torch.testing.assert_close((actual.x, actual.log_prob), (unbatched.x, unbatched.log_prob))
    assert actual.nfe == 3 * unbatched.nfe
