"""Inputs that have tripped other boosting libraries. Those about their model files are tested with the importers."""

import forests
import jax
import numpy as np
import pytest
import runs
from jax import export
from runs import assert_same_bytes

import hessboost_jax as hb

FREE = hb.Hyper(learning_rate=0.5, min_child_samples=1, min_child_weight=0, reg_lambda=0)
NAMES = ['say "hi"', "tab\there", "new\nline", "crème brûlée\\", "\ud83d"]


@pytest.mark.core
def test_infinity_is_a_value_and_nan_is_missing():
    x = np.array([0, 1, np.inf, np.nan, np.nan], np.float32)[:, None]
    model = hb.fit(x, [0, 0, 0, 1, 1], hb.Config(objective="binary", max_leaves=3), FREE, num_rounds=12)
    assert model.num_rounds == model.max_rounds == 12
    found = hb.predict(model, np.float32([[-np.inf], [1], [3e38], [np.inf], [np.nan]]))
    np.testing.assert_allclose(found, [0, 0, 0, 0, 1], atol=0.01)  # Twelve half steps of log loss get this near.
    rows = np.float32([[np.inf], [np.nan]])
    assert_same_bytes(export.export(jax.jit(lambda x: hb.predict(model, x)))(rows).call(rows), np.asarray(found)[3:])


def test_labels_that_are_all_one():
    x = np.arange(5, dtype=np.float32)[:, None]
    model = hb.fit(x, [1] * 5, hb.Config(objective="binary", max_leaves=3), FREE, num_rounds=12)
    assert np.all(np.asarray(hb.predict(model, x)) > 0.999)


def test_dates_that_float32_would_merge():
    x = np.array([20180103, 20180104, 20180103, 20180105, 20180104])[:, None]
    model = hb.fit(x, [1, 0, 1, 1, 0], hb.Config(objective="binary", max_leaves=3), FREE, num_rounds=12)
    assert np.round(hb.predict(model, x)).tolist() == [1, 0, 1, 1, 0]
    assert_same_bytes(jax.jit(hb.predict)(model, hb.encode(model, x)), hb.predict(model, x))
    with pytest.raises(TypeError, match="float32 cannot tell apart"):
        hb.predict(model, x.astype(np.float32))


def test_rows_of_weight_zero_change_nothing():
    x, y, columns = runs.arrays("regression")
    unused = columns["weight"] == 0
    assert unused.sum() > 50
    x[unused], y[unused] = 1e30, np.resize([np.nan, -1e38, np.inf], unused.sum())
    assert_same_bytes(runs.fit("regression", x, y), runs.fitted("regression"))


def test_weighted_regression_with_bagging_gives_the_same_bytes_twice():
    """test_devices.py compares the same run on CUDA."""
    assert runs.RUNS["regression"].weighted and runs.RUNS["regression"].hyper.subsample < 1
    assert_same_bytes(runs.fit("regression"), runs.fitted("regression"))


def test_a_label_that_is_nan_is_named():
    with pytest.raises(ValueError, match="y must be finite in float32, but row 0 is nan"):
        hb.fit(np.zeros((3, 1)), [np.nan, 5, 6])


STEPS = np.tile(np.float32([1, 2, 3, 4, 5, 5, 5, 5, 5, 5]), 60)
TIED = {"at the top": STEPS, "at the bottom": 6 - STEPS, "at zero": 5 - STEPS}


@pytest.mark.parametrize("levels", [0.5, runs.slow((0.1, 0.25, 0.75, 0.9))], ids=str)
@pytest.mark.parametrize("name", TIED)
def test_quantiles_of_labels_that_tie_with_the_start(name, levels):
    """Away from the median, a leaf can only near one label, and its rows part once it has arrived."""
    x, y, config = STEPS[:, None], TIED[name], hb.Config(objective="quantile", quantiles=levels, max_leaves=5)
    hyper, rounds = (hb.Hyper(), 128) if levels == 0.5 else (hb.Hyper(learning_rate=0.3), 256)
    model = hb.fit(x, y, config, hyper, num_rounds=rounds)
    for each in (model, hb.refit(model, x, y, config, hyper)):
        # Each round closes only a share of the gap.
        assert np.abs(np.asarray(hb.predict(each, x)).T - y).max() < 1e-3


@pytest.fixture(scope="module")
def table():
    """Every combination of four columns, each of which adds its own amount to the label."""
    pd = pytest.importorskip("pandas")
    columns = {"x1": [20180103.0, 20180104.0], "x2": [1_700_000_010, 1_700_000_040], "colour": ["blue", "red", None]}
    frame = pd.MultiIndex.from_product([*columns.values(), [0, 1, np.nan]], names=[*columns, "code"]).to_frame(False)
    frame = frame.astype({"colour": "category", "code": "category"})
    y = 1 * (frame.x1 == 20180103) + 2 * (frame.x2 == 1_700_000_040) + 4 * (frame.colour == "red")
    return frame, y + 8 * frame.colour.isna() + 16 * frame.code.isna()


def fit(x, y):
    hyper = FREE.replace(min_data_per_group=1, cat_smooth=0, cat_l2=0)
    return hb.fit(x, y, hb.Config(max_leaves=4), hyper, categorical=["code"])


@pytest.fixture(scope="module")
def model(table):
    return fit(*table)


def rounded(model, frame):
    return np.round(np.asarray(hb.predict(model, frame))).tolist()


def test_pandas_polars_and_arrow_give_the_same_model(table, model):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    frame, y = table
    columns = {name: [None if value != value else value for value in frame[name]] for name in frame}
    forests.assert_same(fit(pl.DataFrame(columns), pl.Series(y.tolist())), model)
    forests.assert_same(fit(pa.table(columns), pa.array(y.tolist())), model)


def test_float64_dates_and_unix_times_thirty_seconds_apart(table, model):
    frame, y = table
    assert rounded(model, frame) == y.tolist()
    assert_same_bytes(jax.jit(hb.predict)(model, hb.encode(model, frame)), hb.predict(model, frame))
    for name in ("x1", "x2"):
        with pytest.raises(TypeError, match=f"'{name}' held values that float32 cannot tell apart"):
            hb.predict(model, frame.astype({name: "float32"}))


def test_frames_cast_to_category_separately(table, model):
    frame, y = table
    red = frame.colour == "red"
    test = frame[red].astype({"colour": object}).astype({"colour": "category"})
    assert set(test.colour.cat.codes) == {0} != set(frame[red].colour.cat.codes)
    assert rounded(model, test) == y[red].tolist()


def test_an_unseen_category_is_missing(table, model):
    frame, y = table
    unknown = frame.colour.isna() & frame.code.isna()
    assert rounded(model, frame.assign(colour=frame.colour.astype(object).fillna("green"))) == y.tolist()
    assert rounded(model, frame[unknown].assign(colour="amber", code=7)) == y[unknown].tolist()


def test_nan_is_not_category_zero(table, model):
    first = table[0][:1]
    assert (first.colour.cat.codes[0], first.code[0]) == (0, 0)
    found = [rounded(model, first.assign(**nulls))[0] for nulls in ({}, {"colour": np.nan}, {"code": np.nan})]
    assert found == [1, 9, 17]


def test_columns_in_another_order(table, model):
    frame, y = table
    assert rounded(model, frame[["x2", "x1", "code", "colour"]]) == y.tolist()
    with pytest.raises(ValueError, match="lacks the column 'x1'"):
        hb.predict(model, frame.drop(columns="x1"))


def test_awkward_names_survive_saving_and_loading(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame([NAMES, NAMES[::-1]], columns=pd.Index(NAMES, dtype=object), dtype=object)
    hb.save(forests.random_model(hb.fit_bins(frame)), tmp_path / "model.hb")
    loaded = hb.load(tmp_path / "model.hb")
    assert loaded.feature_names == tuple(NAMES)
    assert hb.encode(loaded, frame)[:, 0].tolist() == [0, 1]
