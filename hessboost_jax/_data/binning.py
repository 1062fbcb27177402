"""From features to packed rows of bins, and the fingerprint of those."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.bins import Bins, with_padded_edges
from hessboost_jax._data.inputs import bare_rows, prepare, stays_sparse
from hessboost_jax._data.schema import device_keys, level_numbers
from hessboost_jax._numerics import hashing, keys
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.memory import refuse_too_large
from hessboost_jax._programs.program import is_top_level, program
from hessboost_jax._programs.threads import in_threads, threads_for
from pallas_kernels.runtime.metal import metal_safe

_BLOCK_CELLS = 1 << 23
_HOST_BLOCK_CELLS = 1 << 21
"""Smaller, as each thread has a block on its way."""
ENCODED_FOR_OTHER_BINS = np.uint32(0)
INDEX_OUT_OF_RANGE = np.uint32(2)
"""The fingerprint of sound rows is odd. An even one is a mark: it says what went wrong in a traced call."""


def is_marked(fingerprint: Any) -> Any:
    """Whether the rows are not those that the caller meant."""
    return fingerprint & np.uint32(1) == 0


def rows_need(bins: Bins, rows: int) -> dict[str, tuple[int, str]]:
    """So many packed rows, for `refuse_too_large`."""
    packing = bins.layout.packing
    remedy = (
        "Binned rows take a byte for each cell: use fewer rows or features, or divide the rows between processes with "
        "shard. In fit, a SciPy matrix stays sparse if it stores under 3% of its cells."
    )
    remedy += " A feature of over 255 bins or levels takes two bytes, so lower max_bins." * bool(packing.wide)
    return {f"{rows:,} binned rows of {bins.layout.num_features:,} features": (4 * rows * packing.words, remedy)}


def bin_rows(bins: Bins, x: Any, rows: int) -> tuple[Array, Array]:
    """int32[rows, words] for checked features `x`, with zeros after the last of them; and the fingerprint of `x`."""
    if is_top_level() and not isinstance(x, jax.Array):
        refuse_too_large(rows_need(bins, rows))
    bins = with_padded_edges(bins)
    bare = dataclasses.replace(bins, schema=bins.schema.bare)
    if isinstance(x, jax.Array):
        words, trusted = _bin_device_rows(bins, prepare(bins.schema, x), rows)
    else:
        words, trusted = _bin_host_rows(bins, bare, x, rows), np.True_
    return words, fingerprint_of(bare, words, np.int32(len(x)), trusted)


def _bin_host_rows(bins: Bins, bare: Bins, x: Any, rows: int) -> Array:
    """Sends the rows a block at a time, so that neither the host nor the device ever holds them all as floats."""
    cells = _BLOCK_CELLS if stays_sparse(bins.schema, x) else _HOST_BLOCK_CELLS
    size = min(rows, max(1, cells // bins.schema.num_features))

    def bin_block(first: int) -> Array:
        return jax.block_until_ready(_bin_block(bare, bare_rows(bins.schema, x[first : first + size], size)))

    if size == rows:
        return bin_block(0)
    # The last block overlaps the one before, so that all have one shape and compile once.
    starts = [min(wanted, rows - size) for wanted in range(0, len(x), size)]
    threads = threads_for(x.shape[0] * x.shape[1]) if is_top_level() and not is_traced(bins) else 1
    words = _blank(rows, bins.layout.packing.words)
    for first, block in zip(starts, in_threads(bin_block, starts, threads), strict=True):
        words = _put(words, block, np.int32(first))
    return words


@program(static=(0, 1))
def _blank(rows: int, words: int) -> Array:
    return jnp.zeros((rows, words), jnp.int32)


@program(donate=(0,))
def _put(words: Array, block: Array, first: Array | np.int32) -> Array:
    return lax.dynamic_update_slice_in_dim(words, block, first, 0)


@program()
def _bin_block(bins: Bins, x: Any) -> Array:
    layout = bins.layout
    values, _ = device_keys(bins.schema, x)
    feature = jnp.arange(layout.num_features, dtype=jnp.int32)[None]
    binned = jnp.where(values == keys.MISSING, 0, 1 + keys.count_below(bins.edges, feature, values))
    if bins.levels is not None:
        categorical = np.array(layout.categorical)
        binned = metal_safe(
            lambda x, new: x.at[:, categorical].set(new), binned, level_numbers(bins.levels, values[:, categorical])
        )
    return layout.packing.pack(binned[:, layout.features] if layout.packing.wide else binned)


@program(static=(2,))
def _bin_device_rows(bins: Bins, x: Array, rows: int) -> tuple[Array, Any]:
    x, size = lax.stop_gradient(x), min(len(x), max(1, _BLOCK_CELLS // bins.schema.num_features))
    tagged = device_keys(bins.schema, x)[1]
    trusted = np.True_ if tagged is None else tagged.all()
    if size == rows:
        return _bin_block(bins, x), trusted

    def bin_block(number: Array, words: Array) -> Array:
        first = jnp.minimum(number * size, len(x) - size)
        return _put(words, _bin_block(bins, lax.dynamic_slice_in_dim(x, first, size)), first)

    return lax.fori_loop(0, -(-len(x) // size), bin_block, _blank(rows, bins.layout.packing.words)), trusted


def hash_table(table: Array, rows: Array | np.int32 | None = None, start: Array | np.int32 | int = 0) -> Array:
    """A uint32 hash of a two-dimensional int32 array, or of its first `rows`.

    It is a sum over the rows, so a part that begins at row `start` gives its share of the whole's.
    """

    def share(block: Array, first: Array | int) -> Array:
        row, word = (lax.broadcasted_iota(jnp.uint32, block.shape, axis) for axis in (0, 1))
        row += jnp.uint32(first + start)
        cells = hashing.draw(hashing.draw(hashing.mix(word), row), block)
        return (cells if rows is None else jnp.where(row < rows.astype(jnp.uint32), cells, 0)).sum(dtype=jnp.uint32)

    # In blocks, as the CPU's compiler would store the hash of every cell before adding them up.
    size = max(1, _BLOCK_CELLS // max(1, table.shape[1]))
    blocks = len(table) // size
    total = share(table[blocks * size :], blocks * size)

    def add(number: Array, total: Array) -> Array:
        return total + share(lax.dynamic_slice_in_dim(table, number * size, size), number * size)

    return lax.fori_loop(0, blocks, add, total) if blocks else total


@program()
def fingerprint_of(bins: Bins, words: Array, rows: np.int32, trusted: Any) -> Array:
    """uint32, of the bins and the first `rows` of `words`."""
    return _with_bins(hash_table(words, rows), bins, trusted)


def fingerprint_in_blocks(bins: Bins, x: Any) -> Array:
    """That of `bin_rows` for host rows, of which no more than a block is ever packed."""
    bare, rows = dataclasses.replace(with_padded_edges(bins), schema=bins.schema.bare), np.int32(len(x))
    size, total = min(len(x), max(1, _BLOCK_CELLS // bins.schema.num_features)), np.uint32(0)
    for first in range(0, len(x), size):
        words = _bin_block(bare, bare_rows(bins.schema, x[first : first + size], size))
        total = jax.block_until_ready(_add_share(total, words, rows, np.int32(first)))
    return _with_bins(total, bare, np.True_)


@program()
def _add_share(total: Any, words: Array, rows: Array, first: Array) -> Array:
    return total + hash_table(words, rows, first)


@program()
def _with_bins(value: Any, bins: Bins, trusted: Any) -> Array:
    for table in jax.tree.leaves(bins):
        value = hashing.draw(value, hash_table(table))
    return jnp.where(trusted, value | np.uint32(1), ENCODED_FOR_OTHER_BINS)
