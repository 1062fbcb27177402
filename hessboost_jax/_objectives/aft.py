"""Accelerated failure time, as in XGBoost: log(time) = margin + scale * noise. Labels are [rows, 2], the time's bounds.

The loss is -log of the chance that the time lies between the bounds, or of its density if they are equal.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import floats
from hessboost_jax._objectives import families
from hessboost_jax._objectives.families import Pair
from hessboost_jax._objectives.formula import ScoredRows
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._objectives.noise import NOISES, Curve, Noise
from hessboost_jax._objectives.resolved import ResolvedObjective, offsets, with_offset
from hessboost_jax._objectives.smooth import div, exp, exprel, flush, log, log1p, mul
from hessboost_jax._settings.hyper import Hyper

_LIMIT, _LEAST_HESSIAN = np.float32(15), np.float32(1e-16)
"""XGBoost's bounds on a row's gradient and Hessian."""
_NARROW = np.float32(2.0**-5)
"""Below this change in z and in log(density), an interval's chance is better taken from the density at its middle than
from the difference of two tails. Either is good to about 1e-4 there."""
_FAR = np.float32(2.0**30)
_LEAST_GAP = np.float32(2.0**-20)


def _select(condition: Array, chosen: Curve, other: Curve) -> Curve:
    return Curve(*(jnp.where(condition, a, b) for a, b in zip(chosen, other, strict=True)))


def _bounds(y: Array) -> tuple[Array, Array]:
    """Whether each bound says anything, and its value; both [2, rows]. The other stands in for one that is open."""
    lower, upper = flush(y).T
    closed = jnp.stack([lower > 0, upper <= floats.HUGE])
    bounds = jnp.where(closed, jnp.stack([lower, upper]), jnp.stack([upper, lower]))
    return closed, jnp.where(closed.any(0)[None], bounds, 1)


def _between(noise: Noise, z: Array, closed: Array) -> Curve:
    """-log P(z[0] < Z < z[1]), as both ends move: the difference of their tails on the side that they are on."""
    mirrored = ~closed[0] | (closed[1] & (z[0] + z[1] < 0))
    tails = noise.tail(jnp.where(mirrored[None], -z[::-1], z), mirrored[None])
    near, far = (Curve(*(part[end] for part in tails)) for end in (0, 1))
    # With gap = log(near tail / far tail), the far end adds -log(1 - exp(-gap)), whose slope in the gap is -odds.
    gap, both = jnp.maximum(flush(far.value - near.value), _LEAST_GAP), closed.all(0)
    kept = jnp.where(both, mul(gap, exprel(-gap)), 1)
    odds, rise = jnp.where(both, div(exp(-gap), kept), 0), flush(far.slope - near.slope)
    slope = near.slope - mul(rise, odds)
    curvature = flush(near.curvature - mul(far.curvature - near.curvature, odds))
    curvature += mul(mul(rise, odds), div(rise, kept))
    return Curve(near.value - log(kept), jnp.where(mirrored, -slope, slope), curvature)


def _loss(noise: Noise, margin: Array, y: Array, scale: Array) -> Curve:
    """Each row's loss, with its derivatives in z = (log(time) - margin) / scale."""
    closed, bounds = _bounds(y)
    logs = log(bounds)
    z = jnp.clip(div(logs - flush(margin)[None], scale), -_FAR, _FAR)
    exact, width = bounds[0] == bounds[1], div(log1p(div(bounds[1] - bounds[0], bounds[0])), scale)
    point = noise.density(mul(z[0] + z[1], 0.5))
    narrow = closed.all(0) & (mul(width, jnp.maximum(jnp.abs(point.slope), 1)) < _NARROW)
    # An exact time has a density in its own units.
    measure = jnp.where(exact, -flush(logs[0] + log(scale)), log(jnp.where(exact, 1, width)))
    loss = _select(narrow, point._replace(value=flush(point.value) - measure), _between(noise, z, closed))
    return jax.tree.map(lambda part: jnp.where(closed.any(0), flush(part), 0), loss)


def aft(head: OutputSpec) -> ResolvedObjective:
    """The objective for the head's distribution."""
    noise = NOISES[head.distribution]

    def derivatives(margin: Array, y: Array, scale: Array) -> Pair:
        _, slope, curvature = _loss(noise, margin, y, scale)
        grad, hess = -div(slope, scale), div(div(curvature, scale), scale)
        return jnp.clip(grad, -_LIMIT, _LIMIT), jnp.clip(hess, _LEAST_HESSIAN, _LIMIT)

    def gradients(margin: Array, data: Dataset, hyper: Hyper) -> Pair:
        return derivatives(margin, data.y, hyper.aft_loss_distribution_scale)

    def start(data: Dataset) -> Array:
        # The scale may be swept or scheduled, so the start is the best constant at scale 1.
        def newton_step(_: Array, start: Array) -> Array:
            margin = with_offset(head, jnp.broadcast_to(start, data.num_rows), data)
            grad, hess = (families.mean(head, each, data) for each in derivatives(margin, data.y, jnp.float32(1)))
            return flush(start - jnp.clip(div(grad, hess), -1, 1))

        logs, offset = log(_bounds(data.y)[1]), offsets(head, data)
        middle = mul(logs[0] + logs[1], 0.5)
        first = families.mean(head, middle if offset is None else middle - flush(offset), data)
        return lax.fori_loop(0, families.START_STEPS, newton_step, first)

    return ResolvedObjective(head, gradients, start)


def negative_log_likelihood(rows: ScoredRows, hyper: Hyper) -> Array:
    """[1, rows]."""
    return _loss(NOISES[rows.head.distribution], rows.margin, rows.y, hyper.aft_loss_distribution_scale).value[None]
