"""The kernels for sparse rows against the XLA operations on the same rows, packed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hessboost_jax as hb
from hessboost_jax._data import sparse_binning
from hessboost_jax._data.sparse import read_sparse
from pallas_kernels import ragged
from pallas_kernels.histogram import xla as histogram_xla
from pallas_kernels.split_search import xla as search_xla

sparse = pytest.importorskip("scipy.sparse")
FEATURES = 70


def score(left, right, total, limits, column):
    """It reads every argument, and its many ties are exact."""
    mixed = sum(limb[0] * 3 + limb[1] for limb in left) + right[0][0] + total[0][1]
    gain = (mixed & 63).astype(np.float32) + limits[0] + column
    return jnp.where(gain > 40, gain, np.float32(-1)), left[0][1] >= right[0][1]


@pytest.fixture
def launch(backend):
    return backend.launch or pytest.skip("only the kernels read sparse rows")


@functools.cache
def table(rows):
    """The layout, sparse rows and packed ones. Some rows are empty and some full; some zeros and NaN are stored."""
    rng = np.random.default_rng(rows)
    x = rng.integers(-rng.choice([0, 1, 60], FEATURES), rng.choice([1, 2, 9, 90], FEATURES), (rows, FEATURES))
    x = np.where(rng.random(x.shape) < rng.choice([0, 0.1, 0.1, 1], (rows, 1)), x, 0).astype(np.float32)
    x[:, ::7] = np.where(rng.random((rows, 1)) < 0.1, np.nan, x[:, ::7])
    matrix = sparse.csr_array(np.where(rng.random(x.shape) < 0.02, np.inf, x))
    matrix.data[np.isinf(matrix.data)] = 0
    bins = hb.fit_bins(matrix)
    binned = sparse_binning.bin_sparse(bins, read_sparse(matrix), for_cuda=True)
    # So few cells would all be common.
    binned.common.places[::3] = -1
    return bins.layout, binned, hb.dataset(bins, matrix.toarray()).words


def size_for(backend):
    return 600 if backend.name == "emulated" else 300_007


def test_each_row_finds_its_bin(backend, launch):
    from pallas_kernels.ragged import lookup

    layout, rows, words = table(size_for(backend))
    feature = np.random.default_rng(0).integers(FEATURES, size=len(words), dtype=np.int32)
    expected = np.asarray(words).view(np.uint8)[np.arange(len(words)), layout.fields[feature] // 2]
    for function in (ragged.bins_of, functools.partial(lookup.bins_of, launch)):
        np.testing.assert_array_equal(jax.jit(function)(rows, feature), expected)


@pytest.mark.parametrize(("limbs", "one_cut"), [(1, False), pytest.param(2, True, marks=pytest.mark.slow)])
def test_histograms_and_their_best_cuts(backend, launch, limbs, one_cut):
    from pallas_kernels.ragged import histogram, search

    (layout, rows, words), rng = table(size_for(backend)), np.random.default_rng(limbs)
    length, counts = len(words), np.asarray(rows.bin_counts)
    values = rng.integers(-99, 99, (2, limbs, length, 2), np.int32)
    order = np.int32([np.where(rng.random(length) < 0.1, -1, rng.permutation(length)) for _ in range(2)])
    # Two parents and a child of each. The second member skips a pair.
    ranges = np.int32([[[0, length - 40, 0], [9, length // 3, 1], [length - 40, 40, 2], [length - 3, 3, 3]]] * 2)
    pairs = np.int32([[[1, 0, 1], [3, 2, 0]], [[-1, 0, 0], [3, 2, 1]]])
    limits, numbers = np.float32(rng.integers(0, 9, (2, 2, 2, 1))), np.float32(rng.integers(0, 9, FEATURES))
    only = rng.integers(1, counts, (2, 2, 2, FEATURES), np.int32) if one_cut else None
    bins, slots = counts * (rng.random((2, FEATURES)) < 0.9), np.int32([range(4)] * 2)
    windows = np.zeros((2, 4, limbs, 256, layout.packing.windows, 2), np.int32)

    @jax.jit
    def from_packed(words, windows):
        filled = histogram_xla.accumulate(windows, words, *map(jnp.asarray, (values, order, ranges)), layout.packing)
        return search_xla.search(filled, pairs, limits, numbers, score, 1, only, bins)

    @jax.jit
    def from_sparse(rows, windows):
        empty = jnp.zeros((2, 4, limbs, len(rows.common.places), 2), jnp.int32)
        filled = histogram.accumulate(launch, empty, rows, values, order, ranges)
        filled, *best = search.search(launch, rows, filled, pairs, limits, numbers, score, 1, only, bins)
        return histogram.spread(launch, windows, filled, rows, slots, layout.first_windows), *best

    found, expected = jax.device_get((from_sparse(rows, windows), from_packed(words, windows)))
    np.testing.assert_array_equal(found[0], expected[0])
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(ours[pairs[..., 0] >= 0], theirs[pairs[..., 0] >= 0])
    assert counts.min() == 2 and counts.max() > 64 and (expected[1] > 0).mean() > 0.1
