"""The row-wise objectives and weighted quantiles, against float64 formulas; and those formulas against LightGBM."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, logit, softmax
from scipy.stats import expectile

import hessboost_jax as hb
from hessboost_jax._numerics.selection import weighted_quantiles
from hessboost_jax._objectives.resolve import check_labels, resolve_objective
from hessboost_jax._objectives.resolved import with_offset
from hessboost_jax._settings.hyper import on_device

ROWS = 200
DELTA, POWER, DAMPING, POSITIVE, SLOPE, LEVEL = 0.75, 1.25, 0.5, 3.0, 2.0, 0.25
HYPER = on_device(
    hb.Hyper(
        huber_delta=DELTA,
        tweedie_variance_power=POWER,
        poisson_max_delta_step=DAMPING,
        scale_pos_weight=POSITIVE,
        loss_params={"scale": 1.5},
    )
)[0]
RNG = np.random.default_rng(0)
MARGINS = np.float32(RNG.normal(0, 1.5, (ROWS, 3)))
WEIGHT = np.float32(RNG.uniform(0.1, 3, ROWS) * (np.arange(ROWS) % 7 > 0))
KEPT = WEIGHT > 0
# The first rows have no error, where the L1 and quantile gradients jump.
REAL = np.float32(np.where(np.arange(ROWS) < 3, MARGINS[:, 0], RNG.normal(2, 2, ROWS)))
COUNTS = np.float32(RNG.poisson(2, ROWS))


def tweedie(m, y):
    observed, expected = y * np.exp((1 - POWER) * m), np.exp((2 - POWER) * m)
    return expected - observed, (2 - POWER) * expected - (1 - POWER) * observed


def binary(m, y):
    factor, p, q = np.where(y > 0, POSITIVE, 1) * SLOPE, expit(SLOPE * m), expit(-SLOPE * m)
    return factor * np.where(y > 0, -q, p), factor * SLOPE * p * q


def squared_log_error(m, y):
    m = np.maximum(m, np.float32(-1 + 1e-6))
    error = np.log1p(m) - np.log1p(y)
    return error / (m + 1), np.maximum((1 - error) / (m + 1) ** 2, 1e-6)


def multiclass(m, y):
    p = softmax(m, 1)
    return p - np.eye(3)[y.astype(int)], 1.5 * p * (1 - p)


# For each objective: its settings, labels, and (grad, hess) from margins and labels.
CASES = {
    "regression": ({}, REAL, lambda m, y: (m - y, m * 0 + 1)),
    "regression_l1": ({}, REAL, lambda m, y: (np.sign(m - y), m * 0 + 1)),
    "huber": ({}, REAL, lambda m, y: (np.clip(m - y, -DELTA, DELTA), m * 0 + 1)),
    "quantile": ({"quantiles": LEVEL}, REAL, lambda m, y: (((m > y) - LEVEL) * (m != y), m * 0 + 1)),
    "expectile": ({"quantiles": LEVEL}, REAL, lambda m, y: (abs((m >= y) - LEVEL) * (m - y), abs((m >= y) - LEVEL))),
    "mape": ({}, REAL, lambda m, y: (np.sign(m - y) / np.maximum(1, abs(y)), m * 0 + 1)),
    "squared_log_error": ({}, COUNTS, squared_log_error),
    "poisson": ({}, COUNTS, lambda m, y: (np.exp(m) - y, np.exp(m + DAMPING))),
    "gamma": ({}, COUNTS + 0.5, lambda m, y: (1 - y / np.exp(m), y / np.exp(m))),
    "tweedie": ({}, COUNTS, tweedie),
    "binary": ({"sigmoid": SLOPE}, np.float32(REAL > 3), binary),
    "cross_entropy": ({}, expit(REAL), lambda m, y: (expit(m) - y, expit(m) * expit(-m))),
    "multiclass": ({"num_classes": 3}, np.minimum(COUNTS, 2), multiclass),
}
NO_NEWTON_LEAVES_IN_LIGHTGBM = ("regression_l1", "quantile", "mape", "expectile", "squared_log_error")
CORE = [pytest.param(name, marks=[pytest.mark.core] * (name in ("binary", "quantile"))) for name in CASES]


def make_data(y, **columns):
    x = np.zeros((len(jax.tree.leaves(y)[0]) if isinstance(y, dict) else len(y), 1), np.float32)
    return hb.dataset(hb.fit_bins(x), x, y, **columns)


@functools.partial(jax.jit, static_argnums=0)
def gradients(config, margin, data):
    return resolve_objective(config, data).gradients(margin, data, HYPER)


@functools.partial(jax.jit, static_argnums=0)
def start(config, data):
    return resolve_objective(config, data).start(data)


def case(name):
    settings, y, formula = CASES[name]
    return hb.Config(objective=name, **settings), MARGINS if name == "multiclass" else MARGINS[:, 0], y, formula


def spoil(values):
    """NaN in the rows of weight 0."""
    return np.where(KEPT, values.T, np.nan).T.astype(np.float32)


def assert_close(result, expected):
    """A few float32 roundings, of the result or of the terms near 1 that it is a difference of."""
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-6)


def quantile(values, weight, level):
    """Halfway between the lowest values at which the running weight reaches the level and passes it."""
    order = np.argsort(values)[weight[np.argsort(values)] > 0]
    if not len(order):
        return 0
    running = np.cumsum(weight[order], dtype=np.float64)
    low, high = np.searchsorted(running, level * running[-1] * np.array([1 - 1e-12, 1 + 1e-12]))
    return np.float32((np.float64(values[order[low]]) + values[order[high]]) / 2)


@pytest.mark.parametrize("name", CORE)
def test_gradients(name):
    config, margin, y, formula = case(name)
    result = gradients(config, margin, make_data(y))
    assert_close(result, formula(np.float64(margin), np.float64(y)))
    assert resolve_objective(config, make_data(y)).constant_hessian == np.all(result[1] == 1)


@pytest.mark.parametrize("name", [name for name in CASES if name not in NO_NEWTON_LEAVES_IN_LIGHTGBM])
def test_formulas_give_lightgbms_leaves(name):
    lightgbm = pytest.importorskip("lightgbm")
    _, margin, y, formula = case(name)
    settings = CASES[name][0] | {"objective": name, "learning_rate": 1, "verbose": -1, "num_threads": 1}
    settings |= {"alpha": DELTA, "tweedie_variance_power": POWER, "poisson_max_delta_step": DAMPING}
    settings |= {"scale_pos_weight": POSITIVE} if name == "binary" else {}
    x = np.random.default_rng(1).normal(size=(ROWS, 2))
    booster = lightgbm.train(settings, lightgbm.Dataset(x, y, weight=WEIGHT, init_score=margin), 1)
    leaves, steps = (booster.predict(x, **{kind: True}).reshape(ROWS, -1).T for kind in ("pred_leaf", "raw_score"))
    grads, hessians = (WEIGHT * part.reshape(ROWS, -1).T for part in formula(np.float64(margin), np.float64(y)))
    for leaf, step, grad, hess in zip(leaves, steps, grads, hessians, strict=True):
        assert leaf.max() > 1
        assert_close(step, (-np.bincount(leaf, grad) / np.bincount(leaf, hess))[leaf])


def test_the_squared_log_error_gives_xgboosts_leaves():
    xgboost = pytest.importorskip("xgboost")
    _, margin, y, formula = case("squared_log_error")
    margin, x = np.abs(margin), np.random.default_rng(1).normal(size=(ROWS, 2))
    rows = xgboost.DMatrix(x, y, weight=WEIGHT, base_margin=margin)
    booster = xgboost.train({"objective": "reg:squaredlogerror", "eta": 1, "max_depth": 2, "nthread": 1}, rows, 1)
    leaf = booster.predict(rows, pred_leaf=True).astype(int).ravel()
    grad, hess = (np.bincount(leaf, WEIGHT * part)[leaf] for part in formula(np.float64(margin), np.float64(y)))
    assert len(set(leaf)) > 1
    assert_close(booster.predict(rows), margin - grad / (hess + 1))


def test_confident_binary_gradients_keep_their_digits():
    margin, y = np.float32([15, -15, 30]), np.array([1, 0, 1])
    result = gradients(case("binary")[0], margin, make_data(y))
    np.testing.assert_allclose(result, binary(np.float64(margin), y), rtol=1e-6)


@pytest.mark.parametrize("name", ["huber", "poisson", "binary"])
def test_columns_of_labels_are_independent_outputs(name):
    config, _, y, formula = case(name)
    y = np.stack([y, y[::-1], np.roll(y, 1)], 1)
    assert_close(gradients(config, MARGINS, make_data(y)), formula(np.float64(MARGINS), np.float64(y)))


def test_several_quantiles():
    levels = (0.1, 0.5, 0.9)
    config, data = hb.Config(objective="quantile", quantiles=levels), make_data(REAL, weight=WEIGHT, offset=COUNTS)
    error = MARGINS - REAL[:, None]
    assert_close(gradients(config, MARGINS, data)[0], ((error > 0) - np.array(levels)) * (error != 0))
    np.testing.assert_array_equal(start(config, data), [quantile(REAL - COUNTS, WEIGHT, level) for level in levels])


def test_several_expectiles_out_to_extreme_levels():
    levels, y = (0.001, 0.5, 0.9999), np.exp(REAL)
    config, data = hb.Config(objective="expectile", quantiles=levels), make_data(y, weight=WEIGHT, offset=COUNTS)
    error = np.float64(MARGINS) - y[:, None]
    side = abs((error >= 0) - np.array(levels))
    assert_close(gradients(config, MARGINS, data), (side * error, side))
    assert_close(start(config, data), [expectile(np.float64(y) - COUNTS, level, weights=WEIGHT) for level in levels])


@pytest.mark.parametrize("name", CORE)
def test_starts(name):
    config, _, y, _ = case(name)
    mean = np.average(np.float64(y), weights=WEIGHT)
    expected = {
        "regression_l1": lambda: quantile(y, WEIGHT, 0.5),
        "quantile": lambda: quantile(y, WEIGHT, LEVEL),
        "expectile": lambda: expectile(np.float64(y), LEVEL, weights=WEIGHT),
        "mape": lambda: quantile(y, WEIGHT / np.maximum(1, abs(y)), 0.5),
        "squared_log_error": lambda: np.expm1(np.average(np.log1p(np.float64(y)), weights=WEIGHT)),
        "binary": lambda: logit(mean) / SLOPE,
        "cross_entropy": lambda: logit(mean),
        "multiclass": lambda: np.log(np.bincount(y.astype(int), WEIGHT) / WEIGHT.sum(dtype=np.float64)),
    }.get(name, lambda: mean if name in ("regression", "huber") else np.log(mean))()
    assert_close(start(config, make_data(spoil(y), weight=WEIGHT)), np.ravel(expected))


@pytest.mark.parametrize("name", ["regression", "poisson", "binary", "multiclass"])
def test_with_an_offset_the_first_predictions_average_the_labels(name):
    config, margin, y, _ = case(name)
    data = make_data(spoil(y), weight=WEIGHT, offset=spoil(margin + 5))
    head = resolve_objective(config, data).head
    total = np.float64(with_offset(head, jnp.broadcast_to(start(config, data), margin.shape), data))[KEPT]
    link = {"poisson": np.exp, "binary": lambda m: expit(SLOPE * m), "multiclass": lambda m: softmax(m, 1)}
    labels = np.eye(3)[y.astype(int)] if name == "multiclass" else y
    # The start is near -5, where float32 has steps of 5e-7, and the logistic ones come from a fixed number of steps.
    np.testing.assert_allclose(
        np.average(link.get(name, np.array)(total), 0, WEIGHT[KEPT]), np.average(labels, 0, WEIGHT), rtol=1e-4
    )


@pytest.mark.parametrize(("name", "label"), [("binary", 1), ("binary", 0), ("poisson", 0), ("multiclass", 1)])
def test_constant_labels_give_a_finite_start(name, label):
    config, data = case(name)[0], make_data(np.full(ROWS, label, np.float32), weight=WEIGHT)
    head, margin = resolve_objective(config, data).head, start(config, data)
    assert np.isfinite(margin).all()
    assert_close(head.apply_link(margin.reshape(head.shape(1)))[0], np.eye(3)[label] if head.outputs > 1 else label)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("poisson", [0, 2.5], [-1e-3]),
        ("tweedie", [0, 2.5], [-1]),
        ("squared_log_error", [-0.9, 2.5], [-1]),
        ("gamma", [1e-20, 3], [0, -1]),
        ("binary", [0, 1], [-1, 0.5, 2]),
        ("cross_entropy", [0, 0.5, 1], [-0.1, 1.1]),
        ("multiclass", [0, 2], [-1, 0.5, 3]),
    ],
)
def test_label_rules(name, good, bad):
    for label in bad:
        data = make_data([*good, label])
        task = resolve_objective(case(name)[0], data)
        with pytest.raises(ValueError, match=f"objective='{name}', but row {len(good)} is"):
            check_labels(task, data)
        check_labels(task, data.replace(weight=[1] * len(good) + [0]))
        np.testing.assert_array_equal(task.labels.holds(jnp.float32(data.y)), [True] * len(good) + [False])


@pytest.mark.parametrize(("name", "shape"), [("regression", (4, 2, 2)), ("quantile", (4, 2)), ("multiclass", (4, 3))])
def test_labels_of_the_wrong_shape_are_refused(name, shape):
    with pytest.raises(ValueError, match="y must have shape"):
        resolve_objective(case(name)[0], make_data(np.zeros(shape)))


@pytest.mark.core
def test_autodiff_of_two_outputs_with_a_pytree_of_labels():
    def gaussian(margin, label, params):
        return margin[1] + 0.5 * ((label["y"] - margin[0]) * params["scale"] * jnp.exp(-margin[1])) ** 2

    config = hb.Config(objective=hb.Objective(gaussian, outputs=2, min_hessian=0.01))
    grad, hess = gradients(config, MARGINS[:, :2], make_data({"y": REAL}))
    error, precision = np.float64(MARGINS[:, 0]) - REAL, 1.5**2 * np.exp(-2 * np.float64(MARGINS[:, 1]))
    # The loss uses the device's own exp, and chains about ten roundings.
    np.testing.assert_allclose(grad.T, [error * precision, 1 - error**2 * precision], rtol=3e-6, atol=3e-6)
    by_scale = np.where(error == 0, 1, 2 * error**2 * precision)  # A zero counts as the gradient, which is 1 there.
    np.testing.assert_allclose(hess.T, np.maximum([precision, by_scale], 0.01), rtol=3e-6)


def test_a_negative_hessian_becomes_its_magnitude():
    config = hb.Config(objective=hb.Objective(lambda margin, y, _: jnp.cos(margin)))
    margin = np.float64(MARGINS[:, 0])
    assert_close(gradients(config, MARGINS[:, 0], make_data(REAL)), (-np.sin(margin), np.abs(np.cos(margin))))


def test_a_zero_hessian_becomes_the_gradients_magnitude():
    config = hb.Config(objective=hb.Objective(lambda margin, y, _: 3 * jnp.abs(margin)))
    assert_close(gradients(config, MARGINS[:, 0], make_data(REAL)), (3 * np.sign(MARGINS[:, 0]), 3 + 0 * REAL))


def test_functions_of_all_rows_get_no_junk_from_rows_of_weight_zero():
    objective = hb.Objective(
        gradients=lambda margin, y, weight, _: (margin - weight @ y, 1 + 0 * margin), start=lambda y, weight: weight @ y
    )
    weight = np.arange(len(REAL)) % 2
    data = make_data(REAL).replace(y=np.where(weight, REAL, np.nan), weight=weight)
    state = hb.init(jax.random.key(0), hb.Config(objective=objective), data, 1)
    assert_close(state.margin[0], weight @ REAL)
    assert_close(gradients(state.config, 0 * MARGINS[:, 0], data)[0][1], -weight @ REAL)


def test_given_gradients_and_starts():
    def given(margin, y, weight, params):
        return margin - y, weight * params["scale"]

    data = make_data(REAL, weight=WEIGHT)
    result = gradients(hb.Config(objective=hb.Objective(gradients=given)), MARGINS[:, 0], data)
    assert_close(result, (MARGINS[:, 0] - REAL, np.where(WEIGHT, WEIGHT * 1.5, np.abs(MARGINS[:, 0] - REAL))))
    for first, expected in [(None, [0, 0]), (3, [3, 3]), ((1, 2), [1, 2]), (lambda y, _: y.max(), [REAL.max()] * 2)]:
        objective = hb.Objective(gradients=given, outputs=2, start=first)
        np.testing.assert_array_equal(start(hb.Config(objective=objective), data), expected)


def test_results_of_the_wrong_shape_are_refused():
    data, margin = make_data(REAL), MARGINS[:, :2]
    with pytest.raises(ValueError, match="one float for one row"):
        gradients(hb.Config(objective=hb.Objective(lambda m, y, _: m - y, outputs=2)), margin, data)
    with pytest.raises(ValueError, match=r"each of shape \(200, 2\)"):
        gradients(hb.Config(objective=hb.Objective(gradients=lambda m, y, *_: (m, y), outputs=2)), margin, data)
    with pytest.raises(ValueError, match="start must return a number or 2"):
        start(hb.Config(objective=hb.Objective(jnp.sum, outputs=2, start=lambda y, _: y)), data)


@pytest.mark.core
@pytest.mark.parametrize(
    "weight",
    [np.ones(ROWS), np.full(ROWS, 0.1), COUNTS, WEIGHT, WEIGHT * 1e-25, WEIGHT * 1e37],
    ids=["ones", "tenths", "whole", "real", "tiny", "huge"],
)
def test_weighted_quantiles_by_group(weight):
    rng, levels, weight = np.random.default_rng(2), (0.5, 0.5, 0.123, 0.987), np.float32(weight)
    values = np.float32([REAL, REAL.round(), REAL * 1e30, -np.exp(REAL * 5)])
    # Groups of odd and even sizes, of one row and of none.
    group = np.int32([rng.permutation(np.repeat(range(7), [1, 2, 0, 51, 70, 38, 38])) for _ in levels])
    result = jax.jit(weighted_quantiles, static_argnums=(3, 4))(values, weight, group, 7, levels)
    expected = [
        [quantile(row[member == number], weight[member == number], level) for number in range(7)]
        for row, member, level in zip(values, group, levels, strict=True)
    ]
    np.testing.assert_array_equal(result, expected)
