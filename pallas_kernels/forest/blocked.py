"""The walk in plain XLA for an accelerator: many trees at once, and several levels to each turn of the loop.

XLA writes every row's node to memory after each level, so nodes are numbered in as few bytes as they need. The arrays
are [tiles, rounds, trees, rows of a tile]: threads that run together then read one tile's keys, from the cache.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.forest import Tree, nodes
from pallas_kernels.forest.nodes import Nodes, gather

_MOST_TREES = 40
_LEVELS = 4
_TILE_ROWS = 128
_CHUNK_ROWS = 1 << 21
_CHUNK_KEYS = 1 << 30
"""So that an int32 can number them."""


def _take(table: Array, index: Array) -> Array:
    """From the flat table, as XLA does not fuse a gather whose index has several parts."""
    return gather(table.ravel(), index)


def _block_rounds(trees: Tree) -> int:
    """As few as give the least number of blocks."""
    rounds, count = trees.depth.shape
    return -(-rounds // -(-rounds // max(1, _MOST_TREES // count)))


def _in_tiles(function: Callable[[Array], Array], keys: Array, result: Array) -> Array:
    """Fills `result` [n, rows], a chunk of rows at a time. `function` maps [tiles, features, tile] to [tiles, n, tile].

    An export may leave the number of rows open.
    """
    rows, features = keys.shape
    most = max(1, min(_CHUNK_ROWS, _CHUNK_KEYS // features))
    chunks = (rows + most - 1) // most
    size: Any = jax.core.min_dim(rows, (rows + chunks - 1) // chunks if isinstance(rows, int) else most)
    tile = min(_TILE_ROWS, size if isinstance(size, int) else most)
    tiles = (size + tile - 1) // tile

    # The last chunk is moved back to end with the rows.
    def fill(number: Array | int, result: Array) -> Array:
        first = number * jnp.asarray(size, jnp.int32)
        own = jnp.pad(lax.dynamic_slice_in_dim(keys, first, size), ((0, tiles * tile - size), (0, 0)))
        found = function(own.reshape(tiles, tile, features).swapaxes(1, 2)).swapaxes(0, 1)
        found = lax.dynamic_slice_in_dim(found.reshape(len(result), tiles * tile), 0, size, 1)
        return lax.dynamic_update_slice_in_dim(result, found, first, 1)

    if isinstance(chunks, int) and chunks == 1:
        return fill(0, result)
    return lax.fori_loop(np.int32(0), jnp.asarray(chunks, jnp.int32), fill, result)


def _walk(trees: Tree, laid: Nodes, keys: Array, numbers: Array) -> tuple[Array, Array]:
    """For the rounds `numbers`: each tree's place in the forest, and the node where each row ends in it."""
    (tiles, features, tile), (_, count, size), sets = keys.shape, laid.word.shape, trees.categories
    tree = (numbers[:, None] * count + jnp.arange(count, dtype=jnp.int32)[None])[None, :, :, None]
    root = jnp.zeros((tiles, len(numbers), count, tile), np.min_scalar_type(size - 1))

    def read_key(feature: Array) -> Array:
        # Made here, or the loop would hold them as arrays.
        own, row = (lax.broadcasted_iota(jnp.int32, root.shape, axis) for axis in (0, 3))
        return _take(keys, (own * features + feature) * tile + row)

    def read_set(split: Array, place: Array, wanted: Array) -> Array:
        assert sets is not None
        splits, words = sets.shape[2:]
        return _take(sets, (tree * splits + jnp.where(wanted, split, 0)) * words + jnp.clip(place, 0, words - 1))

    def descend(_: Array, node: Array) -> Array:
        for _level in range(_LEVELS):
            at = tree * size + node.astype(jnp.int32)
            threshold, word = _take(laid.threshold, at), _take(laid.word, at)
            node = nodes.step(threshold, word, features, read_key, None if sets is None else read_set).astype(
                root.dtype
            )
        return node

    turns = -(-_take(trees.depth, tree).max() // _LEVELS)
    return tree, lax.fori_loop(np.int32(0), turns, descend, root).astype(jnp.int32)


def add_rounds(
    trees: Tree, values: Array, keys: Array, base: Array, start: Array, stop: Array, is_categorical: np.ndarray
) -> Array:
    """See the package."""
    laid, block = nodes.lay_out(trees, is_categorical), _block_rounds(trees)
    ends = nodes.leaf_values(laid, values)
    rounds, _, per_leaf, size = ends.shape
    first, last = (jnp.clip(end, 0, rounds).astype(jnp.int32) for end in (start, stop))

    def of_tiles(keys: Array) -> Array:
        def add_block(number: Array, total: Array) -> Array:
            numbers = first + number * block + jnp.arange(block, dtype=jnp.int32)
            tree, node = _walk(trees, laid, keys, jnp.minimum(numbers, last - 1))
            value = jnp.arange(per_leaf, dtype=jnp.int32).reshape(1, 1, 1, -1, 1)
            added = _take(ends, (tree[..., None] * per_leaf + value) * size + node[:, :, :, None])
            for k in range(block):
                total = jnp.where(numbers[k] < last, total + added[:, k].reshape(total.shape), total)
            return total

        total = jnp.broadcast_to(base[None, :, None], (keys.shape[0], len(base), keys.shape[2]))
        return lax.fori_loop(np.int32(0), -((first - last) // block), add_block, total)

    return _in_tiles(of_tiles, keys, jnp.zeros((len(base), keys.shape[0]), jnp.float32))


def leaf_indices(trees: Tree, keys: Array, is_categorical: np.ndarray) -> Array:
    """See the package."""
    laid, block, (rounds, count) = nodes.lay_out(trees, is_categorical), _block_rounds(trees), trees.depth.shape
    numbers = np.minimum(np.arange(-(-rounds // block) * block, dtype=np.int32), rounds - 1).reshape(-1, block)

    def of_tiles(keys: Array) -> Array:
        def of_block(numbers: Array) -> Array:
            tree, node = _walk(trees, laid, keys, numbers)
            return ~_take(laid.target, tree * laid.word.shape[2] + node)

        return lax.collapse(lax.map(of_block, numbers).swapaxes(0, 1), 1, 4)[:, : rounds * count]

    leaves = _in_tiles(of_tiles, keys, jnp.zeros((rounds * count, keys.shape[0]), jnp.int32))
    return leaves.reshape(rounds, count, keys.shape[0])
