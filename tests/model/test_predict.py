"""Prediction on every backend against a walk in NumPy."""

import threading

import forests
import jax
import numpy as np
import pytest
import runs
from forests import walk

import hessboost_jax as hb
from hessboost_jax._model import blocks, summation
from hessboost_jax._objectives.links import OutputSpec
from pallas_kernels.forest import blocked

THREE = OutputSpec("regression", 3, False)


@pytest.mark.parametrize(
    ("rows", "copies", "categorical", "options"),
    [
        (1, 1, (), {}),
        (1000, 1, (4, 6), {"head": THREE}),
        (513, 8, (5,), {"head": THREE, "vector": True}),
        (700, 6, (), {"size": 300}),
        (1601, 1, (4,), {}),
        pytest.param(120_001, 4, (4,), {"size": 300}, marks=pytest.mark.gpu),
    ],
)
def test_sums_of_any_range_of_rounds(backend_name, rows, copies, categorical, options):
    x = np.concatenate([runs.table(max(rows, 1000), seed)[0] for seed in range(copies)], 1)
    model = forests.random_model(hb.fit_bins(x[:300], categorical=categorical), rounds=7, **options)
    x[1::50, 0], x[2::50, 1] = np.inf, -np.inf
    for ends in ((0, 7), (2, 6), (1, 2), (3, 3)):
        found = hb.predict(model, x[:rows], rounds=ends, backend=backend_name)
        np.testing.assert_array_equal(found, walk(model, x[:rows], *ends))


@pytest.mark.parametrize("options", [{"head": THREE}, {"head": THREE, "vector": True}], ids=["trees", "vector"])
def test_leaves_stages_stacks_and_gradients(backend_name, options):
    check_every_walk(backend_name, 2100, options)


@pytest.mark.parametrize(
    "options", [{}, {"head": THREE}, {"head": THREE, "vector": True}], ids=["one", "trees", "vector"]
)
def test_the_walk_in_blocks_of_trees(monkeypatch, options):
    """It is the one of exports for an accelerator. On the CPU, the portable backend takes it."""
    monkeypatch.setattr(blocked, "_MOST_TREES", 6)
    monkeypatch.setattr(blocked, "_CHUNK_ROWS", 200)
    monkeypatch.setattr(summation, "_BLOCK_CELLS", 3000)
    check_every_walk("portable", 301, options)


def check_every_walk(backend, rows, options):
    x, rng = runs.table(rows, 0)[0], np.random.default_rng(0)
    models = [forests.random_model(hb.fit_bins(x, categorical=(5,)), seed, **options) for seed in range(2)]
    model, stack = models[0], jax.tree.map(lambda *arrays: np.stack(arrays), *models)
    pull = rng.integers(-99, 99, model.head.shape(rows)).astype(np.float32)

    @jax.jit
    def walks(model, stack, x):
        def score(leaves):
            return (hb.predict(hb.with_leaves(model, leaves), x, rounds=(1, 7), backend=backend) * pull).sum()

        each = jax.vmap(lambda model, start: hb.predict(model, x, rounds=(start, 5), backend=backend))
        by_round = hb.leaf_index(model, x, backend=backend), hb.predict_stages(model, x, backend=backend)
        return *by_round, each(stack, np.int32([0, 2])), jax.grad(score)(model.leaves)

    leaf, stages, members, gradient = walks(model, stack, x)
    np.testing.assert_array_equal(stages, [walk(model, x, 0, min(stop, 5)) for stop in range(1, 8)])
    np.testing.assert_array_equal(members, [walk(models[0], x, 0, 5), walk(models[1], x, 2, 5)])
    rounds, trees, size, width = model.leaves.shape
    numbered = np.broadcast_to(np.arange(size, dtype=np.float32)[:, None], model.leaves.shape)
    numbers = hb.with_leaves(model, numbered).replace(base=0 * model.base)
    reached = np.stack([walk(numbers, x, k, k + 1) * (k < 5) for k in range(rounds)], 1).reshape(
        rows, rounds, trees, -1
    )
    np.testing.assert_array_equal(leaf, reached[..., 0].reshape(rows, -1))
    expected = np.zeros(model.leaves.shape)
    for k, tree in np.ndindex(4, trees):  # Whole numbers, so every order of adding gives the same.
        np.add.at(
            expected[k + 1, tree], reached[:, k + 1, tree, 0].astype(int), pull.reshape(rows, trees, width)[:, tree]
        )
    np.testing.assert_array_equal(gradient, expected)


def test_a_link_may_return_a_pytree():
    def link(margin):
        return {"mean": margin[:, 0], "rest": (margin[:, 1:], margin[:, 0] > 0)}

    x = runs.table(101, 0)[0]
    model = forests.random_model(hb.fit_bins(x), head=OutputSpec("custom", 3, False, "custom", function=link))
    expected = link(walk(model, x, 0, 5))
    runs.assert_same_bytes(hb.predict(model, x), expected)
    runs.assert_same_bytes(jax.tree.map(lambda each: each[-1], hb.predict_stages(model, x)), expected)
    grouped = jax.jit(hb.predict)(model, x[:100].reshape(4, 25, 7))
    runs.assert_same_bytes(grouped, jax.tree.map(lambda each: each[:100].reshape(4, 25, *each.shape[1:]), expected))
    with pytest.raises(ValueError, match="link must return arrays with the rows first"):
        hb.predict(model.replace(head=OutputSpec("custom", 3, False, "custom", function=lambda m: (m, m.sum()))), x)


def test_vmap_over_rows_and_models_and_empty_input():
    x = runs.table(24, 0)[0]
    models = [forests.random_model(hb.fit_bins(x), seed, head=THREE) for seed in range(2)]
    expected = np.stack([walk(model, x, 0, 5) for model in models])
    by_rows = jax.vmap(jax.vmap(hb.predict, (None, 0)), (None, 0))
    np.testing.assert_array_equal(by_rows(models[0], x.reshape(4, 6, 7)).reshape(24, 3), expected[0])
    stack = jax.tree.map(lambda *arrays: np.stack(arrays), *models)
    np.testing.assert_array_equal(jax.vmap(by_rows, (0, None))(stack, x.reshape(4, 6, 7)).reshape(2, 24, 3), expected)
    assert hb.predict(models[0], x[:0]).shape == (0, 3)
    assert jax.vmap(hb.predict_stages, (None, 0))(models[0], x[:0]).shape == (0, 7, 3)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_host_rows_in_blocks(monkeypatch, platform):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(blocks, "_PIECE_BYTES", 100)
    x, offset = runs.table(101, 0)
    model = forests.random_model(hb.fit_bins(x))
    monkeypatch.setattr(blocks, "_BLOCK_CELLS", 200)
    for given in (offset, 2.0):
        np.testing.assert_array_equal(hb.predict(model, x, offset=given), walk(model, x, 0, 5) + np.float32(given))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU takes threads")
def test_a_long_walk_takes_several_cores(monkeypatch):
    x, offset = runs.table(101, 0)
    model = forests.random_model(hb.fit_bins(x))
    expected = walk(model, x, 0, 5) + np.float32(offset)
    monkeypatch.setattr(blocks, "_WALKS_PER_CORE", 50)
    monkeypatch.setattr(blocks, "_BLOCK_CELLS", x.size // 2 + 1)
    monkeypatch.setattr(blocks.cores, "allowed", lambda: 3)
    for rows in (x, jax.numpy.asarray(x)):
        np.testing.assert_array_equal(hb.predict(model, rows, offset=offset), expected)

    def threads():
        seen = set()
        blocks.in_blocks(model, lambda _, rows, __: seen.add(threading.current_thread()) or rows, x, blocks.Work())
        return seen

    here = {threading.current_thread()}
    assert not threads() & here
    with jax.default_device(jax.devices()[1]):
        assert hb.predict(model, x).devices() == {jax.devices()[1]}
    jax.eval_shape(lambda: np.testing.assert_equal(threads(), here))
    monkeypatch.setattr(threading.main_thread(), "is_alive", lambda: False)
    assert threads() == here


def test_without_jit():
    x = runs.table(101, 0)[0]
    model = forests.random_model(hb.fit_bins(x))
    with jax.disable_jit():
        np.testing.assert_array_equal(hb.predict(model, x), walk(model, x, 0, 5))
        assert hb.portable.div(1.0, 3.0) == np.float32(1) / np.float32(3)


def test_device_rows_need_no_implicit_transfer():
    x, offset = runs.table(101, 0)
    model = forests.random_model(hb.fit_bins(x))
    on_device, rows, shift = jax.device_put((model, x, np.float32(offset)))
    with jax.transfer_guard("disallow"):
        found = hb.predict(on_device, rows, offset=shift)
    np.testing.assert_array_equal(found, walk(model, x, 0, 5) + np.float32(offset))


def test_the_caller_may_reuse_its_rows_at_once():
    """JAX reads an aligned array in place, and a batch of a block's size is sent as it is."""
    x = runs.table(4096, 0)[0]
    model, room = forests.random_model(hb.fit_bins(x), rounds=200), np.zeros(x.size + 16, np.float32)
    rows = room[-room.ctypes.data % 64 // 4 :][: x.size].reshape(x.shape)
    expected = np.asarray(hb.predict(model, x))
    for _ in range(10):
        rows[:] = x
        with jax.transfer_guard_host_to_device("disallow"):
            found = hb.predict(model, rows)
        rows[:] = 0
        np.testing.assert_array_equal(found, expected)
