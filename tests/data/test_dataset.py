"""Binned rows against NumPy's searchsorted, and the checks of labels, weights and shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forests import assert_same

import hessboost_jax as hb
from hessboost_jax._data import binning
from hessboost_jax._numerics import keys, sums
from hessboost_jax._programs import threads

X = np.arange(8, dtype=np.float32).reshape(4, 2)
Y = [0.0, 1.0, 2.0, 3.0]


@pytest.fixture(scope="module")
def bins():
    return hb.fit_bins(X)


def binned(data):
    """[rows, features], read from the bytes: one for each feature of up to 256 bins, then two for each of the rest."""
    raw, wide = np.asarray(data.words).view(np.uint8), np.array(data.bins.layout.sizes) > 256
    narrow = np.sum(~wide)
    result = np.empty((len(raw), len(wide)), int)
    result[:, ~wide] = raw[:, :narrow]
    result[:, wide] = raw[:, narrow + -narrow % 16 :].copy().view(np.uint16)[:, : wide.sum()]
    return result


def expected_bins(bins, x):
    """By comparing floats. Bin 0 holds what is missing or unseen."""
    columns, coded = [], bins.schema.categorical
    for feature, column in enumerate(x.T):
        table = np.asarray(bins.levels)[coded.index(feature)] if feature in coded else np.asarray(bins.edges)[feature]
        table = keys.from_keys(table[table != keys.BEYOND])
        known = np.isin(column, table) if feature in coded else ~np.isnan(column)
        columns.append(np.where(known & (column != bins.schema.missing), 1 + np.searchsorted(table, column), 0))
    return np.transpose(columns)


def sample(seed, rows, features):
    """Columns 1, 4, 7, ... hold a few whole numbers, and columns 2, 5, 8, ... hundreds."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, features))
    x[:, 1::3], x[:, 2::3] = (2 * x[:, 1::3]).round(), (150 * x[:, 2::3]).round()
    x[:, ::3] = np.where(x[:, ::3] > 2, rng.choice([np.inf, -np.inf, -0.0, 1e-45], x[:, ::3].shape), x[:, ::3])
    return np.float32(np.where(rng.random(x.shape) < 0.05, np.nan, x))


@pytest.mark.parametrize(
    ("rows", "features", "options"),
    [
        (1, 1, {}),
        pytest.param(301, 17, {"missing": -1, "categorical": [1, 16]}, marks=pytest.mark.core),
        (1001, 35, {"max_bins": 1500, "categorical": [2, 4]}),
    ],
)
def test_rows_fall_in_their_bins(rows, features, options):
    bins, x = hb.fit_bins(sample(0, 2001, features), **options), sample(1, rows, features)
    # Values on the edges themselves belong to the bin below.
    x[:40, 0] = keys.from_keys(np.asarray(bins.edges)[0, : min(rows, 40)])
    data, expected = hb.dataset(bins, x, np.zeros(rows)), expected_bins(bins, x)
    assert data.num_rows == rows and (expected.max() > 1024) == ("max_bins" in options)
    np.testing.assert_array_equal(binned(data), expected)


def test_the_most_bins():
    x = np.arange(65_535, dtype=np.float32)[:, None]
    data = hb.dataset(hb.fit_bins(x, max_bins=65_535), x, x[:, 0])
    np.testing.assert_array_equal(binned(data), x + 1)


def test_blocks_and_jit_give_the_same_data_set(monkeypatch):
    for name in ("_BLOCK_CELLS", "_HOST_BLOCK_CELLS"):
        monkeypatch.setattr(binning, name, 7 * 40)
    monkeypatch.setattr(threads, "_CELLS_PER_THREAD", 1)
    x = sample(0, 103, 7)
    bins, y = hb.fit_bins(x), np.arange(103.0)
    from_host = hb.dataset(bins, x, y, weight=y, offset=y)
    np.testing.assert_array_equal(binned(from_host), expected_bins(bins, x))
    assert_same(jax.jit(lambda bins, x, y: hb.dataset(bins, x, y, weight=y, offset=y))(bins, x, y), from_host)


def test_hashing_in_blocks_changes_no_fingerprint(monkeypatch):
    table = jnp.arange(44).reshape(11, 4)
    whole = jax.jit(lambda table: binning.hash_table(table))(table)
    monkeypatch.setattr(binning, "_BLOCK_CELLS", 12)
    assert jax.jit(lambda table: binning.hash_table(table))(table) == whole


def test_wide_columns_pass_through_jit_once_encoded():
    x = np.array([[20180103, 2**60], [20180104, 2**60 + 1], [-1, 2**60 + 2], [20180103, -1]])
    bins = hb.fit_bins(x[:2], categorical=[1], missing=-1)
    data, jitted = hb.dataset(bins, x, Y), jax.jit(hb.dataset)
    np.testing.assert_array_equal(binned(data), [[1, 1], [2, 2], [0, 0], [1, 0]])
    assert_same(jitted(bins, hb.encode(bins, x), np.array(Y)), data)
    assert jitted(bins, hb.encode(hb.fit_bins(x + 5), x), np.array(Y)).fingerprint == 0
    with pytest.raises(TypeError, match="encode"):
        jitted(bins, x, np.array(Y))


def test_the_fingerprint_follows_the_rows_and_the_bins_but_not_the_labels(bins):
    data = hb.dataset(bins, X, Y)
    assert hb.dataset(bins, X + 0.25, Y[::-1], weight=Y).fingerprint == data.fingerprint
    others = [(bins, X[::-1]), (bins, np.minimum(X, 5)), (hb.fit_bins(2 * X), 2 * X)]
    assert len({int(data.fingerprint), *(int(hb.dataset(*other, Y).fingerprint) for other in others)}) == 4


@pytest.mark.core
def test_replace_shares_the_rows_and_checks_what_is_new(bins):
    data, columns = hb.dataset(bins, X, Y), {"weight": [1, 0, 2, 1], "offset": Y, "group": ["a", "b", "a", "b"]}
    changed = data.replace(y=[1, np.nan, 0, 1], **columns)
    assert changed.words is data.words and data.weight is None
    assert_same(changed, hb.dataset(bins, X, [1, np.nan, 0, 1], **columns))
    assert_same(changed.replace(y=Y, weight=None, offset=None, group=None), data)
    with pytest.raises(ValueError, match=r"y must be finite.* row 1"):
        changed.replace(weight=None)
    with pytest.raises(ValueError, match="each of the 4 rows"):
        data.replace(y=[1, 2])
    with pytest.raises(TypeError, match="Did you mean 'weight'"):
        data.replace(weights=Y)


def test_replace_under_vmap(bins):
    data, folds = hb.dataset(bins, X, Y), np.eye(4, dtype=bool)
    assert_same(jax.vmap(lambda fold: data.replace(weight=fold).weight)(folds), np.float32(folds))


def test_the_types_of_labels(bins):
    y = {"ids": np.array([2**31 - 1, -(2**31), 0, 1]), "flags": np.ones(4, bool), "large": 2**40 * np.arange(4), "x": X}
    expected = {"ids": np.int32(y["ids"]), "flags": np.ones(4, np.int32), "large": np.float32(y["large"]), "x": X}
    assert_same(hb.dataset(bins, X, y).y, expected)
    assert_same(hb.dataset(bins, X.tolist(), tuple(Y)).y, np.float32(Y))


def test_rows_of_weight_zero_may_hold_anything(bins):
    data = hb.dataset(bins, X, [np.nan, 1e300, 5, 6], weight=[0, 0, 1, 1], offset=[np.inf, np.nan, 0, 0])
    np.testing.assert_array_equal(np.asarray(data.y)[2:], [5, 6])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"X": X[:, :1]}, ValueError, r"X must have 2 features.*\(4, 1\)"),
        ({"X": X[0]}, ValueError, r"X must have shape \[rows, features\]"),
        ({"X": X[None]}, ValueError, r"X must have shape \[rows, features\]"),
        ({"X": X[:0], "y": []}, ValueError, "X is empty"),
        ({"X": X.astype(str)}, TypeError, "X must be a dense array of real numbers"),
        ({"X": [[1, 2], [3]]}, ValueError, "X must be a rectangular array"),
        ({"bins": X}, TypeError, "bins must be a hessboost_jax.Bins"),
        ({"y": {}}, TypeError, "needs labels"),
        ({"y": Y[:3]}, ValueError, r"y must have one entry for each of the 4 rows; got shape \(3,\)"),
        ({"y": 1.0}, ValueError, "y must have one entry"),
        ({"y": np.zeros((4, 0))}, ValueError, "y must have one entry"),
        ({"y": list("abcd")}, TypeError, "y must be a dense array of real numbers"),
        ({"y": [np.nan, 5, 6, 7]}, ValueError, "y must be finite in float32, but row 0 is nan"),
        ({"y": [0, 1, np.inf, np.inf]}, ValueError, "row 2 is inf, and 1 more"),
        ({"y": [0, 1e300, 0, 0]}, ValueError, r"row 1 is 1e\+300"),
        ({"y": np.where(X == 7, np.nan, X)}, ValueError, "row 3 is"),
        ({"y": np.ma.masked_equal([0, 1, 2, 3], 2)}, ValueError, "row 2 is nan"),
        ({"y": {"a": np.array(Y), "b": np.full(4, np.nan)}}, ValueError, r"y\['b'\] must be finite"),
        ({"weight": Y[:3]}, ValueError, "weight must have one entry"),
        ({"weight": X}, ValueError, r"weight must have shape \(4,\)"),
        ({"weight": [1, -1, 1, 1]}, ValueError, "weight must be finite and not negative, but row 1 is -1"),
        ({"weight": [1, 1, np.nan, 1]}, ValueError, "weight .* row 2 is nan"),
        ({"weight": [1, 1, 1, 1e39]}, ValueError, "weight .* row 3"),
        ({"weight": np.zeros(4)}, ValueError, "Every weight is zero"),
        ({"weight": np.full(4, 1e-35)}, ValueError, "Every weight is zero"),
        ({"offset": Y[:3]}, ValueError, "offset must have one entry"),
        ({"offset": [0, np.inf, 0, 0]}, ValueError, "offset must be finite in float32, but row 1"),
        ({"margin": [0, 0, np.nan, 0]}, ValueError, "margin must be finite in float32, but row 2"),
        ({"group": [0, 1]}, ValueError, "one query id for each of the 4 rows"),
    ],
)
def test_bad_input_is_refused(bins, changes, error, message):
    with pytest.raises(error, match=message):
        hb.dataset(**{"bins": bins, "X": X, "y": Y} | changes)


def test_wrong_shapes_are_refused_while_tracing(bins):
    with pytest.raises(ValueError, match="y must have one entry for each of the 4 rows"):
        jax.jit(hb.dataset)(bins, X, np.zeros(3))


def test_more_rows_than_the_sums_hold_are_refused(bins):
    x = np.broadcast_to(X[0], (sums.MAX_ROWS + 1, 2))
    for call in (hb.fit_bins, lambda x: hb.dataset(bins, x, x[:, 0])):
        with pytest.raises(ValueError, match="536,870,913 rows, but the integer sums hold at most 536,870,912"):
            call(x)
        with pytest.raises(ValueError, match="integer sums"):
            jax.eval_shape(call, jax.ShapeDtypeStruct(x.shape, jnp.float32))
