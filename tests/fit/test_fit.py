"""fit, on awkward and on bad input."""

import inspect
import typing

import numpy as np
import pytest
import runs
from runs import HELD_OUT, ROWS

import hessboost_jax as hb
from hessboost_jax._fit.fit import FitOptions

FREE = hb.Hyper(learning_rate=0.5, min_child_samples=1, min_child_weight=0, reg_lambda=0)


def test_the_seed_decides_the_draws():
    assert runs.digest(runs.fit("regression", seed=1)[0]) != runs.digest(runs.fitted("regression")[0])


def test_other_rounds_and_settings_compile_no_new_loop(compiles):
    runs.fitted("regression")
    compiles.clear()
    model, history = runs.fit("regression", hyper=FREE, num_rounds=77, seed=3)
    assert (int(model.num_rounds), len(history["rmse"]), compiles) == (77, 77, [])


def test_no_rounds_give_the_weighted_mean():
    x, y, columns = runs.arrays("regression")
    model, history = runs.fit("regression", num_rounds=0)
    assert history["rmse"].shape == (0,)
    np.testing.assert_allclose(hb.predict(model, x), np.average(y, weights=columns["weight"]), rtol=1e-5)  # Float32.


def test_an_outlier_that_coarsens_the_grain_is_reported():
    y = runs.arrays("regression")[1]
    y[:2] = 1e14, -1e14
    with pytest.warns(UserWarning, match="precision='exact'"):
        runs.fit("regression", y=y, weight=np.ones(ROWS), num_rounds=2)


def test_the_overloads_take_every_keyword():
    hints = inspect.get_annotations(hb.fit)
    own = ("X", "y", "config", "hyper", "return_history", "return")
    assert typing.get_type_hints(FitOptions) == {name: hint for name, hint in hints.items() if name not in own}


def test_fit_raises_on_the_status():
    with pytest.raises(ValueError, match="not finite"):
        runs.fit("regression", hyper=hb.Hyper(learning_rate=1e30))


X, Y = runs.table(ROWS, 0)
VALID = runs.table(HELD_OUT, 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"y": np.r_[np.nan, Y[1:]]}, ValueError, "y must be finite.*row 0"),
        ({"y": Y[1:]}, ValueError, "2001 rows"),
        ({"X": X[:0], "y": Y[:0]}, ValueError, "empty"),
        ({"config": hb.Config(objective="poisson")}, ValueError, "at least 0"),
        ({"config": hb.Config(objective="multiclass"), "y": np.arange(ROWS) * 1000}, ValueError, "number the classes"),
        ({"config": hb.Config(objective="multiclass"), "y": np.abs(Y)}, ValueError, "whole number"),
        ({"config": {"objective": "binary"}}, TypeError, "config must be"),
        ({"weight": -np.ones(ROWS)}, ValueError, "not negative"),
        ({"weight": np.zeros(ROWS)}, ValueError, "Every weight is zero"),
        ({"num_rounds": -1}, ValueError, "num_rounds"),
        ({"config": hb.Config(monotone_constraints=[1, 0])}, ValueError, "2 entries, but X has 7"),
        ({"config": hb.Config(monotone_constraints=[1] * 7), "categorical": [4]}, ValueError, "monotone.*categorical"),
        ({"config": hb.Config(interaction_constraints=[[0, 7]])}, ValueError, "names feature 7"),
        ({"config": hb.Config(sampling="query")}, ValueError, "sampling='query' needs group"),
        ({"config": hb.Config(boosting="rf")}, ValueError, "boosting='rf' needs subsample"),
        ({"config": hb.Config(sampling="goss"), "hyper": hb.Hyper(subsample=0.5)}, ValueError, "goss.*subsample"),
        ({"config": hb.Config(sampling="goss"), "hyper": hb.Hyper(top_rate=0.95)}, ValueError, "top_rate and other"),
        ({"config": hb.Config(boosting="dart"), "valid": VALID, "patience": 3}, ValueError, "patience.*dart"),
        ({"patience": 3}, ValueError, "patience needs a data set in valid"),
        ({"metrics": "mae"}, ValueError, "metrics needs a data set in valid"),
        ({"valid": (VALID[0][:, :5], VALID[1])}, ValueError, r"valid\['valid'\].*7 features"),
        ({"valid": [VALID, (VALID[0], VALID[1][1:])]}, ValueError, r"valid\['valid_1'\].*700 rows"),
        ({"valid": VALID[0]}, TypeError, "must be a pair"),
        ({"valid": VALID, "offset": Y}, ValueError, "no offset"),
        ({"valid": VALID, "metrics": "auc"}, ValueError, "auc"),
        ({"schedule": {"subsample": lambda number: 1 - number / 8}}, ValueError, "subsample.*0.0 in round 8"),
        ({"hyper": hb.Hyper(scale_pos_weight=5)}, ValueError, "scale_pos_weight needs objective='binary'"),
        ({"schedule": {"max_bins": abs}}, ValueError, "not a field of Hyper"),
    ],
)
def test_bad_input_is_refused_before_training(options, error, message, compiles):
    with pytest.raises(error, match=message):
        hb.fit(**{"X": X, "y": Y} | options)
    assert not any("run" in name for name in compiles)


def test_a_model_and_its_trees_print_in_one_line():
    model = runs.fitted("regression")[0]
    rounds, features = int(model.num_rounds), runs.arrays("regression")[0].shape[1]
    assert repr(model) == f"Model(objective='regression', features={features}, outputs=1, rounds={rounds})"
    assert repr(model.trees) == f"Trees(shape={model.leaves.shape[:3]}, categorical=False)"
