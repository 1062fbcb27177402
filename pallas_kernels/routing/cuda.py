"""Routing in one pass over the rows in their own order, which keeps reads coalesced.

Each row carries its node. A block counts its rows for each child in shared memory, reserves that much of the child's
range with one global atomic, sorts the rows by child, and writes them there. The order within a range varies; integer
sums do not mind.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.packing import read_field, round_up, word_of
from pallas_kernels.ragged.lookup import find_bins
from pallas_kernels.routing import RowPartition, Splits, Wave, goes_right, is_listed, list_active
from pallas_kernels.runtime.simt import Launcher, teamwork, thread
from pallas_kernels.runtime.simt.thread import Memory
from pallas_kernels.sparse_rows import SparseRows

_THREADS = 512
"""One for each child of the widest wave."""
_SHARED_NODES = 2048
"""Up to this many nodes, a block keeps their splits in shared memory."""
_PLACE_BITS = 9


def start(_: Launcher, active: Array, nodes: int) -> RowPartition:
    """See the package. The private array has twice each row's node, plus 1 if the row is active."""
    return RowPartition(list_active(active), active.astype(jnp.int16 if nodes <= 1 << 14 else jnp.int32))


def _split_reader(wave: Any, member: Array) -> Callable[[Array], list[Array]]:
    """A function from a node to its field, and its rule and place in one word, or -1. A barrier must come first."""
    nodes = wave.place.shape[1]

    def read(node: Array) -> list[Array]:
        place = wave.place.load((member, node), node < nodes, -1)
        field, rule = wave.splits.load_many((member, place, 0), 2, place >= 0)
        return [field, rule << _PLACE_BITS | place]

    if nodes > _SHARED_NODES:
        return read
    table, own = thread.shared(round_up(nodes, _THREADS), 2), thread.number()
    for first in range(0, nodes, _THREADS):
        table.store((first + own, 0), *read(first + own))
    return lambda node: table.load_many((node, 0), 2)


def route(
    launch: Launcher, rows: RowPartition, words: Array | SparseRows, wave: Wave, columns: Array | None = None
) -> tuple[RowPartition, Array]:
    """See the package."""
    (members, length), width = rows.order.shape, wave.splits.shape[1]
    if 2 * width > _THREADS:
        raise ValueError(f"A wave can split at most {_THREADS // 2} nodes; got {width}.")
    unroll = 4 if members * length >= 1 << 19 else 1

    def route_rows(words: Any, columns: Memory | None, wave: Any, order: Memory, tags: Memory, counts: Memory) -> None:
        member, lane, lowest = thread.block(1), thread.number(), thread.block(0) * (unroll * _THREADS)
        # Each line loads for all of a thread's rows before the next uses them, so that the loads overlap.
        row = [lowest + u * _THREADS + lane for u in range(unroll)]
        tag = [tags.load((member, r), r < length, 2) for r in row]
        _, own_rule, begin, size = wave.splits.load_many((member, lane >> 1, 0), 4, lane < 2 * width)
        first_child, split_of = wave.first_child[member], _split_reader(wave, member)
        tally, targets, staged = (thread.shared(size) for size in (_THREADS + 4, _THREADS, unroll * _THREADS))
        teamwork.fill(tally, 0, _THREADS)
        thread.barrier()
        field, packed = zip(*(split_of(t >> 1) for t in tag), strict=True)
        moves = [(p >= 0) & (r < length) for p, r in zip(packed, row, strict=True)]

        def bin_of(row: Array, field: Array, wanted: Array) -> Array:
            if columns is None:
                return read_field(words.load((row, word_of(field)), wanted), field)
            return columns.load((field >> 1, row), wanted)

        def child_of(bins: Array, packed: Array, wanted: Array) -> Array:
            place = packed & ((1 << _PLACE_BITS) - 1)

            def category_word(index: Array, coded: Array) -> Array:
                return wave.categories.load((member, place, index), coded & wanted)

            return 2 * place + goes_right(
                bins, packed >> _PLACE_BITS, None if wave.categories is None else category_word
            )

        if isinstance(words, SparseRows):
            bins = find_bins(words, row, [each >> 1 for each in field], moves)
        else:
            bins = list(map(bin_of, row, field, moves))
        child = list(map(child_of, bins, packed, moves))
        counted = [move & (t & 1 == 1) for move, t in zip(moves, tag, strict=True)]
        rank = [tally.reserve(c, 1, mask) for c, mask in zip(child, counted, strict=True)]
        for u in range(unroll):
            tags.store((member, row[u]), 2 * (first_child + child[u]) + (tag[u] & 1), mask=moves[u])
        thread.barrier()

        # From here a thread stands for a child: it reserves room in the child's range, and in the staging area.
        count = tally[lane]
        before = counts.reserve((member, lane >> 1, lane & 1), count, count > 0)
        listed = (count > 0) & is_listed(own_rule)
        offset = tally.reserve(_THREADS, count, listed)
        tally[lane] = jnp.where(listed, offset, -1)
        thread.barrier()

        @thread.when(tally[_THREADS] > 0)
        def write_lists() -> None:
            """Stages the rows by child in shared memory, so that neighbouring threads write neighbouring places."""
            for u in range(unroll):
                at = tally.load(child[u], counted[u], -1)
                staged.store(at + rank[u], child[u] << 16 | (u * _THREADS + lane), mask=at >= 0)
            targets[lane] = jnp.where(lane & 1 == 0, begin + before, begin + size - before - count) - offset
            thread.barrier()
            total = tally[_THREADS]
            for at in (u * _THREADS + lane for u in range(unroll)):
                entry = staged.load(at, at < total)
                order.store((member, targets[entry >> 16] + at), lowest + (entry & 0xFFFF), mask=at < total)

    grid, counts = (-(-length // (unroll * _THREADS)), members), jnp.zeros((members, width, 2), jnp.int32)
    order, tags, counts = launch(route_rows, grid, _THREADS, reads=(words, columns, wave), updates=(*rows, counts))
    return RowPartition(order, tags), counts


def locate(_: Launcher, rows: RowPartition, words: Array, splits: Splits) -> Array:
    """See the package."""
    return rows.private.astype(jnp.int32) >> 1
