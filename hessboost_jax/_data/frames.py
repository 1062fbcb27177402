"""Data frames: their columns, matched to a schema by name and turned into keys."""

import bisect
import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hessboost_jax._data import level_types, numeric_text
from hessboost_jax._data.schema import Schema, column_keys, narrow
from hessboost_jax._data.series import KINDS, Column, narwhals, read_series
from hessboost_jax._extras import require
from hessboost_jax._numerics import keys
from hessboost_jax._programs.threads import in_threads, threads_for
from hessboost_jax._settings import checks

_NAMES_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Frame:
    """A table that has been read. `names` is None if the columns are only numbered."""

    names: tuple[str, ...] | None
    columns: tuple[Column, ...]
    rows: int
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, len(self.columns)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice) -> "Frame":
        return Frame(self.names, tuple(column.take(rows) for column in self.columns), len(range(self.rows)[rows]))

    def sample(self, picked: Any, counts: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
        """Each column's values in the `picked` rows that count and are not null, with their `counts`."""

        def take(column: Column) -> tuple[Column, np.ndarray]:
            column = column.take(picked)
            kept = ~column.null & (counts > 0)
            return canonical_numbers(column.take(kept)), counts[kept]

        return in_threads(take, self.columns, threads_for(len(counts) * len(self.columns)))

    def floats(self) -> np.ndarray:
        """float32[rows, features], of a frame that holds only numbers."""
        result = np.empty(self.shape[::-1], np.float32)
        for row, column in zip(result, self.columns, strict=True):
            row[:] = narrow(column.values)
            row[column.null] = np.nan
        return np.ascontiguousarray(result.T)

    def keys(self, schema: Schema) -> np.ndarray:
        """int32[rows, features], of a frame that `read_frame` matched to `schema`."""
        result = np.full(self.shape[::-1], keys.MISSING)
        for feature, column in enumerate(self.columns):
            if column.null.all():
                continue
            result[feature] = frame_keys(schema, feature, column)
            result[feature, column.null] = keys.MISSING
        return result.T


def frame_keys(schema: Schema, feature: int, column: Column) -> np.ndarray:
    """int32 keys for a column that is matched to `schema`. Those of null rows mean nothing."""
    if feature in schema.labels:
        return _label_keys(schema.labels[feature], column)
    return column_keys(schema, feature, column.values)


def canonical_numbers(column: Column) -> Column:
    """Integers as float64, if that holds them: which they come as depends on the library, and on any nulls."""
    if column.kind == "number" and column.values.dtype.kind != "f" and _fit_float64(column.values):
        return column._replace(values=column.values.astype(np.float64))
    return column


def _fit_float64(integers: np.ndarray) -> bool:
    return int(integers.min(initial=0)) >= -(2**53) and int(integers.max(initial=0)) <= 2**53


def as_labels(column: Column, values: np.ndarray) -> tuple[Any, ...]:
    """What these values of `column` stand for."""
    return tuple(column.texts[value] for value in values.tolist()) if column.kind == "text" else number_labels(values)


def number_labels(values: np.ndarray) -> tuple[Any, ...]:
    """Numbers as labels, with one spelling for each."""
    return tuple(int(value) if float(value).is_integer() else value for value in values.tolist())


def label_positions(labels: Sequence[Any], wanted: Sequence[Any]) -> np.ndarray:
    """int32: where each of `wanted` is in the sorted `labels`, or -1."""
    places = ((bisect.bisect_left(labels, label), label) for label in wanted)
    return np.array([place if place < len(labels) and labels[place] == label else -1 for place, label in places], "i4")


def _label_keys(labels: Sequence[Any], column: Column) -> np.ndarray:
    if column.kind == "text" and len(column.texts) <= len(column.values):
        return label_positions(labels, column.texts)[column.values]
    distinct, codes = np.unique(column.values, return_inverse=True)
    return label_positions(labels, as_labels(column, distinct))[codes]


def is_frame(value: Any) -> bool:
    """Whether `value` is a table of a frame library. It imports none of them."""
    return isinstance(value, Frame) or hasattr(type(value), "columns")


def title(names: Sequence[str] | None, feature: int) -> str:
    """A column, for a message."""
    return f"Column {feature if names is None else repr(names[feature])}"


def read_frame(value: Any, schema: Schema | None = None) -> Frame:
    """Reads a frame. With a `schema`, it reads just that one's columns, in its order, and checks their kinds."""
    if isinstance(value, Frame):
        names, sources, rows = value.names, list(value.columns), value.rows
    else:
        names, sources, rows = _open(value, () if schema is None else schema.names or ())
    if schema is not None:
        sources = [sources[place] for place in _match(schema, names, len(sources))]
        names = schema.names or (None if names is None or set(names) == set(_numbered(len(names))) else names)
    columns = [
        source if isinstance(source, Column) else read_series(title(names, feature), source)
        for feature, source in enumerate(sources)
    ]
    if schema is not None:
        categorical = set(schema.categorical)
        columns = [
            _as_trained(schema, feature, column, title(names, feature))._replace(categorical=feature in categorical)
            for feature, column in enumerate(columns)
        ]
    return Frame(names, tuple(columns), rows)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _open(value: Any, wanted: Sequence[str]) -> tuple[tuple[str, ...] | None, list[Any], int]:
    nw = narwhals()
    if type(value).__name__ == "RecordBatch":
        value = require("pyarrow", "frames").Table.from_batches([value])
    frame = nw.from_native(value, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        advice = "Collect it first." if isinstance(frame, nw.LazyFrame) else "Convert it to one."
        raise TypeError(f"A {type(value).__name__} is not a pandas, Polars or Arrow table in memory. {advice}")
    # Arrow and Parquet keep a pandas index under such a name.
    if index := [k for k in frame.columns if re.fullmatch(r"__index_level_\d+__", str(k)) and k not in wanted]:
        frame = frame.drop(index)
    names = tuple(str(name) for name in frame.columns)
    if len(set(names)) < len(names):
        raise ValueError(f"More than one column is named {collections.Counter(names).most_common(1)[0][0]!r}.")
    return None if names == _numbered(len(names)) else names, list(frame.iter_columns()), len(frame)


def _match(schema: Schema, names: tuple[str, ...] | None, count: int) -> Sequence[int]:
    """For each feature of `schema`, its place among `count` columns with these names."""
    given = names or _numbered(count)
    # LightGBM keeps a name with underscores for its spaces.
    place = {name.replace(" ", "_"): number for number, name in enumerate(given)} if schema.names else {}
    if len(place) < count:
        place = {}
    place |= {name: number for number, name in enumerate(given)}
    wanted = schema.names or _numbered(schema.num_features)
    absent = [name for name in wanted if name not in place]
    if not absent and (schema.names or count == schema.num_features):
        if len(set(places := [place[name] for name in wanted])) == len(wanted):
            return places
        absent = [name for name in wanted if name not in given]
    if names is not None and schema.names is not None:
        more = f" and {len(absent) - _NAMES_SHOWN:,} more" if len(absent) > _NAMES_SHOWN else ""
        raise ValueError(
            f"X lacks the column{'s' * (len(absent) > 1)} {', '.join(map(repr, absent[:_NAMES_SHOWN]))}{more}."
            f"{checks.suggestion(absent[0], set(names) - set(wanted))}"
        )
    if count != schema.num_features:
        raise ValueError(
            f"X must have {schema.num_features} features; it has {count} columns. They go by position, as "
            f"{'they have' if schema.names else 'the model has'} no names."
        )
    return range(count)


def trained_kind(schema: Schema, feature: int) -> str:
    """Which of `KINDS` a feature holds."""
    labels = schema.labels.get(feature)
    return schema.times.get(feature, "number" if labels is None or (labels and type(labels[0]) is not str) else "text")


def _as_trained(schema: Schema, feature: int, column: Column, name: str) -> Column:
    kind = trained_kind(schema, feature)
    if column.null.all():  # Such a column's type is often an accident.
        return Column(kind, np.zeros(len(column.null), np.int32), column.null)
    if column.has_codes and schema.rules is not None and feature not in schema.labels:
        told = " If it was one in training, import the model with category_columns=[...]." * (
            schema.rules == "lightgbm"
        )
        raise TypeError(
            f"{name} is of a category type, but the imported model has no levels for it.{told} Otherwise pass the "
            "numbers that the model was trained on: plain values, or a category's codes with NaN for -1."
        )
    if column.kind != kind and schema.labels.get(feature) != ():
        stray = numeric_text.stray_value(column.texts) if kind == "number" else None
        cause = f": {stray}" if stray else ""
        raise TypeError(f"{name} holds {KINDS[column.kind]}, but it held {KINDS[kind]} in training{cause}.")
    labels = schema.labels.get(feature)
    if column.has_intervals and labels:
        return _with_trained_intervals(labels, column)
    if column.kind != "number" or column.values.dtype.kind != "f":
        return column
    wide_levels = feature in schema.tables and feature in schema.categorical
    # Categories keep their full width in training even if they are float32, so they must be let through again.
    if feature in schema.strict and column.dtype.itemsize < 8 and not (wide_levels and column.source is not None):
        raise TypeError(
            f"{name} held values that float32 cannot tell apart in training, and now it is {column.dtype}. "
            "Pass it as float64 or int64."
        )
    if wide_levels:
        level_types.refuse_blurred(name, schema.tables[feature], column.dtype)
    if not labels:
        return column
    level_types.refuse_blurred(name, labels, column.dtype)
    distinct, codes = np.unique(np.where(column.null, np.nan, column.values), return_inverse=True)
    matched = level_types.match_levels(name, labels, distinct.astype(np.float64), column.dtype)
    return column._replace(values=matched[codes], source=None)


def _with_trained_intervals(labels: Sequence[str], column: Column) -> Column:
    """pandas turns the interval (0, 4] into (0.0, 4.0] where a column has a null, or some ends have fractions."""

    def bare(interval: str) -> str:
        return re.sub(r"\.0(?=[,)\]])", "", interval)

    trained = {bare(label): label for label in labels}
    spelt = [each if each in labels else trained.get(bare(each), each) for each in column.texts]
    texts = sorted(set(spelt))
    return column._replace(values=label_positions(texts, spelt)[column.values], texts=texts)
