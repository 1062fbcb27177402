"""Ragged histograms of sparse rows, and their copies in 256-bin windows.

A block takes some of one node's rows, and a few threads share each row's entries. The block sums the common cells in
shared memory, as the atomics of a whole card would queue at those. The others are rare, and go straight to the slot.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.histogram.cuda import share_ranges
from pallas_kernels.packing import WINDOW
from pallas_kernels.ragged import teams
from pallas_kernels.runtime.simt import Launcher, teamwork, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory, divmod_
from pallas_kernels.sparse_rows import COMMON_CELLS, SparseRows

_THREADS = 512
_RESIDENT = 4
"""The blocks that a processor runs at once."""
_UNROLL = 4
_SMALLEST_TEAM = 4
_LEAST_TURNS = 2
"""With fewer rows, a block would spend its time on clearing and reading its table."""


def accumulate(
    launch: Launcher, histograms: Array, rows: SparseRows, values: Array, order: Array, row_ranges: Array
) -> Array:
    """See the package."""
    (members, _, pairs, cells, _), length = histograms.shape, rows.shape[0]
    # A row of the mean length takes its team one turn.
    team = min(WARP, max(_SMALLEST_TEAM, 1 << (len(rows.cells) // (length * _UNROLL)).bit_length()))
    step = _THREADS // team
    blocks = max(launch.processors * _RESIDENT // (pairs * members), 4)
    blocks = min(blocks, length // (_LEAST_TURNS * step) + 1)

    def add_entries(rows: Any, values: Memory, order: Memory, row_ranges: Memory, histograms: Memory) -> None:
        pair, block, member, lane = thread.block(0), thread.block(1), thread.block(2), thread.number()
        # The node's total follows the common cells.
        table, job = thread.shared(2 * (COMMON_CELLS + 1)), thread.shared(8)
        thread.when(lane < WARP)(lambda: share_ranges(row_ranges, member, block, blocks, _LEAST_TURNS * step, job))
        teamwork.fill(table, 0, _THREADS)
        thread.barrier()
        (begin, size, slot, number), count = job.load_many(0, 4), job[4]

        @thread.when(count > 0)
        def add_share() -> None:
            place, within = divmod_(lane, team)

            def load_row(at: Array) -> Array:
                return order.load((member, begin + at), at < size, -1)

            def add_row(at: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
                row, totals = carry
                start, stop = (rows.row_starts.load(row + k, row >= 0) for k in (0, 1))
                added = values.load_many((member, pair, row, 0), 2, row >= 0)
                # The next row is loaded now, so that its latency hides behind this one's entries.
                following = load_row(at + count * step)

                def add_some(first: Array, _: None) -> None:
                    own = [rows.cells.load(first + u * team, first + u * team < stop, -1) for u in range(_UNROLL)]
                    places = [rows.common.places.load(cell, cell >= 0, -1) for cell in own]
                    for cell, common in zip(own, places, strict=True):
                        for k, value in enumerate(added):
                            table.add(2 * common + k, value, common >= 0)
                            histograms.add((member, slot, pair, cell, k), value, (cell >= 0) & (common < 0))

                thread.loop(start + within, stop, add_some, None, _UNROLL * team)
                return following, list(map(jnp.add, totals, added))

            first = number * step + place
            totals = thread.loop(first, size, add_row, (load_row(first), [jnp.int32(0)] * 2), count * step)[1]
            for k, total in enumerate(totals):
                in_warp = thread.across_warp("add", jnp.where(within == 0, total, 0))
                table.add(2 * COMMON_CELLS + k, in_warp, lane & (WARP - 1) == 0)
            thread.barrier()

            for at in (lane + k for k in range(0, table.shape[0], _THREADS)):
                total = table[at]
                cell = rows.common.cells.load(at >> 1, at >> 1 < COMMON_CELLS, cells - 1)
                histograms.add((member, slot, pair, cell, at & 1), total, total != 0)

    grid = (pairs, max(blocks, (blocks + 1) // 2 + row_ranges.shape[1]), members)
    return launch(add_entries, grid, _THREADS, reads=(rows, values, order, row_ranges), updates=[histograms])[0]


def spread(
    launch: Launcher, windowed: Array, histograms: Array, rows: SparseRows, slots: Array, first_windows: np.ndarray
) -> Array:
    """See the package. A block takes some features of one node."""
    (members, nodes, _, cells, _), features = histograms.shape, len(first_windows)

    def spread_cells(histograms: Memory, table: Memory, slots: Memory, first_windows: Memory, windowed: Memory) -> None:
        node, member = thread.block(1), thread.block(2)
        slot = slots[member, node]

        def bins_of(feature: Array, wanted: Array) -> Array:
            return table.load((feature + 1, 1), wanted) - table.load((feature, 1), wanted)

        def copy_feature(team: teams.Team, feature: Array, bins: Array) -> None:
            sums_of = teams.read_feature(team, histograms, member, node, table, feature, bins)[0]

            def copy_bin(bin_: Array, _: None) -> None:
                window, within = divmod_(bin_, WINDOW)
                for pair, sums in enumerate(sums_of(bin_)):
                    index = member, slot, pair, within, first_windows[feature] + window, 0
                    windowed.store(index, *sums, mask=bin_ < bins)

            team.fold(0, bins, copy_bin, None)

        thread.when(slot >= 0)(lambda: teams.for_each_feature(features, cells, bins_of, copy_feature))

    grid = (teams.blocks(features, cells), nodes, members)
    reads = histograms, rows.features, slots, jnp.asarray(first_windows)
    return launch(spread_cells, grid, teams.THREADS, reads=reads, updates=[windowed])[0]
