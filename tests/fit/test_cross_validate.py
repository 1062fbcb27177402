"""cross_validate against runs of `train`, scikit-learn's metrics, and the rules for folds."""

import functools

import jax
import numpy as np
import pytest
import runs

import hessboost_jax as hb
from hessboost_jax._fit.folds import assign_folds, make_splits
from hessboost_jax._objectives.resolve import resolve_objective

ROUNDS, PATIENCE = 30, 3
CONFIG = runs.RUNS["binary"].config
X, Y, COLUMNS = runs.arrays("binary")
WEIGHT = COLUMNS["weight"]
HYPERS = hb.grid(runs.SAMPLED, learning_rate=[0.05, 1.0, 0.4])


def run(hypers=HYPERS, **options):
    defaults = {"num_rounds": ROUNDS, "folds": 3, "split": "stratified", "metrics": ["auc", "logloss"], "seed": 4}
    defaults |= {"batch_size": 6, "keep_models": True}
    return hb.cross_validate(X, Y, CONFIG, hypers, weight=WEIGHT, **defaults | options)


result = functools.cache(run)


def test_a_fold_has_the_bytes_of_training_with_its_rows_at_weight_zero():
    found, member = result(patience=PATIENCE), 2
    data, rounds = hb.dataset(hb.fit_bins(X, weight=WEIGHT, seed=4), X, Y), int(found.rounds[member])
    for fold in range(3):
        held_out = found.fold == fold
        rows, valid = (data.replace(weight=WEIGHT * part) for part in (~held_out, held_out))
        state = hb.init(jax.random.key(4), CONFIG, rows, ROUNDS)
        state, history = hb.train(
            state, rows, found.hypers[member], ROUNDS, valid={"fold": valid}, metrics=["auc", "logloss"]
        )
        for metric, curve in history["fold"].items():
            np.testing.assert_array_equal(found.curves[metric][member, fold, :rounds], curve[:rounds])
        expected = np.asarray(hb.predict(state.model, X, rounds=rounds))
        np.testing.assert_array_equal(found.predictions[member, held_out], expected[held_out])
        runs.assert_same_bytes(found.models[member][fold], hb.slice_rounds(state.model, 0, rounds))


def test_a_time_series_trains_on_the_past_alone():
    splitter = pytest.importorskip("sklearn.model_selection").TimeSeriesSplit(3, gap=50)
    found, pairs = run(folds=splitter, split=None), list(splitter.split(X))
    first = pairs[0][1][0]
    assert (found.fold[:first] == -1).all() and np.isnan(found.predictions[:, :first]).all()
    data, rounds = hb.dataset(hb.fit_bins(X, weight=WEIGHT, seed=4), X, Y), int(found.rounds[0])
    for fold, (past, future) in enumerate(pairs):
        rows, valid = (data.replace(weight=WEIGHT * np.isin(ROW, part)) for part in (past, future))
        state = hb.init(jax.random.key(4), CONFIG, rows, ROUNDS)
        state, history = hb.train(
            state, rows, found.hypers[0], ROUNDS, valid={"fold": valid}, metrics=["auc", "logloss"]
        )
        np.testing.assert_array_equal(found.curves["auc"][0, fold], history["fold"]["auc"])
        expected = np.asarray(hb.predict(state.model, X, rounds=rounds))
        np.testing.assert_array_equal(found.predictions[0, future], expected[future])
        assert (found.fold[future] == fold).all()
    runs.assert_same_bytes(run(folds=iter(pairs), split=None).predictions, found.predictions)


def test_a_row_that_is_held_out_twice_has_the_last_prediction():
    found = run(
        folds=pytest.importorskip("sklearn.model_selection").ShuffleSplit(3, test_size=0.5, random_state=0), split=None
    )
    for fold, model in enumerate(found.models[0]):
        rows = found.fold == fold
        np.testing.assert_array_equal(found.predictions[0, rows], np.asarray(hb.predict(model, X))[rows])
    assert np.sum(found.fold == 2) == 1001 > np.sum(found.fold == 1) > np.sum(found.fold == 0)


def test_dart_cannot_keep_models():
    with pytest.raises(ValueError, match="keep_models cannot go with boosting='dart'"):
        hb.cross_validate(X, Y, hb.Config(boosting="dart"), keep_models=True)


@pytest.mark.slow
def test_a_link_that_returns_a_pytree():
    def found(link):
        objective = hb.Objective(lambda margin, y, _: (margin - y.astype(np.float32)) ** 2, link=link)
        return hb.cross_validate(X, Y, hb.Config(objective=objective, max_leaves=4), hb.Hyper(), num_rounds=3, folds=2)

    margin = found(None).predictions
    runs.assert_same_bytes(
        found(lambda m: {"low": -m, "up": m > 0.5}).predictions, {"low": -margin, "up": margin > 0.5}
    )


def test_the_best_member_has_the_best_mean_and_its_predictions_score_so():
    metrics, found = pytest.importorskip("sklearn.metrics"), result()
    means = found.curves["auc"].astype(float).mean(1)
    assert (found.best, found.best_rounds - 1) == np.unravel_index(means.argmax(), means.shape)
    assert found.best_hyper.learning_rate == [0.05, 1.0, 0.4][found.best]
    assert found.best_hyper.subsample == 0.8 and found.metric == "auc" and found.failures == {}
    for score, predictions in zip(found.scores, found.predictions, strict=True):
        parts = [found.fold == fold for fold in range(3)]
        each = [metrics.roc_auc_score(Y[part], predictions[part], sample_weight=WEIGHT[part]) for part in parts]
        # The link rounds a few neighbouring margins to one probability, which makes them a tie.
        assert score == pytest.approx(np.mean(each), abs=1e-5)


def test_patience_stops_all_the_folds_of_a_member_on_their_mean():
    whole, found = result(), result(patience=PATIENCE)
    ends = []
    for member, mean in enumerate(whole.curves["auc"].astype(float).mean(1)):
        end = next((n for n in range(1, ROUNDS) if n - 1 - mean[:n].argmax() >= PATIENCE), ROUNDS)
        expected = np.where(np.arange(ROUNDS) < end, whole.curves["logloss"][member], np.nan)
        np.testing.assert_array_equal(found.curves["logloss"][member], expected)
        assert found.rounds[member] == mean[:end].argmax() + 1
        ends.append(end)
    assert len(set(ends)) == 3


@pytest.mark.slow
def test_the_batch_size_changes_nothing_and_batches_share_a_program(compiles):
    expected = result(patience=PATIENCE)
    compiles.clear()
    found = run(list(expected.hypers), patience=PATIENCE, batch_size=1)
    assert sum("run_batch" in name for name in compiles) == 1
    for field in ("curves", "rounds", "scores", "predictions", "fold", "best"):
        runs.assert_same_bytes(getattr(found, field), getattr(expected, field))


def test_a_failed_member_is_named_and_cannot_win():
    good, bad = result().hypers[0], hb.Hyper(learning_rate=3e38, scale_pos_weight=3e38)
    with pytest.warns(UserWarning, match=r"failed for 1 of 2 members:\nmember 0: in fold 0, .* not finite"):
        found = run([bad, good])
    assert found.best == 1 and list(found.failures) == [0] and "failed=[0]" in repr(found)
    assert np.isnan(found.predictions[0]).all() and np.isnan(found.scores[0]) and found.rounds[0] == 0
    assert list(map(len, found.models)) == [0, 3]
    np.testing.assert_array_equal(found.predictions[1], result().predictions[0])
    with pytest.raises(ValueError, match="failed for 2 of 2 members"):
        run([bad, bad])


@pytest.mark.slow
def test_a_forest_of_classes_with_offsets_groups_and_a_schedule():
    x, y, _ = runs.arrays("multiclass", 300)
    offset, group = np.random.default_rng(0).normal(size=(300, 3)) / 3, np.arange(300) // 7
    config = hb.Config(objective="multiclass", boosting="rf", max_leaves=4)
    options = {"num_rounds": 6, "folds": 2, "schedule": {"subsample": lambda number: 0.5}}
    found = hb.cross_validate(x, y, config, offset=offset, group=group, **options)
    assert found.predictions.shape == (1, 300, 3) and len(set(zip(group, found.fold, strict=True))) == 43
    losses = -np.log(found.predictions[0, np.arange(300), y])
    expected = [losses[found.fold == fold].mean() for fold in range(2)]
    np.testing.assert_allclose(found.curves["logloss"][0, :, found.best_rounds - 1], expected, rtol=1e-5)


def spread(fold, rows, count):
    return np.ptp(np.bincount(fold[rows], minlength=count))


def test_folds_are_even_among_the_rows_that_count():
    rng = np.random.default_rng(0)
    y, counted = rng.choice(3, 503, p=[0.9, 0.08, 0.02]), rng.random(503) < 0.8
    plain, stratified = (assign_folds(4, split, y, None, counted, 0) for split in ("plain", "stratified"))
    assert max(spread(fold, counted, 4) for fold in (plain, stratified)) <= 1
    assert max(spread(stratified, counted & (y == label), 4) for label in range(3)) <= 1
    assert np.mean(plain == assign_folds(4, None, y, None, counted, 1)) < 0.4
    real = rng.normal(size=503)
    by_size = assign_folds(4, "stratified", real, None, counted, 0)
    assert max(spread(by_size, counted & (real > cut), 4) for cut in (-1, 0, 1, 2)) <= 2


def test_groups_stay_whole():
    group = np.random.default_rng(0).permutation(np.repeat(np.arange(40), np.arange(1, 41)))
    fold = assign_folds(5, None, None, group, np.ones(len(group), bool), 0)
    assert len(set(zip(group, fold, strict=True))) == 40 and spread(fold, slice(None), 5) <= 1
    np.testing.assert_array_equal(assign_folds(fold, None, None, group, np.ones(len(group), bool), 0), fold)


ROW = np.arange(len(Y))


def test_a_column_or_a_label_named_split_is_no_splitter():
    pandas, fold = pytest.importorskip("pandas"), ROW % 3
    data = hb.dataset(hb.fit_bins(X), X, Y)
    for folds in (pandas.DataFrame({"split": fold}), pandas.Series(fold, index=["split", *map(str, ROW[1:])])):
        splits = make_splits(folds, None, data, resolve_objective(CONFIG, data), 0, (X, Y, None))
        np.testing.assert_array_equal(splits.fold, fold)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"folds": 1}, "folds must be at least 2"),
        ({"folds": 3000}, "needs as many rows"),
        ({"split": "time"}, "split must be one of plain, stratified, group"),
        ({"split": "group"}, "needs group"),
        ({"group": ROW // 5}, "would divide the rows of a group"),
        ({"group": ROW % 2, "split": None}, "needs as many groups"),
        ({"folds": ROW % 2}, "has no effect when folds gives"),
        ({"folds": ROW % 2, "split": None, "group": ROW // 5}, "the same for all rows of a group, but row 1"),
        ({"folds": 1 + ROW % 2, "split": None}, "Fold 0 has no row"),
        ({"folds": 0 * ROW, "split": None}, "Fold 1 has no row"),
        ({"folds": ROW % 3 - 1, "split": None}, "numbered from 0"),
        ({"folds": ROW[1:] % 2, "split": None}, "for each of the 2001 rows"),
        ({"folds": Y, "split": None}, "Fold 0: Metric 'auc' is not defined"),
        ({"hypers": hb.Hyper(learning_rate=np.array([0.1, 0.2]))}, "is not a grid"),
        ({"folds": [(ROW[:9], ROW[9:])]}, "has no effect when folds gives each fold's rows"),
        ({"folds": [(ROW[:9], ROW[8:])], "split": None}, "both trains on row 8 and holds it out"),
        ({"folds": [(ROW[:9], ROW[9:] + 1)], "split": None}, "held-out rows of fold 0 must be .* from 0 to 2000"),
        ({"folds": [(ROW < 9, ROW >= 9)], "split": None}, "must be a list of row numbers"),
        ({"folds": [([1, 1], ROW[9:])], "split": None}, "training rows of fold 0 have repeats"),
        ({"folds": [(ROW, [])], "split": None}, "held-out rows of fold 0 include none"),
        ({"folds": [(ROW[:9], ROW[9:])], "split": None, "group": ROW // 5}, "divide the group of row 9"),
        ({"folds": iter([]), "split": None}, "gave no fold"),
        ({"hypers": []}, "hypers is empty"),
        ({"hypers": hb.grid(hb.Hyper(), max_leaves=[4, 99])}, "can only lower"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        run(**options)
