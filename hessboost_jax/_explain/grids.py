"""The values that partial dependence gives a feature. An axis of the grid is held as a frame's `Column`."""

from typing import Any

import numpy as np

from hessboost_jax._data.frames import Frame, frame_keys, read_frame, title, trained_kind
from hessboost_jax._data.inputs import is_encoded, prepare
from hessboost_jax._data.schema import Schema, widen
from hessboost_jax._data.series import KINDS, Column, _from_objects, _seconds, is_series, read_series
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._explain.conditions import feature_names
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import keys
from hessboost_jax._settings import checks

_NUMPY_TIMES = {"m": "duration", "M": "datetime"}


def feature_numbers(schema: Schema, features: Any) -> list[int]:
    """The numbers of a feature or of a list of them, each given by name or by number."""
    names = feature_names(schema)

    def number(feature: Any) -> int:
        if not isinstance(feature, str):
            return checks.whole("features", feature, 0, len(names) - 1)
        if feature not in names:
            raise ValueError(f"The model has no feature {feature!r}.{checks.suggestion(feature, names)}")
        return names.index(feature)

    numbers = [number(feature) for feature in np.atleast_1d(np.array(features, object))]
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"features must name at least one column, and none twice; got {features!r}.")
    return numbers


def read_spacing(resolution: Any, percentiles: Any) -> tuple[int, np.ndarray]:
    ends = [checks.real("percentiles", end) for end in checks.sequence("percentiles", percentiles, ordered=True)]
    if len(ends) != 2 or not 0 <= ends[0] < ends[1] <= 1:
        raise ValueError(f"percentiles must be two rising numbers from 0 to 1; got {percentiles!r}.")
    return checks.whole("grid_resolution", resolution, 2), np.array(ends)


def _numbers(values: np.ndarray, kind: str = "number") -> Column:
    return Column(kind, values, values != values)


def _keys(schema: Schema, feature: int, column: Column) -> np.ndarray:
    return np.where(column.null, keys.MISSING, frame_keys(schema, feature, column))


def default_axis(schema: Schema, x: Any, feature: int, resolution: int, percentiles: np.ndarray) -> Column:
    """The values that scikit-learn would try, of those in checked rows `x` that are not missing."""
    if is_encoded(schema, x):
        raise TypeError("An encoded X no longer has its values. Pass the rows as they were, or give a grid.")
    if isinstance(x, Frame):
        column = x.columns[feature]
    else:
        column = _numbers(x.matrix[:, [feature]].toarray()[:, 0] if isinstance(x, Sparse) else x[:, feature])
    column = column.take(~column.null)
    known = widen(column.values[_keys(schema, feature, column) != keys.MISSING])
    if not len(values := np.unique(known)):
        raise ValueError(f"{title(schema.names, feature)} has only missing values in X. Give a grid.")
    if feature not in schema.categorical and len(values) >= resolution and np.isfinite(values).any():
        known = known[np.isfinite(known)].astype(np.float64)
        low, high = np.quantile(known, percentiles)
        if low == high:  # A column that is nearly all one value gets its whole range.
            low, high = known.min(), known.max()
        values = np.linspace(low, high, resolution)
    return column._replace(values=values, null=np.zeros(len(values), bool))


def read_axis(schema: Schema, feature: int, values: Any) -> Column:
    """The caller's values for a feature, checked as a frame's column would be."""
    name = f"grid for column {feature_names(schema)[feature]!r}"
    if np.ndim(values) != 1 or not len(values):
        raise ValueError(f"The {name} must be a list of at least one value; got shape {np.shape(values)}.")
    column = read_series(name, values) if is_series(values) else _read_list(name, values)
    kind = trained_kind(schema, feature)
    if kind == "instant" and np.asarray(values).dtype.kind == "M" and not is_series(values):
        column = column._replace(kind=kind)  # NumPy's times have no zone. They are UTC, as `as_given` has them.
    if column.kind != kind and not column.null.all():
        raise TypeError(f"The {name} must hold {KINDS[kind]}, as the column did in training, not {KINDS[column.kind]}.")
    column = read_frame(_alone(schema, feature, column), schema).columns[feature]
    if feature in schema.labels and (unseen := _keys(schema, feature, column) == -1).any():
        raise ValueError(f"The {name} has {as_given(column)[unseen].tolist()[0]!r}, a level that training never saw.")
    return column


def _read_list(name: str, values: Any) -> Column:
    array = np.asarray(values)
    if array.dtype.kind in "biuf":
        return _numbers(array)
    if array.dtype.kind in "mM":
        return _numbers(np.where(np.isnat(array), np.nan, _seconds(array)), _NUMPY_TIMES[array.dtype.kind])
    return _from_objects(f"The {name}", [None if value != value else value for value in values])


def _alone(schema: Schema, feature: int, column: Column) -> Frame:
    """A frame in which all other columns are missing."""
    blank = _numbers(np.full(len(column.null), np.nan))
    columns = tuple(column if each == feature else blank for each in range(schema.num_features))
    return Frame(schema.names, columns, len(column.null))


def distinct_cells(model: Model, feature: int, axis: Column) -> tuple[np.ndarray, np.ndarray]:
    """One encoded value for each group of an axis that no split divides, and each value's group."""
    schema = model.schema
    cell = np.full(len(axis.null), keys.MISSING) if axis.null.all() else _keys(schema, feature, axis)
    if feature not in schema.categorical:
        thresholds = np.asarray(model.trees.threshold)[np.asarray(model.trees.feature) == feature]
        cell = np.where(cell == keys.MISSING, -1, np.searchsorted(np.unique(thresholds), cell))
    _, first, group = np.unique(cell, return_index=True, return_inverse=True)
    return prepare(schema, _alone(schema, feature, axis.take(first)))[:, feature], group


def as_given(axis: Column) -> np.ndarray:
    """An axis as numbers, as text, or as NumPy's times; those with a time zone are in UTC."""
    if axis.kind == "text":
        return np.array([*axis.texts, None], object)[np.where(axis.null, -1, axis.values)]
    if axis.kind == "number":
        return axis.with_nan()
    return np.round(axis.with_nan() * 1e6).astype("m8[us]" if axis.kind == "duration" else "M8[us]")
