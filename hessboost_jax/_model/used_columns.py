"""A model and a sparse matrix cut down to the columns that the trees split on, as only those need to be made dense."""

import dataclasses

import jax
import numpy as np

from hessboost_jax._data.schema import Schema
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._model.model import Model
from hessboost_jax._model.resize import power_of_two
from pallas_kernels.packing import round_up

_LEAST_COLUMNS = 64
_CACHE_LINE = 16
"""Keys that are added to a row, as those of one column would share a few sets of the cache at a round width."""


def with_used_columns(model: Model, schema: Schema, x: Sparse) -> tuple[Model, Schema, Sparse]:
    """The three with fewer columns, if that at least halves them. `model` has the bare form of `schema`."""
    feature, coded = np.asarray(model.trees.feature), np.array(schema.categorical, np.intp)
    used = np.zeros(schema.num_features, bool)
    # One wide column stays in any case, so that the host still reads all the values at full width.
    used[feature] = used[list(schema.tables)[:1]] = True
    used[coded] = False
    # Categorical columns all stay, as `Model.levels` has a row for each. They come first and the width is rounded up,
    # so that models of about one size share a program.
    columns = np.concatenate([coded, np.flatnonzero(used)])
    step = max(_LEAST_COLUMNS, power_of_two(len(columns)) // 4)
    width = round_up(len(columns), step) + _CACHE_LINE
    if 2 * width > schema.num_features:
        return model, schema, x
    place = np.full(schema.num_features, -1, np.int32)
    place[columns] = np.arange(len(columns))
    schema = dataclasses.replace(
        schema,
        num_features=width,
        names=None,
        categorical=tuple(range(len(coded))),
        tables={int(place[old]): table for old, table in schema.tables.items() if place[old] >= 0},
        lenient=tuple(int(place[old]) for old in schema.lenient if place[old] >= 0),
    )
    matrix = x.matrix[:, columns]
    matrix.resize(len(x), width)
    trees = model.trees.replace(feature=jax.device_put(place[feature]))
    return model.replace(trees=trees, schema=schema.bare), schema, Sparse(matrix)
