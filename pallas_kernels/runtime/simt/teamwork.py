"""Steps that all the threads of a warp, or of a block, take together."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.runtime.simt import thread
from pallas_kernels.runtime.simt.thread import WARP, Memory


def fill(memory: Memory, value: int, threads: int) -> None:
    """Sets a flat shared array, whose size is a multiple of 4, to one value. A barrier must follow."""
    (size,), own = memory.shape, 4 * thread.number()
    for first in range(0, size, 4 * threads):
        memory.store(first + own, *[value] * 4, mask=first + 4 * threads <= size or first + own < size)


def warp_running_sum(value: Array, stride: int = 1) -> Array:
    """The sum over this lane and the earlier lanes that lie a multiple of `stride` before it."""
    lane = thread.number() & (WARP - 1)
    for power in range(int(math.log2(stride)), 5):
        value += jnp.where(lane >= 1 << power, thread.shuffle(value, lane - (1 << power)), 0)
    return value


def count_before(flag: Any, threads: int) -> tuple[Array, Array]:
    """In how many earlier threads of the block `flag` holds, and in how many in all. It includes a barrier."""
    own, totals = flag.astype(jnp.int32), thread.shared(WARP)
    lane, warp = thread.number() & (WARP - 1), thread.number() >> 5
    running = warp_running_sum(own)
    totals.store(warp, running, mask=lane == WARP - 1)
    thread.barrier()
    total = totals.load(lane, lane < threads // WARP)
    return thread.across_warp("add", jnp.where(lane < warp, total, 0)) + running - own, thread.across_warp("add", total)
