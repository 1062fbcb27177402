"""Histograms by a native loop.

A chunk of rows is copied first, so that their cache misses overlap. Each row is then added to a group of columns in
straight-line code, with both of its values in one int64.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.packing import WINDOW, Packing, read_field, word_of
from pallas_kernels.runtime import cpu_loops
from pallas_kernels.runtime.cpu_loops import gather, read, repeat

_GROUP_WORDS = 8


def _add_narrow(cells: Array, words: Array, row: Array, added: Array, count: Array, narrow: int) -> Array:
    needed = -(-narrow // 4)
    groups = -(-needed // (_GROUP_WORDS if len(words) >= cpu_loops.MANY_ROWS else 1))
    width = -(-needed // groups)
    whole, rest = (0, narrow) if groups == 1 else divmod(needed, width)

    def add_group(first: Array | int, columns: int, cells: Array) -> Array:
        copied = gather(words, row, first, width=-(-columns // 4))

        def add_row(place: Array, cells: Array) -> Array:
            place &= len(row) - 1
            value, own = read(added, place), [read(copied, place, word) for word in range(copied.shape[1])]
            for column in range(columns):
                bin_ = (own[column // 4] >> 8 * (column % 4)) & 255
                cells = cpu_loops.add(cells, value, (first * 4 + column) * WINDOW + bin_)
            return cells

        return repeat(count, add_row, cells)

    if whole:
        cells = repeat(whole, lambda group, cells: add_group(group * width, 4 * width, cells), cells)
    return add_group(whole * width, narrow - 4 * whole * width, cells) if rest else cells


def _add_wide(cells: Array, words: Array, row: Array, added: Array, count: Array, packing: Packing) -> Array:
    table = jnp.asarray(np.stack([packing.fields(), packing.first_windows()], 1)[packing.narrow :])

    def add_column(column: Array, cells: Array) -> Array:
        field, window = read(table, column, 0), read(table, column, 1)
        cell = window * WINDOW + read_field(gather(words, row, word_of(field)), field)
        return repeat(count, lambda place, cells: cpu_loops.add(cells, read(added, place), read(cell, place)), cells)

    return repeat(len(table), add_column, cells)


def accumulate(
    histograms: Array, words: Array, values: Array, order: Array, row_ranges: Array, packing: Packing
) -> Array:
    """See the package."""
    (members, nodes, _), pairs, windows = row_ranges.shape, histograms.shape[2], histograms.shape[4]
    # With several groups, a longer chunk repays bringing each group's cells into the cache.
    chunk = 128 if packing.narrow <= 4 * _GROUP_WORDS or len(words) < cpu_loops.MANY_ROWS else 1024

    def fill(job: Array, histograms: Array) -> Array:
        member, node, pair = cpu_loops.unravel(job, members, nodes, pairs)
        begin, size, slot = (read(row_ranges, member, node, k) for k in range(3))

        def add_chunk(number: Array, cells: Array) -> Array:
            last = size - 1 - number * chunk
            row = gather(order, member, begin + number * chunk + jnp.minimum(jnp.arange(chunk, dtype=jnp.int32), last))
            both = cpu_loops.join_halves(*(gather(values, member, pair, row, k) for k in range(2)))
            added, count = jnp.where(row < 0, 0, both), jnp.minimum(last + 1, chunk)
            if packing.narrow:
                cells = _add_narrow(cells, words, row, added, count, packing.narrow)
            return _add_wide(cells, words, row, added, count, packing) if packing.wide else cells

        cells = repeat(cpu_loops.turns(size, chunk), add_chunk, jnp.zeros(windows * WINDOW, jnp.int64))
        return cpu_loops.add(
            histograms, cpu_loops.split_halves(cells.reshape(windows, WINDOW).T, 2), member, slot, pair
        )

    return cpu_loops.loop(members * nodes * pairs, fill, histograms)
