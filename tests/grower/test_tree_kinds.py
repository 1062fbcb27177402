"""Symmetric trees, counted rows and path smoothing, as users meet them."""

import jax
import numpy as np
import pytest
import runs

import hessboost_jax as hb
from hessboost_jax._formats.shap_trees import to_shap

SYMMETRIC = hb.Config(growth="symmetric", max_depth=6)


def used_leaves(model, field):
    values, counts = np.asarray(getattr(model.trees, field)), np.asarray(model.trees.num_leaves)
    return values[np.arange(values.shape[-1]) < counts[..., None]]


@pytest.fixture(scope="module")
def small():
    """So few rows that many of the 64 leaves are empty."""
    x, y = runs.table(120, 0)
    return x, y, hb.fit(x, y, SYMMETRIC, hb.Hyper(reg_lambda=0), num_rounds=8, categorical=(4, 5))


def test_a_level_has_one_split_and_an_empty_leaf_is_zero(small):
    trees = jax.tree.map(lambda x: np.asarray(x)[:, 0], small[2].trees)
    assert (trees.num_leaves == 64).all() and (trees.leaf_rows.sum(1) == 120).all()
    for depth in range(6):
        for field in (trees.feature, trees.threshold):
            level = field[:, 2**depth - 1 : 2 ** (depth + 1) - 1]
            np.testing.assert_array_equal(level, np.broadcast_to(level[:, :1], level.shape))
    empty, leaves = trees.leaf_rows == 0, np.asarray(small[2].leaves)[:, 0, :, 0]
    assert empty.mean() > 0.2 and not leaves[empty].any() and leaves[~empty].all()


@pytest.mark.parametrize("call", [hb.shap_values, runs.slow(hb.shap_interactions)])
def test_rows_that_reach_empty_leaves_are_explained(small, call):
    model, x = small[2], runs.table(50, 1)[0]
    reached = np.asarray(model.trees.leaf_rows)[np.arange(8), 0, np.asarray(hb.leaf_index(model, x)).reshape(50, 8)]
    assert (reached == 0).any()
    found = np.asarray(call(model, x)).reshape(50, -1)
    np.testing.assert_allclose(found.sum(1), hb.predict(model, x), atol=1e-5)  # Sums in float32.


def test_a_symmetric_model_saves_and_goes_to_the_peers(small, tmp_path):
    lightgbm, xgboost = map(pytest.importorskip, ("lightgbm", "xgboost"))
    model, x = small[2], runs.table(50, 1)[0]
    hb.save(model, tmp_path / "model")
    runs.assert_same_bytes(hb.load(tmp_path / "model"), model)
    hb.to_lightgbm(model, tmp_path / "model.txt")
    hb.to_xgboost(model, tmp_path / "model.json")
    rows = xgboost.DMatrix(x, feature_types=list("qqqqccq"), enable_categorical=True)
    first, second = (
        lightgbm.Booster(model_file=tmp_path / "model.txt"),
        xgboost.Booster(model_file=tmp_path / "model.json"),
    )
    parts = first.predict(x, pred_contrib=True), second.predict(rows, pred_contribs=True)
    for found in (first.predict(x), second.predict(rows), *(each.sum(1) for each in parts)):
        np.testing.assert_allclose(found, hb.predict(model, x), atol=1e-5)  # They add in another order or width.
    # With squared error a cover is a count of rows, and in these two an empty leaf weighs next to nothing.
    for found in (parts[1], to_shap(model).predict(x, pred_contrib=True)):
        np.testing.assert_allclose(found, hb.shap_values(model, x), atol=1e-5)


def test_noise_changes_the_splits_and_limits_lower_the_depth(small):
    x, y, model = small

    def fit(**settings):
        return hb.fit(x, y, SYMMETRIC, hb.Hyper(reg_lambda=0, **settings), num_rounds=8, categorical=(4, 5))

    quiet = fit(random_strength=0)
    assert (quiet.trees.feature != model.trees.feature).any()
    assert np.mean((hb.predict(quiet, x) - y) ** 2) < np.mean((hb.predict(fit(random_strength=100), x) - y) ** 2)
    for limit, leaves in (({"max_depth": 2}, 4), ({"max_leaves": 31}, 16), ({"min_split_gain": 1e9}, 1)):
        assert (fit(**limit).trees.num_leaves == leaves).all()


def test_the_size_of_a_symmetric_tree():
    sizes = [(None, None, 64), (None, 3, 8), (100, None, 64), (31, 8, 16), (4096, 20, 4096)]
    for leaves, depth, limit in sizes:
        assert hb.Config(growth="symmetric", max_leaves=leaves, max_depth=depth).leaf_limit == limit
    with pytest.raises(ValueError, match="up to 12 levels"):
        hb.Config(growth="symmetric", max_depth=13)


@pytest.mark.parametrize("settings", [{}, runs.slow({"growth": "depthwise", "max_depth": 6, "precision": "packed"})])
def test_counted_rows_hold_the_limit(settings):
    x, score = runs.table(runs.ROWS, 0)
    config = hb.Config(objective="binary", count_rows=True, **settings)
    model = hb.fit(x, score > 0, config, hb.Hyper(learning_rate=0.5), categorical=(5,))
    assert used_leaves(model, "leaf_rows").min() == 20


@pytest.mark.slow
@pytest.mark.parametrize(("count_rows", "leaves"), [(False, 1), (True, 31)])
def test_a_heavy_row_blocks_no_split_once_rows_are_counted(count_rows, leaves):
    weight = np.where(np.arange(runs.ROWS) == 0, 1e6, 1)
    model = hb.fit(*runs.table(runs.ROWS, 0), hb.Config(count_rows=count_rows), weight=weight, num_rounds=5)
    assert (model.trees.num_leaves == leaves).all()


def test_path_smoothing_is_that_of_lightgbm():
    lightgbm, rng = pytest.importorskip("lightgbm"), np.random.default_rng(0)
    x = rng.integers(0, 20, (runs.ROWS, 4)).astype(np.float32)
    y = np.sin(x[:, 0] / 3) * x[:, 1] / 10 + (x[:, 2] > 7) + rng.normal(size=runs.ROWS)
    found = {}
    for smooth in (None, 0, 8, 30):
        params = {"objective": "regression", "path_smooth": smooth or 0, "lambda_l2": 1, "verbose": -1}
        found[smooth] = hb.fit(x, y, hyper=hb.Hyper(path_smooth=smooth), num_rounds=5)
        expected = lightgbm.train(params, lightgbm.Dataset(x, y), 5).predict(x)
        np.testing.assert_allclose(hb.predict(found[smooth], x), expected, atol=1e-5)  # It works in float64.
    runs.assert_same_bytes(found[0], found[None])


@pytest.mark.slow
def test_path_smoothing_in_sweeps_schedules_and_refit():
    x, y = runs.table(runs.ROWS, 0)
    data, config = hb.dataset(hb.fit_bins(x), x, y), hb.Config()
    state = hb.init(jax.random.key(0), config, data, 4)
    hypers = hb.grid(hb.Hyper(), path_smooth=[None, 50])
    swept = jax.vmap(lambda hyper: hb.train(state, data, hyper, 4)[0].model)(hypers)
    for member, schedule in enumerate((None, {"path_smooth": lambda _: 50.0})):
        model = hb.train(state, data, hb.Hyper(), 4, schedule=schedule)[0].model
        runs.assert_same_bytes(jax.tree.map(lambda x, at=member: x[at], swept), model)
    again = hb.refit(model, x, y, config, hb.Hyper(path_smooth=50))
    np.testing.assert_allclose(again.leaves, model.leaves, atol=1e-6)  # The sums have another grain.
    assert np.abs(hb.refit(model, x, y, config, hb.Hyper()).leaves - model.leaves).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("growth", ["leafwise", "symmetric"])
def test_the_estimators_and_sparse_rows_take_every_kind(growth):
    sparse, rng = pytest.importorskip("scipy.sparse"), np.random.default_rng(0)
    from hessboost_jax.sklearn import HessboostRegressor

    x = sparse.random(700, 300, 0.02, "csr", np.float32, rng)
    y = x @ rng.normal(size=300)
    kinds, numbers = (
        {"growth": growth, "extra_trees": True, "count_rows": True},
        {"path_smooth": 4, "min_child_samples": 2},
    )
    expected = hb.fit(x.toarray(), y, hb.Config(**kinds), hb.Hyper(**numbers, random_strength=2), num_rounds=5)
    assert expected.trees.num_leaves.min() > 8
    estimator = HessboostRegressor(n_estimators=5, random_strength=2, **kinds, **numbers).fit(x, y)
    runs.assert_same_bytes(estimator.model_, expected)
