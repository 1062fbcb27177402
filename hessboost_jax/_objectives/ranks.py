"""Rows in rank order within their queries, sums over a query, discounted cumulative gain and average precision.

Every sum here is a binary tree over adjacent ranks. Padding only adds zeros to that tree, so a query's bits depend
neither on the other queries nor on the width of the tiles.
"""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.queries import Queries
from hessboost_jax._numerics import collectives, floats, keys, sums
from hessboost_jax._numerics.collectives import Axis
from hessboost_jax._objectives import labels

if TYPE_CHECKING:
    from hessboost_jax._settings.config import Config

_LAST = np.uint32(2**32 - 1)
_MOST_COUNTS_PER_ROW = 32


def label_gains(config: "Config") -> np.ndarray:
    """float32[grades], the gain of each relevance grade."""
    gains = 2.0 ** np.arange(31) - 1 if config.label_gain is None else np.array(config.label_gain)
    if np.any(np.diff(gains) < 0):
        raise ValueError(f"label_gain must not fall as the grade rises; got {config.label_gain}.")
    return np.where(gains < floats.TINY, 0, gains).astype(np.float32)


def grade_rule(gains: np.ndarray) -> labels.LabelRule:
    """What relevance grades must be."""
    rule = labels.classes(len(gains))
    return rule._replace(words=f"{rule.words} (label_gain has {len(gains)} grades)")


def slot_ranks(queries: Queries) -> Array:
    """int32[width, tiles], the rank of each slot in its query, from 0."""
    return queries.place[None] * queries.width + jnp.arange(queries.width, dtype=jnp.int32)[:, None]


def first_tiles(place: Array) -> Array:
    """int32[tiles], the first tile of each tile's query."""
    return jnp.arange(len(place), dtype=jnp.int32) - place


def _discount_table(ranks: int) -> np.ndarray:
    return 1 / np.log2(2 + np.arange(ranks, dtype=np.float64))


def discounts(queries: Queries) -> Array:
    """1 / log2(2 + rank) for each slot."""
    table = _discount_table(max(queries.longest, queries.width))
    return jnp.asarray(table.astype(np.float32))[slot_ranks(queries)]


def falling(score: Array, counts: Array) -> Array:
    """Unsigned keys that put the highest score first, and the rows that do not count last."""
    key = (keys.BEYOND - keys.to_keys(floats.flush(score))).view(jnp.uint32)
    return jnp.where(counts, jnp.minimum(key, _LAST - np.uint32(1)), _LAST)


def sort_rows(key: Array) -> tuple[Array, Array]:
    """Unsigned keys in rising order, and their rows. Ties stay in row order."""
    return lax.sort_key_val(key, jnp.arange(len(key), dtype=jnp.int32))


def tie_ends(*sorted_keys: Array) -> tuple[Array, Array]:
    """For each place, the first and the last place whose keys all equal its own."""
    place = jnp.arange(len(sorted_keys[0]), dtype=jnp.int32)
    changes = functools.reduce(jnp.logical_or, (key[1:] != key[:-1] for key in sorted_keys))
    first = lax.cummax(jnp.where(jnp.pad(changes, (1, 0)), place, 0))
    return first, lax.cummin(jnp.where(jnp.pad(changes, (0, 1)), place, len(place) - 1), reverse=True)


def _sort_in_queries(queries: Queries, *sort_keys: Array) -> Array:
    """The rows by query, then by each of these unsigned keys, and then in row order."""
    # Stable passes with one unsigned key each are radix sorts on a GPU. One sort by several keys is far slower there.
    first, *rest = reversed((queries.of_row.view(jnp.uint32), *sort_keys))
    _, order = sort_rows(first)
    for key in rest:
        _, order = lax.sort_key_val(key[order], order)
    return order


def _positions(queries: Queries) -> Array:
    """Each slot's place among the sorted rows."""
    return queries.bounds[queries.of_tile][None] + slot_ranks(queries)


def _slot_rows(queries: Queries, order: Array, counts: Array) -> Array:
    position = _positions(queries)
    rows = jnp.where(counts[order], order, len(order)).at[position].get(mode="clip")
    return jnp.where(position < queries.bounds[queries.of_tile + 1][None], rows, len(order))


def ranked_rows(queries: Queries, score: Array, counts: Array) -> Array:
    """The row in each slot: highest score first, and ties in row order.

    Only rows for which `counts` holds get a slot. The slots left over, at the end of each query, hold `len(score)`.
    """
    return _slot_rows(queries, _sort_in_queries(queries, falling(score, counts)), counts)


def in_slots(values: Array, rows: Array) -> Array:
    """The values of the rows in the slots, and 0 in the empty ones."""
    return values.at[rows].get(mode="fill", fill_value=0)


def tree_sum(x: Array, axis: int) -> Array:
    """The sum over a short axis of flushed values, neighbours first."""
    while (size := x.shape[axis]) > 1:
        x = jnp.pad(x, [(0, size % 2 if each == axis else 0) for each in range(x.ndim)]) if size % 2 else x
        x = lax.slice_in_dim(x, 0, None, 2, axis) + lax.slice_in_dim(x, 1, None, 2, axis)
    return x.squeeze(axis)


def join_tiles(queries: Queries, x: Array) -> Array:
    """Goes on with `tree_sum` over the last axis, of leading tiles. Each query's sum ends up in its first tile."""
    tiles = x.shape[-1]
    tile = jnp.arange(tiles, dtype=jnp.int32)

    def double(level: Array, x: Array) -> Array:
        step = np.int32(1) << level.astype(jnp.int32)
        partner = jnp.minimum(tile + step, tiles - 1)
        same_query = (tile + step < tiles) & (queries.place[partner] >= step)
        return x + lax.select(jnp.broadcast_to(same_query, x.shape), x[..., partner], jnp.zeros_like(x))

    return lax.fori_loop(0, max(queries.longest // queries.width - 1, 0).bit_length(), double, x)


def query_sums(queries: Queries, x: Array) -> Array:
    """[..., tiles]: for each tile, the sum of flushed `x` [..., width, tiles] over the slots of its query."""
    return join_tiles(queries, tree_sum(x, x.ndim - 2))[..., first_tiles(queries.place)]


def row_gains(gains: np.ndarray, y: Array) -> Array:
    """The gain of each label, or NaN if it is no grade."""
    grade = jnp.clip(y.astype(jnp.int32), 0, len(gains) - 1)
    is_grade = grade_rule(gains).holds(floats.as_float(y))
    return jnp.where(is_grade, jnp.asarray(gains)[grade], np.float32("nan"))


def ideal_gains(queries: Queries, gains: np.ndarray, y: Array, counts: Array) -> Array:
    """The gain in each slot when the rows are in the best order."""
    grades = len(gains)
    if queries.count * grades > min(_MOST_COUNTS_PER_ROW * len(y), 1 << 30):
        return in_slots(row_gains(gains, y), ranked_rows(queries, floats.as_float(y), counts))
    # With few grades, counting them is cheaper than sorting.
    cell = queries.of_row * grades + (grades - 1 - jnp.clip(y.astype(jnp.int32), 0, grades - 1))
    rows_by_grade = jax.ops.segment_sum(counts.astype(jnp.int32), cell, queries.count * grades).reshape(-1, grades)
    ends = jnp.cumsum(rows_by_grade, 1, dtype=jnp.int32)
    better_grades = keys.count_below(ends, queries.of_tile[None], slot_ranks(queries) + 1)
    return jnp.asarray(np.append(gains[::-1], np.float32(0)))[better_grades]


def discounted(queries: Queries, gain: Array, cutoff: int) -> Array:
    """Each slot's term of the discounted cumulative gain over the first `cutoff` ranks."""
    return jnp.where(slot_ranks(queries) < min(cutoff, queries.longest), floats.mul(gain, discounts(queries)), 0)


def _tied_positions(queries: Queries, order: Array, key: Array) -> tuple[Array, Array]:
    """For each slot, the first and the last of the sorted rows of its query that have its `key`."""
    first, last = tie_ends(key[order], queries.of_row[order])
    return first.at[_positions(queries)].get(mode="clip"), last.at[_positions(queries)].get(mode="clip")


def _discounted_with_ties(queries: Queries, cutoff: int, order: Array, key: Array, gain: Array, rows: Array) -> Array:
    """As `discounted`, but rows with equal `key` share the mean discount of their ranks. `order` sorts them by gain."""
    depth, (first, last) = min(cutoff, queries.longest), _tied_positions(queries, order, key)
    start, stop = (jnp.clip(end - queries.bounds[queries.of_tile][None], 0, depth) for end in (first, last + 1))
    # The running sum of discounts is kept in two floats, so that a difference keeps its digits deep in a long query.
    running = np.append(0, np.cumsum(_discount_table(depth)))
    high = running.astype(np.float32)
    coarse, fine = (part[stop] - part[start] for part in map(floats.as_float, (high, running - high)))
    shared = floats.div(floats.flush(coarse) + floats.flush(fine), last + 1 - first)
    # Among equal gains, sharing would only add rounding, and a perfect ranking would miss 1.
    mixed = (rows < len(order)) & (gain[order[first]] != gain[order[last]])
    gain = in_slots(gain, rows)
    return jnp.where(mixed, floats.mul(gain, shared), discounted(queries, gain, cutoff))


def ndcg(
    queries: Queries, gains: np.ndarray, cutoff: int, score: Array, y: Array, weight: Array, axis: Axis = None
) -> Array:
    """The mean NDCG of the queries. Each weighs the mean weight of its rows, and scores 1 if it has nothing to gain.

    Rows with equal scores count by the mean over all their orders, as in scikit-learn.
    """
    counts, gain = weight > 0, row_gains(gains, y)
    key = falling(score, counts)
    # Sorting ties by gain fixes the order of their sum, so that not even its rounding follows the order of the rows.
    order = _sort_in_queries(queries, key, falling(gain, counts))
    rows = _slot_rows(queries, order, counts)
    actual = _discounted_with_ties(queries, cutoff, order, key, gain, rows)
    ideal = discounted(queries, ideal_gains(queries, gains, y, counts), cutoff)
    return _mean_share(queries, actual, ideal, rows, weight, axis)


def mean_average_precision(queries: Queries, cutoff: int, score: Array, y: Array, weight: Array, axis: Axis) -> Array:
    """The mean over queries of the precisions at their relevant rows within `cutoff`, summed and divided by the most
    such rows that there could be. A row is relevant if its label is above 0. Weights and ties are as in `ndcg`.
    """
    counts, depth, rank = weight > 0, min(cutoff, queries.longest), slot_ranks(queries)
    key = falling(score, counts)
    order = _sort_in_queries(queries, key)
    rows, (first, last) = _slot_rows(queries, order, counts), _tied_positions(queries, order, key)
    hits = jnp.pad(jnp.cumsum(((y > 0) & counts)[order], dtype=jnp.int32), (1, 0))
    start, stop = (queries.bounds[queries.of_tile + end][None] for end in (0, 1))
    tied, tied_hits = last + 1 - first, hits[last + 1] - hits[first]
    # If this slot holds a hit, each earlier slot of its tie holds one of the others by an equal chance.
    others = floats.mul(start + rank - first, floats.div(tied_hits - 1, jnp.maximum(tied - 1, 1)))
    precision = floats.div(floats.as_float(hits[first] - hits[start] + 1) + others, rank + 1)
    actual = jnp.where((rows < len(y)) & (rank < depth), floats.mul(precision, floats.div(tied_hits, tied)), 0)
    ideal = floats.as_float(rank < jnp.minimum(hits[stop] - hits[start], depth))
    return _mean_share(queries, actual, ideal, rows, weight, axis)


def _mean_share(queries: Queries, actual: Array, ideal: Array, rows: Array, weight: Array, axis: Axis) -> Array:
    """The weighted mean over queries of their slots' sum of `actual` over that of `ideal`, or of 1 where that is 0."""
    weight = floats.scale(weight, -collectives.pmax(floats.exponent(jnp.max(weight)), axis))
    terms = [actual, ideal, in_slots(weight, rows), floats.as_float(rows < len(weight))]
    actual, ideal, total_weight, size = query_sums(queries, jnp.stack(terms))
    query_weight = jnp.where(queries.place == 0, floats.div(total_weight, jnp.maximum(size, 1)), 0)
    return sums.mean(jnp.where(ideal > 0, floats.div(actual, ideal), 1), query_weight, axis)
