"""Checks on the host that a model is what `Model` and `Trees` describe, so that walking it is safe."""

import itertools
import math
from typing import Any

import jax
import numpy as np

from hessboost_jax._data.schema import RULES, TIME_KINDS, Schema, to_pairs
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import keys
from hessboost_jax._objectives.builtin import DEFINITIONS
from hessboost_jax._objectives.links import DISTRIBUTIONS, LINKS, OutputSpec
from hessboost_jax._objectives.noise import NOISES

MAX_TREE_LEAVES = 1 << 20
_MAX_FEATURES = 1 << 30
_PER_SPLIT = ("feature", "threshold", "missing_left", "left", "right", "categories", "gain")
_PER_LEAF = ("leaf_rows", "leaf_hessian")


def validate(model: Model) -> None:
    """Raises a ValueError that names the first broken rule. The work is in proportion to the model's arrays."""
    host = jax.tree.map(np.asarray, model)
    _check_schema(host.schema)
    _check_frame(host.schema)
    _check_rules(host.schema)
    _check_head(host.head)
    _check_shapes(host)
    _check_levels(host)
    rounds = int(host.num_rounds)
    _require(0 <= rounds <= host.max_rounds, f"num_rounds is {rounds}, but there is room for {host.max_rounds}")
    _require(np.isfinite(host.base.view(np.float32)).all(), "the starting margin is not finite")
    _require(np.isfinite(host.rates.view(np.float32)).all(), "a round's learning rate is not finite")
    _each_tree(np.isfinite(host.leaves), "a leaf value is not finite")
    splits = _check_sizes(host)
    _check_features(host, splits)
    _check_links(host.trees, splits)


def _require(holds: Any, problem: str) -> None:
    if not holds:
        raise ValueError(f"{problem}.")


def _each_tree(holds: np.ndarray, problem: str) -> None:
    """`holds` has the leading axes [rounds, trees]."""
    if not holds.all():
        round_, tree = np.unravel_index(np.argmin(holds), holds.shape)[:2]
        raise ValueError(f"{problem}, in tree {tree} of round {round_}.")


def _is_whole(value: Any, low: int, stop: int) -> bool:
    return type(value) is int and low <= value < stop


def _check_schema(schema: Schema) -> None:
    count, coded, missing = schema.num_features, schema.categorical, schema.missing
    _require(_is_whole(count, 1, _MAX_FEATURES), f"the number of features is {count!r}")
    _require(all(_is_whole(feature, 0, count) for feature in coded), "a categorical feature is out of range")
    _require(all(a < b for a, b in itertools.pairwise(coded)), "the categorical features are not in order")
    is_number = _is_whole(missing, -(2**63), 2**63 + 1) or (type(missing) is float and not math.isnan(missing))
    _require(missing is None or is_number, f"the missing value is {missing!r}")
    for feature, table in schema.tables.items():
        _require(_is_whole(feature, 0, count), f"wide column {feature!r} is out of range")
        is_table = table.ndim == 1 and table.dtype in (np.int64, np.float64, np.complex128)
        _require(is_table, f"the table of column {feature} is {table.dtype}{list(table.shape)}")
        pairs = to_pairs(table)
        _require(
            not np.isnan(pairs).any() and np.all(pairs[:-1] < pairs[1:]), f"the table of column {feature} is not sorted"
        )


def _check_frame(schema: Schema) -> None:
    if (names := schema.names) is not None:
        _require(all(type(name) is str for name in names), "a feature's name is not text")
        _require(len(set(names)) == len(names) == schema.num_features, "the names are not one for each feature")
    may_have_labels = set(schema.categorical) - set(schema.tables)
    for feature, labels in schema.labels.items():
        _require(feature in may_have_labels, f"column {feature} has labels, but is numeric or wide")
        numbers = all(type(label) is int or (type(label) is float and math.isfinite(label)) for label in labels)
        texts = all(type(label) is str for label in labels)
        _require(numbers or texts, f"the labels of column {feature} are not all text or all finite numbers")
        _require(all(a < b for a, b in itertools.pairwise(labels)), f"the labels of column {feature} are not sorted")
    for feature, kind in schema.times.items():
        _require(_is_whole(feature, 0, schema.num_features), f"time column {feature!r} is out of range")
        _require(kind in TIME_KINDS, f"column {feature} holds times of the unknown kind {kind!r}")


def _check_rules(schema: Schema) -> None:
    _require(schema.rules is None or schema.rules in RULES, f"the rules are {schema.rules!r}, not one of {RULES}")
    _require(schema.rules != "lightgbm" or schema.missing in (None, 0), "LightGBM's rules have no such missing value")
    numeric = set(schema.tables) - set(schema.categorical)
    _require(
        all(type(feature) is int and feature in numeric for feature in schema.lenient), "a lenient column is not wide"
    )
    _require(all(a < b for a, b in itertools.pairwise(schema.lenient)), "the lenient columns are not in order")


def _check_head(head: OutputSpec) -> None:
    _require(isinstance(head.objective, str), f"the objective is {head.objective!r}")
    _require(head.link in LINKS, f"the link is {head.link!r}, not one of {', '.join(LINKS)}")
    _require(_is_whole(head.outputs, 1, 2**31), f"the number of outputs is {head.outputs!r}")
    _require(head.flat is False or (head.flat is True and head.outputs == 1), "flat margins must have one output")
    _require(not (head.flat and head.link in ("softmax", "sorted")), f"{head.link} needs an axis of outputs")
    _require(head.link not in DISTRIBUTIONS or head.outputs == 2, f"the {head.link} link needs two outputs")
    _require(head.distribution in tuple(NOISES), f"the distribution is {head.distribution!r}")
    _require(type(head.slope) in (int, float) and 0 < head.slope < 2**128, f"the sigmoid's slope is {head.slope!r}")
    _require(all(type(level) is float and 0 < level < 1 for level in head.quantiles), "a quantile is out of range")
    _require(len(head.quantiles) in (0, head.outputs), "the quantiles are not one for each output")
    # An unknown objective passes: the link alone decides predictions, so a later release's model still predicts.
    if head.quantiles and head.objective in DEFINITIONS:
        _require(DEFINITIONS[head.objective].has_quantiles, f"the objective {head.objective!r} takes no quantiles")


def _check_shapes(model: Any) -> None:
    _require(isinstance(model.averaged, bool), f"averaged is {model.averaged!r}")
    _require(model.leaves.ndim == 4, f"leaves has shape {model.leaves.shape}, not [rounds, trees, leaves, values]")
    rounds, trees, size, values = model.leaves.shape
    outputs, coded = model.head.outputs, len(model.schema.categorical)
    _require((trees, values) in ((outputs, 1), (1, outputs)), f"{trees} trees of {values} values for {outputs} outputs")
    _require(2 <= size <= MAX_TREE_LEAVES, f"trees have room for {size} leaves, not 2 to {MAX_TREE_LEAVES:,}")
    words = model.levels.shape[-1] // 32 + 1 if np.ndim(model.levels) else 1
    shapes = {
        **dict.fromkeys(_PER_SPLIT, (rounds, trees, size - 1)),
        **dict.fromkeys(_PER_LEAF, (rounds, trees, size)),
        **dict.fromkeys(("num_leaves", "depth"), (rounds, trees)),
        "categories": (rounds, trees, size - 1, words) if coded else None,
        "levels": (coded, 32 * words - 1) if coded else None,
        "leaves": model.leaves.shape,
        "rates": (rounds,),
        "base": (outputs,),
        "num_rounds": (),
    }
    arrays = vars(model.trees) | vars(model)
    for name, shape in shapes.items():
        dtype = {"leaves": "float32", "missing_left": "bool"}.get(name, "int32")
        wanted = "absent" if shape is None else f"{dtype}{list(shape)}"
        found = "absent" if arrays[name] is None else f"{arrays[name].dtype}{list(arrays[name].shape)}"
        _require(found == wanted, f"{name} is {found}, but must be {wanted}")


def _check_levels(model: Any) -> None:
    for feature, row in zip(model.schema.categorical, () if model.levels is None else model.levels, strict=True):
        _require(
            np.all((row[:-1] < row[1:]) | (row[1:] == keys.BEYOND)), f"the levels of column {feature} are not sorted"
        )
        row = row[row != keys.BEYOND]
        if (table := model.schema.labels.get(feature, model.schema.tables.get(feature))) is None:
            known = np.isfinite(keys.from_keys(row))
        else:
            known = (row >= 0) & (row < len(table))
        _require(known.all(), f"a level of column {feature} is out of range")


def _check_sizes(model: Any) -> np.ndarray:
    """Returns bool[rounds, trees, splits]: the splits in use."""
    trees, size = model.trees, model.leaves.shape[2]
    in_use = np.arange(model.max_rounds)[:, None] < model.num_rounds
    _each_tree(in_use | (trees.num_leaves == 0), "an unused round has leaves")
    _each_tree(~in_use | ((trees.num_leaves >= 1) & (trees.num_leaves <= size)), "the number of leaves is out of range")
    leaves = np.arange(size) < trees.num_leaves[..., None]
    splits = leaves[..., 1:]
    for name in (*_PER_SPLIT, *_PER_LEAF):
        if (array := getattr(trees, name)) is not None:
            filled = array.any(-1) if name == "categories" else array != 0
            _each_tree((splits if name in _PER_SPLIT else leaves) | ~filled, f"{name} is not zero past the tree's end")
    _each_tree(trees.leaf_rows >= 0, "a leaf has a negative number of rows")
    return splits


def _check_features(model: Any, splits: np.ndarray) -> None:
    feature = model.trees.feature
    _each_tree((feature >= 0) & (feature < model.num_features), "a split's feature is out of range")
    coded = splits & np.isin(feature, model.schema.categorical, kind="sort")
    _each_tree(~coded | (model.trees.threshold == 0), "a categorical split has a threshold")


def _check_links(trees: Any, splits: np.ndarray) -> None:
    """Every node but the root has one parent, an earlier split; leaves have their numbers; and the depth is right."""
    room = splits.shape[-1]
    number, count = np.arange(room, dtype=np.int32), trees.num_leaves[..., None]
    for child in (trees.left, trees.right):
        _each_tree(~splits | np.where(child < 0, ~child < count, child < count - 1), "a child is out of range")
        _each_tree(~splits | (child < 0) | (child > number), "a child is not later than its parent, as in a cycle")
    # n splits have 2n children, all in range, and there are 2n nodes below the root: so none may repeat.
    children = np.sort(np.concatenate([trees.left, trees.right], -1))
    _each_tree((children[..., 1:] != children[..., :-1]) | (children[..., 1:] == 0), "a node has two parents")

    parent = np.zeros_like(trees.left)
    for child in (trees.left, trees.right):
        round_, tree, split = np.nonzero(child > 0)
        parent[round_, tree, child[round_, tree, split]] = split
    steps, first_leaf = (splits & (number > 0)).astype(np.int32), trees.left
    # Each turn doubles the distance covered: upwards to the root, and leftwards to a leaf.
    for _ in range(room.bit_length()):
        steps, parent = steps + np.take_along_axis(steps, parent, -1), np.take_along_axis(parent, parent, -1)
        first_leaf = _follow(first_leaf, first_leaf)
    _each_tree(trees.depth == np.where(splits, steps + 1, 0).max(-1), "the depth is wrong")
    _each_tree(~splits | (_follow(trees.right, first_leaf) == ~(number + 1)), "the leaves are not numbered in order")


def _follow(node: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Each split's `target`; a leaf stays."""
    return np.where(node > 0, np.take_along_axis(target, np.maximum(node, 0), -1), node)
