"""The edges of a sparse matrix's few-valued columns, all at once.

Such a column ends with a bin for each value of its counted rows, whichever of them the sample drew. A text or a one-hot
matrix has thousands, and choosing for each in turn would take longer than training.
"""

from typing import Any

import numpy as np

from hessboost_jax._data import cuts, rare, row_arrays
from hessboost_jax._data.schema import Schema, float_keys, is_missing, narrow, widen
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._numerics import keys


def _with_fewer_repeats(column: np.ndarray, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct entry once, if float32 holds the values: a column and a value then sort as one integer."""
    short = narrow(value)
    # Beyond 2**24, NumPy's comparison of an integer with a float could itself round.
    if value.dtype != np.float32 and not (np.all(np.abs(short) < 2**24) and np.array_equal(short, value)):
        return column, value
    entry = np.sort(column << 32 | short.view(np.uint32))
    entry = entry[np.diff(entry, prepend=-1) != 0]
    return entry >> 32, entry.astype(np.uint32).view(np.float32).astype(value.dtype)


def few_valued_edges(
    x: Sparse, weight: Any, sampled: int, schema: Schema, max_bins: int
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """The features and keys of the edges of `cuts.edges` with the rare values; and bool[features], where that holds.

    It does not for categories, for many values, or where float32 blurs any. `sampled` counts the sample's rows.
    """
    matrix, features, counted = x.matrix, x.shape[1], row_arrays.counted(weight)
    matrix = matrix if counted is None else matrix[counted]
    # In a fuller column, the sample might hold no 0, or miss more rows than are searched for.
    settled = np.bincount(matrix.indices, minlength=features) < min(sampled, rare.MOST_ROWS)
    settled[list(schema.categorical)] = False

    def wanted(_: np.ndarray, column: np.ndarray, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = np.flatnonzero(settled[column])
        return _with_fewer_repeats(column[own], value[own])

    # Each column gets a 0, for the entries that are not stored.
    zeros = np.arange(features, dtype=np.int64), np.zeros(features, matrix.dtype)
    column, value = map(np.concatenate, zip(*Sparse(matrix).in_parts(wanted), zeros, strict=True))
    key, value = float_keys(narrow(value), schema.missing), widen(value)
    present = key != keys.MISSING
    settled[column[~present][~is_missing(value[~present], schema.missing)]] = False

    cell, value = (column << 32 | key.astype(np.int64) - keys.MISSING)[present], value[present]
    if np.abs(value).max(initial=0) < 2**24 and np.array_equal(value, keys.from_keys(key[present])):
        cell = np.sort(cell)
    else:
        order = np.argsort(cell)
        cell, value = cell[order], value[order]
        settled[cell[1:][(cell[1:] == cell[:-1]) & (value[1:] != value[:-1])] >> 32] = False
    cell = cell[np.diff(cell, prepend=-1) != 0]
    column, key = cell >> 32, ((cell & 0xFFFFFFFF) + keys.MISSING).astype(np.int32)
    settled &= np.bincount(column, minlength=features) <= max_bins

    below = np.flatnonzero((column[:-1] == column[1:]) & settled[column[:-1]])
    return (column[below], cuts.midpoints(key[below], key[below + 1])), settled
