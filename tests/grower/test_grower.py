"""The wave grower against one-at-a-time growth in NumPy, from the same integers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import runs

import hessboost_jax as hb
from hessboost_jax._data.layout import Layout
from hessboost_jax._grower.grower import TreeInputs, grow_with
from hessboost_jax._grower.plan import BinnedRows, Plan, tree_params
from hessboost_jax._grower.quantise import Precision, quantise, with_counts
from hessboost_jax._numerics import hashing, keys
from hessboost_jax._settings.hyper import on_device

ROWS = 1501
LAYOUT = Layout((256, 256, 1024, 256, 256, 256))
LEAFWISE = hb.Config(max_leaves=24)
DEPTHWISE = hb.Config(growth="depthwise", max_depth=6, max_leaves=24)
SYMMETRIC = hb.Config(growth="symmetric", max_depth=4)
EXTRA = hb.Config(max_leaves=24, extra_trees=True, count_rows=True)
VALUES = np.array([255, 39, 999, 2, 255, 39])


@functools.cache
def grower(backend, config, width):
    if backend.name == "cpu" and width > 1 and config.growth != "symmetric":
        pytest.skip("it splits one node at a time")
    plan = Plan(config, LAYOUT, Precision("int32", ROWS, counts=config.count_rows), width=width)

    @jax.jit
    def grow(bins, grad, hess, active, hyper):
        grad, hess = (jnp.where(active, x, 0)[None] for x in (grad, hess))
        draws = hashing.draw(np.uint32(1), jnp.arange(ROWS))[None]
        integers = quantise(grad, hess, active.sum(dtype=jnp.int32), draws, plan.precision)
        limits = tree_params(plan, on_device(hyper)[0], integers, active.sum(dtype=jnp.int32), jnp.uint32(0))
        values = with_counts(integers.values, plan.precision)
        inputs = TreeInputs(values, active, grad, hess, integers.powers, limits)
        words = LAYOUT.packing.pack(bins[:, LAYOUT.features])
        edges = np.where(np.arange(1023) < VALUES[:, None] - 1, 0, keys.BEYOND).astype(np.int32)
        binned = BinnedRows(words, None, None, jnp.asarray(edges))
        grown = grow_with(plan, backend, binned, jax.tree.map(lambda x: x[None], inputs))
        return jax.tree.map(lambda x: x[0], grown), integers

    return grow


def table(rng):
    """Bins with missing values in some columns, a wide column, a two-valued one, and a copy to make ties."""
    bins = rng.integers(1, [256, 40, 1000, 3, 256, 2], (ROWS, 6), np.int32)
    bins[:, :3] *= rng.random((ROWS, 3)) > 0.1
    bins[:, 5] = bins[:, 1]
    signal = np.sin(bins[:, 0] / 30) * (bins[:, 1] - 20) / 10 + (bins[:, 2] > 700) + (bins[:, 0] == 0) + bins[:, 3]
    return bins, (signal - signal.mean() + rng.normal(size=ROWS)).astype(np.float32)


def random_cuts(turns):
    path = functools.reduce(hashing.draw, turns, np.uint32(0))
    seed = hashing.draw(hashing.draw(np.uint32(0), int(hashing.Stream.CUTS)), path)
    return 1 + hashing.draw(seed, np.arange(6)) % (VALUES - 1)


def compare(grow, config, bins, grad, hess, active, max_leaves=24, max_depth=0, **settings):
    hyper = hb.Hyper(max_leaves=max_leaves, max_depth=max_depth, random_strength=0, **settings)
    grown, integers = jax.device_get(grow(bins, grad, hess, active, hyper))
    g, h = (integers.values[0, :, k] * 2.0 ** int(unit.power) for k, unit in enumerate(integers[1:3]))
    names = ("reg_lambda", "reg_alpha", "min_child_weight", "min_child_samples", "min_split_gain")
    depth = max_depth or config.max_depth or 99
    limits = oracle.Limits(max_leaves, depth, config.growth == "depthwise", *(getattr(hyper, name) for name in names))
    limits.count_rows, limits.random_cuts = config.count_rows, random_cuts if config.extra_trees else None
    splits, leaf = (oracle.grow_symmetric if config.growth == "symmetric" else oracle.grow)(bins, g, h, active, limits)
    shape, count = grown.tree, len(splits)
    assert shape.num_leaves == count + 1
    found = list(zip(shape.feature, shape.cut >> 1, shape.cut & 1 == 1, strict=True))
    assert found[:count] == [split[1:] for split in splits]
    np.testing.assert_array_equal(grown.leaf, leaf)
    np.testing.assert_array_equal(shape.leaf_rows, np.bincount(leaf[active], minlength=config.leaf_limit))
    sums = [np.bincount(leaf[active], x[active].astype(float), config.leaf_limit) for x in (grad, hess)]
    np.testing.assert_allclose(grown.leaf_totals[:, 0], sums, rtol=3e-7)  # Wide integer sums, rounded to float32.
    return splits


@pytest.mark.parametrize(
    ("config", "width"),
    [
        pytest.param(LEAFWISE, 1, marks=pytest.mark.core),
        *((LEAFWISE, 3), (LEAFWISE, 16), runs.slow(DEPTHWISE, 1), (DEPTHWISE, 16), (SYMMETRIC, 8)),
        *(runs.slow(EXTRA, 1), (EXTRA, 16), runs.slow(SYMMETRIC.replace(extra_trees=True), 8)),
    ],
    ids=lambda value: getattr(value, "growth", str(value)) + "-extra" * getattr(value, "extra_trees", False),
)
def test_trees_equal_the_oracle_at_any_width(backend, config, width):
    grow, sizes = grower(backend, config, width), set()
    seeds = 3 if backend.name == "emulated" else 25
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        options = {
            "reg_lambda": [0, 1, 30],
            "reg_alpha": [0, 0, 3],
            "min_child_weight": [0, 0, 25],
            "min_child_samples": [1, 5, 40],
            "min_split_gain": [0, 0, 8],
            "max_leaves": [24, 24, 7, 2],
            "max_depth": [0, 0, 3],
        }
        settings = {name: rng.choice(values) for name, values in options.items()}
        hess, active = rng.uniform(0.1, 2, ROWS).astype(np.float32), rng.random(ROWS) < rng.choice([0.3, 1])
        sizes.add(len(compare(grow, config, *table(rng), hess, active, **settings)))
    assert len(sizes) > seeds // 7


@pytest.mark.parametrize("width", [1, 16])
def test_a_chain_as_deep_as_it_has_leaves(backend, width):
    bins = np.ones((ROWS, 6), np.int32)
    bins[:12, 0] = np.arange(13, 1, -1)
    grad = np.where(bins[:, 0] > 1, (-3.0) ** bins[:, 0], 0).astype(np.float32)
    arrays = bins, grad, np.ones(ROWS, np.float32), np.ones(ROWS, bool)
    splits = compare(grower(backend, LEAFWISE, width), LEAFWISE, *arrays, min_child_samples=1, reg_lambda=0)
    assert [split[2] for split in splits] == list(range(12, 0, -1))


def test_splits_stay_right_when_the_mean_gradient_is_1000_times_its_spread(backend):
    for seed in range(1 if backend.name == "emulated" else 10):
        bins, grad = table(np.random.default_rng(seed))
        arrays = bins, grad + 1000 * grad.std(), np.ones(ROWS, np.float32), np.ones(ROWS, bool)
        assert len(compare(grower(backend, LEAFWISE, 1), LEAFWISE, *arrays, reg_lambda=0, max_leaves=8)) == 7
