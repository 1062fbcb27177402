"""The kernels for categories, wide columns and the values of splits give the bytes of XLA.

XLA's own results are held to LightGBM's and to the C++ elsewhere.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs

import hessboost_jax as hb
from hessboost_jax._data.layout import Layout, size_for
from hessboost_jax._grower.best_split import _values
from hessboost_jax._grower.plan import Plan
from hessboost_jax._grower.quantise import Precision
from pallas_kernels.feature_search import CategoryParams, Chance
from pallas_kernels.frontier import Children, SplitInfo
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.runtime import backends

MEMBERS, WIDTH = 2, 2
NODES = MEMBERS, WIDTH, 2
CASES = {
    "mixed": ((2, -300, -9, 100), {"max_cat_threshold": 40}),
    "batches": ((40, -700, 2500), {}),
    "narrow": ((1, 4, -9, 31, 255), {}),
    "extra": ((-300, 3, 100, 600), {"extra_trees": True, "count_rows": True}),
    "exact": ((-9, 7, 300, -2000), {"precision": "exact", "monotone_constraints": (1, 0, 0, -1)}),
    "numeric": ((-300, -9, -5000), {"monotone_constraints": (-1, 1, 0)}),
    "longest": ((9000,), {"max_cat_threshold": 1024}),
    "shortest": ((65_535, 5), {"max_cat_threshold": 1}),
}
"""Each feature's levels, or minus its values if it is numeric; and settings."""


@pytest.fixture
def kernels(backend):
    if backend.launch is None:
        pytest.skip("this backend takes the XLA version")
    return backend


def plan_for(values, settings):
    config, categorical = hb.Config(**settings), tuple(np.flatnonzero(np.array(values) > 0).tolist())
    layout = Layout(tuple(size_for(abs(count), count > 0) for count in values), categorical)
    return Plan(config, layout, Precision(config.precision, 1 << 20, counts=config.count_rows))


def random_histograms(rng, plan, values):
    """Small integers make ties, and many levels are empty or have a gradient and no Hessian."""
    histograms = np.zeros((MEMBERS, 2 * WIDTH, *plan.histograms_shape[1:]), np.int32)
    for member, slot, feature in np.ndindex(MEMBERS, 2 * WIDTH, len(values)):
        bins, largest = np.arange(rng.integers(2), abs(values[feature]) + 1), rng.choice([3, 2000])
        bins = bins[rng.random(len(bins)) < rng.choice([0.02, 0.5, 1, 1])]
        cells = rng.integers([-largest, 0], largest + 1, (len(bins), plan.precision.limbs, 2))
        histograms[member, slot, :, bins & 255, plan.layout.first_windows[feature] + (bins >> 8)] = cells
    return histograms


def random_children(rng, smoothed):
    nodes = Nodes(*np.zeros((len(Nodes._fields), *NODES), np.int32))._replace(
        slot=np.stack([rng.permutation(2 * WIDTH).reshape(WIDTH, 2) for _ in range(MEMBERS)]),
        global_count=rng.choice([300, 5000, 200_000], NODES),
    )
    pairs = np.zeros((MEMBERS, WIDTH, 3), np.int32)
    pairs[1, rng.integers(WIDTH), 0] = -1
    # The fields of `SplitConstraints`.
    options = [[0, 1, 1e3], [0, 0, 5], [0, 0, 20], [0, 0, 3], [0, 0.01, 0.2], [-np.inf, -0.3], [np.inf, 0.2]]
    options += [[0.01, 0.5], [-0.1, 0.1], [0, 0.3]] * smoothed
    limits = np.stack([rng.choice(each, NODES) for each in options], -1).astype(np.float32)
    return Children(np.stack(nodes, -1).astype(np.int32), pairs, pairs, limits)


def random_settings(rng):
    reals = (np.float32(rng.choice(each, MEMBERS)) for each in ([0, 1, 500], [0, 10, 1e3], [0, 2, 10]))
    return CategoryParams(*reals, *(np.int32(rng.choice(each, MEMBERS)) for each in ([1, 5, 100], [1, 4, 4, 3000])))


def search(backend, plan, levels, histograms, children, narrow, settings, chance, best):
    features, signs = plan.features, jnp.asarray(plan.signs)
    given = histograms, children, narrow, signs, levels, settings, chance
    gain, cut, subsets = backend.search_features(features, plan.search_rules, *given)
    values = backend.split_values(features, histograms, children, best, functools.partial(_values, plan.split_gain))
    return gain, cut, None if subsets is None else subsets.words, values


@pytest.mark.parametrize("name", runs.slow_but(CASES, "mixed"))
def test_random_histograms(kernels, name):
    values, plan = CASES[name][0], plan_for(*CASES[name])
    features, by_feature = plan.features, (*NODES, len(values))
    levels = np.int32([count for count in values if count > 0]) if plan.layout.categorical else None
    xla = backends.load("xla", jax.default_backend())
    searches = [jax.jit(functools.partial(search, each, plan, levels)) for each in (kernels, xla)]
    owner = np.zeros(features.word_ranges()[:, 1].sum(), int)
    for feature, (first, count) in enumerate(features.word_ranges()):
        owner[first : first + count] = feature
    # The emulator sorts slowly.
    splittable, seeds = 0, 30 if kernels.name != "emulated" else 1 if max(values) > 1000 else 3
    for rng in map(np.random.default_rng, range(seeds)):
        children = random_children(rng, smoothed=name in ("mixed", "extra"))
        numbers = rng.integers(1, 99, (2, *NODES, len(features.narrow)), np.int32)
        chance = Chance(rng.integers(0, 2**32, by_feature, np.uint32), rng.integers(1, 300, by_feature, np.int32))
        best = SplitInfo(None, rng.integers(0, len(values), NODES, np.int32), rng.integers(0, 600, NODES, np.int32))
        arguments = (
            *(random_histograms(rng, plan, values), children, (np.float32(numbers[0]), numbers[1])),
            *(None if levels is None else random_settings(rng), chance if plan.config.extra_trees else None, best),
        )
        live = children.pairs[..., 0] >= 0
        found, expected = (jax.tree.map(lambda x, live=live: np.asarray(x)[live], run(*arguments)) for run in searches)
        np.testing.assert_array_equal(found[0].view(np.int32), expected[0].view(np.int32))
        has_gain = expected[0] > 0
        np.testing.assert_array_equal(found[1][has_gain], expected[1][has_gain])
        if levels is not None:
            np.testing.assert_array_equal(found[2][has_gain[..., owner]], expected[2][has_gain[..., owner]])
        for key, value in expected[3].items():
            # An empty side can give a NaN, whose bits vary.
            np.testing.assert_array_equal(found[3][key].view(np.float32), value.view(np.float32))
        splittable += has_gain[..., features.others].mean()
    assert splittable > seeds / 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["categories", "extra-counted-smoothed", "smoothed-monotone", "symmetric"])
def test_whole_trees(kernels, backend_name, name):
    run, data = runs.RUNS[name], runs.datasets(name)[0]

    def train(backend):
        state = hb.init(jax.random.key(0), run.config.replace(backend=backend), data, 2)
        hypers = hb.grid(run.hyper, max_cat_to_onehot=[2, 20])
        return jax.vmap(lambda hyper: hb.train(state, data, hyper, 2)[0].model)(hypers)

    found = train(backend_name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "choose", lambda _, target: backends.load("xla", target.platform))
        runs.assert_same_bytes(found, train("xla"))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"extra_trees": True, "count_rows": True, "precision": "exact"}], ids=len)
def test_symmetric_trees_of_categories(kernels, backend_name, settings):
    """Only categories carry the signal, and one has missing values, and another too many levels for a window."""
    rng, levels = np.random.default_rng(0), (3, 12, 300)
    codes = np.stack([rng.integers(count, size=1500) for count in levels], 1)
    y = sum(rng.normal(size=count)[own] for count, own in zip(levels, codes.T, strict=True))
    x = np.column_stack([rng.normal(size=1500), codes]).astype(np.float32)
    x[::7, 2] = np.nan
    data = hb.dataset(hb.fit_bins(x, categorical=[1, 2, 3], max_levels=400), x, y)
    hypers = hb.grid(hb.Hyper(learning_rate=1, cat_smooth=2, min_data_per_group=20), max_cat_to_onehot=[4, 400])

    def train(backend):
        config = hb.Config(growth="symmetric", max_depth=6, max_cat_threshold=40, backend=backend, **settings)
        state = hb.init(jax.random.key(0), config, data, 1)
        return jax.vmap(lambda hyper: hb.train(state, data, hyper, 1)[0].model)(hypers)

    found = train(backend_name)
    assert set(np.unique(found.trees.feature)) >= {1, 2, 3}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "choose", lambda _, target: backends.load("xla", target.platform))
        runs.assert_same_bytes(found, train("xla"))
