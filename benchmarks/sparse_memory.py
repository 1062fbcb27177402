"""Peak memory and time on sparse text on the CPU, beside LightGBM. Each library and width has a fresh process."""

import argparse
import importlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks.options import OURS, at_least, installed
from benchmarks.reporting import Failures, print_header, print_row

_LEAVES = 31
_PREDICTIONS = 5


def _peak_gigabytes() -> float:
    """The most resident memory that this process has had."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _write_table(folder: Path, rows: int, columns: int) -> None:
    from benchmarks import tables

    x, y = tables.synthetic("text", rows, columns)
    scipy.sparse.save_npz(folder / "x.npz", x, compressed=False)
    np.save(folder / "y.npy", y)


def _fit(library: str, x: Any, y: np.ndarray, rounds: int) -> Callable[[Any], np.ndarray]:
    module: Any = importlib.import_module(library)
    if library == OURS:
        model = module.fit(
            x, y, module.Config(objective="binary", max_leaves=_LEAVES), num_rounds=rounds, progress=False
        )
        return lambda rows: np.asarray(module.predict(model, rows))
    params = {"objective": "binary", "num_leaves": _LEAVES, "lambda_l2": 1, "verbose": -1}
    return module.train(params, module.Dataset(x, y, params=params), rounds).predict


def _measure(library: str, folder: Path, rounds: int) -> list[str]:
    x, y = scipy.sparse.load_npz(folder / "x.npz"), np.load(folder / "y.npy")
    importlib.import_module(library)
    before, began = _peak_gigabytes(), time.perf_counter()
    predict = _fit(library, x, y, rounds)
    fit_s, after, seconds = time.perf_counter() - began, _peak_gigabytes(), []
    for _ in range(_PREDICTIONS):
        began = time.perf_counter()
        predict(x)
        seconds.append(time.perf_counter() - began)
    return [
        f"{x.nnz:,}",
        *(f"{peak:.2f}" for peak in (before, after, _peak_gigabytes())),
        f"{fit_s:.1f}",
        f"{statistics.median(seconds):.3f}",
    ]


def _apart(function: Callable[..., Any], *args: Any) -> Any:
    """A child's peak starts from its parent's, so this process does none of the work."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sparse_memory", description=__doc__)
    parser.add_argument("--rows", type=at_least(1), default=20_000, help="documents of 150 words")
    parser.add_argument("--columns", type=at_least(1), nargs="+", default=[50_000, 500_000])
    parser.add_argument("--rounds", type=at_least(1), default=100)
    parser.add_argument("--libraries", nargs="+", choices=(OURS, "lightgbm"), default=[OURS, *installed(["lightgbm"])])
    args, failures = parser.parse_args(), Failures()
    # With no programs kept, our peak and our time include compiling.
    os.environ |= {"JAX_PLATFORMS": "cpu", "HESSBOOST_JAX_CACHE": "off"}
    peaks = "peak GB before fit", "after fit", "after predict"
    print_header(["columns", "library", "stored values", *peaks, "fit, s", "predict all rows, s"])
    for columns in args.columns:
        with tempfile.TemporaryDirectory() as folder:
            _apart(_write_table, Path(folder), args.rows, columns)
            for library in args.libraries:
                with failures.caught(f"{columns} columns, {library}"):
                    print_row([f"{columns:,}", library, *_apart(_measure, library, Path(folder), args.rounds)])
    failures.exit_if_any()


if __name__ == "__main__":
    main()
