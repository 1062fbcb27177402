"""The built-in objectives that treat each row alone, with LightGBM's formulas."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import collectives, floats, keys
from hessboost_jax._objectives import smooth
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._objectives.smooth import div, exp, flush, log, mul, sigmoid_pair, weighted_quantiles
from hessboost_jax._objectives.task import LogLink, ResolvedObjective, offsets, row_weights
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper

Pair = tuple[Array, Array]
_LEAST = np.float32(1e-15)
"""The floor of a mean whose logarithm is a starting margin."""
_OFFSET_STEPS = 30
_HALF_ULP = 2.0**-24
_LEAST_RATE = np.float32(2.0**-8)


def _head(config: Config, shape: tuple[int, ...], link: str = "identity", *, several: bool = True) -> OutputSpec:
    """The head for labels of this shape: one output for each of their columns."""
    if len(shape) > (2 if several else 1):
        wanted = "[rows] or [rows, outputs]" if several else "[rows]"
        raise ValueError(f"y must have shape {wanted} for objective={config.objective!r}; got {shape}.")
    return OutputSpec(str(config.objective), shape[1] if len(shape) == 2 else 1, len(shape) == 1, link, config.sigmoid)


def _mean(head: OutputSpec, values: Array, data: Dataset) -> Array:
    return smooth.mean(head.by_output(values), row_weights(data), data.axis)


def _residuals(head: OutputSpec, data: Dataset) -> Array:
    y, offset = flush(data.y), offsets(head, data)
    y = y if head.flat else jnp.broadcast_to(y.reshape(len(y), -1), head.shape(len(y)))
    return y if offset is None else flush(y - flush(offset))


def _on_residual(
    head: OutputSpec, slope: Callable[[Array, Array, Hyper], Array], metric: str, levels: Any = None
) -> ResolvedObjective:
    """An objective whose gradient is `slope(margin - label, label, hyper)` and whose Hessian is taken as 1."""

    def gradients(margin: Array, data: Dataset, hyper: Hyper) -> Pair:
        y = flush(data.y if data.y.ndim == margin.ndim else data.y[:, None])
        return slope(margin - y, y, hyper), jnp.ones_like(margin)

    def start(data: Dataset) -> Array:
        if levels is None:
            return _mean(head, _residuals(head, data), data)
        everyone = jnp.zeros((head.outputs, data.num_rows), jnp.int32)
        residuals = head.by_output(_residuals(head, data))
        return weighted_quantiles(residuals, data.row_weights, everyone, 1, levels, data.axis)[:, 0]

    return ResolvedObjective(head, gradients, start, metric, constant_hessian=True, leaf_quantiles=levels)


def regression(config: Config, shape: tuple[int, ...]) -> ResolvedObjective:
    return _on_residual(_head(config, shape), lambda error, *_: error, "rmse")


def regression_l1(config: Config, shape: tuple[int, ...]) -> ResolvedObjective:
    head = _head(config, shape)
    return _on_residual(head, lambda error, *_: jnp.sign(flush(error)), "mae", (0.5,) * head.outputs)


def huber(config: Config, shape: tuple[int, ...]) -> ResolvedObjective:
    return _on_residual(
        _head(config, shape), lambda error, _, hyper: jnp.clip(error, -hyper.huber_delta, hyper.huber_delta), "huber"
    )


def quantile(config: Config, shape: tuple[int, ...]) -> ResolvedObjective:
    _head(config, shape, several=False)
    levels = np.asarray(config.quantiles)
    head = OutputSpec("quantile", levels.size, levels.ndim == 0, quantiles=tuple(levels.ravel().tolist()))
    above, below = (np.float32(value).reshape(head.shape(1)) for value in (1 - levels, -levels))

    def slope(error: Array, y: Array, hyper: Hyper) -> Array:
        # A row at its label needs a slope of its own, or no split would part it from those on one side. A margin that
        # nears a label by shrunken steps has arrived once the next step would be lost in rounding.
        step = mul(jnp.abs(error), jnp.maximum(hyper.learning_rate, _LEAST_RATE))
        return jnp.where(step <= mul(jnp.abs(y), _HALF_ULP), 0, jnp.where(error > 0, above, below))

    return _on_residual(head, slope, "quantile", head.quantiles)


def _log_link(
    config: Config,
    shape: tuple[int, ...],
    terms: Callable[[Array, Array, Hyper], Pair],
    family: Callable[[Hyper], LogLink],
    **rule: Any,
) -> ResolvedObjective:
    head = _head(config, shape, "exp")

    def start(data: Dataset) -> Array:
        mean, offset = jnp.maximum(_mean(head, flush(data.y), data), _LEAST), offsets(head, data)
        if offset is None:
            return log(mean)
        top = jnp.max(jnp.where(data.row_weights[None] > 0, head.by_output(flush(offset)), -np.inf), 1)
        if data.axis is not None:
            top = keys.from_keys(collectives.pmax(keys.to_keys(top), data.axis))
        exposure = smooth.mean(exp(head.by_output(flush(offset)) - top[:, None]), row_weights(data), data.axis)
        return flush(log(div(mean, exposure)) - top)

    def gradients(margin: Array, data: Dataset, hyper: Hyper) -> Pair:
        return terms(margin, flush(data.y), hyper)

    return ResolvedObjective(head, gradients, start, head.objective, log_link=family, **rule)


def poisson(config: Config, shape: tuple[int, ...]) -> ResolvedObjective:
    def terms(margin: Array, y: Array, hyper: Hyper) -> Pair:
        mean = exp(margin)
        return mean - y, mul(mean, exp(hyper.poisson_max_delta_step))

    def family(hyper: Hyper) -> LogLink:
        return LogLink(jnp.float32(1), exp(hyper.poisson_max_delta_step))

    return _log_link(config, shape, terms, family, label_rule="at least 0", good_labels=lambda y: y > -floats.TINY)


def gamma(config: Config, shape: tuple[int, ...]) -> ResolvedObjective:
    def terms(margin: Array, y: Array, _: Hyper) -> Pair:
        ratio = mul(y, exp(-margin))
        return np.float32(1) - ratio, ratio

    def family(_: Hyper) -> LogLink:
        return LogLink(jnp.float32(2), jnp.float32(1))

    return _log_link(config, shape, terms, family, label_rule="above 0", good_labels=lambda y: y >= floats.TINY)


def tweedie(config: Config, shape: tuple[int, ...]) -> ResolvedObjective:
    def terms(margin: Array, y: Array, hyper: Hyper) -> Pair:
        low, high = (flush(np.float32(k) - hyper.tweedie_variance_power) for k in (1, 2))
        observed, expected = mul(y, exp(mul(low, margin))), exp(mul(high, margin))
        return expected - observed, mul(high, expected) - mul(low, observed)

    def family(hyper: Hyper) -> LogLink:
        return LogLink(hyper.tweedie_variance_power, jnp.float32(1))

    return _log_link(config, shape, terms, family, label_rule="at least 0", good_labels=lambda y: y > -floats.TINY)


def _match_means(head: OutputSpec, data: Dataset, target: Array, centre: Callable[[Array], Array]) -> Array:
    """The constant margin at which, given the offset, the predictions average `target`.

    `centre` maps mean predictions to margins. Each step moves by the gap between the wanted and the current means.
    """
    offset = offsets(head, data)
    if offset is None:
        return centre(target)

    def step(_: Array, start: Array) -> Array:
        predicted = head.apply_link(portable.add(offset, start.reshape(head.shape(1))))
        return flush(start + flush(centre(target) - centre(_mean(head, predicted, data))))

    return lax.fori_loop(0, _OFFSET_STEPS, step, jnp.zeros_like(target))


def _logistic(config: Config, shape: tuple[int, ...], metric: str, **rule: Any) -> ResolvedObjective:
    head = _head(config, shape, "sigmoid")

    def gradients(margin: Array, data: Dataset, hyper: Hyper) -> Pair:
        y, (p, q) = flush(data.y), sigmoid_pair(mul(margin, head.slope))
        grad, hess = mul(p, np.float32(1) - y) - mul(q, y), mul(p, q)
        if head.objective != "binary":
            return grad, hess
        factor = mul(jnp.where(y > 0, hyper.scale_pos_weight, 1), head.slope)
        return mul(grad, factor), mul(hess, mul(factor, head.slope))

    def logit(mean: Array) -> Array:
        return div(log(div(jnp.maximum(mean, _LEAST), jnp.maximum(np.float32(1) - mean, _LEAST))), head.slope)

    return ResolvedObjective(
        head, gradients, lambda data: _match_means(head, data, _mean(head, flush(data.y), data), logit), metric, **rule
    )


def binary(config: Config, shape: tuple[int, ...]) -> ResolvedObjective:
    return _logistic(config, shape, "logloss", label_rule="0 or 1", good_labels=lambda y: (y == 0) | (y == 1))


def cross_entropy(config: Config, shape: tuple[int, ...]) -> ResolvedObjective:
    return _logistic(config, shape, "logloss", label_rule="from 0 to 1", good_labels=lambda y: (y >= 0) & (y <= 1))


def multiclass(config: Config, shape: tuple[int, ...]) -> ResolvedObjective:
    _head(config, shape, several=False)
    classes = config.num_classes
    if classes is None:
        raise ValueError("objective='multiclass' needs num_classes in the Config; only fit infers it.")
    head = OutputSpec("multiclass", classes, False, "softmax")

    def one_hot(data: Dataset) -> Array:
        return (data.y.astype(jnp.int32)[:, None] == jnp.arange(classes, dtype=jnp.int32)[None]).astype(jnp.float32)

    def gradients(margin: Array, data: Dataset, _: Hyper) -> Pair:
        p = portable.softmax(margin)
        return p - one_hot(data), mul(mul(p, np.float32(1) - p), classes / (classes - 1))

    def start(data: Dataset) -> Array:
        shares = _mean(head, one_hot(data), data)
        return _match_means(head, data, shares, lambda mean: log(jnp.maximum(mean, _LEAST)))

    rule = f"a whole number from 0 to {classes - 1}"
    return ResolvedObjective(
        head, gradients, start, "logloss", rule, lambda y: (y >= 0) & (y < classes) & (y // 1 == y)
    )
