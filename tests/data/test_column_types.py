"""One value in two types, columns whose type is an accident, and levels that training never saw."""

import decimal
import io
import warnings

import encoding_reader
import jax
import numpy as np
import pytest
import runs
from forests import assert_same, random_model

import hessboost_jax as hb
from hessboost_jax._data.inputs import read_features
from hessboost_jax._fit.valid_sets import valid_sets
from hessboost_jax._model.merge import adopt

pd, pl, pa = (pytest.importorskip(name) for name in ("pandas", "polars", "pyarrow"))
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FRACTIONS = np.array([0.1, 0.2, 0.3, 0.7])
DATES = 20240101 + np.arange(8)
FORMS = {
    "category": lambda values: pd.DataFrame({"a": values}).astype("category"),
    "nullable category": lambda values: pd.DataFrame({"a": pd.array(values)}).astype("category"),
    "dictionary": lambda values: pa.table({"a": pa.array(values).dictionary_encode()}),
    "numeric": lambda values: pd.DataFrame({"a": values}),
    "objects": lambda values: pd.DataFrame({"a": pd.Series(list(values), dtype=object)}),
    "polars": lambda values: pl.DataFrame({"a": values}),
}
category, numeric = FORMS["category"], FORMS["numeric"]


def positions(bins, frame):
    return hb.encode(bins, frame)[..., 0].view(np.int32).tolist()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("trained", "later"), [("f8", "f4"), ("f4", "f8")])
def test_fractional_levels_match_in_float32_and_float64(form, trained, later):
    bins = hb.fit_bins(category(FRACTIONS.astype(trained)))
    assert positions(bins, FORMS[form](np.r_[FRACTIONS[::-1], 0.4, 0.10001].astype(later))) == [3, 2, 1, 0, -1, -1]


@pytest.mark.parametrize(("trained", "later"), [("f8", "f4"), ("f4", "f8")])
def test_the_saved_encoding_and_continued_training_match_them_too(trained, later, tmp_path):
    bins, values = hb.fit_bins(category(FRACTIONS.astype(trained))), FRACTIONS.astype(later)
    hb.save_encoding(bins, tmp_path / "rules.json")
    served = encoding_reader.encode(tmp_path / "rules.json", [{"a": value} for value in values.tolist()])
    assert [row[0] for row in served] == [0, 1, 2, 3]
    assert positions(bins, numeric([decimal.Decimal("0.30")])) == [2]
    assert_same(hb.fit_bins(read_features(category(values), bins.schema)), bins)  # As fit(model=...) does.
    with pytest.raises(TypeError, match=r"'a' has the level 0\.1"):
        adopt(random_model(bins), hb.fit_bins(category(values)))


@pytest.mark.parametrize("form", FORMS)
def test_dates_as_float32_are_refused(form):
    for bins in (hb.fit_bins(category(DATES)), hb.fit_bins(numeric(DATES)), hb.fit_bins(category(np.r_[0.5, DATES]))):
        with pytest.raises(TypeError, match=r"'a' held .*float32 cannot tell apart"):
            hb.encode(bins, FORMS[form](np.float32(DATES)))
        assert positions(bins, FORMS[form](np.float64(DATES))) == positions(bins, numeric(DATES))


def test_training_on_float32_dates_warns():
    with pytest.warns(UserWarning, match="'a' has float32 categories beyond"):
        bins = hb.fit_bins(frame := category(np.float32(DATES)))
    assert positions(bins, frame) == np.unique(np.float32(DATES), return_inverse=True)[1].tolist()


@pytest.mark.parametrize(
    ("trained", "later", "message"),
    [
        (np.array([0.5, 0.5 + 1e-12]), numeric(np.float32([0.5])), "float32 cannot tell apart"),
        (FRACTIONS, numeric(np.float16(FRACTIONS)), "rounded to float16"),
        (np.float32(np.float16(FRACTIONS)), numeric(FRACTIONS), "rounded to float16"),
        (np.arange(2048, 2052), numeric(np.float16([2049])), "float16 cannot tell apart"),
        (np.arange(2048, 2052), np.float16([[2049]]), "float16 cannot tell apart"),
        (2**60 + np.arange(3), numeric([2**60 + 1, None]), "float64 cannot tell apart"),
        (2**60 + np.arange(3), np.float64([[2**60 + 1]]), "float64 cannot tell apart"),
    ],
)
def test_a_type_that_merges_levels_is_refused(trained, later, message):
    bins = hb.fit_bins(category(trained))
    with pytest.raises(TypeError, match=f"'a' .*{message}"):
        hb.encode(bins, later)


def test_one_row_with_a_column_of_intervals():
    frame = pd.DataFrame({"band": pd.qcut(np.arange(40) ** 2, 4), "age": pd.cut(np.arange(40), [0, 9, 40]), "b": 1.5})
    model = random_model(hb.fit_bins(frame))
    encoded = hb.encode(model, frame)
    for row in (0, 5, 39):
        assert_same(hb.encode(model, frame.iloc[row].to_frame().T)[0], encoded[row])
        assert_same(hb.encode(model, frame.iloc[row]), encoded[row])
    assert_same(hb.encode(model, frame.astype(object)), encoded)
    assert_same(hb.predict(model, frame.iloc[39].to_frame().T), hb.predict(model, encoded[39:]))
    # With the null of row 0 gone, pandas writes the same intervals otherwise.
    assert_same(hb.encode(model, frame[1:].assign(age=pd.cut(np.arange(1, 40), [0.0, 9, 40]))), encoded[1:])


def test_big_endian_input():
    x, y, columns = runs.arrays("regression")
    frame, weight = (
        pd.DataFrame(np.float64(x)).assign(n=np.arange(len(x)), day=np.datetime64("2024-01-01", "s")),
        columns["weight"],
    )
    swapped = pd.DataFrame({k: v.to_numpy().astype(v.dtype.newbyteorder(">")) for k, v in frame.items()})
    assert_same(bins := hb.fit_bins(swapped), hb.fit_bins(frame))
    assert_same(hb.encode(bins, swapped), hb.encode(bins, frame))
    found = runs.fit(
        "regression", pd.DataFrame(x.astype(">f4")), pd.Series(y.astype(">f8")), weight=weight.astype(">f4")
    )
    assert_same(found, runs.fitted("regression"))


@pytest.mark.parametrize("name", ["multiclass", *map(runs.slow, ["ranking", "quantiles", "poisson"])])
def test_labels_and_other_columns_as_frames_of_one_column(name):
    def framed(x, y, columns):
        y = y if name == "poisson" else pd.DataFrame({"t": y})
        return x, y, {key: pd.DataFrame({key: values}) for key, values in columns.items()}

    x, y, columns = framed(*runs.arrays(name))
    assert_same(runs.fit(name, x, y, valid=framed(*runs.arrays(name, runs.HELD_OUT, 1)), **columns), runs.fitted(name))


def test_column_vectors_in_a_dataset():
    x, columns = np.zeros((4, 1), np.float32), {"weight": [1, 0, 2, 1], "group": [*"baba"], "offset": [1, 2, 3, 4.0]}
    expected = hb.dataset(bins := hb.fit_bins(x), x, x[:, 0], **columns)
    for form in (numeric, lambda values: np.array(values)[:, None]):
        assert_same(hb.dataset(bins, x, x[:, 0], **{name: form(each) for name, each in columns.items()}), expected)


def read_csv(values):
    return pd.read_csv(io.StringIO("a;b\n" + "".join(f"{value};1\n" for value in values)), sep=";")


@pytest.mark.parametrize(
    ("frame", "shown"),
    [
        (read_csv([*np.arange(399) / 8, "?"]), r"400 categories: '\?' is no number"),
        (read_csv([*range(399), "-"]).astype({"a": "category"}), "'-' is no number"),
        (read_csv([f"{n},5" for n in range(40)]), "'0,5' is no number"),
        (read_csv([*np.arange(399) / 8, "?"])[:-1], "numbers such as '0.125'"),
    ],
)
def test_numbers_that_were_read_as_text_warn(frame, shown):
    for options in ({}, {"sample_size": 20}):
        with pytest.warns(UserWarning, match=f"'a' is text.*{shown}.*na_values") as caught:
            hb.fit_bins(frame, **options)
        assert [each.filename for each in caught if each.category is UserWarning] == [__file__]
    assert hb.fit_bins(frame, categorical=["a"]).schema.categorical == (0,)
    with pytest.raises(TypeError, match=f"held numbers in training.*{shown.split(': ')[-1]}"):
        hb.encode(hb.fit_bins(read_csv([1, 2])), frame)


def test_ordinary_text_does_not_warn():
    for values in (["2", "3", "4", "5more"], [f"{n:05}" for n in range(500)], [f"N{n}" for n in range(500)]):
        assert hb.fit_bins(numeric(values)).schema.labels == {0: tuple(sorted(values))}


TOWNS = pd.DataFrame({"town": ["Oslo", "Lima", "Pune", "Bonn"] * 50, "code": np.arange(200) % 5})
SHOUTED = TOWNS.assign(town=TOWNS["town"].str.upper().where(TOWNS["town"] != "Bonn", "Bonn"), code=TOWNS["code"] + 10)
CALLS = {
    "predict": lambda bins, model: hb.predict(model, SHOUTED),
    "leaf_index": lambda bins, model: hb.leaf_index(model, SHOUTED),
    "shap_values": lambda bins, model: hb.shap_values(model, SHOUTED),
    "encode": lambda bins, model: hb.encode(model, SHOUTED),
    "dataset": lambda bins, model: hb.dataset(bins, SHOUTED, np.zeros(200)),
    "valid": lambda bins, model: valid_sets([(SHOUTED, np.zeros(200))] * 2, bins, model),
}


@pytest.mark.parametrize("call", runs.slow_but(CALLS, "predict", "encode", "dataset", "valid"))
def test_a_batch_of_unseen_levels_warns_once(call):
    bins = hb.fit_bins(TOWNS, categorical=["code"])
    with pytest.warns(UserWarning, match="'town' .* never saw in 75% .* 'OSLO'.*'code' .* 100% .* 10") as caught:
        CALLS[call](bins, random_model(bins))
    assert [each.filename for each in caught if each.category is UserWarning] == [__file__]


def warns(bins, x, **columns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hb.dataset(bins, x, np.zeros(x.shape[0]), **columns) if columns else hb.encode(bins, x)
    return any("never saw" in str(each.message) for each in caught)


def test_which_batches_warn():
    row, sparse = np.arange(200)[:, None], pytest.importorskip("scipy.sparse")
    bins, new = hb.fit_bins(row % 5, categorical=[0], missing=-1), np.float32(row % 5 + 10)
    assert all(
        warns(bins, x)
        for x in (new, new.reshape(2, -1, 1), jax.device_put(new, jax.devices("cpu")[0]), sparse.csr_array(new))
    )
    assert warns(bins, np.where(row < 150, new, 0))
    for x in (new[:20], new[0], new[:0], np.where(row < 80, new, 0), new * np.nan, row * 0 - 1):
        assert not warns(bins, x)
    assert not warns(bins, np.where(row < 140, new, 0), weight=row >= 140)


def test_more_levels_than_the_bins_keep_are_ordinary():
    rng = np.random.default_rng(0)
    for levels, kept, rows in ((1000, 10, 20_000), (25, 10, 2000), (10**6, 65_535, 150_000)):
        x, later = rng.integers(0, levels, (2, rows, 1))
        bins = hb.fit_bins(x, categorical=[0], max_levels=kept)
        assert not warns(bins, x) and not warns(bins, later)
