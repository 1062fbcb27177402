"""TreeSHAP by the cpu backend's C++ or by the CUDA kernel. Each takes all of an output's trees in one call.

Both give float32[rows, outputs, features + 1], without the starting margin.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._explain import quadrature
from hessboost_jax._explain.splits import UNUSED, Splits
from hessboost_jax._explain.tree_blocks import describe_output, from_row_blocks, in_row_blocks
from hessboost_jax._model import traversal
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import floats
from pallas_kernels import native

if TYPE_CHECKING:
    from pallas_kernels.runtime.simt import Launcher

_CPP_ROWS = 32
"""`kShapRows` of tree_shap.h."""


def sum_in_cpp(model: Model, keys: Array) -> Array:
    def contributions(splits: Splits, sizes: Array, rules: quadrature.Rules, blocks: Array) -> Array:
        numbers = map(floats.to_bits, (splits.left_value, splits.right_value, splits.share, splits.passed))
        sets = native.or_empty(splits.categories, *splits.left.shape)
        trees = splits.feature, splits.threshold, splits.missing_left, splits.left, splits.right, sets, sizes[:, 0]
        return native.call(
            "tree_shap",
            native.shaped(*blocks.shape, dtype=jnp.float32),
            *(array[:, None] for array in trees),
            traversal.is_categorical(model),
            jnp.stack([*numbers, splits.earlier, splits.earlier_left.astype(jnp.int32)], -1),
            sizes * np.array([[1, quadrature.POINTS, quadrature.POINTS]], np.int32),
            rules.points.ravel(),
            rules.weights.ravel(),
            blocks,
        )

    return _sum_outputs(model, keys, _CPP_ROWS, contributions)


def sum_on_cuda(launch: "Launcher", model: Model, keys: Array) -> Array:
    from pallas_kernels import tree_shap

    def contributions(splits: Splits, sizes: Array, rules: quadrature.Rules, blocks: Array) -> Array:
        depth = jnp.where(splits.depth == UNUSED, 0, splits.depth)
        categorical = jnp.asarray(traversal.is_categorical(model))[splits.feature]
        derived = {
            "depth": depth,
            "earlier_depth": jnp.where(splits.earlier < 0, -1, jnp.take_along_axis(depth, splits.earlier, 1)),
            "flags": tree_shap.pack_flags(splits.missing_left, splits.earlier_left, categorical),
        }
        own = tree_shap.Splits(*map((splits._asdict() | derived).__getitem__, tree_shap.Splits._fields))
        points, weights = jnp.asarray(rules.points), jnp.asarray(rules.weights)
        return tree_shap.contributions(launch, own, splits.categories, sizes, points, weights, blocks)

    return _sum_outputs(model, keys, tree_shap.BLOCK_ROWS, contributions)


def _sum_outputs(
    model: Model, keys: Array, block_rows: int, contributions: Callable[[Splits, Array, quadrature.Rules, Array], Array]
) -> Array:
    """`contributions` also takes int32[trees, 3]: each tree's splits, and the range of its rule's groups."""
    (rows, features), blocks = keys.shape, in_row_blocks(keys, block_rows)
    rules = quadrature.rules(min(model.leaves.shape[2] - 1, features))
    first = jnp.asarray(rules.first)

    def of_output(output: Array) -> Array:
        splits, means = describe_output(model, output, 1)
        rule = (rules.reach[None] < splits.distinct.max(1, keepdims=True)).sum(1, dtype=jnp.int32)
        sizes = jnp.stack([(splits.depth != UNUSED).sum(1, dtype=jnp.int32), first[rule], first[rule + 1]], 1)
        total = contributions(splits, sizes, rules, blocks)
        return jnp.concatenate([from_row_blocks(total, rows), jnp.full((rows, 1), means.sum())], 1)

    return lax.map(of_output, jnp.arange(model.num_outputs, dtype=jnp.int32)).swapaxes(0, 1)
