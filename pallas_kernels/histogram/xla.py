"""Histograms by scatter-add, a chunk of one node's rows at a time."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.packing import WINDOW, Packing
from pallas_kernels.runtime.chunks import chunk_size, fold_nodes, fold_range

_ADD_PAIRS = lax.ScatterDimensionNumbers((2,), (0,), (0,))


def accumulate(
    histograms: Array,
    words: Array,
    values: Array,
    order: Array,
    row_ranges: Array,
    packing: Packing,
    packed_levels: int | None = None,
    *,
    on_cpu: bool = True,
) -> Array:
    """See the package. `packed_levels` is not used: unpacking a histogram would cost more than a chunk saves."""
    rows, pairs, windows = len(words), histograms.shape[2], histograms.shape[4]
    columns = packing.first_windows()[None]
    chunk = min(chunk_size(rows, on_cpu), max(1, (1 << 23) // (columns.size * pairs)))

    def fill(job: Array, histograms: Array) -> Array:
        member, node = (operation(job, np.int32(row_ranges.shape[1])) for operation in (lax.div, lax.rem))

        def add_chunk(first: Array, inside: Array, cells: Array) -> Array:
            listed = lax.dynamic_slice(order, (member, first), (1, chunk))[0]
            row = jnp.maximum(listed, 0)
            bins = packing.unpack(words.at[row].get(mode="promise_in_bounds"))
            cell = (bins & 255) * windows + (bins >> 8) + columns if packing.wide else bins * windows + columns
            added = values.at[member, :, row].get(mode="promise_in_bounds").reshape(chunk, 1, -1)
            added = jnp.broadcast_to(
                jnp.where((inside & (listed >= 0))[:, None, None], added, 0), (*cell.shape, 2 * pairs)
            )
            return lax.scatter_add(cells, cell[..., None], added, _ADD_PAIRS, mode="promise_in_bounds")

        begin, size, slot = row_ranges[member, node]
        cells = fold_range(add_chunk, jnp.zeros((WINDOW * windows, 2 * pairs), jnp.int32), rows, begin, size, chunk)
        cells = cells.reshape(1, 1, WINDOW, windows, pairs, 2).transpose(0, 1, 4, 2, 3, 5)
        # The histograms are never reshaped, or XLA would copy them all.
        place = (member, slot, *[np.int32(0)] * 4)
        return lax.dynamic_update_slice(histograms, lax.dynamic_slice(histograms, place, cells.shape) + cells, place)

    return fold_nodes(fill, histograms, row_ranges.shape[0] * row_ranges.shape[1])


def store(histograms: Array, sums: Array, slots: Array) -> Array:
    """See the package."""
    member = jnp.arange(len(histograms), dtype=jnp.int32)[:, None]
    return histograms.at[member, jnp.where(slots >= 0, slots, histograms.shape[1])].set(sums, mode="drop")
