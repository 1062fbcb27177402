"""Bin edges from a sample of the rows."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data import cuts, numeric_text, ragged_edges, rare, row_arrays, wide
from hessboost_jax._data.frames import Frame, as_labels, title
from hessboost_jax._data.inputs import read_features, sample_columns
from hessboost_jax._data.layout import Layout, size_for
from hessboost_jax._data.ragged_edges import RaggedEdges
from hessboost_jax._data.schema import (
    TIME_KINDS,
    Schema,
    column_keys,
    fits_float32,
    float_keys,
    is_missing,
    narrow,
    widen,
)
from hessboost_jax._data.series import Column
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._data.sparse_edges import few_valued_edges
from hessboost_jax._numerics import floats, hashing, keys
from hessboost_jax._numerics.pytrees import is_traced, off_mesh, pytree, static
from hessboost_jax._programs.program import program, to_device
from hessboost_jax._programs.threads import in_threads, threads_for
from hessboost_jax._settings import checks
from hessboost_jax._typing import ArrayLike, Features, Integer, RowValues
from hessboost_jax._warnings import warn

MAX_BINS = 65_535
SAMPLE_SIZE = 200_000
_COLUMNS_AT_ONCE = 32
_COLUMNS_NAMED = 5
_DRAWS_AT_ONCE = 1 << 17
_LONG_COLUMN = 1 << 14


class BinningParams(NamedTuple):
    """The checked settings of `fit_bins`. `rare_values` is off if the sample's `size` takes in all rows."""

    size: int
    max_bins: int
    max_levels: int
    rare_values: bool


@pytree
class Bins:
    """How each feature's values map to bins. Made by `fit_bins`.

    Attributes:
        edges: int32[features, bins]. The highest key of bins 1, 2, ... of each numeric feature, padded with `BEYOND`.
        levels: int32[categorical features, levels], or None. The sorted keys of bins 1, 2, ..., padded alike.
    """

    edges: Array
    levels: Array | None
    schema: Schema = static()
    layout: Layout = static()

    def cuts(self, feature: int | str) -> np.ndarray:
        """What the bins of one feature, given by its index or its name, stand for. It cannot be traced.

        Returns:
            For a numeric feature, the rising cuts: bin i + 1 holds the values up to `cuts[i]` that no earlier bin does,
            and one more bin holds the rest. They are float32 unless the column is wide, and times are in seconds. For
            a categorical feature, the levels: bin i + 1 holds `cuts[i]`. Bin 0 is for missing values.

        Examples:
            >>> bins = hb.fit_bins([[1, 7], [2, 3], [4, 7]], categorical=[1])
            >>> bins.cuts(0).tolist(), bins.cuts(1).tolist()
            ([1.5, 3.0], [3.0, 7.0])
        """
        if is_traced(self):
            raise TypeError("The number of cuts is known only on the host; call cuts outside jit and vmap.")
        if self.edges.ndim != 2:
            raise ValueError(f"This is a stack of bins with leading shape {self.edges.shape[:-2]}; take one of them.")
        schema, names = self.schema, self.schema.names or ()
        if isinstance(feature, str):
            if feature not in names:
                raise ValueError(f"No feature is named {feature!r}.{checks.suggestion(feature, names)}")
            feature = names.index(feature)
        feature = checks.whole("feature", feature, 0, schema.num_features - 1)
        if feature in schema.categorical:
            row = np.asarray(self.levels)[schema.categorical.index(feature)]
        else:
            row = np.asarray(self.edges)[feature]
        row = row[row != keys.BEYOND]
        if feature in schema.labels:
            return np.array(schema.labels[feature], object)[row]
        return schema.tables[feature][row] if feature in schema.tables else keys.from_keys(row)

    def __repr__(self) -> str:
        return f"Bins(features={self.schema.num_features}, categorical={list(self.schema.categorical)})"


def fit_bins(
    X: Features,
    *,
    max_bins: int = 255,
    weight: RowValues | None = None,
    categorical: Sequence[int | str] | ArrayLike | None = None,
    seed: Integer = 0,
    missing: float | None = None,
    max_levels: int = MAX_BINS,
    sample_size: int = SAMPLE_SIZE,
    rare_values: bool = True,
) -> Bins:
    """Chooses bins at the weighted quantiles of a seeded sample.

    A column with at most `max_bins` distinct values gets a bin for each. Missing values have a bin besides, and
    infinities are ordinary values. Rows of weight 0 are never sampled. float64 and int64 columns keep their width
    where float32 would blur them; traced floats are read as float32, and traced 32-bit integers are refused.

    Args:
        X: [rows, features]: an array, a data frame or a SciPy sparse matrix.
        max_bins: The most bins of a numeric feature, up to 65,535. Over 255 they take two bytes a row.
        weight: [rows].
        categorical: Indices or names of the columns whose whole numbers name levels, or a mask of them. A frame's
            columns of text or categories are categorical in any case.
        seed: Picks the sample.
        missing: A value to read as missing, besides NaN.
        max_levels: A categorical feature keeps this many of its heaviest levels; others count as missing. Under `jit`
            room is made for all of them, so set it near the true number there.
        sample_size: Rows in the sample.
        rare_values: Whether categorical columns, and those with at most `max_bins` values in the sample, are searched
            for values that the sample missed. Without it, a flag that is set in very few rows may get no bin.

    Returns:
        The bins, for `dataset`.

    Examples:
        >>> hb.fit_bins(X, max_bins=63)
        Bins(features=3, categorical=[])
        >>> hb.fit_bins([[0.5, 3], [1.5, 7]], categorical=[1])
        Bins(features=2, categorical=[1])
    """
    return with_padded_edges(
        choose_bins(X, max_bins, weight, categorical, seed, missing, max_levels, sample_size, rare_values)
    )


def choose_bins(
    X: Features,
    max_bins: int,
    weight: RowValues | None,
    categorical: Sequence[int | str] | ArrayLike | None,
    seed: Integer,
    missing: float | None,
    max_levels: int,
    sample_size: int,
    rare_values: bool,
) -> Bins:
    """`fit_bins`, but with `RaggedEdges` if the host chose them."""
    x, weight = off_mesh(read_features(X)), off_mesh(weight)
    rows = row_arrays.count_rows(x)
    if is_traced(x) and jnp.issubdtype(x.dtype, jnp.integer) and not fits_float32(x.dtype):
        raise TypeError(
            f"X is a traced {x.dtype} array, and traced bins are chosen in float32, which merges integers beyond "
            "2**24. If its values are smaller, pass X.astype('float32'); else call fit_bins outside the transformation."
        )
    params = check_limits(rows, max_bins, max_levels, sample_size, rare_values)
    seed = seed if is_traced(seed) else np.uint32(checks.whole("seed", seed, 0, 2**32 - 1))
    weight = row_arrays.weights(weight, rows)
    schema = given_schema(x, categorical, missing)
    if isinstance(x, Frame | Sparse) and is_traced(weight, seed):
        raise TypeError(
            "The bins of a frame or a sparse matrix are chosen on the host, but weight or seed is traced. Call "
            "fit_bins outside the transformation."
        )

    on_accelerator = isinstance(x, jax.Array) and not is_traced(x) and next(iter(x.devices())).platform != "cpu"
    if is_traced(x, weight, seed) or (on_accelerator and fits_float32(x.dtype)):
        if not is_traced(x) and not fits_float32(x.dtype):
            _refuse_wide(schema, np.asarray(x), params)
        return _build_bins(schema, *_fit_on_device(narrow(x), weight, seed, schema, params))
    return host_bins(np.asarray(x) if isinstance(x, jax.Array) else x, weight, seed, schema, params)


def with_padded_edges(bins: Bins) -> Bins:
    """`bins` as a caller may see them."""
    if not isinstance(edges := bins.edges, RaggedEdges):
        return bins
    return dataclasses.replace(bins, edges=to_device(ragged_edges.padded(edges, bins.layout.largest(False) - 1)))


def check_limits(rows: int, max_bins: Any, max_levels: Any, sample_size: Any, rare_values: Any) -> BinningParams:
    max_bins = checks.whole("max_bins", max_bins, 2, MAX_BINS)
    size = min(rows, checks.whole("sample_size", sample_size, 1, 1 << 24))
    rare_values = checks.flag("rare_values", rare_values) and size < rows
    max_levels = min(rows if rare_values else size, checks.whole("max_levels", max_levels, 1, MAX_BINS))
    return BinningParams(size, max_bins, max_levels, rare_values)


def given_schema(x: Any, categorical: Any, missing: Any) -> Schema:
    """What the arguments say of the columns, before any value is read."""
    names = x.names if isinstance(x, Frame) else None
    return Schema(x.shape[1], _categorical(categorical, x.shape[1], names), _missing(missing), names=names)


def host_bins(
    x: Any, weight: Any, seed: Any, schema: Schema, params: BinningParams, picked: np.ndarray | None = None
) -> Bins:
    """The bins of host rows, with `RaggedEdges`. `picked` is the sample, if it has been drawn already."""
    bins = _build_bins(*_fit_on_host(x, weight, seed, schema, params, picked))
    if isinstance(x, Frame):
        _warn_of_types(x, schema, bins.schema)
    return bins


def _warn_of_types(x: Frame, given: Schema, found: Schema) -> None:
    """One warning for the columns whose type is probably an accident."""
    strays, blurred = [], []
    for feature in found.categorical:
        column, name = x.columns[feature], title(x.names, feature)
        if feature not in given.categorical and (stray := numeric_text.stray_value(column.texts)):
            strays.append(f"{name} is text, so it is read as {len(column.texts):,} categories: {stray}. ")
        elif feature in found.tables and column.dtype == np.float32 and np.abs(found.tables[feature]).max() > 2**24:
            blurred.append(f"{name} has float32 categories beyond 2**24, where that type merges neighbours. ")
    remedies = (
        "Read such a column as numbers, with na_values, decimal or thousands in pandas.read_csv; or name it in "
        "categorical if these are levels. ",
        "Make the categories from integers or float64.",
    )
    message = "".join(
        "".join(each[:_COLUMNS_NAMED]) + remedy
        for each, remedy in zip((strays, blurred), remedies, strict=True)
        if each
    )
    if message:
        warn(message.strip())


def _categorical(categorical: Any, features: int, names: tuple[str, ...] | None) -> tuple[int, ...]:
    if hasattr(categorical, "to_list"):  # Such as a frame's columns.
        categorical = categorical.to_list()
    entries = () if categorical is None else checks.sequence("categorical", categorical)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        if len(entries) != features:
            raise ValueError(f"categorical is a mask of {len(entries)} entries, but X has {features} features.")
        return tuple(np.flatnonzero(entries).tolist())
    place = {name: feature for feature, name in enumerate(names or ())}
    for entry in entries:
        if isinstance(entry, str) and entry not in place:
            cause = "X's columns have no names" if names is None else "X has no such column"
            raise ValueError(f"categorical names {entry!r}, but {cause}.{checks.suggestion(entry, place)}")
    indices = (place[entry] if isinstance(entry, str) else entry for entry in entries)
    return tuple(sorted({checks.whole("each index in categorical", index, 0, features - 1) for index in indices}))


def _missing(missing: Any) -> float | None:
    if missing is not None and (isinstance(missing, bool) or not isinstance(missing, numbers.Real)):
        raise TypeError(f"missing must be a number or None; got {missing!r}.")
    if missing is None or math.isnan(missing):
        return None
    value: Any = missing
    return int(value) if float(value).is_integer() and abs(int(value)) <= 2**63 else float(value)


def sample_priority(ids: Any, weight: Any, seed: Any, xp: Any) -> Any:
    """int32. The sample takes the rows where it is lowest, and of equal ones those with the lowest ids."""
    draws = hashing.draw(hashing.draw(seed.astype(np.uint32), hashing.Stream.BIN_SAMPLE), ids)
    # 30 bits of the draw stay below BEYOND, so rows of weight 0 come last.
    return xp.where(weight >= floats.TINY, (draws >> np.uint32(2)).astype(np.int32), keys.BEYOND)


def _sample(rows: int, weight: Any, seed: Any, size: int, xp: Any, picked: Any = None) -> tuple[Any, Any]:
    """The `size` counted rows with the lowest draws, unless they are `picked` already, and their integer weights."""
    weight = xp.broadcast_to(np.float32(1), (rows,)) if weight is None else weight
    if size == rows:
        picked = slice(None)
    elif picked is None and xp is np:
        picked = _lowest_rows(weight, seed, size)
    elif picked is None:
        ids = jnp.arange(rows, dtype=np.int32)
        picked = lax.sort((sample_priority(ids, weight, seed, jnp), ids), num_keys=1, is_stable=True)[1][:size]
    weight = weight[picked]
    return picked, cuts.integer_weights(xp.where(weight >= floats.TINY, weight, np.float32(0)))


def _lowest_rows(weight: np.ndarray, seed: Any, size: int) -> np.ndarray:
    """The sample's rows, in order."""
    priority = np.empty(len(weight), np.int32)

    def draw(first: int) -> None:
        own = slice(first, min(first + _DRAWS_AT_ONCE, len(weight)))
        priority[own] = sample_priority(np.arange(first, own.stop, dtype=np.int32), weight[own], seed, np)

    list(in_threads(draw, range(0, len(weight), _DRAWS_AT_ONCE), threads_for(len(weight))))
    last = np.partition(priority, size - 1)[size - 1]
    taken = priority < last
    # Of equal draws the first are taken, as by the device's stable sort.
    taken[np.flatnonzero(priority == last)[: size - np.count_nonzero(taken)]] = True
    return np.flatnonzero(taken)


@program(static=(3, 4, 5, 6))
def _choose_on_device(
    x: Array, weight: Array | None, seed: Array, schema: Schema, size: int, max_bins: int, max_levels: int
) -> tuple[cuts.Chosen, cuts.Chosen | None]:
    """From the sample alone: edges for every feature, and levels for the categorical ones."""
    x, weight = lax.stop_gradient((x, weight))
    picked, counts = _sample(len(x), weight, seed, size, jnp)
    sample = float_keys(x[picked], schema.missing).T
    # A few features at a time, to bound the memory of the sorts.
    batches = -(-len(sample) // _COLUMNS_AT_ONCE)
    batched = jnp.pad(sample, ((0, -len(sample) % batches), (0, 0))).reshape(batches, -1, size)
    edges = lax.map(jax.vmap(lambda column: cuts.edges(column, counts, max_bins)), batched)
    edges = jax.tree.map(lambda array: lax.collapse(array, 0, 2)[: len(sample)], edges)
    if not schema.categorical:
        return edges, None
    categorical = np.array(schema.categorical)
    edges = edges._replace(table=edges.table.at[categorical].set(keys.BEYOND))
    return edges, lax.map(lambda column: cuts.levels(column, counts, max_levels), sample[categorical])


def _fit_on_device(x: Any, weight: Any, seed: Any, schema: Schema, params: BinningParams) -> tuple[Array, Array | None]:
    edges, levels = _choose_on_device(x, weight, seed, schema, params.size, params.max_bins, params.max_levels)

    def complete(chosen: cuts.Chosen, features: Any, most: Any, choose: Any) -> Array:
        if not params.rare_values:
            return chosen.table
        few = (chosen.count if is_traced(chosen) else np.asarray(chosen.count)) <= most
        if not is_traced(few) and not few.any():
            return chosen.table
        return rare.choose_again(x, weight, np.array(features, np.int32), few, chosen, schema.missing, choose)

    every = np.arange(schema.num_features)
    most = np.where(np.isin(every, schema.categorical), -1, params.max_bins).astype(np.int32)
    return (
        complete(edges, every, most, cuts.edges),
        None if levels is None else complete(levels, schema.categorical, params.max_levels - 1, cuts.levels),
    )


class _Choice(NamedTuple):
    """One column's edges or levels as keys, and what its schema must hold to give those keys."""

    kind: str
    categorical: bool
    keys: np.ndarray
    table: np.ndarray | None = None
    labels: tuple[Any, ...] | None = None


def _choose(schema: Schema, params: BinningParams, feature: int, column: Column, counts: np.ndarray) -> _Choice:
    if _has_labels(column):
        values, weight = cuts.weighed_values(column.values, counts)
        kept = cuts.heaviest(weight, params.max_levels)
        return _Choice(
            column.kind, True, _first_keys(kept.sum(), params.max_levels), None, as_labels(column, values[kept])
        )
    if categorical := column.categorical or feature in schema.categorical:
        codes = widen(column.values[counts > 0])
        _refuse_fractions(title(schema.names, feature), codes[~is_missing(codes, schema.missing)], schema.missing)
    # Where float32 merges so few values, the column is not wide either.
    elif (
        schema.missing is None
        and (found := cuts.edges_by_rank(narrow(column.values), counts, params.max_bins)) is not None
    ):
        return _Choice(column.kind, False, found)
    find, limit = (wide.level_table, params.max_levels) if categorical else (wide.cut_table, params.max_bins)
    table = None if fits_float32(column.values.dtype) else find(column.values, counts, schema.missing, limit)
    if table is not None:
        return _Choice(column.kind, categorical, _first_keys(len(table), limit), table)
    choose = cuts.levels if categorical else cuts.edges
    return _Choice(column.kind, categorical, choose(column_keys(schema, feature, column.values), counts, limit).table)


def _fit_on_host(
    x: Any, weight: Any, seed: Any, schema: Schema, params: BinningParams, picked: np.ndarray | None = None
) -> tuple[Schema, RaggedEdges, np.ndarray | None]:
    weight, limits = None if weight is None else np.asarray(weight), (params.max_bins, params.max_levels)

    def choose_unless_few(item: tuple[int, tuple[Column, np.ndarray]]) -> Any:
        feature, given = item
        few = rare.few_values(schema, feature, *given, *limits) if params.rare_values else None
        return few or _choose(schema, params, feature, *given)

    picked, counts = _sample(len(x), weight, seed, params.size, np, picked)
    if isinstance(x, Sparse) and (params.rare_values or params.size == len(x)):
        known, settled = few_valued_edges(x, weight, int(np.count_nonzero(counts)), schema, params.max_bins)
    else:
        known, settled = (np.zeros(0, int), np.zeros(0, np.int32)), np.zeros(x.shape[1], bool)
    features = np.flatnonzero(~settled).tolist()
    sample = sample_columns(Sparse(x.matrix[:, features]) if settled.any() else x, picked, counts)
    # Short columns would keep the threads waiting for Python's lock.
    length = x.matrix.nnz * params.size // math.prod(x.shape) if isinstance(x, Sparse) else params.size
    threads = threads_for(length * x.shape[1]) if length >= _LONG_COLUMN else 1
    chosen = dict(
        zip(features, in_threads(choose_unless_few, zip(features, sample, strict=True), threads), strict=True)
    )
    few = {feature: each for feature, each in chosen.items() if not isinstance(each, _Choice)}
    for feature, given in rare.with_rare_values(x, weight, few, schema):
        chosen[feature] = _choose(schema, params, feature, *given)

    schema = dataclasses.replace(
        schema,
        categorical=tuple(feature for feature, each in chosen.items() if each.categorical),
        tables={feature: each.table for feature, each in chosen.items() if each.table is not None},
        labels={feature: each.labels for feature, each in chosen.items() if each.labels is not None},
        times={feature: each.kind for feature, each in chosen.items() if each.kind in TIME_KINDS},
    )
    own = {feature: each.keys[each.keys != keys.BEYOND] for feature, each in chosen.items() if not each.categorical}
    owner = np.concatenate([known[0], *(np.full(len(each), feature) for feature, each in own.items())])
    edges = ragged_edges.from_pairs(owner, np.concatenate([known[1], *own.values()]), x.shape[1])
    return schema, edges, np.stack([chosen[each].keys for each in schema.categorical]) if schema.categorical else None


def _has_labels(column: Column) -> bool:
    """Text has, and so have categories such as 0.5, which no categorical array can hold."""
    values = column.values
    if not column.categorical or values.dtype.kind != "f":
        return column.kind == "text"
    return column.kind == "text" or bool(np.isfinite(values).all() and np.any(values != np.floor(values)))


def _first_keys(count: int, size: int) -> np.ndarray:
    """The positions in a table of `count` entries, padded to `size`."""
    return np.pad(np.arange(count, dtype=np.int32), (0, size - count), constant_values=keys.BEYOND)


def _refuse_fractions(name: str, codes: np.ndarray, missing: float | None) -> None:
    odd = codes[
        (~np.isfinite(codes) | (codes != np.floor(codes))) & (float_keys(narrow(codes), missing) != keys.MISSING)
    ]
    if odd.size:
        raise ValueError(f"{name} is categorical, so it must hold whole numbers or NaN; it holds {odd[0]}.")


def _refuse_wide(schema: Schema, x: np.ndarray, params: BinningParams) -> None:
    if tables := _fit_on_host(x, None, np.uint32(0), schema, params)[0].tables:
        raise TypeError(
            f"Columns {sorted(tables)} hold values that float32 cannot tell apart, so their bins must be chosen on "
            "the host, but weight or seed is traced. Call fit_bins outside the transformation."
        )


def _build_bins(schema: Schema, edges: Any, levels: Any) -> Bins:
    """Sets aside room for each feature: as much as its bins need if they are known, else as much as they could."""
    categorical = list(schema.categorical)
    if is_traced(edges):
        values = np.full(schema.num_features, edges.shape[1])
        values[categorical] = 0 if levels is None else levels.shape[1]
    else:
        edges = jax.device_get(edges)
        values = ragged_edges.edge_counts(edges) + 1
        if levels is not None:
            levels = np.asarray(levels)
            values[categorical] = (levels != keys.BEYOND).sum(1)
            for feature, row in zip(categorical, levels, strict=True):
                if feature not in schema.tables and feature not in schema.labels:
                    _refuse_fractions(title(schema.names, feature), keys.from_keys(row[row != keys.BEYOND]), None)
    layout = Layout(tuple(size_for(int(count), f in categorical) for f, count in enumerate(values)), schema.categorical)

    def resize(table: Any, width: int) -> Array:
        padding = ((0, 0), (0, max(0, width - table.shape[1])))
        return to_device(keys.namespace(table).pad(table[:, :width], padding, constant_values=keys.BEYOND))

    return Bins(
        edges=edges if isinstance(edges, RaggedEdges) else resize(edges, layout.largest(False) - 1),  # type: ignore[arg-type]
        levels=None if levels is None else resize(levels, layout.largest(True) - 1),
        schema=schema,
        layout=layout,
    )
