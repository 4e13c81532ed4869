"""Seeds are stored by users, so the known answers here may never change."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sdekern import kernels, ops
from sdekern.kernels import Distribution, Stream, torch_backend
from tests.kernels import reference

# The known-answer vectors of Random123 for philox4x32-10: counter, key, result.
PHILOX_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]
PINNED_NORMALS = [
    [-1.524613, -1.106332, 0.819374],
    [0.76889, -0.819708, -0.061054],
    [1.249203, -2.305357, 0.053026],
]
PINNED_SIGNS = [[1, 1, -1, -1, -1, -1, 1, -1], [-1, -1, -1, -1, -1, -1, -1, -1]]


@pytest.mark.parametrize(("counter", "key", "answer"), PHILOX_ANSWERS)
def test_philox_known_answers(counter, key, answer):
    assert reference.philox(counter, key) == answer
    assert [
        int(w) for w in torch_backend.philox(torch.tensor(counter), torch.tensor(key))
    ] == answer


@pytest.mark.parametrize("elements", [1, 3, 4, 30, 67, 129, 700, 2048, 4101])
@pytest.mark.parametrize(
    ("distribution", "formula", "error"),
    [
        (Distribution.NORMAL, reference.normals, 2e-6),
        (Distribution.UNIFORM, reference.uniforms, 0),
        (Distribution.SIGNS, reference.signs, 0),
    ],
)
def test_layout(target, elements, distribution, formula, error):
    seed, first, step, batch = 2**64 - 3, 2**40 + 1, 2**32 - 2, 3 if elements > 99 else 21
    where = {"device": torch.device(target.device), "backend": target.backend}
    drawn = kernels.fill(distribution, (batch, elements), (seed, first, 9), step, probes=2, **where)
    expected = [
        [formula(seed, first + i, step, s, elements) for i in range(batch)] for s in (9, 10)
    ]
    np.testing.assert_allclose(drawn.cpu(), expected, rtol=0, atol=error)


@pytest.mark.parametrize("first", [5, 2**32 - 700])
@pytest.mark.parametrize("elements", [1, 2, 3, 9, 20, 27, 59, 300, 1000])
@pytest.mark.parametrize("distribution", Distribution)
def test_consecutive_ids_are_counted_as_if_listed(distribution, elements, first):
    ids = torch.arange(first, first + 1100)
    counted, listed = (
        kernels.fill(distribution, (len(ids), elements), (3, id_argument, 0), device=ids.device)
        for id_argument in (first, ids)
    )
    assert torch.equal(counted, listed)


def test_pinned_values(target):
    options = {"seed": 42, "ids": [7], "device": target.device, "backend": target.backend}
    drawn = [
        ops.randn((1, 3), step=3, **options),
        ops.randn((1, 3), stream="initial", **options),
        ops.randn((1, 3), stream="forward", **options),
    ]
    np.testing.assert_allclose(torch.cat(drawn).cpu(), PINNED_NORMALS, atol=1e-5)
    assert ops.rademacher((1, 8), 2, step=3, **options)[:, 0].tolist() == PINNED_SIGNS
    assert Stream.DEQUANTISE == 2


def test_a_sample_has_the_same_noise_in_any_batch_and_shape(target):
    options = {"seed": 1, "step": 2, "device": target.device, "backend": target.backend}
    full_batch = ops.randn((50, 3, 37), **options)
    assert torch.equal(ops.randn((2, 111), ids=[41, 7], **options), full_batch[[41, 7]].flatten(1))
    assert torch.equal(ops.randn((50, 5), **options), full_batch[:, 0, :5])


def test_normals_have_the_right_moments_tails_and_distribution():
    z = ops.randn((4, 1_000_000), seed=0).double().flatten().numpy()
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs((z**power).mean() - mean) < 4 * (variance / len(z)) ** 0.5
    for edge in (2, 3, 4, 4.5):
        expected = 2 * stats.norm.sf(edge) * len(z)
        assert abs((abs(z) > edge).sum() - expected) < 4 * expected**0.5
    assert stats.kstest(z[:1_000_000], "norm").pvalue > 0.01


def test_streams_are_uncorrelated():
    shape = (1, 200_000)
    base = ops.randn(shape, seed=0)
    streams = [
        base,
        base.roll(1),
        base.roll(4),
        base.roll(-1) ** 2,
        ops.randn(shape, seed=1),
        ops.randn(shape, seed=2**32),
        ops.randn(shape, seed=0, step=1),
        ops.randn(shape, seed=0, ids=[1]),
        ops.randn(shape, seed=0, ids=[2**32]),
        ops.randn(shape, seed=0, stream="initial"),
        ops.randn(shape, seed=0, stream="forward"),
        *ops.rademacher(shape, 3, seed=0),
    ]
    correlations = torch.cat(streams).corrcoef() - torch.eye(len(streams))
    assert correlations.abs().max() < 4.5 / shape[1] ** 0.5


def test_seed_none_follows_the_global_generator():
    torch.manual_seed(3)
    first, second = ops.randn((2, 5)), ops.randn((2, 5))
    torch.manual_seed(3)
    assert torch.equal(first, ops.randn((2, 5))) and not torch.equal(first, second)


def list_representations(values):
    """Every way to pass these unsigned integers, one for each sample."""
    array = np.array(values, dtype=np.uint64)
    return [
        values,
        tuple(values),
        array,
        array[::-1].copy()[::-1],
        list(array),
        torch.from_numpy(array),
    ]


@pytest.mark.parametrize("seed", [2**63 - 1, 2**63, 2**64 - 1])
def test_a_large_seed_gives_one_result_in_every_representation(target, seed):
    options = {"ids": [3, 2**48 - 1], "device": target.device, "backend": target.backend}
    expected = ops.randn((2, 5), seed=seed, **options)
    np.testing.assert_allclose(expected[0].cpu(), reference.normals(seed, 3, 0, 0, 5), atol=2e-6)
    tensor = torch.tensor(seed, dtype=torch.uint64)
    scalars = [
        np.uint64(seed),
        np.array(seed, dtype=np.uint64),
        tensor,
        tensor.to(target.device),
        [seed],
    ]
    zeros = torch.zeros_like(expected)
    for value in [*scalars, *list_representations([seed, seed])]:
        assert torch.equal(ops.randn((2, 5), seed=value, **options), expected)
        noise = ops.vp_sde_step(
            zeros, zeros, 1.0, 1.0, seed=value, ids=options["ids"], backend=target.backend
        )
        assert torch.equal(noise, expected)
    assert kernels.validate_integer("seed", tensor, 2**64) == seed


@given(
    st.lists(
        st.tuples(st.integers(0, 2**64 - 1), st.integers(0, 2**48 - 1)), min_size=1, max_size=4
    )
)
def test_per_sample_seeds_and_ids_equal_single_draws(pairs):
    expected = torch.cat([ops.randn((1, 3), seed=seed, ids=range(i, i + 1)) for seed, i in pairs])
    all_seeds, all_ids = (list_representations(list(column)) for column in zip(*pairs, strict=True))
    for seeds, ids in zip(all_seeds, all_ids, strict=True):
        assert torch.equal(ops.randn(expected.shape, seed=seeds, ids=ids), expected)


@pytest.mark.parametrize("sample_id", [2**48, 2**63, 2**64 - 1])
def test_a_large_id_raises_in_every_representation(sample_id):
    for ids in list_representations([0, sample_id]):
        with pytest.raises(ValueError, match=f"ids must lie between 0 and .*, got {sample_id}"):
            ops.randn((2, 3), seed=0, ids=ids)


def test_a_large_seed_compiles():
    def draw(seed):
        return ops.randn((2, 3), seed=seed)

    torch.compiler.reset()
    compiled = torch.compile(draw, backend="aot_eager", fullgraph=True)
    for seed in (1, 2, 2**63, 2**64 - 1, torch.tensor(2**63 + 1, dtype=torch.uint64)):
        assert torch.equal(compiled(seed), draw(seed))


def test_a_key_does_not_alias_the_callers_tensors():
    seeds, ids = torch.tensor([[5, 6], [7, 8]])
    key = kernels.make_noise_key(seeds, ids, Stream.STEP, 2, ids.device)
    seeds.zero_()
    ids.zero_()
    assert [key[0].tolist(), key[1].tolist()] == [[5, 6], [7, 8]]
