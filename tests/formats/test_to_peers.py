"""Exports of this library's models, loaded by LightGBM and XGBoost."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import runs
from forests import random_model
from peers import (
    CATEGORICAL,
    FLOAT32_MAX,
    SCORE,
    TOLERANCE,
    X32,
    XGBOOST,
    X,
    assert_as_lightgbm,
    assert_as_xgboost,
    compiled,
    frame,
    lgb,
    matrix,
    plain_lightgbm,
    walked,
    xgb,
)

import hessboost_jax as hb
from benchmarks.exchange import probes
from hessboost_jax._model.merge import adopt
from hessboost_jax._numerics import keys
from hessboost_jax._objectives.links import OutputSpec

SOFTMAX = OutputSpec("multiclass", 3, False, "softmax")
KINDS = {
    **{name: {"head": OutputSpec(name)} for name in ("regression", "regression_l1", "huber", "lambdarank", "custom")},
    **{name: {"head": OutputSpec(name, link="exp")} for name in ("poisson", "gamma", "tweedie")},
    "quantile": {"head": OutputSpec("quantile", quantiles=(0.2,))},
    "quantiles": {"head": OutputSpec("quantile", 2, False, quantiles=(0.2, 0.8))},
    "binary": {"head": OutputSpec("binary", link="sigmoid", slope=0.7)},
    "cross_entropy": {"head": OutputSpec("cross_entropy", link="sigmoid")},
    "labels": {"head": OutputSpec("binary", 2, False, "sigmoid")},
    "multiclass": {"head": SOFTMAX},
    "vector classes": {"head": SOFTMAX, "vector": True},
    "vector outputs": {"head": OutputSpec("regression", 2, False), "vector": True},
    "forest": {"head": OutputSpec("binary", link="sigmoid"), "averaged": True},
    "forest of classes": {"head": SOFTMAX, "averaged": True},
}


def made(x=X32, categorical=CATEGORICAL, missing=None, **kind):
    """A random model that sends unseen levels with the missing ones, as training does."""
    model = random_model(hb.fit_bins(x, categorical=categorical, missing=missing), **kind)
    if model.levels is None:
        return model
    model = jax.tree.map(np.array, model)
    trees = model.trees
    coded = np.isin(trees.feature, model.schema.categorical) & (trees.left != 0)
    # Level 1 parts from the unseen ones and level 2 does not, so that no split is empty.
    first = trees.categories[..., 0]
    first[coded] = (first & ~7 | np.where(trees.missing_left, 5, 2))[coded]
    return model


def in_lightgbm(model, folder):
    hb.to_lightgbm(model, folder / "model.txt")
    return lgb.Booster(model_file=folder / "model.txt")


def in_xgboost(model, folder, suffix="json"):
    hb.to_xgboost(model, folder / f"model.{suffix}")
    return xgb.Booster(model_file=folder / f"model.{suffix}")


def check_both(model, folder, x=None, run=walked):
    assert_as_lightgbm(model, in_lightgbm(model, folder), x, imported=False, run=run)
    for suffix in ("json", "ubj"):
        assert_as_xgboost(model, in_xgboost(model, folder, suffix), x, imported=False, run=run)


@pytest.mark.filterwarnings("ignore:A model does not keep")
@pytest.mark.parametrize("kind", KINDS)
def test_exports_reach_the_same_leaves_and_come_back(kind, tmp_path):
    model = made(**KINDS[kind])
    check_both(model, tmp_path)
    for back in (hb.from_lightgbm(tmp_path / "model.txt"), hb.from_xgboost(tmp_path / "model.ubj")):
        assert not back.schema.tables
        assert probes.difference(walked(back, X)[1], walked(model, X)[1]) < TOLERANCE


def test_a_model_without_rounds_gives_its_start(tmp_path):
    model = made(rounds=0)
    start = np.full(len(X), model.base.view(np.float32)[0])
    np.testing.assert_array_equal(in_lightgbm(model, tmp_path).predict(X), start)
    np.testing.assert_array_equal(in_xgboost(model, tmp_path).predict(matrix(X)), start)


@pytest.mark.parametrize("threshold", ["FLT_MAX", "all", "none"])
def test_infinity_is_a_large_number_and_nan_is_missing(threshold, tmp_path):
    x = np.float32([0, 1, FLOAT32_MAX, np.inf, -np.inf, np.nan, -FLOAT32_MAX, np.nextafter(FLOAT32_MAX, 0)])[:, None]
    model = jax.tree.map(np.array, made(x, None, rounds=1, size=2, seed=0))
    assert model.trees.num_leaves[0, 0] == 2
    key = {"FLT_MAX": keys.to_keys(x[2, 0]), "all": keys.BEYOND, "none": -keys.BEYOND}[threshold]
    model.trees.threshold[0, 0, 0], model.trees.missing_left[0, 0, 0] = key, threshold != "all"
    expected = walked(model, x)[1]
    assert len(set(expected)) == 2
    assert probes.difference(in_lightgbm(model, tmp_path).predict(x), expected) < TOLERANCE
    # A finite threshold cannot part the largest float32 from inf, nor send -inf right.
    kept = x[:, 0] != (FLOAT32_MAX if threshold == "FLT_MAX" else -np.inf)
    for suffix in ("json", "ubj"):
        booster = in_xgboost(model, tmp_path, suffix)
        assert probes.difference(booster.inplace_predict(x[kept]), expected[kept]) < TOLERANCE
        assert np.abs(probes.xgboost_thresholds(booster)[0]).tolist() == [FLOAT32_MAX]
    json.loads((tmp_path / "model.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.filterwarnings("error:A model does not keep")
@pytest.mark.parametrize(
    ("kind", "ours", "value", "in_lightgbms_words", "in_xgboosts_words"),
    [
        ("tweedie", "tweedie_variance_power", 1.6, "tweedie_variance_power", "tweedie_variance_power"),
        ("huber", "huber_delta", 250.0, "alpha", "huber_slope"),
        ("poisson", "poisson_max_delta_step", 0.2, "poisson_max_delta_step", "max_delta_step"),
        ("binary", "scale_pos_weight", 3.0, "scale_pos_weight", "scale_pos_weight"),
    ],
)
def test_an_objectives_parameter_is_written_or_left_out(
    kind, ours, value, in_lightgbms_words, in_xgboosts_words, tmp_path
):
    model, hyper = made(**KINDS[kind]), hb.Hyper(**{ours: value})
    hb.to_lightgbm(model, text := tmp_path / "model.txt", hyper=hyper)
    assert lgb.Booster(model_file=text).params[in_lightgbms_words] == value
    hb.to_xgboost(model, document := tmp_path / "model.json", hyper=hyper)
    objective = json.loads(xgb.Booster(model_file=document).save_config())["learner"]["objective"]
    (section,) = (entry for key, entry in objective.items() if key != "name")
    assert np.float32(section[in_xgboosts_words]) == np.float32(value)

    for export, path, back, name in (
        (hb.to_lightgbm, text, hb.from_lightgbm(text), in_lightgbms_words),
        (hb.to_xgboost, document, hb.from_xgboost(document), in_xgboosts_words),
    ):
        if kind in ("tweedie", "huber"):
            with pytest.warns(UserWarning, match=rf"hyper=Hyper\({ours}=") as caught:
                export(back, path)
            assert [each.filename for each in caught] == [__file__]
        else:
            export(back, path)
        assert name not in path.read_text()
        with pytest.raises(ValueError, match=f"hyper.{ours} must be one number"):
            export(model, path, hyper=hb.Hyper(**{ours: [value, value]}))
        with pytest.raises(TypeError, match="hyper must be the Hyper"):
            export(model, path, hyper=value)


def test_the_slope_and_the_quantile_go_along(tmp_path):
    assert in_lightgbm(made(**KINDS["binary"]), tmp_path).params["sigmoid"] == 0.7
    for level in (0.2, 1e-5):
        model = made(head=OutputSpec("quantile", quantiles=(level,)))
        assert in_lightgbm(model, tmp_path).params["alpha"] == level
        assert hb.from_lightgbm(tmp_path / "model.txt").head == model.head
        assert hb.from_xgboost(in_xgboost(model, tmp_path)).head == model.head


def test_a_frames_levels_go_along(tmp_path):
    x = frame().assign(ids=np.nan_to_num(X[:, 4]).astype(int))
    x["accents"] = x.text.cat.rename_categories(lambda name: f"é{name}" * (name < "r") + name)
    model = made(x, ["ids"])
    hb.to_xgboost(model, tmp_path / "model.ubj")
    assert hb.from_xgboost(tmp_path / "model.ubj").schema.labels[7] == model.schema.labels[7]
    if XGBOOST < (3, 4):  # It would cut the frame's own text short.
        model = made(x := x.drop(columns="accents"), ["ids"])
    x = x.assign(text=x.text.cat.reorder_categories(sorted(x.text.cat.categories, reverse=True)))
    plain = x.assign(number=x.number.astype(float))
    assert_as_lightgbm(model, in_lightgbm(model, tmp_path), plain, imported=False, run=compiled)
    assert hb.from_lightgbm(tmp_path / "model.txt").schema.labels == model.schema.labels
    coded = x.assign(ids=x.ids.astype("category"))
    assert_as_xgboost(model, in_xgboost(model, tmp_path), coded, imported=False, run=compiled)


def test_names_stay_text(tmp_path):
    names = ('say "a"', "tab\tand\\u", "line\nTree=0", "é=1\u2028", "007", "x y", "x_y")
    model = made()
    model = model.replace(schema=dataclasses.replace(model.schema, names=names))
    booster = in_lightgbm(model, tmp_path)
    assert_as_lightgbm(model, booster, imported=False)
    assert hb.from_lightgbm(tmp_path / "model.txt").feature_names == names
    for suffix in ("json", "ubj"):
        assert tuple(in_xgboost(model, tmp_path, suffix).feature_names) == names
        assert hb.from_xgboost(tmp_path / f"model.{suffix}").feature_names == names


def test_lightgbm_holds_wide_columns_and_zero_as_missing(tmp_path):
    times = np.where(np.arange(7) == 0, 1.7e9 + X, X)
    wide = made(times)
    assert wide.schema.tables
    assert_as_lightgbm(wide, in_lightgbm(wide, tmp_path), imported=False)
    zero = made(categorical=None, missing=0)
    assert_as_lightgbm(zero, in_lightgbm(zero, tmp_path), imported=False)


def test_each_library_explains_an_export_and_trains_on(tmp_path):
    model = made()
    margin = walked(model, X)[1]
    ours, theirs = in_lightgbm(model, tmp_path), in_xgboost(model, tmp_path)
    np.testing.assert_allclose(ours.predict(X, pred_contrib=True).sum(1), margin, atol=1e-4)
    np.testing.assert_allclose(theirs.predict(matrix(X), pred_contribs=True).sum(1), margin, atol=1e-4)
    rows = lgb.Dataset(X, SCORE, categorical_feature=CATEGORICAL)
    assert lgb.train({"verbose": -1, "num_threads": 1}, rows, 1, init_model=ours).num_trees() == 6
    assert xgb.train({"nthread": 1}, matrix(X, label=SCORE), 1, xgb_model=theirs).num_boosted_rounds() == 6


def test_a_trained_model_exports(tmp_path):
    model, x = runs.fitted("categories")[0], runs.arrays("categories")[0]
    check_both(model, tmp_path, np.concatenate([x, X32]))


def test_an_import_keeps_its_rules_beside_other_bins():
    booster = plain_lightgbm(zero_as_missing=True)
    model, _ = adopt(hb.from_lightgbm(booster), hb.fit_bins(X32[:99], categorical=CATEGORICAL, missing=0))
    assert_as_lightgbm(model, booster)


@pytest.mark.parametrize(
    ("model", "suffixes", "cause"),
    [
        (lambda: made(head=OutputSpec("custom", link="custom", function=abs)), "txt json", "your own link"),
        (lambda: made(missing=-9), "txt ubj", "reads -9 as missing"),
        (lambda: made(missing=0), "json", "reads 0 as missing"),
        (lambda: made(X32 - 3), "txt json", "has the level -"),
        (lambda: made(np.where(np.arange(7) > 3, X + 2**30, X)), "txt json", "has the level 10737"),
        (lambda: made(X + 1.7e9, None), "json", "compared in 64 bits"),
        (lambda: made(2**60 + np.arange(99)[:, None], None), "txt", "float64 cannot tell apart"),
        (lambda: made(X32 * np.float32(1e-37), None), "txt", "LightGBM reads as 0"),
        (lambda: made(head=OutputSpec("poisson", 2, False, "exp")), "txt", "exp link and several outputs"),
        (lambda: made(head=OutputSpec("quantile", 2, False, "sorted")), "txt json", "quantiles are sorted"),
        (lambda: random_model(hb.fit_bins(X32, categorical=CATEGORICAL)), "txt", "unseen levels from missing ones"),
        (lambda: made().replace(leaves=made().leaves * np.float32("nan")), "txt json", "not finite"),
    ],
)
def test_an_export_that_would_change_predictions_is_refused(model, suffixes, cause, tmp_path):
    for suffix in suffixes.split():
        (path := tmp_path / f"model.{suffix}").write_text("old")
        with pytest.raises(ValueError, match=f"Cannot export this model to .*{cause}"):
            (hb.to_lightgbm if suffix == "txt" else hb.to_xgboost)(model(), path)
        assert path.read_text() == "old"
    assert len(list(tmp_path.iterdir())) == len(suffixes.split())


def test_wrong_arguments(tmp_path):
    model = made()
    with pytest.raises(ValueError, match=r"must end in \.json or \.ubj"):
        hb.to_xgboost(model, tmp_path / "model.bin")
    for export in (hb.to_lightgbm, hb.to_xgboost):
        with pytest.raises(TypeError, match="model must be"):
            export(tmp_path / "model.json", model)
        with pytest.raises(TypeError, match="outside jit"):
            jax.jit(lambda model, export=export: export(model, tmp_path / "model.json"))(model)
    assert not list(tmp_path.iterdir())


def test_xgboost_reads_a_category_of_integers_by_value(tmp_path):
    x = frame().drop(columns="text")
    model = made(x, [])
    assert not model.schema.labels and model.schema.categorical == (4,)
    assert_as_xgboost(model, in_xgboost(model, tmp_path), x, imported=False, run=compiled)


@pytest.mark.parametrize("named", [None, 0])
def test_an_export_for_sparse_matrices(tmp_path, named):
    x = np.nan_to_num(np.where(np.random.default_rng(0).random(X32.shape) < 0.4, 0, X32))
    model = made(x, missing=named)
    hb.to_xgboost(model, tmp_path / "model.json", missing=0)
    sparse = pytest.importorskip("scipy.sparse").csr_matrix(x)
    theirs = xgb.Booster(model_file=tmp_path / "model.json").predict(xgb.DMatrix(sparse), validate_features=False)
    np.testing.assert_allclose(theirs, hb.predict(model, x), rtol=TOLERANCE, atol=TOLERANCE)


def test_small_hessians_keep_their_proportions_as_counts(tmp_path):
    params = {"objective": "binary:logistic", "min_child_weight": 0.01, "max_depth": 5}
    booster = xgb.train(params, xgb.DMatrix(X32, np.median(SCORE) < SCORE), 10)
    exported = in_lightgbm(hb.from_xgboost(booster), tmp_path)
    expected = booster.predict(xgb.DMatrix(X32), pred_contribs=True)
    np.testing.assert_allclose(exported.predict(X32, pred_contrib=True), expected, atol=1e-4)  # XGBoost's is float32.
