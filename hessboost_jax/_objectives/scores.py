"""The formulas of the row-wise metrics and of AUC. Arrays are [outputs, rows], and weights are [rows]."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from hessboost_jax._numerics import collectives, floats, keys, sums
from hessboost_jax._numerics.collectives import Axis
from hessboost_jax._numerics.floats import div, exp, flush, log, mul

_ONE = np.float32(1)
_LEAST_PROBABILITY = np.float32(1e-15)


def average(terms: Array, weight: Array, axis: Axis = None) -> Array:
    """The weighted mean over rows, and then the plain mean over outputs."""
    return _over_outputs(sums.mean(terms, weight, axis))


def _over_outputs(values: Array) -> Array:
    return values[0] if len(values) == 1 else sums.mean(values)


def mean_square(error: Array, weight: Array, axis: Axis = None, *, root: bool) -> Array:
    """The mean squared error or its root. Errors are scaled first, so that no square leaves the range of float32."""
    power = collectives.pmax(jnp.max(floats.exponent(error)), axis)
    scaled = floats.scale(error, -power)
    mean = average(mul(scaled, scaled), weight, axis)
    return floats.scale(floats.sqrt(mean), power) if root else floats.scale(floats.scale(mean, power), power)


def huber(error: Array, delta: Array) -> Array:
    """Half the squared error up to `delta`, and linear beyond."""
    inner = jnp.minimum(jnp.abs(error), delta)
    return mul(inner, jnp.abs(error) - mul(inner, 0.5))


def pinball(error: Array, levels: tuple[float, ...]) -> Array:
    """The quantile loss of prediction - label, with one level for each output."""
    level = np.array(levels)[:, None]
    return mul(error, jnp.where(error >= 0, (1 - level).astype(np.float32), -level.astype(np.float32)))


def logistic_loss(logit: Array, y: Array) -> Array:
    """The log loss from log odds, which loses nothing where the probability rounds to 0 or 1."""
    return mul(jnp.abs(logit), jnp.where(logit > 0, _ONE - y, y)) + floats.log1p(exp(-jnp.abs(logit)))


def surprise(probability: Array) -> Array:
    """-log(probability), kept finite at 0. NaN outside [0, 1]."""
    value = -log(jnp.maximum(probability, _LEAST_PROBABILITY))
    return jnp.where((probability >= 0) & (probability <= 1), value, np.float32("nan"))


def _exprel(x: Array) -> Array:
    """(e**x - 1) / x for x <= 0, which is 1 at 0."""
    series = floats.as_float(1 / math.factorial(8))
    for k in range(7, 0, -1):
        series = mul(series, x) + np.float32(1 / math.factorial(k))
    return jnp.where(x > -0.5, series, div(exp(x) - _ONE, x))


def deviance(log_mean: Array, y: Array, power: ArrayLike) -> Array:
    """The Tweedie unit deviance for a power from 1 (Poisson) to 2 (gamma).

    The usual formula divides by 1 - power and 2 - power, and cancels near both ends. With t = log(y / mean), this equal
    form does not: 2 t mean**(2 - power) (e**t exprel((1 - power) t) - exprel((2 - power) t)). Each exprel of a positive
    argument x is taken as e**x exprel(-x).
    """
    low, high = (flush(np.float32(k) - floats.as_float(power)) for k in (1, 2))
    t = flush(log(y) - log_mean)
    base, rise = mul(high, log_mean), mul(high, t)
    observed = mul(exp(base + jnp.maximum(t, rise)), _exprel(mul(low, jnp.abs(t))))
    expected = mul(exp(base + jnp.maximum(rise, 0)), _exprel(-jnp.abs(rise)))
    return mul(jnp.where(y == 0, div(exp(base), high), mul(t, observed - expected)), 2)


def _running_weight(weight: Array, axis: Axis) -> tuple[Array, Array]:
    """Running sums in units of 2**-30 of the largest weight, as a high int32 and a low uint32."""
    scaled = floats.scale(weight, 30 - collectives.pmax(jnp.max(floats.exponent(weight), 1, keepdims=True), axis))
    whole = jnp.round(scaled).astype(jnp.int32).view(jnp.uint32)
    low = jnp.cumsum(whole, 1, dtype=jnp.uint32)
    return jnp.cumsum(low < whole, 1, dtype=jnp.int32), low


def _as_float(high: Array, low: Array) -> Array:
    return sums.to_float([high, (low >> np.uint32(16)).view(jnp.int32), (low & np.uint32(0xFFFF)).view(jnp.int32)])


def _around_ties(rising: Array, running: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    """For each sorted row, the running weight before the rows that tie with it, and after them; and the total."""
    up_to = _as_float(*running)
    below = jnp.pad(up_to[:, :-1], ((0, 0), (1, 0)))
    changes, total = rising[:, 1:] != rising[:, :-1], up_to[:, -1:]
    before = lax.cummax(jnp.where(jnp.pad(changes, ((0, 0), (1, 0))), below, 0), 1)
    return before, lax.cummin(jnp.where(jnp.pad(changes, ((0, 0), (0, 1))), up_to, total), 1, reverse=True), total


def _around_ties_across(rising: Array, running: tuple[Array, Array], axis: tuple[str, ...]) -> tuple[Array, ...]:
    """The same among the rows of all devices. Each one's sorted rows go round a ring, so none ever holds them all."""
    devices = lax.psum(1, axis)
    ring = [(number, (number + 1) % devices) for number in range(devices)]

    def meet(_: Array, carry: Any) -> Any:
        (theirs, *words), high, low = carry
        places = [
            jax.vmap(functools.partial(jnp.searchsorted, side=side))(theirs, rising) for side in ("left", "right")
        ]
        place = jnp.concatenate([*places, jnp.full((len(rising), 1), rising.shape[1], places[0].dtype)], 1)
        more_high, more_low = (jnp.take_along_axis(word, place, 1) for word in words)
        low += more_low
        return lax.ppermute((theirs, *words), axis, ring), high + more_high + (low < more_low).astype(high.dtype), low

    visitor = (rising, *(jnp.pad(word, ((0, 0), (1, 0))) for word in running))
    zeros = [jnp.zeros((len(rising), 2 * rising.shape[1] + 1), word.dtype) for word in running]
    found = _as_float(*lax.fori_loop(0, devices, meet, (visitor, *zeros))[1:])
    return tuple(jnp.split(found, [rising.shape[1], 2 * rising.shape[1]], 1))


def auc(score: Array, y: Array, weight: Array, axis: Axis = None) -> Array:
    """The chance that a positive row scores above a negative one, with ties counted half. NaN without both kinds.

    A row is positive with `y` times its weight, and negative with the rest.
    """
    rising = (keys.to_keys(score) ^ keys.MISSING).view(jnp.uint32)
    rising, order = lax.sort_key_val(rising, lax.broadcasted_iota(jnp.int32, score.shape, 1))
    y, weight = jnp.take_along_axis(y, order, 1), weight[order]
    running = _running_weight(mul(weight, _ONE - y), axis)
    before, after, total = _around_ties(rising, running) if axis is None else _around_ties_across(rising, running, axis)
    return _over_outputs(sums.mean(div(before + after, mul(total, 2)), mul(weight, y), axis))
