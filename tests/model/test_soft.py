"""`soft_predict`."""

import dataclasses
import functools
import re

import forests
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from forests import assert_same, random_model
from jax.sharding import NamedSharding, PartitionSpec
from sharded_runs import mesh

import hessboost_jax as hb
from hessboost_jax._model import soft_walk
from hessboost_jax._numerics import keys
from hessboost_jax._objectives.links import OutputSpec

X = runs.table(64, 0)[0]
X[::9, 0], X[1::9, 1], X[2::9, 2] = np.inf, -np.inf, -7
TEMPERATURE = np.float32([0.3, 0.5, 0.2, 0, 1, 0.4, 9])
CLASSES = OutputSpec("multiclass", 3, False, "softmax")
KINDS = {
    "plain": {},
    "classes": {"head": CLASSES},
    "vector-forest": {"head": CLASSES, "vector": True, "averaged": True},
}
TOLERANCE = 1e-5
"""Float32 sums of some 50 terms of size up to 3, each with the rounding of a few sigmoids."""


@functools.cache
def forest(kind="plain", seed=0, **options):
    """Its thresholds come from other rows, so that no row of `X` lies on one. Some are infinite, and -7 is missing."""
    x = runs.table(200, 1)[0]
    return random_model(hb.fit_bins(x, categorical=(5, 6), missing=-7), seed, **KINDS[kind], **options)


def oracle(model, x, temperature):
    """The margins, by recursion in float64."""
    trees, leaves, levels = jax.device_get((model.trees, model.leaves, model.levels))
    schema, thresholds = model.schema, np.asarray(model.split_thresholds, float)
    x, temperature = np.asarray(x, float), np.broadcast_to(temperature, model.num_features)

    def mean(at, node):
        if node < 0:
            return leaves[at][~node].astype(float)
        feature, threshold = trees.feature[at][node], thresholds[at][node]
        column = x[:, feature]
        left = 1.0 * (column <= threshold)
        if feature in schema.categorical:
            bits = np.unpackbits(trees.categories[at][node].view(np.uint8), bitorder="little").astype(bool)
            known = keys.from_keys(levels[schema.categorical.index(feature)])
            left = 1.0 * (np.isin(column, known[bits[1:] != bits[0]]) != bits[0])
        elif temperature[feature] and feature not in schema.strict and np.isfinite(threshold):
            left = (1 + np.tanh((threshold - column) / temperature[feature] / 2)) / 2
        left = np.where(np.isnan(column) | (column == schema.missing), trees.missing_left[at][node], left)[:, None]
        return left * mean(at, trees.left[at][node]) + (1 - left) * mean(at, trees.right[at][node])

    total, width = np.zeros((len(x), model.num_outputs)), leaves.shape[3]
    for at in np.ndindex(int(model.num_rounds), leaves.shape[1]):
        total[:, at[1] * width : (at[1] + 1) * width] += mean(at, 0 if trees.depth[at] else -1)
    total = np.asarray(model.starting_margin) + total / (int(model.num_rounds) if model.averaged else 1)
    return total.reshape(model.head.shape(len(x)))


@pytest.mark.parametrize("kind", [pytest.param("plain", marks=pytest.mark.core), runs.slow("classes"), "vector-forest"])
def test_it_matches_a_recursion_in_numpy(kind):
    for seed in range(4):
        model = forest(kind, seed)
        # Leaves that are not in use must not count, whatever they hold.
        in_use = np.arange(12) < np.asarray(model.trees.num_leaves)[..., None]
        model = hb.with_leaves(model, np.where(in_use[..., None], model.leaves, np.nan))
        for temperature in (TEMPERATURE, 0.25):
            found = hb.soft_predict(model, X, temperature, raw=True)
            np.testing.assert_allclose(found, oracle(model, X, temperature), atol=TOLERANCE)


def test_a_tree_as_deep_as_it_has_splits_in_uneven_blocks(monkeypatch):
    for name in ("CPU_BLOCKS", "DEVICE_BLOCKS"):
        monkeypatch.setattr(soft_walk, name, soft_walk.Blocks(20, 200))
    model = jax.tree.map(np.array, forest(size=11))
    model.trees.left[0], model.trees.right[0] = ~np.arange(10), [*range(1, 10), ~10]
    model.trees.feature[0], model.trees.threshold[0] = 0, keys.to_keys(np.linspace(-3, 0, 10, dtype=np.float32))
    model.trees.num_leaves[0], model.trees.depth[0], model.leaves[0, 0, :, 0] = 11, 10, np.arange(11) / 3
    found = jax.jit(hb.soft_predict)(model, X, TEMPERATURE)
    np.testing.assert_allclose(found, oracle(model, X, TEMPERATURE), atol=TOLERANCE)


def test_it_tends_to_predict_as_the_temperature_falls():
    model, x = forest(), X + np.float32([0, 0, 0, 0, 0.1, 0, 0])
    gaps = [
        np.abs(np.asarray(hb.soft_predict(model, x, t, raw=True)) - hb.predict(model, x))
        for t in (1, 0.1, 0.01, 1e-7, 0)
    ]
    assert gaps[0].mean() > 2 * gaps[1].mean() > 4 * gaps[2].mean() > 0
    assert gaps[3].max() < TOLERANCE and gaps[4].max() < TOLERANCE


PULL = np.random.default_rng(0).normal(size=(len(X), 3)).astype(np.float32)
OFFSET = PULL[::-1] / 2


@functools.partial(jax.jit, static_argnums=4)
def pulled(leaves, x, temperature, offset, straight_through=False):
    """The predictions, and the gradients of their sum by `PULL`."""

    def predictions(leaves, x, temperature, offset):
        model = hb.with_leaves(forest("classes"), leaves)
        return hb.soft_predict(model, x, temperature, offset=offset, straight_through=straight_through)

    value, backward = jax.vjp(predictions, leaves, x, temperature, offset)
    return value, backward(PULL)


def test_derivatives_match_finite_differences_of_the_recursion():
    model, rng = forest("classes"), np.random.default_rng(0)
    point = [np.asarray(model.leaves), X, TEMPERATURE, OFFSET]

    def probabilities(leaves, x, temperature, offset):
        odds = np.exp(oracle(model.replace(leaves=leaves), x, temperature) + offset)
        return odds / odds.sum(1, keepdims=True)

    value, gradients = pulled(*point)
    np.testing.assert_allclose(value, probabilities(*point), atol=TOLERANCE)
    is_soft = np.isfinite(X) & (X != -7) & (np.arange(7) < 5) & (TEMPERATURE > 0)
    assert not np.asarray(gradients[1])[~is_soft].any()
    for number, movable in enumerate((1, is_soft, TEMPERATURE > 0, 1)):
        for step in 1e-5 * rng.normal(size=(3, *point[number].shape)) * movable:
            ends = [
                probabilities(*point[:number], point[number] + each, *point[number + 1 :]) for each in (step, -step)
            ]
            expected = np.vdot(PULL, ends[0] - ends[1]) / 2
            # The differences are in float64, so this is the rounding of the float32 gradient alone.
            assert expected and np.vdot(gradients[number], step) == pytest.approx(expected, rel=1e-3)


def test_straight_through_has_the_bits_of_predict_and_the_soft_derivatives():
    model = forest("classes")
    value, gradients = pulled(model.leaves, X, TEMPERATURE, OFFSET, True)
    expected = hb.predict(model, X, offset=OFFSET)
    assert_same((value, hb.soft_predict(model, X, 1, offset=OFFSET, straight_through=True)), (expected, expected))
    for found, soft in zip(gradients, pulled(model.leaves, X, TEMPERATURE, OFFSET)[1], strict=True):
        np.testing.assert_allclose(found, soft, atol=TOLERANCE)  # The same sums, in any order.


def test_a_bad_temperature_is_an_error_or_if_traced_gives_nan():
    model = forest("classes")
    for temperature, cause in ((-1, "not negative"), (np.nan, "finite"), (np.inf, "finite"), ([1, 2], r"shape \(7,\)")):
        with pytest.raises(ValueError, match=f"temperature must .*{cause}"):
            hb.soft_predict(model, X, temperature)
    assert np.isnan(pulled(model.leaves, X, -TEMPERATURE, OFFSET)[0]).all()
    assert np.isnan(pulled(model.leaves, X, -TEMPERATURE, OFFSET, True)[1][0]).any()


def test_under_vmap_over_models_rows_and_temperatures_in_a_scan():
    models, temperatures = [forest(), forest(seed=1, rounds=2, size=5)], np.float32([0.1, 1])
    by_row = jax.vmap(hb.soft_predict, (None, 0, None))
    each = jax.jit(lambda stack: jax.lax.map(lambda t: jax.vmap(by_row, (0, None, None))(stack, X, t), temperatures))
    expected = [[oracle(model, X, temperature) for model in models] for temperature in temperatures]
    np.testing.assert_allclose(each(hb.stack(models)), expected, atol=TOLERANCE)


def test_shapes_with_leading_axes_no_rows_and_no_rounds():
    model = forest("classes")
    for shape in ((4, 5, 7), (7,), (0, 7)):
        assert jax.eval_shape(hb.soft_predict, model, np.zeros(shape), 1.0).shape == (*shape[:-1], 3)
    empty = hb.slice_rounds(forest(), 0, 0)
    assert_same(jax.jit(hb.soft_predict)(empty, X, 1.0), np.full(64, empty.starting_margin[0]))


def test_wide_columns_stay_hard_and_rows_encoded_for_another_model_give_nan():
    x = np.column_stack([1_700_000_000 + np.arange(64), X[:, 3]])
    model = random_model(hb.fit_bins(x))
    assert model.schema.strict == {0}
    expected, encoded = oracle(model, x, 0.5), hb.encode(model, x)
    np.testing.assert_allclose(hb.soft_predict(model, x, 0.5), expected, atol=TOLERANCE)
    encoded[0, -1] += 1
    expected[0] = np.nan
    np.testing.assert_allclose(jax.jit(hb.soft_predict)(model, encoded, 0.5), expected, atol=TOLERANCE)


def test_a_series_of_temperatures_is_matched_by_name():
    pd = pytest.importorskip("pandas")
    names, model = list("abcdefg"), forest()
    model = model.replace(schema=dataclasses.replace(model.schema, names=tuple(names)))
    found = hb.soft_predict(model, pd.DataFrame(X, columns=names), pd.Series(TEMPERATURE, names)[::-1], raw=True)
    np.testing.assert_allclose(found, oracle(model, X, TEMPERATURE), atol=TOLERANCE)


def test_the_splits_of_imported_models_are_soft():
    import peers

    x, soft = peers.X32[:64], jax.jit(hb.soft_predict)
    lightgbm = hb.from_lightgbm(peers.plain_lightgbm())
    assert lightgbm.schema.lenient
    for model in (lightgbm, hb.from_xgboost(peers.plain_xgboost())):
        np.testing.assert_allclose(hb.soft_predict(model, x, 0.3), oracle(model, x, 0.3), atol=TOLERANCE)
    np.testing.assert_allclose(soft(lightgbm, x, 0.3), oracle(lightgbm, x, 0.3), atol=TOLERANCE)
    np.testing.assert_allclose(soft(lightgbm, x, 0.0), peers.plain_lightgbm().predict(x), atol=TOLERANCE)
    with pytest.raises(TypeError, match="Pass X as float32"):
        hb.soft_predict(lightgbm, hb.encode(lightgbm, x), 0.3)


@pytest.mark.parametrize("explicit", [runs.slow(False), True])
def test_divided_rows_stay_on_their_devices_and_count_once_in_the_gradient(explicit):
    model = forest()
    x = jax.device_put(X, NamedSharding(mesh(4, explicit=explicit), PartitionSpec("rows")))

    def total(leaves, x):
        predictions = hb.soft_predict(hb.with_leaves(model, leaves), x, TEMPERATURE)
        return predictions.sum(), predictions

    compiled = jax.jit(jax.grad(total, (0, 1), has_aux=True)).lower(model.leaves, x).compile()
    assert not re.search(r" (all-gather|all-to-all|collective-\w+)[-\w]*\(", compiled.as_text())
    (by_leaf, by_feature), predictions = compiled(model.leaves, x)
    assert by_feature.sharding.is_equivalent_to(x.sharding, 2)
    np.testing.assert_allclose(predictions, oracle(model, X, TEMPERATURE), atol=TOLERANCE)
    # Each row's shares add up to 1 in each tree.
    np.testing.assert_allclose(np.asarray(by_leaf).sum((1, 2, 3)), [64] * 5 + [0, 0], rtol=1e-5)


def test_the_gradients_memory_is_far_below_a_float_for_each_row_and_split():
    rows, rounds = 100_000, 500
    model = jax.eval_shape(
        lambda: forests.empty_model(
            hb.fit_bins(X).schema, forests.REGRESSION, jnp.zeros(1), None, (rounds, 1, 63, 1), False
        )
    )

    def total(leaves, x, model):
        return (hb.soft_predict(hb.with_leaves(model, leaves), x, 0.1) ** 2).sum()

    x = jax.ShapeDtypeStruct((rows, 7), np.float32)
    memory = jax.jit(jax.grad(total, (0, 1))).lower(model.leaves, x, model).compile().memory_analysis()
    # That would be 12.4 GB. A GPU's blocks are larger.
    assert memory.temp_size_in_bytes < (3e7 if jax.default_backend() == "cpu" else 3e9)


def test_an_encoder_learns_to_undo_a_rotation_of_the_features():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(256, 3)).astype(np.float32)
    model = random_model(hb.fit_bins(x), rounds=20, spare=0, size=4)
    rotation = np.float32([[2, -1, 2], [2, 2, -1], [-1, 2, 2]]) / 3
    y, seen = np.asarray(hb.predict(model, x)), x @ rotation

    def loss(encoder):
        return ((hb.soft_predict(model, seen @ encoder, 0.1) - y) ** 2).mean()

    step = jax.jit(lambda encoder: encoder - 0.01 * jax.grad(loss)(encoder))
    encoder = jnp.eye(3, dtype=jnp.float32)
    for _ in range(100):
        encoder = step(encoder)
    before, after = (
        np.mean((forests.walk(model, seen @ each, 0, 20) - y) ** 2) for each in (np.eye(3), np.asarray(encoder))
    )
    assert after < before / 5
    np.testing.assert_allclose(rotation @ np.asarray(encoder), np.eye(3), atol=0.2)  # Smoothing biases the scale.
