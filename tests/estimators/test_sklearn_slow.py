"""Too many compiled programs for every run: all of scikit-learn's checks, and padding in each kind of run."""

import jax
import numpy as np
import pytest
import runs
from forests import assert_same

import hessboost_jax as hb
from hessboost_jax._fit import padding
from hessboost_jax._fit.host_loop import train_in_chunks
from hessboost_jax._fit.prepare import prepare
from hessboost_jax._fit.run import Run
from hessboost_jax._objectives.resolve import resolve_objective

checks = pytest.importorskip("sklearn.utils.estimator_checks")

from hessboost_jax.sklearn import HessboostClassifier, HessboostRegressor  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", [HessboostRegressor, HessboostClassifier])
def test_check_estimator(kind):
    checks.check_estimator(kind())


@pytest.mark.parametrize("name", runs.RUNS)
def test_padding_changes_no_bit(name):
    run, (x, y, columns) = runs.RUNS[name], runs.arrays(name)
    options = {"categorical": run.categorical, "max_bins": run.max_bins}
    valid = {"valid": runs.arrays(name, runs.HELD_OUT, 1)}
    model, history = train_in_chunks(prepare(x, y, run.config, run.hyper, valid=valid, pad=True, **columns, **options))
    assert_same((model, history["valid"]), runs.fitted(name))


def test_padded_queries_give_the_same_gradients_past_the_first_band():
    x, score = runs.table(301, 0)
    config = hb.Config(objective="lambdarank", lambdarank_truncation_level=40)
    data = hb.dataset(hb.fit_bins(x), x, np.digitize(score, [0, 1, 2]), group=np.minimum(np.arange(301) % 29, 23))
    padded = padding.pad(Run(config, hb.Hyper(), data)).data
    gradients, margin = jax.jit(resolve_objective(config, data).gradients), np.resize(x[:, 4], 512).astype(np.float32)
    expected, found = (gradients(np.nan_to_num(margin[: rows.num_rows]), rows, None) for rows in (data, padded))
    assert_same(np.array(found), np.pad(expected, ((0, 0), (0, 512 - 301))))


def test_a_warm_start_from_an_estimator_keeps_its_classes():
    x, score = runs.table(301, 0)
    y = np.array(["a", "b", "c"])[np.digitize(score, [-0.5, 0.5])]
    first = HessboostClassifier(n_estimators=3).fit(x, y)
    second = HessboostClassifier(n_estimators=4).fit(x[y != "a"], y[y != "a"], init_model=first)
    assert (second.classes_.tolist(), second.n_estimators_) == (["a", "b", "c"], 7)
    assert hb.predict(second.model_, x, rounds=3).tolist() == first.predict_proba(x).tolist()


def test_a_warm_start_from_a_model_with_a_batch_that_lacks_a_class():
    x, score = runs.table(301, 0)
    y = np.digitize(score, [-0.5, 0.5])
    first, second = HessboostClassifier(n_estimators=3).fit(x, y), HessboostClassifier(class_weight="balanced")
    x, y = x[y != 0], y[y != 0]
    expected = second.fit(x, y, init_model=first).model_
    assert_same(second.fit(x, y, init_model=first.model_).model_, expected)
    assert second.classes_.tolist() == [0, 1, 2]
    for labels in (y == 1, y + 1, np.array(["a", "b", "c"])[y]):
        with pytest.raises(ValueError, match="cannot be matched to the 3 classes"):
            second.fit(x, labels, init_model=first.model_)
