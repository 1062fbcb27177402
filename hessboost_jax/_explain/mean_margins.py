"""The mean margin of some rows at each point of a grid, with one walk of each tree on the host.

A split on one of the grid's features divides the points, and any other divides the rows. A leaf then adds its value,
times the share of the rows that reached it, to the points that did. So the work is the rows plus the points, and not
their product. A link that is not linear cannot be averaged this way.
"""

import functools

import jax
import numpy as np

from hessboost_jax._data.schema import column_keys, host_level_numbers
from hessboost_jax._model.model import Model, Trees
from hessboost_jax._numerics import keys


def _model_keys(model: Model, feature: int, column: np.ndarray) -> np.ndarray:
    """`traversal.model_keys` for one prepared column."""
    schema = model.schema
    found = np.array(column).view(np.int32) if schema.needs_encoding else column_keys(schema, feature, column)
    if model.levels is None or feature not in schema.categorical:
        return found
    levels = np.asarray(model.levels)[schema.categorical.index(feature)]
    return np.where(found == keys.MISSING, found, host_level_numbers(levels, found))


def _goes_left(trees: Trees, split: tuple[int, ...], key: np.ndarray, is_categorical: bool) -> np.ndarray:
    if trees.categories is not None and is_categorical:
        left = (trees.categories[split][np.maximum(key, 0) >> 5] >> (key & 31)) & 1 == 1
    else:
        left = key <= trees.threshold[split]
    return np.where(key == keys.MISSING, trees.missing_left[split], left)


def mean_margins(
    model: Model, rows: np.ndarray, shares: np.ndarray, features: list[int], points: np.ndarray
) -> np.ndarray:
    """float64[points, ...]: the margins of prepared `rows` times their `shares`, summed.

    In all rows, `features` take the prepared values of each of `points` [points, features] in turn.
    """
    model, categorical = jax.device_get(model), set(model.schema.categorical)
    trees, rounds = model.trees, int(model.num_rounds)
    total = np.zeros((model.leaves.shape[1], len(points), model.leaves.shape[3]))

    @functools.cache
    def column(feature: int) -> np.ndarray:
        return _model_keys(
            model, feature, points[:, features.index(feature)] if feature in features else rows[:, feature]
        )

    for tree in np.ndindex(rounds, len(total)):
        waiting = [(0 if trees.num_leaves[tree] > 1 else -1, np.arange(len(rows)), np.arange(len(points)))]
        while waiting:
            node, at_rows, at_points = waiting.pop()
            if node < 0:
                total[tree[1], at_points] += shares[at_rows].sum() * model.leaves[(*tree, ~node)].astype(np.float64)
                continue
            split = (*tree, node)
            feature = int(trees.feature[split])
            divided = at_points if feature in features else at_rows
            left = _goes_left(trees, split, column(feature)[divided], feature in categorical)
            for child, part in ((trees.left[split], divided[left]), (trees.right[split], divided[~left])):
                if len(part):
                    waiting.append(
                        (int(child), at_rows, part) if feature in features else (int(child), part, at_points)
                    )
    total = total.swapaxes(0, 1).reshape(len(points), -1) / (max(rounds, 1) if model.averaged else 1)
    return (total + shares.sum() * model.base.view(np.float32)).reshape(model.head.shape(len(points)))
