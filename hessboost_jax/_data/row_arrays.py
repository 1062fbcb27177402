"""Checks of the per-row arrays. Shapes are always checked; values are, when the host can see them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data.frames import is_frame, read_frame
from hessboost_jax._data.schema import narrow, numeric_array
from hessboost_jax._data.series import KINDS, Column, is_series, read_series
from hessboost_jax._numerics import floats, sums
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import to_device


def count_rows(x: Any) -> int:
    """The rows of a training matrix."""
    if x.ndim != 2:
        raise ValueError(f"X must have shape [rows, features]; got {x.shape}. For one feature, pass X[:, None].")
    if 0 in x.shape:
        raise ValueError(f"X is empty: its shape is {x.shape}.")
    if len(x) > sums.MAX_ROWS:
        raise ValueError(f"X has {len(x):,} rows, but the integer sums hold at most {sums.MAX_ROWS:,}.")
    return len(x)


def counted(weight: Any) -> np.ndarray | None:
    """Which rows count, on the host; None for all of them."""
    return None if weight is None else np.asarray(weight) >= floats.TINY


def host_weights(weight: Any, rows: int) -> np.ndarray:
    """`Dataset.row_weights` on the host, where it compiles nothing."""
    return np.ones(rows, np.float32) if weight is None else np.where(counted(weight), weight, np.float32(0))  # type: ignore[arg-type]


def refuse_rows(name: str, values: Any, good: np.ndarray, rule: str, among: np.ndarray | None = None) -> None:
    """Raises, naming the first row that is not `good`."""
    bad = ~good.all(tuple(range(1, good.ndim)))
    if np.any(bad := bad if among is None else bad & among):
        row = int(np.argmax(bad))
        others = f", and {bad.sum() - 1:,} more rows break this" if bad.sum() > 1 else ""
        raise ValueError(f"{name} must be {rule}, but row {row} is {np.asarray(values)[row]}{others}.")


def from_frame(name: str, value: Any) -> Any:
    """A series or a frame of numbers as a NumPy array, with NaN for its nulls. Anything else stays as it is."""

    def numbers(column: Column) -> np.ndarray:
        if column.kind != "number" and not column.null.all():
            raise TypeError(f"{name} must hold numbers; it holds {KINDS[column.kind]}.")
        return column.with_nan()

    if is_frame(value):
        frame = read_frame(value)
        return np.array([numbers(column) for column in frame.columns]).reshape(frame.shape[::-1]).T
    if not is_series(value):
        return value
    is_numpy = isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.kind in "biuf"
    return np.asarray(value) if is_numpy else numbers(read_series(name, value))


def flat(value: Any) -> Any:
    """An array of one column, such as `frame[["t"]]` gives, as [rows]. Anything else stays as it is."""
    return value.reshape(-1) if getattr(value, "shape", ())[1:] == (1,) else value


def query_ids(group: Any) -> Any:
    """A series of ids, or a frame of one, as an array that sorts as they do. Anything else stays as it is."""
    if is_frame(group):
        if len(found := read_frame(group).columns) != 1:
            raise ValueError(f"group must have one query id for each row; got a frame of {len(found)} columns.")
        column = found[0]
    elif is_series(group):
        column = read_series("group", group)
    else:
        return flat(group)
    refuse_rows("group", np.broadcast_to("null", column.null.shape), ~column.null, "known for every row")
    # Seconds in float64 could merge times that differ.
    return column.values if column.kind in ("number", "text") else flat(np.asarray(group))


def _per_row(name: str, value: Any, rows: int) -> Any:
    value = numeric_array(name, from_frame(name, value))
    if value.ndim == 0 or len(value) != rows or 0 in value.shape:
        raise ValueError(f"{name} must have one entry for each of the {rows} rows; got shape {value.shape}.")
    return value


def weights(weight: Any, rows: int) -> Any:
    """`weight` as float32[rows], left on the host if it came from there."""
    if weight is None:
        return None
    weight = flat(_per_row("weight", weight, rows))
    if weight.ndim != 1:
        raise ValueError(f"weight must have shape ({rows},); got {weight.shape}. For several sets, use jax.vmap.")
    if not is_traced(weight):
        values = narrow(np.asarray(weight))
        refuse_rows("weight", weight, np.isfinite(values) & (values >= 0), "finite and not negative")
        if values.max() < floats.TINY:
            raise ValueError("Every weight is zero, or below 1e-31; at least one row must count.")
    return narrow(weight)


def may_be_bounds(y: Any) -> bool:
    """Whether labels have the shape of a time's lower and upper bounds."""
    return getattr(y, "shape", ())[1:] == (2,)


def finite(
    name: str, value: Any, rows: int, weight: Any, *, keep_integers: bool = False, bounds: bool = False
) -> Array:
    """A per-row array as float32, or as int32 if it is of integers that fit. Rows of weight 0 may hold anything.

    With `bounds`, the second of two columns may be +inf. The objective then decides whether it takes that.
    """
    value = _per_row(name, value, rows)
    whole = keep_integers and not jnp.issubdtype(value.dtype, jnp.floating)
    if is_traced(value):
        return value.astype(jnp.int32 if whole else jnp.float32)
    host, among = np.asarray(value), None if is_traced(weight) else counted(weight)
    read = host if among is None else host[among]
    if whole and int(read.min()) >= -(2**31) and int(read.max()) < 2**31:
        return to_device(value.astype(np.int32))
    if not is_traced(weight):
        good = np.isfinite(narrow(host))
        if bounds and may_be_bounds(host):
            good[:, 1] |= host[:, 1] == np.inf
        refuse_rows(name, host, good, "finite in float32", among)
    return to_device(narrow(value))


def indices(name: str, value: Any, stop: int) -> Any:
    """A list of integers from 0 up to `stop`, in a type that JAX takes. Its range is checked if it can be read."""
    value = numeric_array(name, from_frame(name, value))
    if value.ndim != 1 or not len(value):
        raise ValueError(f"{name} must have one axis and at least one entry; got shape {value.shape}.")
    if not jnp.issubdtype(value.dtype, jnp.integer):
        mask = " For the rows of a mask, give np.flatnonzero(mask)." if value.dtype == bool else ""
        raise TypeError(f"{name} must hold integers; got dtype {value.dtype}.{mask}")
    if is_traced(value) or not getattr(value, "is_fully_addressable", True):
        return value
    host = np.asarray(value)
    if np.any(outside := (host < 0) | (host >= stop)):
        place = int(np.argmax(outside))
        raise ValueError(f"{name} is out of range: entry {place} is {host[place]}, but must be from 0 to {stop - 1}.")
    return value.astype(np.int32) if isinstance(value, np.ndarray) else value


def clipped(index: Array, stop: int) -> tuple[Array, Array]:
    """The result of `indices` as int32 that is safe to read with, and whether all of it was in range."""
    narrowed = index.astype(jnp.int32)
    inside = (narrowed >= 0) & (narrowed < stop) & (narrowed.astype(index.dtype) == index)
    return jnp.where(inside, narrowed, 0), inside.all()


def labels(y: Any, rows: int, weight: Any) -> Any:
    """`y` as an array, or as a pytree of arrays. A list, or a tuple of numbers, is an array. None stays None."""
    if y is None:
        return None

    def is_array(node: Any) -> bool:
        return isinstance(node, list) or (type(node) is tuple and all(np.isscalar(item) for item in node))

    def check(path: Any, leaf: Any) -> Array:
        return finite(f"y{jax.tree_util.keystr(path)}", leaf, rows, weight, keep_integers=True, bounds=not path)

    if not jax.tree.leaves(y, is_leaf=is_array):
        raise TypeError(f"y is {y!r}, but it needs labels: an array, or a pytree of arrays. For no labels, give None.")
    return jax.tree_util.tree_map_with_path(check, y, is_leaf=is_array)
