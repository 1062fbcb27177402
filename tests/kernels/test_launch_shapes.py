"""Every kernel, in every shape that it can be launched in, lowers and assembles. No GPU is needed."""

import functools
import importlib.metadata
import re
import subprocess
import sys
import types

import cards
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forests import REGRESSION

import hessboost_jax as hb
from hessboost_jax._data.layout import Layout
from hessboost_jax._data.schema import Schema
from hessboost_jax._explain.kernels import sum_on_cuda
from hessboost_jax._grower.grower import TreeInputs, grow_with
from hessboost_jax._grower.plan import BinnedRows, Plan, tree_params
from hessboost_jax._grower.quantise import Precision, quantise, with_counts
from hessboost_jax._model.model import empty_model
from hessboost_jax._settings.hyper import on_device
from pallas_kernels.runtime import backends, lowerings
from pallas_kernels.sparse_rows import COMMON_CELLS, CommonCells, SparseRows, ragged_cells

pytestmark = [cards.needs_kernels, pytest.mark.backends]
USUAL, HOPPER = 48 << 10, 112 << 10
NARROW, MIXED = Layout((256,) * 28), Layout((256, 1024, 32), categorical=(2,))
MANY = 10_000_000
TREES = {
    USUAL: [
        (2000, NARROW, {"max_leaves": 15}),
        (MANY, NARROW, {"max_leaves": 63, "precision": "packed"}),
        (2000, MIXED, {"max_leaves": 600, "monotone_constraints": (1, 0, 0), "interaction_constraints": [[0, 1]]}),
        (MANY, MIXED, {"max_leaves": 20_000, "precision": "exact"}),
        *((2000, NARROW, {"growth": "depthwise", "max_depth": depth}) for depth in (6, 8, 9, 10)),
        (2000, NARROW, {"max_leaves": 255}),
        (MANY, Layout((256,) * 288), {"max_leaves": 15}),
        (2000, MIXED, {"growth": "symmetric", "max_depth": 9}),
        (2000, Layout((1024,), (0,)), {"growth": "symmetric", "max_depth": 2}),
        (2000, Layout((256, 32), (1,)), {"max_leaves": 15, "extra_trees": True, "count_rows": True}),
    ],
    HOPPER: [(MANY, NARROW, {"max_leaves": 255})],
}
"""Rows, columns and settings, by a block's shared memory. They take both sides of each choice that a kernel makes."""
FORESTS = {
    USUAL: [(MANY, 8, 31, False), (MANY, 20, 31, True), (100, 28, 31, True), (100, 500, 31, False)],
    HOPPER: [(MANY, 20, 255, True), (MANY, 28, 255, False), (100, 60, 31, False)],
}
"""Rows, features, leaves, and whether a feature is categorical."""
EXPLAINED = {USUAL: [(MANY, ()), (100, (1,))], HOPPER: []}
"""Rows, and the categorical features."""
SPARSE = {
    USUAL: [(2000, NARROW, {"max_leaves": 15}), (2000, NARROW, {"growth": "symmetric", "max_depth": 9})],
    HOPPER: [],
}
"""As `TREES`: one with ragged histograms, and one with windows."""
THREADS = {
    "add_entries": {512},
    "spread_cells": {128},
    "subtract_cells": {256},
    "search_cells": {128},
    "look_up_bins": {256},
    "best_feature": {128, 512},
    "histogram": {512, 1024},
    "score_pairs": {256},
    "best_level_cuts": {256},
    "score_subsets": {128, 256},
    "best_subsets": {128, 256},
    "route_rows": {512},
    "search_splits": {256},
    "search_features": {128, 256},
    "split_values": {128, 256},
    "rank_and_select": {128, 256, 512, 1024},
    "make_children": {128, 256},
    "sum_leaves": {1024},
    "take_columns": {256},
    "tree_shap": {128},
    "walk_forest": {256, 512, 1024},
}


def grow(backend, rows, layout, settings, sparse=None):
    config = hb.Config(**settings)
    levels = config.packed_levels * (config.precision == "packed")
    precision = Precision(config.precision, rows, levels, counts=config.count_rows)
    plan = Plan(
        config, layout, precision, width=Plan(config, layout, precision).parallel_width, cells=ragged_cells(sparse)
    )
    grad, words = jnp.zeros((1, rows)), jnp.zeros((rows, layout.packing.words), jnp.int32)
    integers = quantise(grad, grad, jnp.int32(rows), grad.astype(jnp.uint32), precision)
    hyper = hb.Hyper(path_smooth=1 if config.extra_trees else None)
    params = tree_params(plan, on_device(hyper)[0], integers, jnp.int32(1), jnp.uint32(0))
    inputs = TreeInputs(
        with_counts(integers.values, precision), jnp.ones(rows, bool), grad, grad, integers.powers, params
    )
    levels, edges = jnp.ones(1, jnp.int32) if layout.categorical else None, jnp.zeros((layout.num_features, 255), int)
    words = sparse or words
    binned = BinnedRows(words, layout.packing.by_column(words), levels, edges)
    grow_with(plan, backend, binned, jax.tree.map(lambda x: x[None], inputs))


def grow_sparse(backend, rows, layout, settings):
    from pallas_kernels.ragged import lookup

    shapes = rows + 1, 9 * rows, (layout.num_features + 1, 3), COMMON_CELLS, 8192
    *arrays, cells, places = (jnp.zeros(shape, jnp.int32) for shape in shapes)
    sparse = SparseRows(*arrays, common=CommonCells(cells, places))
    grow(backend, rows, layout, settings, sparse)
    lookup.bins_of(backend.launch, sparse, jnp.zeros(rows, jnp.int32))


def predict(backend, rows, features, leaves, categorical):
    splits = jnp.zeros((9, 1, leaves - 1), jnp.int32)
    sets = splits[..., None] if categorical else None
    fields = dict.fromkeys(("feature", "threshold", "left", "right"), splits)
    trees = types.SimpleNamespace(**fields, missing_left=splits > 0, categories=sets, depth=splits[..., 0])
    values, keys = jnp.zeros((9, 1, leaves, 1)), jnp.zeros((rows, features), jnp.int32)
    is_categorical = np.arange(features) < categorical
    backend.add_rounds(trees, values, keys, jnp.zeros(1), jnp.int32(0), jnp.int32(9), is_categorical)
    backend.leaf_indices(trees, keys, is_categorical)


def explain(backend, rows, categorical):
    levels = jnp.zeros((1, 31), jnp.int32) if categorical else None
    model = empty_model(Schema(3, categorical=categorical), REGRESSION, jnp.zeros(1), levels, (9, 1, 255, 1), False)
    sum_on_cuda(backend.launch, model, jnp.zeros((rows, 3), jnp.int32))


@functools.cache
def launches(shared_bytes):
    """Each distinct (program, shapes of its arrays), by its PTX."""
    from pallas_kernels.runtime.simt import Launcher, ptx

    found = {}

    def record(program, arrays):
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        text = ptx.write(program, 0)
        # Programs that differ only in their constants have the same shape.
        found.setdefault((program.threads, re.sub(r"-?\d+", "", text)), (program, shapes, text))
        return [jnp.zeros(each.shape, each.dtype) for each in (*shapes[program.reads :], *program.made)]

    backend = backends.with_kernels("recorded", Launcher(record, shared_bytes=shared_bytes))
    for function, cases in ((grow, TREES), (grow_sparse, SPARSE), (predict, FORESTS), (explain, EXPLAINED)):
        for case in cases[shared_bytes]:
            jax.eval_shape(functools.partial(function, backend, *case))
    return list(found.values())


def test_the_cases_reach_every_block_size():
    threads = {}
    for program, *_ in launches(USUAL) + launches(HOPPER):
        threads.setdefault(program.name, set()).add(program.threads)
    assert threads == THREADS


def test_no_other_block_size_can_be_launched():
    from pallas_kernels.runtime.simt import Launcher

    with pytest.raises(ValueError, match="got 768"):
        Launcher(None)(lambda: None, (1,), 768)


@pytest.mark.parametrize("lowering", cards.LOWERINGS)
def test_each_launch_lowers(lowering):
    with cards.mocked("H100"):
        call = lowerings.launcher(lowering).call
        for program, shapes, _ in launches(USUAL) + launches(HOPPER):
            lowered = jax.jit(functools.partial(call, program)).trace(shapes).lower(lowering_platforms=("cuda",))
            assert cards.kernels(lowered.as_text(), lowering) == [program.name]


def entry(number, program, _, text):
    """The program's block of PTX as a whole kernel."""
    operands = range(program.arrays)
    lines = [
        f".visible .entry {program.name}_{number}({', '.join(f'.param .u64 array{k}' for k in operands)})",
        f".reqntid {program.threads}\n{{\n.reg .b64 operand<{len(operands)}>;",
        *(f"ld.param.u64 operand{k}, [array{k}];" for k in operands),
        text.replace("$", "operand"),
        "ret;\n}",
    ]
    return "\n".join(lines)


def assemble(target, shared_bytes, folder):
    ptxas = next(file for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas").locate()
    entries = [entry(number, *launch) for number, launch in enumerate(launches(shared_bytes))]
    (folder / "kernels.ptx").write_text("\n".join([f".version 8.7\n.target {target}\n.address_size 64", *entries]))
    command = [ptxas, "--gpu-name", target, "--opt-level", "1", "kernels.ptx"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="the tests install NVIDIA's assembler only on Linux")
@pytest.mark.parametrize(
    ("target", "shared_bytes", "error"),
    [
        *((f"sm_{capability}", USUAL, "") for capability in (80, 89, 90, 120)),
        ("sm_90a", HOPPER, ""),
        ("sm_80", HOPPER, "too much shared data"),
    ],
)
def test_each_launch_assembles_for_the_cards_that_can_get_it(target, shared_bytes, error, tmp_path):
    result = assemble(target, shared_bytes, tmp_path)
    assert (result.returncode != 0) == bool(error) and error in result.stderr, result.stderr
