"""pandas, Polars and Arrow tables against arrays that are coded by hand."""

import datetime as dt
import decimal
import sys

import jax
import numpy as np
import pytest
from forests import assert_same, random_model

import hessboost_jax as hb
from hessboost_jax._model.merge import adopt
from hessboost_jax._model.validate import validate
from hessboost_jax._numerics import keys

pd, pl, pa = (pytest.importorskip(name) for name in ("pandas", "polars", "pyarrow"))

ROWS = 300
TOWNS = ["", "Aš", "Oslo", "Zürich", "a\tb", "oslo"]
START = dt.datetime(2024, 3, 31)
FREE = hb.Hyper(learning_rate=0.5, min_child_samples=1, min_data_per_group=1, cat_smooth=0, cat_l2=0, reg_lambda=0)
CONFIG = hb.Config(max_leaves=6)


def lists(seed=0, towns=TOWNS):
    """Columns of Python values, each with nulls."""
    rng = np.random.default_rng(seed)
    choices = {
        "town": towns,
        "shop": ["x", "y", "z"],
        "grade": [-3, 0, 7],
        "size": [0.5, 1.0, 2.25],
        "open": [False, True],
        "price": rng.normal(size=50).tolist(),
        "day number": range(20180101, 20180109),
        "id": range(2**60, 2**60 + 9),
        "day": [START.date() + dt.timedelta(n) for n in range(-20_000, 20_000, 5000)],
        "seen": [START + dt.timedelta(milliseconds=n) for n in range(9)],
        "sent": [START.replace(tzinfo=dt.UTC) + dt.timedelta(seconds=30 * n) for n in range(9)],
        "wait": [dt.timedelta(milliseconds=1500 * n) for n in range(-4, 5)],
    }
    draw = {name: rng.integers(-1, len(values), ROWS).tolist() for name, values in choices.items()}
    return {name: [None if n < 0 else choices[name][n] for n in draw[name]] for name in choices}


def as_arrow(columns):
    types = {"seen": pa.timestamp("ms"), "sent": pa.timestamp("s", "Asia/Tokyo"), "town": pa.string_view()}
    arrays = {name: pa.array(values, types.get(name)) for name, values in columns.items()}
    table = pa.table(arrays | {name: arrays[name].dictionary_encode("encode") for name in ("shop", "grade", "size")})
    return pa.concat_tables([table[:100], table[100:]])


def as_polars(columns):
    types = {"shop": pl.Enum(["z", "unused", "y", "x"]), "town": pl.Categorical, "seen": pl.Datetime("ns")}
    return pl.DataFrame(columns, schema_overrides=types).with_columns(pl.col("size").cast(pl.Float32))


def as_pandas(columns):
    """With the types that pandas picks, where they are exact: so integers with nulls are floats."""
    frame = pd.DataFrame(columns | {"id": pd.array(columns["id"], "Int64")}, index=np.arange(ROWS)[::-1])
    return frame.astype({"shop": pd.CategoricalDtype(["y", "x", "z"], True), "grade": "category", "size": "category"})


def as_objects(columns):
    return pd.DataFrame(columns, dtype=object)


LIBRARIES = {
    "pandas": as_pandas,
    "pandas, nullable": lambda columns: as_pandas(columns).convert_dtypes(),
    "pandas, objects": as_objects,
    "pandas over Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": as_polars,
    "arrow": as_arrow,
    "arrow batch": lambda columns: pa.RecordBatch.from_pydict(columns),
}
COLUMNS = lists()
FRAME = as_pandas(COLUMNS)
Y = np.zeros(ROWS)


@pytest.fixture(scope="module")
def bins():
    return hb.fit_bins(FRAME)


@pytest.fixture(scope="module")
def model(bins):
    return random_model(bins, rounds=12)


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_library_gives_the_bins_of_the_sorted_values(library, bins):
    frame = LIBRARIES[library](COLUMNS)
    expected = [
        [0 if value is None else 1 + sorted(set(values) - {None}).index(value) for value in values]
        for values in COLUMNS.values()
    ]
    data = hb.dataset(bins, frame, Y)
    np.testing.assert_array_equal(np.asarray(data.words).view(np.uint8)[:, : len(COLUMNS)].T, expected)
    # Only some libraries have categories of numbers, so one column is named and the other is left out.
    rest = [name for name in COLUMNS if name != "size"]
    own = frame[rest] if isinstance(frame, pd.DataFrame) else frame.select(rest)
    assert_same(hb.fit_bins(own, categorical=["grade"]), hb.fit_bins(FRAME[rest]))


def test_what_the_schema_remembers(model, tmp_path):
    hb.save(model, tmp_path / "model.hb")
    loaded = hb.load(tmp_path / "model.hb")
    assert_same(loaded, model)
    assert loaded.feature_names == tuple(COLUMNS)
    assert loaded.schema.categorical == (0, 1, 2, 3)
    assert loaded.schema.labels == {0: tuple(TOWNS), 1: ("x", "y", "z"), 3: (0.5, 1, 2.25)}
    assert loaded.schema.times == {8: "datetime", 9: "datetime", 10: "instant", 11: "duration"}
    assert_same(hb.fit_bins(as_arrow(COLUMNS)), hb.fit_bins(FRAME))


def test_going_on_with_new_levels(model):
    # Bergen sorts among the old levels, Oslo is gone, and the columns come in another order.
    later = as_polars(lists(1, ["Bergen", "Zürich", "oslo"]))
    y = np.asarray(hb.predict(model, later)) + 5 * (later["town"] == "Bergen").fill_null(False).to_numpy()
    longer = hb.fit(later[:, ::-1], y, CONFIG, FREE, num_rounds=20, model=model)
    assert longer.feature_names == model.feature_names
    np.testing.assert_allclose(hb.predict(longer, later), y, atol=1e-3)  # Twenty half steps, in float32.
    np.testing.assert_allclose(hb.predict(longer, FRAME), hb.predict(model, FRAME), atol=1e-3)


def test_a_frame_of_numbers_is_its_array():
    x = np.random.default_rng(0).integers(0, 9, (ROWS, 3)) + np.array([0.5, 0, 20180101])
    options = {"sample_size": 100, "weight": np.arange(ROWS) % 3, "missing": 2}
    expected = hb.fit_bins(x, categorical=[1], **options)
    assert_same(hb.fit_bins(pd.DataFrame(x), categorical=[1], **options), expected)
    frame = pd.DataFrame(x, columns=["a", 7, "c"])
    named = hb.fit_bins(frame, categorical=frame.columns[1:2].astype(str), **options)
    assert named.schema.names == ("a", "7", "c")
    assert_same(jax.tree.leaves(named), jax.tree.leaves(expected))
    # Where either side has no names, columns go by position; but numbers as names still count.
    for bins, given in (
        (named, x),
        (named, pd.DataFrame(x)),
        (expected, frame),
        (expected, pd.DataFrame(x)[[2, 0, 1]]),
    ):
        assert_same(hb.encode(bins, given)[:, :-1], hb.encode(expected, x)[:, :-1])


def test_every_call_matches_by_name_and_works_in_blocks(model, bins, monkeypatch):
    encoded = hb.encode(model, FRAME)
    shuffled = FRAME.iloc[:, ::-1].assign(unread=[[1]] * ROWS)
    assert_same(hb.encode(model, shuffled), encoded)
    assert_same(hb.encode(model, shuffled.iloc[5]), encoded[5])
    assert hb.encode(model, as_arrow(COLUMNS)[:0]).shape == hb.encode(model, FRAME[:0]).shape == (0, 13)
    calls = hb.predict, hb.predict_stages, hb.leaf_index
    expected = [call(model, encoded) for call in calls], hb.dataset(bins, encoded, Y)
    assert len(np.unique(expected[0][0])) > 50
    monkeypatch.setattr(sys.modules["hessboost_jax._model.blocks"], "_BLOCK_CELLS", 12 * 43)
    monkeypatch.setattr("hessboost_jax._data.binning._HOST_BLOCK_CELLS", 12 * 43)
    assert_same(([call(model, shuffled) for call in calls], hb.dataset(bins, shuffled, Y)), expected)


def test_a_column_of_nulls_may_have_any_type(model):
    for frame in (
        FRAME.assign(town=np.nan, seen=None, price=pd.NaT, id=np.float32("nan")),
        as_polars(COLUMNS).with_columns(town=None, seen=None, price=pl.lit(None, pl.String), id=None),
    ):
        assert np.all(hb.encode(model, frame).view(np.int32)[:, [0, 5, 7, 9]] == keys.MISSING)


def test_rarer_types():
    columns = {
        "money": [decimal.Decimal("0.10"), None, decimal.Decimal("2.50")],
        "long": [decimal.Decimal(2**60 + 1), None, decimal.Decimal(2**60 + 2)],
        "clock": [dt.time(0, 1), None, dt.time(1, 0, 0, 500_000)],
    }
    for frame in (pd.DataFrame(columns), pl.DataFrame(columns), pa.table(columns)):
        bins = hb.fit_bins(frame)
        assert bins.schema.tables[1].tolist() == [2**60 + 1]
        found = hb.encode(bins, frame).view(np.int32)
        np.testing.assert_array_equal(
            keys.from_keys(found[:, [0, 2]]), np.float32([[0.1, 60], [np.nan] * 2, [2.5, 3600.5]])
        )
    frame = pd.DataFrame({"band": pd.cut([1, 5, 9], [0, 4, 10]), "sparse": pd.arrays.SparseArray([0, 3.0, 0])})
    assert hb.fit_bins(frame).schema.labels == {0: ("(0, 4]", "(4, 10]")}
    assert keys.from_keys(hb.encode(hb.fit_bins(frame), frame).view(np.int32)[:, 1]).tolist() == [0, 3, 0]


def test_only_the_heaviest_levels_of_rows_that_count_are_kept():
    frame = pl.DataFrame({"a": list("aabbbcdddd")})
    assert hb.fit_bins(frame, weight=[1] * 6 + [0] * 4, max_levels=2).schema.labels == {0: ("a", "b")}


@pytest.mark.parametrize(
    "series", [pd.Series, pd.Index, pl.Series, pa.array, lambda values: pa.chunked_array([values])]
)
def test_series_as_labels_weights_and_queries(series):
    x, ids = np.zeros((4, 1), np.float32), ["q2", "q10", "q2", "é"]
    bins, columns = hb.fit_bins(x), {"weight": [1, 0, 2, 1], "group": ids, "offset": [0.5, 1.0, 1.5, 2.0]}
    found = hb.dataset(bins, x, series([1.0, None, 0.0, 1.0]), **{name: series(each) for name, each in columns.items()})
    assert_same(found, hb.dataset(bins, x, [1, np.nan, 0, 1], **columns))
    with pytest.raises(ValueError, match="y must be finite in float32, but row 1 is nan"):
        hb.dataset(bins, x, series([True, None, False, True]))
    with pytest.raises(TypeError, match="y must hold numbers; it holds text"):
        hb.dataset(bins, x, series(ids))
    with pytest.raises(ValueError, match="group must be known for every row, but row 3 is null"):
        hb.dataset(bins, x, x[:, 0], group=series([*ids[:3], None]))
    two = hb.dataset(bins, x, pl.DataFrame({"a": [1, 2, 3, 4], "b": [5.0, 6, 7, 8]}))
    assert two.y.tolist() == [[1, 5], [2, 6], [3, 7], [4, 8]]


@pytest.mark.filterwarnings("ignore:.*levels that training never saw")
def test_uniting_labels_keeps_predictions(model):
    later = as_pandas(lists(1, ["Bergen", "Zürich", "ß"])).assign(size=pd.Categorical([1, 4] * (ROWS // 2)))
    bins = hb.fit_bins(later)
    assert 3 not in bins.schema.labels
    merged, lookup = adopt(model, bins)
    validate(merged)
    assert merged.schema.labels[3] == (0.5, 1, 2.25, 4)
    towns = merged.schema.labels[0]
    assert [towns[level - 1] for level in lookup.level_of_bin[0, 1:4].tolist()] == ["Bergen", "Zürich", "ß"]
    for frame in (FRAME, later):
        assert_same(hb.predict(merged, frame), hb.predict(model, frame))
    with pytest.raises(ValueError, match="Column 0 is 'town' in the model, but 'wait' in the data"):
        adopt(model, hb.fit_bins(FRAME.iloc[:, ::-1]))
    with pytest.raises(TypeError, match="'shop' holds text in one"):
        adopt(model, hb.fit_bins(FRAME.assign(shop=FRAME["grade"])))
    with pytest.raises(ValueError, match="columns of times"):
        adopt(model, hb.fit_bins(FRAME.assign(seen=FRAME["sent"])))


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (FRAME.rename(columns={"price": "Price"}), ValueError, "lacks the column 'price'. Did you mean 'Price'"),
        (FRAME.iloc[:, :2], ValueError, "lacks the columns 'grade', .* and 5 more"),
        (pd.DataFrame(np.zeros((2, 3))), ValueError, "12 features; it has 3"),
        (FRAME.assign(town=1), TypeError, "'town' holds numbers, but it held text"),
        (FRAME.assign(grade="7"), TypeError, "'grade' holds text, but it held numbers"),
        (FRAME.assign(seen=1_700_000_000), TypeError, "'seen' holds numbers, but it held dates"),
        (FRAME.assign(seen=FRAME["sent"]), TypeError, "with a time zone, but it held dates or times without"),
        (FRAME.astype({"day number": "float32"}), TypeError, "'day number' .* now it is float32"),
        (np.zeros((2, 12)), TypeError, r"\['town', .* Pass a data frame"),
        (FRAME.to_numpy(), TypeError, "Pass a data frame"),
        (as_polars(COLUMNS).lazy(), TypeError, "Collect it first"),
    ],
)
def test_what_would_be_misread_is_refused(model, x, error, message):
    with pytest.raises(error, match=message):
        hb.predict(model, x)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (pd.DataFrame({"a": ["1", 1]}), {}, TypeError, "'a' holds numbers mixed with text"),
        (pd.DataFrame({"a": [[1], [2]]}), {}, TypeError, "'a' holds lists"),
        (pl.DataFrame({"a": [[1], [2]]}), {}, TypeError, "'a' holds list"),
        (pa.table({"a": [b"x"]}), {}, TypeError, "'a' holds bytes"),
        (pd.DataFrame({"a": [1j]}), {}, TypeError, "'a' holds complex"),
        (pd.DataFrame({"a": [2**70 + 1]}), {}, ValueError, "neither int64 nor float64"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), {}, ValueError, "More than one column is named '1'"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, ValueError, "'a'"),
        (FRAME[:0], {}, ValueError, "X is empty"),
        (FRAME[[]], {}, ValueError, "X is empty"),
        (FRAME, {"categorical": ["grades"]}, ValueError, "no such column. Did you mean 'grade'"),
        (FRAME, {"categorical": ["price"]}, ValueError, "'price' is categorical, so it must hold whole numbers"),
        (np.zeros((2, 2)), {"categorical": ["a"]}, ValueError, "have no names"),
    ],
)
def test_bad_frames_are_refused(x, options, error, message):
    with pytest.raises(error, match=message):
        hb.fit_bins(x, **options)


def test_a_missing_narwhals_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "narwhals.stable.v2", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .\.\[frames\]"):
        hb.fit_bins(FRAME)


def test_an_index_that_arrow_kept_is_no_feature():
    table = pa.Table.from_pandas(pd.DataFrame({"a": [3.0, 1.0, 2.0]}, index=[7, 0, 4]))
    assert len(table.columns) == 2
    for x in (table, pl.from_arrow(table)):
        assert hb.fit_bins(x).schema.names == ("a",)
