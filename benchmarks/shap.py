"""Times SHAP values beside XGBoost's and bonsai's: each library's own trees, depth-wise and leaf-wise."""

import argparse
import dataclasses
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.special

import hessboost_jax as hb
from benchmarks.options import OURS, at_least, installed
from benchmarks.reporting import Failures, print_header, print_row
from benchmarks.speed import peers
from benchmarks.speed.measuring import timed
from benchmarks.speed.ours import config_for
from benchmarks.speed.workloads import WORKLOADS, Problem, generate

_TREES = {"depth 8": {"max_depth": 8, "max_leaves": None}, "255 leaves": {"max_depth": None, "max_leaves": 255}}


class Explainer(NamedTuple):
    """`explain` takes rows that are on the device, and gives their values on the host."""

    explain: Callable[[], np.ndarray]
    probability: np.ndarray
    leaves: int


def _ours(problem: Problem, rows: jax.Array, rounds: int) -> Explainer:
    config, hyper = config_for(problem.workload, None), hb.Hyper(**problem.workload.members[0])
    model = hb.fit(problem.train.x, problem.train.y, config, hyper, num_rounds=rounds)
    probability = np.asarray(hb.predict(model, rows))
    return Explainer(lambda: np.asarray(hb.shap_values(model, rows)), probability, int(model.trees.num_leaves.sum()))


def _xgboost(problem: Problem, rows: jax.Array, rounds: int) -> Explainer:
    peer = peers.XGBoost(problem)
    booster = peer.train(peer.dataset(), problem.workload.members[0], rounds)[0]
    matrix, leaves = peer.module.DMatrix(peer.share(rows)), sum(tree.count("leaf=") for tree in booster.get_dump())
    return Explainer(lambda: booster.predict(matrix, pred_contribs=True), booster.predict(matrix), leaves)


def _bonsai(problem: Problem, rows: jax.Array, rounds: int) -> Explainer:
    """Its kernel takes binned rows, so the time leaves out binning them."""
    peer, on_host = peers.Bonsai(problem), np.asarray(rows)
    data = peer.dataset()
    booster = peer.train(data, problem.workload.members[0], rounds)[0]
    binned = peer.module.Dataset(on_host, np.zeros(len(rows), np.float32), reference=data)
    return Explainer(lambda: booster.pred_contribs(binned), booster.predict(on_host), booster.dump().count("leaf="))


_LIBRARIES = {OURS: _ours, "xgboost": _xgboost, "bonsai": _bonsai}


def _measure(trees: str, library: str, args: argparse.Namespace) -> list[Any]:
    problem = generate(dataclasses.replace(WORKLOADS[args.workload], **_TREES[trees]), args.scale)
    rows = jax.device_put(problem.held_out.x[: args.rows])
    explain, probability, leaves = _LIBRARIES[library](problem, rows, args.rounds)
    values, first = timed(explain)
    later = statistics.median(timed(explain)[1] for _ in range(args.repeats))
    error = np.abs(scipy.special.expit(values.sum(1, dtype=np.float64)) - probability).max()
    return [
        jax.devices()[0].device_kind,
        f"{len(rows):,}",
        f"{leaves:,}",
        f"{first:.3f}",
        f"{later:.3f}",
        f"{error:.1e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shap", description=__doc__)
    parser.add_argument("--workload", choices=("medium", "weak"), default="medium", help="of benchmarks.speed")
    parser.add_argument("--libraries", nargs="+", choices=_LIBRARIES, default=installed(_LIBRARIES))
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the training rows")
    parser.add_argument("--rows", type=at_least(1), default=100_000, help="held-out rows to explain")
    parser.add_argument("--rounds", type=at_least(1), default=200)
    parser.add_argument("--repeats", type=at_least(1), default=5, help="timed calls, of which the median counts")
    args, failures = parser.parse_args(), Failures()
    error = "largest error of a probability from a row's sum"
    print_header(["trees", "library", "device", "rows", "leaves", "first call, s", "later calls, s", error])
    for trees, library in ((trees, library) for trees in _TREES for library in args.libraries):
        spawn = multiprocessing.get_context("spawn")
        with failures.caught(f"{trees}, {library}"), ProcessPoolExecutor(1, spawn) as process:
            print_row([trees, library, *process.submit(_measure, trees, library, args).result()])
    failures.exit_if_any()


if __name__ == "__main__":
    main()
