"""Imported LightGBM models, against LightGBM itself."""

import re

import jax
import numpy as np
import pytest
from forests import assert_same
from peers import (
    BINARY,
    CLASSES,
    COUNTS,
    SCORE,
    SHARES,
    TOLERANCE,
    X,
    assert_as_lightgbm,
    compiled,
    frame,
    lgb,
    matrix,
    pd,
    plain_lightgbm,
    train_lightgbm,
    walked,
    xgb,
)

import hessboost_jax as hb
from benchmarks.exchange import probes
from hessboost_jax._formats.exchange.neutral_tree import last_doubles
from hessboost_jax._numerics.keys import to_keys

FOREST = {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.6}
MODELS = {
    **{name: (SCORE, {"objective": name}) for name in ("regression", "regression_l1", "huber", "quantile", "fair")},
    **{name: (COUNTS + 1, {"objective": name}) for name in ("poisson", "gamma", "tweedie", "mape")},
    **{name: (CLASSES, {"objective": name, "num_class": 3, "sigmoid": 2}) for name in ("multiclass", "multiclassova")},
    **{name: (CLASSES, {"objective": name}) for name in ("lambdarank", "rank_xendcg")},
    "binary": (BINARY, {"objective": "binary", "sigmoid": 0.7}),
    "cross_entropy": (SHARES, {"objective": "cross_entropy"}),
    "own loss": (SCORE, {"objective": lambda margin, data: (margin - SCORE, np.ones(len(SCORE)))}),
    "dart": (SCORE, {"boosting": "dart", "drop_rate": 0.5, "skip_drop": 0}),
    "forest": (BINARY, {"objective": "binary", **FOREST}),
    "forest of classes": (CLASSES, {"objective": "multiclass", "num_class": 3, **FOREST}),
    "zero as missing": (SCORE, {"zero_as_missing": True}),
    "no missing values": (SCORE, {"use_missing": False}),
    "NaN as the signal": (1.0 * np.isnan(X[:, 0]), {}),
    "no split": (SCORE, {"min_gain_to_split": 1e9}),
}


@pytest.mark.filterwarnings("ignore:A model does not keep")
@pytest.mark.parametrize("name", MODELS)
def test_an_import_and_its_export_reach_the_same_leaves(name, tmp_path):
    y, parameters = MODELS[name]
    booster = train_lightgbm(y, **parameters)
    model = hb.from_lightgbm(booster)
    assert_as_lightgbm(model, booster)
    hb.to_lightgbm(model, path := tmp_path / "model.txt")
    assert_as_lightgbm(model, lgb.Booster(model_file=path))
    assert hb.from_lightgbm(path).head == model.head


def test_every_kind_of_source_gives_one_model(tmp_path):
    estimator = lgb.LGBMRegressor(n_estimators=3, n_jobs=1, verbose=-1).fit(X, SCORE)
    estimator.booster_.save_model(path := tmp_path / "model.txt")
    model = hb.from_lightgbm(path)
    for source in (str(path), path.read_bytes(), path.read_text(), estimator.booster_, estimator):
        assert_same(hb.from_lightgbm(source), model)
    assert model.feature_names is None
    with pytest.raises(ValueError, match="fit"):
        hb.from_lightgbm(lgb.LGBMRegressor())


def test_it_predicts_explains_and_saves(tmp_path):
    booster = train_lightgbm(zero_as_missing=True)
    model = hb.from_lightgbm(booster)
    assert_as_lightgbm(model, booster, run=compiled)
    np.testing.assert_array_equal(hb.feature_importance(model, kind="count"), booster.feature_importance())
    np.testing.assert_allclose(hb.shap_values(model, X[:50]), booster.predict(X[:50], pred_contrib=True), atol=1e-4)
    hb.save(model, tmp_path / "model.hb")
    assert_same(hb.load(tmp_path / "model.hb"), model)


def test_float32_is_compared_as_it_is_under_jit_and_export():
    booster = train_lightgbm(zero_as_missing=True)
    model = hb.from_lightgbm(booster)
    assert model.schema.lenient == (0, 1, 2, 3)
    with np.errstate(over="ignore"):
        x = probes.probe_rows(X, probes.lightgbm_thresholds(booster), [4, 5, 6], odd=True).astype(np.float32)
    exported = jax.export.export(jax.jit(lambda x: hb.predict(model, x)))(x)
    assert probes.difference(exported.call(x), booster.predict(x)) < TOLERANCE


def test_a_model_trained_without_nan_reads_it_as_zero():
    booster, x = plain_lightgbm(), X.copy()
    model = hb.from_lightgbm(booster)
    x[:, 2] = np.nan
    assert_as_lightgbm(model, booster, x, run=compiled)
    np.testing.assert_array_equal(hb.predict(model, x), hb.predict(model, np.where(np.arange(7) == 2, 0, X)))


@pytest.mark.parametrize("code", [np.nan, 500, -1])
def test_nan_unseen_and_negative_levels_go_right_and_are_not_level_0(code):
    booster, x, zero = plain_lightgbm(), X.copy(), X.copy()
    model = hb.from_lightgbm(booster)
    x[:, 4:], zero[:, 4:] = code, 0
    assert_as_lightgbm(model, booster, x, run=compiled)
    assert np.any(np.asarray(hb.predict(model, x)) != np.asarray(hb.predict(model, zero)))


@pytest.mark.parametrize("values", [(20180103, 20180104), (1.7e9, 1.7e9 + 30)])
def test_values_that_float32_would_merge_stay_apart(values):
    x, y = np.tile(np.float64(values), 20)[:, None], np.tile([1.0, 0.0], 20)
    booster = train_lightgbm(y, x, rounds=1)
    model = hb.from_lightgbm(booster)
    predictions = jax.jit(hb.predict)(model, hb.encode(model, x))
    assert predictions[0] > predictions[1] and probes.difference(predictions, booster.predict(x)) < TOLERANCE
    with pytest.raises(TypeError, match="float32 cannot tell apart"):
        hb.predict(model, x.astype(np.float32))


def test_categories_are_matched_by_value(tmp_path):
    train = frame().astype({"a": np.float32})
    train.insert(1, "ordered", pd.Categorical.from_codes(np.digitize(SCORE, [-1, 0, 2]), list("zyxw"), ordered=True))
    train.insert(0, "constant", pd.Categorical(["one"] * len(train)))
    train["ids"] = np.nan_to_num(X[:, 6]).astype(int)
    booster = train_lightgbm(x=train, categorical=["constant", "text", "number", "ids"])
    model = hb.from_lightgbm(booster)
    assert model.feature_names[3] == "b_c" and sorted(model.schema.labels) == [0, 2, 6, 7]
    test = train.copy()
    for name, unseen in (("text", "new"), ("number", 2), ("ordered", "new")):
        test[name] = train[name].astype(object).mask(np.arange(len(train)) % 7 == 0, unseen).astype("category")
    assert_as_lightgbm(model, booster, test, run=compiled)
    hb.to_lightgbm(model, path := tmp_path / "model.txt")
    assert_as_lightgbm(model, lgb.Booster(model_file=path), test, run=compiled)
    assert hb.from_lightgbm(path).schema.labels == model.schema.labels


def test_categories_whose_column_is_unknown_are_not_guessed():
    train = pd.DataFrame({"a": CLASSES, "b": pd.Categorical(CLASSES[::-1] + 5, ordered=True)})
    with pytest.warns(UserWarning, match=r"\[5, 6, 7\] belong to column 0 or 1"):
        assert not hb.from_lightgbm(train_lightgbm(x=train)).schema.labels


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"linear_tree": True}, "linear leaves"),
        ({"reg_sqrt": True}, "objective is 'regression sqrt'"),
        ({"objective": "cross_entropy_lambda"}, "objective is 'cross_entropy_lambda'"),
    ],
)
def test_what_a_model_cannot_hold_is_refused(parameters, cause):
    with pytest.raises(ValueError, match=f"Cannot import this Booster: .*{cause}"):
        hb.from_lightgbm(train_lightgbm(SHARES, **parameters))


@pytest.mark.parametrize("levels", [[1, 2, 3, 4, 5], list("abcde")])
def test_levels_that_may_be_another_columns_are_never_misread(levels):
    rating, store = np.random.default_rng(0).integers(0, [5, 4], (500, 2)).T
    x = pd.DataFrame({"the rating": pd.Categorical.from_codes(rating, levels, ordered=True), "store": store})
    data = lgb.Dataset(x, 2.0 * rating + 3 * (store == 2), categorical_feature=["store"])
    booster = lgb.train({"verbose": -1}, data, 5)
    with pytest.raises(TypeError, match=r"category type.*category_columns"):
        hb.predict(hb.from_lightgbm(booster), x)
    for named in (["the rating"], [0]):
        model = hb.from_lightgbm(booster, category_columns=named)
        np.testing.assert_allclose(hb.predict(model, x), booster.predict(x), rtol=TOLERANCE)
    for named, message in (([], "1 lists of categories, but category_columns names 0"), (["x"], "no column 'x'")):
        with pytest.raises(ValueError, match=message):
            hb.from_lightgbm(booster, category_columns=named)
    without_levels = hb.from_lightgbm(booster.model_to_string().partition("pandas_categorical")[0])
    with pytest.raises(TypeError, match="category type"):
        hb.predict(without_levels, x)


def as_written_by(version, booster):
    """The booster's text in the layout of an old release."""
    text = booster.model_to_string().replace("version=v4", "version=v2")
    text = re.sub(r"(?m)^(tree_sizes|leaf_weight|internal_weight|is_linear)=.*\n", "", text)
    text = text.replace("feature_importances:", "feature importances:").partition("\npandas_categorical")[0]
    if version < (2, 2):
        text = text.replace("end of trees\n", "").replace("end of parameters\n", "")
    if version < (2, 1, 2):
        text = text.partition("\nparameters:")[0]
    if version <= (2, 0, 10):
        text = text.replace("version=v2\n", "")
    if version <= (2, 0, 6):
        text = text.replace("feature_names=", "boost_from_average\nfeature_names=")
        text = text.replace("leaf_value=", "leaf_parent=0\nleaf_value=")
    return text


@pytest.mark.parametrize("version", [(2, 0, 6), (2, 0, 10), (2, 1, 1), (2, 1, 2), (2, 2, 3)], ids=str)
def test_old_files_load_as_in_lightgbm_unless_they_are_cut(version):
    text = as_written_by(version, train_lightgbm(BINARY, rounds=2, num_leaves=5, objective="binary"))
    for content in (text, text + "\npandas_categorical:null\n"):
        assert_as_lightgbm(hb.from_lightgbm(content), lgb.Booster(model_str=content))
    for size in range(5, text.index("importances:") + len("importances:")):
        with pytest.raises(ValueError, match="truncated"):
            hb.from_lightgbm(text[:size].encode())
    with pytest.raises(ValueError, match="more than one model"):
        hb.from_lightgbm(text + text)


def test_old_leaves_that_hold_predictions_get_no_link():
    forest, poisson = train_lightgbm(BINARY, objective="binary", **FOREST), train_lightgbm(COUNTS, objective="poisson")
    for version, booster, expected in (
        ((2, 1, 2), forest, forest.predict(X, raw_score=True) / forest.num_trees()),
        ((2, 0, 6), poisson, poisson.predict(X, raw_score=True)),
        ((2, 0, 7), poisson, poisson.predict(X)),
    ):
        assert probes.difference(walked(hb.from_lightgbm(as_written_by(version, booster)), X)[1], expected) < TOLERANCE
    with pytest.warns(UserWarning, match="2.2.2 or older .* raw=True") as caught:
        assert_as_lightgbm(hb.from_lightgbm(as_written_by((2, 2, 3), forest)), forest)
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match=r"2\.0\.4 or older"):
        hb.from_lightgbm(as_written_by((2, 0, 4), poisson).replace("num_cat=", "default_value="))


def test_xgboost_explains_an_old_model_by_its_counts(tmp_path):
    booster = train_lightgbm(x=(x := np.nan_to_num(X[:, :4]).astype(np.float32) + 10))
    # XGBoost cannot hold 64-bit thresholds, so they are put where float32 rounds.
    text = re.sub(
        r"(?m)(?<=^threshold=).*",
        lambda line: " ".join(map(str, last_doubles(to_keys(np.float32(line[0].split()))))),
        as_written_by((2, 1, 1), booster),
    )
    hb.to_xgboost(hb.from_lightgbm(text), path := tmp_path / "model.json")
    contributions = xgb.Booster(model_file=path).predict(matrix(x), pred_contribs=True)
    expected = lgb.Booster(model_str=text).predict(x, pred_contrib=True)
    np.testing.assert_allclose(contributions, expected, atol=1e-4)  # XGBoost's are float32.
