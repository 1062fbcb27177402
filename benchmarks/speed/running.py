"""Every library on one workload."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.options import OURS
from benchmarks.reporting import Failures, cell, print_row
from benchmarks.speed import ours, peers
from benchmarks.speed.measuring import Measurement
from benchmarks.speed.workloads import WORKLOADS, Problem, generate

COLUMNS = (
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


def _entrants(
    problem: Problem, args: argparse.Namespace
) -> Iterator[tuple[str, Callable[[Problem, int, int], Measurement]]]:
    """Ours comes first, so that each later row can be printed with its ratio."""
    if OURS in args.libraries:
        yield OURS, functools.partial(ours.measure, None)
    for variant in args.variants:
        if ours.suits(variant, problem.workload):
            yield f"{OURS} {variant}", functools.partial(ours.measure, variant)
    for library in args.libraries:
        for mode in peers.modes(library, problem) if library != OURS else ():
            yield f"{library} {mode}" if mode else library, functools.partial(peers.measure, library, mode)


def run_workload(name: str, args: argparse.Namespace) -> tuple[list[dict[str, Any]], Failures]:
    """Prints each result as it comes, and returns them all."""
    workload, our_seconds, results, failures = WORKLOADS[name], None, [], Failures()
    problem = generate(workload, args.scale, args.data)
    for library, measure in _entrants(problem, args):
        with failures.caught(f"{library} on {name}"):
            measured = measure(problem, args.rounds, args.repeats)
            if library == OURS:
                our_seconds = measured.train_s
            result = {
                "workload": name,
                "library": library,
                "rows": len(problem.train.y),
                "ms_per_tree": 1e3 * measured.train_s / (args.rounds * len(workload.members)),
                "ratio": None if our_seconds is None else measured.train_s / our_seconds,
                "metric": workload.metric,
                **dataclasses.asdict(measured),
            }
            _print(result)
            results.append(result)
    return results, failures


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
