"""Leaf sums by scatter-add."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.leaf_sums import BLOCK_ROWS, Digits


def leaf_sums(leaf: Array, first: Array, second: Array, factors: Array, digits: Digits, leaves: int) -> Array:
    """See the package."""
    rows = leaf.shape[1]
    blocks = -(-rows // BLOCK_ROWS)

    def output(leaf: Array, first: Array, second: Array, factors: Array) -> Array:
        parts = jnp.stack([*digits(first, factors[0]), *digits(second, factors[1])], 1)
        cell = jnp.arange(rows, dtype=jnp.int32) // BLOCK_ROWS * leaves + leaf
        sums = jax.ops.segment_sum(parts, cell, blocks * leaves, mode="promise_in_bounds")
        return sums.reshape(blocks, leaves, 2, 3).transpose(0, 2, 3, 1)

    return jax.vmap(jax.vmap(output, (None, 0, 0, 0)))(leaf, first, second, factors)
