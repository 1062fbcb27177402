"""The formulas of the row-wise metrics and of areas under curves. Arrays are [outputs, rows]; weights, [rows]."""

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
from hessboost_jax._objectives.smooth import exprel

_ONE = np.float32(1)
_LEAST_PROBABILITY = np.float32(1e-15)
NEAR_MINUS_ONE = np.float32(-1 + 1e-6)
"""The floor of a prediction whose log1p is taken."""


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


def r2(error: Array, y: Array, weight: Array, axis: Axis = None) -> Array:
    """1 - the mean squared error over the labels' variance, for each output, and then the mean of those."""
    both = jnp.stack([error, flush(y - sums.mean(y, weight, axis)[:, None])])
    power = collectives.pmax(jnp.max(floats.exponent(both), 2), axis)
    scaled = floats.scale(both, -power[..., None])
    ratio = div(*sums.mean(mul(scaled, scaled), weight, axis))
    return _over_outputs(_ONE - floats.scale(floats.scale(ratio, power[0] - power[1]), power[0] - power[1]))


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


def deviance(log_mean: Array, y: Array, power: ArrayLike) -> Array:
    """The Tweedie unit deviance for a power from 1 (Poisson) to 2 (gamma).

    The usual formula divides by 1 - power and 2 - power, and cancels near both ends. With t = log(y / mean), this equal
    form does not: 2 t mean**(2 - power) (e**t exprel((1 - power) t) - exprel((2 - power) t)). Each exprel of a positive
    argument x is taken as e**x exprel(-x).
    """
    low, high = (flush(np.float32(k) - floats.as_float(power)) for k in (1, 2))
    t = flush(log(y) - log_mean)
    base, rise = mul(high, log_mean), mul(high, t)
    observed = mul(exp(base + jnp.maximum(t, rise)), exprel(mul(low, jnp.abs(t))))
    expected = mul(exp(base + jnp.maximum(rise, 0)), exprel(-jnp.abs(rise)))
    return mul(jnp.where(y == 0, div(exp(base), high), mul(t, observed - expected)), 2)


def poisson_floor(y: Array) -> Array:
    """log(y!) - y log(y) + y: the negative log likelihood of a count at its own mean, which the deviance leaves out."""
    # Stirling's series is good to 4e-8 from 4 on, so a smaller y is raised by 4 and the factors are taken out again.
    small = y < 4
    x = flush(jnp.where(small, y + np.float32(4), y))
    inverse = div(1, x)
    square = mul(inverse, inverse)
    series = mul(inverse, np.float32(1 / 12) - mul(square, np.float32(1 / 360) - mul(square, 1 / 1260)))
    stirling = flush(mul(log(x), 0.5) + series) + np.float32(math.log(2 * math.pi) / 2)
    factors = functools.reduce(mul, (div(x, y + np.float32(k)) for k in (1, 2, 3)))
    rest = flush(log(factors) + jnp.where(y > 0, mul(y, log(x) - log(y)), 0)) - np.float32(4)
    return flush(stirling) + jnp.where(small, flush(rest), 0)


def tweedie_loss(log_mean: Array, y: Array, power: ArrayLike) -> Array:
    """The terms of Tweedie's negative log likelihood that hold the mean, for a power strictly between 1 and 2."""
    low, high = (flush(np.float32(k) - floats.as_float(power)) for k in (1, 2))
    return div(exp(mul(high, log_mean)), high) - div(mul(y, exp(mul(low, log_mean))), low)


def running_weight(weight: Array, axis: Axis) -> tuple[Array, Array]:
    """Running sums in units of 2**-30 of the largest weight, as a high int32 and a low uint32."""
    scaled = floats.scale(weight, 30 - collectives.pmax(jnp.max(floats.exponent(weight), 1, keepdims=True), axis))
    whole = jnp.round(scaled).astype(jnp.int32).view(jnp.uint32)
    low = jnp.cumsum(whole, 1, dtype=jnp.uint32)
    return jnp.cumsum(low < whole, 1, dtype=jnp.int32), low


def words_as_float(high: Array, low: Array) -> Array:
    """The value of the two words of `running_weight`."""
    return sums.to_float([high, (low >> np.uint32(16)).view(jnp.int32), (low & np.uint32(0xFFFF)).view(jnp.int32)])


def _around_ties(rising: Array, running: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    """For each sorted row, the running weight before the rows that tie with it, and after them; and the total."""
    up_to = words_as_float(*running)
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
    found = words_as_float(*lax.fori_loop(0, devices, meet, (visitor, *zeros))[1:])
    return tuple(jnp.split(found, [rising.shape[1], 2 * rising.shape[1]], 1))


def _sorted_by(key: Array, y: Array, weight: Array) -> tuple[Array, Array, Array]:
    """The three with each output's rows in the order of its int32 keys, which come back unsigned."""
    rising, rows = (key ^ keys.MISSING).view(jnp.uint32), lax.broadcasted_iota(jnp.int32, key.shape, 1)
    rising, order = lax.sort_key_val(rising, rows)
    return rising, jnp.take_along_axis(y, order, 1), weight[order]


def _weight_around_ties(rising: Array, weight: Array, axis: Axis) -> tuple[Array, ...]:
    running = running_weight(weight, axis)
    return _around_ties(rising, running) if axis is None else _around_ties_across(rising, running, axis)


def average_precision(score: Array, y: Array, weight: Array, axis: Axis = None) -> Array:
    """The positive rows' mean of the precision among the rows that score at least as high. `y` is as in `auc`."""
    rising, y, weight = _sorted_by(~keys.to_keys(score), y, weight)
    # The two running sums have units of their own, which the share of positives among all rows puts right.
    (_, hits, all_hits), (_, seen, total) = (_weight_around_ties(rising, w, axis) for w in (mul(weight, y), weight))
    lift = jnp.where(seen > 0, div(div(hits, all_hits), div(seen, total)), 0)
    return _over_outputs(jnp.minimum(mul(sums.mean(lift, mul(weight, y), axis), sums.mean(y, weight, axis)), 1))


def auc(score: Array, y: Array, weight: Array, axis: Axis = None) -> Array:
    """The chance that a positive row scores above a negative one, with ties counted half. NaN without both kinds.

    A row is positive with `y` times its weight, and negative with the rest.
    """
    rising, y, weight = _sorted_by(keys.to_keys(score), y, weight)
    before, after, total = _weight_around_ties(rising, mul(weight, _ONE - y), axis)
    return _over_outputs(sums.mean(div(before + after, mul(total, 2)), mul(weight, y), axis))
