"""The arithmetic of the objectives: the very operations of `floats` and `sums`, with derivative rules for `refit`.

Unlike those of `hessboost_jax.portable`, the rules use plain arithmetic, and the values cost no extra guards.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._numerics import floats, selection, sums
from hessboost_jax._numerics.collectives import Axis


def _with_rules(function: Callable[..., Any], *rules: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of floats, with one `rule(tangent, result, *arguments)` for each argument."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(*rules)
    return lambda *arguments: wrapped(*map(floats.as_float, arguments))


# Autodiff would read the select in `floats.flush` as a slope of 0 at 0, where labels, weights and penalties often are.
flush = _with_rules(floats.flush, lambda dx, y, x: dx)
exp = _with_rules(floats.exp, lambda dx, y, x: dx * y)
log = _with_rules(floats.log, lambda dx, y, x: dx / x)
log1p = _with_rules(floats.log1p, lambda dx, y, x: dx / (1 + x))
div = _with_rules(floats.div, lambda da, y, a, b: da / jnp.broadcast_to(b, y.shape), lambda db, y, a, b: db * (-y / b))
sigmoid_pair = _with_rules(floats.sigmoid_pair, lambda dx, y, x: (dx * y[0] * y[1], -dx * y[0] * y[1]))
mul = _with_rules(floats.mul, lambda da, y, a, b: da * b, lambda db, y, a, b: a * db)
_mean = _with_rules(
    lambda x, weight: sums.mean(x, weight),
    lambda dx, y, x, weight: (dx * jnp.broadcast_to(weight / weight.sum(), dx.shape)).sum(-1),
    lambda dw, y, x, weight: (jnp.broadcast_to(dw, x.shape) * ((x - y[..., None]) / weight.sum())).sum(-1),
)


def exprel(x: Array) -> Array:
    """(e**x - 1) / x for x <= 0, which is 1 at 0."""
    near = x > -0.5
    # The selects keep each branch's overflow out of the other's derivative.
    series, small = floats.as_float(1 / math.factorial(8)), jnp.where(near, x, 0)
    for k in range(7, 0, -1):
        series = mul(series, small) + np.float32(1 / math.factorial(k))
    return jnp.where(near, series, div(exp(x) - np.float32(1), jnp.where(near, 1, x)))


def mean(x: Array, weight: Array, axis: Axis = None) -> Array:
    """As in `sums`. Only training runs on several devices, and it has no derivatives."""
    return _mean(x, weight) if axis is None else sums.mean(x, weight, axis)


def weighted_quantiles(
    values: Array, weight: Array, group: Array, groups: int, levels: Sequence[float], axis: Axis = None
) -> Array:
    """As in `selection`. A quantile moves with the values on either side of it, and not with the weights."""

    @jax.custom_jvp
    def quantiles(values: Array, weight: Array, group: Array) -> Array:
        return selection.weighted_quantiles(values, weight, group, groups, levels, axis)

    def follow(tangent: Array, result: Array, values: Array, group: Array, counts: Array) -> Array:
        def nearest_below(gap: Array) -> Array:
            gap = jnp.where(counts & (gap <= 0), gap, -np.float32("inf"))
            chosen = floats.as_float(counts & (gap == jax.ops.segment_max(gap, group, groups)[group]))
            return chosen / jnp.maximum(jax.ops.segment_sum(chosen, group, groups), 1)[group]

        gap = lax.stop_gradient(floats.flush(values) - result[group])
        return jax.ops.segment_sum(tangent * ((nearest_below(gap) + nearest_below(-gap)) / 2), group, groups)

    @quantiles.defjvp
    def _(primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        (values, weight, group), result = primals, quantiles(*primals)
        return result, jax.vmap(follow, (0, 0, 0, 0, None))(tangents[0], result, values, group, weight > 0)

    return quantiles(values, weight, group)
