"""Each training feature against LightGBM, or against what it promises."""

import jax
import numpy as np
import pytest
import runs
from runs import ROWS, RUNS, assert_same_bytes

import hessboost_jax as hb

FEATURES = [name for name in RUNS if name not in runs.SPINE]
SLOW = ("vector-leaves", "quantiles", "mape-goss", "expectiles", "gamma-exact", "tweedie-packed")
SLOW += ("normal", "lognormal-vector", "squared-log", "pairwise", "cox", "aft-normal", "aft-logistic", "aft-extreme")
"""Their kinds of leaves and precisions also have other cases here, or in the grower's or the objectives' tests."""
PLAIN = hb.Hyper(learning_rate=0.3, min_child_samples=1, min_child_weight=5)


@pytest.mark.parametrize(
    "name", [*(runs.slow(name) if name in SLOW else name for name in FEATURES), "multiclass-depthwise", "poisson"]
)
def test_it_learns_and_predict_agrees_with_validation_and_with_a_saved_model(name, tmp_path):
    (model, history), (x, y, columns) = runs.fitted(name), runs.arrays(name, runs.HELD_OUT, 1)
    ((metric, curve),) = history.items()
    assert curve[-1] > curve[0] + 0.03 if metric.startswith("ndcg") else curve[-1] < 0.995 * curve[0]
    hb.save(model, tmp_path / "model")
    assert_same_bytes(hb.load(tmp_path / "model"), model)
    if metric in ("rmse", "mae"):
        error = np.abs(hb.predict(model, x) - y).reshape(len(y), -1) ** (power := 2 if metric == "rmse" else 1)
        expected = np.average(error.mean(1), weights=columns.get("weight")) ** (1 / power)
        np.testing.assert_allclose(curve[-1], expected, rtol=1e-5)  # Float32.


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("regression", {"reg_alpha": 2}),
        ("regression", {"min_split_gain": 30, "max_depth": 1}),
        ("regression", {"max_delta_step": 0.3, "max_depth": 1}),
        ("poisson", {}),
        ("multiclass-depthwise", {"max_depth": 3}),
        ("gamma-exact", {}),
        ("categories", {"scale_pos_weight": 2, "max_depth": 1}),
        ("constrained", {"max_depth": 2}),
    ],
)
def test_trees_are_lightgbms_where_the_bins_are(name, params):
    """LightGBM drops a feature below a node where it had no allowed split, so some cases keep trees shallow."""
    lightgbm = pytest.importorskip("lightgbm")
    run, (x, y, columns) = RUNS[name], runs.arrays(name)
    if run.categorical:  # LightGBM never sends a missing level left.
        x[:, 4:] = np.where(np.isnan(x[:, 4:]), 1, x[:, 4:])
    else:
        x[:, 6] %= 200
    x[:, :4] = np.clip(np.round(x[:, :4] * 3), -6, 6)
    rounds = 12 if params.get("max_depth", 9) < 3 else 3
    columns["weight"] = np.maximum(columns["weight"], 0.5)
    hyper = PLAIN.replace(**params)
    model = runs.fit(name, x, y, hyper, num_rounds=rounds, **columns)[0]

    config = run.config
    params = {name: getattr(hyper, name) for name in ("learning_rate", "reg_lambda", "min_child_weight")} | params
    params |= {"objective": config.objective, "num_class": config.num_classes or 1, "num_leaves": config.max_leaves}
    params |= {"min_data_in_leaf": 0, "min_data_in_bin": 1, "boost_from_average": False, "sigmoid": config.sigmoid}
    if name == "constrained":
        params |= {"monotone_constraints": config.monotone_constraints}
        params |= {"interaction_constraints": list(map(list, config.interaction_constraints))}
    base = np.asarray(hb.predict(model, x, raw=True, rounds=0))
    start = base + columns.get("offset", 0)
    data = lightgbm.Dataset(x, y, weight=columns["weight"], init_score=start, categorical_feature=list(run.categorical))
    expected = lightgbm.train(params | {"verbose": -1, "num_threads": 1}, data, rounds).predict(x, raw_score=True)
    np.testing.assert_allclose(hb.predict(model, x, raw=True) - base, expected, atol=1e-5)  # Float32 leaves.


def paths(model):
    """The set of features on each path from a root to a leaf."""
    trees = jax.device_get(model.trees)

    def below(tree, split, seen):
        if split < 0:
            return [seen]
        seen = seen | {trees.feature[tree][split]}
        return below(tree, trees.left[tree][split], seen) + below(tree, trees.right[tree][split], seen)

    return [path for tree in np.ndindex(trees.depth.shape) if trees.depth[tree] for path in below(tree, 0, set())]


@pytest.mark.parametrize("seed", range(4))
def test_constraints_hold_whatever_the_labels(seed):
    config, rng = RUNS["constrained"].config, np.random.default_rng(seed)
    x, y, _ = runs.arrays("constrained")
    y = y * rng.choice([-1, 1]) + 3 * np.sin(np.nan_to_num(x[:, :4]) * rng.normal(size=4) * 3).sum(1)
    hyper = runs.SAMPLED.replace(learning_rate=0.5, min_child_samples=2, reg_lambda=seed, max_delta_step=seed % 2)
    model = runs.fit("constrained", y=y * 10.0 ** (seed - 1), hyper=hyper, seed=seed)[0]
    used = paths(model)
    assert all(any(path <= set(each) for each in config.interaction_constraints) for path in used)
    assert {1, 2, 3} in used
    for feature in np.flatnonzero(config.monotone_constraints):
        rows = np.repeat(x[:50, None], 200, 1)
        rows[:, :, feature] = np.r_[-np.inf, np.linspace(-3, 3, 198), np.inf]
        steps = np.diff(hb.predict(model, rows, raw=True)) * config.monotone_constraints[feature]
        assert steps.min() >= 0
        assert steps.max() > 0


@pytest.mark.parametrize("scale", [2.0**-12, 2.0**12])
def test_monotone_median_leaves_do_not_depend_on_the_scale_of_the_labels(scale):
    x, y, _ = runs.arrays("l1-goss")
    model = runs.fit("l1-goss", y=y * scale)[0]
    assert_same_bytes(hb.leaves(model) / scale, hb.leaves(runs.fitted("l1-goss")[0]))
    rows = np.repeat(x[:50, None], 100, 1)
    rows[:, :, 1] = np.linspace(-3, 3, 100)
    assert np.diff(hb.predict(model, rows)).min() >= 0


def test_missing_and_unseen_levels_go_together_and_not_with_level_zero():
    x = runs.arrays("categories")[0]
    model = runs.fit("categories", y=np.isnan(x[:, 5]) | (x[:, 5] == 7), num_rounds=30)[0]
    rows = np.tile(x[0], (5, 1))
    rows[:, 5] = np.nan, 99, -1, 7, 0
    found = np.asarray(hb.predict(model, rows))
    assert found[0] == found[1] == found[2] > 0.5
    assert found[3] > 0.5 > found[4]


@pytest.mark.slow
def test_thousands_of_levels_and_bins_and_a_named_missing_value():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 3000, (30_000, 2)).astype(np.float32)
    x[::10, 1] = -999
    effect = rng.choice([0.0, 1.0], 3000, p=[0.99, 0.01])
    y = effect[x[:, 0].astype(int)] + 2 * ((x[:, 1] > 1234) | (x[:, 1] == -999))
    hyper = hb.Hyper(learning_rate=1, reg_lambda=0, min_child_samples=1, cat_smooth=0, cat_l2=0, min_data_per_group=1)
    config = hb.Config(max_leaves=8, max_cat_threshold=40)
    model = hb.fit(x, y, config, hyper, num_rounds=2, categorical=[0], max_bins=4000, missing=-999)
    np.testing.assert_allclose(hb.predict(model, x), y, atol=1e-5)  # Float32 leaves.
    assert hb.predict(model, np.float32([0, np.nan])) == hb.predict(model, np.float32([0, -999]))


def rows_used(model):
    return np.asarray(model.trees.leaf_rows).sum((1, 2))


def test_bagging_draws_its_share_and_keeps_a_draw_for_subsample_freq_rounds():
    counts = rows_used(runs.fitted("regression")[0])
    counted = np.count_nonzero(runs.arrays("regression")[2]["weight"])
    assert np.array_equal(counts[::2], counts[1::2])
    assert len(set(counts)) > 20
    assert abs(counts.mean() / counted - 0.8) < 0.005  # Four standard errors.


def test_bagging_by_query_keeps_queries_whole():
    data = runs.datasets("ranking")[0]
    sizes = np.repeat([1, 500, 1500], [1, 500, 1500])
    state = hb.init(
        jax.random.key(0), hb.Config(sampling="query", max_leaves=2), data.replace(group=sizes, weight=None), 40
    )
    state = hb.train(state, data.replace(group=sizes, weight=None), hb.Hyper(subsample=0.5), 40)[0]
    assert set(rows_used(state.model)) == {0, 1, 500, 501, 1500, 1501, 2000, 2001}


@pytest.mark.parametrize(("setting", "most"), [("bytree", [2, 2]), ("bylevel", [2, 7]), ("bynode", [7, 7])])
def test_column_sampling(setting, most):
    hyper = hb.Hyper(learning_rate=0.01, **{f"colsample_{setting}": 0.3})
    trees = jax.device_get(runs.fit("regression", hyper=hyper)[0].trees)
    per_level, per_tree = [], []
    for feature, left, right in zip(trees.feature[:, 0], trees.left[:, 0], trees.right[:, 0], strict=True):
        level, seen = np.array([0]), []
        while len(level):
            seen.append(set(feature[level]))
            level = np.r_[left[level], right[level]]
            level = level[level >= 0]
        per_level.append(max(map(len, seen)))
        per_tree.append(len(set.union(*seen)))
    assert [2 if max(counts) == 2 else 7 for counts in (per_level, per_tree)] == most
    assert len(set(trees.feature[:, 0, 0])) >= 5


def test_goss_keeps_all_rows_at_first_and_then_weighs_its_draw_up():
    weight = np.random.default_rng(0).uniform(1, 1.1, ROWS)
    model = runs.fit("l1-goss", weight=weight)[0]
    counts, hessian = rows_used(model), np.asarray(model.trees.leaf_hessian).view(np.float32).sum((1, 2))
    assert counts[:5].tolist() == [ROWS] * 5
    assert abs(counts[5:].mean() / ROWS - 0.3) < 0.003  # Four standard errors, as below.
    assert abs(hessian[5:].mean() / weight.sum() - 1) < 0.022


def test_quantile_leaves_are_weighted_quantiles_of_the_residuals():
    x, y, columns = runs.arrays("quantiles")
    model = runs.fit("quantiles", hyper=hb.Hyper(learning_rate=1), num_rounds=1)[0]
    leaf, found = np.asarray(hb.leaf_index(model, x)), np.asarray(hb.predict(model, x))
    for output, level in enumerate((0.1, 0.5, 0.9)):
        for number in np.unique(leaf[:, output]):
            rows = leaf[:, output] == number
            expected = np.quantile(y[rows], level, weights=columns["weight"][rows], method="inverted_cdf")
            np.testing.assert_allclose(found[rows, output], expected, atol=1e-6)  # Float32 residuals.


def test_vector_leaves_hold_each_outputs_own_step():
    x, y, columns = runs.arrays("two-outputs")
    model = runs.fit("two-outputs", y=np.stack([x[:, 0] > 0, 5.0 * (x[:, 1] > 1)], 1), hyper=PLAIN, num_rounds=1)[0]
    assert hb.leaves(model).shape == (1, 1, 15, 2)
    assert hb.feature_importance(model)[:2].min() > 50
    model = runs.fit("two-outputs", hyper=PLAIN, num_rounds=1)[0]
    leaf, weight = np.asarray(hb.leaf_index(model, x))[:, 0], columns["weight"]
    residual = y - np.average(y, 0, weight)
    expected = [0.3 * np.bincount(leaf, weight * column) / (np.bincount(leaf, weight) + 1) for column in residual.T]
    np.testing.assert_allclose(hb.leaves(model)[0, 0].T, expected, atol=1e-6)  # Float32 leaves.


def test_a_forest_averages_trees_that_all_fit_the_first_gradients():
    model, x = runs.fitted("entropy-forest")[0], runs.arrays("entropy-forest")[0]
    values = np.float64(hb.leaves(model)[:, 0, :, 0])[np.arange(100), hb.leaf_index(model, x)]
    base = hb.predict(model, x, raw=True, rounds=0)
    np.testing.assert_allclose(hb.predict(model, x, raw=True) - base, values.mean(1), atol=1e-5)  # Float32 sums.
    assert 0.8 < values[:, 50:].std() / values[:, :50].std() < 1.25
    np.testing.assert_allclose(hb.predict_stages(model, x, raw=True)[9] - base, values[:, :10].mean(1), atol=1e-5)


def test_dart_scales_dropped_trees_and_the_new_one_as_lightgbm_does():

    hyper = hb.Hyper(learning_rate=0.6, drop_rate=1, skip_drop=0, max_drop=0, huber_delta=1e3)
    model = runs.fit("huber-dart", hyper=hyper, num_rounds=3)[0]
    # With every earlier tree dropped, each round fits the first gradients again.
    first = runs.fit("huber-dart", hyper=hyper.replace(skip_drop=1), num_rounds=1)[0]
    expected = np.array([1 / 2 * 2 / 3, 1 / 2 * 2 / 3, 1 / 3])[:, None, None, None] * hb.leaves(first)
    np.testing.assert_allclose(hb.leaves(model), expected, atol=1e-5)  # Float32 margins, taken apart again.


def test_ranges_and_stages():
    model, x = runs.fitted("multiclass-depthwise")[0], runs.table(20, 3)[0]
    stages = hb.predict_stages(model, x, raw=True)
    for count in (1, 40, 100):
        assert_same_bytes(stages[count - 1], hb.predict(model, x, raw=True, rounds=count))
    later = hb.predict(model, x, raw=True, rounds=(40, 100))
    np.testing.assert_allclose(stages[39] + later, stages[-1], atol=1e-5)  # The sums are in another order.
    np.testing.assert_allclose(hb.predict(model, x), jax.nn.softmax(stages[-1]), atol=1e-6)  # Another exp.
