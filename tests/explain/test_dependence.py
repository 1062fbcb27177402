"""Partial dependence, against scikit-learn and against predictions for changed frames."""

import functools
import io

import jax
import numpy as np
import pytest
from forests import random_model

import hessboost_jax as hb
from hessboost_jax._objectives.links import OutputSpec

pd = pytest.importorskip("pandas")
THREE = OutputSpec("multiclass", 3, False, "softmax")
# Means of float32 predictions of about 1.
assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=2e-6)


def frame(rows=60):
    rng = np.random.default_rng(0)
    columns = {
        "size $^^$": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows)).astype(np.float32),
        "id": 2**60 + rng.integers(0, 20, rows),
        "colour": rng.choice(["red", "$x$", "blue", None], rows),
        "code": rng.integers(0, 5, rows) * 3,
        "when": pd.Timestamp("2024-02-28") + pd.to_timedelta(rng.integers(0, 99, rows), "s"),
        "wait": pd.to_timedelta(rng.integers(0, 9, rows), "h"),
    }
    return pd.DataFrame(columns)


FRAME = frame()
MODEL = random_model(hb.fit_bins(FRAME, categorical=["code"]), head=THREE)
X = np.random.default_rng(0).normal(size=(60, 4)).round(2)
X[:, 2], X[:, 3] = X[:, 2].round(), np.arange(60) % 7
BINS = hb.fit_bins(X.astype(np.float32), categorical=[3])


def mean_with(values, **options):
    """The mean prediction when some columns of the frame hold one value each."""
    return np.asarray(hb.predict(MODEL, FRAME.assign(**values), **options), float).mean(0)


@pytest.mark.parametrize("features", [[0], [2], [3], [1, 3]], ids=["even steps", "few values", "levels", "a pair"])
def test_scikit_learns_grid_and_means(features, monkeypatch):
    base, inspection = pytest.importorskip("sklearn.base"), pytest.importorskip("sklearn.inspection")
    # Before 1.10, the grid's ends come from this function, whose default is another kind of quantile.
    linear = functools.partial(pytest.importorskip("scipy.stats.mstats").mquantiles, alphap=1, betap=1)
    monkeypatch.setattr(inspection._partial_dependence, "mquantiles", linear, raising=False)
    model, weight = random_model(BINS, head=OutputSpec("poisson", link="exp"), averaged=True), np.arange(60) % 3

    class Fitted(base.RegressorMixin, base.BaseEstimator):
        def fit(self):
            self.fitted_ = True
            return self

        def predict(self, x):
            return np.asarray(hb.predict(model, x), float)

    options = {"grid_resolution": 6 if 3 in features else 9, "percentiles": (0.1, 0.99)}
    expected = inspection.partial_dependence(
        Fitted().fit(), X, features, categorical_features=[3], sample_weight=weight, **options
    )
    grid, average = hb.partial_dependence(model, X, features, weight=weight, **options)
    for found, values in zip(grid, expected["grid_values"], strict=True):
        assert_close(found, values)
    assert np.ptp(average) > 0.01
    assert_close(average, expected["average"][0])


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("name", FRAME.columns)
def test_each_kind_of_column_in_a_frame_of_another_order(name, raw):
    grid, average = hb.partial_dependence(MODEL, FRAME.iloc[:, ::-1], name, raw=raw)
    assert grid.tolist() == np.sort(FRAME[name].dropna().unique()).astype(grid.dtype).tolist()
    assert np.ptp(average, axis=0).max() > 0.01
    assert_close(average, [mean_with({name: value}, raw=raw) for value in grid])
    assert np.array_equal(hb.partial_dependence(MODEL, FRAME, name, grid=grid, raw=raw)[1], average)


@pytest.mark.parametrize("raw", [False, True])
def test_own_grids_with_missing_values_for_encoded_rows_in_small_blocks(monkeypatch, raw):
    monkeypatch.setattr("hessboost_jax._explain.dependence._BLOCK_CELLS", 6 * 25)
    own = {"colour": ["red", None, "blue"], "size $^^$": [1, np.nan, -1], "when": FRAME["when"][:2]}
    grid, average = hb.partial_dependence(MODEL, hb.encode(MODEL, FRAME), list(own), grid=list(own.values()), raw=raw)
    assert grid[0].tolist() == own["colour"] and average.shape == (3, 3, 2, 3)
    for place in np.ndindex(3, 3, 2):
        assert_close(
            average[place], mean_with({name: own[name][at] for name, at in zip(own, place, strict=True)}, raw=raw)
        )


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.filterwarnings("ignore:Column 3 has levels")
def test_the_weighted_margins_of_a_forest_with_unseen_levels(vector):
    model = random_model(BINS, size=30, head=THREE, vector=vector, averaged=True)
    x, weight, grid = X.copy(), np.arange(60) % 3, [[-1, 0.1, np.nan, 0.11], [0, 5, 99]]
    x[::5, 3], x[::7, 0] = 40, np.nan
    for features in ([1, 3], [0, 2]):
        average = hb.partial_dependence(model, x, features, grid=grid, weight=weight, raw=True)[1]
        for i, j in np.ndindex(4, 3):
            changed = x.copy()
            changed[:, features] = grid[0][i], grid[1][j]
            assert_close(average[i, j], np.average(hb.predict(model, changed, raw=True), 0, weight))


def test_a_named_missing_value_infinities_and_a_sparse_matrix():
    sparse, x = pytest.importorskip("scipy.sparse"), np.zeros((100, 4), np.float32)
    x[:6, 0], x[:, 1] = [-999, np.inf, 1, 2, 3, 4], np.arange(100)
    model = random_model(hb.fit_bins(x, missing=-999))
    grid, average = hb.partial_dependence(model, sparse.csr_array(x), 0, grid_resolution=3, percentiles=(0.1, 0.9))
    assert grid.tolist() == [0, 2, 4]
    assert_close(average, [np.mean(hb.predict(model, np.where(np.arange(4) == 0, value, x))) for value in grid])


@pytest.mark.slow
@pytest.mark.parametrize("raw", [False, True])
def test_an_imported_model_gives_lightgbms_means(raw):
    lightgbm, rows = pytest.importorskip("lightgbm"), frame(600)[["size $^^$", "colour"]].set_axis(["a", "b"], axis=1)
    rows["b"] = rows["b"].astype("category")
    y = (rows["a"] > 0.3) ^ (rows["b"] == "red")
    booster = lightgbm.train({"objective": "binary", "num_threads": 1, "verbose": -1}, lightgbm.Dataset(rows, y), 5)
    (a, b), average = hb.partial_dependence(hb.from_lightgbm(booster), rows, ["a", "b"], grid_resolution=20, raw=raw)
    points = pd.DataFrame({"a": np.repeat(a, 3), "b": pd.Categorical(np.tile(b, 20))})
    assert_close(average.ravel(), booster.predict(points, raw_score=raw))


@pytest.mark.parametrize(
    ("error", "message", "features", "options"),
    [
        (ValueError, "no feature 'color'. Did you mean 'colour'", "color", {}),
        (ValueError, "features must be from 0 to 5", 6, {}),
        (TypeError, "features must be an integer", [(0, 1), (1, 2)], {}),
        (ValueError, "none twice", ["id", 1], {}),
        (ValueError, "'green', a level that training never saw", "colour", {"grid": ["red", "green"]}),
        (TypeError, "must hold text", "colour", {"grid": [0, 1]}),
        (TypeError, "must hold numbers", "code", {"grid": ["3"]}),
        (TypeError, "must hold dates", "when", {"grid": [1.7e9]}),
        (
            TypeError,
            "must hold dates or times without",
            "when",
            {"grid": [pd.Timestamp("2024-02-28", tz="Asia/Tokyo")]},
        ),
        (TypeError, "float32 cannot tell apart", "id", {"grid": np.float32([2**60])}),
        (ValueError, "at least one value", "code", {"grid": []}),
        (ValueError, "each of the 2 features", ["code", "id"], {"grid": [[0]]}),
        (ValueError, "percentiles", 0, {"percentiles": (5, 95)}),
        (ValueError, "grid_resolution", 0, {"grid_resolution": 1}),
        (ValueError, "weight", 0, {"weight": np.ones(3)}),
        (ValueError, "25,000,000 points", [0, 1], {"grid": [range(5000)] * 2}),
    ],
)
def test_bad_arguments(error, message, features, options):
    with pytest.raises(error, match=message):
        hb.partial_dependence(MODEL, FRAME, features, **options)


def test_bad_rows():
    with pytest.raises(ValueError, match="at least one row"):
        hb.partial_dependence(MODEL, FRAME[:0], 0)
    with pytest.raises(ValueError, match="only missing values"):
        hb.partial_dependence(MODEL, FRAME.assign(colour=None), "colour")
    with pytest.raises(TypeError, match="encoded X"):
        hb.partial_dependence(MODEL, hb.encode(MODEL, FRAME), 0)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: hb.partial_dependence(MODEL, x, 0))(hb.encode(MODEL, FRAME))


def drawn(features, **options):
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert hb.plot_partial_dependence(MODEL, FRAME, features, ax=ax, **options) is ax
    ax.figure.savefig(io.BytesIO(), dpi=20)
    return ax


def test_plots_show_the_means():
    ax, (grid, average) = drawn(0, grid=[2, -1, 0]), hb.partial_dependence(MODEL, FRAME, 0, grid=[-1, 0, 2])
    assert ax.get_xlabel() == "size $^^$" and len(ax.get_legend().get_texts()) == 3
    assert np.array_equal([line.get_xydata().T for line in ax.lines], [[grid, each] for each in average.T])
    ax = drawn("colour", grid=["$x$", None], output=1)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["$x$", "missing"]
    assert_close(ax.lines[0].get_ydata(), [mean_with({"colour": level})[1] for level in ("$x$", None)])
    ax = drawn(["when", "wait"], output=2, grid_resolution=12)
    expected = hb.partial_dependence(MODEL, FRAME, ["when", "wait"], grid_resolution=12)[1][..., 2]
    assert np.array_equal(ax.collections[0].get_array().reshape(9, 12), expected.T)
    assert ax.get_ylabel() == "wait, seconds"


def test_plots_refuse_what_they_cannot_show():
    with pytest.raises(ValueError, match="Set output"):
        drawn([0, 1])
    with pytest.raises(ValueError, match="one feature or two"):
        drawn([0, 1, 2], output=0)
    with pytest.raises(ValueError, match="output must be from 0 to 2"):
        drawn(0, output=3)
