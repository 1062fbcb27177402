"""refit against training, a float64 oracle and finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs

import hessboost_jax as hb
from hessboost_jax._model.by_leaf import leaf_totals
from hessboost_jax._model.model import map_rounds
from hessboost_jax._numerics import sums
from hessboost_jax._objectives.links import OutputSpec

SIGNS = (1, -1, 0, 1, 0, 0, 0)
# Each entry has several of the features that shape a leaf, as every one compiles a training program.
CONFIGS = {
    "poisson": hb.Config(objective="poisson", max_leaves=15, monotone_constraints=SIGNS),
    "multiclass": hb.Config(objective="multiclass", max_leaves=8, boosting="rf", vector_leaves=True),
    "quantiles": hb.Config(objective="quantile", max_leaves=8, quantiles=(0.1, 0.5, 0.9)),
}
HYPER = hb.Hyper(learning_rate=0.3, colsample_bynode=0.8, reg_alpha=0.01, min_data_per_group=20, cat_smooth=2)


@functools.cache
def trained(name):
    """A model from a run that samples no rows, its settings, and its rows."""
    config, (x, y, columns) = CONFIGS[name], runs.arrays(name)
    hyper, categorical = (HYPER.replace(max_delta_step=0.3), (4, 5)) if name == "poisson" else (HYPER, None)
    return hb.fit(x, y, config, hyper, num_rounds=20, categorical=categorical, **columns), config, hyper, x, y, columns


def shortened(model, rounds):
    return map_rounds(lambda array: array[:rounds], model).replace(num_rounds=jnp.int32(rounds))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_training_rows_give_the_model_back(name):
    model, config, hyper, x, y, columns = trained(name)
    blank = hb.with_leaves(model, np.full(model.leaves.shape, np.nan))
    again = hb.refit(blank, x, y, config, hyper, **columns)
    # Both sum in fixed point, at different scales, so a leaf can differ in its last bits.
    np.testing.assert_allclose(again.leaves, model.leaves, atol=1e-6, rtol=1e-5)
    runs.assert_same_bytes(again.replace(leaves=None), model.replace(leaves=None))


def oracle(leaf, held_out, y, weight, rate, reg_lambda, reg_alpha):
    """Poisson boosting on given leaves [rows, rounds] in float64: the margins of the `held_out` leaves."""
    start = np.log(np.average(y, weights=weight))
    margin, result = np.full(len(y), start), np.full(len(held_out), start)
    for ours, theirs in zip(leaf.T, held_out.T, strict=True):
        grad, hess = (np.bincount(ours, weight * part, 15) for part in (np.exp(margin) - y, np.exp(margin + 0.7)))
        values = -rate * np.sign(grad) * np.maximum(np.abs(grad) - reg_alpha, 0) / (hess + reg_lambda)
        margin, result = margin + values[ours], result + values[theirs]
    return result


@functools.cache
def influence():
    """A held-out score as a function of the labels, weights and settings: with its gradient, and by the oracle."""
    model, config = shortened(trained("poisson")[0], 4), hb.Config(objective="poisson")
    (x, *_), (held_out, *_) = runs.arrays("poisson", 150, 5), runs.arrays("poisson", 150, 6)
    direction = np.random.default_rng(0).normal(size=150).astype(np.float32)

    def score(y, weight, rate, reg_lambda, reg_alpha):
        hyper = hb.Hyper(learning_rate=rate, reg_lambda=reg_lambda, reg_alpha=reg_alpha, cat_l2=0)
        return (hb.predict(hb.refit(model, x, y, config, hyper, weight=weight), held_out, raw=True) * direction).sum()

    leaves = [np.asarray(hb.leaf_index(model, rows)) for rows in (x, held_out)]
    return jax.jit(jax.value_and_grad(score, range(5))), lambda *point: oracle(*leaves, *point) @ direction, leaves[0]


def poisson_rows():
    y, columns = runs.arrays("poisson", 150, 5)[1:]
    weight = columns["weight"].copy()
    leaf = influence()[2][:, 1]
    weight[leaf == leaf[0]] = 0
    return y, weight


@pytest.mark.parametrize("settings", [(0.3, 2.0, 0.5), (0.5, 1.0, 0.0), (0.0, 1.0, 0.0)])
def test_gradients_match_float64_differences_also_at_zero(settings):
    ours, theirs, _ = influence()
    point = [*poisson_rows(), *map(np.float64, settings)]
    assert (point[0] == 0).any()
    value, gradients = ours(*point)
    assert value == pytest.approx(theirs(*point), abs=1e-4)
    for place, found in enumerate(gradients):
        steps = 1e-7 * np.eye(point[place].size).reshape(-1, *point[place].shape)
        moved = np.array([theirs(*point[:place], point[place] + step, *point[place + 1 :]) for step in steps])
        # The tolerance is float32's, on sums of 150 terms of either sign.
        np.testing.assert_allclose(found.ravel(), (moved - theirs(*point)) / 1e-7, rtol=1e-3, atol=2e-5)


def test_rows_of_weight_zero_may_hold_anything():
    ours, (y, weight) = influence()[0], poisson_rows()
    junk = np.where(weight > 0, y, np.resize([np.nan, np.inf, -3], len(y)))
    settings = tuple(map(np.float64, (0.3, 2.0, 0.5)))
    (value, clean), (same, found) = ours(y, weight, *settings), ours(junk, weight, *settings)
    assert value == same
    np.testing.assert_allclose(found[1], np.where(weight > 0, clean[1], 0), atol=1e-6)
    np.testing.assert_allclose(np.array(found[2:]), np.array(clean[2:]), rtol=1e-5)


@pytest.mark.parametrize("place, bad", [(0, -1.0), (1, -1.0), (2, -0.1), (3, np.nan)])
def test_a_traced_value_out_of_range_gives_nan(place, bad):
    point = [*poisson_rows(), *map(np.float64, (0.3, 2.0, 0.5))]
    point[place] = np.where(np.arange(150) == np.argmax(point[1]), bad, point[place]) if place < 2 else np.float64(bad)
    value, gradients = influence()[0](*point)
    assert np.isnan(value) and np.isnan(gradients[2])


@pytest.mark.parametrize("name", runs.slow_but(["poisson", "quantiles", "ranking", "own-loss"], "poisson"))
def test_every_kind_of_objective_has_the_slopes_of_finite_differences(name):
    model, config, hyper, *_ = trained(name if name in CONFIGS else "poisson")
    (x, y, columns), rng = runs.arrays(name, 400), np.random.default_rng(0)
    if name not in CONFIGS:
        config, model = runs.RUNS[name].config, model.replace(head=OutputSpec("custom"))
    model = shortened(model, 2)
    lean, pull = rng.uniform(0, 1, len(y)), rng.uniform(0, 1, model.leaves.shape)

    def score(t):
        moved = columns | {"weight": columns["weight"] * (1 + t[0] * lean * float(name != "quantiles"))}
        if name == "poisson":
            moved["offset"] = columns["offset"] + t[3] * lean
        settings = hyper.replace(learning_rate=0.2 + t[1] / 20, reg_lambda=5 + 4 * t[2], loss_params=1.5 + t[3])
        labels = y + t[4] * y if name in ("poisson", "quantiles", "own-loss") else y
        return (hb.refit(model, x, labels, config, settings, **moved).leaves * pull).sum()

    both, step = jax.jit(jax.value_and_grad(score)), 1e-2
    found = both(np.zeros(5))[1]
    expected = np.array([(both(step * way)[0] - both(-step * way)[0]) / (2 * step) for way in np.eye(5)])
    assert np.abs(expected).max() > 0.01
    # Float32 differences lose four digits at this step, and it crosses a few kinks.
    np.testing.assert_allclose(found, expected, rtol=0.02, atol=2e-4)


@pytest.mark.slow
def test_members_of_a_sweep_with_a_schedule_equal_runs_alone():
    model, config, hyper, x, y, columns = trained("poisson")
    model, config = shortened(model, 4), hb.Config(objective="poisson")
    weights = columns["weight"] * np.random.default_rng(0).poisson(1, (2, len(y)))

    def run(weight):
        return hb.refit(
            model, x, y, config, hyper, weight=weight, schedule=lambda number: jnp.where(number < 3, 0.5, 0)
        )

    members = jax.vmap(run)(weights)
    runs.assert_same_bytes(jax.tree.map(lambda array: array[1], members), run(weights[1]))
    assert np.any(members.leaves[:, 2]) and not np.any(members.leaves[:, 3:])
    np.testing.assert_array_equal(members.rates[0, :4].view(np.float32), [0.5, 0.5, 0.5, 0])


def test_constraints_hold_for_labels_that_go_against_them():
    model, config, hyper, x, y, columns = trained("poisson")
    again = hb.refit(model, x, np.random.default_rng(0).permutation(y), config, hyper, **columns)
    rises = np.asarray(hb.predict(again, x + np.eye(7, dtype=np.float32)[0]) - hb.predict(again, x))
    assert rises.min() >= 0 < rises.max()


def test_a_forest_moves_with_its_start():
    model, config, hyper, x, y, columns = trained("multiclass")
    y = np.where(np.arange(len(y)) % 2, y, 0)
    again = hb.refit(model, x, y, config, hyper.replace(reg_alpha=1e9), **columns)
    shares = np.bincount(y, columns["weight"]) / columns["weight"].sum()
    np.testing.assert_allclose(hb.predict(again, x), np.broadcast_to(shares, (len(y), 3)), rtol=1e-5)


def test_a_gradient_over_a_whole_hyper():
    model, config, hyper, x, y, _ = trained("poisson")

    def score(hyper):
        return hb.predict(hb.refit(model, x, y, config, hyper), x, raw=True).var()

    both = jax.jit(jax.value_and_grad(score))
    slopes = both(hyper)[1]
    above, below = (both(hyper.replace(learning_rate=hyper.learning_rate + step))[0] for step in (1e-3, -1e-3))
    # The step's third-order term, and float32's rounding of the scores.
    assert slopes.learning_rate == pytest.approx(float(above - below) / 2e-3, rel=5e-3)
    assert slopes.reg_lambda < 0 and slopes.min_child_samples == 0 and slopes.subsample == 0


def test_leaf_totals_are_exact_over_several_blocks(backend_name):
    rng, rows = np.random.default_rng(0), 2 * sums.BLOCK_ROWS + 5
    x, leaf = rng.normal(1, 1, (rows, 3)).astype(np.float32), rng.integers(0, 2, rows, np.int32)
    found = jax.jit(leaf_totals, static_argnums=(2, 3))(x.T[None], leaf[None], 3, backend_name)
    expected = [np.bincount(leaf, column, 3) for column in x.T]
    np.testing.assert_allclose(found[0], expected, rtol=2e-7)  # The one rounding to float32.


def test_bad_input():
    model, config, hyper, x, y, _ = trained("poisson")
    for arguments, error, message in [
        ((x, y, config.replace(boosting="dart"), hyper), ValueError, "which trees each round dropped"),
        ((x, y, hb.Config(), hyper), ValueError, "model has objective='poisson'"),
        ((x, y, config.replace(boosting="rf"), hyper), ValueError, "is not a random forest"),
        ((x, y, config.replace(monotone_constraints=[1]), hyper), ValueError, "1 entries, but model has 7"),
        ((x, y, config.replace(monotone_constraints=[1] * 7), hyper), ValueError, "which are categorical"),
        ((x, y, hyper, config), TypeError, "config must be a hessboost_jax.Config"),
        ((x, y, config, hb.grid(hyper, reg_lambda=[1, 2])), ValueError, "put the call under jax.vmap"),
        ((x, y[1:], config, hyper), ValueError, "one entry for each of the 2001 rows"),
        ((x, y - 1, config, hyper), ValueError, "y must be at least 0"),
        ((x[0], y, config, hyper), ValueError, r"shape \[rows, features\]"),
    ]:
        with pytest.raises(error, match=message):
            hb.refit(model, *arguments)
