"""Int32 keys that order as float32 values do, so that comparing features needs no float hardware."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import native
from pallas_kernels.runtime import platform_choice

MISSING = np.int32(-(2**31))
"""The key of NaN."""
BEYOND = np.int32(2**31 - 1)
"""Above the key of every value. It pads sorted tables, and as a threshold it sends all values left."""
_INFINITY = 255 << 23
_STEPS_AT_ONCE = 8
"""Of a binary search. With one table, each unrolled step doubles the time that XLA takes to compile for the CPU."""


def namespace(x: Any) -> Any:
    """NumPy for a NumPy array, else jax.numpy."""
    return np if isinstance(x, np.ndarray | np.generic) else jnp


def to_keys(x: Any) -> Any:
    """The keys of a float32 array, from NumPy or JAX. Both zeros have key 0."""
    xp = namespace(x)
    # JAX's `view` takes a scalar through an array, which a kernel's thread cannot hold.
    bits = x.view(np.int32) if xp is np else lax.bitcast_convert_type(x, jnp.int32)
    magnitude = bits & BEYOND
    return xp.where(magnitude > _INFINITY, MISSING, xp.where(bits < 0, -magnitude, magnitude))


def from_keys(keys: Any) -> Any:
    """The float32 values of keys; NaN for `MISSING` and infinity for `BEYOND`."""
    xp = namespace(keys)
    magnitude = xp.where(keys == MISSING, BEYOND, xp.minimum(xp.abs(keys), np.int32(_INFINITY)))
    return xp.where(keys < 0, magnitude | MISSING, magnitude).view(np.float32)


def count_below(tables: Array, table: Array, keys: Array) -> Array:
    """How many entries of sorted `tables[table]` are below each key. `table` broadcasts against `keys`."""
    by_column = keys.ndim == 2 and np.shape(table) == (1, keys.shape[1])
    return platform_choice.choose(
        _count_in_cpp, _count_at_once, keys, tables, table, keys, wanted=by_column, by_row=True
    )


def _count_in_cpp(tables: Array, table: Array, keys: Array) -> Array:
    return native.call("count_below", native.shaped(*keys.shape), tables[table[0]], keys)


def _count_at_once(tables: Array, table: Array, keys: Array) -> Array:
    """A binary search without branches, which finds the bits of each count from the highest down."""
    size = tables.shape[1]
    flat, first = tables.reshape(-1), table * size
    iterations = max(1, -(-size.bit_length() // _STEPS_AT_ONCE))
    steps = -(-size.bit_length() // iterations)

    def search(number: Array | int, count: Array) -> Array:
        lowest = jnp.asarray((iterations - 1 - number) * steps, jnp.int32)
        for bit in reversed(range(steps)):
            probe = lax.min(count + (np.int32(1 << bit) << lowest), np.int32(size))
            count = jnp.where(flat.at[first + probe - 1].get(mode="promise_in_bounds") < keys, probe, count)
        return count

    return (
        search(0, jnp.zeros_like(keys))
        if iterations == 1
        else lax.fori_loop(0, iterations, search, jnp.zeros_like(keys))
    )
