"""Fits and predicts rows of random sizes in one process, and prints its memory maps and memory. Linux only."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np

import hessboost_jax as hb
from benchmarks.options import at_least
from benchmarks.reporting import print_header, print_row

_PREDICTIONS_PER_FIT = 10
_REPORTS = 10


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_process", description=__doc__)
    parser.add_argument("--fits", type=at_least(_REPORTS), default=500, help="each is followed by ten predictions")
    parser.add_argument("--rows", type=at_least(100), default=30_000, help="the most rows of a call")
    args = parser.parse_args()
    rng, began = np.random.default_rng(0), time.perf_counter()
    x = rng.standard_normal((args.rows, 8), np.float32)
    y = x[:, 0] * x[:, 1]
    print_header(["fits", "memory maps", "resident MiB", "seconds"])
    for done in range(1, args.fits + 1):
        rows = rng.integers(50, args.rows)
        model = hb.fit(x[:rows], y[:rows], num_rounds=int(rng.integers(1, 10)), progress=False)
        for rows in rng.integers(1, args.rows, _PREDICTIONS_PER_FIT):
            hb.predict(model, x[:rows]).block_until_ready()
        if done % (args.fits // _REPORTS) == 0:
            maps = len(Path("/proc/self/maps").read_text().splitlines())
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
            print_row([str(done), str(maps), str(resident >> 20), f"{time.perf_counter() - began:.0f}"])


if __name__ == "__main__":
    main()
