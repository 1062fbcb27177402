"""The estimators. Padding lets all toy tables of one objective share a compiled program."""

import doctest
import functools
import inspect
import pickle

import numpy as np
import pytest
import runs
from forests import assert_same

import hessboost_jax as hb

pd, sklearn = pytest.importorskip("pandas"), pytest.importorskip("sklearn")

from scipy import sparse  # noqa: E402
from sklearn.metrics import ndcg_score  # noqa: E402
from sklearn.model_selection import GridSearchCV, GroupKFold  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402
from sklearn.utils.estimator_checks import estimator_checks_generator  # noqa: E402

from hessboost_jax.sklearn import HessboostClassifier, HessboostRanker, HessboostRegressor  # noqa: E402

X, SCORE = runs.table(301, 0)
LABELS = np.array(["no", "yes"])[(SCORE > 0).astype(int)]
GRADES, QID = np.digitize(SCORE, [0, 1, 2]), np.arange(301) % 29
LEFT_OUT = (
    *("sample_weight_equivalence", "multioutput", "sparse_array", "sparse_matrix", "dtype_object", "array_api"),
    *("dtypes", "classifiers_", "class_weight", "methods_", "not_an_array", "_train", "_int"),
)
"""Checks that need a training loop of their own, or several shapes of prediction. The slow tests have them."""


@pytest.mark.parametrize("kind", [HessboostRegressor, HessboostClassifier])
def test_scikit_learns_quick_checks(kind):
    for estimator, check in estimator_checks_generator(kind(n_estimators=5)):
        if not any(part in check.func.__name__ for part in LEFT_OUT):
            check(estimator)


def frame(x):
    table = pd.DataFrame(x[:, :4], columns=list("abcd"))
    return table.assign(level=pd.Series(x[:, 5]).map("L{}".format), id=2**60 + np.nan_to_num(x[:, 6]).astype(int))


HELD_OUT = runs.table(77, 1)
SETTINGS = {"learning_rate": 0.5, "min_child_samples": 5, "subsample": 0.7, "cat_smooth": 1, "min_data_per_group": 5}


@functools.cache
def stopped_early():
    valid = frame(HELD_OUT[0]), np.where(HELD_OUT[1] > 0, "yes", "no")
    estimator = HessboostClassifier(num_leaves=9, max_depth=4, early_stopping_rounds=7, random_state=3, **SETTINGS)
    return estimator.fit(frame(X), LABELS, eval_set=[valid], eval_metric=["logloss", "auc"])


def test_an_estimator_has_the_bits_of_fit():
    estimator = stopped_early()
    model, history = hb.fit(
        frame(X),
        SCORE > 0,
        hb.Config(objective="binary", max_leaves=9, max_depth=4),
        hb.Hyper(**SETTINGS),
        valid=(frame(HELD_OUT[0]), HELD_OUT[1] > 0),
        metrics=["logloss", "auc"],
        patience=7,
        seed=3,
        return_history=True,
    )
    assert (model.trees.num_leaves.max(), model.trees.depth.max()) == (9, 4)
    assert_same(estimator.model_, model)
    best, curves = int(model.num_rounds), history["valid"]
    assert 1 < estimator.best_iteration_ == best < 90
    assert estimator.evals_result_ == {"valid_0": {name: curves[name][: best + 7].tolist() for name in curves}}
    assert estimator.best_score_["valid_0"]["logloss"] == np.nanmin(curves["logloss"])


def test_frames_labels_and_pickles():
    estimator, x = stopped_early(), frame(X)
    assert estimator.feature_names_in_.tolist() == list(x)
    assert np.mean(estimator.predict(x) == LABELS) > 0.8
    chances = pickle.loads(pickle.dumps(estimator)).predict_proba(x[x.columns[::-1]])
    assert chances[:, 1].tolist() == hb.predict(estimator.model_, x).tolist()
    features = hb.tree_table(estimator.model_)["feature"]
    assert estimator.feature_importances_.tolist() == np.bincount(features[features >= 0], minlength=6).tolist()


def test_class_weights_multiply_sample_weights():
    weight, is_yes = np.arange(301) % 3, LABELS == "yes"
    fit = lambda weight, **params: HessboostClassifier(n_estimators=5, **params).fit(X, LABELS, weight)  # noqa: E731
    assert_same(fit(weight, class_weight={"yes": 3}).model_, fit(weight * np.where(is_yes, 3, 1)).model_)
    balanced = fit(weight, class_weight="balanced").model_
    assert abs(np.asarray(balanced.base).view(np.float32)[0]) < 1e-6  # Even odds, in float32.


def test_one_class():
    estimator = HessboostClassifier(n_estimators=5).fit(X, ["only"] * 301)
    assert (set(estimator.predict(X)), estimator.predict_proba(X).tolist()) == ({"only"}, [[1]] * 301)


def test_early_stopping_passes_over_the_training_rows():
    valid = frame(HELD_OUT[0]), np.where(HELD_OUT[1] > 0, "yes", "no")
    estimator = sklearn.clone(stopped_early())
    estimator.fit(frame(X), LABELS, eval_set=[(frame(X), LABELS), valid], eval_metric=["logloss", "auc"])
    assert_same(estimator.model_, stopped_early().model_)


def test_a_metric_that_names_the_label_first():
    def bias(y_true, y_pred, weight):
        return (weight * (y_pred - y_true)).sum() / weight.sum()

    x, y = HELD_OUT[0], HELD_OUT[1] + 3
    estimator = HessboostRegressor(n_estimators=2).fit(X, SCORE, eval_set=[(x, y)], eval_metric=bias)
    expected = np.mean(estimator.predict(x) - y)
    assert estimator.best_score_["valid_0"]["bias"] == pytest.approx(expected, rel=1e-5)  # Float32.


@pytest.mark.parametrize("one", [1, 1.0, True])
def test_a_warm_start_from_a_model_with_one_class_in_the_batch(one):
    first = HessboostClassifier(n_estimators=5).fit(X, SCORE > 0)
    ones, both = np.full(301, one), (HELD_OUT[0], (HELD_OUT[1] > 0).astype(type(one)))
    second = HessboostClassifier(n_estimators=5, class_weight={0: 2, 1: 1})
    second.fit(X, ones, init_model=first.model_, eval_set=[both])
    assert (second.classes_.tolist(), second.classes_.dtype) == ([0, 1], ones.dtype)
    assert (second.predict_proba(X)[:, 1] > first.predict_proba(X)[:, 1]).all()


def test_class_numbers_that_could_count_from_1_are_warned_of():
    model = HessboostClassifier(n_estimators=5).fit(X, GRADES + 1).model_
    with pytest.warns(UserWarning, match="read as class numbers from 0"):
        HessboostClassifier(n_estimators=5).fit(X, np.minimum(GRADES, 1) + 1, init_model=model)


@pytest.mark.parametrize("y", [["yes"] * 301, [2] * 301, [-1] * 301, GRADES])
def test_labels_that_cannot_be_matched_to_a_model_are_refused(y):
    model = HessboostClassifier(n_estimators=5).fit(X, LABELS).model_
    with pytest.raises(ValueError, match="cannot be matched to the 2 classes of init_model"):
        HessboostClassifier().fit(X, y, init_model=model)


def test_subsample_for_bin_is_the_size_of_the_bins_sample():
    def thresholds_are_edges(estimator, **options):
        trees = estimator.fit(X, SCORE).model_.trees
        return np.isin(np.asarray(trees.threshold)[np.asarray(trees.gain) > 0], hb.fit_bins(X, **options).edges).all()

    sampled = HessboostRegressor(n_estimators=5, subsample_for_bin=50)
    assert thresholds_are_edges(sampled, sample_size=50) and not thresholds_are_edges(sampled)


@pytest.mark.parametrize("kind", [HessboostRegressor, HessboostClassifier, HessboostRanker])
def test_the_example_runs(kind):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(kind), {}, kind.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_sparse_and_masked_input():
    dense, fit = np.nan_to_num(X), lambda x: HessboostRegressor(n_estimators=5).fit(x, SCORE)
    assert fit(sparse.coo_array(dense)).predict(sparse.csc_matrix(dense)).tolist() == fit(dense).predict(dense).tolist()
    assert_same(fit(np.ma.array(dense, mask=np.isnan(X))).model_, fit(X).model_)


@pytest.mark.parametrize(
    ("kind", "y"), [(HessboostRegressor, SCORE), (HessboostClassifier, LABELS), (HessboostRanker, GRADES)]
)
def test_a_search_over_a_pipeline_compiles_one_loop(kind, y, compiles):
    name, ranks = kind.__name__.lower(), kind is HessboostRanker
    grid = {f"{name}__learning_rate": [0, 0.3], f"{name}__max_depth": [3, 4], f"{name}__num_leaves": [7]}
    pipeline = make_pipeline(StandardScaler(), kind(n_estimators=5))
    search = GridSearchCV(pipeline, grid, cv=GroupKFold(2) if ranks else 2, error_score="raise")
    with sklearn.config_context(enable_metadata_routing=ranks):
        search.fit(X, y, **{"qid": QID, "groups": QID} if ranks else {})
    assert search.best_params_[f"{name}__learning_rate"] == 0.3
    assert sum("run" in each for each in compiles) <= 1


def test_the_rankers_groups_and_score():
    order, ranker = np.argsort(QID, kind="stable"), HessboostRanker(n_estimators=5, min_child_samples=5)
    by_sizes = ranker.fit(X[order], GRADES[order], group=np.bincount(QID)).model_
    assert_same(ranker.fit(X[order], GRADES[order], qid=[f"q{each:02}" for each in QID[order]]).model_, by_sizes)
    scores = ranker.predict(X)
    queries = [(2.0 ** GRADES[query == QID] - 1, scores[query == QID]) for query in range(29)]
    expected = np.mean([ndcg_score([gains], [order], k=10) if gains.any() else 1 for gains, order in queries])
    assert ranker.score(X, GRADES, qid=QID) == pytest.approx(expected, abs=1e-6)  # Float32.


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (HessboostRegressor(num_leaves=1), {}, "num_leaves must be"),
        (HessboostRegressor(n_estimators=-1), {}, "n_estimators must be"),
        (HessboostRegressor(subsample_for_bin=0), {}, "subsample_for_bin must be"),
        (HessboostRegressor(objective="binary"), {}, "objective"),
        (HessboostRegressor(objective="quantile", alpha=2), {}, "alpha must lie"),
        (HessboostRegressor(importance_type="cover"), {}, "importance_type"),
        (HessboostRegressor(early_stopping_rounds=3), {}, "early_stopping_rounds needs an eval_set"),
        (HessboostRegressor(), {"eval_X": X}, "both eval_X and eval_y"),
        (HessboostRegressor(), {"eval_set": (X, SCORE), "eval_sample_weight": SCORE}, "one entry for each of the 1"),
        (HessboostRegressor(), {"eval_set": [(X, SCORE)] * 2, "eval_names": ["a", "a"]}, "distinct"),
        (HessboostRegressor(), {"y": np.r_[SCORE[1:], np.nan]}, "row 300"),
        (HessboostRegressor(), {"y": np.ma.array(SCORE, mask=np.arange(301) == 5)}, "row 5"),
        (HessboostClassifier(), {"y": [*LABELS[1:], None]}, "row 300"),
        (HessboostClassifier(), {"y": np.ma.array(GRADES, mask=np.arange(301) == 5)}, "row 5"),
        (HessboostClassifier(objective="binary"), {}, "two classes, but y has 4"),
        (HessboostClassifier(class_weight="auto"), {}, "class_weight"),
        (HessboostClassifier(), {"eval_X": X, "eval_y": GRADES + 1}, "'valid_0'.*classes of training"),
        (HessboostRanker(), {}, "either qid"),
        (HessboostRanker(), {"group": QID}, "use qid"),
        (HessboostRanker(), {"qid": QID, "eval_set": [(X, GRADES)]}, "'valid_0'.*eval_qid"),
    ],
)
def test_bad_input_is_refused_before_training(estimator, options, message, compiles):
    with pytest.raises(ValueError, match=message):
        estimator.fit(**{"X": X, "y": GRADES} | options)
    assert not any("run" in name for name in compiles)
    with pytest.raises(sklearn.exceptions.NotFittedError):
        estimator.predict(X)
