"""Leaf sums in C++."""

from jax import Array

from pallas_kernels import native
from pallas_kernels.leaf_sums import BLOCK_ROWS, Digits, xla


def leaf_sums(leaf: Array, first: Array, second: Array, factors: Array, digits: Digits, leaves: int) -> Array:
    """See the package."""
    if not hasattr(digits, "native_form"):
        return xla.leaf_sums(leaf, first, second, factors, digits, leaves)
    result = native.shaped(*first.shape[:2], -(-leaf.shape[1] // BLOCK_ROWS), 2, 3, leaves)
    return native.call("leaf_sums", result, leaf, first, second, factors)
