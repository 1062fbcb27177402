"""Quantiles of distributions against SciPy, and conformal intervals against their definition."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from forests import random_model
from jax import export

import hessboost_jax as hb
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._uncertainty.normal import standard_quantile

stats = pytest.importorskip("scipy.stats")
X = runs.table(99, 0)[0]
BINS, Y = hb.fit_bins(X, categorical=[5]), np.random.default_rng(0).lognormal(size=99).astype(np.float32)
HEADS = {
    "point": OutputSpec("poisson", link="exp"),
    "column": OutputSpec("regression", 1, False),
    "median": OutputSpec("quantile", quantiles=(0.5,)),
    "own link": OutputSpec("custom", link="custom", function=jnp.abs),
    "quantiles": OutputSpec("quantile", 3, False, quantiles=(0.5, 0.9, 0.1)),
    "sorted": OutputSpec("quantile", 3, False, "sorted", quantiles=(0.5, 0.9, 0.1)),
    "normal": OutputSpec("normal", 2, False, "normal"),
    "lognormal": OutputSpec("lognormal", 2, False, "lognormal"),
}
QUICK = ("point", "quantiles", "lognormal")
# A few float32 operations on numbers of up to about 10.
assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-6, atol=2e-6)


@functools.cache
def forest(name, seed=0):
    model = random_model(BINS, seed, head=HEADS[name])
    return hb.with_leaves(model, np.asarray(model.leaves) / 4)


def distribution(model, x, **options):
    mean, sd = np.asarray(hb.predict(model, x, **options), float).T[..., None]
    return stats.norm(mean, sd) if model.head.link == "normal" else stats.lognorm(sd, scale=np.exp(mean))


def own_interval(name, x, coverage, **options):
    if name in ("normal", "lognormal"):
        return [end[:, 0] for end in distribution(forest(name), x, **options).interval(coverage)]
    predicted = np.asarray(hb.predict(forest(name), x, **options), float).reshape(len(x), -1)
    return predicted.T[{"quantiles": [2, 1], "sorted": [0, 2]}.get(name, [0, 0])]


@pytest.mark.core
def test_the_standard_quantile_from_tail_to_tail():
    tails = np.geomspace(1e-30, 0.5, 2000)
    levels = np.concatenate([tails, 1 - tails[tails > 1e-7], np.linspace(0.01, 0.99, 999)]).astype(np.float32)
    found = np.asarray(jax.jit(standard_quantile)(np.append(levels, np.float32([0, 1, -1, 2, np.nan]))))
    # The rounding of a dozen float32 operations.
    np.testing.assert_allclose(found[:-5], stats.norm.ppf(levels.astype(float)), rtol=6e-7)
    assert np.isnan(found[-5:]).all()


@pytest.mark.parametrize("name", [runs.slow("normal"), "lognormal"])
def test_quantiles_are_scipys(name):
    model, levels = forest(name), [0.75, 0.0625, 0.5]
    assert_close(hb.predict_quantiles(model, X, levels), distribution(model, X).ppf(levels))
    found = hb.predict_quantiles(model, X.reshape(9, 11, 7), 0.75, offset=-Y.reshape(9, 11))
    assert_close(found, distribution(model, X, offset=-Y).ppf(0.75).reshape(9, 11))


@pytest.mark.parametrize("name", runs.slow_but(HEADS, *QUICK))
@pytest.mark.parametrize(("rows", "coverage", "rank"), [(99, 0.9, 90), (99, 0.07, 7), (98, 0.75, 75), (99, 0.99, 99)])
def test_intervals_follow_the_definition(name, rows, coverage, rank):
    model, x, y, offset = forest(name), X[:rows], Y[:rows], np.linspace(-1, 1, rows)
    low, high = own_interval(name, x, coverage, offset=offset)
    widening = np.sort(np.maximum(low - y, y - high))[rank - 1]
    calibration = hb.conformal(model, x, y, coverage=coverage, offset=offset)
    assert_close(calibration.widening, widening)
    ends = np.array([low - widening, high + widening])
    expected = np.where(ends[0] > ends[1], ends.mean(0), ends)
    assert_close(hb.predict_interval(model, x, calibration, offset=offset), expected, atol=1e-5)


@pytest.mark.parametrize("name", QUICK)
def test_left_out_in_turn_just_the_promised_share_of_rows_is_covered(name):
    """The guarantee itself: any of 20 rows is as likely to be the new one, and 16 of them are covered."""
    covered = 0
    for row in range(20):
        calibration = hb.conformal(forest(name), np.delete(X[:20], row, 0), np.delete(Y[:20], row), coverage=0.8)
        low, high = np.asarray(hb.predict_interval(forest(name), X[:20], calibration))[:, row]
        covered += low <= Y[row] <= high
    assert covered == 16


def test_other_numbers_of_rows_and_other_coverages_compile_nothing(compiles):
    def run(rows, coverage):
        model = forest("lognormal")
        hb.predict_interval(model, X[:rows], hb.conformal(model, X[:rows], Y[:rows], coverage=coverage))
        hb.predict_quantiles(model, X[:rows], [coverage, 0.5, 0.1])

    run(99, 0.9)
    compiles.clear()
    run(91, 0.8)
    assert not compiles


@pytest.mark.parametrize("name", runs.slow_but(QUICK, "lognormal"))
def test_serialised_exports_give_the_same_bits(name):
    pytest.importorskip("flatbuffers")

    def exported(function, *args):
        return export.deserialize(export.export(jax.jit(function), platforms=["cpu", "cuda"])(*args).serialize()).call

    model, rows = forest(name), jax.ShapeDtypeStruct(export.symbolic_shape("rows, 7"), np.float32)
    calibration, other = hb.conformal(model, X, Y), hb.conformal(model, X, Y, coverage=0.5)
    calibrate = exported(hb.conformal, model, X, Y)
    runs.assert_same_bytes(calibrate(model, X, Y), calibration)
    assert np.isnan(calibrate(model, X, np.where(np.arange(99) == 5, np.inf, Y)).widening)
    found = exported(hb.predict_interval, model, rows, calibration)(model, X, other)
    runs.assert_same_bytes(found, hb.predict_interval(model, X, pickle.loads(pickle.dumps(other))))
    if name == "lognormal":
        levels = np.float32([0.01, 0.5, 0.8])
        found = exported(hb.predict_quantiles, model, rows, levels)(model, X, levels)
        runs.assert_same_bytes(found, hb.predict_quantiles(model, X, levels))
    with pytest.raises(ValueError, match="fixed number of rows"):
        exported(lambda x: hb.conformal(model, x, x[:, 0]), rows)


@pytest.mark.slow
def test_a_stack_of_models_under_vmap_and_rows_on_several_devices():
    models = [forest("normal", seed) for seed in range(2)]
    stack, expected = hb.stack(models), [hb.predict_interval(each, X, hb.conformal(each, X, Y)) for each in models]
    calibrations = jax.vmap(lambda model: hb.conformal(model, X, Y))(stack)
    found = jax.vmap(hb.predict_interval, (0, None, 0))(stack, X, calibrations)
    runs.assert_same_bytes(np.stack(found, 1), np.array(expected))
    with pytest.raises(ValueError, match="calibration is a stack"):
        hb.predict_interval(models[0], X, calibrations)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:3], "rows")
    x, y = jax.device_put((X, Y), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    runs.assert_same_bytes(hb.predict_interval(models[0], x, hb.conformal(models[0], x, y)), expected[0])
    means = np.asarray(hb.predict(models[0], X))[:, 0]
    too_wide = hb.conformal(models[0], X, means)
    assert too_wide.widening < 0
    runs.assert_same_bytes(jax.jit(hb.conformal)(models[0], x, means), too_wide)


@pytest.mark.slow
def test_frames_and_a_calibration_that_was_kept_as_plain_numbers():
    frame = pytest.importorskip("pandas").DataFrame({"a": X[:, 0], "b": np.where(Y > 1, "u", "v"), "y": Y})
    model = random_model(hb.fit_bins(frame[["a", "b"]]))
    widening = np.sort(np.abs(hb.predict(model, frame) - Y))[89]
    assert (
        hb.conformal(model, frame, frame["y"]).widening == hb.conformal(model, frame, frame[["y"]]).widening == widening
    )
    calibration = hb.Calibration(widening=float(widening), coverage=0.9, objective="regression")
    assert np.array_equal(hb.predict_interval(model, frame, calibration)[1], hb.predict(model, frame) + widening)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["regression", "quantile", "normal"])
def test_trained_models_cover_a_real_set(objective):
    x, y = pytest.importorskip("sklearn.datasets").load_diabetes(return_X_y=True)
    config, shares = (
        hb.Config(objective=objective, **{"quantiles": (0.05, 0.95)} if objective == "quantile" else {}),
        [],
    )
    for seed in range(30):
        train, held_out, new = np.split(np.random.default_rng(seed).permutation(len(y)), [200, 320])
        model = hb.fit(x[train], y[train], config, num_rounds=20)
        low, high = np.asarray(hb.predict_interval(model, x[new], hb.conformal(model, x[held_out], y[held_out])))
        shares.append(np.mean((low <= y[new]) & (y[new] <= high)))
    # One seed's share has a standard deviation of 0.04, and so their mean one of 0.007.
    assert 0.88 <= np.mean(shares) <= 0.92


@pytest.mark.parametrize(("coverage", "least"), [(0.9, 9), (0.95, 19), (0.97, 33), (0.3, 1)])
def test_too_few_rows_for_the_coverage(coverage, least):
    with pytest.raises(ValueError, match=f"Too few calibration rows.* at least {least}, and X has {least - 1}"):
        hb.conformal(forest("point"), X[: least - 1], Y[: least - 1], coverage=coverage)
    assert hb.conformal(forest("point"), X[:least], Y[:least], coverage=coverage).widening > 0


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (OutputSpec("binary", link="sigmoid"), "is for classification"),
        (OutputSpec("lambdarank"), "is for ranking"),
        (OutputSpec("regression", 2, False), "one target"),
        (OutputSpec("expectile", 2, False, quantiles=(0.1, 0.9)), "not quantiles"),
        (OutputSpec("custom", link="custom", function=lambda margin: (margin, margin)), "keep the margins' shape"),
    ],
)
def test_models_that_have_no_intervals(head, message):
    with pytest.raises(ValueError, match=message):
        hb.conformal(random_model(BINS, head=head), X, Y)


def test_bad_input():
    point, normal = forest("point"), forest("normal")
    with pytest.raises(ValueError, match="coverage must lie strictly between 0 and 1"):
        hb.conformal(point, X, Y, coverage=90)
    with pytest.raises(ValueError, match="one label for each row"):
        hb.conformal(point, X, Y[:1])
    with pytest.raises(ValueError, match="y must be finite in float32, but row 3 is nan"):
        hb.conformal(point, X, np.where(np.arange(99) == 3, np.nan, Y))
    with pytest.raises(ValueError, match="predictions must be numbers, but row 3 is nan"):
        hb.conformal(point, X, Y, offset=np.where(np.arange(99) == 3, np.nan, 0))
    with pytest.raises(ValueError, match="objective 'poisson', but this one has 'normal'"):
        hb.predict_interval(normal, X, hb.conformal(point, X, Y))
    with pytest.raises(TypeError, match="calibration must be a"):
        hb.predict_interval(point, X, 0.9)
    with pytest.raises(ValueError, match="needs a model of a distribution"):
        hb.predict_quantiles(point, X, [0.5])
    for levels in ([0.5, 1], [0], [np.nan], [5, 95], [[0.5]], 1 - 1e-9):
        with pytest.raises(ValueError, match="levels must"):
            hb.predict_quantiles(normal, X, levels)
