"""Sums over a model's trees for a block of rows at a time, so that memory does not grow with trees times rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._explain.splits import Splits, by_depth, describe
from hessboost_jax._model import traversal
from hessboost_jax._model.model import Model


class Blocks(NamedTuple):
    """How the work is divided.

    Attributes:
        cells: The most splits times rows in a block. Each takes about 20 bytes.
        rows: The most rows in a block.
        steps: A step takes up to this part of a block's splits.
        in_kernels: Whether the C++ or a CUDA kernel may take the work instead, where there is one for it.
    """

    cells: int
    rows: int
    steps: int
    in_kernels: bool = False

    def sizes(self, model: Model, rows: int, weight: int = 1) -> tuple[int, int]:
        """The rows and the trees of a block, if a split takes `weight` cells for each row."""
        room = model.leaves.shape[2] - 1
        block_rows = max(1, min(self.rows, self.cells // max(room * weight, model.num_features)))
        if isinstance(rows, int) and rows < block_rows:
            block_rows = rows
        return block_rows, _even_size(model.max_rounds, self.cells // (block_rows * room * weight))


CPU_BLOCKS = Blocks(1 << 17, 128, 64, in_kernels=True)
"""These stay in the cache."""
DEVICE_BLOCKS = Blocks(1 << 25, 4096, 16, in_kernels=True)
"""These hide the cost of a launch."""


def default_blocks() -> Blocks:
    return CPU_BLOCKS if jax.default_backend() == "cpu" else DEVICE_BLOCKS


def _even_size(count: int, most: int) -> int:
    """The size of the fewest equal blocks of at most `most` that hold `count`."""
    return -(-count // -(-count // max(most, 1)))


def in_row_blocks(keys: Array, block_rows: int) -> Array:
    """[blocks, features, block_rows] from keys [rows, features]."""
    rows, features = keys.shape
    count = (rows + block_rows - 1) // block_rows
    keys = jnp.pad(keys, ((0, count * block_rows - rows), (0, 0)))
    return keys.reshape(count, block_rows, features).swapaxes(1, 2)


def from_row_blocks(values: Array, rows: int) -> Array:
    """[rows, ...] from [blocks, ..., block_rows]."""
    return lax.dynamic_slice_in_dim(lax.collapse(jnp.moveaxis(values, -1, 1), 0, 2), 0, rows)


def describe_output(model: Model, output: Array, block_trees: int) -> tuple[Splits, Array]:
    """`describe` for the trees of one output, padded to whole blocks."""

    def pad(array: Array) -> Array:
        return jnp.pad(array, [(0, -len(array) % block_trees)] + [(0, 0)] * (array.ndim - 1))

    tree, value = output % model.leaves.shape[1], output % model.leaves.shape[3]
    trees = jax.tree.map(lambda array: pad(array[:, tree]), model.trees)
    used = pad(traversal.rounds_between(model, 0, model.max_rounds))
    return describe(trees, pad(model.leaves[:, tree, :, value]), used)


def accumulate(
    model: Model, keys: Array, sizes: tuple[int, int], width: int, add: Callable[[Splits, Array, Array], Array]
) -> tuple[Array, Array]:
    """Runs `total = add(splits, keys, total)` over each output's trees. A random forest's totals are not yet divided.

    Args:
        model: A model with room for trees.
        keys: [rows, features], from `traversal.model_keys`.
        sizes: From `Blocks.sizes`.
        width: The sums that each row has.
        add: Takes a block's splits from `by_depth`, keys [features, rows] and float32[width, rows].

    Returns:
        float32[rows, outputs, width], and float32[outputs], the sum of the trees' expected values.
    """
    block_rows, block_trees = sizes
    blocks, count = in_row_blocks(keys, block_rows), (model.num_rounds + block_trees - 1) // block_trees

    def of_output(output: Array) -> tuple[Array, Array]:
        splits, means = describe_output(model, output, block_trees)

        # Trees are the inner loop, so that a wide total is updated in place.
        def of_rows(keys: Array) -> Array:
            def add_trees(number: Array, total: Array) -> Array:
                first = number * block_trees
                block = jax.tree.map(lambda all_: lax.dynamic_slice_in_dim(all_, first, block_trees), splits)
                return add(by_depth(block, 0), keys, total)

            return lax.fori_loop(np.int32(0), count, add_trees, jnp.zeros((width, block_rows), jnp.float32))

        return from_row_blocks(lax.map(of_rows, blocks), keys.shape[0]), means.sum()

    totals, means = lax.map(of_output, jnp.arange(model.num_outputs, dtype=jnp.int32))
    return totals.swapaxes(0, 1), means
