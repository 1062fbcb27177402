"""Cox's partial likelihood, with Breslow's rule for tied times. Labels are [rows, 2]: a time, and 1 for an event.

The *risk set* of an event is the rows whose time is not earlier. With u = exp(margin), let S be its sum of weight * u.
Over the events up to a row's time, let A be the sum of weight / S, and B that of weight / S**2. The row's gradient is
then u A - event, and its Hessian u A - weight u**2 B.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import floats, keys, sums
from hessboost_jax._objectives import ranks
from hessboost_jax._objectives.families import Pair
from hessboost_jax._objectives.formula import ScoredRows
from hessboost_jax._objectives.resolved import row_weights
from hessboost_jax._objectives.smooth import div, exp, flush, log, mul
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._sharding.part import all_rows, own_rows
from pallas_kernels.runtime.metal import set_at

_MOST, _LEAST, _LEAST_SUM = (np.float32(2.0**power) for power in (30, -40, -50))
"""The range of u, and the floor of S, in which their squares and the sums of 1 / S**2 fit float32."""


class _RiskSets(NamedTuple):
    """The rows from the latest time to the earliest, and then those of weight 0.

    Attributes:
        order: Each place's row.
        first: The first place with the same time.
        weight: Scaled to below 1.
        hazard: u, scaled to at most `_MOST`.
        total: S, from those two.
        log_unit: What the scaling took from log(S).
    """

    order: Array
    first: Array
    event: Array
    weight: Array
    hazard: Array
    total: Array
    log_unit: Array


def _running_sums(x: Array, *, reverse: bool = False) -> Array:
    """Cumulative sums over the last axis, by doubling. Each is a tree that starts at its own place and ends in zeros,
    so its bits do not depend on padding. Integers would not do, as a late risk set can be far below their grain.
    """
    size = x.shape[-1]

    def double(level: Array, x: Array) -> Array:
        step = np.int32(1) << level.astype(jnp.int32)
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size) if reverse else (size, 0)])
        return x + lax.dynamic_slice_in_dim(padded, step if reverse else size - step, size, -1)

    return lax.fori_loop(0, (size - 1).bit_length(), double, x)


def _risk_sets(margin: Array, y: Array, weight: Array) -> _RiskSets:
    time, order = ranks.sort_rows(ranks.falling(lax.stop_gradient(y[:, 0]), weight > 0))
    first, last = ranks.tie_ends(time)
    weight = weight[order]
    margin, event = (jnp.where(weight > 0, flush(each)[order], 0) for each in (margin, y[:, 1]))
    top = lax.stop_gradient(keys.from_keys(jnp.max(jnp.where(weight > 0, keys.to_keys(margin), keys.MISSING))))
    unit = floats.power_of_two(jnp.max(floats.exponent(weight)) + 1)
    weight = div(weight, unit)
    hazard = jnp.maximum(mul(exp(jnp.where(weight > 0, margin - top, 0)), _MOST), _LEAST)
    total = jnp.maximum(_running_sums(mul(weight, hazard))[last], _LEAST_SUM)
    return _RiskSets(order, first, event, weight, hazard, total, flush(top + log(unit)))


def gradients(margin: Array, data: Dataset, _: Hyper) -> Pair:
    """Each row's gradient and Hessian. On shards, every device works through all the rows."""
    sets = _risk_sets(*all_rows(data, (margin, data.y, row_weights(data))))
    share = div(mul(sets.event, sets.weight), sets.total)
    a, b = _running_sums(jnp.stack([share, div(share, sets.total)]), reverse=True)[:, sets.first]
    expected = mul(sets.hazard, a)
    hess = jnp.maximum(expected - mul(mul(sets.hazard, b), mul(sets.hazard, sets.weight)), 0)
    place = set_at(jnp.zeros_like(sets.order), jnp.arange(len(hess), dtype=jnp.int32), sets.order)
    pair = (jnp.where(sets.weight > 0, each, 0)[place] for each in (expected - sets.event, hess))
    return own_rows(data, tuple(pair))


def negative_log_likelihood(rows: ScoredRows, _: Hyper) -> Array:
    """The weighted mean of log(S) - margin over the events."""
    sets = _risk_sets(rows.margin, rows.y, rows.weight)
    terms = log(mul(sets.total, 1 / _MOST)) + flush(sets.log_unit - rows.margin[sets.order])
    return sums.mean(terms, mul(sets.event, sets.weight))
