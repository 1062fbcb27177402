"""`normal` and `lognormal`, against SciPy's densities and Fisher scoring in float64."""

import jax
import numpy as np
import pytest
import runs
from scipy import stats

import hessboost_jax as hb
from hessboost_jax._objectives.metrics import resolve_metrics
from hessboost_jax._objectives.resolve import resolve_objective

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2000, 3)).astype(np.float32)
MEAN, SD = X[:, 0], np.exp(X[:, 1] / 2)
Y = np.float32(RNG.normal(MEAN, SD))
WEIGHT = np.float32(RNG.uniform(0.5, 2, len(X)) * (np.arange(len(X)) % 9 > 0))
CONFIG = hb.Config(objective="normal", max_leaves=4)
BINS = hb.fit_bins(X)


def fit(y, rounds=100, config=CONFIG, **hyper):
    return hb.fit(X, y, config, hb.Hyper(**hyper), num_rounds=rounds, weight=WEIGHT)


def test_it_finds_the_mean_and_the_spread():
    mean, sd = hb.predict(fit(Y), X).T
    assert np.sqrt(np.mean((mean - MEAN) ** 2)) < 0.25 and np.sqrt(np.mean(np.log(sd / SD) ** 2)) < 0.2


@pytest.mark.parametrize("config", [CONFIG, runs.slow(CONFIG.replace(objective="lognormal", vector_leaves=True))])
def test_a_leaf_is_a_step_of_fisher_scoring(config):
    model = fit(np.exp(Y) if config.objective == "lognormal" else Y, 6, config, reg_lambda=0)
    before, after = (np.float64(hb.predict(model, X, raw=True, rounds=rounds)) for rounds in (5, 6))
    z = (Y - before[:, 0]) / (sd := np.exp(before[:, 1]))
    leaves = np.broadcast_to(np.asarray(hb.leaf_index(model, X))[:, 5 * model.leaves.shape[1] :].T, (2, len(X)))
    for leaf, step, grad, info in zip(leaves, (after - before).T, (-z / sd, 1 - z**2), (sd**-2, 2), strict=True):
        expected = -0.1 * np.bincount(leaf, WEIGHT * grad) / np.bincount(leaf, WEIGHT * info)
        np.testing.assert_allclose(step, expected[leaf], atol=1e-6)  # A difference of float32 margins near 1.


@pytest.mark.parametrize("unit", [2.0**-40, 2.0**70])
def test_the_labels_units_change_nothing(unit):
    # log(sd) is near 50 there, where float32 has steps of 4e-6.
    np.testing.assert_allclose(hb.predict(fit(Y * unit, 5), X) / unit, hb.predict(fit(Y, 5), X), atol=2e-4)


def test_an_outlier_takes_its_leaf_no_further_than_the_best_sd():
    y = np.where(np.arange(len(X)) == 1, 1e4, Y)
    model = fit(y, 1, reg_lambda=0, learning_rate=0.5)
    leaf = np.asarray(hb.leaf_index(model, X))[:, 1]
    own = leaf == leaf[1]
    best = np.sqrt(np.average((y[own] - np.average(y, weights=WEIGHT)) ** 2, weights=WEIGHT[own]))
    assert own.sum() < 100
    np.testing.assert_allclose(hb.predict(model, X)[1, 1], best, rtol=1e-5)  # Float32, through a logarithm.


@pytest.mark.parametrize("y", [0 * Y, 0 * Y + 3, np.where(X[:, 2] > 0, 7, Y)], ids=["zeros", "constant", "in part"])
@pytest.mark.filterwarnings("ignore:A few very large gradients")
def test_labels_without_noise_keep_a_positive_sd(y):
    predicted = np.asarray(hb.predict(fit(y, learning_rate=1), X))
    assert np.isfinite(predicted).all() and predicted[:, 1].min() > 0
    assert np.median(np.abs(predicted[:, 0] - y)[X[:, 2] > 0]) < 1e-3


@pytest.mark.parametrize("columns", [1, 2])
def test_the_start_is_the_most_likely_given_the_offset(columns):
    shift, log_sd = X[:, 2] + 5, (columns - 1) * (X[:, 1] - 3)
    offset = shift if columns == 1 else np.stack([shift, log_sd], 1)
    data = hb.dataset(BINS, X, np.where(WEIGHT > 0, Y, np.nan), weight=WEIGHT, offset=offset)
    model = hb.init(jax.random.key(0), CONFIG, data, 1).model
    mean = np.average(np.float64(Y) - shift, weights=WEIGHT * np.exp(-2.0 * log_sd))
    sd = np.sqrt(np.average(((np.float64(Y) - shift - mean) / np.exp(log_sd)) ** 2, weights=WEIGHT))
    expected = np.stack([mean + shift, sd * np.exp(log_sd)], 1)
    np.testing.assert_allclose(hb.predict(model, X, offset=offset), expected, rtol=1e-5, atol=1e-5)  # Float32.


@pytest.mark.parametrize("name", ["normal", "lognormal"])
def test_metrics_are_scipys_likelihood_and_the_error_of_its_mean(name):
    law = stats.norm(MEAN, SD) if name == "normal" else stats.lognorm(SD / 4, scale=np.exp(MEAN))
    y, sd = (Y, SD) if name == "normal" else (np.exp(Y), SD / 4)
    config, data = hb.Config(objective=name), hb.dataset(BINS, X, y, weight=WEIGHT)
    objective = resolve_objective(config, data)
    scorers = resolve_metrics([objective.metric, "mae"], objective, config, data)
    found = jax.jit(lambda *given: [each.score(*given, hb.Hyper()) for each in scorers])(
        np.stack([MEAN, np.log(sd)], 1), data
    )
    expected = np.average([-law.logpdf(y), np.abs(law.mean() - y)], 1, WEIGHT)
    np.testing.assert_allclose(found, expected, rtol=2e-6)  # Float32.


def test_refusals():
    with pytest.raises(ValueError, match="y must be above 0 for objective='lognormal'"):
        hb.fit(X, Y, hb.Config(objective="lognormal"))
    with pytest.raises(ValueError, match=r"y must have shape \[rows\]"):
        hb.fit(X, X[:, :2], CONFIG)
    with pytest.raises(ValueError, match="likelihood of objective='normal'"):
        hb.fit(X, Y, valid=(X, Y), metrics="normal")
    with pytest.raises(ValueError, match="with the normal link"):
        hb.fit(X, np.exp(Y), CONFIG.replace(objective="lognormal"), model=fit(Y, 1))


@pytest.mark.slow
def test_refit_gives_the_same_leaves_and_has_derivatives():
    model = fit(Y, 5)

    def predicted(y):
        return hb.predict(hb.refit(model, X, y, CONFIG, hb.Hyper(), weight=WEIGHT), X)

    np.testing.assert_allclose(predicted(Y), hb.predict(model, X), atol=1e-6)  # The start is folded into the leaves.
    # Both the mean and the sd grow in proportion to the labels.
    np.testing.assert_allclose(jax.jvp(predicted, (Y,), (Y,))[1], predicted(Y), atol=1e-4)
