"""Times trees on the CPU's cores beside LightGBM, XGBoost and hessboost, which take turns, as a machine drifts."""

import argparse
import importlib
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.metrics import roc_auc_score

import hessboost_jax as hb
from benchmarks.options import OURS, at_least, installed
from benchmarks.reporting import print_header, print_row

PEERS = ("lightgbm", "xgboost", "hessboost")
Learner = tuple[Callable[[], Any], Callable[[Any], np.ndarray]]
"""Trains on binned rows; and gives the scores of those rows from the result."""


class Workload(NamedTuple):
    """Best-first trees on 28 columns. A sweep trains a model for each of `members` learning rates."""

    rows: int
    leaves: int
    rounds: int = 40
    members: int = 1
    max_bins: int = 255
    boosting: str = "gbdt"

    @property
    def rates(self) -> list[float]:
        return np.linspace(0.3, 0.1, self.members + 1)[1:].tolist()


WORKLOADS = {
    "10k": Workload(10_000, 31),
    "100k": Workload(100_000, 31),
    "1M": Workload(1_000_000, 63),
    "sweep": Workload(100_000, 31, rounds=20, members=64),
    "dart": Workload(20_000, 31, rounds=1000, boosting="dart"),
    "many-bins": Workload(100_000, 31, rounds=10, max_bins=65_535),
    "many-leaves": Workload(200_000, 4096, rounds=10),
}


def _rows(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((count, 28), np.float32)
    margin = sum(np.sin(x[:, i] * (1 + i % 3)) * x[:, (i + 5) % 28] + 0.3 * x[:, i] * (-1) ** i for i in range(28))
    return x, np.float32(margin + rng.standard_normal(count) > 0)


def _ours(workload: Workload, x: np.ndarray, y: np.ndarray, backend: Any) -> tuple[Learner, float]:
    """Also the seconds that tracing and compiling `train` take."""
    data = hb.dataset(hb.fit_bins(x, max_bins=workload.max_bins), x, y)
    config = hb.Config(objective="binary", max_leaves=workload.leaves, boosting=workload.boosting, backend=backend)
    state = hb.init(jax.random.key(0), config, data, workload.rounds)

    def train(state: hb.State, data: hb.Dataset, hyper: hb.Hyper) -> jax.Array:
        return hb.train(state, data, hyper, workload.rounds)[0].margin

    function, hyper = train, hb.Hyper()
    if workload.members > 1:
        function, hyper = jax.vmap(train, (None, None, 0)), hb.grid(hyper, learning_rate=workload.rates)
    jax.clear_caches()
    began = time.perf_counter()
    compiled = jax.jit(function).lower(state, data, hyper).compile()
    seconds = time.perf_counter() - began
    return (lambda: compiled(state, data, hyper).block_until_ready(), lambda end: end.reshape(-1, len(y))[-1]), seconds


def _peer(library: str, workload: Workload, x: np.ndarray, y: np.ndarray) -> Learner:
    module: Any = importlib.import_module(library)
    if library == "lightgbm":
        params = {"objective": "binary", "num_leaves": workload.leaves, "lambda_l2": 1, "verbose": -1}
        params |= {"max_bin": workload.max_bins, "boosting": workload.boosting}
        data, rows = module.Dataset(x, y, params=params).construct(), x
    else:
        params = {"objective": "binary:logistic", "tree_method": "hist", "grow_policy": "lossguide", "max_depth": 0}
        params |= {"max_leaves": workload.leaves, "max_bin": workload.max_bins + 1}
        data = rows = module.DMatrix(x, y)

    def train() -> Any:
        return [module.train(params | {"eta": rate}, data, workload.rounds) for rate in workload.rates][-1]

    return train, lambda model: model.predict(rows)


def _measure(name: str, args: argparse.Namespace) -> None:
    workload = WORKLOADS[name]
    x, y = _rows(max(1000, round(workload.rows * args.scale)))
    learners, compiling = {}, {}
    for library in args.libraries:
        if library == OURS:
            learners[library], compiling[library] = _ours(workload, x, y, args.backend)
        # The others' DART has other defaults, and hessboost has fewer bins.
        elif library == "lightgbm" or (workload.boosting, workload.max_bins) == ("gbdt", 255):
            learners[library] = _peer(library, workload, x, y)
    seconds: dict[str, list[float]] = {library: [] for library in learners}
    results = {}
    for _ in range(args.repeats):
        for library, (train, _) in learners.items():
            began = time.perf_counter()
            results[library] = train()
            seconds[library].append(time.perf_counter() - began)
    for library, (_, score) in learners.items():
        per_tree = 1e3 * statistics.median(seconds[library]) / workload.rounds / workload.members
        auc, compile_s = roc_auc_score(y, score(results[library])), compiling.get(library)
        print_row([name, library, f"{per_tree:.2f}", "" if compile_s is None else f"{compile_s:.2f}", f"{auc:.4f}"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:3])
    parser.add_argument("--libraries", nargs="+", choices=(OURS, *PEERS), default=[OURS, *installed(PEERS)])
    parser.add_argument("--backend", choices=("cpu", "xla"), default="cpu")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the rows")
    parser.add_argument("--repeats", type=at_least(1), default=5, help="timed runs, of which the median counts")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"{os.cpu_count()} cores; JAX {jax.__version__}\n")
    print_header(["workload", "library", "ms a tree", "compile s", "training AUC"])
    for name in args.workloads:
        _measure(name, args)


if __name__ == "__main__":
    main()
