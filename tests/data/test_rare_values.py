"""Values that the bins' sample misses: every route finds them, and checkpoints keep the bins that they had."""

import functools
import shutil

import jax
import metal
import numpy as np
import paths
import pytest
import runs
from forests import assert_same

import hessboost_jax as hb
from hessboost_jax._data import rare
from hessboost_jax._numerics import keys

ROWS = 3000
OPTIONS = {"sample_size": 300, "max_bins": 20, "max_levels": 60, "categorical": [4, 5], "missing": -9}
CONFIG, FREE = hb.Config(max_leaves=10), hb.Hyper(learning_rate=1, min_child_samples=1, reg_lambda=0)
SAMPLED_ALONE = paths.FIXTURES / "checkpoint-v1-sampled"


def tables(bins):
    return [keys.from_keys(row[row != keys.BEYOND]).tolist() for row in (*np.array(bins.edges), *np.array(bins.levels))]


def table():
    """A flag, a value between two, rare zeros, rare presence, 3 and 40 common levels, and a smooth column."""
    row = np.arange(ROWS)
    x = np.float32([row * 0, row % 2 * 4, row % 2 + 1, row * np.nan, row % 3, row % 40, np.sin(row)]).T
    x[[11, 1500]] = [[1, 1, 0, 5, 7, 77, 0], [-1, 3, np.nan, 6, -2, 78, 0]]
    x[12, :6], x[13, :6] = -9, 99
    return x, np.float32(row != 13)


def flags(rows, times):
    x = np.zeros((rows, 8), np.float32)
    x[np.arange(8 * times) * 7907 % rows, np.arange(8 * times) % 8] = 1
    return x, x @ np.arange(1, 9, dtype=np.float32)


@pytest.mark.parametrize("form", ["float32", "float64", "big-endian", "sparse", "pandas", "joint"])
def test_rare_values_and_levels_get_bins(form, monkeypatch):
    monkeypatch.setattr(rare, "_BLOCK_ROWS", 700)
    x, weight = table()
    if form in ("sparse", "pandas"):
        x = (
            pytest.importorskip("pandas").DataFrame(x)
            if form == "pandas"
            else pytest.importorskip("scipy.sparse").csr_array(x)
        )
    else:
        x = x.astype({"float64": "f8", "big-endian": ">f4"}.get(form, "f4"))
    fit = functools.partial(hb.fit_joint_bins if form == "joint" else hb.fit_bins, x, weight=weight, **OPTIONS)
    found, alone = tables(fit()), tables(fit(rare_values=False))
    assert found[:4] == [[-0.5, 0.5], [0.5, 2, 3.5], [0.5, 1.5], [5.5]]
    assert found[7:] == [[-2, 0, 1, 2, 7], [*range(40), 77, 78]]
    assert alone[:4] == [[], [2], [1.5], []] and alone[7] == [0, 1, 2]
    assert found[6] == alone[6]


@pytest.mark.parametrize("order", "CF")
def test_columns_with_and_without_a_rare_value_get_a_bin_for_each_value(order, monkeypatch):
    monkeypatch.setattr(rare, "_TILE_CELLS", 5000)
    x = np.float32(np.arange(ROWS)[:, None] % np.tile(np.arange(1, 13), 3) + 1)
    # 0 is what a careless table would be padded with, and 2 is a common value of most other columns.
    x[np.linspace(0, ROWS - 1, 12, dtype=int), np.arange(12)], x[-1, 12] = 0, 2
    bins = hb.fit_bins(np.asarray(x, order=order), sample_size=300)
    for feature, values in enumerate(map(np.unique, x.T)):
        assert bins.cuts(feature).tolist() == ((values[:-1] + values[1:]) / 2).tolist()


@pytest.mark.core
@pytest.mark.parametrize("most_rows", [rare.MOST_ROWS, runs.slow(1)])
def test_a_jitted_call_finds_the_same_rare_values(most_rows, monkeypatch):
    monkeypatch.setattr(rare, "MOST_ROWS", most_rows)
    x, weight = (array[: ROWS - (most_rows == 1)] for array in table())
    fit = jax.jit(lambda x, weight: hb.fit_bins(x, weight=weight, **OPTIONS))
    crowded = x.copy()
    crowded[::97, 0], crowded[::89, 5] = np.arange(31), np.arange(100, 134)  # More than the bins have room for.
    for each in (x, crowded):
        assert tables(fit(each, weight)) == tables(hb.fit_bins(each, weight=weight, **OPTIONS))


@pytest.mark.parametrize("platform", ["METAL", "mps"])
def test_metal_has_the_operations_of_the_search(platform):
    fit = jax.jit(lambda x, weight: hb.fit_bins(x, weight=weight, **OPTIONS))
    assert not metal.faults(fit.trace(*table()), platform)


def test_rare_text_booleans_and_long_integers():
    row = np.arange(ROWS)
    columns = {"town": np.where(row == 11, "Aš", "Oslo"), "flag": row == 11, "id": np.where(row == 11, 2**60 + 1, 5)}
    frame = pytest.importorskip("pandas").DataFrame(columns)
    fit = functools.partial(hb.fit_bins, frame, categorical=["id"])
    assert fit(sample_size=300, rare_values=False).schema.labels == {0: ("Oslo",)}
    assert_same(fit(sample_size=300), fit())
    assert_same(hb.fit_joint_bins(frame, categorical=["id"], sample_size=300), fit())


def test_eight_flags_in_three_million_rows_get_bins():
    edges = np.asarray(hb.fit_bins(flags(3_000_000, 25)[0]).edges)
    assert keys.from_keys(edges[:, 0]).tolist() == [0.5] * 8


@pytest.mark.parametrize(("rows", "times", "size"), [(250_000, 1, 1000), runs.slow(3_000_000, 25, 200_000)])
def test_rare_flags_are_learnt(rows, times, size):
    x, y = flags(rows, times)
    model = hb.fit(x, y, CONFIG, FREE, num_rounds=3, sample_size=size)
    # Whole steps fit each flag; what is left is the grain of the integer sums.
    np.testing.assert_allclose(hb.predict(model, np.eye(8)), np.arange(1, 9), atol=1e-2)


def test_rare_missing_values_are_learnt():
    x, y = flags(250_000, 1)
    model = hb.fit(np.where(x == 1, np.nan, x), y, CONFIG, FREE, num_rounds=3, sample_size=1000)
    # As above.
    np.testing.assert_allclose(hb.predict(model, np.where(np.eye(8), np.nan, 0)), np.arange(1, 9), atol=1e-2)


def test_fit_takes_its_sample_size():
    x, _, columns = runs.arrays("regression")
    model = runs.fit("regression", sample_size=50, num_rounds=3)[0]
    edges = np.asarray(hb.fit_bins(x, weight=columns["weight"], sample_size=50).edges)
    used = np.asarray(model.trees.gain) > 0
    assert used.any() and np.isin(np.asarray(model.trees.threshold)[used], edges).all()
    with pytest.raises(ValueError, match="sample_size"):
        hb.cross_validate(x, x[:, 0], sample_size=0)


def test_a_checkpoint_resumes_with_the_bins_that_it_had(tmp_path):
    """The fixture has the first two rounds of this run, with bins from the sample alone."""
    pytest.importorskip("orbax.checkpoint")
    x, y = flags(250_000, 1)
    fit = functools.partial(hb.fit, x, y, CONFIG, FREE.replace(learning_rate=0.5))
    kept = np.asarray(hb.fit_bins(x, rare_values=False).edges)[:, 0] != keys.BEYOND
    assert not kept.all()
    old = shutil.copytree(SAMPLED_ALONE, tmp_path / "old")
    for rounds in (3, 4):  # The second call reads what the first wrote.
        found = hb.predict(fit(num_rounds=rounds, checkpoint=old), np.eye(8))
        # Each round halves the error, up to the integer grain.
        np.testing.assert_allclose(found, np.arange(1, 9) * kept * (1 - 0.5**rounds), atol=1e-2)

    fit(num_rounds=2, checkpoint=tmp_path / "new")
    assert_same(fit(num_rounds=4, checkpoint=tmp_path / "new"), fit(num_rounds=4))
    with pytest.raises(ValueError, match="sample_size was 200000 and is now 1000"):
        fit(num_rounds=4, checkpoint=tmp_path / "new", sample_size=1000)


def test_a_checkpoint_by_hand_names_the_setting_that_gives_its_bins(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    (x, y), checkpoint = flags(250_000, 1), hb.Checkpoint(tmp_path)
    old, new = (hb.dataset(hb.fit_bins(x, rare_values=wanted), x, y) for wanted in (False, True))
    checkpoint.save(hb.init(jax.random.key(0), CONFIG, old, 128), old, FREE)
    with pytest.raises(ValueError, match=r"X differs.*rare_values=False"):
        checkpoint.restore(hb.init(jax.random.key(0), CONFIG, new, 128), new, FREE)
