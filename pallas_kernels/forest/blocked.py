"""The walk in plain XLA for an accelerator: many trees at once, and several levels to each turn of the loop.

A turn costs a launch and a pass over memory, whereas the levels within one fuse and stay in registers.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.forest import Tree, nodes
from pallas_kernels.forest.nodes import Nodes
from pallas_kernels.runtime.cpu_loops import gather

_MOST_TREES = 40
_MOST_CELLS = 1 << 26
"""Of a block's trees times the rows."""
_LEVELS = 4


def _block_rounds(trees: Tree, rows: Any) -> int:
    """As few as give the least number of blocks."""
    rounds, count = trees.depth.shape
    most = min(_MOST_TREES, _MOST_CELLS // rows) if isinstance(rows, int) else _MOST_TREES
    return -(-rounds // -(-rounds // max(1, most // count)))


def _take(table: Array, index: Array) -> Array:
    """From a flat table, as an index of several parts costs more in the innermost loop."""
    return gather(table.ravel(), index)


def _walk(trees: Tree, laid: Nodes, columns: Array, numbers: Array) -> tuple[Array, Array]:
    """For the rounds `numbers`: each tree's place in the forest [rounds, trees, 1], and its last node for each row."""
    (features, rows), (_, count, size) = columns.shape, laid.word.shape
    tree = (numbers[:, None] * count + jnp.arange(count, dtype=jnp.int32)[None])[..., None]
    root = jnp.zeros((*tree.shape[:2], rows), jnp.int32)
    row, sets = lax.broadcasted_iota(jnp.int32, root.shape, 2), trees.categories

    def read_key(feature: Array) -> Array:
        return gather(columns, feature, row)

    def read_set(split: Array, place: Array, wanted: Array) -> Array:
        assert sets is not None
        splits, words = sets.shape[2:]
        return _take(sets, (tree * splits + jnp.where(wanted, split, 0)) * words + jnp.clip(place, 0, words - 1))

    def descend(_: Array, node: Array) -> Array:
        for _level in range(_LEVELS):
            threshold, word = (_take(table, tree * size + node) for table in (laid.threshold, laid.word))
            node = nodes.step(threshold, word, features, read_key, None if sets is None else read_set)
        return node

    turns = -(-_take(trees.depth, tree).max() // _LEVELS)
    return tree, lax.fori_loop(np.int32(0), turns, descend, root)


def add_rounds(
    trees: Tree, values: Array, keys: Array, base: Array, start: Array, stop: Array, is_categorical: np.ndarray
) -> Array:
    """See the package."""
    (rounds, _, _, per_leaf), rows = values.shape, keys.shape[0]
    laid, columns, block = nodes.lay_out(trees, is_categorical), keys.T, _block_rounds(trees, rows)
    table, size = nodes.leaf_values(laid, values), laid.word.shape[2]
    first, last = (jnp.clip(end, 0, rounds).astype(jnp.int32) for end in (start, stop))

    def add_block(number: Array, total: Array) -> Array:
        numbers = first + number * block + jnp.arange(block, dtype=jnp.int32)
        tree, node = _walk(trees, laid, columns, jnp.minimum(numbers, last - 1))
        value = jnp.arange(per_leaf, dtype=jnp.int32)[None, None, :, None]
        added = _take(table, (tree[:, :, None] * per_leaf + value) * size + node[:, :, None])
        for k in range(block):
            total = jnp.where(numbers[k] < last, total + added[k].reshape(total.shape), total)
        return total

    total = jnp.broadcast_to(base[:, None], (len(base), rows))
    return lax.fori_loop(np.int32(0), -((first - last) // block), add_block, total)


def leaf_indices(trees: Tree, keys: Array, is_categorical: np.ndarray) -> Array:
    """See the package."""
    rounds, block = len(trees.depth), _block_rounds(trees, keys.shape[0])
    laid, columns = nodes.lay_out(trees, is_categorical), keys.T

    def of_block(numbers: Array) -> Array:
        tree, node = _walk(trees, laid, columns, jnp.minimum(numbers, rounds - 1))
        return ~_take(laid.target, tree * laid.word.shape[2] + node)

    numbers = jnp.arange(-(-rounds // block) * block, dtype=jnp.int32).reshape(-1, block)
    return lax.collapse(lax.map(of_block, numbers), 0, 2)[:rounds]
