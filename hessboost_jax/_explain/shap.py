"""SHAP values, in blocks of trees and rows."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.inputs import check_features
from hessboost_jax._data.schema import device_keys
from hessboost_jax._explain.splits import by_depth, describe
from hessboost_jax._explain.tree_shap import contributions
from hessboost_jax._model import traversal
from hessboost_jax._model.blocks import Work, in_blocks
from hessboost_jax._model.model import Model, check_single
from hessboost_jax._programs.program import program
from hessboost_jax._sharding.rowwise import where_rows_lie
from hessboost_jax._typing import Features
from pallas_kernels.runtime.metal import metal_safe


class Blocks(NamedTuple):
    """How the work is divided.

    Attributes:
        cells: The most splits times rows in a block. Each takes about 20 bytes.
        rows: The most rows in a block.
        steps: A step takes up to this part of a block's splits.
    """

    cells: int
    rows: int
    steps: int


CPU_BLOCKS = Blocks(1 << 17, 128, 64)
"""These stay in the cache."""
DEVICE_BLOCKS = Blocks(1 << 25, 4096, 16)
"""These hide the cost of a launch."""


def shap_values(model: Model, X: Features) -> Array:
    """Each feature's part in the margins, by path-dependent TreeSHAP.

    Where a feature is unknown, both sides of a split count, by their training rows; or by their Hessians, in a tree
    without row counts.

    It is a pure function. Unlike predictions, its last bits may differ between devices, between batch sizes, and
    between calls on a GPU.

    Args:
        model: A trained model.
        X: As for `predict`.

    Returns:
        float32[..., features + 1], or [..., outputs, features + 1] for a model with an axis of outputs. The last entry
        is the expected margin, so a row adds up to `predict(model, X, raw=True)`.

    Examples:
        >>> values = hb.shap_values(model, X)
        >>> values.shape, np.allclose(values.sum(-1), hb.predict(model, X, raw=True), atol=1e-5)
        ((200, 4), True)
    """
    check_single(model)
    blocks = CPU_BLOCKS if jax.default_backend() == "cpu" else DEVICE_BLOCKS
    x = check_features(model.schema, X)
    return in_blocks(model, lambda model, x, _: where_rows_lie(explain, model, x, static=(blocks,)), x, Work(cost=32))


def _even_size(count: int, most: int) -> int:
    """The size of the fewest equal blocks of at most `most` that hold `count`."""
    return -(-count // -(-count // max(most, 1)))


@program(static=(2,))
def explain(model: Model, x: Array, blocks: Blocks) -> Array:
    """`shap_values` for encoded features."""
    rows, features = math.prod(x.shape[:-1]), model.num_features
    keys, trusted = device_keys(model.schema, lax.stop_gradient(x).reshape(rows, x.shape[-1]))
    if model.max_rounds and rows != 0:
        values = _sum_trees(model, traversal.model_keys(model, keys), blocks)
    else:
        values = jnp.zeros((rows, model.num_outputs, features + 1), jnp.float32)
    if model.averaged:
        values /= jnp.maximum(model.num_rounds, 1).astype(jnp.float32)
    values = metal_safe(lambda x, base: x.at[..., -1].add(base), values, model.starting_margin[None])
    if trusted is not None:
        values = jnp.where(trusted[:, None, None], values, np.float32("nan"))
    return values.reshape(*x.shape[:-1], *model.head.shape(1)[1:], features + 1)


def _sum_trees(model: Model, keys: Array, blocks: Blocks) -> Array:
    """float32[rows, outputs, features + 1], without the starting margin."""
    (rows, features), room = keys.shape, model.leaves.shape[2] - 1
    block_rows = max(1, min(blocks.rows, blocks.cells // max(room, features)))
    if isinstance(rows, int) and rows < block_rows:
        block_rows = rows
    block_trees = _even_size(model.max_rounds, blocks.cells // (block_rows * room))
    width = -(-block_trees * room // blocks.steps)
    is_categorical = traversal.is_categorical(model)
    row_blocks = (rows + block_rows - 1) // block_rows
    keys = jnp.pad(keys, ((0, row_blocks * block_rows - rows), (0, 0)))
    keys = keys.reshape(row_blocks, block_rows, features).swapaxes(1, 2)

    def of_output(output: Array) -> Array:
        def pad(array: Array) -> Array:
            return jnp.pad(array, [(0, -len(array) % block_trees)] + [(0, 0)] * (array.ndim - 1))

        tree, value = output % model.leaves.shape[1], output % model.leaves.shape[3]
        trees = jax.tree.map(lambda array: pad(array[:, tree]), model.trees)
        used = pad(traversal.rounds_between(model, 0, model.max_rounds))
        splits, means = describe(trees, pad(model.leaves[:, tree, :, value]), used)

        def add_trees(number: Array, total: Array) -> Array:
            block = jax.tree.map(lambda all_: lax.dynamic_slice_in_dim(all_, number * block_trees, block_trees), splits)
            ordered = by_depth(block, width)
            return total + lax.map(
                lambda keys: contributions(ordered, keys, is_categorical, width, min(room, features)), keys
            )

        count = (model.num_rounds + block_trees - 1) // block_trees
        total = lax.fori_loop(np.int32(0), count, add_trees, jnp.zeros(keys.shape, jnp.float32))
        total = lax.dynamic_slice_in_dim(lax.collapse(total.swapaxes(1, 2), 0, 2), 0, rows)
        return jnp.concatenate([total, jnp.full((rows, 1), means.sum())], 1)

    return lax.map(of_output, jnp.arange(model.num_outputs, dtype=jnp.int32)).swapaxes(0, 1)
