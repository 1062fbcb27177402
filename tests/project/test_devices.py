"""The same bytes on the CPU and on CUDA."""

import jax
import numpy as np
import pytest
import runs

import hessboost_jax as hb

pytestmark = pytest.mark.gpu


def on_both(function):
    results = []
    for platform in ("cuda", "cpu"):
        with jax.default_device(jax.devices(platform)[0]):
            results.append(function())
        assert {device.platform for device in jax.tree.leaves(results[-1])[0].devices()} == {
            jax.devices(platform)[0].platform
        }
    runs.assert_same_bytes(*results)
    return results[0]


@pytest.mark.parametrize("name", runs.RUNS)
def test_models_scores_and_predictions(name):
    x = runs.arrays(name, runs.HELD_OUT, 1)[0]

    def run():
        state, history = runs.train(name)
        return state.model, state.margin, history, hb.predict(state.model, x), hb.leaf_index(state.model, x)

    assert np.median(on_both(run)[0].trees.num_leaves) > 5


@pytest.mark.parametrize("name", runs.METRICS)
def test_other_metrics(name):
    on_both(lambda: runs.scored(name, *runs.datasets(name)))


@pytest.mark.parametrize(
    "settings",
    [{"max_leaves": 255}, {"growth": "depthwise", "max_depth": 10, "precision": "exact"}, {"max_leaves": 1500}],
    ids=str,
)
def test_many_rows_and_large_trees(settings):
    x, score = runs.table(300_007, 0)
    x = np.concatenate([x, x[::-1], x**2], 1)
    on_both(lambda: hb.fit(jax.numpy.asarray(x), score > 0, hb.Config(objective="binary", **settings), num_rounds=4))


@pytest.mark.parametrize(("rows", "growth"), [(270_001, "leafwise"), (70_001, "symmetric")])
def test_a_sweep_over_the_share_of_many_columns(rows, growth):
    x = np.random.default_rng(0).integers(0, 9, (rows, 96)).astype(np.float32)
    y, hypers = (
        x[:, ::5].sum(1),
        hb.grid(hb.Hyper(path_smooth=5 if growth == "leafwise" else None), colsample_bytree=[0.02, 0.4, 0.9]),
    )

    def sweep():
        data = hb.dataset(hb.fit_bins(x, categorical=[5]), x, y)
        state = hb.init(jax.random.key(0), hb.Config(growth=growth, max_leaves=16), data, 4)
        return jax.vmap(lambda hyper: hb.train(state, data, hyper, 4)[0].model)(hypers)

    assert on_both(sweep).trees.num_leaves.max() == 16


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("xla", "binary"),
        *(("mosaic", name) for name in ("binary", "multiclass-depthwise", "tweedie-packed", "gamma-exact")),
    ],
)
def test_each_backend_on_cuda(backend, name):
    x, y, columns = runs.arrays(name)

    def run(backend):
        config = runs.RUNS[name].config.replace(backend=backend)
        model = hb.fit(x, y, config, runs.SAMPLED, num_rounds=20, **columns)
        return model, hb.predict(model, x, backend=backend)

    runs.assert_same_bytes(run(backend), run("auto"))


def test_a_sweep_with_early_stopping():
    def run():
        data, valid = runs.datasets("binary")

        def member(hyper, key):
            state = hb.init(key, runs.RUNS["binary"].config, data, runs.ROUNDS)
            return hb.train(state, data, hyper, runs.ROUNDS, valid={"valid": valid}, metrics="auc", patience=4)

        hypers = hb.grid(runs.SAMPLED, learning_rate=[0.1, 0.9], max_leaves=[4, 15])
        return jax.vmap(member)(hypers, jax.random.split(jax.random.key(0), 4))

    assert on_both(run)[0].stopped.any()


@pytest.mark.parametrize("name", ["categories", "vector-leaves", "quantiles"])
def test_minibatches_in_halves(name):
    index = np.random.default_rng(0).integers(0, runs.ROWS, (20, 500))

    def run():
        data = runs.datasets(name)[0]

        def on_batch(state, index):
            batch = data.take(index)
            state = hb.rebind(state, batch)
            tree, leaf = hb.grow(state, batch, runs.RUNS[name].hyper)
            return hb.append(state, batch, tree, scale=0.7), leaf

        return jax.lax.scan(on_batch, runs.start(name, data.take(index[0])), index)

    assert on_both(run)[0].round == 20


@pytest.mark.parametrize(("rows", "num_nodes"), [(2001, 300), (600_011, 1), (600_011, 7)])
def test_histograms_of_floats(rows, num_nodes):
    x, rng = runs.table(rows, 0)[0], np.random.default_rng(0)
    values, node = rng.normal(size=(2, rows, 3)), rng.integers(0, num_nodes, rows) if num_nodes > 1 else None

    def run():
        data = hb.dataset(hb.fit_bins(x, categorical=(5, 6), max_bins=600), x)
        return jax.vmap(lambda values: hb.histogram(data, values, node=node, num_nodes=num_nodes))(values)

    assert np.isfinite(on_both(run)).all()


@pytest.mark.parametrize("name", ["categories", "multiclass"])
def test_autofit(name):
    x, y, columns = runs.arrays(name)

    def run():
        options = {"objective": runs.RUNS[name].config.objective, "categorical": runs.RUNS[name].categorical}
        model, report = hb.autofit(x, y, return_report=True, **options, **columns)
        return model, report.weights, report.predictions, [(each.rounds, each.score) for each in report.members]

    assert np.count_nonzero(on_both(run)[1]) > 1
