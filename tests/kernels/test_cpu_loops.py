"""The CPU's native loops against the plain array code, and the conditions that keep them quick and safe."""

import functools
import re
import subprocess
import sys
from typing import NamedTuple

import forests
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs

import hessboost_jax as hb
from hessboost_jax._numerics import keys, sums
from hessboost_jax._objectives.links import OutputSpec
from pallas_kernels.forest import cpu as forest
from pallas_kernels.packing import Packing
from pallas_kernels.routing import Splits, Wave, make_rule
from pallas_kernels.runtime import backends, cpu_loops

pytestmark = pytest.mark.skipif(
    not cpu_loops.is_supported() or jax.default_backend() != "cpu", reason="needs a CPU and a JAX with native loops"
)
ROWS = cpu_loops.MANY_ROWS + 77
LOOPS, PLAIN = backends.load("xla", "cpu"), backends.load("xla", "other")


def copied_in_loops(text):
    """The size of each array that a loop within a native function copies."""
    bodies = dict(re.findall(r"^%(\S+) \(.*?\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    def copies(name, in_loop):
        for shape in re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", bodies[name]) if in_loop else ():
            yield np.prod([int(size) for size in shape.split(",")])
        for role, inner in re.findall(r"(body|to_apply)=%([\w.-]+)", bodies[name]):
            yield from copies(inner, in_loop or role == "body")

    marked = re.findall(r'to_apply=%([\w.-]+), frontend_attributes=\{inlineable="false",xla_cpu_small_call', text)
    assert marked, "XLA dropped the mark"
    return [size for name in marked for size in copies(name, False)]


def run_natively(function, *args):
    """A copy of a long array in each turn would give the right result, a thousand times too slowly."""
    compiled = jax.jit(function).lower(*args).compile()
    assert max(copied_in_loops(compiled.as_text()), default=0) <= 1024
    return jax.device_get(compiled(*args))


def test_operands_that_xla_simplifies_away_do_not_abort_the_process():
    code = """
import jax, numpy as np
from pallas_kernels.runtime import cpu_loops
def f(state, unused):
    same = np.int32([3, 3]) + 0 * unused
    return cpu_loops.loop(1, lambda i, _: jax.numpy.full(2, 4, "int32") + 0 * unused + same, state)
print(jax.jit(f)(np.int32([1, 2]), np.int32([5, 6])))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[7 7]\n"


def test_exports_and_programs_that_xla_partitions_take_the_plain_code():
    def double(x):
        return cpu_loops.choose(lambda x: cpu_loops.loop(1, lambda _, x: 2 * x, x), lambda x: x + x, x, x)

    def is_marked(function, x):
        return "xla_cpu_small_call" in jax.jit(function).trace(x).lower(lowering_platforms=("cpu",)).as_text()

    mesh, rows = jax.sharding.AbstractMesh((2,), ("rows",), (jax.sharding.AxisType.Auto,)), jax.P("rows")
    x, spread = np.arange(4), jax.ShapeDtypeStruct((4,), jnp.int32, sharding=jax.NamedSharding(mesh, rows))
    by_device = functools.partial(jax.shard_map, double, mesh=mesh, in_specs=rows, out_specs=rows)
    assert is_marked(double, x) and is_marked(by_device(check_vma=False), spread)
    assert not is_marked(double, spread) and not is_marked(by_device(), spread) and not is_marked(jax.vmap(double), x)
    assert "xla_cpu_small_call" not in jax.export.export(jax.jit(double))(x).mlir_module()


def test_histograms_of_several_groups_of_columns():
    rng, packing = np.random.default_rng(0), Packing(35, (1024,))
    words = jax.jit(packing.pack)(rng.integers(0, [256] * 35 + [1024], (ROWS, 36), np.int32))
    values = rng.integers(-(2**18), 2**18, (1, 2, ROWS, 2), np.int32)
    order = np.where(rng.random((1, ROWS)) < 0.1, -1, rng.permutation(ROWS)).astype(np.int32)
    spans = np.int32([[[0, 1025, 2], [9, 0, 0], [ROWS - 1500, 1500, 0]]])
    args = np.zeros((1, 3, 2, 256, packing.windows, 2), np.int32), words, values, order, spans
    found = run_natively(functools.partial(LOOPS.accumulate, packing=packing), *args)
    np.testing.assert_array_equal(found, jax.jit(functools.partial(PLAIN.accumulate, packing=packing))(*args))


def test_routing_by_columns_with_and_without_inactive_rows():
    rng, packing = np.random.default_rng(1), Packing(2, (1024,))
    bins = rng.integers(0, [256, 256, 1024], (ROWS, 3), np.int32)
    words = np.asarray(jax.jit(packing.pack)(bins))
    columns = np.pad(words.view(np.uint8).T, ((0, 0), (0, -ROWS % 512)))
    active, column, cut = rng.random((2, ROWS)) < [[1], [0.3]], [1, 2], np.int32([90, 700])
    field, rule = packing.fields()[column], np.asarray(make_rule(cut, cut > 0, cut < 0, cut > 0))
    node = 2 + (bins[:, column] > cut).T

    def split_root(backend, words, columns):
        splits = np.stack([field, rule, [0, 0], [ROWS, ROWS]], -1).astype(np.int32)[:, None]
        wave = Wave(splits, None, np.zeros((2, 4), np.int32), np.int32([2, 2]))
        rows, counts = backend.route(backend.start(jnp.asarray(active), 4), words, wave, columns)
        made = Splits(*(np.outer(root, [1, 0, 0, 0]).astype(np.int32) for root in ([2, 2], field, rule)), None)
        return rows.order, counts, backend.locate(rows, words, made)

    for order, counts, located in (
        run_natively(functools.partial(split_root, LOOPS), words, columns),
        jax.jit(functools.partial(split_root, PLAIN))(words, columns),
    ):
        np.testing.assert_array_equal(located, node)
        for member, (left, right) in enumerate(counts[:, 0]):
            for number, run in ((2, order[member, :left]), (3, order[member, ROWS - right :])):
                np.testing.assert_array_equal(np.sort(run), np.flatnonzero(active[member] & (node[member] == number)))


def test_search_and_leaf_sums_over_two_outputs():
    rng = np.random.default_rng(2)

    def score(left, right, total, rule, column):
        gain = ((left[0][0] * 3 + right[0][1] + total[0][0]).sum(0) & 63).astype(np.float32) + rule[0] + column
        return jnp.where(gain > 50, gain, np.float32(-1)), left[0][1][0] >= right[0][1][1]

    def digits(values, factor):
        whole = (values * factor).astype(jnp.int32)
        return whole >> 16, whole & 0xFFFF, -(whole & 1)

    def both(backend, histograms, pairs, rules, leaf, values):
        searched = backend.search(histograms, pairs, rules, np.float32([0, 3, -99]), score, 2)
        return *searched, backend.leaf_sums(leaf, *values, np.full((1, 2, 2), 2, np.float32), digits, 300)

    histograms = rng.integers(-99, 99, (1, 2, 2, 256, 16, 2), np.int32)
    histograms[:, :, :, 0, 1] = 0
    leaf, values = rng.integers(0, 300, (1, 33_000), np.int32), rng.integers(-(2**23), 2**23, (2, 1, 2, 33_000))
    args = histograms, np.int32([[[1, 0, 1]]]), np.float32([[[[1], [2]]]]), leaf, values.astype(np.float32)
    expected = jax.jit(functools.partial(both, PLAIN))(*args)
    jax.tree.map(np.testing.assert_array_equal, run_natively(functools.partial(both, LOOPS), *args), expected)


class Stumps(NamedTuple):
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    left: np.ndarray
    right: np.ndarray
    depth: np.ndarray
    categories: None = None


def test_the_walk_at_the_ends_of_int32():
    ends = np.int32([-(2**31), 1 - 2**31, 0, 2**31 - 2, 2**31 - 1])
    threshold, missing_left = np.repeat(ends, 2), np.tile([True, False], 5)
    zeros, key = np.zeros((1, 10, 1), np.int32), np.resize(ends, ROWS)
    splits = (array.reshape(zeros.shape) for array in (threshold, missing_left))
    trees = Stumps(zeros, *splits, ~zeros, ~(zeros + 1), zeros[..., 0] + 1)

    def walk(trees, values, key):
        return forest.add_rounds(trees, values, key, jnp.zeros(10, jnp.float32), *np.int32([0, 1]), np.array([False]))

    def chosen(*args):
        return cpu_loops.choose(walk, None, jax.ShapeDtypeStruct((10, ROWS), jnp.float32), *args)

    went_right = run_natively(chosen, trees, np.tile(np.float32([[0], [1]]), (1, 10, 1, 1)), key[:, None])
    expected = np.where(key == keys.MISSING, ~missing_left[:, None], key > threshold[:, None])
    np.testing.assert_array_equal(went_right, expected)


@pytest.mark.parametrize(("categorical", "options"), [((), {"size": 40, "vector": True}), ((4, 6), {})])
def test_the_walk_of_any_range_of_rounds(monkeypatch, categorical, options):
    monkeypatch.setattr(forest, "_FEWEST_WALKS", 0)
    x = runs.table(1000, 0)[0]
    bins = hb.fit_bins(x[:300], categorical=categorical)
    model = forests.random_model(bins, rounds=7, head=OutputSpec("regression", 3, False), **options)
    predict = jax.jit(lambda x, ends: hb.predict(model, x, rounds=ends)).lower(x[:333], (0, 7)).compile()
    assert max(copied_in_loops(predict.as_text()), default=0) <= 1024
    for ends in ((0, 7), (2, 6), (1, 2), (3, 3)):
        np.testing.assert_array_equal(predict(x[:333], ends), forests.walk(model, x[:333], *ends))


@pytest.mark.parametrize(("size", "shape"), [(255, (1, 3)), (256, (22_001, 3)), (1, (22_001, 1))])
def test_counting_many_keys(size, shape):
    rng = np.random.default_rng(size)
    tables = np.sort(rng.integers(-200, 200, (4, size), np.int32))
    table, wanted = rng.integers(0, 4, shape, np.int32), rng.integers(-210, 210, (22_001, 3), np.int32)
    expected = np.choose(table, [np.searchsorted(row, wanted) for row in tables])
    np.testing.assert_array_equal(run_natively(keys.count_below, tables, table, wanted), expected)


def test_block_sums_with_a_tail_under_vmap():
    x = np.random.default_rng(3).integers(-(2**15), 2**15, (2, 2 * sums.BLOCK_ROWS + 5), np.int32)
    expected = np.add.reduceat(x, np.arange(3) * sums.BLOCK_ROWS, 1)
    np.testing.assert_array_equal(jax.jit(jax.vmap(sums.block_sums, 1))(x.T), expected)
