"""Small models of LightGBM and XGBoost, and checks that one of ours agrees with one of theirs."""

import functools

import numpy as np
import pytest
from runs import table

import hessboost_jax as hb
from benchmarks.exchange import probes
from hessboost_jax._data.schema import host_keys

lgb, xgb, pd = (pytest.importorskip(name) for name in ("lightgbm", "xgboost", "pandas"))

XGBOOST = tuple(int(part) for part in xgb.__version__.split(".")[:2])
ROWS, CATEGORICAL = 1500, [4, 5, 6]
TOLERANCE = 1e-5
"""LightGBM adds its leaves in float64, and each library has its own exp."""
X32, SCORE = table(ROWS, 0)
X32[:, 2], X32[:, 6] = np.nan_to_num(X32[:, 2]), X32[:, 6] % 70
X32[np.abs(X32) < 0.2] = 0
X = np.round(X32.astype(np.float64), 3)
"""Doubles with zeros. Column 2 has no NaN."""
TYPES = ["float"] * 4 + ["c"] * 3
CLASSES, COUNTS = np.digitize(SCORE, [-0.7, 0.7]), np.floor(np.exp(SCORE / 2))
BINARY, SHARES, PAIR = 1.0 * (SCORE > 0), 1 / (1 + np.exp(-SCORE)), np.stack([SCORE, np.abs(SCORE)], 1)
FLOAT32_MAX = np.finfo(np.float32).max


def frame():
    """Text levels that are not in sorted order, and integer levels that are not their codes."""
    result = pd.DataFrame(X[:, :4], columns=["a", "b c", "d", "é"])
    result["text"] = pd.Categorical.from_codes(np.nan_to_num(X[:, 5], nan=-1).astype(int), list("qwertyuiopas"))
    result["number"] = pd.Categorical.from_codes(np.nan_to_num(X[:, 4], nan=-1).astype(int), [20, 1, 0])
    return result


def train_lightgbm(y=SCORE, x=X, rounds=4, categorical=None, **parameters):
    if categorical is None:
        categorical = CATEGORICAL if x is X else "auto"
    defaults = {"verbose": -1, "num_threads": 1, "num_leaves": 20, "min_data_per_group": 5, "min_data_in_leaf": 5}
    group = [15] * (len(y) // 15) if "rank" in str(parameters.get("objective")) else None
    rows = lgb.Dataset(x, y, group=group, categorical_feature=categorical)
    return lgb.train(defaults | {"learning_rate": 0.3} | parameters, rows, rounds)


def matrix(x, **columns):
    types = TYPES if isinstance(x, np.ndarray) and x.shape[1] == len(TYPES) else None
    return xgb.DMatrix(x, feature_types=types, enable_categorical=True, nthread=1, **columns)


def train_xgboost(y=SCORE, x=X, rounds=4, **parameters):
    query = np.arange(len(y)) // 15 if "rank" in parameters.get("objective", "") else None
    return xgb.train({"nthread": 1, "max_depth": 4} | parameters, matrix(x, label=y, qid=query), rounds)


plain_lightgbm, plain_xgboost = functools.cache(train_lightgbm), functools.cache(train_xgboost)


def walked(model, x):
    """Leaves and predictions of an array, by docs/file-format.md in NumPy. It spares a compilation for each model."""
    key, rounds = host_keys(model.schema, x), int(model.num_rounds)
    missing, trees = key == -(2**31), {name: np.asarray(array) for name, array in vars(model.trees).items()}
    for row, feature in enumerate(model.schema.categorical):
        found = key[:, feature, None] == np.asarray(model.levels)[row]
        key[:, feature] = np.where(found.any(1), found.argmax(1) + 1, 0)
    rows, leaves = np.arange(len(x)), []
    sums = np.zeros((len(x), *model.leaves.shape[1::2]))
    for at in np.ndindex(rounds, model.leaves.shape[1]):
        node = np.full(len(x), 0 if trees["depth"][at] else -1)
        while (node >= 0).any():
            split = np.maximum(node, 0)
            feature = trees["feature"][at][split]
            own, coded = key[rows, feature], np.isin(feature, model.schema.categorical)
            left = own <= trees["threshold"][at][split]
            if coded.any():
                left[coded] = trees["categories"][at][split[coded], own[coded] >> 5] >> (own[coded] & 31) & 1
            left = np.where(missing[rows, feature], trees["missing_left"][at][split], left)
            node = np.where(node < 0, node, np.where(left, trees["left"][at][split], trees["right"][at][split]))
        leaves.append(~node)
        sums[:, at[1]] += np.asarray(model.leaves)[at][~node]
    margin = sums.reshape(len(x), -1) / (rounds if model.averaged else 1) + np.asarray(model.base).view(np.float32)
    links = {
        "identity": lambda: margin,
        "sorted": lambda: np.sort(margin),
        "exp": lambda: np.exp(margin),
        "sigmoid": lambda: 1 / (1 + np.exp(-model.head.slope * margin)),
        "softmax": lambda: np.exp(margin) / np.exp(margin).sum(1, keepdims=True),
    }
    return np.stack(leaves, 1), links[model.head.link]().reshape(model.head.shape(len(x)))


def compiled(model, x):
    """The same from the library itself."""
    used = int(model.num_rounds) * model.leaves.shape[1]
    return np.asarray(hb.leaf_index(model, x))[:, :used], hb.predict(model, x)


def assert_as_lightgbm(model, booster, x=None, *, imported=True, run=walked):
    if x is None:
        x = probes.probe_rows(X, probes.lightgbm_thresholds(booster), model.schema.categorical, odd=imported)
    leaves, predictions = run(model, x)
    np.testing.assert_array_equal(np.repeat(leaves, model.leaves.shape[3], 1), booster.predict(x, pred_leaf=True))
    assert probes.difference(predictions, booster.predict(x)) < TOLERANCE


def assert_as_xgboost(model, booster, x=None, *, imported=True, run=walked):
    if x is None:
        x = probes.probe_rows(X, probes.xgboost_thresholds(booster), model.schema.categorical, odd=imported)
        # An export's thresholds are finite, so none keeps -inf with the numbers in a split of missing against the rest.
        x = x if imported else np.maximum(x, -FLOAT32_MAX)
        # Only inplace_predict takes infinities, and it gives no leaves.
        assert probes.difference(run(model, x)[1], booster.inplace_predict(x)) < TOLERANCE
        x = np.clip(x, -FLOAT32_MAX, FLOAT32_MAX)
    leaves, predictions = run(model, x)
    theirs = booster.predict(matrix(x), pred_leaf=True)
    if imported:
        np.testing.assert_array_equal(leaves, probes.xgboost_leaves(booster, theirs))
    assert imported or probes.count_unpaired(leaves, theirs) == 0
    assert probes.difference(predictions, booster.predict(matrix(x))) < TOLERANCE
