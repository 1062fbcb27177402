"""SHAP values and interactions, against Shapley's definition and against LightGBM, XGBoost and the shap package."""

import dataclasses
import functools
import inspect
import itertools
import math
import re

import cards
import jax
import numpy as np
import pytest
from forests import random_model, walk
from runs import slow

import hessboost_jax as hb
from hessboost_jax._explain import quadrature
from hessboost_jax._explain.interactions import explain_pairs
from hessboost_jax._explain.shap import explain, explain_against
from hessboost_jax._explain.tree_blocks import DEVICE_BLOCKS, Blocks
from hessboost_jax._numerics import keys
from hessboost_jax._objectives.links import OutputSpec
from pallas_kernels.runtime import platform_choice

THREE = OutputSpec("multiclass", 3, False, "softmax")
# Values are sums of some dozens of float32 terms of about 1.
assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=5e-6)


def table(rows, seed):
    """Five features with missing values. The last has levels, of which a later seed brings new ones."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 5)).astype(np.float32).round(1)
    x[:, 4] = rng.integers(0, 40 + 10 * seed, rows)
    x[rng.random(x.shape) < 0.1] = np.nan
    return x


BINS, X = hb.fit_bins(table(300, 0), categorical=[4]), table(23, 1)
BACKGROUND = table(11, 2)


def worth(model, at, x, known, node):
    """The cover of a node, and its mean [sets, rows, values] when each set of features is known."""
    tree = jax.tree.map(lambda array: array[at], model.trees)
    if node < 0:
        covers = tree.leaf_rows if tree.leaf_rows.any() else tree.leaf_hessian.view(np.float32)
        return float(covers[~node]), model.leaves[at][~node].astype(float) * np.ones((len(known), len(x), 1))
    (a, left), (b, right) = (worth(model, at, x, known, side[node]) for side in (tree.left, tree.right))
    column = x[:, tree.feature[node]]
    goes_left = column <= keys.from_keys(tree.threshold[node])
    if tree.feature[node] in model.schema.categorical:
        levels = {level: number + 1 for number, level in enumerate(keys.from_keys(model.levels[0]).tolist())}
        bits = np.unpackbits(tree.categories[node].view(np.uint8), bitorder="little")
        goes_left = bits[[levels.get(value, 0) for value in column.tolist()]]
    goes_left = np.where(np.isnan(column), tree.missing_left[node], goes_left)
    chance = np.where(known[:, tree.feature[node], None], goes_left, a / (a + b) if a + b else 0.5)[..., None]
    return a + b, chance * left + (1 - chance) * right


def all_sets(count):
    return np.arange(2**count)[:, None] >> np.arange(count) & 1


def by_covers(model, x):
    """The expected margins [sets, rows, outputs] when each set of features is known, in float64."""
    model, known = jax.tree.map(np.asarray, model), all_sets(x.shape[1])
    total = 0
    for round_ in range(model.num_rounds):
        roots = enumerate(np.where(model.trees.num_leaves[round_] > 1, 0, -1))
        total += np.concatenate([worth(model, (round_, tree), x, known, root)[1] for tree, root in roots], -1)
    return total / (model.num_rounds if model.averaged else 1) + model.base.view(np.float32)


def by_background(model, x, background):
    """The same, where the unknown features are those of each background row."""
    mixed = np.where(all_sets(x.shape[1])[:, None, None], x[:, None], background)
    rounds, base = int(model.num_rounds), np.asarray(model.starting_margin)
    margins = walk(model, mixed.reshape(-1, x.shape[1]), 0, rounds).reshape(*mixed.shape[:-1], -1).astype(float)
    return (margins.mean(2) - base) / (rounds if model.averaged else 1) + base


def by_definition(model, x, background=None):
    """The weighted mean of each feature's effect over all sets of the others."""
    total = by_covers(model, x) if background is None else by_background(model, x, background)
    known, count = all_sets(x.shape[1]), x.shape[1]
    values = np.zeros((count + 1, *total.shape[1:]))
    values[-1] = total[0]
    for without, feature in np.argwhere(known == 0):
        weight = 1 / (count * math.comb(count - 1, known[without].sum()))
        values[feature] += weight * (total[without | 1 << feature] - total[without])
    return np.moveaxis(values, 0, -1)[:, 0 if model.head.flat else slice(None)]


def pairs_by_definition(model, x):
    """Half of each pair's interaction index, with the rest of the values on the diagonal."""
    total, known, count = by_covers(model, x), all_sets(x.shape[1]), x.shape[1]
    pairs = np.zeros((*total.shape[1:], count + 1, count + 1))
    for without, row in enumerate(known):
        for i, j in itertools.permutations(np.flatnonzero(row == 0), 2):
            both = total[without | 1 << i | 1 << j] - total[without | 1 << i] - total[without | 1 << j] + total[without]
            pairs[..., i, j] += both / (2 * (count - 1) * math.comb(count - 2, row.sum()))
    pairs = pairs[:, 0 if model.head.flat else slice(None)]
    return pairs + np.eye(count + 1) * (by_definition(model, x) - pairs.sum(-1))[..., None]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.core, id="one output"),
        pytest.param({"head": THREE}, id="a tree for each class"),
        pytest.param({"head": THREE, "vector": True, "averaged": True}, id="a forest with vector leaves"),
    ],
)
def test_values_are_shapleys_and_add_up(options):
    model = random_model(BINS, size=40, **options)
    values = hb.shap_values(model, X)
    assert_close(values, by_definition(model, X))
    assert_close(np.sum(values, -1), hb.predict(model, X, raw=True))


@pytest.mark.parametrize(
    "options",
    [{}, slow({"head": THREE}), slow({"head": THREE, "vector": True, "averaged": True})],
    ids=["one output", "a tree for each class", "a forest with vector leaves"],
)
def test_interactions_and_values_against_a_background_are_shapleys(options):
    model = random_model(BINS, size=40, **options)
    assert model.trees.depth.max() > 8  # Paths of several stretches.
    assert_close(hb.shap_interactions(model, X), pairs_by_definition(model, X))
    assert_close(hb.shap_values(model, X, background=BACKGROUND), by_definition(model, X, BACKGROUND))


def test_other_numbers_of_rows_and_of_background_rows_compile_nothing(compiles):
    model = random_model(BINS, size=40)
    hb.shap_interactions(model, X), hb.shap_values(model, X, background=BACKGROUND)
    compiles.clear()
    assert_close(hb.shap_interactions(model, X[:21]), pairs_by_definition(model, X[:21]))
    assert_close(hb.shap_values(model, X[:21], background=X[:7]), by_definition(model, X[:21], X[:7]))
    assert not compiles


def with_rows(model, change):
    return model.replace(trees=model.trees.replace(leaf_rows=change(model.trees.leaf_rows)))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda model: with_rows(model, lambda rows: rows.at[2:].set(0)), id="some trees have no counts"),
        pytest.param(
            lambda model: with_rows(model, lambda rows: rows * (rows > 60).astype(rows.dtype)),
            id="empty leaves and branches",
        ),
        pytest.param(lambda model: with_rows(model, lambda rows: rows**4 // 8), id="lopsided covers"),
        pytest.param(lambda model: model.replace(num_rounds=model.num_rounds - 2), id="trees past the last round"),
    ],
)
def test_covers_and_unused_rounds(change):
    model = change(random_model(BINS, 1, size=40))
    assert_close(hb.shap_values(model, X), by_definition(model, X))
    assert_close(hb.shap_interactions(model, X), pairs_by_definition(model, X))
    assert_close(hb.shap_values(model, X, background=BACKGROUND), by_definition(model, X, BACKGROUND))


def test_small_blocks_under_jit_and_vmap():
    models = [random_model(BINS, seed, rounds=5 + seed, spare=2 - seed, size=40) for seed in (0, 1)]
    stack = jax.tree.map(lambda *arrays: np.stack(arrays), *models)
    x, blocks = X[:22].reshape(2, 11, 5), Blocks(cells=2 * 39 * 5, rows=5, steps=16)
    found = jax.jit(jax.vmap(lambda model: explain(model, x, blocks)))(stack)
    assert_close(found, [by_definition(model, X[:22]).reshape(2, 11, 6) for model in models])


@pytest.mark.slow
def test_interactions_and_a_background_in_small_blocks_under_jit_and_vmap():
    models = [random_model(BINS, seed, rounds=5 + seed, spare=2 - seed, size=40) for seed in (0, 1)]
    x, blocks = X[:22].reshape(2, 11, 5), Blocks(cells=8 * 39 * 5, rows=5, steps=16)

    def both(model):
        return explain_pairs(model, x, blocks), explain_against(model, x, X, np.int32(12), blocks)

    pairs, against = jax.jit(jax.vmap(both))(hb.stack(models))
    assert_close(pairs, [pairs_by_definition(model, X[:22]).reshape(2, 11, 6, 6) for model in models])
    assert_close(against, [by_definition(model, X[:22], X[:12]).reshape(2, 11, 6) for model in models])


@pytest.mark.slow
def test_interactions_and_a_background_export_for_any_number_of_rows():
    model = random_model(BINS)

    def both(x, background):
        return hb.shap_interactions(model, x), hb.shap_values(model, x, background=background)

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 5"), np.float32)
    pairs, against = jax.export.export(jax.jit(both))(rows, BACKGROUND).call(X, BACKGROUND)
    assert_close(pairs, pairs_by_definition(model, X))
    assert_close(against, by_definition(model, X, BACKGROUND))


@pytest.mark.slow
def test_rows_on_several_devices_each_meet_the_whole_background():
    model, mesh = random_model(BINS), jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    x = jax.device_put(X[:22], jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    assert_close(hb.shap_values(model, x, background=BACKGROUND), by_definition(model, X[:22], BACKGROUND))
    assert_close(hb.shap_interactions(model, x), pairs_by_definition(model, X[:22]))


@pytest.mark.parametrize("classes", [1, slow(3)])
def test_xgboosts_interactions(classes):
    xgboost, x = pytest.importorskip("xgboost"), table(1000, 0)
    y = np.nan_to_num(x[:, 0] * x[:, 1] + (x[:, 4] % 3 == 0) * x[:, 2])
    params = {"max_depth": 6, "nthread": 1} | ({"objective": "multi:softprob", "num_class": 3} if classes > 1 else {})
    matrix = functools.partial(xgboost.DMatrix, feature_types=list("qqqqc"), enable_categorical=True)
    booster = xgboost.train(params, matrix(x, y if classes == 1 else np.digitize(y, [-0.3, 0.3])), 7)
    expected = booster.predict(matrix(x[:23]), pred_interactions=True)
    assert np.abs(expected[..., 2, 4]).max() > 0.1
    assert_close(hb.shap_interactions(hb.from_xgboost(booster), x[:23]), expected)


@pytest.mark.slow
def test_the_shap_packages_values_for_deep_trees_and_several_blocks_of_background():
    lightgbm, shap = pytest.importorskip("lightgbm"), pytest.importorskip("shap")
    rng = np.random.default_rng(0)
    x = np.column_stack([table(2000, 0)[:, :4], rng.random((2000, 35)) < 0.05])
    y = np.nansum(x[:, :2], 1) + x[:, 4:] @ rng.normal(0, 3, 35)
    params = {"num_leaves": 100, "min_data_in_leaf": 2, "num_threads": 1, "verbose": -1}
    booster, background = lightgbm.train(params, lightgbm.Dataset(x, y), 10), x[-300:]
    model = hb.from_lightgbm(booster)
    assert model.trees.depth.max() > 20
    # Without a masker of its own, the package would sample 100 rows.
    explainer = shap.TreeExplainer(booster, shap.maskers.Independent(background, len(background)))
    values = np.asarray(hb.shap_values(model, x[:40], background=background))
    # The package's weights are float32 too, and these values reach 5.
    assert_close(values[:, :-1], explainer.shap_values(x[:40]), atol=2e-5)
    assert_close(values[:, -1], explainer.expected_value)
    assert_close(
        hb.shap_interactions(model, x[:9])[:, :-1, :-1], shap.TreeExplainer(booster).shap_interaction_values(x[:9])
    )


@pytest.mark.slow
def test_a_background_is_read_as_x_is():
    pd, rng = pytest.importorskip("pandas"), np.random.default_rng(0)
    frame = pd.DataFrame({"id": 2**60 + rng.integers(0, 50, 30), "town": rng.choice(["a", "b", None], 30)})
    model, other = (random_model(hb.fit_bins(rows)) for rows in (frame, frame.assign(id=frame["id"] + 99)))
    background = frame[20:]

    def mean(**known):
        return np.mean(hb.predict(model, background.assign(**{name: frame[name][3] for name in known}), raw=True))

    first = (mean(id=1) - mean() + mean(id=1, town=1) - mean(town=1)) / 2
    expected = [first, mean(id=1, town=1) - mean() - first, mean()]
    assert_close(hb.shap_values(model, frame, background=background[["town", "id"]])[3], expected)
    jitted = jax.jit(lambda background: hb.shap_values(model, frame, background=background))
    assert_close(jitted(hb.encode(model, background))[3], expected)
    assert np.isnan(jitted(hb.encode(other, background))).all()


@functools.cache
def deep_trees():
    """A model, some rows, and LightGBM's values for them."""
    lightgbm = pytest.importorskip("lightgbm")
    rng = np.random.default_rng(0)
    x = np.column_stack([table(2000, 0), rng.random((2000, 35)) < 0.05])
    y = np.nansum(x[:, :2], 1) + x[:, 5:] @ rng.normal(0, 3, 35) + (x[:, 4] % 3 == 0)
    params = {"num_leaves": 100, "min_data_in_leaf": 2, "min_data_per_group": 5, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(params, lightgbm.Dataset(x, y, categorical_feature=[4]), 20)
    model = hb.from_lightgbm(booster)
    assert model.trees.depth.max() > 20
    return model, x[:150], booster.predict(x[:150], pred_contrib=True)


def test_lightgbms_values_for_deep_trees():
    model, x, expected = deep_trees()
    assert_close(hb.shap_values(model, x), expected)


@pytest.mark.slow
def test_the_kernel_gives_lightgbms_values_for_deep_trees(by_kernel):
    model, x, expected = deep_trees()
    assert_close(by_kernel(model, hb.encode(model, x)), expected)


def test_no_rows_and_no_trees():
    assert hb.shap_values(random_model(BINS, head=THREE), X[:0]).shape == (0, 3, 6)
    model = random_model(BINS, rounds=0, spare=0)
    assert hb.shap_values(model, X[0]).tolist() == [0] * 5 + np.asarray(model.base).view(np.float32).tolist()


@pytest.mark.slow
def test_no_rows_and_no_trees_for_interactions_and_a_background():
    model = random_model(BINS, rounds=0, spare=0)
    assert hb.shap_values(random_model(BINS, head=THREE), X[:0], background=X).shape == (0, 3, 6)
    assert hb.shap_values(model, X[0], background=X[1]).tolist() == hb.shap_values(model, X[0]).tolist()
    assert np.array_equal(hb.shap_interactions(model, X[0]), np.diag(hb.shap_values(model, X[0])))
    assert hb.shap_interactions(random_model(BINS, head=THREE), X[:0]).shape == (0, 3, 6, 6)


def test_wide_columns_need_their_own_encoding():
    x = 20180100 + np.arange(12).reshape(6, 2)
    model, other = (random_model(hb.fit_bins(rows)) for rows in (x, x + 1))
    jitted = jax.jit(hb.shap_values)
    assert_close(np.sum(jitted(model, hb.encode(model, x)), -1), hb.predict(model, x, raw=True))
    assert np.isnan(jitted(model, hb.encode(other, x))).all()
    with pytest.raises(TypeError, match="float32 cannot tell apart"):
        hb.shap_values(model, x.astype(np.float32))


def chain(count, share):
    """A chain of splits whose last leaf alone is not 0. A row of zeros follows it, so all features have one value."""
    x = np.zeros((2, count), np.float32)
    x[0] = -1
    model = random_model(hb.fit_bins(x), rounds=1, spare=0, size=count + 1)
    number = np.arange(count, dtype=np.int32)
    covers = np.append((1 - share) * share**number, share**count).astype(np.float32)
    fields = {
        "feature": number,
        "threshold": keys.to_keys(np.full(count, -0.5, np.float32)),
        "left": ~number,
        "right": np.append(number[1:], np.int32(~count)),
        "leaf_rows": np.zeros(count + 1, np.int32),
        "leaf_hessian": covers.view(np.int32),
        "num_leaves": np.int32(count + 1),
        "depth": np.int32(count),
    }
    trees = model.trees.replace(**{name: array[None, None] for name, array in fields.items()})
    return hb.with_leaves(model.replace(trees=trees), np.eye(count + 1)[-1].reshape(1, 1, -1, 1))


def test_a_path_through_200_features():
    # The rounding of 200 factors, each near 1.
    np.testing.assert_allclose(hb.shap_values(chain(200, 0.9), np.zeros(200))[:-1], (1 - 0.9**200) / 200, rtol=2e-5)


@pytest.fixture
def by_kernel(backend, monkeypatch):
    """`shap_values` of an array through the backend's kernel, as on a card so small that blocks take several turns."""
    if backend.launch is None:
        pytest.skip("the other tests cover the backends without kernels")
    launch = dataclasses.replace(backend.launch, processors=1)

    def way(choice, _):
        return functools.partial(choice.for_cuda, launch) if choice.for_cuda else choice.plain

    monkeypatch.setattr(platform_choice, "_way", way)
    return jax.jit(functools.partial(inspect.unwrap(explain.jitted), blocks=DEVICE_BLOCKS))


@pytest.mark.parametrize(
    "options",
    [{}, slow({"head": THREE}), slow({"head": THREE, "vector": True, "averaged": True})],
    ids=["one output", "a tree for each class", "a forest with vector leaves"],
)
def test_the_kernels_values_are_shapleys(by_kernel, options):
    model, x = random_model(BINS, size=24, **options), table(300, 1)
    assert_close(by_kernel(model, x), by_definition(model, x))
    model = with_rows(model, lambda rows: rows * (rows > 60).astype(rows.dtype))
    assert_close(by_kernel(model, x), by_definition(model, x))


def test_the_kernel_gives_deep_trees_fewer_and_higher_stacks(by_kernel):
    model, x = chain(40, 0.9), -np.float32(np.random.default_rng(0).random((1100, 40)) < 0.02)
    values = np.asarray(by_kernel(model, x))
    # A row that leaves the chain gets a leaf of 0.
    assert_close(values.sum(1) - model.starting_margin[0], ~x.any(1))
    assert_close(values[~x.any(1), :-1], (1 - 0.9**40) / 40)


@pytest.mark.slow
def test_the_kernel_under_vmap(by_kernel):
    models, x = [random_model(BINS, seed) for seed in (0, 1)], X[:22].reshape(2, 11, 5)
    found = jax.vmap(jax.vmap(by_kernel, (None, 0)), (0, None))(hb.stack(models), x)
    assert_close(found, [by_definition(model, X[:22]).reshape(2, 11, 6) for model in models])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 5000, 150_000])
def test_a_whole_card_gives_xlas_values_and_the_same_bytes_each_time(rows):
    x = np.random.default_rng(0).normal(size=(150_000, 28)).astype(np.float32)
    model, x = random_model(hb.fit_bins(x[:1000]), rounds=20, size=255), jax.device_put(x[:rows])
    assert cards.kernels(explain.jitted.lower(model, x, DEVICE_BLOCKS).as_text()) == ["tree_shap"]
    first, second = (np.asarray(explain(model, x, DEVICE_BLOCKS)) for _ in range(2))
    assert first.tobytes() == second.tobytes()
    # Each value is a sum of some hundreds of terms.
    assert_close(first, explain(model, x, DEVICE_BLOCKS._replace(in_kernels=False)), atol=3e-5)


@cards.needs_kernels
def test_cuda_gets_the_kernel_and_an_export_does_not():
    model = random_model(BINS)
    with cards.mocked("H100"):
        lowered = jax.jit(hb.shap_values).trace(model, X).lower(lowering_platforms=("cuda",))
        exported = jax.export.export(jax.jit(lambda x: hb.shap_values(model, x)), platforms=["cuda"])(X)
    assert cards.kernels(lowered.as_text()) == ["tree_shap"]
    assert not cards.kernels(exported.mlir_module())


def test_each_rule_holds_up_to_its_reach():
    """The hardest paths are those whose shares are all near 0: their integrands are t**a * (1 - t)**b."""
    rules = quadrature.rules(1000)
    for degree, size in zip(rules.reach - 1, np.diff(rules.first) * quadrature.POINTS, strict=True):
        points, weights = np.polynomial.legendre.leggauss(size)
        t, powers = (points + 1) / 2, np.arange(degree + 1)[:, None]
        exact = [1 / (int(degree + 1) * math.comb(degree, power)) for power in range(degree + 1)]
        assert np.abs((t**powers * (1 - t) ** (degree - powers)) @ weights / 2 - exact).max() < 1e-9


def test_memory_does_not_grow_with_trees_times_rows():
    model = random_model(BINS, rounds=0, spare=500, size=255)
    rows = jax.ShapeDtypeStruct((100_000, 5), np.float32)
    compiled = explain.jitted.lower(model, rows, Blocks(1 << 17, 128, 64)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 << 20  # Splits times rows are 1.3e10.
    assert not re.search(r"f32\[\d{4},4,128\]\S* copy\(", compiled.as_text()), "Each step copies the whole store."


@pytest.mark.slow
def test_memory_of_interactions_and_of_a_background_stays_near_that_of_the_result():
    model, blocks = random_model(BINS, rounds=0, spare=500, size=255), Blocks(1 << 17, 128, 64)
    rows = jax.ShapeDtypeStruct((100_000, 5), np.float32)
    pairs = explain_pairs.jitted.lower(model, rows, blocks)
    for lowered in (pairs, explain_against.jitted.lower(model, rows, rows, np.int32(9), blocks)):
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 64 << 20


def test_bad_input():
    model = random_model(BINS)
    with pytest.raises(ValueError, match="5 features"):
        hb.shap_values(model, X[:, :4])
    with pytest.raises(ValueError, match="stack of models"):
        hb.shap_values(jax.tree.map(lambda array: array[None], model), X)
    with pytest.raises(ValueError, match="5 features"):
        hb.shap_interactions(model, X[:, :4])
    with pytest.raises(ValueError, match=r"background.*5 features"):
        hb.shap_values(model, X, background=X[:, :4])
    with pytest.raises(ValueError, match=r"background.*at least one"):
        hb.shap_values(model, X, background=X[:0])
