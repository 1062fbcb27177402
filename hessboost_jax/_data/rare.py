"""The values that the sample missed, in columns that would give each value a bin.

A flag that is set in a few of millions of rows is often absent from the sample, and no tree could then split on it. So
a column that has *few values* in the sample is read in full: a numeric one with at most `max_bins`, or a categorical
one with fewer than `max_levels`. Its first `MOST_ROWS` rows with another value join its sample, each with an integer
weight of 1, which is too little to move a quantile. Other columns, and so most dense data, are read no further.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data import cuts, row_arrays
from hessboost_jax._data.frames import Frame, canonical_numbers, label_positions
from hessboost_jax._data.schema import Schema, fits_float32, float_keys, is_missing, level_numbers, narrow, widen
from hessboost_jax._data.series import Column
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._numerics import floats, keys
from hessboost_jax._programs.program import program
from hessboost_jax._programs.threads import in_threads, threads_for

MOST_ROWS = 1 << 16
_BLOCK_ROWS, _BLOCK_COLUMNS = 1 << 16, 32
_TILE_CELLS = 1 << 20
_COMPARED_ONE_BY_ONE = 8
"""Up to so many values, a comparison with each is quicker than a sort."""


def _comparable(values: np.ndarray) -> np.ndarray:
    """NumPy sorts short types slowly, and bfloat16 wrongly if it holds NaN."""
    return narrow(values) if fits_float32(values.dtype) else values


def _is_present(column: Column, values: np.ndarray, missing: float | None) -> np.ndarray:
    if column.kind == "text":
        return np.ones(len(values), bool)
    if fits_float32(values.dtype):
        return float_keys(narrow(values), missing) != keys.MISSING
    return ~is_missing(widen(values), missing)


def few_values(
    schema: Schema, feature: int, column: Column, counts: np.ndarray, max_bins: int, max_levels: int
) -> tuple[Column, np.ndarray] | None:
    """The distinct values of a column's sample and their weights, if they are few."""
    limit = max_levels - 1 if column.categorical or feature in schema.categorical else max_bins
    # The first rows give most columns away. NaN and the named missing value may come on top of the limit.
    head = slice(4 * limit + 8)
    if len(np.unique(_comparable(column.values[head][counts[head] > 0]))) > limit + 2:
        return None
    values, counts = cuts.weighed_values(_comparable(column.values[counts > 0]), counts[counts > 0])
    if _is_present(column, values, schema.missing).sum() > limit:
        return None
    return column._replace(values=values, null=np.zeros(len(values), bool)), counts.astype(np.int32)


def _outside(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """The places of the values that are neither NaN nor in `seen`."""
    values = _comparable(values)
    if len(seen) <= _COMPARED_ONE_BY_ONE:
        return np.flatnonzero(_differs(values, seen))
    ordered = np.sort(values)
    distinct = np.append(ordered[:1], ordered[1:][ordered[1:] > ordered[:-1]])
    new = distinct[~np.isin(distinct, seen)]
    return np.flatnonzero(np.isin(values, new)) if len(new) else np.zeros(0, np.intp)


def _differs(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    other = values == values  # False for NaN.
    for value in seen:
        other &= values != value
    return other


def _complete(x: np.ndarray, seen: Mapping[int, Column]) -> set[int]:
    """The columns that have a handful of values in the sample, and no other in any row.

    They are compared all at once: with calls for each, the threads would mostly wait for Python's lock.
    """
    features = np.array([f for f, column in seen.items() if 0 < len(column.values) <= _COMPARED_ONE_BY_ONE], int)
    if not len(features):
        return set()
    most, height = max(len(seen[f].values) for f in features), max(1, _TILE_CELLS // len(features))
    table = np.stack([np.resize(seen[f].values, most) for f in features], 1)

    def has_other(first: int) -> Any:
        return _differs(_comparable(x[first : first + height, features]), table).any(0)

    tiles = in_threads(has_other, range(0, len(x), height), threads_for(len(x) * len(features)))
    return set(features[~functools.reduce(np.logical_or, tiles, np.zeros(len(features), bool))].tolist())


def _in_frame(x: Frame, feature: int, seen: Column) -> tuple[np.ndarray, np.ndarray]:
    column, known = x.columns[feature], seen.values
    # A sample from several processes has its own codes.
    if column.kind == seen.kind == "text" and column.texts is not seen.texts:
        known = label_positions(column.texts, [seen.texts[code] for code in known.tolist()])
    rows = _outside(column.values, known)
    rows = rows[~column.null[rows]]
    return rows, column.values[rows]


def _in_sparse(by_column: Any, feature: int, seen: Column) -> tuple[np.ndarray, np.ndarray]:
    stored = slice(*by_column.indptr[feature : feature + 2])
    rows, values = by_column.indices[stored], by_column.data[stored]
    if 0 not in seen.values:  # Then the entries that are not stored are rare too.
        rows, values = np.arange(by_column.shape[0]), by_column[:, [feature]].toarray()[:, 0]
    places = _outside(values, seen.values)
    return rows[places], values[places]


def _in_array(x: np.ndarray, seen: Mapping[int, Column]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A block at a time, as a column of a row-major array is slow to read alone."""

    def search(features: list[int], first: int) -> list[np.ndarray]:
        block = np.ascontiguousarray(x[first : first + _BLOCK_ROWS, features].T)
        return [first + _outside(values, seen[f].values) for f, values in zip(features, block, strict=True)]

    def by_column(every: list[int]) -> Iterator[np.ndarray]:
        for start in range(0, len(every), _BLOCK_COLUMNS):
            features = every[start : start + _BLOCK_COLUMNS]
            threads = threads_for(len(x) * len(features))
            blocks = in_threads(functools.partial(search, features), range(0, len(x), _BLOCK_ROWS), threads)
            yield from map(np.concatenate, zip(*blocks, strict=True))

    complete = _complete(x, seen)
    found = by_column([feature for feature in seen if feature not in complete])
    for feature in seen:
        rows = np.zeros(0, np.intp) if feature in complete else next(found)
        yield rows, x[rows, feature]


def find_rare(
    x: Any, weight: Any, seen: Mapping[int, Column], missing: float | None, ids: np.ndarray | None = None
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each feature of `seen`, with the host rows that join its sample, and their values. `ids` orders the rows."""
    if isinstance(x, Frame):
        found: Any = in_threads(lambda item: _in_frame(x, *item), seen.items(), threads_for(len(x) * len(seen)))
    elif isinstance(x, Sparse):
        by_column = x.matrix.tocsc() if seen else None
        found = (_in_sparse(by_column, *item) for item in seen.items())
    else:
        found = _in_array(x, seen)
    counted = row_arrays.counted(weight)
    for feature, (rows, values) in zip(seen, found, strict=True):
        if counted is not None:
            rows, values = rows[counted[rows]], values[counted[rows]]
        places = np.flatnonzero(_is_present(seen[feature], values, missing))
        places = (places if ids is None else places[np.argsort(ids[rows[places]])])[:MOST_ROWS]
        yield feature, rows[places], values[places]


def with_rare_values(
    x: Any, weight: Any, few: Mapping[int, tuple[Column, np.ndarray]], schema: Schema
) -> Iterator[tuple[int, tuple[Column, np.ndarray]]]:
    """The results of `few_values` by feature, each with its rare values in the host rows `x`."""
    for feature, _, values in find_rare(x, weight, {f: column for f, (column, _) in few.items()}, schema.missing):
        column, counts = few[feature]
        counts, values = np.append(counts, np.ones(len(values), np.int32)), _comparable(values)
        column = column._replace(values=np.append(column.values.astype(values.dtype), values), null=counts == 0)
        yield feature, (canonical_numbers(column) if isinstance(x, Frame) else column, counts)


@program(static=(5, 6))
def choose_again(
    x: Array,
    weight: Array | None,
    features: Array,
    few: Array,
    chosen: cuts.Chosen,
    missing: float | None,
    choose: Callable[[Array, Array, int], cuts.Chosen],
) -> Array:
    """On the device: `chosen.table`, which has a row for each of `features`, with the rare values of the `few`."""
    x, weight = lax.stop_gradient((x, weight))
    ranks = jnp.cumsum(few, dtype=jnp.int32)

    def complete(done: Array, table: Array) -> Array:
        # The next feature with few values. The loop skips the others, which are never read in full.
        row = (ranks <= done).sum(dtype=jnp.int32)
        seen, counts = chosen.values[row], chosen.weight[row]
        column = float_keys(lax.dynamic_index_in_dim(x, features[row], 1), missing)
        unseen = ((column != keys.MISSING) & (level_numbers(seen[None], column) == 0))[:, 0]
        unseen = unseen if weight is None else unseen & (weight >= floats.TINY)

        def with_unseen(*_: Array) -> Array:
            rare = cuts.gather(column[:, 0], unseen, min(MOST_ROWS, len(x)))
            ones = (rare != keys.BEYOND).astype(jnp.int32)
            return choose(jnp.concatenate([seen, rare]), jnp.concatenate([counts, ones]), table.shape[1]).table

        # A loop of one iteration or none, as Metal has no conditional.
        new = lax.fori_loop(np.int32(0), unseen.any().astype(jnp.int32), with_unseen, table[row])
        return lax.dynamic_update_index_in_dim(table, new, row, 0)

    return lax.fori_loop(np.int32(0), ranks[-1], complete, chosen.table)
