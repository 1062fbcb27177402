"""Times training beside the installed peers, on the GPU if JAX has one and else on the CPU."""

import argparse
import importlib.metadata
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks.options import OURS, at_least, installed
from benchmarks.reporting import Failures, print_header, write_json
from benchmarks.speed import ours, peers
from benchmarks.speed.measuring import on_gpu
from benchmarks.speed.running import COLUMNS, run_workload
from benchmarks.speed.workloads import DEFAULT_WORKLOADS, WORKLOADS

_NOTES = """
- ms/tree: per round for multiclass. Median of {repeats}; peers train the members of a sweep once each, in turn.
- Compile (ours): trace, lower and compile. Set-up (peers): making the booster, and its first round; a peer's time per
  tree is that of its other rounds. Neither is in the total.
- Binning: a second call, from features already on the device, or from a table on the host. Our first call compiles.
- Peak, ours: arguments + outputs + temporaries of the compiled training program. Peers on a GPU: the sampled rise in
  used memory while they bin and train a few untimed rounds, which counts their code too.
  Both leave out the float features."""


def main() -> None:
    args = _arguments()
    failures = Failures()
    results: list[dict[str, Any]] = []
    run: dict[str, Any] = {"device": _device(), "versions": _versions(args.libraries)}
    run |= {"rounds": args.rounds, "repeats": args.repeats, "scale": args.scale}
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    print(f"{run['device']}; {versions}; {args.rounds} rounds; rows x {args.scale:g}\n")
    print_header(COLUMNS)
    for name in args.workloads:
        # Each has its own process: Falcata sets a policy for the GPU's L2 cache, and what runs after it can be slower.
        with failures.caught(name), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            measured, failed = process.submit(run_workload, name, args).result()
            results += measured
            failures.names += failed.names
            if args.json:
                write_json(args.json, run | {"results": results})
    print(_NOTES.format(repeats=args.repeats), flush=True)
    failures.exit_if_any()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS, help="default: the first five")
    add("--libraries", nargs="+", choices=(OURS, *peers.PEERS), help="default: all installed; on a GPU, no lightgbm")
    add("--variants", nargs="+", choices=ours.VARIANTS, default=(), help="further settings of ours to run")
    add("--data", type=Path, metavar="FOLDER", help="the real sets, as for benchmarks.accuracy")
    add("--scale", type=float, default=1.0, help="a factor on the training and held-out rows")
    add("--rounds", type=at_least(2), default=100)
    add("--repeats", type=at_least(1), default=3, help="timed runs, of which the median counts")
    add("--json", type=Path, metavar="PATH", help="also write the results here, after each workload")
    args = parser.parse_args()
    if not 0 < args.scale < float("inf"):
        parser.error(f"--scale must be a positive number; got {args.scale}")
    if not args.data and (real := [name for name in args.workloads if WORKLOADS[name].rows is None]):
        parser.error(f"{', '.join(real)} need --data")
    if args.libraries is None:
        args.libraries = [OURS, *installed(name for name in peers.PEERS if name != "lightgbm" or not on_gpu())]
    if args.variants and OURS not in args.libraries:
        parser.error(f"--variants are settings of {OURS}, so --libraries must include it")
    return args


def _device() -> str:
    return jax.devices()[0].device_kind if on_gpu() else f"{platform.machine()} CPU, {os.cpu_count()} cores"


def _versions(libraries: list[str]) -> dict[str, str]:
    """A library that is imported from a checkout, or is absent, has no version."""
    names = ("jax", *libraries, *(f"{name}-cpu" for name in libraries), *["bonsai-gbt"] * ("bonsai" in libraries))
    return {name: found.version for name in names for found in importlib.metadata.distributions(name=name)}


if __name__ == "__main__":
    main()
