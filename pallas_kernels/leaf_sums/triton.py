"""Leaf sums in shared memory. A block takes some rows of one output, and up to 1,024 leaves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import ptx
from pallas_kernels.leaf_sums import BLOCK_ROWS, Digits
from pallas_kernels.packing import round_up

_THREADS = 1024
_UNROLL = 2


def leaf_sums(leaf: Array, first: Array, second: Array, factors: Array, digits: Digits, leaves: int) -> Array:
    """See the package."""
    members, outputs, rows = first.shape
    step = _UNROLL * _THREADS
    length = min(BLOCK_ROWS, round_up(members * outputs * rows // 256 + 1, step))
    blocks = -(-rows // length)

    def sum_leaves(leaf: Any, first: Any, second: Any, factors: Any, out: Any) -> None:
        block, lane = ptx.program_id(0), ptx.lanes(_THREADS)
        lowest = ptx.program_id(1) * _THREADS
        member, output = lax.div(ptx.program_id(2), np.int32(outputs)), lax.rem(ptx.program_id(2), np.int32(outputs))
        table = ptx.shared_zeros(6 * _THREADS, lane)

        def add_rows(turn: Array, _: None) -> None:
            loaded = [
                [ptx.load(leaf, (member, row), row < rows) - lowest]
                + [ptx.load(array, (member, output, row), row < rows) for array in (first, second)]
                for row in (block * length + turn * step + u * _THREADS + lane for u in range(_UNROLL))
            ]
            for place, *values in loaded:
                here = (place >= 0) & (place < _THREADS)
                parts = [part for k in (0, 1) for part in digits(values[k], factors[member, output, k])]
                for k, part in enumerate(parts):
                    ptx.shared_add(table + 4 * (k * _THREADS + jnp.where(here, place, lane)), jnp.where(here, part, 0))

        lax.fori_loop(np.int32(0), np.int32(length // step), add_rows, None)
        ptx.barrier()
        for k in range(6):
            total = ptx.shared_load(table + 4 * (k * _THREADS + lane))
            ptx.store(out, (member, output, block, k // 3, k % 3, lowest + lane), total, lowest + lane < leaves)

    result = jax.ShapeDtypeStruct((members, outputs, blocks, 2, 3, leaves), jnp.int32)
    grid = (blocks, -(-leaves // _THREADS), members * outputs)
    return ptx.launch(sum_leaves, result, grid, _THREADS)(leaf, first, second, factors)
