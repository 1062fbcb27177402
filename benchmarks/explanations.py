"""Compares interactions with XGBoost's, values against a background with the shap package's, and partial dependence
with scikit-learn's. The models are XGBoost's, of real data sets, and each difference is over the margins' sd."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import shap
import xgboost
from sklearn.inspection import partial_dependence

import hessboost_jax as hb
from benchmarks.accuracy.sets import DataSet, load, read_tasks
from benchmarks.options import at_least
from benchmarks.reporting import print_header, print_row

_TOLERANCE = 1e-4
_BACKGROUND_ROWS = 100


def _train(data: DataSet, trees: int, **params: Any) -> Any:
    kind = xgboost.XGBClassifier if data.task in ("binary", "multiclass") else xgboost.XGBRegressor
    params |= {"objective": "count:poisson"} if data.task == "poisson" else {}
    return kind(n_estimators=max(1, trees // (data.num_classes or 1)), max_depth=6, **params).fit(data.x, data.y)


def _interactions(data: DataSet, trees: int, x: np.ndarray) -> float:
    types = ["c" if feature in data.categorical else "q" for feature in range(x.shape[1])]
    options: dict[str, Any] = {"feature_types": types, "enable_categorical": True}
    booster = _train(data, trees, **options).get_booster()
    expected = booster.predict(xgboost.DMatrix(x, **options), pred_interactions=True)
    return np.abs(hb.shap_interactions(hb.from_xgboost(booster), x) - expected).max()


def _background(estimator: Any, model: hb.Model, x: np.ndarray, background: np.ndarray) -> float:
    expected = shap.TreeExplainer(estimator, background).shap_values(x)
    return np.abs(hb.shap_values(model, x, background=background)[..., :-1] - np.moveaxis(expected, 1, -1)).max()


def _dependence(estimator: Any, model: hb.Model, x: np.ndarray) -> float:
    """For the most important feature and pair. scikit-learn has no grid for a column with missing values."""
    order = np.argsort(-np.asarray(hb.feature_importance(model)))
    pair, errors = [int(feature) for feature in order if not np.isnan(x[:, feature]).any()][:2], []
    for features in (pair[:1], pair):
        theirs = partial_dependence(estimator, x, features, method="brute", grid_resolution=12)
        expected, found = theirs["average"], hb.partial_dependence(model, x, features, grid=theirs["grid_values"])[1]
        errors.append(np.abs(found - np.moveaxis(expected, 0, -1).reshape(found.shape)).max())
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.explanations", description=__doc__)
    parser.add_argument("folder", type=Path, help="data sets, as for benchmarks.accuracy; ranking is left out")
    parser.add_argument("--trees", type=at_least(1), default=100)
    parser.add_argument("--train-rows", type=at_least(1), default=20_000)
    parser.add_argument("--rows", type=at_least(1), default=64, help="rows to explain")
    args, worst = parser.parse_args(), 0.0
    print_header(["data set", "sd of margins", "interactions", "against a background", "partial dependence"])
    for name, task in read_tasks(args.folder).items():
        if task == "ranking":
            continue
        data = load(args.folder, name, task)
        order = np.random.default_rng(0).permutation(len(data.y))
        x, data = data.x[order[-args.rows :]], data.take(order[: args.train_rows])
        # The shap package reads no categorical splits here, so this model has the codes as numbers.
        estimator = _train(data, args.trees)
        model, scale = hb.from_xgboost(estimator.get_booster()), estimator.predict(x, output_margin=True).std()
        errors = [
            _interactions(data, args.trees, x) / scale,
            _background(estimator, model, x, data.x[:_BACKGROUND_ROWS]) / scale,
            _dependence(estimator, model, x) / scale,
        ]
        print_row([name, f"{scale:.3g}", *(f"{error:.1e}" for error in errors)])
        worst = np.maximum(worst, np.max(errors))
    if not worst < _TOLERANCE:
        raise SystemExit(f"An error is above {_TOLERANCE}.")


if __name__ == "__main__":
    main()
