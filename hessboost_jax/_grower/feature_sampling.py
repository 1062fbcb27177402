"""Which features a node may split on: hashed samples by tree, level and node, and interaction constraints."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._numerics import floats, hashing

_COMPARE_ALL = 128
"""Up to this many features, comparing every pair of draws is quicker than sorting them."""


def sample_size(allowed: Array, share: Array, features: int) -> Array:
    """How many of `allowed` features a sample takes."""
    return jnp.clip((floats.mul(allowed, share) + np.float32(0.5)).astype(jnp.int32), 1, features)


def sample(allowed: Array, share: Array, seed: Array) -> Array:
    """The `share` of the `allowed` features [..., features] with the lowest draws; one at least. `seed` is [...]."""
    size = allowed.shape[-1]
    draws = hashing.draw(seed[..., None], jnp.arange(size, dtype=jnp.int32).reshape((1,) * seed.ndim + (size,)))
    draws = jnp.where(allowed, draws, np.uint32(2**32 - 1))
    count = sample_size(allowed.sum(-1, dtype=jnp.int32, keepdims=True), share, size)
    if size <= _COMPARE_ALL:
        return allowed & ((draws[..., None, :] < draws[..., None]).sum(-1, dtype=jnp.int32) < count)
    last = jnp.broadcast_to(count - 1, (*draws.shape[:-1], 1))
    return allowed & (draws <= jnp.take_along_axis(jnp.sort(draws, -1, stable=False), last, -1))


def membership(sets: Sequence[Sequence[int]], features: int) -> np.ndarray:
    """bool[sets, features]."""
    return np.stack([np.isin(np.arange(features), each) for each in sets])
