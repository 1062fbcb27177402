"""The properties that read a model's stored floats, against the data, the table of trees and LightGBM."""

import jax
import numpy as np
import pytest
from forests import assert_same, random_model

import hessboost_jax as hb

RNG = np.random.default_rng(0)
STEPS, CODES = RNG.integers(0, 40, 200), RNG.integers(0, 5, 200)
FIRST_COLUMNS = {
    np.float32: np.float32(STEPS / 7 - 3),
    np.float64: 1.7e9 + STEPS / 8,
    object: 2**60 + 2 * STEPS,
}
"""By the type that their thresholds need."""


def model_of(dtype):
    x = np.stack([FIRST_COLUMNS[dtype], CODES, STEPS % 7], 1, dtype=FIRST_COLUMNS[dtype].dtype)
    return random_model(hb.fit_bins(x, categorical=[1]), rounds=20), x


def floats_of(model):
    return model.starting_margin, model.shrinkage, model.split_thresholds, model.split_gains, model.leaf_hessians


@pytest.mark.parametrize("dtype", FIRST_COLUMNS)
def test_a_walk_by_the_thresholds_reaches_the_models_leaves(dtype):
    model, x = model_of(dtype)
    thresholds, trees = np.asarray(model.split_thresholds), jax.device_get(model.trees)
    assert thresholds.dtype == dtype
    expected, walked = np.asarray(hb.leaf_index(model, x)), 0
    for (row, tree), leaf in np.ndenumerate(expected[:, :20]):
        node = 0 if trees.depth[tree, 0] else -1
        while node >= 0 and (feature := trees.feature[tree, 0, node]) != 1:
            goes_left = x[row, feature].item() <= thresholds[tree, 0].tolist()[node]
            node = (trees.left if goes_left else trees.right)[tree, 0, node]
        if node < 0:
            walked += 1
            assert ~node == leaf
    assert walked > 1000


@pytest.mark.parametrize("dtype", FIRST_COLUMNS)
def test_the_table_agrees_and_categorical_or_unused_splits_have_no_threshold(dtype):
    model, _ = model_of(dtype)
    table = hb.tree_table(model)
    is_split = table["leaf"] < 0
    splits = table["round"][is_split], 0, table["node"][is_split]
    leaves = table["round"][~is_split], 0, table["leaf"][~is_split]
    for found, at, values, blank in (
        (model.split_thresholds, splits, table["threshold"][is_split], np.nan),
        (model.split_gains, splits, table["gain"][is_split], 0),
        (model.leaf_hessians, leaves, table["hessian"][~is_split], 0),
    ):
        expected = np.full(found.shape, blank, np.float64)
        expected[at] = values
        np.testing.assert_array_equal(np.asarray(found, np.float64), expected)
    assert np.isnan(np.asarray(model.split_thresholds, np.float64)[np.asarray(model.trees.feature) == 1]).all()
    assert_same(model.shrinkage, np.float32([0.1] * 20 + [0] * 2))


@pytest.mark.core
def test_they_work_under_jit_and_on_a_stack():
    model, _ = model_of(np.float32)
    assert_same(jax.jit(floats_of)(model), floats_of(model))
    stack = jax.tree.map(lambda array: np.stack([array, array]), model)
    assert_same(floats_of(stack), jax.tree.map(lambda array: np.stack([array, array]), floats_of(model)))


def test_wide_thresholds_cannot_be_traced():
    with pytest.raises(TypeError, match=r"Columns \[0\] are wide"):
        jax.jit(floats_of)(model_of(np.float64)[0])


def test_an_imported_model_has_lightgbms_numbers():
    lgb = pytest.importorskip("lightgbm")
    x = np.stack([FIRST_COLUMNS[np.float64], RNG.normal(size=200)], 1)
    settings = {"num_leaves": 2, "learning_rate": 0.25, "boost_from_average": False, "verbose": -1, "num_threads": 1}
    booster = lgb.train(settings, lgb.Dataset(x, STEPS / 10 + x[:, 1]), 6)
    model, trees = hb.from_lightgbm(booster), booster.dump_model()["tree_info"]
    roots = [tree["tree_structure"] for tree in trees]
    assert {root["split_feature"] for root in roots} == {0, 1}
    assert model.split_thresholds[:, 0, 0].tolist() == [root["threshold"] for root in roots]
    # LightGBM's text keeps six digits of a gain.
    np.testing.assert_allclose(model.split_gains[:, 0, 0], [root["split_gain"] for root in roots], rtol=1e-5)
    assert model.leaf_hessians[:, 0, 0].tolist() == [root["left_child"]["leaf_weight"] for root in roots]
    assert model.shrinkage.tolist() == [tree["shrinkage"] for tree in trees]
