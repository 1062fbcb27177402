"""Going on from a model with other bins."""

import jax
import numpy as np
import pytest
from forests import assert_same, random_model

import hessboost_jax as hb
from hessboost_jax._data import wide
from hessboost_jax._data.schema import host_keys, narrow, positions
from hessboost_jax._model.merge import adopt, lacks_levels
from hessboost_jax._model.validate import validate
from hessboost_jax._numerics import keys

ROWS = 400


def table(seed, numeric, coded, dtype=np.float64):
    """Two columns drawn from the given values, and two ordinary ones. Columns 1 and 3 are categorical."""
    rng = np.random.default_rng(seed)
    columns = [np.array(numeric, dtype), np.array(coded, dtype), np.arange(-50, 50), np.arange(seed, seed + 25)]
    return np.stack([rng.choice(column, ROWS).astype(dtype) for column in columns], 1)


def fit(x, **options):
    return hb.fit_bins(x, categorical=[1, 3], **options)


SMALL, TIMES, IDS = np.arange(-20, 20), 1_700_000_000 + 30 * np.arange(40), 2**60 + np.arange(40)
FAR = 1_700_000_000 + 128 * np.arange(-10, 10)
CASES = {
    "narrow on both sides": (table(0, SMALL / 3, SMALL), table(9, SMALL / 7, SMALL * 3)),
    "wide on both sides": (table(0, TIMES, TIMES), table(9, TIMES + 7, TIMES + 300)),
    "wide in the model": (table(0, TIMES, TIMES), table(9, FAR, SMALL)),
    "wide in the data": (table(0, FAR, SMALL), table(9, TIMES, [*TIMES, *SMALL[::2]])),
    "int64 and float64": (table(0, IDS, IDS, np.int64), table(9, TIMES + 0.25, TIMES)),
    "int64 and narrow": (table(0, SMALL * 2**56 + 2**37, SMALL, np.int64), table(9, IDS, IDS, np.int64)),
}


def probes(x):
    """The rows, their neighbours in their own type, and missing values."""
    if x.dtype == np.int64:
        return [x, x + 1, x - 1]
    beside = [np.column_stack([np.nextafter(x[:, 0], side), x[:, 1:] + 1]) for side in (-np.inf, np.inf)]
    return [x, *beside, np.where(np.random.default_rng(0).random(x.shape) < 0.3, np.nan, x)]


def check_lookup(bins, model, lookup, x):
    """Each row is in the same bin by the bins' own keys as by the model's."""
    own, united = host_keys(bins.schema, x), host_keys(model.schema, x)
    for feature in (0, 2):
        np.testing.assert_array_equal(
            np.searchsorted(lookup.edges[feature], united[:, feature]),
            np.searchsorted(bins.edges[feature], own[:, feature]),
        )
    for row, feature in enumerate((1, 3)):
        bin_of = {key: n for n, key in enumerate(bins.levels[row].tolist(), 1) if key != keys.BEYOND}
        level_of = {key: n for n, key in enumerate(model.levels[row].tolist(), 1) if key != keys.BEYOND}
        pairs = {(bin_of[a], level_of[b]) for a, b in zip(own[:, feature], united[:, feature], strict=True)}
        assert {pair for pair in enumerate(lookup.level_of_bin[row].tolist()) if pair[1]} == pairs
        assert {pair[::-1] for pair in enumerate(lookup.bin_of_level[row].tolist()) if pair[1]} == pairs
    assert lookup.level_of_bin.shape == (2, bins.levels.shape[1] + 1)
    assert lookup.bin_of_level.shape == (2, model.levels.shape[1] + 1)


@pytest.mark.parametrize("case", CASES)
def test_predictions_stay_and_the_bins_can_be_expressed(case):
    old, new = CASES[case]
    model, bins = random_model(fit(old)), fit(new)
    merged, lookup = adopt(model, bins)
    validate(merged)
    for x in (*probes(old), *probes(new)):
        if case == "int64 and float64" and x.dtype == np.float64:  # That type rounds the model's levels.
            for each in (model, merged):
                with pytest.raises(TypeError, match="float64 cannot tell apart"):
                    hb.predict(each, x)
        else:
            assert_same(hb.predict(merged, x), hb.predict(model, x))
    check_lookup(bins, merged, lookup, new)
    assert_same(adopt(merged, bins), (merged, lookup))


@pytest.mark.core
@pytest.mark.parametrize("case", ["narrow on both sides", "wide on both sides"])
def test_the_same_bins_change_nothing(case):
    x = CASES[case][0]
    model = random_model(fit(x))
    merged, lookup = adopt(model, fit(x))
    assert_same(merged, model)
    assert_same(lookup.edges, fit(x).edges)


def test_without_categories_there_are_no_level_tables():
    old, new = CASES["wide in the data"]
    model = random_model(hb.fit_bins(old))
    merged, lookup = adopt(model, hb.fit_bins(new))
    assert lookup.level_of_bin is None and lookup.bin_of_level is None and merged.levels is None
    assert_same(hb.predict(merged, new), hb.predict(model, new))


@pytest.mark.core
def test_under_jit_and_vmap():
    old, new = CASES["narrow on both sides"][0], table(9, SMALL / 7, SMALL * 2)
    models, bins = [random_model(fit(old), seed) for seed in (0, 1)], fit(new)
    stacked = jax.jit(jax.vmap(adopt, (0, None)))(jax.tree.map(lambda *arrays: np.stack(arrays), *models), bins)
    for member, model in enumerate(models):
        merged, lookup = jax.tree.map(lambda array, member=member: np.asarray(array)[member], stacked)
        validate(merged)
        check_lookup(bins, merged, lookup, new)
        assert_same(hb.predict(merged, new), hb.predict(model, new))


def test_a_traced_init_keeps_the_shapes_of_a_model():
    x = CASES["narrow on both sides"][0]
    data = hb.dataset(fit(x), x, x[:, 2])
    start = jax.jit(lambda model, data: hb.init(jax.random.key(0), hb.Config(), data, 9, model=model))
    model = hb.init(jax.random.key(0), hb.Config(), data, 9).model
    found, statuses = jax.lax.scan(lambda model, _: ((s := start(model, data)).model, s.status), model, length=3)
    assert_same(found, model)
    assert not statuses.any()

    crowded = CASES["narrow on both sides"][1]
    failed = start(model, hb.dataset(fit(crowded), crowded, x[:, 2]))
    assert_same(failed.model, model)
    with pytest.raises(ValueError, match=r"more new levels.*outside jit"):
        hb.check(failed)


def test_traced_bins_with_more_room_for_levels_widen_the_model():
    old, new = table(0, SMALL, SMALL[:5]), table(9, SMALL, SMALL * 3)
    model, bins = random_model(fit(old)), fit(new)
    merged, lookup = jax.jit(adopt)(model, bins)
    assert not lacks_levels(lookup, bins)
    check_lookup(bins, merged, lookup, new)


def test_float32_thresholds_keep_their_rounding_boundary_at_full_width():
    rng = np.random.default_rng(0)
    special = [0, -1e-45, 1e-45, 3.4028235e38, -3.4028235e38, -np.inf, 2**53, 2**63, -(2**63), 2**24]
    values = np.float32([*special, *(rng.normal(size=300) * 2.0 ** rng.integers(-10, 66, 300))])
    thresholds = np.unique(keys.to_keys(values)[:, None] + [-1, 0, 1]).astype(np.int32)
    union, (moved, _) = wide.unite((None, np.array([0.5])), (thresholds, np.int32([0])), categorical=False)
    middles = union.real
    floats = [middles, np.nextafter(middles, np.inf), np.nextafter(middles, -np.inf), [np.inf, -np.inf]]
    integers = middles[np.abs(middles) < 2.0**63].astype(np.int64)[:, None] + np.arange(-2, 3)
    for x in (np.concatenate(floats), integers.ravel(), np.array([2**63 - 1, -(2**63)])):
        expected = keys.to_keys(narrow(x))[:, None] <= thresholds
        np.testing.assert_array_equal(positions(union, x)[0][:, None] <= moved, expected)


def test_other_columns_are_refused():
    x = CASES["narrow on both sides"][0]
    model = random_model(fit(x))
    with pytest.raises(ValueError, match="number of features: 4 in the model, 3 in"):
        adopt(model, hb.fit_bins(x[:, :3], categorical=[1]))
    with pytest.raises(ValueError, match=r"categorical features: \[1, 3\] in the model, \[1\] in"):
        adopt(model, hb.fit_bins(x, categorical=[1]))
    with pytest.raises(ValueError, match="missing value: None in the model, -1 in"):
        adopt(model, fit(x, missing=-1))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(adopt)(model, fit(CASES["wide in the data"][1]))


def test_values_that_one_side_reads_as_one_are_refused():
    x = table(0, SMALL, [2**24, 5])
    with pytest.raises(ValueError, match="Column 1 is wide in the data"):
        adopt(random_model(fit(x.astype(np.float32))), fit(table(0, SMALL, [2**24, 2**24 + 1])))
    with pytest.raises(ValueError, match="Column 0 is wide in the data"):
        adopt(random_model(fit(x, missing=TIMES[0])), fit(table(0, TIMES, SMALL), missing=TIMES[0]))
