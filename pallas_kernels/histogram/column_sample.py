"""A copy of the columns that each tree sampled, for the CUDA histogram.

A row's sampled bins are spread over nearly all of its 32-byte sectors, so to pick them out in every wave would cost
as much as to read them all. They are copied side by side once a tree. How many there are is known only on the device,
so the copy has room for a fixed number, and a tree that samples more reads the rows themselves.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.packing import read_field, word_of
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import Memory

SECTOR = 32
"""The columns in one part of the copy."""
_THREADS = 256
_FEWEST_CELLS = 1 << 24
"""Smaller histograms take less time than the launches that make the copy."""


class ColumnSample(NamedTuple):
    """Each member's copy.

    Attributes:
        count: int32[members], the columns in the copy; 0 if it has no room for them.
        columns: int32[members, room], which narrow columns those are; then -1.
        words: int32[members, room / 32, rows, 8], their bins.
    """

    count: Any
    columns: Any
    words: Any


def room_for(members: int, rows: int, narrow: int, spare_bytes: int) -> int:
    """The columns to make room for; or 0. Past three quarters of them, the copy costs more than it saves."""
    room = min(3 * narrow // 4, spare_bytes // (members * rows)) // SECTOR * SECTOR
    return room if members * rows * narrow >= _FEWEST_CELLS else 0


def take_columns(launch: Launcher, words: Array, by_column: Array | None, wanted: Array, room: int) -> ColumnSample:
    """`wanted` is bool[members, narrow columns]. `by_column` is as in `Packing`; with it, only those are read."""
    (members, narrow), rows = wanted.shape, len(words)
    taken = jnp.cumsum(wanted, 1, dtype=jnp.int32)
    count = jnp.where(taken[:, -1] <= room, taken[:, -1], 0)
    place = jnp.arange(members, dtype=jnp.int32)[:, None], jnp.where(wanted, taken - 1, room)
    every = jax.lax.broadcasted_iota(jnp.int32, (members, narrow), 1)
    columns = jnp.full((members, room), -1, jnp.int32).at[place].set(every, mode="drop")

    def take_columns(words: Memory, by_column: Memory | None, count: Memory, columns: Memory, copy: Memory) -> None:
        row, member = thread.block(0) * _THREADS + thread.number(), thread.block(1)

        @jax.jit
        def word_from(first: Array) -> Array:
            def bin_of(column: Array) -> Array:
                if by_column is None:
                    return read_field(words.load((row, word_of(2 * column)), column >= 0), 2 * column)
                return by_column.load((column, row), column >= 0)

            bins = [bin_of(column) << 8 * k for k, column in enumerate(columns.load_many((member, first), 4))]
            return functools.reduce(jnp.bitwise_or, bins)

        def take_sector(first: Array, _: None) -> None:
            # All the loads come before the stores, so that they overlap.
            own = [word_from(first + k) for k in range(0, SECTOR, 4)]
            for k in (0, 4):
                copy.store((member, first >> 5, row, k), *own[k : k + 4])

        thread.loop(0, jnp.where(row < rows, count[member], 0), take_sector, None, SECTOR)

    shape = jax.ShapeDtypeStruct((members, room // SECTOR, rows, SECTOR // 4), jnp.int32)
    grid = (-(-rows // _THREADS), members)
    (copy,) = launch(take_columns, grid, _THREADS, reads=(words, by_column, count, columns), makes=[shape])
    return ColumnSample(count, columns, copy)
