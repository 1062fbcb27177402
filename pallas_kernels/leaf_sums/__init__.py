"""Integer sums of two float arrays by leaf, in blocks of rows.

    leaf_sums(leaf, first, second, factors, digits, leaves) -> int32[members, outputs, blocks, 2, 3, leaves]

leaf: int32[members, rows], each below `leaves`.
first, second: float32[members, outputs, rows].
factors: float32[members, outputs, 2], one for each array.
digits: `digits(values, factor)`, three int32 arrays, element by element. It must be able to run inside a kernel.

A block has at most 2**15 rows, so its sums of 16-bit digits fit. How rows fall into blocks is up to the backend, which
makes no more than 2**14 of them for 2**29 rows.
"""

from collections.abc import Callable, Sequence

from jax import Array

Digits = Callable[[Array, Array], Sequence[Array]]
BLOCK_ROWS = 1 << 15
