"""Serialised predictors."""

import dataclasses
import functools
import os
import subprocess
import sys

import forests
import jax
import jax.numpy as jnp
import numpy as np
import paths
import pytest
import runs
from jax import export

import hessboost_jax as hb
from hessboost_jax._objectives.links import OutputSpec
from pallas_kernels.runtime import backends

pytest.importorskip("flatbuffers")

X = runs.table(100_000, 0)[0]
CLASSES = OutputSpec("multiclass", 3, False, "softmax")
LOADER = """
import sys

sys.modules["hessboost_jax"] = sys.modules["pallas_kernels"] = None
import numpy as np
from jax import export

with open("predictor", "rb") as file:
    predictor = export.deserialize(bytearray(file.read()))
x = np.load("x.npy")
np.savez("results.npz", one=predictor.call(x[:1]), many=predictor.call(x))
"""
MODEL_LOADER = """
import numpy as np
from jax import export

import hessboost_jax as hb

with open("predictor", "rb") as file:
    predictor = export.deserialize(bytearray(file.read()))
np.save("results.npy", predictor.call(hb.load("model.hb"), np.load("x.npy")))
"""


@functools.cache
def forest(seed=0, **options):
    return forests.random_model(hb.fit_bins(X[:500], categorical=(5,), missing=2), seed, **options)


def serialised(function, shape, dtype=np.float32):
    rows = jax.ShapeDtypeStruct(export.symbolic_shape(shape), dtype)
    exported = export.export(jax.jit(function), platforms=["cpu", "cuda"])(rows)
    assert "custom_call" not in exported.mlir_module().replace("custom_call @shape_assertion", "")
    return exported.serialize()


def test_a_process_without_the_library_gets_the_same_bits_for_any_number_of_rows(tmp_path):
    model = forest(head=CLASSES)
    (tmp_path / "predictor").write_bytes(serialised(lambda x: hb.predict(model, x), "rows, 7"))
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", LOADER], cwd=tmp_path, check=True, timeout=300)
    expected = hb.predict(model, X)
    with np.load(tmp_path / "results.npz") as results:
        runs.assert_same_bytes((results["one"], results["many"]), (expected[:1], expected))


@pytest.mark.parametrize("shape", ["6, 5, 7", "groups, rows, 7"])
def test_under_vmap_over_models_and_rows_with_fixed_or_symbolic_sizes(shape):
    models = [forest(seed, head=OutputSpec("binary", link="sigmoid"), averaged=True) for seed in range(2)]
    stack, x = jax.tree.map(lambda *arrays: jnp.stack(arrays), *models), X[:30].reshape(6, 5, 7)

    def outputs(model, x):
        return hb.predict(model, x, offset=jnp.nan_to_num(x[..., 0])), hb.leaf_index(model, x)

    mapped = jax.vmap(jax.vmap(outputs, (None, 0)), (0, None))
    found = export.deserialize(serialised(lambda x: mapped(stack, x), shape)).call(x)
    expected = jax.tree.map(lambda *arrays: np.stack(arrays), *(outputs(model, x) for model in models))
    runs.assert_same_bytes(found, expected)


def test_encoded_wide_columns_pass_through():
    x = 1_700_000_000 + np.arange(0, 400, 2).reshape(100, 2)
    model = forests.random_model(hb.fit_bins(x))
    predictor = export.deserialize(serialised(lambda x: hb.predict_stages(model, x)[-1], "rows, 3", np.uint32))
    found = predictor.call(hb.encode(model, x))
    assert len(np.unique(found)) > 10
    runs.assert_same_bytes(found, hb.predict(model, x))


def test_an_export_that_takes_the_model_serves_another_model_in_another_process(tmp_path):
    model = hb.load(paths.FIXTURES / "model-v1.hb")
    other, x = hb.with_leaves(model, -np.asarray(model.leaves)), hb.encode(model, np.arange(40).reshape(10, 4) % 5)
    assert model.schema.tables and model.levels is not None
    exported = export.export(jax.jit(hb.predict), platforms=["cpu", "cuda"])(model, x)
    (tmp_path / "predictor").write_bytes(exported.serialize())
    hb.save(other, tmp_path / "model.hb")
    np.save(tmp_path / "x.npy", x)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(paths.ROOT), *sys.path])}
    subprocess.run([sys.executable, "-c", MODEL_LOADER], cwd=tmp_path, env=environment, check=True, timeout=300)
    runs.assert_same_bytes(np.load(tmp_path / "results.npy"), hb.predict(other, x))


def test_an_export_that_takes_the_model_knows_its_columns_and_link(tmp_path):
    model = forest(head=OutputSpec("custom", link="custom", function=jnp.negative), averaged=True)
    model = model.replace(schema=dataclasses.replace(model.schema, names=tuple("abcdefé")))
    predictor = export.deserialize(export.export(jax.jit(hb.predict))(model, X[:9]).serialize())
    # The link is in the export, so it takes the model as a file holds it: without.
    hb.save(model, tmp_path / "model.hb")
    loaded = hb.load(tmp_path / "model.hb")
    runs.assert_same_bytes(predictor.call(loaded, X[:9]), hb.predict(model, X[:9]))
    renamed = loaded.replace(schema=dataclasses.replace(model.schema, names=tuple("bacdefé")))
    for other in (renamed, loaded.replace(averaged=False)):
        with pytest.raises(ValueError, match="same pytree structure"):
            predictor.call(other, X[:9])


@pytest.mark.slow
def test_soft_predictions_export_for_any_number_of_rows():
    model = forest()
    predictor = export.deserialize(serialised(lambda x: hb.soft_predict(model, x, 0.3), "rows, 7"))
    # Float32 sums in other blocks.
    np.testing.assert_allclose(predictor.call(X[:64]), hb.soft_predict(model, X[:64], 0.3), atol=1e-5)


@pytest.mark.parametrize("rows", [1, 333])
def test_the_walk_of_an_accelerator_with_the_rows_left_open(monkeypatch, rows):
    """An export for the CPU holds it if the backend is portable."""
    monkeypatch.setattr("pallas_kernels.forest.blocked._CHUNK_ROWS", 200)
    monkeypatch.setattr("hessboost_jax._model.walks.backends.choose", lambda *_: backends.load("portable", "cpu"))
    model = forest(3, size=200)

    def outputs(x):
        slopes = jax.grad(lambda leaves: hb.predict(hb.with_leaves(model, leaves), x).sum())(model.leaves)
        return hb.predict(model, x), hb.leaf_index(model, x), slopes

    found = export.deserialize(serialised(outputs, "rows, 7")).call(X[:rows])
    monkeypatch.undo()
    runs.assert_same_bytes(found, outputs(X[:rows]))
