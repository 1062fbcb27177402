"""Warnings of runs that would learn little or nothing."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from runs import slow

import hessboost_jax as hb
from hessboost_jax._fit.diagnostics import warn_if_loss_stalls

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 2)).astype(np.float32)
Y = np.float32(X[:, 0] + RNG.normal(size=200) / 4)
HUBER = hb.Config(objective="huber", max_leaves=4)
ROUNDED = hb.Objective(lambda margin, y, _: (jnp.round(margin) - y) ** 2)
SQUARED = hb.Objective(lambda margin, y, _: (margin - y) ** 2, start=3)


def messages(config, y, hypers=None, rounds=100, schedule=None, margin=None, **columns):
    data = hb.dataset(hb.fit_bins(X), X, y, **columns)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_if_loss_stalls(config, hypers or [hb.Hyper()], data, rounds, schedule, margin=margin)
    return [str(each.message) for each in caught]


@pytest.mark.slow
def test_the_suggested_delta_learns():
    (message,) = messages(HUBER, 3000 * Y)
    delta = float(message.split("about ")[1].split(",")[0])
    with warnings.catch_warnings(action="error"):
        model = hb.fit(X, 3000 * Y, HUBER, hb.Hyper(huber_delta=delta))
    assert np.var(hb.predict(model, X) / 3000 - Y) < 0.1 * Y.var()


def test_huber_warns_only_if_the_labels_are_out_of_reach():
    large, first = 3000 * Y, np.arange(200) < 5
    assert len(messages(HUBER, np.stack([Y, large], 1))) == 1
    assert len(messages(HUBER.replace(boost_from_average=False), Y + 3000)) == 1
    assert len(messages(HUBER.replace(boosting="rf"), 30 * Y, rounds=1000)) == 1
    assert len(messages(HUBER, large, [hb.Hyper(), hb.Hyper(huber_delta=2)])) == 1
    assert not messages(HUBER, 30 * Y, rounds=1000)
    assert not messages(HUBER, Y + 3000)
    assert not messages(HUBER, Y, rounds=1)
    assert not messages(HUBER, np.where(first, 200, Y))
    assert not messages(HUBER, np.where(first, Y, 1e9), weight=first)
    assert not messages(HUBER, large + Y, offset=large)
    assert not messages(HUBER, large + Y, margin=large)
    assert not messages(HUBER, large, [hb.Hyper(), hb.Hyper(huber_delta=2000)])
    assert not messages(HUBER, large, schedule={"huber_delta": lambda number: 3000 / (number + 1)})


def test_labels_that_are_fitted_already_are_no_reason_to_warn():
    squared, constant = hb.Config(objective=SQUARED), np.full(200, 3, np.float32)
    assert not messages(squared, Y)
    assert not messages(squared, constant)
    assert not messages(squared, Y, margin=Y)
    assert len(messages(hb.Config(objective=ROUNDED), constant)) == 1


@pytest.mark.parametrize(
    "objective",
    [
        hb.Objective(lambda margin, y, _: (margin[0] * margin[1] - y) ** 2, outputs=2),
        slow(ROUNDED),
        slow(hb.Objective(gradients=lambda margin, y, weight, _: (weight == 0, 1 + 0 * margin))),
    ],
    ids=["saddle", "rounding", "only in rows of weight 0"],
)
def test_other_losses_without_a_slope(objective):
    assert len(messages(hb.Config(objective=objective), Y, weight=np.arange(200) % 2)) == 1


def test_queries_without_a_pair_to_order():
    config, rows = hb.Config(objective="lambdarank"), np.arange(200)
    for y, columns in [(rows % 3, {"group": rows}), (rows % 2, {"group": rows // 10, "weight": rows % 2})]:
        (message,) = messages(config, y, **columns)
        assert "No query has two rows with different labels" in message
    assert not messages(config, rows == 7, group=rows // 10)
