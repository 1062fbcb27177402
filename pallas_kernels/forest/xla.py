"""The walk in XLA. It has no custom calls, so it exports for any platform and any number of rows."""

from collections.abc import Callable
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MISSING = np.int32(-(2**31))


class Tree(Protocol):
    """One tree's splits. A child below zero is the complement of a leaf's number."""

    @property
    def feature(self) -> Array: ...
    @property
    def threshold(self) -> Array: ...
    @property
    def missing_left(self) -> Array: ...
    @property
    def left(self) -> Array: ...
    @property
    def right(self) -> Array: ...
    @property
    def categories(self) -> Array | None: ...
    @property
    def depth(self) -> Array: ...


def take(table: Array | np.ndarray, *index: Array) -> Array:
    """`table[index]` for indices that are known to be in bounds and not negative."""
    stacked = jnp.stack(jnp.broadcast_arrays(*index), -1)
    axes = tuple(range(len(index)))
    numbers = lax.GatherDimensionNumbers((), axes, axes)
    return lax.gather(table, stacked, numbers, (1,) * len(index), mode="promise_in_bounds")


def find_leaves(tree: Tree, read: Callable[[Array], Array], rows: int, is_categorical: np.ndarray) -> Array:
    """int32[rows]: each row's leaf.

    `read(feature)` gives every row's int32 key for a feature of its own: `MISSING`, a value to compare with the
    threshold, or a level's number in the bit set.
    """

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
