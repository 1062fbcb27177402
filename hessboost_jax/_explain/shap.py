"""SHAP values, in blocks of trees and rows."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.frames import Frame
from hessboost_jax._data.inputs import bare_rows, check_features, prepare
from hessboost_jax._data.schema import device_keys
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._data.unseen import check_levels
from hessboost_jax._explain import kernels
from hessboost_jax._explain.background import add_against, list_leaves
from hessboost_jax._explain.splits import Splits, by_depth
from hessboost_jax._explain.tree_blocks import (
    Blocks,
    accumulate,
    default_blocks,
    describe_output,
    from_row_blocks,
    in_row_blocks,
)
from hessboost_jax._explain.tree_shap import _directions, contributions
from hessboost_jax._model import traversal
from hessboost_jax._model.blocks import Work, in_blocks
from hessboost_jax._model.model import Model, check_single
from hessboost_jax._model.summation import sum_rounds
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import program
from hessboost_jax._sharding.rowwise import where_rows_lie
from hessboost_jax._typing import Features
from pallas_kernels.runtime import platform_choice
from pallas_kernels.runtime.metal import metal_safe

_BACKGROUND_ROWS = 128
"""The most background rows in a block."""
_PAIRS_PER_CELL = 4
"""A leaf keeps about 5 bytes for each pair of a row and a background row."""


def shap_values(model: Model, X: Features, *, background: Features | None = None) -> Array:
    """Each feature's part in the margins, by TreeSHAP.

    Where a feature is unknown, both sides of a split count, by their training rows; or by their Hessians, in a tree
    without row counts. That is path-dependent TreeSHAP. With `background` it is interventional: the unknown features
    take the values of each background row in turn.

    It is a pure function. Unlike predictions, its last bits may differ between devices and between batch sizes.
    On a GPU, with `background` or without the kernels, they may also differ between calls.

    Args:
        model: A trained model.
        X: As for `predict`.
        background: Rows to compare with, in any form that `X` may have. All are used, and the work grows with them.

    Returns:
        float32[..., features + 1], or [..., outputs, features + 1] for a model with an axis of outputs. The last entry
        is the expected margin, or the background's mean margin, so a row adds up to `predict(model, X, raw=True)`.

    Examples:
        >>> values = hb.shap_values(model, X)
        >>> values.shape, np.allclose(values.sum(-1), hb.predict(model, X, raw=True), atol=1e-5)
        ((200, 4), True)
        >>> against = hb.shap_values(model, X, background=X[:50])
        >>> np.allclose(against[:, -1], hb.predict(model, X[:50], raw=True).mean(), atol=1e-5)
        True
    """
    check_single(model)
    blocks, x = default_blocks(), check_features(model.schema, X)
    if background is None:
        return in_blocks(
            model, lambda model, x, _: where_rows_lie(explain, model, x, static=(blocks,)), x, Work(cost=32)
        )
    others, count = _read_background(model, background)

    def of_block(model: Model, x: Any, _: None) -> Array:
        # A first axis of 1 tells `where_rows_lie` that each device needs all of the background.
        return where_rows_lie(explain_against, model, x, others[(None,) * (x.ndim - 1)], count, static=(blocks,))

    return in_blocks(model, of_block, x, Work(cost=32 + 4 * others.shape[0]), ends=others)


def _read_background(model: Model, background: Features) -> tuple[Any, np.int32]:
    """Rows that the model reads with its bare schema too, and their number. Those of the host are padded."""
    try:
        x = check_features(model.schema, background)
    except (TypeError, ValueError) as error:
        raise type(error)(f"background is read as X is. {error}") from None
    if not isinstance(count := math.prod(x.shape[:-1]), int) or not count:
        raise ValueError(f"background must have a fixed number of rows, and at least one; got shape {x.shape}.")
    check_levels(model.schema, model.levels, x)
    if is_traced(x):
        return prepare(model.schema, x).reshape(count, -1), np.int32(count)
    x = x if isinstance(x, Frame | Sparse) else np.asarray(x).reshape(count, -1)
    # Up to a power of four, so that backgrounds of about one size share a program.
    return np.asarray(bare_rows(model.schema, x, 4 ** -(-(count - 1).bit_length() // 2))), np.int32(count)


def row_keys(model: Model, x: Array) -> tuple[Array, Array | None]:
    """The model's keys [rows, features] of encoded features, and which rows were encoded for this model."""
    keys, trusted = device_keys(model.schema, lax.stop_gradient(x).reshape(math.prod(x.shape[:-1]), x.shape[-1]))
    return traversal.model_keys(model, keys), trusted


def finish_values(model: Model, x: Array, values: Array, trusted: Array | None, start: Array | None = None) -> Array:
    """The caller's result from the trees' sums [rows, outputs, ...]. The last entry gets the `start`ing margin."""
    if model.averaged:
        values /= jnp.maximum(model.num_rounds, 1).astype(jnp.float32)
    last = (..., *[-1] * (values.ndim - 2))
    start = model.starting_margin if start is None else start
    values = metal_safe(lambda x, base: x.at[last].add(base), values, start[None])
    if trusted is not None:
        values = jnp.where(lax.expand_dims(trusted, range(1, values.ndim)), values, np.float32("nan"))
    return values.reshape(*x.shape[:-1], *model.head.shape(1)[1:], *values.shape[2:])


@program(static=(2,))
def explain(model: Model, x: Array, blocks: Blocks) -> Array:
    """`shap_values` for encoded features."""
    keys, trusted = row_keys(model, x)
    if model.max_rounds and keys.shape[0] != 0:
        result = jax.ShapeDtypeStruct((keys.shape[0], model.num_outputs, model.num_features + 1), jnp.float32)
        plain = functools.partial(_sum_trees, blocks=blocks)
        values = platform_choice.choose(
            kernels.sum_in_cpp,
            plain,
            result,
            model,
            keys,
            for_cuda=kernels.sum_on_cuda,
            wanted=blocks.in_kernels,
            by_row=True,
        )
    else:
        values = jnp.zeros((keys.shape[0], model.num_outputs, model.num_features + 1), jnp.float32)
    return finish_values(model, x, values, trusted)


def _sum_trees(model: Model, keys: Array, blocks: Blocks) -> Array:
    """float32[rows, outputs, features + 1], without the starting margin."""
    (rows, features), room = keys.shape, model.leaves.shape[2] - 1
    block_rows, block_trees = blocks.sizes(model, rows)
    width = -(-block_trees * room // blocks.steps)
    is_categorical = traversal.is_categorical(model)
    keys = in_row_blocks(keys, block_rows)

    def of_output(output: Array) -> Array:
        splits, means = describe_output(model, output, block_trees)

        def add_trees(number: Array, total: Array) -> Array:
            block = jax.tree.map(lambda all_: lax.dynamic_slice_in_dim(all_, number * block_trees, block_trees), splits)
            ordered = by_depth(block, width)
            return total + lax.map(
                lambda keys: contributions(ordered, keys, is_categorical, width, min(room, features)), keys
            )

        count = (model.num_rounds + block_trees - 1) // block_trees
        total = lax.fori_loop(np.int32(0), count, add_trees, jnp.zeros(keys.shape, jnp.float32))
        return jnp.concatenate([from_row_blocks(total, rows), jnp.full((rows, 1), means.sum())], 1)

    return lax.map(of_output, jnp.arange(model.num_outputs, dtype=jnp.int32)).swapaxes(0, 1)


@program(static=(4,))
def explain_against(model: Model, x: Array, background: Array, count: Array, blocks: Blocks) -> Array:
    """`shap_values` for encoded features, against the first `count` rows of `background`."""
    (keys, trusted), (others, others_trusted) = row_keys(model, x), row_keys(model, background)
    weight = jnp.where(jnp.arange(len(others), dtype=jnp.int32) < count, 1 / count.astype(jnp.float32), 0)
    if model.max_rounds and keys.shape[0] != 0:
        values = _sum_against(model, keys, others, weight, blocks)
    else:
        values = jnp.zeros((keys.shape[0], model.num_outputs, model.num_features + 1), jnp.float32)
    if others_trusted is not None:
        values = jnp.where(others_trusted.all(), values, np.float32("nan"))
    sums = sum_rounds(model, others, jnp.int32(0), model.num_rounds, "auto")
    margins = traversal.finish_sums(model, sums, model.num_rounds)
    return finish_values(model, x, values, trusted, jnp.where(weight[None] > 0, margins * weight[None], 0).sum(1))


def _sum_against(model: Model, keys: Array, others: Array, weight: Array, blocks: Blocks) -> Array:
    """float32[rows, outputs, features + 1], whose last entry is 0."""
    size, is_categorical = min(len(others), _BACKGROUND_ROWS, blocks.rows), traversal.is_categorical(model)
    sizes = blocks.sizes(model, keys.shape[0], 2 + size // _PAIRS_PER_CELL)
    others, weight = in_row_blocks(others, size), in_row_blocks(weight[:, None], size)[:, 0]
    used, longest = (weight[:, 0] > 0).sum(dtype=jnp.int32), min(model.leaves.shape[2] - 1, model.num_features)

    def add(splits: Splits, keys: Array, total: Array) -> Array:
        leaves, own = list_leaves(splits, sizes[1]), _directions(splits, keys, is_categorical)

        def add_block(number: Array, total: Array) -> Array:
            theirs = _directions(splits, others[number], is_categorical)
            return add_against(splits, leaves, own, theirs, weight[number], total, longest)

        return lax.fori_loop(np.int32(0), used, add_block, total)

    return accumulate(model, keys, sizes, model.num_features + 1, add)[0]
