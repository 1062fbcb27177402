"""Importing an XGBoost model."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from hessboost_jax._data.schema import Schema, narrow
from hessboost_jax._formats.exchange import building, documents, heads, limits, neutral_tree, sources, ubjson
from hessboost_jax._formats.exchange.documents import Section
from hessboost_jax._formats.exchange.limits import brief, require
from hessboost_jax._formats.exchange.xgboost_labels import OWN_ATTRIBUTE, read_labels
from hessboost_jax._model.model import Model
from hessboost_jax._model.validate import MAX_TREE_LEAVES
from hessboost_jax._numerics import keys
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._objectives.noise import NOISES
from hessboost_jax._typing import PathLike

_NEWEST_MAJOR = 3
_DELETED = 2**31 - 1
"""The feature of a node that pruning has freed."""
_LEAST_PROBABILITY = np.float32(1e-6)


def from_xgboost(path: PathLike | bytes | bytearray | sources.XGBoostModel, *, missing: float | None = None) -> Model:
    """A model that predicts as an XGBoost model does. XGBoost need not be installed.

    Args:
        path: A JSON or UBJSON file of `save_model`, its content, a `Booster`, or a fitted estimator such as
            `XGBClassifier`. An estimator also gives its `missing` value, and only the rounds up to its best one.
        missing: The value that XGBoost was told to read as missing, which a file does not keep. Give 0 for a model
            that was trained on a sparse matrix, whose absent entries XGBoost reads as missing.

    Returns:
        A `Model`, for `predict`, `shap_values`, `save` or continued training.

    Raises:
        ValueError: If the file is damaged, beyond a limit, or of a kind that a `Model` cannot hold.

    Examples:
        >>> import xgboost
        >>> booster = xgboost.train({"objective": "reg:absoluteerror"}, xgboost.DMatrix(X, y), 5)
        >>> imported = hb.from_xgboost(booster)
        >>> imported.head.objective, int(imported.num_rounds)
        ('regression_l1', 5)
    """
    with sources.prefixed(f"Cannot import {sources.describe(path)}"):
        source: Any = path
        if hasattr(source, "get_booster"):
            estimator = source
            source, missing = estimator.get_booster(), estimator.missing if missing is None else missing
            if hasattr(source, "best_iteration") and estimator.booster != "gblinear":
                source = source[: source.best_iteration + 1]
        content = source.save_raw("ubj") if hasattr(source, "save_raw") else source
        return _model(_document(sources.read(content, "XGBoost")), sources.missing_value(missing))


def _document(content: bytes) -> Section:
    if ubjson.is_ubjson(content):
        return Section(ubjson.parse(content), "the file")
    require(
        b"{" in content[:4096] and not content.startswith((b"binf", b"bs64", b"CONFIG")),
        "it is neither JSON nor UBJSON. For XGBoost's old binary format, load it there and save it as .json",
    )
    document = documents.parse_json(sources.decode(content))
    require(not isinstance(document, list), "it is a list, as from dump_model, but must be a file of save_model")
    return Section(document, "the file")


def _model(document: Section, missing: float | None) -> Model:
    document = document.section("Model") if "Model" in document else document
    learner, version = document.section("learner"), tuple(document.integers("version", 3).tolist())
    require(
        1 <= version[0] <= _NEWEST_MAJOR, f"it is from XGBoost {version[0]}, but only 1 to {_NEWEST_MAJOR} are known"
    )
    settings = learner.section("learner_model_param")
    features = settings.count("num_feature", 1, limits.FEATURES)
    classes, targets = (settings.count(key, 0, limits.OUTPUTS, 1) for key in ("num_class", "num_target"))
    require(min(classes, targets) <= 1, "it has both several classes and several targets")
    head = _head(learner.section("objective"), max(1, classes, targets), version)
    model, weights = _booster(learner.section("gradient_booster"))
    trees = _in_rounds(model, weights, features, head.outputs)
    names, types = learner.texts("feature_names"), learner.texts("feature_types")
    require({len(names), len(types)} <= {0, features}, f"its feature names or types are not {features:,}")
    attributes = Section(learner.get("attributes", {}), "attributes")
    labels = read_labels(model, features, whole_text=version >= (3, 4) or OWN_ATTRIBUTE in attributes)
    categorical = {feature for feature, kind in enumerate(types) if kind == "c"} | set(labels)
    categorical.update(int(tree.feature[split]) for tree in trees for split in tree.codes)
    schema = Schema(features, tuple(sorted(categorical)), missing, names=tuple(names) or None, rules="xgboost")
    # The file does not keep the learning rate apart from the leaves.
    rates = np.ones(sum(tree.values.shape[1] for tree in trees) // head.outputs)
    base = _base(settings, learner.section("objective").text("name"), head, version)
    result = building.build(trees, schema, labels, head, base, rates)
    _warn_of_best_round(attributes, model, len(rates))
    return result


def _numbers(section: Section, key: str) -> np.ndarray:
    """float32 values from a number, a list, or text such as "5E-1" and "[1E-1,9E-1]"."""
    value = section.get(key)
    if isinstance(value, str):
        try:
            value = [float(word) for word in value.strip("[]() ").split(",")]
        except ValueError:
            raise ValueError(f"{key} is {brief(value)}, which is not a number or a list of numbers.") from None
    return Section({key: value if isinstance(value, list | np.ndarray) else [value]}, section.name).floats(key)


def _head(objective: Section, outputs: int, version: tuple[int, ...]) -> OutputSpec:
    quantiles = []
    section, key = heads.xgboost_levels_key(objective.text("name")) or (None, "")
    if section is not None and section in objective:
        # Through text, so that the float32 nearest to 0.1 becomes 0.1.
        quantiles = [float(str(level)) for level in _numbers(objective.section(section), key)]
    quantiles = quantiles if all(0 < level < 1 for level in quantiles) else []
    head = heads.from_xgboost(objective.text("name"), outputs, quantiles, version)
    if head.objective != "aft" or "aft_loss_param" not in objective:
        return head
    distribution = objective.section("aft_loss_param").get("aft_loss_distribution", head.distribution)
    require(distribution in tuple(NOISES), f"its aft_loss_distribution is {brief(distribution)}, which is not known")
    return dataclasses.replace(head, distribution=distribution)


def _base(settings: Section, objective: str, head: OutputSpec, version: tuple[int, ...]) -> np.ndarray:
    """The starting margins. `base_score` is a prediction, except under softmax."""
    score = _numbers(settings, "base_score")
    require(len(score) in (1, head.outputs), f"base_score has {len(score)} values for {head.outputs} outputs")
    margin = score
    with np.errstate(all="ignore"):
        # Up to 1.3.0, binary:logitraw read base_score as a probability, although it predicts margins.
        if head.link == "sigmoid" or (objective == "binary:logitraw" and version <= (1, 3, 0)):
            require(np.all((score >= 0) & (score <= 1)), "base_score is not a probability")
            clipped = np.clip(score, _LEAST_PROBABILITY, np.float32(1) - _LEAST_PROBABILITY)
            score = clipped if version >= (3, 2) else np.where((score == 0) | (score == 1), clipped, score)
            margin = -np.log((np.float32(1) / score - np.float32(1)).astype(np.float64))
        elif head.link == "exp":
            margin = np.log(score.astype(np.float64))
    require(np.isfinite(margin).all(), f"base_score is {brief(score.tolist())}, which gives no finite margin")
    return np.broadcast_to(margin, head.outputs).copy()


def _booster(booster: Section) -> tuple[Section, np.ndarray | None]:
    """The section with the trees, and DART's weight of each."""
    kind = booster.text("name")
    require(kind in ("gbtree", "dart"), f"its booster is {brief(kind)}, but only trees can be imported")
    model = (booster.section("gbtree") if kind == "dart" else booster).section("model")
    for holder in (booster, model):
        if "weight_drop" in holder:
            return model, holder.floats("weight_drop")
    require(kind == "gbtree", "it is a DART model without weight_drop")
    return model, None


def _in_rounds(model: Section, weights: np.ndarray | None, features: int, outputs: int) -> list[neutral_tree.Tree]:
    """The trees, with each output's r-th in round r."""
    sections = model.sections("trees", "tree")
    count = model.section("gbtree_model_param").count("num_trees", 0, 2**31)
    require(count == len(sections), f"it has {len(sections):,} trees, but num_trees is {count:,}")
    require(weights is None or len(weights) == count, "weight_drop does not have one weight for each tree")
    require([each.count("id", 0, count) for each in sections] == list(range(count)), "its trees are not in order")
    trees = [_tree(section, features) for section in sections]
    if weights is not None:
        with np.errstate(all="ignore"):
            trees = [tree._replace(values=tree.values * weight) for tree, weight in zip(trees, weights, strict=True)]
    widths = {tree.values.shape[1] for tree in trees}
    require(widths <= {1} or widths == {outputs}, f"its leaves do not all hold one value, or all {outputs}")
    per_round, output = outputs // max(widths, default=1), model.integers("tree_info", count)
    require(
        count % per_round == 0 and np.array_equal(np.sort(output), np.repeat(np.arange(per_round), count // per_round)),
        "tree_info does not give each output the same number of trees",
    )
    return [trees[number] for number in np.argsort(output, kind="stable").reshape(per_round, -1).T.ravel()]


def _tree(tree: Section, features: int) -> neutral_tree.Tree:
    shape = Section(tree.get("tree_param"), f"the tree_param of {tree.name}")
    count = shape.count("num_nodes", 1, 2 * MAX_TREE_LEAVES)
    width = max(1, shape.count("size_leaf_vector", 0, limits.OUTPUTS, 1))
    left, right, feature, missing_left = (
        tree.integers(key, count) for key in ("left_children", "right_children", "split_indices", "default_left")
    )
    condition, kind = tree.floats("split_conditions", count), tree.integers("split_type", count, optional=True)
    alive = (feature != _DELETED) | (np.arange(count) == 0)
    splits, leaves = np.flatnonzero(alive & (left != -1)), np.flatnonzero(alive & (left == -1))
    # XGBoost numbers children as it makes them. The root comes first in any case.
    splits = splits[np.argsort(np.where(splits == 0, -1, left[splits]), kind="stable")]
    children = np.stack([left[splits], right[splits]])
    with sources.prefixed(tree.name):
        require(np.all((children >= 0) & (children < count)) and alive[children].all(), "a child is out of range")
        require(children.all(), "the root is its own descendant, in a cycle")
        require(len(leaves) == len(splits) + 1 and (left[0] != -1 or not len(splits)), "its nodes are not one tree")
        require(np.all((feature[splits] >= 0) & (feature[splits] < features)), "a split's feature is out of range")
        require(np.isin([kind[splits], missing_left[splits]], (0, 1)).all(), "a split's type or side is not 0 or 1")
        require(not np.any(np.isnan(condition[splits]) & (kind[splits] == 0)), "a threshold is NaN")
    number = np.zeros(count, np.int64)
    number[splits], number[leaves] = np.arange(len(splits)), ~np.arange(len(leaves))
    threshold = np.where(kind[splits] == 0, keys.to_keys(condition[splits]), 1) - 1
    return neutral_tree.Tree(
        feature=feature[splits],
        threshold=threshold,
        missing_left=missing_left[splits] == 1,
        left=number[children[0]],
        right=number[children[1]],
        gain=tree.floats("loss_changes", count, optional=True)[splits],
        codes=_sets(tree, splits, kind),
        others_left=np.ones(len(splits), bool),
        values=condition[leaves, None] if width == 1 else _vector_leaves(tree, leaves, right, width),
        rows=np.zeros(len(leaves), np.int64),
        hessian=narrow(tree.floats("sum_hessian", count, optional=True)[leaves] / width),
    )


def _vector_leaves(tree: Section, leaves: np.ndarray, right: np.ndarray, width: int) -> np.ndarray:
    """Since 3.2 a leaf's right child is its row of `leaf_weights`. Before, each node had a row of `base_weights`."""
    if "leaf_weights" not in tree:
        return tree.floats("base_weights", len(right) * width).reshape(-1, width)[leaves]
    values = tree.floats("leaf_weights", len(leaves) * width).reshape(-1, width)
    require(np.all((right[leaves] >= 0) & (right[leaves] < len(values))), f"{tree.name}: a leaf is out of range")
    return values[right[leaves]]


def _sets(tree: Section, splits: np.ndarray, kind: np.ndarray) -> dict[int, np.ndarray]:
    """The codes that go right, for each categorical split by its place in `splits`."""
    nodes, codes = (tree.integers(key, optional=True) for key in ("categories_nodes", "categories"))
    starts, sizes = (
        tree.integers(key, len(nodes), optional=True) for key in ("categories_segments", "categories_sizes")
    )
    require(
        np.all((sizes >= 0) & (sizes <= len(codes)))
        and np.array_equal(starts, np.cumsum(sizes) - sizes)
        and sizes.sum() == len(codes),
        f"{tree.name}: the segments of its categories are out of range",
    )
    sets = {node: codes[start : start + size] for node, start, size in zip(nodes.tolist(), starts, sizes, strict=True)}
    coded = np.flatnonzero(kind[splits]).tolist()
    require(all(splits[split] in sets for split in coded), f"{tree.name}: a categorical split has no categories")
    return {split: np.unique(sets[splits[split]]) for split in coded}


def _warn_of_best_round(attributes: Section, model: Section, rounds: int) -> None:
    """An estimator's file holds more rounds than the estimator predicts with, if it stopped early."""
    if "scikit_learn" in attributes and "best_iteration" in attributes:
        parallel = model.section("gbtree_model_param").count("num_parallel_tree", 1, 2**31, 1)
        best = (attributes.count("best_iteration", 0, 2**31) + 1) * parallel
        if best < rounds:
            warnings.warn(
                f"This model has all {rounds} rounds of the file, as a Booster would. The estimator that saved it "
                f"stopped early: to predict as that does, pass rounds={best}, or import the estimator itself.",
                stacklevel=4,
            )
