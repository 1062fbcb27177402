"""histogram and Bins.cuts, against np.add.at over the raw features."""

import functools

import cards
import jax
import numpy as np
import pytest
import runs
from runs import assert_same_bytes
from sharded_runs import mesh

import hessboost_jax as hb

ROWS, CATEGORICAL = 701, (1, 3)


@functools.cache
def table():
    """Numbers in 400 bins, 5 levels, times that float32 would blur, 300 levels, and a flag; with missing values."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=ROWS).astype(np.float32), *rng.integers(0, [5, 90, 300, 2], (ROWS, 4)).T])
    x[:, 2] += 1_700_000_000
    x[rng.random(x.shape) < 0.05] = np.nan
    return x, hb.dataset(hb.fit_bins(x, max_bins=400, categorical=CATEGORICAL), x, weight=rng.random(ROWS))


def by_numpy(values, node=0, num_nodes=1):
    x, data = table()
    sums = np.zeros((num_nodes, x.shape[1], 1024, *values.shape[1:]))
    for feature, column in enumerate(x.T):
        bins = np.where(np.isnan(column), 0, 1 + np.searchsorted(data.bins.cuts(feature), column))
        np.add.at(sums, (node, feature, bins), values)
    return sums


@pytest.mark.parametrize(("tail", "num_nodes"), [((3,), 5), runs.slow((), 1), runs.slow((2, 2), 300)])
def test_whole_numbers_are_exact(backend_name, tail, num_nodes):
    for seed in range(1 if backend_name == "mosaic" else 5):
        rng = np.random.default_rng(seed)
        # The magnitudes of each column add up to 2**24, which is as far as the promise goes.
        sizes = rng.multinomial(2**24, rng.dirichlet(np.full(ROWS, 0.1)), tail or None)
        values = np.moveaxis(sizes * rng.choice([-1, 1], sizes.shape), -1, 0)
        node = rng.integers(0, max(1, num_nodes - 1), ROWS)
        nodes = {"node": node, "num_nodes": num_nodes} if num_nodes > 1 else {}
        found = hb.histogram(table()[1], values, backend=backend_name, **nodes)
        np.testing.assert_array_equal(found, by_numpy(values, node, num_nodes).astype(np.float32), strict=True)


def test_each_column_has_its_own_grain_and_the_order_of_the_rows_changes_no_bit():
    rng, data = np.random.default_rng(0), table()[1]
    values = (rng.normal(size=(ROWS, 3)) * [1e-20, 1, 1e30]).astype(np.float32)
    node, order = rng.integers(0, 5, ROWS), rng.permutation(ROWS)
    found, expected = hb.histogram(data, values, node=node, num_nodes=5), by_numpy(values, node, 5)
    # Each row in a bin is off by at most half a grain, and the sum is then rounded to float32.
    grain = 2.0**-30 * np.abs(values).sum(0)
    assert np.all(np.abs(found - expected) <= by_numpy(np.ones((ROWS, 1)), node, 5) * grain + 2.0**-24 * abs(expected))
    assert_same_bytes(hb.histogram(data.take(order), values[order], node=node[order], num_nodes=5), found)


def test_a_bad_traced_value_makes_nan_in_its_own_member_alone():
    rng = np.random.default_rng(0)
    values, node = rng.integers(-9, 9, (3, ROWS, 2)).astype(np.float32), rng.integers(0, 2, (3, ROWS))
    expected = np.float32([by_numpy(*each, 2) for each in zip(values, node, strict=True)])
    values[1, 5, 0], node[2, 7] = np.inf, 2
    expected[1, ..., 0] = expected[2] = np.nan
    found = jax.vmap(lambda values, node: hb.histogram(table()[1], values, node=node, num_nodes=2))(values, node)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_members_that_do_not_fit_at_once_run_in_turn(monkeypatch):
    monkeypatch.setattr("hessboost_jax._boosting.histogram.MAX_BATCH", 2)
    values = np.random.default_rng(0).integers(-9, 9, (3, ROWS))
    found = jax.vmap(lambda values: hb.histogram(table()[1], values))(values)
    np.testing.assert_array_equal(found, [by_numpy(each) for each in values])


@pytest.mark.parametrize("explicit", [False, runs.slow(True)])
def test_sharded_rows_change_no_bit(explicit):
    rng, data = np.random.default_rng(0), table()[1]
    sums = functools.partial(hb.histogram, values=rng.normal(size=(ROWS, 3)), node=np.arange(ROWS) % 5, num_nodes=5)
    assert_same_bytes(sums(hb.shard(data, mesh(4, explicit=explicit))), sums(data))


def test_cuts_by_name_and_of_named_levels():
    pd = pytest.importorskip("pandas")
    bins = hb.fit_bins(pd.DataFrame({"size": [1.0, 2.0, 4.0], "kind": ["b", "a", "b"], "id": 2**60 + np.r_[0, 2, 6]}))
    assert bins.cuts("size").tolist() == [1.5, 3.0] and bins.cuts("size").dtype == np.float32
    assert bins.cuts("kind").tolist() == ["a", "b"]
    assert bins.cuts(2).tolist() == [2**60 + 1, 2**60 + 4]
    for feature, message in (("sise", "Did you mean 'size'"), (3, "from 0 to 2"), (-1, "from 0 to 2")):
        with pytest.raises(ValueError, match=message):
            bins.cuts(feature)
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda bins: bins.cuts(0), bins)


def test_wrong_arguments_are_named():
    data, ones, node = table()[1], np.ones((ROWS, 3)), np.arange(ROWS) % 5
    spoilt = jax.jit(hb.Dataset.take)(data, np.arange(ROWS) + 1)
    for given, changes, error, message in [
        (data, {"values": ones[1:]}, ValueError, "values must have one entry for each of the 701 rows"),
        (data, {"values": 1.0}, ValueError, "values must have one entry"),
        (data, {"values": ones * np.where(node == 3, np.nan, 1)[:, None]}, ValueError, "finite in float32, but row 3"),
        (data, {"node": node[1:]}, ValueError, "node must have one entry"),
        (data, {"node": node[:, None]}, ValueError, "node must have one axis"),
        (data, {"node": node / 2}, TypeError, "node must hold integers"),
        (data, {"node": node - 1}, ValueError, "node is out of range: entry 0 is -1"),
        (data, {"num_nodes": 4}, ValueError, "entry 4 is 4, but must be from 0 to 3"),
        (data, {"node": None}, ValueError, "num_nodes=5 needs node"),
        (data, {"num_nodes": 1 << 20}, ValueError, "must take under 8"),
        (data, {"backend": "cuda"}, ValueError, "backend must be one of"),
        (spoilt, {}, ValueError, "index given to take was out of range"),
    ]:
        with pytest.raises(error, match=message):
            hb.histogram(given, **{"values": ones, "node": node, "num_nodes": 5} | changes)
    with pytest.raises(TypeError, match="stop_gradient"):
        jax.eval_shape(jax.grad(lambda values: hb.histogram(data, values).sum()), ones)


@cards.needs_kernels
def test_on_cuda_a_sweep_is_one_call_of_the_kernel_for_each_width_of_column():
    def sums(data, values):
        return hb.histogram(data, values, node=np.arange(ROWS) % 5, num_nodes=5)

    with cards.mocked("H100"):
        traced = jax.jit(jax.vmap(sums, (None, 0))).trace(table()[1], np.ones((3, ROWS), np.float32))
        assert cards.kernels(traced.lower(lowering_platforms=("cuda",)).as_text()) == ["histogram"] * 2
