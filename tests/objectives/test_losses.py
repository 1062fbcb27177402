"""Training on a user's own loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import runs
from jax import lax

import hessboost_jax as hb

LOSSES = {
    "squared": optax.l2_loss,
    "logistic": optax.sigmoid_binary_cross_entropy,
    "absolute": lambda margin, y: jnp.abs(margin - y),
    "cauchy": lambda margin, y: jnp.log1p((margin - y) ** 2),
}
FLOOR = 0.02


def chosen_loss(margin, y, number):
    """One compiled program serves all the losses."""
    return lax.switch(number, list(LOSSES.values()), margin, y)


def fit(loss, name, hyper=runs.SAMPLED, y=None, **options):
    (x, own_y, columns), (x_valid, y_valid, extras) = runs.arrays(name), runs.arrays(name, runs.HELD_OUT, 1)
    config = runs.config(hb.Objective(chosen_loss, min_hessian=FLOOR))
    hyper, valid = hyper.replace(loss_params=list(LOSSES).index(loss)), (x_valid, y_valid.astype(float), extras)
    y = own_y.astype(float) if y is None else y
    model, history = hb.fit(x, y, config, hyper, valid=valid, return_history=True, **columns | options)
    return model, history["valid"]["loss"]


@pytest.mark.parametrize("loss, name", [runs.slow("squared", "regression"), ("logistic", "binary")])
def test_optax_losses_reach_the_held_out_loss_of_the_built_in_objectives(loss, name):
    (curve,) = runs.fitted(name)[1].values()
    expected = curve[-1] ** 2 / 2 if name == "regression" else curve[-1]
    # The runs start from different margins, so their trees differ as those of two seeds would.
    assert fit(loss, name)[1][-1] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    "loss, grad, hess",
    [
        ("absolute", lambda error: np.sign(error), lambda error: np.sign(error)),
        ("cauchy", lambda error: 2 * error / (1 + error**2), lambda error: 2 * (1 - error**2) / (1 + error**2) ** 2),
    ],
)
def test_a_negative_hessian_counts_by_its_magnitude_and_a_zero_by_the_gradients(loss, grad, hess):
    x, y, columns = runs.arrays("regression")
    assert np.mean(hess(-y) < 0) > 0.3
    model, curve = fit(loss, "regression", hb.Hyper())
    leaf = np.asarray(hb.leaf_index(model, x))[:, 0]
    pull, mass = (np.bincount(leaf, columns["weight"] * part) for part in (grad(-y), np.maximum(abs(hess(-y)), FLOOR)))
    rate = np.asarray(model.rates).view(np.float32)[0]
    np.testing.assert_allclose(model.leaves[0, 0, : len(pull), 0], -rate * pull / (mass + 1), rtol=1e-4)
    assert curve[-1] < 0.6 * curve[0]


def gaussian(margin, label, params):
    mean, log_scale = margin
    error = (label["value"] - label["known"] - mean) * jnp.exp(-log_scale)
    return error**2 / 2 + log_scale + params["shrink"] * log_scale**2


def mean_and_scale(margin):
    return margin.at[..., 1].set(jnp.exp(margin[..., 1]))


def test_a_gaussian_with_pytree_labels_and_swept_parameters():
    rng = np.random.default_rng(0)
    x, known = rng.uniform(-1, 1, (4000, 2)).astype(np.float32), rng.normal(0, 5, 4000)
    mean, scale = np.sign(x[:, 0]), np.where(x[:, 1] > 0, 2.0, 0.5)
    data = hb.dataset(hb.fit_bins(x, max_bins=16), x, {"value": known + rng.normal(mean, scale), "known": known})
    objective = hb.Objective(gaussian, outputs=2, link=mean_and_scale, start=lambda y, weight: jnp.array([0.0, 0.2]))
    state = hb.init(jax.random.key(0), hb.Config(objective=objective, max_leaves=3), data, 40)
    hypers = hb.grid(hb.Hyper(learning_rate=0.2), loss_params=[{"shrink": 0.0}, {"shrink": 1000.0}])
    states, _ = jax.vmap(lambda hyper: hb.train(state, data, hyper, 40))(hypers)
    hb.check(states)
    free, shrunk = np.asarray(jax.vmap(hb.predict, (0, None))(states.model, x))
    # A thousand rows tell a mean to 0.06 and a scale to 2%; the trees add a little noise.
    assert np.abs(free[:, 0] - mean).mean() < 0.12 and np.abs(free[:, 1] / scale - 1).mean() < 0.08
    np.testing.assert_allclose(shrunk[:, 1], 1, atol=0.01)


def cox(margin, y, weight, params):
    """The gradient of Cox's partial likelihood, with no tied times, and its usual bound on the Hessian."""
    order = jnp.argsort(y["time"])
    risk, weight, event = jnp.exp(margin)[order], weight[order], y["event"][order].astype(margin.dtype)
    at_risk = lax.cumsum(weight * risk, reverse=True)
    expected = risk * jnp.cumsum(weight * event / jnp.where(at_risk > 0, at_risk, 1))
    back = jnp.argsort(order)
    return (expected - event)[back], expected[back]


def test_cox_regression_through_its_own_gradients():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 2)).astype(np.float32)
    log_hazard = np.sign(x[:, 0])
    death, censored = rng.exponential(np.exp(-log_hazard)), rng.exponential(2, 3000)
    y = {"time": np.minimum(death, censored), "event": death < censored}
    config = hb.Config(objective=hb.Objective(gradients=cox), max_leaves=2)
    model = hb.fit(x, y, config, hb.Hyper(learning_rate=0.5), num_rounds=12, max_bins=16)
    margin = np.asarray(hb.predict(model, x))
    # The standard error of this log hazard ratio is about 0.06.
    assert margin[log_hazard > 0].mean() - margin[log_hazard < 0].mean() == pytest.approx(2, abs=0.2)


@functools.cache
def small():
    x, y, _ = runs.arrays("regression", 50)
    return hb.dataset(hb.fit_bins(x), x, y)


@pytest.mark.parametrize(
    "objective, message",
    [
        (hb.Objective(lambda margin, y, _: (margin - y) ** 2, outputs=2), r"float32\[2\].*Sum over the row's outputs"),
        (hb.Objective(lambda margin, y, _: (margin, margin)), "must return one float for one row"),
        (hb.Objective(lambda margin, y, _: margin > y), "must return one float for one row"),
        (hb.Objective(gradients=lambda margin, y, weight, _: margin - y), r"must return \(grad, hess\)"),
        (hb.Objective(gradients=lambda margin, y, weight, _: (margin, 1.0)), r"each of shape \(50,\)"),
        (hb.Objective(chosen_loss, start=lambda y, weight: y), "start must return a number"),
    ],
)
def test_a_loss_of_the_wrong_shape_says_what_would_work(objective, message):
    def step(data):
        return hb.train_step(hb.init(jax.random.key(0), hb.Config(objective=objective), data, 1), data, hb.Hyper())

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(step, small())


def trace_a_step(loss):
    def step(data):
        config = hb.Config(objective=hb.Objective(loss))
        return hb.train_step(hb.init(jax.random.key(0), config, data, 1), data, hb.Hyper(loss_params=2.0))

    return jax.eval_shape(step, small())


COUPLED = {
    "a sort": lambda margin, y, _: jnp.sum(jnp.cumsum(margin[jnp.argsort(y)])),
    "neighbours": lambda margin, y, _: jnp.sum((margin[1:] - margin[:-1]) ** 2),
    "pairs": lambda margin, y, _: jnp.mean(jnp.exp(margin[:, None] - margin[None]) * (y[:, None] - y[None])),
    "a variance": lambda margin, y, scale: scale * jnp.var(margin - y),
    "a softmax over rows": lambda margin, y, _: -jnp.sum(y * (margin - jax.nn.logsumexp(margin))),
    "a correlation": lambda margin, y, _: -jnp.mean((margin - margin.mean()) * y) / margin.std(),
}


@pytest.mark.parametrize("kind", COUPLED)
def test_a_loss_that_couples_rows_points_to_gradients(kind):
    with pytest.raises(ValueError, match=r"couples rows.*Objective\(gradients=\.\.\.\)"):
        trace_a_step(COUPLED[kind])


def test_a_loss_of_one_row_may_hold_a_reduction_and_keeps_its_own_errors():
    trace_a_step(lambda margin, y, _: jnp.linalg.norm(jnp.atleast_1d(margin - y)))
    trace_a_step(lambda margin, y, _: jax.nn.relu(jnp.abs(margin - y).sum() - 2))
    with pytest.raises(TypeError, match="positional argument"):
        trace_a_step(lambda margin, y: margin - y)
