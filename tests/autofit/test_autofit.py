"""autofit against NumPy's losses, `fit`, and the rules that it states. The quick tests share one compiled stage."""

import functools
import os
import signal

import jax
import numpy as np
import pytest
import runs

import hessboost_jax as hb
from hessboost_jax._autofit import portfolio, race, selection
from hessboost_jax._autofit.autofit import _shared_settings
from hessboost_jax._objectives.builtin import DEFINITIONS

ROWS = 500
X, SCORE = runs.table(ROWS, 0)
Y, ROW = (SCORE > 0).astype(int), np.arange(ROWS)
WEIGHT, OFFSET = np.random.default_rng(0).uniform(0.5, 2, ROWS), np.random.default_rng(1).normal(size=ROWS) / 4
QUICK = 2
"""The first settings, which have one `Config`."""


def run(y=Y, **options):
    defaults = {"num_settings": QUICK, "folds": 3, "weight": WEIGHT, "offset": OFFSET, "batch_size": 4}
    return hb.autofit(X[: len(y)], y, return_report=True, **defaults | options)


result = functools.cache(run)


def log_loss(p, y, weight=None):
    return np.average(-np.log(np.where(y, p, 1 - p), dtype=float), weights=weight)


def logit(p):
    return np.log(p / (1 - p.astype(float)))


def test_the_report_scores_its_predictions_and_beats_every_member():
    model, report = result()
    assert (model.head.objective, report.metric, len(report.members)) == ("binary", "logloss", QUICK)
    # The predictions are rounded to float32.
    assert report.score == pytest.approx(log_loss(report.predictions, Y, WEIGHT), rel=1e-5)
    assert report.score <= min(member.score for member in report.members)
    assert all(member.outcome in ("stopped", "dropped") for member in report.members)
    assert np.ptp(np.bincount(report.fold[Y == 1])) <= 1


def test_the_model_is_the_weighted_rounds_of_the_members_on_all_rows(tmp_path):
    model, report = result()
    chosen = [(member, weight) for member, weight in zip(report.members, report.weights, strict=True) if weight]
    firsts = np.cumsum([0, *(member.rounds for member, _ in chosen)])
    assert int(model.num_rounds) == model.max_rounds == firsts[-1]
    rates = [weight * member.hyper.learning_rate for member, weight in chosen]
    np.testing.assert_allclose(np.asarray(model.shrinkage)[firsts[1:] - 1], rates, rtol=1e-6)
    # A tree's rows are a sample of all rows, and not of a fold's two thirds.
    sampled = np.asarray(model.trees.leaf_rows).sum((1, 2))[: firsts[1]].mean()
    assert sampled == pytest.approx(ROWS * chosen[0][0].hyper.subsample, rel=0.02)
    hb.save(model, tmp_path / "model.hb")
    x, score = runs.table(2000, 1)
    found = np.asarray(jax.jit(hb.predict)(hb.load(tmp_path / "model.hb"), x))
    # A model from all rows should be a little better than those from two thirds.
    assert report.score - 0.08 < log_loss(found, score > 0) < report.score


def test_no_held_out_label_reaches_the_runs_that_predict_it():
    fold, margins = ROW % 3, []
    for y in (Y, np.where((fold == 0) & (ROW % 4 == 0), 1 - Y, Y)):
        report = run(y, folds=fold, num_settings=1, max_rounds=32)[1]
        margins.append(logit(report.predictions) - OFFSET)
    # The weight is chosen on all folds, so the margins can differ by a factor, but by no more.
    alike = [np.corrcoef(margins[0][fold == number], margins[1][fold == number])[0, 1] for number in range(3)]
    assert alike[0] > 1 - 1e-9 and max(alike[1:]) < 0.999


def test_the_seed_changes_the_model_and_a_limit_bounds_it():
    model, report = run(max_rounds=100, seed=1)
    assert 0 < int(model.num_rounds) <= 96 < int(result()[0].num_rounds)
    assert np.mean(report.fold == result()[1].fold) < 0.5


def test_the_scale_of_the_weights_changes_no_prediction():
    runs.assert_same_bytes(run(weight=WEIGHT / 2**20)[1].predictions, result()[1].predictions)


def test_a_time_series_is_scored_on_its_future():
    splitter = pytest.importorskip("sklearn.model_selection").TimeSeriesSplit(3)
    report, later = run(folds=splitter, max_rounds=64)[1], ROW >= ROWS // 4
    np.testing.assert_array_equal(np.isnan(report.predictions), ~later)
    assert report.score == pytest.approx(log_loss(report.predictions[later], Y[later], WEIGHT[later]), rel=1e-5)


@pytest.mark.filterwarnings("ignore:autofit's model is a constant")
@pytest.mark.parametrize("y", [ROW == 7, ROW < 0, np.array([0, 1, 0, 1])], ids=["one row", "one class", "tiny"])
def test_too_little_to_learn_from_gives_the_base_rate(y):
    model, report = run(y.astype(int), weight=np.ones(len(y)), offset=np.zeros(len(y)))
    assert np.isfinite(report.score) and report.score < 1.2
    assert np.mean(np.asarray(hb.predict(model, X))) == pytest.approx(y.mean(), rel=0.5, abs=1e-6)


def test_a_constant_model_warns():
    with pytest.warns(UserWarning, match="a constant, with 0 rounds: no member improved 'logloss'"):
        model = run(hyper=hb.Hyper(reg_alpha=1e9))[0]
    assert int(model.num_rounds) == 0


def test_the_weight_of_the_positive_class_is_scored_too():
    y = np.quantile(SCORE, 0.9) < SCORE
    model, report = run(y, hyper=hb.Hyper(scale_pos_weight=9), max_rounds=64)
    weight = WEIGHT * np.where(y, 9, 1)
    assert report.score == pytest.approx(log_loss(report.predictions, y, weight), rel=1e-5)  # They are float32.
    assert int(model.num_rounds) > 0 and report.score < 0.9 * np.log(2)
    # The classes now weigh about the same. With the factor left out or taken twice, this mean is near 0.1 or 0.9.
    assert np.average(report.predictions, weights=weight) == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize(
    ("objective", "config", "y", "expected"),
    [
        (None, hb.Config(precision="exact"), Y, "binary"),
        (None, hb.Config(precision="exact"), SCORE, "regression"),
        ("regression", hb.Config(precision="exact"), Y, "regression"),
        (None, hb.Config(objective="poisson", precision="exact"), Y, "poisson"),
    ],
)
def test_the_objective_follows_the_labels_unless_one_is_named(objective, config, y, expected):
    assert _shared_settings(objective, config, None, y)[0] == hb.Config(objective=expected, precision="exact")


def test_the_regressor_regresses_on_labels_of_0_and_1(monkeypatch):
    pytest.importorskip("sklearn")
    from hessboost_jax.sklearn import HessboostRegressor, _base

    def settled(x, y, config, hyper, objective=None, **_):
        raise LookupError(_shared_settings(objective, config, hyper, y)[0].objective)

    monkeypatch.setattr(_base, "autofit", settled)
    with pytest.raises(LookupError, match="regression"):
        HessboostRegressor(autofit=True).fit(X, Y)


def test_only_very_uneven_weights_need_counted_rows():
    assert portfolio.are_uneven(np.where(ROW == 0, 1e4, WEIGHT))
    assert not any(map(portfolio.are_uneven, (np.ones(ROWS), WEIGHT * 1e6, np.where(ROW % 100, 1, 99))))
    assert not any(member.config.count_rows for member in result()[1].members)


@pytest.mark.slow
def test_one_heavy_row_blocks_no_split():
    heavy = int(np.argmin(np.abs(SCORE - SCORE.mean())))
    # It always trains, so that its own error does not decide the race.
    folds = [(ROW[(n != ROW % 3) | (heavy == ROW)], ROW[(n == ROW % 3) & (heavy != ROW)]) for n in range(3)]
    report = run(SCORE, weight=np.where(heavy == ROW, 1e5, 1), offset=None, folds=folds, num_settings=3)[1]
    # The worst member has 0.68 with even weights, and 0.81 if rows are estimated.
    assert max(member.score for member in report.members) < 0.73 * SCORE.std()


def test_a_row_in_several_folds_gets_their_mean_margin():
    # No tree moves a margin, so each fold predicts the rate of its own training rows.
    folds = [(ROW[start : start + 100], ROW[first:]) for start, first in ((0, 300), (100, 400), (200, 450))]
    with pytest.warns(UserWarning, match="is a constant"):
        report = run(folds=folds, hyper=hb.Hyper(reg_alpha=1e9), offset=np.zeros(ROWS))[1]
    starts = logit(np.array([np.average(Y[rows], weights=WEIGHT[rows]) for rows, _ in folds]))
    expected = np.cumsum(starts) / [1, 2, 3]
    np.testing.assert_allclose(logit(report.predictions[[300, 400, 450]]), expected, atol=1e-5)  # They are float32.


def test_a_member_that_fails_is_named_and_left_out(monkeypatch):
    kind, good, _ = portfolio._PORTFOLIO[0]
    monkeypatch.setattr(portfolio, "_HIGHEST_RATE", np.inf)
    monkeypatch.setattr(portfolio, "_PORTFOLIO", ((kind, good | {"learning_rate": 3e38}, 0), (kind, good, 0)))
    with pytest.warns(UserWarning, match=r"failed for 1 of 2 members:\nmember 0: .* not finite"):
        report = run(max_rounds=32)[1]
    assert [member.outcome for member in report.members] == ["failed", "limit"]
    assert report.weights[0] == 0 < report.weights[1]
    with pytest.raises(ValueError, match="failed for 1 of 1 members"):
        run(max_rounds=32, num_settings=1)


def test_ctrl_c_gives_the_best_model_so_far(monkeypatch):
    expected, verdict = run(num_settings=1, max_rounds=64), race.verdict

    def press(losses, *others):
        if len(losses) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return verdict(losses, *others)

    monkeypatch.setattr(race, "verdict", press)
    with pytest.raises(hb.Interrupted, match="best model so far") as caught:
        run(num_settings=1)
    runs.assert_same_bytes(caught.value.model, expected[0])
    assert caught.value.report.members[0].outcome == "running"


def test_the_bar_ends_full(capsys):
    pytest.importorskip("tqdm")
    run(max_rounds=64, progress=True)
    assert "128/128" in (shown := capsys.readouterr().err) and "best logloss=" in shown


def test_an_estimator_gives_the_same_model(monkeypatch):
    pytest.importorskip("sklearn")
    from hessboost_jax.sklearn import HessboostClassifier, _base

    # Only so that the compiled stage is shared.
    monkeypatch.setattr(_base, "autofit", functools.partial(hb.autofit, num_settings=QUICK, folds=3, batch_size=4))
    names = np.array(["no", "yes"])[Y]
    estimator = HessboostClassifier(autofit=True).fit(X, names, WEIGHT, init_score=OFFSET)
    runs.assert_same_bytes(estimator.model_, result()[0])
    assert estimator.autofit_report_.score == result()[1].score and np.mean(estimator.predict(X) == names) > 0.8
    for settings, arguments, name in [
        ({"n_estimators": 5}, {}, "cannot go with n_estimators"),
        ({}, {"eval_set": [(X, names)]}, "cannot go with eval_set"),
        ({"learning_rate": 0.5}, {}, "chooses learning_rate"),
    ]:
        with pytest.raises(ValueError, match=name):
            HessboostClassifier(autofit=True, **settings).fit(X, names, **arguments)


@pytest.mark.parametrize(
    ("losses", "leader", "outcome"),
    [
        ((9, 8, 7, 7.5), 7, "running"),
        ((9, 8, 7, 7.5, 7), 7, "stopped"),
        ((9, 8.9, 8.8, 8.7), 1, "running"),
        ((9, 8, 7, 6, 5), 2.1, "running"),
        ((9, 8, 7, 6, 5), 1.9, "dropped"),
        ((9, 8, 7, 6, 5, 4, 3), 3, "limit"),
        ((np.inf, np.inf, np.inf), np.inf, "stopped"),
    ],
)
def test_the_verdict_on_a_member(losses, leader, outcome):
    assert race.verdict(losses, leader, 6) == outcome


def test_a_flat_metric_may_tie_with_its_start():
    assert race.verdict((9, 9, 9), 9, 6) == "stopped"
    for losses in [(9, 9, 9), (9, 9, 9, 9, 9.5)]:
        assert race.verdict(losses, 9, 6, True) == "running"
    for losses in [(9, 9.5, 9, 9.5), (9, 8, 8, 8), (np.inf,) * 3]:
        assert race.verdict(losses, min(losses), 6, True) == "stopped"


@pytest.mark.slow
def test_the_error_rate_of_a_rare_class_improves_after_a_flat_start():
    y = np.nanquantile(X[:, 0], 0.95) < X[:, 0]
    report = run(y, metrics="error", num_settings=1, hyper=hb.Hyper(max_delta_step=0.2))[1]
    assert report.members[0].rounds > 64 and report.score < np.average(y, weights=WEIGHT)


def test_selection_finds_the_weights_of_least_squares():
    parts = np.random.default_rng(0).normal(size=(3, 1, 5000)).astype(np.float32)
    origin = np.full_like(parts[0], 5)
    target = origin + 1.125 * (parts[0] * 0.25 + parts[2] * 0.75)

    def select(limit):
        rounds = np.array([32, 32, 64])
        return selection.select(origin, list(origin + parts), rounds, limit, lambda x: np.mean((x - target) ** 2))

    # The shares and the stretch are each chosen from a grid, of which the first has steps of a twelfth.
    found = select(96)
    np.testing.assert_allclose(found, [0.28125, 0, 0.84375], atol=1 / 24)
    assert found.sum() > 1.05
    assert np.flatnonzero(select(95)).tolist() == [2]


def test_settings_past_the_portfolio_are_new_and_compile_nothing_new():
    settings = portfolio.portfolio(60, hb.Config(), hb.Hyper())
    assert len(set(map(repr, settings))) == 60 and len({each.config for each in settings}) <= 3
    assert portfolio.default_size(10**4) > portfolio.default_size(10**7) > portfolio.default_size(10**9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_settings": 0}, "num_settings must be from 1"),
        ({"max_rounds": 31}, "max_rounds must be at least 32"),
        ({"metrics": ["auc", "logloss"]}, "follows one metric"),
        ({"objective": "binary", "config": hb.Config(objective="poisson")}, "keep one"),
        ({"config": hb.Config(boosting="dart")}, "chooses boosting itself"),
        ({"hyper": hb.Hyper(subsample=0.5)}, "chooses subsample itself"),
        ({"hyper": hb.grid(hb.Hyper(), reg_alpha=[0, 1])}, "not a grid"),
        ({"y": Y[:2], "weight": None, "offset": None}, "folds=3 needs as many rows"),
        ({"y": ROW[:3], "weight": None, "offset": None, "objective": "multiclass"}, "more rows a class"),
        ({"y": np.c_[Y, 1 - Y], "hyper": hb.Hyper(scale_pos_weight=2)}, "several labels a row"),
        ({"y": 2 * Y, "objective": "binary"}, "y must be"),
        ({"y": ROW == 7, "metrics": "auc"}, "'auc' is not defined"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        run(**options)


def test_names_as_labels_point_to_the_classifier():
    names, pandas = np.array(["no", "yes"])[Y], pytest.importorskip("pandas")
    for y in (names, names.tolist(), pandas.Series(names, dtype="category"), pandas.DataFrame({"y": names})):
        with pytest.raises(TypeError, match=r"HessboostClassifier\(autofit=True\)"):
            run(y, objective="binary")


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 5, 100])
def test_the_batch_size_changes_nothing(batch_size):
    model, report = run(batch_size=batch_size)
    runs.assert_same_bytes((model, report.predictions), (result()[0], result()[1].predictions))


@pytest.mark.slow
def test_a_metric_for_which_higher_is_better():
    report = run(metrics="auc")[1]
    auc = pytest.importorskip("sklearn.metrics").roc_auc_score(Y, report.predictions, sample_weight=WEIGHT)
    assert (
        report.score == pytest.approx(auc, abs=1e-5) and auc >= max(each.score for each in report.members) - 1e-5 > 0.7
    )


@pytest.mark.slow
@pytest.mark.parametrize("objective", DEFINITIONS)
def test_every_objective_with_every_kind_of_tree(objective):
    name = next(name for name, each in runs.RUNS.items() if each.config.objective == objective)
    own, (x, y, columns) = runs.RUNS[name].config, runs.arrays(name, ROWS)
    config = hb.Config(objective=objective, quantiles=own.quantiles)
    model, report = hb.autofit(x, y, config=config, num_settings=4, folds=3, return_report=True, **columns)
    # `fit` scores the model on new rows, with one more round that moves nothing.
    x, y, columns = valid = runs.arrays(name, runs.HELD_OUT, 1)
    plain = hb.fit(*runs.arrays(name, ROWS)[:2], config, valid=valid, return_history=True, **runs.arrays(name, ROWS)[2])
    config = config.replace(vector_leaves=objective == "multiclass")
    still = {"hyper": hb.Hyper(learning_rate=0), "num_rounds": 1, "valid": valid, "return_history": True}
    found = hb.fit(x, y, config, model=model, **still, **columns)[1]["valid"][report.metric][0]
    default = plain[1]["valid"][report.metric][-1]
    assert found > default - 0.02 if report.metric.startswith("ndcg") else found < default + 0.03 * abs(default)


@pytest.mark.slow
def test_a_frame_gives_an_ordinary_model(tmp_path):
    pandas, lightgbm = pytest.importorskip("pandas"), pytest.importorskip("lightgbm")
    frame = pandas.DataFrame(X[:, :3], columns=list("abc")).assign(level=[f"l{each}" for each in X[:, 5]])
    model = hb.autofit(frame, SCORE, group=ROW // 5, config=hb.Config(monotone_constraints=(0, 0, 1, 0)))
    margin = np.asarray(hb.predict(model, frame[frame.columns[::-1]]))
    assert model.feature_names == ("a", "b", "c", "level") and np.std(margin - SCORE) < 0.8 * np.std(SCORE)
    assert (np.asarray(hb.predict(model, frame.assign(c=frame.c + 1))) >= margin).all()
    # Both are float32 sums of a few thousand terms.
    np.testing.assert_allclose(np.asarray(hb.shap_values(model, frame)).sum(1), margin, atol=1e-3)
    model = hb.autofit(X, SCORE, categorical=[5], num_settings=4)
    hb.to_lightgbm(model, tmp_path / "model.txt")
    peer = lightgbm.Booster(model_file=tmp_path / "model.txt")
    np.testing.assert_allclose(peer.predict(X), hb.predict(model, X), atol=1e-4)


@pytest.mark.slow
def test_sparse_rows_give_the_model_of_dense_ones():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(ROWS, 300)) * (rng.random((ROWS, 300)) < 0.02))
    matrix, y = pytest.importorskip("scipy.sparse").csr_matrix(x), x[:, :20].sum(1)
    models = [hb.autofit(each, y, num_settings=4, max_rounds=128) for each in (matrix, x)]
    runs.assert_same_bytes(*models)
    assert int(models[0].num_rounds) > 0
