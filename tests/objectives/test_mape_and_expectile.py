"""`mape` and `expectile` from end to end, against LightGBM, XGBoost and float64."""

import functools
import json

import jax
import numpy as np
import pytest
from peers import XGBOOST, assert_as_lightgbm, assert_as_xgboost, lgb, walked, xgb
from runs import assert_same_bytes, slow

import hessboost_jax as hb

RNG = np.random.default_rng(0)
X = RNG.integers(0, 12, (400, 3)).astype(np.float32)
"""So few values that every library has the same bins."""
Y = np.float32(np.exp(X[:, 0] / 3 + RNG.normal(size=400) / 2) - X[:, 1] / 2)
WEIGHT = np.float32(RNG.uniform(0.5, 2, 400))
LEVEL = 0.8
CONFIGS = {
    "mape": hb.Config(objective="mape", max_leaves=4),
    "expectile": hb.Config(objective="expectile", quantiles=LEVEL, growth="depthwise", max_depth=2),
}
HYPER = hb.Hyper(learning_rate=0.5, min_child_samples=0, min_child_weight=5)
needs_expectiles = pytest.mark.skipif(XGBOOST < (3, 4), reason="This XGBoost may lack reg:expectileerror.")


@functools.cache
def fitted(name, weighted=True):
    weight = WEIGHT if weighted else np.ones_like(WEIGHT)
    valid = (X, Y, {"weight": weight})
    return hb.fit(X, Y, CONFIGS[name], HYPER, weight=weight, num_rounds=4, valid=valid, return_history=True)


def median(values, weight):
    order = np.argsort(values)
    return values[order][np.searchsorted(np.cumsum(weight[order]), weight.sum() / 2)]


def test_mape_splits_as_lightgbm():
    """LightGBM interpolates its medians, so each of its trees is grown from our margins.

    Rows have no weights, as LightGBM declares mape's Hessian constant even with them.
    """
    model = fitted("mape", weighted=False)[0]
    margin = np.full(len(Y), np.asarray(model.base).view(np.float32)[0])
    params = {"objective": "mape", "num_leaves": 4, "min_data_in_leaf": 0, "min_sum_hessian_in_leaf": 5, "lambda": 1}
    for leaf, values in zip(walked(model, X)[0].T, np.asarray(model.leaves)[:, 0, :, 0], strict=True):
        booster = lgb.train(params | {"verbose": -1}, lgb.Dataset(X, Y, init_score=margin), 1)
        np.testing.assert_array_equal(leaf, booster.predict(X, pred_leaf=True).ravel())
        margin = margin + values[leaf]


def test_mapes_leaves_are_weighted_medians():
    (model, history), weight = fitted("mape"), np.float64(WEIGHT) / np.maximum(1, abs(Y))
    margin = np.full(len(Y), median(Y, weight), np.float64)
    for leaf in walked(model, X)[0].T:
        medians = np.array([median((Y - margin)[leaf == each], weight[leaf == each]) for each in range(4)])
        margin += 0.5 * medians[leaf]
    np.testing.assert_allclose(walked(model, X)[1], margin, atol=1e-5)  # Float32.
    expected = np.sum(weight * abs(margin - Y)) / WEIGHT.sum()
    np.testing.assert_allclose(history["valid"]["mape"][-1], expected, rtol=1e-5)


def test_expectile_takes_newton_steps():
    model, history = fitted("expectile")
    margin = np.full(len(Y), np.float64(np.asarray(model.base).view(np.float32)[0]))
    for leaf in walked(model, X)[0].T:
        hess = WEIGHT * abs((margin >= Y) - LEVEL)
        margin -= 0.5 * (np.bincount(leaf, hess * (margin - Y)) / (np.bincount(leaf, hess) + 1))[leaf]
    np.testing.assert_allclose(walked(model, X)[1], margin, atol=1e-3)  # Gradients are rounded to integers.
    expected = np.average(abs((margin >= Y) - LEVEL) * (margin - Y) ** 2, weights=WEIGHT)
    np.testing.assert_allclose(history["valid"]["expectile"][-1], expected, rtol=1e-4)


@needs_expectiles
def test_expectile_trains_and_scores_as_xgboost():
    (model, history), rows, scores = fitted("expectile"), xgb.DMatrix(X, Y, weight=WEIGHT), {}
    params = {"objective": "reg:expectileerror", "expectile_alpha": LEVEL, "max_depth": 2, "eta": 0.5}
    params |= {"min_child_weight": 5, "base_score": float(np.asarray(model.base).view(np.float32)[0])}
    booster = xgb.train(params, rows, 4, evals=[(rows, "own")], evals_result=scores, verbose_eval=False)
    np.testing.assert_allclose(walked(model, X)[1], booster.predict(rows), atol=1e-3)  # As above.
    np.testing.assert_allclose(history["valid"]["expectile"], scores["own"]["expectile"], rtol=1e-4)
    imported = hb.from_xgboost(booster)
    assert imported.head == model.head
    assert_as_xgboost(imported, booster, X)
    several = xgb.train({"objective": "reg:expectileerror", "expectile_alpha": [0.2, 0.8]}, rows, 1)
    with pytest.raises(ValueError, match="train a model for each level"):
        hb.from_xgboost(several)


@pytest.mark.parametrize("name", CONFIGS)
def test_files(name, tmp_path):
    model = fitted(name)[0]
    hb.save(model, tmp_path / "model.hb")
    assert hb.load(tmp_path / "model.hb").head == model.head
    assert_same_bytes(hb.load(tmp_path / "model.hb"), model)

    hb.to_lightgbm(model, tmp_path / "model.txt")
    assert_as_lightgbm(model, lgb.Booster(model_file=tmp_path / "model.txt"), X)
    hb.to_xgboost(model, tmp_path / "model.json")
    written = json.loads((tmp_path / "model.json").read_text())["learner"]["objective"]["name"]
    assert written == {"mape": "reg:squarederror", "expectile": "reg:expectileerror"}[name]
    if name == "mape" or XGBOOST >= (3, 4):
        assert_as_xgboost(model, xgb.Booster(model_file=tmp_path / "model.json"), X, imported=False)
    back = hb.from_lightgbm(tmp_path / "model.txt") if name == "mape" else hb.from_xgboost(tmp_path / "model.json")
    assert back.head == model.head


def test_parameters():
    config, _, options = hb.from_params({"objective": "mean_absolute_percentage_error", "metric": "mape"})
    assert (config.objective, options["metrics"]) == ("mape", ("mape",))
    with pytest.warns(UserWarning, match=r"'mape' divides by max\(1, \|y\|\)"):
        hb.from_params({"objective": "reg:squarederror", "eval_metric": "mape"})
    with pytest.warns(UserWarning, match=r"quantile_alpha \(unused with objective='expectile'\).*exact expectile"):
        config = hb.from_params({"objective": "reg:expectileerror", "expectile_alpha": 0.3, "quantile_alpha": 0.6})[0]
    assert (config.objective, config.quantiles) == ("expectile", 0.3)


def test_a_metric_does_not_take_the_levels_of_another_objective():
    with pytest.raises(ValueError, match="levels from objective='quantile'"):
        hb.fit(X, Y, CONFIGS["expectile"], valid=(X, Y), metrics="quantile")


@pytest.mark.parametrize("name", ["mape", slow("expectile")])
def test_refit_gives_the_model_back(name):
    model = fitted(name)[0]
    again = hb.refit(model, X, Y, CONFIGS[name], HYPER, weight=WEIGHT)
    np.testing.assert_allclose(again.leaves, model.leaves, atol=1e-3)  # Training rounds its gradients to integers.


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_refit_has_the_slope_of_finite_differences(name):
    model = fitted(name)[0]

    def total(scale):
        return hb.refit(model, X, Y * scale, CONFIGS[name], HYPER, weight=WEIGHT).leaves.sum()

    # The step is short enough to pass few kinks, and long enough for float32.
    np.testing.assert_allclose(jax.grad(total)(1.0), (total(1.001) - total(0.999)) / 0.002, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_the_regressor_and_a_sweep_give_the_bits_of_fit(name):
    from hessboost_jax.sklearn import HessboostRegressor

    own = {"mape": {"num_leaves": 4}, "expectile": {"alpha": LEVEL, "growth": "depthwise", "max_depth": 2}}[name]
    settings = {"n_estimators": 4, "learning_rate": 0.5, "min_child_samples": 0, "min_child_weight": 5, "reg_lambda": 1}
    regressor, model = HessboostRegressor(objective=name, **settings, **own), fitted(name)[0]
    assert_same_bytes(regressor.fit(X, Y, sample_weight=WEIGHT).model_.leaves, model.leaves)

    data = hb.dataset(hb.fit_bins(X, weight=WEIGHT), X, Y, weight=WEIGHT)
    state = hb.init(jax.random.key(0), CONFIGS[name], data, 4)
    sweep = jax.vmap(lambda hyper: hb.train(state, data, hyper, 4)[0].model.leaves)
    assert_same_bytes(sweep(hb.grid(HYPER, learning_rate=[0.1, 0.5]))[1], model.leaves)
