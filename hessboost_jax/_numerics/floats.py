"""Float32 operations whose results do not depend on the device or the compiler.

Three things vary between XLA's targets: whether a product is fused into the sum that follows it, how `/`, `sqrt`,
`exp` and `log` round, and whether subnormals exist. The functions here avoid all three. `+`, `-`, comparisons and
selects are already deterministic, with one exception: XLA regroups `(x + constant) + constant`, and any array that a
jitted function closes over is a constant. `flush` between the two sums prevents it.

Magnitudes below `TINY` count as zero. Every float32 from `TINY` up is a multiple of the smallest normal number, so no
sum of such values is subnormal.

These versions have no derivative rules, and `mul`, `div` and `flush` also run inside Pallas kernels.
`hessboost_jax.portable` has the differentiable ones.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_kernels.runtime.division import divide

TINY = np.float32(2.0**-103)
HUGE = np.finfo(np.float32).max
_FRACTION = (1 << 23) - 1
# The high part has nine bits, so its product with any exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH


def as_float(x: ArrayLike) -> Array:
    """`x` as float32."""
    return jnp.asarray(x, jnp.float32)


def to_bits(x: ArrayLike) -> Array:
    """The int32 with the bits of float32 `x`."""
    return lax.bitcast_convert_type(as_float(x), jnp.int32)


def from_bits(bits: ArrayLike) -> Array:
    """The float32 with these bits."""
    return lax.bitcast_convert_type(bits, jnp.float32)


@jax.jit
def flush(x: ArrayLike) -> Array:
    """`x` as float32, with magnitudes below `TINY` as +0. No compiler moves arithmetic across the select."""
    x = as_float(x)
    return lax.select(lax.abs(x) < TINY, jnp.zeros_like(x), x)


@jax.jit
def mul(a: ArrayLike, b: ArrayLike) -> Array:
    """A product that is rounded before anything is added to it."""
    return flush(as_float(a) * as_float(b))


def exponent(x: ArrayLike) -> Array:
    """floor(log2(|x|)) as int32; -127 for zero and 128 for infinities and NaN."""
    return ((to_bits(x) >> 23) & 255) - 127


def power_of_two(power: ArrayLike) -> Array:
    """2**power, with the power clipped to the normal range, -126 to 127."""
    return from_bits((jnp.clip(jnp.asarray(power, jnp.int32), -126, 127) + 127) << 23)


@jax.jit
def scale(x: ArrayLike, power: ArrayLike) -> Array:
    """x * 2**power, for powers from -252 to 254."""
    whole = jnp.asarray(power, jnp.int32)
    # In two halves, as 2**power itself may be beyond float32.
    return mul(mul(x, power_of_two(whole >> 1)), power_of_two(whole - (whole >> 1)))


def _significand(bits: Array) -> Array:
    return (bits & _FRACTION) | (1 << 23)


def _is_special(x: Array) -> Array:
    power = exponent(x)
    return (power == -127) | (power == 128)


@jax.jit
def div(a: ArrayLike, b: ArrayLike) -> Array:
    """The correctly rounded quotient."""
    return flush(divide(*jnp.broadcast_arrays(flush(a), flush(b))))


@jax.jit
def sqrt(value: ArrayLike) -> Array:
    """The correctly rounded square root, by correcting the device's own with an exact remainder."""
    x = flush(value)
    odd = exponent(x) & 1
    square = _significand(to_bits(x)) << odd
    root = jnp.sqrt(as_float(square) * np.float32(2**23)).astype(jnp.int32)
    # The products wrap around in int32, but their difference is small, and so exact. Each step mends one unit.
    for _ in range(4):
        remainder = (square << 23) - root * root
        root += (remainder > root).astype(jnp.int32) - (remainder <= -root).astype(jnp.int32)
    ordinary = from_bits((((exponent(x) >> 1) + 126) << 23) + root)
    return jnp.where(x < 0, np.float32("nan"), jnp.where(_is_special(x), x, ordinary))


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule, highest power first."""
    total = as_float(coefficients[0])
    for coefficient in coefficients[1:]:
        total = mul(total, x) + np.float32(coefficient)
    return total


@jax.jit
def exp(x: ArrayLike) -> Array:
    """e**x within two units in the last place."""
    x = jnp.clip(flush(x), -80, 90)
    # Range reduction: x = power * log(2) + rest, and a Taylor series for the small rest.
    power = jnp.floor(mul(x, 1 / math.log(2)) + np.float32(0.5))
    rest = flush(x - mul(power, _LN2_HIGH)) - mul(power, _LN2_LOW)
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(7, -1, -1)])
    return scale(series, jnp.where(x == x, power, 0).astype(jnp.int32))


@jax.jit
def log(value: ArrayLike) -> Array:
    """The natural logarithm within two units in the last place."""
    x = flush(value)
    # Range reduction: x = near_one * 2**power, with near_one from sqrt(1/2) to sqrt(2).
    shifted = to_bits(x) - np.float32(math.sqrt(0.5)).view(np.int32)
    power = shifted >> 23
    near_one = from_bits(to_bits(x) - (power << 23))
    excess = near_one - np.float32(1)
    # log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2s = f - sf keeps the leading term exact.
    s = div(excess, near_one + np.float32(1))
    tail = mul(mul(s, s), _polynomial(mul(s, s), [2 / 9, 2 / 7, 2 / 5, 2 / 3]))
    small = flush(excess) - (mul(s, flush(excess) - tail) - mul(power, _LN2_LOW))
    ordinary = flush(small) + mul(power, _LN2_HIGH)
    return jnp.where(x > 0, jnp.where(x > HUGE, x, ordinary), jnp.where(x == 0, -np.float32("inf"), np.float32("nan")))


@jax.jit
def log1p(x: ArrayLike) -> Array:
    """log(1 + x), accurate near zero too."""
    x = flush(x)
    rounded = flush(x + np.float32(1))
    # The quotient makes up for what 1 + x lost in rounding.
    corrected = mul(log(rounded), div(x, rounded - np.float32(1)))
    return jnp.where((rounded == 1) | (x > HUGE), x, corrected)


@jax.jit
def sigmoid_pair(logit: ArrayLike) -> tuple[Array, Array]:
    """sigmoid(logit) and 1 - sigmoid(logit), each with full relative accuracy."""
    x = flush(logit)
    odds = exp(-jnp.abs(x))
    larger = div(1, odds + np.float32(1))
    smaller = mul(odds, larger)
    return jnp.where(x >= 0, larger, smaller), jnp.where(x >= 0, smaller, larger)


@jax.jit
def softplus(x: ArrayLike) -> Array:
    """log(1 + e**x)."""
    x = flush(x)
    return flush(jnp.maximum(x, 0)) + log1p(exp(-jnp.abs(x)))
