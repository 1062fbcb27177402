"""The leaf values of one given tree, from each row's leaf, as differentiable functions."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._model.model import Model, Trees
from hessboost_jax._numerics import floats, keys, sums
from hessboost_jax._objectives.smooth import div, flush, mul
from hessboost_jax._settings.hyper import Hyper
from pallas_kernels.runtime.metal import set_at


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def leaf_totals(x: Array, leaf: Array, leaves: int) -> Array:
    """float32[leaves, columns]: the sums of x[rows, columns] by leaf, in fixed point, so in no particular order."""
    top, blocks = floats.exponent(x).max(0), -(-len(x) // sums.BLOCK_ROWS)
    digits = jnp.stack(sums.digits(floats.scale(x, 15 - top[None]), 3), -1)
    cell = jnp.arange(len(x), dtype=jnp.int32) // sums.BLOCK_ROWS * leaves + leaf
    parts = jax.ops.segment_sum(digits, cell, blocks * leaves).reshape(blocks, leaves, *digits.shape[1:])
    totals = floats.scale(sums.to_float(sums.join([parts[..., k] for k in range(3)], axis=0)), top[None] - 47)
    return jnp.where(top[None] < 128, totals, np.float32("nan"))


@leaf_totals.defjvp
def _(leaves: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return leaf_totals(*primals, leaves), jax.ops.segment_sum(tangents[0], primals[1], leaves)


def newton_steps(totals: Array, reg_lambda: Array, reg_alpha: Array) -> Array:
    """`gain.leaf_value` for totals [nodes, 2 * values], gradients first. It has a slope in an empty leaf too."""
    grad, hess = jnp.split(totals, 2, -1)
    pull = jnp.where(jnp.abs(grad) < reg_alpha, 0, mul(jnp.sign(grad), reg_alpha) - grad)
    curvature = flush(hess + reg_lambda)
    return jnp.where(curvature <= 0, 0, div(pull, jnp.where(curvature <= 0, 1, curvature)))


def step_limit(hyper: Hyper) -> Array:
    """The largest magnitude of a leaf before the learning rate."""
    return jnp.where(hyper.max_delta_step > 0, hyper.max_delta_step, np.float32("inf"))


def _put(table: Array, place: Array, values: Array) -> Array:
    return set_at(table, values, place)


def _children(tree: Trees) -> Array:
    """int32[splits, 2], as places in a table of the leaves and then the splits. Unused splits point past its end."""
    splits, child = len(tree.left), jnp.stack([tree.left, tree.right], 1)
    place = jnp.where(child < 0, ~child, splits + 1 + child)
    return jnp.where(jnp.arange(splits, dtype=jnp.int32)[:, None] < tree.num_leaves - 1, place, 2 * splits + 1)


def after_sort(model: Model, tree: Trees, max_cat_to_onehot: Array) -> Array:
    """bool[leaves]: whether the split above each leaf is one of sorted categories."""
    leaves = jnp.zeros(len(tree.left) + 1, bool)
    if model.levels is None:
        return leaves
    counts = (model.levels != keys.BEYOND).sum(1, jnp.int32)
    levels = jnp.zeros(model.num_features, jnp.int32).at[np.array(model.schema.categorical)].set(counts)
    is_sorted = (levels[tree.feature] > max_cat_to_onehot)[:, None]
    return _put(leaves, _children(tree), is_sorted)


def monotone_bounds(
    tree: Trees, signs: tuple[int, ...], totals: Array, node_values: Callable[[Array], Array], limit: Array
) -> tuple[Array, Array]:
    """The least and the greatest value of each leaf, float32[leaves, 1], by the grower's rule.

    The mean of the two sides' values at a split in a monotone feature bounds every leaf below it. The root's bounds
    are plus and minus `limit`. `node_values` maps totals to values, as `newton_steps` does.
    """
    children, leaves = _children(tree), len(totals)
    places = leaves + jnp.arange(leaves - 1, dtype=jnp.int32)

    def add_up(table: Array, split: tuple[Array, Array]) -> tuple[Array, None]:
        place, (left, right) = split
        return _put(table, place, flush(table[left] + table[right])), None

    table = lax.scan(add_up, jnp.pad(totals, ((0, leaves), (0, 0))), (places, children), reverse=True)[0]
    steps = node_values(table)[:, 0]

    def hand_down(bounds: Array, split: tuple[Array, Array, Array]) -> tuple[Array, None]:
        place, sides, sign = split
        low, high = bounds[place]
        left, right = jnp.clip(steps[sides], low, high)
        middle, upper = jnp.clip(mul(left + right, 0.5), low, high), jnp.stack([sign < 0, sign > 0])
        own = jnp.stack([jnp.where(upper, middle, low), jnp.where(upper[::-1], middle, high)], 1)
        return _put(bounds, sides, own), None

    free = jnp.broadcast_to(jnp.stack([-limit, limit]), (2 * leaves, 2))
    bounds = lax.scan(hand_down, free, (places, children, jnp.asarray(signs, jnp.int32)[tree.feature]))[0]
    return bounds[:leaves, :1], bounds[:leaves, 1:]


def hold_quantiles(tree: Trees, signs: tuple[int, ...], values: Array, weight: Array) -> Array:
    """Quantile leaves [leaves, 1] made monotone. The grower's bounds are in units of the gradient, and would not do.

    A side's value is here the mean of its leaves, by their `weight`.
    """
    totals, zero = jnp.concatenate([-mul(values, weight), weight], 1), jnp.float32(0)
    means = functools.partial(newton_steps, reg_lambda=zero, reg_alpha=zero)
    return jnp.clip(values, *monotone_bounds(tree, signs, totals, means, jnp.float32("inf")))
