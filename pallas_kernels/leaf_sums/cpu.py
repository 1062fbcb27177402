"""Leaf sums by a native loop."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.leaf_sums import BLOCK_ROWS, Digits
from pallas_kernels.runtime import cpu_loops
from pallas_kernels.runtime.cpu_loops import block, read, repeat

_CHUNK = 256


def leaf_sums(leaf: Array, first: Array, second: Array, factors: Array, digits: Digits, leaves: int) -> Array:
    """See the package."""
    members, outputs, rows = first.shape
    blocks, chunk = -(-rows // BLOCK_ROWS), min(_CHUNK, rows)

    def sum_block(job: Array, sums: Array) -> Array:
        member, output, number = cpu_loops.unravel(job, members, outputs, blocks)
        begin = number * BLOCK_ROWS

        def add_chunk(step: Array, cells: list[Array]) -> list[Array]:
            wanted = begin + step * chunk
            start = jnp.minimum(wanted, rows - chunk)
            low, high = (
                digits(block(array, (chunk,), member, output, start), read(factors, member, output, k))
                for k, array in enumerate((first, second))
            )
            parts, own = list(map(cpu_loops.join_halves, low, high)), block(leaf, (chunk,), member, start)

            def add_row(number: Array, cells: list[Array]) -> list[Array]:
                place = wanted - start + number
                return [
                    cpu_loops.add(to, read(part, place), read(own, place))
                    for to, part in zip(cells, parts, strict=True)
                ]

            return repeat(jnp.minimum(rows - wanted, chunk), add_row, cells)

        chunks = cpu_loops.turns(jnp.minimum(rows - begin, BLOCK_ROWS), chunk)
        cells = repeat(chunks, add_chunk, [jnp.zeros(leaves, jnp.int64)] * 3)
        return cpu_loops.write(sums, cpu_loops.split_halves(jnp.stack(cells), 0), member, output, number)

    sums = jnp.zeros((members, outputs, blocks, 2, 3, leaves), jnp.int32)
    return cpu_loops.loop(members * outputs * blocks, sum_block, sums)
