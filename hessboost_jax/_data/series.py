"""One column of pandas, Polars or Arrow as NumPy arrays that do not depend on the library it came from."""

import datetime
import decimal
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hessboost_jax._extras import require

KINDS = {
    "number": "numbers",
    "text": "text",
    "datetime": "dates or times without a time zone",
    "instant": "times with a time zone",
    "duration": "durations",
}
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_SHORT_FLOATS = (np.float16, np.float32)
_EPOCH = datetime.datetime(1970, 1, 1)


class Column(NamedTuple):
    """A column's values. Those of null rows mean nothing.

    Attributes:
        kind: One of `KINDS`.
        values: Numbers; float64 seconds for times; for text, positions in `texts`.
        null: bool, set for NaN too.
        texts: The distinct strings, sorted.
        categorical: Whether it is text, or has a type of categories; once matched to a schema, what that says.
        has_codes: Whether it has a type of categories, so that other libraries would read its codes.
        source: The float type that the values came in, if they have been widened since.
        has_intervals: Whether the texts were made from pandas' intervals.
    """

    kind: str
    values: np.ndarray
    null: np.ndarray
    texts: Sequence[str] = ()
    categorical: bool = False
    has_codes: bool = False
    source: np.dtype | None = None
    has_intervals: bool = False

    @property
    def dtype(self) -> np.dtype:
        """The type that the values came in."""
        return self.values.dtype if self.source is None else self.source

    def take(self, rows: Any) -> "Column":
        return self._replace(values=self.values[rows], null=self.null[rows])

    def with_nan(self) -> np.ndarray:
        """The values, as floats if any is null."""
        return np.where(self.null, np.nan, self.values) if self.null.any() else self.values


def narwhals() -> Any:
    return require("narwhals.stable.v2", "frames")


def is_series(value: Any) -> bool:
    """Whether `value` is one column of a frame library. It imports none of them."""
    return hasattr(type(value), "to_frame") or hasattr(type(value), "null_count")


def read_series(name: str, value: Any) -> Column:
    """Reads a series, whether narwhals wraps it or not. Errors call it `name`."""
    nw = narwhals()
    if hasattr(value, "to_series") and hasattr(value, "factorize"):  # A pandas Index.
        value = value.to_series()
    elif type(value).__module__.startswith("pyarrow") and not hasattr(value, "chunks"):
        value = require("pyarrow", "frames").chunked_array([value])
    series = nw.from_native(value, series_only=True)
    if isinstance(dtype := getattr(series.to_native(), "dtype", None), np.dtype) and not dtype.isnative:
        series = nw.from_native(series.to_native().astype(dtype.newbyteorder("=")), series_only=True)
    column = _read(name, _decode_arrow(series) if series.implementation.is_pyarrow() else series)
    has_codes = series.dtype in (nw.Categorical, nw.Enum)
    return column._replace(categorical=column.kind == "text" or has_codes, has_codes=has_codes)


def _decode_arrow(series: Any) -> Any:
    """Decodes dictionaries and views, which few of Arrow's functions take."""
    arrow, array = series.__native_namespace__(), series.to_native()
    if arrow.types.is_dictionary(array.type):
        values = arrow.large_string() if str(array.type.value_type) == "string_view" else array.type.value_type
        array = arrow.chunked_array([part.dictionary.cast(values).take(part.indices) for part in array.chunks], values)
    if str(array.type) == "string_view":
        array = array.cast(arrow.large_string())
    return narwhals().from_native(array, series_only=True)


def _read(name: str, series: Any) -> Column:
    nw, dtype = narwhals(), series.dtype
    is_number = dtype.is_float() or dtype == nw.Boolean or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128))
    is_time = dtype in (nw.Datetime, nw.Duration) or (dtype == nw.Date and not series.implementation.is_pandas_like())
    if not (is_number or is_time) and series.implementation.is_pandas_like():
        try:
            codes, distinct = series.to_native().factorize()
        except (TypeError, NotImplementedError):
            raise _unreadable(name, "lists or other nested values") from None
        stored = getattr(distinct.dtype, "categories", distinct).dtype
        stored, distinct = getattr(stored, "numpy_dtype", stored), distinct.tolist()
        # pandas.cut makes categories of intervals, and a row that is taken from them holds them as objects.
        named = ("Interval", "Period") if dtype in (nw.Categorical, nw.Enum, nw.Object) else ("Interval",)
        column = _from_objects(name, [str(each) if type(each).__name__ in named else each for each in distinct])
        column = column._replace(has_intervals=any(type(each).__name__ == "Interval" for each in distinct[:1]))
        if isinstance(stored, np.dtype) and stored in _SHORT_FLOATS:
            column = column._replace(source=stored)
        return _take_with_nulls(column, np.asarray(codes))
    null = series.is_null().to_numpy()
    present = series.drop_nulls() if null.any() else series
    if is_number:
        column = _from_numbers(present.to_numpy() if len(present) else np.zeros(0))
    elif is_time:
        kind = "duration" if dtype == nw.Duration else "instant" if getattr(dtype, "time_zone", None) else "datetime"
        column = _from_numbers(_seconds(present.to_numpy()) if len(present) else np.zeros(0))._replace(kind=kind)
    elif dtype in (nw.String, nw.Categorical, nw.Enum) and len(present):
        present = present if dtype == nw.String else present.cast(nw.String)
        texts = sorted(present.unique().to_list())
        codes = present.replace_strict(texts, list(range(len(texts))), return_dtype=nw.Int32).to_numpy()
        column = _from_numbers(codes)._replace(kind="text", texts=texts)
    else:
        column = _from_objects(name, present.to_list())
    return _take_with_nulls(column, np.where(null, -1, np.cumsum(~null) - 1)) if null.any() else column


def _take_with_nulls(column: Column, rows: np.ndarray) -> Column:
    """The given rows of `column`, where -1 is a null."""
    values = np.append(column.values, np.zeros(1, column.values.dtype))
    return column._replace(values=values[rows], null=np.append(column.null, True)[rows])


def _from_numbers(values: np.ndarray) -> Column:
    return Column("number", values, np.isnan(values) if values.dtype.kind == "f" else np.zeros(len(values), bool))


def _seconds(times: np.ndarray) -> np.ndarray:
    """Whole seconds plus the fraction, which is the same float64 whatever unit the times were kept in."""
    if np.datetime_data(times.dtype)[0] not in _TICKS_PER_SECOND:
        times = times.astype(f"{times.dtype.kind}8[s]")
    per_second = _TICKS_PER_SECOND[np.datetime_data(times.dtype)[0]]
    whole, rest = np.divmod(times.view(np.int64), per_second)
    return whole + rest / per_second


def _kind_of(value: Any) -> str:
    if isinstance(value, str):
        return "text"
    if isinstance(value, datetime.date):
        return "instant" if isinstance(value, datetime.datetime) and value.utcoffset() is not None else "datetime"
    if isinstance(value, datetime.timedelta) or (isinstance(value, datetime.time) and value.tzinfo is None):
        return "duration"
    if isinstance(value, numbers.Real | decimal.Decimal | np.bool_) and not isinstance(value, np.timedelta64):
        return "number"
    return f"{type(value).__name__} values"


def _from_objects(name: str, values: list[Any]) -> Column:
    """Python objects of one kind. A column with no values and no type is text."""
    if any(value is None for value in values):
        null = np.array([value is None for value in values])
        present = _from_objects(name, [value for value in values if value is not None])
        return _take_with_nulls(present, np.where(null, -1, np.cumsum(~null) - 1))
    kind, *others = sorted({_kind_of(value) for value in values}) or ["text"]
    if others or kind not in KINDS:
        raise _unreadable(name, " mixed with ".join(KINDS.get(each, each) for each in (kind, *others)))
    if kind == "text":
        place = {text: number for number, text in enumerate(sorted(set(values)))}
        codes = np.array([place[value] for value in values], np.int32)
        return _from_numbers(codes)._replace(kind=kind, texts=[str.__str__(text) for text in place])
    if kind == "number":
        source = next((np.dtype(short) for short in _SHORT_FLOATS if short in map(type, values)), None)
        return _from_numbers(_exact_numbers(name, values))._replace(source=source)
    return _from_numbers(np.array([_object_seconds(value) for value in values]))._replace(kind=kind)


def _exact_numbers(name: str, values: list[Any]) -> np.ndarray:
    """float64; or int64 where that would round a whole number."""
    floats = np.array([float(value) for value in values])
    large = [values[row] for row in np.flatnonzero(np.isfinite(floats) & (np.abs(floats) >= 2**53))]
    if not (rounded := [value for value in large if value == int(value) != int(float(value))]):
        return floats
    if not np.isfinite(floats).all() or not all(value == int(value) and -(2**63) <= value < 2**63 for value in values):
        raise ValueError(f"{name} holds {rounded[0]}, and neither int64 nor float64 holds all its values; cast it.")
    return np.array([int(value) for value in values], np.int64)


def _object_seconds(value: Any) -> float:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_EPOCH, value)
    elif isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    if isinstance(value, datetime.datetime):
        value -= _EPOCH if value.utcoffset() is None else _EPOCH.replace(tzinfo=datetime.UTC)
    return value.days * 86_400 + value.seconds + (value.microseconds * 1000 + getattr(value, "nanoseconds", 0)) / 10**9


def _unreadable(name: str, found: str) -> TypeError:
    return TypeError(
        f"{name} holds {found}. A column must hold just one of numbers, booleans, text, dates or durations; "
        "convert it or drop it."
    )
