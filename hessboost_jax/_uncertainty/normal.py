"""The standard normal quantile function, with the same bits everywhere: Wichura's PPND7 (algorithm AS 241)."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax.portable import add, div, log, mul, sqrt

# Each is a numerator and a denominator, from the highest power down.
_CENTRE = (59.109374720, 159.29113202, 50.434271938, 3.3871327179), (67.187563600, 78.757757664, 17.895169469, 1)
_TAIL = (0.17023821103, 1.3067284816, 2.7568153900, 1.4234372777), (0.12021132975, 0.73700164250, 1)
_FAR_TAIL = (0.017337203997, 0.42868294337, 3.0812263860, 6.6579051150), (0.012258202635, 0.24197894225, 1)


def _ratio(polynomials: Sequence[Sequence[float]], x: Array) -> Array:
    above, below = (
        functools.reduce(lambda total, term: add(mul(total, x), term), terms[1:], jnp.float32(terms[0]))
        for terms in polynomials
    )
    return div(above, below)


def standard_quantile(level: Array) -> Array:
    """The value that a standard normal variable is below with chance `level`; NaN unless that is between 0 and 1."""
    centred, tail = add(level, -0.5), jnp.minimum(level, add(1, -level))
    root = sqrt(-log(tail))
    outer = jnp.where(root <= 5, _ratio(_TAIL, add(root, -1.6)), _ratio(_FAR_TAIL, add(root, -5)))
    inner = mul(centred, _ratio(_CENTRE, add(0.180625, -mul(centred, centred))))
    value = jnp.where(jnp.abs(centred) <= 0.425, inner, jnp.where(centred < 0, -outer, outer))
    return jnp.where(tail > 0, value, np.float32("nan"))
