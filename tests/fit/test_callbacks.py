"""Callbacks, metrics on the host, `min_delta` and `base_score`. Most share the loop of one named run."""

import functools
import logging

import numpy as np
import pytest
import runs
from runs import assert_same_bytes, slow

import hessboost_jax as hb
from hessboost_jax._fit import chunks, host_loop

X_VALID, Y_VALID, COLUMNS = runs.arrays("regression", runs.HELD_OUT, 1)
FAST = runs.SAMPLED.replace(learning_rate=0.7)
fit = functools.partial(runs.fit, "regression", num_rounds=30)


@pytest.fixture
def long_calls():
    """All rounds but the first go in one compiled call, so that a stop falls inside it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host_loop, "_CHUNK_SECONDS", 1e6)
        patch.setattr(chunks, "_CALLBACK_SECONDS", 1e6)
        yield


def raises_at(number):
    def callback(round):
        if round.number == number:
            raise LookupError("mine")

    return callback


def test_callbacks_see_every_round_and_change_nothing(caplog):
    seen, log = [], logging.getLogger("test").warning
    model, history = found = fit(callbacks=[seen.append, lambda round: log("%s", round), lambda round: round.number])
    assert_same_bytes(found, fit())
    assert [round.number for round in seen] == list(range(1, 31))
    assert [round.scores for round in seen] == [{"valid": {"rmse": value}} for value in history["rmse"].tolist()]
    assert caplog.messages[4] == f"[5] valid rmse={history['rmse'][4]:.6g}"
    later = []
    fit(model=model, num_rounds=2, callbacks=later.append)
    assert [round.number for round in later] == [31, 32]


@pytest.mark.parametrize("name", ["regression", slow("huber-dart"), slow("entropy-forest")])
def test_a_stop_inside_a_call_gives_the_run_of_that_many_rounds(name, long_calls):
    seen = []
    model, history = runs.fit(name, num_rounds=30, callbacks=[lambda round: np.equal(round.number, 7), seen.append])
    expected, (curve,) = runs.fit(name, num_rounds=7), history.values()
    assert_same_bytes((model, curve[:7]), expected)
    assert len(seen) == 7 and np.isnan(curve[7:]).all() and len(curve) == 30
    assert_same_bytes(seen[3].model, runs.fit(name, num_rounds=4)[0])


def test_a_stop_keeps_the_best_round_if_there_is_patience(long_calls):
    best = int(fit(hyper=FAST, patience=5)[0].num_rounds)
    assert 2 < best < 25
    for stop in (best - 1, best + 2):
        model = fit(hyper=FAST, patience=5, callbacks=lambda round, stop=stop: round.number == stop)[0]
        assert_same_bytes(model, fit(hyper=FAST, patience=5, num_rounds=stop)[0])


def test_an_exception_keeps_its_type_and_loses_no_round(long_calls, tmp_path):
    pytest.importorskip("orbax.checkpoint")
    with pytest.raises(LookupError, match="after 7 of 30 rounds") as caught:
        fit(callbacks=raises_at(7), checkpoint=tmp_path)
    assert_same_bytes((caught.value.model, caught.value.history["valid"]), fit(num_rounds=7))
    seen = []
    assert_same_bytes(fit(callbacks=seen.append, checkpoint=tmp_path), fit())
    assert seen[0].number == 8


@pytest.mark.slow
def test_a_rounds_score_passes_over_the_training_set():
    seen, (x, y, _) = [], runs.arrays("regression")
    hb.fit(x, y, num_rounds=2, valid={"train": (x, y), "other": (X_VALID, Y_VALID)}, callbacks=seen.append)
    assert seen[1].score == seen[1].scores["other"]["rmse"]
    with pytest.raises(ValueError, match="no score without a validation set"):
        hb.fit(x, y, callbacks=lambda round: round.score)


def stop_by_hand(curve, patience, min_delta):
    """The best round, from 1, and the rounds that are run."""
    best = 0
    for number, value in enumerate(curve):
        best = number if value < curve[best] - min_delta else best
        if number - best == patience:
            return best + 1, number + 1
    raise AssertionError("It never stops.")


def numpy_rmse(prediction, y, weight):
    return np.sqrt(np.average(np.asarray(prediction - y, np.float64) ** 2, weights=weight))


@pytest.mark.parametrize("metrics", [None, [numpy_rmse, "rmse"], ["rmse", numpy_rmse]])
def test_min_delta_on_the_device_and_on_the_host(metrics):
    curve = fit(hyper=FAST)[1]["rmse"]
    assert stop_by_hand(curve, 3, 0.02) != stop_by_hand(curve, 3, 0)
    for min_delta in (0, 0.02):
        model, history = fit(hyper=FAST, patience=3, min_delta=min_delta, metrics=metrics)
        best, done = stop_by_hand(curve, 3, min_delta)
        assert_same_bytes(model, fit(hyper=FAST, num_rounds=best)[0])
        assert list(history) == [getattr(each, "__name__", each) for each in metrics or ["rmse"]]
        for found in history.values():  # The device's is in float32.
            np.testing.assert_allclose(found, np.where(np.arange(30) < done, curve, np.nan), rtol=1e-6)


@pytest.mark.slow
def test_min_delta_in_train_and_cross_validate():
    data, valid = runs.datasets("regression")
    state, _ = hb.train(runs.start("regression", data), data, FAST, 30, valid={"v": valid}, patience=3, min_delta=0.02)
    assert state.round == stop_by_hand(fit(hyper=FAST)[1]["rmse"], 3, 0.02)[0]
    run = functools.partial(hb.cross_validate, X_VALID, Y_VALID, folds=2, num_rounds=60)
    curve = run().curves["rmse"][0].mean(0)
    assert run(patience=3, min_delta=0.02).best_rounds == stop_by_hand(curve, 3, 0.02)[0]


def test_scikit_learns_metrics_are_weighted_and_know_their_direction():
    metrics = pytest.importorskip("sklearn.metrics")
    model, history = fit(hyper=FAST, patience=5, metrics=[metrics.r2_score, "rmse", metrics.mean_absolute_error])
    assert_same_bytes(model, fit(hyper=FAST, patience=5)[0])
    for metric in (metrics.r2_score, metrics.mean_absolute_error):
        expected = metric(Y_VALID, np.asarray(hb.predict(model, X_VALID)), sample_weight=COLUMNS["weight"])
        assert history[metric.__name__][int(model.num_rounds) - 1] == pytest.approx(expected, rel=1e-5)  # Float32.


def test_a_metric_in_lightgbms_form_names_itself_and_its_direction():
    def negated(y_true, y_pred, weight):
        return "gain", -numpy_rmse(y_pred, y_true, weight), True

    model, history = fit(hyper=FAST, patience=5, metrics=[negated, "rmse"])
    assert list(history) == ["gain", "rmse"]
    assert_same_bytes(model, fit(hyper=FAST, patience=5)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multiclass", "poisson", "entropy-forest"])
def test_a_metric_on_the_host_alone_gets_the_predictions_and_the_margins_with_the_offset(name):
    seen, (x, _, columns) = [], runs.arrays(name, runs.HELD_OUT, 1)

    def keep(prediction, y, weight):
        seen.append(np.asarray(prediction))
        return 0.0

    model, _ = runs.fit(name, num_rounds=3, metrics=[hb.Metric(keep), hb.Metric(keep, name="raw", raw=True)])
    for found, raw in zip(seen[-2:], (False, True), strict=True):
        expected, counts = hb.predict(model, x, raw=raw, offset=columns.get("offset")), columns["weight"] > 0
        np.testing.assert_array_equal(found[counts], np.asarray(expected)[counts])


@pytest.mark.slow
def test_early_stopping_on_the_host_counts_on_across_a_resume(tmp_path):
    run = functools.partial(fit, hyper=FAST, patience=5, metrics=numpy_rmse)
    expected = run()
    run(checkpoint=tmp_path, callbacks=lambda round: round.number == expected[0].num_rounds + 2)
    assert_same_bytes(run(checkpoint=tmp_path), expected)
    for other in ({"min_delta": 0.1}, {"base_score": 1}):
        with pytest.raises(ValueError, match=f"another run: {next(iter(other))}"):
            run(checkpoint=tmp_path, **other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": ["log"]}, "function of a Round; got str"),
        ({"min_delta": 0.1}, "needs patience"),
        ({"min_delta": -1, "patience": 2}, "at least 0"),
        ({"base_score": [1, 2]}, "one for each of 1 outputs"),
        ({"base_score": np.nan}, "base_score must be finite"),
        ({"metrics": ["rmse", lambda p, y, weight: np.asarray(p)]}, r"must return one number.*shape \(700,\)"),
        ({"metrics": ["rmse", lambda p, y, weight: ("rmse", 1.0, False)]}, "distinct names"),
        ({"metrics": lambda p, y: float(p[0])}, "takes no weights"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)


def test_a_rounds_score_is_the_first_metric_given():
    seen = []
    history = fit(metrics=["rmse", "mae"], num_rounds=2, callbacks=seen.append)[1]
    assert [round.score for round in seen] == history["rmse"].tolist() != history["mae"].tolist()
