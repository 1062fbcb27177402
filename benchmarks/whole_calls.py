"""Times what a user waits for, from host data to a model and its predictions. Each library has a fresh process."""

import argparse
import importlib
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import metrics, tables
from benchmarks.options import OURS, at_least, installed
from benchmarks.reporting import Failures, cell, print_header, print_row

Predictor = Callable[[Any], np.ndarray]
PEERS = ("falcata", "xgboost", "lightgbm")
COLUMNS = ("first fit", "same fit", "other fold", "first predict", "same predict", "other batch", "loss")
_FEWER_ROWS = 7
_REPEATS = 3


class Workload(NamedTuple):
    """Trees grow depth-wise if there is a `depth`. Without a `shape`, the rows are real, and read from a file."""

    objective: str
    leaves: int
    depth: int | None
    rounds: int
    shape: tuple[int, int] | None = None


WORKLOADS = {
    "california": Workload("regression", 31, None, 300),
    "adult": Workload("binary", 31, None, 300),
    "letter": Workload("multiclass", 31, None, 100),
    "flights": Workload("binary", 127, None, 500),
    "medium": Workload("binary", 256, 8, 100, (1_000_000, 28)),
    "wide": Workload("binary", 256, 8, 100, (400_000, 500)),
    "tall": Workload("binary", 256, 8, 100, (10_000_000, 28)),
    "onehot": Workload("binary", 127, None, 100, (500_000, 4_000)),
    "text": Workload("binary", 31, None, 100, (20_000, 50_000)),
    "many-levels": Workload("binary", 31, None, 300, (50_000, 10)),
}


def _rows(name: str, folder: Path) -> tuple[Any, np.ndarray]:
    if (shape := WORKLOADS[name].shape) is None:
        return tables.real(name, folder)
    return tables.synthetic(name if name in ("onehot", "text", "many-levels") else "dense", *shape)


def _learner(library: str, device: str, workload: Workload, classes: int) -> Callable[[Any, np.ndarray], Predictor]:
    module: Any = importlib.import_module(library)
    objective, leaves, depth, rounds, _ = workload
    if library == OURS:
        growth = "depthwise" if depth else "leafwise"
        config = module.Config(objective=objective, growth=growth, max_leaves=leaves, max_depth=depth)

        def fit(x: Any, y: np.ndarray) -> Predictor:
            model = module.fit(x, y, config, num_rounds=rounds, progress=False)
            return lambda rows: np.asarray(module.predict(model, rows))

        return fit
    if library == "xgboost":
        names = {"regression": "reg:squarederror", "binary": "binary:logistic", "multiclass": "multi:softprob"}
        params = {"objective": names[objective], "num_class": classes, "device": device, "eta": 0.1, "verbosity": 0}
        params |= {"max_leaves": leaves, "max_depth": depth or 0, "grow_policy": "depthwise" if depth else "lossguide"}
        return lambda x, y: (
            module.train(params, module.QuantileDMatrix(x, y, enable_categorical=True), rounds).inplace_predict
        )
    params = {"objective": objective, "num_class": classes or 1, "num_leaves": leaves, "max_depth": depth or -1}
    params |= {"lambda_l2": 1, "verbose": -1}
    if library == "falcata":
        params |= {"device_type": device, "quant_mode": "stochastic", "cuda_precision": "fp32"}
    return lambda x, y: module.train(params, module.Dataset(x, y, params=params), rounds).predict


def _timed(call: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return call(*args), time.perf_counter() - began


def _measure(name: str, library: str, args: argparse.Namespace, only_first: bool) -> dict[str, float]:
    (x, y), workload = _rows(name, args.data), WORKLOADS[name]
    held, classes = min(len(y) // 5, 100_000), int(y.max()) + 1 if workload.objective == "multiclass" else 0
    fit, found = _learner(library, args.device, workload, classes), {}
    predict, found["first fit"] = _timed(fit, x[held:], y[held:])
    prediction, found["first predict"] = _timed(predict, x[:held])
    if workload.objective == "regression":
        found["loss"] = float(np.sqrt(np.mean((prediction - y[:held]) ** 2)))
    else:
        found["loss"] = metrics.log_loss(y[:held], prediction)
    if only_first:
        return found
    # Each other fold and batch has a size that the process has not seen. The kinds take turns, as a machine drifts.
    times: dict[str, list[float]] = {}
    for repeat in range(1, args.repeats + 1):
        for fewer, fitting, predicting in ((0, "same fit", "same predict"), (repeat, "other fold", "other batch")):
            first = held + _FEWER_ROWS * fewer
            times.setdefault(fitting, []).append(_timed(fit, x[first:], y[first:])[1])
            times.setdefault(predicting, []).append(_timed(predict, x[: held - _FEWER_ROWS * fewer])[1])
    return found | {column: float(np.median(each)) for column, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_calls", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="the real sets, as for benchmarks.accuracy")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: all for which there is data")
    parser.add_argument("--libraries", nargs="+", choices=(OURS, *PEERS), default=[OURS, *installed(PEERS)])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if shutil.which("nvidia-smi") else "cpu")
    parser.add_argument("--repeats", type=at_least(1), default=_REPEATS, help="later calls, of which the median counts")
    args, failures = parser.parse_args(), Failures()
    names = args.workloads or [name for name, workload in WORKLOADS.items() if workload.shape or args.data]
    if not args.data and (real := [name for name in names if not WORKLOADS[name].shape]):
        parser.error(f"{', '.join(real)} need --data")
    os.environ |= {"JAX_PLATFORMS": args.device, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    print_header(["workload", "library", *COLUMNS])
    for name, library in ((name, library) for name in names for library in args.libraries):
        with tempfile.TemporaryDirectory() as os.environ["HESSBOOST_JAX_CACHE"], failures.caught(f"{name}, {library}"):
            for label in (f"{OURS}, nothing kept", OURS) if library == OURS else (library,):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    found = process.submit(_measure, name, library, args, label != library).result()
                print_row([name, label, *(cell(found.get(column), ".4f") for column in COLUMNS)])
    failures.exit_if_any()


if __name__ == "__main__":
    main()
