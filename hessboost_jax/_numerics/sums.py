"""Sums over rows that do not depend on the order of the additions.

A float is cut into signed 16-bit digits at a common scale. Digits are summed in int32 over blocks of rows, and the
blocks' sums are joined with carries, so nothing rounds until the one conversion at the end.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._numerics import collectives, floats
from hessboost_jax._numerics.collectives import Axis
from pallas_kernels.runtime import platform_choice

BLOCK_ROWS = 1 << 15
MAX_ROWS = 1 << 29
"""The most rows that any sum here can take: 2**14 blocks."""
_BASE = np.float32(1 << 16)


def digits(x: Array, count: int) -> list[Array]:
    """The whole part of `x`, then `count - 1` digits of its fraction in base 2**16, all with the sign of `x`."""
    result = []
    for _ in range(count):
        result.append(x.astype(jnp.int32))
        x = floats.mul(x - floats.as_float(result[-1]), _BASE)
    return result


class _ScaledDigits:
    """Three `digits` of values times a factor, for the leaf sums. The cpu backend has a copy."""

    native_form = ()

    def __call__(self, values: Array, factor: Array) -> list[Array]:
        return digits(floats.mul(values, factor), 3)


scaled_digits = _ScaledDigits()


def block_sums(x: Array) -> Array:
    """Sums of int32 `x` over blocks of its last axis, short enough for 16-bit digits."""
    rows = x.shape[-1]
    if rows <= BLOCK_ROWS or not rows % BLOCK_ROWS:
        return _padded_sums(x)
    result = jax.ShapeDtypeStruct((*x.shape[:-1], rows // BLOCK_ROWS + 1), jnp.int32)
    return platform_choice.choose(_sums_with_tail, _padded_sums, result, x)


def _sums_with_tail(x: Array) -> Array:
    """On a CPU, padding keeps whatever computes `x` from using vector instructions."""
    whole = x.shape[-1] // BLOCK_ROWS * BLOCK_ROWS
    return jnp.concatenate([_padded_sums(x[..., :whole]), _padded_sums(x[..., whole:])], -1)


def _padded_sums(x: Array) -> Array:
    size = min(BLOCK_ROWS, x.shape[-1])
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    return padded.reshape(*x.shape[:-1], -1, size).sum(-1, dtype=jnp.int32)


def join(partial_sums: Sequence[Array], axis: int = -1) -> list[Array]:
    """Adds up each digit's block sums. Returns one digit more: a signed leading one, then digits in [0, 2**16)."""
    carry: Array | int = 0
    result = []
    for partial in reversed(partial_sums):
        low = (partial & 0xFFFF).sum(axis, dtype=jnp.int32) + carry
        result.append(low & 0xFFFF)
        carry = (partial >> 16).sum(axis, dtype=jnp.int32) + (low >> 16)
    return [jnp.asarray(carry), *reversed(result)]


def join_across(number: list[Array], axis: Axis) -> list[Array]:
    """The sum over devices of a result of `join`, in the same form."""
    if axis is None:
        return number
    lead, *rest = collectives.psum(jnp.stack(number), axis)
    carry, *rest = join([digit[..., None] for digit in rest])
    return [lead + carry, *rest]


def digit_total(parts: Sequence[Array], axis: Axis = None) -> list[Array]:
    """The sum of numbers given as digits, over the last axis and the devices, as from `join`."""
    return join_across(join([block_sums(part) for part in parts]), axis)


def to_float(number: Sequence[Array]) -> Array:
    """The float32 value of a result of `join`, in units of its last digit."""
    value = floats.as_float(number[0])
    for digit in number[1:]:
        value = floats.mul(value, _BASE) + floats.as_float(digit)
    return value


@functools.partial(jax.jit, static_argnums=1)
def scaled_total(x: Array, axis: Axis = None) -> tuple[Array, Array]:
    """The sum over the last axis and the devices as (value, power), meaning value * 2**power, which cannot overflow."""
    x = floats.flush(x)
    top = collectives.pmax(jnp.max(floats.exponent(x), -1), axis)
    # The largest term then fills the first 16-bit digit. The last digit's unit is 2**(top - 15 - 32).
    parts = digits(floats.scale(x, 15 - top[..., None]), 3)
    value = to_float(digit_total(parts, axis))
    return jnp.where(top < 128, value, np.float32("nan")), top - 47


def total(x: Array) -> Array:
    """The sum over the last axis, of terms kept to 47 bits below the largest. NaN if a term is not finite."""
    return floats.scale(*scaled_total(x))


@functools.partial(jax.jit, static_argnames="axis")
def mean(x: Array, weight: Array | None = None, axis: Axis = None) -> Array:
    """The weighted mean over the last axis and the devices. Values of weight 0 are not read."""
    weight = jnp.ones(x.shape[-1], jnp.float32) if weight is None else floats.flush(weight)
    weight = floats.scale(weight, -1 - collectives.pmax(jnp.max(floats.exponent(weight), -1, keepdims=True), axis))
    # The weights are summed in their own shape. With a leading axis, XLA takes seconds to fold constant ones.
    weight, bottom, bottom_power = (
        jnp.expand_dims(each, range(x.ndim - weight.ndim)) for each in (weight, *scaled_total(weight, axis))
    )
    top, top_power = scaled_total(jnp.where(weight > 0, floats.mul(floats.flush(x), weight), 0), axis)
    return floats.scale(floats.div(top, bottom), top_power - bottom_power)
