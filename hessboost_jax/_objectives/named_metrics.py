"""What each built-in metric reads from a model's outputs, and which tasks and labels it suits."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax import portable
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.queries import Queries
from hessboost_jax._numerics import collectives, floats, keys
from hessboost_jax._numerics.collectives import Axis
from hessboost_jax._numerics.floats import flush, mul
from hessboost_jax._objectives import ranks, scores
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper

_ONE = np.float32(1)


def _by_output(x: Array) -> Array:
    return flush(x).reshape(len(x), -1).T


@dataclasses.dataclass(frozen=True)
class ScoredRows:
    """What a metric sees. The fields are in the caller's shape, and the properties are [outputs, rows]."""

    head: OutputSpec
    margin: Array
    y: Array
    weight: Array
    queries: Queries | None
    axis: Axis = None

    @property
    def labels(self) -> Array:
        return _by_output(self.y)

    @property
    def predictions(self) -> Array:
        return _by_output(self.head.apply_link(self.margin))

    @property
    def errors(self) -> Array:
        return flush(self.predictions - self.labels)

    @property
    def order(self) -> Array:
        """Values in the order of the predictions, without the ties that rounding in a rising link would add."""
        return self.predictions if self.head.link in ("softmax", "custom") else _by_output(self.margin)


class Formula(NamedTuple):
    """A built-in metric for one task.

    Attributes:
        score: `(rows, hyper) -> float32[]`.
        label_rule: What the labels must be, in words.
        good_labels: `y -> bool` of the same shape, on NumPy or JAX float32.
        lacks: Says what the labels that count, on the host, lack as a whole; an empty string if nothing.
    """

    score: Callable[[ScoredRows, Hyper], Array]
    label_rule: str = "finite"
    good_labels: Callable[[Any], Any] = lambda y: abs(y) <= floats.HUGE
    lacks: Callable[[np.ndarray], str] | None = None


def _mean_of(terms: Callable[[ScoredRows, Hyper], Array], *rule: Any) -> Formula:
    return Formula(lambda rows, hyper: scores.average(terms(rows, hyper), rows.weight, rows.axis), *rule)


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
    if (
        kind in ("logloss", "error", "auc")
        and head.objective in ("multiclass", "custom")
        and outputs > label_columns == 1
    ):
        if kind == "error" or head.link != "identity":
            return _for_classes(kind, outputs)
    elif outputs != label_columns and (kind, head.objective) != ("quantile", "quantile"):
        raise refuse(f"predictions have shape {predicted.shape} and y has shape {data.y.shape}")
    if kind == "ndcg":
        if data.queries is None or outputs > 1:
            raise refuse("it needs group, one query id per row, and one output")
        return _ndcg(ranks.label_gains(config), cutoff)
    if kind == "auc" and outputs == label_columns:
        return _auc(lambda y: y.reshape(len(y), -1).T, "from 0 to 1", _is_share)
    if kind in ("logloss", "error", "auc"):
        if head.link not in ("sigmoid", "custom"):
            raise refuse("it needs probabilities, from a classifier or an Objective with a link")
        return _mean_of(_binary_logloss if kind == "logloss" else _binary_error, "from 0 to 1", _is_share)
    if kind == "quantile" and not head.quantiles:
        raise refuse("it takes its levels from objective='quantile'")
    return _REGRESSION[kind]


def _is_share(y: Any) -> Any:
    return (y >= 0) & (y <= 1)


def _binary_logloss(rows: ScoredRows, _: Hyper) -> Array:
    y = rows.labels
    if rows.head.link == "sigmoid":
        return scores.logistic_loss(mul(_by_output(rows.margin), rows.head.slope), y)
    p = rows.predictions
    return mul(y, scores.surprise(p)) + mul(_ONE - y, scores.surprise(_ONE - p))


def _binary_error(rows: ScoredRows, _: Hyper) -> Array:
    order, threshold = rows.order, 0 if rows.head.link == "sigmoid" else 0.5
    wrong = jnp.where(
        order == threshold, np.float32(0.5), jnp.where(order > threshold, _ONE - rows.labels, rows.labels)
    )
    return jnp.where(jnp.isnan(order), order, wrong)


def _auc(positives: Callable[[Any], Any], *rule: Any) -> Formula:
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

    return Formula(score, *rule)._replace(lacks=lacks)


def _for_classes(kind: str, classes: int) -> Formula:
    numbers = np.arange(classes, dtype=np.float32)[:, None]

    def is_class(y: Any) -> Any:
        return (y >= 0) & (y < classes) & (keys.namespace(y).floor(y) == y)

    def of_label(values: Array, rows: ScoredRows) -> Array:
        return jnp.take_along_axis(values, rows.labels.astype(jnp.int32), 0, mode="clip")

    def logloss(rows: ScoredRows, _: Hyper) -> Array:
        if rows.head.link == "custom":
            return scores.surprise(of_label(rows.predictions, rows))
        shifted = flush(rows.margin - jnp.max(rows.margin, 1, keepdims=True))
        return portable.logsumexp(shifted)[None] - of_label(shifted.T, rows)

    def error(rows: ScoredRows, _: Hyper) -> Array:
        values = rows.predictions if rows.head.link == "custom" else _by_output(rows.margin)
        # Classes that tie for the top are equally likely to be chosen, whatever their numbers.
        top = values == jnp.max(values, 0, keepdims=True)
        tied, right = (each.sum(0, jnp.int32, keepdims=True) for each in (top, top & (numbers == rows.labels)))
        return jnp.where(jnp.isnan(values).any(0, keepdims=True), np.nan, floats.div(tied - right, tied))

    rule = f"a whole number from 0 to {classes - 1}", is_class
    if kind == "auc":
        return _auc(lambda y: y.reshape(1, -1) == numbers, *rule)
    return _mean_of(logloss if kind == "logloss" else error, *rule)


def _ndcg(gains: np.ndarray, cutoff: int) -> Formula:
    def score(rows: ScoredRows, _: Hyper) -> Array:
        assert rows.queries is not None
        order = rows.order[0]
        value = ranks.ndcg(rows.queries, gains, cutoff, order, rows.labels[0], rows.weight, rows.axis)
        return jnp.where(collectives.pany(jnp.any(jnp.isnan(order)), rows.axis), np.float32("nan"), value)

    return Formula(score, *ranks.grade_rule(gains))


def _deviance(power: Callable[[Hyper], Any], *rule: Any) -> Formula:
    def terms(rows: ScoredRows, hyper: Hyper) -> Array:
        log_mean = _by_output(rows.margin) if rows.head.link == "exp" else floats.log(rows.predictions)
        return scores.deviance(log_mean, rows.labels, power(hyper))

    return _mean_of(terms, *rule)


_REGRESSION = {
    "rmse": Formula(lambda rows, _: scores.mean_square(rows.errors, rows.weight, rows.axis, root=True)),
    "mse": Formula(lambda rows, _: scores.mean_square(rows.errors, rows.weight, rows.axis, root=False)),
    "mae": _mean_of(lambda rows, _: jnp.abs(rows.errors)),
    "huber": _mean_of(lambda rows, hyper: scores.huber(rows.errors, hyper.huber_delta)),
    "quantile": _mean_of(lambda rows, _: scores.pinball(rows.errors, rows.head.quantiles)),
    "poisson": _deviance(lambda _: 1, "at least 0", lambda y: y > -floats.TINY),
    "gamma": _deviance(lambda _: 2, "above 0", lambda y: y >= floats.TINY),
    "tweedie": _deviance(lambda hyper: hyper.tweedie_variance_power, "at least 0", lambda y: y > -floats.TINY),
}
