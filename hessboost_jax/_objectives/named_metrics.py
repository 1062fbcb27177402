"""What each built-in metric reads from a model's outputs, and which objectives and labels it suits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax import portable
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import collectives, floats
from hessboost_jax._numerics.floats import flush, mul
from hessboost_jax._objectives import labels, ranks, scores
from hessboost_jax._objectives.builtin import DEFINITIONS
from hessboost_jax._objectives.formula import Formula, ScoredRows, by_output, mean_of
from hessboost_jax._objectives.links import DISTRIBUTIONS, OutputSpec
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper

_ONE = np.float32(1)


def formula(name: str, kind: str, cutoff: int, head: OutputSpec, config: Config, data: Dataset) -> Formula:
    """The built-in metric `kind`, which the user called `name`; or an error that says why it does not suit."""

    def refuse(reason: str) -> ValueError:
        return ValueError(f"Metric {name!r} does not suit objective={head.objective!r} on this data set: {reason}.")

    if not isinstance(data.y, jax.Array | np.ndarray):
        raise refuse("y is a pytree, and a built-in metric needs one array. Use 'loss' or a Metric")
    predicted = jax.eval_shape(head.apply_link, jax.ShapeDtypeStruct(head.shape(data.num_rows), jnp.float32))
    if getattr(predicted, "shape", ())[:1] != (data.num_rows,):
        raise refuse("the link must return one array, with rows first. Use 'loss' or a Metric")
    outputs, label_columns = predicted.size // data.num_rows, data.y.size // data.num_rows
    if head.link in DISTRIBUTIONS:
        outputs = 1  # Its mean.
    if kind in DISTRIBUTIONS and kind != head.link:
        raise refuse(f"it is the likelihood of objective={kind!r}")
    takes_quantiles = kind in DEFINITIONS and DEFINITIONS[kind].has_quantiles
    per_class = head.link == "softmax" or head.objective == "custom"
    if kind in ("logloss", "error", "auc") and per_class and outputs > label_columns == 1:
        if kind == "error" or head.link != "identity":
            return _for_classes(kind, outputs)
    elif outputs != label_columns and not (takes_quantiles and kind == head.objective):
        raise refuse(f"predictions have shape {predicted.shape} and y has shape {data.y.shape}")
    if kind == "ndcg":
        if data.queries is None or outputs > 1:
            raise refuse("it needs group, one query id per row, and one output")
        return _ndcg(ranks.label_gains(config), cutoff)
    if kind == "auc" and outputs == label_columns:
        return _auc(lambda y: y.reshape(len(y), -1).T, labels.PROBABILITY)
    if kind in ("logloss", "error", "auc"):
        if head.link not in ("sigmoid", "custom"):
            raise refuse("it needs probabilities, from a classifier or an Objective with a link")
        return mean_of(_binary_logloss if kind == "logloss" else _binary_error, labels.PROBABILITY)
    if takes_quantiles and kind != head.objective:
        raise refuse(f"it takes its levels from objective={kind!r}")
    return _REGRESSION[kind]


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


def _auc(positives: Callable[[Any], Any], rule: labels.LabelRule) -> Formula:
    """`positives` maps labels to [outputs, rows], the share of each row that is positive for each output."""

    def score(rows: ScoredRows, _: Hyper) -> Array:
        order = rows.order
        value = scores.auc(order, floats.as_float(positives(rows.y)), rows.weight, rows.axis)
        return jnp.where(collectives.pany(jnp.any(jnp.isnan(order)), rows.axis), np.float32("nan"), value)

    def lacks(y: np.ndarray) -> str:
        shares = positives(y)
        for kind, absent in (("positive", shares.max(1) == 0), ("negative", shares.min(1) == 1)):
            if absent.any():
                return f"there is no {kind} row{f' for output {absent.argmax()}' if len(shares) > 1 else ''}"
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
    if kind == "auc":
        return _auc(lambda y: y.reshape(1, -1) == numbers, rule)
    return mean_of(logloss if kind == "logloss" else error, rule)


def _ndcg(gains: np.ndarray, cutoff: int) -> Formula:
    def score(rows: ScoredRows, _: Hyper) -> Array:
        assert rows.queries is not None
        order = rows.order[0]
        value = ranks.ndcg(rows.queries, gains, cutoff, order, rows.labels[0], rows.weight, rows.axis)
        return jnp.where(collectives.pany(jnp.any(jnp.isnan(order)), rows.axis), np.float32("nan"), value)

    return Formula(score, ranks.grade_rule(gains))


_REGRESSION = {
    "rmse": Formula(lambda rows, _: scores.mean_square(rows.errors, rows.weight, rows.axis, root=True)),
    "mse": Formula(lambda rows, _: scores.mean_square(rows.errors, rows.weight, rows.axis, root=False)),
    "mae": mean_of(lambda rows, _: jnp.abs(rows.errors)),
    **{name: each.metric for name, each in DEFINITIONS.items() if isinstance(each.metric, Formula)},
}
