"""The parts from which a built-in metric is made."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from hessboost_jax._data.queries import Queries
from hessboost_jax._numerics import floats
from hessboost_jax._numerics.collectives import Axis
from hessboost_jax._numerics.floats import flush
from hessboost_jax._objectives import scores
from hessboost_jax._objectives.labels import FINITE, LabelRule
from hessboost_jax._objectives.links import DISTRIBUTIONS, OutputSpec
from hessboost_jax._settings.hyper import Hyper


def by_output(x: Array) -> Array:
    """[outputs, rows] from [rows] or [rows, outputs]."""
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
        return by_output(self.y)

    @property
    def predictions(self) -> Array:
        """Of a distribution, the label's mean."""
        predicted = by_output(self.head.apply_link(self.margin))
        if self.head.link == "lognormal":
            return floats.exp(predicted[:1] + floats.mul(floats.mul(predicted[1:], predicted[1:]), 0.5))
        return predicted[:1] if self.head.link == "normal" else predicted

    @property
    def log_predictions(self) -> Array:
        return by_output(self.margin) if self.head.link == "exp" else floats.log(self.predictions)

    @property
    def errors(self) -> Array:
        return flush(self.predictions - self.labels)

    @property
    def order(self) -> Array:
        """Values in the order of the predictions, without the ties that rounding in a rising link would add."""
        return self.predictions if self.head.link in ("softmax", "custom", *DISTRIBUTIONS) else by_output(self.margin)


class Formula(NamedTuple):
    """A built-in metric.

    Attributes:
        score: `(rows, hyper) -> float32[]`.
        labels: What each label must be.
        lacks: Says what the labels that count, on the host, lack as a whole; an empty string if nothing.
        needs_all_rows: Whether on shards each device must be given the rows of all.
    """

    score: Callable[[ScoredRows, Hyper], Array]
    labels: LabelRule = FINITE
    lacks: Callable[[np.ndarray], str] | None = None
    needs_all_rows: bool = False


def mean_of(terms: Callable[[ScoredRows, Hyper], Array], labels: LabelRule = FINITE) -> Formula:
    """The metric that averages `terms(rows, hyper)`, [outputs, rows], with the rows' weights."""
    return Formula(lambda rows, hyper: scores.average(terms(rows, hyper), rows.weight, rows.axis), labels)


def deviance(power: Callable[[Hyper], Any], labels: LabelRule) -> Formula:
    """The mean Tweedie deviance at the variance power `power(hyper)`."""
    return mean_of(lambda rows, hyper: scores.deviance(rows.log_predictions, rows.labels, power(hyper)), labels)
