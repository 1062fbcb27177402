"""Choosing bins: quantiles, few values, special values, categories and wide columns."""

import functools

import jax
import numpy as np
import pytest
from forests import assert_same

import hessboost_jax as hb
from hessboost_jax._data import cuts
from hessboost_jax._data.schema import host_keys
from hessboost_jax._numerics import keys

ROWS = 2000


def cut_points(bins, feature=0):
    edges = np.asarray(bins.edges)[feature]
    return keys.from_keys(edges[edges != keys.BEYOND])


def levels(bins, row=0):
    found = np.asarray(bins.levels)[row]
    return keys.from_keys(found[found != keys.BEYOND])


def fit_column(values, dtype=np.float32, **options):
    return hb.fit_bins(np.array(values, dtype)[:, None], **options)


def bin_weights(values, weight=None, **options):
    """The weight in each bin of one column."""
    values = np.float32(values)
    return np.bincount(np.searchsorted(cut_points(fit_column(values, weight=weight, **options)), values), weight)


def mixed_columns(seed=0):
    """Smooth, skewed, few values, mostly zero, special values, constant, all missing, and two of levels."""
    rng = np.random.default_rng(seed)
    special = rng.choice([np.nan, np.inf, -np.inf, 0, -0.0, 1e-45, -1e-40, 3e38, -3e38, -999], ROWS)
    columns = [
        rng.normal(size=ROWS),
        rng.lognormal(0, 9, ROWS),
        rng.integers(0, 5, ROWS),
        rng.normal(size=ROWS) * (rng.random(ROWS) < 0.3),
        special,
        np.full(ROWS, 7),
        np.full(ROWS, np.nan),
        rng.integers(-3, 9, ROWS),
        np.where(rng.random(ROWS) < 0.1, np.nan, rng.zipf(1.5, ROWS) % 500),
    ]
    return np.float32(columns).T, np.float32(rng.lognormal(0, 1, ROWS) * (rng.random(ROWS) < 0.9))


@pytest.mark.core
@pytest.mark.parametrize("max_bins", [2, 16, 255, 256, 1000])
def test_bins_hold_equal_numbers_of_rows(max_bins):
    counts = bin_weights(np.random.default_rng(0).permutation(10_000) ** 2, max_bins=max_bins)
    assert len(counts) == max_bins
    assert np.all(np.abs(counts - 10_000 / max_bins) <= 1)


@pytest.mark.parametrize("scale", [1, 1e-25, 1e30])
def test_bins_hold_equal_weights(scale):
    values = np.random.default_rng(0).normal(size=10_000)
    weight = np.exp(values) * scale
    totals = bin_weights(values, weight, max_bins=20)
    assert len(totals) == 20
    # Each end of a bin is off by at most half a row.
    assert np.all(np.abs(totals - weight.sum() / 20) <= weight.max())


def test_a_common_value_has_its_own_bin_and_wastes_no_others():
    values = np.append(np.zeros(9000), np.random.default_rng(0).normal(size=1000))
    counts = bin_weights(values, max_bins=50)
    assert 9000 in counts
    assert 48 <= len(counts) <= 50
    assert np.sort(counts)[-2] <= 1000 / 48 + 1


def test_no_column_gets_more_than_max_bins():
    rng = np.random.default_rng(0)
    for max_bins in rng.integers(2, 40, 200):
        weight = rng.pareto(rng.uniform(0.3, 3), rng.integers(2, 120))
        totals = bin_weights(np.arange(len(weight)), weight, max_bins=max_bins)
        assert min(2, len(weight)) <= len(totals) <= max_bins and totals.min() > 0


@pytest.mark.core
def test_few_values_get_a_bin_each_however_rare():
    values = np.repeat([-4, 0, 1, 2, 10], [1, 5000, 1, 1, 300])
    np.testing.assert_array_equal(cut_points(fit_column(values, max_bins=5)), [-2, 0.5, 1.5, 6])


def test_neighbouring_floats_and_infinities_are_told_apart_and_zeros_are_not():
    values = np.float32([-np.inf, -3.4e38, -1e-45, 0, 1e-45, 1, 1 + 2**-23, 1 + 2**-22, 3.4028235e38, np.inf])
    cuts = cut_points(fit_column([*values, -0.0, np.nan]))
    np.testing.assert_array_equal(np.searchsorted(cuts, values), range(len(values)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_missing_values_take_no_part(dtype):
    values = np.random.default_rng(0).normal(size=1024)
    expected = cut_points(fit_column(values, dtype, max_bins=16))
    for marker in (np.nan, -999, 0.1, -np.inf):
        bins = fit_column([*values, *[marker] * 500, *[np.nan] * 524], dtype, max_bins=16, missing=marker)
        np.testing.assert_array_equal(cut_points(bins), expected)
    assert not cut_points(fit_column([np.nan] * 3, dtype)).size
    assert not cut_points(fit_column([5], dtype)).size


def test_masked_entries_are_missing():
    assert_same(hb.fit_bins(np.ma.masked_equal([[1], [2], [9]], 9)), fit_column([1, 2, np.nan]))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"max_bins": 20, "sample_size": 700, "max_levels": 40, "missing": -999}, marks=pytest.mark.core),
        {"max_bins": 600},
    ],
    ids=["sampled", "many bins"],
)
def test_the_host_and_a_jitted_call_choose_the_same_bins(options):
    fit = functools.partial(hb.fit_bins, categorical=[7, 8], **options)
    jitted = jax.jit(lambda x, weight, seed: fit(x, weight=weight, seed=seed))
    for seed in range(3):
        x, weight = mixed_columns(seed)
        weight = weight if seed else np.ones_like(weight)
        host, traced = fit(x, weight=weight, seed=seed), jitted(x, weight, seed)
        assert host.schema == traced.schema
        for feature in range(9):
            assert_same(cut_points(traced, feature), cut_points(host, feature))
        for row in range(2):
            assert_same(levels(traced, row), levels(host, row))


def test_one_row_of_many_features_under_jit():
    bins = jax.jit(hb.fit_bins)(np.ones((1, 35), np.float32))
    assert bins.edges.shape[0] == 35 and np.all(np.asarray(bins.edges) == keys.BEYOND)


def test_the_seed_picks_a_fair_sample():
    values = np.arange(50_000)
    first, again, other = (cut_points(fit_column(values, max_bins=10, sample_size=5000, seed=s)) for s in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    # A quantile of 5,000 rows deviates by at most 0.7% of the range; this is four times that.
    np.testing.assert_allclose([first, other], [np.arange(1, 10) * 5000] * 2, atol=1400)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sample_size", [500, 1950, ROWS])
def test_rows_of_weight_zero_change_nothing(dtype, sample_size):
    x, weight = mixed_columns()
    x = x.astype(dtype)
    # The new values would be refused as levels, and would make float64 columns wide.
    spoilt = np.where(weight[:, None] > 0, x, 1e6 + np.arange(ROWS)[:, None] / 1000).astype(dtype)
    fit = functools.partial(hb.fit_bins, categorical=[7, 8], max_bins=30, sample_size=sample_size)
    assert_same(fit(spoilt, weight=weight), fit(x, weight=weight))
    if sample_size > 500:
        assert_same(fit(spoilt, weight=weight > 0), fit(x[weight > 0]))


def test_levels_are_the_values_that_occur():
    x = np.float32([[7, 0.5], [-2, 1.5], [np.nan, 1.5], [0, 2.5], [7, 2.5], [99, 2.5], [1e6, 2.5]])
    bins = hb.fit_bins(x, categorical=[0], missing=99)
    np.testing.assert_array_equal(levels(bins), [-2, 0, 7, 1e6])
    assert_same(hb.fit_bins(x, categorical=np.array([True, False]), missing=99), bins)
    np.testing.assert_array_equal(levels(fit_column(range(5000), categorical=[0])), range(5000))


def test_the_heaviest_levels_are_kept():
    bins = fit_column([5, 1, 1, 2, 3, 4], categorical=[0], weight=[9, 1, 1, 1, 2, 2], max_levels=3)
    np.testing.assert_array_equal(levels(bins), [1, 3, 5])


WIDE = {
    "dates": np.array([20180103, 20180104]),
    "dates as floats": np.array([20180103.0, 20180104.0]),
    "dates as int32": np.int32([20180103, 20180104]),
    "times": 1_700_000_000 + 30 * np.arange(200),
    "ids": 2**62 + np.arange(9),
    "ends of int64": np.array([-(2**63), -(2**63) + 1, 2**63 - 2, 2**63 - 1]),
    "neighbours": np.array([-np.inf, -1e300, 0, 5e-324, 1, 1 + 2**-52, 1e300, np.inf]),
}


@pytest.mark.parametrize(
    ("name", "categorical"), [(name, kind) for name in WIDE for kind in (None, [0]) if name != "neighbours" or not kind]
)
def test_wide_values_get_a_bin_each(name, categorical):
    x = WIDE[name][:, None]
    bins = hb.fit_bins(x, categorical=categorical)
    encoded = hb.encode(bins, x)
    assert encoded.dtype == np.uint32 and encoded.shape == (len(x), 2)
    table = np.asarray(bins.levels if categorical else bins.edges)[0]
    np.testing.assert_array_equal(np.searchsorted(table, encoded[:, 0].view(np.int32)), range(len(x)))


def test_many_wide_values_get_quantile_bins():
    x = (2**60 + np.random.default_rng(0).permutation(6000))[:, None]
    bins = hb.fit_bins(x, max_bins=300)
    np.testing.assert_array_equal(np.bincount(host_keys(bins.schema, x)[:, 0]), [20] * 300)


def test_a_value_beside_the_missing_one_is_not_missing():
    x = np.array([[0], [2**40], [2**40 + 1]])
    found = host_keys(hb.fit_bins(x, missing=2**40).schema, x)[:, 0]
    assert found[1] == keys.MISSING and keys.MISSING < found[0] < found[2]


def test_ordinary_float64_columns_are_not_wide():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=50_000), rng.random(50_000).round(2), rng.integers(0, 2**31, 50_000)])
    bins = hb.fit_bins(x)
    assert_same(bins, hb.fit_bins(np.float32(x)))
    assert_same(hb.encode(bins, x), np.float32(x))


def test_input_that_would_be_misread_is_refused():
    x = WIDE["times"][:, None]
    bins = hb.fit_bins(x)
    with pytest.raises(TypeError, match=r"Columns \[0\] hold values that float32 cannot tell apart, and X is float32"):
        hb.encode(bins, np.float32(x))
    with pytest.raises(TypeError, match=r"X is traced.*encode"):
        jax.jit(hb.encode)(bins, x)
    with pytest.raises(ValueError, match="encoded for another model"):
        hb.encode(bins, hb.encode(hb.fit_bins(x + 1), x))
    with pytest.raises(TypeError, match="outside the transformation"):
        jax.jit(lambda weight: hb.fit_bins(x, weight=weight))(np.ones(len(x)))


GOOD = np.zeros((4, 3), np.float32)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.zeros(4), {}, ValueError, r"shape \[rows, features\].*X\[:, None\]"),
        (np.zeros((0, 3)), {}, ValueError, "X is empty"),
        (np.zeros((3, 0)), {}, ValueError, "X is empty"),
        ([["a"]], {}, TypeError, "real numbers"),
        (GOOD + 1j, {}, TypeError, "real numbers"),
        (np.uint64([[2**63]]), {}, ValueError, "beyond int64"),
        (GOOD, {"max_bins": 1}, ValueError, "max_bins must be from 2 to 65,535"),
        (GOOD, {"max_bins": 65_536}, ValueError, "max_bins must be from 2 to 65,535"),
        (GOOD, {"max_bins": 16.0}, TypeError, "max_bins must be an integer"),
        (GOOD, {"sample_size": 0}, ValueError, "sample_size"),
        (GOOD, {"max_levels": 0}, ValueError, "max_levels"),
        (GOOD, {"seed": -1}, ValueError, "seed"),
        (GOOD, {"missing": "NA"}, TypeError, "missing must be a number"),
        (GOOD, {"weight": [1, 1, -1, 1]}, ValueError, "weight .* row 2"),
        (GOOD, {"categorical": [3]}, ValueError, "categorical must be from 0 to 2"),
        (GOOD, {"categorical": [True]}, ValueError, "mask of 1 entries"),
        (GOOD, {"categorical": 0}, TypeError, "categorical must be a list"),
        (GOOD + 0.5, {"categorical": [1]}, ValueError, "Column 1 is categorical.* 0.5"),
        (GOOD + np.inf, {"categorical": [1]}, ValueError, "Column 1 is categorical.* inf"),
    ],
)
def test_bad_input_is_refused(x, options, error, message):
    with pytest.raises(error, match=message):
        hb.fit_bins(x, **options)


def test_traced_integers_that_float32_could_blur_are_refused():
    with pytest.raises(TypeError, match="traced int32"):
        jax.jit(hb.fit_bins)(np.int32([[20180103], [20180104]]))


def test_edges_by_rank_are_the_general_edges_wherever_they_apply():
    rng, applied = np.random.default_rng(0), 0
    for _ in range(400):
        rows, max_bins = int(rng.integers(1, 4000)), int(rng.integers(2, 40))
        values = (rng.normal(size=rows) * 10.0 ** rng.integers(0, 5)).round().astype(np.float32)
        values[rng.integers(0, rows, 6)] = [np.nan, np.nan, np.inf, -np.inf, 0.0, -0.0]
        weight = np.full(rows, rng.choice([1, 2, 3, 77, 1 << 17]), np.int32)
        if (found := cuts.edges_by_rank(values, weight, max_bins)) is not None:
            applied += 1
            np.testing.assert_array_equal(found, cuts.edges(keys.to_keys(values), weight, max_bins).table)
    assert 100 < applied < 350
