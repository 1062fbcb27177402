"""Importing a LightGBM model."""

import dataclasses
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hessboost_jax._data.schema import LIGHTGBM_ZERO, Schema, floor_keys, narrow
from hessboost_jax._formats.exchange import building, heads, lightgbm_text, limits, neutral_tree, sources
from hessboost_jax._formats.exchange.lightgbm_columns import Columns, place_labels, read_columns
from hessboost_jax._formats.exchange.lightgbm_text import Block
from hessboost_jax._formats.exchange.limits import brief, require
from hessboost_jax._model.model import Model
from hessboost_jax._model.validate import MAX_TREE_LEAVES
from hessboost_jax._numerics import keys
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._typing import PathLike

_NAN_IS_ZERO, _ZERO_IS_MISSING, _NAN_IS_MISSING = range(3)
_ZERO = float(LIGHTGBM_ZERO)


def from_lightgbm(
    path: PathLike | bytes | bytearray | sources.LightGBMModel, *, category_columns: Sequence[int | str] | None = None
) -> Model:
    """A model that predicts as a LightGBM model does, with the same leaf numbers. LightGBM need not be installed.

    Args:
        path: A file of `save_model`, its content, a `Booster`, or a fitted estimator such as `LGBMClassifier`.
        category_columns: The names or positions of the columns that had pandas' `category` type in training. The file
            has their levels but not their places, which are otherwise inferred.

    Returns:
        A `Model`, for `predict`, `shap_values`, `save` or continued training.

    Raises:
        ValueError: If the file is damaged, beyond a limit, or of a kind that a `Model` cannot hold.

    Examples:
        >>> import lightgbm
        >>> booster = lightgbm.train({"objective": "l1", "verbose": -1}, lightgbm.Dataset(X, y), 5)
        >>> imported = hb.from_lightgbm(booster)
        >>> imported.head.objective, int(imported.num_rounds)
        ('regression_l1', 5)
    """
    with sources.prefixed(f"Cannot import {sources.describe(path)}"):
        source: Any = path
        source = source.booster_ if hasattr(type(source), "booster_") else source
        content = source.model_to_string() if hasattr(source, "model_to_string") else source
        return _model(lightgbm_text.split(sources.decode(sources.read(content, "LightGBM"))), category_columns)


def _model(sections: lightgbm_text.Sections, category_columns: Any) -> Model:
    header = sections.header
    # LightGBM 2.0.10 and older write no version.
    version = "v2" if sections.before_2_2 and "version" not in header.entries else header.words("version", 1)[0]
    require(version in ("v2", "v3", "v4"), f"its format is {brief(version)}, but only v2 to v4 are known")
    outputs = header.count("num_tree_per_iteration", 1, limits.OUTPUTS)
    require(header.count("num_class", 1, limits.OUTPUTS) == outputs, "num_class is not num_tree_per_iteration")
    require(len(sections.trees) % outputs == 0, f"its {len(sections.trees)} trees are not whole rounds of {outputs}")
    head = _head(sections, version, outputs)
    columns = read_columns(sections)
    trees, kinds, rates = [], [], []
    for number, block in enumerate(sections.trees):
        with sources.prefixed(f"tree {number}"):
            tree, kind = _tree(block, len(columns.low))
            rates.append(block.vector("shrinkage", 1, np.float64)[0] if "shrinkage" in block.entries else 1)
        trees.append(tree)
        kinds.append(kind)
    for tree in trees:
        columns.categorical[tree.feature[list(tree.codes)]] = True
    labels = place_labels(sections, columns, category_columns)
    ordered = {feature: len(names) for feature, names in labels.items() if not columns.categorical[feature]}
    trees = _with_ordered_levels(trees, kinds, ordered)
    missing = _missing_value(trees, kinds)
    tables, trees = _with_keys(trees)
    categorical = tuple(sorted({*np.flatnonzero(columns.categorical).tolist(), *ordered}))
    from_frame = columns.names is not None or bool(sections.labels)
    schema = Schema(
        len(columns.low),
        categorical,
        missing,
        tables,
        names=columns.names,
        rules="lightgbm" if missing is not None or categorical or from_frame else None,
        lenient=tuple(feature for feature, table in tables.items() if _float32_serves(table, feature, columns)),
    )
    averaged = "average_output" in header.entries
    return building.build(trees, schema, labels, head, np.zeros(outputs), np.array(rates[::outputs]), averaged=averaged)


def _head(sections: lightgbm_text.Sections, version: str, outputs: int) -> OutputSpec:
    """The head with which the LightGBM that wrote the file predicts."""
    entries, alpha = sections.header.entries, sections.parameters.get("alpha", "")
    is_level = re.fullmatch(r"0\.0*[1-9][0-9]*|[1-9](\.[0-9]+)?e-0?[1-9]", alpha)
    head = heads.from_lightgbm(entries.get("objective", "custom"), outputs, [float(alpha)] if is_level else [])
    # Leaves hold predictions, not margins, in forests up to 2.2.2, and for poisson up to 2.0.6, the last version to
    # write leaf_parent.
    linked_forest = "average_output" in entries and head.link != "identity"
    linear_poisson = head.objective == "poisson" and any("leaf_parent" in tree.entries for tree in sections.trees)
    if sections.before_2_2 and (linked_forest or linear_poisson):
        return dataclasses.replace(head, objective="custom", link="identity", slope=1.0)
    if linked_forest and version == "v2":
        warnings.warn(
            "This random forest is from LightGBM 2.2, but the file does not tell which release. It is read as one from "
            "2.2.3. If 2.2.2 or older trained it, its leaves already hold predictions: predict with raw=True.",
            stacklevel=4,
        )
    return head


def _tree(block: Block, features: int) -> tuple[neutral_tree.Tree, np.ndarray]:
    """A tree with float64 thresholds, and each split's rule for missing values."""
    require(block.entries.get("is_linear", "0") == "0", "it has linear leaves, which this library cannot hold")
    require("default_value" not in block.entries, "it is from LightGBM 2.0.4 or older, which later versions refuse too")
    leaves = block.count("num_leaves", 1, MAX_TREE_LEAVES)
    values = block.vector("leaf_value", leaves, np.float64)
    feature, decision, left, right = (
        block.vector(key, leaves - 1, np.int64)
        for key in ("split_feature", "decision_type", "left_child", "right_child")
    )
    threshold = block.vector("threshold", leaves - 1, np.float64)
    require(np.all((feature >= 0) & (feature < features)), "a split's feature is out of range")
    require(np.all((decision >= 0) & (decision < 12)), "a decision_type is unknown")
    require(not np.isnan(threshold).any(), "a threshold is NaN")
    coded, kind = decision & 1 == 1, decision >> 2
    codes = dict(zip(np.flatnonzero(coded).tolist(), _sets(block, threshold[coded]), strict=True))
    # LightGBM reads tiny values as 0 before it compares them.
    threshold = np.where((threshold >= 0) & (threshold < _ZERO), _ZERO, threshold)
    threshold = np.where((threshold < 0) & (threshold >= -_ZERO), np.nextafter(-_ZERO, -1), threshold)
    tree = neutral_tree.Tree(
        feature=feature,
        threshold=threshold,
        missing_left=~coded & np.where(kind == _NAN_IS_ZERO, threshold >= 0, decision & 2 != 0),
        left=left,
        right=right,
        gain=block.vector("split_gain", leaves - 1, np.float64, optional=True),
        codes=codes,
        others_left=np.zeros(leaves - 1, bool),
        values=values[:, None],
        rows=block.vector("leaf_count", leaves, np.int64, optional=True),
        hessian=block.vector("leaf_weight", leaves, np.float64, optional=True),
    )
    return tree, kind


def _sets(block: Block, numbers: np.ndarray) -> list[np.ndarray]:
    """The codes in the bit sets of these numbers."""
    count = block.count("num_cat", 0, MAX_TREE_LEAVES)
    require(np.array_equal(np.sort(numbers), np.arange(count)), "the categorical splits do not match num_cat")
    if not count:
        return []
    ends = block.vector("cat_boundaries", count + 1, np.int64)
    require(ends[0] == 0 and np.all(ends[:-1] <= ends[1:]), "cat_boundaries does not rise from 0")
    words = block.vector("cat_threshold", int(ends[-1]), np.int64)
    require(np.all((words >= 0) & (words < 2**32)), "cat_threshold is out of range")
    require(np.diff(ends).max() <= limits.CODES // 32, f"a category code is beyond the limit of {limits.CODES - 1:,}")
    packed = words.astype("<u4").view(np.uint8)
    return [
        np.flatnonzero(np.unpackbits(packed[4 * ends[number] : 4 * ends[number + 1]], bitorder="little"))
        for number in numbers.astype(int)
    ]


def _with_ordered_levels(
    trees: list[neutral_tree.Tree], kinds: Sequence[np.ndarray], ordered: Mapping[int, int]
) -> list[neutral_tree.Tree]:
    """Numeric splits of ordered categories' codes as categorical ones. `ordered` has each column's number of levels."""
    if not ordered:
        return trees
    size = sum(ordered.get(feature, 0) for tree in trees for feature in tree.feature.tolist())
    require(size <= limits.CELLS // 4, "its ordered categories have too many levels for so many splits")
    result = []
    for tree, kind in zip(trees, kinds, strict=True):
        codes, others_left = dict(tree.codes), tree.others_left.copy()
        for split, feature in enumerate(tree.feature.tolist()):
            if feature in ordered:
                parts = (np.arange(ordered[feature]) <= tree.threshold[split]) != tree.missing_left[split]
                parts[:1] &= kind[split] != _ZERO_IS_MISSING
                codes[split], others_left[split] = np.flatnonzero(parts), tree.missing_left[split]
        result.append(tree._replace(codes=codes, others_left=others_left))
    return result


def _missing_value(trees: Sequence[neutral_tree.Tree], kinds: Sequence[np.ndarray]) -> int | None:
    """0 if some split reads it as missing. Then the others must send it where they send NaN."""
    as_missing = as_number = False
    for tree, kind in zip(trees, kinds, strict=True):
        numeric = ~tree.is_categorical
        as_missing |= _ZERO_IS_MISSING in kind[numeric]
        as_number |= _NAN_IS_MISSING in kind[numeric & ((tree.threshold >= 0) != tree.missing_left)]
    require(not (as_missing and as_number), "some of its splits have zero_as_missing, and others tell 0 from NaN")
    return 0 if as_missing else None


def _with_keys(trees: list[neutral_tree.Tree]) -> tuple[dict[int, np.ndarray], list[neutral_tree.Tree]]:
    """A table for each column with a threshold that float32 keys cannot stand for, and thresholds as keys."""
    if not trees:
        return {}, trees
    feature, threshold, coded = (
        np.concatenate([getattr(tree, name) for tree in trees]) for name in ("feature", "threshold", "is_categorical")
    )
    result = np.where(threshold == np.inf, keys.BEYOND, keys.to_keys(narrow(threshold)))
    splits = np.flatnonzero(~coded & (threshold < np.inf))
    splits = splits[np.argsort(feature[splits], kind="stable")]
    exact, tables = neutral_tree.on_boundaries(threshold), {}
    for own in np.split(splits, np.flatnonzero(np.diff(feature[splits])) + 1):
        if not exact[own].all():
            tables[int(feature[own[0]])], result[own] = np.unique(threshold[own], return_inverse=True)
    parts = np.split(result, np.cumsum([len(tree.feature) for tree in trees])[:-1])
    return tables, [tree._replace(threshold=part) for tree, part in zip(trees, parts, strict=True)]


def _float32_serves(table: np.ndarray, feature: int, columns: Columns) -> bool:
    """Whether float32 has a value between any two thresholds, and keeps the training extremes on their sides."""
    ends = np.array([columns.low[feature], columns.high[feature]])
    kept = np.array_equal(np.searchsorted(table, ends), np.searchsorted(table, narrow(ends).astype(np.float64)))
    floors = floor_keys(table)
    return kept and bool(np.all(floors[:-1] < floors[1:]))
