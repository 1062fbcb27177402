"""Too many compiled programs for every run: all of scikit-learn's checks, and warm starts of classifiers."""

import numpy as np
import pytest
import runs
from forests import assert_same

import hessboost_jax as hb

checks = pytest.importorskip("sklearn.utils.estimator_checks")

from hessboost_jax.sklearn import HessboostClassifier, HessboostRegressor  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", [HessboostRegressor, HessboostClassifier])
def test_check_estimator(kind):
    checks.check_estimator(kind())


@pytest.mark.parametrize("kind", [HessboostRegressor, HessboostClassifier])
def test_check_estimator_with_aliases_and_none(kind):
    checks.check_estimator(kind(eta=0.2, max_depth=None, reg_lambda=None, tree_method="hist", device=None))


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
