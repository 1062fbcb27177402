"""Prediction runs where its rows lie."""

import re

import cards
import jax
import numpy as np
import paths
import pytest
import runs
from jax.sharding import NamedSharding, PartitionSpec
from runs import assert_same_bytes
from sharded_runs import mesh

import hessboost_jax as hb

MODEL = hb.load(paths.FIXTURES / "model-v1.hb")
X = hb.encode(MODEL, np.random.default_rng(0).integers(0, 5, (40, 4)))
CALLS = {
    "predict": lambda model, x: hb.predict(model, x, rounds=(1, 3), offset=x[:, 0]),
    "vmap": jax.vmap(hb.predict, (None, 0)),
    "leaf_index": hb.leaf_index,
    "stages": lambda model, x: hb.predict_stages(model, x, raw=True).swapaxes(0, 1),
}


def divided(*shape, explicit=False):
    return jax.device_put(X, NamedSharding(mesh(*shape, explicit=explicit), PartitionSpec("rows")))


@pytest.mark.parametrize(
    ("call", "explicit"), [("predict", False), ("vmap", False), ("vmap", True), ("leaf_index", True), ("stages", False)]
)
def test_no_row_leaves_its_device(call, explicit):
    x = divided(4, explicit=explicit)
    compiled = jax.jit(CALLS[call]).lower(MODEL, x).compile()
    assert not re.search(r" (all-\w+|collective-\w+)[-\w]*\(", compiled.as_text())
    result = compiled(MODEL, x)
    assert result.sharding.is_equivalent_to(x.sharding, result.ndim)
    assert_same_bytes(result, jax.jit(CALLS[call])(MODEL, X))


def test_models_of_a_sweep_predict_where_they_lie():
    models = jax.tree.map(lambda x: np.stack([x] * 4), MODEL)
    models = jax.device_put(models, NamedSharding(mesh(4, 2, explicit=True), PartitionSpec("members")))
    found = jax.vmap(hb.predict, (0, None))(models, X)
    assert found.sharding.spec[0] == "members"
    assert_same_bytes(np.asarray(found)[3], hb.predict(MODEL, X))


@pytest.mark.parametrize("rows", [None, "rows"])
@pytest.mark.parametrize("predict", [hb.predict, hb.predict_stages])
def test_gradients_for_members_on_an_explicit_axis(predict, rows):
    def gradient(leaves, x):
        return jax.grad(lambda leaves: (predict(hb.with_leaves(MODEL, leaves), x, raw=True) ** 2).sum())(leaves)

    leaves, grid = np.stack([MODEL.leaves * k for k in range(4)]), mesh(4, 2, explicit=True)
    with jax.set_mesh(grid):
        given = jax.device_put(leaves, PartitionSpec("members")), jax.device_put(X, PartitionSpec(rows))
        found = jax.jit(jax.vmap(gradient, (0, None)))(*given)
    # Floats, added in another order.
    np.testing.assert_allclose(np.asarray(found)[3], gradient(leaves[3], X), rtol=1e-4, atol=1e-2)


def test_rows_stay_repeated_along_other_axes():
    x = divided(2, 4)
    assert hb.predict(MODEL, x).sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize("explicit", [False, True])
def test_the_gradient_in_the_leaves_counts_each_row_once(explicit):
    x = divided(2, 4, explicit=explicit)
    gradient = jax.jit(jax.grad(lambda leaves, x: hb.predict(hb.with_leaves(MODEL, leaves), x, raw=True).sum()))
    assert_same_bytes(gradient(MODEL.leaves, x), gradient(MODEL.leaves, X))  # Counts, which floats sum exactly.


@cards.needs_kernels
@pytest.mark.parametrize("explicit", [False, True])
def test_the_cuda_kernel_gets_one_devices_rows(explicit):
    traced = jax.jit(hb.predict).trace(MODEL, divided(4, explicit=explicit))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    (call,) = (line for line in lines if "custom_call" in line and "walk_forest" in line)
    assert re.search(r"tensor<10x4xi32>|tensor<3x10xf32>", call)


def test_calls_for_one_device_take_what_lies_on_a_mesh():
    rows = divided(4, explicit=True)
    repeated = jax.device_put(MODEL, NamedSharding(rows.sharding.mesh, PartitionSpec()))
    assert len(hb.predict(repeated, X).devices()) == 1
    values = hb.shap_values(repeated, rows)
    assert values.sharding.spec[0] == "rows"
    np.testing.assert_allclose(values, hb.shap_values(repeated, X), atol=1e-6)  # Float32 sums in other blocks.

    x, y, _ = runs.arrays("regression", 40)
    spread = jax.device_put((x, y.astype(np.float32)), rows.sharding)
    assert_same_bytes(hb.dataset(hb.fit_bins(spread[0]), *spread), hb.dataset(hb.fit_bins(x), x, y))


@cards.needs_kernels
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_unsharded_training_lowers_under_a_mesh(platform):
    data = runs.datasets("regression")[0]
    with jax.set_mesh(mesh(4, explicit=True)):
        state = runs.start("regression", data)
        text = jax.jit(hb.train_step).trace(state, data, hb.Hyper()).lower(lowering_platforms=(platform,)).as_text()
    assert ("histogram" in cards.kernels(text)) == (platform == "cuda")
