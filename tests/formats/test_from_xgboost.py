"""Imported XGBoost models, against XGBoost itself."""

import json

import jax
import numpy as np
import pytest
from forests import assert_same
from peers import (
    BINARY,
    CLASSES,
    COUNTS,
    PAIR,
    SCORE,
    SHARES,
    TOLERANCE,
    XGBOOST,
    X,
    assert_as_xgboost,
    compiled,
    frame,
    matrix,
    pd,
    plain_xgboost,
    train_xgboost,
    walked,
    xgb,
)

import hessboost_jax as hb
from benchmarks.exchange import probes

NUMERIC, VECTOR = X[:, :6], {"multi_strategy": "multi_output_tree"}
MODELS = {
    **{f"reg:{name}": (SCORE, {}) for name in ("squarederror", "absoluteerror", "pseudohubererror")},
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie", "reg:squaredlogerror"), (COUNTS + 1, {})),
    **dict.fromkeys(("binary:logistic", "binary:logitraw", "rank:ndcg", "rank:map", "rank:pairwise"), (BINARY, {})),
    "survival:cox": (COUNTS + 1, {}),
    "reg:logistic": (SHARES, {}),
    "reg:quantileerror": (SCORE, {"quantile_alpha": 0.3}),
    "multi:softprob": (CLASSES, {"num_class": 3}),
    "dart": (SCORE, {"booster": "dart", "rate_drop": 0.5, "one_drop": 1}),
    "forest": (CLASSES, {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2, "subsample": 0.6}),
    "two targets": (PAIR, {}),
    "two labels": (1.0 * (PAIR > 1), {"objective": "binary:logistic"}),
    "best first": (SCORE, {"grow_policy": "lossguide", "max_leaves": 20, "max_depth": 0}),
    "one level at a time": (SCORE, {"max_cat_to_onehot": 100}),
    "NaN as the signal": (1.0 * np.isnan(X[:, 0]), {}),
    "no split": (SCORE, {"gamma": 1e9}),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*booster=dart", "ignore:A model does not keep")


def document(booster):
    return json.loads(booster.save_raw("json"))


def both(content):
    """Our model and XGBoost's from one document."""
    raw = json.dumps(content).encode()
    return hb.from_xgboost(raw), xgb.Booster(model_file=bytearray(raw))


@pytest.mark.parametrize("name", MODELS)
def test_an_import_and_its_export_reach_the_same_leaves(name, tmp_path):
    y, parameters = MODELS[name]
    booster = train_xgboost(y, **parameters, **({"objective": name} if ":" in name else {}))
    model = hb.from_xgboost(booster.save_raw("json"))
    assert_same(hb.from_xgboost(booster.save_raw("ubj")), model)
    assert_as_xgboost(model, booster)
    for suffix in ("json", "ubj"):
        hb.to_xgboost(model, path := tmp_path / f"model.{suffix}")
        assert_as_xgboost(model, xgb.Booster(model_file=path))


def test_pruned_trees():
    booster = train_xgboost(x=NUMERIC, tree_method="exact", gamma=15, max_depth=6)
    assert any(
        tree["tree_param"]["num_deleted"] != "0"
        for tree in document(booster)["learner"]["gradient_booster"]["model"]["trees"]
    )
    assert_as_xgboost(hb.from_xgboost(booster), booster, NUMERIC)


@pytest.mark.parametrize(("y", "parameters"), [(PAIR, {}), (CLASSES, {"objective": "multi:softprob", "num_class": 3})])
def test_vector_leaves(y, parameters):
    booster = train_xgboost(y, NUMERIC, **VECTOR, **parameters)
    model = hb.from_xgboost(booster)
    assert model.leaves.shape[1] == 1
    assert_as_xgboost(model, booster, NUMERIC)
    older = document(booster)
    for tree in older["learner"]["gradient_booster"]["model"]["trees"]:
        leaves, weights = np.equal(tree["left_children"], -1), np.reshape(tree["base_weights"], (-1, model.num_outputs))
        if "leaf_weights" in tree:
            weights[leaves] = np.reshape(tree.pop("leaf_weights"), (-1, model.num_outputs))[
                np.array(tree["right_children"])[leaves]
            ]
        tree |= {
            "base_weights": weights.ravel().tolist(),
            "right_children": np.where(leaves, -1, tree["right_children"]).tolist(),
        }
    assert_same(hb.from_xgboost(json.dumps(older)), model)


def test_several_quantiles_are_sorted_if_that_version_sorts_them():
    booster = train_xgboost(objective="reg:quantileerror", quantile_alpha=[0.49, 0.5, 0.51])
    assert_as_xgboost(hb.from_xgboost(booster), booster)
    old, new = (hb.from_xgboost(json.dumps(document(booster) | {"version": [3, minor, 0]})) for minor in (3, 4))
    crossing = walked(old, X)[1]
    assert new.head.quantiles == (0.49, 0.5, 0.51) and np.any(np.diff(crossing) < 0)
    assert probes.difference(hb.predict(new, X), np.sort(crossing)) < TOLERANCE


def test_classes_of_softmax_are_the_likeliest():
    booster = train_xgboost(CLASSES, objective="multi:softmax", num_class=3)
    np.testing.assert_array_equal(walked(hb.from_xgboost(booster), X)[1].argmax(1), booster.predict(matrix(X)))


def test_it_jits_explains_and_saves(tmp_path):
    booster = plain_xgboost()
    model = hb.from_xgboost(booster)
    assert_as_xgboost(model, booster, run=compiled)
    assert probes.difference(jax.jit(hb.predict)(model, X), booster.predict(matrix(X))) < TOLERANCE
    contributions = booster.predict(matrix(X[:50]), pred_contribs=True)
    np.testing.assert_allclose(hb.shap_values(model, X[:50]), contributions, atol=1e-4)
    hb.save(model, tmp_path / "model.hb")
    assert_same(hb.load(tmp_path / "model.hb"), model)


def test_absent_entries_of_a_sparse_matrix_are_missing():
    x = pytest.importorskip("scipy.sparse").csr_matrix(np.nan_to_num(NUMERIC))
    booster = train_xgboost(x=x)
    with pytest.raises(TypeError, match="missing=0"):
        hb.predict(hb.from_xgboost(booster), x)
    assert probes.difference(hb.predict(hb.from_xgboost(booster, missing=0), x), booster.inplace_predict(x)) < TOLERANCE


def test_a_double_that_rounds_up_to_a_threshold_goes_right():
    booster = plain_xgboost()
    tree = document(booster)["learner"]["gradient_booster"]["model"]["trees"][0]
    feature, threshold = tree["split_indices"][0], np.float32(tree["split_conditions"][0])
    x = np.tile(X[0], (len(X), 1))
    x[:3, feature] = np.nextafter(float(threshold), -np.inf), threshold, np.nextafter(threshold, np.float32(-np.inf))
    model = hb.from_xgboost(booster)
    assert_as_xgboost(model, booster, x, run=compiled)
    just_under, at, under = np.asarray(hb.leaf_index(model, x))[:3, 0]
    assert just_under == at != under


@pytest.mark.parametrize(
    ("name", "score"),
    [
        *(("binary:logistic", score) for score in ("5E-1", "[5E-1]", "[2E-1]", "[1E0]", "[0E0]", 0.25)),
        ("count:poisson", "2.5E0"),
        ("reg:squarederror", "[-3E0]"),
        ("multi:softprob", "5E-1"),
        ("multi:softprob", "[1E-1,-2E0,7E-1]"),
    ],
)
def test_each_spelling_of_base_score(name, score):
    classes = {"num_class": 3} if "multi" in name else {}
    content = document(train_xgboost(CLASSES if classes else BINARY, rounds=1, objective=name, **classes))
    content["learner"]["learner_model_param"]["base_score"] = str(score)
    model, booster = both(content)
    assert_as_xgboost(model, booster, X)
    content["learner"]["learner_model_param"]["base_score"] = score
    assert_same(hb.from_xgboost(json.dumps(content)), model)


@pytest.mark.parametrize(("version", "is_probability"), [([1, 0, 2], True), ([1, 3, 0], True), ([1, 3, 1], False)])
@pytest.mark.parametrize("score", [0.5, 0.3])
def test_logitraw_took_the_logit_of_base_score_up_to_1_3_0(version, is_probability, score):
    content = document(train_xgboost(BINARY, rounds=1, objective="binary:logitraw", base_score=score))
    model = hb.from_xgboost(json.dumps(content | {"version": version}))
    if is_probability:
        content["learner"]["objective"]["name"] = "binary:logistic"
    expected = both(content)[1].predict(matrix(X), output_margin=True)
    assert probes.difference(walked(model, X)[1], expected) < TOLERANCE


def test_stored_categories_are_matched_by_value(tmp_path):
    train = frame()
    booster = train_xgboost(x=train)
    model = hb.from_xgboost(booster)
    assert model.feature_names == tuple(train) and model.schema.labels[5] == (0, 1, 20)
    test = train.assign(text=train.text.astype(object).astype("category"))
    assert list(test.text.cat.categories) != list(train.text.cat.categories)
    assert_as_xgboost(model, booster, test, run=compiled)
    for suffix in ("json", "ubj"):
        hb.to_xgboost(model, path := tmp_path / f"model.{suffix}")
        assert_as_xgboost(model, xgb.Booster(model_file=path), train, run=compiled)


def test_categories_that_older_versions_cut_short_are_not_kept():
    booster = train_xgboost(x=pd.DataFrame({"a": pd.Categorical.from_codes(CLASSES, ["éé", "ab", "cd"])}))
    if XGBOOST >= (3, 4):
        assert hb.from_xgboost(booster).schema.labels == {0: ("ab", "cd", "éé")}
    else:
        with pytest.warns(UserWarning, match="not ASCII"):
            assert not hb.from_xgboost(booster).schema.labels


def test_an_estimator_gives_its_missing_value_and_best_round(tmp_path):
    x = np.nan_to_num(NUMERIC, nan=-9)
    estimator = xgb.XGBRegressor(n_estimators=30, n_jobs=1, missing=-9, early_stopping_rounds=3, learning_rate=0.9)
    estimator.fit(x[:999], SCORE[:999], eval_set=[(x[999:], SCORE[999:])], verbose=False)
    assert probes.difference(walked(hb.from_xgboost(estimator), x)[1], estimator.predict(x)) < TOLERANCE
    estimator.save_model(path := tmp_path / "model.ubj")
    with pytest.warns(UserWarning, match=f"pass rounds={estimator.best_iteration + 1},"):
        model = hb.from_xgboost(path, missing=-9)
    assert (model.num_rounds, model.schema.missing) == (estimator.best_iteration + 4, -9)


@pytest.mark.filterwarnings("ignore:.*gblinear")
def test_what_a_model_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="booster is 'gblinear'"):
        hb.from_xgboost(xgb.train({"booster": "gblinear", "nthread": 1}, matrix(NUMERIC, label=SCORE), 1))
    with pytest.raises(ValueError, match="objective is 'binary:hinge'"):
        hb.from_xgboost(train_xgboost(BINARY, objective="binary:hinge"))


def test_a_model_without_encodings_refuses_a_category_type_and_takes_codes():
    pd, codes = pytest.importorskip("pandas"), np.arange(300) % 5
    x = pd.DataFrame({"rating": pd.Categorical(codes + 1)})
    booster = xgb.train({}, xgb.DMatrix(x, codes == 2, enable_categorical=True), 2)
    document = json.loads(booster.save_raw("json"))
    del document["learner"]["gradient_booster"]["model"]["cats"]  # As before XGBoost 3.1.
    model = hb.from_xgboost("\ufeff" + json.dumps(document, indent=1))
    with pytest.raises(TypeError, match=r"'rating' is of a category type.*codes"):
        hb.predict(model, x)
    np.testing.assert_allclose(hb.predict(model, x.assign(rating=codes)), booster.inplace_predict(x), rtol=TOLERANCE)
