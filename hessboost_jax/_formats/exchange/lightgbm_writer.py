"""Exporting a model as LightGBM's model.txt."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hessboost_jax._data.schema import LIGHTGBM_ZERO, Schema
from hessboost_jax._formats import files
from hessboost_jax._formats.exchange import heads, lightgbm_text, limits, listing, neutral_tree, sources
from hessboost_jax._formats.exchange.limits import require
from hessboost_jax._model.model import Model
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._typing import PathLike

_CATEGORICAL, _MISSING_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8


def to_lightgbm(model: Model, path: PathLike, *, hyper: Hyper | None = None) -> None:
    """Writes a file that `lightgbm.Booster(model_file=path)` reads, whole or not at all. Leaves keep their numbers.

    Args:
        model: A trained model.
        path: The file.
        hyper: The `Hyper` that trained the model, for the objective's parameter, such as `huber_delta`.
            Predictions do not depend on it. Without it, an objective whose loss depends on that parameter warns.

    Raises:
        ValueError: If LightGBM would predict otherwise than `model` does.

    Examples:
        >>> import lightgbm
        >>> hb.to_lightgbm(model, "model.txt")
        >>> booster = lightgbm.Booster(model_file="model.txt")
        >>> np.allclose(booster.predict(X), hb.predict(model, X), atol=1e-5)
        True
    """
    listing.check_model(model, "to_lightgbm")
    target = files.as_path(path)
    with sources.prefixed("Cannot export this model to LightGBM"):
        text = _text(model, hyper)
    heads.warn_of_unknown_loss(model.head, hyper, "LightGBM")
    files.write_atomically(target, [text.encode()])


def _text(model: Model, hyper: Hyper | None) -> str:
    schema, rounds = model.schema, listing.rounds_of(model)
    objective = heads.to_lightgbm(model.head)
    rates = np.append(np.asarray(model.rates).view(np.float32)[: int(model.num_rounds)], np.float32(1))
    trees = [
        (_turned(schema, tree)._replace(values=values[:, None]), rate)
        for round_, rate in zip(rounds, rates, strict=False)
        for tree in round_
        for values in tree.values.T
    ]
    words = sum(int(codes.max(initial=0)) // 32 + 1 for tree, _ in trees for codes in tree.codes.values())
    require(2 * words <= limits.FILE_BYTES, "its levels' codes are too large for LightGBM's bit sets; renumber them")
    blocks = [f"Tree={number}\n{_block(schema, tree, rate)}\n\n" for number, (tree, rate) in enumerate(trees)]
    names = [f"Column_{feature}" for feature in range(schema.num_features)]
    names = names if schema.names is None else lightgbm_text.safe_names(schema.names)
    header = {
        "version": ["v4"],
        "num_class": [model.num_outputs],
        "num_tree_per_iteration": [model.num_outputs],
        "label_index": [0],
        "max_feature_idx": [schema.num_features - 1],
        **({} if objective == "custom" else {"objective": [objective]}),
        "feature_names": names,
        "feature_infos": _infos(schema, [tree for tree, _ in trees]),
        "tree_sizes": map(len, blocks),
    }
    average = "average_output\n" if model.averaged else ""
    return f"tree\n{_lines(header)}{average}\n{''.join(blocks)}end of trees\n\n{_tail(model, hyper, objective, names)}"


def _lines(entries: dict[str, Any]) -> str:
    return "".join(f"{key}={' '.join(map(str, values))}\n" for key, values in entries.items())


def _tail(model: Model, hyper: Hyper | None, objective: str, names: list[str]) -> str:
    schema = model.schema
    parameters = {
        "boosting": "rf" if model.averaged else "gbdt",
        "objective": objective.split()[0],
        "num_class": model.num_outputs,
        "categorical_feature": ",".join(map(str, schema.categorical)),
        "zero_as_missing": int(schema.missing == 0),
        **heads.lightgbm_parameters(model.head, hyper),
    }
    lines = ["parameters:", *(f"[{key}: {value}]" for key, value in parameters.items()), "", "end of parameters", ""]
    if schema.labels or (schema.names is not None and list(schema.names) != names):
        lines.append(lightgbm_text.OWN_LINE + json.dumps({"names": schema.names, "labelled": sorted(schema.labels)}))
    labels = [schema.labels[feature] for feature in sorted(schema.labels)]
    return "\n".join([*lines, lightgbm_text.LABELS_LINE + json.dumps(labels), ""])


def _turned(schema: Schema, tree: neutral_tree.Tree) -> neutral_tree.Tree:
    """`tree` with unnamed levels and missing ones on the right, and with no split that sends all values right."""
    listing.refuse_missing_value(schema, tree, numeric=schema.missing != 0)
    coded = tree.is_categorical
    for feature in tree.feature[coded & (tree.others_left != tree.missing_left)][:1]:
        raise ValueError(
            f"{listing.column_name(schema, feature)} has a split that parts unseen levels from missing ones."
        )
    # A threshold beside 0 itself parts only values that no data holds.
    tiny = ~coded & (np.abs(tree.threshold) < LIGHTGBM_ZERO) & (np.abs(tree.threshold) > 2.0**-149)
    for feature in tree.feature[tiny][:1]:
        raise ValueError(f"{listing.column_name(schema, feature)} is split at a value that LightGBM reads as 0.")
    all_right = ~coded & np.isnan(tree.threshold)
    tree = tree._replace(threshold=np.where(all_right, np.inf, tree.threshold))
    return tree.swapped(all_right | tree.others_left)


def _bit_set(codes: np.ndarray) -> np.ndarray:
    words = np.zeros(int(codes.max(initial=0)) // 32 + 1, np.int64)
    np.bitwise_or.at(words, codes >> 5, 1 << (codes & 31))
    return words


def _as_counts(hessian: np.ndarray) -> np.ndarray:
    """Counts in these proportions. LightGBM's SHAP values weigh leaves by counts, which a model from XGBoost lacks."""
    sizes = np.abs(hessian)
    if sizes.sum() > 2**30 or np.any(sizes != np.round(sizes)):
        sizes = np.round(sizes / sizes.sum() * 2**30)
    return np.maximum(sizes, 1)


def _block(schema: Schema, tree: neutral_tree.Tree, rate: np.floating) -> str:
    coded = tree.is_categorical
    numeric = (_ZERO_IS_MISSING if schema.missing == 0 else _NAN_IS_MISSING) + _MISSING_LEFT * tree.missing_left
    sets = [_bit_set(tree.codes[split]) for split in sorted(tree.codes)]
    thresholds = tree.threshold.astype(object)
    thresholds[coded] = list(range(len(sets)))
    hessian = tree.hessian.astype(np.float64)
    # LightGBM's SHAP values divide by the counts, so an empty leaf counts as one row.
    rows = (np.maximum(tree.rows, 1) if tree.rows.any() else _as_counts(hessian)).astype(np.int64)
    entries: dict[str, Iterable[Any]] = {
        "num_leaves": [len(tree.values)],
        "num_cat": [len(sets)],
        "split_feature": tree.feature.tolist(),
        "split_gain": tree.gain,
        "threshold": thresholds,
        "decision_type": np.where(coded, _CATEGORICAL + _NAN_IS_MISSING, numeric).tolist(),
        "left_child": tree.left.tolist(),
        "right_child": tree.right.tolist(),
        "leaf_value": tree.values[:, 0].tolist(),
        "leaf_weight": tree.hessian,
        "leaf_count": rows.tolist(),
        "internal_value": [f"{value:g}" for value in tree.means()[:, 0]],
        "internal_weight": [f"{value:g}" for value in tree.totals(hessian)],
        "internal_count": tree.totals(rows).tolist(),
    }
    if sets:
        entries["cat_boundaries"] = np.cumsum([0, *map(len, sets)]).tolist()
        entries["cat_threshold"] = np.concatenate(sets).tolist()
    return _lines(entries | {"is_linear": [0], "shrinkage": [rate]})


def _infos(schema: Schema, trees: Sequence[neutral_tree.Tree]) -> list[str]:
    """Each column's codes, or the range of its thresholds: a model does not keep the range of its training data."""
    low, high = np.full(schema.num_features, np.inf), np.full(schema.num_features, -np.inf)
    codes = {feature: set(range(len(schema.labels.get(feature, ())))) for feature in schema.categorical}
    for tree in trees:
        finite = ~tree.is_categorical & np.isfinite(tree.threshold)
        np.minimum.at(low, tree.feature[finite], tree.threshold[finite])
        np.maximum.at(high, tree.feature[finite], tree.threshold[finite])
        for split, own in tree.codes.items():
            codes[int(tree.feature[split])].update(own.tolist())
    # Wider by a float32 step or more, so that rounding leaves the ends outside the thresholds.
    infos = [
        f"[{first - abs(first) / 2**20!r}:{last + abs(last) / 2**20!r}]" if first <= last else "none"
        for first, last in zip(low.tolist(), high.tolist(), strict=True)
    ]
    for feature, own_codes in codes.items():
        infos[feature] = ":".join(map(str, [-1, *sorted(own_codes)]))
    return infos
