"""Times prediction beside XGBoost: each library's own 200 trees of depth 8, on 500,000 rows."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import hessboost_jax as hb
from benchmarks.options import OURS, at_least, installed
from benchmarks.reporting import print_header, print_row
from benchmarks.speed.measuring import on_gpu, timed
from benchmarks.speed.workloads import WORKLOADS, Problem, generate

_DEPTH = 8
Calls = list[Callable[[], Any]]
"""Predictions for device rows, for host rows and for one host row. The last two end on the host."""


def _ours(problem: Problem, rounds: int, host: np.ndarray) -> Calls:
    config = hb.Config(objective="binary", growth="depthwise", max_depth=_DEPTH)
    hyper = hb.Hyper(min_child_weight=1, min_child_samples=1)
    predict = functools.partial(hb.predict, hb.fit(problem.train.x, problem.train.y, config, hyper, num_rounds=rounds))
    return [
        lambda: predict(problem.held_out.x).block_until_ready(),
        lambda: np.asarray(predict(host)),
        lambda: np.asarray(predict(host[:1])),
    ]


def _xgboost(problem: Problem, rounds: int, host: np.ndarray) -> Calls:
    import xgboost

    xp: Any = __import__("cupy") if on_gpu() else np
    x, y, held_out = map(xp.from_dlpack, (problem.train.x, problem.train.y, problem.held_out.x))
    params = {"objective": "binary:logistic", "max_depth": _DEPTH, "eta": 0.1, "device": "cuda" if on_gpu() else "cpu"}
    predict = xgboost.train(params, xgboost.QuantileDMatrix(x, y), rounds).inplace_predict

    def on_device() -> None:
        predict(held_out)
        if on_gpu():
            xp.cuda.Device().synchronize()

    def from_host(rows: np.ndarray) -> Any:
        # Copying with CuPy avoids XGBoost's slower fallback for host arrays.
        return predict(xp.asarray(rows)).get() if on_gpu() else predict(rows)

    return [on_device, lambda: from_host(host), lambda: from_host(host[:1])]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predict", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the training and predicted rows")
    parser.add_argument("--rounds", type=at_least(1), default=200)
    parser.add_argument("--repeats", type=at_least(1), default=21, help="timed calls, of which the median counts")
    args = parser.parse_args()
    problem = generate(WORKLOADS["medium"], args.scale)
    host = np.array(problem.held_out.x)
    print(f"{jax.devices()[0].device_kind}; {len(host):,} rows; {args.rounds} trees of depth {_DEPTH}\n")
    print_header(["library", "device rows, ms", "host rows, ms", "one host row, ms"])
    for library in (OURS, *installed(["xgboost"])):
        calls = (_ours if library == OURS else _xgboost)(problem, args.rounds, host)
        seconds = [statistics.median([timed(call)[1] for _ in range(args.repeats + 1)][1:]) for call in calls]
        print_row([library, *(f"{1e3 * each:.3f}" for each in seconds)])


if __name__ == "__main__":
    main()
