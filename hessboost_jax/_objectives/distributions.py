"""A normal distribution of the label, or of its logarithm, by Fisher scoring. The margins are the mean and log(sd).

With z = (label - mean) / sd, the gradients are (-z / sd, 1 - z**2) and the Fisher information is (1 / sd**2, 2). The
mean's terms have the labels' units, in which a penalty of 1 may be nothing or stop all learning. So its trees are grown
in units of the labels' own sd. That changes no unpenalised step and no gain.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import collectives, floats
from hessboost_jax._objectives import smooth
from hessboost_jax._objectives.families import Pair
from hessboost_jax._objectives.formula import ScoredRows
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._objectives.noise import HALF_LOG_2PI
from hessboost_jax._objectives.resolved import LeafMap, ResolvedObjective, offsets, row_weights
from hessboost_jax._objectives.smooth import div, exp, flush, log, log1p, mul
from hessboost_jax._settings.hyper import Hyper

_ONE = np.float32(1)
_HALF_ULP = 2.0**-24
_LEAST_ERROR = np.float32(2.0**-60)
_FAR = np.float32(2.0**30)
"""The bound of z, and of the ratio of the labels' sd to a row's, so that their products are finite."""


def _target(head: OutputSpec, y: Array) -> Array:
    return log(y) if head.link == "lognormal" else flush(y)


def _size(error: Array, target: Array) -> Array:
    """|error|, but no less than the label's rounding. Else the sd of rows that are fitted exactly would fall to 0."""
    return jnp.maximum(jnp.abs(error), jnp.maximum(mul(jnp.abs(target), _HALF_ULP), _LEAST_ERROR))


def _best_constant(head: OutputSpec, data: Dataset, factor: Array | None = None) -> tuple[Array, Array]:
    """The mean and log(sd) of the labels less the mean's offset. Each row's error is multiplied by `factor`."""
    target, weight, offset = _target(head, data.y), row_weights(data), offsets(head, data)
    residual = target if offset is None else flush(target - flush(offset[:, 0]))
    factor = jnp.ones_like(target) if factor is None else jnp.where(weight > 0, factor, 1)
    mean = smooth.mean(residual, mul(weight, mul(factor, factor)), data.axis)
    size = mul(_size(flush(residual - mean), target), factor)
    # Sizes are scaled first, so that no square leaves the range of float32.
    top = floats.power_of_two(collectives.pmax(jnp.max(floats.exponent(jnp.where(weight > 0, size, 0))), data.axis))
    size = jnp.minimum(div(size, top), _FAR)
    return mean, flush(mul(log(smooth.mean(mul(size, size), weight, data.axis)), 0.5) + log(top))


def normal(head: OutputSpec) -> ResolvedObjective:
    """The objective for a head with the "normal" or the "lognormal" link."""

    def gradients(margin: Array, data: Dataset, _: Hyper) -> Pair:
        (mean, log_sd), target = flush(margin).T, _target(head, data.y)
        error, per_sd = flush(mean - target), exp(-log_sd)
        ratio = jnp.minimum(exp(_best_constant(head, data)[1] - log_sd), _FAR)
        z, size = (jnp.clip(mul(each, per_sd), -_FAR, _FAR) for each in (error, _size(error, target)))
        grad = jnp.stack([mul(z, ratio), _ONE - mul(size, size)], 1)
        return grad, jnp.stack([mul(ratio, ratio), jnp.full_like(ratio, 2)], 1)

    def leaf_map(data: Dataset) -> LeafMap:
        unit = exp(_best_constant(head, data)[1])

        def to_margins(steps: Array, learning_rate: Array) -> Array:
            of_mean, of_sd = steps
            # The step of log(sd) is (mean(z**2) - 1) / 2, but the leaf's loss is least after log(mean(z**2)) / 2. One
            # outlier would send the sd so far past that, that hundreds of rounds could not bring it back.
            best = mul(log1p(mul(jnp.maximum(of_sd, 0), 2)), 0.5)
            passes = mul(of_sd, learning_rate) > best
            of_sd = jnp.where(passes, div(best, jnp.where(passes, learning_rate, 1)), of_sd)
            return jnp.stack([mul(of_mean, unit), of_sd])

        return to_margins

    def start(data: Dataset) -> Array:
        if (offset := offsets(head, data)) is None:
            return jnp.stack(_best_constant(head, data))
        typical = smooth.mean(flush(offset[:, 1]), row_weights(data), data.axis)
        mean, log_sd = _best_constant(head, data, jnp.minimum(exp(typical - flush(offset[:, 1])), _FAR))
        return jnp.stack([mean, log_sd - typical])

    return ResolvedObjective(head, gradients, start, leaf_map=leaf_map)


def negative_log_likelihood(rows: ScoredRows, _: Hyper) -> Array:
    """[1, rows], of the label itself, so that the two distributions can be compared."""
    (mean, log_sd), target = rows.margin.T, _target(rows.head, rows.y)
    z = mul(target - mean, exp(-log_sd))
    loss = flush(mul(mul(z, z), 0.5) + log_sd) + HALF_LOG_2PI
    return (flush(loss) + target if rows.head.link == "lognormal" else loss)[None]
