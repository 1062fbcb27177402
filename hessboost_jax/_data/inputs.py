"""Checks of `X` against a schema, and the form in which it goes to the device.

Once read, `X` is an array, a `Frame` or a `Sparse`. Each has `shape`, `ndim`, a length and slices of rows.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._data import level_types
from hessboost_jax._data.frames import Frame, is_frame, read_frame, title
from hessboost_jax._data.schema import Schema, fits_float32, host_keys, narrow, numeric_array
from hessboost_jax._data.series import Column
from hessboost_jax._data.sparse import Sparse, is_sparse, read_sparse
from hessboost_jax._numerics import keys
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import on_one_device
from hessboost_jax._programs.threads import in_threads, threads_for

_SAMPLE_CELLS = 1 << 25
_TILE_CELLS = 1 << 19
"""So many values stay in the cache while they are transposed. With fewer, many threads wait for Python's lock."""


def read_features(features: Any, schema: Schema | None = None) -> Any:
    """`features` as an array, a `Frame` or a `Sparse`. A frame is matched to `schema`, if there is one."""
    if is_frame(features):
        return read_frame(features, schema)
    if is_sparse(features):
        return read_sparse(features)
    return features if isinstance(features, Sparse) else numeric_array("X", features)


def sample_columns(x: Any, picked: Any, counts: np.ndarray) -> Iterator[tuple[Column, np.ndarray]]:
    """For each feature of host rows, its values in the `picked` rows and their weights, which add up as `counts`."""
    if isinstance(x, Frame):
        yield from x.sample(picked, counts)
        return
    for values, weight in x.sample(picked, counts) if isinstance(x, Sparse) else _sample_array(x, picked, counts):
        yield Column("number", values, np.zeros(len(values), bool)), weight


def _sample_array(x: np.ndarray, picked: Any, counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    width, rows = max(1, _SAMPLE_CELLS // len(counts)), np.arange(len(x)) if isinstance(picked, slice) else picked
    for first in range(0, x.shape[1], width):
        for values in _by_column(x[:, first : first + width], rows):
            yield values, counts


def _by_column(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`x[rows].T`, with each column in one piece."""
    columns, height = np.empty((x.shape[1], len(rows)), x.dtype), max(1, _TILE_CELLS // x.shape[1])

    def copy(first: int) -> None:
        columns[:, first : first + height] = x[rows[first : first + height]].T

    list(in_threads(copy, range(0, len(rows), height), threads_for(columns.size)))
    return columns


def small_to_host(x: Any, most_cells: int) -> Any:
    """A device array as NumPy's, where that costs less than compiling for its shape. A pinned one stays where it is."""
    if not isinstance(x, jax.Array) or not on_one_device(x) or x.committed:
        return x
    return jax.device_get(x) if x.size <= most_cells or next(iter(x.devices())).platform == "cpu" else x


def is_encoded(schema: Schema, x: Any) -> bool:
    """Whether `x` has the type and shape of `prepare`'s result for a schema that needs encoding."""
    if not schema.needs_encoding or isinstance(x, Frame | Sparse):
        return False
    return x.dtype == np.uint32 and x.shape[-1:] == (schema.num_features + 1,)


def check_features(schema: Schema, features: Any) -> Any:
    """`features` in a form that `prepare` can read without loss, or an error."""
    if hasattr(type(features), "iloc") and features.ndim == 1:  # One row of pandas, whose index has the names.
        return prepare(schema, read_frame(features.to_frame().T, schema))[0]
    if is_frame(features):
        return read_frame(features, schema)
    if getattr(features, "dtype", None) == np.dtype(object) and (schema.labels or schema.times):
        raise _needs_frame(schema)
    x = read_features(features)
    if is_encoded(schema, x):
        if not is_traced(x) and np.any(np.asarray(x)[..., -1] != schema.tag):
            raise ValueError("X was encoded for another model or other bins; call encode again with this one.")
        return x
    if x.shape[-1:] != (schema.num_features,):
        raise ValueError(f"X must have {schema.num_features} features on its last axis; got shape {x.shape}.")
    if schema.labels or schema.times:
        raise _needs_frame(schema)
    if isinstance(x, Sparse) and schema.rules == "xgboost" and schema.missing != 0:
        raise TypeError(
            "This model is XGBoost's, which reads a sparse matrix's absent entries as missing, but here they are 0. "
            "Pass a dense array with NaN for them or, if no 0 is stored, import it with from_xgboost(path, missing=0)."
        )
    is_narrow = fits_float32(x.dtype)
    blurred = schema.strict if is_narrow else schema.tables
    if blurred and (is_traced(x) or (is_narrow and jnp.issubdtype(x.dtype, jnp.floating))):
        raise TypeError(
            f"Columns {_named(schema, blurred)} hold values that float32 cannot tell apart, and X is "
            f"{'traced' if is_traced(x) else x.dtype}. Pass a float64 or int64 NumPy array; under jit, pass "
            "hessboost_jax.encode(model, X)."
        )
    if x.dtype == np.float64:
        for feature in schema.strict & set(schema.categorical):
            level_types.refuse_blurred(title(schema.names, feature), schema.tables[feature], x.dtype)
    return x


def _named(schema: Schema, features: Any) -> list[Any]:
    return [schema.names[feature] if schema.names else feature for feature in sorted(features)]


def _needs_frame(schema: Schema) -> TypeError:
    return TypeError(
        f"Columns {_named(schema, {*schema.labels, *schema.times})} hold named levels or times, which a plain array "
        "cannot express. Pass a data frame; under jit, pass hessboost_jax.encode(model, frame)."
    )


def prepare(schema: Schema, x: Any) -> Any:
    """Checked features in a form that passes whole through `jit`: float32, or uint32 keys and the tag."""
    if is_encoded(schema, x):
        return x
    if isinstance(x, jax.Array) and schema.takes_float32 and fits_float32(x.dtype):
        return narrow(x)
    if isinstance(x, Sparse):
        x = (x.matrix if schema.needs_encoding else narrow(x.matrix)).toarray()
    if not schema.needs_encoding:
        return x.floats() if isinstance(x, Frame) else narrow(x)
    result = np.empty((*x.shape[:-1], schema.num_features + 1), np.uint32)
    result[..., :-1] = (x.keys(schema) if isinstance(x, Frame) else host_keys(schema, np.asarray(x))).view(np.uint32)
    result[..., -1] = schema.tag
    return result


def stays_sparse(schema: Schema, x: Any) -> bool:
    """Whether only the stored values of `x` go to an accelerator."""
    return isinstance(x, Sparse) and x.is_thin and not schema.needs_encoding and jax.default_backend() != "cpu"


def bare_rows(schema: Schema, x: Any, rows: int) -> np.ndarray | jax.Array:
    """Checked host features as `schema.bare` reads them, float32 or int32 keys, with missing rows up to `rows`."""
    if stays_sparse(schema, x):
        return x.on_device(rows)
    x = prepare(schema, x)
    x, missing = (x[:, :-1].view(np.int32), keys.MISSING) if schema.needs_encoding else (x, np.float32("nan"))
    return x if len(x) == rows else np.concatenate([x, np.broadcast_to(missing, (rows - len(x), x.shape[1]))])
