"""Every backend's sums by leaf against np.add.at."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def digits(values, factor):
    whole = (values * factor).astype(jnp.int32)
    return whole >> 16, whole & 0xFFFF, whole & 1


@pytest.mark.parametrize(("rows", "leaves"), [(1, 2), (2049, 31), (70_001, 1), (70_001, 1500)])
def test_sums_by_leaf(backend, rows, leaves):
    rng = np.random.default_rng(rows)
    leaf = rng.integers(0, leaves, (2, rows), np.int32)
    values = rng.integers(-(2**23), 2**23, (2, 2, 3, rows))
    factors = 2 ** rng.integers(0, 4, (2, 3, 2))
    expected = np.zeros((2, 3, 2, 3, leaves), np.int64)
    for member, output, k in np.ndindex(2, 3, 2):
        whole = values[k, member, output] * factors[member, output, k]
        for place, digit in enumerate((whole >> 16, whole & 0xFFFF, whole & 1)):
            np.add.at(expected[member, output, k, place], leaf[member], digit)
    leaf_sums = jax.jit(functools.partial(backend.leaf_sums, digits=digits, leaves=leaves))
    found = leaf_sums(leaf, *values.astype(np.float32), factors.astype(np.float32))
    np.testing.assert_array_equal(np.asarray(found).sum(2, np.int64), expected)
