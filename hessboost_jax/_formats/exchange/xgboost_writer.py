"""Exporting a model as XGBoost's JSON or UBJSON."""

from typing import Any

import numpy as np

from hessboost_jax._data.schema import Schema, narrow
from hessboost_jax._formats import files
from hessboost_jax._formats.exchange import documents, heads, listing, neutral_tree, sources, ubjson
from hessboost_jax._formats.exchange.limits import require
from hessboost_jax._formats.exchange.xgboost_labels import OWN_ATTRIBUTE, write_labels
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import keys
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._typing import PathLike

_VERSION = [3, 2, 0]
_LARGEST = np.finfo(np.float32).max
_WRITERS = {".json": documents.write_json, ".ubj": ubjson.write}
_NO_START = {"sigmoid": "5E-1", "exp": "1E0"}
"""The `base_score` whose margin is 0. Versions differ on all others, so the start is in the first round's leaves."""


def to_xgboost(model: Model, path: PathLike, *, missing: float | None = None, hyper: Hyper | None = None) -> None:
    """Writes a file that `xgboost.Booster(model_file=path)` reads, whole or not at all.

    Args:
        model: A trained model.
        path: Ends in ".json" for JSON, or in ".ubj" for UBJSON.
        missing: The value that XGBoost will be told to read as missing; 0 if it will be given sparse matrices. That
            value keeps its predictions. NaN, which XGBoost cannot tell from it, gets the same ones.
        hyper: The `Hyper` that trained the model, for the objective's parameter, such as `huber_delta`.
            Predictions do not depend on it. Without it, an objective whose loss depends on that parameter warns.

    Raises:
        ValueError: If XGBoost would predict otherwise than `model` does.

    Examples:
        >>> import xgboost
        >>> hb.to_xgboost(model, "model.json")
        >>> booster = xgboost.Booster(model_file="model.json")
        >>> np.allclose(booster.inplace_predict(X), hb.predict(model, X), atol=1e-5)
        True
    """
    listing.check_model(model, "to_xgboost")
    target = files.as_path(path)
    if target.suffix not in _WRITERS:
        raise ValueError(f"path must end in .json or .ubj, as XGBoost tells the format by that; got {target.name!r}.")
    with sources.prefixed("Cannot export this model to XGBoost"):
        content = b"".join(_WRITERS[target.suffix](_document(model, sources.missing_value(missing), hyper)))
    heads.warn_of_unknown_loss(model.head, hyper, "XGBoost")
    files.write_atomically(target, [content])


def _document(model: Model, missing: float | None, hyper: Hyper | None) -> dict[str, Any]:
    schema, head, rounds = model.schema, model.head, listing.rounds_of(model)
    objective = heads.to_xgboost(head, hyper)
    # XGBoost neither averages its trees nor scales the margin in its sigmoid.
    scale = (head.slope if head.link == "sigmoid" else 1) / (len(rounds) if model.averaged else 1)
    trees = [tree._replace(values=tree.values * scale) for round_ in rounds for tree in round_]
    trees = [_with_missing(schema, tree, missing) for tree in trees]
    per_round, softmax, coded = len(rounds[0]), head.link == "softmax", set(schema.categorical)
    types = ["c" if feature in coded else "float" for feature in range(schema.num_features if coded else 0)]
    booster = {
        "cats": write_labels(model),
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(0, len(trees) + 1, per_round)),
        "tree_info": list(range(per_round)) * len(rounds),
        "trees": [_tree(schema, tree, number) for number, tree in enumerate(trees)],
    }
    learner = {
        "attributes": {OWN_ATTRIBUTE: "1"},
        "feature_names": list(schema.names or ()),
        "feature_types": types,
        "gradient_booster": {"model": booster, "name": "gbtree"},
        "learner_model_param": {
            "base_score": _NO_START.get(head.link, "0E0"),
            "boost_from_average": "0",
            "num_class": str(head.outputs if softmax else 0),
            "num_feature": str(schema.num_features),
            "num_target": str(1 if softmax else head.outputs),
        },
        "objective": objective,
    }
    return {"learner": learner, "version": _VERSION}


def _with_missing(schema: Schema, tree: neutral_tree.Tree, missing: float | None) -> neutral_tree.Tree:
    """`tree` for a reader that takes this value as missing."""
    if missing != schema.missing:
        listing.refuse_missing_value(schema, tree)
    if missing is None:
        return tree
    stays = listing.takes_missing_value(schema, tree) & (missing == schema.missing)
    return tree._replace(missing_left=np.where(stays, tree.missing_left, listing.goes_left(schema, tree, missing)))


def _turned(schema: Schema, tree: neutral_tree.Tree) -> tuple[neutral_tree.Tree, np.ndarray]:
    """`tree` with unnamed levels on the left, and the float32 that a value must be below to go left."""
    coded, all_right = tree.is_categorical, np.isnan(tree.threshold)
    for feature in tree.feature[~coded & ~all_right & ~neutral_tree.on_boundaries(tree.threshold)][:1]:
        raise ValueError(
            f"{listing.column_name(schema, feature)} is compared in 64 bits, but XGBoost casts its input to float32. "
            "to_lightgbm can hold it."
        )
    # Nothing is above infinity, so a split that sends all values left is turned to send them right.
    all_left = ~coded & (tree.threshold == np.inf)
    condition = keys.from_keys(keys.to_keys(narrow(tree.threshold)) + 1)
    condition = np.where(coded, 0, np.where(all_left | all_right, -np.inf, condition))
    # XGBoost's own thresholds are finite, and converters such as onnxmltools fail on others. The nearest finite one
    # moves a single value: -inf, which a DMatrix refuses, or the largest float32, which then goes with +inf.
    condition = np.clip(condition, -_LARGEST, _LARGEST)
    return tree.swapped(all_left | (coded & ~tree.others_left)), narrow(condition)


def _without_zeros(cover: np.ndarray) -> np.ndarray:
    """XGBoost's SHAP values divide by the covers, so an empty leaf gets a millionth of the lightest other one."""
    return np.where(cover == 0, max(float(np.abs(cover[cover != 0]).min()) / 2**20, 1e-30), cover)


def _tree(schema: Schema, tree: neutral_tree.Tree, number: int) -> dict[str, Any]:
    """Split i's children are nodes 2i + 1 and 2i + 2."""
    tree, condition = _turned(schema, tree)
    values, width = narrow(tree.values), tree.values.shape[1]
    require(np.isfinite(values).all(), "a leaf with the starting margin is beyond float32")
    own = np.concatenate([[0 if len(tree.left) else -1], np.stack([tree.left, tree.right], 1).ravel()])
    is_leaf = own < 0

    def by_node(per_split: np.ndarray, per_leaf: Any, dtype: Any) -> np.ndarray:
        per_leaf = np.broadcast_to(per_leaf, (len(values), *per_split.shape[1:]))
        return np.concatenate([per_split, per_leaf[::-1]])[own].astype(dtype).ravel()

    first_child = 2 * np.arange(len(tree.left)) + 1
    node_of_split = np.flatnonzero(~is_leaf)[np.argsort(own[~is_leaf])]
    # XGBoost's SHAP values weigh leaves by Hessians, which a model from LightGBM 2.2 or older lacks.
    cover = _without_zeros(tree.hessian) if tree.hessian.any() else np.maximum(tree.rows, 1)
    hessian = np.minimum(cover.astype(np.float64) * width, 1e30)
    coded = np.flatnonzero(by_node(tree.is_categorical, False, bool))
    sets = [tree.codes[split] for split in own[coded]]
    sizes = np.array(list(map(len, sets)), np.int64)
    require(sizes.all(), "a categorical split sends all levels the same way, and XGBoost reads no empty set")
    return {
        "base_weights": by_node(tree.means(), values, np.float32),
        "categories": np.concatenate([np.zeros(0), *sets]).astype(np.int32),
        "categories_nodes": coded.astype(np.int32),
        "categories_segments": np.cumsum(sizes) - sizes,
        "categories_sizes": sizes,
        "default_left": by_node(tree.missing_left, 0, np.uint8),
        "id": number,
        **({"leaf_weights": values.ravel()} if width > 1 else {}),
        "left_children": by_node(first_child, -1, np.int32),
        "loss_changes": by_node(tree.gain, 0, np.float32),
        "parents": np.append(-1 if width > 1 else 2**31 - 1, np.repeat(node_of_split, 2)).astype(np.int32),
        "right_children": by_node(first_child + 1, np.arange(len(values)) if width > 1 else -1, np.int32),
        "split_conditions": by_node(condition, values[:, 0] if width == 1 else 0, np.float32),
        "split_indices": by_node(tree.feature, 0, np.int32),
        "split_type": by_node(tree.is_categorical, 0, np.uint8),
        "sum_hessian": by_node(tree.totals(hessian), hessian, np.float32),
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(schema.num_features),
            "num_nodes": str(len(own)),
            "size_leaf_vector": str(width),
        },
    }
