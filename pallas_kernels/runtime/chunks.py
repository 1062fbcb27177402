"""Loops over ranges of a row list in chunks of fixed size, so that XLA's work follows the their length."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")


def chunk_size(rows: int, on_cpu: bool) -> int:
    """Small on a CPU, where a short range wastes most of a chunk; large where each turn of a loop costs a launch."""
    low, high, share = (64, 2048, 256) if on_cpu else (4096, 1 << 17, 16)
    return min(rows, max(low, min(high, 1 << (rows // share).bit_length())))


def fold_range(body: Callable[[Array, Array, T], T], carry: T, rows: int, begin: Array, size: Array, chunk: int) -> T:
    """Calls `body(first, inside, carry)` for slices that cover a range of a list of `rows` entries.

    A slice has `chunk` entries from `first` on and stays within the list. `inside` marks those to take from it.
    """

    def step(number: Array, carry: T) -> T:
        wanted = begin + number * chunk
        first = jnp.minimum(wanted, rows - chunk)
        place = first + jnp.arange(chunk, dtype=jnp.int32)
        return body(first, (place >= wanted) & (place < begin + size), carry)

    return lax.fori_loop(np.int32(0), lax.div(size + chunk - 1, np.int32(chunk)), step, carry)


def fold_nodes(body: Callable[[Array, T], T], carry: T, nodes: int) -> T:
    """`lax.fori_loop` over the nodes of a wave, with no loop for one."""
    return body(jnp.int32(0), carry) if nodes == 1 else lax.fori_loop(np.int32(0), np.int32(nodes), body, carry)
