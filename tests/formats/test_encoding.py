"""The JSON of save_encoding, read by a program that knows only the documented rules."""

import dataclasses
import datetime as dt
import json
import math

import encoding_reader
import numpy as np
import pytest

import hessboost_jax as hb
from hessboost_jax._data.schema import to_pairs

START = dt.datetime(1969, 12, 31, 23, 59, 58)
ZONE = dt.timezone(dt.timedelta(hours=9))


def rows(steps):
    return [
        {
            'a "name"\n': ["é", "b", "\U0001f600", "\uff21", "-1", "7", "", "zz"][n % 8],
            "size": n / 2 - 1,
            "flag": n % 2 == 0,
            "price": [-1.0, -0.0, 1e300, -math.inf, 1e-45, math.nan, n / 3, -1 - 1e-12][n % 8],
            "id": 2**60 + n if n else -1,
            "level": 2**60 + n if n else -1,
            "small": n - 3,
            "unix": 1.7e9 + n / 8,
            "day": START.date() + dt.timedelta(n),
            "seen": START + dt.timedelta(milliseconds=333 * n),
            "sent": dt.datetime(2024, 1, 1, tzinfo=ZONE) + dt.timedelta(microseconds=n),
            "wait": dt.timedelta(milliseconds=-250 * n),
        }
        for n in steps
    ]


@pytest.mark.parametrize("missing", [None, -1, -math.inf])
def test_frames(missing, tmp_path):
    pd, path = pytest.importorskip("pandas"), tmp_path / "rules.json"
    training = pd.DataFrame(rows([0, 1, 2, 3, 4, 6, 10])).astype({"size": "category"})
    hb.save_encoding(bins := hb.fit_bins(training, categorical=["level", "small"], missing=missing), path)
    assert {each["rule"] for each in json.loads(path.read_text())["columns"]} == {"float32", "cuts", "levels"}
    served = [*rows(range(-3, 20)), dict.fromkeys(training.columns)]
    assert encoding_reader.encode(path, served) == hb.encode(bins, pd.DataFrame(served, dtype=object)).tolist()


def test_an_array_without_wide_columns(tmp_path):
    x, path = np.array([[0.1, -1], [np.nan, 1e300]]), tmp_path / "rules.json"
    hb.save_encoding(bins := hb.fit_bins(x, missing=-1), path)
    assert encoding_reader.encode(path, x.tolist()) == hb.encode(bins, x).view(np.uint32).tolist()


def test_a_table_of_both_long_integers_and_fractions(tmp_path):
    table, path = np.r_[to_pairs(np.array([-np.inf, 0.5])), to_pairs(np.array([2**60 + 1]))], tmp_path / "rules.json"
    bins = hb.fit_bins(np.zeros((1, 1)))
    bins = dataclasses.replace(bins, schema=dataclasses.replace(bins.schema, tables={0: table}))
    hb.save_encoding(bins, path)
    x = np.array([[0], [1], [2**60 + 1], [2**60 + 2]])
    assert encoding_reader.encode(path, x.tolist()) == hb.encode(bins, x).tolist()
    assert hb.encode(bins, x)[:, 0].tolist() == [1, 2, 2, 3]


@pytest.mark.parametrize("rules", ["lightgbm", "xgboost"])
def test_the_rules_of_imported_models(rules, tmp_path):
    bins, path = hb.fit_bins(np.zeros((1, 3)), categorical=[1], missing=0), tmp_path / "rules.json"
    schema = dataclasses.replace(bins.schema, tables={0: np.array([0.1])}, lenient=(0,), rules=rules)
    hb.save_encoding(bins := dataclasses.replace(bins, schema=schema), path)
    x = np.repeat([[0, 1e-36, -1e-35, 2e-35, 0.1, -0.5, 1.5, 3 - 1e-12, -7, np.inf, np.nan]], 3, 0).T
    assert encoding_reader.encode(path, x.tolist()) == hb.encode(bins, x).tolist()
