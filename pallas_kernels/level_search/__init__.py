"""The split search of a symmetric tree: for every narrow column, the one cut that gains most over a whole level.

    search_level(histograms, pairs, constraints, columns, bonus, score, outputs=1) -> (histograms, gain, cut)

The pairs are the level's nodes, and the arguments and the subtraction are those of `split_search`. Once that is done,
the last slot must hold the negated sum of the nodes, as the root's dummy sibling does.

bonus: float32[members, 256, narrow columns], added to the gain of each last left bin when cuts are compared. A cut with
    a negative one is not tried.
gain, cut: float32 and int32[members, narrow columns], as `best_level_cuts` gives them.

    search_level_features(features, rules, histograms, children, narrow, columns, level_counts, level, bonus)
        -> (gain, cut, words)

It is to `search_level` what `search_features` is to `search`, and takes that function's arguments but for these:

level: A `Level` with a leading axis of members.
bonus: float32[members, the most bins of a wide numeric feature, those features]; or None without any.
gain, cut, words: [members, features] of every feature; and each member's `Subsets.words`, or None without categories.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.split_search import NO_GAIN, Score, Sums, any_nonzero, make_cut, running_sums

_UNROLL = 16


class Level(NamedTuple):
    """The arguments of `xla_subsets.best_subset` for a level. `draws` is by feature. It and `settings` may be None."""

    settings: Any
    limits: Any
    rows: Array
    draws: Array | None


def or_zero(gain: Array) -> Array:
    """A node that cannot take a split adds nothing to its level's gain. Others may add a negative one."""
    return jnp.where(gain == NO_GAIN, np.float32(0), gain)


def sum_level(gains: Array, live: Array) -> Array:
    """The sum of the nodes' gains [pairs, 2, ...] over the `live` pairs. Its order is fixed: pair by pair."""
    by_pair = or_zero(gains[:, 0]) + or_zero(gains[:, 1])

    def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return total + jnp.where(pair[1], pair[0], np.float32(0)), None

    return lax.scan(add, jnp.zeros_like(by_pair[0]), (by_pair, live), unroll=_UNROLL)[0]


def _score_cuts(cells: Sums, limits: Sequence[Array], column: Array, score: Score) -> tuple[Array, Array]:
    """The results of `score` as [2, bins, columns], with the missing values on the right and then on the left."""
    present, missing, total = running_sums(cells)

    def on_side(side: Array) -> tuple[Array, Array]:
        left = jax.tree.map(lambda x, m: x + m * side, present, missing)
        return score(left, jax.tree.map(jnp.subtract, total, left), total, limits, column)

    return jax.vmap(on_side)(jnp.arange(2, dtype=jnp.int32))


def best_level_cuts(
    nodes: Sums, whole: Sums, limits: Array, live: Array, column: Array, bonus: Array, score: Score
) -> tuple[Array, Array]:
    """Each column's best cut of one member's level, and its gain or `NO_GAIN`.

    Of the cuts with a positive gain, the best has the highest gain plus bonus, and then the lowest number. Where the
    level has no missing values, later ones go to its heavier side.

    Args:
        nodes: Histograms [pairs, 2, bins, columns].
        whole: Their sum.
        limits: float32[pairs, 2, k].
        live: bool[pairs].
        column: For `score`.
        bonus: [bins, columns].
        score: See `Score`.
    """
    gains = jax.vmap(jax.vmap(lambda cells, own: _score_cuts(cells, list(own), column, score)[0]))(nodes, limits)
    gain, heavier = sum_level(gains, live), _score_cuts(whole, list(limits[0, 0]), column, score)[1]
    side, bins = (lax.broadcasted_iota(jnp.int32, gain.shape, axis) for axis in (0, 1))
    has_missing = any_nonzero(running_sums(whole)[1])[None]
    cut = make_cut(bins, jnp.where(has_missing, side, heavier.astype(jnp.int32)))
    merit = jnp.where((gain > 0) & (bonus[None] >= 0) & (has_missing | (side == 0)), gain + bonus[None], NO_GAIN)
    is_top = (merit == merit.max((0, 1), keepdims=True)) & (merit > 0)
    best = jnp.where(is_top, cut, np.int32(2**31 - 1)).min((0, 1), keepdims=True)
    return jnp.where(is_top & (cut == best), gain, NO_GAIN).max((0, 1)), jnp.where(is_top.any((0, 1)), best[0, 0], 0)
