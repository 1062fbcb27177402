"""Sparse matrices and memory-mapped arrays against the same values in memory."""

import sys
import tracemalloc

import jax
import numpy as np
import pytest
from forests import assert_same, random_model

import hessboost_jax as hb
from hessboost_jax._data.sparse import read_sparse

sparse = pytest.importorskip("scipy.sparse")

ROWS = 301
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 70)) * (RNG.random((ROWS, 70)) < 0.2)
X[:, 1], X[:, 2], X[:, 3] = RNG.integers(-2, 3, ROWS), 0, RNG.integers(1, 9, ROWS)
X[::7, 4] = np.nan
Y = X[:, 0] + X[:, 1]


def with_duplicates(x):
    """Each value as two halves, and a stored zero in every row."""
    rows = [np.r_[0, np.flatnonzero(row), np.flatnonzero(row)] for row in x]
    values = np.concatenate([np.r_[0, row[places[1:]] / 2] for row, places in zip(x, rows, strict=True)])
    return sparse.csr_array((values, np.concatenate(rows), np.cumsum([0, *map(len, rows)])), x.shape)


@pytest.mark.parametrize(
    "form", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_array, with_duplicates]
)
@pytest.mark.parametrize(
    "options", [{}, {"missing": 0, "max_bins": 9, "sample_size": 200, "weight": np.arange(ROWS) % 3}]
)
def test_bins_are_those_of_the_dense_array(form, options):
    matrix = form(X)
    stored = matrix.nnz
    assert_same(hb.fit_bins(matrix, categorical=[1], **options), hb.fit_bins(X, categorical=[1], **options))
    assert matrix.nnz == stored


@pytest.mark.parametrize("seed", range(24))
def test_few_valued_columns_get_the_bins_of_the_dense_array(seed):
    rng = np.random.default_rng(seed)
    dtype = [np.float64, np.float32, np.int64][seed % 3]
    pool = [1, 2, 3, -1, -7, 0, 2**24, 2**24 + 1, 2**60, 2**60 + 1]
    if dtype is not np.int64:
        pool += [0.1, 0.1 + 1e-12, 0.5, -0.0, 1e-42, -1e-40, 3e38, np.inf, -np.inf, np.nan]
    pool = np.array(pool, dtype)
    x = np.stack([rng.choice(rng.choice(pool, rng.integers(1, 7)), 120) for _ in range(40)], 1)
    stored = np.nonzero(rng.random(x.shape) < rng.choice([0, 0.02, 0.2, 0.9, 1], (1, 40)))
    matrix = sparse.csr_array((x[stored], stored), x.shape)
    options = {
        "max_bins": int(rng.choice([3, 5, 255])),
        "sample_size": int(rng.choice([10, 60, 1000])),
        "missing": [None, 0, 0.1, 2**24 + 1][rng.integers(4)],
        "weight": [None, rng.integers(0, 3, 120)][rng.integers(2)],
    }
    assert_same(hb.fit_bins(matrix, **options), hb.fit_bins(matrix.toarray(), **options))


@pytest.mark.parametrize("dtype", [bool, np.int64])
def test_other_types_and_wide_columns(dtype):
    x = np.where(X[:, :3] > 0, 2**60 + np.arange(ROWS)[:, None] % 5, 0).astype(dtype)
    bins = hb.fit_bins(sparse.csr_array(x))
    assert len(bins.schema.tables) == 2 * (dtype is np.int64)
    assert_same((bins, hb.encode(bins, sparse.csr_array(x))), (hb.fit_bins(x), hb.encode(bins, x)))


@pytest.mark.parametrize("dtype", [np.float64, bool])
def test_only_the_stored_values_go_to_an_accelerator(monkeypatch, dtype):
    x = np.where(np.random.default_rng(0).random(X.shape) < 0.1, X, 0).astype(dtype)
    bins = hb.fit_bins(x)

    def results(x):
        return hb.dataset(bins, x, Y), hb.predict(random_model(bins), x)

    expected, matrix = results(x), sparse.csr_array(x)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    monkeypatch.setattr("hessboost_jax._data.sparse._FEWEST_VALUES", 4)
    monkeypatch.setattr("hessboost_jax._data.sparse._CELLS_PER_VALUE", 8)
    monkeypatch.setattr("hessboost_jax._data.binning._BLOCK_CELLS", 70 * 80)
    assert_same(results(matrix), expected)


def test_every_call_in_blocks(monkeypatch, tmp_path):
    def results(x):
        bins = hb.fit_bins(x, categorical=[1])
        model = random_model(bins)
        return hb.dataset(bins, x, Y), hb.predict(model, x, offset=Y), hb.leaf_index(model, x)

    expected = results(X)
    for name in ("_model.blocks._BLOCK_CELLS", "_data.binning._HOST_BLOCK_CELLS"):
        monkeypatch.setattr(f"hessboost_jax.{name}", 70 * 80)
    monkeypatch.setattr(sys.modules["hessboost_jax._data.inputs"], "_SAMPLE_CELLS", ROWS * 16)
    np.save(tmp_path / "x.npy", X.astype(">f8"))
    for x in (sparse.csc_matrix(X), np.load(tmp_path / "x.npy", mmap_mode="r")):
        assert_same(results(x), expected)


def test_refit_reads_leaves_in_place_of_many_features():
    model, settings = random_model(hb.fit_bins(X, categorical=[1])), (hb.Config(), hb.Hyper(cat_l2=0))
    found = hb.refit(model, sparse.csr_array(X), Y, *settings)
    # The first round by NumPy: each leaf's residuals over its rows and reg_lambda, times the learning rate.
    leaf = np.asarray(hb.leaf_index(model, X))[:, 0]
    step = 0.1 * np.bincount(leaf, Y - Y.mean()) / (np.bincount(leaf) + 1)
    np.testing.assert_allclose(hb.predict(found, X, rounds=1), Y.mean() + step[leaf], atol=1e-6)  # Float32.


def test_no_dense_copy_is_made(monkeypatch):
    matrix = sparse.random(20_000, 70, 0.01, "csr", np.float32, 0)
    monkeypatch.setattr("hessboost_jax._data.binning._HOST_BLOCK_CELLS", 70 * 500)
    monkeypatch.setattr("hessboost_jax._programs.threads._MOST_THREADS", 2)
    y = np.zeros(20_000, np.float32)
    hb.dataset(hb.fit_bins(matrix), matrix, y)  # Compiling allocates too.
    tracemalloc.start()
    hb.dataset(hb.fit_bins(matrix), matrix, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 70 * 4 / 3


def test_indices_that_were_edited_in_place_are_put_in_order():
    x = sparse.csr_array(np.float32([[1, 2, 4], [8, 0, 16]]))
    assert x.has_canonical_format
    x.indices[:] = 2, 0, 2, 1, 0
    found = read_sparse(x).matrix
    assert (found.indices.tolist(), found.data.tolist()) == ([0, 2, 0, 1], [2, 5, 16, 8])
    assert x.indices.tolist() == [2, 0, 2, 1, 0]


def test_bad_matrices_are_refused():
    broken = sparse.csr_array(X)
    broken.indices[5] = 10**6
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        hb.fit_bins(broken)
    with pytest.raises(TypeError, match="real numbers"):
        hb.fit_bins(sparse.csr_array(X * 1j))
    with pytest.raises(ValueError, match="70 features"):
        hb.encode(hb.fit_bins(X), sparse.csr_array(X[:, 1:]))
