"""The built-in metrics against scikit-learn, LightGBM and NumPy, and users' own metrics."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import sharded_runs
from scipy.special import expit, huber, softmax
from scipy.stats import poisson

import hessboost_jax as hb
from hessboost_jax import Metric
from hessboost_jax._objectives.metrics import normalise_metrics, resolve_metrics
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._settings.hyper import on_device

ROWS = 300
HYPER = on_device(hb.Hyper(huber_delta=0.7, tweedie_variance_power=1.3))[0]
RNG = np.random.default_rng(0)
WEIGHT = np.float32(RNG.uniform(0.1, 3, ROWS) * (np.arange(ROWS) % 7 > 0))
KEPT = WEIGHT > 0
W = WEIGHT[KEPT].astype(np.float64)
# Rounded, so that there are ties.
MARGINS = np.float32(RNG.normal(0, 1.5, (ROWS, 3)).round(1))
MARGIN = MARGINS[:, 0]
TARGETS = np.float32(MARGINS + RNG.normal(size=(ROWS, 3)))
FLAGS = np.float32(TARGETS > 0)
CLASSES = TARGETS.argmax(1)
COUNTS = np.float32(RNG.poisson(np.exp(MARGIN)))
GRADES = np.clip(TARGETS[:, 0].round(), 0, 3)
GROUP = RNG.permutation(np.repeat(np.arange(30), [150, 40, 1, 1, *[4] * 24, 6, 6]))
# Each term is good to a few float32 roundings, and sums add no more.
TOLERANCE = 2e-6


@pytest.fixture
def sk():
    return pytest.importorskip("sklearn.metrics")


def make_data(y, weight=None, group=None):
    x = np.zeros((len(jax.tree.leaves(y)[0]) if isinstance(y, dict) else len(y), 1), np.float32)
    return hb.dataset(hb.fit_bins(x), x, y, weight=weight, group=group)


def resolve(metrics, config, data):
    return resolve_metrics(metrics, resolve_objective(config, data), config, data)


@functools.partial(jax.jit, static_argnums=(0, 1))
def score(metrics, config, margin, data, hyper=HYPER):
    return jnp.stack([scorer.score(margin, data, hyper) for scorer in resolve(metrics, config, data)])


def spoil(values):
    """NaN in the rows of weight 0."""
    return np.where(KEPT, values.T, np.nan).T.astype(np.float32)


def kept(*arrays):
    return [array[KEPT].astype(np.float64) for array in arrays]


def assert_scores(config, margin, y, expected, group=None):
    data = make_data(spoil(y), WEIGHT, group)
    resolve(tuple(expected), config, data)
    result = score(tuple(expected), config, spoil(margin), data)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, list(expected.values()), rtol=TOLERANCE)


def binary_error(sk, y, p, weight):
    """The mean over both ways to break a tie."""
    return np.mean([sk.zero_one_loss(y, chosen, sample_weight=weight) for chosen in (p > 0.5, p >= 0.5)])


def bits(x):
    return np.asarray(x).view(np.int32)


@pytest.mark.parametrize("columns", [0, slice(None)], ids=["one", "several"])
def test_regression(sk, columns):
    margin, y = kept(MARGINS[:, columns], TARGETS[:, columns])
    expected = {
        "rmse": sk.mean_squared_error(y, margin, sample_weight=W) ** 0.5,
        "l2": sk.mean_squared_error(y, margin, sample_weight=W),
        "mae": sk.mean_absolute_error(y, margin, sample_weight=W),
        "huber": np.average(huber(0.7, margin - y), 0, W).mean(),
    }
    assert_scores(hb.Config(), MARGINS[:, columns], TARGETS[:, columns], expected)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_rmse_of_errors_whose_squares_leave_float32(size):
    result = score("rmse", hb.Config(), np.float32([3 * size, -4 * size]), make_data([0.0, 0.0]))
    np.testing.assert_allclose(result, size * 12.5**0.5, rtol=TOLERANCE)


def test_quantile(sk):
    levels, (margin, y) = (0.1, 0.5, 0.8), kept(MARGINS, TARGETS[:, 0])
    each = [sk.mean_pinball_loss(y, margin[:, k], sample_weight=W, alpha=level) for k, level in enumerate(levels)]
    config = hb.Config(objective="quantile", quantiles=levels)
    assert_scores(config, MARGINS, TARGETS[:, 0], {"quantile": np.mean(each)})


def test_deviances(sk):
    margin, y = kept(MARGIN, COUNTS)
    expected = {"poisson": sk.mean_poisson_deviance(y, np.exp(margin), sample_weight=W)}
    assert_scores(hb.Config(objective="poisson"), MARGIN, COUNTS, expected)
    expected = {"gamma": sk.mean_gamma_deviance(y + 0.25, np.abs(margin) + 1, sample_weight=W)}
    assert_scores(hb.Config(), np.abs(MARGIN) + 1, COUNTS + 0.25, expected)


@pytest.mark.parametrize("power", [1, 1 + 2**-20, 1.25, 1.75, 2 - 2**-20, 2])
def test_tweedie_deviance_up_to_both_ends(sk, power):
    labels = COUNTS + np.float32(power == 2)
    margin, y = kept(MARGIN, labels)
    hyper = on_device(hb.Hyper(tweedie_variance_power=power))[0]
    result = score(None, hb.Config(objective="tweedie"), MARGIN, make_data(labels, WEIGHT), hyper)
    expected = sk.mean_tweedie_deviance(y, np.exp(margin), sample_weight=W, power=power)
    np.testing.assert_allclose(result, expected, rtol=TOLERANCE)


@pytest.mark.parametrize("columns", [0, slice(None)], ids=["one", "several"])
def test_binary(sk, columns):
    margin, y = (array.reshape(len(W), -1) for array in kept(MARGINS[:, columns], FLAGS[:, columns]))
    pairs = list(zip(y.T, expit(2 * margin.T), strict=True))
    expected = {
        "binary_logloss": np.mean([sk.log_loss(y, p, sample_weight=W) for y, p in pairs]),
        "error": np.mean([binary_error(sk, y, p, W) for y, p in pairs]),
        "auc": np.mean([sk.roc_auc_score(y, p, sample_weight=W) for y, p in pairs]),
        "mse": np.mean([sk.brier_score_loss(y, p, sample_weight=W) for y, p in pairs]),
    }
    assert_scores(hb.Config(objective="binary", sigmoid=2.0), MARGINS[:, columns], FLAGS[:, columns], expected)


def test_a_fractional_label_is_part_positive_and_part_negative(sk):
    shares = np.float32(expit(TARGETS[:, 0]))
    margin, y = kept(MARGIN, shares)
    split, p, weight = np.repeat([1, 0], len(y)), np.tile(expit(margin), 2), np.append(W * y, W * (1 - y))
    expected = {
        "logloss": sk.log_loss(split, p, sample_weight=weight),
        "error": binary_error(sk, split, p, weight),
        "auc": sk.roc_auc_score(split, p, sample_weight=weight),
    }
    assert_scores(hb.Config(objective="cross_entropy"), MARGIN, shares, expected)


@pytest.mark.core
def test_saturated_probabilities_lose_nothing():
    result = score(("logloss", "auc"), hb.Config(objective="binary"), np.float32([200, 300]), make_data([0, 1]))
    np.testing.assert_array_equal(result, [100, 1])


def test_auc_is_exact_where_float32_running_sums_would_stall(sk):
    rng = np.random.default_rng(1)
    margin = np.float32(rng.normal(size=100_000).round(3))
    y, weight = rng.random(len(margin)) < expit(margin - 6), np.float32(rng.lognormal(0, 3, len(margin)))
    order = rng.permutation(len(y))
    first, second = (
        score("auc", hb.Config(), margin[rows], make_data(y[rows], weight[rows])) for rows in (slice(None), order)
    )
    assert bits(first) == bits(second)
    np.testing.assert_allclose(first, sk.roc_auc_score(y, margin, sample_weight=np.float64(weight)), rtol=TOLERANCE)


def squared(margin, label, _):
    return jnp.sum((margin - label) ** 2)


@pytest.mark.parametrize(
    "config",
    [
        hb.Config(objective="multiclass", num_classes=3),
        hb.Config(objective=hb.Objective(squared, outputs=3, link=hb.portable.softmax)),
    ],
    ids=["built in", "own link"],
)
def test_multiclass(sk, config):
    margin, y = kept(MARGINS, CLASSES)
    p = softmax(margin, 1)
    by_class_order = [np.array(order)[margin[:, order].argmax(1)] for order in itertools.permutations(range(3))]
    assert np.any(by_class_order[0] != by_class_order[-1])
    expected = {
        "mlogloss": sk.log_loss(y, p, sample_weight=W),
        "multi_error": np.mean([sk.zero_one_loss(y, chosen, sample_weight=W) for chosen in by_class_order]),
    }
    # Rounding decides ties between equal probabilities, so AUC is compared on the library's own.
    own = np.asarray(hb.portable.softmax(MARGINS))[KEPT]
    expected["auc"] = sk.roc_auc_score(y, own, sample_weight=W, multi_class="ovr")
    assert_scores(config, MARGINS, CLASSES, expected)


def test_an_objective_with_a_link(sk):
    margin, y = kept(MARGIN, FLAGS[:, 0])
    expected = {
        "loss": np.average((margin - y) ** 2, weights=W),
        "logloss": sk.log_loss(y, expit(margin), sample_weight=W),
        "error": binary_error(sk, y, expit(margin), W),
    }
    assert_scores(hb.Config(objective=hb.Objective(squared, link=hb.portable.sigmoid)), MARGIN, FLAGS[:, 0], expected)


def loop_ndcg(sk, margin, cutoff, gains):
    values, weights = [], []
    for query in np.unique(GROUP[KEPT]):
        rows = np.flatnonzero(KEPT & (query == GROUP))
        gain = np.array(gains)[GRADES[rows].astype(int)]
        # scikit-learn needs two rows, so it gets a last one without gain.
        values.append(sk.ndcg_score([[*gain, 0]], [[*margin[rows], -ROWS]], k=cutoff) if gain.any() else 1)
        weights.append(WEIGHT[rows].mean(dtype=np.float64))
    return np.average(values, weights=weights)


@pytest.mark.parametrize("gains", [None, (0, 1, 1, 10, *range(10, 999))])
def test_ndcg(sk, gains):
    for margin in (MARGIN, np.sign(MARGIN), 0 * MARGIN):
        cutoffs = {"ndcg@3": 3, "ndcg": None}
        expected = {name: loop_ndcg(sk, margin, k, gains or (0, 1, 3, 7)) for name, k in cutoffs.items()}
        assert_scores(hb.Config(objective="lambdarank", label_gain=gains), margin, GRADES, expected, GROUP)


def test_ndcg_of_tied_scores_does_not_depend_on_the_order_of_the_rows(sk):
    config, best_first = hb.Config(objective="lambdarank"), np.argsort(-GRADES)
    for margin in (np.sign(MARGIN), 0 * MARGIN):
        found = [
            score(None, config, margin[rows], make_data(GRADES[rows], group=GROUP[rows]))
            for rows in (best_first, best_first[::-1], np.arange(ROWS))
        ]
        assert bits(found[0]) == bits(found[1]) == bits(found[2])
    gains = [np.append(2 ** GRADES[query == GROUP] - 1, 0) for query in np.unique(GROUP)]
    each = [sk.ndcg_score([gain], [[0] * (len(gain) - 1) + [-1]], k=10) if gain.any() else 1 for gain in gains]
    np.testing.assert_allclose(found[0], np.mean(each), rtol=TOLERANCE)


@pytest.mark.slow
def test_ties_deep_in_a_long_query_keep_their_digits(sk):
    margin, y = np.float32(-(np.arange(20_000) // 2)), np.arange(20_000) == 19_998
    found = score("ndcg", hb.Config(objective="lambdarank"), margin, make_data(y, group=np.zeros(len(y))))
    np.testing.assert_allclose(found, sk.ndcg_score([y], [margin]), rtol=TOLERANCE)


def test_ndcg_without_ties_matches_lightgbm():
    lightgbm = pytest.importorskip("lightgbm")
    order, history = np.argsort(GROUP, kind="stable"), {}
    x, margin = np.zeros((ROWS, 1)), TARGETS[:, 1]
    data = lightgbm.Dataset(x, GRADES[order], group=np.bincount(GROUP), init_score=margin[order])
    settings = {"objective": "lambdarank", "eval_at": [10], "verbose": -1, "num_threads": 1}
    lightgbm.train(settings, data, 1, valid_sets=[data], callbacks=[lightgbm.record_evaluation(history)])
    config, data = hb.Config(objective="lambdarank"), make_data(GRADES, group=GROUP)
    np.testing.assert_allclose(score(None, config, margin, data), history["training"]["ndcg@10"], rtol=TOLERANCE)
    assert score(None, config, GRADES, data) == 1


def test_bits_do_not_depend_on_vmap_or_on_rows_of_weight_zero():
    names, config, y = ("logloss", "auc", "rmse", "ndcg@5"), hb.Config(objective="binary"), FLAGS[:, 0]
    data = make_data(y, group=GROUP)
    sweep = jax.jit(jax.vmap(lambda weight: score(names, config, MARGIN, data.replace(weight=weight))))
    swept = sweep(np.stack([np.ones_like(WEIGHT), WEIGHT]))
    alone = score(names, config, MARGIN[KEPT], make_data(y[KEPT], WEIGHT[KEPT], GROUP[KEPT]))
    np.testing.assert_array_equal(bits(swept[1]), bits(alone))
    assert np.all(swept[0] != swept[1])


def test_what_the_host_could_not_check_gives_nan():
    names, config, data = ("error", "auc"), hb.Config(objective="binary"), make_data([0, 1, 1])
    margin = np.float32([-1, 1, 2])
    np.testing.assert_array_equal(score(names, config, margin, data), [0, 1])
    assert np.isnan(score(names, config, np.float32([0, np.nan, 2]), data)).all()
    assert np.isnan(score(names, config, margin, data.replace(y=[0, 1, 2]))).all()
    np.testing.assert_array_equal(np.isnan(score(names, config, margin, data.replace(y=[1, 1, 1]))), [False, True])


@pytest.mark.core
def test_own_metrics():
    def bias(prediction, y, weight):
        return jnp.average(prediction - y, weights=weight)

    config, (margin, y) = hb.Config(objective="poisson"), kept(MARGIN, COUNTS)
    metrics = normalise_metrics([bias, Metric(bias, name="raw", raw=True, higher_is_better=True), "l1"])
    data = make_data(spoil(COUNTS), WEIGHT)
    described = [(scorer.name, scorer.higher_is_better) for scorer in resolve(metrics, config, data)]
    assert described == [("bias", False), ("raw", True), ("l1", False)]
    expected = [np.average(value - y, weights=W) for value in (np.exp(margin), margin)]
    # The function's own float32 sum is good to about 1e-6 of the terms, which are near 1.
    np.testing.assert_allclose(score(metrics, config, spoil(MARGIN), data)[:2], expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"'metric' must return one number .* shape \(300,\)"):
        score(lambda prediction, y, weight: prediction - y, config, MARGIN, data)


def test_names_and_directions():
    assert normalise_metrics(None) is None
    assert normalise_metrics("auc") == normalise_metrics(["auc"]) == ("auc",)
    assert hash(normalise_metrics(squared)) == hash(normalise_metrics([Metric(squared, name="squared")]))
    scorers = resolve(
        ["auc", "ndcg@2", "ndcg", "error"], hb.Config(objective="binary"), make_data([0, 1], group=[0, 0])
    )
    assert [scorer.higher_is_better for scorer in scorers] == [True, True, True, False]


@pytest.mark.parametrize(
    ("metrics", "error", "message"),
    [
        ("loglos", ValueError, "Did you mean 'logloss'"),
        ("AUC", ValueError, "Did you mean 'auc'"),
        ("ndcg@0", ValueError, "Did you mean 'ndcg@10'"),
        (["auc", "auc"], ValueError, "'auc' twice"),
        ([lambda *_: 0, lambda *_: 1], ValueError, "'metric' twice"),
        ([], ValueError, "empty"),
        ({"auc", "error"}, TypeError, "or a list of them"),
    ],
)
def test_bad_metrics_are_refused(metrics, error, message):
    with pytest.raises(error, match=message):
        normalise_metrics(metrics)


@pytest.mark.parametrize(
    ("metric", "settings", "y", "message"),
    [
        ("ndcg", {}, [0, 1, 1], "needs group"),
        ("logloss", {}, [0, 1, 1], "needs probabilities"),
        ("error", {"objective": hb.Objective(squared)}, [0, 1, 1], "needs probabilities"),
        ("logloss", {"objective": hb.Objective(squared, outputs=2)}, [0, 1, 1], "needs probabilities"),
        ("rmse", {"objective": "multiclass", "num_classes": 3}, [0, 1, 2], r"predictions have shape \(3, 3\)"),
        ("quantile", {}, [0, 1, 1], "levels from objective='quantile'"),
        ("loss", {}, [0, 1, 1], "Use 'rmse'"),
        (None, {"objective": hb.Objective(gradients=squared)}, [0, 1, 1], "Pass metrics="),
        ("rmse", {"objective": hb.Objective(squared)}, {"a": np.zeros(3)}, "y is a pytree"),
        ("auc", {}, [0, 1, 2], "from 0 to 1 for metric 'auc', but row 2 is 2"),
        ("auc", {"objective": "binary"}, [1, 1, 1], "no negative row"),
        ("auc", {"objective": "multiclass", "num_classes": 3}, [0, 2, 2], "no positive row for output 1"),
        ("gamma", {"objective": "poisson"}, [1, 0, 2], "above 0 for metric 'gamma', but row 1 is 0"),
    ],
)
def test_metrics_that_do_not_suit_are_refused(metric, settings, y, message):
    with pytest.raises(ValueError, match=message):
        resolve(metric, hb.Config(**settings), make_data(y))


def test_a_function_of_another_library_is_refused():
    for function in (lambda prediction: 0.0, lambda estimator, x, y, weight: 0.0):
        with pytest.raises(TypeError, match=r"JAX function\(prediction, y, weight\)"):
            Metric(function)


def test_average_precision_is_scikit_learns(sk):
    found = score("average_precision", hb.Config(objective="binary"), MARGINS, make_data(spoil(FLAGS), WEIGHT))
    expected = sk.average_precision_score(FLAGS[KEPT], MARGINS[KEPT], sample_weight=W)
    np.testing.assert_allclose(found, expected, rtol=TOLERANCE)
    with pytest.raises(ValueError, match="there is no positive row"):
        resolve("average_precision", hb.Config(objective="binary"), make_data(0 * MARGIN))


def test_r2_and_rmsle_are_scikit_learns(sk):
    y, predicted = np.abs(TARGETS) * np.float32([1, 1e25, 3]), np.abs(MARGINS) * np.float32([1, 1e25, 1])
    found = score(("r2", "rmsle"), hb.Config(), predicted, make_data(spoil(y), WEIGHT))
    pair = np.float64(y[KEPT]), np.float64(predicted[KEPT])
    expected = sk.r2_score(*pair, sample_weight=W), np.sqrt(sk.mean_squared_log_error(*pair, sample_weight=W))
    np.testing.assert_allclose(found, expected, rtol=TOLERANCE, atol=TOLERANCE)
    with pytest.raises(ValueError, match="the labels are all the same"):
        resolve("r2", hb.Config(), make_data(np.where(KEPT, 2, 3), WEIGHT))


def by_xgboost(names, objective, margin, y, **columns):
    xgboost = pytest.importorskip("xgboost")
    rows = xgboost.DMatrix(np.zeros((len(y), 1)), y, base_margin=margin, **columns)
    booster = xgboost.train({"objective": objective, "eval_metric": list(names), "nthread": 1}, rows, 0)
    return [float(entry.split(":")[1]) for entry in booster.eval(rows).split()[1:]]


def test_likelihoods_are_xgboosts():
    names, y = ("poisson-nloglik", "gamma-nloglik", "tweedie-nloglik@1.7"), COUNTS + np.float32(0.25)
    found = score((*names, "tweedie-nloglik"), hb.Config(objective="poisson"), MARGIN, make_data(spoil(y), WEIGHT))
    expected = by_xgboost((*names, "tweedie-nloglik@1.3"), "count:poisson", MARGIN, y, weight=WEIGHT)
    np.testing.assert_allclose(found, expected, rtol=TOLERANCE)


@pytest.mark.parametrize("count", [0, 1, 3, 4, 50, 1e6])
def test_the_poisson_likelihood_keeps_its_digits_at_any_count(count):
    log_mean = np.full(ROWS, np.log(count + 0.5), np.float32)
    found = score("poisson-nloglik", hb.Config(objective="poisson"), log_mean, make_data(0 * MARGIN + count))
    np.testing.assert_allclose(found, -poisson.logpmf(count, np.exp(np.float64(log_mean[0]))), rtol=TOLERANCE)


def test_map_is_xgboosts_and_takes_the_mean_over_the_orders_of_ties():
    names, config, order = ("map@3", "map"), hb.Config(objective="lambdarank"), np.argsort(GROUP)
    distinct = np.float32(MARGIN + np.arange(ROWS) / 1e4)
    expected = by_xgboost(("map@3", f"map@{ROWS}"), "rank:map", distinct[order], GRADES[order] > 0, qid=GROUP[order])
    found = score(names, config, distinct, make_data(GRADES, np.ones(ROWS), GROUP))
    np.testing.assert_allclose(found, expected, rtol=TOLERANCE)

    def of_query(y, margin, cutoff):
        orders = [list(each) for each in itertools.permutations(range(len(y))) if all(np.diff(margin[list(each)]) <= 0)]
        precisions = [(np.cumsum(y[each]) / np.arange(1, len(y) + 1) * y[each])[:cutoff].sum() for each in orders]
        return np.mean(precisions) / min(y.sum(), cutoff) if y.any() else 1

    weight, tied = WEIGHT * (GROUP > 1), np.sign(MARGIN)
    queries = [rows for query in range(30) if (rows := (query == GROUP) & (weight > 0)).any()]
    values = [[of_query(GRADES[rows] > 0, tied[rows], cutoff) for cutoff in (3, ROWS)] for rows in queries]
    expected = np.average(values, 0, [weight[rows].mean() for rows in queries])
    np.testing.assert_allclose(score(names, config, tied, make_data(GRADES, weight, GROUP)), expected, rtol=TOLERANCE)


def test_early_stopping_knows_which_metrics_should_rise():
    names = ("r2", "average_precision", "map@2", "rmsle", "poisson-nloglik")
    scorers = resolve(names, hb.Config(objective="binary"), make_data(FLAGS[:, 0], None, GROUP))
    assert [each.higher_is_better for each in scorers] == [True, True, True, False, False]


@pytest.mark.parametrize(("name", "hint"), [("map@0", "'map@10'"), ("tweedie-nloglik@1.0", "strictly between 1 and 2")])
def test_a_bad_number_in_a_name_is_refused(name, hint):
    with pytest.raises(ValueError, match=hint):
        normalise_metrics(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", runs.METRICS)
def test_shards_and_padding_change_no_bit_of_a_score(name):
    sets, mesh = runs.datasets(name), sharded_runs.mesh(3)
    expected = runs.scored(name, *sets)
    assert np.isfinite(jax.tree.leaves(expected)).all()
    runs.assert_same_bytes(runs.scored(name, *(hb.shard(each, mesh) for each in sets)), expected)
    runs.assert_same_bytes(runs.fit(name, num_rounds=5, metrics=runs.METRICS[name])[1], expected["valid"])
