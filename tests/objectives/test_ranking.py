"""Queries and LambdaRank's gradients, against loops in float64 and against LightGBM."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hessboost_jax as hb
from hessboost_jax._data.queries import find_queries
from hessboost_jax._objectives.resolve import check_labels, resolve_objective
from hessboost_jax._settings.hyper import on_device

HYPER = on_device(hb.Hyper())[0]
SIZES = [1, 2, 3, 5, 8, 16, 17, 29, 30, 31, 32, 33, 64, 150, 7, 7]


def make_data(y, group, weight=None):
    x = np.zeros((len(y), 1), np.float32)
    return hb.dataset(hb.fit_bins(x), x, y, group=group, weight=weight)


@functools.partial(jax.jit, static_argnums=0)
def gradients(config, margin, data):
    return jnp.stack(resolve_objective(config, data).gradients(margin, data, HYPER))


def ranker(**settings):
    return hb.Config(objective="lambdarank", **settings)


def sample(sizes, seed=0):
    """Shuffled rows whose scores have many ties, and a tenth of which have weight 0 and no label."""
    rng = np.random.default_rng(seed)
    group = rng.permutation(np.repeat(rng.permutation(len(sizes)) * 7 - 20, sizes))
    margin = np.where(rng.random(len(group)) < 0.5, rng.integers(-2, 3, len(group)), rng.normal(0, 2, len(group)))
    weight = np.where(rng.random(len(group)) < 0.1, 0, rng.uniform(0.5, 2, len(group)))
    y = np.where(weight > 0, rng.choice(5, len(group), p=[0.5, 0.25, 0.15, 0.07, 0.03]), np.nan)
    return margin.astype(np.float32), y, group, weight


def reference(config, margin, y, group, weight):
    """The gradient, the Hessian, and the summed magnitudes of the gradient's terms."""
    gains = config.label_gain or [2.0**grade - 1 for grade in range(31)]
    cutoff, slope = config.lambdarank_truncation_level, config.sigmoid
    result, score = np.zeros((3, len(y))), margin.astype(np.float64)
    for query in np.unique(group):
        rows = sorted(np.flatnonzero((group == query) & (weight > 0)), key=lambda row: -score[row])
        best_first = sorted((int(y[row]) for row in rows), reverse=True)[:cutoff]
        ideal = sum(gains[grade] / np.log2(2 + rank) for rank, grade in enumerate(best_first))
        if ideal == 0:
            continue
        for i, upper in enumerate(rows[:cutoff]):
            for j, lower in enumerate(rows[i + 1 :], i + 1):
                if y[upper] == y[lower]:
                    continue
                better, worse = (upper, lower) if y[upper] > y[lower] else (lower, upper)
                lead = score[better] - score[worse]
                change = (gains[int(y[better])] - gains[int(y[worse])]) / ideal
                change *= 1 / np.log2(2 + i) - 1 / np.log2(2 + j)
                if config.lambdarank_norm and score[rows[0]] != score[rows[-1]]:
                    change /= 0.01 + abs(lead)
                wrong, right = 1 / (1 + np.exp(slope * lead)), 1 / (1 + np.exp(-slope * lead))
                pull = slope * change * wrong
                result[:, better] += -pull, pull * slope * right, pull
                result[:, worse] += pull, pull * slope * right, pull
        if config.lambdarank_norm and (total := result[2, rows].sum()) > 0:
            result[:, rows] *= np.log2(1 + total) / total
    return result


@pytest.mark.parametrize("norm", [True, False])
def test_the_pairwise_loss_gives_xgboosts_leaves(norm):
    xgboost = pytest.importorskip("xgboost")
    rng, group = np.random.default_rng(0), np.repeat(np.arange(len(SIZES)), SIZES)
    margin, y = np.float32(rng.normal(size=len(group))), rng.integers(0, 90, len(group)) / 2
    rows = xgboost.DMatrix(rng.normal(size=(len(y), 2)), y, qid=group, base_margin=margin)
    params = {"objective": "rank:pairwise", "eta": 1, "min_child_weight": 0, "nthread": 1}
    params |= {"lambdarank_normalization": norm, "lambdarank_score_normalization": norm}
    booster = xgboost.train(params | {"lambdarank_num_pair_per_sample": 30}, rows, 1)
    leaf = booster.predict(rows, pred_leaf=True).astype(int).ravel()
    pair = gradients(hb.Config(objective="pairwise", lambdarank_norm=norm), margin, make_data(y, group))
    grad, hess = (np.bincount(leaf, part)[leaf] for part in np.float64(pair))
    assert len(set(leaf)) > 10
    np.testing.assert_allclose(booster.predict(rows), margin - grad / (hess + 1), atol=1e-5)  # Both sum in float32.


def assert_matches(config, margin, y, group, weight, tolerance=2e-5):
    """The discounts of ranks 30 and 31 differ by a hundredth, so their float32 difference is good to about 1e-5."""
    grad, hess = np.asarray(gradients(config, margin, make_data(y, group, weight)))
    expected_grad, expected_hess, magnitude = reference(config, margin, y, group, weight)
    assert magnitude.max() > 0
    assert np.all(np.abs(grad - expected_grad) <= tolerance * magnitude)
    np.testing.assert_allclose(hess, expected_hess, rtol=tolerance)


def bits(x):
    return np.asarray(x).view(np.int32)


@pytest.mark.core
def test_gradients_match_loops():
    margin, y, group, weight = sample(SIZES)
    assert_matches(ranker(), margin, y, group, weight)
    # The first round: every score is equal, so row order decides and distance does not damp.
    assert_matches(ranker(), np.zeros_like(margin), y, group, weight)
    # Queries with equal scores, with nothing relevant and with no row that counts, beside ordinary ones.
    ids = np.unique(group)
    flat, dull, absent = (np.isin(group, ids[first::5]) for first in range(3))
    assert_matches(ranker(), np.where(flat & (weight > 0), 1, margin), np.where(dull, 0, y), group, weight * ~absent)


@pytest.mark.parametrize(
    "settings",
    [
        {"lambdarank_norm": False, "sigmoid": 2.5, "lambdarank_truncation_level": 1},
        {"sigmoid": 0.4, "lambdarank_truncation_level": 5, "label_gain": [0.5, 1, 1, 4, 1e6]},
        {"lambdarank_truncation_level": 3, "label_gain": list(range(2000))},
    ],
    ids=["no norm", "own gains", "many grades"],
)
def test_settings(settings):
    assert_matches(ranker(**settings), *sample(SIZES))


def test_truncation_deeper_than_a_band():
    # At rank 140 neighbouring discounts differ by a seventh as much as at rank 30.
    assert_matches(ranker(lambdarank_truncation_level=140), *sample([*SIZES, 200]), tolerance=2e-4)


def test_a_long_query_is_right_and_changes_no_bit_of_the_others():
    margin, y, group, weight = short = sample(SIZES)
    alone = make_data(y, group, weight)
    extra = sample([10_000, *[40] * 20], seed=1)
    joined = [np.concatenate(pair) for pair in zip((*extra[:2], extra[2] + 1000, extra[3]), short, strict=True)]
    together = make_data(*joined[1:])
    assert together.queries.width != alone.queries.width
    assert_matches(ranker(), *joined)
    result = gradients(ranker(), joined[0], together)[:, -len(y) :]
    np.testing.assert_array_equal(bits(result), bits(gradients(ranker(), margin, alone)))


@pytest.mark.parametrize("truncation", [30, 10_000])
def test_a_long_query_does_not_widen_the_short_ones(truncation):
    group = np.repeat(np.arange(5001), [10_000, *[10] * 5000])
    data = make_data(np.zeros(len(group)), group)

    def work(jaxpr):
        """Values computed, with each loop's body counted once per turn."""
        total = 0
        for equation in jaxpr.eqns:
            if equation.primitive.name == "scan":
                total += equation.params["length"] * work(equation.params["jaxpr"].jaxpr)
            elif equation.primitive.name == "optimization_barrier":
                total += max(value.aval.size for value in equation.outvars)
        return total

    task = resolve_objective(ranker(lambdarank_truncation_level=truncation), data)
    pairs = 10_000 * truncation + 5000 * 10 * 30
    assert pairs < work(jax.make_jaxpr(task.gradients)(np.zeros(len(group), np.float32), data, HYPER).jaxpr) < 2 * pairs


def test_rows_of_weight_zero_are_as_if_absent():
    margin, y, group, weight = sample(SIZES)
    kept = weight > 0
    whole = np.asarray(gradients(ranker(), np.where(kept, margin, np.nan), make_data(y, group, weight)))
    without = gradients(ranker(), margin[kept], make_data(y[kept], group[kept]))
    np.testing.assert_array_equal(bits(whole[:, kept]), bits(without))
    assert not whole[:, ~kept].any()


def test_labels_and_weights_can_be_swept():
    margin, y, group, weight = sample(SIZES)
    data = make_data(y, group, weight)
    labels, weights = np.float32([y, 4 - y]), np.float32([weight, weight * (np.arange(len(y)) % 3 > 0)])
    swept = jax.jit(jax.vmap(lambda y, w: gradients(ranker(), margin, data.replace(y=y, weight=w))))(labels, weights)
    for result, y, weight in zip(swept, labels, weights, strict=True):
        np.testing.assert_array_equal(bits(result), bits(gradients(ranker(), margin, data.replace(y=y, weight=weight))))


def test_queries_of_one_row_have_no_gradient():
    assert not gradients(ranker(), np.float32([1, 2, 3]), make_data([0, 1, 2], [5, 6, 7])).any()


def test_a_margin_of_nan_shows_in_the_gradients():
    margin, y, group, weight = sample(SIZES)
    row = np.flatnonzero((weight > 0) & (group == np.bincount(group + 20).argmax() - 20))[0]
    margin[row] = np.nan
    assert np.isnan(gradients(ranker(), margin, make_data(y, group, weight))[0, row])


def test_leaves_match_lightgbm():
    lightgbm = pytest.importorskip("lightgbm")
    margin, y, group, _ = sample(SIZES)
    y, weight = np.nan_to_num(y), np.random.default_rng(1).uniform(0.5, 2, len(y))
    grad, hess = np.asarray(gradients(ranker(), margin, make_data(y, group, weight))) * weight
    x, order = np.random.default_rng(2).normal(size=(len(y), 3)), np.argsort(group, kind="stable")
    sizes = np.unique(group, return_counts=True)[1]
    data = lightgbm.Dataset(x[order], y[order], weight=weight[order], group=sizes, init_score=margin[order])
    settings = {"objective": "lambdarank", "learning_rate": 1, "min_data_in_leaf": 5, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(settings, data, 1)
    leaf = booster.predict(x, pred_leaf=True).ravel()
    assert leaf.max() > 10
    # LightGBM reads its sigmoid from a table with steps of 5e-5.
    steps = -np.bincount(leaf, grad) / np.bincount(leaf, hess)
    np.testing.assert_allclose(steps[leaf], booster.predict(x), rtol=3e-4, atol=1e-4)


@pytest.mark.core
@pytest.mark.parametrize(
    "group",
    [
        np.array([2**62 + 1, 2**62, 2**62 + 1, -5]),
        np.array([2**64 - 1, 2**64 - 2, 2**64 - 1, 0], np.uint64),
        [2**63 + 1, 2**63, 2**63 + 1, -1],
        [3, 2.0, 3.0, 1],
        ["q2", "q10", "q2", ""],
        np.array(["c", "b", "c", "a"]),
        np.array([9.0, 0.0, 9.0, -4.0]),
        np.array(["2020-03", "2020-02", "2020-03", "2020-01"], "datetime64"),
    ],
)
def test_ids_are_told_apart_at_full_width(group):
    np.testing.assert_array_equal(find_queries(group, 4).of_row, [2, 1, 2, 0])


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ([3, 1], r"sizes of the queries; pass np.repeat"),
        (np.array([2, 2]), r"sizes of the queries; pass np.repeat"),
        ([1, 2, 3], r"each of the 4 rows; got shape \(3,\).$"),
        (np.zeros((4, 1)), r"got shape \(4, 1\)"),
        ("query", r"got shape \(\)"),
        (np.array([1, 2, np.nan, 3]), "row 2 is nan"),
        ([1, 2, float("nan"), 3], "row 2 is nan"),
        (["a", "b", float("nan"), "c"], "row 2 is nan"),
        ([1, "1", 2, 2], "all strings or all whole numbers, but row 1"),
        ([1, 1, None, 2], "row 2 is None"),
        (np.array([1, 1.5, 2, 2]), "row 1 is 1.5"),
        (np.float32([0, 0, 2**24, 2**24 + 1]), "merges neighbouring ids"),
        (np.ma.masked_equal([1, 1, -1, 2], -1), "row 2 is masked"),
    ],
)
def test_bad_ids_are_refused(group, message):
    with pytest.raises(ValueError, match=message):
        find_queries(group, 4)


def test_traced_ids_are_refused():
    with pytest.raises(TypeError, match="group is traced"):
        jax.jit(lambda group: find_queries(group, 4))(np.arange(4))


@pytest.mark.parametrize(("grade", "settings"), [(-1, {}), (0.5, {}), (31, {}), (3, {"label_gain": [0, 1, 3]})])
def test_bad_grades_are_refused(grade, settings):
    data = make_data([0, grade, 2], [0, 0, 0])
    with pytest.raises(ValueError, match=r"whole number from 0 to .* row 1 is"):
        check_labels(resolve_objective(ranker(**settings), data), data)


def test_bad_shapes_and_gains_are_refused():
    with pytest.raises(ValueError, match=r"shape \[rows\]"):
        resolve_objective(ranker(), make_data(np.zeros((3, 2)), [0, 0, 0]))
    with pytest.raises(ValueError, match="label_gain must not fall"):
        resolve_objective(ranker(label_gain=[0, 3, 1]), make_data([0, 1, 2], [0, 0, 0]))
