"""The order in which one-at-a-time growth would split the nodes known so far, kept as a rank for each.

Best-first (leaf-wise) growth takes the highest gain; on a tie, the child of the earlier split, and left before right.
Depth-wise growth is the same with all gains tied. Learning of a node never reorders the others: it goes in after its
parent, just before the first node that it beats. So ranks only rise, a node pushed past the limit never comes back, and
once every ranked node's children are known the ranks are those of one-at-a-time growth, however many came at once.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

UNRANKED = np.int32(2**30)
"""The rank of a node that will not be split."""
_COMPARE_ALL = 2048
"""Up to this many nodes, comparing all pairs is one fused operation, and quicker than a scatter and a scan."""


def _count(flags: Array, axis: int | None = None) -> Array:
    return flags.sum(axis, dtype=jnp.int32)


def _count_before(flags: Array, rank: Array) -> Array:
    """For each flagged entry, how many flagged ones rank lower. Their ranks are distinct and below their number."""
    if len(flags) <= _COMPARE_ALL:
        return _count(flags[None] & (rank[None] < rank[:, None]), 1)
    by_rank = jnp.zeros_like(rank).at[jnp.where(flags, rank, len(rank))].set(1, mode="drop")
    return (jnp.cumsum(by_rank) - 1)[jnp.minimum(rank, len(rank) - 1)]


def append(rank: Array, splittable: Array) -> Array:
    """Depth-wise: the ranks of new nodes, which come in the order of their parents."""
    place = _count_before(splittable, jnp.arange(len(splittable), dtype=jnp.int32))
    return jnp.where(splittable, _count(rank < UNRANKED) + place, UNRANKED)


def insert(rank: Array, gain: Array, parent: Array, new_gain: Array, new_parent: Array) -> tuple[Array, Array]:
    """Best-first: the ranks of the known nodes and of new ones, which come in the order of their parents.

    Gains are compared as the bits of floats. A node that cannot be split has a negative one.
    """
    ranked, splittable, after = rank < UNRANKED, new_gain > 0, rank[new_parent][:, None]
    beats = (new_gain[:, None] > gain[None]) | ((new_gain[:, None] == gain[None]) & (after < rank[parent][None]))
    gap = jnp.where(beats & (rank[None] > after), rank[None], UNRANKED).min(1)
    gap = jnp.where(splittable, jnp.minimum(gap, _count(ranked)), UNRANKED)
    number = jnp.arange(len(gap), dtype=jnp.int32)
    wins = (new_gain[None] > new_gain[:, None]) | (
        (new_gain[None] == new_gain[:, None]) & (number[None] < number[:, None])
    )
    ahead = _count((gap[None] < gap[:, None]) | ((gap[None] == gap[:, None]) & wins), 1)
    return jnp.where(ranked, rank + _count(gap[None] <= rank[:, None], 1), UNRANKED), jnp.where(
        splittable, gap + ahead, UNRANKED
    )


def pick(waiting: Array, rank: Array, width: int, limit: Array | int) -> tuple[Array, Array]:
    """The first `limit` waiting nodes by rank: each node's place among them or -1, and each place's node or -1."""
    node = jnp.arange(len(rank), dtype=jnp.int32)
    if width == 1:
        place = jnp.where(waiting & (rank == jnp.where(waiting, rank, UNRANKED).min()), 0, -1).astype(jnp.int32)
    else:
        place = _count_before(waiting, rank)
        place = jnp.where(waiting & (place < limit), place, -1)
    return place, jnp.where(place[None] == jnp.arange(width, dtype=jnp.int32)[:, None], node[None], -1).max(1)
