"""The walk as a native loop. A block of rows goes through every tree, one level at a time, with no branch.

The block is laid out by feature, twice: as it is, and with 1 taken from each key, which wraps `MISSING` round to the
top. A split reads the copy that sends missing values its way.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.forest import MISSING, Tree
from pallas_kernels.runtime import cpu_loops
from pallas_kernels.runtime.cpu_loops import gather, read, repeat

_BLOCK_ROWS = 128
_FEWEST_WALKS = 1 << 18
_TOP_LEVELS = 3
"""Down to here, trying every split on all rows with vector instructions is quicker than looking up each row's own."""


class _Nodes(NamedTuple):
    """int32[trees, nodes]. Node 0 is the root, and split i's children are nodes 2i + 1 and 2i + 2.

    Attributes:
        target: The node's split, or the complement of its leaf.
        child: The left child. A leaf is its own, and sends every key there.
        line: Where the split's keys start in a block.
        threshold: Keys above it go right.
        coded: For a categorical split, twice its number, plus 1 if missing values go right; else -1.
    """

    target: Array
    child: Array
    line: Array
    threshold: Array
    coded: Array


def pays(values: Array, keys: Array) -> bool:
    """Whether the walk is long enough to repay a longer compile, and laying out the nodes and the rows."""
    (rows, features), trees = keys.shape, values.shape[0] * values.shape[1]
    fits = rows >= _BLOCK_ROWS and values.shape[2] > 1 and features <= 1 << 20
    return fits and rows * trees >= _FEWEST_WALKS and features <= 16 * trees


def _lay_out(trees: Tree, is_categorical: np.ndarray) -> _Nodes:
    count, splits = trees.depth.size, trees.left.shape[-1]
    tree, own = (lax.broadcasted_iota(jnp.int32, (count, 2 * splits + 1), axis) for axis in range(2))

    def of(array: Array, split: Array) -> Array:
        return gather(array.reshape(count, splits), tree, split)

    target = jnp.where(own & 1 == 1, of(trees.left, own >> 1), of(trees.right, (own >> 1) - 1))
    target = jnp.where(own > 0, target, -(trees.depth.reshape(count, 1) == 0).astype(jnp.int32))
    feature, missing_right = of(trees.feature, target), (~of(trees.missing_left, target)).astype(jnp.int32)
    threshold, coded = of(trees.threshold, target), gather(jnp.asarray(is_categorical), feature)
    wraps = jnp.where(coded, 0, missing_right)
    # If the threshold wraps too, no key is above it, and all go right.
    child = 2 * target + 1 + jnp.where(threshold == MISSING, wraps, 0)
    return _Nodes(
        target=target,
        child=jnp.where(target < 0, own, child),
        line=(wraps * len(is_categorical) + feature) * _BLOCK_ROWS,
        threshold=jnp.where(target < 0, np.int32(2**31 - 1), threshold - wraps),
        coded=jnp.where(coded & (target >= 0), 2 * target + missing_right, -1),
    )


def _find_leaves(nodes: _Nodes, sets: Array | None, tree: Array, depth: Array, block: Array) -> Array:
    def by_vectors(node: Array, levels: int) -> Array:
        if not levels:
            return jnp.full(_BLOCK_ROWS, node)
        child, line, threshold = (read(array, tree, node) for array in (nodes.child, nodes.line, nodes.threshold))
        right = cpu_loops.block(block, (_BLOCK_ROWS,), line) > threshold
        return lax.select(right, by_vectors(child + 1, levels - 1), by_vectors(child, levels - 1))

    def descend(_: Array, node: Array) -> Array:
        key = gather(block, gather(nodes.line, tree, node) + jnp.arange(_BLOCK_ROWS, dtype=jnp.int32))
        right = (key > gather(nodes.threshold, tree, node)).astype(jnp.int32)
        if sets is not None:
            coded = gather(nodes.coded, tree, node)
            word = gather(sets, tree, coded >> 1, jnp.maximum(key >> 5, 0))
            right = jnp.where(coded < 0, right, jnp.where(key == MISSING, coded, ~word >> (key & 31)) & 1)
        return gather(nodes.child, tree, node) + right

    top = _TOP_LEVELS if sets is None else 0
    return ~gather(nodes.target, tree, repeat(depth - top, descend, by_vectors(jnp.int32(0), top)))


def add_rounds(
    trees: Tree, values: Array, keys: Array, base: Array, start: Array, stop: Array, is_categorical: np.ndarray
) -> Array:
    """See the package. Call it under `cpu_loops.choose`, if it `pays`."""
    (rounds, count, _, per_leaf), (rows, features) = values.shape, keys.shape

    def add_all(_: Array, sums: Array) -> Array:
        nodes, (earliest, end) = (
            _lay_out(trees, is_categorical),
            (jnp.clip(x, 0, rounds) * count for x in (start, stop)),
        )
        depths, leaves, sets = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (trees.depth, values, trees.categories))

        def add_block(number: Array, sums: Array) -> Array:
            first = jnp.minimum(number * _BLOCK_ROWS, rows - _BLOCK_ROWS)
            own = cpu_loops.block(keys, (_BLOCK_ROWS, features), first).T
            block = jnp.concatenate([own, own - 1]).ravel()

            def add_tree(step: Array, total: Array) -> Array:
                tree = earliest + step
                leaf = _find_leaves(nodes, sets, tree, read(depths, tree), block)
                added = gather(leaves, tree, leaf[None], jnp.arange(per_leaf, dtype=jnp.int32)[:, None])
                return cpu_loops.add(total, added, lax.rem(tree, np.int32(count)) * per_leaf)

            total = repeat(end - earliest, add_tree, jnp.broadcast_to(base[:, None], (len(base), _BLOCK_ROWS)))
            return cpu_loops.write(sums, total, 0, first)

        return repeat(-(-rows // _BLOCK_ROWS), add_block, sums)

    return cpu_loops.loop(1, add_all, jnp.zeros((len(base), rows), jnp.float32))
