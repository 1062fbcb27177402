"""Histograms in shared memory.

A block takes some of one node's rows and 16 or 32 windows, which it holds as [bin][window][2]. The threads that share
a row have four windows each. A warp's threads start at different places among their eight cells, so its 32 atomic adds
always go to 32 different banks. At the end the block adds its table to the node's slot.

A node's blocks take its rows in turns, from the lowest up. So all blocks are in the same part of the data at one time,
and what one brings into the cache serves the others.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.histogram import xla
from pallas_kernels.histogram.column_sample import ColumnSample
from pallas_kernels.packing import GROUP, SPAN, WINDOW, Packing, read_field, word_of
from pallas_kernels.runtime.simt import Launcher, teamwork, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory, divmod_

_CACHED_ROWS = 1 << 19
"""Up to here the rows fit in the cache, and the order of reading them does not matter."""


class _Tile(NamedTuple):
    """What a block holds, and how many such blocks a processor runs at once."""

    windows: int
    threads: int
    unroll: int
    resident: int

    @property
    def cells(self) -> int:
        return WINDOW * self.windows * 2

    @property
    def step(self) -> int:
        """Rows in a turn of the main loop."""
        return self.unroll * self.threads * 4 // self.windows


_SINGLE, _DOUBLE = _Tile(GROUP, 512, 4, 3), _Tile(2 * GROUP, 1024, 2, 2)
_DOUBLE_WORDS = 1 << 24
"""From this size of data on, reading each row half as often outweighs merging larger tables."""


def accumulate(
    launch: Launcher,
    histograms: Array,
    words: Array,
    values: Array,
    order: Array,
    row_ranges: Array,
    packing: Packing,
    packed_levels: int | None = None,
    sample: ColumnSample | None = None,
) -> Array:
    """See the package. With a `sample`, the windows of the other narrow columns may be left as they are."""
    if packing.narrow:
        fits = packing.narrow_windows % _DOUBLE.windows == 0 and 4 * _DOUBLE.cells < launch.shared_bytes
        tile = _DOUBLE if fits and packed_levels is None and words.size >= _DOUBLE_WORDS else _SINGLE
        histograms = _fill(
            launch,
            tile,
            histograms,
            words,
            values,
            order,
            row_ranges,
            packed_levels,
            range(packing.narrow_windows),
            sample=sample,
        )
    if packing.wide:
        windows = range(packing.narrow_windows, packing.windows)
        fields = packing.fields()[packing.narrow :]
        spans = [
            (field, first) for field, size in zip(fields, packing.wide, strict=True) for first in range(0, size, SPAN)
        ]
        spans += [(0, 1 << 16)] * (len(windows) // 4 - len(spans))
        histograms = _fill(
            launch,
            _SINGLE,
            histograms,
            words,
            values,
            order,
            row_ranges,
            packed_levels,
            windows,
            np.array(spans, np.int32),
        )
    return histograms


def share_ranges(row_ranges: Memory, member: Array, block: Array, blocks: Any, step: int, job: Memory) -> None:
    """Gives each row range blocks by its size. Sets `job` to this block's range, its number there, and their count."""
    lane, nodes = thread.number(), row_ranges.shape[1]
    each = -(-nodes // WARP)
    own = [lane * each + k for k in range(each)]
    fields = [[row_ranges.load((member, node, k), node < nodes) for k in range(3)] for node in own]
    sizes = [size for _, size, _ in fields]
    total = thread.across_warp("add", sum(sizes[1:], sizes[0]))
    live = thread.across_warp("add", sum(jnp.minimum(size, 1) for size in sizes))
    # Rounding each range's blocks up must not make more than can run at once.
    length = jnp.maximum(divmod_(total, jnp.maximum(blocks + 1 - live, (blocks + 1) >> 1))[0] + 1, step)
    counts = [divmod_(size + length - 1, length)[0] for size in sizes]
    count = sum(counts[1:], counts[0])
    number = block - teamwork.warp_running_sum(count) + count
    found = jnp.int32(0)
    for row_range, count in zip(fields, counts, strict=True):
        mine = (number >= 0) & (number < count)
        job.store(0, *row_range, number, mask=mine)
        number, found = number - count, jnp.where(mine, count, found)
    job.store(4, thread.across_warp("max", found), mask=lane == 0)


def _fill(
    launch: Launcher,
    tile: _Tile,
    histograms: Array,
    words: Array,
    values: Array,
    order: Array,
    row_ranges: Array,
    packed_levels: int | None,
    windows: range,
    spans: np.ndarray | None = None,
    sample: ColumnSample | None = None,
) -> Array:
    """Fills some windows: of narrow columns, or of wide ones with each thread's (field, first bin)."""
    (members, _, pairs, *_), groups, team = histograms.shape, len(windows) // tile.windows, tile.windows // 4
    at_once = launch.processors * tile.resident
    # Where groups and members already fill the card, more blocks still even out the work.
    blocks = max(at_once // (groups * pairs * members), min(len(words) >> 14, 24), 4)
    blocks = min(blocks, len(words) // tile.step + 1)

    def histogram(*arrays: Any) -> None:
        (pair, group), member = divmod_(thread.block(0), groups), thread.block(2)
        if sample is None:
            fill_group(*arrays, pair, group, thread.block(1), blocks, None)
            return
        # The blocks of the groups that a tree did not sample share the rows of those that it did.
        copied = arrays[-2].count[member]
        live = jnp.where(copied > 0, divmod_(copied + tile.windows - 1, tile.windows)[0], groups)
        block, group = divmod_(thread.block(1) * groups + group, live)
        shares = jnp.clip(divmod_(at_once // (pairs * members), live)[0], blocks, blocks * divmod_(groups, live)[0])
        thread.when(block < shares + row_ranges.shape[1])(
            lambda: fill_group(*arrays, pair, group, block, shares, copied > 0)
        )

    def fill_group(
        words: Memory,
        values: Memory,
        order: Memory,
        row_ranges: Memory,
        spans: Any,
        sample: Any,
        histograms: Memory,
        *job_of_block: Any,
    ) -> None:
        (pair, group, block, shares, copied), member, lane = job_of_block, thread.block(2), thread.number()
        table, job = thread.shared(tile.cells), thread.shared(8)
        # The sizes of the nodes are known only on the device, so the first warp of each block works out its share.
        thread.when(lane < WARP)(lambda: share_ranges(row_ranges, member, block, shares, tile.step, job))
        teamwork.fill(table, 0, tile.threads)
        thread.barrier()
        (begin, size, slot, number), count = job.load_many(0, 4), job[4]

        def add_share(from_copy: bool) -> None:
            (place, quarter), parity = divmod_(lane, team), (lane >> 2) & 1
            own, column = quarter * 8 + parity, group * team + quarter
            field, lowest = (None, 0) if spans is None else spans.load_many((column, 0), 2)
            origin, direction = begin, jnp.int32(1)
            if order.shape[1] > _CACHED_ROWS:
                # Routing fills a right child from its end, so its rows roughly fall. Read those backwards.
                falls = order[member, begin] > order[member, begin + size - 1] & np.int32(2**31 - 1)
                origin, direction = jnp.where(falls, begin + size - 1, begin), jnp.where(falls, -1, 1)

            def add(cell: Array, value: Array, other: Array) -> None:
                if packed_levels is None:
                    table.add(cell, value)
                    table.add(cell ^ 1, other)
                else:
                    # Both values in one word halve the atomics.
                    table.add(cell, value * 65536 + other)

            def load_rows(first: Array) -> list[Array]:
                places = [first + place + u * (tile.step // tile.unroll) for u in range(tile.unroll)]
                return [order.load((member, origin + direction * p), p < size, -1) for p in places]

            def load_word(row: Array) -> Array:
                index = column if field is None else word_of(field)
                if from_copy:
                    return sample.words.load((member, index >> 3, row, index & 7), row >= 0)
                return words.load((row, index), row >= 0)

            def add_rows(first: Array, rows: list[Array]) -> list[Array]:
                """Adds these rows, and returns those of the next turn."""
                loaded = [(load_word(row), *values.load_many((member, pair, row, 0), 2, row >= 0)) for row in rows]
                # The next turn's rows are loaded now, so that their latency hides behind these atomics.
                following = load_rows(first + count * tile.step)
                for word, value, other in loaded:
                    if packed_levels is None:
                        # Half of the threads add the Hessian first, to spread each instruction over the banks.
                        value, other = jnp.where(parity == 1, other, value), jnp.where(parity == 1, value, other)
                    if field is None:
                        for k in range(4):
                            byte = (k + (lane >> 3)) & 3
                            add(own + byte * 2 + ((word >> (byte * 8)) & 255) * (2 * tile.windows), value, other)
                    else:
                        offset = read_field(word, field) - lowest
                        here = ((offset >= 0) & (offset < SPAN)).astype(jnp.int32)
                        cell = own + ((offset >> 8) & 3) * 2 + (offset & 255) * (2 * tile.windows)
                        add(cell, value * here, other * here)
                return following

            def add_stretch(first: Array, stop: Array) -> None:
                thread.loop(first, stop, add_rows, load_rows(first), count * tile.step)
                thread.barrier()

            bin_, cell = divmod_(lane, 2 * tile.windows)
            window = windows.start + group * tile.windows + (cell >> 1)
            if from_copy:
                window = sample.columns[member, window]

            def flush(read: Callable[[Array], Array]) -> None:
                for k in range(0, tile.cells, tile.threads):
                    total = read(lane + k)
                    index = member, slot, pair, bin_ + k // (2 * tile.windows), window, cell & 1
                    histograms.add(index, total, (total != 0) & (window >= 0) if from_copy else total != 0)

            if packed_levels is None:
                add_stretch(number * tile.step, size)
                flush(table.load)
                return

            def halves(cell: Array) -> Array:
                a, b = table.load_many(cell & ~1, 2)
                return jnp.where(cell & 1 == 0, (a >> 16) + (b >> 16), (a & 0xFFFF) + (b & 0xFFFF))

            # A window's two cells hold the even and the odd rows. They are emptied before a half can overflow.
            reach = 65535 // (packed_levels * tile.step // 2) * tile.step * count

            def add_and_empty(first: Array, _: None) -> None:
                add_stretch(first, jnp.minimum(first + reach, size))
                flush(halves)
                thread.barrier()
                teamwork.fill(table, 0, tile.threads)
                thread.barrier()

            thread.loop(number * tile.step, size, add_and_empty, None, reach)

        # A loop that could read either source would take over 32 registers, and so halve the blocks that run at once.
        thread.when(count > 0 if sample is None else (count > 0) & ~copied)(lambda: add_share(False))
        if sample is not None:
            thread.when((count > 0) & copied)(lambda: add_share(True))

    grid = (groups * pairs, max(blocks, (blocks + 1) // 2 + row_ranges.shape[1]), members)
    reads = words, values, order, row_ranges, spans, sample
    return launch(histogram, grid, tile.threads, reads=reads, updates=[histograms])[0]


def store(_: Launcher, histograms: Array, sums: Array, slots: Array) -> Array:
    """See the package. XLA's scatter is one kernel already."""
    return xla.store(histograms, sums, slots)
