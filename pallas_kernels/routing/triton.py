"""Routing in one pass over the rows in their own order, which keeps reads coalesced.

Each row carries its node. A block counts its rows for each child in shared memory, reserves that much of the child's
run with one global atomic, and writes the row numbers there. The order within a run varies; integer sums do not mind.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels import ptx
from pallas_kernels.packing import read_field, word_of
from pallas_kernels.routing import Rows, Splits, Wave, goes_right, is_listed, list_active

_THREADS = 512
"""One for each child of the widest wave."""


def start(active: Array, nodes: int) -> Rows:
    """See the package. The private array has twice each row's node, plus 1 if the row is active."""
    return Rows(list_active(active), active.astype(jnp.int16 if nodes <= 1 << 14 else jnp.int32))


def route(rows: Rows, words: Array, wave: Wave) -> tuple[Rows, Array]:
    """See the package."""
    members, length = rows.order.shape
    width = wave.splits.shape[1]
    if 2 * width > _THREADS:
        raise ValueError(f"A wave can split at most {_THREADS // 2} nodes; got {width}.")
    unroll = 8 if members * length >= 1 << 21 else 4 if members * length >= 1 << 19 else 1

    def route_rows(
        _order: Any, _tags: Any, _counts: Any, words: Any, wave: Wave, order: Any, tags: Any, counts: Any
    ) -> None:
        member, lane = ptx.program_id(1), ptx.lanes(_THREADS)
        row = [(ptx.program_id(0) * unroll + u) * _THREADS + lane for u in range(unroll)]
        # Each line loads for all of a thread's rows before the next uses them, so that the loads overlap.
        tag = [ptx.load(tags, (member, r), r < length).astype(jnp.int32) for r in row]
        table = ptx.shared_zeros(_THREADS, lane)
        place = [ptx.load(wave.place, (member, t >> 1), r < length, -1) for r, t in zip(row, tag, strict=True)]
        field, rule = ([ptx.load(wave.splits, (member, p, k), p >= 0) for p in place] for k in (0, 1))
        word = [ptx.load(words, (r, word_of(f)), p >= 0) for r, f, p in zip(row, field, place, strict=True)]

        def child_of(u: int) -> Array:
            def category_word(index: Array, wanted: Array) -> Array:
                return ptx.load(wave.categories, (member, place[u], index), wanted)

            side = goes_right(
                read_field(word[u], field[u]), rule[u], None if wave.categories is None else category_word
            )
            return 2 * jnp.maximum(place[u], 0) + side

        child = [child_of(u) for u in range(unroll)]
        counted = [(p >= 0) & (t & 1 == 1) for p, t in zip(place, tag, strict=True)]
        rank = [ptx.shared_count(table + 4 * c, mask) for c, mask in zip(child, counted, strict=True)]
        for u in range(unroll):
            ptx.store(tags, (member, row[u]), 2 * (wave.first_child[member] + child[u]) + (tag[u] & 1), place[u] >= 0)
        begin, size = (ptx.load(wave.splits, (member, lane >> 1, k), lane < 2 * width) for k in (2, 3))
        ptx.barrier()
        before = ptx.global_reserve(counts, member * 2 * width + lane, ptx.shared_load(table + 4 * lane))
        ptx.shared_store(table + 4 * lane, jnp.where(lane & 1 == 0, begin + before, begin + size - 1 - before))
        ptx.barrier()
        for u in range(unroll):
            target = ptx.shared_load(table + 4 * child[u]) + jnp.where(child[u] & 1 == 0, rank[u], -rank[u])
            ptx.store(order, (member, target), row[u], counted[u] & is_listed(rule[u]))

    updated = (*rows, jnp.zeros((members, width, 2), jnp.int32))
    grid = (-(-length // (unroll * _THREADS)), members)
    order, tags, counts = ptx.launch(route_rows, updated, grid, _THREADS, {0: 0, 1: 1, 2: 2})(*updated, words, wave)
    return Rows(order, tags), counts


def locate(rows: Rows, words: Array, splits: Splits) -> Array:
    """See the package."""
    return rows.private.astype(jnp.int32) >> 1
