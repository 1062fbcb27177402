"""Runs padded to common shapes, so that similar ones share their compiled programs. No bit of a model changes.

- Rows are added with weight 0. They come last, so the others keep the numbers that their random draws are hashed from.
- A toy table also gets columns that are all missing, which no split can use, unless features are sampled.
- The schema loses its names and tables. They differ from fold to fold, and training reads only the bins.
- The limit on leaves is rounded up in `Config`, and the exact one moves to `Hyper`. So does a leaf-wise one on depth.
- A run from nothing takes the form of a warm start, with margins for its validation sets.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from hessboost_jax._data import row_arrays
from hessboost_jax._data.bins import Bins
from hessboost_jax._data.dataset import Dataset, Masked
from hessboost_jax._data.layout import Layout
from hessboost_jax._data.queries import Queries
from hessboost_jax._data.ragged_edges import RaggedEdges
from hessboost_jax._data.schema import Schema
from hessboost_jax._fit.run import Run
from hessboost_jax._formats.snapshots import Snapshot
from hessboost_jax._model.merge import Lookup, adopt
from hessboost_jax._model.model import Model
from hessboost_jax._model.resize import power_of_two, resized, with_length
from hessboost_jax._numerics import keys, sums
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper
from pallas_kernels.packing import WINDOW
from pallas_kernels.sparse_rows import CommonCells, SparseRows

_TOY_ROWS = 512
_COARSE_UP_TO = 1 << 13
_LEAST_LEAVES = 32
_SMALL_HISTOGRAMS = 1 << 12
"""Leaves times columns, whose histograms take 8 MiB. Up to here, more room for leaves costs no time to speak of."""
_FEW_SETS = 2
_FEATURE_SHARES = ("colsample_bytree", "colsample_bylevel", "colsample_bynode")
_SUMS = ("sums", "best_sums", "origin")


def bucket(count: int, least: int = _TOY_ROWS) -> int:
    """`count` rounded up: to a power of two while that costs little, and beyond that by at most a sixteenth."""
    if count <= _COARSE_UP_TO:
        return max(least, power_of_two(count))
    return count + -count % (1 << (count.bit_length() - 5))


def pad(run: Run) -> Run:
    """`run` in common shapes, as far as that is sure to give the same model and history. It may be unbinned."""
    config, hyper = _pad_limits(run)
    pads_rows = _may_pad_rows(run)
    rows = bucket(run.data.num_rows) if pads_rows else None
    bins = _pad_bins(run.data.bins, _features(run) if pads_rows else run.data.bins.layout.num_features)
    head, valid = resolve_objective(run.config, run.data).head, {}
    for name, each in run.valid.items():
        if each.margin is None and run.model is None:
            each = dataclasses.replace(each, margin=jax.device_put(np.zeros(head.shape(each.num_rows), np.float32)))
        valid[name] = _pad_data(each, bins, rows and _valid_rows(each.num_rows, rows, len(run.valid)))
    data = _pad_data(run.data, bins, rows)
    # Without weights, packed precision may count rows in place of rounding their Hessians.
    if pads_rows and config.precision == "packed" and run.data.weight is None:
        data = Masked(**vars(data))
    padded = dataclasses.replace(run, config=config, hyper=hyper, data=data, valid=valid, unpadded=run)
    return padded if run.model is None else _with_warm_start(padded, run)


def pad_rows(arrays: Any, queries: Queries | None, rows: int) -> tuple[Any, Queries | None]:
    """A pytree of per-row arrays with zeros added, and the queries to match. It must hold the rows' weights."""
    return jax.tree.map(lambda array: _grow(array, rows), arrays), queries and _pad_queries(queries, rows)


def unpad(model: Model, run: Run, rounds: int | None = None) -> Model:
    """The model of `run.unpadded`, on the host, from the first `rounds` of that of `run`; by default from all."""
    given = run.unpadded or run
    leaves = max(given.config.leaf_limit, 0 if given.model is None else given.model.leaves.shape[2])
    return resized(model, int(model.num_rounds) if rounds is None else rounds, leaves).replace(schema=given.schema)


def unpad_snapshot(snapshot: Snapshot, run: Run) -> Snapshot:
    """What the run would have saved without padding."""
    return _with_rows(snapshot, (run.unpadded or run).data.num_rows)._replace(model=unpad(snapshot.model, run))


def pad_snapshot(snapshot: Snapshot, run: Run, like: Model) -> Snapshot:
    """The reverse, with the leaves and the schema of `like`. Another run's columns stay, so that they are refused."""
    model = resized(snapshot.model, snapshot.model.max_rounds, like.leaves.shape[2])
    model = model.replace(schema=like.schema) if model.schema == (run.unpadded or run).schema else model
    return _with_rows(snapshot, run.data.num_rows)._replace(model=model)


def _with_rows(snapshot: Snapshot, rows: int) -> Snapshot:
    arrays = {name: with_length(each, rows, 1) if name in _SUMS else each for name, each in snapshot.arrays.items()}
    return snapshot._replace(arrays=arrays)


def _may_pad_rows(run: Run) -> bool:
    config, rows, metrics = run.config, bucket(run.data.num_rows), run.compiled_metrics or ()
    # A user's own functions may read rows of weight 0, or hold arrays with an entry for each row.
    if not isinstance(config.objective, str) or not all(isinstance(metric, str) for metric in metrics):
        return False
    overflows = config.precision == "packed" and rows * config.packed_levels >= 2**31
    return not overflows and all(2 * each.num_rows <= sums.MAX_ROWS for each in (run.data, *run.valid.values()))


def _valid_rows(count: int, training: int, sets: int) -> int:
    """Many sets take coarser shapes, as the loop has code for each shape. The training set among them keeps its own."""
    return bucket(count) if sets <= _FEW_SETS or bucket(count) == training else max(_TOY_ROWS, power_of_two(count))


def _features(run: Run) -> int:
    config, layout = run.config, run.data.bins.layout
    sampled = any(name in run.schedule or np.any(getattr(run.hyper, name) != 1) for name in _FEATURE_SHARES)
    constrained = config.monotone_constraints is not None or config.interaction_constraints is not None
    if run.data.num_rows > _TOY_ROWS or sampled or constrained or layout.packing.wide:
        return layout.num_features
    return layout.packing.narrow_windows  # Rows and histograms have room for these anyway.


def _pad_limits(run: Run) -> tuple[Config, Hyper]:
    config, hyper, limit = run.config, run.hyper, run.config.leaf_limit
    if run.schedule.keys() & {"max_leaves", "max_depth"}:
        return config, hyper
    least = min(_LEAST_LEAVES, power_of_two(_SMALL_HISTOGRAMS // run.data.bins.layout.packing.windows))
    hyper = hyper.replace(max_leaves=_lower(hyper.max_leaves, limit))
    if config.growth == "leafwise":
        hyper = hyper.replace(max_depth=_lower(hyper.max_depth, config.max_depth))
        return config.replace(max_leaves=max(least, power_of_two(limit)), max_depth=None), hyper
    return config.replace(max_leaves=power_of_two(limit)), hyper


def _lower(limits: Any, limit: int | None) -> Any:
    """The lower of two limits, where 0 and None are none. There may be one of the first for each member of a sweep."""
    return limits if limit is None else np.where(np.greater(limits, 0), np.minimum(limits, limit), limit)


def _with_warm_start(padded: Run, run: Run) -> Run:
    """The model is matched to the bins first, as that needs the schemas."""
    assert run.model is not None
    leaves = max(padded.config.leaf_limit, power_of_two(run.model.leaves.shape[2]))
    model, lookup = adopt(resized(run.model, padded.max_rounds, leaves), run.data.bins)
    bins = padded.data.bins
    lookup = Lookup(**vars(lookup) | {"edges": _pad_edges(lookup.edges, bins.layout)})
    return dataclasses.replace(
        padded,
        model=model.replace(schema=bins.schema, head=resolve_objective(run.config, run.data).head),
        lookup=lookup,
        margin=_grow(run.margin, padded.data.num_rows),
        unpadded=dataclasses.replace(run, model=run.model.replace(schema=model.schema)),
    )


def _grow(array: Any, length: int, fill: Any = 0) -> Any:
    """`array` with this many rows. It goes by way of the host, where that compiles nothing."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((length, *array.shape[1:]), array.dtype)
    if isinstance(array, jax.Array) and len(array) == length:
        return array
    return jax.device_put(with_length(array, length, fill=fill))


def _pad_bins(bins: Bins, features: int) -> Bins:
    sizes, coded = bins.layout.sizes + (WINDOW,) * (features - bins.layout.num_features), bins.layout.categorical
    layout = Layout(sizes, coded)
    return Bins(edges=_pad_edges(bins.edges, layout), levels=bins.levels, schema=Schema(features, coded), layout=layout)


def _pad_edges(edges: Any, layout: Layout) -> Any:
    """A new feature has none. If they are ragged, it shares the last feature's `BEYOND`."""
    if not isinstance(edges, RaggedEdges):
        return _grow(with_length(edges, layout.largest(False) - 1, 1, keys.BEYOND), layout.num_features, keys.BEYOND)
    size = edges.table.shape[1]
    table = jax.device_put(with_length(edges.table, bucket(size), 1, keys.BEYOND))
    return RaggedEdges(table, _grow(edges.spans, layout.num_features, size - 1))


def _pad_data(data: Dataset, bins: Bins, rows: int | None) -> Dataset:
    """With no `rows`, they stay as they are."""
    words: Any = data.words
    if isinstance(words, SparseRows):
        words = _pad_sparse(words, rows or data.num_rows, bins.layout.num_features)
    elif rows is not None:
        words = _grow(words, rows)
    if rows is None:
        return dataclasses.replace(data, bins=bins, words=words)
    arrays = {name: getattr(data, name) for name in ("y", "offset", "margin")}
    arrays["weight"] = row_arrays.host_weights(data.weight, data.num_rows)
    arrays, queries = pad_rows(arrays, data.queries, rows)
    return dataclasses.replace(data, bins=bins, words=words, queries=queries, **arrays)


def _pad_sparse(given: SparseRows, rows: int, features: int) -> SparseRows:
    """A new row has no entries, and neither has a new feature, whose usual bin is that of missing values."""
    size, table = bucket(len(given.cells)), np.asarray(given.features)
    added = table[-1] + np.outer(np.arange(1, features + 2 - len(table)), [0, 2, 0]).astype(np.int32)
    starts, table = _grow(given.row_starts, rows + 1, len(given.cells)), np.concatenate([table, added])
    padded = SparseRows(starts, _grow(given.cells, size), jax.device_put(table))
    if given.common is None:
        return padded._replace(entries=_grow(given.entries, size))
    places = _grow(given.common.places, bucket(int(table[-1, 1]) + 1), -1)
    return padded._replace(common=CommonCells(jax.device_put(given.common.cells), places))


def _pad_queries(queries: Queries, rows: int) -> Queries:
    """The new rows and tiles belong to a last query, whose bounds hold no row."""
    least = 2 * _TOY_ROWS // queries.width
    count, tiles = bucket(queries.count + 1, least), bucket(len(queries.of_tile), least)
    return Queries(
        of_row=_grow(queries.of_row, rows, count - 1),
        bounds=_grow(queries.bounds, count + 1, len(queries.of_row)),
        of_tile=_grow(queries.of_tile, tiles, count - 1),
        place=_grow(queries.place, tiles),
        width=queries.width,
        # These only spare work: a tile of a shorter query has no pairs at those ranks.
        tiles_beyond=tuple(min(tiles, bucket(n)) for n in queries.tiles_beyond),
    )
