"""Correctly rounded float32 division. XLA's own is approximate on GPUs, and multiplies by a constant's reciprocal.

It is a primitive so that each platform takes its shortest way there. All ways give the same bits for operands that are
not subnormal, except in quotients under 2**-110, which the caller must flush to zero.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

_SIGN = np.int32(-(2**31))

divide_p = Primitive("rounded_divide")
divide_p.def_abstract_eval(lambda a, b: a)


def divide(a: Array, b: Array) -> Array:
    """a / b, for float32 arrays of one shape."""
    return divide_p.bind(a, b)


def by_integers(a: Array, b: Array) -> Array:
    """The quotient on any device.

    The device's own division gives a significand that may be a few units off. The remainder is then small enough to
    be exact in wrapping int32 arithmetic, and it says how far.
    """
    bits = [lax.bitcast_convert_type(x, jnp.int32) for x in (a, b)]
    powers = [(x >> 23) & 255 for x in bits]
    top, bottom = ((x & 0x7FFFFF) | (1 << 23) for x in bits)
    below_one = (top < bottom).astype(jnp.int32)
    top = top << below_one
    inverse = np.float32(1) / bottom.astype(jnp.float32)
    quotient = (top.astype(jnp.float32) * inverse * np.float32(2**23)).astype(jnp.int32)
    remainder = (top << 23) - quotient * bottom
    step = (remainder.astype(jnp.float32) * inverse + np.float32(64.5)).astype(jnp.int32) - 64
    twice = 2 * (remainder - step * bottom)
    quotient += step + (twice > bottom).astype(jnp.int32) - (twice < -bottom).astype(jnp.int32)
    power = jnp.clip(powers[0] - powers[1] - below_one, -125, 128)
    magnitude = jnp.where(power == 128, np.int32(255 << 23), ((power + 126) << 23) + quotient)
    ordinary = lax.bitcast_convert_type(magnitude | ((bits[0] ^ bits[1]) & _SIGN), jnp.float32)
    # With a zero, an infinity or a NaN on either side, only the sign of an ordinary divisor matters.
    special = [(x == 0) | (x == 255) for x in powers]
    unit = jnp.where(special[1], b, lax.bitcast_convert_type((bits[1] & _SIGN) | (127 << 23), jnp.float32))
    return jnp.where(special[0] | special[1], a / unit, ordinary)


def _unknown_divisor(a: Any, b: Any) -> Any:
    """`b` in a form that is not a constant unless `a` is one too."""
    return stablehlo.select(stablehlo.compare(a, a, stablehlo.ComparisonDirectionAttr.get("NE")), a, b)


def _on_cpu(_: Any, a: Any, b: Any) -> list[Any]:
    return [stablehlo.divide(a, _unknown_divisor(a, b))]


def _on_cuda(_: Any, a: Any, b: Any) -> list[Any]:
    """Float64 has enough bits for rounding twice to do no harm. The select keeps LLVM from narrowing it again."""
    wide = ir.RankedTensorType.get(a.type.shape, ir.F64Type.get())
    top, bottom = stablehlo.convert(wide, a), stablehlo.convert(wide, _unknown_divisor(a, b))
    quotient = stablehlo.divide(top, bottom)
    return [stablehlo.convert(a.type, _unknown_divisor(stablehlo.abs(quotient), quotient))]


def _batch(arrays: list[Array], axes: list[int | None]) -> tuple[Array, int]:
    moved = (x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True))
    return divide(*jnp.broadcast_arrays(*moved)), 0


divide_p.def_impl(jax.disable_jit(False)(jax.jit(divide)))
batching.primitive_batchers[divide_p] = _batch
mlir.register_lowering(divide_p, mlir.lower_fun(by_integers, multiple_results=False))
mlir.register_lowering(divide_p, _on_cpu, platform="cpu")
mlir.register_lowering(divide_p, _on_cuda, platform="cuda")
