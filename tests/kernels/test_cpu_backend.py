"""The cpu backend against XLA, whole models at a time, with any number of threads and any width of vectors."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import forests
import jax
import numpy as np
import paths
import pytest
import runs

import hessboost_jax as hb
from hessboost_jax._numerics import keys, sums
from hessboost_jax._objectives.links import OutputSpec
from pallas_kernels.runtime import cores

pytestmark = [pytest.mark.usefixtures("cpp"), pytest.mark.backends]
OPTIONS = {
    "learning_rate": [0.1, 0.7],
    "reg_lambda": [0, 1, 40],
    "reg_alpha": [0, 0, 0.5],
    "min_child_weight": [0, 1e-3, 4],
    "min_child_samples": [1, 5, 60],
    "min_split_gain": [0, 0, 0.5],
    "max_delta_step": [0, 0, 0.3],
    "max_leaves": [0, 0, 1, 2, 9],
    "max_depth": [0, 0, 1, 3],
    "colsample_bytree": [1, 0.6],
    "colsample_bylevel": [1, 0.7],
    "colsample_bynode": [1, 0.7, 0.01],
    "cat_smooth": [0, 2, 10],
    "cat_l2": [0, 10],
    "min_data_per_group": [1, 20, 100],
    "max_cat_to_onehot": [1, 4, 400],
    "random_strength": [0, 1, 30],
}


@contextlib.contextmanager
def processor(cpp, threads, lanes):
    """More threads than cores are allowed here. XLA's pool has one for each of the tests' devices."""
    cpp.hessboost_limit_threads(threads)
    cpp.hessboost_limit_lanes(lanes)
    yield
    cpp.hessboost_limit_threads(cores.allowed())
    cpp.hessboost_limit_lanes(16)


def trained(backend, config, sets, hyper, seed=0):
    state = hb.init(jax.random.key(seed), config.replace(backend=backend), sets[0], 6)
    state, history = hb.train(state, sets[0], hyper, 6, valid={"valid": sets[1]})
    return jax.device_get((state.model, state.margin, state.status, history))


@pytest.mark.parametrize("name", runs.slow_but(runs.RUNS, "categories", "constrained"))
def test_random_settings_give_the_bytes_of_xla(cpp, name):
    run, sets, leaves = runs.RUNS[name], runs.datasets(name), 0
    for seed in range(24):
        rng = np.random.default_rng(seed)
        hyper = run.hyper.replace(**{key: float(rng.choice(values)) for key, values in OPTIONS.items()} if seed else {})
        hyper = hyper.replace(
            **{key: int(getattr(hyper, key)) for key in OPTIONS if isinstance(getattr(run.hyper, key), int)}
        )
        with processor(cpp, 1 + seed % 3, [16, 8, 4, 16][seed % 4]):
            found = trained("cpu", run.config, sets, hyper, seed)
        runs.assert_same_bytes(found, trained("xla", run.config, sets, hyper, seed))
        leaves += found[0].trees.num_leaves.sum()
    assert leaves > 300


def many_rows(backend, rows=70_001):
    """Enough for every loop to be divided between threads. It has three classes, categories and a wide column."""
    x, score = runs.table(rows, 0)
    config = hb.Config(objective="multiclass", num_classes=3, max_leaves=12, backend=backend)
    model = hb.fit(x, np.digitize(score, [-1, 1]), config, runs.SAMPLED, num_rounds=3, categorical=(5, 6))
    return runs.digest((model, hb.predict(model, x, backend=backend), hb.leaf_index(model, x, backend=backend)))


def test_many_rows_on_any_number_of_threads_and_from_several_callers(cpp):
    expected = many_rows("xla")
    for threads, lanes in ((1, 4), (2, 8), (3, 16), (8, 16)):
        with processor(cpp, threads, lanes):
            assert many_rows("cpu") == expected
    with processor(cpp, 3, 16), ThreadPoolExecutor(4) as callers:
        assert list(callers.map(many_rows, ["cpu"] * 4)) == [expected] * 4


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_this_file_on_a_pool_of_each_size(threads):
    """A process has a single pool. The limit of cores is lifted there, so that all the pool's threads take part."""
    code = (
        "import sys, pytest; from pallas_kernels.runtime import cores; "
        f"cores.of_machine = lambda: {threads}; sys.exit(pytest.main(sys.argv[1:]))"
    )
    arguments = [__file__, "--quick-compile", "-p", "no:cacheprovider", "-k", "test_a_large_table"]
    settings = os.environ | {"PJRT_NPROC": str(threads), "NPROC": str(threads)}
    result = subprocess.run([sys.executable, "-c", code, "--slow", *arguments], env=settings, cwd=paths.ROOT)
    assert result.returncode == 0


@pytest.mark.slow
def test_a_large_table():
    assert many_rows("cpu", 300_007) == many_rows("xla", 300_007)


def test_members_of_a_sweep_equal_single_runs(cpp):
    sets, config = runs.datasets("categories"), runs.RUNS["categories"].config
    hypers = hb.grid(runs.RUNS["categories"].hyper, max_leaves=[2, 7, 15], reg_lambda=[0.0, 5.0])
    with processor(cpp, 3, 16):
        state = hb.init(jax.random.key(0), config, sets[0], 6)
        models = jax.vmap(lambda hyper: hb.train(state, sets[0], hyper, 6)[0].model)(hypers)
    for member in range(6):
        model, hyper = jax.tree.map(lambda x, at=member: x[at], (models, hypers))
        runs.assert_same_bytes(model, trained("xla", config, sets, hyper)[0])


@pytest.mark.parametrize("rows", [3, 777])
@pytest.mark.parametrize(("categorical", "options"), [((), {"size": 90, "vector": True}), ((4, 6), {})])
def test_the_walk_of_any_range_of_rounds(cpp, rows, categorical, options):
    x = runs.table(1000, 0)[0]
    bins = hb.fit_bins(x[:300], categorical=categorical)
    model = forests.random_model(bins, rounds=7, head=OutputSpec("regression", 3, False), **options)
    predict = jax.jit(lambda x, ends: hb.predict(model, x, rounds=ends, backend="cpu"))
    for ends, lanes in (((0, 7), 16), ((0, 7), 4), ((2, 6), 8), ((1, 2), 16), ((3, 3), 16)):
        with processor(cpp, 2, lanes):
            np.testing.assert_array_equal(predict(x[:rows], ends), forests.walk(model, x[:rows], *ends))


@pytest.mark.parametrize("rows", [1, 200])
def test_the_walk_at_the_ends_of_int32(rows):
    from pallas_kernels.forest import cpu

    ends = np.int32([-(2**31), 1 - 2**31, 0, 2**31 - 2, 2**31 - 1])
    threshold, missing_left, key = np.repeat(ends, 2), np.tile([True, False], 5), np.resize(ends, rows)
    zeros = np.zeros((1, 10, 1), np.int32)
    splits = {"threshold": threshold.reshape(zeros.shape), "missing_left": missing_left.reshape(zeros.shape)}
    stumps = {"feature": zeros, "left": ~zeros, "right": ~(zeros + 1), "depth": zeros[..., 0] + 1, "categories": None}
    trees = type("Stumps", (), splits | stumps)
    expected = np.where(key == keys.MISSING, ~missing_left[:, None], key > threshold[:, None])
    np.testing.assert_array_equal(cpu.leaf_indices(trees, key[:, None], np.array([False]))[0], expected)


@pytest.mark.parametrize("size", [1, 255, 256])
def test_counting_keys(size):
    rng = np.random.default_rng(size)
    tables = np.sort(rng.integers(-200, 200, (4, size), np.int32))
    tables[0, size // 2 :] = keys.BEYOND
    table, wanted = np.int32([[3, 0, 1]]), rng.integers(-210, 210, (22_001, 3), np.int32)
    wanted[:2] = [[keys.MISSING], [keys.BEYOND]]
    count = jax.jit(keys.count_below).lower(tables, table, wanted)
    assert "hessboost_count_below" in count.as_text()
    expected = np.choose(table, [np.searchsorted(row, wanted) for row in tables])
    np.testing.assert_array_equal(count.compile()(tables, table, wanted), expected)


def test_block_sums_with_a_tail_under_vmap():
    x = np.random.default_rng(3).integers(-(2**15), 2**15, (2, 2 * sums.BLOCK_ROWS + 5), np.int32)
    expected = np.add.reduceat(x, np.arange(3) * sums.BLOCK_ROWS, 1)
    np.testing.assert_array_equal(jax.jit(jax.vmap(sums.block_sums, 1))(x.T), expected)


def test_xla_and_exports_call_no_cpp():
    data = runs.datasets("huber-dart")[0]

    def step(backend):
        config = runs.RUNS["huber-dart"].config.replace(backend=backend)
        state = jax.eval_shape(lambda: hb.init(jax.random.key(0), config, data, 3))
        return jax.jit(lambda state: hb.train_step(state, data, hb.Hyper())[0].margin), state

    function, state = step("auto")
    assert "@hessboost_grow" in function.lower(state).as_text()
    assert "@hessboost_" not in jax.export.export(function)(state).mlir_module()
    function, state = step("xla")
    assert "@hessboost_" not in function.lower(state).as_text()
    function, state = step("cpu")
    with pytest.raises(ValueError, match="backend='cpu' cannot be exported"):
        jax.export.export(function)(state)
    with pytest.raises(ValueError, match="backend='cpu' needs the CPU"):
        function.trace(state).lower(lowering_platforms=("cuda",))


def test_limits_on_threads(monkeypatch):
    seen = []
    monkeypatch.setattr(cores, "of_machine", lambda: 12)
    monkeypatch.setattr(cores, "_listeners", [])
    monkeypatch.setenv(cores.VARIABLE, "6")
    cores.follow(seen.append)
    with cores.at_most(4), cores.at_most(9), contextlib.suppress(KeyError), cores.at_most(1):
        raise KeyError
    assert seen == [6, 4, 4, 1, 4, 4, 6]
    monkeypatch.setenv(cores.VARIABLE, "-1")
    with pytest.raises(ValueError, match="HESSBOOST_JAX_THREADS must be a whole number from 1 up; got '-1'"):
        cores.allowed()


def test_mapped_rows_share_one_call():
    x = runs.table(1000, 0)[0]
    model = forests.random_model(hb.fit_bins(x[:300], categorical=(4, 6)), rounds=7)
    rows = x[:70].reshape(2, 35, -1)
    lowered = jax.jit(jax.vmap(jax.vmap(lambda row: hb.predict(model, row)), 1)).lower(rows)
    assert "while" not in lowered.as_text() and "hessboost_count_below" in lowered.as_text()
    np.testing.assert_array_equal(lowered.compile()(rows), np.asarray(hb.predict(model, rows)).swapaxes(0, 1))
