"""The portable backend: its bytes, and its lowering for Metal against the lists in metal.py. No Mac is involved."""

import functools
import tomllib

import forests
import jax
import jax.numpy as jnp
import metal
import numpy as np
import paths
import pytest
import runs
from jax import lax

import hessboost_jax as hb
from hessboost_jax import __main__ as command
from pallas_kernels.packing import Packing
from pallas_kernels.runtime import backends, dispatch
from pallas_kernels.runtime.metal import METAL_PLATFORMS, metal_safe, restricted

pytestmark = pytest.mark.core
slow = pytest.mark.slow
RNG = np.random.default_rng(0)
CUBE = RNG.integers(-(2**31), 2**31, (4, 5, 6)).astype(np.int32)
PLACES = np.array([[3, 0, -9], [2**31 - 1, 1, 4], [5, 2, -(2**31)], [1, 6, 3]], np.int32)
"""Within a row, the ones in bounds differ, so that no result depends on the order of writes."""


def assert_runs_on_metal(function, *arguments):
    traced = jax.jit(function).trace(*arguments)
    assert {platform: metal.faults(traced, platform) for platform in METAL_PLATFORMS} == {"METAL": [], "mps": []}


def awkward(x, at):
    """Each operation that has a replacement, in many forms, with indices in and out of bounds."""
    first, windows = at[0], lax.ScatterDimensionNumbers((1, 2, 3), (), (1, 2))
    pairs = at[:, :2]
    results = [x[1, first], x[at, :, at[::-1]], x[..., at], x.at[:, at].get(mode="clip"), x[pairs.view(jnp.uint32)]]
    results += [x.at[:, at].get(mode="fill"), (x > 0).at[at, 2].get(mode="fill", fill_value=True)]
    results += [jax.vmap(lambda x, at: x[:, at], (2, None))(x, at), jax.vmap(lambda x, at: x[at])(x, at)]
    for kind in ("set", "add", "min", "max"):
        results.append(getattr(x.at[:, first], kind)(x[:, 2:], mode="drop"))
        results.append(jax.vmap(lambda x, at, kind=kind: getattr(x.at[1:3, at], kind)(x[:2, :3], mode="drop"))(x, at))
    for mode in ("drop", "clip"):
        results.append(lax.scatter_add(x, pairs, jnp.stack([x[:2, :2, :3]] * 4), windows, mode=mode))
    for i, j in ((first[0], first[1]), (at[1, 0], at[0, 2])):
        results += [lax.dynamic_slice(x, (i, j, i), (2, 2, 3)), lax.dynamic_slice_in_dim(x, i, 2, 1)]
        results.append(lax.dynamic_update_slice(x, -x[:2, :2, :3], (i, j, i)))
        results.append(lax.switch(i, [lambda: x, lambda: x[at[1, 1]][None] + x[::-1], lambda: ~x]))
    results += lax.sort((x & 1, x >> 30, x & 6, x), 1, num_keys=3)
    results += [x.view(jnp.uint8), x.view(jnp.uint16), lax.shift_right_logical(x, x & 31)]
    return results, lax.scan(lambda x, at: (x.at[at].add(1), x[at[0]]), x, at)


def test_the_replacements_equal_what_they_replace():
    expected = jax.jit(awkward)(CUBE, PLACES)
    runs.assert_same_bytes(metal.stand_in(restricted(awkward))(CUBE, PLACES), expected)
    assert_runs_on_metal(restricted(awkward), CUBE, PLACES)


@pytest.mark.parametrize(
    "function",
    [lambda x: x[x[0, 0]], lambda x: x.at[x[0, 0]].add(1), lambda x: lax.dynamic_slice_in_dim(x, x[0, 0, 0], 2)],
)
def test_the_stand_in_mishandles_indices_out_of_bounds(function):
    assert runs.digest(metal.stand_in(function)(CUBE)) != runs.digest(jax.jit(function)(CUBE))


@pytest.mark.parametrize("platform", METAL_PLATFORMS)
@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (jnp.argmax, "reduce: several operands"),
        (lambda x: lax.reduce(x, np.int32(0), lax.bitwise_or, [0]), "reduce: a bitwise reducer"),
        (lax.clz, "count_leading_zeros: not on the list"),
        (lax.population_count, "popcnt: not on the list"),
        (lambda x: lax.cond(x[0, 0, 0] > 0, lambda: x, lambda: -x), "case: not on the list"),
        (lambda x: lax.sort((x, x + 1), num_keys=2), "sort: several keys"),
        (lambda x: x.at[:, x[0, 0]].add(1), "scatter: indices of other than the leading axes"),
        (lambda x: x.at[x[0, 0]].apply(jnp.negative), "scatter: a general update"),
        (lambda x: lax.dynamic_slice(x, x[0, 0, :3], (1, 1, 6)), "dynamic_slice: a cut along several axes"),
        (lambda x: lax.dynamic_update_slice(x, x[:1], x[0, 0, :3].view(jnp.uint32)), "starts that are not int32"),
        (lambda x: lax.reduce_window(x, np.int32(0), lax.add, (2, 1, 1), (1, 1, 1), "SAME"), "reduce_window: "),
        (lambda x: x.view(jnp.uint8), "bitcast_convert: a change of width"),
        (lambda x: lax.shift_right_logical(x, x), "a signed operand"),
        (lambda x: x.astype(jnp.complex64), "the type complex"),
    ],
)
def test_the_check_finds(function, fault, platform):
    assert fault in " ".join(metal.faults(jax.jit(function).trace(CUBE), platform))


def test_a_marked_operation_changes_only_on_metal():
    def write(x, at):
        return x.at[:, at].add(x[:, :3] * 2)

    marked, x, at = functools.partial(metal_safe, write), jnp.asarray(CUBE % 9, jnp.float32), PLACES[0]
    for transform, places in ((lambda f: f, at), (jax.vmap, PLACES), (jax.jacrev, at)):
        runs.assert_same_bytes(jax.jit(transform(marked))(x, places), jax.jit(transform(write))(x, places))
    runs.assert_same_bytes(marked(x, at), write(x, at))
    runs.assert_same_bytes(metal.stand_in(marked)(x, at), write(x, at))
    assert_runs_on_metal(jax.vmap(marked), x, PLACES)
    for platform in ("cpu", "cuda"):
        text = jax.jit(marked).trace(x, at).lower(lowering_platforms=(platform,)).as_text()
        assert "scatter_dims_to_operand_dims = [1]" in text


@pytest.mark.parametrize(
    ("platform", "automatic"), [("METAL", "portable"), ("mps", "portable"), ("cpu", "cpu"), ("tpu", "xla")]
)
def test_the_choice_of_backend(platform, automatic, request):
    if platform == "cpu":
        request.getfixturevalue("cpp")
    chosen = []

    def note(target, _, members):
        chosen.extend(backends.choose(name, target).name for name in ("auto", "portable", "xla"))
        return members

    call = jax.jit(lambda x: dispatch.call_members(note, (), x, jax.ShapeDtypeStruct(x.shape[1:], x.dtype)))
    call.trace(CUBE).lower(lowering_platforms=(platform,))
    assert chosen == [automatic, "portable", "xla"]


def binning(name):
    """A function that fits bins and bins the rows on the device, and its arguments."""
    run, (x, y, columns) = runs.RUNS[name], runs.arrays(name)
    group = columns.pop("group", None)

    def function(x, y, columns):
        bins = hb.fit_bins(x, weight=columns.get("weight"), categorical=run.categorical, max_bins=run.max_bins)
        return hb.dataset(bins, x, y, group=group, **columns)

    return function, (x, y, columns)


def training(name, **settings):
    """A function that trains as `runs.train` does and predicts, and its arguments."""
    run = runs.RUNS[name]

    def function(key, data, valid, hyper, x):
        state = hb.init(key, run.config.replace(**settings), data, runs.ROUNDS)
        state, history = hb.train(state, data, hyper, runs.ROUNDS, valid={"valid": valid})
        return state, history["valid"], hb.predict(state.model, x, **settings)

    return function, (jax.random.PRNGKey(0), *runs.datasets(name), run.hyper, runs.table(50, 2)[0])


def assert_trained_as_by_xla(name, state, history, predictions):
    expected = runs.trained(name)
    runs.assert_same_bytes((state, history), expected)
    runs.assert_same_bytes(predictions, hb.predict(expected[0].model, runs.table(50, 2)[0], backend="xla"))


@pytest.mark.parametrize("name", runs.slow_but(runs.RUNS, "categories"))
def test_binning_training_and_prediction_lower_for_metal(name):
    for function, arguments in (binning(name), training(name)):
        assert_runs_on_metal(function, *arguments)


@slow
@pytest.mark.parametrize("name", runs.RUNS)
def test_the_program_for_metal_gives_the_bytes_of_xla(name):
    function, arguments = training(name)
    assert_trained_as_by_xla(name, *metal.stand_in(function)(*arguments))


@slow
@pytest.mark.parametrize("name", ["binary", "categories", "huber-dart", "ranking", "vector-leaves"])
def test_the_program_for_jax_metal_gives_the_bytes_of_xla(name):
    function, arguments = training(name)
    assert_trained_as_by_xla(name, *metal.stand_in(function, "METAL")(*arguments))


@slow
@pytest.mark.parametrize("name", runs.RUNS)
def test_the_named_backend_gives_the_bytes_of_xla(name):
    function, arguments = training(name, backend="portable")
    assert_trained_as_by_xla(name, *jax.jit(function)(*arguments))


@slow
@pytest.mark.parametrize("platform", METAL_PLATFORMS)
@pytest.mark.parametrize("name", ["categories", "huber-dart"])
def test_binning_for_metal_gives_the_same_bytes(name, platform):
    function, arguments = binning(name)
    runs.assert_same_bytes(metal.stand_in(function, platform)(*arguments), jax.jit(function)(*arguments))


def test_the_named_backend_trains_and_predicts_the_digest_of_xla():
    assert command.train_small_model(jax.devices()[0], "portable") == command.EXPECTED


@slow
def test_the_self_check_passes_with_the_named_backend(capsys):
    assert command.main(["--backend", "portable"]) == 0
    assert "with the portable backend" in capsys.readouterr().out


@slow
def test_every_program_that_fit_compiles_lowers_for_metal(monkeypatch):
    """Small eager operations too, which no traced function shows."""
    from jax._src import compiler

    found, compile_or_get_cached = set(), compiler.compile_or_get_cached

    def spy(backend, module, *arguments, **options):
        if not module.operation.attributes["sym_name"].value.startswith("jit__threefry"):
            found.update(metal.module_faults(module, "mps"))
        return compile_or_get_cached(backend, module, *arguments, **options)

    monkeypatch.setattr(compiler, "compile_or_get_cached", spy)
    with metal.lowering_for_the_cpu_as_for_metal(monkeypatch):
        assert command.train_small_model(jax.devices("cpu")[0], "portable") == command.EXPECTED
        runs.fit("categories", num_rounds=3, patience=2)
    assert found == set()


@slow
@pytest.mark.parametrize(
    ("name", "metrics"),
    [
        ("binary", ["auc", "binary_error", "binary_logloss"]),
        ("multiclass", ["multi_logloss", "multi_error"]),
        ("regression", ["rmse", "mae", "huber"]),
        ("ranking", ["ndcg@5"]),
        *runs.METRICS.items(),
    ],
)
def test_metrics_and_early_stopping(name, metrics):
    (data, valid), hyper = runs.datasets(name), runs.RUNS[name].hyper

    def function(state, data, valid, hyper):
        return hb.train(state, data, hyper, 30, valid={"valid": valid}, metrics=metrics, patience=1)

    arguments = runs.start(name, data), data, valid, hyper.replace(learning_rate=0.8)
    assert_runs_on_metal(function, *arguments)
    sweep = jax.vmap(function, (None, None, None, 0))
    assert_runs_on_metal(sweep, *arguments[:3], hb.grid(hyper, reg_lambda=[1.0, 2.0]))
    runs.assert_same_bytes(metal.stand_in(function)(*arguments), jax.jit(function)(*arguments))


@pytest.mark.parametrize("name", runs.slow_but(runs.RUNS, "binary"))
def test_the_step_and_a_sweep_of_it_lower_for_metal(name):
    data, hyper = runs.datasets(name)[0], runs.RUNS[name].hyper
    state = runs.start(name, data)
    assert_runs_on_metal(hb.train_step, state, data, hyper)
    assert_runs_on_metal(jax.vmap(hb.train_step, (None, None, 0)), state, data, hb.grid(hyper, reg_lambda=[1.0, 2.0]))


@slow
@pytest.mark.parametrize("name", runs.RUNS)
def test_a_sweep_of_the_loop_lowers_for_metal(name):
    function, (key, data, valid, hyper, x) = training(name)
    sweep = jax.vmap(function, (None, None, None, 0, None))
    assert_runs_on_metal(sweep, key, data, valid, hb.grid(hyper, reg_lambda=[1.0, 2.0]), x)


@slow
@pytest.mark.parametrize(
    "function",
    [
        hb.leaf_index,
        hb.predict_stages,
        hb.shap_values,
        lambda model, _: hb.feature_importance(model),
    ],
)
def test_what_reads_a_model_lowers_for_metal(function):
    model = forests.random_model(runs.datasets("categories")[0].bins)
    assert_runs_on_metal(function, model, runs.table(50, 2)[0])


@slow
def test_the_calls_between_rounds_lower_for_metal():
    def function(state, data, hyper, index):
        batch = data.take(index)
        state = hb.rebind(state, batch)
        tree, leaf = hb.grow(state, batch, hyper)
        return hb.append(state, batch, tree), hb.histogram(batch, batch.weight, node=leaf[:, 0], num_nodes=15)

    data = runs.datasets("categories")[0]
    arguments = runs.start("categories", data), data, runs.RUNS["categories"].hyper, np.arange(900, dtype=np.int32)
    assert_runs_on_metal(function, *arguments)
    runs.assert_same_bytes(metal.stand_in(function)(*arguments), jax.jit(function)(*arguments))


def test_the_copy_by_column_lowers_for_metal():
    assert_runs_on_metal(Packing(3).by_column, jax.ShapeDtypeStruct((1 << 18, 4), jnp.int32))


def test_the_extras_install_the_plugins_only_on_a_mac():
    from packaging.requirements import Requirement

    project = tomllib.loads((paths.ROOT / "pyproject.toml").read_text())["project"]

    def installed(extra, system, machine):
        machine = {"sys_platform": system, "platform_machine": machine, "python_version": "3.12"}
        requirements = map(Requirement, project["optional-dependencies"][extra])
        return {each.name: str(each.specifier) for each in requirements if each.marker.evaluate(machine)}

    assert installed("metal", "darwin", "arm64") == {"jax-metal": "==0.1.1", "jax": "==0.5.0", "jaxlib": "==0.5.0"}
    assert list(installed("mps", "darwin", "arm64")) == ["jax-mps"]
    assert installed("metal", "linux", "x86_64") == installed("mps", "linux", "x86_64") == {}
