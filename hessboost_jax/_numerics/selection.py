"""Weighted quantiles by radix selection: integer sums over the bytes of keys, with no sort."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._numerics import collectives, floats, keys, sums
from hessboost_jax._numerics.collectives import Axis
from pallas_kernels.runtime.metal import metal_safe


def _whole_weights(weight: Array, axis: Axis) -> Array:
    """Weights scaled by a power of two and rounded up to int32, with a sum from 2**29 to 2**31."""
    value, power = sums.scaled_total(weight, axis)
    scaled = floats.scale(weight, 29 - floats.exponent(value) - power)
    return jnp.where(weight > 0, jnp.maximum(jnp.ceil(scaled).astype(jnp.int32), 1), 0)


def select_keys(
    values: Array, weight: Array, group: Array, groups: int, target: Array, axis: Axis = None
) -> tuple[Array, Array]:
    """For each group, the lowest key at which the running weight reaches `target`, and by how much it passes it."""
    # With the sign bit flipped, keys order as unsigned numbers, and so byte by byte.
    ordered = values ^ keys.MISSING
    add_by_cell = functools.partial(jax.ops.segment_sum, num_segments=groups * 256)

    def next_byte(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        found, wanted, _ = carry
        shift = (24 - 8 * number).astype(jnp.int32)
        part = metal_safe(lax.shift_right_logical, ordered, shift)
        live = jnp.where((part >> 8) & 0xFFFFFF == found[group], weight, 0)
        counts = metal_safe(add_by_cell, live, group * 256 + (part & 255)).reshape(groups, 256)
        counts = collectives.psum(counts, axis)
        running = jnp.cumsum(counts, 1, dtype=jnp.int32)
        short = running < wanted[:, None]
        byte = jnp.minimum(short.sum(1, dtype=jnp.int32), 255)
        excess = jnp.take_along_axis(running, byte[:, None], 1)[:, 0] - wanted
        return (found << 8) | byte, wanted - jnp.where(short, counts, 0).sum(1, dtype=jnp.int32), excess

    found, _, excess = lax.fori_loop(0, 4, next_byte, (jnp.zeros_like(target), target, jnp.zeros_like(target)))
    return found ^ keys.MISSING, excess


def weighted_quantiles(
    values: Array, weight: Array, group: Array, groups: int, quantiles: Sequence[float], axis: Axis = None
) -> Array:
    """float32[outputs, groups]: each output's quantile of `values` [outputs, rows] in each of its groups.

    The quantile is the lowest value at which the running weight reaches its share. Where it meets the share exactly,
    as at the median of an even count, it is halfway to the next value. An empty group gives 0.
    """
    counts = _whole_weights(weight, axis)

    def quantile(values: Array, group: Array, alpha: Array) -> Array:
        ranked = keys.to_keys(floats.flush(values))
        total = collectives.psum(jax.ops.segment_sum(counts, group, groups), axis)
        share = floats.mul(total, alpha)
        # Float32 rounds the total, which would hide the median's tie between equal weights such as 0.1.
        target = jnp.where(alpha == 0.5, total - (total >> 1), jnp.ceil(share).astype(jnp.int32))
        is_whole = jnp.where(alpha == 0.5, total & 1 == 0, share == jnp.ceil(share))
        low, excess = select_keys(ranked, counts, group, groups, jnp.clip(target, 1, jnp.maximum(total, 1)), axis)
        high = jax.ops.segment_min(jnp.where((counts > 0) & (ranked > low[group]), ranked, keys.BEYOND), group, groups)
        high = collectives.pmin(high, axis)
        middle = floats.mul(keys.from_keys(low), 0.5) + floats.mul(keys.from_keys(high), 0.5)
        value = jnp.where(is_whole & (excess == 0) & (high != keys.BEYOND), middle, keys.from_keys(low))
        return jnp.where(total > 0, floats.flush(value), 0)

    return jax.vmap(quantile)(values, group, jnp.asarray(np.array(quantiles, np.float32)))
