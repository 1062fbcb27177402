"""Compares held-out loss with LightGBM's at the same settings, by repeated cross-validation."""

import argparse
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import hessboost_jax as hb
from benchmarks.accuracy import cache, sets
from benchmarks.accuracy.learners import LIBRARIES, Learner
from benchmarks.options import at_least, installed
from benchmarks.reporting import Failures, cell, print_header, print_row


class _Difference(NamedTuple):
    """Our mean loss less LightGBM's, and the standard error of that, as shares of LightGBM's mean loss."""

    mean: float
    error: float

    def cells(self) -> list[str]:
        return [f"{self.mean:+.2%}", f"{self.error:.2%}"]


def main() -> None:
    args = _arguments()
    failures, differences = Failures(), []
    precision = args.precision + (f" with {args.levels} levels" if args.levels else "")
    print(f"{args.folds} folds x {args.repeats}; categories: {args.categories}; precision: {precision}\n")
    print_header(["set", "loss", *LIBRARIES, "difference", "standard error"])
    for name, task in args.tasks.items():
        with failures.caught(name):
            ours, theirs = _losses(name, task, args, failures)
            difference = _compare(ours, theirs) if ours and theirs else None
            means = [cell(statistics.fmean(losses) if losses else None, ".5g") for losses in (ours, theirs)]
            print_row([name, sets.LOSS_NAMES[task], *means, *(difference.cells() if difference else ["", ""])])
            if difference and task != "ranking":
                differences.append(difference)
    if count := len(differences):
        shares, errors = zip(*differences, strict=True)
        average = _Difference(sum(shares) / count, math.hypot(*errors) / count)
        print_row([f"average of {count}, without ranking", "", "", "", *average.cells()])
        print("\nA negative difference is in our favour. Folds share rows, so the standard errors are on the low side.")
    failures.exit_if_any()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help='holds index.json, {NAME: {"task": ...}}, and NAME.parquet with a `target` column')
    add("--sets", nargs="+", metavar="NAME", help="default: all in index.json")
    add("--folds", type=at_least(2), default=3)
    add("--repeats", type=at_least(1), default=2)
    add("--categories", choices=("codes", "native"), default="codes")
    add("--precision", choices=("int32", "exact", "packed"), default="int32", help="packed also quantises LightGBM")
    add("--levels", type=at_least(2), help=f"for packed precision; default: {hb.Config().packed_levels}")
    add("--libraries", nargs="+", choices=LIBRARIES, default=installed(LIBRARIES), help="default: those installed")
    add("--cache", type=Path, metavar="PATH", help="takes the losses of --libraries, and supplies the other's")
    args = parser.parse_args()
    if args.precision == "packed":
        args.levels = args.levels or hb.Config().packed_levels
    elif args.levels:
        parser.error("--levels needs --precision packed")
    if not (args.folder / "index.json").is_file():
        parser.error(f"{args.folder} has no index.json")
    tasks = sets.read_tasks(args.folder)
    if unknown := [name for name in args.sets or () if name not in tasks]:
        parser.error(f"index.json has no {', '.join(unknown)}; it has {', '.join(tasks)}")
    args.tasks = {name: tasks[name] for name in args.sets or tasks}
    return args


def _losses(name: str, task: str, args: argparse.Namespace, failures: Failures) -> list[list[float] | None]:
    """Each library's loss on each fold. A library that is asked to run never reads the cache, which may be stale."""
    data = sets.load(args.folder, name, task)
    folds = sets.make_folds(data, args.folds, args.repeats)
    found = []
    for library in LIBRARIES:
        learner = Learner(library, args.categories == "native", args.precision, args.levels)
        key, losses = cache.key_for(learner, name, data, folds), None
        if library in args.libraries:
            with failures.caught(f"{library} on {name}"):
                losses = [learner.loss(data, fold) for fold in folds]
                if args.cache:
                    cache.store(args.cache, key, losses)
        else:
            losses = cache.read(args.cache).get(key)
        found.append(losses)
    return found


def _compare(ours: list[float], theirs: list[float]) -> _Difference:
    base = statistics.fmean(theirs)
    by_fold = [(our - their) / base for our, their in zip(ours, theirs, strict=True)]
    return _Difference(statistics.fmean(by_fold), statistics.stdev(by_fold) / math.sqrt(len(by_fold)))


if __name__ == "__main__":
    main()
