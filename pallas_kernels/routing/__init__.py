"""Sends rows to the children of the nodes that a wave splits, and lists each child's rows.

    start(active, nodes) -> RowPartition                   active: bool[members, rows]; all begin at node 0
    route(rows, words, wave, columns=None) -> (RowPartition, int32[members, width, 2] of each child's active rows)
    locate(rows, words, splits) -> int32[members, rows]    the node that each row, active or not, has reached

`columns` is None, or the same bins from `Packing.by_column`. On CUDA `words` may be `SparseRows`, in which a feature's
field is twice its number.

A node's active rows are a range of `RowPartition.order`, in any order. The root's range is the whole list, with -1 in
place of inactive rows. A left child's range starts where its parent's did, and a right child's ends where that did.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class RowPartition(NamedTuple):
    """`order` is int32[members, rows]. `private` is the backend's own."""

    order: Array
    private: Array


class Wave(NamedTuple):
    """The splits to apply, with a leading axis of members.

    Attributes:
        splits: int32[width, 4]: field, rule, and the begin and size of the node's range. Unused places have size 0.
        categories: int32[width, words], the bins that go left in categorical splits; or None.
        place: int32[nodes], each node's place in the wave, or -1.
        first_child: int32. The split at place j makes the nodes first_child + 2j (left) and first_child + 2j + 1.
    """

    splits: Array
    categories: Array | None
    place: Array
    first_child: Array


class Splits(NamedTuple):
    """Every split applied so far, by node, with a leading axis of members. `child` is the left one, or 0 for none."""

    child: Array
    field: Array
    rule: Array
    categories: Array | None


def make_rule(last_left: Array, missing_left: Array, categorical: Array, listed: Array) -> Array:
    """A split in one word. Bins 1 to `last_left` go left.

    `listed` says that the children will be searched, so that their rows must be listed. Otherwise a count will do.
    """
    flags = listed.astype(jnp.int32) << 2 | categorical.astype(jnp.int32) << 1 | missing_left.astype(jnp.int32)
    return last_left << 3 | flags


def is_listed(rule: Array) -> Array:
    return rule & 4 != 0


def goes_right(bins: Array, rule: Array, category_word: Callable[[Array, Array], Array] | None) -> Array:
    """1 or 0 for each bin. `category_word(index, wanted)` reads the split's bit set."""
    left = jnp.where(bins == 0, rule & 1, (bins <= rule >> 3).astype(jnp.int32))
    if category_word is not None:
        categorical = rule & 2 != 0
        left = jnp.where(categorical, (category_word(bins >> 5, categorical) >> (bins & 31)) & 1, left)
    return left ^ 1


def list_active(active: Array) -> Array:
    """The root's range."""
    return jnp.where(active, jnp.arange(active.shape[1], dtype=jnp.int32)[None], -1)
