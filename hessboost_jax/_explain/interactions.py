"""SHAP interaction values, in the terms of `tree_shap`.

There a feature's value is the integral of the margin's derivative in the chance that the feature is known. Two
features' interaction is the integral of the mixed derivative. A split's effect depends on an ancestor's feature only
through one factor, the chance of taking that ancestor's side. So the pair adds

    (the split's effect) * d log(chance of the ancestor's side) / dt,

and the work is the splits times the depth, however many features there are.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.inputs import check_features
from hessboost_jax._explain import quadrature
from hessboost_jax._explain.shap import finish_values, row_keys
from hessboost_jax._explain.splits import UNUSED, Splits
from hessboost_jax._explain.tree_blocks import Blocks, accumulate, default_blocks
from hessboost_jax._explain.tree_shap import _at, _directions, _left_chance, _pull
from hessboost_jax._model import traversal
from hessboost_jax._model.blocks import Work, in_blocks
from hessboost_jax._model.model import Model, check_single
from hessboost_jax._programs.program import program
from hessboost_jax._sharding.rowwise import where_rows_lie
from hessboost_jax._typing import Features

_WEIGHT = 4
"""A split keeps about so many times the numbers that it does for SHAP values."""


def shap_interactions(model: Model, X: Features) -> Array:
    """Each pair of features' part in the margins: XGBoost's `pred_interactions`.

    Entries [i, j] and [j, i] each hold half of the pair's Shapley interaction index, and [i, i] what is left of
    feature i's SHAP value. Unknown features count as in `shap_values`. It is a pure function, whose last bits may
    differ as those of `shap_values` do.

    Args:
        model: A trained model.
        X: As for `predict`.

    Returns:
        float32[..., features + 1, features + 1], or [..., outputs, features + 1, features + 1] for a model with an axis
        of outputs. The last row and column are 0, but for the expected margin in the corner. So the sums over the last
        axis are `shap_values(model, X)`.

    Examples:
        >>> pairs = hb.shap_interactions(model, X)
        >>> pairs.shape, np.allclose(pairs.sum(-1), hb.shap_values(model, X), atol=1e-5)
        ((200, 4, 4), True)
    """
    check_single(model)
    x, static = check_features(model.schema, X), (default_blocks(),)
    return in_blocks(
        model, lambda model, x, _: where_rows_lie(explain_pairs, model, x, static=static), x, Work(cost=512)
    )


@program(static=(2,))
def explain_pairs(model: Model, x: Array, blocks: Blocks) -> Array:
    """`shap_interactions` for encoded features."""
    (keys, trusted), rows, side = row_keys(model, x), math.prod(x.shape[:-1]), model.num_features + 1
    shape, is_categorical = (rows, model.num_outputs, side, side), traversal.is_categorical(model)
    if not model.max_rounds or rows == 0:
        return finish_values(model, x, jnp.zeros(shape, jnp.float32), trusted)
    longest = min(model.leaves.shape[2] - 1, model.num_features)

    def add(splits: Splits, keys: Array, total: Array) -> Array:
        return _add_pairs(splits, _directions(splits, keys, is_categorical), total, side, longest)

    totals, means = accumulate(model, keys, blocks.sizes(model, rows, _WEIGHT), side * side, add)
    totals, number = totals.reshape(shape), np.arange(side)
    diagonal, corner = (number[:, None] == number)[None, None], (number == side - 1)[None, None]
    halves = jnp.where(diagonal, 0, (totals + totals.swapaxes(2, 3)) / 2)
    alone = jnp.where(corner, means[None, :, None], jnp.where(diagonal, totals, -halves).sum(-1))
    return finish_values(model, x, jnp.where(diagonal, alone[..., None], halves), trusted)


def _add_pairs(splits: Splits, directions: Array, total: Array, side: int, longest: int) -> Array:
    """Adds to float32[side * side, rows], at [a split's feature, an ancestor's]. The diagonal gets the SHAP values."""
    in_use, rules = splits.depth != UNUSED, jax.tree.map(jnp.asarray, quadrature.rules(longest))
    deepest, pull = jnp.where(in_use, splits.depth, 0).max(), _pull(directions, splits.share)
    is_left, is_root = splits.is_left[:, None, None], (splits.parent < 0)[:, None, None]

    def add_at(total: Array, feature: Array, due: Array, terms: Array) -> Array:
        values = jnp.where((due & in_use)[:, None], sum(terms[:, k] for k in range(quadrature.POINTS)), 0)
        return total.at[splits.feature * side + feature].add(values, mode="promise_in_bounds")

    def add_points(group: Array, total: Array) -> Array:
        """Arrays are [splits, points, rows]. Each turn of a loop makes them right for one more depth."""
        t, weights, passed = rules.points[group], rules.weights[group], splits.passed[:, None]
        left = _left_chance(pull, splits.share, splits.passed, t)
        slope = pull[:, None] * (passed / (t[None] + (1 - t[None]) * passed) ** 2)[..., None]
        # Of the step from a split's parent to it.
        chance = jnp.where(is_left, _at(left, splits.parent), 1 - _at(left, splits.parent))
        growth = jnp.where(is_left, 1, -1).astype(jnp.float32) * _at(slope, splits.parent)
        growth = jnp.where(chance > 0, growth / jnp.where(chance > 0, chance, 1), 0)

        def sides(means: Array) -> list[Array]:
            links = (splits.left, splits.left_value), (splits.right, splits.right_value)
            return [jnp.where((link < 0)[:, None, None], leaf[:, None, None], _at(means, link)) for link, leaf in links]

        def spread(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            reached, (on_left, on_right) = carry[0], sides(carry[1])
            return jnp.where(is_root, 1, _at(reached, splits.parent) * chance), on_right + left * (on_left - on_right)

        reached, means = lax.fori_loop(np.int32(0), deepest, spread, (jnp.ones_like(left), jnp.zeros_like(left)))
        effect = weights[None, :, None] * reached * slope * jnp.subtract(*sides(means))

        def climb(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            node, total = carry
            above = jnp.where(node < 0, -1, _at(splits.parent, node))
            feature = _at(splits.feature, above)
            return above, add_at(total, feature, (above >= 0) & (feature != splits.feature), effect * _at(growth, node))

        start = jnp.arange(len(left), dtype=jnp.int32), add_at(total, splits.feature, in_use, effect)
        return lax.fori_loop(np.int32(0), deepest, climb, start)[1]

    rule = (rules.reach < splits.distinct.max()).sum(dtype=jnp.int32)
    return lax.fori_loop(rules.first[rule], rules.first[rule + 1], add_points, total)
