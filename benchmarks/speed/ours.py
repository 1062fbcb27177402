"""hessboost_jax on a workload."""

import operator
import statistics
from typing import Any

import jax
import numpy as np
import optax
import scipy.sparse

import hessboost_jax as hb
from benchmarks.speed.measuring import Measurement, timed
from benchmarks.speed.workloads import CLASSES, Problem, Workload
from hessboost_jax._fit.prepare import prepare

VARIANTS: dict[str, dict[str, Any]] = {
    "exact": {"precision": "exact"},
    "packed": {"precision": "packed"},
    "autodiff": {
        "objective": hb.Objective(lambda m, y, _: optax.sigmoid_binary_cross_entropy(m, y), link=jax.nn.sigmoid)
    },
    "squared": {"objective": "regression"},
    "squared-autodiff": {"objective": hb.Objective(lambda m, y, _: optax.l2_loss(m, y))},
    "mosaic": {"backend": "mosaic"},
    "xla": {"backend": "xla"},
}


def suits(variant: str, workload: Workload) -> bool:
    """The variants that replace the objective need binary labels."""
    return workload.objective == "binary" or "objective" not in VARIANTS[variant]


def measure(variant: str | None, problem: Problem, rounds: int, repeats: int) -> Measurement:
    workload, rows = problem.workload, problem.train

    def bin_rows() -> tuple[hb.Config, hb.Hyper, hb.Dataset]:
        config, hyper = config_for(workload, variant), hb.Hyper(**workload.members[0])
        if scipy.sparse.issparse(rows.x):
            # Only `fit` keeps a matrix sparse, so this takes the rows and the padded settings that it would train on.
            run = prepare(rows.x, rows.y, config, hyper, num_rounds=rounds)
            return run.config, run.hyper, jax.block_until_ready(run.data)
        bins = hb.fit_bins(rows.x, categorical=workload.categorical)
        return config, hyper, jax.block_until_ready(hb.dataset(bins, rows.x, rows.y, group=rows.query))

    first_binning_s = timed(bin_rows)[1]
    (config, hyper, data), binning_s = timed(bin_rows)
    start = jax.block_until_ready(hb.init(jax.random.key(0), config, data, rounds))

    def train(state: Any, data: hb.Dataset, hyper: hb.Hyper) -> Any:
        return hb.train(state, data, hyper, rounds)[0]

    if workload.is_sweep:
        hyper = hb.grid(hyper, **workload.grid)
    program = jax.jit(jax.vmap(train, in_axes=(None, None, 0)) if workload.is_sweep else train)
    compiled, compile_s = timed(lambda: program.lower(start, data, hyper).compile())

    seconds = []
    for _ in range(repeats):
        state, elapsed = timed(lambda: jax.block_until_ready(compiled(start, data, hyper)))
        seconds.append(elapsed)
    members = [state]
    if workload.is_sweep:
        members = [jax.tree.map(operator.itemgetter(index), state) for index in range(len(workload.members))]
    for member in members:
        hb.check(member)
    return Measurement(
        train_s=statistics.median(seconds),
        setup_s=compile_s,
        binning_s=binning_s,
        first_binning_s=first_binning_s,
        peak_bytes=_peak_bytes(compiled),
        score=problem.score(np.asarray(hb.predict(members[-1].model, problem.held_out.x))),
    )


def config_for(workload: Workload, variant: str | None) -> hb.Config:
    config = hb.Config(
        objective=workload.objective,
        growth="depthwise" if workload.max_depth else "leafwise",
        max_depth=workload.max_depth,
        max_leaves=workload.max_leaves,
        num_classes=CLASSES if workload.objective == "multiclass" else None,
    )
    return config.replace(**VARIANTS[variant]) if variant else config


def _peak_bytes(compiled: jax.stages.Compiled) -> int | None:
    sizes = compiled.memory_analysis()
    if sizes is None:
        return None
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
