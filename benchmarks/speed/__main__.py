"""Times training beside the installed peers, on the GPU if JAX has one and else on the CPU."""

import argparse
import dataclasses
import functools
import importlib.metadata
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks.options import OURS, at_least, installed
from benchmarks.reporting import Failures, cell, print_header, print_row, write_json
from benchmarks.speed import ours, peers
from benchmarks.speed.measuring import Measurement, on_gpu
from benchmarks.speed.workloads import DEFAULT_WORKLOADS, WORKLOADS, Problem, Workload, generate

_COLUMNS = (
    "workload",
    "library",
    "ms/tree",
    "vs ours",
    "total s",
    "compile or set-up s",
    "binning s (first)",
    "peak MiB",
    "held out",
)
_NOTES = """
- ms/tree: per round for multiclass. Median of {repeats}; peers train the members of a sweep once each, in turn.
- Compile (ours): trace, lower and compile. Set-up (peers): making the booster, and its first round; a peer's time per
  tree is that of its other rounds. Neither is in the total.
- Binning: a second call, from features already on the device. Our first call compiles, unless its shapes are known.
- Peak, ours: arguments + outputs + temporaries of the compiled training program. Peers on a GPU: the sampled rise in
  used memory while they bin and train a few untimed rounds, which misses what they kept from earlier workloads and
  counts their code the first time. Both leave out the float features."""


def main() -> None:
    args = _arguments()
    failures = Failures()
    results: list[dict[str, Any]] = []
    run: dict[str, Any] = {"device": _device(), "versions": _versions(args.libraries)}
    run |= {"rounds": args.rounds, "repeats": args.repeats, "scale": args.scale}
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    print(f"{run['device']}; {versions}; {args.rounds} rounds; rows x {args.scale:g}\n")
    print_header(_COLUMNS)
    for name in args.workloads:
        with failures.caught(name):
            for result in _run_workload(name, args, failures):
                _print(result)
                results.append(result)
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
    add("--scale", type=float, default=1.0, help="a factor on the training and held-out rows")
    add("--rounds", type=at_least(2), default=100)
    add("--repeats", type=at_least(1), default=3, help="timed runs, of which the median counts")
    add("--json", type=Path, metavar="PATH", help="also write the results here, after each row")
    args = parser.parse_args()
    if not 0 < args.scale < float("inf"):
        parser.error(f"--scale must be a positive number; got {args.scale}")
    if args.libraries is None:
        args.libraries = [OURS, *installed(name for name in peers.PEERS if name != "lightgbm" or not on_gpu())]
    if args.variants and OURS not in args.libraries:
        parser.error(f"--variants are settings of {OURS}, so --libraries must include it")
    return args


def _device() -> str:
    return jax.devices()[0].device_kind if on_gpu() else f"{platform.machine()} CPU, {os.cpu_count()} cores"


def _versions(libraries: list[str]) -> dict[str, str]:
    """A library that is imported from a checkout, or is absent, has no version."""
    names = ("jax", *libraries, *(f"{name}-cpu" for name in libraries))
    return {name: found.version for name in names for found in importlib.metadata.distributions(name=name)}


def _entrants(
    workload: Workload, args: argparse.Namespace
) -> Iterator[tuple[str, Callable[[Problem, int, int], Measurement]]]:
    """Ours comes first, so that each later row can be printed with its ratio."""
    if OURS in args.libraries:
        yield OURS, functools.partial(ours.measure, None)
    for variant in args.variants:
        if ours.suits(variant, workload):
            yield f"{OURS} {variant}", functools.partial(ours.measure, variant)
    for library in args.libraries:
        for mode in peers.modes(library) if library != OURS else ():
            yield f"{library} {mode}" if mode else library, functools.partial(peers.measure, library, mode)


def _run_workload(name: str, args: argparse.Namespace, failures: Failures) -> Iterator[dict[str, Any]]:
    workload, our_seconds = WORKLOADS[name], None
    problem = generate(workload, args.scale)
    for library, measure in _entrants(workload, args):
        with failures.caught(f"{library} on {name}"):
            measured = measure(problem, args.rounds, args.repeats)
            if library == OURS:
                our_seconds = measured.train_s
            yield {
                "workload": name,
                "library": library,
                "rows": len(problem.train.x),
                "ms_per_tree": 1e3 * measured.train_s / (args.rounds * len(workload.learning_rates)),
                "ratio": None if our_seconds is None else measured.train_s / our_seconds,
                "metric": workload.metric,
                **dataclasses.asdict(measured),
            }


def _print(result: dict[str, Any]) -> None:
    first, peak = result["first_binning_s"], result["peak_bytes"]
    print_row(
        [
            result["workload"],
            result["library"],
            f"{result['ms_per_tree']:.3f}",
            cell(result["ratio"], ".2f"),
            f"{result['train_s']:.3f}",
            f"{result['setup_s']:.2f}",
            f"{result['binning_s']:.3f}" + ("" if first is None else f" ({first:.2f})"),
            "" if peak is None else f"{peak / 2**20:,.0f}",
            f"{result['metric']} {result['score']:.4f}",
        ]
    )


if __name__ == "__main__":
    main()
