"""What users stored with release 0.1.0 opens whole: pickles, and a model saved by Orbax."""

import dataclasses
import json
import pickle
import subprocess
import sys

import jax
import numpy as np
import paths
import pytest
import stored
from forests import assert_same

import hessboost_jax as hb

pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")

FOLDER = paths.FIXTURES / "stored-0.1.0"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
ROWS = 12
CONFIG, HYPER = hb.Config(max_leaves=4), hb.Hyper(learning_rate=0.5, min_child_samples=5, min_data_per_group=5)


def unpickle(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def rows(name):
    return (stored.frame() if name in ("frame", "classifier") else stored.X / 7 if name == "imported" else stored.X)[
        :ROWS
    ]


def listed(array):
    return np.asarray(array).tolist()


@pytest.mark.parametrize("name", ["plain", "frame", "multiclass", "imported"])
def test_a_pickled_model_predicts_as_it_did_and_can_be_saved(name, tmp_path):
    model = unpickle(name)
    assert type(model) is hb.Model
    assert listed(hb.predict(model, rows(name))) == EXPECTED[name]["predictions"]
    hb.save(model, tmp_path / "model.hb")
    assert_same(hb.load(tmp_path / "model.hb"), model)


@pytest.mark.parametrize("name", ["classifier", "regressor", "ranker"])
def test_a_pickled_estimator_predicts_as_it_did_and_keeps_its_history(name):
    from sklearn.base import clone

    import hessboost_jax.sklearn

    estimator, expected = unpickle(name), EXPECTED[name]
    assert type(estimator) is getattr(hessboost_jax.sklearn, f"Hessboost{name.title()}")
    assert listed(estimator.predict(rows(name))) == expected["predictions"]
    assert listed(estimator.feature_importances_) == expected["feature_importances_"]
    for attribute in ("evals_result_", "best_score_", "best_iteration_"):
        assert getattr(estimator, attribute) == expected[attribute]
    assert clone(estimator).get_params() == estimator.get_params()
    if name == "classifier":
        assert listed(estimator.predict_proba(rows(name))) == expected["probabilities"]
    if name == "regressor":
        assert estimator.objective == hb.Objective(stored.squared, start=80.0)


@pytest.mark.parametrize("name", ["plain", "cross_validation"])
def test_a_pickle_opens_in_a_process_that_has_not_imported_the_library(name):
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__)"
    pickled = (FOLDER / f"{name}.pickle").read_bytes()
    found = subprocess.run([sys.executable, "-c", code], input=pickled, capture_output=True, check=True).stdout
    assert found.decode().strip() == type(unpickle(name)).__name__


def test_pickled_settings_equal_new_ones():
    settings = unpickle("settings")
    assert vars(settings.pop("hyper").replace()) == vars(HYPER)
    assert settings == {
        "config": hb.Config(objective="binary", max_leaves=4, monotone_constraints=(1, 0, -1)),
        "objective": hb.Objective(stored.squared, start=80.0),
        "metric": hb.Metric(stored.worst, raw=True),
        "checkpoint": hb.Checkpoint("run", every=5, keep=3),
    }


def test_a_pickled_run_goes_on():
    run, expected = unpickle("run"), EXPECTED["run"]
    kinds = {"bins": hb.Bins, "data": hb.Dataset, "state": hb.State, "info": hb.Info, "continued": hb.State}
    assert {name: type(value) for name, value in run.items()} == kinds
    assert run["state"].config == CONFIG
    assert listed(run["state"].margin[:ROWS]) == expected["margin"]
    assert listed(run["continued"].margin[:ROWS]) == EXPECTED["frame"]["predictions"]
    assert_same(hb.dataset(run["bins"], stored.frame(), stored.Y, group=stored.NUMBER // 10), run["data"])
    state = hb.train_step(run["state"], run["data"], HYPER)[0]
    hb.check(state)
    assert listed(state.margin[:ROWS]) == expected["next_margin"]


def test_a_pickled_cross_validation_keeps_its_results():
    result = unpickle("cross_validation")
    assert type(result) is hb.CrossValidation and result.best_hyper.learning_rate == 0.5
    found = {name: getattr(result, name) for name in ("best", "best_rounds", "best_score")}
    found |= {"rmse": listed(result.curves["rmse"]), "predictions": listed(result.predictions[:, :ROWS])}
    assert found == EXPECTED["cross_validation"]


def restore(folder, template):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, template)


def test_a_model_saved_by_orbax_is_restored():
    model = unpickle("frame")
    restored = restore(FOLDER / "orbax", jax.tree.map(lambda array: jax.device_put(np.zeros_like(array)), model))
    assert_same(restored, model)
    assert listed(hb.predict(restored, rows("frame"))) == EXPECTED["frame"]["predictions"]


def test_orbax_keeps_no_levels_and_a_template_from_a_model_file_does(tmp_path):
    """The warning and the recipe of docs/layers.md."""
    model, x = unpickle("frame"), rows("frame")
    shifted = model.replace(schema=dataclasses.replace(model.schema, labels={1: ("Kiev", "Lima", "Oslo")}))
    assert listed(hb.predict(restore(FOLDER / "orbax", shifted), x)) != EXPECTED["frame"]["predictions"]

    hb.save(hb.with_leaves(model, np.zeros_like(model.leaves)), tmp_path / "template.hb")
    restored = restore(FOLDER / "orbax", hb.load(tmp_path / "template.hb"))
    assert restored.feature_names == ("size", "city", "stamp")
    assert listed(hb.predict(restored, x)) == EXPECTED["frame"]["predictions"]
