"""TreeSHAP in the cpu backend's C++, which takes blocks of rows on all cores."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._explain import quadrature
from hessboost_jax._explain.splits import UNUSED
from hessboost_jax._explain.tree_blocks import describe_output, from_row_blocks, in_row_blocks
from hessboost_jax._model import traversal
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import floats
from pallas_kernels import native

_BLOCK_ROWS = 32
"""`kShapRows` of tree_shap.h."""


def sum_trees(model: Model, keys: Array) -> Array:
    """float32[rows, outputs, features + 1], without the starting margin."""
    (rows, features), blocks = keys.shape, in_row_blocks(keys, _BLOCK_ROWS)
    rules = quadrature.rules(min(model.leaves.shape[2] - 1, features))
    first_points = jnp.asarray(rules.first * np.int32(quadrature.POINTS))

    def of_output(output: Array) -> Array:
        splits, means = describe_output(model, output, 1)
        rule = (rules.reach[None] < splits.distinct.max(1, keepdims=True)).sum(1, dtype=jnp.int32)
        sizes = [(splits.depth != UNUSED).sum(1, dtype=jnp.int32), first_points[rule], first_points[rule + 1]]
        numbers = map(floats.to_bits, (splits.left_value, splits.right_value, splits.share, splits.passed))
        sets = native.or_empty(splits.categories, *splits.left.shape)
        trees = splits.feature, splits.threshold, splits.missing_left, splits.left, splits.right, sets, sizes[0]
        records = jnp.stack([*numbers, splits.earlier, splits.earlier_left.astype(jnp.int32)], -1)
        total = native.call(
            "tree_shap",
            native.shaped(*blocks.shape, dtype=jnp.float32),
            *(array[:, None] for array in trees),
            traversal.is_categorical(model),
            records,
            jnp.stack(sizes, 1),
            rules.points.ravel(),
            rules.weights.ravel(),
            blocks,
        )
        return jnp.concatenate([from_row_blocks(total, rows), jnp.full((rows, 1), means.sum())], 1)

    return lax.map(of_output, jnp.arange(model.num_outputs, dtype=jnp.int32)).swapaxes(0, 1)
