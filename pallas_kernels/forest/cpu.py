"""The walk in C++."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import native, sparse_rows
from pallas_kernels.forest import Tree


def _arrays(trees: Tree, is_categorical: np.ndarray) -> tuple[Any, ...]:
    sets = native.or_empty(trees.categories, *trees.left.shape)
    return (
        trees.feature,
        trees.threshold,
        trees.missing_left,
        trees.left,
        trees.right,
        sets,
        trees.depth,
        is_categorical,
    )


def _add(
    name: str, trees: Tree, is_categorical: np.ndarray, values: Array, marked: Array, sums: Array, *rows: Any
) -> Array:
    arrays = (*_arrays(trees, is_categorical), values, marked)
    result = native.shaped(*sums.shape, dtype=jnp.float32)
    return native.call(name, result, *arrays, sums, *rows, updates={len(arrays): 0})


def add_rounds(
    trees: Tree, values: Array, keys: Array, base: Array, start: Array, stop: Array, is_categorical: np.ndarray
) -> Array:
    """See the package."""
    number, sums = jnp.arange(len(values), dtype=jnp.int32), jnp.broadcast_to(base[:, None], (len(base), len(keys)))
    return _add("add_rounds", trees, is_categorical, values, (number >= start) & (number < stop), sums, keys)


def add_binned_rounds(
    trees: Tree,
    values: Array,
    marked: Array,
    sums: Array,
    words: Array,
    fields: np.ndarray,
    edges: Array,
    spans: Array | None,
    levels: Array | None,
    is_categorical: np.ndarray,
) -> Array:
    """`sums` plus the `marked` rounds, in order, for packed or sparse rows.

    Bin b of a numeric feature stands for key `edges[feature, b - 1]`. That of the c-th categorical feature stands for
    level `levels[c, b]`, or for level b if there are no `levels`. Bin 0 is missing. With `spans`, `edges` has one row,
    in which a feature's keys lie from `spans[feature, 0]` to `spans[feature, 1]`.
    """
    table = np.stack([fields, np.cumsum(is_categorical) - 1], 1).astype(np.int32)
    features = table if spans is None else jnp.concatenate([table, spans], 1)
    rows = *sparse_rows.as_arguments(words), features, edges, native.or_empty(levels, 0)
    return _add("add_binned_rounds", trees, is_categorical, values, marked, sums, *rows)


def leaf_indices(trees: Tree, keys: Array, is_categorical: np.ndarray) -> Array:
    """See the package."""
    return native.call(
        "leaf_indices", native.shaped(*trees.depth.shape, len(keys)), *_arrays(trees, is_categorical), keys
    )
