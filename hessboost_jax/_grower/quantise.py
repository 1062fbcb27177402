"""Gradients and Hessians as integers whose sums cannot overflow, and those sums as floats again."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._numerics import collectives, floats, sums
from hessboost_jax._numerics.collectives import Axis
from pallas_kernels.split_search import Sums

_LOW_BITS = 23
"""In exact precision, the bits below the top limb. With the 30 there they make float64's 53."""
_LARGEST = np.float32(2.0**60)
"""Settings saturate here in a tree's units, where no sum passes 2**31, so that the gain formula cannot overflow."""


class Unit(NamedTuple):
    """factor * 2**power, kept apart because the product may be outside float32's range."""

    factor: Array
    power: Array

    def times(self, other: "Unit") -> "Unit":
        return Unit(floats.mul(self.factor, other.factor), self.power + other.power)

    def over(self, other: "Unit") -> "Unit":
        return Unit(floats.div(self.factor, other.factor), self.power - other.power)

    @jax.jit
    def measure(self, value: Array) -> Array:
        """A setting that is not negative, in this unit."""
        return jnp.minimum(floats.scale(floats.div(value, self.factor), jnp.clip(-self.power, -252, 254)), _LARGEST)

    def value(self, count: Array | float) -> Array:
        """`count` of this unit."""
        return floats.scale(floats.mul(count, self.factor), jnp.clip(self.power, -252, 254))


@dataclasses.dataclass(frozen=True)
class Precision:
    """How one run turns floats into integers.

    In exact precision a value is several int32 limbs, each with its own histogram. The other precisions have one.
    With `counts`, one more limb follows, in which each row has a Hessian of 1.
    """

    name: str
    rows: int
    packed_levels: int = 0
    stochastic: bool = True
    constant_hessian: bool = False
    counts: bool = False

    @property
    def limbs(self) -> int:
        return len(self.widths) + 1 + self.counts

    @property
    def widths(self) -> tuple[int, ...]:
        """The bits of each limb below the top one, lowest first: few enough that all the rows' sum fits."""
        if self.name != "exact":
            return ()
        width = 31 - self.rows.bit_length()
        return tuple(min(width, _LOW_BITS - done) for done in range(0, _LOW_BITS, width))

    def decode(self, limbs: Sums) -> tuple[Array, Array]:
        """Sums as floats, in units of the top limb. The result does not depend on the limbs' widths."""
        grad, hess = (self._decode([limb[k] for limb in limbs[: len(self.widths) + 1]]) for k in (0, 1))
        return grad, hess

    def _decode(self, limbs: list[Array]) -> Array:
        if not self.widths:
            return floats.as_float(limbs[0])
        low, carry, done = jnp.zeros_like(limbs[0]), jnp.zeros_like(limbs[0]), 0
        for limb, width in zip(limbs, self.widths, strict=False):
            low, carry, done = (
                low | ((limb + carry) & ((1 << width) - 1)) << done,
                (limb + carry) >> width,
                done + width,
            )
        return floats.as_float(limbs[-1] + carry) + floats.mul(low, 2.0**-_LOW_BITS)


class Quantised(NamedTuple):
    """One tree's integers.

    Attributes:
        values: int32[limbs * outputs, rows, 2].
        grad_unit: What 1 stands for in a decoded sum of gradients.
        hess_unit: The same for Hessians.
        powers: int32[outputs, 2]. The sum of each array's magnitudes is below 2**(31 + power).
        finite: Whether all input was finite. If not, the rest means nothing.
        exact: Whether no value was rounded. Only exact precision says so.
        coarseness: The share of the Hessian in rows whose gradient is not zero but is under one grain.
    """

    values: Array
    grad_unit: Unit
    hess_unit: Unit
    powers: Array
    finite: Array
    exact: Array
    coarseness: Array


@functools.partial(jax.jit, static_argnums=2)
def _int32_power(x: Array, count: Array, axis: Axis) -> tuple[Array, Array]:
    """Per output, the finest grain at which the magnitudes, each rounded up, sum within int32; and the top exponent."""
    top = collectives.pmax(floats.exponent(x).max(-1), axis)
    magnitude = jnp.ceil(floats.scale(jnp.abs(x), 29 - top[:, None])).astype(jnp.int32)
    total = sums.to_float(sums.digit_total([magnitude >> 16, magnitude & 0xFFFF], axis))
    # The factor covers the rounding of these few float operations.
    need = floats.div(floats.mul(total, 1 + 2.0**-20), 2**31 - 1 - count)
    return jnp.clip(floats.exponent(need) + top - 28, -126, 126), top


@jax.jit
def _round(x: Array, noise: Array | np.float32) -> Array:
    """Rounds magnitudes up where their fraction passes `noise`: stochastic rounding, or to nearest if that is 0.5."""
    size = jnp.abs(x)
    whole = size.astype(jnp.int32)
    rounded = whole + (size - floats.as_float(whole) > noise).astype(jnp.int32)
    return jnp.where(x < 0, -rounded, rounded)


def to_integers(x: Array, count: int, axis: Axis) -> tuple[Array, Array, Array]:
    """Each of float32[columns, rows] at the finest grain whose sums over `count` rows fit in int32.

    Returns:
        The nearest integers, each column's grain as a power of two, and whether the column is finite.
    """
    power, top = _int32_power(x, np.int32(count), axis)
    return _round(floats.mul(x, floats.power_of_two(-power)[:, None]), np.float32(0.5)), power, top < 128


def _split_bits(x: Array, power: Array, widths: tuple[int, ...]) -> list[Array]:
    """|x| / 2**power to the nearest whole number, as digits of these widths, lowest first, and then the rest."""
    size = floats.scale(jnp.abs(x), -power)
    size = jnp.where(size < 2**23, jnp.rint(size), size)
    digits = []
    for width in widths:
        above = jnp.floor(floats.mul(size, 2.0**-width))
        digits.append((size - floats.mul(above, 2.0**width)).astype(jnp.int32))
        size = above
    return [*digits, size.astype(jnp.int32)]


def _exact(x: Array, int32_power: Array, widths: tuple[int, ...], axis: Axis) -> tuple[Array, Unit, Array]:
    """Limbs [limbs * outputs, rows] at the coarsest grain that loses nothing, or else at the finest that fits."""
    significand = floats.to_bits(x) | (1 << 23)
    lowest_bit = floats.exponent(x) - 23 + floats.exponent(floats.as_float(significand & -significand))
    divides = collectives.pmin(jnp.where(x == 0, 127, lowest_bit).min(), axis)
    # The int32 grain is for 2**31 less the row count, so the finest for 2**53 is one of these three.
    finest = jnp.maximum(int32_power - 23, divides)

    def fits(power: Array) -> Array:
        total = sums.digit_total(_split_bits(x, power, (16, 16, 16))[::-1], axis)
        lead, rest = total[0] * 65536 + total[1], total[2] | total[3] | total[4]
        return ((lead < 32) | ((lead == 32) & (rest == 0))).all()

    power = jnp.where(fits(finest), finest, jnp.where(fits(finest + 1), finest + 1, finest + 2))
    limbs = jnp.concatenate([jnp.where(x < 0, -digit, digit) for digit in _split_bits(x, power, widths)])
    return limbs, Unit(jnp.float32(1), power + _LOW_BITS), power == divides


def _packed(x: Array, most: int, noise: Array | np.float32, axis: Axis) -> tuple[Array, Unit]:
    """Whole steps, of which the largest magnitude is `most`."""
    largest = jnp.maximum(jnp.abs(x).max(), floats.TINY)
    if axis is not None:
        largest = floats.from_bits(collectives.pmax(floats.to_bits(largest), axis))
    power = floats.exponent(largest)
    top = floats.scale(largest, -power)
    steps = _round(floats.mul(floats.scale(x, -power), floats.div(most, top)), noise)
    return jnp.clip(steps, -most, most), Unit(floats.div(top, most), power)


def quantise(
    grad: Array, hess: Array, count: Array, draws: Array, precision: Precision, axis: Axis = None
) -> Quantised:
    """Integers for one tree, from weighted float32[outputs, rows] that are zero in all but `count` rows.

    `draws` has a uint32 for each value. A tree's outputs share their grains, so that their gains can be added.
    """
    (grad_powers, grad_top), (hess_powers, hess_top) = (_int32_power(x, count, axis) for x in (grad, hess))
    noise: list[Array | np.float32] = [np.float32(0.5)] * 2
    if precision.stochastic:
        halves = (draws >> np.uint32(16), draws & np.uint32(0xFFFF))
        noise = [floats.as_float(2 * half + 1) * np.float32(2.0**-17) for half in halves]
    exact, coarseness = jnp.asarray(False), jnp.float32(0)
    if precision.name == "exact":
        g, grad_unit, grad_exact = _exact(grad, grad_powers.max(), precision.widths, axis)
        h, hess_unit, hess_exact = _exact(hess, hess_powers.max(), precision.widths, axis)
        exact = grad_exact & hess_exact
    elif precision.name == "packed":
        g, grad_unit = _packed(grad, precision.packed_levels // 2, noise[0], axis)
        if precision.constant_hessian:
            h, hess_unit = (hess > 0).astype(jnp.int32), Unit(jnp.float32(1), jnp.int32(0))
        else:
            h, hess_unit = _packed(hess, precision.packed_levels, noise[1], axis)
    else:
        grad_unit, hess_unit = (Unit(jnp.float32(1), powers.max()) for powers in (grad_powers, hess_powers))
        grains = floats.mul(grad, floats.power_of_two(-grad_unit.power))
        g, h = _round(grains, noise[0]), _round(floats.mul(hess, floats.power_of_two(-hess_unit.power)), noise[1])
        under = jnp.where((grad != 0) & (jnp.abs(grains) < 1), h, 0).sum(-1, dtype=jnp.int32)
        under, whole = collectives.psum((under, h.sum(-1, dtype=jnp.int32)), axis)
        coarseness = floats.div(under, jnp.maximum(whole, 1)).max()
    finite = jnp.maximum(grad_top, hess_top).max() < 128
    powers = jnp.stack([grad_powers, hess_powers], -1)
    return Quantised(jnp.stack([g, h], -1), grad_unit, hess_unit, powers, finite, exact, coarseness)


def with_counts(values: Array, precision: Precision) -> Array:
    """`Quantised.values`, and the limb that counts rows if there is one. Only active rows are ever added."""
    if not precision.counts:
        return values
    outputs = len(values) // (precision.limbs - 1)
    return jnp.concatenate([values, jnp.broadcast_to(jnp.arange(2, dtype=jnp.int32), (outputs, *values.shape[1:]))])
