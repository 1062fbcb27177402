"""Each check and warning of a run reaches `fit`, the estimators and `cross_validate` alike."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs

import hessboost_jax as hb
from hessboost_jax._fit import diagnostics

X, Y = runs.table(301, 0)
ROW = np.arange(301)
ROUNDED = hb.Objective(lambda margin, y, _: (jnp.round(margin) - y) ** 2)


def by_fit(x, y, config, hyper, **options):
    hb.fit(x, y, hb.Config(**config), hb.Hyper(**hyper), **options)


def by_cross_validate(x, y, config, hyper, **options):
    hb.cross_validate(x, y, hb.Config(**config), [hb.Hyper(**hyper)] * 2, folds=2, **options)


def by_estimator(x, y, config, hyper, weight=None, group=None, categorical=None):
    estimators = pytest.importorskip("hessboost_jax.sklearn", exc_type=ImportError)
    kind, more = (estimators.HessboostRegressor, {}) if group is None else (estimators.HessboostRanker, {"qid": group})
    params = {"boosting_type" if name == "boosting" else name: value for name, value in (config | hyper).items()}
    kind(**params).fit(x, y, weight, categorical_feature=categorical, **more)


every_caller = pytest.mark.parametrize("call", [by_fit, by_cross_validate, by_estimator])


class PreparedError(Exception):
    """A run got as far as its rounds."""


@pytest.fixture
def no_rounds(monkeypatch):
    """Ends a call where its rounds would be compiled."""

    def stop(*args, **kwargs):
        raise PreparedError

    monkeypatch.setattr("hessboost_jax._fit.padding.pad", stop)


def call_with(call, x=X, y=Y, config=None, hyper=None, **options):
    call(x, y, config or {}, hyper or {}, **options)


@every_caller
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({}, None),
        ({"y": Y + 1e7}, "Subtract their mean"),
        ({"y": np.where(ROW < 5, 0, Y + 1e7), "weight": ROW >= 5}, "Subtract their mean"),
        ({"y": 3000 * Y, "config": {"objective": "huber"}}, "huber_delta=0.9 is too small"),
        ({"config": {"objective": ROUNDED}}, "gradients are zero in every row"),
        ({"y": ROW % 2, "config": {"objective": "lambdarank"}, "group": ROW % 30}, "No query has two rows"),
    ],
)
def test_a_warning_comes_once_and_points_at_the_caller(call, case, message, no_rounds):
    with warnings.catch_warnings(record=True, action="always") as caught, pytest.raises(PreparedError):
        call_with(call, **case)
    found = [(message in str(each.message), each.filename) for each in caught if each.category is UserWarning]
    assert found == ([] if message is None else [(True, __file__)])


@pytest.mark.parametrize("call", [by_estimator, runs.slow(by_fit), runs.slow(by_cross_validate)])
def test_the_warning_after_the_rounds_does_too(call, monkeypatch):
    monkeypatch.setattr(diagnostics, "_TOO_COARSE", -1)
    with pytest.warns(UserWarning, match="precision='exact'") as caught:
        call_with(call)
    assert [each.filename for each in caught if each.category is UserWarning] == [__file__]


@every_caller
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"y": np.r_[np.nan, Y[1:]]}, "y must be finite.*row 0"),
        ({"config": {"objective": "poisson"}}, "at least 0"),
        ({"weight": np.zeros(301)}, "Every weight is zero"),
        ({"categorical": [9]}, "categorical"),
        ({"config": {"boosting": "rf"}}, "boosting='rf' needs subsample"),
        ({"config": {"sampling": "goss"}, "hyper": {"subsample": 0.5}}, "(?i)goss.*subsample"),
        ({"config": {"monotone_constraints": [1, 0]}}, "2 entries, but X has 7"),
        ({"config": {"interaction_constraints": [[0, 7]]}}, "interaction_constraints.* 7"),
        ({"config": {"sampling": "query"}}, "sampling='query' needs group"),
    ],
)
def test_bad_input_is_refused_before_training(call, case, message, compiles):
    with pytest.raises(ValueError, match=message):
        call_with(call, **case)
    assert not any("run" in name for name in compiles)


@pytest.mark.parametrize("call", [by_fit, by_cross_validate])
def test_a_schedule_out_of_range_is_refused(call, no_rounds):
    with pytest.raises(ValueError, match=r"subsample.*0\.0 in round 8"):
        call_with(call, schedule={"subsample": lambda number: jnp.where(number < 8, 0.5, 0.0)})


@every_caller
def test_a_traced_setting_is_refused(call):
    with pytest.raises(TypeError, match="runs on the host"):
        jax.jit(lambda rate: call_with(call, hyper={"learning_rate": rate}))(0.1)


def test_a_checkpoint_knows_a_padded_run_as_one_by_hand(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    config, data = hb.Config(max_leaves=9), hb.dataset(hb.fit_bins(X), X, Y)
    model = hb.fit(X, Y, config, num_rounds=3, checkpoint=tmp_path)
    state = hb.Checkpoint(tmp_path).restore(hb.init(jax.random.key(0), config, data, 3), data, hb.Hyper())
    runs.assert_same_bytes((state.model, state.margin), (model, hb.predict(model, X, raw=True)))
