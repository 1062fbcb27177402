"""A split in the terms of the caller's data."""

from typing import Any, NamedTuple

import numpy as np

from hessboost_jax._data.schema import Schema, from_pair
from hessboost_jax._data.thresholds import threshold_value
from hessboost_jax._numerics import keys

_LONGEST_TIME = 9e12
"""Seconds that NumPy can hold as microseconds."""


class Condition(NamedTuple):
    """What goes left at a split.

    Attributes:
        threshold: The highest number that does; NaN for categories.
        categories: The levels that do, as text; or None.
        text: The whole test, without the feature's name and missing values. It shows a threshold at its full width.
    """

    threshold: float
    categories: list[str] | None
    text: str


def feature_names(schema: Schema) -> tuple[str, ...]:
    """The columns' names, or names made of their numbers."""
    return schema.names or tuple(f"x{feature}" for feature in range(schema.num_features))


def _spell(schema: Schema, feature: int, value: Any) -> str:
    kind = schema.times.get(feature)
    if kind == "duration":
        return f"{value} s"
    if kind is not None and abs(value) < _LONGEST_TIME:
        moment = np.datetime64(round(float(value) * 1e6), "us")
        return str(np.datetime_as_string(moment, "auto", "UTC" if kind == "instant" else "naive"))
    return str(value)


def level_names(schema: Schema, feature: int, levels: np.ndarray) -> np.ndarray:
    """The text of each level in a feature's row of `Model.levels`."""
    levels = levels[levels != keys.BEYOND]
    if feature in schema.labels:
        return np.array([str(schema.labels[feature][key]) for key in levels], object)
    values = schema.tables[feature][levels] if feature in schema.tables else keys.from_keys(levels)
    return np.array([_spell(schema, feature, int(from_pair(value))) for value in values.tolist()], object)


def numeric(schema: Schema, feature: int, key: np.int32) -> Condition:
    """The condition of a split with this threshold."""
    value = threshold_value(schema, feature, key)
    return Condition(float(value), None, f"<= {_spell(schema, feature, value)}")


def categorical(names: np.ndarray, words: np.ndarray) -> Condition:
    """The condition of a split with these bits. If unseen levels go left, the text lists those that do not."""
    bits = np.unpackbits(words.astype("<i4").view(np.uint8), bitorder="little").astype(bool)
    left = bits[1 : len(names) + 1]
    text = f"not in {{{', '.join(names[~left])}}}" if bits[0] else f"in {{{', '.join(names[left])}}}"
    return Condition(np.nan, names[left].tolist(), text)
