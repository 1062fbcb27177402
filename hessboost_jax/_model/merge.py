"""Warm start with other bins: one key space that holds the model's splits and every split of the bins."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.bins import Bins, with_padded_edges
from hessboost_jax._data.schema import Schema, level_numbers
from hessboost_jax._model.key_space import Keys, unite_keys
from hessboost_jax._model.model import Model, check_single
from hessboost_jax._numerics import keys
from hessboost_jax._numerics.pytrees import Replaceable, is_traced, pytree
from hessboost_jax._programs.program import program, to_device
from hessboost_jax._settings import checks


@pytree
class Lookup(Replaceable):
    """Bins in the terms of a model.

    Attributes:
        edges: int32, as `Bins.edges`: each bin's highest key in the model's key space.
        level_of_bin: int32[categorical features, bins], or None: each bin's level number in the model, from 1. It is 0
            for bin 0 and for padding.
        bin_of_level: int32[categorical features, level numbers], or None: the reverse, 0 where the bins lack a level.
        source: In a state, checksums of the bins and the model that this was made for.
    """

    edges: Array
    level_of_bin: Array | None
    bin_of_level: Array | None
    source: Array | None = None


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
        model, edges, levels = _unite_tables(model, with_padded_edges(bins))
    if model.levels is None or levels is None:
        return model, look_up(edges, None, None)
    united = _unite_levels(model.levels, levels)
    if united is not model.levels:
        slots = level_slots(model.schema)
        categories = move_bits(model.trees.categories, model.trees.feature, slots, model.levels, united)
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
    if is_traced(model.trees, model.levels, bins):
        raise TypeError(
            "The model and the data have different wide columns or named levels, which only the host can unite. Call "
            "init outside jit and vmap, or close over the model and the data."
        )
    columns = np.indices(bins.edges.shape)[0]
    ours, theirs = (
        Keys.of_model("the model", model),
        Keys.copied("the data", bins.schema, columns, bins.edges, bins.levels),
    )
    model = ours.put_into(model, unite_keys([ours, theirs]))
    return model, to_device(theirs.thresholds), None if bins.levels is None else to_device(theirs.levels)


def _unite_levels(old: Array, new: Array) -> Array:
    """Each feature's levels on either side. It is `old` itself when nothing is new.

    Traced levels keep the shape of `old`, so that a model can be the carry of a loop, unless `new` alone is wider. If
    they do not fit, the result equals `old`, and `lacks_levels` tells.
    """
    if old is new:
        return old
    both, width = union_of_levels([old, new]), old.shape[1]
    if is_traced(both):
        return both if new.shape[1] > width else jnp.where((both[:, width] == keys.BEYOND).all(), both[:, :width], old)
    return old if np.array_equal(both, old) else to_device(both)


def union_of_levels(levels: Sequence[Any]) -> Any:
    """Each feature's levels in any of these arrays. If traced, it has room for all of them to differ."""
    if is_traced(levels):
        # A union of fixed shape: sort, turn repeats into padding, and sort the padding to the end.
        spare = jnp.full((len(levels[0]), len(levels) - 1), keys.BEYOND)
        every = jnp.sort(jnp.concatenate([*levels, spare], 1))
        distinct = jnp.where(every[:, 1:] == every[:, :-1], keys.BEYOND, every[:, 1:])
        return jnp.sort(jnp.concatenate([every[:, :1], distinct], 1))
    rows = [np.setdiff1d(row, keys.BEYOND) for row in np.concatenate(levels, 1)]
    # With bit 0 for unseen levels, the width fills whole 32-bit words.
    width = max(levels[0].shape[1], *(len(row) | 31 for row in rows))
    return np.stack([np.pad(row, (0, width - len(row)), constant_values=keys.BEYOND) for row in rows])


def level_slots(schema: Schema) -> np.ndarray:
    """int32[features]: each categorical feature's row in `Model.levels`; 0 for a numeric one."""
    slots = np.zeros(schema.num_features, np.int32)
    slots[list(schema.categorical)] = np.arange(len(schema.categorical))
    return slots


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
def move_bits(categories: Array, feature: Array, slots: Array, old: Array, united: Array) -> Array:
    """Bit sets over the `united` levels. A level that `old` lacks takes bit 0, and padding is clear."""
    sources = _numbers(united, old).reshape(len(united), -1, 32)
    real = real_levels(united).reshape(sources.shape)
    slot = slots[feature]

    def move(bit: Array, moved: Array) -> Array:
        source = sources[:, :, bit][slot]
        value = (jnp.take_along_axis(categories, source >> 5, -1) >> (source & 31)) & 1
        return moved | (jnp.where(real[:, :, bit][slot], value, 0) << bit)

    return lax.fori_loop(np.int32(0), np.int32(32), move, jnp.zeros((*feature.shape, sources.shape[1]), jnp.int32))
