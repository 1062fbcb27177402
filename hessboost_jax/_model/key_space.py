"""One key space for models and bins whose wide columns or named levels differ. It is made on the host."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hessboost_jax._data import level_types, wide
from hessboost_jax._data.frames import label_positions, number_labels, title
from hessboost_jax._data.schema import Schema, narrow, to_pairs
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import keys
from hessboost_jax._programs.program import to_device


class Keys(NamedTuple):
    """The keys that one side holds, in arrays that `unite_keys` may overwrite.

    Attributes:
        name: The side, for a message.
        features: The column of each threshold; -1 for one that is not in use.
        thresholds: A model's thresholds, or the edges of bins.
        levels: As `Model.levels`; empty without categorical columns.
    """

    name: str
    schema: Schema
    features: np.ndarray
    thresholds: np.ndarray
    levels: np.ndarray

    @staticmethod
    def copied(name: str, schema: Schema, features: np.ndarray, thresholds: Any, levels: Any) -> "Keys":
        return Keys(name, schema, features, np.array(thresholds), np.array([] if levels is None else levels))

    @staticmethod
    def of_model(name: str, model: Model) -> "Keys":
        features = np.asarray(model.trees.feature)
        in_use = np.arange(features.shape[-1]) < np.asarray(model.trees.num_leaves)[..., None] - 1
        return Keys.copied(name, model.schema, np.where(in_use, features, -1), model.trees.threshold, model.levels)

    def put_into(self, model: Model, schema: Schema) -> Model:
        """The model that these keys came from, in the terms of the united `schema`."""
        return model.replace(
            trees=model.trees.replace(threshold=to_device(self.thresholds)),
            levels=None if model.levels is None else to_device(self.levels),
            schema=schema,
        )

    def levels_of(self, feature: int) -> np.ndarray:
        """A view of one categorical column's levels."""
        return self.levels[self.schema.categorical.index(feature)]


def unite_keys(sides: Sequence[Keys]) -> Schema:
    """The first side's schema with the tables and labels of all. Each side's keys become its keys, in place.

    The sides have the same columns.
    """
    schemas = [side.schema for side in sides]
    labelled = sorted({feature for schema in schemas for feature in schema.labels})
    labels = {feature: _unite_labels(feature, sides) for feature in labelled}
    tabled = sorted({feature for schema in schemas for feature in schema.tables} - labels.keys())
    tables = {feature: _unite_table(feature, sides) for feature in tabled}
    lenient = tuple(feature for feature in tables if not any(feature in schema.strict for schema in schemas))
    return dataclasses.replace(schemas[0], tables=tables, labels=labels, lenient=lenient)


def _unite_table(feature: int, sides: Sequence[Keys]) -> np.ndarray:
    for precise, rounding in itertools.permutations(sides, 2):
        if feature in precise.schema.tables and feature not in rounding.schema.tables:
            _refuse_blurred(feature, precise, rounding)
    categorical = feature in sides[0].schema.categorical
    places = [
        (side.levels_of(feature), ...) if categorical else (side.thresholds, side.features == feature) for side in sides
    ]
    tables = [side.schema.tables.get(feature) for side in sides]
    table, moved = wide.unite(tables, [array[where] for array, where in places], categorical=categorical)
    for (array, where), new in zip(places, moved, strict=True):
        array[where] = new
    return table


def _used_labels(feature: int, side: Keys) -> tuple[Any, ...]:
    """The label of each of a side's levels. A side without labels has numbers."""
    schema, row = side.schema, side.levels_of(feature)
    own = row[row != keys.BEYOND]
    if feature in schema.labels:
        return tuple(schema.labels[feature][key] for key in own)
    if feature in schema.tables:
        return tuple(int(pair.real) + int(pair.imag) for pair in to_pairs(schema.tables[feature])[own])
    return number_labels(keys.from_keys(own))


def _unite_labels(feature: int, sides: Sequence[Keys]) -> tuple[Any, ...]:
    column, used = title(sides[0].schema.names, feature), [_used_labels(feature, side) for side in sides]
    # An imported model has labels that none of its splits names.
    known = [side.schema.labels.get(feature, own) for side, own in zip(sides, used, strict=True)]
    for one, other in itertools.combinations(range(len(sides)), 2):
        both = f"{sides[one].name} and {sides[other].name}"
        if len({isinstance(label, str) for label in (*known[one][:1], *known[other][:1])}) > 1:
            raise TypeError(f"{column} holds text in one of {both}, and numbers in the other.")
        level_types.refuse_mixed_types(column, used[one], used[other], both)
    labels = tuple(sorted(set(itertools.chain(*known))))
    for side, own in zip(sides, used, strict=True):
        side.levels_of(feature)[: len(own)] = label_positions(labels, own)
    return labels


def _refuse_blurred(feature: int, precise: Keys, rounding: Keys) -> None:
    """Raises if the side with a table tells apart what the other matches as one level, or as the missing value."""
    pairs, missing = to_pairs(precise.schema.tables[feature]), precise.schema.missing
    rounded = narrow(pairs.real)
    blurred = np.zeros(len(pairs), bool) if missing is None else rounded == narrow(np.array(missing, np.float64))
    if feature in precise.schema.categorical:
        blurred |= np.isin(keys.to_keys(rounded), rounding.levels_of(feature)) & (pairs != rounded)
    if blurred.any():
        raise ValueError(
            f"Column {feature} is wide in {precise.name}, which tells apart values near {rounded[blurred][0]}; "
            f"{rounding.name} reads them all as one level or as missing. Train on the column in one type."
        )
