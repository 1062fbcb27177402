"""The walk in XLA. It has no custom calls, so it exports for any platform and any number of rows.

Training uses its parts on every backend, to add a new round's leaves to the margins and to score validation sets.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.forest import MISSING, Tree, blocked, nodes


class Reader(NamedTuple):
    """Rows as a tree sees them.

    `read(feature)` gives every row's int32 key for a feature of its own: `MISSING`, a value to compare with the
    threshold, or a level's number in the bit set.
    """

    read: Callable[[Array], Array]
    rows: int
    is_categorical: np.ndarray


def take(table: Array | np.ndarray, *index: Array) -> Array:
    """`table[index]` for indices that are known to be in bounds and not negative."""
    stacked = jnp.stack(jnp.broadcast_arrays(*index), -1)
    axes = tuple(range(len(index)))
    numbers = lax.GatherDimensionNumbers((), axes, axes)
    return lax.gather(table, stacked, numbers, (1,) * len(index), mode="promise_in_bounds")


def find_leaves(tree: Tree, read: Callable[[Array], Array], rows: int, is_categorical: np.ndarray) -> Array:
    """int32[rows]: each row's leaf in one tree, for the fields of a `Reader`."""

    def descend(_: Array, node: Array) -> Array:
        split = jnp.maximum(node, 0)
        feature = take(tree.feature, split)
        key = read(feature)
        goes_left = key <= take(tree.threshold, split)
        if tree.categories is not None:
            word = take(tree.categories, split, jnp.clip(key >> 5, 0, tree.categories.shape[1] - 1))
            goes_left = jnp.where(take(is_categorical, feature), (word >> (key & 31)) & 1 == 1, goes_left)
        goes_left = jnp.where(key == MISSING, take(tree.missing_left, split), goes_left)
        return jnp.where(node < 0, node, jnp.where(goes_left, take(tree.left, split), take(tree.right, split)))

    root = jnp.full(rows, jnp.where(tree.depth > 0, 0, -1), jnp.int32)
    return ~lax.fori_loop(np.int32(0), tree.depth, descend, root)


def round_leaves(trees: Tree, reader: Reader) -> Array:
    """int32[trees, rows]: each row's leaf in each tree of one round."""
    return lax.map(lambda tree: find_leaves(tree, *reader), trees)


def gather_leaves(values: Array, leaf: Array) -> Array:
    """float32[outputs, rows] from one round's values [trees, leaves, values] and leaves [trees, rows]."""
    per_tree = jax.vmap(jax.vmap(take, (1, None)))(values, leaf)
    return per_tree.reshape(values.shape[0] * values.shape[2], leaf.shape[1])


def key_reader(keys: Array, is_categorical: np.ndarray) -> Reader:
    """A reader of int32[rows, features]."""
    rows = jnp.arange(keys.shape[0], dtype=jnp.int32)
    return Reader(lambda feature: take(keys, rows, feature), keys.shape[0], is_categorical)


def _round_by_round(
    trees: Tree, values: Array, keys: Array, base: Array, start: Array, stop: Array, is_categorical: np.ndarray
) -> Array:
    reader = key_reader(keys, is_categorical)

    def add(number: Array, total: Array) -> Array:
        own, leaves = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, number, keepdims=False), (trees, values))
        return total + gather_leaves(leaves, round_leaves(own, reader))

    first, last = (jnp.clip(end, 0, len(values)).astype(jnp.int32) for end in (start, stop))
    return lax.fori_loop(first, last, add, jnp.broadcast_to(base[:, None], (len(base), keys.shape[0])))


def add_rounds(
    trees: Tree,
    values: Array,
    keys: Array,
    base: Array,
    start: Array,
    stop: Array,
    is_categorical: np.ndarray,
    *,
    on_cpu: bool = True,
) -> Array:
    """See the package."""
    if not on_cpu and nodes.fits(trees, len(is_categorical)):
        return blocked.add_rounds(trees, values, keys, base, start, stop, is_categorical)
    return _round_by_round(trees, values, keys, base, start, stop, is_categorical)


def leaf_indices(trees: Tree, keys: Array, is_categorical: np.ndarray, *, on_cpu: bool = True) -> Array:
    """See the package."""
    if not on_cpu and nodes.fits(trees, len(is_categorical)):
        return blocked.leaf_indices(trees, keys, is_categorical)
    reader = key_reader(keys, is_categorical)
    return lax.map(lambda own: round_leaves(own, reader), trees)
