"""What each built-in metric reads from a model's outputs, and which objectives and labels it suits."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax import portable
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import collectives, floats, sums
from hessboost_jax._numerics.floats import flush, mul
from hessboost_jax._objectives import concordance, labels, ranks, scores
from hessboost_jax._objectives.builtin import DEFINITIONS, names_where
from hessboost_jax._objectives.formula import Formula, ScoredRows, by_output, mean_of
from hessboost_jax._objectives.links import DISTRIBUTIONS
from hessboost_jax._objectives.resolved import ResolvedObjective
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper

_ONE = np.float32(1)
_LIKELIHOODS = names_where(lambda each: each.kind in ("distribution", "survival"))
_AREAS = {"auc": scores.auc, "average_precision": scores.average_precision}


def formula(
    name: str, kind: str, number: float | None, objective: ResolvedObjective, config: Config, data: Dataset
) -> Formula:
    """The built-in metric `kind`@`number`, which the user called `name`; or an error that says why it does not suit."""
    head = objective.head

    def refuse(reason: str) -> ValueError:
        return ValueError(f"Metric {name!r} does not suit objective={head.objective!r} on this data set: {reason}.")

    if not isinstance(data.y, jax.Array | np.ndarray):
        raise refuse("y is a pytree, and a built-in metric needs one array. Use 'loss' or a Metric")
    if kind == "nll" or kind in _LIKELIHOODS:
        wanted = _LIKELIHOODS if kind == "nll" else (kind,)
        if head.objective not in wanted:
            raise refuse(f"it is the likelihood of objective={' or '.join(map(repr, wanted))}")
        return _REGRESSION[head.objective]
    if objective.survival is not None:
        if kind != "concordance":
            raise refuse(f"the labels are censored times. Use {objective.metric!r} or 'concordance'")
        return _concordance(objective.survival)
    if kind == "concordance":
        raise refuse("it needs the labels of objective='cox' or 'aft'")
    predicted = jax.eval_shape(head.apply_link, jax.ShapeDtypeStruct(head.shape(data.num_rows), jnp.float32))
    if getattr(predicted, "shape", ())[:1] != (data.num_rows,):
        raise refuse("the link must return one array, with rows first. Use 'loss' or a Metric")
    outputs, label_columns = predicted.size // data.num_rows, data.y.size // data.num_rows
    if head.link in DISTRIBUTIONS:
        outputs = 1  # Its mean.
    takes_quantiles = kind in DEFINITIONS and DEFINITIONS[kind].has_quantiles
    per_class = head.link == "softmax" or head.objective == "custom"
    if kind in ("logloss", "error", *_AREAS) and per_class and outputs > label_columns == 1:
        if kind == "error" or head.link != "identity":
            return _for_classes(kind, outputs)
    elif outputs != label_columns and not (takes_quantiles and kind == head.objective):
        raise refuse(f"predictions have shape {predicted.shape} and y has shape {data.y.shape}")
    if kind in ("ndcg", "map"):
        if data.queries is None or outputs > 1:
            raise refuse("it needs group, one query id per row, and one output")
        cutoff, gains = int(number or sums.MAX_ROWS), ranks.label_gains(config)
        if kind == "map":
            return _of_queries(functools.partial(ranks.mean_average_precision, cutoff=cutoff), labels.NON_NEGATIVE)
        return _of_queries(functools.partial(ranks.ndcg, gains=gains, cutoff=cutoff), ranks.grade_rule(gains))
    if kind in _AREAS and outputs == label_columns:
        return _area(kind, lambda y: y.reshape(len(y), -1).T, labels.PROBABILITY)
    if kind in ("logloss", "error", *_AREAS):
        if head.link not in ("sigmoid", "custom"):
            raise refuse("it needs probabilities, from a classifier or an Objective with a link")
        return mean_of(_binary_logloss if kind == "logloss" else _binary_error, labels.PROBABILITY)
    if takes_quantiles and kind != head.objective:
        raise refuse(f"it takes its levels from objective={kind!r}")
    return _tweedie_loss(number) if kind == "tweedie-nloglik" else _REGRESSION[kind]


def _binary_logloss(rows: ScoredRows, _: Hyper) -> Array:
    y = rows.labels
    if rows.head.link == "sigmoid":
        return scores.logistic_loss(mul(by_output(rows.margin), rows.head.slope), y)
    p = rows.predictions
    return mul(y, scores.surprise(p)) + mul(_ONE - y, scores.surprise(_ONE - p))


def _binary_error(rows: ScoredRows, _: Hyper) -> Array:
    order, threshold = rows.order, 0 if rows.head.link == "sigmoid" else 0.5
    wrong = jnp.where(
        order == threshold, np.float32(0.5), jnp.where(order > threshold, _ONE - rows.labels, rows.labels)
    )
    return jnp.where(jnp.isnan(order), order, wrong)


def _area(kind: str, positives: Callable[[Any], Any], rule: labels.LabelRule) -> Formula:
    """One of `_AREAS`. `positives` maps labels to [outputs, rows], the share of each row that is positive."""

    def score(rows: ScoredRows, _: Hyper) -> Array:
        order = rows.order
        value = _AREAS[kind](order, floats.as_float(positives(rows.y)), rows.weight, rows.axis)
        return jnp.where(collectives.pany(jnp.any(jnp.isnan(order)), rows.axis), np.float32("nan"), value)

    def lacks(y: np.ndarray) -> str:
        shares = positives(y)
        for side, absent in (("positive", shares.max(1) == 0), ("negative", (shares.min(1) == 1) & (kind == "auc"))):
            if absent.any():
                return f"there is no {side} row{f' for output {absent.argmax()}' if len(shares) > 1 else ''}"
        return ""

    return Formula(score, rule, lacks)


def _for_classes(kind: str, classes: int) -> Formula:
    numbers = np.arange(classes, dtype=np.float32)[:, None]

    def of_label(values: Array, rows: ScoredRows) -> Array:
        return jnp.take_along_axis(values, rows.labels.astype(jnp.int32), 0, mode="clip")

    def logloss(rows: ScoredRows, _: Hyper) -> Array:
        if rows.head.link == "custom":
            return scores.surprise(of_label(rows.predictions, rows))
        shifted = flush(rows.margin - jnp.max(rows.margin, 1, keepdims=True))
        return portable.logsumexp(shifted)[None] - of_label(shifted.T, rows)

    def error(rows: ScoredRows, _: Hyper) -> Array:
        values = rows.predictions if rows.head.link == "custom" else by_output(rows.margin)
        # Classes that tie for the top are equally likely to be chosen, whatever their numbers.
        top = values == jnp.max(values, 0, keepdims=True)
        tied, right = (each.sum(0, jnp.int32, keepdims=True) for each in (top, top & (numbers == rows.labels)))
        return jnp.where(jnp.isnan(values).any(0, keepdims=True), np.nan, floats.div(tied - right, tied))

    rule = labels.classes(classes)
    if kind in _AREAS:
        return _area(kind, lambda y: y.reshape(1, -1) == numbers, rule)
    return mean_of(logloss if kind == "logloss" else error, rule)


def _of_queries(mean: Callable[..., Array], rule: labels.LabelRule) -> Formula:
    def score(rows: ScoredRows, _: Hyper) -> Array:
        order = rows.order[0]
        value = mean(rows.queries, score=order, y=rows.labels[0], weight=rows.weight, axis=rows.axis)
        return jnp.where(collectives.pany(jnp.any(jnp.isnan(order)), rows.axis), np.float32("nan"), value)

    return Formula(score, rule)


def _concordance(survival: labels.Survival) -> Formula:
    def score(rows: ScoredRows, _: Hyper) -> Array:
        # The margin of "aft" is the logarithm of a time, and that of "cox" of a hazard.
        risk = -rows.margin if rows.head.objective == "aft" else rows.margin
        return concordance.index(risk, *survival.bounds(rows.y), rows.weight)

    return Formula(score, survival.rule, lambda y: concordance.lacks(*survival.bounds(y)), needs_all_rows=True)


def _rmsle(rows: ScoredRows, _: Hyper) -> Array:
    errors = floats.log1p(jnp.maximum(rows.predictions, scores.NEAR_MINUS_ONE)) - floats.log1p(rows.labels)
    return scores.mean_square(flush(errors), rows.weight, rows.axis, root=True)


def _lacks_variance(y: np.ndarray) -> str:
    return "the labels are all the same" if np.any(np.ptp(y, 0) == 0) else ""


def _poisson_loss(rows: ScoredRows, _: Hyper) -> Array:
    # By way of the deviance, as the three terms of the likelihood cancel for large counts.
    return mul(scores.deviance(rows.log_predictions, rows.labels, 1), 0.5) + flush(scores.poisson_floor(rows.labels))


def _gamma_loss(rows: ScoredRows, _: Hyper) -> Array:
    return mul(rows.labels, floats.exp(-rows.log_predictions)) + rows.log_predictions


def _tweedie_loss(power: float | None) -> Formula:
    def terms(rows: ScoredRows, hyper: Hyper) -> Array:
        return scores.tweedie_loss(rows.log_predictions, rows.labels, power or hyper.tweedie_variance_power)

    return mean_of(terms, labels.NON_NEGATIVE)


_REGRESSION = {
    "rmse": Formula(lambda rows, _: scores.mean_square(rows.errors, rows.weight, rows.axis, root=True)),
    "mse": Formula(lambda rows, _: scores.mean_square(rows.errors, rows.weight, rows.axis, root=False)),
    "mae": mean_of(lambda rows, _: jnp.abs(rows.errors)),
    "rmsle": Formula(_rmsle, labels.ABOVE_MINUS_ONE),
    "r2": Formula(lambda rows, _: scores.r2(rows.errors, rows.labels, rows.weight, rows.axis), lacks=_lacks_variance),
    "poisson-nloglik": mean_of(_poisson_loss, labels.NON_NEGATIVE),
    "gamma-nloglik": mean_of(_gamma_loss, labels.POSITIVE),
    **{name: each.metric for name, each in DEFINITIONS.items() if isinstance(each.metric, Formula)},
}
