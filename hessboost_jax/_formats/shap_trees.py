"""A model in a form that `shap.TreeExplainer` reads."""

import dataclasses
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from hessboost_jax._formats.exchange import listing, neutral_tree, sources
from hessboost_jax._formats.exchange.lightgbm_writer import to_lightgbm
from hessboost_jax._model.model import Model
from hessboost_jax._objectives.links import DISTRIBUTIONS
from hessboost_jax._settings.hyper import Hyper


def to_shap(model: Model) -> Any:
    """What `shap.TreeExplainer` takes in place of `model`. It explains the margins, and reads columns by position.

    Args:
        model: A trained model.

    Returns:
        shap's own dict of trees. That cannot hold a set of levels, so a model with categorical columns gives a
        `lightgbm.Booster`, and needs LightGBM.
    """
    listing.check_model(model, "to_shap")
    if model.head.link in ("custom", *DISTRIBUTIONS):
        model = model.replace(head=dataclasses.replace(model.head, objective="custom", link="identity", function=None))
    if model.schema.categorical:
        return _as_booster(model)
    head, rounds = model.head, listing.rounds_of(model)
    trees = []
    for round_ in rounds:
        for place, tree in enumerate(round_):
            with sources.prefixed("Cannot give this model to shap"):
                listing.refuse_missing_value(model.schema, tree)
            # Every tree has all the outputs, with zeros for those of the round's other trees.
            values = np.zeros((len(tree.values), head.outputs))
            values[:, place : place + tree.values.shape[1]] = tree.values / (len(rounds) if model.averaged else 1)
            trees.append(_nodes(tree._replace(values=values)))
    # shap rounds features to this type, as the model does.
    result = {"trees": trees, "input_dtype": np.float64 if model.schema.tables else np.float32}
    if (head.link, head.slope, head.outputs) == ("sigmoid", 1, 1):
        return result | {"tree_output": "log_odds", "objective": "binary_crossentropy"}
    return result | (
        {"tree_output": "raw_value", "objective": "squared_error"} if head.objective == "regression" else {}
    )


def _nodes(tree: neutral_tree.Tree) -> dict[str, np.ndarray]:
    """The splits and then the leaves, in one numbering."""
    splits, none = len(tree.feature), np.full(len(tree.values), -1)
    left, right = (np.where(child < 0, splits + ~child, child) for child in (tree.left, tree.right))
    # As in `shap_values`, a tree without counts of rows is weighted by its Hessians.
    weight = np.maximum((tree.rows if tree.rows.any() else np.abs(tree.hessian)).astype(np.float64), 1e-30)
    return {
        "children_left": np.concatenate([left, none]),
        "children_right": np.concatenate([right, none]),
        "children_default": np.concatenate([np.where(tree.missing_left, left, right), none]),
        "features": np.concatenate([tree.feature, none]),
        "thresholds": np.concatenate([np.where(np.isnan(tree.threshold), -np.inf, tree.threshold), none]),
        # shap works out the values of the splits.
        "values": np.concatenate([np.zeros((splits, tree.values.shape[1])), tree.values]),
        "node_sample_weight": np.concatenate([tree.totals(weight), weight]),
    }


def _as_booster(model: Model) -> Any:
    if importlib.util.find_spec("lightgbm") is None:
        raise ModuleNotFoundError(
            "shap reads categorical splits only through LightGBM: pip install lightgbm. hessboost_jax.shap_values "
            "needs neither.",
            name="lightgbm",
        )
    import lightgbm

    if model.averaged:
        # LightGBM would explain the sum of a forest's trees, and not their mean.
        model = model.replace(leaves=np.asarray(model.leaves) / max(int(model.num_rounds), 1), averaged=False)
    # The file counts an empty leaf as one row. Beside counts this large, that moves no SHAP value.
    rows = np.asarray(model.trees.leaf_rows)
    factors = np.maximum(2**30 // np.maximum(rows.sum(-1, np.int64, keepdims=True), 1), 1)
    model = model.replace(trees=model.trees.replace(leaf_rows=(rows * factors).astype(np.int32)))
    with tempfile.TemporaryDirectory() as folder:
        to_lightgbm(model, path := Path(folder, "model.txt"), hyper=Hyper())
        return lightgbm.Booster(model_file=path)
