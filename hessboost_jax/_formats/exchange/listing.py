"""A model's trees in the terms of an export: thresholds as float64, levels as codes, and the start in the leaves."""

from typing import Any

import jax
import numpy as np

from hessboost_jax._data.schema import Schema, narrow, to_pairs
from hessboost_jax._formats.exchange import limits, neutral_tree
from hessboost_jax._formats.exchange.limits import require
from hessboost_jax._model.model import Model, check_single
from hessboost_jax._model.validate import validate
from hessboost_jax._numerics import keys
from hessboost_jax._numerics.pytrees import is_traced


def check_model(model: Model, function: str) -> None:
    """Raises unless `model` is one model on the host."""
    check_single(model)
    if is_traced(model):
        raise TypeError(f"{function} needs the model on the host; call it outside jit, vmap and grad.")


def column_name(schema: Schema, feature: int) -> str:
    """A column, for a message."""
    return f"column {feature}" if schema.names is None else f"column {limits.brief(schema.names[feature])}"


def rounds_of(model: Model) -> list[list[neutral_tree.Tree]]:
    """The rounds in use, at least one. Their sum, or their mean if the model is averaged, is the margin."""
    validate(model)
    require(model.head.link != "custom", "it has your own link, which the file cannot hold")
    host = jax.tree.map(np.asarray, model)
    codes = level_codes(host)
    thresholds = _thresholds(host)
    base = host.base.view(np.float32).astype(np.float64).reshape(host.leaves.shape[1], 1, -1)
    if not host.num_rounds:
        return [[_constant(values) for values in base]]
    rounds = []
    for number in range(host.num_rounds):
        trees = [_tree(host, (number, place), thresholds, codes) for place in range(len(base))]
        if number == 0 or host.averaged:
            trees = [tree._replace(values=tree.values + start) for tree, start in zip(trees, base, strict=True)]
        rounds.append(trees)
    return rounds


def _constant(values: np.ndarray) -> neutral_tree.Tree:
    whole, real, flags = (np.zeros(0, dtype) for dtype in (np.int32, np.float64, bool))
    return neutral_tree.Tree(
        whole, real, flags, whole, whole, real, {}, flags, values, np.ones(1, np.int32), np.ones(1)
    )


def level_codes(model: Model) -> dict[int, np.ndarray]:
    """float64: the code of each of a column's levels. It is the level itself, or its place among the labels."""
    schema, result = model.schema, {}
    for feature, row in zip(schema.categorical, () if model.levels is None else np.asarray(model.levels), strict=True):
        known = row[row != keys.BEYOND]
        if feature in schema.tables:
            known = to_pairs(schema.tables[feature]).real[known]
        elif feature not in schema.labels:
            known = keys.from_keys(known)
        result[feature] = known.astype(np.float64)
    return result


def _thresholds(model: Any) -> np.ndarray:
    trees, schema = model.trees, model.schema
    result = neutral_tree.last_doubles(trees.threshold)
    in_use = np.arange(trees.feature.shape[-1]) < trees.num_leaves[..., None] - 1
    for feature in schema.tables.keys() - set(schema.categorical):
        table, splits = schema.tables[feature], in_use & (trees.feature == feature)
        place = np.clip(trees.threshold[splits], -1, len(table)) + 1
        cuts = np.concatenate([[np.nan], to_pairs(table).real, [np.inf]])[place]
        require(
            table.dtype == np.float64 or not np.any(np.isfinite(cuts) & (np.abs(cuts) >= 2**53)),
            f"{column_name(schema, feature)} is split between integers that float64 cannot tell apart",
        )
        result[splits] = cuts
    return result


def _tree(model: Any, at: tuple[int, int], thresholds: np.ndarray, levels: dict[int, np.ndarray]) -> neutral_tree.Tree:
    trees, schema = model.trees, model.schema
    count = int(trees.num_leaves[at]) - 1
    features, missing_left = trees.feature[at][:count], trees.missing_left[at][:count]
    codes, others_left = {}, np.zeros(count, bool)
    for split, feature in enumerate(features.tolist()):
        if feature not in levels:
            continue
        bits = np.unpackbits(trees.categories[at][split].astype("<i4").view(np.uint8), bitorder="little")
        others_left[split] = bits[0]
        own = levels[feature][bits[1 : 1 + len(levels[feature])] != bits[0]]
        for code in own[(own < 0) | (own >= limits.CODES) | (own != np.floor(own))][:1]:
            raise ValueError(
                f"{column_name(schema, feature)} has the level {code:.17g}, but codes must be whole numbers from 0 to "
                f"{limits.CODES - 1:,}. Renumber the levels, or train on a frame's categories."
            )
        codes[split] = own.astype(np.int64)
    return neutral_tree.Tree(
        feature=features,
        threshold=thresholds[at][:count],
        missing_left=missing_left,
        left=trees.left[at][:count],
        right=trees.right[at][:count],
        gain=np.nan_to_num(trees.gain[at][:count].view(np.float32)),
        codes=codes,
        others_left=others_left,
        values=model.leaves[at][: count + 1].astype(np.float64),
        rows=trees.leaf_rows[at][: count + 1],
        hessian=np.nan_to_num(trees.leaf_hessian[at][: count + 1].view(np.float32)),
    )


def goes_left(schema: Schema, tree: neutral_tree.Tree, value: float) -> np.ndarray:
    """bool[S]: where each split sends a number that is not missing. A column of labels has no numbers, only nulls."""
    left = value <= tree.threshold
    for split, codes in tree.codes.items():
        labelled = int(tree.feature[split]) in schema.labels
        as_level = tree.others_left[split] != (narrow(np.array(value, np.float64)) in codes)
        left[split] = tree.missing_left[split] if labelled else as_level
    return left


def takes_missing_value(schema: Schema, tree: neutral_tree.Tree) -> np.ndarray:
    """bool[S]: the splits in which the schema's named missing value counts as missing."""
    return ~tree.is_categorical | (schema.rules != "lightgbm")


def refuse_missing_value(schema: Schema, tree: neutral_tree.Tree, *, numeric: bool = True) -> None:
    """Raises if a split needs to know the schema's named missing value. `numeric=False` looks only at levels."""
    if schema.missing is None:
        return
    applies = takes_missing_value(schema, tree) & (numeric | tree.is_categorical)
    differs = applies & (goes_left(schema, tree, float(schema.missing)) != tree.missing_left)
    require(
        not differs.any(),
        f"it reads {schema.missing} as missing, which the file cannot hold. Train with NaN in place of that value",
    )
