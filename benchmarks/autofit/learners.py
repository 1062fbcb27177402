"""Each library with no setting but its objective. A learner trains, and returns how to predict and to count leaves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import hessboost_jax as hb
from benchmarks.autofit.tables import Table

FOLDS, PATIENCE = 5, 50


class Trained(NamedTuple):
    predict: Callable[[pd.DataFrame], np.ndarray]
    leaves: Callable[[], int]


def _predictor(model: Any, table: Table) -> Callable[[pd.DataFrame], np.ndarray]:
    return model.predict if table.objective == "regression" else model.predict_proba


def _catboost(table: Table, threads: int, **settings: Any) -> Any:
    import catboost

    kind = catboost.CatBoostRegressor if table.objective == "regression" else catboost.CatBoostClassifier
    coded = list(table.x.select_dtypes("category"))
    return kind(cat_features=coded, thread_count=threads, verbose=False, allow_writing_files=False, **settings)


def catboost(table: Table, threads: int) -> Trained:
    model = _catboost(table, threads).fit(table.x, table.y)
    return Trained(_predictor(model, table), lambda: len(model.get_leaf_values()))


def bagged_catboost(table: Table, threads: int) -> Trained:
    """One model a fold, each stopped early on its held-out rows. Their margins are averaged."""
    fold, models = np.arange(len(table.y)) % FOLDS, []
    for held in fold == np.arange(FOLDS)[:, None]:
        model = _catboost(table, threads, early_stopping_rounds=PATIENCE)
        models.append(model.fit(table.x[~held], table.y[~held], eval_set=(table.x[held], table.y[held])))

    def predict(x: pd.DataFrame) -> np.ndarray:
        margin = np.mean([model.predict(x, prediction_type="RawFormulaVal") for model in models], 0)
        if table.objective == "multiclass":
            return np.exp(margin) / np.exp(margin).sum(1, keepdims=True)
        return 1 / (1 + np.exp(-margin)) if table.objective == "binary" else margin

    return Trained(predict, lambda: sum(len(model.get_leaf_values()) for model in models))


def lightgbm(table: Table, threads: int) -> Trained:
    import lightgbm

    kind = lightgbm.LGBMRegressor if table.objective == "regression" else lightgbm.LGBMClassifier
    model = kind(n_jobs=threads, verbose=-1).fit(table.x, table.y)
    return Trained(
        _predictor(model, table), lambda: sum(tree["num_leaves"] for tree in model.booster_.dump_model()["tree_info"])
    )


def xgboost(table: Table, threads: int) -> Trained:
    import xgboost

    kind = xgboost.XGBRegressor if table.objective == "regression" else xgboost.XGBClassifier
    model = kind(n_jobs=threads, enable_categorical=True).fit(table.x, table.y)
    return Trained(
        _predictor(model, table), lambda: sum(tree.count("leaf=") for tree in model.get_booster().get_dump())
    )


def hessboost_jax(table: Table, threads: int, **options: Any) -> Trained:
    model = hb.autofit(table.x, table.y, objective=table.objective, progress=False, **options)
    return Trained(lambda x: hb.predict(model, x), lambda: np.sum(model.trees.num_leaves) * model.leaves.shape[3])


LEARNERS = {learner.__name__: learner for learner in (hessboost_jax, catboost, bagged_catboost, lightgbm, xgboost)}
