"""Code that was written for LightGBM's or XGBoost's estimators. Most cases share the loop of a toy table."""

import functools
import pickle
from unittest import mock

import numpy as np
import pytest
import runs
from forests import assert_same
from runs import slow

import hessboost_jax as hb
from pallas_kernels.runtime import cores

pd, sklearn = pytest.importorskip("pandas"), pytest.importorskip("sklearn")
lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")

from sklearn.model_selection import GridSearchCV, cross_val_score  # noqa: E402

from hessboost_jax.sklearn import HessboostClassifier, HessboostRanker, HessboostRegressor, _base  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_ported", "error:.*(no effect|depthwise)")

X, SCORE = runs.table(301, 0)
FRAME, YES = pd.DataFrame(X, columns=list("abcdefg")), SCORE > 0
VALID = runs.table(77, 1)
SETS = {"eval_set": [VALID]}


class Prepared(Exception):
    pass


def settings_of(estimator, y=YES, **options):
    """What the estimator would train with."""

    def prepare(x, y, config, hyper, valid, **options):
        raise Prepared({"config": config, "hyper": vars(hyper)} | options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Prepared) as caught:
        patch.setattr(_base, "prepare", prepare)
        estimator.fit(FRAME, y, **options)
    return caught.value.args[0]


@pytest.mark.parametrize(
    ("peer", "kind", "y"),
    [
        (lightgbm.LGBMClassifier, HessboostClassifier, YES),
        (xgboost.XGBClassifier, HessboostClassifier, YES),
        slow(xgboost.XGBClassifier, HessboostClassifier, np.digitize(SCORE, [0, 1, 2])),
        slow(lightgbm.LGBMRegressor, HessboostRegressor, SCORE),
        slow(xgboost.XGBRegressor, HessboostRegressor, SCORE),
        slow(lightgbm.LGBMRanker, HessboostRanker, 1 * YES),
        slow(xgboost.XGBRanker, HessboostRanker, 1 * YES),
    ],
)
def test_a_peers_own_parameters_train(peer, kind, y):
    queries = {"qid": np.arange(301) % 29} if kind is HessboostRanker else {}
    estimator = sklearn.clone(kind(**peer().get_params())).fit(X, y, **queries)
    assert estimator.n_estimators_ == 100 and estimator.score(X, y, **queries) > 0.8


@pytest.mark.parametrize(
    ("ported", "own"),
    [
        ({"eta": 0.3, "lambda": 2, "gamma": 1}, {"learning_rate": 0.3, "reg_lambda": 2, "min_split_gain": 1}),
        ({"learning_rate": 0.1, "eta": 0.3}, {"learning_rate": 0.3}),
        ({"reg_lambda": 0.0, "lambda_l2": 3, "num_leaves": 31, "max_leaves": 8}, {"reg_lambda": 3, "num_leaves": 8}),
        ({"subsample": 0.5, "subsample_freq": 0, "bagging_freq": 2}, {"subsample": 0.5, "subsample_freq": 2}),
        ({"max_leaves": 0}, {}),
        ({"learning_rate": 0.3, "eta": "0.3", "shrinkage_rate": None}, {"learning_rate": 0.3}),
        (
            {"min_data_in_leaf": 5, "num_trees": 7.0, "seed": 3},
            {"min_child_samples": 5, "n_estimators": 7, "random_state": 3},
        ),
        ({"subsample": 0.5, "objective": "binary", "num_threads": 2, "device": "gpu"}, {"subsample": 0.5}),
        ({"bagging_fraction": 0.5, "bagging_freq": 3}, {"subsample": 0.5, "subsample_freq": 3}),
        ({"boosting": "goss"}, {"sampling": "goss"}),
        ({"alpha": 2, "booster": "gbtree"}, {"reg_alpha": 2}),
        (
            {"application": "xentropy", "boost_from_average": "false"},
            {"objective": "cross_entropy", "boost_from_average": False},
        ),
        ({"grow_policy": "depthwise", "max_depth": 6, "max_leaves": 0}, {"growth": "depthwise", "max_depth": 6}),
        ({"grow_policy": "lossguide", "max_depth": 6}, {"num_leaves": 64, "max_depth": 6}),
        ({"zero_as_missing": True, "verbosity": -1}, {"missing": 0, "verbose": 0}),
        ({"max_cat_to_onehot": 9, "tree_method": "hist"}, {"max_cat_to_onehot": 9}),
        ({"monotone_constraints": {"c": -1, 0: 1}}, {"monotone_constraints": [1, 0, -1, 0, 0, 0, 0]}),
        ({"mc": "(1,0,0,0,0,0,0)", "monotone_constraints": {"a": 1}}, {"monotone_constraints": [1, 0, 0, 0, 0, 0, 0]}),
        ({"interaction_constraints": [["b", "a"], {"g"}]}, {"interaction_constraints": [[0, 1], [6]]}),
        ({"categorical_feature": "name:f,e"}, {"feature_types": [*"qqqqccq"]}),
        (dict.fromkeys(HessboostClassifier().get_params()), {}),
    ],
    ids=lambda params: ",".join(params)[:40],
)
def test_an_alias_sets_what_the_own_name_does(ported, own):
    assert settings_of(HessboostClassifier(**ported)) == settings_of(HessboostClassifier(**own))
    assert not own or settings_of(HessboostClassifier(**own)) != settings_of(HessboostClassifier())


def test_the_regressors_alpha_is_the_l1_penalty_only_among_xgboosts_names():
    found = settings_of(HessboostRegressor(objective="reg:quantileerror", quantile_alpha=[0.1, 0.5], alpha=2))
    assert (found["config"].quantiles, found["hyper"]["reg_alpha"]) == ((0.1, 0.5), 2)
    assert settings_of(HessboostRegressor(objective="quantile", alpha=0.2, eta=0.3))["config"].quantiles == 0.2
    assert settings_of(HessboostRegressor(alpha=2, eta=0.3))["hyper"]["reg_alpha"] == 2
    with pytest.warns(UserWarning, match="The L1 penalty is reg_alpha"):
        assert settings_of(HessboostRegressor(alpha=2))["hyper"]["reg_alpha"] == 0


def test_which_metric_comes_first():
    def metrics(fit=None, **params):
        estimator = HessboostClassifier(early_stopping_rounds=3, **params)
        return list(settings_of(estimator, eval_set=[(FRAME, YES)], eval_metric=fit)["metrics"])

    assert metrics(eval_metric=["auc", "logloss"]) == ["logloss", "auc"]
    assert metrics(metric="auc,binary_logloss", first_metric_only=True) == ["auc", "binary_logloss"]
    assert metrics(["error", "auc"], metric="auc") == ["error", "auc"]
    assert metrics("ndcg", eval_at=[3, 1], first_metric_only=True) == ["ndcg@1", "ndcg@3"]
    assert settings_of(HessboostClassifier(metric="auc"))["metrics"] is None


def test_ported_names_clone_pickle_and_can_be_searched():
    estimator = HessboostRegressor(n_estimators=5, lambda_l2=3).set_params(eta=0.0)
    for copy in (sklearn.clone(estimator), pickle.loads(pickle.dumps(estimator))):
        assert repr(copy) == "HessboostRegressor(eta=0.0, lambda_l2=3, n_estimators=5)"
    assert estimator.eta == 0 and not hasattr(estimator, "gamma")
    with pytest.raises(sklearn.exceptions.NotFittedError):
        _ = estimator.feature_importances_
    assert "eta" not in HessboostRegressor().get_params()
    search = GridSearchCV(estimator, {"eta": [0, 0.3], "min_data": [5]}, cv=2, error_score="raise").fit(X, SCORE)
    assert search.best_params_["eta"] == 0.3
    with pytest.raises(TypeError, match=r"'num_leafs' is not a parameter.*Did you mean 'num_lea"):
        HessboostRegressor(num_leafs=3)
    with pytest.raises(ValueError, match="Invalid parameter 'num_leafs'"):
        estimator.set_params(num_leafs=3)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"bagging_seed": 1, "rate_drop": 0.3}, "no effect here: bagging_seed .*rate_drop"),
        ({"objective": "binary", "alpha": 3}, "no effect here: alpha"),
        ({"max_depth": 8, "gamma": 1}, "add grow_policy='depthwise'"),
    ],
)
def test_what_is_not_followed_is_warned_of(params, message):
    with pytest.warns(UserWarning, match=message):
        settings_of(HessboostClassifier(**params))


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({"learning_rate": 0.2, "eta": 0.3}, {}, "learning_rate and eta both set"),
        ({"lambda_l2": 1, "lambda": 2}, {}, "lambda_l2 and lambda both set"),
        ({"reg_alpha": 1, "alpha": 2}, {}, "reg_alpha and alpha both set"),
        ({"n_jobs": 2, "nthread": 4}, {}, "n_jobs and nthread both set"),
        ({"early_stopping_rounds": 2}, {"early_stopping_rounds": 3}, "and fit's early_stopping_rounds both set"),
        ({"linear_tree": True}, {}, "linear_tree=True is not supported"),
        ({"booster": "gblinear"}, {}, "booster must be one of"),
        ({"lambda_l2": -1}, {}, "lambda_l2 must be at least 0"),
        ({"num_iterations": -1}, {}, "num_iterations must be"),
        ({"objective": "multi:softprob", "num_class": 3}, {}, "num_class is 3, but y has 2"),
        ({"is_unbalance": True, "scale_pos_weight": 2}, {}, "is_unbalance and scale_pos_weight"),
        ({"min_delta": 0.1}, {}, "min_delta needs early_stopping_rounds"),
        ({"base_score": 1}, {}, "base_score must be strictly between 0 and 1"),
        ({"monotone_constraints": {"aa": 1}}, {}, "'aa', which X lacks. Did you mean 'a'"),
        ({"monotone_constraints": {"a": 1}}, {"X": X}, "X has no names"),
        ({"monotone_constraints": {"a": 1, 0: -1}}, {}, "a column twice"),
        ({}, {"init_score": SCORE, "base_margin": SCORE}, "init_score and base_margin"),
        ({}, {"feature_weights": [1] * 7}, "fit does not support 'feature_weights'"),
        ({}, {"callbacks": [lightgbm.reset_parameter()]}, "written for LightGBM"),
        ({}, {"callbacks": [xgboost.callback.EarlyStopping(rounds=2, maximize=True)]}, "maximize"),
        ({}, {"y": np.c_[YES, 2 * YES]}, "0 or 1 if it has several labels"),
        ({"class_weight": "balanced"}, {"y": np.c_[YES, YES]}, "class_weight cannot go with several labels"),
        ({}, {"y": np.c_[YES, YES], "eval_set": [(FRAME, YES)]}, "a column for each of the 2 labels"),
    ],
)
def test_bad_input_is_refused_by_name(params, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        HessboostClassifier(**params).fit(**{"X": FRAME, "y": YES} | options)


FEW = np.random.default_rng(0).integers(0, 12, (301, 7)).astype(np.float32)
"""Features that every library bins alike."""
NOISY = FEW[:, 0] + FEW[:, 1] / 2 + np.random.default_rng(1).normal(size=301)
SMALL = {"n_estimators": 3, "learning_rate": 0.3, "reg_lambda": 1, "max_depth": 2, "min_child_weight": 1, "n_jobs": 1}
CLOSE = {"rtol": 0, "atol": 1e-4}  # Our gradients are rounded to integers, and XGBoost adds in float32.


@pytest.mark.parametrize("cut", [5, 12])
def test_is_unbalance_gives_lightgbms_margins_whichever_class_is_rare(cut):
    params, weight = SMALL | {"is_unbalance": True, "min_child_samples": 1, "verbose": -1}, 1 + np.arange(301) % 3
    ours, theirs = (
        kind(**params).fit(FEW, cut < NOISY, weight) for kind in (HessboostClassifier, lightgbm.LGBMClassifier)
    )
    np.testing.assert_allclose(ours.predict(FEW, raw_score=True), theirs.predict(FEW, raw_score=True), **CLOSE)


@pytest.mark.parametrize(
    ("name", "y", "params", "options"),
    [
        ("Classifier", NOISY > 8, {"base_score": 0.2}, {}),
        ("Regressor", NOISY, {"base_score": 3}, {}),
        slow("Regressor", np.exp(NOISY / 5), {"base_score": 3, "objective": "reg:gamma"}, {}),
        slow("Classifier", NOISY > 8, {"base_score": 0.2, "objective": "binary:logitraw"}, {}),
        slow("Regressor", NOISY, {}, {"base_margin": FEW[:, 1]}),
        slow("Classifier", np.c_[NOISY > 8, NOISY < 5, FEW[:, 2] > 3] * 1, {"base_score": 0.5}, {}),
    ],
)
def test_xgboosts_margins_from_a_base_score_or_a_base_margin_and_with_several_labels(name, y, params, options):
    ours = {"Classifier": HessboostClassifier, "Regressor": HessboostRegressor}[name](
        min_child_samples=1, **SMALL | params
    )
    theirs = getattr(xgboost, f"XGB{name}")(**SMALL | params)
    margins = (each.fit(FEW, y, **options).predict(FEW, output_margin=True, **options) for each in (ours, theirs))
    np.testing.assert_allclose(*margins, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [2, 3])
def test_several_labels_a_row_suit_scikit_learns_scorers(labels):
    y = pd.DataFrame(FEW[:, :labels] > 4)
    estimator = HessboostClassifier(n_estimators=20).fit(FEW, y, eval_set=[(FEW, y)])
    assert estimator.predict(FEW).dtype == bool and np.array_equal(estimator.predict(FEW), y)
    for scoring in ("roc_auc", "f1_micro", "average_precision"):
        assert cross_val_score(estimator, FEW, y, cv=2, scoring=scoring, error_score="raise").min() > 0.99


@pytest.mark.parametrize("y", [YES, slow(np.digitize(SCORE, [-0.7, 0.7]))], ids=["binary", "multiclass"])
def test_predict_takes_lightgbms_keywords(y, tmp_path):
    estimator = HessboostClassifier(n_estimators=5).fit(X, y)
    hb.to_lightgbm(estimator.model_, tmp_path / "model.txt")
    booster = lightgbm.Booster(model_file=tmp_path / "model.txt")
    cases = [{"raw_score": True}, {"pred_leaf": True}, {"pred_contrib": True}]
    cases += [{"raw_score": True, "start_iteration": 1, "num_iteration": 9}, {"pred_leaf": True, "num_iteration": 2}]
    for options in cases:
        for found in (estimator.predict(X, **options), estimator.predict_proba(X, **options)):
            np.testing.assert_allclose(found, booster.predict(X, **options), atol=1e-5)  # Float32.
    assert np.array_equal(
        estimator.predict_proba(X, iteration_range=(0, 2)), estimator.predict_proba(X, num_iteration=2)
    )
    with pytest.raises(ValueError, match="cannot both"):
        estimator.predict(X, pred_leaf=True, pred_contrib=True)
    with pytest.raises(TypeError, match="Did you mean 'pred_contrib'"):
        estimator.predict(X, pred_contribs=True)


@functools.cache
def stopped_early():
    return HessboostRegressor(learning_rate=0.5, early_stopping_rounds=3, min_delta=0.03).fit(X, SCORE, **SETS)


@pytest.mark.parametrize(
    ("params", "options"),
    [
        ({"early_stopping_min_delta": 0.03}, {"early_stopping_rounds": 3, "verbose": 2}),
        ({}, {"callbacks": [lightgbm.early_stopping(3, min_delta=0.03), lightgbm.log_evaluation(2)]}),
        ({"callbacks": [xgboost.callback.EarlyStopping(rounds=3, min_delta=0.03)]}, {"verbose": 2}),
    ],
)
def test_the_peers_ways_to_stop_early_and_to_log(params, options, capsys):
    estimator = HessboostRegressor(learning_rate=0.5, **params).fit(X, SCORE, **SETS, **options)
    assert_same(estimator.model_, stopped_early().model_)
    curve = estimator.evals_result_["valid_0"]["rmse"]
    assert len(curve) == estimator.best_iteration_ + 3 < 100
    lines = [f"[{number}] valid_0 rmse={curve[number - 1]:.6g}" for number in range(2, len(curve) + 1, 2)]
    assert capsys.readouterr().out.splitlines() == lines


def test_a_pruned_estimator_keeps_its_rounds():
    optuna = pytest.importorskip("optuna")
    estimator = HessboostRegressor(learning_rate=0.5, early_stopping_rounds=50)

    def objective(trial):
        def report(round):
            trial.report(round.score, round.number)
            if trial.should_prune():
                raise optuna.TrialPruned

        return estimator.fit(X, SCORE, **SETS, callbacks=[report]).score(*VALID)

    curve = stopped_early().evals_result_["valid_0"]["rmse"]
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=(curve[1] + curve[2]) / 2))
    study.optimize(objective, n_trials=1)
    assert (study.trials[0].state.name, estimator.n_estimators_) == ("PRUNED", 3)
    assert estimator.evals_result_["valid_0"]["rmse"] == curve[:3]


FOREST = {"boosting_type": "rf", "subsample": 0.5}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LightGBM binary")
@pytest.mark.parametrize(
    ("estimator", "x", "y"),
    [
        (HessboostClassifier(), FRAME, YES),
        (HessboostClassifier(), X.astype(np.float64) / 3, np.digitize(SCORE, [-0.7, 0.7])),
        (HessboostRegressor(vector_leaves=True, **FOREST), X, np.c_[SCORE, YES]),
        (HessboostClassifier(min_data_per_group=5), FRAME.assign(f=FRAME.f.map("L{}".format).astype("category")), YES),
        (HessboostRegressor(categorical_feature=[5], min_data_per_group=5, **FOREST), X, SCORE),
    ],
)
def test_shaps_tree_explainer_takes_the_model(estimator, x, y):
    shap = pytest.importorskip("shap")
    estimator.set_params(n_estimators=10).fit(x, y)
    found, expected = shap.TreeExplainer(estimator.to_shap())(x), np.asarray(hb.shap_values(estimator.model_, x))
    expected = expected if expected.ndim == 2 else expected.swapaxes(1, 2)
    np.testing.assert_allclose(found.values, expected[:, :-1], atol=1e-5)  # Float32.
    np.testing.assert_allclose(found.base_values, expected[:, -1], atol=1e-5)


@pytest.mark.slow
def test_shap_explains_probabilities_against_a_background():
    shap, estimator = pytest.importorskip("shap"), HessboostClassifier(n_estimators=10).fit(X, YES)
    found = shap.TreeExplainer(estimator.to_shap(), X[:50], model_output="probability")(X)
    np.testing.assert_allclose(found.values.sum(1) + found.base_values, estimator.predict_proba(X)[:, 1], atol=1e-5)


@pytest.mark.parametrize(
    ("given", "threads"),
    [({}, 8), ({"n_jobs": -1}, 8), ({"n_jobs": 3}, 3), ({"nthread": 2}, 2), ({"n_jobs": -3}, 6), ({"n_jobs": 99}, 8)],
)
def test_n_jobs_limits_the_threads_of_fit_and_predict(given, threads):
    seen = []
    with mock.patch.object(cores, "of_machine", lambda: 8), mock.patch.object(cores, "_listeners", []):
        watch = [lambda _: seen.append(cores.allowed())]
        estimator = HessboostRegressor(n_estimators=1, callbacks=watch, **given).fit(X, SCORE)
        with mock.patch.object(_base, "predicted", lambda *_: seen.append(cores.allowed())):
            estimator.predict(X)
        assert (seen, cores.allowed()) == ([threads] * 2, 8)


def test_subsample_freq_of_none_never_samples():
    with pytest.warns(UserWarning, match="no effect here: subsample"):
        assert settings_of(HessboostClassifier(subsample=0.5, subsample_freq=None))["hyper"]["subsample"] == 1


def test_fits_metric_decides_beside_eval_at():
    ranker, queries = (
        HessboostRanker(eval_metric="map", early_stopping_rounds=2),
        {"group": [301], "eval_group": [[77]]},
    )
    found = settings_of(
        ranker, 1 * YES, eval_set=[(VALID[0], VALID[1] > 0)], eval_metric="ndcg", eval_at=[3], **queries
    )
    assert found["metrics"] == ["ndcg@3", "map@3"]


@pytest.mark.parametrize(
    ("function", "label_first"),
    [
        (lambda a, b, w: ("gap", float((a - b).mean()), False), True),
        (lambda preds, b: float((preds - b).mean()), False),
        slow(lambda a, b: (a - b).mean(), True),
        slow(lambda a, b, w: (a - b).mean(), False),
    ],
)
def test_a_function_gets_the_label_first_as_in_the_peers(function, label_first):
    estimator = HessboostRegressor(n_estimators=1).fit(X, SCORE, eval_set=[(X, SCORE + 5)], eval_metric=function)
    assert list(estimator.best_score_["valid_0"].values()) == [pytest.approx(5 if label_first else -5, abs=0.01)]


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["normal", "lognormal", "survival:cox", "survival:aft"])
def test_distributions_and_survival_score_and_explain(objective):
    time, event, x = np.exp(SCORE / 2), np.arange(301) % 4 > 0, np.nan_to_num(X)
    y = {"survival:cox": np.c_[time, event], "survival:aft": np.c_[time, np.where(event, time, np.inf)]}.get(objective)
    estimator = HessboostRegressor(objective=objective, n_estimators=5, categorical_feature=[5])
    found, predicted = (
        estimator.fit(x, time if y is None else y).score(x, time if y is None else y),
        estimator.predict(x),
    )
    if y is None:
        mean = predicted[:, 0] if objective == "normal" else np.exp(predicted[:, 0] + predicted[:, 1] ** 2 / 2)
        expected = 1 - np.mean((mean - time) ** 2) / time.var()
    else:
        risk = predicted if objective == "survival:cox" else -predicted
        expected = (np.sign(risk[event, None] - risk)[time > time[event, None]].mean() + 1) / 2
    assert found == pytest.approx(expected, abs=1e-6)  # Float32.
    margins = estimator.to_shap().predict(x, raw_score=True)
    np.testing.assert_allclose(margins, estimator.predict(x, raw_score=True), atol=1e-5)
