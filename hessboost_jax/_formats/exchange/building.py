"""A model from imported trees."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hessboost_jax._data.schema import Schema, narrow
from hessboost_jax._formats.exchange import limits, neutral_tree, sources
from hessboost_jax._formats.exchange.limits import require
from hessboost_jax._model.model import Model, Trees
from hessboost_jax._model.validate import MAX_TREE_LEAVES, validate
from hessboost_jax._numerics import keys
from hessboost_jax._objectives.links import OutputSpec

_PER_SPLIT = ("feature", "threshold", "missing_left", "left", "right", "gain")


def build(
    trees: Sequence[neutral_tree.Tree],
    schema: Schema,
    labels: Mapping[int, Sequence[Any]],
    head: OutputSpec,
    base: np.ndarray,
    rates: np.ndarray,
    *,
    averaged: bool = False,
) -> Model:
    """A checked model on the device.

    Args:
        trees: Round after round, each in the order of the outputs. Their features are in range.
        schema: Without labels.
        labels: For each column with named levels, the name of each code.
        head: The outputs and the link.
        base: [outputs].
        rates: [rounds].
        averaged: As in `Model`.
    """
    _refuse_mixed_columns(trees, schema)
    ordered = {feature: _sorted_labels(feature, names) for feature, names in labels.items()}
    schema = dataclasses.replace(schema, labels={feature: names for feature, (names, _) in ordered.items()})
    places = {feature: place for feature, (_, place) in ordered.items()}
    trees = [_with_level_keys(tree, places) for tree in trees]
    levels = _levels(trees, schema)
    words = max((len(row) // 32 + 1 for row in levels.values()), default=0)
    values = trees[0].values.shape[1] if trees else 1
    size = limits.within("a tree's number of leaves", max([2, *(len(t.values) for t in trees)]), 2, MAX_TREE_LEAVES)
    widest = max((len(schema.tables[feature]) for feature in schema.lenient), default=0)
    cells = len(trees) * size * (8 + values + words) + 32 * words * len(levels) + widest * len(schema.lenient)
    require(
        cells <= limits.CELLS,
        f"with room for {size:,} leaves in each of {len(trees):,} trees, it needs {4 * cells:,} bytes, which is beyond "
        f"the limit of {4 * limits.CELLS:,}",
    )
    arrays = _stack(trees, levels, size, values, words)
    shape = (len(rates), head.outputs // values)
    arrays = {name: array.reshape(*shape, *array.shape[1:]) for name, array in arrays.items()}
    table: Any = np.full((len(levels), max(0, 32 * words - 1)), keys.BEYOND)
    for row, known in zip(table, levels.values(), strict=True):
        row[: len(known)] = known
    model = Model(
        leaves=arrays.pop("leaves"),
        trees=Trees(categories=arrays.pop("categories", None), **arrays),
        rates=_bits(rates),
        base=_bits(base),
        levels=table if levels else None,
        num_rounds=jax.device_put(np.int32(len(rates))),
        schema=schema,
        head=head,
        averaged=averaged,
    )
    validate(model)
    return jax.device_put(model)


def _bits(values: np.ndarray) -> Any:
    return narrow(values).view(np.int32)


def _refuse_mixed_columns(trees: Sequence[neutral_tree.Tree], schema: Schema) -> None:
    if trees:
        feature, coded = (np.concatenate([getattr(t, name) for t in trees]) for name in ("feature", "is_categorical"))
        for column in feature[np.isin(feature, schema.categorical, kind="sort") != coded][:1]:
            raise ValueError(f"column {column} is used both as a number and as a category.")


def _sorted_labels(feature: int, names: Sequence[Any]) -> tuple[tuple[Any, ...], np.ndarray]:
    """The labels in the schema's order, and each code's place there."""
    names = [int(name) if isinstance(name, bool) else name for name in names]
    numbers = all(type(name) is int or (type(name) is float and math.isfinite(name)) for name in names)
    require(
        numbers or all(type(name) is str for name in names),
        f"the categories of column {feature} are not all text or all finite numbers",
    )
    require(len(set(names)) == len(names), f"column {feature} has a category twice")
    order = sorted(range(len(names)), key=names.__getitem__)
    return tuple(names[code] for code in order), np.argsort(order).astype(np.int32)


def _with_level_keys(tree: neutral_tree.Tree, places: Mapping[int, np.ndarray]) -> neutral_tree.Tree:
    """`tree` with each code as the key that the schema gives its level."""
    result = {}
    for split, codes in tree.codes.items():
        feature = int(tree.feature[split])
        stop = len(places[feature]) if feature in places else limits.CODES
        require(
            np.all((codes >= 0) & (codes < stop)), f"a category code of column {feature} is not from 0 to {stop - 1:,}"
        )
        result[split] = places[feature][codes] if feature in places else keys.to_keys(codes.astype(np.float32))
    return tree._replace(codes=result)


def _levels(trees: Sequence[neutral_tree.Tree], schema: Schema) -> dict[int, np.ndarray]:
    """The sorted keys of the levels that some split names, for each categorical column."""
    named: dict[int, list[np.ndarray]] = {feature: [np.zeros(0, np.int32)] for feature in schema.categorical}
    for tree in trees:
        for split, codes in tree.codes.items():
            named[int(tree.feature[split])].append(codes)
    return {feature: np.unique(np.concatenate(parts)) for feature, parts in named.items()}


def _stack(
    trees: Sequence[neutral_tree.Tree], levels: Mapping[int, np.ndarray], size: int, values: int, words: int
) -> dict[str, Any]:
    """The arrays of `Trees`, and the leaves, with one leading axis."""
    tails: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(_PER_SPLIT, (size - 1,)),
        **dict.fromkeys(("leaf_rows", "leaf_hessian"), (size,)),
        **dict.fromkeys(("num_leaves", "depth"), ()),
        **({"categories": (size - 1, words)} if words else {}),
        "leaves": (size, values),
    }
    dtypes = {"missing_left": bool, "leaves": np.float32}
    arrays = {name: np.zeros((len(trees), *tail), dtypes.get(name, np.int32)) for name, tail in tails.items()}
    for number, given in enumerate(trees):
        with sources.prefixed(f"tree {number}"):
            tree, arrays["depth"][number] = neutral_tree.renumbered(given)
            require(np.all((tree.rows >= 0) & (tree.rows < 2**31)), "a leaf's number of rows is out of range")
            require(np.isfinite(narrow(tree.hessian)).all(), "a leaf's sum of Hessians is not finite")
        arrays["num_leaves"][number] = len(tree.values)
        parts = {name: getattr(tree, name) for name in _PER_SPLIT} | {
            "threshold": np.where(tree.is_categorical, 0, tree.threshold),
            "gain": _bits(np.nan_to_num(narrow(tree.gain))),
            "leaves": narrow(tree.values),
            "leaf_rows": tree.rows,
            "leaf_hessian": _bits(tree.hessian),
        }
        for name, part in parts.items():
            arrays[name][number, : len(part)] = part
        for split, codes in tree.codes.items():
            known = levels[int(tree.feature[split])]
            bits = np.zeros(32 * (len(known) // 32 + 1), bool)
            bits[1 + np.searchsorted(known, codes)] = True
            bits[: 1 + len(known)] ^= tree.others_left[split]
            arrays["categories"][number, split, : len(bits) // 32] = np.packbits(bits, bitorder="little").view("<i4")
    return arrays
