"""A model as a layer: derivatives, optimisers, modules and batch axes."""

import functools

import cards
import forests
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import runs

import hessboost_jax as hb
from hessboost_jax._objectives.links import OutputSpec

X, SCORE = runs.table(240, 0)
CLASSES = OutputSpec("multiclass", 3, False, "softmax")


def lenient(optimiser):
    """Adam promotes its count implicitly, which the tests forbid elsewhere."""
    return optimiser._replace(update=jax.numpy_dtype_promotion("standard")(optimiser.update))


@functools.cache
def forest(**options):
    return forests.random_model(hb.fit_bins(X, categorical=(5,)), **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"head": CLASSES, "vector": True},
        {"head": OutputSpec("binary", link="sigmoid", slope=0.7), "averaged": True},
    ],
    ids=["regression", "vector-softmax", "forest-sigmoid"],
)
def test_gradients_in_leaves_match_finite_differences_and_are_zero_in_features(options):
    model, rng = forest(**options), np.random.default_rng(0)
    pull = rng.normal(size=model.head.shape(len(X)))

    def score(leaves, x):
        return (hb.predict(hb.with_leaves(model, leaves), x) * pull).sum()

    both = jax.jit(jax.value_and_grad(score, (0, 1)))
    # A leaf of exactly 0 must have its slope too.
    point = np.asarray(hb.leaves(model)) * (rng.random(model.leaves.shape) < 0.7)
    by_leaf, by_feature = both(point, X)[1]
    for step in 0.01 * rng.normal(size=(4, *point.shape)):
        expected = (both(point + step, X)[0] - both(point - step, X)[0]) / 2
        # The step's third-order term, and float32's rounding of the scores.
        assert np.vdot(by_leaf, step) == pytest.approx(float(expected), rel=2e-3, abs=2e-5)
    assert by_feature.shape == X.shape and not by_feature.any() and not by_leaf[5:].any()


def test_second_derivatives_and_a_gradient_for_each_row():
    model, x = forest(), X[:30]
    reached = np.zeros((30, 7, 12))
    np.put_along_axis(reached, np.asarray(hb.leaf_index(model, x))[..., None], 1, 2)
    reached[:, 5:] = 0
    design = reached.reshape(30, -1)

    def predict(leaves, x):
        return hb.predict(hb.with_leaves(model, leaves.reshape(model.leaves.shape)), x)

    flat = model.leaves.ravel()
    np.testing.assert_array_equal(jax.jit(jax.vmap(jax.grad(predict), (None, 0)))(flat, x), design)
    curvature = jax.jit(jax.hessian(lambda leaves: (predict(leaves, x) ** 2).sum() / 2))(flat)
    np.testing.assert_array_equal(curvature, design.T @ design)


@pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="older JAX has no types for what varies between devices")
def test_under_a_callers_shard_map():
    model, mesh, rows = forest(), jax.sharding.Mesh(jax.devices()[:4], ("rows",)), jax.P("rows")

    def score(leaves, x):
        return hb.predict(hb.with_leaves(model, leaves), x).sum()

    def on_device(leaves, x):
        return hb.predict(model, x), jax.grad(lambda leaves: jax.lax.psum(score(leaves, x), "rows"))(leaves)

    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(jax.P(), rows), out_specs=(rows, jax.P()))
    runs.assert_same_bytes(jax.jit(mapped)(model.leaves, X), (hb.predict(model, X), jax.grad(score)(model.leaves, X)))
    if jax.__version_info__ >= (0, 10):
        with cards.mocked("H100"):
            traced = jax.jit(mapped).trace(model.leaves, np.tile(X, (40, 1)))
            found = cards.kernels(traced.lower(lowering_platforms=("cuda",)).as_text())
        assert set(found) == {"walk_forest", "sum_leaves"}


def test_an_adamw_step_over_a_whole_model_moves_no_split():
    model, optimiser = forest(), lenient(optax.adamw(0.1, weight_decay=0.5))

    @jax.jit
    def step(model):
        def merged(floats):
            return jax.tree.map(lambda old, new: old if new is None else new, model, floats)

        def score(floats):
            return hb.predict(merged(floats), X).sum()

        # Weight decay would shrink every float array, whatever its gradient.
        floats = jax.tree.map(lambda array: array if jnp.issubdtype(array.dtype, jnp.floating) else None, model)
        updates, _ = optimiser.update(jax.grad(score)(floats), optimiser.init(floats), floats)
        return merged(optax.apply_updates(floats, updates))

    moved = step(model)
    assert np.any(moved.leaves != model.leaves)
    forests.assert_same(hb.with_leaves(moved, model.leaves), model)


def test_any_leading_axes_and_a_single_row():
    model = forest(head=CLASSES, vector=True)
    flat, leaf = hb.predict(model, X), hb.leaf_index(model, X)
    np.testing.assert_array_equal(hb.predict(model, X.reshape(4, 6, 10, 7)), flat.reshape(4, 6, 10, 3))
    np.testing.assert_array_equal(hb.predict(model, X[3]), flat[3])
    np.testing.assert_array_equal(jax.vmap(hb.predict, (None, 0))(model, X), flat)
    np.testing.assert_array_equal(hb.leaf_index(model, X.reshape(4, 60, 7)), leaf.reshape(4, 60, 7))
    assert hb.predict(model, X[:0]).shape == (0, 3)


def test_leaf_index_into_an_embedding_of_the_leaves_gives_the_predictions():
    model = forest()
    table = np.asarray(hb.leaves(model), float).reshape(7, 12)
    embedded = table[np.arange(7), np.asarray(hb.leaf_index(model, X))]
    np.testing.assert_allclose(embedded.sum(1) + model.base.view(np.float32)[0], hb.predict(model, X), atol=2e-6)


def test_leaves_and_a_network_train_together_to_a_lower_loss_than_either_alone():
    model, inputs, optimiser = forest(), np.nan_to_num(X[:, :4]), lenient(optax.adam(0.03))
    start = {"leaves": 0 * hb.leaves(model), "net": (jax.random.normal(jax.random.key(0), (4, 4)), jnp.zeros(4))}

    def loss(params):
        network = jnp.tanh(inputs @ params["net"][0]) @ params["net"][1]
        return optax.l2_loss(hb.predict(hb.with_leaves(model, params["leaves"]), X) + network, SCORE).mean()

    @jax.jit
    def train(moves):
        def step(_, carry):
            grads = jax.tree.map(
                lambda move, part: jax.tree.map(lambda grad: move * grad, part), moves, jax.grad(loss)(carry[0])
            )
            updates, state = optimiser.update(grads, carry[1])
            return optax.apply_updates(carry[0], updates), state

        return loss(jax.lax.fori_loop(0, 300, step, (start, optimiser.init(start)))[0])

    together, *alone = (train({"leaves": a, "net": b}) for a, b in [(1.0, 1.0), (1.0, 0.0), (0.0, 1.0)])
    assert together < 0.9 * min(alone)


def test_a_field_of_an_equinox_module():
    eqx = pytest.importorskip("equinox")

    class Scaled(eqx.Module):
        trees: hb.Model
        scale: jax.Array

        def __call__(self, row):
            return self.scale * hb.predict(self.trees, row)

    def loss(module):
        return optax.l2_loss(jax.vmap(module)(X), SCORE).mean()

    @eqx.filter_jit
    def step(module):
        optimiser, params = lenient(optax.adamw(0.01, weight_decay=0.5)), eqx.filter(module, eqx.is_inexact_array)
        updates, _ = optimiser.update(eqx.filter_grad(loss)(module), optimiser.init(params), params)
        moved = eqx.apply_updates(module, updates)
        return moved, loss(moved) < loss(module)

    moved, is_lower = step(Scaled(forest(), jnp.float32(1)))
    assert is_lower and np.any(moved.trees.leaves != forest().leaves)
    forests.assert_same(hb.with_leaves(moved.trees, forest().leaves), forest())


def test_a_field_of_a_flax_nnx_module_that_orbax_restores_into_an_abstract_template(tmp_path):
    # Flax reads JAX's internals, so it can fail to import for a while after a release of JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    ocp = pytest.importorskip("orbax.checkpoint")

    class Hybrid(nnx.Module):
        def __init__(self, model):
            self.trees, self.leaves = nnx.Variable(model), nnx.Param(hb.leaves(model))
            self.embed = nnx.Embed(7 * 12, 1, rngs=nnx.Rngs(0))

        def __call__(self, x):
            model = hb.with_leaves(self.trees.get_value(), self.leaves[...])
            embedded = self.embed(hb.leaf_index(model, x) + 12 * jnp.arange(7)[None]).sum((-1, -2))
            return hb.predict(model, x) + embedded

    @nnx.jit
    def step(module, optimiser):
        loss, grads = nnx.value_and_grad(lambda module: optax.l2_loss(module(X), SCORE).mean())(module)
        optimiser.update(module, grads)
        return loss

    module = Hybrid(forest())
    optimiser = nnx.Optimizer(module, lenient(optax.adamw(0.01)), wrt=nnx.Param)
    assert step(module, optimiser) > step(module, optimiser)
    assert np.any(module.leaves[...] != forest().leaves)
    forests.assert_same(module.trees.get_value(), forest())

    # Another seed, so that the splits can only come from the checkpoint.
    other = forest(seed=1)
    graph, template = nnx.split(nnx.eval_shape(lambda: Hybrid(other)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", nnx.state(module))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "step", template))
    forests.assert_same(nnx.state(restored), nnx.state(module))
    forests.assert_same(restored.trees.get_value(), forest())
