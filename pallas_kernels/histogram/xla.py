"""Histograms by scatter-add, a chunk of one node's rows at a time."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.chunks import chunk_size, fold_nodes, fold_run
from pallas_kernels.dispatch import over_members
from pallas_kernels.packing import WINDOW, Packing

_ADD_PAIRS = lax.ScatterDimensionNumbers((2,), (0,), (0,))


def accumulate(
    store: Array,
    words: Array,
    values: Array,
    order: Array,
    runs: Array,
    packing: Packing,
    levels: int | None = None,
    *,
    on_cpu: bool = True,
) -> Array:
    """See the package. `levels` is not used: unpacking a histogram would cost more than a chunk saves."""
    rows, pairs, windows = len(words), store.shape[2], store.shape[4]
    columns = packing.first_windows()[None]
    chunk = min(chunk_size(rows, on_cpu), max(1, (1 << 23) // (columns.size * pairs)))

    def member(store: Array, values: Array, order: Array, runs: Array) -> Array:
        def add_chunk(first: Array, inside: Array, cells: Array) -> Array:
            listed = lax.dynamic_slice_in_dim(order, first, chunk)
            row = jnp.maximum(listed, 0)
            bins = packing.unpack(words.at[row].get(mode="promise_in_bounds"))
            cell = (bins & 255) * windows + (bins >> 8) + columns if packing.wide else bins * windows + columns
            added = jnp.where(
                (inside & (listed >= 0))[None, :, None], values.at[:, row].get(mode="promise_in_bounds"), 0
            )
            added = jnp.broadcast_to(added.transpose(1, 0, 2).reshape(chunk, 1, -1), (*cell.shape, 2 * pairs))
            return lax.scatter_add(cells, cell[..., None], added, _ADD_PAIRS, mode="promise_in_bounds")

        def fill(node: Array, store: Array) -> Array:
            begin, size, slot = runs[node]
            cells = fold_run(add_chunk, jnp.zeros((WINDOW * windows, 2 * pairs), jnp.int32), rows, begin, size, chunk)
            cells = cells.reshape(WINDOW, windows, pairs, 2).transpose(2, 0, 1, 3)
            slot = jnp.clip(slot, np.int32(0), len(store) - 1)
            return lax.dynamic_update_index_in_dim(
                store, lax.dynamic_index_in_dim(store, slot, keepdims=False) + cells, slot, 0
            )

        return fold_nodes(fill, store, len(runs))

    return over_members(member, in_turn=True)(store, values, order, runs)
