"""A model's trees as a table."""

from typing import Any

import jax
import numpy as np

from hessboost_jax._explain import conditions
from hessboost_jax._model.model import Model, rounds_on_host


def tree_table(model: Model) -> dict[str, Any]:
    """A table with a row for each node, for `pandas.DataFrame`, `polars.DataFrame` or `pyarrow.table`.

    Trees are numbered as in `leaf_index`. A tree's nodes are its splits, from the root at 0, and then
    its leaves. What does not apply to a node is -1, NaN or None.

    Returns:
        A dict of NumPy arrays and lists, all of one length.
        `tree`, `round`, `node`, `depth`; the nodes `parent`, `left` and `right`; and `leaf`, as in `leaf_index`.
        `feature` and `feature_name`. `condition` says in words what goes left: numbers up to `threshold`, or the levels
        in `categories`; missing values do if `missing_left`. `gain`. `rows` and `hessian` are sums over the sampled
        training rows. `value` is a leaf's, with the learning rate in it; vector leaves have `value_0`, `value_1`, ...

    Examples:
        >>> table = hb.tree_table(model)
        >>> print(table["feature_name"][0], table["depth"][0], table["rows"][0])
        x0 0 200
    """
    return describe_trees(model, range(rounds_on_host(model, "tree_table") * model.leaves.shape[1]))


def describe_trees(model: Model, numbers: range) -> dict[str, Any]:
    """`tree_table` for some consecutive trees."""

    def chosen(array: Any) -> np.ndarray:
        return np.asarray(array).reshape(len(array) * array.shape[1], *array.shape[2:])[numbers.start : numbers.stop]

    trees, values = jax.tree.map(chosen, (model.trees, model.leaves))
    sizes = 2 * trees.num_leaves.astype(np.int64) - 1
    tree = np.repeat(np.arange(len(sizes)), sizes)
    root, splits = (np.cumsum(sizes) - sizes)[tree], trees.num_leaves[tree] - 1
    node = np.arange(len(tree)) - root
    is_split = node < splits
    split, leaf = np.where(is_split, node, 0), np.where(is_split, -1, node - splits)

    def of_splits(array: np.ndarray, blank: Any) -> np.ndarray:
        return np.where(is_split, array[tree, split], blank)

    left, right = (
        np.where(is_split, np.where(side < 0, splits + ~side, side), -1)
        for side in (trees.left[tree, split], trees.right[tree, split])
    )
    parent, depth = np.full(len(node), -1), np.zeros(len(node), np.int64)
    rows, hessian = trees.leaf_rows[tree, leaf].astype(np.int64), trees.leaf_hessian.view(np.float32)[tree, leaf]
    # Breadth first from the roots for parents and depths, then back up for the sums.
    by_depth: list[tuple[np.ndarray, np.ndarray]] = []
    inner = np.flatnonzero(is_split & (node == 0))
    while len(inner):
        below = root[inner] + np.stack([left[inner], right[inner]])
        parent[below], depth[below] = node[inner], len(by_depth) + 1
        by_depth.append((inner, below))
        inner = below[is_split[below]]
    for inner, below in reversed(by_depth):
        rows[inner], hessian[inner] = rows[below].sum(0), hessian[below].sum(0)

    feature, names = of_splits(trees.feature, -1), (*conditions.feature_names(model.schema), None)
    found = _conditions(model, trees, tree, split, feature)
    value = np.where(is_split[:, None], np.float32("nan"), values[tree, leaf]).T
    return {
        "tree": tree + numbers.start,
        "round": (tree + numbers.start) // model.leaves.shape[1],
        "node": node,
        "depth": depth,
        "parent": parent,
        "left": left,
        "right": right,
        "leaf": leaf,
        "feature": feature,
        "feature_name": [names[each] for each in feature],
        "condition": [each and each.text for each in found],
        "threshold": np.array([each.threshold if each else np.nan for each in found]),
        "categories": [each and each.categories for each in found],
        "missing_left": [
            left if each else None for each, left in zip(found, trees.missing_left[tree, split].tolist(), strict=True)
        ],
        "gain": of_splits(trees.gain.view(np.float32), np.float32("nan")),
        "rows": rows,
        "hessian": hessian,
    } | ({"value": value[0]} if len(value) == 1 else {f"value_{k}": each.copy() for k, each in enumerate(value)})


def _conditions(
    model: Model, trees: Any, tree: np.ndarray, split: np.ndarray, feature: np.ndarray
) -> list[conditions.Condition | None]:
    schema, levels = model.schema, () if model.levels is None else np.asarray(model.levels)
    names = {f: conditions.level_names(schema, f, row) for f, row in zip(schema.categorical, levels, strict=True)}

    def condition(tree: int, split: int, feature: int) -> conditions.Condition | None:
        if feature in names:
            return conditions.categorical(names[feature], trees.categories[tree, split])
        return None if feature < 0 else conditions.numeric(schema, feature, trees.threshold[tree, split])

    return list(map(condition, tree.tolist(), split.tolist(), feature.tolist()))
