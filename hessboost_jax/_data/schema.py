"""What a model knows of its input columns, and how input becomes keys.

Most columns are compared as float32. A *wide* column is one that float32 would blur: its 64-bit cut points, or its
levels, are in a table here, and its key is a value's position in that table. Input for a schema with wide columns,
labels or times becomes keys on the host, and travels as uint32 with one more column, a tag that names the schema.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._numerics import keys
from pallas_kernels.runtime.metal import set_on_last_axis

TIME_KINDS = ("datetime", "instant", "duration")
RULES = ("lightgbm", "xgboost")
LIGHTGBM_ZERO = np.float32(1e-35)
"""LightGBM reads a value of at most this size as 0."""


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """The static description of the features. It compares by digest, so a large one costs a jitted call nothing.

    Attributes:
        num_features: Columns of `X`.
        categorical: The categorical columns, in order.
        missing: A value that is missing, besides NaN.
        tables: For each wide column, its sorted cut points or levels as int64 or float64; or, after a warm start on
            data that neither type holds together with the old, as in `to_pairs`.
        names: The columns' distinct names, or None. A frame is matched by them, and an array by position.
        labels: For each categorical column with named levels, those levels: all `str`, or all finite `int` and `float`,
            distinct and in Python's sorted order. A value's key is its position here, from 0, as an integer (not
            the key of that number as a float); -1 if it is not here, so that it takes bit 0 of a split's categories;
            and `MISSING` for a null or NaN. `Model.levels` holds these positions. Such a column has no table, and
            `missing` does not apply to it.
        times: For each column of times, one of `TIME_KINDS`: a date or a time without a zone, a time with one, or a
            length of time. Its value is float64 seconds (since 1970), which is then read as any other number.
        rules: None, or the one of `RULES` that an imported model follows. Both drop the fraction of a level, except
            that a negative one stays negative for "xgboost". With "lightgbm", `missing` is None or 0; it takes in all
            values up to `LIGHTGBM_ZERO` in size, and does not apply to categorical columns.
        lenient: The numeric wide columns, in order, that also take float32. Their tables hold an imported model's
            float64 thresholds, which need no more of a value than float32 keeps, but do not sit where it rounds.

    With `labels` or `times`, `X` must be a frame or be encoded: bare numbers would be a guess at codes or units.
    """

    num_features: int
    categorical: tuple[int, ...] = ()
    missing: float | None = None
    tables: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)
    names: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
    labels: Mapping[int, tuple[Any, ...]] = dataclasses.field(default_factory=dict, repr=False)
    times: Mapping[int, str] = dataclasses.field(default_factory=dict, repr=False)
    rules: str | None = dataclasses.field(default=None, repr=False)
    lenient: tuple[int, ...] = dataclasses.field(default=(), repr=False)

    @property
    def needs_encoding(self) -> bool:
        """Whether input travels as uint32 keys and a tag, and not as float32."""
        return bool(self.tables or self.labels or self.times)

    @functools.cached_property
    def strict(self) -> frozenset[int]:
        """The wide columns that float32 input would be misread in."""
        return frozenset(self.tables) - frozenset(self.lenient)

    @property
    def takes_float32(self) -> bool:
        """Whether `device_keys` reads an unencoded float32 array rightly."""
        return not (self.strict or self.labels or self.times)

    @property
    def bare(self) -> "Schema":
        """What a program must know of rows from `inputs.bare_rows`: no names, labels or tables."""
        if self.needs_encoding:
            return Schema(self.num_features, self.categorical)
        return Schema(self.num_features, self.categorical, self.missing, rules=self.rules)

    @functools.cached_property
    def digest(self) -> bytes:
        state = hashlib.sha256(repr((self.num_features, self.categorical, self.missing)).encode())
        for feature, table in sorted(self.tables.items()):
            state.update(repr((feature, table.dtype.name, table.size)).encode() + table.tobytes())
        if self.names is not None or self.labels or self.times:
            state.update(json.dumps([self.names, sorted(self.labels.items()), sorted(self.times.items())]).encode())
        if self.rules is not None or self.lenient:
            state.update(repr((self.rules, self.lenient)).encode())
        return state.digest()

    @property
    def tag(self) -> np.uint32:
        return np.frombuffer(self.digest, "<u4", 1)[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def numeric_array(name: str, value: Any) -> Any:
    """`value` as a NumPy or JAX array of real numbers, without changing its width."""
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.result_type(value.dtype, np.float32)), np.nan)
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be a rectangular array; NumPy could not make one: {error}") from None
        if not value.dtype.isnative:  # As FITS and netCDF files give them. JAX takes only the machine's byte order.
            value = value.astype(value.dtype.newbyteorder("="))
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{name} must be a dense array of real numbers; got dtype {value.dtype}.")
    return value


def fits_float32(dtype: Any) -> bool:
    """Whether float32 holds every value of this type."""
    return np.dtype(dtype).itemsize <= (4 if jnp.issubdtype(dtype, jnp.floating) else 2)


def narrow(x: Any) -> Any:
    """`x` as float32. Values beyond its range become infinite."""
    with np.errstate(over="ignore"):
        return x if x.dtype == np.float32 else x.astype(np.float32)


def widen(column: np.ndarray) -> np.ndarray:
    """A column as float64 or int64."""
    if jnp.issubdtype(column.dtype, jnp.floating):
        return column.astype(np.float64)
    if column.dtype == np.uint64 and column.max(initial=0) >= 2**63:
        raise ValueError(f"X holds {column.max()}, which is beyond int64; shift the column or cast it to float64.")
    return column.astype(np.int64)


def is_missing(column: np.ndarray, missing: float | None) -> np.ndarray:
    """Which values of a widened column are missing, compared at full width."""
    if column.dtype == np.float64:
        return np.isnan(column) | (column == missing if missing is not None else False)
    if missing is None or not float(missing).is_integer() or not -(2**63) <= missing < 2**63:
        return np.zeros(column.shape, bool)
    return column == int(missing)


def to_pairs(values: np.ndarray) -> np.ndarray:
    """int64 or float64 values, exactly, as complex numbers: the nearest float64, and what it leaves over.

    NumPy orders complex numbers by their real part first, so pairs from both types sort together.
    """
    pairs = values.astype(np.complex128)
    if values.dtype == np.int64:
        # float64 holds each half exactly, and so their difference from the rounded whole.
        low = values & 0xFFFFFFFF
        pairs.imag = ((values - low).astype(np.float64) - pairs.real) + low
    return pairs


def from_pair(entry: complex) -> float:
    """An entry of a table as a Python int or float, exactly. The inverse of `to_pairs`, for one value."""
    if isinstance(entry, complex):
        return int(entry.real) + int(entry.imag) if entry.imag else entry.real
    return entry


def positions(table: np.ndarray, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many entries of `table` are below each value, and whether the next equals it. Exact across int and float."""
    if table.dtype != column.dtype:
        table, column = to_pairs(table), to_pairs(column)
    below = np.searchsorted(table, column, "left")
    return below, np.searchsorted(table, column, "right") > below


def float_keys(x: Any, missing: float | None) -> Any:
    """The keys of float32 features, with the named missing value as NaN."""
    result = keys.to_keys(x)
    if missing is None:
        return result
    return keys.namespace(x).where(result == keys.to_keys(narrow(np.array(missing, np.float64))), keys.MISSING, result)


def host_keys(schema: Schema, x: np.ndarray) -> np.ndarray:
    """int32 keys for a host array of any width. The schema has no labels."""
    result = float_keys(narrow(x), schema.missing)
    for feature in schema.tables if schema.rules is None else range(schema.num_features):
        result[..., feature] = column_keys(schema, feature, x[..., feature])
    return result


def column_keys(schema: Schema, feature: int, column: np.ndarray) -> np.ndarray:
    """int32 keys for the numbers of one column without labels."""
    missing = schema.missing
    if schema.rules is not None:
        column, missing = _by_rules(schema, column, feature in schema.categorical)
    if feature not in schema.tables:
        return float_keys(narrow(column), missing)
    column = widen(column)
    place, found = positions(schema.tables[feature], column)
    if feature in schema.categorical:
        place = np.where(found, place, -1)
    return np.where(is_missing(column, missing), keys.MISSING, place).astype(np.int32)


def _by_rules(schema: Schema, column: np.ndarray, categorical: bool) -> tuple[np.ndarray, float | None]:
    """A column's values as the library of `schema.rules` reads them, and the one that is missing."""
    lightgbm = schema.rules == "lightgbm"
    if jnp.issubdtype(column.dtype, jnp.floating):
        column = widen(column)
        if categorical and lightgbm:
            column = np.trunc(column)
        elif categorical:
            column = np.where((column > 0) & (column < 2**24), np.trunc(narrow(column)), column)
        elif lightgbm and schema.missing == 0:
            column = np.where(np.abs(column) <= LIGHTGBM_ZERO, 0, column)
    return column, None if categorical and lightgbm else schema.missing


def _keys_by_rules(schema: Schema, x: Array) -> Array:
    """The keys of float32 features [..., features] under `schema.rules`."""
    is_categorical = np.zeros((1,) * (x.ndim - 1) + (schema.num_features,), bool)
    is_categorical[..., list(schema.categorical)] = True
    if schema.rules == "xgboost":
        return float_keys(jnp.where(is_categorical & (keys.to_keys(x) > 0), jnp.trunc(x), x), schema.missing)
    result = keys.to_keys(jnp.where(is_categorical, jnp.trunc(x), x))
    if schema.missing is None:
        return result
    return jnp.where(~is_categorical & (jnp.abs(result) <= keys.to_keys(LIGHTGBM_ZERO)), keys.MISSING, result)


def floor_keys(table: np.ndarray) -> np.ndarray:
    """The key of the highest float32 that is at most each entry."""
    pairs = to_pairs(table)
    nearest = narrow(pairs.real)
    return keys.to_keys(nearest) - (to_pairs(nearest) > pairs)


def _place_in_tables(schema: Schema, values: Array) -> Array:
    """float32 keys [..., features], with each lenient column's as its position in its table."""
    floors = np.full((len(schema.lenient), max(1, *map(len, schema.tables.values()))), keys.BEYOND)
    for row, feature in zip(floors, schema.lenient, strict=True):
        row[: len(schema.tables[feature])] = floor_keys(schema.tables[feature])
    wide = np.array(schema.lenient, np.int32)
    columns = values[..., wide]
    table = np.arange(len(wide), dtype=np.int32).reshape((1,) * (values.ndim - 1) + (-1,))
    place = keys.count_below(jnp.asarray(floors), jnp.asarray(table), columns)
    place = jnp.where(columns == keys.MISSING, keys.MISSING, place)
    return set_on_last_axis(values, place, wide)


def device_keys(schema: Schema, prepared: Array) -> tuple[Array, Array | None]:
    """The keys of prepared features and, if they were encoded, which rows were encoded for this schema."""
    if prepared.dtype == np.int32:
        return prepared, None
    if schema.needs_encoding and not (schema.takes_float32 and prepared.dtype == np.float32):
        return prepared[..., :-1].view(jnp.int32), prepared[..., -1] == schema.tag
    values = float_keys(prepared, schema.missing) if schema.rules is None else _keys_by_rules(schema, prepared)
    return _place_in_tables(schema, values) if schema.lenient else values, None


def level_numbers(levels: Array, columns: Array) -> Array:
    """For keys [rows, categorical], each one's place in its feature's `levels`, from 1; 0 if it is not there."""
    feature = jnp.arange(len(levels), dtype=jnp.int32)[None]
    place = jnp.minimum(keys.count_below(levels, feature, columns), levels.shape[1] - 1)
    return jnp.where(levels[feature, place] == columns, place + 1, 0)


def host_level_numbers(levels: np.ndarray, column: np.ndarray) -> np.ndarray:
    """`level_numbers` for one feature, in NumPy."""
    place = np.minimum(np.searchsorted(levels, column), len(levels) - 1)
    return np.where(levels[place] == column, place + 1, 0)
