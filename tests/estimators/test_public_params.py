"""Parameters as they stand in LightGBM's and XGBoost's documentation and in public projects, and Optuna's study."""

import json
import pathlib

import numpy as np
import pytest
import runs

pytest.importorskip("sklearn")

from hessboost_jax.sklearn import HessboostClassifier, HessboostRanker, HessboostRegressor

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

CASES = json.loads(pathlib.Path(__file__).with_name("public_params.json").read_text())
X, SCORE = runs.table(2001, 0)
TASKS = {
    "binary": (HessboostClassifier, SCORE > 0),
    "multiclass": (HessboostClassifier, np.digitize(SCORE, [-0.7, 0.7])),
    "regression": (HessboostRegressor, np.exp(SCORE / 2)),
    "regression of 0 and 1": (HessboostRegressor, 1.0 * (SCORE > 0)),
    "ranking": (HessboostRanker, np.digitize(SCORE, [0, 1, 2])),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["github"])
def test_a_public_dict_trains_or_is_refused_by_name(case):
    (kind, y), qid = TASKS[case["task"]], np.arange(len(X)) % 97
    queries = {"qid": qid, "eval_qid": [qid]} if kind is HessboostRanker else {}

    def fit():
        return kind(**case["params"]).fit(X, y, eval_set=[(X, y)], callbacks=lambda r: r.number == 20, **queries)

    if "refused" in case:
        with pytest.raises((TypeError, ValueError), match=case["refused"]):
            fit()
        return
    estimator = fit()
    name, curve = next(iter(estimator.evals_result_["valid_0"].items()))
    assert len(curve) == estimator.n_estimators_ == 20
    assert curve[-1] > curve[0] if name.startswith(("auc", "ndcg")) else curve[-1] < curve[0]


def test_a_study_of_30_trials_prunes_some_and_compiles_at_most_4_loops(compiles):
    optuna, datasets = pytest.importorskip("optuna"), pytest.importorskip("sklearn.datasets")
    x, y = datasets.load_breast_cancer(return_X_y=True)
    held_out = np.arange(len(x)) % 4 == 0

    def objective(trial):
        def report(round):
            trial.report(round.score, round.number)
            if trial.should_prune():
                raise optuna.TrialPruned

        # The ranges are those of Optuna's example for LightGBM, and the learning rate and the depth besides.
        estimator = HessboostClassifier(
            metric="binary_logloss",
            learning_rate=trial.suggest_float("learning_rate", 0.01, 0.3, log=True),
            max_depth=trial.suggest_int("max_depth", 3, 12),
            num_leaves=trial.suggest_int("num_leaves", 2, 256),
            min_child_samples=trial.suggest_int("min_child_samples", 5, 100),
            bagging_freq=trial.suggest_int("bagging_freq", 1, 7),
            **{name: trial.suggest_float(name, 1e-8, 10, log=True) for name in ("lambda_l1", "lambda_l2")},
            **{name: trial.suggest_float(name, 0.4, 1) for name in ("feature_fraction", "bagging_fraction")},
        )
        estimator.fit(x[~held_out], y[~held_out], eval_set=[(x[held_out], y[held_out])], callbacks=[report])
        return estimator.best_score_["valid_0"]["binary_logloss"]

    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=0), pruner=optuna.pruners.MedianPruner(n_warmup_steps=10)
    )
    study.optimize(objective, n_trials=30)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    assert 0 < len(pruned) < 30 and min(trial.last_step for trial in pruned) < 20
    assert 1 <= sum("run" in name for name in compiles) <= 4
