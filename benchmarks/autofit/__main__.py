"""Held-out loss, time and size of `autofit` beside the defaults of CatBoost, LightGBM and XGBoost."""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from benchmarks.autofit.learners import LEARNERS
from benchmarks.autofit.tables import HALVES, Table, load
from benchmarks.options import OURS, at_least
from benchmarks.reporting import Failures, print_header, print_row, write_json

BASELINE = "catboost"


def measure(library: str, table: Table, threads: int) -> dict[str, float]:
    if library == OURS:  # A short run compiles the programs of the long one.
        LEARNERS[OURS](table, threads, max_rounds=32)
    wall, cpu = time.perf_counter(), time.process_time()
    trained = LEARNERS[library](table, threads)
    times = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    return {"loss": table.loss(trained.predict(table.x_test)), **times, "leaves": int(trained.leaves())}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.autofit", description=__doc__)
    parser.add_argument("half", choices=HALVES)
    parser.add_argument("--threads", type=at_least(1), default=2, help="for the peers; ours takes every core")
    parser.add_argument("--cache", type=Path, help="a JSON file of results; the peers that are in it do not run again")
    options, failures = parser.parse_args(), Failures()
    results = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    print(f"Held-out loss over that of {BASELINE}.\n")
    print_header(["table", "objective", "training rows", "columns", "categorical", f"{BASELINE}'s loss", *LEARNERS])
    done, ratios = [], []
    for name in HALVES[options.half]:
        with failures.caught(name):
            table, own = load(name), results.setdefault(name, {})
            for library in LEARNERS:
                if library == OURS or library not in own:
                    own[library] = measure(library, table, options.threads)
                if options.cache:
                    write_json(options.cache, results)
            done.append(own)
            ratios.append([own[library]["loss"] / own[BASELINE]["loss"] for library in LEARNERS])
            sizes = (*table.x.shape, table.x.select_dtypes("category").shape[1])
            cells = [*map("{:,}".format, sizes), f"{own[BASELINE]['loss']:.5g}", *map("{:.3f}".format, ratios[-1])]
            print_row([name, table.objective, *cells])
    if done:

        def of_all(field: str) -> np.ndarray:
            return np.array([[own[library][field] for library in LEARNERS] for own in done])

        print()
        print_header(["", *LEARNERS])
        print_row(["geometric mean of the ratios", *map("{:.4f}".format, np.exp(np.log(ratios).mean(0)))])
        print_row(["worst ratio", *map("{:.3f}".format, np.max(ratios, 0))])
        print_row(["seconds in all", *map("{:.1f}".format, of_all("seconds").sum(0))])
        print_row(["CPU seconds in all", *map("{:.1f}".format, of_all("cpu_seconds").sum(0))])
        print_row(["median leaves", *map("{:,.0f}".format, np.median(of_all("leaves"), 0))])
    failures.exit_if_any()


if __name__ == "__main__":
    main()
