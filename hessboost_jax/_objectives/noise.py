"""The distributions of the noise in an accelerated failure time model, at location 0 and scale 1.

Each gives the negative logarithms of its density and of its tails, in forms that keep their digits far from 0.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._objectives.smooth import div, exp, exprel, flush, log, log1p, mul, sigmoid_pair

HALF_LOG_2PI = np.float32(math.log(2 * math.pi) / 2)
_ONE = np.float32(1)
_LARGEST_POWER = np.float32(30)
_EXCESS = (
    *(0.00351395158, -0.00407193905, -0.0170259135, 0.0310211704, 0.0321849059),
    *(-0.137960145, 0.0677758957, 0.401921328, -1.18221698, 1.80485789),
)
"""For x >= 0, the normal hazard is x + P((x - 4) / (x + 4)) / (x + 4). This Chebyshev fit of P is good to 1e-6."""


class Curve(NamedTuple):
    """A function's value and its first two derivatives."""

    value: Array
    slope: Array
    curvature: Array


class Noise(NamedTuple):
    """A distribution of Z.

    Attributes:
        density: `z -> Curve` of -log(density).
        tail: `(x, mirrored) -> Curve` of -log P(Z > x), or where `mirrored`, of -log P(-Z > x).
    """

    density: Callable[[Array], Curve]
    tail: Callable[[Array, Array], Curve]


def _normal_density(z: Array) -> Curve:
    return Curve(flush(mul(mul(z, z), 0.5) + HALF_LOG_2PI), z, jnp.ones_like(z))


def _normal_tail(x: Array, _: Array) -> Curve:
    size = jnp.where(x < 0, -x, x)
    inverse = div(1, size + np.float32(4))
    series, at = jnp.full_like(x, _EXCESS[0]), _ONE - mul(inverse, 8)
    for coefficient in _EXCESS[1:]:
        series = mul(series, at) + np.float32(coefficient)
    excess, surprise = mul(series, inverse), _normal_density(x).value
    density, outer_hazard = exp(-surprise), flush(size + excess)
    beyond = div(density, outer_hazard)
    hazard = jnp.where(x < 0, div(density, _ONE - beyond), outer_hazard)
    value = jnp.where(x < 0, -log1p(-beyond), surprise + log(outer_hazard))
    return Curve(value, hazard, mul(hazard, jnp.where(x < 0, hazard - x, excess)))


def _softplus(x: Array) -> Array:
    return flush(jnp.where(x < 0, 0, x) + log1p(exp(jnp.where(x < 0, x, -x))))


def _logistic_density(z: Array) -> Curve:
    p, q = sigmoid_pair(z)
    return Curve(mul(_softplus(z), 2) - z, p - q, mul(mul(p, q), 2))


def _logistic_tail(x: Array, _: Array) -> Curve:
    p, q = sigmoid_pair(x)
    return Curve(_softplus(x), p, mul(p, q))


def _extreme_density(z: Array) -> Curve:
    w = exp(jnp.minimum(z, _LARGEST_POWER))
    return Curve(w - jnp.minimum(z, _LARGEST_POWER), w - _ONE, w)


def _extreme_tail(x: Array, mirrored: Array) -> Curve:
    # P(Z > z) is exp(-w) with w = exp(z), so P(Z < z) is w exprel(-w).
    z = jnp.minimum(jnp.where(mirrored, -x, x), _LARGEST_POWER)
    w = exp(z)
    share = exprel(-w)
    hazard = div(exp(-w), share)
    lower = (-z - log(share), hazard, mul(hazard, flush(hazard - _ONE) + w))
    return Curve(*(jnp.where(mirrored, each, w) for each in lower))


NoiseName = Literal["normal", "logistic", "extreme"]
NOISES = {
    "normal": Noise(_normal_density, _normal_tail),
    "logistic": Noise(_logistic_density, _logistic_tail),
    "extreme": Noise(_extreme_density, _extreme_tail),
}
