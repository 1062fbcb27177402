"""Times each kind of tree beside a depth-wise one of the same depth, on JAX's default device. They take turns."""

import argparse
import functools
import statistics
from typing import Any

import jax

import hessboost_jax as hb
from benchmarks.options import at_least
from benchmarks.reporting import print_header, print_row
from benchmarks.speed.measuring import timed
from benchmarks.speed.workloads import WORKLOADS, generate

# A symmetric tree has no limit on its leaves' rows, so the others get none either.
_HYPER = hb.Hyper(min_child_samples=1)
KINDS: dict[str, tuple[dict[str, Any], hb.Hyper]] = {
    "depth-wise": ({}, _HYPER),
    "symmetric": ({"growth": "symmetric"}, _HYPER),
    "extra_trees": ({"extra_trees": True}, _HYPER),
    "count_rows": ({"count_rows": True}, _HYPER),
    "path_smooth": ({}, _HYPER.replace(path_smooth=10)),
}


def _measure(name: str, args: argparse.Namespace) -> None:
    workload = WORKLOADS[name]
    rows = generate(workload, args.scale).train
    data = hb.dataset(hb.fit_bins(rows.x, categorical=workload.categorical), rows.x, rows.y)
    depthwise, calls = hb.Config(objective="binary", growth="depthwise", max_depth=workload.max_depth), {}
    for kind in args.kinds:
        state = hb.init(jax.random.key(0), depthwise.replace(**KINDS[kind][0]), data, args.rounds)
        calls[kind] = functools.partial(hb.train, state, data, KINDS[kind][1], args.rounds)
    turns = [
        [timed(lambda call=call: jax.block_until_ready(call()))[1] for call in calls.values()]
        for _ in range(args.repeats + 1)
    ]
    medians = [1e3 * statistics.median(times[1:]) / args.rounds for times in zip(*turns, strict=True)]
    print_row([name, f"{len(rows.y):,}", *(f"{each:.3f} ({each / medians[0]:.2f})" for each in medians)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tree_kinds", description=__doc__)
    choices = ("small", "medium", "tall", "wide", "categorical")
    parser.add_argument("--workloads", nargs="+", choices=choices, default=choices[:2], help="of benchmarks.speed")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the rows")
    parser.add_argument("--rounds", type=at_least(1), default=50)
    parser.add_argument("--repeats", type=at_least(1), default=5, help="timed runs, of which the median counts")
    args = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}; JAX {jax.__version__}; ms a tree, and over the first kind's\n")
    print_header(["workload", "rows", *args.kinds])
    for name in args.workloads:
        _measure(name, args)


if __name__ == "__main__":
    main()
