"""Steps that all the threads of a warp, or of a block, take together."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.runtime.simt import thread
from pallas_kernels.runtime.simt.thread import WARP, Memory

T = TypeVar("T")


def fill(memory: Memory, value: int, threads: int) -> None:
    """Sets a flat shared array, whose size is a multiple of 4, to one value. A barrier must follow."""
    (size,), own = memory.shape, 4 * thread.number()
    for first in range(0, size, 4 * threads):
        memory.store(first + own, *[value] * 4, mask=first + 4 * threads <= size or first + own < size)


def across(operation: str, value: Array, threads: int) -> Array:
    """As `thread.across_warp`, over a warp or over a whole block of this many threads. A block's has barriers."""
    value = thread.across_warp(operation, value)
    if threads == WARP:
        return value
    lane, table, warps = thread.number() & (WARP - 1), thread.shared(WARP), threads // WARP
    # In a loop, a thread might still be reading the last turn's table.
    thread.barrier()
    table.store(thread.number() >> 5, value, mask=lane == 0)
    thread.barrier()
    return thread.across_warp(operation, table.load(lane, lane < warps, 0 if operation == "add" else value))


def warp_running_sum(value: Array, stride: int = 1) -> Array:
    """The sum over this lane and the earlier lanes that lie a multiple of `stride` before it."""
    lane = thread.number() & (WARP - 1)
    for power in range(int(math.log2(stride)), 5):
        value += jnp.where(lane >= 1 << power, thread.shuffle(value, lane - (1 << power)), 0)
    return value


def warp_running_sums(values: T) -> T:
    """`warp_running_sum` of each scalar of a pytree. Jitted, it is traced once."""
    return jax.tree.map(jax.jit(warp_running_sum), values)


def sums_before(values: T, threads: int) -> tuple[T, T]:
    """Of each int32 of a pytree, the sum over the block's earlier threads, and that over all.

    It includes a barrier. In a loop, another must come between two calls.
    """
    own, structure = jax.tree.flatten(values)
    lane, warp, totals = thread.number() & (WARP - 1), thread.number() >> 5, thread.shared(len(own), WARP)
    running = warp_running_sums(own)
    for k, value in enumerate(running):
        totals.store((k, warp), value, mask=lane == WARP - 1)
    thread.barrier()
    warps = [totals.load((k, lane), lane < threads // WARP) for k in range(len(own))]
    earlier = [thread.across_warp("add", jnp.where(lane < warp, total, 0)) for total in warps]
    before = [a + b - c for a, b, c in zip(earlier, running, own, strict=True)]
    whole = [thread.across_warp("add", total) for total in warps]
    return jax.tree.unflatten(structure, before), jax.tree.unflatten(structure, whole)


def count_before(flag: Any, threads: int) -> tuple[Array, Array]:
    """In how many earlier threads of the block `flag` holds, and in how many in all. It includes a barrier."""
    return sums_before(flag.astype(jnp.int32), threads)


def sort_pairs(pairs: Memory, count: Array, threads: int) -> None:
    """Sorts the first `count` rows of a shared array [rows, 2]. A barrier must come first, and it ends with one.

    It is a bitonic sort. Each merge of two runs of `span` rows starts by comparing mirrored places, so every exchange
    puts the lower row first. Rows past `count` would then never move if they were the highest, and are left out.
    """

    def stage(now: tuple[Array, Array]) -> tuple[Array, Array]:
        span, distance = now

        def exchange(number: Array, _: None) -> None:
            low = 2 * number - (number & (distance - 1))
            high = low ^ jnp.where(distance == span, 2 * span - 1, distance)
            # Masked loads give equal rows, which stay.
            (a, b), (c, d) = (pairs.load_many((place, 0), 2, high < count) for place in (low, high))
            swap = (c < a) | ((c == a) & (d < b))
            pairs.store((low, 0), c, d, mask=swap)
            pairs.store((high, 0), a, b, mask=swap)

        thread.loop(thread.number(), (count + distance) >> 1, exchange, None, threads)
        thread.barrier()
        return jnp.where(distance > 1, span, 2 * span), jnp.where(distance > 1, distance >> 1, 2 * span)

    # There is one stage at least, for its barrier.
    lax.while_loop(lambda now: now[0] < jnp.maximum(count, 2), stage, (jnp.int32(1), jnp.int32(1)))
