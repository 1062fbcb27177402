"""Harrell's concordance index: among the pairs of rows whose order in time is known, the share that a model gets right.

Once the rows are sorted by their lower bounds, those known to outlive a row are a prefix. A wavelet matrix then finds
how much of each prefix's weight has a lower risk, in log2(rows) passes and without visiting a pair.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._numerics import floats, keys, sums
from hessboost_jax._objectives import ranks, scores
from pallas_kernels.runtime.metal import set_at


def _time_keys(lower: Any, upper: Any) -> tuple[Any, Any]:
    """uint32 keys such that row j is known to outlive row i where `begins[j] > ends[i]`.

    A censored time lies strictly above its lower bound, so it outlives an event at that bound.
    """
    begins, ends = (keys.to_keys(abs(bound)).view(np.uint32) << np.uint32(1) for bound in (lower, upper))
    return begins | (lower < upper).astype(np.uint32), ends


def lacks(lower: np.ndarray, upper: np.ndarray) -> str:
    """What these bounds lack for the index to be defined."""
    begins, ends = _time_keys(lower, upper)
    return "" if begins.max() > ends.min() else "no row is known to outlive another's event"


def _weight_between(weight: Array, start: Array, stop: Array) -> Array:
    """The sum of the weights in each range of places. It is exact until its one rounding."""
    high, low = (jnp.pad(word[0], (1, 0)) for word in scores.running_weight(weight[None], None))
    borrow = (low[stop] < low[start]).astype(jnp.int32)
    return scores.words_as_float(high[stop] - high[start] - borrow, low[stop] - low[start])


def index(risk: Array, lower: Array, upper: Array, weight: Array) -> Array:
    """A pair weighs the product of its rows' weights, and equal risks count half. NaN if there is no pair."""
    rows, counts = len(risk), weight > 0
    place = jnp.arange(rows, dtype=jnp.int32)
    rising, order = ranks.sort_rows(ranks.falling(-risk, counts))
    rank = set_at(place, ranks.tie_ends(rising)[0], order)
    begins, ends = _time_keys(lower, upper)
    latest, order = ranks.sort_rows(~jnp.where(counts, begins, 0))
    signed = (each.view(jnp.int32) ^ keys.MISSING for each in (latest[None], ~ends))
    prefix = keys.count_below(next(signed), jnp.int32(0), next(signed))
    levels = (rows - 1).bit_length()

    def split(level: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # Each row's range holds the part of its prefix whose ranks agree with its own in the bits above this one.
        their_rank, their_weight, start, stop, below = carry
        bit = np.int32(1) << (levels - 1 - level).astype(jnp.int32)
        is_low, goes_high = (their_rank & bit) == 0, (rank & bit) != 0
        lows = jnp.pad(jnp.cumsum(is_low, dtype=jnp.int32), (1, 0))
        source = set_at(place, place, jnp.where(is_low, lows[:-1], lows[-1] + place - lows[:-1]))
        their_rank, their_weight = their_rank[source], their_weight[source]
        below += jnp.where(goes_high, _weight_between(their_weight, lows[start], lows[stop]), 0)
        start, stop = (jnp.where(goes_high, lows[-1] + end - lows[end], lows[end]) for end in (start, stop))
        return their_rank, their_weight, start, stop, below

    first = (rank[order], weight[order], jnp.zeros_like(prefix), prefix, jnp.zeros_like(weight))
    _, their_weight, start, stop, below = lax.fori_loop(0, levels, split, first)
    right = below + floats.mul(_weight_between(their_weight, start, stop), 0.5)
    pairs = _weight_between(weight[order], jnp.zeros_like(prefix), prefix)
    return jnp.minimum(floats.div(*sums.mean(jnp.stack([right, pairs]), weight)), 1)
