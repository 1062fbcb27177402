"""Random draws as a hash of what they are for, so that no draw depends on order, position or device.

The functions take NumPy or JAX uint32 arrays. The constants are part of the promise that a seed gives one model.
"""

import enum
from typing import Any

import jax
import numpy as np


class Stream(enum.IntEnum):
    """What a draw decides."""

    BIN_SAMPLE = 1
    ROUNDING = 2
    ROWS = 3
    TREE_COLUMNS = 4
    DEPTH_COLUMNS = 5
    NODE_COLUMNS = 6
    DROP = 7
    FOLDS = 8
    CUTS = 9
    AUTOFIT = 16


def mix(x: Any) -> Any:
    """A bijection of uint32 in which every input bit affects every output bit (Wellons's lowbias32 constants)."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x846CA68B)
    return x ^ (x >> np.uint32(16))


def _draw(seed: Any, ids: Any) -> Any:
    return mix(mix(ids + np.uint32(0x9E3779B9)) ^ seed)


@jax.jit
def _draw_on_device(seed: Any, ids: Any) -> Any:
    return _draw(seed, jax.numpy.asarray(ids))


def draw(seed: Any, ids: Any) -> Any:
    """A uint32 for each id. Distinct ids get distinct draws, and a draw can seed further draws."""
    ids = np.uint32(ids) if isinstance(ids, int) else ids.astype(np.uint32)
    if isinstance(seed, jax.Array) or isinstance(ids, jax.Array):
        return _draw_on_device(np.uint32(seed) if isinstance(seed, int) else seed, ids)
    with np.errstate(over="ignore"):
        return _draw(seed, ids)


def uniform(bits: Any) -> Any:
    """A float32 in [0, 1) from a draw."""
    return (bits >> np.uint32(8)).astype(np.float32) * np.float32(2.0**-24)


def seed_from_key(key: Any) -> Any:
    """One uint32 from a JAX random key, typed or raw."""
    if isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(key)
    else:
        words = key
    if getattr(words, "dtype", None) != np.uint32 or words.ndim != 1:
        raise TypeError(f"key must be one key from jax.random.key(seed); got {key!r}. For several, use jax.vmap.")
    seed: Any = np.uint32(0)
    for word in words:
        seed = draw(seed, word)
    return seed
