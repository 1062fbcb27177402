"""Under a log link no leaf's step passes the minimum of its loss, against float64 sums over the leaf's rows."""

import functools

import jax
import metal
import numpy as np
import pytest
import runs
from runs import slow

import hessboost_jax as hb
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._settings.hyper import on_device

RARE = np.arange(600) >= 570
X, RATES, WEIGHT = np.float32(RARE)[:, None], np.where(RARE, 50, 0.01), np.where(RARE, 100, 1e6)
FREE = hb.Hyper(min_child_samples=1, min_child_weight=0)


def config(objective, **settings):
    return hb.Config(objective=objective, max_leaves=4, **settings)


def test_poisson_rates_far_apart_with_uneven_weights():
    hyper = hb.Hyper(min_child_samples=1)
    model = hb.fit(X, RATES, config("poisson"), hyper, weight=WEIGHT)
    # The common rows start 2.6% too high, and each round closes a twentieth of that.
    np.testing.assert_allclose(hb.predict(model, X), RATES, rtol=1e-3)


@pytest.mark.parametrize(
    ("objective", "settings", "hyper"),
    [
        slow("poisson", {"boosting": "dart"}, {"drop_rate": 0.5}),
        slow("poisson", {"boosting": "rf"}, {"subsample": 0.9}),
        slow("poisson", {"sampling": "goss"}, {}),
        slow("poisson", {"precision": "exact"}, {}),
        slow("poisson", {"monotone_constraints": (1,)}, {}),
        slow("tweedie", {}, {"tweedie_variance_power": 1.001}),
        slow("gamma", {}, {}),
        slow("gamma", {"boosting": "dart"}, {"drop_rate": 0.5}),
        slow("gamma", {"boosting": "rf", "precision": "exact"}, {"subsample": 0.9}),
    ],
    ids=str,
)
def test_every_mode_reaches_a_far_rate_and_never_passes_it(objective, settings, hyper):
    """Newton steps are too long upwards for Poisson, and downwards for gamma."""
    y, sign = (1 / RATES, -1) if objective == "gamma" else (RATES, 1)
    model = hb.fit(X, y, config(objective, **settings), FREE.replace(**hyper), weight=WEIGHT)
    beyond = sign * (np.asarray(hb.predict_stages(model, X[-1:], raw=True)) - np.log(y[-1]))
    # DART shrinks what it drops, and its short steps make that up only slowly.
    assert beyond.max() < 1e-4 and beyond[-1] > (-0.5 if settings.get("boosting") == "dart" else -1e-4)


@functools.cache
def wide_rows(outputs=1):
    """Labels whose means span eight orders of magnitude, with weights and offsets."""
    rng = np.random.default_rng(0)
    x = np.float32(rng.integers(0, 4, (600, 2)))
    mean = np.exp(np.float64([[-9, 5], [-3, -6], [1, 1], [9, -1]])[x[:, 0].astype(int), :outputs] + x[:, 1:] / 4)
    weight = rng.uniform(0.5, 2, 600) * np.float64([1e4, 1e3, 1, 0.01])[x[:, 0].astype(int)]
    y = (mean * rng.gamma(4, 1 / 4, mean.shape)).squeeze()
    return x, np.float32(y), {"weight": np.float32(weight), "offset": np.float32(rng.normal(size=y.shape) / 3)}


def first_round(leaf, y, weight, margin, power, damping, rate, reg_lambda):
    """For each row, its leaf's Newton step as applied, and the step to the minimum of the leaf's loss."""
    expected, observed = (
        np.bincount(leaf, weight * part)[leaf]
        for part in (np.exp((2 - power) * margin), y * np.exp((1 - power) * margin))
    )
    hess = damping * ((2 - power) * expected + (power - 1) * observed)
    return rate * (observed - expected) / (hess + reg_lambda), np.log(observed / expected)


@pytest.mark.parametrize(
    ("objective", "power", "rate", "settings"),
    [
        ("tweedie", 1.01, 0.5, {"vector_leaves": True}),
        ("tweedie", 1.99, 0.5, {"vector_leaves": True}),
        ("tweedie", 1.5, 3, {"vector_leaves": True}),
        slow("poisson", 1, 0.1, {}),
        slow("gamma", 2, 0.3, {"precision": "packed"}),
    ],
    ids=str,
)
def test_long_steps_stop_at_the_minimum_and_the_others_keep_their_bits(objective, power, rate, settings):
    (x, y, columns), own = wide_rows(2), config(objective, **settings)
    hyper, data = (
        FREE.replace(learning_rate=rate, tweedie_variance_power=power),
        hb.dataset(hb.fit_bins(x), x, y, **columns),
    )
    state = hb.init(jax.random.key(0), own, data, 1)
    margin, model = state.margin + columns["offset"], hb.train_step(state, data, hyper)[0].model
    # `update` does not know the loss, so it takes plain Newton steps.
    plain = hb.update(state, data, hyper, *resolve_objective(own, data).gradients(margin, data, on_device(hyper)[0]))[
        0
    ].model
    leaves, long_steps = np.broadcast_to(hb.leaf_index(model, x), y.shape), []
    for output, leaf in enumerate(leaves.T):
        rows = y[:, output], columns["weight"], np.float64(margin[:, output])
        newton, minimum = first_round(leaf, *rows, power, np.exp(0.7 * (objective == "poisson")), rate, 1)
        found, unheld = (
            np.asarray(each.leaves)[0].swapaxes(0, 1).reshape(-1, 2)[leaf, output] for each in (model, plain)
        )
        long_steps.append(long := newton / minimum > 1)
        np.testing.assert_allclose(found[long], minimum[long], rtol=1e-4)  # One of two float32 sums cancels.
        np.testing.assert_array_equal(found[~long], unheld[~long])
    assert 0 < np.mean(long_steps) < 1
    # As in test_refit.py, the sums are at other scales.
    np.testing.assert_allclose(hb.refit(model, x, y, own, hyper, **columns).leaves, model.leaves, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_monotone_bounds_do_not_overshoot_and_refit_agrees():
    """It shares its program with test_refit.py."""
    own = hb.Config(objective="poisson", max_leaves=15, monotone_constraints=(1, -1, 0, 1, 0, 0, 0))
    x, y, columns = runs.arrays("poisson")
    high = x[:, 0] > 1.5
    y, columns["weight"] = np.where(high, 1e4 * (y + 1), y), columns["weight"] * np.where(high, 1e-5, 1)
    hyper = FREE.replace(learning_rate=0.3, reg_lambda=1e-4, cat_l2=0)
    model = hb.fit(x, y, own, hyper, num_rounds=20, categorical=(4, 5), **columns)
    stages = np.asarray(hb.predict_stages(model, x, raw=True)) + columns["offset"]
    assert stages[:, columns["weight"] > 0].max() < np.log(y.max()) + 1
    assert np.diff((np.exp(stages) - y * stages) @ columns["weight"]).max() < 0
    mean = np.average(np.exp(stages[-1]), weights=columns["weight"] * high)
    assert mean == pytest.approx(np.average(y, weights=columns["weight"] * high), rel=0.05)
    rows = np.repeat(x[:50, None], 100, 1)
    rows[:, :, 0] = np.linspace(-3, 3, 100)
    assert np.diff(hb.predict(model, rows, raw=True)).min() >= 0
    # Training takes the bounds of most trees from rounded gradients, which are coarse for the light rows.
    np.testing.assert_allclose(hb.refit(model, x, y, own, hyper, **columns).leaves, model.leaves, atol=1e-4)


@pytest.mark.slow
def test_new_monotone_bounds_lower_for_metal():
    data = hb.dataset(hb.fit_bins(X), X, RATES, weight=WEIGHT)
    state = hb.init(jax.random.key(0), config("poisson", monotone_constraints=(1,)), data, 1)
    sweep = jax.jit(jax.vmap(hb.train_step, (None, None, 0))).trace(state, data, hb.grid(FREE, reg_lambda=[1.0, 2.0]))
    assert metal.faults(sweep, "METAL") == metal.faults(sweep, "mps") == []


@pytest.mark.parametrize("signs", [None, slow((1,))], ids=str)
def test_a_stopped_leaf_has_the_derivatives_of_the_minimum(signs):
    model = hb.fit(X, RATES, config("poisson"), FREE, weight=WEIGHT, num_rounds=1)

    def margin(y, weight, rate):
        own, hyper = config("poisson", monotone_constraints=signs), FREE.replace(learning_rate=rate)
        return hb.predict(hb.refit(model, X, y, own, hyper, weight=weight), X[-1:], raw=True)[0]

    y = np.float32(RATES * np.resize([0.5, 1.5], 600))
    by_label, by_weight, by_rate = jax.jit(jax.grad(margin, (0, 1, 2)))(y, np.float32(WEIGHT), 0.1)
    # The margin is the logarithm of the rare rows' mean label. The start's share cancels, in float32.
    np.testing.assert_allclose(by_label, RARE / 1500, atol=1e-6)
    np.testing.assert_allclose(by_weight, RARE * (y - 50) / 150_000, atol=1e-8)
    assert abs(by_rate) < 1e-4
