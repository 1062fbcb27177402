"""Warm start with other bins: one key space that holds the model's splits and every split of the bins."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data import level_types, wide
from hessboost_jax._data.bins import Bins
from hessboost_jax._data.frames import label_positions, number_labels, title
from hessboost_jax._data.schema import Schema, level_numbers, narrow, to_pairs
from hessboost_jax._model.model import Model, check_single
from hessboost_jax._numerics import keys
from hessboost_jax._numerics.pytrees import is_traced, pytree
from hessboost_jax._programs.program import program, to_device
from hessboost_jax._settings import checks


@pytree
class Lookup:
    """Bins in the terms of a model.

    Attributes:
        edges: int32, as `Bins.edges`: each bin's highest key in the model's key space.
        level_of_bin: int32[categorical features, bins], or None: each bin's level number in the model, from 1. It is 0
            for bin 0 and for padding.
        bin_of_level: int32[categorical features, level numbers], or None: the reverse, 0 where the bins lack a level.
    """

    edges: Array
    level_of_bin: Array | None
    bin_of_level: Array | None


def adopt(model: Model, bins: Bins) -> tuple[Model, Lookup]:
    """`model` with tables and levels that can also express every split of `bins`, and the bins in its terms.

    Predictions do not change. Only a column that turns wide reads anything anew: its levels and the named missing
    value are then matched at full width, where float32 took in their neighbours too.
    """
    check_single(model)
    checks.instance("bins", bins, Bins)
    _refuse_other_columns(model.schema, bins.schema)
    edges, levels = bins.edges, bins.levels
    if model.schema.names is None and bins.schema.names is not None:
        model = model.replace(schema=dataclasses.replace(model.schema, names=bins.schema.names))
    if model.schema != dataclasses.replace(bins.schema, names=model.schema.names, rules=model.schema.rules):
        model, edges, levels = _unite_tables(model, bins)
    if model.levels is None or levels is None:
        return model, look_up(edges, None, None)
    united = _unite_levels(model.levels, levels)
    if united is not model.levels:
        slots = np.zeros(model.num_features, np.int32)
        slots[list(model.schema.categorical)] = np.arange(len(united))
        categories = _move_bits(model.trees.categories, model.trees.feature, slots, model.levels, united)
        model = model.replace(trees=model.trees.replace(categories=categories), levels=united)
    return model, look_up(edges, levels, united)


def look_up(edges: Array, levels: Array | None, model_levels: Array | None) -> Lookup:
    """The `Lookup` of bins whose edges and levels are in a model's key space already."""
    if levels is None or model_levels is None:
        return Lookup(edges=edges, level_of_bin=None, bin_of_level=None)
    return Lookup(edges=edges, level_of_bin=_numbers(levels, model_levels), bin_of_level=_numbers(model_levels, levels))


def _refuse_other_columns(ours: Schema, theirs: Schema) -> None:
    for feature, (ours_name, theirs_name) in enumerate(zip(ours.names or (), theirs.names or (), strict=False)):
        if ours_name not in (theirs_name, theirs_name.replace(" ", "_")):
            raise ValueError(
                f"Column {feature} is {ours_name!r} in the model, but {theirs_name!r} in the data. Give fit_bins the "
                "columns of model.feature_names, in that order."
            )
    for name, old, new in (
        ("number of features", ours.num_features, theirs.num_features),
        ("categorical features", list(ours.categorical), list(theirs.categorical)),
        ("missing value", ours.missing, theirs.missing),
        ("columns of times", dict(ours.times), dict(theirs.times)),
    ):
        if old != new:
            raise ValueError(
                f"The model and the data differ in the {name}: {old} in the model, {new} in the data. To go on from a "
                "model, give the data the same columns, categorical and missing."
            )


def _unite_tables(model: Model, bins: Bins) -> tuple[Model, Array, Array | None]:
    """The model, and the bins' edges and levels, with keys in the union of both sides' tables."""
    trees, ours, theirs = model.trees, model.schema, bins.schema
    if is_traced(trees, model.levels, bins):
        raise TypeError(
            "The model and the data have different wide columns or named levels, which only the host can unite. Call "
            "init outside jit and vmap, or close over the model and the data."
        )
    features, thresholds, edges = np.asarray(trees.feature), np.array(trees.threshold), np.array(bins.edges)
    in_use = np.arange(features.shape[-1]) < np.asarray(trees.num_leaves)[..., None] - 1
    old_levels, new_levels = (np.array([] if levels is None else levels) for levels in (model.levels, bins.levels))
    tables, labels = {}, {}
    for feature in sorted({*ours.labels, *theirs.labels}):
        row = ours.categorical.index(feature)
        labels[feature] = _unite_labels(feature, (ours, theirs), (old_levels[row], new_levels[row]))
    for feature in sorted({*ours.tables, *theirs.tables} - labels.keys()):
        sides = ours.tables.get(feature), theirs.tables.get(feature)
        if feature in ours.categorical:
            row = ours.categorical.index(feature)
            _refuse_blurred(feature, sides, (old_levels[row], new_levels[row]), ours.missing)
            tables[feature], (old_levels[row], new_levels[row]) = wide.unite(
                sides, (old_levels[row], new_levels[row]), categorical=True
            )
        else:
            splits = in_use & (features == feature)
            _refuse_blurred(feature, sides, None, ours.missing)
            tables[feature], (thresholds[splits], edges[feature]) = wide.unite(
                sides, (thresholds[splits], edges[feature]), categorical=False
            )
    lenient = tuple(feature for feature in ours.lenient if feature not in theirs.tables)
    model = model.replace(
        trees=trees.replace(threshold=to_device(thresholds)),
        levels=to_device(old_levels) if ours.categorical else None,
        schema=dataclasses.replace(ours, tables=tables, labels=labels, lenient=lenient),
    )
    return model, to_device(edges), to_device(new_levels) if ours.categorical else None


def _unite_labels(
    feature: int, schemas: tuple[Schema, Schema], levels: tuple[np.ndarray, np.ndarray]
) -> tuple[Any, ...]:
    """The labels of both sides. Each side's `levels` become their keys, in place. A side without labels has numbers."""
    used = []
    for schema, row in zip(schemas, levels, strict=True):
        own = row[row != keys.BEYOND]
        if feature in schema.labels:
            used.append(tuple(schema.labels[feature][key] for key in own))
        elif feature in schema.tables:
            used.append(tuple(int(pair.real) + int(pair.imag) for pair in to_pairs(schema.tables[feature])[own]))
        else:
            used.append(number_labels(keys.from_keys(own)))
    union = {*schemas[0].labels.get(feature, ()), *used[0], *used[1]}
    if len({isinstance(label, str) for label in union}) > 1:
        raise TypeError(
            f"{title(schemas[0].names, feature)} holds text in one of the model and the data, and numbers in the other."
        )
    level_types.refuse_mixed_types(title(schemas[0].names, feature), *used)
    labels = tuple(sorted(union))
    for row, own_labels in zip(levels, used, strict=True):
        row[: len(own_labels)] = label_positions(labels, own_labels)
    return labels


def _refuse_blurred(
    feature: int, tables: tuple[np.ndarray | None, ...], levels: tuple[np.ndarray, ...] | None, missing: float | None
) -> None:
    """Raises if the wide side tells apart what the other side matches as one level, or as the missing value."""
    for side, table in enumerate(tables):
        if table is None or tables[1 - side] is not None:
            continue
        pairs = to_pairs(table)
        rounded = narrow(pairs.real)
        blurred = np.zeros(len(table), bool) if missing is None else rounded == narrow(np.array(missing, np.float64))
        if levels is not None:
            blurred |= np.isin(keys.to_keys(rounded), levels[1 - side]) & (pairs != rounded)
        if blurred.any():
            names = ("model", "data")
            raise ValueError(
                f"Column {feature} is wide in the {names[side]}, which tells apart values near "
                f"{rounded[blurred][0]}; the {names[1 - side]} reads them all as one level or as missing. Pass the "
                "column in the type that the model was trained on, or train a new model."
            )


def _unite_levels(old: Array, new: Array) -> Array:
    """Each feature's levels on either side. It is `old` itself when nothing is new.

    Traced levels keep the shape of `old`, so that a model can be the carry of a loop, unless `new` alone is wider. If
    they do not fit, the result equals `old`, and `lacks_levels` tells.
    """
    if old is new:
        return old
    if is_traced(old, new):
        # A union of fixed shape: sort, turn repeats into padding, and sort the padding to the end.
        both = jnp.sort(jnp.concatenate([old, jnp.full((len(old), 1), keys.BEYOND), new], 1))
        both = jnp.sort(
            jnp.concatenate([both[:, :1], jnp.where(both[:, 1:] == both[:, :-1], keys.BEYOND, both[:, 1:])], 1)
        )
        width = old.shape[1]
        return both if new.shape[1] > width else jnp.where((both[:, width] == keys.BEYOND).all(), both[:, :width], old)
    rows = [np.setdiff1d(row, keys.BEYOND) for row in np.concatenate([old, new], 1)]
    # With bit 0 for unseen levels, the width fills whole 32-bit words.
    width = max(old.shape[1], *(len(row) | 31 for row in rows))
    united = np.stack([np.pad(row, (0, width - len(row)), constant_values=keys.BEYOND) for row in rows])
    return old if np.array_equal(united, old) else to_device(united)


def lacks_levels(lookup: Lookup, bins: Bins) -> Array | bool:
    """Whether `adopt` found no room for some level of `bins`."""
    if lookup.level_of_bin is None or bins.levels is None:
        return False
    return ((lookup.level_of_bin[:, 1:] == 0) & (bins.levels != keys.BEYOND)).any()


def real_levels(levels: Array) -> Array:
    """bool[categorical features, level numbers]: which are not padding."""
    return jnp.pad(levels != keys.BEYOND, ((0, 0), (1, 0)), constant_values=True)


@program()
def _numbers(levels: Array, within: Array) -> Array:
    """For each level number of `levels`, from 0, that level's number in `within`; 0 if it is not there."""
    found = jnp.where(levels == keys.BEYOND, 0, level_numbers(within, levels.T).T)
    return jnp.pad(found, ((0, 0), (1, 0)))


@program()
def _move_bits(categories: Array, feature: Array, slots: Array, old: Array, united: Array) -> Array:
    """Bit sets over the `united` levels. A level that `old` lacks takes bit 0, and padding is clear."""
    sources = _numbers(united, old).reshape(len(united), -1, 32)
    real = real_levels(united).reshape(sources.shape)
    slot = slots[feature]

    def move(bit: Array, moved: Array) -> Array:
        source = sources[:, :, bit][slot]
        value = (jnp.take_along_axis(categories, source >> 5, -1) >> (source & 31)) & 1
        return moved | (jnp.where(real[:, :, bit][slot], value, 0) << bit)

    return lax.fori_loop(np.int32(0), np.int32(32), move, jnp.zeros((*feature.shape, sources.shape[1]), jnp.int32))
