"""LambdaRank, with LightGBM's formulas, and the pairwise loss, in which all pairs with unequal labels weigh the same.

A pair is an *upper* row, ranked above the truncation level, and any row of its query ranked below it. Upper rows are
taken a band of ranks at a time, so a band's pairs have shape [band, width, tiles]. Each is computed once and summed
along both of the first two axes.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.queries import Queries
from hessboost_jax._objectives import ranks
from hessboost_jax._objectives.smooth import div, exp, flush, log1p, mul
from pallas_kernels.runtime.metal import metal_safe

if TYPE_CHECKING:
    from hessboost_jax._settings.config import Config

_BAND = 32


class _Slots(NamedTuple):
    """The rows in rank order. `gain` is a share of the query's ideal DCG, and an empty slot has rank -1.

    For the pairwise loss, `gain` is the label and there is no `discount`.
    """

    score: Array
    gain: Array
    discount: Array | None
    rank: Array


def lambdarank(config: Config, queries: Queries, margin: Array, y: Array, counts: Array) -> tuple[Array, Array]:
    """Each row's gradient and Hessian. Only the rows in `counts` take a rank."""
    gains, rows = ranks.label_gains(config), ranks.ranked_rows(queries, margin, counts)
    best = ranks.discounted(queries, ranks.ideal_gains(queries, gains, y, counts), config.lambdarank_truncation_level)
    ideal = ranks.query_sums(queries, best)
    gain = div(ranks.in_slots(ranks.row_gains(gains, y), rows), jnp.where(ideal > 0, ideal, 1)[None])
    return _gradients(config, queries, margin, rows, gain, ranks.discounts(queries))


def pairwise(config: Config, queries: Queries, margin: Array, y: Array, counts: Array) -> tuple[Array, Array]:
    """The same for the pairwise loss. Its Hessians are doubled, as XGBoost's are."""
    rows = ranks.ranked_rows(queries, margin, counts)
    grad, hess = _gradients(config, queries, margin, rows, ranks.in_slots(flush(y), rows), None)
    return grad, mul(hess, 2)


def _gradients(
    config: Config, queries: Queries, margin: Array, rows: Array, gain: Array, discount: Array | None
) -> tuple[Array, Array]:
    rank = jnp.where(rows < len(margin), ranks.slot_ranks(queries), -1)
    slots = _Slots(ranks.in_slots(margin, rows), gain, discount, rank)
    grad, hess, pull = mul(_sum_pairs(config, queries, slots), config.sigmoid)
    hess = mul(hess, config.sigmoid)
    if config.lambdarank_norm:
        total = mul(ranks.query_sums(queries, pull), 2)
        factor = jnp.where(total > 0, mul(div(log1p(total), total), 1 / math.log(2)), 1)[None]
        grad, hess = mul(grad, factor), mul(hess, factor)
    by_row = functools.partial(
        metal_safe, lambda x, at, new: x.at[at].set(new, mode="drop"), jnp.zeros_like(margin), rows
    )
    return by_row(grad), by_row(hess)


def _scores_differ(queries: Queries, slots: _Slots) -> Array:
    """bool[tiles], whether the tile's query has more than one score."""
    best = slots.score[0, ranks.first_tiles(queries.place)]
    in_tile = jnp.any((slots.rank >= 0) & (slots.score != best[None]), 0).astype(jnp.int32)
    add_by_query = functools.partial(jax.ops.segment_sum, num_segments=queries.count)
    return metal_safe(add_by_query, in_tile, queries.of_tile)[queries.of_tile] > 0


def _sum_pairs(config: Config, queries: Queries, slots: _Slots) -> Array:
    """[3, width, tiles]: each row's gradient and Hessian, and the magnitudes of the gradients that it got from above.

    The factors that a whole query shares are left out. Deeper bands visit only the queries that reach them, which are
    the leading tiles; each stage of bands goes four times as deep as the one before.
    """
    depth = min(config.lambdarank_truncation_level, queries.longest)
    damped = _scores_differ(queries, slots) if config.lambdarank_norm else None

    def stage(totals: Array, bands: range) -> Array:
        tiles = totals.shape[-1]
        part = jax.tree.map(lambda field: field[:, :tiles], slots)

        def add_band(band: Array | int, totals: Array) -> Array:
            upper_ranks = jnp.asarray(band, jnp.int32) * _BAND + jnp.arange(min(_BAND, depth), dtype=jnp.int32)
            terms = _band_sums(config, queries, part, upper_ranks, None if damped is None else damped[:tiles])
            return flush(totals + terms)

        return add_band(bands[0], totals) if len(bands) == 1 else lax.fori_loop(bands[0], bands.stop, add_band, totals)

    totals, band = stage(jnp.zeros((3, *slots.score.shape), jnp.float32), range(1)), 1
    while band * _BAND < depth:
        tiles = queries.tiles_beyond[(band * _BAND).bit_length() - 1]
        deeper = stage(totals[..., :tiles], range(band, min(4 * band, -(-depth // _BAND))))
        totals, band = jnp.concatenate([deeper, totals[..., tiles:]], -1), 4 * band
    return totals


def _band_sums(config: Config, queries: Queries, slots: _Slots, upper_ranks: Array, damped: Array | None) -> Array:
    """The share of `_sum_pairs` that comes from the pairs whose upper row has one of these consecutive ranks."""
    width, tiles = slots.score.shape
    first_tile = ranks.first_tiles(queries.place[:tiles])[None]
    # A rank beyond the query reads another's slot, but no row of this query is below it.
    lane, tile = (upper_ranks % width)[:, None], jnp.minimum(first_tile + (upper_ranks // width)[:, None], tiles - 1)
    rank = jnp.where(upper_ranks < config.lambdarank_truncation_level, upper_ranks, np.iinfo(np.int32).max)
    upper = jax.tree.map(lambda field: field[lane, tile][:, None], slots)._replace(rank=rank[:, None, None])
    # The barriers keep the compiler from redoing each row's work for every pair, and each pair's for every sum.
    upper, lower, damped = lax.optimization_barrier((upper, jax.tree.map(lambda field: field[None], slots), damped))
    grad, hess = lax.optimization_barrier(_pair_terms(config.sigmoid, upper, lower, damped))
    from_above = jnp.stack([ranks.tree_sum(terms, 0) for terms in (grad, hess, jnp.abs(grad))])
    by_upper = ranks.join_tiles(queries, jnp.stack([-ranks.tree_sum(grad, 1), ranks.tree_sum(hess, 1)]))
    place = slots.rank - upper_ranks[0]
    from_below = by_upper[:, jnp.clip(place, 0, len(upper_ranks) - 1), first_tile]
    from_below = jnp.where(((place >= 0) & (place < len(upper_ranks)))[None], from_below, 0)
    return flush(from_above + jnp.pad(from_below, ((0, 1), (0, 0), (0, 0))))


def _pair_terms(slope: float, upper: _Slots, lower: _Slots, damped: Array | None) -> tuple[Array, Array]:
    """What each pair adds to its lower row's gradient and Hessian. The upper row gets the opposite gradient."""
    distance, gap = flush(upper.score - lower.score), upper.gain - lower.gain
    odds = exp(-mul(distance, slope))
    divisor = flush(odds + np.float32(1))
    if damped is None:
        share = larger = div(1, divisor)
    else:
        # One division serves both the logistic function and the damping by distance.
        damping = jnp.where(damped[None, None], distance + np.float32(0.01), 1)
        share = div(1, mul(divisor, damping))
        larger = mul(share, damping)
    if upper.discount is None or lower.discount is None:
        misordered = mul(jnp.sign(gap), share)
    else:
        misordered = mul(mul(gap, upper.discount - lower.discount), share)
    ordered = mul(misordered, odds)
    grad, hess = jnp.where(gap > 0, ordered, misordered), mul(jnp.abs(ordered), larger)
    is_pair = lower.rank > upper.rank
    return jnp.where(is_pair, grad, 0), jnp.where(is_pair, hess, 0)
