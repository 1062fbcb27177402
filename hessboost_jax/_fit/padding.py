"""Runs padded to common shapes, so that similar ones share a compiled program. No bit of a model changes.

- Rows are added with weight 0. They come last, so the others keep the numbers that their random draws are hashed from.
- A toy table also gets columns that are all missing, which no split can use, unless features are sampled.
- The schema loses its names and tables. They differ from fold to fold, and training reads only the bins.
- Leaf-wise limits on depth and on few leaves move from `Config` to `Hyper`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._data.bins import Bins
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.layout import Layout
from hessboost_jax._data.queries import Queries
from hessboost_jax._data.schema import Schema
from hessboost_jax._fit.run import Run
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import keys
from pallas_kernels.packing import WINDOW

_TOY_ROWS = 512
_LEAST_LEAVES = 31
_COARSE_UP_TO = 1 << 13
_FEATURE_SHARES = ("colsample_bytree", "colsample_bylevel", "colsample_bynode")


def bucket(count: int, least: int) -> int:
    """`count` rounded up: to a power of two while that costs little, and beyond that by at most a sixteenth."""
    if count <= _COARSE_UP_TO:
        return max(least, 1 << (count - 1).bit_length())
    return count + -count % (1 << (count.bit_length() - 5))


def pad(run: Run) -> Run:
    """`run` in common shapes, as far as that is sure to give the same model and history. `unpad` takes its model."""
    config, hyper, data = run.config, run.hyper, run.data
    # A warm start matches its model to the bins by the schema, which padding strips.
    if run.model is not None:
        return run
    # A user's own functions may read rows of weight 0, or hold arrays with an entry for each row.
    if not isinstance(config.objective, str) or not all(isinstance(metric, str) for metric in run.metrics or ()):
        return run
    # Without weights, packed precision may count rows in place of rounding their Hessians.
    if config.precision == "packed" and data.weight is None:
        return run
    scheduled, features = set(run.schedule), data.bins.layout.num_features
    sampled = any(name in scheduled or getattr(hyper, name) != 1 for name in _FEATURE_SHARES)
    constrained = config.monotone_constraints is not None or config.interaction_constraints is not None
    if data.num_rows <= _TOY_ROWS and not (sampled or constrained or data.bins.layout.packing.wide):
        features = data.bins.layout.packing.narrow_windows  # Rows and histograms have room for these anyway.
    if config.growth == "leafwise" and not scheduled & {"max_leaves", "max_depth"}:
        hyper = hyper.replace(
            max_leaves=min(config.leaf_limit, hyper.max_leaves or config.leaf_limit),
            max_depth=min(filter(None, (config.max_depth, hyper.max_depth)), default=0),
        )
        config = config.replace(max_leaves=max(config.max_leaves or 0, _LEAST_LEAVES), max_depth=None)
    bins = _pad_bins(data.bins, features)
    valid = {name: _pad_data(rows, bins) for name, rows in run.valid.items()}
    return dataclasses.replace(run, config=config, hyper=hyper, data=_pad_data(data, bins), valid=valid, unpadded=run)


def pad_rows(arrays: Any, queries: Queries | None) -> tuple[Any, Queries | None]:
    """A pytree of per-row arrays with zeros added, and the queries to match. It must hold the rows' weights."""
    rows = bucket(len(jax.tree.leaves(arrays)[0]), _TOY_ROWS)
    return jax.tree.map(lambda array: _grow(array, rows), arrays), queries and _pad_queries(queries, rows)


def unpad(model: Model, run: Run) -> Model:
    """The model of `run.unpadded`, from that of `run`."""
    if run.unpadded is None:
        return model
    spare = model.leaves.shape[2] - run.unpadded.config.leaf_limit

    def cut(array: Any) -> Any:
        return array if array.ndim < 3 else jax.device_put(np.asarray(array)[:, :, :-spare])

    trees, leaves = jax.tree.map(cut, (model.trees, model.leaves)) if spare else (model.trees, model.leaves)
    return model.replace(trees=trees, leaves=leaves, schema=run.unpadded.data.bins.schema)


def _grow(array: Any, *shape: int, fill: Any = 0) -> Any:
    """`array` with its leading axes made this long. On the CPU, and for small arrays, it compiles nothing."""
    widths = [(0, size - old) for size, old in zip((*shape, *array.shape[len(shape) :]), array.shape, strict=True)]
    if isinstance(array, jax.Array) and jax.default_backend() != "cpu" and array.size > 1 << 22:
        return jnp.pad(array, widths, constant_values=fill)
    return jax.device_put(np.pad(np.asarray(array), widths, constant_values=fill))


def _pad_bins(bins: Bins, features: int) -> Bins:
    sizes, coded = bins.layout.sizes + (WINDOW,) * (features - bins.layout.num_features), bins.layout.categorical
    layout = Layout(sizes, coded)
    edges = _grow(bins.edges, features, layout.largest(False) - 1, fill=keys.BEYOND)
    return Bins(edges=edges, levels=bins.levels, schema=Schema(features, coded), layout=layout)


def _pad_data(data: Dataset, bins: Bins) -> Dataset:
    weight = np.ones(data.num_rows, np.float32) if data.weight is None else data.weight
    arrays, queries = pad_rows(
        {"words": data.words, "y": data.y, "weight": weight, "offset": data.offset}, data.queries
    )
    return dataclasses.replace(data, bins=bins, queries=queries, **arrays)


def _pad_queries(queries: Queries, rows: int) -> Queries:
    """The new rows and tiles belong to a last query, whose bounds hold no row."""
    least = 2 * _TOY_ROWS // queries.width
    count, tiles = bucket(queries.count + 1, least), bucket(len(queries.of_tile), least)
    return Queries(
        of_row=_grow(queries.of_row, rows, fill=count - 1),
        bounds=_grow(queries.bounds, count + 1, fill=len(queries.of_row)),
        of_tile=_grow(queries.of_tile, tiles, fill=count - 1),
        place=_grow(queries.place, tiles),
        width=queries.width,
        # These only spare work: a tile of a shorter query has no pairs at those ranks.
        tiles_beyond=tuple(min(tiles, max(_TOY_ROWS, 1 << (n - 1).bit_length())) for n in queries.tiles_beyond),
    )
