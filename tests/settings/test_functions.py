"""A user's metric or loss gets the label where it names it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hessboost_jax as hb
from hessboost_jax._objectives.metrics import resolve_metrics
from hessboost_jax._objectives.resolve import resolve_objective

X, Y, MARGIN, WEIGHT = np.float32([[0], [1]]), np.float32([1, 2]), np.float32([5, 10]), np.float32([3, 1])


def rows(weight=None):
    return hb.dataset(hb.fit_bins(X), X, Y, weight=weight)


def score(metric, weight=None):
    config, data = hb.Config(), rows(weight)
    (scorer,) = resolve_metrics(metric, resolve_objective(config, data), config, data)
    return jax.jit(scorer.score)(MARGIN, data, hb.Hyper())


def scaled(scale, y_true, y_pred, weight, shift=0):
    return scale * (y_pred - y_true) @ weight + shift


class Bias:
    def __call__(self, labels, predictions, weights):
        return (predictions - labels) @ weights


@pytest.mark.parametrize(
    "metric",
    [
        lambda y_true, y_pred, weight: (y_pred - y_true) @ weight,
        lambda y, p, w: (p - y) @ w,
        lambda y_true, y, w: (y - y_true) @ w,
        lambda true_labels, predicted_labels, w: (predicted_labels - true_labels) @ w,
        lambda y_true, y_score, *, sample_weight=None: (y_score - y_true) @ sample_weight,
        hb.Metric(lambda target, margin, weight: (margin - target) @ weight, raw=True),
        functools.partial(scaled, 1, shift=0),
        jax.jit(Bias().__call__),
        Bias(),
        lambda prediction, y, weight: (prediction - y) @ weight,
        lambda y_pred, y_true, weight: (y_pred - y_true) @ weight,
        lambda y, t, w: (y - t) @ w,
        lambda t, y, w: (t - y) @ w,
        lambda y, count, w: (y - count) @ w,
        lambda log_target, y, w: (log_target - y) @ w,
        lambda y_hat, b, w: (y_hat - b) @ w,
        lambda label_scores, b, w: (label_scores - b) @ w,
        lambda *given: (given[0] - given[1]) @ given[2],
    ],
)
def test_a_metric_gets_the_label_where_it_names_it(metric):
    assert score(metric, WEIGHT) == 3 * 4 + 8


@pytest.mark.parametrize("metric", [lambda y_true, y_pred: (y_pred - y_true).sum(), lambda p, y: (p - y).sum()])
def test_a_metric_without_weights_scores_only_rows_without_them(metric):
    assert score(metric) == 4 + 8
    with pytest.raises(TypeError, match="takes no weights"):
        score(metric, WEIGHT)
    with pytest.raises(TypeError, match="takes no weights"):
        hb.cross_validate(X, Y, folds=2, metrics=metric)


def test_a_metric_of_scikit_learn_is_refused():
    with pytest.raises(TypeError, match="must be a JAX function"):
        score(pytest.importorskip("sklearn.metrics").mean_absolute_error)


@pytest.mark.parametrize(
    "objective",
    [
        hb.Objective(lambda y_true, y_pred, _: y_pred**2 / 2 - y_true * y_pred),
        hb.Objective(lambda margin, y, _: margin**2 / 2 - y * margin),
        hb.Objective(gradients=lambda labels, margins, *_: (margins - labels, jnp.ones(2))),
    ],
)
def test_a_loss_gets_the_label_where_it_names_it(objective):
    grad, hess = resolve_objective(hb.Config(objective=objective), rows()).gradients(MARGIN, rows(), hb.Hyper())
    assert (grad.tolist(), hess.tolist()) == ([4, 8], [1, 1])
