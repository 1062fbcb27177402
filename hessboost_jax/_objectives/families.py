"""What several built-in objectives share: losses of the residual, of a log link and of a logistic link."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import collectives, keys
from hessboost_jax._objectives import smooth
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._objectives.resolved import LogLink, ResolvedObjective, offsets, row_weights
from hessboost_jax._objectives.smooth import div, exp, flush, log, mul, sigmoid_pair, weighted_quantiles
from hessboost_jax._settings.hyper import Hyper

Pair = tuple[Array, Array]
"""Gradients and Hessians."""
LEAST_MEAN = np.float32(1e-15)
"""The floor of a mean whose logarithm is a starting margin."""
START_STEPS = 30
"""Iterations for a starting margin that has no closed form."""


def mean(head: OutputSpec, values: Array, data: Dataset) -> Array:
    """float32[outputs], the weighted mean of `values`, which have the shape of the margins."""
    return smooth.mean(head.by_output(values), row_weights(data), data.axis)


def residuals(head: OutputSpec, data: Dataset) -> Array:
    """The labels less the offset, in the shape of the margins."""
    y, offset = flush(data.y), offsets(head, data)
    y = y if head.flat else jnp.broadcast_to(y.reshape(len(y), -1), head.shape(len(y)))
    return y if offset is None else flush(y - flush(offset))


def labels_like(margin: Array, data: Dataset) -> Array:
    """The labels, with as many axes as `margin`."""
    return flush(data.y if data.y.ndim == margin.ndim else data.y[:, None])


def on_residual(
    head: OutputSpec,
    slope: Callable[[Array, Array, Hyper], Array],
    leaf_quantiles: Any = None,
    quantile_weights: Callable[[Dataset], Array | None] = lambda _: None,
) -> ResolvedObjective:
    """An objective whose gradient is `slope(margin - label, label, hyper)` and whose Hessian is taken as 1.

    It starts from the residuals' mean, or from the same quantiles of them as its leaves take.
    """

    def gradients(margin: Array, data: Dataset, hyper: Hyper) -> Pair:
        y = labels_like(margin, data)
        return slope(margin - y, y, hyper), jnp.ones_like(margin)

    def start(data: Dataset) -> Array:
        if leaf_quantiles is None:
            return mean(head, residuals(head, data), data)
        one_group = jnp.zeros((head.outputs, data.num_rows), jnp.int32)
        values = head.by_output(residuals(head, data))
        weight = data.row_weights if (factor := quantile_weights(data)) is None else mul(data.row_weights, factor)
        return weighted_quantiles(values, weight, one_group, 1, leaf_quantiles, data.axis)[:, 0]

    return ResolvedObjective(
        head, gradients, start, constant_hessian=True, leaf_quantiles=leaf_quantiles, quantile_weights=quantile_weights
    )


def on_log_link(
    head: OutputSpec, terms: Callable[[Array, Array, Hyper], Pair], family: Callable[[Hyper], LogLink]
) -> ResolvedObjective:
    """An objective on the logarithm of the mean, whose gradients and Hessians are `terms(margin, label, hyper)`."""

    def start(data: Dataset) -> Array:
        average, offset = jnp.maximum(mean(head, flush(data.y), data), LEAST_MEAN), offsets(head, data)
        if offset is None:
            return log(average)
        # The largest offset is taken out before exp, as in log-sum-exp, so that the exposure cannot overflow.
        top = jnp.max(jnp.where(data.row_weights[None] > 0, head.by_output(flush(offset)), -np.inf), 1)
        if data.axis is not None:
            top = keys.from_keys(collectives.pmax(keys.to_keys(top), data.axis))
        exposure = smooth.mean(exp(head.by_output(flush(offset)) - top[:, None]), row_weights(data), data.axis)
        return flush(log(div(average, exposure)) - top)

    def gradients(margin: Array, data: Dataset, hyper: Hyper) -> Pair:
        return terms(margin, flush(data.y), hyper)

    return ResolvedObjective(head, gradients, start, log_link=family)


def match_means(head: OutputSpec, data: Dataset, target: Array, inverse_link: Callable[[Array], Array]) -> Array:
    """The constant margin at which, given the offset, the predictions average `target`.

    `inverse_link` maps mean predictions to margins. Each step moves by the gap between the wanted and current means.
    """
    offset = offsets(head, data)
    if offset is None:
        return inverse_link(target)

    def step(_: Array, start: Array) -> Array:
        predicted = head.apply_link(portable.add(offset, start.reshape(head.shape(1))))
        return flush(start + flush(inverse_link(target) - inverse_link(mean(head, predicted, data))))

    return lax.fori_loop(0, START_STEPS, step, jnp.zeros_like(target))


def logistic(head: OutputSpec, *, scaled: bool) -> ResolvedObjective:
    """The log loss. If `scaled`, it takes in the sigmoid's slope and `scale_pos_weight`."""

    def gradients(margin: Array, data: Dataset, hyper: Hyper) -> Pair:
        # q is 1 - p, computed apart so that a confident row's gradient keeps its digits.
        y, (p, q) = flush(data.y), sigmoid_pair(mul(margin, head.slope))
        grad, hess = mul(p, np.float32(1) - y) - mul(q, y), mul(p, q)
        if not scaled:
            return grad, hess
        factor = mul(jnp.where(y > 0, hyper.scale_pos_weight, 1), head.slope)
        return mul(grad, factor), mul(hess, mul(factor, head.slope))

    def logit(p: Array) -> Array:
        return div(log(div(jnp.maximum(p, LEAST_MEAN), jnp.maximum(np.float32(1) - p, LEAST_MEAN))), head.slope)

    return ResolvedObjective(
        head, gradients, lambda data: match_means(head, data, mean(head, flush(data.y), data), logit)
    )
