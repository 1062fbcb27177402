"""Dataset.take, against a data set that is made from those rows."""

import jax
import numpy as np
import pytest
import runs
from runs import assert_same_bytes
from sharded_runs import mesh

import hessboost_jax as hb
from hessboost_jax._data.binning import INDEX_OUT_OF_RANGE

ROWS = 300
X, SCORE = runs.table(ROWS, 0)
COLUMNS = {"y": {"a": SCORE, "b": np.arange(2 * ROWS).reshape(-1, 2)}, "weight": 1 + SCORE**2, "offset": -SCORE}
COLUMNS["margin"] = 2 * SCORE


@pytest.fixture(scope="module")
def data():
    return hb.dataset(hb.fit_bins(X, categorical=[5], max_bins=280), X, **COLUMNS)


@pytest.mark.core
@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_the_rows_are_those_of_dataset_with_its_fingerprint(data, dtype):
    for seed in range(3):
        index = np.random.default_rng(seed).integers(0, min(ROWS, np.iinfo(dtype).max), ROWS).astype(dtype)
        expected = hb.dataset(data.bins, X[index], **jax.tree.map(lambda x, index=index: x[index], COLUMNS))
        assert_same_bytes(data.take(index), expected)
        assert_same_bytes(jax.jit(hb.Dataset.take)(data, index), expected)


def test_an_index_that_int32_would_wrap_into_range_is_out_of_range(data):
    with pytest.raises(ValueError, match=f"entry 1 is {2**32}"):
        data.take([0, 2**32])
    jax.config.update("jax_enable_x64", True)
    try:
        assert jax.jit(hb.Dataset.take)(data, np.array([0, 2**32])).fingerprint == INDEX_OUT_OF_RANGE
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        ([0, ROWS], ValueError, "index is out of range: entry 1 is 300, but must be from 0 to 299"),
        ([-1], ValueError, "entry 0 is -1"),
        ([], ValueError, "at least one entry"),
        (3, ValueError, "one axis"),
        ([[0, 1]], ValueError, "one axis"),
        ([0.0], TypeError, "must hold integers"),
        (SCORE > 0, TypeError, r"np.flatnonzero\(mask\)"),
    ],
)
def test_a_bad_index_is_refused(data, index, error, message):
    with pytest.raises(error, match=message):
        data.take(index)


def test_queries_stacks_and_shards_are_refused(data):
    with pytest.raises(ValueError, match="cannot go with queries"):
        data.replace(group=np.arange(ROWS) // 10).take([0])
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        jax.tree.map(lambda x: np.asarray(x)[None], data).take([0])
    with pytest.raises(ValueError, match="cannot move rows between devices"):
        hb.shard(data, mesh(2)).take([0])
