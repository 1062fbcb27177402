"""Every backend's sums by leaf against np.add.at."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hessboost_jax._numerics import sums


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


@pytest.mark.parametrize(("rows", "leaves"), [(1, 2), (70_001, 300)])
def test_the_digits_of_floats(backend, rows, leaves):
    rng = np.random.default_rng(rows)
    leaf, factors = rng.integers(0, leaves, (2, rows), np.int32), np.float32(2 ** rng.integers(0, 4, (2, 1, 2)))
    values = np.float32(rng.normal(size=(2, 2, 1, rows)) * 10.0 ** rng.integers(-12, 3, (2, 2, 1, rows)))
    expected = np.zeros((2, 1, 2, leaves), np.int64)
    for member, k in np.ndindex(2, 2):
        fixed_point = np.trunc(values[k, member, 0].astype(float) * factors[member, 0, k] * 2**32)
        np.add.at(expected[member, 0, k], leaf[member], fixed_point.astype(np.int64))
    leaf_sums = jax.jit(functools.partial(backend.leaf_sums, digits=sums.scaled_digits, leaves=leaves))
    found = np.asarray(leaf_sums(leaf, *values, factors)).sum(2, np.int64)
    np.testing.assert_array_equal(np.einsum("mokdl,d->mokl", found, [2**32, 2**16, 1]), expected)
