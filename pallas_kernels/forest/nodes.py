"""A forest as nodes of two words, which a row walks without a branch.

One word is the threshold. The other has, from the top, the left child, the feature, whether that is categorical, and
whether missing values go right. The right child follows the left. A leaf sends every key to itself, so all rows can
take the same number of steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.forest import MISSING, Tree

_FLAG_BITS = 2


class Nodes(NamedTuple):
    """int32[rounds, trees, nodes]. Node 0 is the root, and split i's children are nodes 2i + 1 and 2i + 2.

    Attributes:
        target: The node's split, or the complement of its leaf.
    """

    threshold: Array
    word: Array
    target: Array


def _child_shift(features: int) -> int:
    return (features - 1).bit_length() + _FLAG_BITS


def fits(trees: Tree, features: int) -> bool:
    """Whether one word can number both the nodes of a tree and the features."""
    return (2 * trees.left.shape[-1]).bit_length() + _child_shift(features) <= 32


def gather(array: Array, *index: Array) -> Array:
    """`array[index]` for int32 arrays that index every axis. They are made unsigned, so XLA clamps only one end."""
    stacked = jnp.stack(jnp.broadcast_arrays(*(each.astype(jnp.uint32) for each in index)), -1)
    axes = tuple(range(array.ndim))
    numbers = lax.GatherDimensionNumbers((), axes, axes)
    return lax.gather(array, stacked, numbers, (1,) * array.ndim, mode="promise_in_bounds")


def _of_nodes(array: Array, index: Array) -> Array:
    rounds, trees = (lax.broadcasted_iota(jnp.int32, index.shape, axis) for axis in range(2))
    return gather(array, rounds, trees, index)


def lay_out(trees: Tree, is_categorical: np.ndarray) -> Nodes:
    """The nodes of a forest that `fits`."""
    children = jnp.stack([trees.left, trees.right], -1).reshape(*trees.depth.shape, -1)
    target = jnp.concatenate([jnp.where(trees.depth > 0, 0, -1).astype(jnp.int32)[..., None], children], -1)
    split, own = jnp.maximum(target, 0), lax.broadcasted_iota(jnp.int32, target.shape, 2)
    threshold, feature, missing_left = (
        _of_nodes(array, split) for array in (trees.threshold, trees.feature, trees.missing_left)
    )
    flags = 2 * gather(jnp.asarray(is_categorical, jnp.int32), feature) + 1 - missing_left.astype(jnp.int32)
    shift = _child_shift(len(is_categorical))
    word = jnp.where(target < 0, own << shift, (2 * split + 1) << shift | feature << _FLAG_BITS | flags)
    return Nodes(jnp.where(target < 0, np.int32(2**31 - 1), threshold), word, target)


def leaf_values(nodes: Nodes, values: Array) -> Array:
    """float32[rounds, trees, k, nodes]: the values of each node that is a leaf."""
    leaf = jnp.maximum(~nodes.target, 0)[:, :, None]
    shape = (*leaf.shape[:2], values.shape[3], leaf.shape[3])
    rounds, trees, k = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(3))
    return gather(values, rounds, trees, leaf, k)


def step(
    threshold: Array,
    word: Array,
    features: int,
    read_key: Callable[[Array], Array],
    read_set: Callable[[Array, Array, Array], Array] | None,
) -> Array:
    """The node to which this one sends a row. It takes arrays, or a thread's scalars.

    Args:
        threshold: The node's first word.
        word: Its second.
        features: How many the rows have.
        read_key: Gives the row's key for a feature.
        read_set: `read_set(split, place, wanted)` gives a word of a split's set of levels; None without categories.
    """
    shift = _child_shift(features)
    left = lax.shift_right_logical(word, lax.full_like(word, shift))
    key = read_key((word & ((1 << shift) - 1)) >> _FLAG_BITS)
    right = (key > threshold).astype(jnp.int32)
    if read_set is not None:
        coded = word & 2 != 0
        right = jnp.where(coded, ~(read_set(left >> 1, key >> 5, coded) >> (key & 31)) & 1, right)
    return left + jnp.where(key == MISSING, word & 1, right)
