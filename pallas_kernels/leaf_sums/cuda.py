"""Leaf sums in shared memory. A block takes some rows of one output, and up to 1,024 leaves."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.leaf_sums import BLOCK_ROWS, Digits
from pallas_kernels.packing import round_up
from pallas_kernels.runtime.simt import Launcher, teamwork, thread
from pallas_kernels.runtime.simt.thread import Memory

_THREADS = 1024
_UNROLL = 2


def leaf_sums(
    launch: Launcher, leaf: Array, first: Array, second: Array, factors: Array, digits: Digits, leaves: int
) -> Array:
    """See the package."""
    members, outputs, rows = first.shape
    step, at_once = _UNROLL * _THREADS, 2 * launch.processors
    # Blocks are sized so that whole turns of them fill the card.
    turns = -(-members * outputs * rows // (at_once * BLOCK_ROWS))
    length = min(BLOCK_ROWS, round_up(members * outputs * rows // (at_once * turns) + 1, step))
    blocks = -(-rows // length)

    def sum_leaves(leaf: Memory, arrays: tuple[Memory, Memory], factors: Memory, out: Memory) -> None:
        block, lane, lowest = thread.block(0), thread.number(), thread.block(1) * _THREADS
        member, output = thread.divmod_(thread.block(2), outputs)
        table, factor = thread.shared(6 * _THREADS), factors.load_many((member, output, 0), 2)
        teamwork.fill(table, 0, _THREADS)
        thread.barrier()

        def add_rows(at: Array, _: None) -> None:
            loaded = [
                [leaf.load((member, row), row < rows, -1) - lowest]
                + [array.load((member, output, row), row < rows) for array in arrays]
                for row in (at + u * _THREADS + lane for u in range(_UNROLL))
            ]
            for place, *values in loaded:
                here = (place >= 0) & (place < _THREADS)
                for k, part in enumerate(part for each in zip(values, factor, strict=True) for part in digits(*each)):
                    table.add(k * _THREADS + place, part, here & (part != 0))

        thread.loop(block * length, jnp.minimum((block + 1) * length, rows), add_rows, None, step)
        thread.barrier()
        for k in range(6):
            index = member, output, block, k // 3, k % 3, lowest + lane
            out.store(index, table[k * _THREADS + lane], mask=lowest + lane < leaves)

    result = jax.ShapeDtypeStruct((members, outputs, blocks, 2, 3, leaves), jnp.int32)
    grid = (blocks, -(-leaves // _THREADS), members * outputs)
    return launch(sum_leaves, grid, _THREADS, reads=(leaf, (first, second), factors), makes=[result])[0]
