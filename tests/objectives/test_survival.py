"""`cox`, `aft` and the concordance index, against sums over pairs in float64, SciPy's distributions and XGBoost."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from scipy import optimize, stats

import hessboost_jax as hb
from hessboost_jax._objectives.metrics import resolve_metrics
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._settings.hyper import on_device

ROWS, SCALE = 300, 0.8
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 3)).astype(np.float32)
SCORE = X[:, 0] + RNG.normal(size=ROWS)
LABELS = {name: np.float32(runs.survival_labels(name, SCORE)) for name in ("cox", "aft")}
MARGIN = np.float32(RNG.normal(2, 1, ROWS).round(1))
WEIGHT, ONES = np.float32(RNG.uniform(0.1, 3, ROWS) * (np.arange(ROWS) % 7 > 0)), np.ones(ROWS, np.float32)
KEPT = WEIGHT > 0
LAWS = {"normal": stats.norm, "logistic": stats.logistic, "extreme": stats.gumbel_l}
COX, AFT = (hb.Config(objective=name, max_leaves=4) for name in ("cox", "aft"))
OTHER_NOISES = [AFT.replace(aft_loss_distribution=noise) for noise in ("logistic", "extreme")]
BINS = hb.fit_bins(X)


def make_data(y, weight=WEIGHT):
    """Rows of weight 0 have no labels."""
    return hb.dataset(BINS, X[np.arange(len(y)) % ROWS], np.where(weight[:, None] > 0, y, np.nan), weight=weight)


@functools.partial(jax.jit, static_argnums=0)
def evaluate(config, margin, data, scale=SCALE):
    """The gradients, the Hessians, the objective's own metric and the concordance."""
    objective, hyper = resolve_objective(config, data), on_device(hb.Hyper(aft_loss_distribution_scale=scale))[0]
    scorers = resolve_metrics(["nll", "concordance"], objective, config, data)
    return *objective.gradients(margin, data, hyper), *(each.score(margin, data, hyper) for each in scorers)


def aft_loss(law, margin, y, scale=SCALE):
    with np.errstate(all="ignore"):
        lower, upper = (np.log(np.float64(y)).T - margin) / scale
        near, far = np.where(lower > 0, [law.logsf(lower), law.logsf(upper)], [law.logcdf(upper), law.logcdf(lower)])
        return -np.where(
            lower == upper, law.logpdf(lower) - np.log(scale * y[:, 0]), near + np.log(-np.expm1(far - near))
        )


def by_xgboost(config, y, rounds, scale=SCALE, **columns):
    xgboost = pytest.importorskip("xgboost")
    params = {"objective": f"survival:{config.objective}", "eta": 0.5, "max_depth": 2, "nthread": 1}
    if config.objective == "cox":
        labels = {"label": np.where(y[:, 1], y[:, 0], -y[:, 0])}
    else:
        labels = {"label_lower_bound": y[:, 0], "label_upper_bound": y[:, 1]}
        params |= {"aft_loss_distribution": config.aft_loss_distribution, "aft_loss_distribution_scale": scale}
    rows = xgboost.DMatrix(X, **columns, **labels)
    return xgboost.train(params, rows, rounds), rows


@pytest.mark.parametrize("spread", [1, 8], ids=["near", "far apart"])
def test_cox_is_breslows_partial_likelihood(spread):
    # With margins that fall in time, the late risk sets are 1e-19 of the early ones.
    margin = np.float32(MARGIN - (spread - 1) * 1.5 * np.log(LABELS["cox"][:, 0]))
    grad, hess, loss, _ = evaluate(COX, margin, make_data(LABELS["cox"]))
    (time, event), m, w = LABELS["cox"][KEPT].T, np.float64(margin[KEPT]), np.float64(WEIGHT[KEPT])
    at_risk = (time[None] >= time[:, None]) * w * np.exp(m)
    share = at_risk / at_risk.sum(1, keepdims=True)
    # A difference of margins near 30 is good to 2e-6 in float32.
    np.testing.assert_allclose(grad[KEPT], (w * event) @ share / w - event, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(hess[KEPT], (w * event) @ (share * (1 - share)) / w, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(loss, np.average(np.log(at_risk.sum(1)) - m, weights=w * event), rtol=1e-5)


@pytest.mark.parametrize("noise", runs.slow_but(LAWS, "normal"))
def test_aft_is_the_likelihood_of_every_kind_of_interval(noise):
    config, law = AFT.replace(aft_loss_distribution=noise), LAWS[noise]
    y = LABELS["aft"].copy()
    y[:120, 0], y[:120, 1] = 10, 10 + 10 * np.geomspace(1e-5, 30, 120)
    y[121] = 0, np.inf
    margin = np.float32(MARGIN + np.resize([0, 0, 3, -1, 11, 0, 25, 0, -8 * (noise != "extreme")], ROWS))
    grad, hess, loss, _ = evaluate(config, margin, make_data(y))
    below, at, above = (aft_loss(law, np.float64(margin) + step, y) for step in (-0.01, 0, 0.01))
    # The differences are good to 3e-5, and so are ours but for intervals near the width where their formula changes.
    np.testing.assert_allclose(grad[KEPT], np.clip((above - below) / 0.02, -15, 15)[KEPT], rtol=2e-4, atol=2e-4)
    np.testing.assert_allclose(hess[KEPT], np.clip((above + below - 2 * at) / 1e-4, 0, 15)[KEPT], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(loss, np.average(at, weights=WEIGHT), rtol=1e-5)
    for far, scale in [(1e4, 1.0), (-1e4, 1.0), (0, 1e-6), (0, 1e6)]:
        found = evaluate(config, margin + far, make_data(y), scale)
        assert all(np.isfinite(each).all() for each in (found[0][KEPT], found[1][KEPT], found[2]))
        assert np.all(found[0][KEPT] * far >= 0)


@pytest.mark.parametrize("config", [COX, AFT, *map(runs.slow, OTHER_NOISES)], ids=repr)
def test_leaves_and_likelihoods_are_xgboosts(config):
    y, weight, margin = LABELS[config.objective].copy(), WEIGHT, MARGIN / 4 + 2
    if config == COX:
        # XGBoost leaves weights out of the risk sets, and gives a row only the tied events that come before it.
        y[:, 0], weight = y[:, 0] + np.arange(ROWS) / 1000, ONES
    grad, hess, *_ = evaluate(config, margin, data := make_data(y, weight))
    booster, rows = by_xgboost(config, y, 1, weight=weight, base_margin=margin)
    leaf = booster.predict(rows, pred_leaf=True).astype(int).ravel()
    grad, hess = (np.bincount(leaf, np.where(weight > 0, each, 0) * weight)[leaf] for each in (grad, hess))
    assert len(set(leaf)) > 2
    after = booster.predict(rows, output_margin=True)
    # Both have float32 gradients and margins.
    np.testing.assert_allclose(after, margin - 0.5 * grad / (hess + 1), atol=1e-5)
    # The metric of XGBoost 3.2 has scale 1, whatever the objective's.
    booster, rows = by_xgboost(config, y, 1, 1.0, weight=weight, base_margin=margin)
    loss = evaluate(config, booster.predict(rows, output_margin=True), data, 1.0)[2]
    np.testing.assert_allclose(loss, float(booster.eval(rows).split(":")[1]), rtol=1e-5)


@pytest.mark.parametrize("config", [COX, AFT], ids=repr)
def test_concordance_counts_the_pairs_whose_order_is_known(config):
    first, second = (y := LABELS[config.objective]).T
    lower, upper = (first, np.where(second, first, np.inf)) if config == COX else (first, second)
    risk = MARGIN if config == COX else -MARGIN
    outlives = (lower[None] > upper[:, None]) | ((lower[None] == upper[:, None]) & (lower < upper)[None])
    pairs = outlives * np.outer(np.float64(WEIGHT), WEIGHT)
    expected = np.average((np.sign(risk[:, None] - risk[None]) + 1.0) / 2, weights=pairs)
    np.testing.assert_allclose(evaluate(config, MARGIN, make_data(y))[3], expected, rtol=1e-6)
    perfect = np.float32(np.log1p(lower) + 1e-4 * (lower < upper)) * (-1 if config == COX else 1)
    for margin, wanted in [(perfect, 1), (-perfect, 0), (0 * perfect, 0.5)]:
        np.testing.assert_allclose(evaluate(config, margin, make_data(y))[3], wanted, rtol=1e-6)


def test_rows_of_weight_zero_change_no_bit():
    y = LABELS["cox"]
    whole = evaluate(COX, MARGIN, make_data(y))
    alone = evaluate(COX, MARGIN[KEPT][:256], make_data(y[KEPT][:256], WEIGHT[KEPT][:256]))
    last = np.flatnonzero(KEPT)[256:]
    padded = evaluate(COX, MARGIN, make_data(y, np.where(np.isin(np.arange(ROWS), last), 0, WEIGHT)))
    runs.assert_same_bytes((padded[0][KEPT][:256], padded[1][KEPT][:256], *padded[2:]), alone)
    assert whole[2] != alone[2]


def test_aft_starts_at_the_most_likely_constant():
    data = make_data(LABELS["aft"]).replace(offset=MARGIN)
    best = optimize.minimize_scalar(lambda m: WEIGHT @ aft_loss(stats.norm, np.float64(MARGIN) + m, LABELS["aft"], 1))
    np.testing.assert_allclose(hb.init(jax.random.key(0), AFT, data, 1).margin[0], best.x, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "y", "message"),
    [
        (COX, [[1, 1], [-2, 0]], "not negative for objective='cox', but row 1"),
        (COX, [[1, 1], [0, 7]], "an event of 0 or 1"),
        (COX, [[1, 1], [2, np.inf]], "an event of 0 or 1"),
        (COX, [[1, 0], [2, 0]], "no event: every row that counts is censored"),
        (COX, [1, -2], r"shape \[rows, 2\] for objective='cox': a time, then 1 for an event"),
        (AFT, [[1, 1], [-1, 2]], "not negative"),
        (AFT, [[1, 1], [3, 2]], "not reversed, for objective='aft', but row 1"),
        (AFT, [[1, 1], [0, 0]], "upper bound above 0"),
        (AFT, [[1, np.inf], [2, np.inf]], "no event"),
        (AFT, [[1, 1], [np.inf, np.inf]], "finite in float32, but row 1"),
        (AFT, [[1, 1], [2, np.nan]], "finite in float32, but row 1"),
        (AFT, [[1, 1], [2, 1e300]], "finite in float32, but row 1"),
        (hb.Config(), [[1, 1], [2, np.inf]], "must be finite for objective='regression', but row 1"),
    ],
)
def test_bad_labels_are_refused_by_name(config, y, message):
    with pytest.raises(ValueError, match=message):
        hb.fit(X[:2], np.array(y), config)


def test_traced_labels_set_the_status_of_their_member_alone():
    y, data = LABELS["cox"], make_data(LABELS["cox"])
    stack = np.stack([y, y * np.float32([1, 0]), y * np.float32([-1, 1])])
    states = jax.vmap(lambda y: hb.init(jax.random.key(0), COX, data.replace(y=y), 1))(stack)
    assert states.status[0] == 0
    for member, message in [(1, "no event"), (2, "does not suit the objective")]:
        with pytest.raises(ValueError, match=message):
            hb.check(jax.tree.map(lambda leaf, member=member: leaf[member], states))


@pytest.mark.parametrize(
    ("config", "valid", "metric", "message"),
    [
        (COX, [[1, 1], [2, 0]], "rmse", "censored times"),
        (COX, [[1, 1], [2, 0]], "aft-nloglik", "likelihood of objective='aft'"),
        (COX, [[1, 0], [2, 0]], "cox-nloglik", "there is no event"),
        (COX, [[1, 0], [2, 1]], "concordance", "no row is known to outlive"),
        (hb.Config(), [[1, 0], [2, 1]], "concordance", "needs the labels of objective='cox'"),
        (hb.Config(), [[1, 0], [2, np.inf]], lambda p, y, w: jnp.sum(p), "must be finite"),
    ],
)
def test_a_metric_must_suit_the_labels(config, valid, metric, message):
    with pytest.raises(ValueError, match=message):
        hb.fit(X, LABELS["cox"], config, valid=(X[:2], np.array(valid)), metrics=metric)


@pytest.mark.parametrize("config", [COX, AFT.replace(aft_loss_distribution="extreme")], ids=repr)
def test_models_come_from_xgboost_and_go_back(config, tmp_path):
    booster, rows = by_xgboost(config, LABELS[config.objective], 3)
    model = hb.from_xgboost(booster)
    assert (model.head.objective, model.head.distribution) == (config.objective, config.aft_loss_distribution)
    np.testing.assert_allclose(hb.predict(model, X), booster.predict(rows), rtol=1e-5)  # Each has its own exp.
    hb.save(model, tmp_path / "model.hb")
    assert (tmp_path / "model.hb").read_bytes()[8] == (1 if config == COX else 2)
    hb.to_xgboost(
        hb.load(tmp_path / "model.hb"), tmp_path / "model.json", hyper=hb.Hyper(aft_loss_distribution_scale=SCALE)
    )
    back = type(booster)(model_file=tmp_path / "model.json")
    np.testing.assert_allclose(back.predict(rows), booster.predict(rows), rtol=1e-5)
    ours, theirs = (json.loads(each.save_config())["learner"]["objective"] for each in (back, booster))
    assert ours == theirs


def test_xgboosts_parameters_are_read():
    params = {"objective": "survival:aft", "aft_loss_distribution": "logistic", "aft_loss_distribution_scale": 1.5}
    config, hyper, options = hb.from_params(params | {"eval_metric": "aft-nloglik"})
    assert (config.objective, config.aft_loss_distribution, hyper.aft_loss_distribution_scale) == (
        "aft",
        "logistic",
        1.5,
    )
    assert options["metrics"] == ("aft-nloglik",)


@pytest.mark.slow
@pytest.mark.parametrize("config", [COX, AFT], ids=repr)
def test_cross_validation_sweeps_and_follows_the_concordance(config):
    y, hypers = (
        LABELS[config.objective],
        hb.grid(hb.Hyper(), learning_rate=[0, 0.2], aft_loss_distribution_scale=[1, 2]),
    )
    result = hb.cross_validate(X, y, config, hypers=hypers, num_rounds=8, folds=3, metrics=["concordance", "nll"])
    assert result.best_hyper.learning_rate == pytest.approx(0.2) and result.scores.max() > 0.65
    np.testing.assert_array_equal(result.curves["concordance"][0], 0.5)
    held_out = np.float32(result.fold == 0)
    options = {"valid": (X, y, {"weight": held_out}), "metrics": ["concordance", "nll"], "return_history": True}
    history = hb.fit(X, y, config, result.hypers[3], num_rounds=8, weight=1 - held_out, **options)[1]["valid"]
    for name, curve in history.items():
        # The folds share the bins of all rows.
        np.testing.assert_allclose(result.curves[name][3, 0], curve, rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("config", [COX, AFT, *OTHER_NOISES], ids=repr)
def test_refit_gives_the_same_model_and_has_derivatives(config):
    y = LABELS[config.objective]
    model = hb.fit(X, y, config, num_rounds=4, weight=WEIGHT)

    def margins(shift):
        options = {"weight": WEIGHT * (1 + shift * (X[:, 2] > 0).astype(np.float32)), "offset": shift * X[:, 1]}
        hyper = hb.Hyper(aft_loss_distribution_scale=1 + shift)
        return hb.predict(hb.refit(model, X, y, config, hyper, **options), X, raw=True)

    np.testing.assert_allclose(margins(0.0), hb.predict(model, X, raw=True), atol=1e-6)
    expected = SCORE @ (margins(0.01) - margins(-0.01)) / 0.02
    np.testing.assert_allclose(jax.grad(lambda shift: np.float32(SCORE) @ margins(shift))(0.0), expected, rtol=0.01)


@pytest.mark.slow
def test_folds_share_the_events_and_the_two_objectives_do_not_mix():
    x, score = runs.table(90, 0)
    y, cox = np.stack([np.exp(score), np.arange(90) < 6], 1), hb.Config(objective="cox")
    fold = hb.cross_validate(x, y, cox, num_rounds=1, folds=3, split="stratified").fold
    assert np.bincount(fold[:6]).tolist() == [2, 2, 2]
    model = hb.fit(x, y, cox, num_rounds=1)
    with pytest.raises(ValueError, match="margins of 'cox' rise with the risk"):
        hb.fit(x, y[:, [0, 0]], hb.Config(objective="aft"), model=model)
    with pytest.raises(ValueError, match="cox"):
        hb.conformal(model, x, y[:, 0])
